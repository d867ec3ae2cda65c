"""Stage 3: which columns are features, responses, labels and the index."""

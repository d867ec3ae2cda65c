"""Stage 4: the columns as the arrays of a store."""

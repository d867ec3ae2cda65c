"""Stage 2: tables of other shapes, turned into a row for each sample."""

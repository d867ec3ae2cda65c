"""Stage 1: a text file, a Parquet file or a sheet, as names of columns and blocks of rows."""

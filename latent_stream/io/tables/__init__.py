"""CSV, Parquet and workbook tables as arrays of samples and features."""

"""CSV, TSV, Parquet and NetCDF files into a Zarr store that is chunked for fitting."""

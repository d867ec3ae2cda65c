"""Tables and NetCDF files into Zarr."""

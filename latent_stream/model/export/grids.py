"""What places a result's maps on the Earth."""

from __future__ import annotations

from collections.abc import Hashable

import xarray as xr


def is_grid_mapping(variable: xr.Variable) -> bool:
    """Whether a coordinate describes a coordinate reference system, as `spatial_ref` does."""
    return not variable.ndim and bool({"grid_mapping_name", "crs_wkt"} & set(variable.attrs))


def map_dims(result: xr.Dataset) -> tuple[Hashable, Hashable] | None:
    """The dimensions of a map's rows and columns, going by their CF `axis` or their names."""
    found: dict[str, Hashable] = {}
    for dim in result.dims:
        attrs = result.variables[dim].attrs if dim in result.variables else {}
        names = {str(dim).lower(), str(attrs.get("axis")).lower(), attrs.get("standard_name")}
        for axis, usual in (("y", ("lat", "latitude")), ("x", ("lon", "longitude"))):
            if names & {axis, f"projection_{axis}_coordinate", *usual}:
                found.setdefault(axis, dim)
    return (found["y"], found["x"]) if len(found) == 2 else None

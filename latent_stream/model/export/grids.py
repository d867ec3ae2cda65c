"""What places a result's maps on the Earth."""

from __future__ import annotations

from collections.abc import Hashable

import xarray as xr

from latent_stream.coords.axes import LONGITUDE, is_geographic
from latent_stream.coords.spacing import is_monotonic, unbroken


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


def with_monotonic_longitudes(result: xr.Dataset) -> xr.Dataset:
    """The result with an axis such as 340, 0, 20 as −20, 0, 20, as CF requires of an axis."""
    for dim in set(result.dims) & set(result.coords):
        axis = result.variables[dim]
        if is_geographic(str(dim), axis, LONGITUDE) and not is_monotonic(axis.values):
            east = unbroken(axis.values)
            result = result.assign_coords(
                {dim: (dim, east if is_monotonic(east) else axis.values, axis.attrs)}
            )
    return result

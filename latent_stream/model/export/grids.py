"""The axes of a result's maps, as formats for maps need them."""

from __future__ import annotations

import xarray as xr

from latent_stream.coords.axes import LONGITUDE, is_geographic
from latent_stream.coords.spacing import is_monotonic, unbroken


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

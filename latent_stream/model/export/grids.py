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
            if not is_monotonic(east := unbroken(axis.values)):
                continue
            moved = {dim: axis.to_base_variable().copy(data=east)}
            if (name := axis.attrs.get("bounds")) in result.coords:
                ends = result.variables[name]
                moved[name] = ends.copy(data=ends.values + (east - axis.values)[:, None])
            result = result.assign_coords(moved)
    return result

"""The axes of a result's maps, as formats for maps need them."""

from __future__ import annotations

import xarray as xr

from latent_stream.coords.axes import LATITUDE, LONGITUDE, is_geographic
from latent_stream.coords.georeference import reference_of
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


def with_map_axes(result: xr.Dataset) -> xr.Dataset:
    """The result with the standard names and units by which CF ties axes to a grid mapping.

    The axes of a GeoTIFF come without them.
    """
    variables = {str(name): variable for name, variable in result.variables.items()}
    found = next(filter(None, (reference_of(str(n), variables) for n in result.data_vars)), None)
    if found is None:
        return result
    mapping, result = variables[found[0]].attrs, result.copy()
    kind, wkt = mapping.get("grid_mapping_name"), str(mapping.get("crs_wkt"))
    for dim, axis, name, way in zip(
        found[1], "yx", (LATITUDE, LONGITUDE), ("north", "east"), strict=True
    ):
        attrs = {"standard_name": f"projection_{axis}_coordinate"}
        if kind == "latitude_longitude":
            attrs = {"standard_name": name, "units": f"degrees_{way}"}
        elif 'UNIT["metre"' in wkt:
            attrs["units"] = "m"
        if kind and dim in variables and "standard_name" not in variables[dim].attrs:
            result.variables[dim].attrs = attrs | {"axis": axis.upper()} | variables[dim].attrs
    return result

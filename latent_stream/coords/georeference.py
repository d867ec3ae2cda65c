"""A map's coordinate reference system: the scalar that CF calls a grid mapping (section 5.6)."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.coords.axes import LATITUDE, LONGITUDE, axis_in, kind_of

_HORIZONTAL = (
    {"y", "projection_y_coordinate", "grid_latitude", LATITUDE},
    {"x", "projection_x_coordinate", "grid_longitude", LONGITUDE},
)
_PROJECTION = (
    "false_easting",
    "false_northing",
    "grid_north_pole_latitude",
    "grid_north_pole_longitude",
    "latitude_of_projection_origin",
    "longitude_of_central_meridian",
    "longitude_of_projection_origin",
    "straight_vertical_longitude_from_pole",
)
"""The attributes of a grid mapping that say where on the Earth its origin lies."""


def is_grid_mapping(variable: xr.Variable) -> bool:
    described = {"grid_mapping_name", "crs_wkt", "GeoTransform", "gcps"} & variable.attrs.keys()
    return not variable.ndim and bool(described)


def grid_mapping_among(coords: Mapping[str, xr.Variable]) -> str | None:
    return next((name for name, coord in coords.items() if is_grid_mapping(coord)), None)


def projection_difference(one: xr.Variable, other: xr.Variable) -> str | None:
    """What puts the same coordinates in other places under two grid mappings, if anything does.

    Ellipsoids are not compared, since files of one grid often differ in them.
    """
    for key in ("grid_mapping_name", *_PROJECTION):
        first, second = one.attrs.get(key), other.attrs.get(key)
        if first is None or second is None or str(first) == str(second):
            continue
        numbers = pd.to_numeric(np.hstack([first, second]), errors="coerce").astype(float)
        apart = numbers[0] - numbers[-1]
        apart = (apart + 180) % 360 - 180 if "longitude" in key else apart
        if not abs(apart) <= 1e-3 + 1e-6 * abs(numbers[0]):  # allows for float32 and rounding
            return f"{key} is {first}, not {second}"
    return None


def reference_of(name: str, variables: Mapping[str, xr.Variable]) -> tuple[str, list[str]] | None:
    """A map's grid mapping, and the dimensions of its rows and columns. None if it is no such map.

    A variable that names its mapping, which CF allows in the form "crs: x y", is taken to end in
    those dimensions if their kinds do not tell. xarray's operations often lose that name.
    """
    variable = variables[name]
    dims = list(map(str, variable.dims))
    kinds = {dim: {dim.lower(), kind_of(dim, axis_in(variables, dim))} for dim in dims}
    sides = [dim for wanted in _HORIZONTAL for dim in dims if kinds[dim] & wanted]
    named = str((variable.encoding | variable.attrs).get("grid_mapping")).partition(":")[0].strip()
    if named in variables and not variables[named].ndim and len(dims) > 1:
        return named, sides if len(sides) == 2 else dims[-2:]
    found = grid_mapping_among(variables)
    return (found, sides) if found and len(sides) == 2 else None


def placed_at(
    mapping: xr.Variable, coords: Mapping[str, xr.Variable], dims: list[str]
) -> xr.Variable:
    """The grid mapping with GDAL's `GeoTransform` for the cells that `coords` label.

    That attribute gives the corner of the first cell, which a selection or a mosaic moves, and the
    steps from cell to cell. It is dropped if the labels no longer take those steps.
    """
    # rioxarray labels a rotated image with the 2-D coordinates `xc` and `yc`.
    names = ["xc", "yc"] if {"xc", "yc"} <= coords.keys() else dims[::-1]
    words = str(mapping.attrs.get("GeoTransform", "")).split()
    if len(words) != 6 or len(names) != 2 or not set(names) <= coords.keys():
        return mapping
    mapping, terms = mapping.copy(deep=False), np.array(words, float).reshape(2, 3)
    tolerance = np.abs(terms[:, 1:]).max() / 100  # which allows for labels in float32
    for name, row in zip(names, terms, strict=True):
        steps, centres = dict(zip(dims[::-1], row[1:], strict=True)), coords[name]
        first, last = (float(centres[(end,) * centres.ndim]) for end in (0, -1))
        extent = sum(steps[str(dim)] * (n - 1) for dim, n in centres.sizes.items())
        if abs(last - first - extent) > tolerance:
            del mapping.attrs["GeoTransform"]
            return mapping
        if abs((corner := first - row[1:].sum() / 2) - row[0]) > tolerance:
            row[0] = corner
    mapping.attrs["GeoTransform"] = " ".join(map(str, terms.ravel().tolist()))
    return mapping

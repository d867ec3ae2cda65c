"""The maps of a result as the bands of a GeoTIFF, where the input was a georeferenced image."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.coords.georeference import reference_of
from latent_stream.coords.segments import lazily
from latent_stream.errors import InputError, missing_extra
from latent_stream.matrix.data_matrix import flat_positions
from latent_stream.model.export.blocks import blocks
from latent_stream.model.export.grids import with_monotonic_longitudes
from latent_stream.model.export.tables import headings, place_of
from latent_stream.model.stacker import Stacker
from latent_stream.storage.result_files import signature

try:
    import rasterio
    import rioxarray  # noqa: F401 (it adds the accessor `rio`)
    from rasterio import Affine
    from rasterio.windows import Window
except ImportError:
    raise missing_extra("Writing GeoTIFF", "raster") from None

MAX_BANDS = 2**16 - 1
"""TIFF counts the bands in 16 bits."""
_CACHE_BYTES = 2**23
"""GDAL would otherwise keep up to a twentieth of the machine's memory in written blocks."""


def check(stacker: Stacker) -> None:
    labels = xr.Dataset(coords=xr.Coordinates(stacker.coords(samples=True), indexes={}))
    _grid(
        labels, [axes.dims for axes in (stacker.stored_samples, *stacker.stored_features.values())]
    )


def write(result: xr.Dataset, path: str) -> None:
    """A band for each map, named as its column in a table is."""
    dims, crs, transform = _grid(result, [v.dims for v in result.data_vars.values()])
    maps = {
        str(name): result.variables[name]
        for name in sorted(result.data_vars, key=place_of)
        if set(dims) <= set(result.variables[name].dims) and "_top_" not in str(name)
    }
    others = {name: {d: n for d, n in v.sizes.items() if d not in dims} for name, v in maps.items()}
    count = sum(math.prod(sizes.values()) for sizes in others.values())
    if not 0 < count <= MAX_BANDS:
        raise InputError(
            f"The result has {count:,} maps, and a GeoTIFF holds 1 to {MAX_BANDS:,}. Write .nc."
        )
    dtype = "float32" if all(v.dtype == "f4" for v in maps.values()) else "float64"
    height, width = (result.sizes[dim] for dim in dims)
    form = {"dtype": dtype, "nodata": np.nan, "interleave": "band", "bigtiff": "if_safer"}
    with (
        rasterio.Env(GDAL_CACHEMAX=_CACHE_BYTES),
        rasterio.open(path, "w", "GTiff", width, height, count, crs, transform, **form) as file,
    ):
        file.update_tags(TIFFTAG_SOFTWARE=signature(result.attrs["latent_stream"]["kind"]))
        names = {name: headings(result, [name], list(sizes)) for name, sizes in others.items()}
        file.descriptions = [heading for own in names.values() for heading in own]
        file.units = [str(maps[n].attrs.get("units", "")) for n in maps for _ in names[n]]
        first = 1
        for name, variable in maps.items():
            if variable.dtype.kind in "OSTU":
                variable = _numbered(variable, result, file, first)
            order = [variable.dims.index(dim) for dim in (*others[name], *dims)]
            for region, values in blocks(variable):
                bands = first + flat_positions(others[name], region)  # type: ignore[arg-type]
                values = np.ascontiguousarray(values.transpose(order), dtype)
                window = Window.from_slices(*(region[dim] for dim in dims))
                file.write(values.reshape(-1, *values.shape[-2:]), bands.tolist(), window=window)
            first += len(names[name])


def _numbered(variable: xr.Variable, result: xr.Dataset, file: Any, band: int) -> xr.Variable:
    """A map of text as numbers from 1, with the legend in the band's tags. Classes keep order."""
    found = (pd.unique(values.reshape(-1)) for _, values in blocks(variable))
    legend = pd.Index(sorted({label for part in found for label in part} - {""}))
    if "class" in result.coords and legend.isin(result["class"].values).all():
        legend = pd.Index(result["class"].values)
    file.update_tags(band, **{f"value_{n}": label for n, label in enumerate(legend, 1)})

    def number(labels: np.ndarray) -> np.ndarray:
        positions = legend.get_indexer(labels.reshape(-1)).reshape(labels.shape)
        return np.where(positions < 0, np.nan, positions + 1)

    return lazily(number, variable, float)


def _grid(result: xr.Dataset, options: list[tuple[Any, ...]]) -> tuple[list[str], Any, Affine]:
    """The map's dimensions, its coordinate system, and the transform from cells to coordinates.

    The map is the first of the `options` for a variable's dimensions that has one. The transform
    comes from its labels, since a NetCDF input has no other.
    """
    coords = with_monotonic_longitudes(result).coords.variables
    labels = {str(name): coord for name, coord in coords.items()}
    blanks = (xr.Variable(dims, np.empty((0,) * len(dims))) for dims in options)
    found = next(filter(None, (reference_of("", labels | {"": blank}) for blank in blanks)), None)
    if found is None or not (set(found[1]) <= set(labels) or {"yc", "xc"} <= set(labels)):
        raise InputError(
            "A GeoTIFF is for maps of a georeferenced image, and this result has no grid with a "
            "coordinate reference system. Write .nc, or a table."
        )
    name, dims = found
    mapping = xr.Dataset(coords={"spatial_ref": result.variables[name].compute()})
    numbers = mapping.spatial_ref.attrs.get("GeoTransform", "0 1 0 0 0 1").split()
    whole = Affine.from_gdal(*map(float, numbers))
    # rioxarray labels a rotated image with the 2-D coordinates `xc` and `yc`.
    names = ["yc", "xc"] if {"yc", "xc"} <= set(labels) else dims
    sizes = {dim: result.sizes[dim] for dim in dims}
    terms = []
    for label, steps in zip(names[::-1], ((whole.b, whole.a), (whole.e, whole.d)), strict=True):
        centres = labels[label].to_base_variable()
        down, across = (_step(centres, d, sizes[d], s) for d, s in zip(dims, steps, strict=True))
        terms += [across, down, float(centres[(0,) * centres.ndim]) - (across + down) / 2]
    return dims, mapping.rio.crs, Affine(*terms)


def _step(centres: xr.Variable, dim: Hashable, size: int, stored: float) -> float:
    """How much a coordinate changes from cell to cell along `dim`. For one cell, as `stored`."""
    if dim not in centres.dims or size == 1:
        return stored if dim in centres.dims else 0.0
    line = centres.isel({d: 0 for d in centres.dims if d != dim}).values.astype(float)
    step = (line[-1] - line[0]) / (size - 1)
    # A hundredth of a cell allows for labels in float32.
    if np.abs(line - line[0] - step * np.arange(size)).max() > 0.01 * abs(step) + 1e-9 * abs(
        line[0]
    ):
        raise InputError(
            f"The cells along '{dim}' are not evenly spaced, as in GeoTIFF. Write .nc."
        )
    return float(step)

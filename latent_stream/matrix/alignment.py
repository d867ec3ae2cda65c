"""Checking that a variable, once it is paired by label, lies on the grid that it should."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
import xarray as xr

from latent_stream.coords import labels
from latent_stream.coords.axes import LATITUDE, LONGITUDE, is_geographic
from latent_stream.coords.georeference import (
    grid_mapping_among,
    projection_difference,
    reference_of,
)
from latent_stream.errors import InputError
from latent_stream.matrix.coordinates import Coordinates, is_derived
from latent_stream.matrix.selection import Selected

_DEGREES = 1e-4
"""How far two copies of one place may lie apart: 11 m, which allows for four decimals."""


def check_same_grid(
    data: Selected, name: str, axes: Coordinates, owner: str, also: Collection[str] = ()
) -> None:
    """Refuse a variable that lacks some labels of `axes`, or has its cells elsewhere.

    Along dimensions without labels, other coordinates say where the cells are, as the 2-D
    latitudes of a curvilinear grid do. The coordinates named in `also` must agree as well.
    """
    check_same_projection(data, name, axes, owner)
    for dim in axes.dims:
        indexer, wanted = data.indexers.get(dim), axes.axis(dim)
        if isinstance(indexer, np.ndarray) and wanted is not None and indexer.min() < 0:
            raise InputError(
                f"'{name}' lacks {int((indexer < 0).sum())} of {owner}'s labels of '{dim}', "
                f"such as {labels.show(wanted[int(indexer.argmin())].values)}. "
                f"Bring the data onto {owner}'s grid."
            )
    for key, coord in axes.coords.items():
        kind = next((k for k in (LATITUDE, LONGITUDE) if is_geographic(key, coord, k)), None)
        unlabelled = any(axes.axis(str(dim)) is None for dim in coord.dims)
        locates = unlabelled or key in also or (kind is not None and coord.ndim > 1)
        if not locates or key in axes.dims or is_derived(coord):
            continue
        offered = [key] if key in data.source.variables else []
        offered = offered or (data.geographic(name, kind) if kind else [])
        if offered and not any(_is_same(data.values(own), coord, kind) for own in offered):
            raise InputError(
                f"The coordinate '{offered[0]}' of '{name}' is not {owner}'s. "
                f"Bring the data onto {owner}'s grid."
            )


def check_same_projection(data: Selected, name: str, axes: Coordinates, owner: str) -> None:
    """Refuse a map whose labels mean other places, as those of the next UTM zone do."""
    variables = data.source.variables
    wanted, offered = grid_mapping_among(axes.coords), reference_of(name, variables)
    if not (wanted and offered and set(offered[1]) & set(axes.dims)):
        return
    if cause := projection_difference(variables[offered[0]], axes.coords[wanted]):
        raise InputError(
            f"'{name}' is in another projection than {owner}: its {cause}. "
            f"Bring the data onto {owner}'s grid."
        )


def _is_same(offered: xr.Variable, wanted: xr.Variable, kind: str | None) -> bool:
    if set(offered.dims) != set(wanted.dims):
        return False
    offered = offered.transpose(*wanted.dims)
    if wanted.dtype.kind not in "iuf" or offered.dtype.kind not in "iuf":
        return offered.equals(wanted)
    one, other = offered.values, wanted.values
    if kind is not None:  # some files leave the places of land cells out
        return not (np.abs((one - other.astype(np.float64) + 180) % 360 - 180) > _DEGREES).any()
    # The tolerance lets a float32 copy of a float64 grid pass.
    tolerance = 1e-6 if wanted.dtype.kind == "f" else 0
    return np.allclose(one, other, rtol=tolerance, atol=0, equal_nan=True)

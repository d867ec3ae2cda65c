"""Finding the feature that `model.positive` names by its labels."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.coords.axes import LATITUDE, LONGITUDE, is_geographic, kind_of
from latent_stream.coords.labels import show
from latent_stream.coords.selecting import matching
from latent_stream.coords.sphere import cell_sizes, unit_vectors
from latent_stream.errors import InputError
from latent_stream.inputs.prepared import Prepared
from latent_stream.matrix.coordinates import Columns, Coordinates

_KEY = "model.positive"


def feature_at(place: Mapping[str, Any], features: Columns) -> int:
    """The column of X at a place. A number finds the nearest label, and other labels their equal.

    The key "variable" chooses among several variables, unless a dimension has that name.
    """
    place, names = dict(place), list(features.by_variable)
    if not any("variable" in axes.dims for axes in features.by_variable.values()):
        chosen = place.pop("variable", None)
        names = [name for name in names if chosen in (None, name)]
    if len(names) != 1:
        raise InputError(
            f"{_KEY} needs the key 'variable', with one of: {', '.join(features.by_variable)}."
        )
    axes = features.by_variable[names[0]]
    wanted = {_name_of(key, axes): label for key, label in place.items()}
    found = _on_the_globe(wanted, axes)
    for name, label in wanted.items():
        found |= _along(name, label, axes)
    if lacking := [dim for dim, size in axes.sizes.items() if size > 1 and dim not in found]:
        raise InputError(f"{_KEY} must name one cell, so give a label for '{lacking[0]}' too.")
    index = [found.get(dim, 0) for dim in axes.dims]
    within = int(np.ravel_multi_index(index, axes.shape)) if index else 0
    return int(features.spans[names[0]].start) + within


def check_varies(column: int, features: Columns, prepared: Prepared) -> None:
    """Refuse a feature that took no part in the fit, and so has no sign."""
    if not prepared.factor[column]:
        cause = "masked or always missing" if prepared.x.masked[column] else "constant or of area 0"
        raise InputError(
            f"{_KEY} names {features.describe(column)}, which is {cause} and so has no loadings. "
            "Name a cell that has data."
        )


def _name_of(key: str, axes: Coordinates) -> str:
    """The dimension or coordinate that a key means. `lat` also finds `latitude` or `nav_lat`."""
    names = list(dict.fromkeys([*axes.dims, *axes.coords]))
    if key in names:
        return key
    alike = [name for name in names if kind_of(name, axes.coords.get(name)) == kind_of(key, None)]
    if len(alike) != 1:
        raise InputError(
            f"{_KEY} has the key '{key}'. Use the names of the features' dimensions and "
            f"coordinates: {', '.join(names) or 'there are none'}."
        )
    return alike[0]


def _on_the_globe(wanted: dict[str, Any], axes: Coordinates) -> dict[str, int]:
    """The nearest cell, if latitude and longitude share their dimensions, as on a curvilinear grid
    or a list of stations. Those two are then taken out of `wanted`."""
    north, east = (
        next((n for n in wanted if n in axes.coords and is_geographic(n, axes.coords[n], kind)), "")
        for kind in (LATITUDE, LONGITUDE)
    )
    if not (north and east and set(axes.coords[north].dims) & set(axes.coords[east].dims)):
        return {}
    given = {name: _number(name, wanted.pop(name)) for name in (north, east)}
    sizes = {**axes.coords[north].sizes, **axes.coords[east].sizes}
    latitude, longitude = (axes.coords[name].set_dims(sizes) for name in given)
    points = unit_vectors(latitude.values, longitude.values)
    return _nearest(points, unit_vectors(*given.values()), given, latitude.dims, axes)


def _along(name: str, label: Any, axes: Coordinates) -> dict[str, int]:
    """The position of a label along each dimension of the coordinate `name`."""
    coord = axes.coords.get(name)
    if coord is None:  # a dimension without labels goes by its positions in the input
        coord = axes.positions(name)
        coord = xr.Variable(name, np.arange(axes.sizes[name])) if coord is None else coord
    elif coord.dtype.kind in "iuf":
        given = {name: _number(name, label)}
        if is_geographic(name, coord, LONGITUDE):
            points = unit_vectors(0, coord.values)
            return _nearest(points, unit_vectors(0, label), given, coord.dims, axes)
        return _nearest(coord.values[..., None].astype(float), label, given, coord.dims, axes)
    found = np.flatnonzero(matching(coord.values.ravel(), label, f"positive.{name}"))
    if len(found) > 1:
        raise InputError(f"{_KEY} must name one cell, and {name} = {label!r} matches {len(found)}.")
    index = np.unravel_index(found[0], coord.shape)
    return {str(dim): int(i) for dim, i in zip(coord.dims, index, strict=True)}


def _number(name: str, label: Any) -> float:
    if isinstance(label, bool) or not isinstance(label, Real) or not np.isfinite(float(label)):
        raise InputError(f"{_KEY} needs one number for '{name}', not {label!r}.")
    return float(label)


def _nearest(
    points: np.ndarray, target: Any, given: dict[str, float], dims: Any, axes: Coordinates
) -> dict[str, int]:
    """The position of the point (..., k) that is nearest to `target` (k,).

    The target must be no further from that point than its neighbours in the grid are.
    """
    distances = np.linalg.norm(points - target, axis=-1)
    index = np.unravel_index(np.nanargmin(distances), distances.shape)
    rounding = 1e-6 * np.linalg.norm(target)  # allows for labels in float32
    reach = max([rounding, *(sizes[index] for sizes in cell_sizes(points))])
    found = {str(dim): int(i) for dim, i in zip(dims, index, strict=True)}
    if distances[index] > reach:
        nearest = {n: axes.coords[n].isel(found, missing_dims="ignore").values[()] for n in given}
        asked, offered = (
            ", ".join(f"{name} = {show(value)}" for name, value in labels.items())
            for labels in (given, nearest)
        )
        raise InputError(f"{_KEY}: {asked} lies outside the features. The nearest is {offered}.")
    return found

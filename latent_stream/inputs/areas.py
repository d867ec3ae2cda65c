"""The area weights of the columns, from latitudes or from a variable of cell areas."""

from __future__ import annotations

import re

import numpy as np
import xarray as xr

from latent_stream.config import Companion
from latent_stream.coords.axes import LATITUDE, LONGITUDE, axis_units, kind_of
from latent_stream.coords.spacing import cell_edges, is_monotonic, smallest_step, unbroken
from latent_stream.errors import InputError
from latent_stream.matrix.companions import companion
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.selection import Selected
from latent_stream.terminal import get_logger

log = get_logger(__name__)

_EVEN = 1.1
"""Cells count as evenly spaced if their widths are within this factor, as a Gaussian grid's are."""
_FEWEST_CELLS = 8
"""Fewer uneven labels are taken for chosen places, whose spacing says nothing about their area."""


def area_weights(
    data: Selected, setting: str | Companion, columns: Columns, side: str
) -> np.ndarray | None:
    """The square root of each column's cell area, so that its variance counts by that area.

    `setting` is `area_weights` in the config's section `side`. A variable that does not lie on
    the grid of the areas has the weight 1.
    """
    if setting == "none":
        return None
    key, grids = f"{side}.area_weights", columns.by_variable
    areas = [_areas(data, name, grid, setting, key) for name, grid in grids.items()]
    if all(area is None for area in areas):
        what = f"'{setting}'" if isinstance(setting, str) else "cell areas"
        raise InputError(
            f"{key} needs {'a latitude' if setting == 'coslat' else what} over the feature "
            "dimensions, and there is none. Where grid points are the samples, use "
            "x.sample_weights."
        )
    pairs = zip(areas, grids.values(), strict=True)
    weights = np.sqrt(np.concatenate([np.ones(g.size) if a is None else a for a, g in pairs]))
    # Patterns in physical units are divided by the weight. This floor is too small to affect the
    # fit, and lets a cell of no area keep its pattern.
    return np.maximum(weights, 1e-20 * weights.max())


def _areas(
    data: Selected, name: str, grid: Coordinates, setting: str | Companion, key: str
) -> np.ndarray | None:
    """The area of each of a variable's features, or None if the setting gives it none."""
    measure = _area_measure(data.source.variables[name])
    if setting == "coslat":
        return _from_latitude(data, name, grid, measure, key)
    if setting == "cell_measures":
        if measure is not None and measure not in data.source.variables:
            raise _asking_for_areas(f"The cell areas of '{name}' are in another file", measure, key)
        return (
            None if measure is None else _given(data, name, grid, Companion(variable=measure), key)
        )
    given = Companion(variable=setting) if isinstance(setting, str) else setting
    return _given(data, name, grid, given, key, measure)


def _area_measure(variable: xr.Variable) -> str | None:
    """The name after "area:" in a variable's `cell_measures` (CF section 7.2)."""
    measures = str((variable.encoding | variable.attrs).get("cell_measures"))
    return found[1] if (found := re.search(r"\barea:\s*(\S+)", measures)) else None


def _given(
    data: Selected,
    name: str,
    grid: Coordinates,
    setting: Companion,
    key: str,
    usual: str | None = None,
) -> np.ndarray | None:
    """A variable of areas for each cell, or None if it lies on another grid. A gap counts as 0."""
    variable = companion(data, name, setting, key, usual)
    if variable is None or not set(variable.dims) <= set(grid.dims):
        return None
    areas = np.nan_to_num(grid.flatten(variable).astype(np.float64), posinf=-1)
    if areas.min() < 0 or areas.max() == 0:
        raise InputError(f"The cell areas of {key} must be finite, not negative and not all zero.")
    return areas


def _asking_for_areas(cause: str, measure: str | None, key: str) -> InputError:
    return InputError(
        f'{cause}. Set {key} to the variable of cell areas, or to {{ store = "FILE", variable = '
        f'"{measure or "NAME"}" }} if another file holds it, or to "none".'
    )


def _from_latitude(
    data: Selected, name: str, grid: Coordinates, measure: str | None, key: str
) -> np.ndarray | None:
    """cos(latitude) where that is the area but for a factor, and otherwise the true areas."""
    own = None
    if measure in data.source.variables:
        own = _given(data, name, grid, Companion(variable=measure), key)
    latitudes, longitudes = (_coordinates(data, grid, kind) for kind in (LATITUDE, LONGITUDE))
    if not latitudes:
        return own
    relative = None
    if len(latitudes) == 1 and len(longitudes) <= 1:
        north, *east = (data.source.decoded(coord) for coord in (*latitudes, *longitudes))
        if "rad" not in axis_units(north) and not (np.abs(north.values) > 90.001).any():
            relative = _relative_areas(name, north, east[0] if east else None)
        elif own is None:
            raise InputError(f"coslat needs '{latitudes[0]}' in degrees, from -90 to 90.")
    if relative is None:
        if own is None:
            fault = " and ".join(latitudes) if len(latitudes) > 1 else "an irregular grid"
            cause = f"'{name}' has {fault}, so cos(latitude) does not give its cells' areas"
            raise _asking_for_areas(cause, measure, key)
        return own
    areas = grid.flatten(data.taken(relative))
    if own is None:
        return areas
    # Ratios at the poles and on land say nothing. A percent allows for areas on an ellipsoid.
    ratios = (own / np.maximum(areas, 1e-9))[(own > 0) & (areas > 1e-6 * areas.max())]
    return areas if ratios.size and ratios.max() < 1.02 * ratios.min() else own


def _coordinates(data: Selected, grid: Coordinates, kind: str) -> list[str]:
    """The grid's latitudes or longitudes. A rotated pole's serve too, since it keeps areas."""
    stored = data.source.variables
    kinds = {
        n: kind_of(n, c) for n, c in grid.coords.items() if c.dtype.kind in "iuf" and n in stored
    }
    found = [name for name in kinds if kinds[name] in (kind, f"grid_{kind}")]
    return [name for name in found if stored[name].dims == (name,)] or found


def _relative_areas(name: str, north: xr.Variable, east: xr.Variable | None) -> xr.Variable | None:
    """cos(latitude) × Δlatitude × Δlongitude, or None unless the grid has rows and columns.

    The widths are 1 along an even axis. A missing latitude gives 0.
    """
    rows, columns = _profile(north), None if east is None else _profile(east)
    if rows is None or (east is not None and columns is None):
        return None
    degrees = np.nan_to_num(rows.values.astype(np.float64), nan=90)
    areas = xr.Variable(rows.dims, np.cos(np.deg2rad(degrees)).clip(0))
    if columns is not None and columns.ndim and columns.dims == rows.dims:  # a list of places
        return areas if _is_on_a_lattice(rows.values) and _is_on_a_lattice(columns.values) else None
    for axis in (rows, columns):
        if axis is not None and axis.size >= _FEWEST_CELLS:
            labels = axis.values if is_monotonic(axis.values) else unbroken(axis.values)
            widths = np.abs(np.diff(cell_edges(labels))[:, 0])
            if is_monotonic(labels) and widths.max() > _EVEN * widths.min():
                log.info(
                    "'%s' is uneven along '%s', so cells also count by width.", name, *axis.dims
                )
                areas = areas * xr.Variable(axis.dims, widths / np.median(widths))
    return areas


def _profile(coord: xr.Variable) -> xr.Variable | None:
    """A coordinate along the one dimension in which it varies, or None if there are several."""
    for dim in map(str, coord.dims) if coord.ndim > 1 else ():
        if not ((coord.max(dim) - coord.min(dim)).values > 1e-4).any():
            coord = coord.max(dim)
    return coord if coord.ndim <= 1 else None


def _is_on_a_lattice(degrees: np.ndarray) -> bool:
    """Whether places lie whole steps apart, as those of a regular grid do once it is flattened."""
    steps = np.diff(np.unique(degrees[np.isfinite(degrees)])) / smallest_step(degrees)
    is_whole = (np.abs(steps - steps.round()) < _EVEN - 1).all()
    return bool(is_whole and (not steps.size or np.median(steps) < 1.5))

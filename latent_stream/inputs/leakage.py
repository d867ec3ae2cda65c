"""How long the responses stay correlated in time, and whether the folds leak because of it.

A model that has trained on a sample's neighbours in time has in effect seen that sample, and can
predict it from predictors that have no bearing on it, if those persist too.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import xarray as xr

from latent_stream.coords import labels
from latent_stream.coords.segments import loaded
from latent_stream.inputs.buffers import Runs
from latent_stream.linalg.autocorrelation import FADED, autocorrelations, is_autocorrelated
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.matrix.data_matrix import Block, DataMatrix
from latent_stream.matrix.lead import Lead, at_valid_time, valid_name
from latent_stream.preprocessing.steps import Baseline, Side, Step, steps_of

_MOST_STEPS, _FEWEST_STEPS, _MOST_CELLS, _MOST_COLUMNS = 2**15, 256, 2**24, 64
"""The part of the record that is looked at: its first time steps, and evenly spaced columns.
These rules of thumb keep the look under a second."""
_CELLS_AT_ONCE = 2**20
LEAK_NOTE = "The cross-validated skill may be too high"
"""How the note begins. The report finds it by this, and repeats it beside those figures."""
_LEAKING = 0.3
"""A fold leaks if even its far end has this correlation with a training sample, which then shares
about a tenth of its variance. A rule of thumb."""
_SHORT_FOLD = 1 / 12
"""Folds longer than this share of the time steps are not suspected. The usual ten are longer."""


def autocorrelation(matrix: DataMatrix, samples: Coordinates, steps: Sequence[Step]) -> np.ndarray:
    """The mean autocorrelation of Y, or of X where there is no Y, by lag from 0.

    The climatology and the trend are taken off first if the steps do so. It ends before the first
    lag at which it has faded, and so is only [1] for independent samples.
    """
    series = _series(matrix, samples, steps, "y" if matrix.y else "x")
    axis = samples.axis(samples.time_dim)
    has_dates, changes = axis is not None and labels.is_time(axis), np.diff(series, axis=0)
    # A table that is sorted by a response or by its classes is no series in time.
    is_sorted = ~(changes < 0).any(0) | ~(changes > 0).any(0)
    if len(series) < 4 or not series.size or (not has_dates and is_sorted.any()):
        return np.ones(1)
    rho = autocorrelations(series).mean(1)[: len(series) // 4 + 1]
    if not is_autocorrelated(rho[1], len(series), is_time_series=has_dates):
        return np.ones(1)
    return rho[np.logical_and.accumulate(rho > FADED)]


def _series(
    matrix: DataMatrix, samples: Coordinates, steps: Sequence[Step], side: Side
) -> np.ndarray:
    """Centred columns that vary (time steps, k), at the middle of any other sample dimension."""
    dim, fields = samples.time_dim, matrix.y if side == "y" else matrix.x
    width = sum(field.width for field in fields)
    length = min(samples.sizes[dim], _MOST_STEPS, max(_MOST_CELLS // width, _FEWEST_STEPS))
    middle = {d: slice(n // 2, n // 2 + 1) for d, n in samples.sizes.items()}
    columns = np.unique(np.linspace(0, width - 1, _MOST_COLUMNS).astype(int))
    height, parts = max(_CELLS_AT_ONCE // width, 1), []
    for start in range(0, length, height):
        region = middle | {dim: slice(start, min(start + height, length))}
        parts.append(np.hstack([f.packing.decode(f.read(region)) for f in fields])[:, columns])
    values = np.vstack(parts).astype(np.float64)
    values[np.isinf(values)] = np.nan
    extras = Block(matrix, middle | {dim: slice(0, length)}).extras
    for step in steps_of(steps, side):
        if isinstance(step, Baseline):
            values = _fitted(step, values, extras).apply(values, extras)
    seen = ~np.isnan(values)
    values = values[:, seen.any(0)]
    values -= np.nanmean(values, 0)
    return values[:, np.nanmax(values, 0) > np.nanmin(values, 0)]


def _fitted(step: Step, values: np.ndarray, extras: dict[str, np.ndarray]) -> Step:
    """The step as it learns from these few columns alone."""
    sums = np.zeros((2, step.n_sums, values.shape[1]))
    for slots, factors in zip(*step.design(extras, len(values)), strict=True):
        np.add.at(sums[0], slots, factors[:, None] * ~np.isnan(values))
        np.add.at(sums[1], slots, factors[:, None] * np.nan_to_num(values))
    return step.learn(*sums)


def may_leak(reach: int, samples: Coordinates) -> bool:
    """Whether folds whose far end lies `reach` samples from a training sample are worth a look."""
    return reach <= _SHORT_FOLD * min(samples.sizes[samples.time_dim], _MOST_STEPS)


def leak_note(rho: np.ndarray, reach: int) -> str | None:
    """The warning for such folds, if the autocorrelation `rho` is still high that far apart."""
    if reach >= len(rho) or rho[reach] <= _LEAKING:
        return None
    return (
        f"{LEAK_NOTE}: Y is autocorrelated ({rho[reach]:.2f} at lag "
        f"{reach}), so each held-out sample has near copies among those that train its model. "
        'Use consecutive folds with validation.buffer = "auto", or scheme = "forward".'
    )


def unknown_yet(codes: xr.Variable, samples: Coordinates, buffer: int | str = 0) -> int:
    """The most samples before a fold and its buffer whose Y lies after the fold's first sample.

    With a lead, a forecast that is issued at that time could not have trained on them.
    """
    dim = samples.time_dim
    runs = Runs.of(codes.max([d for d in codes.dims if d != dim]).values)
    if valid_name(samples):
        valid = loaded(at_valid_time(samples).coords[dim])
        known = valid.searchsorted(samples.coords[dim][runs.first].values, "right")
    else:
        known = runs.first + 1 - ((Lead.stored_in(samples) or Lead()).steps or 0)
    return int((runs.widened(buffer, samples).first - known).max(initial=0))


def future_notes(codes: xr.Variable, buffer: int | str, samples: Coordinates) -> tuple[str, ...]:
    """The warning for forward folds `codes`, if their buffer is shorter than the lead."""
    if not (count := unknown_yet(codes, samples, buffer)):
        return ()
    return (
        f"{LEAK_NOTE}: because of y.lead, each fold's model trains on up to {count} value(s) of Y "
        'that were not yet known at its first forecast. Set validation.buffer = "auto".',
    )

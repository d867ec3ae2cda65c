"""Which samples may train which fold's model, where the samples are a series in time.

A buffer bars the samples on each side of a fold from training its model, and the forward scheme
bars all later ones too. So each time step is barred for a run of folds, from `FIRST_BARRED` to
`LAST_BARRED`. With interleaved folds the run may pass from the last fold to fold 0.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import xarray as xr

from latent_stream.coords import labels
from latent_stream.coords.durations import Duration, month_numbers
from latent_stream.coords.headroom import reserve
from latent_stream.coords.segments import loaded
from latent_stream.coords.timeline import BYTES_PER_LABEL, is_monthly, step_of
from latent_stream.errors import InputError
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.matrix.data_matrix import FOLD
from latent_stream.matrix.field import Field

FIRST_BARRED, LAST_BARRED = "first barred", "last barred"
"""The names of the two ends of that run among the extras. Both are −1 if no fold bars the row."""
REST = -1
"""The group of the rows that train the models of all the folds asked for."""
_RADIX = 2**20
"""A group's number has three folds as its digits, so this is above the most folds."""

Extras = Mapping[str, np.ndarray]


def trains(extras: Extras, fold: int | np.ndarray) -> np.ndarray:
    """Which rows may train the model that leaves out `fold`. A column of folds gives a row each.

    Fold −1 stands for the model of all samples.
    """
    if FIRST_BARRED not in extras:
        return (extras[FOLD] != fold) | np.less(fold, 0)
    first, last = extras[FIRST_BARRED], extras[LAST_BARRED]
    after, before = first <= fold, last >= fold
    return ~np.where(first <= last, after & before, after | before) | np.less(fold, 0)


def fold_groups(extras: Extras, folds: range) -> np.ndarray:
    """A number for each row, equal for rows that are alike for these folds' models.

    It is the row's fold if only that one bars it, and `REST` if none of them does.
    """
    fold = extras[FOLD].astype(np.int64)
    own = np.where((fold >= folds.start) & (fold < folds.stop), fold, REST)
    if FIRST_BARRED not in extras:
        return own
    first, last = (extras[name].astype(np.int64) for name in (FIRST_BARRED, LAST_BARRED))
    wraps = first > last
    first, last = (
        np.where(wraps & (first >= folds.stop), folds.start, first.clip(folds.start)),
        np.where(wraps & (last < folds.start), folds.stop - 1, last.clip(max=folds.stop - 1)),
    )
    is_free = trains(extras, folds.start) & trains(extras, first.clip(max=folds.stop - 1))
    is_plain = is_free | ((first == own) & (last == own))
    return np.where(is_plain, own, own + 1 + _RADIX * (first + 1 + _RADIX * (last + 1)))


def extras_of_groups(groups: np.ndarray) -> Extras:
    """The fold and the barred folds of the rows in each of these `fold_groups`."""
    digits = (groups // _RADIX**place % _RADIX - 1 for place in range(3))
    names = FOLD, FIRST_BARRED, LAST_BARRED
    return {n: np.where(groups < _RADIX, groups, d) for n, d in zip(names, digits, strict=True)}


@dataclass(frozen=True)
class Runs:
    """The stretches of time in which the folds take turns."""

    folds: np.ndarray
    first: np.ndarray
    last: np.ndarray
    """The fold of each, and its first and last position in time."""

    @classmethod
    def of(cls, codes: np.ndarray) -> Runs:
        """From the fold of each time step, which is −1 for one in no fold."""
        reserve(codes.size * BYTES_PER_LABEL)
        used = np.flatnonzero(codes >= 0)
        starts = np.flatnonzero(np.diff(codes[used], prepend=-1))
        return cls(codes[used[starts]], used[starts], used[np.roll(starts, -1) - 1])

    def widened(self, buffer: int | str, samples: Coordinates) -> Runs:
        """With `buffer` samples, or the samples within that duration, added on each side."""
        if isinstance(buffer, int):
            return Runs(self.folds, self.first - buffer, self.last + buffer)
        if (axis := samples.axis(samples.time_dim)) is None or not labels.is_time(axis):
            raise InputError(
                f"validation.buffer is a duration, and '{samples.time_dim}' has no dates as its "
                "labels. Give a number of samples."
            )
        dates = loaded(samples.period(samples.time_dim))
        width = Duration.parse(buffer, "validation.buffer")
        if width.months and is_monthly(step_of(xr.Variable("time", np.unique(dates)))):
            dates = month_numbers(dates)
            early, late = dates[self.first] - width.months, dates[self.last] + width.months
        else:
            early, late = (width * -1).after(dates[self.first]), width.after(dates[self.last])
        return Runs(self.folds, dates.searchsorted(early), dates.searchsorted(late, "right") - 1)


def barred_folds(
    codes: xr.Variable, count: int, buffer: int | str, samples: Coordinates, *, forward: bool
) -> dict[str, Field]:
    """The extras `FIRST_BARRED` and `LAST_BARRED`, from the samples' folds `codes`."""
    dim = samples.time_dim
    others = [d for d in codes.dims if d != dim]
    along = codes.max(others)
    runs = Runs.of(along.set_dims({dim: samples.sizes[dim]}).values)
    take_turns = (np.diff(runs.folds.astype(int)) % count == 1).all()
    if (
        ((codes >= 0) & (codes != along)).any()
        or not take_turns
        or (forward and len(runs.folds) > count)
    ):
        raise InputError(
            f"{'Forward validation' if forward else 'validation.buffer'} needs folds that follow "
            f"one another along '{dim}', and these are mixed in time. Use a count of consecutive "
            'folds, or { by = "time.year" }, and set validation.groups = "none".'
        )
    runs, times = runs.widened(buffer, samples), np.arange(samples.sizes[dim])
    low = np.zeros_like(times) if forward else runs.last.searchsorted(times)
    high = runs.first.searchsorted(times, "right") - 1
    high = np.minimum(high, low + count - 1)
    ends = (np.where(low <= high, runs.folds.take(at, mode="clip"), -1) for at in (low, high))
    return {
        name: Field.of(name, values.astype(codes.dtype), (dim,), samples.sizes)
        for name, values in zip((FIRST_BARRED, LAST_BARRED), ends, strict=True)
    }


def training_sizes(barred: Mapping[str, Field], usable: np.ndarray, count: int) -> np.ndarray:
    """How many samples train each fold's model, if each time step has `usable` samples."""
    first, last = (barred[name].read_stored({}).astype(int) for name in (FIRST_BARRED, LAST_BARRED))
    weights = usable * (first >= 0)
    changes = np.bincount(first.clip(0), weights, count + 1) - np.bincount(
        last + 1, weights, count + 1
    )
    return usable.sum() - weights[first > last].sum() - changes.cumsum()[:count]

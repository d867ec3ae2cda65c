"""The samples of a record as steps in time, with holes where steps are absent."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.coords import labels
from latent_stream.coords.durations import Duration, microseconds_of, month_numbers
from latent_stream.coords.headroom import reserve
from latent_stream.coords.segments import mapped, segments
from latent_stream.errors import InputError

_SHORTEST_MONTH, _MEAN_MONTH = 27 * 86_400e6, 30.44 * 86_400e6
_MONTH_TOLERANCE = 4 * 86_400e6
"""In microseconds. Stamps of months lie within this of a whole number of mean months apart."""
BYTES_PER_LABEL = 48
"""A timeline is found with up to six int64 arrays over its labels."""
_REPEATED_DATES = (
    ", and remove repeated labels. If the clocks went back, give the times in UTC, as `timezone` "
    "in a table's import.toml does."
)

TimeStep = Duration | float
"""The usual distance between two labels: a duration for dates, and otherwise a number."""


def written_step(step: TimeStep | None) -> str | float | None:
    """A step as a result stores it."""
    return str(step) if isinstance(step, Duration) else step


def read_step(written: str | float | None) -> TimeStep | None:
    """The inverse of `written_step`."""
    return Duration.parse(written, "step") if isinstance(written, str) else written


def counts_time(axis: xr.Variable) -> bool:
    """Whether labels can measure a distance in time: dates, or numbers that rise."""
    if axis.dtype.kind not in "iuf":
        return labels.is_time(axis)
    reserve(axis.size * BYTES_PER_LABEL)
    return bool((np.diff(_as_numbers(axis)) > 0).all())


def check_rising(axis: xr.Variable, setting: str, *, strictly: bool = True) -> None:
    """Refuse dates or numbers that are missing, or not in the order of time."""
    before = np.asarray(axis[:0])
    for _, part in segments(axis):
        part = np.concatenate([before, part])
        in_order = part[1:] > part[:-1] if strictly else part[1:] >= part[:-1]
        if not in_order.all() or pd.isna(part).any():
            at = int(in_order.argmin()) if in_order.size else -1
            remedy = _REPEATED_DATES if part.dtype.kind == "M" else ", and remove repeated labels."
            raise InputError(
                f"{setting} needs the samples in the order of time, and along '{axis.dims[0]}' "
                f"{labels.show(part[at + 1])} follows {labels.show(part[at])}. Sort the data"
                f"{remedy if strictly else '.'}"
            )
        before = part[-1:]


def step_of(axis: xr.Variable) -> TimeStep | None:
    """The usual distance between rising labels, which is their lower median. None for one label."""
    if axis.size < 2:
        return None
    reserve(axis.size * BYTES_PER_LABEL)
    distances = np.diff(_as_numbers(axis))
    usual = np.quantile(distances, 0.5, method="lower")
    if not labels.is_time(axis):
        return float(usual)
    if distances.min() >= _SHORTEST_MONTH:
        months = np.diff(mapped(month_numbers, axis))
        # Steps of 4 weeks or 30 days are regular already, and would drift through the months.
        drifts = (
            np.ptp(distances) == 0 and len(distances) > 2 and labels.calendar(axis) == "standard"
        )
        is_near = np.abs(distances - months * _MEAN_MONTH) <= _MONTH_TOLERANCE + distances / 60
        if is_near.all() and not (drifts and months.max() < 12):
            return Duration(int(np.quantile(months, 0.5, method="lower")))
    return Duration(0, int(usual))


def is_monthly(step: TimeStep | None) -> bool:
    """Whether a step is of whole months, as that of seasons and years is too."""
    return isinstance(step, Duration) and step.months > 0


def _as_numbers(axis: xr.Variable) -> np.ndarray:
    return mapped(microseconds_of if labels.is_time(axis) else lambda v: v.astype(float), axis)


def clock(axis: xr.Variable, step: TimeStep) -> np.ndarray:
    """Labels as numbers: of months if the step is of months, and else of microseconds for dates."""
    return mapped(month_numbers, axis) if is_monthly(step) else _as_numbers(axis)


def clock_length(step: TimeStep) -> float:
    """A step in the unit of its `clock`."""
    return (step.months or step.microseconds) if isinstance(step, Duration) else step


@dataclass(frozen=True)
class Timeline:
    """For each position of a record, the number of steps since its first."""

    numbers: np.ndarray | range
    """They rise, and are a range where the record has no hole."""

    @classmethod
    def of(
        cls, axis: xr.Variable, step: TimeStep, setting: str, earlier: np.ndarray | None = None
    ) -> Timeline:
        """Each distance between labels counts as the nearest whole number of steps, at least 1.

        `earlier` has the `clock` of some more positions, which come before those of the axis.
        """
        reserve(axis.size * BYTES_PER_LABEL)
        times = clock(axis, step) if earlier is None else np.append(earlier, clock(axis, step))
        steps = np.diff(times) / clock_length(step)
        if np.count_nonzero(steps < 0.75) > len(steps) / 2:
            raise InputError(
                f"{setting} counts steps of {step}, and the samples along '{axis.dims[0]}' are "
                "closer than that. Resample the data."
            )
        return cls(labels.as_range(np.append(0, steps.round().clip(1).astype(np.int64).cumsum())))

    def moved(self, positions: np.ndarray, steps: int) -> np.ndarray:
        """The positions that lie `steps` later, with −1 where there is none or −1 was given."""
        numbers = self.numbers
        if isinstance(numbers, range):
            found = positions + steps
            return np.where((positions >= 0) & (found >= 0) & (found < len(numbers)), found, -1)
        wanted = numbers[positions] + steps
        found = np.searchsorted(numbers[:-1], wanted)
        return np.where((positions >= 0) & (numbers[found] == wanted), found, -1)

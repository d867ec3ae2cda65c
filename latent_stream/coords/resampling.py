"""Dividing a time axis into periods such as "5min", "MS" or "QS-DEC", in any calendar.

Times are handled as microseconds since 1970. A period is a run of units, which are calendar months
or else stretches of one fixed length, and both are counted from 1970. So the periods do not depend
on where a record begins, and new data falls into those that the training data did.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries import offsets

from latent_stream.coords.labels import time_field
from latent_stream.errors import InputError

_DAY = 86_400 * 10**6
_MONTHS = "JANFEBMARAPRMAYJUNJULAUGSEPOCTNOVDEC"
_EVEN_SHARE, _LONG_BREAK = 0.9, 5
"""Times are evenly spaced if this share of their steps lies within a fifth of the median. Among
uneven ones, such as working days, a hole is a step this many times as long as most. Both are rules
of thumb."""


@dataclass(frozen=True)
class Frequency:
    """A pandas frequency. It has either `months` or a `length`."""

    name: str
    months: int = 0
    length: int = 0
    """In microseconds."""
    anchor: int = 0
    """The month from 0, or the time, at which some period begins."""
    is_labelled_by_end: bool = False

    @classmethod
    def parse(cls, name: str, key: str) -> Frequency:
        try:
            with warnings.catch_warnings(action="error"):  # older pandas warns of "M" and "H"
                offset: Any = pd.tseries.frequencies.to_offset(name)
        except (ValueError, OverflowError, Warning):
            offset = None
        if offset is not None and 0 < offset.n <= 10**6:
            for months, begin, end, month in (
                (1, offsets.MonthBegin, offsets.MonthEnd, 1),
                (3, offsets.QuarterBegin, offsets.QuarterEnd, getattr(offset, "startingMonth", 1)),
                (12, offsets.YearBegin, offsets.YearEnd, getattr(offset, "month", 1)),
            ):
                if type(offset) in (begin, end) and months * offset.n <= 12_000:
                    by_end = type(offset) is end
                    anchor = month - 1 + by_end if months > 1 else 0
                    return cls(name, months * offset.n, 0, anchor, by_end)
            if isinstance(offset, offsets.Week):  # 1 January 1970 was a Thursday, which is day 3
                return cls(name, 0, 7 * offset.n * _DAY, (offset.weekday - 2) * _DAY, True)
            if isinstance(offset, offsets.Day):
                return cls(name, 0, offset.n * _DAY)
            if isinstance(offset, offsets.Tick) and offset.nanos % 1000 == 0:
                return cls(name, 0, offset.nanos // 1000)
        raise InputError(
            f'{key} = {name[:50]!r} is not a period. Give a pandas frequency such as "5min", "h", '
            '"D", "W", "MS", "QS-DEC" or "YS".'
        )


@dataclass(frozen=True)
class Periods:
    """The complete periods of a time axis, and the times that each one is the mean of."""

    steps: np.ndarray
    """The positions on the axis of the times that are used, in the order of time."""
    periods: np.ndarray
    """For each of those, its period, counted from 0."""
    units: np.ndarray
    """For each of those, its month or other unit, counted from 0."""
    labels: np.ndarray
    bounds: np.ndarray
    """(periods, 2): the dates at which each begins and ends."""
    middles: np.ndarray | None
    """For periods of several months, the 15th of the middle one."""
    n_incomplete: int


def find_periods(
    dates: np.ndarray, frequency: Frequency, months: Collection[int], lone_step: int | None = None
) -> Periods:
    """The periods that lack none of their times.

    A period of several months that has some of the chosen `months` is cut to those. `lone_step` is
    the length in microseconds of a record's only time, if that is known.
    """
    clock = _Clock(dates)
    order = np.argsort(clock.times, kind="stable")
    times, size = clock.times[order], frequency.months or 1

    def unit_of(at: np.ndarray) -> np.ndarray:
        return clock.month_of(at) if frequency.months else (at - anchor) // frequency.length

    anchor = frequency.anchor
    units = unit_of(times)
    shift = anchor if frequency.months else 0
    numbers, own = _runs((units - shift) // size)
    members = numbers[:, None] * size + shift + np.arange(size)  # the units of each period
    wanted = _wanted(members, frequency, months)

    distinct = _runs(times)[0]
    step = lone_step or 0
    if len(distinct) > 1:
        step = int(np.quantile(np.diff(distinct), 0.5, method="lower"))
    months_apart = round(step / _DAY / 30.4) if frequency.months and step >= 27 * _DAY else 0
    if months_apart:  # months differ in length, so they are counted
        first, last = _missing(_runs(units)[0], months_apart)
    else:
        first, last = map(unit_of, _missing(distinct, step))
    first[0], last[-1] = np.iinfo(np.int64).min, np.iinfo(np.int64).max
    is_missing = (
        np.maximum.accumulate(last)[np.searchsorted(first, members, "right") - 1] >= members
    )
    complete = ~(is_missing & wanted).any(1)

    # The one value that a yearly series has in a period stands for it, whatever its month.
    used = complete[own] & (wanted[own, units - members[own, 0]] | (months_apart >= size))
    members, wanted = members[complete], wanted[complete]
    rows, counts = np.arange(len(members)), wanted.cumsum(1)

    def start_of(at: np.ndarray) -> np.ndarray:
        return clock.month_start(at) if frequency.months else at * frequency.length + anchor

    ends = members[rows, wanted.argmax(1)], members[rows, counts.argmax(1)] + 1
    middle = members[rows, (counts > counts[:, -1:] // 2).argmax(1)]
    by_end = frequency.is_labelled_by_end
    return Periods(
        order[used],
        complete.cumsum()[own[used]] - 1,
        _runs(units[used])[1],
        clock.dates(start_of(members[:, -1] + 1) - _DAY if by_end else start_of(members[:, 0])),
        clock.dates(np.stack([start_of(end) for end in ends], 1)),
        clock.dates(start_of(middle) + 14 * _DAY) if size > 1 else None,
        int((~complete).sum()),
    )


def _runs(rising: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values and the number of each value among them. `np.unique` would sort again."""
    is_first = np.diff(rising, prepend=rising[:1] - 1) != 0
    return rising[is_first], is_first.cumsum() - 1


def _wanted(members: np.ndarray, frequency: Frequency, months: Collection[int]) -> np.ndarray:
    """Which units of each period enter its mean. A period with none of the months stays whole."""
    if frequency.months < 2:
        return np.ones(members.shape, bool)
    is_chosen = np.isin(np.arange(1, 13), list(months))
    wanted = is_chosen[members % 12]
    is_cut = wanted.any(1) & ~wanted.all(1)
    splits = (wanted[:, 0] & is_chosen[(members[:, 0] - 1) % 12]) | (
        wanted[:, -1] & is_chosen[(members[:, -1] + 1) % 12]
    )
    if (is_cut & splits).any():
        start = int((is_chosen & ~np.roll(is_chosen, 1)).argmax())
        raise InputError(
            f'resample = "{frequency.name}" would split the months {sorted(months)} between two '
            f'periods. For one mean of each season, use "YS-{_MONTHS[3 * start : 3 * start + 3]}".'
        )
    return wanted | ~wanted.any(1, keepdims=True)


def _missing(times: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """The first and the last time that is missing from each hole among rising times.

    What comes before the record is a hole too, and so is what comes after it. The factor 1.5 lies
    between a whole step and the two that one missing time makes.
    """
    gaps, longest = np.diff(times), 1.5 * step
    if step > 1 and gaps.size and np.mean(np.abs(gaps - step) <= step / 5) < _EVEN_SHARE:
        longest = _LONG_BREAK * np.quantile(gaps, _EVEN_SHARE, method="lower")
    holes = np.flatnonzero(gaps > longest)
    first, last = np.sort([times[holes] + step, times[holes + 1] - step], 0)
    before, after = times[0] - step, times[-1] + step
    return np.r_[before, first, after], np.r_[before, last, after]


class _Clock:
    """Turns dates into microseconds since 1970 and into months since then, and back."""

    def __init__(self, dates: np.ndarray) -> None:
        self.dtype = np.promote_types(dates.dtype, "M8[us]") if dates.dtype.kind == "M" else None
        self.epoch: Any = np.datetime64("1970", "us")
        if self.dtype is None:
            midnight = {"hour": 0, "minute": 0, "second": 0, "microsecond": 0}
            self.epoch = dates[0].replace(year=1970, month=1, day=1, **midnight)
        else:
            dates = dates.astype("M8[us]")
        self.times = (dates - self.epoch).astype("m8[us]").astype(np.int64)
        ends = dates[[self.times.argmin(), self.times.argmax()]]
        first, last = (time_field(ends, "year") - 1970) * 12 + time_field(ends, "month") - 1
        self.first_month, self.starts = first, self.month_start(np.arange(first, last + 2))

    def month_of(self, times: np.ndarray) -> np.ndarray:
        """A time outside the record's months counts as in the month before them, or after."""
        return self.first_month + np.searchsorted(self.starts, times, "right") - 1

    def month_start(self, months: np.ndarray) -> np.ndarray:
        if self.dtype is not None:
            return months.astype("M8[M]").astype("M8[us]").astype(np.int64)
        starts = [
            self.epoch.replace(year=1970 + m // 12, month=m % 12 + 1) for m in months.tolist()
        ]
        return np.array([start - self.epoch for start in starts], "m8[us]").astype(np.int64)

    def dates(self, times: np.ndarray) -> np.ndarray:
        if self.dtype is not None:
            return times.astype("M8[us]").astype(self.dtype)
        return self.epoch + times.astype("m8[us]").astype(object)

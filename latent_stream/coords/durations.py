"""Lengths of time, in calendar months or fixed, and dates moved by them."""

from __future__ import annotations

import datetime
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from latent_stream.coords.labels import days_since_1970, time_field
from latent_stream.errors import InputError

_CALENDAR_UNIT = re.compile(r"(\d*)\s*(?:(M[SE]?|months?)|(Q[SE]?)|(Y[SE]?|years?))")
_WEEKS_OR_DAYS = re.compile(r"\s*(?<![a-z])(?:(w)(?:eeks?)?|(d))(?![a-z])")
"""pandas knows weeks only as W, and warns about d for D."""
_DAY = 86_400 * 10**6
_LONGEST_MONTHS = 12 * 200
"""NumPy's dates of nanoseconds span 584 years, so a longer move could overflow."""


@dataclass(frozen=True)
class Duration:
    """A whole number of calendar months, or else of microseconds."""

    months: int = 0
    microseconds: int = 0

    @classmethod
    def parse(cls, text: str, setting: str) -> Duration:
        """From text such as "3 months", "1 year", "10 days" or "2h", which `setting` gave."""
        if found := _CALENDAR_UNIT.fullmatch(text.strip()):
            duration = cls(int(found[1] or 1) * (1 if found[2] else 3 if found[3] else 12))
        else:
            try:
                has_unit = re.search("[A-Za-z]", text)
                spelled = _WEEKS_OR_DAYS.sub(lambda unit: (unit[1] or unit[2]).upper(), text)
                length = pd.Timedelta(spelled) if has_unit else pd.NaT
            except (ValueError, OverflowError):
                length = pd.NaT
            duration = cls(0, -1 if pd.isna(length) else length // pd.Timedelta(1, "us"))
        if duration.microseconds < 0 or duration.months > _LONGEST_MONTHS:
            raise InputError(
                f'{setting} = {text!r} is not a duration such as "3 months", "10 days" or "2h". '
                "Give one of those, or a count without quotes."
            )
        return duration

    @property
    def mean_seconds(self) -> float:
        """Its length, with each month a twelfth of a Julian year."""
        return (self.months * _DAY * 365.25 / 12 + self.microseconds) / 1e6

    def __mul__(self, count: int) -> Duration:
        return Duration(self.months * count, self.microseconds * count)

    def __str__(self) -> str:
        if self.months:
            return f"{self.months} month{'s' * (self.months != 1)}"
        return str(pd.Timedelta(self.microseconds, "us")).removesuffix(" 00:00:00")

    def after(self, dates: np.ndarray, *, are_monthly: bool = False) -> np.ndarray:
        """The dates this much later. A day that the later month lacks becomes its last.

        If the dates stand for months, those in the middle or on the last day of one stay there.
        """
        if not self.months:
            return dates + _timedelta(dates, self.microseconds)
        start, end, later_start, later_end = (
            _month_starts(dates, count) for count in (0, 1, self.months, self.months + 1)
        )
        day = _timedelta(dates, _DAY)
        offset, length, later_length = dates - start, end - start, later_end - later_start
        is_last = (offset >= later_length) | (are_monthly & (offset >= length - day))
        moved = np.where(is_last, later_length - day + offset % day, offset)
        return later_start + np.where(are_monthly & (2 * offset == length), later_length / 2, moved)


def _timedelta(dates: np.ndarray, microseconds: int) -> Any:
    """A length that can be added to these dates, in the coarsest of two units that holds it."""
    if dates.dtype.kind != "M":
        return datetime.timedelta(microseconds=microseconds)
    seconds, rest = divmod(microseconds, 10**6)
    return np.timedelta64(microseconds, "us") if rest else np.timedelta64(seconds, "s")


def _month_starts(dates: np.ndarray, later: int) -> np.ndarray:
    """The start of the month that is `later` months after each date's."""
    if dates.dtype.kind == "M":
        return (dates.astype("M8[M]") + later).astype(np.promote_types(dates.dtype, "M8[s]"))

    def start(date: Any) -> Any:
        years, month = divmod(date.month - 1 + later, 12)
        midnight = dict.fromkeys(("hour", "minute", "second", "microsecond"), 0)
        return date.replace(year=date.year + years, month=month + 1, day=1, **midnight)

    return np.asarray(np.frompyfunc(start, 1, 1)(dates), object)


def month_numbers(dates: np.ndarray) -> np.ndarray:
    """The number of each date's month, counted through the years."""
    return 12 * time_field(dates, "year").astype(np.int64) + time_field(dates, "month")


def microseconds_of(dates: np.ndarray) -> np.ndarray:
    """The dates as microseconds since 1970, in their own calendar."""
    if dates.dtype.kind == "M":
        return dates.astype("M8[us]").view(np.int64)
    return np.round(days_since_1970(dates) * 86_400_000).astype(np.int64) * 1000

"""CF time coordinates (CF section 4.4): from counts since an epoch to dates, in any calendar."""

from __future__ import annotations

import datetime
import re
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import cftime
import numpy as np
import xarray as xr

from latent_stream.coords.segments import SEGMENT, lazily
from latent_stream.errors import InputError

NOT_A_TIME = np.iinfo(np.int64).min
"""The integer that xarray decodes to NaT."""
MICROSECONDS = "microseconds since 1970-01-01"

_CALENDARS = {
    **dict.fromkeys(("gregorian", "utc", ""), "standard"),
    **dict.fromkeys(("365", "365_day", "365_days", "no_leap"), "noleap"),
    **dict.fromkeys(("366", "366_day", "366_days"), "all_leap"),
    **dict.fromkeys(("360", "360_days"), "360_day"),
    "tai": "proleptic_gregorian",
}
"""Other spellings of the calendars. Leap seconds are not counted."""
_UNITS = re.compile(r"\s*(\w+)\s+since\s+(.+)", re.IGNORECASE)
_YEAR_AND_MONTH = re.compile(r"(\d+)(?:-(\d+))?")
_MONTHS_IN = {"month": 1, "mon": 1, "year": 12, "yr": 12}


def has_time_units(attrs: Mapping[Any, Any]) -> bool:
    return _UNITS.match(str(attrs.get("units"))) is not None


def calendar_name(attrs: Mapping[Any, Any]) -> str:
    """The calendar that the attributes name, as cftime spells it."""
    name = str(attrs.get("calendar", "")).strip().lower()
    return _CALENDARS.get(name, name)


def decode_times(counts: xr.Variable) -> xr.Variable:
    """Unpacked counts with time units as dates, lazily. They stay numbers if nothing reads them.

    A missing count is NaN or `NOT_A_TIME`.
    """
    parts = _UNITS.match(str(counts.attrs["units"]))
    assert parts is not None
    unit, epoch, calendar = parts[1].lower(), parts[2].strip(), calendar_name(counts.attrs)
    if short := _YEAR_AND_MONTH.fullmatch(epoch):
        epoch = f"{short[1]}-{short[2] or 1}-1"
    if re.match(r"0+-", epoch) and calendar in ("standard", "julian"):
        calendar = "proleptic_gregorian"  # the nearest calendar that has a year 0
    coded, units = counts.copy(deep=False), f"{unit} since {epoch}"
    try:
        if months := _MONTHS_IN.get(unit.removesuffix("s")):
            start = cftime.num2date(0, f"days since {epoch}", calendar)
            coded = lazily(partial(_add_months, start, months), counts, np.int64)
            units = MICROSECONDS
        coded.attrs = counts.attrs | {"units": units, "calendar": calendar}
        return _as_dates(coded)
    except (ValueError, OverflowError) as error:
        if isinstance(error, InputError):
            raise
        return counts


def _as_dates(counts: xr.Variable) -> xr.Variable:
    """NumPy's dates where they hold all the values, and otherwise cftime's."""
    with warnings.catch_warnings(action="ignore"):  # about dates past NumPy's range
        dates = xr.coders.CFDatetimeCoder().decode(counts)
        if dates.dtype == object:
            # Where some dates are past NumPy's range, the parts inside it must be cftime too.
            known = lazily(_refuse_missing, counts, counts.dtype)
            dates = xr.coders.CFDatetimeCoder(use_cftime=True).decode(known)
        return dates.load() if dates.size <= SEGMENT else dates


def _is_missing(counts: np.ndarray) -> np.ndarray:
    return np.isnan(counts) | (counts == NOT_A_TIME)


def _refuse_missing(counts: np.ndarray) -> np.ndarray:
    """cftime has no missing date, and would give the epoch for one."""
    if _is_missing(counts).any():
        raise InputError("A time is missing or was never written. Correct it, or cut it out.")
    return counts


def _add_months(start: cftime.datetime, months: int, counts: np.ndarray) -> np.ndarray:
    """The dates `counts` × `months` calendar months after `start`, in `MICROSECONDS`.

    A fraction is that share of the month in which it falls. CF follows UDUNITS, whose month is
    30.44 days, and advises against the unit; the files that use it count calendar months.
    """
    known = ~_is_missing(counts)
    # Rounding keeps a twelfth of a year that was stored as float32 out of the month before.
    elapsed = counts[known].astype(np.float64) * months
    elapsed = np.where(np.abs(elapsed - elapsed.round()) < 2e-3, elapsed.round(), elapsed)
    whole, back = np.unique(np.floor(elapsed).astype(int), return_inverse=True)
    first, last = (np.array([_months_after(start, int(n) + i) for n in whole]) for i in (0, 1))
    seconds = np.round(elapsed % 1 * (last - first)[back] / 1e6).astype(np.int64)
    out = np.full(counts.shape, NOT_A_TIME)
    out[known] = first[back] + seconds * 10**6
    return out


def _months_after(start: cftime.datetime, count: int) -> int:
    """The same day of a later month, or that month's last day, in `MICROSECONDS`."""
    years, month = divmod(start.month - 1 + count, 12)
    first = start.replace(year=start.year + years, month=month + 1, day=1)
    date = first + datetime.timedelta(days=min(start.day, first.daysinmonth) - 1)
    return int(cftime.date2num(date, MICROSECONDS, start.calendar))

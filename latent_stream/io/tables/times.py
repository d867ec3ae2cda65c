"""Dates and times as people write them, read to the nanosecond."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from latent_stream.errors import InputError
from latent_stream.io.tables.numbers import matches, read_numbers
from latent_stream.io.tables.options import Options

NOT_A_TIME = np.iinfo(np.int64).min
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_MONTH = rf"\d\d?|(?:{'|'.join(MONTHS)})[a-z]*"
_DATE = (
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<a>\d{{4}}|{_MONTH})(?P<mark>[-/. ]) ?(?P<b>{_MONTH})[-/., ] ?(?P<c>\d{{4}}|\d\d?)"
)
YEAR = r"(?:1[6-9]|2[0-2])\d\d"
HOUR_DOT_MINUTE = r"(?:[01]?\d|2[0-3])\.[0-5]\d"
"""A time of day such as 18.30. Only the name of its column tells it from a number."""
TIME_OF_DAY = r"\d\d?(?::\d\d(?::\d\d(?:[.,]\d+)?)?|\.\d\d\.\d\d(?:[.,]\d+)?) ?(?:[ap]m)?"
_TIMESTAMP = (
    rf"^{_DATE}(?:[t ,_]+(?P<hour>\d\d?)[:.](?P<minute>\d\d)"
    r"(?:[:.](?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?\s*(?P<half>[ap]m)?"
    r"\s*(?:(?P<utc>z|utc|gmt)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?)?))?$"
)
# Name: (the epoch in seconds after 1970, seconds per unit, ticks per second that are kept).
_COUNTS = {"excel": (-25569 * 86400, 86400, 10**3), "unix": (0, 1, 10**6)}
_EXCEL_DAYS = (20_000, 80_000)  # the years 1954 to 2119, in days since 1899-12-30

Parsed = tuple[np.ndarray, np.ndarray]
"""Per cell, nanoseconds since 1970 (or `NOT_A_TIME`), and whether the cell gave a UTC offset."""


@dataclass(frozen=True)
class Cells:
    """A run of one column's text, and a way to tell the user where a cell is."""

    text: pa.Array
    decimal: str
    describe: Callable[[int], str]

    def refuse(self, wrong: np.ndarray, problem: str) -> None:
        """Raise an error about the first cell that the mask `wrong` marks, if there is one."""
        if wrong.any():
            raise InputError(f"{self.describe(int(wrong.argmax()))} {problem}")


def looks_like_date(text: pa.Array) -> np.ndarray:
    """A time such as 18.00.00 is no date, since no month is numbered 0 or past 31."""
    is_time = matches(text, r"\d\d?\.(?:00|3[2-9]|[45]\d)\.\d\d")
    return matches(text, rf"{_DATE}(?:[t ,_]+\d.*)?") & ~is_time


def may_count_days(values: np.ndarray) -> bool:
    """Whether numbers are all in the range of a spreadsheet's dates."""
    return bool(((values > _EXCEL_DAYS[0]) & (values < _EXCEL_DAYS[1])).all())


class TimeParser:
    """Reads the runs of one column, in order, as nanoseconds since 1970."""

    def __init__(self, column: Iterable[Cells], options: Options) -> None:
        self._timezone, self._format = options.timezone, options.date_format
        # Finding the order takes a pass over the column, which ISO dates are spared.
        self._order = cache(lambda: options.date_order or self._find_order(column))
        self.found_order: str | None = None
        self._last_wall = self._last_utc = NOT_A_TIME
        self.is_utc = bool(options.timezone)
        self._zoned: bool | None = None

    def read(self, cells: Cells) -> np.ndarray:
        filled = ~matches(cells.text, "")
        if self._format:
            times, zoned = _read_formatted(cells, self._format)
        else:
            times, zoned = _read_iso(cells.text) or _read_written(cells, self._order())
        cells.refuse(
            filled & (times == NOT_A_TIME),
            "is not a date that can be read, between the years 1678 and 2261. Correct it, give "
            "the spelling with --date-format, or keep the text with --date-format none.",
        )
        self.is_utc |= bool(zoned.any())
        if self._timezone:
            return np.where(zoned, times, self._to_utc(cells, np.where(zoned, NOT_A_TIME, times)))
        if self._zoned is None and filled.any():
            self._zoned = bool(zoned[filled][0])
        cells.refuse(
            filled & (zoned != self._zoned),
            "mixes times with and without a UTC offset. Name the zone of those without one, "
            "such as --timezone Europe/Berlin.",
        )
        return times

    def _find_order(self, column: Iterable[Cells]) -> str | None:
        self.found_order = _find_order(column)
        return self.found_order

    def _to_utc(self, cells: Cells, wall: np.ndarray) -> np.ndarray:
        """Local times as UTC. When the clocks go back, a repeated hour is the later one."""
        seen = np.maximum.accumulate(np.r_[self._last_wall, wall])
        naive = pd.DatetimeIndex(wall.view("M8[ns]"))
        one, other = (
            naive.tz_localize(self._timezone, np.full(len(wall), summer), "NaT").asi8
            for summer in (True, False)
        )
        utc = np.where(wall > seen[:-1], np.minimum(one, other), np.maximum(one, other))
        cells.refuse(
            (utc == NOT_A_TIME) & (wall != NOT_A_TIME),
            f"was skipped when the clocks went forward in {self._timezone}. Correct --timezone.",
        )
        cells.refuse(
            (one != other) & (utc <= np.r_[self._last_utc, utc[:-1]]),
            f"came twice in {self._timezone}, and the order of the rows does not tell which is "
            "meant. Export the rows oldest first, or with UTC offsets.",
        )
        self._last_wall, self._last_utc = seen[-1], utc[-1]
        return utc


def _read_iso(text: pa.Array) -> Parsed | None:
    """ISO 8601, by Arrow's fast cast. None unless every cell is written so."""
    for zone in (None, "UTC"):
        try:
            # One cell is tried first, because a cast that fails in every cell is slow.
            text[:1].cast(pa.timestamp("ns", zone))
            times = text.cast(pa.timestamp("ns", zone))
        except pa.ArrowInvalid:
            continue
        return times.cast(pa.int64()).to_numpy(), np.full(len(text), zone is not None)
    return None


def _read_formatted(cells: Cells, date_format: str) -> Parsed:
    """Times in the user's `--date-format`."""
    zoned = np.full(len(cells.text), date_format == "unix" or "%z" in date_format.lower())
    if date_format in _COUNTS:
        epoch, unit, ticks = _COUNTS[date_format]
        seconds = read_numbers(cells.text, cells.decimal)[0] * unit + epoch
        valid = abs(seconds) < 9.2e9  # 2⁶³ nanoseconds
        times = np.rint(np.where(valid, seconds, 0) * ticks).astype(np.int64) * (10**9 // ticks)
        return np.where(valid, times, NOT_A_TIME), zoned
    try:
        read = pd.to_datetime(cells.text.to_pylist(), format=date_format, errors="coerce", utc=True)
        return read.as_unit("ns").asi8, zoned
    except ValueError as error:
        raise InputError(f"--date-format {date_format!r} cannot be used: {error}") from None


class _DateParts:
    """The named groups of `_TIMESTAMP` for each cell. An absent one is "", or 0 as a number.

    `a`, `b` and `c` are the three parts of the date, in the order in which they are written.
    """

    def __init__(self, text: pa.Array) -> None:
        groups = pc.extract_regex(pc.utf8_lower(text), _TIMESTAMP)
        self.matched = groups.is_valid().to_numpy(zero_copy_only=False)
        self._parts = {
            field.name: part.fill_null("")
            for field, part in zip(groups.type, groups.flatten(), strict=True)
        }

    def match(self, name: str, pattern: str) -> np.ndarray:
        return matches(self._parts[name], pattern)

    def number(self, name: str) -> np.ndarray:
        part = self._parts[name]
        if name == "fraction":
            part = pc.utf8_rpad(part, 9, "0")
        words = part.dictionary_encode()
        numbers = [
            int(word or 0) if word[:1] <= "9" else MONTHS.index(word[:3]) + 1
            for word in words.dictionary.to_pylist()
        ]
        return np.array(numbers, np.int64)[words.indices.to_numpy()]

    def orders(self, given: str | None) -> np.ndarray:
        """Each date's order where its spelling shows it, else `given`, else ""."""
        long_year = self.match("c", r"\d{4}")
        return np.select(
            [
                self.match("a", r"\d{4}"),
                self.match("a", "[a-z]+"),
                self.match("b", "[a-z]+") & (long_year | (given != "ymd")),
                self.match("mark", r"\.") & long_year & (given is None),
            ],
            ["ymd", "mdy", "dmy", "dmy"],
            given or "",
        )


def _find_order(column: Iterable[Cells]) -> str | None:
    """Day or month first, as shown by the first date that can be read in only one way."""
    for cells in column:
        if _read_iso(cells.text):
            continue
        parts = _DateParts(cells.text)
        undecided = (parts.orders(None) == "") & parts.match("c", r"\d{4}")
        day_first, month_first = (undecided & (parts.number(part) > 12) for part in "ab")
        if (decisive := day_first | month_first).any():
            return "dmy" if day_first[decisive.argmax()] else "mdy"
    return None


def _read_written(cells: Cells, order: str | None) -> Parsed:
    """Dates such as 14/03/2024 or March 14, 2024, each with an optional time of day."""
    parts = _DateParts(cells.text)
    orders = parts.orders(order)
    cells.refuse(
        parts.matched & (orders == ""),
        "may have the day or the month first, and no other date settles it. "
        "Pass --date-order dmy, mdy or ymd.",
    )
    a, b, c = (parts.number(part) for part in "abc")
    year = np.where(orders == "ymd", a, c)
    # Two-digit years follow POSIX strptime: 69 to 99 are in the 1900s, and 00 to 68 in the 2000s.
    year = year + np.select([year < 69, year < 100], [2000, 1900], 0)
    month = np.where(orders == "mdy", a, b)
    day = np.select([orders == "dmy", orders == "mdy"], [a, b], c)
    months = ((year - 1970) * 12 + month - 1).astype("M8[M]")
    days = months.astype("M8[D]") + (day - 1).astype("m8[D]")
    valid = parts.matched & (month >= 1) & (month <= 12) & (days.astype("M8[M]") == months)
    seconds, valid_time = _seconds_of_day(parts)
    valid &= valid_time & (year >= 1678) & (year <= 2261)
    times = (days.astype(np.int64) * 86400 + seconds) * 10**9 + parts.number("fraction")
    zoned = parts.match("utc", ".+") | parts.match("sign", ".")
    return np.where(valid, times, NOT_A_TIME), zoned


def _seconds_of_day(parts: _DateParts) -> tuple[np.ndarray, np.ndarray]:
    """Seconds after midnight, less any UTC offset, and whether a clock can show that time."""
    hour, minute, second = (parts.number(part) for part in ("hour", "minute", "second"))
    twelve_hour = parts.match("half", ".m")
    valid = (minute < 60) & (second < 60) & ~(twelve_hour & (hour > 12))
    hour = np.where(twelve_hour, hour % 12 + 12 * parts.match("half", "pm"), hour)
    seconds = hour * 3600 + minute * 60 + second
    offset = parts.number("zone_hour") * 3600 + parts.number("zone_minute") * 60
    valid &= (seconds <= 86400) & (offset < 86400)
    return seconds - np.where(parts.match("sign", "-"), -offset, offset), valid

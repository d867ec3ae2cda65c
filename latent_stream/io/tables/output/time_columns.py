"""Which of the labels hold dates, and which hold the times of day that go with them."""

from __future__ import annotations

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import SAMPLE_CELLS
from latent_stream.io.tables.columns.roles import Roles
from latent_stream.io.tables.names import CLOCK_NAME, TIME_NAME, name_key
from latent_stream.io.tables.numbers import matches, read_numbers
from latent_stream.io.tables.options import Options
from latent_stream.io.tables.output.labels import Column, Spill, without_gaps
from latent_stream.io.tables.times import (
    HOUR_DOT_MINUTE,
    TIME_OF_DAY,
    looks_like_date,
    may_count_days,
)


class TimeColumns:
    """`named` are the columns that `--label` names, which stay as they are written."""

    def __init__(
        self, spill: Spill, names: list[str], roles: Roles, options: Options, named: list[int]
    ) -> None:
        self._spill, self._names, self._format = spill, names, options.date_format
        self._has_index = bool(roles.index)
        self._free = [n for n in roles.labels if n not in named]
        dated = [n for n in self._free if self.holds_times([n], is_index=False)]
        # A time such as 18.00.00 also looks like a date.
        clocks = [clock for n in dated for clock in self._time_of_day(n)]
        self.dated = [n for n in dated if n not in clocks]

    def as_index(self) -> list[int]:
        """The only column of dates, with its times of day. Of several, none is chosen."""
        return self.dated + self._time_of_day(self.dated[0]) if len(self.dated) == 1 else []

    def holds_times(self, columns: list[int], *, is_index: bool) -> bool:
        """Whether these columns, joined by spaces, are to be read as times."""
        column = self._spill.column(columns)
        is_named = TIME_NAME.fullmatch(name_key(self._names[columns[0]]))
        if self._format == "none":
            return False
        if self._format and (is_index or (is_named and not self._has_index)):
            return True
        if is_named and not self._format:
            _refuse_day_counts(column)
        return _holds_dates(column)

    def _time_of_day(self, date: int) -> list[int]:
        """A column beside one of bare dates, if it gives the times that those lack."""
        dates = self._spill.column([date])
        if self._format or ":" in next(dates()).text[0].as_py():
            return []
        # Dates such as 10.03.04 look like times too, so then the name must tell.
        is_clear = not _holds_times_of_day(dates)
        for n in (n for n in (date + 1, date - 1) if n in self._free):
            is_named = bool(CLOCK_NAME.fullmatch(name_key(self._names[n])))
            may_be = is_named or (is_clear and n > date)
            if may_be and _holds_times_of_day(self._spill.column([n]), is_named=is_named):
                return [n]
        return []


def _holds_dates(column: Column) -> bool:
    """Whether dates are at least half of the first filled cells."""
    for cells in column():
        text = without_gaps(cells).text
        if len(filled := text.filter(~matches(text, ""))[:SAMPLE_CELLS]):
            return bool(2 * looks_like_date(filled).sum() >= len(filled))
    return False


def _holds_times_of_day(column: Column, *, is_named: bool = False) -> bool:
    """`is_named` says that the column is named like a time."""
    pattern = f"{TIME_OF_DAY}|{HOUR_DOT_MINUTE}" if is_named else TIME_OF_DAY
    return bool(matches(next(column()).text, pattern).all())


def _refuse_day_counts(column: Column) -> None:
    """A date column of numbers near 45000 has most likely lost its format in a spreadsheet."""
    cells = next(column())
    if may_count_days(read_numbers(cells.text[:SAMPLE_CELLS], cells.decimal)[0]):
        raise InputError(
            f"{cells.describe(0)} may be a spreadsheet's count of days. Pass --date-format excel "
            "to read it as a date, or --date-format none to keep the number."
        )

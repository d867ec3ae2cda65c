"""Tables whose dates are spread over columns, as those of climate indices are."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latent_stream.coords.axes import SAMPLE_ID
from latent_stream.io.tables.blocks import Block, TableFile
from latent_stream.io.tables.names import TIME_NAME, name_key, name_keys
from latent_stream.io.tables.numbers import as_text, matches
from latent_stream.io.tables.options import Options, listed
from latent_stream.io.tables.times import MONTHS, YEAR, looks_like_date

_TIME = "time"
_PARTS = (
    "#?(?:year|yr|yy|yyyy|jahr|column_1)",
    "month|mon|mo|mm|mth|monat|seas|season|column_2",
    "day|dy|dd",
    "hour|hr|hh",
)
_MINUTE = "minute|mn"
_SEASONS = ["djf", "jfm", "fma", "mam", "amj", "mjj", "jja", "jas", "aso", "son", "ond", "ndj"]
"""Running means of three months, each of which is dated by its middle month."""
_MONTH = rf"0?[1-9]|1[0-2]|(?:{'|'.join(MONTHS)})[a-z]*|{'|'.join(_SEASONS)}"
_YEAR_AND_MONTH = rf"({YEAR})[-/m]?(0[1-9]|1[0-2])"

Reshape = Callable[[TableFile], TableFile]


def find_calendar(file: TableFile, first: Block, options: Options) -> Reshape | None:
    """A function that gives such a table one column of dates, or None for any other table."""
    if options.date_format:
        return None
    keys = list(map(name_key, file.names))
    if not _has_month_columns(keys, first):
        return _find_date_parts(keys, first, options)
    if name_keys(options.named_columns) & (set(keys[:13]) - set(keys[13:])):
        return None  # an option takes the year or a month as the column that it is
    return lambda own: _one_row_per_month(own, options.y[0] if options.y else "value")


def _has_month_columns(keys: list[str], first: Block) -> bool:
    """Whether a column of years comes before the twelve months, by name or by number."""
    months = [key[:3] if re.fullmatch(_MONTH, key) else key for key in keys[1:13]]
    numbers = [str(month) for month in range(1, 13)]
    return bool(
        (keys[0] == "" or re.fullmatch(_PARTS[0], keys[0]))
        and (months == MONTHS or [month.lstrip("0") for month in months] == numbers)
        and matches(as_text(first.columns[0]), YEAR).all()
    )


def _find_date_parts(keys: list[str], first: Block, options: Options) -> Reshape | None:
    """The function that joins columns such as year and month, if they label the samples."""
    index = name_keys(options.index)
    # Samples that have ids of their own keep their year and month as properties.
    has_ids = not index and any(map(SAMPLE_ID.fullmatch, keys))
    parts = [] if has_ids else _date_columns(keys, first)
    if not parts or (index and index != {keys[n] for n in parts}):
        return None
    dates = _dates(first, parts)
    # Where the dates repeat, the year and the month are more likely properties of the samples.
    if not looks_like_date(dates).all() or not (index or len(dates.unique()) == len(dates)):
        return None
    named = name_keys(options.y + options.label + options.feature)
    return lambda own: _with_dates(own, [keys[n] for n in parts], named)


def _date_columns(keys: list[str], first: Block) -> list[int]:
    """The columns of the year, the month and any finer parts, or one of months such as 2024-03."""
    timed = [n for n, key in enumerate(keys) if TIME_NAME.fullmatch(key)]
    for n in timed or [n for n, key in enumerate(keys) if key in ("month", "period", "yyyymm")]:
        if matches(as_text(first.columns[n]), _YEAR_AND_MONTH).all():
            return [n]
    parts: list[int] = []
    for pattern in () if timed else (*_PARTS, _MINUTE):
        found = [n for n, key in enumerate(keys) if n not in parts and re.fullmatch(pattern, key)]
        if not found:
            break
        parts.append(found[0])
    is_valid = len(parts) > 1 and matches(as_text(first.columns[parts[1]]), _MONTH).all()
    return parts if is_valid and matches(as_text(first.columns[parts[0]]), YEAR).all() else []


def _dates(block: Block, parts: list[int]) -> pa.Array:
    """Text such as 2024-3-1 0:00. A month is dated by its first day."""
    text = [pc.utf8_lower(as_text(block.columns[n])) for n in parts]
    if len(text) == 1:
        return pc.replace_substring_regex(text[0], f"^{_YEAR_AND_MONTH}$", r"\1-\2-01")
    text[1] = pc.coalesce(pa.array(MONTHS).take(pc.index_in(text[1], pa.array(_SEASONS))), text[1])
    text[4:] = [pc.utf8_lpad(minute, 2, "0") for minute in text[4:]]
    year, month, day, hour, minute = text + ["1", "0", "00"][len(text) - 2 :]
    return pc.binary_join_element_wise(year, "-", month, "-", day, " ", hour, ":", minute, "")


def _with_dates(file: TableFile, keys: list[str], named: set[str]) -> TableFile:
    """The table with a last column of dates, in place of their parts unless those are `named`."""
    own = list(map(name_key, file.names))
    if not set(keys) <= set(own):
        return file  # its columns differ from the first file's, which is reported later
    parts = [own.index(key) for key in keys]
    kept = [n for n in range(len(own)) if n not in parts or own[n] in named]

    def dated(block: Block) -> Block:
        return replace(block, columns=[*(block.columns[n] for n in kept), _dates(block, parts)])

    note = f"The dates are made of {listed([file.names[n] for n in parts])}."
    names, numbers = [*(file.names[n] for n in kept), _TIME], (*(n + 1 for n in kept), 0)
    return replace(_series(file, names, dated, note), numbers=numbers)


def _one_row_per_month(file: TableFile, name: str) -> TableFile:
    """A year and twelve values in each row, as one series. Any annual means are left out."""

    def melted(block: Block) -> Block:
        rows, months = np.divmod(np.arange(12 * len(block.lines)), 12)
        years, lines = as_text(block.columns[0]).take(rows), block.lines[rows]
        dates = _dates(replace(block, columns=[years, pa.array(months + 1)]), [0, 1])
        values = block.columns[1:13]
        if len({column.type for column in values}) > 1:
            values = [as_text(column) for column in values]
        series = pa.concat_arrays(values).take(months * len(block.lines) + rows)
        return Block([series, dates], lines, block.origin)

    note = f"The years and months of {file.origin.file} are one series, {name!r}."
    return _series(file, [name, _TIME], melted, note)


def _series(
    file: TableFile, names: list[str], convert: Callable[[Block], Block], note: str
) -> TableFile:
    return replace(
        file,
        names=names,
        blocks=lambda: map(convert, file.blocks()),
        ids=(_TIME,),
        dim=_TIME,
        notes=(*file.notes, note),
    )

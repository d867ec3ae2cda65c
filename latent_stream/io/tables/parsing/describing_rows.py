"""Rows under the header that are not samples, such as units, limits or wavelengths."""

from __future__ import annotations

import re
from collections import Counter

from latent_stream.errors import InputError
from latent_stream.io.tables.names import AXIS_NAME, is_id_name, name_key
from latent_stream.io.tables.options import listed
from latent_stream.io.tables.parsing.head import (
    MOST_DESCRIBING_ROWS,
    Row,
    count_by_column,
    is_row_of_wavelengths,
    words_above_numbers,
)

_DESCRIBES = re.compile(
    r"(eng(ineering|\.)? ?)?units?|description|(data ?)?type|min(imum)?|max(imum)?|[lu][sc]l"
    r"|(low|high|lower|upper)[ _](limit|range)|range[ _](low|high)|zero|span|target|set ?point"
)

_DATED_ROWS = 10  # the end of the head is past any such rows, so it shows which columns hold dates


def refuse_describing_rows(file: str, header: Row, below: list[Row]) -> None:
    """Refuse such rows, since any of them could also be a sample or the true header."""
    if (last := _last_describing(below)) is None:
        return
    row, data = below[last], f"--first-line {below[last + 1].line}"
    end = f"; if the table ends above it, --last-line {row.line - 1}" if last else ""
    raise InputError(
        f"{file}, line {row.line} is unlike the rows below it: {listed(row.cells)}. If it "
        f"describes the columns, as units do, pass --header-line {header.line} {data}; if it "
        f"holds their names, --header-line {row.line} {data}; if it is a sample, "
        f"--first-line {below[0].line}{end}."
    )


def _last_describing(rows: list[Row]) -> int | None:
    """The position of the last such row. Once samples have begun, only a second header counts."""
    width, tail = max(len(row.cells) for row in rows), rows[-_DATED_ROWS:]
    is_dated = 2 * count_by_column(width, [row.is_date for row in tail]) > len(tail)
    first_cells = Counter(name_key(row.cells[0]) for row in rows)
    last, has_begun = None, False
    for n, row in enumerate(rows[:-1][:MOST_DESCRIBING_ROWS]):
        dated, later, key = is_dated[: len(row.cells)], rows[n + 1 :], name_key(row.cells[0])
        if (row.is_date & dated).any():  # a row with its date is a sample
            break
        words = words_above_numbers(row, later)
        if has_begun:
            describes = bool(words) and not row.has_numbers and _starts_a_table(rows, n)
        else:
            is_named_so = _DESCRIBES.fullmatch(key) or (words and key in ("", "-"))
            describes = bool(
                words > len(row.numbers)
                or (row.is_word & dated).any()
                or (is_named_so and first_cells[key] == 1)
                or is_row_of_wavelengths(row, later)
            )
            has_begun = not (describes or words)
        if describes:
            last = n
    return last


def _starts_a_table(rows: list[Row], n: int) -> bool:
    """Whether row `n` follows a blank line and lies right on data, or starts like a header."""
    key = name_key(rows[n].cells[0])
    is_apart = rows[n - 1].last_line + 1 < rows[n].line == rows[n + 1].line - 1
    return is_apart or is_id_name(key) or bool(AXIS_NAME.fullmatch(key))

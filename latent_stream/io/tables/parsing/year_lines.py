"""The layouts of climate indices, whose lines start with a year and often have no header."""

from __future__ import annotations

import itertools

import numpy as np

from latent_stream.io.tables.names import tidy_name
from latent_stream.io.tables.options import Options
from latent_stream.io.tables.parsing.head import Layout, Row
from latent_stream.io.tables.times import MONTHS


def find_year_lines(file: str, head: list[Row], options: Options) -> Layout | None:
    """The layout of a file that has on each line a year and its twelve months.

    Its last line may be short. NOAA's PSL puts the first and the last year above the lines, and the
    code for gaps and notes below.
    """
    if options.header_line is not None or options.transpose:
        return None
    rows = [row for row in head if row.line >= (options.first_line or 1)]
    start = next((n for n, r in enumerate(rows) if len(r.cells) > 12 and r.starts_with_year), 0)
    years = list(itertools.takewhile(lambda row: row.starts_with_year, rows[start:]))
    if len(years) < 2:
        return None
    names = _names(rows[start - 1].cells if start else [], len(years[0].cells))
    titles, rest = rows[: max(start - 1, 0)], rows[start + len(years) :]
    if (
        names is None
        or any(len(row.cells) != len(names) for row in years[:-1])
        or any(b.values[0] - a.values[0] != 1 for a, b in itertools.pairwise(years))
        or any(len(row.numbers) >= 12 for row in titles + rest)
    ):
        return None
    code = tuple(rest[0].cells) if rest and len(rest[0].cells) == len(rest[0].numbers) == 1 else ()
    notes = tuple(f"{file} names {cell} as its code for gaps." for cell in code)
    last_line = years[-1].line if rest else options.last_line
    return Layout(names, years[0].line, last_line, "pad", code, notes)


def _names(above: list[str], width: int) -> list[str] | None:
    """The months in the row above, which may lack the year. None if it heads some other table."""
    if [cell[:3].lower() for cell in above[-(width - 1) :][:12]] == MONTHS:
        return [tidy_name(cell) for cell in ["year", *above][-width:]]
    if len(above) == width:
        return None
    return ["year", *MONTHS, "annual"] if width == 14 else ["year", *MONTHS]


def counts_months(rows: list[Row]) -> bool:
    """Whether the rows start with a year and a month, one month after another."""
    dated = [row for row in rows[:13] if row.starts_with_year and len(row.cells) > 2]
    months = [12 * row.values[0] + row.values[1] for row in dated]
    return len(months) == 13 and bool((np.diff(months) == 1).all())

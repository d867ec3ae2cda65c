"""Find the table among the first rows of a text file or a sheet: its header and its first row."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import name_key, tidy_name
from latent_stream.io.tables.header import AXIS_NAME
from latent_stream.io.tables.numbers import Kind, read_numbers
from latent_stream.io.tables.options import Options, listed
from latent_stream.io.tables.roles import is_id_name
from latent_stream.io.tables.rows import COMMENT_MARK, is_comment
from latent_stream.io.tables.times import MONTHS, YEAR, looks_like_date

HEAD_ROWS = 500
"""The header is sought in this many rows, which is far more than any title block takes."""
_MOST_DESCRIBING_ROWS = 40  # a rule of thumb: instruments list a few dozen settings at most
_FEWEST_WAVELENGTHS = 5  # fewer numbers rise or fall by chance
_DESCRIBES = re.compile(
    r"(eng(ineering|\.)? ?)?units?|description|(data ?)?type|min(imum)?|max(imum)?|[lu][sc]l"
    r"|(low|high|lower|upper)[ _](limit|range)|range[ _](low|high)|zero|span|target|set ?point"
)

Span = tuple[int, int, list[str], int]
"""A row that is not blank: its first and last line, its cells up to the last that is filled, and
how many cells it has with the empty ones."""


@dataclass(frozen=True)
class Layout:
    """Where a table lies in its file. The lines are those of the data, and count from 1."""

    names: list[str]
    first_line: int
    last_line: int | None
    ragged: str | None
    missing: tuple[str, ...] = ()
    """The code for gaps that the file declares."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Row:
    """A span with what its cells hold. `values` has each cell's number or NaN."""

    line: int
    last_line: int
    cells: list[str]
    n_cells: int
    values: np.ndarray
    is_word: np.ndarray
    """Text other than a number or a mark of a gap. A date is a word."""
    is_date: np.ndarray

    @cached_property
    def numbers(self) -> np.ndarray:
        return self.values[~np.isnan(self.values)]


def read_rows(spans: list[Span]) -> list[Row]:
    flat = pa.array([cell for _, _, cells, _ in spans for cell in cells], pa.string())
    values, kinds = read_numbers(flat, ".")
    if (other := kinds >= Kind.TEXT).any():
        values = values.copy()
        values[other] = read_numbers(flat.filter(other), ",")[0]
    words = other & np.isnan(values)
    dates = np.zeros(len(flat), bool)
    dates[words] = looks_like_date(flat.filter(words))
    rows, end = [], 0
    for span in spans:
        own = slice(end, end := end + len(span[2]))
        rows.append(Row(*span, values[own], words[own], dates[own]))
    return rows


def usual_width(rows: list[Row]) -> int:
    """The commonest width of a row. Rows of numbers count for more than rows of title text."""
    votes: Counter[int] = Counter()
    for row in [row for row in rows if not COMMENT_MARK.match(row.cells[0])] or rows:
        votes[len(row.cells)] += 1 + 2 * len(row.numbers)
    return max(votes, key=lambda width: (votes[width], width), default=0)


def find_layout(file: str, head: list[Row], options: Options) -> Layout:
    """The layout that the first rows of a file show. Options take precedence."""
    if not head:
        raise InputError(f"{file} is empty. Export it again, or leave it out.")
    if layout := _years_by_months(file, head, options):
        return layout
    first = options.first_line or 1
    width = usual_width([row for row in head if options.header_line != 0 or row.line >= first])
    rows = [row for row in head if not is_comment(row.cells, width)] or head
    plain = [row for row in rows if not COMMENT_MARK.match(row.cells[0])]
    if plain and not len(plain[0].numbers) and _names_numbers(plain[0], plain[1:]):
        rows = [row for row in rows if row.line >= plain[0].line]  # all above it are comments
    header = _find_header(file, head, rows, width, options)
    if header is None:
        names = [f"column_{n + 1}" for n in range(width)]
        return Layout(names, options.first_line or rows[0].line, options.last_line, options.ragged)
    below = [row for row in rows if row.line > header.line and row.cells != header.cells]
    end = header.last_line
    if options.first_line is None and below:
        if not options.transpose:  # there such rows become labels
            _refuse_describing_rows(file, header, below)
        if set(below[0].cells) <= {"", "-"}:  # a row of units where no column has one
            end = below[0].line
    names = [tidy_name(cell) for cell in header.cells]
    if name_key(names[0]) not in map(name_key, options.named_columns):
        names[0] = names[0].removeprefix("# ")  # as NumPy begins a header
    note = f"{file}: the header is line {header.line}; the text above it was skipped."
    notes = () if header is head[0] else (note,)
    return Layout(names, max(first, end + 1), options.last_line, options.ragged, notes=notes)


def _find_header(
    file: str, head: list[Row], rows: list[Row], width: int, options: Options
) -> Row | None:
    """The line given, else the row with the columns that options name, else the first full row.

    `rows` are those of `head` that are not comments.
    """
    if options.header_line is not None:
        given = next((row for row in head if row.line == options.header_line), None)
        if given is None and options.header_line:
            raise InputError(f"{file}: line {options.header_line} is empty. Correct --header-line.")
        return given

    def is_full(row: Row) -> bool:
        return len(row.cells) >= width and 2 * sum(map(bool, row.cells)) >= width

    full = [row for row in rows if is_full(row)]
    named = set() if options.transpose else set(map(name_key, options.named_columns + options.long))
    for row in full if named else ():
        if named <= set(map(name_key, row.cells)):
            return row
    first, *others = full or rows
    # Titles can be full rows too. The header is then a later row of words above numbers.
    for row in others[:_MOST_DESCRIBING_ROWS]:
        later = [other for other in rows if other.line > row.line]
        if later and _is_title(first, row, later[0], head) and _names_numbers(row, later[:5]):
            first = row
        if len(row.numbers):
            break
    below = [row for row in rows if row.line > first.line]
    above = [row for row in head if row.line < first.line and COMMENT_MARK.match(row.cells[0])]
    comments = [row for row in above if len(row.cells) == width]
    if _reads_as_header(first, below, surely=bool(comments)):
        return first
    if comments and (len(comments) == 1 or comments[-2].line + 1 < comments[-1].line):
        return comments[-1]
    if not comments and (options.transpose or _counts_months([first, *below])):
        return None
    raise InputError(
        f"{file}, line {first.line} is the first with {width} cells, but it looks like data: "
        f"{listed(first.cells)}. Give the header's line with --header-line "
        f"{comments[-1].line if comments else 'N'}, "
        "or --header-line 0 if there is none."
    )


def _is_title(row: Row, header: Row, after: Row, head: list[Row]) -> bool:
    """Whether a full row is a title: it is too wide for the data, or a blank line follows."""
    is_apart = after.line == header.line + 1 and all(r.last_line + 1 != header.line for r in head)
    return (is_apart or len(row.cells) > after.n_cells) and not len(header.numbers)


def _counts_months(rows: list[Row]) -> bool:
    """Whether the rows start with a year and a month, one month after another."""
    months = [12 * r.values[0] + r.values[1] for r in rows[:13] if _is_year(r) and len(r.cells) > 2]
    return len(months) == 13 and bool((np.diff(months) == 1).all())


def _count(width: int, masks: list[np.ndarray]) -> np.ndarray:
    """For each column, how many of the rows' masks mark it."""
    found = np.zeros(width, int)
    for mask in masks:
        found[: len(mask)] += mask[:width]
    return found


def _names_numbers(row: Row, below: list[Row]) -> int:
    """How many of a row's words stand above a column with numbers."""
    numeric = _count(len(row.cells), [~np.isnan(other.values) for other in below]) > 0
    return int((row.is_word & numeric).sum())


def _reads_as_header(row: Row, below: list[Row], *, surely: bool) -> bool:
    """Whether a row has no numbers, has words above numbers, or is an axis of wavelengths.

    `surely` asks for more evidence, because a comment above the row may be the header.
    """
    if not below or not len(row.numbers):
        return True
    if row.is_date.any():
        return False
    if _names_numbers(row, below):
        return True
    if surely or not _runs_one_way(row.numbers):
        return _is_axis(row, below)
    # If the next row runs one way too, with numbers of the same order of size, both are data.
    data, largest = below[0].numbers, abs(row.numbers).max()
    return not (_runs_one_way(data) and 0.1 * abs(data).max() < largest < 10 * abs(data).max())


def _runs_one_way(numbers: np.ndarray) -> bool:
    steps = np.diff(numbers)
    return len(steps) > 0 and bool((steps > 0).all() or (steps < 0).all())


def _refuse_describing_rows(file: str, header: Row, below: list[Row]) -> None:
    """Refuse rows under the header that are not samples, such as units, limits or wavelengths."""
    width, last, is_leading = max(len(row.cells) for row in below), None, True
    dated = 2 * _count(width, [row.is_date for row in below[-10:]]) > len(below[-10:])
    starts = Counter(name_key(row.cells[0]) for row in below)
    for n, row in enumerate(below[:-1][:_MOST_DESCRIBING_ROWS]):
        own, later = dated[: len(row.cells)], below[n + 1 :]
        if (row.is_date & own).any():
            break
        words = _names_numbers(row, later) if row.is_word.any() else 0
        follows_blank = n > 0 and below[n - 1].last_line + 1 < row.line == later[0].line - 1
        key = name_key(row.cells[0])
        describes = (
            words > len(row.numbers)
            or (row.is_word & own).any()
            or (_DESCRIBES.fullmatch(key) and starts[key] == 1)
            or (words and key in ("", "-") and starts[key] == 1)
            or _is_axis(row, later)
        )
        is_header = follows_blank or is_id_name(key) or AXIS_NAME.fullmatch(key)
        if describes and (is_leading or (is_header and words and not len(row.numbers))):
            last = n
        is_leading = is_leading and bool(describes or words)
    if last is not None:
        row, data = below[last], f"--first-line {below[last + 1].line}"
        end = f"; if the table ends above it, --last-line {row.line - 1}" * bool(last)
        raise InputError(
            f"{file}, line {row.line} is unlike the rows below it: {listed(row.cells)}. If it "
            f"describes the columns, as units do, pass --header-line {header.line} {data}; if it "
            f"holds their names, --header-line {row.line} {data}; if it is a sample, "
            f"--first-line {below[0].line}{end}."
        )


def _is_axis(row: Row, below: list[Row]) -> bool:
    """Whether a row runs one way, and all of it is ten times larger than the next rows."""
    numbers = row.numbers
    if len(numbers) < _FEWEST_WAVELENGTHS or not _runs_one_way(numbers):
        return False
    return all(abs(numbers).min() > 10 * abs(other.numbers).max(initial=0) for other in below[:3])


def _years_by_months(file: str, head: list[Row], options: Options) -> Layout | None:
    """The layout of a climate index that has on each line a year and its twelve months.

    Such files may have no header, or one without the year, and their last line may be short. NOAA's
    PSL puts the first and the last year above the lines, and the code for gaps and notes below.
    """
    rows = [row for row in head if row.line >= (options.first_line or 1)]
    start = next((n for n, row in enumerate(rows) if _is_year(row) and len(row.cells) > 12), 0)
    years = list(itertools.takewhile(_is_year, rows[start:]))
    rest, above = rows[start + len(years) :], rows[start - 1].cells if start else []
    if options.header_line is not None or options.transpose or len(years) < 2:
        return None
    width, names = len(years[0].cells), ["year", *MONTHS] + ["annual"] * (len(years[0].cells) == 14)
    if [cell[:3].lower() for cell in above[-(width - 1) :][:12]] == MONTHS:
        names = [tidy_name(cell) for cell in ["year", *above][-width:]]
    elif len(above) == width:  # the header of some other table
        return None
    if (
        any(len(row.cells) != len(names) for row in years[:-1])
        or any(b.values[0] - a.values[0] != 1 for a, b in itertools.pairwise(years))
        or any(len(row.numbers) >= 12 for row in rest + rows[: max(start - 1, 0)])
    ):
        return None
    code = tuple(rest[0].cells) if rest and len(rest[0].cells) == len(rest[0].numbers) == 1 else ()
    notes = tuple(f"{file} names {cell} as its code for gaps." for cell in code)
    last_line = years[-1].line if rest else options.last_line
    return Layout(names, years[0].line, last_line, "pad", code, notes)


def _is_year(row: Row) -> bool:
    return bool(re.fullmatch(YEAR, row.cells[0]))

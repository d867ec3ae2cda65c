"""Find the table in the first lines of a text file: its delimiter, header and first row."""

from __future__ import annotations

import csv
import re
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from latent_stream.errors import InputError
from latent_stream.input_limits import CELL, COLUMNS
from latent_stream.io.tables.blocks import name_key, tidy_name
from latent_stream.io.tables.lines import check_columns
from latent_stream.io.tables.numbers import Kind, read_numbers
from latent_stream.io.tables.options import Options, listed
from latent_stream.io.tables.times import looks_like_date

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


@dataclass(frozen=True)
class Layout:
    """How a text file holds its table. `first_line` is the first line of data, from 1."""

    delimiter: str
    names: list[str]
    first_line: int
    notes: tuple[str, ...]


@dataclass(frozen=True)
class _Row:
    """A row that is not blank, less the empty cells at its end.

    Per cell, `values` has its number or NaN, and `is_word` says whether it is other text.
    """

    line: int
    last_line: int
    cells: list[str]
    values: np.ndarray
    is_word: np.ndarray
    has_date: bool

    @property
    def numbers(self) -> np.ndarray:
        return self.values[~np.isnan(self.values)]


def find_layout(file: str, head: list[str], options: Options) -> Layout:
    """The layout that `head`, the first lines of the file, shows. Options take precedence."""
    declared = re.match(r'"?sep=(.)', head[0], re.IGNORECASE) if head else None
    if declared:
        head = ["\n", *head[1:]]
    given = options.delimiter or (declared[1] if declared else None)
    delimiter = (
        _DELIMITER_NAMES.get(given, given) if given else _find_delimiter(file, head, options)
    )
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\n\r':
        raise InputError(f"--delimiter takes one character, 'tab' or 'space', not {given!r}.")
    check_columns(head, delimiter, file, 1)
    rows = _rows(file, head, delimiter)
    if not rows:
        raise InputError(f"{file} is empty. Export it again, or leave it out.")
    if options.header_line == 0:
        width = _usual_width([row for row in rows if row.line >= (options.first_line or 1)])
        names = [f"column_{n + 1}" for n in range(width)]
        return Layout(delimiter, names, options.first_line or rows[0].line, ())
    header = _find_header(file, rows, options)
    below, end = [row for row in rows if row.line > header.line], header.last_line
    if options.first_line is None and below:
        _refuse_second_header(file, header, below)
        if set(below[0].cells) <= {"", "-"}:  # a row of units where no column has one
            end = below[0].line
    above = sum(row.line < header.line for row in rows)
    notes = [f"{file}: the header is line {header.line}; the text above it was skipped."]
    first_line = max(options.first_line or 0, end + 1)
    names = [tidy_name(cell) for cell in header.cells]
    return Layout(delimiter, names, first_line, tuple(notes if above else ()))


def _split(file: str, head: list[str], delimiter: str) -> list[tuple[int, int, list[str]]]:
    """The first line, the last line and the cells of each row that is not blank."""
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    spans, start = [], 1
    try:
        for record in reader:
            COLUMNS.check(len(record), f"{file}, line {start}")
            cells = [cell.strip() for cell in record]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                spans.append((start, reader.line_num, cells))
            start = reader.line_num + 1
    except csv.Error:  # a reader that is not strict refuses nothing else
        raise CELL.error(f"{file}, line {start}") from None
    return spans


def _rows(file: str, head: list[str], delimiter: str) -> list[_Row]:
    spans = _split(file, head, delimiter)
    flat = pa.array([cell for *_, cells in spans for cell in cells], pa.string())
    values, kinds = read_numbers(flat, ".")
    values = np.where(np.isnan(values), read_numbers(flat, ",")[0], values)
    words, dates = (kinds >= Kind.TEXT) & np.isnan(values), looks_like_date(flat)
    rows, end = [], 0
    for line, last_line, cells in spans:
        own = slice(end, end := end + len(cells))
        rows.append(_Row(line, last_line, cells, values[own], words[own], any(dates[own])))
    return rows


def _usual_width(rows: list[_Row]) -> int:
    """The commonest width of a row. Rows of numbers count for more than rows of title text."""
    votes: Counter[int] = Counter()
    for row in rows:
        votes[len(row.cells)] += 1 + 2 * len(row.numbers)
    return max(votes, key=lambda width: (votes[width], width), default=0)


def _find_delimiter(file: str, head: list[str], options: Options) -> str:
    """Of the delimiters that split most lines, the one that gives the most numeric cells."""
    lines = [line for line in head[(options.header_line or 1) - 1 :] if line.strip()]
    is_refused = False
    for candidates in ("\t;|,", " "):
        scores = {}
        for delimiter in (d for d in candidates if any(d in line for line in lines)):
            check_columns(head, delimiter, file, 1)
            try:
                rows = _rows(file, lines, delimiter)
            except InputError:  # a wide table is one overlong cell to the wrong delimiter
                is_refused = True
                continue
            if _usual_width(rows) > 1 or all(delimiter in line for line in lines):
                scores[delimiter] = sum(len(row.numbers) for row in rows)
        if scores:
            return max(scores, key=scores.__getitem__)
    # None splits the lines. The commonest one lets the error name the line that is at fault.
    return max(",\t;|", key="".join(lines).count) if is_refused else ","


def _find_header(file: str, rows: list[_Row], options: Options) -> _Row:
    """The line given, else the row with the columns that options name, else the first full row."""
    if options.header_line is not None:
        for row in rows:
            if row.line == options.header_line:
                return row
        raise InputError(f"{file}: line {options.header_line} is empty. Correct --header-line.")
    width = _usual_width(rows)
    full = [r for r in rows if len(r.cells) >= width and 2 * sum(map(bool, r.cells)) >= width]
    named = {name_key(name) for name in options.named_columns}
    for row in full if named else ():
        if named <= set(map(name_key, row.cells)):
            return row
    header = (full or rows)[0]
    if not _reads_as_header(header, [row for row in rows if row.line > header.line]):
        raise InputError(
            f"{file}, line {header.line} is the first with {width} cells, but it looks like data: "
            f"{listed(header.cells)}. Give the header's line with --header-line N, "
            "or --header-line 0 if there is none."
        )
    return header


def _numeric_columns(width: int, rows: list[_Row]) -> np.ndarray:
    found = np.zeros(width, bool)
    for row in rows:
        found[: len(row.cells)] |= ~np.isnan(row.values[:width])
    return found


def _reads_as_header(row: _Row, below: list[_Row]) -> bool:
    """Whether a row has no numbers, has words above numbers, or is an axis of wavelengths."""
    if not below or not len(row.numbers):
        return True
    if row.has_date:
        return False
    if (row.is_word & _numeric_columns(len(row.cells), below)).any():
        return True
    if not _runs_one_way(row.numbers):
        return False
    # If the next row runs one way too, with numbers of the same order of size, both are data.
    data, largest = below[0].numbers, abs(row.numbers).max()
    return not (_runs_one_way(data) and 0.1 * abs(data).max() < largest < 10 * abs(data).max())


def _runs_one_way(numbers: np.ndarray) -> bool:
    steps = np.diff(numbers)
    return len(steps) > 0 and bool((steps > 0).all() or (steps < 0).all())


def _refuse_second_header(file: str, header: _Row, below: list[_Row]) -> None:
    """Refuse a row under the header, such as one of units, with text where numbers belong."""
    if len(below) < 2 or below[0].has_date:
        return
    row = below[0]
    numeric = _numeric_columns(len(row.cells), below[1:])
    if (row.is_word & numeric).sum() > len(row.numbers):
        data = next(other for other in below[1:] if len(other.numbers))
        raise InputError(
            f"{file}, line {row.line} has text where the rows below have numbers: "
            f"{listed(row.cells)}. If it holds units, pass --header-line {header.line} "
            f"--first-line {data.line}; if it holds the column names, --header-line "
            f"{row.line}; if it is data, --first-line {row.line}."
        )

"""The first rows of a text file or a sheet, and what can be seen in them. `layout` judges it."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from latent_stream.io.tables.numbers import Kind, read_numbers, runs_one_way
from latent_stream.io.tables.parsing.rows import COMMENT_MARK
from latent_stream.io.tables.times import YEAR, looks_like_date

HEAD_ROWS = 500
"""The header is sought in this many rows, which is far more than any title block takes."""
MOST_DESCRIBING_ROWS = 40  # a rule of thumb: instruments list a few dozen settings at most
_FEWEST_WAVELENGTHS = 5  # fewer numbers rise or fall by chance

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

    @property
    def has_numbers(self) -> bool:
        return len(self.numbers) > 0

    @property
    def has_comment_mark(self) -> bool:
        return bool(COMMENT_MARK.match(self.cells[0]))

    @property
    def starts_with_year(self) -> bool:
        return bool(re.fullmatch(YEAR, self.cells[0]))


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
    for row in [row for row in rows if not row.has_comment_mark] or rows:
        votes[len(row.cells)] += 1 + 2 * len(row.numbers)
    return max(votes, key=lambda width: (votes[width], width), default=0)


def count_by_column(width: int, masks: list[np.ndarray]) -> np.ndarray:
    """For each column, how many of the rows' masks mark it."""
    found = np.zeros(width, int)
    for mask in masks:
        found[: len(mask)] += mask[:width]
    return found


def words_above_numbers(row: Row, below: list[Row]) -> int:
    """How many of a row's words stand above a column with numbers."""
    if not row.is_word.any():
        return 0
    numeric = count_by_column(len(row.cells), [~np.isnan(other.values) for other in below]) > 0
    return int((row.is_word & numeric).sum())


def is_row_of_wavelengths(row: Row, below: list[Row]) -> bool:
    """Whether a row runs one way, and all of it is ten times larger than the next rows."""
    numbers = row.numbers
    if len(numbers) < _FEWEST_WAVELENGTHS or not runs_one_way(numbers):
        return False
    return all(abs(numbers).min() > 10 * abs(other.numbers).max(initial=0) for other in below[:3])

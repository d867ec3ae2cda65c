"""What every kind of table file is read as: a header, and blocks of rows."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latent_stream.errors import InputError
from latent_stream.io.tables.numbers import as_text

SAMPLE_CELLS = 200
"""This many cells from the top of a column tell dates, text and numbers apart."""
FEWEST_ROWS = 64
"""A block has at least this many rows, since each of its columns has a fixed cost."""
_ALWAYS_ALLOWED = 2**24  # so that a small job gets as far as its plan, which names a budget


@dataclass(frozen=True)
class Origin:
    """Where some rows came from, and how numbers are spelt there."""

    file: str
    unit: str  # what the file is counted in: "line", "row" or "sample"
    decimal: str
    labels: Sequence[str] | None = None
    """For rows that were gathered from many lines, what to call each."""

    def at(self, line: int) -> str:
        return (
            f"{self.file}, {self.unit} {line if self.labels is None else repr(self.labels[line])}"
        )


@dataclass(frozen=True)
class Block:
    """Consecutive rows. Each column is strings, floats, integers or booleans."""

    columns: list[pa.Array]
    lines: np.ndarray
    origin: Origin

    def cell(self, row: int, column: int) -> str:
        return str(self.columns[column][row].as_py()).strip()

    def text(self, columns: list[int]) -> pa.Array:
        """The text of some columns, joined by spaces."""
        return joined([as_text(self.columns[n]) for n in columns])

    def refuse_empty(self, text: pa.Array, problem: str) -> None:
        """Raise an error about the first row whose cell in `text` is empty, if there is one."""
        if (row := pc.index(text, "").as_py()) >= 0:
            raise InputError(f"{self.origin.at(self.lines[row])} {problem}")

    def filter(self, keep: np.ndarray) -> Block:
        mask = pa.array(keep)
        return Block([cells.filter(mask) for cells in self.columns], self.lines[keep], self.origin)


@dataclass(frozen=True)
class TableFile:
    """A file whose header has been read. `blocks` starts a new pass over its rows."""

    origin: Origin
    names: list[str]
    blocks: Callable[[], Iterator[Block]]
    float32: frozenset[str] = frozenset()
    ids: tuple[str, ...] = ()
    """The columns that are known to identify the rows. A single one labels the samples."""
    dim: str = "sample"
    numbers: tuple[int, ...] = ()
    """Each column's number in the file, if some of the file's columns are gone."""
    missing: tuple[str, ...] = ()
    """The codes for gaps that the file declares."""
    unreadable: tuple[str, ...] = ()
    """Columns to leave out, whose cells are all empty in the blocks."""
    notes: tuple[str, ...] = ()

    def peek(self) -> tuple[Block | None, TableFile]:
        """The first block, and the same table with that block kept for its next pass."""
        rest = self.blocks()
        first = next(rest, None)
        begun = [itertools.chain([first] if first else [], rest)]
        return first, replace(self, blocks=lambda: begun.pop() if begun else self.blocks())

    def no_rows(self) -> InputError:
        return InputError(f"{self.origin.file} has a header but no rows. Export it again.")


def joined(columns: list[pa.Array]) -> pa.Array:
    """Columns of text joined by spaces, such as a date and a time."""
    return as_text(pc.binary_join_element_wise(*columns, " ")) if len(columns) > 1 else columns[0]


def name_of_all(files: Sequence[object]) -> str:
    """What a message calls some files that are read as one table."""
    return f"{files[0]} and the other files" if len(files) > 1 else str(files[0])


def check_room(file: object, width: int, column_bytes: int, memory: int | None) -> None:
    """Refuse a table of `width` columns if reading it would take more than `memory` bytes."""
    if memory is not None and (needed := width * column_bytes) > max(memory, _ALWAYS_ALLOWED):
        raise InputError(
            f"Reading the {width:,} columns of {file} takes about {needed >> 20} MiB, and the "
            f"budget leaves {max(memory, 0) >> 20} MiB. Raise compute.memory, or import it."
        )

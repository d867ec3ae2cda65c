"""What every kind of table file is read as: a header, and blocks of rows."""

from __future__ import annotations

import itertools
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from latent_stream.errors import InputError

SAMPLE_CELLS = 200
"""This many cells from the top of a column tell dates, text and numbers apart."""
_PLAIN = {0: None, 0xFEFF: None} | {ord(c) + 0xFEE0: c for c in "0123456789."}
"""Names lose NULs and byte-order marks, and their full-width digits become plain ones."""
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


def check_room(file: object, width: int, column_bytes: int, memory: int | None) -> None:
    """Refuse a table of `width` columns if reading it would take more than `memory` bytes."""
    if memory is not None and (needed := width * column_bytes) > max(memory, _ALWAYS_ALLOWED):
        raise InputError(
            f"Reading the {width:,} columns of {file} takes about {needed >> 20} MiB, and the "
            f"budget leaves {max(memory, 0) >> 20} MiB. Raise compute.memory, or import it."
        )


def tidy_name(name: str) -> str:
    if not name.isascii() or "\0" in name:
        name = unicodedata.normalize("NFC", name).translate(_PLAIN)
    return " ".join(name.split())


def name_key(name: str) -> str:
    """Two spellings of one column's name have the same key."""
    return tidy_name(name).casefold()

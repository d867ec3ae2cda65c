"""What every kind of table file is read as: a header, and blocks of rows."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa


@dataclass(frozen=True)
class Origin:
    """Where some rows came from, and how numbers are spelt there."""

    file: str
    unit: str  # what the file is counted in: "line" or "row"
    decimal: str

    def at(self, line: int) -> str:
        return f"{self.file}, {self.unit} {line}"


@dataclass(frozen=True)
class Block:
    """Consecutive rows. Each column is strings, floats, integers or booleans."""

    columns: list[pa.Array]
    lines: np.ndarray
    origin: Origin

    def cell(self, row: int, column: int) -> str:
        return str(self.columns[column][row].as_py()).strip()


@dataclass(frozen=True)
class TableFile:
    """A file whose header has been read. `blocks` starts a new pass over its rows."""

    origin: Origin
    names: list[str]
    blocks: Callable[[], Iterator[Block]]
    float32: frozenset[str] = frozenset()
    notes: tuple[str, ...] = ()


def tidy_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").split())


def name_key(name: str) -> str:
    """Two spellings of one column's name have the same key."""
    return tidy_name(name).casefold()

"""Columns that describe the samples. Their type is chosen once all rows have been seen."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import Block, Origin, joined
from latent_stream.io.tables.names import name_key
from latent_stream.io.tables.numbers import NOT_AVAILABLE, Kind, as_text, matches, read_numbers
from latent_stream.io.tables.options import Options
from latent_stream.io.tables.times import Cells, TimeParser

_INTEGER = r"0|-?[1-9]\d{0,17}"
_CODE = r"0\d+|\d{16,}"  # as a float it would lose its leading zeros or its last digits
_MOST_CLASSES = 10_000  # bounds the memory of the search for similar spellings

Column = Callable[[], Iterator[Cells]]
"""Each call starts a new pass over one column, a block of rows at a time."""


class Spill:
    """The label columns of every block, kept as text in a temporary Arrow file."""

    def __init__(self, stream: IO[bytes], columns: list[int], names: list[str]) -> None:
        self._stream, self._columns, self._names = stream, columns, names
        self._origins: list[Origin] = []
        fields = [(str(column), pa.string()) for column in columns]
        self._schema = pa.schema([*fields, ("lines", pa.int64())])
        self._writer = pa.ipc.new_file(stream, self._schema)

    def add(self, block: Block) -> None:
        arrays = [as_text(block.columns[column]) for column in self._columns]
        self._writer.write_batch(pa.record_batch([*arrays, block.lines], schema=self._schema))
        self._origins.append(block.origin)

    def finish(self) -> None:
        self._writer.close()

    def column(self, columns: list[int]) -> Column:
        return partial(self._cells, columns)

    def _cells(self, columns: list[int]) -> Iterator[Cells]:
        """The text of one column, or of several joined by spaces, such as a date and a time."""
        wanted = [*map(self._columns.index, columns), len(self._columns)]
        reader = pa.ipc.open_file(
            self._stream, options=pa.ipc.IpcReadOptions(included_fields=wanted, use_threads=False)
        )
        name = " ".join(self._names[column] for column in columns)
        for number, origin in enumerate(self._origins):
            batch = reader.get_batch(number)
            text = joined([batch[str(n)] for n in columns])
            yield Cells(
                text, origin.decimal, partial(_describe, origin, name, text, batch["lines"])
            )


def cells_of(block: Block, columns: list[int], name: str) -> Cells:
    """The text of some columns of a block, joined by spaces."""
    text, origin = block.text(columns), block.origin
    return Cells(
        text, origin.decimal, partial(_describe, origin, name, text, pa.array(block.lines))
    )


def _describe(origin: Origin, name: str, text: pa.Array, lines: pa.Array, row: int) -> str:
    return f"{origin.at(lines[row].as_py())}: {text[row].as_py()!r} in column {name!r}"


@dataclass(frozen=True)
class Label:
    """A column's values, run by run, in the type that suits them all."""

    pieces: Iterator[np.ndarray]
    parser: TimeParser | None = None

    def attrs(self) -> dict[str, Any]:
        """The CF attributes of times. Call it after reading `pieces`, which shows the zone."""
        if self.parser is None:
            return {}
        zone = {"time_zone": "UTC"} if self.parser.is_utc else {}
        return {"units": "nanoseconds since 1970-01-01", "calendar": "proleptic_gregorian", **zone}


def read_times(column: Column, options: Options) -> Label:
    parser = TimeParser(column(), options)
    return Label((parser.read(without_gaps(cells)) for cells in column()), parser)


def read_plain(column: Column, *, floats: bool) -> Label:
    """Integers, floats (if allowed) or text: the first that holds every cell."""
    if all(matches(cells.text, _INTEGER).all() for cells in column()):
        return Label(cells.text.cast(pa.int64()).to_numpy() for cells in column())
    if floats and all(_all_numbers(cells) for cells in column()):
        return Label(read_numbers(cells.text, cells.decimal)[0] for cells in column())
    return Label(_strings(cells) for cells in column())


def read_classes(column: Column) -> Label:
    return Label(_strings(without_gaps(cells)) for cells in column())


def refuse_gaps(column: Column) -> None:
    for cells in column():
        cells.refuse(
            matches(cells.text, ""),
            "leaves a sample with no label. Fill it in, or use --label in place of --index.",
        )


def refuse_similar_classes(column: Column) -> None:
    """Refuse a class "High" beside "high", which is more often a slip than a class of its own."""
    spellings: dict[str, str] = {}
    for cells in map(without_gaps, column()):
        for word in cells.text.unique().to_pylist():
            composed = unicodedata.normalize("NFC", word)
            earlier = spellings.setdefault(
                name_key(unicodedata.normalize("NFKC", word)).rstrip("."), composed
            )
            if earlier != composed:
                raise InputError(
                    f"{cells.describe(cells.text.index(word).as_py())} is nearly the class "
                    f"{earlier!r}. Spell them alike, or name the column with --label as well as "
                    "--y to keep them apart."
                )
        if len(spellings) > _MOST_CLASSES:
            return


def _all_numbers(cells: Cells) -> bool:
    kinds = read_numbers(cells.text, cells.decimal)[1]
    return bool((kinds <= Kind.STATUS).all() and not matches(cells.text, _CODE).any())


def without_gaps(cells: Cells) -> Cells:
    if pc.min(pc.binary_length(cells.text)).as_py() > len("null"):  # the longest mark of a gap
        return cells
    text = pc.if_else(matches(cells.text, NOT_AVAILABLE), "", cells.text)
    return Cells(text, cells.decimal, cells.describe)


def _strings(cells: Cells) -> np.ndarray:
    if pc.all(pc.string_is_ascii(cells.text)).as_py():
        return cells.text.to_numpy(zero_copy_only=False)
    words = cells.text.dictionary_encode()
    composed = [unicodedata.normalize("NFC", word) for word in words.dictionary.to_pylist()]
    return np.array(composed, object)[words.indices.to_numpy()]

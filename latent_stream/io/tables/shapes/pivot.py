"""Cells that arrive in any order, gathered into a row for each sample through temporary files."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latent_stream.errors import InputError
from latent_stream.input_limits import COLUMNS
from latent_stream.io.tables.blocks import FEWEST_ROWS, Block, Origin, TableFile

_SCHEMA = pa.schema([("sample", pa.int64()), ("column", pa.int64()), ("text", pa.string())])
_CELL_BYTES = 32  # of a short number with its two positions, to size the blocks

Cells = tuple[np.ndarray, np.ndarray, pa.Array]
"""For each of some cells, its sample's number, its column's number, and its text."""


class Numbering(dict[str, int]):
    """Gives texts the numbers 0, 1, 2 and so on, in the order in which they first appear."""

    _latest: tuple[pa.Array, np.ndarray] | None = None

    def of(self, text: pa.Array) -> np.ndarray:
        """The number of each cell. The wavelengths of one file after another are looked up once."""
        if self._latest is None or not text.equals(self._latest[0]):
            words = text.dictionary_encode()
            numbers = [self.setdefault(word, len(self)) for word in words.dictionary.to_pylist()]
            self._latest = text, np.array(numbers, np.int64)[words.indices.to_numpy()]
        return self._latest[1]


class Pivot:
    """Holds the cells in a file. `table` sorts them into runs of samples, in a second file."""

    def __init__(self, cells: Iterable[Cells], scratch: str) -> None:
        self._unsorted, self._sorted = (
            os.path.join(tempfile.mkdtemp(dir=scratch), n) for n in "ab"
        )
        with pa.ipc.new_stream(self._unsorted, _SCHEMA) as writer:
            for part in cells:
                batch = pa.record_batch(list(part), schema=_SCHEMA)
                is_filled = pc.not_equal(batch["text"], "").fill_null(False)
                writer.write_batch(batch.filter(is_filled) if is_filled.false_count else batch)

    def table(
        self, file: str, labels: list[str], order: np.ndarray, names: list[str], block_bytes: int
    ) -> TableFile:
        """The table of the columns `names`, with a row for each sample's number in `order`.

        `labels` has what messages call each sample.
        """
        COLUMNS.check(len(names), file)
        length = max(FEWEST_ROWS, block_bytes // (_CELL_BYTES * len(names)))
        runs = self._sort(np.argsort(order), length)
        table = TableFile(Origin(file, "sample", ".", labels), names, lambda: iter(()))

        def blocks() -> Iterator[Block]:
            with pa.OSFile(self._sorted) as stream:
                reader = pa.ipc.open_file(stream)
                for start, pieces in zip(range(0, len(order), length), runs, strict=True):
                    cells = pa.Table.from_batches(map(reader.get_batch, pieces), _SCHEMA)
                    yield _arranged(cells, order[start : start + length], start, table)

        return replace(table, blocks=blocks)

    def _sort(self, row_of: np.ndarray, length: int) -> list[list[int]]:
        """For each run of `length` rows, the numbers of its batches in the second file."""
        runs: list[list[int]] = [[] for _ in range(0, len(row_of), length)]
        count = 0
        with pa.OSFile(self._unsorted) as stream, pa.ipc.new_file(self._sorted, _SCHEMA) as writer:
            for batch in pa.ipc.open_stream(stream):
                rows = row_of[batch["sample"].to_numpy()]
                batch = pa.record_batch([rows, *batch.columns[1:]], schema=_SCHEMA)
                run_of = rows // length
                if (run_of[1:] < run_of[:-1]).any():
                    by_run = np.argsort(run_of, kind="stable")
                    batch, run_of = batch.take(by_run), run_of[by_run]
                starts = np.flatnonzero(np.diff(run_of, prepend=-1))
                for start, stop in itertools.pairwise([*starts, len(rows)]):
                    writer.write_batch(batch[start:stop])
                    runs[run_of[start]].append(count)
                    count += 1
        os.remove(self._unsorted)
        return runs


def _arranged(cells: pa.Table, samples: np.ndarray, start: int, table: TableFile) -> Block:
    """The cells of the rows from `start` on, each in its place. A place with no cell is empty."""
    rows, columns = cells["sample"].to_numpy() - start, cells["column"].to_numpy()
    text, height = cells["text"].combine_chunks(), len(samples)
    places = columns * height + rows
    source = np.full(height * len(table.names), -1)
    source[places] = np.arange(len(places))
    replaced = np.flatnonzero(source[places] != np.arange(len(places)))
    lost, kept = text.take(replaced), text.take(source[places[replaced]])
    if (n := pc.index(pc.equal(lost, kept), False).as_py()) >= 0:
        raise InputError(
            f"{table.origin.at(samples[rows[replaced[n]]])} has both {lost[n].as_py()!r} and "
            f"{kept[n].as_py()!r} for {table.names[columns[replaced[n]]]!r}. Remove one. In a long "
            "table, --index can name further columns that tell the samples apart."
        )
    grid = text.take(pa.array(source, mask=source < 0))
    return Block(
        [grid.slice(n, height) for n in range(0, len(grid), height)], samples, table.origin
    )

"""The variables of a record as stored arrays, whose chunks keep their fingerprints as it grows."""

from __future__ import annotations

import numpy as np

from latent_stream.io.arrays import Selection, overlap, selected_shape
from latent_stream.io.tables.copying import TableArray
from latent_stream.io.tables.series.record import Record
from latent_stream.storage.state import digest


class RecordArray(TableArray):
    """The columns with these `keys`, or the times if there are none.

    `like` is the same variable as one file gives it, which shows its width and whether it is text.
    """

    def __init__(self, record: Record, keys: list[str], like: TableArray) -> None:
        self._record, self._keys, self.attrs = record, keys, like.attrs
        self.shape = (int(record.edges[-1]), *like.shape[1:])
        self.dtype = np.dtype("i8" if not keys else "O" if like.dtype.kind in "OTU" else "f8")
        self.edges = (record.edges, *(np.array([0, width]) for width in like.shape[1:]))

    def read(self, selection: Selection) -> np.ndarray:
        values, edges = np.empty(selected_shape(selection), self.dtype), self._record.edges
        for number in self._chunks_of(selection[0]) if values.size else ():
            place, own = overlap(selection[0], int(edges[number]), int(edges[number + 1]))
            values[place] = self._chunk(number)[own][:, *selection[1:]]
        return values

    def _chunks_of(self, chosen: slice | np.ndarray) -> list[int]:
        is_span = isinstance(chosen, slice)
        positions = [chosen.start, chosen.stop - 1] if isinstance(chosen, slice) else chosen
        numbers = np.searchsorted(self._record.edges, positions, "right") - 1
        return list(range(numbers[0], numbers[1] + 1)) if is_span else np.unique(numbers).tolist()

    def _chunk(self, number: int) -> np.ndarray:
        if not self._keys:
            return self._record.times(number)
        rows = self._record.rows(number)
        if self.dtype.kind == "O":
            return rows.text(self._keys[0])
        return rows.numbers(self._keys).reshape(-1, *self.shape[1:])

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str:
        chunks = self._record.fingerprint(None if axis else stop)
        return digest(chunks, self._keys, str(self.dtype), self.attrs)

    def complete_length(self, axis: int) -> int:
        """The last chunk may still grow, and the next file may overlap it."""
        return self.shape[axis] if axis else int(self._record.edges[-2])

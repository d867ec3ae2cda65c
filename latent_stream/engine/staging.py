"""Copies of a variable's stored numbers, in memory or in scratch files, for cheaper passes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from latent_stream.engine.reduction import PassOptions, Reduction
from latent_stream.io.arrays import MemoryArray, Selection, Stored, overlap, selected_shape
from latent_stream.linalg.regression_maps import LAGS
from latent_stream.matrix.chunk_grid import ChunkGrid
from latent_stream.matrix.data_matrix import Block, DataMatrix
from latent_stream.matrix.field import Field
from latent_stream.storage.location import Location


class ScratchCopy(Stored):
    """A scratch copy of a field as uncompressed files.

    The files are cut at the edges of both the blocks that write them and those that will read
    them. So each file is written by one task, and no pass reads more than it needs.
    """

    def __init__(self, folder: Location, field: Field, written: ChunkGrid, read: ChunkGrid) -> None:
        self.folder, self.dtype = folder, field.dtype
        self.shape = tuple(map(len, field.indexers.values()))
        self.cuts = [
            np.union1d(cuts, read.bounds.get(dim, 0)) for dim, cuts in written.bounds.items()
        ]
        self.edges = tuple(self.cuts)

    def _pieces(self, selection: Selection) -> Iterator[tuple[Location, list[int], list[tuple]]]:
        """Each file that a selection meets, with its shape and two indexers.

        The first finds the overlap in the selection, and the second finds it in the file.
        """
        sides = []
        for cuts, chosen in zip(self.cuts, selection, strict=True):
            assert isinstance(chosen, slice)
            first = int(np.searchsorted(cuts, chosen.start, side="right")) - 1
            numbers = range(first, int(np.searchsorted(cuts, chosen.stop)))
            sides.append(
                [(i, cuts[i + 1] - cuts[i], overlap(chosen, *cuts[i : i + 2])) for i in numbers]
            )
        for piece in itertools.product(*sides):
            numbers, shape, parts = zip(*piece, strict=True)
            yield (
                self.folder / "/".join(map(str, numbers)),
                list(shape),
                list(zip(*parts, strict=True)),
            )

    def write(self, selection: Selection, values: np.ndarray) -> None:
        for file, _, (where, _) in self._pieces(selection):
            file.write_bytes(np.ascontiguousarray(values[where], self.dtype).data.cast("B"))

    def read(self, selection: Selection) -> np.ndarray:
        out = np.empty(selected_shape(selection), self.dtype)
        for file, shape, (where, own) in self._pieces(selection):
            out[where] = np.frombuffer(file.read_bytes(), self.dtype).reshape(shape)[own]
        return out


class MemoryCopy(MemoryArray):
    """A copy of a field in memory."""

    def __init__(self, field: Field) -> None:
        super().__init__(np.empty(tuple(map(len, field.indexers.values())), field.dtype))

    def write(self, selection: Selection, values: np.ndarray) -> None:
        self.values[selection] = values


class Window(MemoryArray):
    """A slice of a field along one dimension, which is indexed as if it were the whole field."""

    def __init__(self, field: Field, dim: str, span: slice) -> None:
        super().__init__(np.ascontiguousarray(field.read_stored({dim: span})))
        self.axis, self.start = list(field.indexers).index(dim), span.start

    def read(self, selection: Selection) -> np.ndarray:
        own = selection[self.axis]
        assert isinstance(own, slice)
        moved = slice(own.start - self.start, own.stop - self.start)
        return super().read((*selection[: self.axis], moved, *selection[self.axis + 1 :]))


def windowed(matrix: DataMatrix, span: slice) -> DataMatrix:
    """The matrix with its in-memory fields cut to a span of samples, to send less to a cluster.

    A few positions before the span stay, for the pass that measures autocorrelation.
    """
    span = slice(max(span.start - max(LAGS), 0), span.stop)

    def narrowed(field: Field) -> Field:
        if field.array.in_memory and matrix.lead in field.indexers:
            return field.holding(Window(field, matrix.lead, span))
        return field

    extras = {name: narrowed(field) for name, field in matrix.extras.items()}
    fields = list(map(narrowed, matrix.fields))
    return replace(matrix.with_fields(fields), extras=extras, all_months=None)


@dataclass(frozen=True)
class Copy(Reduction[None]):
    """The pass that copies the stored numbers of field `index` to `target`."""

    index: int
    target: ScratchCopy | MemoryCopy
    grid: ChunkGrid

    label = "copying"

    @property
    def along(self) -> int:
        return self.index

    @property
    def options(self) -> PassOptions:
        return PassOptions(self.grid, counts_as_pass=False, resumable=False)

    def start(self, matrix: DataMatrix) -> None:
        return None

    def add(self, summary: None, block: Block) -> None:
        self.target.write(tuple(block.region.values()), block.read(self.index, as_matrix=False))

    def merge(self, first: None, second: None) -> None:
        return None

"""A stored array seen as its means over periods of time, which are computed as it is read."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from latent_stream.coords.labels import as_range
from latent_stream.io.arrays import Selection, Stored, selected_shape
from latent_stream.io.packing import Packing
from latent_stream.matrix.chunk_grid import cut
from latent_stream.matrix.field import Field, Indexer
from latent_stream.storage.state import digest

_PIECE_BYTES, _TILE_CELLS = 2**22, 2**17
"""The input is read in pieces of this size, or of one chunk, and averaged in tiles that stay in the
processor's cache. Both are rules of thumb."""
_WORKING_BYTES = 24
"""Half of what a tile takes for each cell: its decoded values, their gaps, sums and weights."""


class PeriodMeans(Stored):
    """Along `axis`, entry k is Σwx/Σw over the `steps` whose entry of `periods` is k.

    `steps` are positions in the array, `periods` rises from 0, and w are the `weights`. With
    `skips_gaps`, both sums leave out missing values, and otherwise one makes the mean missing.
    """

    def __init__(
        self,
        array: Stored,
        packing: Packing,
        axis: int,
        *,
        steps: np.ndarray,
        periods: np.ndarray,
        weights: np.ndarray,
        skips_gaps: bool,
    ) -> None:
        self.array, self.packing, self.axis, self.skips_gaps = array, packing, axis, skips_gaps
        self.steps, self.periods, self.weights = steps, periods, weights
        self.shape = (*array.shape[:axis], int(periods[-1]) + 1, *array.shape[axis + 1 :])
        self.dtype, self.is_remote = np.dtype(np.float64), array.is_remote
        shrinks = len(steps) * array.dtype.itemsize / (self.shape[axis] * self.dtype.itemsize)
        self.read_factor, self.read_rate = array.read_factor * shrinks, array.read_rate
        self.absent_is_missing = getattr(array, "absent_is_missing", True)
        self.starts = np.searchsorted(periods, np.arange(self.shape[axis] + 1))
        """The place in `steps` at which each period begins, and the end."""
        edges = list(array.edges)
        if (own := edges[axis]) is not None:  # a period counts towards the chunk that it begins in
            chunks = np.searchsorted(own, steps[self.starts[:-1]], side="right")
            edges[axis] = np.r_[0, np.flatnonzero(np.diff(chunks)) + 1, len(chunks)]
        self.edges = tuple(edges)

    @property
    def n_absent(self) -> int:
        return self.array.n_absent

    @property
    def chunk_bytes(self) -> int:
        """Half the memory that a read takes besides its result, as for a chunk that is decoded."""
        sides = [1 if e is None else int(np.diff(e).max()) for e in self.array.edges]
        tile = max(math.prod(sides) // sides[self.axis], _TILE_CELLS)
        return 2 * max(self.array.chunk_bytes, _PIECE_BYTES) + _WORKING_BYTES * tile

    def read(self, selection: Selection) -> np.ndarray:
        out = np.empty(selected_shape(selection))
        if not out.size:
            return out
        chosen = np.r_[selection[self.axis]]
        counts = self.starts[chosen + 1] - self.starts[chosen]
        rows = np.repeat(np.arange(len(chosen)), counts)
        at = np.arange(len(rows)) + (self.starts[chosen] - counts.cumsum() + counts)[rows]
        field, time = self._field(selection, self.steps[at]), str(self.axis)
        sizes = {dim: len(indexer) for dim, indexer in field.indexers.items()}
        cells = max(self.array.chunk_bytes, _PIECE_BYTES) // self.array.dtype.itemsize
        grid = cut(sizes, [field], _PIECE_BYTES // self.array.dtype.itemsize, cells)
        spans = replace(grid, bounds={time: grid.bounds[time]}).regions()
        boxes = replace(grid, bounds={d: c for d, c in grid.bounds.items() if d != time})
        for box in boxes.regions():
            means = np.moveaxis(out[tuple(box.get(d, slice(None)) for d in sizes)], self.axis, 0)
            running = _RunningMeans(means, rows, self.weights[at], self.skips_gaps)
            for span in spans:
                piece = np.moveaxis(field.read_stored({**box, **span}), self.axis, 0)
                height = max(_TILE_CELLS // piece[0].size, 1)
                for tile in (piece[i : i + height] for i in range(0, len(piece), height)):
                    running.add(self.packing.decode(tile).reshape(len(tile), -1))
        return out

    def _field(self, selection: Selection, steps: np.ndarray) -> Field:
        """The part of the array behind a selection. Its dimensions are named by their numbers."""
        indexers: dict[str, Indexer] = {
            str(axis): range(part.start, part.stop) if isinstance(part, slice) else part
            for axis, part in enumerate(selection)
        }
        indexers[str(self.axis)] = as_range(steps)
        return Field("", self.array, self.packing, indexers, {}, ())

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str | None:
        end = len(self.steps)
        if axis == self.axis and stop is not None:
            end = self.starts[stop]
            stop = int(self.steps[:end].max(initial=-1)) + 1
        own = self.steps[:end], self.periods[:end], self.weights[:end]
        inner = self.array.fingerprint(axis, stop)
        return inner and digest(inner, self.packing, own)

    def complete_length(self, axis: int) -> int:
        length = self.array.complete_length(axis)
        if axis != self.axis:
            return length
        return int(self.periods[self.steps >= length].min(initial=self.shape[axis]))

    def was_rewritten(self, axis: int) -> bool:
        return self.array.was_rewritten(axis)


class _RunningMeans:
    """Takes steps in the order of time, and writes each period's mean to `out` once it ends."""

    def __init__(
        self, out: np.ndarray, rows: np.ndarray, weights: np.ndarray, skips_gaps: bool
    ) -> None:
        self.out, self.rows, self.weights, self.skips_gaps = out, rows, weights, skips_gaps
        self.done = 0
        self.unfinished: tuple[np.ndarray, np.ndarray] | None = None
        """Σwx and Σw so far, of a period that goes on in the next tile."""

    def add(self, values: np.ndarray) -> None:
        """Take the next steps, as (steps, cells)."""
        at = slice(self.done, self.done + len(values))
        rows, self.done = self.rows[at], at.stop
        sums, totals = self._sums(values, rows - rows[0], self.weights[at])
        if self.unfinished is not None:
            sums[0] += self.unfinished[0]
            if self.unfinished[1].size > totals[0].size:
                totals = totals.repeat(values.shape[1], 1)
            totals[0] += self.unfinished[1]
        goes_on = at.stop < len(self.rows) and self.rows[at.stop] == rows[-1]
        self.unfinished = (sums[-1], totals[-1]) if goes_on else None
        count = len(sums) - goes_on
        with np.errstate(invalid="ignore"):
            means = sums[:count] / totals[:count]
        self.out[rows[0] : rows[0] + count] = means.reshape(count, *self.out.shape[1:])

    def _sums(
        self, values: np.ndarray, rows: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Σwx (periods, cells) and Σw, which has one column unless there are gaps to skip."""
        from scipy.sparse import csr_array

        starts = np.searchsorted(rows, np.arange(rows[-1] + 2))
        design = csr_array((weights, np.arange(len(rows)), starts))
        gaps = np.isnan(values) if self.skips_gaps else None
        if gaps is None or not gaps.any():
            return design @ values, np.add.reduceat(weights, starts[:-1])[:, None]
        return design @ np.where(gaps, 0, values), design @ ~gaps

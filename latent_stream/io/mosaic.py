"""One stored array made of the arrays of many files, each at its own place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latent_stream.io.arrays import SHORT_LABELS, Selection, Stored, overlap, selected_shape, take
from latent_stream.io.packing import Packing, exact_float
from latent_stream.storage.state import digest

_UNCHUNKED_VALUES = 2**16
"""A file without chunks can be cut anywhere. An edge for each sample would cost memory, and time in
every plan, so the cuts are this many values apart."""


@dataclass(frozen=True)
class Conversion:
    """A function of stored values that keeps their shape, and the type of its result."""

    function: Callable[[np.ndarray], np.ndarray]
    dtype: np.dtype


class Rearranged(Stored):
    """An array with its axes in another order, and perhaps with its values converted.

    `axes` gives the original's axis for each axis, or None for a new one of length 1.
    """

    def __init__(
        self, array: Stored, axes: Sequence[int | None], conversion: Conversion | None = None
    ) -> None:
        self.array, self.axes, self.conversion = array, tuple(axes), conversion
        self.shape = tuple(1 if axis is None else array.shape[axis] for axis in axes)
        self.edges = tuple(None if axis is None else array.edges[axis] for axis in axes)
        self.dtype = conversion.dtype if conversion else array.dtype
        self.is_remote, self.concurrency = array.is_remote, array.concurrency
        self.read_rate = array.read_rate

    def read(self, selection: Selection) -> np.ndarray:
        if self.conversion and len(self.shape) == 1 and self.shape[0] <= SHORT_LABELS:
            return take(self._whole, selection)
        return self._read(selection)

    @cached_property
    def _whole(self) -> np.ndarray:
        """Labels are read several times, and dates take far longer to convert than to hold."""
        return self._read((slice(0, self.shape[0]),))

    def _read(self, selection: Selection) -> np.ndarray:
        own = tuple(selection[self.axes.index(axis)] for axis in range(len(self.array.shape)))
        values = self.array.read(own).transpose([axis for axis in self.axes if axis is not None])
        values = np.expand_dims(values, [i for i, axis in enumerate(self.axes) if axis is None])
        if values.shape != (shape := selected_shape(selection)):  # a new axis, not taken just once
            values = np.broadcast_to(values, shape)
        converted = self.conversion.function(values) if self.conversion else values
        return np.asarray(converted, self.dtype)

    def marking_absent(self, packing: Packing, always: bool) -> Stored:
        """The original follows its own packing already, so only `always` changes anything."""
        if not always:
            return self
        return Rearranged(self.array.marking_absent(packing, True), self.axes, self.conversion)

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str | None:
        own = None if stop is None else self.axes[axis]
        return self.array.fingerprint() if own is None else self.array.fingerprint(own, stop)

    def complete_length(self, axis: int) -> int:
        return 0 if (own := self.axes[axis]) is None else self.array.complete_length(own)

    def was_rewritten(self, axis: int) -> bool:
        return self.array.was_rewritten(self.axes[axis] or 0)

    @property
    def n_absent(self) -> int:
        return self.array.n_absent


class Mosaic(Stored):
    """Tiles that begin at the positions `starts`, one row for each. What none covers reads as NaN.

    The ends of the tiles cut the array into cells. `counts` says how many tiles cover each cell.
    """

    def __init__(self, shape: Sequence[int], tiles: Sequence[Stored], starts: np.ndarray) -> None:
        self.shape, self.tiles, self.starts = tuple(shape), tiles, starts
        self.stops = starts + [tile.shape for tile in tiles]
        self.cuts = [
            np.unique([0, n, *starts[:, axis], *self.stops[:, axis]])
            for axis, n in enumerate(shape)
        ]
        self.is_remote = any(tile.is_remote for tile in tiles)
        self.read_rate = min(tile.read_rate for tile in tiles)
        self.concurrency = max(tile.concurrency for tile in tiles)

    def cells(self, index: int) -> tuple[slice, ...]:
        """The cells that one tile covers."""
        sides = zip(self.cuts, self.starts[index], self.stops[index], strict=True)
        return tuple(slice(*np.searchsorted(cuts, ends)) for cuts, *ends in sides)

    @cached_property
    def counts(self) -> np.ndarray:
        counts = np.zeros([len(cuts) - 1 for cuts in self.cuts], np.int32)
        for index in range(len(self.tiles)):
            counts[self.cells(index)] += 1
        return counts

    @cached_property
    def has_holes(self) -> bool:
        return not self.counts.all()

    @cached_property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        dtype = np.result_type(*{tile.dtype for tile in self.tiles})
        return exact_float(dtype) if self.has_holes else dtype

    @cached_property
    def edges(self) -> tuple[np.ndarray | None, ...]:  # type: ignore[override]
        return tuple(map(self._edges, range(len(self.shape))))

    def _edges(self, axis: int) -> np.ndarray | None:
        if len(self.cuts[axis]) <= 2:
            return self.tiles[0].edges[axis]
        edges = [self.cuts[axis]]
        for start, tile in zip(self.starts[:, axis], self.tiles, strict=True):
            length, own = tile.shape[axis], tile.edges[axis]
            step = max(_UNCHUNKED_VALUES * length // max(math.prod(tile.shape), 1), 1)
            edges.append(start + (np.arange(0, length, step) if own is None else own))
        return np.unique(np.concatenate(edges))

    def read(self, selection: Selection) -> np.ndarray:
        shape = selected_shape(selection)
        out = np.full(shape, np.nan, self.dtype) if self.has_holes else np.empty(shape, self.dtype)
        if not out.size:
            return out
        low = [s.start if isinstance(s, slice) else s[0] for s in selection]
        high = [s.stop if isinstance(s, slice) else s[-1] + 1 for s in selection]
        for index in np.flatnonzero(((self.starts < high) & (self.stops > low)).all(1)).tolist():
            ends = self.starts[index].tolist(), self.stops[index].tolist()
            where, own = zip(*map(overlap, selection, *ends), strict=True)
            if selected_shape(where) == shape:
                return self.tiles[index].read(own).astype(self.dtype, copy=False)
            if 0 not in selected_shape(where):
                out[where] = self.tiles[index].read(own)
        return out

    def without_repeats(self) -> Mosaic:
        """The same array from fewer tiles: a tile goes if earlier ones cover all that it does."""
        covered, kept = np.zeros(self.counts.shape, bool), []
        for index in range(len(self.tiles)):
            if not covered[cells := self.cells(index)].all():
                covered[cells] = True
                kept.append(index)
        return Mosaic(self.shape, [self.tiles[index] for index in kept], self.starts[kept])

    def marking_absent(self, packing: Packing, always: bool) -> Stored:
        """Each tile follows its own packing already, so only `always` changes anything."""
        if not always:
            return self
        return Mosaic(
            self.shape, [t.marking_absent(packing, True) for t in self.tiles], self.starts
        )

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str | None:
        found = []
        for tile, start in zip(self.tiles, self.starts.tolist(), strict=True):
            if stop is None or start[axis] < stop:
                own_stop = stop and min(stop - start[axis], tile.shape[axis])
                found.append((start, tile.fingerprint(axis, own_stop)))
        return None if any(own is None for _, own in found) else digest(sorted(found))

    def complete_length(self, axis: int) -> int:
        """The last tiles along the axis may still be growing."""
        last = np.flatnonzero(self.stops[:, axis] == self.stops[:, axis].max()).tolist()
        return min(int(self.starts[i, axis]) + self.tiles[i].complete_length(axis) for i in last)

    def was_rewritten(self, axis: int) -> bool:
        return any(tile.was_rewritten(axis) for tile in self.tiles)

    @property
    def n_absent(self) -> int:
        return sum(tile.n_absent for tile in self.tiles)

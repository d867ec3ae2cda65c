"""A stored array without some stretches of one axis, such as the episodes of a plant."""

from __future__ import annotations

import numpy as np

from latent_stream.coords.labels import as_range
from latent_stream.coords.spans import Spans
from latent_stream.io.arrays import Selection, Stored
from latent_stream.storage.state import digest


def skipping(array: Stored, axis: int, spans: Spans) -> tuple[Stored, range]:
    """An array that has the positions `spans` next to each other, and where those lie in it."""
    wanted = range(int(spans.starts[0]), int(spans.starts[0]) + len(spans))
    if len(spans.starts) == 1:
        return array, wanted
    return _Skipping(array, axis, Spans(np.r_[0, spans.starts[1:]], spans.stops)), wanted


class _Skipping(Stored):
    """The positions `kept` of an array along `axis`. The first of them must be 0.

    Up to the first gap its fingerprints are those of the array, so what a fit has saved of those
    samples serves when later ones are left out.
    """

    def __init__(self, array: Stored, axis: int, kept: Spans) -> None:
        self.array, self.axis, self.kept, self.dtype = array, axis, kept, array.dtype
        self.shape = (*array.shape[:axis], len(kept), *array.shape[axis + 1 :])
        edges = list(array.edges)
        if (along := edges[axis]) is not None:
            edges[axis] = np.unique(kept.count_before(along))
        self.edges = tuple(edges)
        self.concurrency, self.is_remote = array.concurrency, array.is_remote
        self.read_rate, self.read_factor = array.read_rate, array.read_factor

    def read(self, selection: Selection) -> np.ndarray:
        wanted = as_range(self.kept.at(np.r_[selection[self.axis]]))
        part = slice(wanted.start, wanted.stop) if isinstance(wanted, range) else wanted
        return self.array.read((*selection[: self.axis], part, *selection[self.axis + 1 :]))

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str | None:
        kept = self.kept
        if axis == self.axis and stop is not None:
            stop = int(kept.at(stop - 1)) + 1
            kept = kept.within(0, stop)
        inner = self.array.fingerprint(axis, stop)
        return inner if len(kept.starts) == 1 else inner and digest(inner, kept)

    def complete_length(self, axis: int) -> int:
        length = self.array.complete_length(axis)
        return int(self.kept.count_before(length)) if axis == self.axis else length

    def was_rewritten(self, axis: int) -> bool:
        return self.array.was_rewritten(axis)

    @property
    def n_absent(self) -> int:
        return self.array.n_absent

    @property
    def chunk_bytes(self) -> int:
        return self.array.chunk_bytes

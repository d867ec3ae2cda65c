"""A field with some earlier rows in front of it, which are held in memory."""

from __future__ import annotations

import numpy as np

from latent_stream.io.arrays import Selection, Stored, take
from latent_stream.io.packing import Packing
from latent_stream.matrix.field import Field, Indexer
from latent_stream.storage.state import digest


def preceded(field: Field, rows: np.ndarray) -> Field:
    """The field after `rows` (k, other samples, features), along its first sample dimension.

    `rows` are physical values, and so are those of the answer, since two inputs may be packed
    differently.
    """
    array = _Preceded(field, rows)
    indexers: dict[str, Indexer] = dict(zip(array.dims, map(range, array.shape), strict=True))
    samples = field.samples | {array.dims[0]: array.shape[0]}
    return Field(field.name, array, Packing(), indexers, samples, field.feature_dims)


class _Preceded(Stored):
    """The axes are the field's sample dimensions and then its feature dimensions."""

    def __init__(self, field: Field, rows: np.ndarray) -> None:
        sizes, inner, count = field.samples | field.features, field.array, len(rows)
        self.field, self.dims = field, list(sizes)
        length, *others = sizes.values()
        self.rows, self.shape = rows.reshape(count, *others), (count + length, *others)
        decoded = field.packing.decode(np.zeros((1, 1), field.dtype))
        self.dtype = np.result_type(rows.dtype, decoded.dtype)
        first, *rest = map(field.edges, sizes)
        self.edges = (None if first is None else np.append(0, first[1:] + count), *rest)
        self.concurrency, self.read_rate = inner.concurrency, inner.read_rate
        self.in_memory, self.is_remote = inner.in_memory, inner.is_remote
        self.read_factor = inner.read_factor * field.dtype.itemsize / self.dtype.itemsize

    def read(self, selection: Selection) -> np.ndarray:
        times, others, count = np.r_[selection[0]], selection[1:], len(self.rows)
        parts = [take(self.rows, (times[times < count], *others))]
        if (own := times[times >= count] - count).size:
            field = self.field.taking(self.dims[0], own)
            chosen = dict(zip(self.dims[1:], others, strict=True))
            region = {dim: part for dim, part in chosen.items() if isinstance(part, slice)}
            sizes = field.samples | field.features
            sides = [len(range(n)[region.get(dim, slice(None))]) for dim, n in sizes.items()]
            values = field.packing.decode(field.read(region)).reshape(sides)
            rest = (slice(None) if dim in region else part for dim, part in chosen.items())
            parts.append(take(values, (slice(None), *rest)))
        return np.concatenate(parts, dtype=self.dtype)

    @property
    def chunk_bytes(self) -> int:
        return self.field.array.chunk_bytes

    @property
    def n_absent(self) -> int:
        return self.field.array.n_absent

    def _n_earlier(self, axis: int) -> int:
        return 0 if axis else len(self.rows)

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str | None:
        stop = self.shape[axis] if stop is None else stop
        inner = self.field.fingerprint(self.dims[axis], max(stop - self._n_earlier(axis), 1))
        return inner and digest(inner, self.rows)

    def complete_length(self, axis: int) -> int:
        return self.field.complete_length(self.dims[axis]) + self._n_earlier(axis)

    def was_rewritten(self, axis: int) -> bool:
        return self.field.was_rewritten(self.dims[axis])

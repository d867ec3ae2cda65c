"""A field with its own past beside it, as an array that is put together when it is read."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.coords.labels import as_range
from latent_stream.coords.timeline import Timeline
from latent_stream.io.arrays import Selection, Stored, take
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.field import Field, Indexer, Region
from latent_stream.storage.state import digest

LAG = "lag"
_MEANING = "steps before the sample"
"""The `long_name` of the lags. It tells them from a user's own dimension of that name."""
_MOST_HALO_BYTES, _MOST_HALOS = 2**25, 4
"""A block hands its last rows on to the next if they take no more than this, and this many such
halos may wait. A longer past is read again. Both are rules of thumb."""


def with_lags(axes: Coordinates, lags: Sequence[int]) -> Coordinates:
    """A variable's features with the dimension `lag` in front."""
    coord = xr.Variable(LAG, np.array(lags), {"long_name": _MEANING})
    return replace(axes, sizes={LAG: len(lags)} | axes.sizes, coords={LAG: coord} | axes.coords)


def without_lags(axes: Coordinates) -> Coordinates:
    """The inverse of `with_lags`. Features without lags come back as they are."""
    if LAG not in axes.coords or axes.coords[LAG].attrs.get("long_name") != _MEANING:
        return axes
    sizes = {dim: size for dim, size in axes.sizes.items() if dim != LAG}
    return replace(axes, sizes=sizes, coords={k: c for k, c in axes.coords.items() if k != LAG})


def input_columns(columns: Columns) -> Columns:
    """The columns as an input has them, before any lags."""
    return Columns({name: without_lags(axes) for name, axes in columns.by_variable.items()})


def lagged(field: Field, dim: str, timeline: Timeline, lags: Sequence[int]) -> Field:
    """The field with the feature dimension `lag`. Only samples with a full past may be read."""
    array = _Lagged(field, dim, timeline, tuple(lags))
    indexers: dict[str, Indexer] = dict(zip(array.dims, map(range, array.shape), strict=True))
    features = (LAG, *field.feature_dims)
    return Field(field.name, array, field.packing, indexers, field.samples, features)


class _Lagged(Stored):
    """The axes are the field's sample dimensions, the lags, and its feature dimensions.

    A block of samples needs a halo of earlier rows. The block before it has just read those, and
    hands them on, so that no chunk is decoded twice.
    """

    def __init__(self, field: Field, dim: str, timeline: Timeline, lags: tuple[int, ...]) -> None:
        self.field, self.dim, self.timeline, self.lags = field, dim, timeline, lags
        sizes, inner = field.samples | {LAG: len(lags)} | field.features, field.array
        self.dims, self.shape, self.dtype = list(sizes), tuple(sizes.values()), field.dtype
        self.edges = tuple(np.array([0, len(lags)]) if d == LAG else field.edges(d) for d in sizes)
        self.concurrency, self.read_factor = inner.concurrency, inner.read_factor / len(lags)
        self.in_memory, self.is_remote = inner.in_memory, inner.is_remote
        self.read_rate = inner.read_rate
        self._axis, self._halo_bytes = self.dims.index(dim), field.nbytes * max(lags) // sizes[dim]
        self._lock = threading.Lock()
        self._halos: dict[str, Future[np.ndarray | None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.field, self.dim, self.timeline, self.lags)

    def read(self, selection: Selection) -> np.ndarray:
        chosen = dict(zip(self.dims, selection, strict=True))
        times, lags = chosen.pop(self.dim), np.array(self.lags)[chosen.pop(LAG)]
        region = {dim: part for dim, part in chosen.items() if isinstance(part, slice)}
        rows = np.r_[times]
        past = np.column_stack([self.timeline.moved(rows, -lag) for lag in lags])
        past = np.where(past < 0, rows[:, None], past)
        if isinstance(times, slice) and self._halo_bytes <= _MOST_HALO_BYTES:
            values = self._with_halo(region, times)
            places = past - (times.stop - values.shape[self._axis])
        else:
            needed = np.unique(past)
            values = self._read(self.field.taking(self.dim, needed), region)
            places = needed.searchsorted(past)
        values = np.moveaxis(values.take(places, self._axis), self._axis + 1, self.dims.index(LAG))
        rest = (slice(None) if d in region else chosen.get(d, slice(None)) for d in self.dims)
        return take(values, tuple(rest))

    def _read(self, field: Field, region: Region) -> np.ndarray:
        """A region of the field, with every axis of this array but the lags."""
        sizes = field.samples | field.features
        sides = [len(range(n)[region.get(dim, slice(None))]) for dim, n in sizes.items()]
        return field.read(region).reshape(sides)

    def _with_halo(self, region: Region, times: slice) -> np.ndarray:
        """The rows `times`, after as many earlier ones as the longest lag can reach."""
        reach, own = max(self.lags), Future[np.ndarray | None]()
        with self._lock:
            earlier = self._halos.pop(f"{region} {times.start}", None)
            if times.stop < self.shape[self._axis] and not self.in_memory:
                self._halos[f"{region} {times.stop}"] = own
            while len(self._halos) > _MOST_HALOS:
                del self._halos[next(iter(self._halos))]
        try:
            values = self._read(self.field, {**region, self.dim: times}) if earlier else None
            if values is not None and earlier and (halo := earlier.result()) is not None:
                values = np.concatenate([halo, values], self._axis)
            else:
                span = slice(max(times.start - reach, 0), times.stop)
                values = self._read(self.field, {**region, self.dim: span})
            length = values.shape[self._axis]
            own.set_result(values.take(range(max(length - reach, 0), length), self._axis))
            return values
        finally:
            if not own.done():  # the read has failed, and the next block must not wait for it
                own.set_result(None)

    @property
    def chunk_bytes(self) -> int:
        halo = self._halo_bytes if self._halo_bytes <= _MOST_HALO_BYTES else 0
        return self.field.array.chunk_bytes + 2 * halo

    @property
    def n_absent(self) -> int:
        return self.field.array.n_absent

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str | None:
        stop = self.shape[axis] if stop is None else stop
        numbers = self.timeline.numbers[: stop if axis == self._axis else None]
        inner = self.field.fingerprint(self.dims[axis], stop)
        return inner and digest(inner, self.lags, as_range(numbers))

    def complete_length(self, axis: int) -> int:
        return self.field.complete_length(self.dims[axis])

    def was_rewritten(self, axis: int) -> bool:
        return self.field.was_rewritten(self.dims[axis])

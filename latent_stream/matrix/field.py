"""One labelled variable seen as a matrix: samples down, features across."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xarray as xr

from latent_stream.coords.headroom import reserve
from latent_stream.coords.labels import as_range
from latent_stream.coords.spans import Positions, Spans
from latent_stream.io.arrays import MemoryArray, Stored
from latent_stream.io.packing import Packing, exact_float
from latent_stream.matrix.skipping import skipping
from latent_stream.storage.state import digest

Indexer = range | np.ndarray
"""The stored positions that are selected along a dimension, in the order that they are wanted.

A position of −1 reads as a missing value.
"""
Region = Mapping[str, slice]
"""A slice of each of some dimensions, counted in selected positions. The others are whole."""


@dataclass(frozen=True)
class Field:
    """A stored array with its selection and the role of each dimension.

    A dimension counts samples or features, or else has one selected position. The array may lack
    some sample dimensions, and then repeats along them.
    """

    name: str
    array: Stored
    packing: Packing
    indexers: dict[str, Indexer]
    """For each dimension of the array, in the array's order."""
    samples: dict[str, int]
    """The sizes of all the matrix's sample dimensions."""
    feature_dims: tuple[str, ...]
    masks: tuple[np.ndarray, ...] = ()
    """The selected cells at which one of these is false read as missing. Each has the array's
    axes, with a length of 1 where it does not vary."""

    @classmethod
    def of(
        cls, name: str, values: np.ndarray, dims: tuple[str, ...], samples: dict[str, int]
    ) -> Field:
        """The field of an array in memory. Dimensions that are not `samples` are features."""
        indexers: dict[str, Indexer] = dict(zip(dims, map(range, values.shape), strict=True))
        features = tuple(dim for dim in dims if dim not in samples)
        return cls(name, MemoryArray(values), Packing(), indexers, samples, features)

    @property
    def features(self) -> dict[str, int]:
        return {dim: len(self.indexers[dim]) for dim in self.feature_dims}

    @property
    def width(self) -> int:
        return math.prod(self.features.values())

    @cached_property
    def dtype(self) -> np.dtype:
        """The type that `read` returns. It is a float if some position must read as NaN."""
        holes = any(isinstance(p, np.ndarray) and p.min() < 0 for p in self.indexers.values())
        return exact_float(self.array.dtype) if holes or self.masks else self.array.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(map(len, self.indexers.values())) * self.dtype.itemsize

    @property
    def rounding(self) -> float:
        """The relative precision of the stored values."""
        return float(np.finfo("f4" if self.array.dtype == np.dtype("f4") else "f8").eps)

    @property
    def _matrix_dims(self) -> list[str]:
        """The array's sample dimensions and then its feature dimensions."""
        return [dim for dim in (*self.samples, *self.feature_dims) if dim in self.indexers]

    @property
    def is_reordered(self) -> bool:
        """Whether a read needs a second copy to become a matrix."""
        order = self._matrix_dims
        # Swapping just two dimensions gives a view.
        moved = order != [dim for dim in self.indexers if dim in order] and len(order) > 2
        is_taken = any(isinstance(indexer, np.ndarray) for indexer in self.indexers.values())
        return moved or is_taken or bool(self.masks)

    def read_stored(self, region: Region) -> np.ndarray:
        """The undecoded numbers in a region, with the array's own dimensions."""
        wanted = [indexer[region.get(dim, slice(None))] for dim, indexer in self.indexers.items()]
        requests = [_request(positions) for positions in wanted]
        values = self.array.read(tuple(request for request, _ in requests))
        for axis, (positions, (_, order)) in enumerate(zip(wanted, requests, strict=True)):
            if order is not None:
                values = values.take(order, axis).astype(self.dtype, copy=False)
                if np.min(positions) < 0:
                    values[(slice(None),) * axis + (np.less(positions, 0),)] = np.nan
        for mask in self._masks_in(region):
            values = np.where(mask, values, self.dtype.type(np.nan))
        return values

    def _masks_in(self, region: Region) -> list[np.ndarray]:
        spans = [region.get(dim, slice(None)) for dim in self.indexers]
        return [
            mask[tuple(s if n > 1 else slice(None) for s, n in zip(spans, mask.shape, strict=True))]
            for mask in self.masks
        ]

    def read(self, region: Region) -> np.ndarray:
        """The undecoded numbers in a region, as (samples, features)."""
        values = self.read_stored(region)
        dims, order = list(self.indexers), self._matrix_dims
        order += [dim for dim in dims if dim not in order]
        values = values.transpose([dims.index(dim) for dim in order])
        rows = [len(range(n)[region.get(dim, slice(None))]) for dim, n in self.samples.items()]
        if any(dim not in dims for dim in self.samples):
            own = [n if dim in dims else 1 for dim, n in zip(self.samples, rows, strict=True)]
            values = values.reshape(*own, -1)
            values = np.broadcast_to(values, (*rows, values.shape[-1]))
        return values.reshape(math.prod(rows), -1)

    def masked(self, *masks: xr.Variable) -> Field:
        """The same field, missing where these variables over its selected cells are false."""
        axes = tuple(mask.set_dims(list(self.indexers)).values for mask in masks)
        return replace(self, masks=self.masks + axes)

    def taking(self, dim: str, positions: Positions) -> Field:
        """The same field at these of its positions along a sample dimension."""
        field = replace(self, samples=self.samples | {dim: len(positions)})
        if dim not in self.indexers:
            return field
        axis, own = list(self.indexers).index(dim), self.indexers[dim]
        if isinstance(positions, Spans):
            if isinstance(own, range) and not (self.masks or self.array.in_memory):
                array, span = skipping(self.array, axis, positions.moved(own.start))
                return replace(field, array=array, indexers=self.indexers | {dim: span})
            positions = positions.positions()
        indexer = taken(own, positions)
        masks = tuple(m.take(positions, axis) if m.shape[axis] > 1 else m for m in self.masks)
        return replace(field, indexers=self.indexers | {dim: as_range(indexer)}, masks=masks)

    def holding(self, array: Stored) -> Field:
        """The same field, read from `array`, which holds just its selected numbers."""
        indexers: dict[str, Indexer] = {
            dim: range(len(indexer)) for dim, indexer in self.indexers.items()
        }
        return replace(self, array=array, indexers=indexers)

    def loaded(self) -> Field:
        """The same field, held in memory."""
        reserve(self.nbytes * (1 + 2 * self.is_reordered) + 2 * self.array.chunk_bytes)
        return self.holding(MemoryArray(self.read_stored({})))

    def edges(self, dim: str) -> np.ndarray | None:
        """The selected positions at which a chunk begins, and the end. None without chunks."""
        stored = self._stored_edges(dim)
        if stored is None:
            return None
        indexer = self.indexers[dim]
        if isinstance(indexer, range):
            return np.unique(np.clip(stored - indexer.start, 0, len(indexer)))
        chunk = np.searchsorted(stored, indexer, side="right")
        return np.concatenate([[0], np.flatnonzero(np.diff(chunk)) + 1, [len(indexer)]])

    def decoded_bytes(self, bounds: Mapping[str, np.ndarray]) -> int:
        """The bytes that are decoded when the field is read in blocks that are cut at `bounds`.

        Each block decodes the whole of every chunk that it touches.
        """
        lengths = (
            self._decoded_length(dim, bounds.get(dim, np.array([0, len(indexer)])))
            for dim, indexer in self.indexers.items()
        )
        repeats = (len(cuts) - 1 for dim, cuts in bounds.items() if dim not in self.indexers)
        returned = self.array.dtype.itemsize * math.prod(lengths) * math.prod(repeats)
        return round(returned * self.array.read_factor)

    def _decoded_length(self, dim: str, cuts: np.ndarray) -> int:
        """Along one dimension, the summed lengths of the chunks that each block touches."""
        indexer, edges = self.indexers[dim], self._stored_edges(dim)
        if edges is None:
            return len(indexer)
        if isinstance(indexer, range):
            starts = edges[np.searchsorted(edges, cuts[:-1] + indexer.start, side="right") - 1]
            stops = edges[np.searchsorted(edges, cuts[1:] + indexer.start)]
            return int((stops - starts).sum())
        present = np.flatnonzero(indexer >= 0)
        chunk = np.searchsorted(edges, indexer[present], side="right") - 1
        block = np.searchsorted(cuts, present, side="right")
        touched = np.unique(block * len(edges) + chunk) % len(edges)  # once for each block
        return int(np.diff(edges)[touched].sum())

    def _stored_edges(self, dim: str) -> np.ndarray | None:
        return self.array.edges[list(self.indexers).index(dim)] if dim in self.indexers else None

    def fingerprint(self, dim: str, stop: int) -> str | None:
        """A hash that changes if the values before `stop` along `dim` do, if there is one."""
        masks = self._masks_in({dim: slice(0, stop)})
        form = (self.packing, list(self.indexers), self.feature_dims, *masks)
        if isinstance(self.array, MemoryArray):
            return digest(form, self.read_stored({dim: slice(0, stop)}))
        indexers = {
            d: as_range(indexer[:stop]) if d == dim else indexer
            for d, indexer in self.indexers.items()
        }
        if dim in indexers:
            last = indexers[dim][-1] if isinstance(indexers[dim], range) else np.max(indexers[dim])
            fingerprint = self.array.fingerprint(list(indexers).index(dim), int(last) + 1)
        else:
            fingerprint = self.array.fingerprint()
        return fingerprint and digest(form, indexers, fingerprint)

    def complete_length(self, dim: str) -> int:
        """How many selected positions along `dim` an append would leave untouched."""
        if dim not in self.indexers:
            return self.samples[dim]
        indexer = self.indexers[dim]
        stop = self.array.complete_length(list(self.indexers).index(dim))
        if isinstance(indexer, range):
            return min(max(stop - indexer.start, 0), len(indexer))
        return int(np.argmax(np.append((indexer >= stop) | (indexer < 0), True)))

    def was_rewritten(self, dim: str) -> bool:
        """Whether a complete chunk along `dim` has changed since the store was opened."""
        return dim in self.indexers and self.array.was_rewritten(list(self.indexers).index(dim))


def taken(indexer: Indexer, positions: Positions) -> np.ndarray:
    """`indexer[positions]`, in which a position of −1 gives −1."""
    if isinstance(positions, Spans):
        if isinstance(indexer, range):
            return positions.moved(indexer.start).positions()
        return indexer[positions.positions()]
    stored = positions + indexer.start if isinstance(indexer, range) else indexer[positions]
    stored[positions < 0] = -1
    return stored


def _request(positions: Indexer) -> tuple[slice | np.ndarray, np.ndarray | None]:
    """The slice or ascending positions to read, and where each wanted position is among those.

    Some other position is read in the place of a −1, for the caller to overwrite.
    """
    if isinstance(positions, range):
        return slice(positions.start, positions.stop), None
    present = np.where(positions < 0, max(positions.max(), 0), positions)
    low, high = int(present.min()), int(present.max()) + 1
    if high - low <= len(positions):
        return slice(low, high), present - low
    return np.unique(present, return_inverse=True)

"""Stored N-D arrays, whatever holds them: their chunks, their values, and whether they changed."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.coords.lazy import on_demand
from latent_stream.io.packing import Packing
from latent_stream.storage.state import digest

Selection = tuple[slice | np.ndarray, ...]
"""Per axis, a slice with start and stop or rising positions."""
SHORT_LABELS = 2**12
"""A file's labels are held in memory up to this many, which is 32 MB for a thousand files."""

# Rough speeds, in bytes per second and thread. They serve only to compare one plan with another.
DECODE_RATE = 1.4e9
"""Decoding local chunks that are compressed with zstd."""
DEFLATE_RATE = 2.5e8
"""Decoding a NetCDF variable that is compressed with zlib."""
REMOTE_RATE = 1e8
"""Fetching chunks from an object store."""


class Stored(ABC):
    """An array of numbers as stored, before any unpacking."""

    shape: tuple[int, ...]
    dtype: np.dtype
    edges: tuple[np.ndarray | None, ...]
    """Per axis, the boundaries of the chunks; None where a cut anywhere costs nothing."""
    concurrency = 1
    """How many chunks one read decodes at a time."""
    in_memory = False
    is_remote = False
    read_rate = DECODE_RATE
    """The bytes that one thread decodes in a second."""
    read_factor = 1.0
    """The bytes that are decoded for each byte that a read returns. Means over time take many."""

    @abstractmethod
    def read(self, selection: Selection) -> np.ndarray:
        """The orthogonal selection. Callers must not write to it."""

    def read_all(self) -> np.ndarray:
        return self.read(tuple(slice(0, length) for length in self.shape))

    def read_outer(self, key: tuple[Any, ...]) -> np.ndarray:
        """What xarray asks for: per axis a position, a rising slice or rising positions."""
        selection = tuple(map(_as_selection, key, self.shape))
        dropped = tuple(axis for axis, part in enumerate(key) if isinstance(part, int | np.integer))
        return self.read(selection).squeeze(dropped)

    def marking_absent(self, packing: Packing, always: bool) -> Stored:
        """This array, with absent chunks read as NaN if `always` or if `packing` calls for it."""
        return self

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str | None:
        """A fingerprint of the values before `stop` on `axis`, or None where there is none."""
        return None

    def complete_length(self, axis: int) -> int:
        """The length along `axis` that an append would leave untouched."""
        return self.shape[axis]

    def was_rewritten(self, axis: int) -> bool:
        """Whether the complete chunks along `axis` have changed since the array was opened."""
        return False

    @property
    def n_absent(self) -> int:
        """How many chunks have no file."""
        return 0

    @property
    def chunk_bytes(self) -> int:
        if self.in_memory:
            return 0
        sides = (1 if e is None else int(np.diff(e).max(initial=0)) for e in self.edges)
        return math.prod(sides) * self.dtype.itemsize


def _as_selection(part: Any, length: int) -> slice | np.ndarray:
    if isinstance(part, np.ndarray):
        return part
    positions = range(length)[part]
    if isinstance(positions, int):
        return slice(positions, positions + 1)
    if positions.step == 1 or not positions:
        return slice(positions.start, positions.start + len(positions))
    return np.array(positions)


def lazy_variable(dims: Sequence[Any], array: Stored, attrs: dict[Any, Any]) -> xr.Variable:
    """A stored array as an xarray Variable that reads only what is asked of it."""
    return on_demand(dims, array.shape, array.dtype, array.read_outer, attrs)


def is_in_memory(variable: xr.Variable) -> bool:
    """Two slices of an array in memory are views of one buffer, and two reads of a file are not.

    The slices are empty, so nothing is read.
    """
    if variable.chunks is not None:
        return False
    if not variable.ndim or not isinstance(variable.dtype, np.dtype):
        return True
    one, other = (getattr(variable[:0].data, "base", None) for _ in range(2))
    return one is not None and one is other


def chunk_edges(variable: xr.Variable) -> tuple[np.ndarray | None, ...]:
    """`Stored.edges` for a variable's Dask chunks, or else for the chunks of its file."""
    if variable.chunks:
        return tuple(np.cumsum((0, *sizes)) for sizes in variable.chunks)
    preferred = variable.encoding.get("preferred_chunks", {})
    return tuple(
        regular_edges(length, preferred[dim]) if isinstance(preferred.get(dim), int) else None
        for dim, length in zip(variable.dims, variable.shape, strict=True)
    )


def regular_edges(length: int, step: int) -> np.ndarray:
    return np.append(np.arange(0, length, step), length)


def chunks_touched(chosen: slice | np.ndarray, step: int) -> Sequence[int]:
    if isinstance(chosen, slice):
        return range(chosen.start // step, -(-chosen.stop // step))
    return np.unique(chosen // step).tolist()


def take(array: Any, selection: Selection) -> Any:
    """Orthogonal indexing of a NumPy or Dask array."""
    array = array[*(s if isinstance(s, slice) else slice(None) for s in selection), ...]
    for axis, positions in enumerate(selection):
        if not isinstance(positions, slice):
            array = np.take(array, positions, axis)
    return array


def selected_shape(selection: Selection) -> tuple[int, ...]:
    return tuple(s.stop - s.start if isinstance(s, slice) else len(s) for s in selection)


def overlap(chosen: slice | np.ndarray, start: int, stop: int) -> tuple[slice, slice | np.ndarray]:
    """Where positions start..stop lie in a selection, and which of them it takes."""
    if isinstance(chosen, slice):
        low = max(chosen.start, start)
        high = max(low, min(chosen.stop, stop))
        return slice(low - chosen.start, high - chosen.start), slice(low - start, high - start)
    low, high = np.searchsorted(chosen, [start, stop])
    return slice(low, high), chosen[low:high] - start


class MemoryArray(Stored):
    in_memory = True

    def __init__(self, values: np.ndarray) -> None:
        self.values, self.shape, self.dtype = values, values.shape, values.dtype
        self.edges = (None,) * values.ndim

    def read(self, selection: Selection) -> np.ndarray:
        return take(self.values, selection)


class Indicators(Stored):
    """Class numbers seen as a last axis of 0/1 columns. Number −1 is a row of NaN."""

    in_memory = True

    def __init__(self, codes: np.ndarray, n_classes: int) -> None:
        self.codes, self.shape, self.dtype = codes, (*codes.shape, n_classes), np.dtype("f4")
        self.edges = (None,) * len(self.shape)

    def read(self, selection: Selection) -> np.ndarray:
        codes = take(self.codes, selection[:-1])[..., None]
        columns = np.arange(self.shape[-1])[selection[-1]]
        return np.where(codes < 0, np.float32("nan"), codes == columns)

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str | None:
        return digest(self.shape[-1], self.codes[(slice(None),) * axis + (slice(stop),)])


class LazyArray(Stored):
    """An xarray Variable backed by Dask or by a file that xarray reads on demand."""

    def __init__(self, variable: Any) -> None:
        self.variable, self.shape, self.dtype = variable, variable.shape, variable.dtype
        self.edges = chunk_edges(variable)

    def read(self, selection: Selection) -> np.ndarray:
        return self.variable[selection].compute(scheduler="synchronous").values

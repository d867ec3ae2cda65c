"""Zarr arrays that grow along the sample dimension, one whole chunk at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec


def samples_per_chunk(bytes_per_sample: int, chunk_bytes: int) -> int:
    return max(1, chunk_bytes // max(1, bytes_per_sample))


def write_array(
    group: zarr.Group,
    name: str,
    dims: tuple[str, ...],
    values: np.ndarray,
    attrs: Mapping[str, Any],
) -> zarr.Array:
    """Store `values` as the first chunk of an array that xarray can read."""
    is_text = values.dtype.kind in "OUT"
    array = group.create_array(
        name,
        shape=values.shape,
        chunks=tuple(max(1, size) for size in values.shape),
        dtype=str if is_text else values.dtype.newbyteorder("="),
        fill_value=np.nan if values.dtype.kind == "f" else attrs.get("_FillValue"),
        compressors="auto" if is_text else BloscCodec(cname="lz4"),
        dimension_names=dims,
        attributes=dict(attrs),
        overwrite=True,
        config={"write_empty_chunks": True},  # so that an absent chunk always means damage
    )
    array[...] = values
    return array


class Appender:
    """Gathers pieces of any length along `axis`, and writes each chunk once."""

    def __init__(
        self,
        group: zarr.Group,
        name: str,
        dims: tuple[str, ...],
        chunk_length: int,
        attrs: Mapping[str, Any] | None = None,
        axis: int = 0,
    ) -> None:
        self._group, self._name, self._dims, self._attrs = group, name, dims, attrs or {}
        self._chunk_length, self._axis = chunk_length, axis
        self._array: zarr.Array | None = None
        self._buffer: np.ndarray | None = None
        self._filled = 0

    def append(self, values: np.ndarray) -> None:
        values = np.moveaxis(values, self._axis, 0)
        if self._buffer is None:
            self._buffer = np.empty((self._chunk_length, *values.shape[1:]), values.dtype)
        while len(values):
            count = min(len(values), self._chunk_length - self._filled)
            self._buffer[self._filled : self._filled + count] = values[:count]
            self._filled += count
            values = values[count:]
            if self._filled == self._chunk_length:
                self.flush()

    def flush(self) -> None:
        """Write what has been gathered. Call it once after the last piece."""
        if self._buffer is None or not self._filled:
            return
        chunk = np.moveaxis(self._buffer[: self._filled], 0, self._axis)
        if self._array is None:
            self._array = write_array(self._group, self._name, self._dims, chunk, self._attrs)
        else:
            self._array.append(chunk, axis=self._axis)
        self._filled = 0

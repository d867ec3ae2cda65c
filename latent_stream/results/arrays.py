"""Zarr arrays over the sample dimensions, which a pass fills block by block."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
import zarr
from numcodecs import Zstd
from zarr.codecs import ZstdCodec

from latent_stream.data.field import Box
from latent_stream.data.walk import Walk
from latent_stream.storage.location import Location

_CHUNK_BYTES = 2**23
_ZSTD_LEVEL = 1


@dataclass(frozen=True)
class SampleArrays:
    """Each box of `walk` is one chunk of every array, so tasks never share a chunk."""

    location: Location
    arrays: dict[str, zarr.Array]
    walk: Walk
    offset: int = 0
    """How many samples on the leading dimension come before the table's first."""

    @classmethod
    def create(
        cls,
        location: Location,
        templates: Mapping[str, xr.Variable],
        sizes: Mapping[str, int],
        steps: Mapping[str, int],
        offset: int = 0,
        after: int = 0,
    ) -> SampleArrays:
        """`templates` hold one blank sample each, and `sizes` are the table's.

        `offset` and `after` leave room for other samples on the leading dimension.
        Arrays that a dead run left here keep their chunks.
        """
        store, k = location.zarr_store(read_only=False), len(sizes)
        lead, *others = sizes
        shape = (offset + sizes[lead] + after, *(sizes[dim] for dim in others))
        arrays = {}
        for name, template in templates.items():
            (location / name / "zarr.json").remove()
            is_text, blank = template.dtype == object, template.values.flat[0]
            with warnings.catch_warnings(action="ignore"):
                arrays[name] = zarr.create_array(
                    store,
                    name=name,
                    shape=shape + template.shape[k:],
                    chunks=(*steps.values(), *template.shape[k:]),
                    dtype=str if is_text else template.dtype,
                    fill_value=blank,
                    # The low bits of scores are noise, which does not compress.
                    compressors=None
                    if template.dtype.kind == "f" and "_top_" not in name
                    else ZstdCodec(level=_ZSTD_LEVEL),
                    dimension_names=list(map(str, template.dims)),
                    attributes=dict(template.attrs),
                    config={"write_empty_chunks": True},
                )
        walk = Walk.regular({**sizes, lead: shape[0]}, steps)
        bounds = {**walk.bounds, lead: np.unique((walk.lead - offset).clip(0, sizes[lead]))}
        return cls(location, arrays, Walk(bounds), offset)

    def _region(self, box: Box) -> tuple[slice, ...]:
        lead, *others = box.values()
        return slice(lead.start + self.offset, lead.stop + self.offset), *others

    def write(self, box: Box, values: Mapping[str, np.ndarray]) -> None:
        sides = [side.stop - side.start for side in box.values()]
        for name, flat in values.items():
            array = self.arrays[name]
            shaped = flat.reshape(*sides, *array.shape[len(sides) :])
            if shaped.shape == array.chunks and shaped.dtype == array.dtype != object:
                self._write_chunk(name, self._region(box), shaped)
            else:
                array[self._region(box)] = shaped

    def _write_chunk(self, name: str, region: tuple[slice, ...], values: np.ndarray) -> None:
        """Zarr would copy the values twice, and on the one thread that all tasks share."""
        array, content = self.arrays[name], np.ascontiguousarray(values).data.cast("B")
        index = [side.start // step for side, step in zip(region, array.chunks, strict=False)]
        key = array.metadata.encode_chunk_key((*index, *[0] * (array.ndim - len(index))))
        packed = Zstd(_ZSTD_LEVEL).encode(content) if array.compressors else content
        (self.location / name / key).write_bytes(packed, early=True)

    def read(self, box: Box, name: str) -> Any:
        return self.arrays[name][self._region(box)]

    def has_chunks(self, names: Iterable[str], start: int, stop: int) -> bool:
        """Whether the files of the table's leading positions `start` to `stop` are all there."""
        present = {key for key, _ in self.location.listing()}
        for name in names:
            array, step = self.arrays[name], self.arrays[name].chunks[0]
            lead = range((start + self.offset) // step, math.ceil((stop + self.offset) / step))
            indices = itertools.product(lead, *map(range, array.cdata_shape[1:]))
            if any(f"{name}/{array.metadata.encode_chunk_key(i)}" not in present for i in indices):
                return False
        return True

    @property
    def dims(self) -> dict[str, int]:
        named = ((a.metadata.dimension_names, a.shape) for a in self.arrays.values())  # type: ignore[union-attr]
        return {
            str(dim): n for dims, shape in named for dim, n in zip(dims or (), shape, strict=True)
        }

    def move_to(self, target: Location) -> None:
        for name in self.arrays:
            keys = [
                key for key, _ in (self.location / name).listing() if not key.endswith(".partial")
            ]
            (self.location / name).copy_keys(keys, target / name)


def chunk_steps(read: Walk, row_bytes: int, lanes: int, place: Location) -> dict[str, int]:
    """Multiples of the blocks that are read: chunks that are not tiny, yet enough to share.

    On an object store each file takes seven requests to publish, so there are as few as will do.
    """
    lead, *_ = steps = read.steps
    per_lane = 8 if place.is_local else 1
    multiple = min(_CHUNK_BYTES // (read.cells * row_bytes), read.count // (per_lane * lanes))
    return {**steps, lead: steps[lead] * max(multiple, 1)}

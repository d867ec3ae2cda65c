"""The new log while it is built: chunks that are written, and chunks that are taken as they are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import zarr

from latent_stream.matrix.field import Region
from latent_stream.model.arrays import SampleArrays
from latent_stream.score_log.schema import Schema
from latent_stream.score_log.stored import StoredSamples


def leading_span(region: Region) -> slice:
    return next(iter(region.values()))


def is_in_place(at: np.ndarray, span: slice) -> bool:
    """Whether the samples of a span of the new log have the same positions in their source."""
    return np.array_equal(at, np.arange(span.start, span.stop))


def has_same_chunks(first: Any, second: zarr.Array) -> bool:
    """Whether a chunk file of one array can serve as that of the other."""
    return first.metadata.zarr_format == 3 and all(
        getattr(first.metadata, part) == getattr(second.metadata, part)
        for part in ("chunk_grid", "chunk_key_encoding", "data_type", "codecs")
    )


@dataclass
class StagedLog:
    """The per-sample arrays of the new log. Each region of `target.grid` is one chunk of each."""

    target: SampleArrays
    schema: Schema
    borrowed: dict[str, StoredSamples] = field(default_factory=dict)
    """The source of each chunk file that another store holds already, by its key."""
    _constants: dict[str, Any] = field(default_factory=dict)
    """The value of each chunk that holds only one, by its key."""
    _constant_chunks: dict[tuple[str, Any], Any] = field(default_factory=dict)
    """The encoded chunk for each such variable and value, so that it is encoded only once."""
    _borrowable: dict[tuple[str, int], bool] = field(default_factory=dict)
    """The answers of `_can_borrow`, which is asked for every chunk."""

    def keys_from(self, source: StoredSamples) -> list[str]:
        """The chunk files that are borrowed from one source."""
        return [key for key, owner in self.borrowed.items() if owner is source]

    def take(
        self, region: Region, source: StoredSamples, at: np.ndarray, names: Iterable[str]
    ) -> None:
        """Fill a region of some variables from one source, which has all its samples `at` these
        leading positions. A chunk file that would not change is borrowed and not read."""
        in_place = is_in_place(at, leading_span(region))
        for name in filter(source.has, names):
            key = self.target.key(region, name)
            if name in source.constants and name not in source.arrays:
                self._write_constant(region, name, source.constants[name])
            elif not (in_place and source.files and self._can_borrow(name, source)):
                self.write(region, {name: source.read(name, at, region)})
            elif key in source.files:  # a chunk that was never written is blank, and stays so
                self.borrowed[key] = source

    def _can_borrow(self, name: str, source: StoredSamples) -> bool:
        if (pair := (name, id(source))) not in self._borrowable:
            self._borrowable[pair] = (
                name in source.arrays
                and not source.convert.reorders(name)
                and has_same_chunks(source.arrays[name], self.target.arrays[name])
            )
        return self._borrowable[pair]

    def _write_constant(self, region: Region, name: str, value: Any) -> None:
        if (name, value) not in self._constant_chunks:
            array = self.target.arrays[name]
            whole = dict(zip(region, (slice(0, step) for step in array.chunks), strict=True))
            values = np.full(array.chunks, value, self.schema.columns[name].dtype)
            self._constant_chunks[name, value] = self.target.encode(whole, name, values)
        key = self.target.key(region, name)
        (self.target.location / key).write_bytes(self._constant_chunks[name, value])
        self._constants[key] = value

    def write(self, region: Region, values: Mapping[str, np.ndarray]) -> None:
        for name in values:
            self.borrowed.pop(self.target.key(region, name), None)
        self.target.write(region, values)

    def read(self, region: Region, name: str) -> np.ndarray:
        """A region of a variable, written or borrowed, with a row for each sample."""
        owner = self.borrowed.get(self.target.key(region, name))
        array = (self.target if owner is None else owner).arrays[name]
        values, width = np.asarray(array[tuple(region.values())]), self.schema.columns[name].width
        return values.reshape(-1) if width is None else values.reshape(-1, width)

    def by_model(self, region: Region, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Some rows of a region, by the id of the model that scored them."""
        if (only := self._constants.get(self.target.key(region, "model_id"))) is not None:
            return {only: rows}  # text is slow to read
        codes, model_ids = pd.factorize(self.read(region, "model_id")[rows].astype(object))
        return {model_id: rows[codes == code] for code, model_id in enumerate(model_ids)}

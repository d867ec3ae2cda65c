"""A Zarr array, read chunk by chunk and checked against the listing of its files."""

from __future__ import annotations

import hashlib
import itertools
import math
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import zarr

from latent_stream.errors import InputError
from latent_stream.io.arrays import (
    REMOTE_RATE,
    Selection,
    Stored,
    chunks_touched,
    overlap,
    regular_edges,
)
from latent_stream.io.chunk_files import ChunkFiles
from latent_stream.io.packing import Packing, exact_float
from latent_stream.storage.faults import is_permission_error, is_transient
from latent_stream.storage.location import Location
from latent_stream.storage.state import digest

_CHUNK_KEY = re.compile(r"(?:c[./]?)?((?:\d+[./]?)*)")
_ABSENT, _UNKNOWN = 0, 1
"""In place of a file's fingerprint: there is no such file, or the store cannot tell its version."""
_FEW_FILES = 64
"""Up to this many local files are checked one by one, and not by listing all. A rule of thumb."""


class ZarrArray(Stored):
    """An array with the shape that it had when opened, and the files that it had when first listed.

    A file is a chunk, or a shard of chunks. `location` is None where files cannot be listed.
    Such a store may have one `version` for all that it holds, as an Icechunk commit is.
    """

    def __init__(
        self,
        array: zarr.Array,
        location: Location | None,
        version: str | None = None,
        *,
        absent_is_missing: bool = False,
    ) -> None:
        self.array, self.location, self.shape = array, location, array.shape
        self.version, self.absent_is_missing = version, absent_is_missing
        self.file_shape = array.shards or array.chunks
        self.edges = tuple(map(regular_edges, array.shape, array.chunks))
        self.is_remote = location is not None and not location.is_local
        if self.is_remote:
            self.read_rate = REMOTE_RATE
        self.direct = ChunkFiles.of(array)
        self.concurrency = 1 if self.direct else zarr.config.get("async.concurrency")
        self._files_read: set[tuple[int, ...]] | None = set()
        """None once they are many, or once another process may have read some."""

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs no fingerprints, only to know which files are absent."""
        self._files_read = None
        state = {k: v for k, v in vars(self).items() if k != "_fingerprints"}
        return state | {"_absent_files": self._absent_files}

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        own = self.array.dtype
        native = own if own.isnative else own.newbyteorder("=")
        return exact_float(native) if self._marks_absent else native

    @property
    def _marks_absent(self) -> bool:
        """Whether a read may have to put NaN in place of a file that is absent."""
        return self.absent_is_missing and (self.location is None or self._absent_files is not None)

    def read(self, selection: Selection) -> np.ndarray:
        with self._naming_damage(selection):
            values = self._decode(selection).astype(self.dtype, copy=self._marks_absent)
        for index in self._files(selection) if self._marks_absent else ():
            spans = zip(selection, self._region(index), strict=True)
            part = tuple(overlap(s, r.start, r.stop)[0] for s, r in spans)
            if self._is_absent(index, values[part]):
                values[part] = np.nan
        return values

    def read_outer(self, key: tuple[Any, ...]) -> np.ndarray:
        if self.direct and not self.absent_is_missing:
            return np.require(super().read_outer(key), requirements="W")
        self._files_read = None
        with self._naming_damage(tuple(slice(0, length) for length in self.shape)):
            return np.asarray(self.array.oindex[key] if key else self.array[()], self.dtype)

    def marking_absent(self, packing: Packing, always: bool) -> Stored:
        """An absent chunk of packed data is missing, unless it unpacks to exactly 0.

        A field that lies at its offset is no plausible value, but a dry day's rain is.
        """
        if self.array.dtype.kind not in "biuf":
            return self
        fill = packing.decode(np.array([self.array.fill_value or 0], self.array.dtype))
        is_missing = always or (packing.is_packed and bool(fill[0] != 0))
        if np.isnan(fill[0]):  # absent chunks read as missing anyway, and a listing counts them
            is_missing = self.location is not None
        return ZarrArray(self.array, self.location, self.version, absent_is_missing=is_missing)

    def _is_absent(self, index: tuple[int, ...], read: np.ndarray) -> bool:
        """Whether the file at `index`, from which the values `read` came, is absent.

        With no listing, the file is read again under another fill value. Only an absent file
        then reads differently.
        """
        if self._absent_files is not None:
            return bool(self._absent_files[index])
        fill, region = self.array.fill_value or 0, self._region(index)
        if not np.all(read == fill):
            return False
        other = self.array.dtype.type(not fill).item()
        with warnings.catch_warnings(action="ignore"):  # about codecs outside the specification
            metadata = self.array.metadata.to_dict() | {"fill_value": other}
            refilled = zarr.Array.from_dict(self.array.store_path, metadata)
        return bool(np.all(refilled[region] == other) and np.all(self.array[region] == fill))

    def _decode(self, selection: Selection) -> np.ndarray:
        if (files := self._files_read) is not None:
            files.update(itertools.islice(self._files(selection), _FEW_FILES + 1))
            if len(files) > _FEW_FILES:
                self._files_read = None
        if self.direct is not None:
            return self.direct.read(selection)
        return np.asarray(self.array.oindex[selection] if selection else self.array[()])

    @contextmanager
    def _naming_damage(self, selection: Selection) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not (
                is_transient(error) or is_permission_error(error) or isinstance(error, MemoryError)
            ):
                self._name_damage(selection)
            raise

    def _name_damage(self, selection: Selection) -> None:
        """Raise an error that names the first file of the selection that cannot be decoded."""
        for index in self._files(selection):
            try:
                self._decode(self._region(index))
            except Exception as error:
                if is_transient(error):
                    raise
                key = self.array.metadata.encode_chunk_key(index)
                raise InputError(
                    f"The chunk {self.location or self.array.path}/{key} is damaged ({error}). "
                    "Restore it or write it again."
                ) from error

    def _files(self, selection: Selection) -> itertools.product[tuple[int, ...]]:
        return itertools.product(*map(chunks_touched, selection, self.file_shape))

    def _region(self, index: tuple[int, ...]) -> tuple[slice, ...]:
        sides = zip(index, self.file_shape, self.shape, strict=True)
        return tuple(slice(i * step, min((i + 1) * step, n)) for i, step, n in sides)

    def _list_fingerprints(self) -> np.ndarray:
        """A 64-bit fingerprint of each file's version, on the grid of files."""
        grid = tuple(math.ceil(n / s) for n, s in zip(self.shape, self.file_shape, strict=True))
        if self.location is None:
            return np.full(grid, _UNKNOWN, np.uint64)
        fingerprints = np.full(grid, _ABSENT, np.uint64)
        for key, version in self.location.listing():
            if match := _CHUNK_KEY.fullmatch(key):
                index = tuple(map(int, re.findall(r"\d+", match[1])))[: len(grid)]
                if len(index) == len(grid) and all(map(int.__lt__, index, grid)):
                    fingerprints[index] = _as_number(version)
        return fingerprints

    def _current_fingerprints(self) -> np.ndarray:
        """The fingerprints as they are now, at least of the files that have been read.

        A change in any other file has not reached this run's result, and the next run will see it.
        """
        if self._files_read is None or self.location is None or self.is_remote:
            return self._list_fingerprints()
        fingerprints = self._fingerprints.copy()
        for index in list(self._files_read):
            found = dict((self.location / self.array.metadata.encode_chunk_key(index)).listing())
            fingerprints[index] = _as_number(found[""]) if "" in found else _ABSENT
        return fingerprints

    @cached_property
    def _fingerprints(self) -> np.ndarray:
        return self._list_fingerprints()

    @cached_property
    def _absent_files(self) -> np.ndarray | None:
        """A mask on the grid of files, or None where no read has to mark an absent one."""
        return self._fingerprints == _ABSENT if self.absent_is_missing and self.n_absent else None

    @property
    def n_absent(self) -> int:
        return int((self._fingerprints == _ABSENT).sum())

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str | None:
        if (self._fingerprints == _UNKNOWN).any():
            return self.version and digest(self.version, self.array.path, self.absent_is_missing)
        with warnings.catch_warnings(action="ignore"):  # about writing fixed-width text
            metadata = self.array.metadata.to_dict()
        if stop is None:
            return digest(repr(metadata), self._fingerprints)
        layout = {k: repr(v) for k, v in metadata.items() if k not in ("shape", "attributes")}
        count = math.ceil(stop / self.file_shape[axis])
        return digest(layout, self.absent_is_missing, self._fingerprints.take(range(count), axis))

    def complete_length(self, axis: int) -> int:
        return self.shape[axis] // self.file_shape[axis] * self.file_shape[axis]

    def was_rewritten(self, axis: int) -> bool:
        complete = range(self.complete_length(axis) // self.file_shape[axis])
        before = self._fingerprints.take(complete, axis)
        now = self._current_fingerprints().take(complete, axis)
        ignored = before == _ABSENT if self.absent_is_missing else False
        return bool(((before != now) & ~np.asarray(ignored)).any())


def _as_number(version: str | None) -> int:
    if version is None:
        return _UNKNOWN
    hashed = hashlib.blake2b(version.encode(), digest_size=8).digest()
    return int.from_bytes(hashed) | 2  # never _ABSENT or _UNKNOWN

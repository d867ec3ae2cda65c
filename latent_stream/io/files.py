"""Local files of any format in `formats.py`, and their variables as stored arrays."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import xarray as xr

from latent_stream.errors import InputError
from latent_stream.io.arrays import (
    DEFLATE_RATE,
    SHORT_LABELS,
    Selection,
    Stored,
    chunk_edges,
    overlap,
    selected_shape,
    take,
)
from latent_stream.io.formats import envi_headers, open_file
from latent_stream.io.packing import DEFAULT_FILLS
from latent_stream.io.source import Source, coordinates_of
from latent_stream.storage.location import Location
from latent_stream.storage.state import digest

_FILE_LOCK = threading.Lock()
"""xarray's own lock covers neither the reading of metadata, nor a read together with the close."""
_LABELS: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()
"""The short labels by their digest, so that files on one grid share one copy of it."""
_BOX_CELLS = 2**18
"""A box of up to 2 MiB is read whole, which takes about as long as asking for two smaller ones."""
_HELD_CELLS = 2**22
"""The chunks that a library may hold for one read: 16 MiB of float32, as a usual block is."""


def file_source(path: str) -> Source:
    file = File(path)
    dataset = file.opened.dataset
    for variable in dataset.variables.values():
        variable.encoding.setdefault(DEFAULT_FILLS, [])  # which also marks it as undecoded
    return Source(path, dataset, {str(n): FileArray(file, str(n)) for n in dataset.variables})


@dataclass(frozen=True)
class _Opened:
    dataset: xr.Dataset
    close: Callable[[], None] | None
    labels: dict[str, np.ndarray]


class File:
    """A file's lazy Dataset, and the fingerprint that the file had when it was opened."""

    def __init__(self, path: str) -> None:
        self.path, self.fingerprint = path, _fingerprint(path)

    def __getstate__(self) -> dict[str, Any]:
        """A worker opens the file for itself, and only if it reads from it."""
        return {"path": self.path, "fingerprint": self.fingerprint}

    @cached_property
    def opened(self) -> _Opened:
        with _FILE_LOCK:
            dataset, close = open_file(self.path)
            try:
                labels = {name: self._values(dataset, name, ()) for name in _short_labels(dataset)}
            finally:
                if close:
                    close()
        shared = {name: _LABELS.setdefault(digest(own), own) for name, own in labels.items()}
        return _Opened(dataset, close, shared)

    def read(self, name: str, selection: Selection) -> np.ndarray:
        """The file is closed after each read, since an open file is locked against writers."""
        opened = self.opened
        if name in opened.labels:
            return take(opened.labels[name], selection)
        with _FILE_LOCK if opened.close else nullcontext():
            try:
                return self._values(opened.dataset, name, selection)
            finally:
                if opened.close:
                    opened.close()

    def _values(self, dataset: xr.Dataset, name: str, selection: Selection) -> np.ndarray:
        variable = dataset.variables[name]
        try:
            return _read_in_boxes(variable, selection) if selection else variable.values
        except (RuntimeError, OSError) as error:
            if getattr(error, "errno", None):  # the system's own error, which may pass
                raise
            raise InputError(
                f"'{name}' in {self.path} is damaged ({error}). Restore the file."
            ) from error

    def has_changed(self) -> bool:
        return _fingerprint(self.path) != self.fingerprint


def _read_in_boxes(variable: xr.Variable, selection: Selection) -> np.ndarray:
    """A selection, cut out of whole boxes. A read is halved for as long as it would be wasteful."""
    if 0 in selected_shape(selection):
        return variable[selection].values
    box = tuple(s if isinstance(s, slice) else slice(s[0], s[-1] + 1) for s in selection)
    if division := _division(variable, selection, box):
        axis, cut = division
        own = selection[axis]
        halves = (
            (slice(own.start, cut), slice(cut, own.stop))
            if isinstance(own, slice)
            else (own[own < cut], own[own >= cut])
        )
        parts = ((*selection[:axis], half, *selection[axis + 1 :]) for half in halves)
        return np.concatenate([_read_in_boxes(variable, part) for part in parts], axis)
    within = (overlap(own, s.start, s.stop)[1] for own, s in zip(selection, box, strict=True))
    return take(variable[box].values, tuple(within))


def _division(
    variable: xr.Variable, selection: Selection, box: tuple[slice, ...]
) -> tuple[int, int] | None:
    """The axis and the position at which to halve a read, unless it is fine as it is.

    Given a list of positions, the NetCDF library would read each alone and decode its chunk again,
    so a list's box must be small or lie in one chunk. And cfgrib and GDAL hold all the chunks of a
    box at once, however little of them it takes.
    """
    n_cells, n_held, cuts = math.prod(selected_shape(box)), 1, []
    for span, edges in zip(box, chunk_edges(variable), strict=True):
        ends: Any = range(span.start, span.stop + 1)
        if edges is not None:
            first = np.searchsorted(edges, span.start, "right") - 1
            ends = edges[first : np.searchsorted(edges, span.stop) + 1]
        n_held *= int(ends[-1] - ends[0])
        cuts.append(ends[1:-1])
    is_scattered = n_cells > _BOX_CELLS and not all(isinstance(own, slice) for own in selection)
    if is_scattered or n_held > max(_HELD_CELLS, 2 * n_cells):
        return next(((i, int(own[len(own) // 2])) for i, own in enumerate(cuts) if len(own)), None)
    return None


def _fingerprint(path: str) -> str:
    """It covers the files beside an image that say what its numbers mean."""
    paths = (path, f"{path}.aux.xml", *envi_headers(path))
    return str([list(Location(own).listing()) for own in paths])


def _short_labels(dataset: xr.Dataset) -> list[str]:
    """The variables that are read while the file is open, since opening it again takes longer."""
    variables = dataset.variables
    names = {*coordinates_of(dataset), *(str(v.attrs.get("bounds")) for v in variables.values())}
    return [name for name in names if name in variables and variables[name].size <= SHORT_LABELS]


class FileArray(Stored):
    """One variable of a file."""

    def __init__(self, file: File, name: str) -> None:
        variable = file.opened.dataset.variables[name]
        self.file, self.name, self.shape = file, name, variable.shape
        self.edges, self.dtype = chunk_edges(variable), variable.dtype.newbyteorder("=")
        if variable.encoding.get("zlib"):
            self.read_rate = DEFLATE_RATE

    def read(self, selection: Selection) -> np.ndarray:
        return np.asarray(self.file.read(self.name, selection), self.dtype)

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str:
        return f"{self.file.fingerprint}:{self.name}"

    def complete_length(self, axis: int) -> int:
        return 0

    def was_rewritten(self, axis: int) -> bool:
        return self.file.has_changed()

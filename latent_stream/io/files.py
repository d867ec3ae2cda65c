"""Local files of any format in `formats.py`, and their variables as stored arrays."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import xarray as xr

from latent_stream.errors import InputError
from latent_stream.io.arrays import (
    SHORT_LABELS,
    Selection,
    Stored,
    chunk_edges,
    overlap,
    selected_shape,
    take,
)
from latent_stream.io.formats import envi_headers, open_file
from latent_stream.io.source import Source, coordinates_of
from latent_stream.storage.location import Location
from latent_stream.storage.state import digest

_FILE_LOCK = threading.Lock()
"""xarray's own lock covers neither the reading of metadata, nor a read together with the close."""
_HELD_BYTES = 2**24
"""The chunks that a library may hold for one read: as much as a usual block."""
_LABELS: WeakValueDictionary[str, np.ndarray] = WeakValueDictionary()
"""The short labels by their digest, so that files on one grid share one copy of it."""
_BOX_CELLS = 2**18
"""A box of up to 2 MiB is read whole, which takes about as long as asking for two smaller ones."""


def file_source(path: str) -> Source:
    file = File(path)
    names = map(str, file.opened.dataset.variables)
    return Source(path, file.opened.dataset, {name: FileArray(file, name) for name in names})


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
    """Scattered positions, cut out of whole boxes that are small or lie in one chunk.

    Given a list of positions, the NetCDF library would read each alone, and decode its chunk again.
    """
    if all(isinstance(own, slice) for own in selection) or 0 in selected_shape(selection):
        return variable[selection].values
    box = tuple(s if isinstance(s, slice) else slice(s[0], s[-1] + 1) for s in selection)
    if math.prod(selected_shape(box)) > _BOX_CELLS:
        for axis, (span, edges) in enumerate(zip(box, chunk_edges(variable), strict=True)):
            cuts: Any = range(span.start + 1, span.stop)
            cuts = cuts if edges is None else edges[(edges > span.start) & (edges < span.stop)]
            if len(cuts):
                own, cut = selection[axis], int(cuts[len(cuts) // 2])
                halves = (
                    (slice(own.start, cut), slice(cut, own.stop))
                    if isinstance(own, slice)
                    else (own[own < cut], own[own >= cut])
                )
                parts = ((*selection[:axis], half, *selection[axis + 1 :]) for half in halves)
                return np.concatenate([_read_in_boxes(variable, part) for part in parts], axis)
    within = (overlap(own, s.start, s.stop)[1] for own, s in zip(selection, box, strict=True))
    return take(variable[box].values, tuple(within))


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

    def read(self, selection: Selection) -> np.ndarray:
        axis, cuts = self._cuts(selection)
        if len(cuts) <= 2:
            return np.asarray(self.file.read(self.name, selection), self.dtype)
        out = np.empty(selected_shape(selection), self.dtype)
        for start, stop in pairwise(cuts):
            where, own = overlap(selection[axis], start, stop)
            own = (
                slice(own.start + start, own.stop + start)
                if isinstance(own, slice)
                else own + start
            )
            if where.stop > where.start:
                part = (*selection[:axis], own, *selection[axis + 1 :])
                out[(slice(None),) * axis + (where,)] = self.read(part)
        return out

    def _cuts(self, selection: Selection) -> tuple[int, list[int]]:
        """Where to divide a read that takes little from many chunks, and along which axis.

        cfgrib and GDAL hold all the chunks from a read's first to its last, however small a region
        of them it takes.
        """
        if 0 in (shape := selected_shape(selection)):
            return 0, []
        spans = []
        for chosen, edges in zip(selection, self.edges, strict=True):
            ends = (
                (chosen.start, chosen.stop)
                if isinstance(chosen, slice)
                else chosen[[0, -1]] + [0, 1]
            )
            if edges is not None:
                ends = edges[
                    np.searchsorted(edges, ends[0], "right") - 1 : np.searchsorted(edges, ends[1])
                    + 1
                ]
            spans.append(np.array(ends).tolist())
        held = math.prod(span[-1] - span[0] for span in spans)
        n_parts = math.ceil(held * self.dtype.itemsize / _HELD_BYTES)
        if n_parts < 2 or held < 2 * math.prod(shape):
            return 0, []
        axis = max(range(len(spans)), key=lambda axis: len(spans[axis]))
        *starts, stop = spans[axis]
        return axis, [*starts[:: max(len(starts) // n_parts, 1)], stop]

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str:
        return f"{self.file.fingerprint}:{self.name}"

    def complete_length(self, axis: int) -> int:
        return 0

    def was_rewritten(self, axis: int) -> bool:
        return self.file.has_changed()

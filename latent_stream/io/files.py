"""Local files of any format in `formats.py`, and their variables as stored arrays."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.coords.times import has_time_units
from latent_stream.errors import InputError
from latent_stream.io.arrays import Selection, Stored, chunk_edges
from latent_stream.io.formats import open_file
from latent_stream.storage.location import Location

_FILE_LOCK = threading.Lock()
"""xarray's own lock covers neither the reading of metadata, nor a read together with the close."""


class File:
    """A file's lazy Dataset, and the fingerprint that the file had when it was opened."""

    def __init__(self, path: str) -> None:
        self.path, self.fingerprint = path, _fingerprint(path)

    def __getstate__(self) -> dict[str, Any]:
        """A worker opens the file for itself, and only if it reads from it."""
        return {"path": self.path, "fingerprint": self.fingerprint}

    @cached_property
    def _opened(self) -> tuple[xr.Dataset, Callable[[], None]]:
        with _FILE_LOCK:
            dataset, close = open_file(self.path)
        _inherit_time_units(dataset)
        return dataset, close

    @property
    def dataset(self) -> xr.Dataset:
        return self._opened[0]

    def read(self, name: str, selection: Selection) -> np.ndarray:
        """The file is closed after each read, since an open file is locked against writers."""
        dataset, close = self._opened
        with _FILE_LOCK:
            try:
                return dataset.variables[name][selection].values
            except RuntimeError as error:
                raise InputError(
                    f"'{name}' in {self.path} is damaged ({error}). Restore the file."
                ) from error
            finally:
                close()

    def has_changed(self) -> bool:
        return _fingerprint(self.path) != self.fingerprint


def _fingerprint(path: str) -> str:
    return str(list(Location(path).listing()))


def _inherit_time_units(dataset: xr.Dataset) -> None:
    """CF lets the bounds of a time coordinate leave out its units and calendar."""
    for time in dataset.variables.values():
        bounds = dataset.variables.get(str(time.attrs.get("bounds")))
        if bounds is not None and has_time_units(time.attrs):
            inherited = {k: v for k, v in time.attrs.items() if k in ("units", "calendar")}
            bounds.attrs = inherited | bounds.attrs


@dataclass(frozen=True)
class Conversion:
    """A function of stored values that keeps their shape, and the type of its result."""

    function: Callable[[np.ndarray], np.ndarray]
    dtype: np.dtype


class FileArray(Stored):
    """One variable of a file, with its axes in the order of `dims`."""

    def __init__(
        self, file: File, name: str, dims: tuple[Any, ...], conversion: Conversion | None = None
    ) -> None:
        variable = file.dataset.variables[name]
        self.file, self.name, self.conversion = file, name, conversion
        is_reordered = dims != variable.dims
        self.axes = variable.get_axis_num(dims) if is_reordered else tuple(range(len(dims)))
        edges = chunk_edges(variable)
        self.edges = tuple(edges[axis] for axis in self.axes)
        self.shape = tuple(variable.shape[axis] for axis in self.axes)
        self.dtype = conversion.dtype if conversion else variable.dtype.newbyteorder("=")

    def read(self, selection: Selection) -> np.ndarray:
        in_file_order = tuple(selection[axis] for axis in np.argsort(self.axes))
        values = self.file.read(self.name, in_file_order).transpose(self.axes)
        if self.conversion:
            values = self.conversion.function(values)
        return np.asarray(values, self.dtype)

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str:
        return f"{self.file.fingerprint}:{self.name}"

    def complete_length(self, axis: int) -> int:
        return 0

    def was_rewritten(self, axis: int) -> bool:
        return self.file.has_changed()

"""Tables imported into a temporary store, with the roles that a job gives their columns."""

from __future__ import annotations

import gc
import os
import shutil
import tempfile
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import zarr

from latent_stream.errors import InputChangedError, InputError
from latent_stream.io.arrays import Selection, Stored
from latent_stream.io.tables.blocks import name_of_all
from latent_stream.io.tables.budget import BLOCK_BYTES, CHUNK_BYTES, SMALL_BYTES, room_to_read
from latent_stream.io.tables.cache import kept_imports, name_for
from latent_stream.io.tables.columns.job_roles import options_for
from latent_stream.io.tables.options import Options, Summary
from latent_stream.io.tables.output.storing import store_tables
from latent_stream.io.tables.reading import open_tables
from latent_stream.io.tables.temporary import TemporaryCopy
from latent_stream.io.tables.wanted import Wanted
from latent_stream.io.zarr_array import ZarrArray
from latent_stream.storage.location import Location
from latent_stream.storage.state import digest
from latent_stream.terminal import get_logger

log = get_logger(__name__)


class TableArray(Stored):
    attrs: dict[str, Any]


@dataclass(frozen=True)
class Request:
    """How a job reads tables. `dim` is the name that the samples must go by, if any."""

    wanted: Wanted
    dim: str | None
    options: Options

    def key(self) -> str:
        """A hash of all that bears on the arrays."""
        features = np.asarray(self.wanted.features)
        return digest(
            replace(self.wanted, x=None, memory=None, features=features), self.dim, self.options
        )


@dataclass(frozen=True)
class Facts:
    """What the import found, beside the arrays. The copy's root attributes hold it."""

    dim: str
    index: list[str]
    """The columns that label the samples."""
    columns: dict[str, list[str]]
    """For each other array over the samples, the keys of its columns."""
    measured: list[str]
    """The arrays of features and of numeric responses."""


@dataclass(frozen=True)
class Arrays:
    arrays: dict[str, TableArray]
    facts: Facts


def copy_tables(
    files: list[Location], request: Request, *, first_block_only: bool = False
) -> Arrays:
    """The files joined in their order. Those that have not changed are taken from the cache."""
    folder, versions = TemporaryCopy(), list(map(_version, files))
    name = name_for("table", versions, request.key(), first_block_only)
    cache = None if None in versions else kept_imports()
    if not (cache and cache.get_tree(name, folder.store)):
        shutil.rmtree(folder.store, ignore_errors=True)
        group = zarr.create_group(folder.store, zarr_format=3)
        options, summary = _import(files, request, group, folder, first_block_only)
        if not first_block_only and list(map(_version, files)) != versions:
            raise InputChangedError(f"{name_of_all(files)} changed while it was being read.")
        for note in () if first_block_only else summary.notes:
            log.info("%s", note)
        measured = [*summary.variables, *summary.responses]
        facts = Facts(summary.sample_dim, list(options.index), summary.columns, measured)
        group.attrs.update(asdict(facts))
        if cache:
            cache.put_tree(name, folder.store)
    group = zarr.open_group(folder.store, mode="r", zarr_format=3)
    arrays: dict[str, TableArray] = {}
    for key, array in group.arrays():
        fingerprint = None if None in versions else name
        if key == "feature":  # the names outlast the file that gave them
            fingerprint = digest(array[...])
        arrays[key] = _Copied(ZarrArray(array, None), folder, fingerprint)
    attrs: dict[str, Any] = dict(group.attrs)
    return Arrays(arrays, Facts(**attrs))


def _version(file: Location) -> str | None:
    """What changes when the file does, if its storage can tell."""
    versions = (version for _, version in file.listing()) if file.can_list else ()
    return next((f"{file.name} {version}" for version in versions if version), None)


def _import(
    files: list[Location],
    request: Request,
    group: zarr.Group,
    folder: TemporaryCopy,
    first_block_only: bool,
) -> tuple[Options, Summary]:
    wanted, size = request.wanted, sum(file.fs.size(file.path) or 0 for file in files)
    if size >= SMALL_BYTES and TemporaryCopy.count() > 1:
        gc.collect()  # a source refers to itself, so only this frees the copies of earlier calls
    room = room_to_read(files[0], size, wanted.memory)
    options = replace(request.options, y=wanted.columns)
    with tempfile.TemporaryDirectory(dir=folder.path) as scratch:
        tables, options = open_tables(files, options, BLOCK_BYTES, scratch, room)
        first, tables[0] = tables[0].peek()
        if first is not None:
            if first_block_only:
                tables = [replace(tables[0], blocks=[first].__iter__)]
            options = options_for(wanted, tables, first, options, request.dim)
        elif wanted.is_y and len(tables) == 1 and not wanted.matrix:
            return options, _no_responses_yet(group, wanted)
        return options, store_tables(tables, group, scratch, options, CHUNK_BYTES, wanted.labels)


def _no_responses_yet(group: zarr.Group, wanted: Wanted) -> Summary:
    for name in wanted.columns:
        group.create_array(name, shape=0, chunks=(1,), dtype="f8", dimension_names=["sample"])
    return Summary("sample", {}, ())


class _Copied(TableArray):
    """An array of the temporary store, which has the fingerprint of the table's files."""

    def __init__(self, array: ZarrArray, folder: TemporaryCopy, fingerprint: str | None) -> None:
        self._array, self._folder, self._fingerprint = array, folder, fingerprint
        self.shape, self.dtype, self.edges = array.shape, array.dtype, array.edges
        self.concurrency, self.attrs = array.concurrency, dict(array.array.attrs)

    def read(self, selection: Selection) -> np.ndarray:
        values = self._array.read(selection)
        if not os.path.isdir(self._folder.store):  # its chunks have just been read as gaps
            raise InputError(
                f"The copy of a table in {self._folder.path} cannot be reached. For workers on "
                "other machines, import the table into a store that they share."
            )
        return values

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str | None:
        return self._fingerprint and f"{self._fingerprint}:{self._array.array.path}"

    def complete_length(self, axis: int) -> int:
        """Any change to a file may have changed any of its rows."""
        return 0

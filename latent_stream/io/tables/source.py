"""Tables given in place of a store. They are imported into a temporary one as they are opened."""

from __future__ import annotations

import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import zarr

from latent_stream.coords.axes import time_dims
from latent_stream.errors import InputChangedError, InputError
from latent_stream.io.arrays import Selection, Stored, lazy_variable
from latent_stream.io.source import Source, default_sample_dims, unindexed_dataset
from latent_stream.io.tables.blocks import Block, TableFile, name_key
from latent_stream.io.tables.header import Header, read_header
from latent_stream.io.tables.index import counts_rows, find_index
from latent_stream.io.tables.options import Options, Summary, listed
from latent_stream.io.tables.reading import open_tables
from latent_stream.io.tables.roles import IDENTIFY, first_roles
from latent_stream.io.tables.storing import store_tables
from latent_stream.io.tables.wanted import Wanted
from latent_stream.io.zarr_array import ZarrArray
from latent_stream.storage.faults import writing
from latent_stream.storage.location import Location
from latent_stream.storage.state import digest
from latent_stream.terminal import get_logger

log = get_logger(__name__)

_BLOCK_BYTES, _CHUNK_BYTES = 2**20, 2**22
"""An eighth and a quarter of what `import` takes, so that reading fits wherever a job does."""
_READING_BYTES = 96 * 2**20  # the peak of reading a long table in such blocks, as measured


def open_table_source(
    files: list[Location], sheet: str | None, dims: Sequence[str] | None, wanted: Wanted
) -> Source:
    """The files, joined in their order. `dims` are the sample dimensions, where they are known."""
    name = str(files[0]) + (" and the other files" if len(files) > 1 else "")
    folder, versions = _Folder(), _versions(files)
    dim, is_time = _sample_dim(dims, wanted.x)
    try:
        with writing(f"a copy of {name} in {tempfile.gettempdir()}"):
            group = zarr.create_group(folder.store, zarr_format=3)
            options, summary = _import(files, sheet, dim, is_time, wanted, group, folder)
    except InputError as error:
        if " --" not in str(error):
            raise
        raise InputError(
            f"{error} Options go to `latent-stream import FILE -o STORE`, whose store then takes "
            "the table's place."
            + " A store can name its sheet: book.xlsx#Sheet."
            * ("--sheet" in str(error))
        ) from None
    if _versions(files) != versions:
        raise InputChangedError(f"{name} changed while it was being read.")
    pa.default_memory_pool().release_unused()
    for note in summary.notes:
        log.info("%s", note)
    renamed = {summary.sample_dim: dim or summary.sample_dim}
    renamed |= dict(zip(("x", "feature"), wanted.matrix or (), strict=False))
    fingerprint = None if None in versions else digest(versions, repr(options), renamed)
    arrays, variables = {}, {}
    for key, array in sorted(group.arrays()):
        own = renamed.get(key, key)
        if key in renamed or key not in renamed.values():  # a dimension's name comes first
            arrays[own] = _Copied(ZarrArray(array, None), folder, fingerprint)
            own_dims = [renamed.get(d, d) for d in (summary.sample_dim, "feature")[: array.ndim]]
            own_dims = [own] if key == "feature" else own_dims
            variables[own] = lazy_variable(own_dims, arrays[own], dict(array.attrs))
    return Source(name, unindexed_dataset(variables, {}), arrays)


def _versions(files: list[Location]) -> list[str | None]:
    return [
        next((f"{f.name} {v}" for _, v in f.listing() if v and f.can_list), None) for f in files
    ]


def _sample_dim(dims: Sequence[str] | None, x: Source | None) -> tuple[str | None, bool]:
    """The name that the table's samples must go by, if any, and whether they pair by time."""
    if x is None:
        return (dims[0] if dims else None), bool(dims and dims[0] == "time")
    dims = [d for d in dims or () if d in x.dataset.dims] or default_sample_dims(
        x.dataset, list(map(str, x.dataset.dims)), x.name
    )
    timed = time_dims(dims, x.variables, ())
    return (timed or dims)[0], bool(timed)


def _import(
    files: list[Location],
    sheet: str | None,
    dim: str | None,
    is_time: bool,
    wanted: Wanted,
    group: zarr.Group,
    folder: _Folder,
) -> tuple[Options, Summary]:
    room = _room(files, wanted.memory)
    with tempfile.TemporaryDirectory(dir=folder.path) as scratch:
        options = Options(y=wanted.columns, sheet=sheet)
        tables, options = open_tables(files, options, _BLOCK_BYTES, scratch, room)
        first, tables[0] = tables[0].peek()
        if first is not None:
            options = _with_roles(options, tables, first, dim, is_time, wanted)
        elif wanted.is_y and len(tables) == 1 and not wanted.matrix:
            return options, _no_responses_yet(group, wanted)
        return options, store_tables(tables, group, scratch, options, _CHUNK_BYTES, wanted.labels)


def _room(files: list[Location], budget: int | None) -> int | None:
    """What the budget leaves for a workbook, or for the columns of a wide table."""
    if budget is None:
        return None
    used = psutil.Process().memory_info().rss
    is_small = sum(file.fs.size(file.path) or 0 for file in files) < _BLOCK_BYTES // 4
    if not is_small and used + _READING_BYTES > budget:
        raise InputError(
            f"Reading {files[0]} takes about {_READING_BYTES >> 20} MiB beside the {used >> 20} "
            f"MiB in use, and the budget is {budget >> 20} MiB. Raise compute.memory."
        )
    return budget - used - _READING_BYTES // 2


def _no_responses_yet(group: zarr.Group, wanted: Wanted) -> Summary:
    for name in wanted.columns:
        group.create_array(name, shape=0, chunks=(1,), dtype="f8", dimension_names=["sample"])
    return Summary("sample", {}, ())


def _with_roles(
    options: Options,
    tables: list[TableFile],
    first: Block,
    dim: str | None,
    is_time: bool,
    wanted: Wanted,
) -> Options:
    """The options that a user would give to `import`, to get what the job needs."""
    file, header = tables[0].origin.file, read_header(tables[0])
    roles, names = first_roles(header, first), header.names
    is_known = len(wanted.features) > 0
    features = {name_key(label): str(label) for label in wanted.features if isinstance(label, str)}
    y, helpers = header.among(wanted.columns), header.among(wanted.labels)
    taken = {*y, *header.among(tuple(features)), *header.among(options.drop)}
    free = [n for n in range(len(names)) if n not in taken]
    index = _index(tables, header, first, free, dim, is_time)
    numeric = [n for n in roles.features if n not in index and n not in helpers]
    if wanted.is_y and not y and not is_known:
        found = numeric or [
            n for n in roles.labels if n not in index and roles.reasons[n] != IDENTIFY
        ]
        if len(found) == 1 and len(wanted.columns) <= 1:
            y, options = found, replace(options, y=(names[found[0]],))
    if len(y) < len(options.y):
        lacking = [name for name in options.y if not header.among((name,))]
        raise InputError(f"{file} has no column {lacking[0]!r}. It has {listed(names, 20)}.")
    if is_known:
        on_axis = [] if features else np.flatnonzero(~np.isnan(header.positions)).tolist()
        features = {key: label for key, label in features.items() if header.among((key,))}
        used = on_axis + header.among(tuple(features))
    else:
        used = numeric if wanted.matrix else []
    # What the job does not use is not read, so that it cannot be the cause of a refusal.
    kept = {*used, *y, *index, *(() if wanted.is_y else (*roles.labels, *helpers))}
    if not (is_known or wanted.is_y) and wanted.matrix:
        kept = set(range(len(names)))
    return replace(
        options,
        index=tuple(names[n] for n in index),
        feature=tuple(features.values()),
        spellings=tuple(features.values()),
        drop=(*options.drop, *(name for n, name in enumerate(names) if n not in kept)),
    )


def _index(
    tables: list[TableFile],
    header: Header,
    first: Block,
    free: list[int],
    dim: str | None,
    is_time: bool,
) -> list[int]:
    """The column that `x.sample_dims` names, else the file's own index, else the likeliest."""
    named = header.among((dim,)) if dim not in (None, "time", "sample") else []
    own = header.among(tables[0].ids) if len(tables[0].ids) == 1 else []
    if len(tables) > 1 and counts_rows(first, 0):  # each file may number its own rows
        free = [n for n in free if n]
    return [n for n in named or own if n in free] or find_index(
        header, first, free, prefer_times=is_time
    )


class _Folder:
    """A temporary folder that lasts for as long as an array refers to it.

    A copy that is sent to a worker does not own the folder.
    """

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="latent-stream-")
        self.store = os.path.join(self.path, "store")
        weakref.finalize(self, _remove, self.path, os.getpid())

    def __deepcopy__(self, memo: dict[int, Any]) -> _Folder:
        return self


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        shutil.rmtree(path, ignore_errors=True)


class _Copied(Stored):
    """An array of the temporary store, which has the fingerprint of the table's files."""

    def __init__(self, array: ZarrArray, folder: _Folder, fingerprint: str | None) -> None:
        self._array, self._folder, self._fingerprint = array, folder, fingerprint
        self.shape, self.dtype, self.edges = array.shape, array.dtype, array.edges
        self.concurrency = array.concurrency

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

"""Tables given in place of a store. They are imported into a temporary one as they are opened."""

from __future__ import annotations

import gc
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import psutil
import pyarrow as pa
import zarr

from latent_stream.coords.axes import time_dims
from latent_stream.errors import InputChangedError, InputError
from latent_stream.io.arrays import Selection, Stored, lazy_variable
from latent_stream.io.source import Source, default_sample_dims, unindexed_dataset
from latent_stream.io.tables.blocks import name_of_all
from latent_stream.io.tables.columns.job_roles import options_for
from latent_stream.io.tables.names import name_key
from latent_stream.io.tables.options import Options, Summary
from latent_stream.io.tables.output.storing import store_tables
from latent_stream.io.tables.reading import open_tables
from latent_stream.io.tables.temporary import TemporaryCopy
from latent_stream.io.tables.wanted import Wanted
from latent_stream.io.zarr_array import ZarrArray
from latent_stream.storage.faults import writing
from latent_stream.storage.location import Location
from latent_stream.storage.state import digest
from latent_stream.terminal import get_logger

log = get_logger(__name__)

_BLOCK_BYTES, _CHUNK_BYTES = 2**21, 2**22
"""A quarter of what `import` takes, so that reading fits wherever a job does."""
_READING_BYTES = 96 * 2**20  # the peak of reading a long table in such blocks, as measured


def open_table_source(
    files: list[Location], sheet: str | None, dims: Sequence[str] | None, wanted: Wanted
) -> Source:
    """The files, joined in their order. `dims` are the sample dimensions, where they are known."""
    name = name_of_all(files)
    folder, versions = TemporaryCopy(), list(map(_version, files))
    dim, wanted = _paired_with_x(dims, wanted)
    with _naming_import(), writing(f"a copy of {name} in {tempfile.gettempdir()}"):
        group = zarr.create_group(folder.store, zarr_format=3)
        options, summary = _import(
            files, Options(y=wanted.columns, sheet=sheet), dim, wanted, group, folder
        )
    if list(map(_version, files)) != versions:
        raise InputChangedError(f"{name} changed while it was being read.")
    pa.default_memory_pool().release_unused()
    for note in summary.notes:
        log.info("%s", note)
    names = {summary.sample_dim: dim or summary.sample_dim}
    names |= zip(("x", "feature"), wanted.matrix or (), strict=False)
    # A name such as "fat g/kg" is stored under another, and the job knows it by its own.
    stored = {name_key(str(a.attrs.get("long_name"))): key for key, a in group.arrays()}
    names |= {stored[name_key(own)]: own for own in wanted.columns if name_key(own) in stored}
    fingerprint = None if None in versions else digest(versions, repr(options), names)
    arrays = {key: _Copied(ZarrArray(a, None), folder, fingerprint) for key, a in group.arrays()}
    # The settings may call the samples' labels by the name of their column.
    index = set(map(name_key, options.index if len(options.index) == 1 else ()))
    aliases = [label for label in wanted.labels if name_key(label) in index]
    return _source(name, arrays, summary.sample_dim, names, aliases[:1])


def _source(
    name: str, stored: dict[str, _Copied], dim: str, names: dict[str, str], aliases: list[str]
) -> Source:
    """The arrays under the job's `names`. `aliases` are further names for the labels of `dim`."""
    keys = {key: key for key in sorted(stored) if key not in names} | dict.fromkeys(aliases, dim)
    keys |= {new: key for key, new in names.items() if key in stored}
    arrays, variables = {new: stored[key] for new, key in keys.items()}, {}
    for new, key in keys.items():
        dims = {"x": (dim, "feature"), "feature": ("feature",)}.get(key, (dim,))
        variables[new] = lazy_variable(
            [names.get(d, d) for d in dims], stored[key], stored[key].attrs
        )
    return Source(name, unindexed_dataset(variables, {"coordinates": " ".join(aliases)}), arrays)


@contextmanager
def _naming_import() -> Iterator[None]:
    """Add to a refusal that suggests an option where that option goes."""
    try:
        yield
    except InputError as error:
        if "--sheet" in str(error):
            raise InputError(
                f"{error} In a store, the sheet follows a #: book.xlsx#Sheet."
            ) from None
        if " --" not in str(error):
            raise
        raise InputError(
            f"{error} Options go to `latent-stream import FILE -o STORE`, whose store then takes "
            "the table's place."
        ) from None


def _version(file: Location) -> str | None:
    """What changes when the file does, if its storage can tell."""
    versions = (version for _, version in file.listing()) if file.can_list else ()
    return next((f"{file.name} {version}" for version in versions if version), None)


def _paired_with_x(dims: Sequence[str] | None, wanted: Wanted) -> tuple[str | None, Wanted]:
    """The name that the samples must go by, if any. Y takes X's, and pairs by time if X has it."""
    if (x := wanted.x) is None:
        return (dims[0] if dims else None), wanted
    own = list(map(str, x.dataset.dims))
    dims = [dim for dim in dims or () if dim in own] or default_sample_dims(x.dataset, own, x.name)
    timed = time_dims(dims, x.variables, ())
    return (timed or dims)[0], replace(wanted, by_time=bool(timed))


def _import(
    files: list[Location],
    options: Options,
    dim: str | None,
    wanted: Wanted,
    group: zarr.Group,
    folder: TemporaryCopy,
) -> tuple[Options, Summary]:
    is_small = sum(file.fs.size(file.path) or 0 for file in files) < _BLOCK_BYTES // 8
    if not is_small and TemporaryCopy.count() > 1:
        gc.collect()  # a source refers to itself, so only this frees the copies of earlier calls
    room = _room(files[0], wanted.memory, is_small=is_small)
    with tempfile.TemporaryDirectory(dir=folder.path) as scratch:
        tables, options = open_tables(files, options, _BLOCK_BYTES, scratch, room)
        first, tables[0] = tables[0].peek()
        if first is not None:
            options = options_for(wanted, tables, first, options, dim)
        elif wanted.is_y and len(tables) == 1 and not wanted.matrix:
            return options, _no_responses_yet(group, wanted)
        return options, store_tables(tables, group, scratch, options, _CHUNK_BYTES, wanted.labels)


def _room(file: Location, budget: int | None, *, is_small: bool) -> int | None:
    """What the budget leaves for a workbook, or for the columns of a wide table."""
    if budget is None:
        return None
    used = psutil.Process().memory_info().rss
    if not is_small and used + _READING_BYTES > budget:
        raise InputError(
            f"Reading {file} takes about {_READING_BYTES >> 20} MiB beside the {used >> 20} "
            f"MiB in use, and the budget is {budget >> 20} MiB. Raise compute.memory."
        )
    return budget - used - _READING_BYTES // 2


def _no_responses_yet(group: zarr.Group, wanted: Wanted) -> Summary:
    for name in wanted.columns:
        group.create_array(name, shape=0, chunks=(1,), dtype="f8", dimension_names=["sample"])
    return Summary("sample", {}, ())


class _Copied(Stored):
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

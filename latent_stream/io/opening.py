"""The one way into the data: whatever the user gave becomes a Source around a lazy Dataset."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import psutil
import xarray as xr

from latent_stream.coords.headroom import SMALL_BYTES
from latent_stream.errors import InputError
from latent_stream.io.files import file_source
from latent_stream.io.formats import expand_glob, is_references
from latent_stream.io.source import Source
from latent_stream.io.tables.formats import Tables, find_tables
from latent_stream.io.tables.wanted import Wanted
from latent_stream.storage.faults import opening
from latent_stream.storage.location import Location


def open_source(
    given: Any, sample_dims: Sequence[str] | None = None, wanted: Wanted | None = None
) -> Source:
    """Open a path, URL or glob or a list of those, a Zarr store object, or an xarray object."""
    if isinstance(given, xr.DataArray | xr.Dataset):
        return Source("the data", _as_dataset(given))
    if not isinstance(given, str | os.PathLike | list | tuple):
        return _open_zarr(given)
    entries = given if isinstance(given, list | tuple) else [given]
    if tables := _tables(entries):
        from latent_stream.io.tables.source import open_table_source

        return open_table_source(tables, sample_dims, wanted or Wanted())
    locations = _once_each([place for entry in entries for place in _expanded(entry)])
    sources = _open_all(locations, wanted.memory if wanted else None)
    if len(sources) == 1 and not _is_file(locations[0]):
        return sources[0]
    from latent_stream.io.archive import combine  # a fit of one store starts sooner without it

    others = f" and {len(entries) - 1} more" if len(entries) > 1 else ""
    return combine(f"{Location.parse(entries[0])}{others}", sources, sample_dims)


def _tables(entries: Sequence[Any]) -> Tables | None:
    """The files, if the entries are tables."""
    found = list(filter(None, map(find_tables, entries)))
    if not found:
        return None
    if len(found) < len(entries) or len({tables.sheet for tables in found}) > 1:
        raise InputError(
            f"{found[0].files[0]} is a table, which joins only other tables, and sheets of one "
            "name. Give it as y.store, or turn it into a store with `latent-stream import`."
        )
    if len(found) == 1:
        return found[0]
    files = _once_each([file for tables in found for file in tables.files])
    return Tables(files, found[0].sheet, found[0].series or str(files[0]))


def _expanded(entry: Any) -> list[Location]:
    """The files and stores that a path, glob or URL names."""
    place = Location.parse(entry)
    if not (paths := expand_glob(place.url) if place.is_local else [place.url]):
        raise InputError(f"There is nothing at {place}. Check the path.")
    return list(map(Location, paths))


def _once_each(places: list[Location]) -> list[Location]:
    for place, count in Counter(place.resolve() for place in places).items():
        if count > 1:
            raise InputError(f"{place} is given twice, so its samples would repeat. Drop one.")
    return places


def _is_file(location: Location) -> bool:
    """Whether it is a local file that holds data, and not references to data."""
    return location.is_local and not os.path.isdir(location.url) and not is_references(location.url)


def _open_all(locations: Sequence[Location], budget: int | None) -> list[Source]:
    """Open each, unless their metadata would pass the budget. Combining takes as much again."""
    sources, process = [_open_one(locations[0])], psutil.Process()
    start = process.memory_info().rss  # the format's library is loaded by now
    for count, location in enumerate(locations[1:], 1):
        sources.append(_open_one(location))
        taken = 2 * (process.memory_info().rss - start)
        if budget and taken > SMALL_BYTES and start + taken > budget:
            needed = start + taken * len(locations) // count
            raise InputError(
                f"Opening {len(locations):,} files takes about {needed >> 20} MiB, and the budget "
                f"is {budget >> 20} MiB. Raise compute.memory, or import them into one store."
            )
    return sources


def _open_one(location: Location) -> Source:
    with opening(location):
        if _is_file(location):
            return file_source(location.url)
        return _open_zarr(location)


def _as_dataset(data: xr.DataArray | xr.Dataset) -> xr.Dataset:
    """A Dataset with no MultiIndex, since a result could not store one."""
    if isinstance(data, xr.DataArray):
        name = "x" if data.name is None or data.name in data.coords else str(data.name)
        data = data.to_dataset(name=name if name not in data.coords else "values")
    stacked = [d for d, index in data.indexes.items() if index.nlevels > 1 and d in data.dims]
    return data.reset_index(stacked) if stacked else data


def _open_zarr(given: Any) -> Source:
    from latent_stream.io.zarr_stores import open_store  # a fit in memory need not import Zarr

    return open_store(given)

"""The one way into the data: whatever the user gave becomes a Source around a lazy Dataset."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import xarray as xr

from latent_stream.errors import InputError
from latent_stream.io.files import File
from latent_stream.io.formats import expand_glob
from latent_stream.io.joining import join_files
from latent_stream.io.source import Source, default_sample_dims
from latent_stream.io.tables.formats import find_tables
from latent_stream.io.tables.wanted import Wanted
from latent_stream.storage.faults import opening
from latent_stream.storage.location import Location
from latent_stream.storage.published import Published


def open_source(
    given: Any, sample_dims: Sequence[str] | None = None, wanted: Wanted | None = None
) -> Source:
    """Open a path, URL or glob, a Zarr store object, or an xarray Dataset or DataArray."""
    if isinstance(given, xr.DataArray | xr.Dataset):
        return Source("the data", _as_dataset(given))
    if not isinstance(given, str | os.PathLike):
        return _open_zarr(given, None)
    if tables := find_tables(given):
        from latent_stream.io.tables.source import open_table_source

        return open_table_source(*tables, sample_dims, wanted or Wanted())
    location = Location.parse(given)
    with opening(location):
        if location.is_local and not os.path.isdir(location.url):
            return _open_files(location, sample_dims)
        if published := Published.find(location):
            published.check_files(only_presence=True)  # a user may have edited values on purpose
        source = _open_zarr(location.zarr_store(), location)
        source.published = published
        return source


def _as_dataset(data: xr.DataArray | xr.Dataset) -> xr.Dataset:
    """A Dataset with no MultiIndex, since a result could not store one."""
    if isinstance(data, xr.DataArray):
        name = "x" if data.name is None or data.name in data.coords else str(data.name)
        data = data.to_dataset(name=name if name not in data.coords else "values")
    stacked = [d for d, index in data.indexes.items() if index.nlevels > 1 and d in data.dims]
    return data.reset_index(stacked) if stacked else data


def _open_zarr(store: Any, location: Location | None) -> Source:
    from latent_stream.io.zarr_source import open_zarr  # a fit in memory need not import Zarr

    return open_zarr(store, location)


def _open_files(location: Location, sample_dims: Sequence[str] | None) -> Source:
    """One file, or those of a glob joined along the first sample dimension."""
    paths = [location.url] if os.path.exists(location.url) else expand_glob(location.url)
    if not paths:
        raise InputError(f"There is nothing at {location}. Check the path.")
    name, files = str(location), [File(path) for path in paths]
    if len(files) > 1 and not sample_dims:
        first = files[0].dataset
        sample_dims = default_sample_dims(first, list(map(str, first.dims)), name)
    return join_files(name, files, sample_dims[0] if sample_dims else None)

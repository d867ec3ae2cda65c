"""Choose the reader for whatever the user gave. Each is imported only when it is needed."""

from __future__ import annotations

import glob
import os
from collections.abc import Sequence
from typing import Any

import xarray as xr

from latent_stream.data.source import ObjectSource, Source
from latent_stream.errors import InputError
from latent_stream.storage.faults import opening
from latent_stream.storage.location import Location


def open_source(given: Any, sample_dims: Sequence[str] | None = None) -> Source:
    """Open a path, URL or glob, a Zarr store object, or an xarray Dataset or DataArray."""
    if isinstance(given, xr.DataArray | xr.Dataset):
        return ObjectSource(given)
    from latent_stream.data.zarr_source import ZarrSource

    if not isinstance(given, str | os.PathLike):
        return ZarrSource(given, None)
    location = Location.parse(given)
    with opening(location):
        return _open_location(location, sample_dims)


def _open_location(location: Location, sample_dims: Sequence[str] | None) -> Source:
    from latent_stream.data.zarr_source import ZarrSource

    if location.is_local and not os.path.isdir(location.url):
        paths = [location.url] if os.path.exists(location.url) else glob.glob(location.url)
        if not paths:
            raise InputError(f"There is nothing at {location}. Check the path.")
        from latent_stream.data.netcdf import NetcdfSource

        return NetcdfSource(str(location), paths, sample_dims)
    return ZarrSource(location.zarr_store(), location)

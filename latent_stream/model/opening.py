"""Opening a result store, and refusing one that is damaged."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import xarray as xr

from latent_stream.model.catalogue import VARIABLES
from latent_stream.model.checksums import model_checksums
from latent_stream.model.fitted import Model, read_model
from latent_stream.storage.faults import is_transient, opening
from latent_stream.storage.location import Location
from latent_stream.storage.published import Published
from latent_stream.storage.result_files import file_format

_NEVER_EMPTY = ("scores", "t2", "q", "predictions")
"""The variables that have a file for every chunk in any result."""
_OVER_FEATURES = tuple(name for name, entry in VARIABLES.items() if "F" in entry.dims)


def open_result(path: str | os.PathLike[str] | Location, *kinds: str) -> xr.Dataset:
    """A result with its variables still on disk. It must be of one of the `kinds`, if any.

    Reading a variable later raises an error if the result was replaced or damaged meanwhile.
    """
    location = path if isinstance(path, Location) else Location.parse(path)
    return _open(location, kinds)[1]


def _open(
    location: Location, kinds: Sequence[str], *, whole: bool = True
) -> tuple[Published, xr.Dataset]:
    """A result in a Zarr store, or in a NetCDF file."""
    with opening(location):
        if not (file_format(location.resolve()) and location.is_file()):
            published = Published.at(location, *kinds)
            return published, open_published(published, whole=whole)
        from latent_stream.model.export import netcdf

        result = netcdf.read(location)
    return Published(location, result.attrs["latent_stream"], None).of_kind(*kinds), result


def open_zarr(store: Any) -> xr.Dataset:
    """A store of this package as a lazy Dataset, with no checks."""
    return xr.open_dataset(
        store, engine="zarr", zarr_format=3, cache=False, create_default_indexes=False
    )


def verified_store(published: Published) -> Any:
    """The result's Zarr store, which checks each file as it is read."""
    from latent_stream.storage.verified_store import VerifiedStore

    return VerifiedStore(published.location.zarr_store(), published)


def open_published(published: Published, *, whole: bool = True) -> xr.Dataset:
    """The result as a lazy Dataset.

    With `whole`, any missing file is refused now. Without it, damage is refused only in the
    variables that are read.
    """
    if whole:
        published.check_files()
    result = open_zarr(verified_store(published))
    if whole and published.manifest is None and published.location.can_list:
        _check_chunk_counts(published, result)
    return result


def _check_chunk_counts(published: Published, result: xr.Dataset) -> None:
    """Refuse a result that has too few chunk files.

    This is for results without a manifest: early ones, and copies that another program wrote.
    Zarr leaves out chunks that hold only the fill value, so only some variables can be counted.
    """
    found = Counter(key.partition("/")[0] for key, _ in published.location.files() if "/c/" in key)
    for name, variable in result.variables.items() if found else ():
        if name in _NEVER_EMPTY or (variable.dims == (name,) and variable.size > 1):
            steps = variable.encoding.get("shards") or variable.encoding["chunks"]
            expected = math.prod(map(_count_chunks, variable.shape, steps))
        else:
            # A model's variables over the features have one chunk at least.
            expected = int(name in result.data_vars and str(name).startswith(_OVER_FEATURES))
        if found[str(name)] < expected:
            published.refuse(f"chunks of '{name}' are missing")


def _count_chunks(length: int, step: int) -> int:
    return math.ceil(length / step)


def open_model(
    location: Location, *, whole: bool = True, first: int | None = None
) -> tuple[Model, xr.Dataset]:
    """The model in memory, or only its `first` components, and the result that it came from."""
    published, result = _open(location, ["model"], whole=whole)
    checksums = published.header.get("checksums", {})
    if first is not None and first < result.sizes.get("component", 0):
        leading = dict.fromkeys(("component", "rotated_component"), slice(first))
        result, checksums = result.isel(leading, missing_dims="ignore"), {}
    try:
        found, model = model_checksums(result), read_model(result)
        _load_column_labels(model)
    except (KeyError, RuntimeError) as error:  # a lost variable, or a chunk that does not decode
        if is_transient(error):
            raise
        published.refuse("files are missing or altered")
    for name, checksum in checksums.items():
        if found.get(name) != checksum:
            published.refuse(f"'{name}' is missing or altered")
    return model, result


def _load_column_labels(model: Model) -> None:
    """Read the labels now, so that the model still works once its store has been replaced."""
    for columns in (model.stacker.features, model.stacker.responses):
        for axes in columns.by_variable.values():
            for coord in axes.coords.values():
                coord.load()

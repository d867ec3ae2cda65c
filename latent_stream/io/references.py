"""kerchunk references as a Zarr store."""

from __future__ import annotations

import re
from typing import Any

from fsspec.implementations.reference import LazyReferenceMapper, ReferenceFileSystem
from zarr.storage import FsspecStore

from latent_stream.errors import InputError
from latent_stream.io.formats import holds_parquet_references
from latent_stream.storage.location import Location
from latent_stream.storage.redaction import show_error


class _ParquetReferences(LazyReferenceMapper):
    """fsspec's mapping, read with pyarrow, in a form that can be sent to a worker."""

    def __init__(self, place: Location) -> None:
        super().__init__(place.path, fs=place.fs, engine="pyarrow")
        self.place = place

    def __reduce__(self) -> tuple[type, tuple[Location]]:
        return type(self), (self.place,)


def reference_store(location: Location) -> FsspecStore:
    """fsspec reads the references itself, so kerchunk need not be installed."""
    place = Location.parse(re.sub(r"^reference:/*::", "", location.url))
    try:
        references: Any = place.url
        if holds_parquet_references(place):
            references = _ParquetReferences(place)
        files = ReferenceFileSystem(
            references,
            target_options={"compression": "infer"} if place.is_local else {},
            remote_options={"asynchronous": True},
            asynchronous=True,
            skip_instance_cache=True,  # the references may have been written again
        )
    except (FileNotFoundError, ValueError, AttributeError, TypeError, KeyError) as error:
        raise InputError(
            f"{location} cannot be read as kerchunk references ({show_error(error)}). "
            "Check the path."
        ) from error
    return FsspecStore(files, read_only=True, path="")

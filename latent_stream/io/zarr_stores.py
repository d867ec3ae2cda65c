"""What is read through Zarr: a store, kerchunk references, or an Icechunk repository."""

from __future__ import annotations

import os
import re
from typing import Any

from fsspec.implementations.reference import LazyReferenceMapper, ReferenceFileSystem
from zarr.storage import FsspecStore

from latent_stream.errors import InputError, missing_extra
from latent_stream.io.formats import is_references
from latent_stream.io.source import Source
from latent_stream.io.zarr_source import NoStoreError, open_zarr
from latent_stream.storage.location import Location
from latent_stream.storage.published import Published
from latent_stream.storage.redaction import show_error


def open_store(given: Any) -> Source:
    """Open a Location, or a store object."""
    if not isinstance(given, Location):
        return open_zarr(given, "the store")
    if is_references(given.url) or _holds_parquet_references(given):
        return open_zarr(_reference_store(given), str(given))
    if published := Published.find(given):
        published.check_files(only_presence=True)  # a user may have edited values on purpose
    try:
        source = open_zarr(given.zarr_store(), str(given), given)
    except NoStoreError:
        if not given.can_list or not {"snapshots", "transactions"} & given.names():
            raise
        return _open_icechunk(given)
    source.published = published
    return source


def _holds_parquet_references(folder: Location) -> bool:
    """Their folder looks like a Zarr store, but has no metadata beside the consolidated file."""
    is_named = folder.name.endswith((".parq", ".parquet"))
    names = folder.names() if folder.is_local or is_named else set()
    return ".zmetadata" in names and not names & {".zgroup", ".zarray"}


class _ParquetReferences(LazyReferenceMapper):
    """fsspec's mapping, read with pyarrow, in a form that can be sent to a worker."""

    def __init__(self, place: Location) -> None:
        super().__init__(place.path, fs=place.fs, engine="pyarrow")
        self.place = place

    def __reduce__(self) -> tuple[type, tuple[Location]]:
        return type(self), (self.place,)


def _reference_store(location: Location) -> FsspecStore:
    """fsspec reads the references itself, so kerchunk need not be installed."""
    place = Location.parse(re.sub(r"^reference:/*::", "", location.url))
    try:
        references: Any = place.url
        if _holds_parquet_references(place):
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


def _open_icechunk(location: Location) -> Source:
    """The latest commit of the branch `main`."""
    try:
        import icechunk
    except ImportError:
        raise missing_extra(
            f"{location} is an Icechunk repository. Reading it", "icechunk"
        ) from None
    try:
        if location.is_s3:
            bucket, _, prefix = location.path.partition("/")
            # s3fs finds another server than Amazon's in this variable, and so must Icechunk.
            server = os.environ.get("AWS_ENDPOINT_URL")
            storage = icechunk.s3_storage(
                bucket=bucket,
                prefix=prefix,
                from_env=True,
                endpoint_url=server,
                force_path_style=bool(server),
                allow_http=str(server).startswith("http:"),
            )
        elif location.is_local:
            storage = icechunk.local_filesystem_storage(location.url)
        else:
            raise InputError(
                f"{location} is an Icechunk repository, which is opened by its path only on a disk "
                "or on S3. From Python, give the store of a session."
            )
        session = icechunk.Repository.open(storage).readonly_session("main")
    except icechunk.IcechunkError as error:
        raise InputError(
            f"The Icechunk repository {location} cannot be opened: {show_error(error)}"
        ) from error
    return open_zarr(session.store, str(location), version=session.snapshot_id)

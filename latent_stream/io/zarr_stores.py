"""What is read through Zarr: a store, kerchunk references, or an Icechunk repository."""

from __future__ import annotations

import os
from typing import Any

from latent_stream.errors import InputError, missing_extra
from latent_stream.io.formats import holds_parquet_references, is_references
from latent_stream.io.source import Source
from latent_stream.io.zarr_source import NoStoreError, open_zarr
from latent_stream.storage.location import Location
from latent_stream.storage.published import Published
from latent_stream.storage.redaction import show_error


def open_store(given: Any) -> Source:
    """Open a Location, or a store object."""
    if not isinstance(given, Location):
        return open_zarr(given, "the store")
    if is_references(given.url) or holds_parquet_references(given):
        from latent_stream.io.references import reference_store

        return open_zarr(reference_store(given), str(given))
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

"""The header: the root attribute `latent_stream`, which marks a Zarr store as a result."""

from __future__ import annotations

import json
from typing import Any

from latent_stream.errors import InputError
from latent_stream.input_limits import METADATA_BYTES, parse_metadata
from latent_stream.storage.location import Location

FORMAT_VERSION = 1
ROOT = "zarr.json"
HISTORY_GROUP = "_history"
"""The subgroup of a model that holds earlier ones. A user may delete it."""


def read_json(file: Location) -> dict[str, Any]:
    """The JSON object in `file`; empty where there is none."""
    try:
        content = file.read_bytes(METADATA_BYTES.maximum + 1)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return {}
    try:
        document = parse_metadata(content, file)
    except InputError:
        raise
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}


def write_group(folder: Location, attributes: dict[str, Any] | None = None) -> None:
    """Mark one of the package's own folders as a group, so that Zarr lists it without a warning."""
    metadata = {"zarr_format": 3, "node_type": "group"}
    extra = {"attributes": attributes} if attributes else {}
    (folder / ROOT).write_bytes(json.dumps(metadata | extra).encode())


def header_of(root: dict[str, Any]) -> dict[str, Any] | None:
    """The header in a store's root metadata, or None if it has none."""
    match root:
        case {"attributes": {"latent_stream": {"format_version": int()} as header}}:
            return dict(header)
    return None


def read_header(store: Location) -> dict[str, Any] | None:
    """The header of the result at `store`, or None if there is no result."""
    return header_of(read_json(store / ROOT))


def record_contents(store: Location) -> dict[str, Any]:
    """List the top-level names of a finished store in its header, and return the header.

    The list shows later whether a user has added something that a new result would delete.
    Consolidated metadata would not show that, since xarray updates it when an array is added.
    """
    root = read_json(store / ROOT)
    if (header := header_of(root)) is None:
        raise RuntimeError(f"{store} holds no finished store, so there is nothing to publish.")
    root["attributes"]["latent_stream"] = header = {**header, "contents": sorted(store.names())}
    (store / ROOT).write_bytes(json.dumps(root).encode())
    return header


def own_names(root: dict[str, Any]) -> set[str]:
    """The top-level names that latent-stream wrote into the store with this root metadata."""
    members = (root.get("consolidated_metadata") or {}).get("metadata", {})
    return {ROOT, *(header_of(root) or {}).get("contents", members)}

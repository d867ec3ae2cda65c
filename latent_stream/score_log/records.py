"""Small named arrays that a log keeps for its next run, beside the variables that users read."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from latent_stream.score_log.stored import PublishedLog
from latent_stream.storage.location import Location
from latent_stream.storage.manifest import RECORDS_GROUP


def record_key(name: str) -> str:
    return f"{RECORDS_GROUP}/{name}"


def read_record(log: PublishedLog | None, name: str) -> dict[str, np.ndarray] | None:
    """The arrays of a record, or None if there is no log or it has no such record."""
    if log is None or record_key(name) not in log.files:
        return None
    return decoded_arrays(log.published.read_bytes(record_key(name)))


def write_record(staging: Location, name: str, arrays: Mapping[str, Any]) -> None:
    (staging / record_key(name)).write_bytes(encoded_arrays(arrays))


def encoded_arrays(arrays: Mapping[str, Any]) -> bytes:
    """The content of an .npz file."""
    np.savez(content := io.BytesIO(), **arrays)
    return content.getvalue()


def decoded_arrays(content: bytes) -> dict[str, np.ndarray]:
    with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
        return dict(arrays)

"""Saved summaries: the one mechanism behind resuming a pass and adding new samples to a model."""

from __future__ import annotations

import logging
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from latent_stream.storage import state
from latent_stream.storage.location import Location
from latent_stream.storage.publish import Workspace

log = logging.getLogger(__name__)

PROGRESS_GROUP = "_progress"
"""The subgroup of a result that holds its saved summaries."""
_WRITE_SHARE, _WRITE_RATE = 0.04, 1e9
_MAX_KEPT_BYTES = 2**28


@dataclass(frozen=True)
class Entry:
    """A summary of a pass up to `position`, and the stamp of the data that it covers."""

    position: int
    stamp: str
    summary: Any


@dataclass
class Journal:
    workspace: Workspace
    ignore_saved: bool = False

    def find(self, key: str, stamp_at: Callable[[int], str | None]) -> Entry | None:
        """The furthest entry, from a dead run or from the last result, that still holds."""
        if self.ignore_saved:
            return None
        folders = (self.workspace.checkpoints, self.workspace.output / PROGRESS_GROUP)
        entries = [entry for folder in folders if (entry := _load(folder / f"{key}.npz"))]
        valid = [entry for entry in entries if entry.stamp == stamp_at(entry.position)]
        if entries and not valid:
            log.info("Data that was read before has changed, so it is read again.")
        return max(valid, key=lambda entry: entry.position, default=None)

    def is_worth_saving(self, summary: Any, seconds: float) -> bool:
        """Whether writing a summary is cheap beside the `seconds` of work that it protects."""
        slowness = 1 if self.workspace.checkpoints.is_local else 20
        return (
            slowness * (0.004 + 2 * state.size_of(summary) / _WRITE_RATE) < _WRITE_SHARE * seconds
        )

    def save(self, key: str, entry: Entry) -> None:
        (self.workspace.checkpoints / f"{key}.npz").write_bytes(state.dump(entry))

    def forget(self, key: str) -> None:
        (self.workspace.checkpoints / f"{key}.npz").remove()

    def keep(self, key: str, entry: Entry, data_bytes: int) -> None:
        """Put an entry in the result, unless that would be more like a copy of the data."""
        if state.size_of(entry) <= min(max(data_bytes // 4, 2**20), _MAX_KEPT_BYTES):
            (self.workspace.staging / PROGRESS_GROUP / f"{key}.npz").write_bytes(state.dump(entry))


def _load(file: Location) -> Entry | None:
    try:
        return state.restore(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        log.warning("Saved progress in %s is unreadable, so its data is read again.", file)
        return None

"""What happened in a log: its episodes, its data faults and its changes of model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from latent_stream.coords.segments import segments
from latent_stream.score_log.data_alarms import DataFault, read_data_faults
from latent_stream.score_log.episodes import Episode, read_episodes

MAX_PLOTTED, MAX_TABULATED = 30, 200
"""How many episodes get a contribution plot, and how many events a row of a table. These rules of
thumb keep a page quick to make and to read."""


@dataclass(frozen=True)
class LogEvents:
    episodes: list[Episode] = field(default_factory=list)
    faults: list[DataFault] = field(default_factory=list)
    model_changes: list[int] = field(default_factory=list)
    """The positions on the leading dimension at which another model begins to judge."""

    @classmethod
    def of(cls, log: xr.Dataset) -> LogEvents:
        changes = _changes(log["model_id"].variable) if "model_id" in log.data_vars else []
        return cls(read_episodes(log), read_data_faults(log), changes)

    def __bool__(self) -> bool:
        return bool(self.episodes or self.faults or self.model_changes)

    def chosen_episodes(self, most: int) -> list[Episode]:
        """Up to `most`, from the latest. Of more, half are the latest, and half the largest."""
        latest = _latest_first(self.episodes)
        largest = sorted(latest[most // 2 :], key=lambda episode: -episode.excess)
        return _latest_first([*latest[: most // 2], *largest[: most - most // 2]])

    def choice_note(self, most: int) -> str:
        """A sentence on what `chosen_episodes` leaves out, if anything."""
        if len(self.episodes) <= most:
            return ""
        return (
            f" Of {len(self.episodes):,} episodes, these are the {most // 2} latest, and the "
            f"{most - most // 2} others that went furthest over a limit."
        )

    @property
    def chosen_faults(self) -> list[DataFault]:
        """Those that still last, and then the latest."""
        order = sorted(self.faults, key=lambda fault: (not fault.is_open, -fault.positions.start))
        return order[:MAX_TABULATED]


def _latest_first(episodes: Sequence[Episode]) -> list[Episode]:
    return sorted(episodes, key=lambda episode: -episode.positions.start)


def _changes(model_ids: xr.Variable) -> list[int]:
    """Where the id differs from the one before. Samples that no model has judged do not count."""
    changes: list[int] = []
    last = None
    for span, part in segments(model_ids[(slice(None), *(0,) * (model_ids.ndim - 1))]):
        judged = np.flatnonzero(part != "")
        if judged.size:
            ids = part[judged]
            is_new = np.r_[last not in (None, ids[0]), ids[1:] != ids[:-1]]
            changes += (span.start + judged[is_new]).tolist()
            last = ids[-1]
    return changes

"""The episodes of a log: excursions that are too long or too large to be chance."""

from __future__ import annotations

from dataclasses import dataclass

import xarray as xr

from latent_stream.score_log.judged import Events, Judged


@dataclass(frozen=True)
class Episode:
    number: int
    """From 1, in the order in which the episodes were found. It never changes."""
    positions: range
    """Those of its samples on the log's leading dimension."""
    start: str
    end: str
    peak: str
    """The labels of its first and last sample, and of the one that is furthest over a limit."""
    statistic: str
    """"t2" or "q": the one that is furthest over its limit at the peak."""
    excess: float
    """That statistic at the peak, divided by its limit."""
    is_open: bool
    """Whether later samples may continue it."""
    leading: tuple[str, ...]
    """The names of up to three features that add most to it."""
    contributions: dict[str, float]
    """The largest signed contributions to `statistic` by feature name, largest first."""


def read_episodes(log: xr.Dataset, after: int = 0) -> list[Episode]:
    """The log's episodes whose numbers are above `after`."""
    return []


def mark_episodes(judged: Judged) -> Events:
    """Write `episode`. The header gets `n_episodes`, the highest number given so far, and
    `n_undecided`, how many of the last samples may yet turn out to be in an episode."""
    return Events()

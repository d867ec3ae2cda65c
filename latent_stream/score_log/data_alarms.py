"""The data alarms of a log: features that die or stick, and samples that are frozen or empty."""

from __future__ import annotations

from dataclasses import dataclass

import xarray as xr

from latent_stream.score_log.judged import Events, Judged


@dataclass(frozen=True)
class DataFault:
    """One cause of data alarms, however many samples and runs it lasts."""

    number: int
    """From 1, in the order in which the faults were found. It never changes."""
    kind: str
    """"dead", "stuck", "frozen" or "empty"."""
    positions: range
    """Those of its samples on the log's leading dimension."""
    start: str
    end: str
    """The labels of its first and last sample."""
    is_open: bool
    """Whether it lasts to the log's last sample."""
    features: tuple[str, ...]
    """The names of the features that died or stuck."""


def read_data_faults(log: xr.Dataset, after: int = 0) -> list[DataFault]:
    """The log's faults whose numbers are above `after`."""
    return []


def mark_data_alarms(judged: Judged) -> Events:
    """Write `data_alarm`. The header gets `n_data_faults`, the highest number given so far,
    `n_data_alarms`, the samples that have one, and `n_new_data_alarms`, those of this run."""
    return Events()

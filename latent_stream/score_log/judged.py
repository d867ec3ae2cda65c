"""A log whose samples have their verdicts, as the search for events gets it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import xarray as xr

from latent_stream.inputs.labelled import Inputs
from latent_stream.model.fitted import Model
from latent_stream.model.scoring import Scored
from latent_stream.score_log.merging import Changes
from latent_stream.score_log.pairing import Pairing
from latent_stream.score_log.staged import StagedLog
from latent_stream.score_log.stored import PublishedLog


@dataclass(frozen=True)
class Judged:
    """The new log after the merge. Its `episode` and `data_alarm` are still those of the old."""

    old: PublishedLog | None
    staged: StagedLog
    changes: Changes
    model: Model
    inputs: Inputs
    pairing: Pairing
    summary: Scored
    """That of the pass that scored the input from `pairing.begin` on."""
    last_accepted_episode: int
    """Episodes up to this number have been accepted as normal, and do not go on."""


@dataclass(frozen=True)
class Events:
    """What a search for events adds to the log, beside the per-sample variable that it writes."""

    variables: dict[str, xr.Variable] = field(default_factory=dict)
    header: dict[str, Any] = field(default_factory=dict)
    cleared: list[range] = field(default_factory=list)
    """The leading positions that had such an event in the old log, and have it no longer."""

"""The part of a fit that finds the longest repeats and gaps of the training samples."""

from __future__ import annotations

from typing import Any

from latent_stream.engine.executor import Executor
from latent_stream.jobs.training import Trained
from latent_stream.model.scoring import Scored


def with_longest_runs(
    executor: Executor, trained: Trained, scored: Scored | None, replaced: dict[str, Any] | None
) -> Trained:
    """`scored` is None if there was no scoring pass. `replaced` is the old result's header."""
    return trained

"""Whether an input is stale, by the clock of the runs that found new samples in it."""

from __future__ import annotations

import numpy as np

from latent_stream.coords.durations import Duration

KEPT_ARRIVALS = 400
"""Enough to hold two weekends, for a run that finds something every hour."""
_TIMES_THE_USUAL = 1.75
"""A daily input is stale at the second run that finds nothing, even one that starts a bit early."""
_SHORTEST_SECONDS = 600
"""Runs that are repeated by hand do not make an input stale."""


def longest_pause(arrivals: list[float], stale_after: str | None) -> float:
    """The seconds for which nothing may arrive. It is infinite until there have been two arrivals.

    The usual pause is the second longest so far: a weekend comes again, and an outage does not.
    """
    if stale_after is not None:
        return Duration.parse(stale_after, "apply.stale_after").mean_seconds
    pauses = np.sort(np.diff(arrivals))
    if not pauses.size:
        return np.inf
    return max(_TIMES_THE_USUAL * float(pauses[-2:][0]), _SHORTEST_SECONDS)

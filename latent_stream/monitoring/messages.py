"""The events of a run in words. The same words are printed, logged and sent."""

from __future__ import annotations

import datetime
from collections.abc import Sequence

from latent_stream.matrix.coordinates import Columns
from latent_stream.monitoring.drift import Drift
from latent_stream.monitoring.state import Reference
from latent_stream.score_log.data_alarms import DataFault
from latent_stream.score_log.episodes import Episode

_STATISTICS = {"t2": "T²", "q": "Q"}
_FAULTS = {
    "dead": "no values for {}",
    "stuck": "stuck values of {}",
    "frozen": "every feature is frozen",
    "empty": "the samples are empty",
}
_NAMED_FEATURES = 10
"""A message names no more than these, so that it suits a phone."""


def of_episode(episode: Episode) -> str:
    place = f" at {episode.place}" if episode.place else ""
    leading = _listed(episode.leading, len(episode.leading))
    causes = f" Leading features: {leading}." if leading else ""
    return (
        f"Episode {episode.number}{place} {_span(episode)}: {_STATISTICS[episode.statistic]} "
        f"reached {episode.excess:.3g} times its limit at {episode.peak}.{causes}"
    )


def of_many(events: Sequence[Episode | DataFault], kind: str) -> str:
    return (
        f"{len(events):,} earlier {kind}s are new too, the first from {events[0].start}. "
        "`latent-stream report` of the log lists them."
    )


def of_data_fault(fault: DataFault) -> str:
    features = _listed(fault.features, fault.n_features)
    return f"Data alarm {_span(fault)}: {_FAULTS[fault.kind].format(features)}."


def of_stale_input(last_arrival: float, now: float) -> str:
    last = datetime.datetime.fromtimestamp(last_arrival, datetime.UTC)
    return (
        f"Stale input: no new samples since the run at {last:%Y-%m-%d %H:%M} UTC, "
        f"{(now - last_arrival) / 3600:.1f} hours ago."
    )


def of_movement(drift: Drift, reference: Reference, features: Columns) -> str:
    """What has moved furthest towards its limit."""
    if drift.excess[0] >= drift.excess[1]:
        name, sizes = features.describe(int(drift.residuals.argmax())), drift.residuals
        what, limit = f"the residual of {name}", drift.limits[0]
    else:
        what, sizes = f"the score of component {drift.scores.argmax() + 1}", drift.scores
        limit = drift.limits[1]
    return (
        f"{what} is {sizes.max():.2f} times as large as in the reference model of "
        f"{reference.created[:10]}. The limit is {limit:.2f}."
    )


def _span(event: Episode | DataFault) -> str:
    return f"since {event.start}" if event.is_open else f"from {event.start} to {event.end}"


def _listed(names: tuple[str, ...], count: int) -> str:
    """The first names of `count` features."""
    more = count - _NAMED_FEATURES
    return ", ".join(names[:_NAMED_FEATURES]) + f" and {more:,} more" * (more > 0)

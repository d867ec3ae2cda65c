"""The events of a run in words. The same words are printed, logged and sent."""

from __future__ import annotations

import datetime
from collections.abc import Sequence

from latent_stream.matrix.coordinates import Columns
from latent_stream.monitoring.drift import Drift
from latent_stream.monitoring.state import Message, Reference
from latent_stream.score_log.data_alarms import DataFault
from latent_stream.score_log.episodes import Episode
from latent_stream.storage.redaction import show_error
from latent_stream.terminal import printable

_STATISTICS = {"t2": "T²", "q": "Q"}
_FAULTS = {
    "dead": "no values for {}",
    "stuck": "stuck values of {}",
    "frozen": "every feature is frozen",
    "empty": "the samples are empty",
}
_NAMED_FEATURES = 10
"""A message names no more than these, so that it suits a phone."""


def titled(name: str, subject: str, line: str) -> Message:
    return Message(title=printable(f"{name}: {subject}"), body=printable(line))


def of_failure(name: str, error: Exception) -> Message:
    reason = show_error(error) or type(error).__name__
    return titled(name, "the run failed", f"The run failed: {reason}")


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


def most_moved(drift: Drift, features: Columns) -> tuple[str, float, float]:
    """What has moved furthest towards its limit, with its ratio and that limit."""
    if drift.excess[0] >= drift.excess[1]:
        name = features.describe(int(drift.residuals.argmax()))
        return f"the residual of {name}", float(drift.residuals.max()), drift.limits[0]
    what = f"the score of component {drift.scores.argmax() + 1}"
    return what, float(drift.scores.max()), drift.limits[1]


def of_movement(what: str, size: float, limit: float, reference: Reference) -> str:
    return (
        f"{what} is {size:.2f} times as large as in the reference model of "
        f"{reference.created[:10]}. The limit is {limit:.2f}."
    )


def _span(event: Episode | DataFault) -> str:
    return f"since {event.start}" if event.is_open else f"from {event.start} to {event.end}"


def _listed(names: tuple[str, ...], count: int) -> str:
    """The first names of `count` features."""
    more = count - _NAMED_FEATURES
    return ", ".join(names[:_NAMED_FEATURES]) + f" and {more:,} more" * (more > 0)

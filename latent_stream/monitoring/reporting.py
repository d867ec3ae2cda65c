"""Reporting each event once, to the terminal and to the services of `[notify]`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from latent_stream.monitoring import messages
from latent_stream.monitoring.notify import Recipients
from latent_stream.monitoring.state import Message, Monitor, Reported
from latent_stream.score_log.data_alarms import DataFault
from latent_stream.score_log.episodes import Episode

Event = TypeVar("Event", Episode, DataFault)
_MOST_MESSAGES = 50
"""A first run may judge years. Beyond this many events of a kind, the earlier share a message."""


@dataclass
class Reporter:
    """Collects what one run has to say."""

    monitor: Monitor
    recipients: Recipients | None
    name: str
    """That of the model, by which a message tells one plant from another."""
    lines: list[str] = field(default_factory=list)
    needs_attention: bool = False

    def __post_init__(self) -> None:
        for line in self.monitor.state.unprinted:
            self.remind(line)

    def note(self, line: str) -> None:
        """Say something for which nobody need be woken."""
        self.lines.append(line)

    def remind(self, line: str) -> None:
        """Say that a fault, which has been reported already, still needs attention."""
        self.note(line)
        self.needs_attention = True

    def report(self, subject: str, line: str) -> None:
        """Report a new event. The caller marks it as reported in the state, which `send` saves
        together with the message, so that a crash neither loses nor repeats it."""
        self.remind(line)
        self.monitor.state.unprinted.append(line)
        self.post(messages.titled(self.name, subject, line))

    def post(self, message: Message) -> None:
        if self.recipients:
            self.monitor.state.outbox.append(message)

    def report_episodes(self, episodes: list[Episode], n_reported: int, first_new: float) -> None:
        """As `report_events`, but an episode in which a second fault takes the lead is news."""
        earlier, going_on, others = self.monitor.state.open_episodes, {}, []
        for episode in episodes:
            now = Reported(cause="".join(episode.leading[:1]), excess=episode.excess)
            said = earlier.get(episode.number, now)
            if episode.number <= n_reported and said.is_overtaken_by(now):
                said, line = now, f"Another cause. {messages.of_episode(episode)}"
                self.report(f"episode {episode.number} has another cause", line)
            else:
                others.append(episode)
            if episode.is_open:
                going_on[episode.number] = said
        self.report_events(others, n_reported, first_new, "episode", messages.of_episode)
        self.monitor.state.open_episodes = going_on

    def report_events(
        self,
        events: list[Event],
        n_reported: int,
        first_new: float,
        kind: str,
        describe: Callable[[Event], str],
    ) -> None:
        """Report a log's events whose numbers are above `n_reported`. Note the others if they go
        on, or have ended among the samples from the position `first_new` on."""
        for event in events:
            if event.number <= n_reported and (event.is_open or event.positions.stop >= first_new):
                self.note(f"{'Still in alarm' if event.is_open else 'Ended'}. {describe(event)}")
        new = [event for event in events if event.number > n_reported]
        if earlier := new[:-_MOST_MESSAGES]:
            self.report(f"{len(earlier):,} {kind}s", messages.of_many(earlier, kind))
        for event in new[-_MOST_MESSAGES:]:
            self.report(f"{kind} {event.number}", describe(event))

    def send(self) -> None:
        """Save the state, and send all that is in its outbox."""
        self.monitor.save()
        if self.recipients and self.monitor.state.outbox:
            self.recipients.deliver(self.monitor.state.outbox, self.monitor.save)

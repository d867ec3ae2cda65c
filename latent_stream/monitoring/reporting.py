"""Reporting each event once, to the terminal and to the services of `[notify]`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from latent_stream.monitoring.messages import of_many
from latent_stream.monitoring.notify import Recipients
from latent_stream.monitoring.state import Message, Monitor
from latent_stream.score_log.data_alarms import DataFault
from latent_stream.score_log.episodes import Episode
from latent_stream.terminal import printable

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
        if self.recipients:
            title = printable(f"{self.name}: {subject}")
            self.monitor.state.outbox.append(Message(title=title, body=printable(line)))

    def report_events(
        self, events: list[Event], n_reported: int, kind: str, describe: Callable[[Event], str]
    ) -> None:
        """Report a log's events whose numbers are above `n_reported`, and note those that go on."""
        for event in events:
            if event.is_open and event.number <= n_reported:
                self.note(f"Still in alarm. {describe(event)}")
        new = [event for event in events if event.number > n_reported]
        if earlier := new[:-_MOST_MESSAGES]:
            self.report(f"{len(earlier):,} {kind}s", of_many(earlier, kind))
        for event in new[-_MOST_MESSAGES:]:
            self.report(f"{kind} {event.number}", describe(event))

    def send(self) -> None:
        """Save the state, and send all that is in its outbox."""
        self.monitor.save()
        if self.recipients and self.monitor.state.outbox:
            self.recipients.deliver(self.monitor.state.outbox, self.monitor.save)

"""Reporting each event once, to the terminal and to the services of `[notify]`."""

from __future__ import annotations

from dataclasses import dataclass, field

from latent_stream.monitoring.notify import Recipients
from latent_stream.monitoring.state import Message, Monitor
from latent_stream.terminal import printable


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

    def send(self) -> None:
        """Save the state, and send all that is in its outbox."""
        self.monitor.save()
        if self.recipients and self.monitor.state.outbox:
            self.recipients.deliver(self.monitor.state.outbox, self.monitor.save)

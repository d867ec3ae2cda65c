"""Sending messages through Apprise, whose URLs are passwords and so are never shown or stored."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from latent_stream.config import Notify
from latent_stream.errors import InputError
from latent_stream.monitoring.state import Message
from latent_stream.terminal import get_logger

log = get_logger(__name__)

_WITHOUT_MARKUP = {"JSON", "XML", "Form", "E-Mail"}
"""The services, by Apprise's names, that pass text on as it is."""
_MARKUP = re.compile(r"@(?=[\w&])|!(?=\S)|:(?=//)")
"""What chat services turn into a mention or a link even in plain text, such as @everyone,
<!channel> and <https://host|words>. A zero-width space after it keeps it text."""
_SECONDS_PER_MESSAGE = 60
"""A rule of thumb, so that a service that hangs does not hold up the refit."""


class Recipients:
    """The services whose URLs are in the environment variable that `[notify]` names."""

    def __init__(self, settings: Notify) -> None:
        import apprise

        self.variable, self.services = settings.env, apprise.Apprise()
        if not (urls := os.environ.get(settings.env, "").strip()):
            raise InputError(
                f"notify.env names the environment variable {settings.env}, which is not set. "
                "Put the Apprise URLs in it, or remove [notify]."
            )
        with _unlogged():
            is_understood = self.services.add(urls)
        if not is_understood:
            raise InputError(
                f"Apprise does not understand one of the URLs in {settings.env}. "
                "`apprise --details` lists the services and their URLs."
            )

    def deliver(self, outbox: list[Message], save: Callable[[], None]) -> None:
        """Send each service the messages that it lacks, in order, and `save` after each.

        A service that fails gets no more this time. Finished messages leave the outbox.
        """
        for position, service in enumerate(self.services):
            for message in (m for m in outbox if position not in m.sent_to):
                if not _send(service, message):
                    log.warning(
                        "URL %d in %s (%s) did not take a message. The next run sends it again.",
                        position + 1,
                        self.variable,
                        service.service_name,
                    )
                    break
                message.sent_to.append(position)
                save()
        everyone = set(range(len(self.services)))
        outbox[:] = [message for message in outbox if not everyone <= set(message.sent_to)]
        save()


def _send(service: Any, message: Message) -> bool:
    """Apprise escapes plain text for the services that take HTML or Markdown."""
    import apprise

    title, body = message.title, message.body
    if str(service.service_name) not in _WITHOUT_MARKUP:
        title, body = (_MARKUP.sub("\\g<0>\u200b", text) for text in (title, body))
    with _unlogged():
        sent = apprise.Apprise(service).notify(
            body,
            title,
            apprise.NotifyType.WARNING,
            apprise.NotifyFormat.TEXT,
            timeout=_SECONDS_PER_MESSAGE,
        )
    return bool(sent)


@contextmanager
def _unlogged() -> Iterator[None]:
    """Keep the log lines of Apprise and of its HTTP client, which quote URLs, from any handler."""
    loggers = [logging.getLogger(name) for name in ("apprise", "urllib3")]
    before = [logger.propagate for logger in loggers]
    for logger in loggers:
        logger.propagate = False
    try:
        yield
    finally:
        for logger, propagate in zip(loggers, before, strict=True):
            logger.propagate = propagate

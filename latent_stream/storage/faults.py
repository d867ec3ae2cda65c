"""Which failures are worth another try, and how to show one without its credentials."""

from __future__ import annotations

import errno
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from latent_stream.errors import InputChangedError, InputError

_PASSING_ERRNOS = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.EIO,
    errno.ENETDOWN,
    errno.ENETRESET,
    errno.ENETUNREACH,
    errno.ESTALE,
}
_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_PASSING_S3_CODES = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException"}
# The clients are optional and slow to import, so their base classes are known by name.
_PASSING_CLASSES = {
    ("aiohttp", "ClientConnectionError"),
    ("aiohttp", "ClientPayloadError"),
    ("azure", "ServiceRequestError"),
    ("azure", "ServiceResponseError"),
    ("botocore", "ConnectionError"),
    ("botocore", "HTTPClientError"),
    ("botocore", "IncompleteReadError"),
    ("requests", "ConnectionError"),
    ("requests", "Timeout"),
}

# A password may hold a slash, as AWS secret keys do; a port number is not a password.
_USER_INFO = re.compile(r"(?<=://)(?:[^\s/:]*:(?!\d+/)(?:(?!://)[^\s?])*|[^\s/?]*)@")
_QUERY = re.compile(r"(://[^\s?'\"]*)\?(?:(?!::)[^\s'\"])*")


def redact(text: str) -> str:
    """`text` without the user info and the query string of any URL in it."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def is_denial(error: BaseException) -> bool:
    """Whether access was refused, by the file system, an object store or a web server."""
    return isinstance(error, PermissionError) or getattr(error, "status", None) in (401, 403)


@contextmanager
def opening(what: object) -> Iterator[None]:
    """Treat a refusal to open `what` as bad input. One later in a run may be an expired login."""
    try:
        yield
    except Exception as error:
        if not is_denial(error):
            raise
        raise InputError(
            f"Access to {what} is denied ({redact(str(error))}). "
            "Check its permissions and your credentials."
        ) from None


def is_passing(error: BaseException) -> bool:
    """Whether the same call may succeed later with nobody stepping in."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        if isinstance(link, InputError) or not isinstance(link, Exception):
            return False
        chain.append(link)
        link = link.__cause__
    # The root cause knows best: s3fs calls every unknown reply EIO, and fsspec calls a
    # refused HTTP connection FileNotFoundError.
    verdicts = (_verdict(link) for link in reversed(chain))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _verdict(error: BaseException) -> bool | None:
    """Judge one link of a chain of causes; None where it says nothing either way."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        return (
            response.get("ResponseMetadata", {}).get("HTTPStatusCode") in _PASSING_STATUSES
            or response.get("Error", {}).get("Code") in _PASSING_S3_CODES
        )
    for name in ("status", "status_code", "code"):  # aiohttp, Azure, gcsfs
        if isinstance(status := getattr(error, name, None), int) and 400 <= status < 600:
            return status in _PASSING_STATUSES
    classes = {(cls.__module__.partition(".")[0], cls.__name__) for cls in type(error).__mro__}
    if classes & _PASSING_CLASSES:
        return True
    if isinstance(error, ConnectionError | TimeoutError | socket.gaierror | InputChangedError):
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno in _PASSING_ERRNOS
    return None

"""Keep credentials from Prefect, which stores parameters and errors in clear."""

from __future__ import annotations

import json
import logging
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from latent_stream import errors
from latent_stream.errors import InputError
from latent_stream.storage.faults import is_passing, redact

_VARIABLE = "LATENT_STREAM_CONCEALED"
_MARK = re.compile(r" \[concealed \d+\]$")


def conceal(text: str) -> str:
    """`text` as a flow parameter, with any credential in its URLs left in the environment.

    This process and those that it starts get the whole text back from `reveal`.
    """
    if (shown := redact(text)) == text:
        return text
    kept = _concealed()
    shown = f"{shown} [concealed {len(kept) + 1}]"
    os.environ[_VARIABLE] = json.dumps({**kept, shown: text})
    return shown


def reveal(text: str) -> str:
    """The inverse of `conceal`."""
    if not _MARK.search(text):
        return text
    if text not in (kept := _concealed()):
        raise InputError(
            f"Only the command that made the parameter '{text}' holds its credentials. "
            "Run that command again, or put the URL in the config file."
        )
    return kept[text]


def _concealed() -> dict[str, str]:
    return json.loads(os.environ.get(_VARIABLE, "{}"))


class RunError(RuntimeError):
    """Stands for an error of another library, whose own text may hold URLs or request headers."""


def stand_in(error: Exception) -> Exception:
    """An error that is safe to show to Prefect. Raise it `from None`."""
    message = redact(str(error))
    if type(error).__module__ == errors.__name__:
        safe = type(error)(message)
    else:
        safe = RunError(f"{type(error).__name__}: {message}")
    vars(safe)["stands_for"] = error
    return safe


def original(error: BaseException) -> BaseException:
    """What `error` is the stand-in for, or else itself."""
    return vars(error).get("stands_for", error)


@contextmanager
def standing_in(run_log: logging.Logger | logging.LoggerAdapter) -> Iterator[None]:
    """Let only stand-ins out. An unexpected error leaves its traceback in `run_log`."""
    try:
        yield
    except Exception as error:
        safe = stand_in(error)
        if isinstance(safe, RunError) and not is_passing(error):
            run_log.error("%s", redact("".join(traceback.format_exception(error))))
        raise safe from None

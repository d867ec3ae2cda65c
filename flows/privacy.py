"""Keep credentials from Prefect, which stores parameters and errors in clear."""

from __future__ import annotations

import json
import os
import re
from typing import TypeVar

from latent_stream import errors
from latent_stream.errors import InputError
from latent_stream.storage.redaction import redact, show_error

Text = TypeVar("Text", str, list[str], str | list[str])
"""One parameter, or a list of paths."""
_VARIABLE = "LATENT_STREAM_CONCEALED"
_MARK = re.compile(r" \[concealed \d+\]$")


def conceal(text: Text) -> Text:
    """`text` as a flow parameter, with any credential in its URLs left in the environment.

    This process and those that it starts get the whole text back from `reveal`.
    """
    if isinstance(text, list):
        return list(map(conceal, text))
    if (shown := redact(text)) == text:
        return text
    kept = _concealed()
    shown = f"{shown} [concealed {len(kept) + 1}]"
    os.environ[_VARIABLE] = json.dumps({**kept, shown: text})
    return shown


def reveal(text: Text) -> Text:
    """The inverse of `conceal`."""
    if isinstance(text, list):
        return list(map(reveal, text))
    if not _MARK.search(text):
        return text
    if text not in (kept := _concealed()):
        raise InputError(
            f"Only the command that made the parameter '{text}' holds its credentials. "
            "Run that command again, or put the URL in the config file."
        )
    return kept[text]


def _concealed() -> dict[str, str]:
    """The whole text of each concealed parameter, by the text that Prefect sees."""
    return json.loads(os.environ.get(_VARIABLE, "{}"))


class RunError(RuntimeError):
    """The stand-in for another library's error, which may hold URLs or request headers."""


class _Unsaved:
    """Holds an error but pickles as None, because Prefect saves every failed run's error."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def stand_in(error: Exception) -> Exception:
    """An error with the same message but no credentials, which Prefect may store.

    Raise it outside the `except` block, or Python attaches the real error as its context.
    """
    message = show_error(error)
    if type(error).__module__ == errors.__name__:
        safe = type(error)(message)
    else:
        safe = RunError(f"{type(error).__name__}: {message}")
    vars(safe)["stands_for"] = _Unsaved(error)
    return safe


def original(error: BaseException) -> BaseException:
    """The real error behind a stand-in. Any other error is returned as it is."""
    link = vars(error).get("stands_for")
    return link.error if link else error

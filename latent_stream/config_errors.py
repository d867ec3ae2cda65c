"""Turn pydantic's account of a faulty config into a message in the user's terms."""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from latent_stream.config import Config, Section, Step

_STEP_ADVICE = 'write each step as a table, such as { step = "snv" }'
_SIZE_ADVICE = 'give a size such as "2GiB" or "500MB"'
_REASONS = {
    "model_type": "this is a table of keys, not a value",
    "model_attributes_type": _STEP_ADVICE,
    "union_tag_not_found": _STEP_ADVICE,
    "byte_size": _SIZE_ADVICE,
    "byte_size_unit": _SIZE_ADVICE,
    "string_too_short": "it is empty",
}
"""What to say in place of pydantic's own message, by its type of error."""
_MAX_ERRORS, _MAX_CHARACTERS = 10, 200
"""How many errors a message lists, and how much of each key or value it quotes."""


def explain(error: ValidationError) -> str:
    """A sentence for each of the first few errors, which names its key."""
    reasons = [_explain_one(details) for details in error.errors()[:_MAX_ERRORS]]
    if more := error.error_count() - len(reasons):
        reasons.append(f"There are {more:,} more errors.")
    return " ".join(reasons)


def _explain_one(error: ErrorDetails) -> str:
    key = _dotted(error["loc"])
    if error["type"] == "extra_forbidden":
        return f"Unknown config key '{key}'. {_suggestion(error['loc'])}"
    reason = _REASONS.get(error["type"], error["msg"].removeprefix("Value error, "))
    value = error["input"]
    may_quote = isinstance(value, str | int | float) and "://" not in str(value)  # no credentials
    given = f" = {value!r}"[:_MAX_CHARACTERS] if may_quote else ""
    return f"Config {key}{given}: {reason}." if key else f"Config: {reason}."


def _dotted(path: tuple[int | str, ...]) -> str:
    return ".".join(map(str, path))[:_MAX_CHARACTERS]


def _suggestion(path: tuple[int | str, ...]) -> str:
    """For an unknown key: the same key in another section, or else the most similar one."""
    if len(path) > 2:  # pydantic puts the step's name before the key
        step = next(
            cls
            for cls in _sections_in(Step)
            if path[-2] in get_args(cls.model_fields["step"].annotation)
        )
        names = (field.alias or name for name, field in step.model_fields.items())
        return f"This step takes: {', '.join(names)}."
    keys = [
        f"{name}.{key}"
        for name, field in Config.model_fields.items()
        for section in _sections_in(field.annotation)
        for key in section.model_fields
    ]
    elsewhere = [key for key in keys if key.endswith(f".{path[-1]}")]
    candidates = keys if len(path) == 2 else list(Config.model_fields)
    nearest = elsewhere or difflib.get_close_matches(_dotted(path), candidates, n=1, cutoff=0)
    return f"Did you mean '{nearest[0]}'?"


def _sections_in(annotation: Any) -> Iterator[type[Section]]:
    """The config classes in a type such as `Y | None`."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for member in get_args(annotation):
        yield from _sections_in(member)

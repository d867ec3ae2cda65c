"""The base class of the sections, and the kinds of value that several of them take."""

from __future__ import annotations

from datetime import timedelta
from numbers import Integral
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
)

Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
"""A list of names, or one name alone."""
Place = Annotated[str, Field(min_length=1)]
"""A path or a URL."""


def _check_places(given: Any) -> Any:
    places = given if isinstance(given, list) else [given]
    if not all(isinstance(place, str) for place in places):
        raise ValueError("give a path, glob or URL as text, or a list of those")
    if not places or not all(places):
        raise ValueError("it is empty")
    return given


Places = Annotated[str | list[str], BeforeValidator(_check_places)]
"""An input: a path, glob or URL, or a list of those."""


def count_or_duration(given: Any) -> int | str:
    """A number of steps in time, or a duration as text."""
    if isinstance(given, timedelta):
        return f"{given.total_seconds():f}s"
    if isinstance(given, str) or getattr(getattr(given, "dtype", None), "kind", "") == "m":
        return str(given)
    if isinstance(given, Integral) and not isinstance(given, bool) and 0 <= int(given) < 2**31:
        return int(given)
    raise ValueError('give a whole number from 0, or a duration such as "3 months" or "2h"')


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

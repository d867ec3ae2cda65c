"""What the user may say about their files, and what an import says back."""

from __future__ import annotations

import zoneinfo
from dataclasses import asdict, dataclass, field
from typing import Any

from latent_stream.errors import InputError

_CHOICES = {"decimal": [".", ","], "date_order": ["dmy", "mdy", "ymd"], "ragged": ["pad", "skip"]}


@dataclass(frozen=True)
class Options:
    """The command's options, under the same names."""

    index: tuple[str, ...] = ()
    y: tuple[str, ...] = ()
    label: tuple[str, ...] = ()
    feature: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()
    rename: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    transpose: bool = False
    long: tuple[str, ...] = ()
    sheet: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    header_line: int | None = None
    first_line: int | None = None
    last_line: int | None = None
    ragged: str | None = None
    date_order: str | None = None
    date_format: str | None = None
    timezone: str | None = None
    sample_dim: str | None = None
    footer_lines: int | None = None
    """How many lines at the end of a text file are no samples. Only `import.toml` gives it."""
    spellings: tuple[str, ...] = ()
    """A model's names for the features, which are stored in place of the file's. Not an option."""

    @property
    def named_columns(self) -> tuple[str, ...]:
        return self.index + self.y + self.label + self.feature + self.drop


@dataclass(frozen=True)
class Summary:
    """What an import wrote.

    `variables` hold features, and `responses` and `classes` are the numeric and text `y` columns.
    `counts` go into the store's root attribute. `notes` tell of every choice made for the user.
    """

    sample_dim: str
    counts: dict[str, int]
    variables: tuple[str, ...]
    responses: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    is_image: bool = False
    """Whether the samples are pixels, of which `sample_dim` counts the rows."""
    columns: dict[str, list[str]] = field(default_factory=dict)
    """For each array that holds columns of a table, their keys in its header."""


def checked_options(given: dict[str, Any]) -> Options:
    """Those that can be repeated are given as a string or a sequence."""
    for name, default in asdict(Options()).items():
        if default == ():
            value = given.get(name) or ()
            given[name] = (value,) if isinstance(value, str) else tuple(map(str, value))
    options = Options(**given)
    for name, allowed in _CHOICES.items():
        if given.get(name) not in (None, *allowed):
            raise InputError(f"{flag(name)} takes one of {listed(allowed)}, not {given[name]!r}.")
    if len(options.long) not in (0, 2) or (options.long and options.transpose):
        raise InputError("--long takes two columns, and does not go with --transpose.")
    lines = (options.first_line, options.last_line)
    if (options.header_line or 0) < 0 or any(line is not None and line < 1 for line in lines):
        raise InputError("Lines count from 1. Correct --header-line, --first-line or --last-line.")
    if (options.footer_lines or 0) < 0:
        raise InputError(f"footer_lines must be 0 or more, not {options.footer_lines}.")
    try:
        "".encode(options.encoding or "utf-8")
    except LookupError:
        raise InputError(f"--encoding {options.encoding!r} is unknown. Try cp1252.") from None
    try:
        zoneinfo.ZoneInfo(options.timezone or "UTC")
    except (LookupError, ValueError, OSError):
        raise InputError(
            f"--timezone {options.timezone!r} is unknown. Give a name such as Europe/Berlin."
        ) from None
    return options


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def listed(items: list[str], limit: int = 6) -> str:
    """The first few items, quoted, for a message."""
    more = f" and {len(items) - limit} more" if len(items) > limit else ""
    return ", ".join(map(_quoted, items[:limit])) + more


def _quoted(item: str, length: int = 80) -> str:
    return repr(item) if len(item) <= length else f"{item[:length]!r}..."

"""The file `import.toml`, which gives the options of `import` to the tables in its folder."""

from __future__ import annotations

import os
import tomllib
from dataclasses import asdict, dataclass, field
from typing import Any

from latent_stream.errors import InputError
from latent_stream.io.tables.folder import OPTION_FILE
from latent_stream.io.tables.formats import Tables
from latent_stream.io.tables.options import Options, checked_options, listed

_OF_THE_JOB = ("y", "sheet", "sample_dim", "spellings", "last_line", "transpose")
"""Options that the job's own settings give, or that fit one file and not a whole folder."""
_DEFAULTS = {k: v for k, v in asdict(Options()).items() if k not in _OF_THE_JOB}


@dataclass(frozen=True)
class FolderOptions:
    options: Options = field(default_factory=Options)
    overlaps: str | None = None
    """Whether to "merge" or to "keep" the rows that several files have for one time."""


def option_file(tables: Tables) -> str | None:
    """Where the file would be: in the folder that was named, or in which a glob or list begins."""
    if not tables.files[0].is_local:
        return None
    place = tables.series or tables.files[0].url
    while not os.path.isdir(place):
        place = os.path.dirname(place)
    return os.path.join(place, OPTION_FILE)


def read_option_file(path: str | None) -> FolderOptions:
    if path is None or not os.path.isfile(path):
        return FolderOptions()
    try:
        with open(path, encoding="utf-8-sig") as stream:
            given = tomllib.loads(stream.read())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as TOML in UTF-8: {error}.") from None
    try:
        if (overlaps := given.pop("overlaps", None)) not in (None, "merge", "keep"):
            raise InputError(f"overlaps takes 'merge' or 'keep', not {overlaps!r}.")
        options = dict(_entry(key.replace("-", "_"), value) for key, value in given.items())
        return FolderOptions(checked_options(options), overlaps)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _entry(name: str, value: Any) -> tuple[str, Any]:
    if name not in _DEFAULTS:
        raise InputError(f"{name!r} is none of {listed([*_DEFAULTS, 'overlaps'], 20)}.")
    if _DEFAULTS[name] == ():
        return name, value if isinstance(value, list) else [value]
    kind, example = (int, "a whole number") if "_line" in name else (str, "text in quotes")
    if type(value) is not kind:
        raise InputError(f"{name} takes {example}, not {value!r}.")
    return name, value

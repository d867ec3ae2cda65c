"""From a TOML file and `--set` overrides to a checked `Config`, and back to plain values."""

from __future__ import annotations

import copy
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from latent_stream.config import Config
from latent_stream.config_errors import explain
from latent_stream.errors import InputError
from latent_stream.input_limits import CONFIG_BYTES, NESTING, check_nesting
from latent_stream.storage.location import Location

_PATHS = (
    ("x", "store"),
    ("y", "store"),
    ("output", "store"),
    ("apply", "input"),
    ("apply", "output"),
    ("apply", "y"),
    *((side, key, "store") for side in "xy" for key in ("mask", "area_weights")),
)
"""The tables and the key of each setting that is a path or a URL."""
_TEXT_KEYS = {
    *(".".join(path) for path in _PATHS),
    *("x.variables", "y.variables", "x.sample_dims", "x.sample_weights", "x.area_weights"),
    *("y.area_weights", "x.mask", "y.mask"),
    "validation.folds.by",
}
"""The keys whose `--set` value stays text, even if it looks like a number or a date."""
_KEY_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"\.(?:[ \t]*+{_KEY_PART}[ \t]*+\.){{{NESTING.maximum}}}")
"""Matches a dotted TOML key that is nested deeper than the limit."""
_BEFORE_THE_KEY = {"savgol": {"split": False}, "climatology": {"bounds": False}}
ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config | None


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """Read a job from a TOML file or a mapping, then apply overrides such as "x.scale=std".

    Paths in a file are relative to it; all others are relative to the working directory.
    """
    if isinstance(source, Config):
        values = source.model_dump(exclude_none=True)
    elif source is None or isinstance(source, Mapping):
        check_nesting(source or {}, "The config")
        values = copy.deepcopy(dict(source or {}))
    else:
        values = _read(Path(source))
    for override in overrides:
        _apply_override(values, override)
    check_nesting(values, "The config")
    _make_paths_absolute(values, Path.cwd())
    return check_config(values)


def check_config(values: Mapping[str, Any]) -> Config:
    """Turn plain values into a `Config`, or say what is wrong with them."""
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise InputError(explain(error)) from None


def stored_config(values: Mapping[str, Any]) -> Config:
    """The config in a result's header. A step that lacks a later key works as it did before it."""
    values = copy.deepcopy(dict(values))
    for side in ("x", "y"):
        for step in values.get(side, {}).get("preprocess", []):
            step |= _BEFORE_THE_KEY.get(step["step"], {}) | step
    return check_config(values)


def public_values(config: Config) -> dict[str, Any]:
    """The config as JSON values, with any credential taken out of its URLs."""
    values = config.model_dump(exclude_none=True)
    for table, key in _settings_at(values, (*_PATHS, ("compute", "scheduler"))):
        table[key] = _for_each_path(_public_path, table[key])
    return plain_values(values)


def _settings_at(values: Any, paths: Sequence[Sequence[str]]) -> Iterator[tuple[Any, str]]:
    """The table and the key of each of these settings that is present."""
    for *parents, key in paths:
        table = values
        for parent in parents:
            table = table.get(parent) if isinstance(table, dict) else None
        if isinstance(table, dict) and key in table:
            yield table, key


def _public_path(path: Any) -> str:
    return str(Location.parse(path)) if "://" in path else path


def _for_each_path(change: Callable[[Any], str], value: Any) -> Any:
    """A path or a list of paths, changed. Anything else is left for the checks to refuse."""
    if isinstance(value, list | tuple):
        return [_for_each_path(change, item) for item in value]
    return change(value) if isinstance(value, str | os.PathLike) else value


def plain_values(value: Any) -> Any:
    """Convert any value to what JSON can hold. A value with no JSON form becomes text."""
    if isinstance(value, slice):
        value = {"from": value.start, "to": value.stop}
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, dict):
        return {str(key): plain_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_values(item) for item in value]
    if getattr(getattr(value, "dtype", None), "kind", "M") != "M":  # NumPy, but not a date
        return plain_values(value.tolist())
    return value if isinstance(value, str | int | float | None) else str(value)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(CONFIG_BYTES.maximum + 1)
        CONFIG_BYTES.check(len(content), path)
        values = _parse(content.decode("utf-8-sig"), path)
    except InputError:
        raise
    except IsADirectoryError:
        raise InputError(
            f"{path} is a folder, not a config file. To fit a store, use --set x.store={path}"
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    _make_paths_absolute(values, path.absolute().parent)
    return values


def _parse(text: str, what: object) -> dict[str, Any]:
    if _DEEP_KEY.search(text):  # tomllib's memory grows with the square of a dotted key's length
        raise NESTING.error(what)
    try:
        values = tomllib.loads(text)
    except RecursionError:
        raise NESTING.error(what) from None
    check_nesting(values, what)
    return values


def _make_paths_absolute(values: dict[str, Any], folder: Path) -> None:
    def absolute(path: Any) -> str:
        text = os.path.expanduser(path)
        return text if "://" in text or not text else os.path.normpath(folder / text)

    for table, key in _settings_at(values, _PATHS):
        table[key] = _for_each_path(absolute, table[key])


def _apply_override(values: dict[str, Any], override: str) -> None:
    name, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, such as model.n_components=5, not '{name}'.")
    *parents, key = name.split(".")
    for parent in parents:
        values = values.setdefault(parent, {})
        if not isinstance(values, dict):
            raise InputError(f"Cannot set {name}: '{parent}' is a value, not a table.")
    values[key] = _parse_value(text, name in _TEXT_KEYS)


def _parse_value(text: str, is_text: bool, depth: int = 0) -> Any:
    """Read a `--set` value as TOML, or else as plain words whose quotes the shell has removed."""
    NESTING.check(depth, "A --set value")
    with suppress(tomllib.TOMLDecodeError):
        value = _parse(f"value = {text}", "A --set value")["value"]
        items = value if isinstance(value, list) else [value]
        if not is_text or all(isinstance(item, str | dict) for item in items):
            return value
    if text.startswith("[") and text.endswith("]"):
        return [_parse_value(item.strip(), is_text, depth + 1) for item in text[1:-1].split(",")]
    return text

"""Finding positions by label: `select`, and pairing one set of labels with another."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.errors import InputError

_FIELDS = ("year", "month", "day", "hour", "minute", "second", "microsecond")
_MATCH_DEPTH = {"year": 1, "month": 2, "day": 3, "exact": len(_FIELDS)}


def is_time(labels: xr.Variable | np.ndarray) -> bool:
    if labels.dtype.kind != "O" or not labels.size:
        return labels.dtype.kind == "M"
    return hasattr(np.asarray(labels[(0,) * labels.ndim]).item(), "calendar")


def with_plain_text(variable: xr.Variable) -> xr.Variable:
    """Bytes and NumPy's variable-width text as Python strings, which compare with all others."""
    if variable.dtype.kind not in "ST":
        return variable
    values = variable.values
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8", "backslashreplace")
    return xr.Variable(variable.dims, np.asarray(values).astype(object), variable.attrs)


def calendar(times: np.ndarray) -> str:
    name = "standard" if times.dtype.kind == "M" else times.flat[0].calendar
    return "standard" if name == "proleptic_gregorian" else name


def time_field(times: np.ndarray, name: str) -> np.ndarray:
    """A part of each date, such as "month" or "season"."""
    return getattr(xr.DataArray(times).dt, name).values


def days_since_1970(times: np.ndarray) -> np.ndarray:
    if times.dtype.kind == "M":
        return (times - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    epoch = times.flat[0].replace(**dict(zip(_FIELDS, (1970, 1, 1, 0, 0, 0, 0), strict=True)))
    return (times - epoch).astype("m8[us]") / np.timedelta64(1, "D")


def show(label: Any) -> str:
    """One label as a person would write it."""
    label = np.asarray(label)[()]
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, unit="auto"))
    return str(label)


def pair(
    wanted: np.ndarray, offered: np.ndarray, what: str, match: str = "exact"
) -> np.ndarray | range:
    """For each wanted label its position among the offered, or −1."""
    wanted_keys, offered_keys = _comparable(wanted, offered, what, match)
    index = pd.Index(offered_keys)
    if match == "exact" and index.equals(pd.Index(wanted_keys)):
        return range(len(wanted))
    named = ~pd.isna(offered)
    repeated = index.duplicated(keep=False) & named
    ambiguous = repeated & index.isin(wanted_keys)
    if ambiguous.any():
        same = (
            "is there" if match == "exact" else f"shares its {match} with another, so it is there"
        )
        raise InputError(
            f"Cannot pair {what}: the label {show(offered[ambiguous.argmax()])} {same} "
            "more than once. Make the labels unique."
        )
    single = named & ~repeated
    return np.append(np.flatnonzero(single), -1)[index[single].get_indexer(wanted_keys)]


def _comparable(
    a: np.ndarray, b: np.ndarray, what: str, match: str = "exact"
) -> tuple[np.ndarray, np.ndarray]:
    """Both sets of labels in a form where equal labels compare equal."""
    if is_time(a) and is_time(b):
        if match in ("exact", "day") and calendar(a) != calendar(b):
            raise InputError(
                f"Cannot pair {what}: the calendars differ ({calendar(a)} and {calendar(b)}). "
                "Convert one, or for y set y.match to month or year."
            )
        if match == "exact" and a.dtype.kind == b.dtype.kind == "M":
            common = np.promote_types(a.dtype, b.dtype)
            return a.astype(common), b.astype(common)
        return _time_keys(a, match), _time_keys(b, match)
    kinds = ["dates" if is_time(v) else _KINDS.get(v.dtype.kind, "text") for v in (a, b)]
    if kinds[0] != kinds[1]:
        raise InputError(f"Cannot pair {what}: one side has {kinds[0]} and the other {kinds[1]}.")
    if kinds[0] == "text":
        return a.astype(str), b.astype(str)
    if a.dtype.kind == b.dtype.kind == "f" and a.dtype != b.dtype:
        return a.astype("f4"), b.astype("f4")
    return a, _snapped(b, a) if b.dtype.kind == "f" else b


def _snapped(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Values within a millionth of a step of a label become that label, as 0.1 * 3 does 0.3."""
    if np.array_equal(values, labels):
        return values
    own, targets = (np.unique(side[np.isfinite(side)]) for side in (values, labels))
    steps = np.concatenate([np.diff(own), np.diff(targets.astype(float))])
    if not (steps.size and targets.size):
        return values
    index = pd.Index(targets.astype(float))
    nearest = index.get_indexer(values, "nearest", tolerance=1e-6 * steps.min())
    return np.where(nearest < 0, values, targets[nearest])


_KINDS = dict.fromkeys("biuf", "numbers") | {"m": "durations"}


def _time_keys(times: np.ndarray, match: str) -> np.ndarray:
    keys = np.zeros(times.shape, np.int64)
    for name, base in zip(
        _FIELDS[: _MATCH_DEPTH[match]], (1, 13, 32, 24, 60, 60, 10**6), strict=False
    ):
        keys = keys * base + np.nan_to_num(time_field(times, name)).astype(np.int64)
    return keys


def select(labels: np.ndarray, choice: Any, dim: str) -> int | range | np.ndarray:
    """The positions that one entry of `select` stands for, in stored order."""
    if isinstance(choice, slice):
        choice = {"from": choice.start, "to": choice.stop}
    several = isinstance(choice, list | tuple | np.ndarray)
    try:
        if isinstance(choice, Mapping):
            found = _between(labels, choice, dim)
        else:
            wanted = list(choice) if several else [choice]
            each = [_between(labels, {"from": one, "to": one}, dim) for one in wanted]
            absent = [one for one, hit in zip(wanted, each, strict=True) if not hit.any()]
            choice = absent[0] if absent else choice
            found = np.any(each, axis=0) & (not absent)
    except (TypeError, ValueError, KeyError) as error:
        if isinstance(error, InputError):
            raise
        found = np.zeros(0, bool)
    positions = np.flatnonzero(found)
    if not positions.size:
        raise InputError(
            f"select.{dim} = {choice!r} matches no label. "
            f"'{dim}' runs from {show(labels[0])} to {show(labels[-1])}."
        )
    if positions.size == 1 and not several and not isinstance(choice, Mapping):
        return int(positions[0])
    return as_range(positions)


def as_range(positions: np.ndarray | range) -> np.ndarray | range:
    """A range where the positions are consecutive."""
    if isinstance(positions, range) or not len(positions):
        return positions
    if positions[0] >= 0 and (np.diff(positions) == 1).all():
        return range(int(positions[0]), int(positions[-1]) + 1)
    return positions


def _between(labels: np.ndarray, ends: Mapping[str, Any], dim: str) -> np.ndarray:
    if not ends or set(ends) - {"from", "to"}:
        raise InputError(f"select.{dim} takes the keys 'from' and 'to', not {list(ends)}.")
    low, high = ends.get("from"), ends.get("to")
    if is_time(labels):
        return _between_dates(labels, low, high)
    if labels.dtype.kind not in "biufm":
        return _between_names(labels.astype(str), low, high)
    low, high = (None if end is None else _like(labels, end) for end in (low, high))
    if low is not None and high is not None:
        low, high = sorted((low, high))
    found = np.ones(len(labels), bool) if low is None else labels >= low
    return found if high is None else found & (labels <= high)


def _like(labels: np.ndarray, value: Any) -> Any:
    """A number or duration from the config, as the labels would hold it."""
    if labels.dtype.kind == "f":
        return _snapped(np.array([value], labels.dtype), labels)[0]
    return pd.Timedelta(value) if labels.dtype.kind == "m" else value


def _between_names(labels: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """Names have no order but the stored one."""
    if low == high:
        return labels == str(low)
    names, place = labels.tolist(), np.arange(len(labels))
    first = 0 if low is None else names.index(str(low))
    last = len(names) if high is None else names.index(str(high))
    return (place >= min(first, last)) & (place <= max(first, last))


def _between_dates(labels: np.ndarray, low: Any, high: Any) -> np.ndarray:
    """A partial date such as "2001-03" covers its whole period, as in xarray."""
    ends = [
        None if end is None else end.isoformat() if isinstance(end, datetime.date) else show(end)
        for end in (low, high)
    ]
    dated = np.flatnonzero(~pd.isna(labels))
    order = dated[np.argsort(labels[dated], kind="stable")]
    index = xr.IndexVariable("time", labels[order]).to_index()
    found = np.zeros(len(labels), bool)
    found[order[index.slice_indexer(*ends)]] = True
    if not found.any() and None not in ends:
        found[order[index.slice_indexer(*ends[::-1])]] = True
    return found


def among(labels: np.ndarray, others: np.ndarray, what: str) -> np.ndarray:
    """Which labels are also among the others."""
    keys, other_keys = _comparable(labels, others, what)
    if np.array_equal(keys, other_keys[: len(keys)]):
        return np.ones(len(keys), bool)
    return pd.Index(keys).isin(other_keys)


def common_start(a: np.ndarray, b: np.ndarray) -> int:
    """For how many positions two runs of labels are the same."""
    size = min(len(a), len(b))
    first, second = _comparable(a[:size], b[:size], "the samples")
    return int(np.argmin(np.append(first == second, False)))

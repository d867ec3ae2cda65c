"""Finding the positions of the labels that an entry of `select` or `exclude` asks for."""

from __future__ import annotations

import datetime
import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.coords.headroom import reserve
from latent_stream.coords.labels import (
    POSITION_BYTES,
    SNAPPING_BYTES,
    as_range,
    is_time,
    show,
    snapped,
    text_keys,
    time_field,
)
from latent_stream.coords.segments import SEGMENT, Values, loaded, mapped
from latent_stream.coords.spacing import is_monotonic, rounding
from latent_stream.errors import InputError

_SEVERAL = (list, tuple, np.ndarray)


def select_labels(
    labels: Values, choice: Any, key: str, *, is_circle: bool = False
) -> int | range | np.ndarray:
    """The positions that the entry `key` of `select` stands for, in stored order.

    A single label that occurs once gives an integer, which drops the dimension. On a circle of
    longitudes, ranges that cross the seam of the axis come side by side.
    """
    found = matching(labels, choice, key, is_circle=is_circle)
    count, first = int(np.count_nonzero(found)), int(found.argmax())
    has_ranges = any(isinstance(entry, Mapping) for entry in _entries(choice))
    if count == 1 and not has_ranges and not isinstance(choice, _SEVERAL):
        return first
    if np.count_nonzero(found[first : first + count]) == count:
        return range(first, first + count)
    reserve(count * POSITION_BYTES)
    positions = np.flatnonzero(found)
    if not (is_circle and has_ranges):
        return positions
    degrees = np.asarray(labels)
    once = np.unique(degrees[positions] % 360, return_index=True)[1]  # 0 and 360 are one meridian
    return as_range(without_seam(degrees, positions[np.sort(once)]))


def without_seam(longitudes: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Positions on an axis of longitudes, in its direction, from the far side of the widest gap."""
    positions = np.sort(positions)
    if not is_monotonic(longitudes):
        return positions
    steps = np.abs(np.diff(longitudes[positions].astype(np.float64)))
    return np.roll(positions, -np.argmax(np.r_[360.001 - steps.sum(), steps]))


def matching(labels: Values, choice: Any, key: str, *, is_circle: bool = False) -> np.ndarray:
    """Which labels the setting `key` asks for. Each label and range in it must match some."""
    entries = _entries(choice)
    names = [e for e in entries if not isinstance(e, Mapping)] if _is_text(labels) else []
    others = [e for e in entries if isinstance(e, Mapping) or not names]
    found, absent = _named(labels, names) if names else (np.zeros(len(labels), bool), [])
    labels = loaded(labels) if len(others) > 1 else labels
    for entry in others:
        ends = entry if isinstance(entry, Mapping) else {"from": entry, "to": entry}
        try:
            hit = _between(labels, ends, key, is_circle=is_circle)
        except (TypeError, ValueError, KeyError) as error:
            if isinstance(error, InputError):
                raise
            hit = np.zeros(len(labels), bool)
        found |= hit
        absent += [] if hit.any() else [entry]
    if absent or not entries:
        span = f"runs from {show(labels[0])} to {show(labels[-1])}" if len(labels) else "is empty"
        raise InputError(
            f"{key} = {absent[0] if absent else choice!r} matches no label. "
            f"'{key.partition('.')[2]}' {span}."
        )
    return found


def _entries(choice: Any) -> list[Any]:
    """The labels and ranges in a setting. A slice is a range."""
    entries = list(choice) if isinstance(choice, _SEVERAL) else [choice]
    return [{"from": e.start, "to": e.stop} if isinstance(e, slice) else e for e in entries]


def _named(labels: Values, wanted: list[Any]) -> tuple[np.ndarray, list[Any]]:
    """Which texts are among the wanted, and the wanted that are absent."""
    keys, own = mapped(text_keys, labels), text_keys(np.fromiter(wanted, object))
    found = mapped(lambda part: pd.Index(part).isin(own), keys)
    return found, [wanted[i] for i in np.flatnonzero(~np.isin(own, keys[found]))]


def _is_text(labels: Values) -> bool:
    return labels.dtype.kind not in "biufm" and not is_time(labels)


def _between(labels: Values, ends: Mapping[str, Any], key: str, *, is_circle: bool) -> np.ndarray:
    """Which labels lie between `from` and `to`, in either order and with both included."""
    if "months" in ends and is_time(labels):
        rest = {name: end for name, end in ends.items() if name != "months"}
        found = in_months(labels, checked_months(ends["months"], key))
        return found & _between(labels, rest, key, is_circle=False) if rest else found
    if not ends or set(ends) - {"from", "to"}:
        raise InputError(
            f"{key} takes the keys 'from' and 'to', and for dates 'months', not {list(ends)}."
        )
    low, high = ends.get("from"), ends.get("to")
    if is_time(labels):
        return _between_dates(labels, low, high)
    if _is_text(labels):
        return _between_names(labels, low, high)
    if is_circle:
        return _between_meridians(loaded(labels), low, high, key)
    labels = loaded(labels) if labels.dtype.kind == "f" else labels
    low, high = (None if end is None else _like(labels, end) for end in (low, high))
    if low is not None and high is not None:
        low, high = sorted((low, high))

    def inside(part: np.ndarray) -> np.ndarray:
        found = np.ones(len(part), bool) if low is None else part >= low
        return found if high is None else found & (part <= high)

    return mapped(inside, labels)


def checked_months(given: Any, key: str) -> frozenset[int]:
    """The `months` in an entry of the setting `key`."""
    months = list(given) if isinstance(given, (*_SEVERAL, range, set)) else [given]
    if not months or not all(isinstance(m, int | np.integer) and 1 <= m <= 12 for m in months):
        raise InputError(f"{key}.months takes numbers from 1 to 12, such as [12, 1, 2].")
    return frozenset(map(int, months))


def in_months(dates: Values, months: Collection[int]) -> np.ndarray:
    return mapped(lambda part: np.isin(time_field(part, "month"), list(months)), dates)


def _like(labels: Values, value: Any) -> Any:
    """A number or duration from the config, as the labels would hold it."""
    if labels.dtype.kind == "f":
        labels = np.asarray(labels)
        own = snapped(np.array([value], labels.dtype), labels)[0]
        if len(labels) > SEGMENT:
            return own
        near = labels[np.abs(labels - own) <= rounding(labels)]
        return near[0] if near.size else own
    return pd.Timedelta(value) if labels.dtype.kind == "m" else value


def _between_meridians(labels: np.ndarray, low: Any, high: Any, key: str) -> np.ndarray:
    """Which longitudes lie eastwards of `low` up to `high`, modulo 360."""
    reserve(labels.size * SNAPPING_BYTES)
    east, slack = labels.astype(np.float64), rounding(labels) + 1e-9
    if low is None or high is None:
        end, west, last = float(high if low is None else low), np.nanmin(east), np.nanmax(east)
        if not west - slack <= end <= last + slack and 0 < (end - west) % 360 < last - west:
            raise InputError(
                f"{key} has one end, {end:g}, and the longitudes run from {west:g} to {last:g}, "
                "so it is not clear where the range stops. Give both 'from' and 'to'."
            )
        return east <= end + slack if low is None else east >= end - slack
    span = float(high) - float(low)
    if not span and (same := np.abs(east - low) <= slack).any():
        return same
    span = 360 if abs(span) >= 360 else span % 360
    return (east - low + slack) % 360 <= span + 2 * slack


def _between_names(labels: Values, low: Any, high: Any) -> np.ndarray:
    """Which labels are stored between two names. Names have no other order."""

    def places(name: Any) -> np.ndarray:
        return mapped(lambda part: np.array([str(label) == str(name) for label in part]), labels)

    def first(name: Any) -> int:
        if not (same := places(name)).any():
            raise KeyError(name)
        return int(same.argmax())

    if low == high:
        return places(low)
    ends = 0 if low is None else first(low), len(labels) if high is None else first(high)
    found = np.zeros(len(labels), bool)
    found[min(ends) : max(ends) + 1] = True
    return found


def _between_dates(labels: Values, low: Any, high: Any) -> np.ndarray:
    """A partial date such as "2001-03" covers its whole period, as in xarray."""
    ends = [
        None if end is None else end.isoformat() if isinstance(end, datetime.date) else show(end)
        for end in (low, high)
    ]
    found = mapped(partial(_in_period, ends=ends), labels)
    if not found.any() and None not in ends:
        return mapped(partial(_in_period, ends=ends[::-1]), labels)
    return found


def dates_within(dates: np.ndarray, start: str | None, end: str | None) -> np.ndarray:
    """Which dates lie in a period whose ends may be partial dates. There may be none."""
    try:
        return _in_period(dates, [start, end])
    except KeyError:
        return np.zeros(len(dates), bool)
    except (TypeError, ValueError):
        raise InputError(f"The calendar has no period from {start} to {end}.") from None


def _in_period(labels: np.ndarray, ends: list[str | None]) -> np.ndarray:
    """Which dates lie between the ends. The index that reads partial dates must be sorted."""
    dated = np.flatnonzero(~pd.isna(labels))
    order = dated[np.argsort(labels[dated], kind="stable")]
    index = xr.IndexVariable("time", labels[order]).to_index()
    if labels.dtype.kind == "O" and ends[0] != ends[1] and dated.size:
        ends = [_in_calendar(end, labels[dated[0]], is_start=i == 0) for i, end in enumerate(ends)]
    found = np.zeros(len(labels), bool)
    found[order[index.slice_indexer(*ends)]] = True
    return found


def _in_calendar(end: str | None, date: Any, *, is_start: bool) -> str | None:
    """An end of a range that the calendar of `date` lacks, such as 31 December of 360 days, as the
    nearest date inside the range."""
    parts = re.match(r"(\d{4})-(\d\d)-(29|30|31)", end or "")
    if parts is None:
        return end
    first = date.replace(year=int(parts[1]), month=int(parts[2]), day=1)
    if int(parts[3]) <= first.daysinmonth:
        return end
    return (first + datetime.timedelta(first.daysinmonth * is_start)).strftime("%Y-%m")

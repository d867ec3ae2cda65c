"""Labels of any type (numbers, text and dates), and pairing one sequence of them with another."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.coords.headroom import reserve
from latent_stream.coords.segments import (
    SEGMENT,
    Values,
    lazily,
    loaded,
    mapped,
    read_step,
    segments,
)
from latent_stream.errors import InputError

_FIELDS = ("year", "month", "day", "hour", "minute", "second", "microsecond")
_FIELD_BASES = (1, 13, 32, 24, 60, 60, 10**6)
"""For packing a date into one integer: each is above the largest value of its field."""
_MATCH_DEPTH = {"year": 1, "month": 2, "day": 3, "hour": 4, "exact": len(_FIELDS)}
"""How many of the fields must agree under each setting of `y.match`."""
_KINDS = dict.fromkeys("biuf", "numbers") | {"m": "durations"}
_HASH_KEYS = ("latent-stream-re", "latent-stream-im")

POSITION_BYTES = 64
"""A bound on the bytes for each position of a dimension that is selected out of order or with
holes. It allows for eight int64 arrays: the positions, and the sorting that finds them and their
chunks."""
SNAPPING_BYTES = 80
"""A bound on the bytes for each label while floats are matched to the nearest: ten such arrays."""


def is_time(labels: Values) -> bool:
    """Whether the labels are NumPy's dates or cftime's."""
    if labels.dtype.kind != "O" or not labels.size:
        return labels.dtype.kind == "M"
    return hasattr(np.asarray(labels[(0,) * labels.ndim]).item(), "calendar")


def with_plain_text(variable: xr.Variable) -> xr.Variable:
    """Bytes and NumPy's variable-width text as Python strings, which compare with all others."""
    if variable.dtype.kind not in "ST":
        return variable
    if variable.size > SEGMENT:
        return lazily(_plain_text, variable, object)
    return xr.Variable(variable.dims, _plain_text(variable.values), variable.attrs)


def _plain_text(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8", "backslashreplace")
    return np.asarray(values).astype(object)


def is_long_text(variable: xr.Variable) -> bool:
    """Whether a variable is text that is too long to decode all at once."""
    return variable.size > SEGMENT and variable.dtype.kind in "OSTU" and not is_time(variable)


def text_in_chunks(variable: xr.Variable) -> xr.Variable:
    """Long text as a Dask array of NumPy strings. To write objects, xarray would load them all."""
    text = lazily(_storable_text, variable, np.dtypes.StringDType())
    return text.chunk(dict.fromkeys(variable.dims, -1) | {variable.dims[0]: read_step(variable)})


def _storable_text(values: np.ndarray) -> np.ndarray:
    values = _plain_text(values)
    return np.where(pd.isna(values), "", values).astype(np.dtypes.StringDType())


def calendar(times: Values) -> str:
    """The CF name of the dates' calendar, with "standard" for both Gregorian ones."""
    if times.dtype.kind == "M":
        return "standard"
    name = np.asarray(times[(0,) * times.ndim]).item().calendar
    return "standard" if name == "proleptic_gregorian" else name


def time_field(times: np.ndarray, name: str) -> np.ndarray:
    """A part of each date, such as "month" or "season"."""
    return getattr(xr.DataArray(times).dt, name).values


def days_since_1970(times: np.ndarray) -> np.ndarray:
    """Dates as fractional days, counted in their own calendar."""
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


def pair(wanted: Values, offered: Values, what: str, match: str = "exact") -> np.ndarray | range:
    """For each wanted label, its position among the offered ones, or −1 if it is not there.

    Equal sequences give a range, even if labels repeat. `what` names the two sides in errors, and
    `match` says how closely dates must agree.
    """
    if match == "exact" and _are_same(wanted, offered, what):
        return range(len(wanted))
    reserve(max(len(wanted), len(offered)) * POSITION_BYTES)
    wanted_keys, offered_keys = _comparable(wanted, offered, what, match)
    if match == "exact" and _are_equal(wanted_keys, offered_keys):
        return range(len(wanted))
    order = np.argsort(offered_keys)
    order = order[mapped(pd.notna, offered)[order]]
    offered_keys, order = offered_keys[order], np.append(order, -1)

    def positions(keys: np.ndarray) -> np.ndarray:
        first = np.searchsorted(offered_keys, keys)
        count = np.searchsorted(offered_keys, keys, side="right") - first
        if count.max(initial=0) > 1:
            label = show(offered[order[first[count.argmax()]]])
            why = "" if match == "exact" else f"shares its {match} with another, so it "
            remedy = ", average them with y.resample, or set y.match = { nearest = ... }"
            raise InputError(
                f"Cannot pair {what}: the label {label} {why}is there more than once. "
                f"Make the labels unique{remedy if why else ''}."
            )
        return order[np.where(count, first, -1)]

    return mapped(positions, wanted_keys)


def are_same(a: Values, b: Values) -> bool:
    """Whether two sequences hold equal labels of one type, in one order."""
    if len(a) != len(b) or a.dtype != b.dtype or (is_time(a) and not _same_calendar(a, b)):
        return False
    return _are_same(a, b, "") if len(a) > SEGMENT else _are_equal(np.asarray(a), np.asarray(b))


def _same_calendar(a: Values, b: Values) -> bool:
    return is_time(b) and calendar(a) == calendar(b)


def _are_same(a: Values, b: Values, what: str) -> bool:
    """Whether two long sequences of labels are equal, compared a segment at a time."""
    if len(a) != len(b) or len(a) <= SEGMENT or a.dtype.kind != b.dtype.kind:
        return False
    _comparable(a[:1], b[:1], what)  # refuses calendars that differ
    others, rest = (part for _, part in segments(b)), np.asarray(b[:0])
    for _, part in segments(a):
        while len(rest) < len(part):
            rest = np.concatenate([rest, next(others)])
        if not _are_equal(part, rest[: len(part)]):
            return False
        rest = rest[len(part) :]
    return True


def _are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    if a.dtype.kind == "O":
        return pd.Index(a, object).equals(pd.Index(b, object))
    return np.array_equal(a, b, equal_nan=a.dtype.kind in "fmM")


def _comparable(
    a: Values, b: Values, what: str, match: str = "exact"
) -> tuple[np.ndarray, np.ndarray]:
    """Both sets of labels as numbers, or NumPy's dates, that are equal where the labels are."""
    if is_time(a) and is_time(b):
        if match in ("exact", "hour", "day") and calendar(a) != calendar(b):
            raise InputError(
                f"Cannot pair {what}: the calendars differ ({calendar(a)} and {calendar(b)}). "
                "Convert one, or for y set y.match to month or year."
            )
        if match == "exact" and a.dtype.kind == b.dtype.kind == "M":
            common = np.promote_types(a.dtype, b.dtype)
            return loaded(a).astype(common, copy=False), loaded(b).astype(common, copy=False)
        keys = partial(time_keys, match=match)
        return mapped(keys, a), mapped(keys, b)
    kinds = ["dates" if is_time(v) else _KINDS.get(v.dtype.kind, "text") for v in (a, b)]
    if kinds[0] != kinds[1]:
        raise InputError(f"Cannot pair {what}: one side has {kinds[0]} and the other {kinds[1]}.")
    if kinds[0] == "text":
        return mapped(text_keys, a), mapped(text_keys, b)
    a, b = loaded(a), loaded(b)
    if a.dtype.kind == b.dtype.kind == "f" and a.dtype != b.dtype:
        return a.astype("f4"), b.astype("f4")
    if {a.dtype.kind, b.dtype.kind} == {"i", "u"}:  # NumPy would sort these together as floats
        return a.astype(np.int64), b.astype(np.int64)
    return a, snapped(b, a) if b.dtype.kind == "f" else b


def text_keys(labels: np.ndarray) -> np.ndarray:
    """A sortable key of 16 bytes for each text, however long it is.

    The key is a complex number that holds two SipHash values of 53 bits. Among n = 10⁹ labels, the
    chance that any two share a key is about n²/2¹⁰⁷, which is under 1e-14.
    """
    text = np.array([str(label).encode(errors="surrogatepass") for label in labels], object)
    real, imaginary = (pd.util.hash_array(text, hash_key=k, categorize=False) for k in _HASH_KEYS)
    return (real >> 11) + 1j * (imaginary >> 11)


def snapped(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The values, with those that differ from a label only by rounding replaced by that label.

    So 0.1 * 3 pairs with 0.3. The tolerance is a millionth of the smallest spacing on either side,
    a rule of thumb that cannot confuse two neighbours.
    """
    if np.array_equal(values, labels):
        return values
    reserve(max(len(values), len(labels)) * SNAPPING_BYTES)
    own, targets = (np.unique(side[np.isfinite(side)]) for side in (values, labels))
    steps = np.concatenate([np.diff(own), np.diff(targets.astype(float))])
    if not (steps.size and targets.size):
        return values
    index = pd.Index(targets.astype(float))
    nearest = index.get_indexer(values, "nearest", tolerance=1e-6 * steps.min())
    return np.where(nearest < 0, values, targets[nearest])


def time_keys(times: np.ndarray, match: str) -> np.ndarray:
    """An integer for each date, equal for dates that agree as far as `match` asks."""
    keys = np.zeros(times.shape, np.int64)
    for name, base in zip(_FIELDS[: _MATCH_DEPTH[match]], _FIELD_BASES, strict=False):
        keys = keys * base + np.nan_to_num(time_field(times, name)).astype(np.int64)
    return keys


def as_range(positions: np.ndarray | range) -> np.ndarray | range:
    """The positions as a range if they are consecutive, and otherwise as they are."""
    if isinstance(positions, range) or not len(positions):
        return positions
    spans_its_length = positions[-1] - positions[0] == len(positions) - 1
    if positions[0] >= 0 and spans_its_length and (positions[1:] > positions[:-1]).all():
        return range(int(positions[0]), int(positions[-1]) + 1)
    return positions


def among(labels: np.ndarray, others: np.ndarray, what: str) -> np.ndarray:
    """Which labels are also among the others."""
    keys, other_keys = _comparable(labels, others, what)
    if np.array_equal(keys, other_keys[: len(keys)]):
        return np.ones(len(keys), bool)
    return pd.Index(keys).isin(other_keys)


def common_start(a: np.ndarray, b: np.ndarray) -> int:
    """The number of labels at the start of two sequences that are the same in both."""
    size = min(len(a), len(b))
    first, second = _comparable(a[:size], b[:size], "the samples")
    return int(np.argmin(np.append(first == second, False)))

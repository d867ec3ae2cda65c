"""Coordinates along a log's leading dimension, stored so that more can always be added.

xarray picks the units of dates from the values in hand, and finer ones that came later would not
fit. A log therefore stores each kind of coordinate in one fixed way.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.coords import labels
from latent_stream.coords.headroom import reserve
from latent_stream.coords.segments import SEGMENT, decoding_bytes, read_step
from latent_stream.io.decoding import decode
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.model.writing import storable_attrs
from latent_stream.score_log.slabs import Slabs

_NOT_A_TIME = np.iinfo(np.int64).min
_MOST_KEPT_LABELS = 2**21
"""An input's dates or numbers are read several times, so up to 16 MiB of them stay in memory."""
_MICROSECONDS = "microseconds since 1970-01-01"


@dataclass(frozen=True)
class Encoding:
    """How a log stores a coordinate: dates and durations as integers, and the rest as they are."""

    kind: Literal["dates", "durations", "cftime", "number", "text"]
    dtype: Any
    blank: Any = field(compare=False)
    """The value for a sample whose input lacked the coordinate."""
    attrs: dict[str, str] = field(default_factory=dict)

    @classmethod
    def common(cls, variables: Sequence[xr.Variable], *, with_blanks: bool = False) -> Encoding:
        """An encoding that holds the values of all the variables. Text does if no other can."""
        first = [np.asarray(v[(slice(1),) * v.ndim].values).reshape(-1) for v in variables]
        kinds = {values.dtype.kind for values in first}
        if kinds == {"M"}:
            attrs = {"units": "nanoseconds since 1970-01-01", "calendar": "proleptic_gregorian"}
            return cls("dates", np.int64, _NOT_A_TIME, attrs)
        if kinds == {"m"}:
            attrs = {"units": "nanoseconds", "dtype": "timedelta64[ns]"}
            return cls("durations", np.int64, _NOT_A_TIME, attrs)
        if kinds <= set("biuf"):
            dtype = np.result_type(*first)
            dtype = np.dtype(float) if with_blanks and dtype.kind != "f" else dtype
            return cls("number", dtype.newbyteorder("="), np.nan if dtype.kind == "f" else 0)
        are_dates = all(map(labels.is_time, first)) and len(set(map(labels.calendar, first))) == 1
        if are_dates and not with_blanks:
            calendar = next(values[0].calendar for values in first if values.dtype.kind == "O")
            return cls("cftime", np.int64, 0, {"units": _MICROSECONDS, "calendar": calendar})
        return cls("text", object, "")

    def encode(self, values: np.ndarray) -> np.ndarray:
        if self.kind in ("dates", "durations"):
            return values.astype(f"{values.dtype.kind}8[ns]", copy=False).view(np.int64)
        if self.kind == "cftime" and values.dtype.kind == "M":
            return values.astype("M8[us]").view(np.int64)
        if self.kind == "cftime":
            numbers = cftime.date2num(values, _MICROSECONDS, self.attrs["calendar"])
            return np.asarray(numbers, np.int64)
        if self.kind == "text" and pd.api.types.infer_dtype(values.flat, skipna=False) != "string":
            shown = ["" if pd.isna(value) else labels.show(value) for value in values.flat]
            return np.array(shown, object).reshape(values.shape)
        # Pairing allows for the rounding of float32 labels, so numbers keep their type.
        return values if self.kind == "number" else values.astype(object, copy=False)

    def is_missing(self, encoded: np.ndarray) -> np.ndarray:
        """Which of the encoded values are NaT, NaN or empty text."""
        return pd.isna(encoded) if self.kind in ("number", "cftime") else encoded == self.blank


@dataclass(frozen=True)
class Encoded:
    """A coordinate, read in parts and in a form that NumPy can compare and sort quickly."""

    variable: xr.Variable | None
    """None where this side does not have the coordinate."""
    encoding: Encoding
    is_read_whole: bool = False
    """Whether all of it will be needed, as of an input. Of a log, the end is mostly enough."""

    def __len__(self) -> int:
        return 0 if self.variable is None else len(self.variable)

    def __getitem__(self, span: slice) -> np.ndarray:
        at = range(len(self))[span]
        return self.slabs.take(at) if at else np.empty(0, self.encoding.dtype)

    @cached_property
    def slabs(self) -> Slabs:
        variable = self.variable
        assert variable is not None
        is_short = variable.size <= _MOST_KEPT_LABELS and variable.dtype.kind in "Mmbiuf"
        step = len(variable) if is_short and self.is_read_whole else read_step(variable)

        def read(span: slice) -> np.ndarray:
            part = variable[span]
            reserve(part.size * decoding_bytes(part.dtype))
            return self.encoding.encode(part.values)

        return Slabs(read, step)

    def segments(self, stop: int | None = None, start: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """The first position and the values of each segment from `start` to `stop`."""
        stop = len(self) if stop is None else stop
        return ((low, self[low : min(low + SEGMENT, stop)]) for low in range(start, stop, SEGMENT))

    def is_ascending(self, n_known: int = 0) -> bool:
        """Whether the values are in order, given that the first `n_known` are."""
        if self.encoding.kind == "text":
            return False
        starts = range(max(n_known - 1, 0), len(self), SEGMENT)
        overlapping = (self[low : low + SEGMENT + 1] for low in starts)
        return all((part[:-1] <= part[1:]).all() for part in overlapping)

    def repeats(self, other: Encoded, start: int, n_known: int = 0) -> bool:
        """Whether these are the other's values from `start` on, as far as both go, given that
        the first `n_known` are."""
        return all(
            np.array_equal(part, other[start + low : start + low + len(part)])
            for low, part in self.segments(min(len(self), len(other) - start), n_known)
        )


@dataclass(frozen=True)
class Coordinate:
    """One coordinate as the log and as the input have it, with its leading dimension first."""

    logged: Encoded
    given: Encoded

    @property
    def encoding(self) -> Encoding:
        return self.given.encoding

    @property
    def _latest(self) -> xr.Variable:
        latest = self.logged.variable if self.given.variable is None else self.given.variable
        assert latest is not None
        return latest

    @cached_property
    def template(self) -> xr.Variable:
        """One blank value, as `SampleArrays` needs it."""
        blank = np.full((1,) * self._latest.ndim, self.encoding.blank, self.encoding.dtype)
        attrs = storable_attrs(self._latest) | self.encoding.attrs
        return xr.Variable(self._latest.dims, blank, attrs)

    def encoded(self, logged_at: np.ndarray, given_at: np.ndarray) -> np.ndarray:
        """The input's values at `given_at`, and where that is −1 the log's at `logged_at`."""
        shape = (len(given_at), *self._latest.shape[1:])
        values = np.full(shape, self.encoding.blank, self.encoding.dtype)
        missing = np.ones(len(given_at), bool)
        for side, at in ((self.given, given_at), (self.logged, logged_at)):
            if len(side) and (wanted := missing & (at >= 0)).any():
                values[wanted] = side.slabs.take(at[wanted])
                missing &= ~wanted
        return values

    def decoded(self, logged_at: np.ndarray, given_at: np.ndarray) -> xr.Variable:
        """The same values as `encoded` gives, but as xarray would read them from the log."""
        values = self.encoded(logged_at, given_at)
        return decode(
            xr.Variable(self.template.dims, values, self.encoding.attrs), is_axis=True
        ).load()


def leading_coordinates(
    logged: Coordinates | None, given: Coordinates, *, is_continued: bool
) -> dict[str, Coordinate]:
    """Every coordinate that the log or the input has along the leading dimension.

    `is_continued` says that the input may be a long one of the last run, of which the end will do.
    """
    found = {}
    for name in (logged.coords if logged else {}) | given.coords:
        old, new = _along_lead(logged, name), _along_lead(given, name)
        if old is not None and new is not None and old.dims != new.dims:
            dims = [dim for dim in given.dims if dim in old.dims or dim in new.dims]
            sizes = {dim: given.sizes[dim] for dim in dims}
            old, new = (side.set_dims(sizes | {dims[0]: len(side)}) for side in (old, new))
        if sides := [side for side in (old, new) if side is not None]:
            encoding = Encoding.common(sides, with_blanks=logged is not None and len(sides) == 1)
            found[name] = Coordinate(
                Encoded(old, encoding), Encoded(new, encoding, is_read_whole=not is_continued)
            )
    return found


def _along_lead(samples: Coordinates | None, name: str) -> xr.Variable | None:
    """The coordinate with the leading dimension first, or None if it does not lie along that."""
    coord = samples.coords.get(name) if samples else None
    if samples is None or coord is None or samples.dims[0] not in coord.dims:
        return None
    return coord.transpose(*samples.dims, missing_dims="ignore") if coord.ndim > 1 else coord

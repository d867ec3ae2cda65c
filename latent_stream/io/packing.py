"""The CF rules that turn stored numbers into physical values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.errors import InputError

RANGE_IS_PACKED = "valid_range_is_packed"
"""An attribute by which `import` tells what the type of a range told in the NetCDF file."""
_SCALING = ("scale_factor", "add_offset")
ATTRIBUTES = (
    *_SCALING,
    "_FillValue",
    "missing_value",
    "valid_range",
    "valid_min",
    "valid_max",
    "_Unsigned",
    RANGE_IS_PACKED,
)
DEFAULT_FILLS = "default_fills"
"""The key, in a variable's encoding, of the marks that stand in for an absent `_FillValue`.

They are not attributes, because xarray turns integer labels with a `_FillValue` into floats.
"""
_DEFAULT_FILLS = {
    "i4": -(2**31) + 1,
    "u4": 2**32 - 1,
    "i8": -(2**63) + 2,
    "u8": 2**64 - 2,
    "f4": 15 * 2.0**119,
    "f8": 15 * 2.0**119,
}
"""As `netCDF4.default_fillvals` has them. In a shorter type the fill may well be a real value."""
_NARROW = 0.01
"""A valid range under this share of the stored type would waste nearly all of a packing's
precision, so it is more likely in physical units. It is a rule of thumb."""


def default_fills(dtype: np.dtype) -> list[float]:
    """What NetCDF puts in the unwritten cells of a variable that has no `_FillValue`."""
    fill = _DEFAULT_FILLS.get(f"{dtype.kind}{dtype.itemsize}")
    return [] if fill is None else [fill]


@dataclass(frozen=True)
class Packing:
    """How one variable's stored numbers give physical values (CF sections 2.5.1 and 8.1)."""

    scale: float = 1.0
    offset: float = 0.0
    sentinels: tuple[float, ...] = ()
    """The stored numbers that mark a missing value."""
    valid: tuple[float, float] | None = None
    """Bounds on the numbers after `wrap` and before scaling; values outside are missing."""
    wrap: int = 0
    """2ⁿ for signed integers of n bits that stand for unsigned ones, and −2ⁿ for the reverse."""
    is_single: bool = field(default=False, compare=False, repr=False)
    """Whether CF has the values unpack to float32: short integers, scaled by float32 attributes."""

    @classmethod
    def of(cls, attrs: Mapping[Any, Any], dtype: np.dtype) -> Packing:
        given = [v for key in ("_FillValue", "missing_value") for v in np.ravel(attrs.get(key, []))]
        numbers = pd.to_numeric(np.array(given, object), errors="coerce")
        marks = set(map(float, numbers[~pd.isna(numbers)]))
        unsigned = (dtype.kind, str(attrs.get("_Unsigned")).lower())
        wrap = {("i", "true"): 1, ("u", "false"): -1}.get(unsigned, 0) * 2 ** (8 * dtype.itemsize)
        if wrap:  # a mark may be given with either sign
            marks = {
                m if np.iinfo(dtype).min <= m <= np.iinfo(dtype).max else m - wrap for m in marks
            }
        scale, offset = _number(attrs, "scale_factor", 1), _number(attrs, "add_offset", 0)
        types = {np.asarray(attrs[k]).dtype.name for k in _SCALING if k in attrs}
        is_single = types == {"float32"} and dtype.itemsize <= 2
        packing = cls(scale, offset, tuple(sorted(marks)), wrap=wrap, is_single=is_single)
        return replace(packing, valid=packing._stored_range(attrs, dtype))

    @classmethod
    def of_variable(cls, variable: xr.Variable) -> Packing:
        """A variable that xarray has decoded keeps the rules that xarray does not apply."""
        attrs, encoding, dtype = variable.attrs, variable.encoding, variable.dtype
        stored = np.dtype(encoding.get("dtype", dtype)) if dtype.kind in "iuf" else dtype
        is_decoded = DEFAULT_FILLS not in encoding and stored.kind in "iuf"
        undone = cls.of(encoding | attrs, stored) if is_decoded else cls()
        fills = encoding.get(DEFAULT_FILLS, [])
        if (
            is_decoded
            and "source" in encoding
            and not (undone.is_packed or "_FillValue" in encoding)
        ):
            fills = default_fills(stored)
        packing = cls.of({"_FillValue": fills} | attrs, dtype)
        is_marked = {"_FillValue", "missing_value"} & {*attrs, *encoding}
        if fills and dtype.kind == "f" and not (is_marked or packing.is_packed):
            # A range is then the NetCDF variable's only way to mark a missing value.
            return replace(packing, valid=_closed(*_valid_ends(attrs)[0]))
        if undone.valid and dtype.kind != stored.kind:
            # Half a step on each side allows for xarray's rounding.
            ends = (np.add(undone.valid, (-0.5, 0.5)) * undone.scale + undone.offset).tolist()
            packing = replace(packing, valid=(min(ends), max(ends)))
        return packing

    def _stored_range(
        self, attrs: Mapping[Any, Any], dtype: np.dtype
    ) -> tuple[float, float] | None:
        """The valid range of integers, unless it is in other units than they are.

        Floats keep their values: an unpacked or anomaly field often inherits a stale range.
        """
        (low, high), types = _valid_ends(attrs)
        is_doubtful = self.is_packed and RANGE_IS_PACKED not in attrs
        if dtype.kind not in "iu" or (is_doubtful and self._is_physical(low, high, types, dtype)):
            return None
        return _closed(low % self.wrap, high % self.wrap) if self.wrap > 0 else _closed(low, high)

    def _is_physical(self, low: float, high: float, types: set[np.dtype], stored: np.dtype) -> bool:
        """Whether the range of packed data is in physical units. An absent end is NaN.

        CF wants it in the stored type and units, but xarray packs a variable and leaves its range
        as it was. Such a range has another type: a float, or an integer with a narrow span.
        """
        if any(own.kind not in "iu" for own in types):
            return True
        if all(own.itemsize == stored.itemsize for own in types):
            return False
        span = abs(np.nan_to_num(high) - np.nan_to_num(low))
        holds_offset = not (self.offset < low or self.offset > high)
        return bool(holds_offset and span < _NARROW * 2 ** (8 * stored.itemsize))

    @property
    def is_packed(self) -> bool:
        return (self.scale, self.offset) != (1, 0)

    def decoded_dtype(self, stored: np.dtype) -> np.dtype:
        """The narrowest float that holds the physical values exactly."""
        return np.dtype(np.float64) if self.is_packed else exact_float(stored)

    def decode(self, stored: np.ndarray) -> np.ndarray:
        """Physical values, NaN where missing. May be `stored` itself, which is never changed."""
        dtype = self.decoded_dtype(stored.dtype)
        if self == Packing():
            return stored.astype(dtype, copy=False)
        values = stored.astype(dtype)
        if self.wrap:
            values[stored < 0 if self.wrap > 0 else stored >= -self.wrap // 2] += self.wrap
        for sentinel in self.sentinels:
            whole = stored.dtype.kind in "iu" and sentinel.is_integer()
            np.copyto(values, np.nan, where=stored == (int(sentinel) if whole else sentinel))
        if self.valid:
            np.copyto(values, np.nan, where=(values < self.valid[0]) | (values > self.valid[1]))
        if self.is_packed:
            values *= self.scale
            values += self.offset
        return values

    def as_others_read(self, values: np.ndarray) -> np.ndarray:
        """Decoded values with the rounding of readers that unpack in float32, as xarray does."""
        if not (self.is_single and self.scale):
            return values
        counts = np.rint((values - self.offset) / self.scale).astype(np.float32)
        return counts * np.float32(self.scale) + np.float32(self.offset)

    def integers(self, stored: np.ndarray) -> np.ndarray:
        """Stored integers with the sign that they stand for, and nothing else undone."""
        kind = "u" if self.wrap > 0 else "i"
        return stored.astype(f"{kind}{stored.dtype.itemsize}") if self.wrap else stored


def _valid_ends(attrs: Mapping[Any, Any]) -> tuple[tuple[float, float], set[np.dtype]]:
    """The ends of the valid range, with NaN for one that is absent, and their types."""
    given = attrs.get("valid_range", [attrs.get("valid_min"), attrs.get("valid_max")])
    ends = [np.asarray(end) for end in (given if np.shape(given) == (2,) else (None, None))]
    low, high = (float(end) if end.dtype.kind in "iuf" else np.nan for end in ends)
    return (low, high), {end.dtype for end in ends if end.dtype.kind in "iuf"}


def _closed(low: float, high: float) -> tuple[float, float] | None:
    """None for a range without ends, or one that runs backwards as an unsigned one may seem to."""
    if (np.isnan(low) and np.isnan(high)) or low > high:
        return None
    return -np.inf if np.isnan(low) else low, np.inf if np.isnan(high) else high


def _number(attrs: Mapping[Any, Any], key: str, default: float) -> float:
    try:
        return float(np.asarray(attrs.get(key, default)).item())
    except (TypeError, ValueError):
        raise InputError(
            f"The attribute {key} = {attrs[key]!r} is not a number. Correct it or remove it."
        ) from None


def exact_float(dtype: np.dtype) -> np.dtype:
    """float32 where that holds every value of `dtype`, else float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)

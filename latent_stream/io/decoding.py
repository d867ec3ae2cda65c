"""A stored variable as labels, classes, masks and cell areas need it: unpacked, with dates.

The numbers go through the same `Packing` as the data that is fitted.
"""

from __future__ import annotations

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.coords.segments import SEGMENT, lazily
from latent_stream.coords.times import NOT_A_TIME, decode_times, has_time_units
from latent_stream.io.packing import ATTRIBUTES, Packing, default_fills


def decode(variable: xr.Variable, *, is_axis: bool = False) -> xr.Variable:
    """Apply the CF conventions. A long variable stays lazy.

    `is_axis` says that the variable labels a dimension or gives places. Its valid range is not
    applied, since that is often stale after a change of convention, as from 0 to −180 degrees.
    """
    if variable.dtype.kind not in "iuf":
        return _decode_rest(variable)
    packing, is_short = Packing.of_variable(variable), variable.size <= SEGMENT
    if is_axis:
        packing = replace(packing, valid=None)
    elif "_FillValue" not in variable.attrs and (is_short or variable.dtype.kind == "f"):
        # xarray keeps NetCDF's default fill as a number, and so passes it on to other formats.
        fills = map(float, default_fills(variable.dtype))
        packing = replace(packing, sentinels=(*packing.sentinels, *fills))
    numbers = _unpacked(variable.to_base_variable(), packing, is_axis=is_axis)
    numbers.attrs = {key: value for key, value in variable.attrs.items() if key not in ATTRIBUTES}
    numbers.encoding = {}
    if has_time_units(numbers.attrs):
        return decode_times(numbers)
    return _decode_rest(numbers) if "dtype" in numbers.attrs else numbers


def decode_bounds(bounds: xr.Variable, time: xr.Variable) -> xr.Variable:
    """Bounds that are still numbers, as dates. CF lets them leave out their time's units."""
    coding = {k: v for k, v in (time.encoding | time.attrs).items() if k in ("units", "calendar")}
    if bounds.dtype.kind not in "iuf" or not has_time_units(coding):
        return bounds
    counts = bounds.copy(deep=False)
    counts.attrs = coding
    return decode_times(counts)


def _unpacked(variable: xr.Variable, packing: Packing, *, is_axis: bool) -> xr.Variable:
    """Integers stay integers unless some are missing, since a float would round long ones."""
    if variable.size <= SEGMENT:
        variable = xr.Variable(variable.dims, variable.values, variable.attrs)
    if packing == Packing():
        return variable
    function: Any = packing.decode
    if variable.dtype.kind in "iu" and not packing.is_packed:
        is_duration = str(variable.attrs.get("dtype")).startswith("timedelta")
        if has_time_units(variable.attrs) or is_duration:
            function = partial(_as_counts, packing)
        elif is_axis or not _has_missing(variable, packing):
            function = packing.integers
    if variable.size <= SEGMENT:
        return xr.Variable(variable.dims, function(variable.values))
    return lazily(function, variable, function(np.zeros(0, variable.dtype)).dtype)


def _as_counts(packing: Packing, stored: np.ndarray) -> np.ndarray:
    counts = packing.integers(stored).astype(np.int64)
    return np.where(np.isnan(packing.decode(stored)), NOT_A_TIME, counts)


def _has_missing(variable: xr.Variable, packing: Packing) -> bool:
    if variable.size <= SEGMENT:
        return bool(np.isnan(packing.decode(variable.values)).any())
    step = max(8 * SEGMENT * len(variable) // variable.size, 1)
    parts = (variable[start : start + step].values for start in range(0, len(variable), step))
    return any(np.isnan(packing.decode(part)).any() for part in parts)


def _decode_rest(variable: xr.Variable) -> xr.Variable:
    """Text, booleans and durations. The neutral name keeps xarray from building an index."""
    with warnings.catch_warnings(action="ignore"):
        dataset = xr.Dataset({"_": variable.to_base_variable()})
        return xr.decode_cf(dataset, decode_coords=False).variables["_"]

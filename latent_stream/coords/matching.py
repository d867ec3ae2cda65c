"""Pairing two axes that may be the same one, written in two ways.

`labels.pair` pairs equal labels. This adds what differs between files that hold one grid: the
precision, numbers that are stored as text, and longitudes that start elsewhere. It also pairs
lab values with the samples that are nearest in time.
"""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.config.data import Nearest
from latent_stream.coords import labels
from latent_stream.coords.axes import LATITUDE, LONGITUDE, axis_units, is_geographic, kind_of
from latent_stream.coords.durations import Duration, microseconds_of
from latent_stream.coords.headroom import reserve
from latent_stream.coords.segments import SEGMENT, mapped
from latent_stream.coords.spacing import rounding, smallest_step
from latent_stream.errors import InputError

NOT_A_TIME = np.iinfo(np.int64).min
"""NaT as a number."""
_MOST_LABELS = 4 * SEGMENT
"""Longer axes pair by equal labels alone, which needs no copies of them in memory."""
_SIX_DIGITS = 5e-6
"""The relative error of a number that is printed with C's default of six significant digits."""


def pair_axes(
    dim: str, wanted: xr.Variable, offered: xr.Variable, what: str, match: str = "exact"
) -> np.ndarray | range:
    """As `labels.pair`, for two coordinates of the dimension `dim`."""
    _check_same_quantity(dim, wanted, offered, what)
    if max(wanted.size, offered.size) > _MOST_LABELS or match != "exact":
        return labels.pair(wanted, offered, what, match)
    a, b = _as_numbers(wanted.values, offered), _as_numbers(offered.values, wanted)
    found = labels.pair(a, b, what)
    if isinstance(found, range) or found.min() >= 0:
        return found
    if labels.is_time(a):
        a, b = (86400 * labels.days_since_1970(dates) for dates in (a, b))
        tolerances = [min(1, smallest_step(a) / 100, smallest_step(b) / 100)]
        return _nearest(a, b, found, 0, tolerances)
    if a.dtype.kind not in "iuf":
        return found
    noise, printed = _tolerances(a, b)
    if not any(is_geographic(dim, axis, LONGITUDE) for axis in (wanted, offered)):
        return _nearest(a, b, found, noise, printed) if noise else found
    turns = np.concatenate([b + np.float64(turn) for turn in (0, -360, 360)])
    stored = np.tile(np.arange(len(b)), 3)
    # A meridian that the axis has twice, such as 0 and 360, is not added again.
    turns[len(b) :][_near(turns[len(b) :], b, max(noise, 1e-9)) >= 0] = np.nan
    found = _nearest(a, turns, found, max(noise, 1e-9), printed)
    return np.where(found < 0, -1, stored[found])


def tolerance_of(match: Nearest) -> int:
    """The tolerance of `y.match` in microseconds."""
    duration = Duration.parse(match.nearest, "y.match.nearest")
    if duration.months:
        raise InputError(
            f"y.match.nearest = {match.nearest!r} has no fixed length. Give days, hours or minutes."
        )
    return duration.microseconds


def pair_nearest(
    samples: xr.Variable,
    stamps: xr.Variable,
    what: str,
    match: Nearest,
    has_value: np.ndarray | None = None,
) -> np.ndarray:
    """For each sample, the position of the stamp that belongs to it, or −1. Neither must be sorted.

    Each stamp goes to the nearest sample within the tolerance, and to the earlier of two that are
    equally near, as in `pandas.merge_asof(stamps, samples, direction="nearest")`. Of several stamps
    a sample takes one that `has_value`, then the nearest, then the earlier, then the last given.
    """
    labels.pair(samples[:1], stamps[:1], what)  # refuses other calendars, and what is no date
    reserve((samples.size + 2 * stamps.size) * labels.POSITION_BYTES)
    (times, at), (own, rows) = _known_times(samples), _known_times(stamps)
    found = np.full(samples.size, -1)
    if not times.size:
        return found
    later = times.searchsorted(own).clip(max=len(times) - 1)
    earlier = times.searchsorted(times[(later - 1).clip(0)])  # the first copy of a repeated label
    nearest = np.where(abs(own - times[earlier]) <= abs(times[later] - own), earlier, later)
    distance = abs(own - times[nearest])
    is_empty = np.zeros(len(rows), bool) if has_value is None else ~has_value[rows]
    ranked = np.lexsort((-rows, own, distance, is_empty))
    ranked = ranked[distance[ranked] <= tolerance_of(match)]
    taken, first = np.unique(nearest[ranked], return_index=True)
    found[at[taken]] = rows[ranked[first]]
    return found


def _known_times(dates: xr.Variable) -> tuple[np.ndarray, np.ndarray]:
    """The dates that are not missing, as sorted microseconds, and the position of each."""
    times = mapped(microseconds_of, dates)
    order = np.argsort(times, kind="stable")
    order = order[times[order] != NOT_A_TIME]
    return times[order], order


def _check_same_quantity(dim: str, wanted: xr.Variable, offered: xr.Variable, what: str) -> None:
    """Equal numbers are not one axis if they are in other units, or if one has a rotated pole."""
    if wanted.dtype.kind not in "iuf" or offered.dtype.kind not in "iuf":
        return
    sides = wanted, offered
    units, kinds = {axis_units(axis) for axis in sides}, {kind_of(dim, axis) for axis in sides}
    is_other_place = kinds & {LATITUDE, LONGITUDE} and kinds - {LATITUDE, LONGITUDE, dim.lower()}
    differs = {"units": len(units - {""}) > 1, "standard_name": is_other_place}
    for key in (key for key in differs if differs[key]):
        raise InputError(
            f"Cannot pair {what}: one side has {key} = {wanted.attrs.get(key)!r} and the other "
            f"{offered.attrs.get(key)!r}. Convert one, or if they are the same, give both one "
            f"`{key}` attribute."
        )


def _as_numbers(values: np.ndarray, other: xr.Variable) -> np.ndarray:
    """Text such as "900.5" as numbers, if all of it is such and the other side has numbers."""
    if values.dtype.kind in "OU" and other.dtype.kind in "iuf" and not labels.is_time(values):
        with suppress(ValueError, TypeError):
            return pd.to_numeric(values.astype(object))
    return values


def _tolerances(a: np.ndarray, b: np.ndarray) -> tuple[float, list[float]]:
    """How far one label may differ by the noise of floats, and by being printed with few digits.

    Whole numbers on both sides are exact. Printing counts only if its last digit is small beside
    the spacing: 0.333 stands for a third, but 900 does not stand for 900.4.
    """
    a, b = (side[np.isfinite(side)] for side in (a, b))
    if not ((a % 1).any() or (b % 1).any()):
        return 0, []
    step = min(smallest_step(a), smallest_step(b))
    largest = max(float(np.abs(side).max(initial=0)) for side in (a, b))
    # Labels that were computed in float32 are a few roundings off.
    noise = min(4 * max(rounding(a), rounding(b)), step / 4)
    digits = [0.5 * 10.0 ** -_decimals(side) for side in (a, b) if (side % 1).any()]
    printed = [min(_SIX_DIGITS * largest, step / 100), *(d for d in digits if d <= step / 10)]
    return noise, printed


def _decimals(values: np.ndarray) -> int:
    """The fewest decimals that the values can have been written with."""
    slack = rounding(values)
    exact = values.astype(np.float64)
    return next((d for d in range(1, 12) if np.abs(exact.round(d) - exact).max() <= slack), 12)


def _near(a: np.ndarray, b: np.ndarray, tolerance: float) -> np.ndarray:
    """For each of `a`, the position of the nearest of `b` within the tolerance, or −1."""
    known = np.flatnonzero(np.isfinite(b))
    targets, first = np.unique(b[known].astype(np.float64), return_index=True)
    nearest = pd.Index(targets).get_indexer(a.astype(np.float64), "nearest", tolerance=tolerance)
    return np.where(np.isfinite(a), np.append(known[first], -1)[nearest], -1)


def _nearest(
    a: np.ndarray, b: np.ndarray, equal: np.ndarray, noise: float, printed: list[float]
) -> np.ndarray:
    """The pairs that are `equal`, with those that differ by rounding.

    More than noise is taken for rounding only if it accounts for the whole axis: where the two
    overlap, every label of the sparser one pairs, and not all by the same shift.
    """
    wide = noise + max(printed, default=0)
    found = np.where(equal < 0, _near(a, b, wide), equal)
    errors = (b[found] - a.astype(np.float64))[found >= 0]
    overlap = min(
        int(np.count_nonzero((one >= np.nanmin(other) - wide) & (one <= np.nanmax(other) + wide)))
        for one, other in ((a, b), (b, a))
    )
    if len(errors) >= max(overlap, 3) and np.ptp(errors) > np.abs(errors).max() / 2:
        return found
    return np.where(equal < 0, _near(a, b, noise), equal)

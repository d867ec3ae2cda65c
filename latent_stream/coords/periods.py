"""The period that a value stands for, which its time bounds decide (CF section 7.1).

Some models stamp a mean with the end of its period, so that January's is dated 1 February. The
stamps stay the samples' labels. Beside them goes a coordinate of dates that lie in the periods,
for whatever asks for a sample's year, month, day or hour.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.coords.headroom import reserve
from latent_stream.coords.labels import time_keys
from latent_stream.coords.segments import loaded, segments

_SHORTEST_DAYS = {"day": 0, "month": 27, "year": 359}
"""A cell at least this long stands for a day, a month or a year. Each length is a day short of
the shortest in any calendar, since some files end a period on its last day."""


def period_name(time: str) -> str:
    """The name of the coordinate that goes beside the stamps `time`."""
    return f"{time}_period"


def period_dates(stamps: xr.Variable, bounds: xr.Variable) -> xr.Variable | None:
    """For stamps (n,) and bounds (n, 2), a date in each period. None if the stamps all are."""
    dates = None
    for at, ends in segments(bounds):
        misplaced, middles = _misplaced(stamps[at].values, ends)
        if misplaced.size:
            if dates is None:
                reserve(16 * stamps.size)
                dates = np.array(loaded(stamps), np.promote_types(stamps.dtype, middles.dtype))
            dates[at.start + misplaced] = middles
    attrs = {"long_name": "a date within the period that the time bounds give"}
    return None if dates is None else xr.Variable(stamps.dims, dates, attrs)


def _misplaced(stamps: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The positions of the stamps that lie in another period than the middle of their bounds does,
    and those middles. A cell shorter than a day must also hold its stamp before its end."""
    known = np.flatnonzero(pd.notna(stamps) & pd.notna(ends).all(1) & (ends[:, 0] != ends[:, 1]))
    stamps, (start, end) = stamps[known], np.sort(ends[known]).T
    if not known.size:
        return known, stamps
    middles = start + (end - start) / 2
    days = (end - start).astype("m8[us]") / np.timedelta64(1, "D")
    is_misplaced = (days < 0.9) & ((stamps < start) | (stamps >= end))
    lengths = np.searchsorted(list(_SHORTEST_DAYS.values()), days, side="right") - 1
    for length, period in enumerate(_SHORTEST_DAYS):
        if (own := lengths == length).any():
            is_misplaced[own] |= time_keys(stamps[own], period) != time_keys(middles[own], period)
    return known[is_misplaced], middles[is_misplaced]

"""The hour that comes twice when clocks go back, in local times."""

from __future__ import annotations

from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache, lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import pandas as pd

HOUR = 3600 * 10**9
_ZONES = {
    "Africa": ("Cairo", "Casablanca"),
    "America": ("Asuncion", "Havana", "Mexico_City", "New_York", "Santiago", "Sao_Paulo"),
    "Asia": ("Beirut", "Jerusalem", "Tehran"),
    "Atlantic": ("Azores",),
    "Australia": ("Sydney",),
    "Europe": ("Athens", "Berlin", "London"),
    "Pacific": ("Auckland",),
}
"""One zone for each rule that is in wide use, or was lately. All of the United States and Canada
repeat the same local hour as New York."""


def hour_start(time: int) -> int:
    return time // HOUR * HOUR


def may_come_twice(time: int) -> bool:
    """Whether clocks somewhere showed this local time twice. It is in nanoseconds since 1970."""
    return _is_repeated(int(time) // HOUR)


def begun_in_second_pass(times: np.ndarray, zone: str) -> np.ndarray:
    """A file's UTC times, whose first local times were taken for the first pass of that hour.

    If the rows go on beyond the hour with no second pass, they are the second pass, and are moved.
    """
    wall = pd.DatetimeIndex(times.view("M8[ns]"), tz="UTC").tz_convert(zone).tz_localize(None)
    one, other = (wall.tz_localize(zone, np.full(len(wall), dst)).asi8 for dst in (True, False))
    later = np.maximum(one, other)
    n = int((later == times).argmax())  # the rows that lead the file and have a later reading
    return np.r_[later[:n], times[n:]] if n and times[n] > later[n - 1] else times


@lru_cache(1024)
def _is_repeated(hour: int) -> bool:
    wall = datetime(1970, 1, 1) + timedelta(hours=hour)
    folds = ((zone.utcoffset(wall), zone.utcoffset(wall.replace(fold=1))) for zone in _zones())
    return any((first or timedelta()) > (second or timedelta()) for first, second in folds)


@cache
def _zones() -> list[ZoneInfo]:
    zones = []
    for area, cities in _ZONES.items():
        for city in cities:
            with suppress(ZoneInfoNotFoundError):
                zones.append(ZoneInfo(f"{area}/{city}"))
    return zones

"""The settings that act along time before and after the steps: `resample` and `months`.

Samples are averaged first. The steps then learn from all months, and the months are chosen last.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from latent_stream import config
from latent_stream.config.data import Match
from latent_stream.coords.durations import Duration
from latent_stream.coords.labels import is_time
from latent_stream.coords.resampling import Frequency
from latent_stream.coords.selecting import checked_months, in_months
from latent_stream.errors import InputError
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.matrix.narrowing import coordinates_meant
from latent_stream.matrix.resampled import dated_dims, resampled
from latent_stream.matrix.selection import NoOverlapError, Selected

_Section = TypeVar("_Section", bound=config.Variables)


@dataclass(frozen=True)
class Season:
    """The months that `select` and `exclude` leave."""

    key: str
    """The time coordinate, as the settings name it."""
    months: frozenset[int]

    @classmethod
    def of(cls, settings: config.Variables) -> Season | None:
        key, months = None, frozenset(range(1, 13))
        for setting in ("select", "exclude"):
            for name, entry in getattr(settings, setting).items():
                if _is_seasonal(entry, setting):
                    named = checked_months(entry["months"], f"{setting}.{name}")
                    key, months = name, months & named if setting == "select" else months - named
        return None if key is None else cls(key, months)

    def positions(self, data: Selected, name: str, samples: Coordinates) -> tuple[str, np.ndarray]:
        """The sample dimension that the dates lie along, and its positions in these months."""
        dated = [c for c, coord in samples.coords.items() if coord.ndim == 1 and is_time(coord)]
        meant = [c for c in coordinates_meant(data, name, self.key) if c in dated]
        meant = meant or [coord for coord in dated if coord in samples.dims]
        if len(meant) != 1:
            raise InputError(
                f"`months` needs one coordinate of dates along the samples, and '{self.key}' is "
                f"not one. The candidates are: {', '.join(dated) or 'none'}."
            )
        dates = samples.period(meant[0])
        if not (positions := np.flatnonzero(in_months(dates, self.months))).size:
            raise NoOverlapError(
                f"No sample of {data.source.name} lies in the months {sorted(self.months)}."
            )
        return str(dates.dims[0]), positions

    def chosen(self, data: Selected, name: str, dims: Collection[str]) -> Selected:
        """The selection in these months. `dims` are the sample dimensions."""
        samples = data.coordinates(name, [dim for dim in data.sizes(name) if dim in dims])
        return data.taking(*self.positions(data, name, samples))


def _is_seasonal(entry: Any, setting: str) -> bool:
    """Months in a list of entries, or within a range of `exclude`, are just particular dates."""
    has_months = isinstance(entry, Mapping) and "months" in entry
    return has_months and (setting == "select" or len(entry) == 1)


def in_all_months(settings: _Section) -> _Section:
    """The settings without their `Season`."""
    changed: dict[str, dict[str, Any]] = {"select": {}, "exclude": {}}
    for setting, entries in changed.items():
        for name, entry in getattr(settings, setting).items():
            if not _is_seasonal(entry, setting):
                entries[name] = entry
            elif rest := {key: value for key, value in entry.items() if key != "months"}:
                entries[name] = rest
    return settings.model_copy(update=changed)


def averaged_x(
    x: Selected, names: Sequence[str], dims: Collection[str], settings: config.Config
) -> Selected:
    """X as the means that `x.resample` asks for, if any. `dims` are the sample dimensions."""
    return _averaged(x, names, dims, settings, "x", settings.x)


def averaged_y(
    y: Selected, names: Sequence[str], dims: Collection[str], settings: config.Config
) -> Selected:
    """Y as its means, in its own months. Without a `resample`, it is averaged as X is."""
    assert settings.y is not None
    season = Season.of(settings.y)
    if settings.y.resample or dated_dims(y, names[0], dims):
        like = settings.y if settings.y.resample or season else settings.x
        y = _averaged(y, names, dims, settings, "y" if settings.y.resample else "x", like)
    return season.chosen(y, names[0], dims) if season else y


def period_length(settings: config.Config, side: str) -> Duration | None:
    """The length of the periods that X, or Y, is averaged over, if it is."""
    name = (settings.y and side == "y" and settings.y.resample) or settings.x.resample
    if not name:
        return None
    frequency = Frequency.parse(name, f"{side}.resample")
    return Duration(frequency.months, frequency.length)


def y_match(settings: config.Config) -> Match:
    """`y.match`. Means on both sides pair by their labels, although their months may differ."""
    assert settings.y is not None
    return "stamp" if settings.x.resample and settings.y.match == "exact" else settings.y.match


def _averaged(
    data: Selected,
    names: Sequence[str],
    dims: Collection[str],
    settings: config.Config,
    side: str,
    with_season: config.Variables,
) -> Selected:
    """The means over the periods of that side's `resample`."""
    if (name := getattr(settings, side).resample) is None:
        return data
    frequency, dated = Frequency.parse(name, f"{side}.resample"), dated_dims(data, names[0], dims)
    if len(dated) != 1:
        raise InputError(
            f"{side}.resample needs one sample dimension that is labelled with dates, and "
            f"'{names[0]}' has {len(dated)}. Check x.sample_dims, or remove the setting."
        )
    season = Season.of(with_season)
    return resampled(
        data,
        names,
        dated[0],
        frequency,
        months=season.months if season else (),
        weights=settings.x.sample_weights,
        helpers=settings.helper_variables,
    )

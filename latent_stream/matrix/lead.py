"""Pairing each sample of X with a later value of Y, for a forecast."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.config.data import Match
from latent_stream.coords import labels
from latent_stream.coords.durations import Duration, microseconds_of
from latent_stream.coords.headroom import reserve
from latent_stream.coords.periods import period_name
from latent_stream.coords.segments import SEGMENT, lazily, loaded, mapped
from latent_stream.coords.timeline import (
    Timeline,
    TimeStep,
    check_rising,
    counts_time,
    is_monthly,
    read_step,
    step_of,
    written_step,
)
from latent_stream.errors import InputError
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.matrix.responses import line_up, paired_along
from latent_stream.matrix.selection import NoOverlapError, Selected

_NAMES = ("valid_time", "valid_time_y")
"""The coordinate of the times that are forecast. The second serves where X has the first."""
_MEANING = "time of the value of Y that the sample predicts"
_STORED = "latent_stream_lead"
"""The attribute of a model's samples that holds its `Lead`."""


@dataclass(frozen=True)
class Lead:
    """How much later than X's sample the value of Y is."""

    steps: int | None = None
    """In Y's steps, if it was given so."""
    length: TimeStep | None = None
    """In time, where both sides have labels that measure it."""
    by_month: bool = False
    """Whether both sides are monthly or coarser, so that the day of a stamp does not matter."""
    tolerance: int = 0
    """Where Y's stamps wander about their steps, how many microseconds from a valid time."""

    @classmethod
    def of(
        cls, setting: int | str, y: Selected, samples: Coordinates, step: TimeStep | None
    ) -> Lead:
        """The lead that `y.lead` asks for. `step` is that of Y, if it was resampled."""
        dim = samples.time_dim
        own, of_y = samples.axis(dim), y.stored_labels(dim) if y.axis(dim) is not None else None
        are_dates = own is not None and of_y is not None and all(map(labels.is_time, (own, of_y)))
        if isinstance(setting, str) and not are_dates:
            raise InputError(
                f"y.lead = {setting!r} is a duration, which needs dates as the labels of '{dim}' "
                "in both x and y. Give a number of steps."
            )
        if own is None or of_y is None or not (are_dates or counts_time(of_y)):
            return cls(int(setting))
        if isinstance(setting, str):
            length = Duration.parse(setting, "y.lead")
            is_coarse = length.months and all(map(_are_months, (samples.period(dim), of_y)))
            return cls(None, length, bool(is_coarse))
        check_rising(of_y, "y.lead")
        if (step := step or step_of(of_y)) is None:
            raise InputError(f"y.lead counts steps of Y, which has only one label of '{dim}'.")
        if not isinstance(step, Duration) or step.months:
            is_coarse = is_monthly(step) and _are_months(samples.period(dim))
            return cls(setting, step * setting, is_coarse)
        wanders = (np.diff(mapped(microseconds_of, of_y)) % step.microseconds).any()
        return cls(setting, step * setting, tolerance=int(wanders) * (step.microseconds - 1) // 2)

    @classmethod
    def stored_in(cls, samples: Coordinates) -> Lead | None:
        """The lead of the model that has these training samples, if it has one."""
        if (stored := samples.attrs.get(_STORED)) is None:
            return None
        return cls(**stored | {"length": read_step(stored.get("length"))})

    def _measures(self, samples: Coordinates) -> bool:
        """Whether the samples have labels that `length` can be added to."""
        if (axis := samples.axis(samples.time_dim)) is None or self.length is None:
            return False
        is_duration = isinstance(self.length, Duration)
        return labels.is_time(axis) if is_duration else axis.dtype.kind in "iuf"

    def _later(self, times: np.ndarray) -> np.ndarray:
        if isinstance(self.length, Duration):
            later = self.length.after(times.reshape(-1), are_monthly=self.by_month)
            return later.reshape(times.shape)
        assert self.length is not None
        return times + np.array(self.length, np.int64 if self.length.is_integer() else float)

    def labelled(self, samples: Coordinates) -> Coordinates:
        """The samples with the coordinate `valid_time`, and this lead for a result to store."""
        stored = vars(self) | {"length": written_step(self.length)}
        stored = {key: value for key, value in stored.items() if value is not None}
        samples = replace(samples, attrs=samples.attrs | {_STORED: stored})
        if not self._measures(samples):
            return samples
        dim, coords = samples.time_dim, dict(samples.coords)
        name = valid_name(samples) or _NAMES[_NAMES[0] in coords]
        for own, new in ((dim, name), (period_name(dim), period_name(name))):
            if own in coords:
                later = lazily(self._later, coords[own], self._later(coords[own][:1].values).dtype)
                later.attrs, later.encoding = {"long_name": _MEANING}, coords[own].encoding
                coords[new] = later if later.size > SEGMENT else later.load()
        return replace(samples, coords=coords)

    def line_up(
        self, y: Selected, x: Selected, names: Sequence[str], samples: Coordinates, match: Match
    ) -> Selected:
        """Y's selection, reordered to follow the valid times of X's samples."""
        dim = samples.time_dim
        if not (owners := [name for name in names if dim in y.sizes(name)]):
            raise InputError(f"y.lead needs Y to have the dimension '{dim}'. Remove it.")
        if not self._measures(samples) or y.axis(dim) is None:
            whole = replace(y, indexers={d: at for d, at in y.indexers.items() if d != dim})
            return self._moved(line_up(whole, x, names, samples, match), y, dim)
        valid = at_valid_time(self.labelled(samples))
        coords = valid.coords
        if self.tolerance and match == "exact":
            coords = {dim: xr.Variable(dim, self._nearest(coords[dim], y.values(dim)))}
        along = Coordinates({dim: valid.sizes[dim]}, coords)
        rule = "month" if self.by_month and match == "exact" else match
        y = line_up(y, x, names, samples, match, but=dim)
        return paired_along(y, owners, along, f"x, {written_step(self.length)} later, and y", rule)

    def issued_before(self, samples: Coordinates) -> np.ndarray:
        """For each position in time, the one whose valid time is its own time, or else −1."""
        dim, valid = samples.time_dim, at_valid_time(samples)
        if not self._measures(samples):
            stored = samples.positions(dim)
            timeline = Timeline(range(samples.sizes[dim]) if stored is None else stored.values)
            return timeline.moved(np.arange(samples.sizes[dim]), -(self.steps or 0))
        wanted, offered = (
            own.period(dim) if self.by_month else own.coords[dim] for own in (samples, valid)
        )
        if self.tolerance:
            wanted = xr.Variable(dim, self._nearest(wanted, offered))
        rule = "month" if self.by_month else "exact"
        return np.asarray(labels.pair(wanted, offered, "the samples with their valid times", rule))

    def _nearest(self, wanted: xr.Variable, offered: xr.Variable) -> np.ndarray:
        """The wanted dates, each replaced by an offered one that lies within the tolerance."""
        reserve(wanted.size * labels.SNAPPING_BYTES)
        check_rising(offered, "y.lead")
        own, of_y = map(partial(mapped, microseconds_of), (wanted, offered))
        at = pd.Index(of_y).get_indexer(own, "nearest", tolerance=self.tolerance)
        return np.where(at < 0, loaded(wanted), loaded(offered)[at])

    def _moved(self, lined_up: Selected, y: Selected, dim: str) -> Selected:
        """Y `steps` stored positions on from where it is lined up, as far as `y` selects those."""
        if self.steps is None:
            raise InputError(f"The model's lead is a duration, so '{dim}' needs dates as labels.")
        stored = range(y.stored_size(dim))
        reserve(len(stored) * labels.POSITION_BYTES)
        found = Timeline(stored).moved(np.asarray(lined_up.indexers.get(dim, stored)), self.steps)
        if dim in y.indexers:
            found[~np.isin(found, y.indexers[dim])] = -1
        if found.max() < 0:
            raise NoOverlapError(f"Y has no value {self.steps} step(s) after any sample of X.")
        return replace(lined_up, indexers=lined_up.indexers | {dim: labels.as_range(found)})


def _are_months(axis: xr.Variable) -> bool:
    first = np.unique(axis[:SEGMENT].values)
    return is_monthly(step_of(xr.Variable(axis.dims, first[pd.notna(first)])))


def valid_name(samples: Coordinates) -> str | None:
    """The name of the coordinate of valid times, if the samples have one."""
    own = (name for name in _NAMES if name in samples.coords)
    return next((n for n in own if samples.coords[n].attrs.get("long_name") == _MEANING), None)


def at_valid_time(samples: Coordinates) -> Coordinates:
    """The samples as Y has them: labelled by their valid times, if there is a lead."""
    if (name := valid_name(samples)) is None:
        return samples
    dim, coords = samples.time_dim, dict(samples.coords)
    for own, valid in ((dim, name), (period_name(dim), period_name(name))):
        if valid in coords:
            coords[own] = coords.pop(valid)
    return replace(samples, coords=coords, bounds={})

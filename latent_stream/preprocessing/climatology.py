"""Anomalies: subtracting each column's mean for the month, the day of the year or the hour."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import xarray as xr

from latent_stream import config
from latent_stream.coords.labels import time_field
from latent_stream.coords.segments import distinct
from latent_stream.errors import InputError
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.data_matrix import FOLD
from latent_stream.matrix.field import Field
from latent_stream.preprocessing.steps import Baseline, ColumnIndex, Design, Extras, StoredForm
from latent_stream.preprocessing.times import time_coordinate, time_values

_ALL_GROUPS = {"month": range(1, 13), "dayofyear": range(1, 367), "hour": range(24)}
_MAX_UNVALIDATED = 0.01
"""The share of the samples that cross-validation may leave out because no other fold has their
group. It is a rule of thumb that lets the last day of a lone leap year pass, and no whole month."""
_MAX_DAYS_AWAY = 16
"""A day of the year can be scored if training had one this near, as even monthly samples give."""


@dataclass(frozen=True, kw_only=True)
class Climatology(Baseline):
    """Learns the weighted mean of each column in each group: `learned` is (groups, p)."""

    by: str
    time: str | None = None
    bounds: bool = True
    """Whether time bounds decide a sample's group, and not its stamp alone."""
    groups: np.ndarray
    """The months, days or hours that occur, in ascending order."""

    kind = "climatology"
    stored_form = StoredForm(
        "group", "mean by month, day or hour, as a climatology step learned it", has_units=True
    )

    @classmethod
    def from_config(cls, setting: config.Climatology, name: str, columns: Columns) -> Self:
        groups = np.array(_ALL_GROUPS[setting.by])
        return cls(
            name=name, by=setting.by, time=setting.time, bounds=setting.bounds, groups=groups
        )

    def times(self, samples: Coordinates) -> Field:
        """The group of each sample."""
        name = time_coordinate(self.kind, self.time, samples)
        group = partial(time_field, name=self.by)
        return time_values(self.kind, name, samples, group, np.int16, by_bounds=self.bounds)

    def for_times(self, times: Field) -> Self:
        groups = distinct(times.read_stored({})).astype(np.int64)
        if len(groups) == math.prod(times.samples.values()):
            raise InputError(
                f"A climatology by {self.by} would leave only zeros: there is one sample "
                "in each group. Use a longer record or a coarser `by`, or remove the step."
            )
        return replace(self, groups=groups)

    @property
    def n_sums(self) -> int:
        return len(self.groups)

    def _slots(self, extras: Extras) -> np.ndarray:
        """The position of each row's group in `groups`."""
        return np.searchsorted(self.groups, extras[self.name])

    def design(self, extras: Extras, n_rows: int) -> Design:
        return Design(self._slots(extras)[None], np.ones((1, n_rows)))

    def baseline(self, extras: Extras, columns: ColumnIndex = slice(None)) -> np.ndarray:
        """A day that training lacked, such as the 366th, is interpolated between its neighbours."""
        means, after = self.parameters[:, columns], self._slots(extras) % len(self.groups)
        values, days = means[after], extras[self.name]
        if (lacking := np.flatnonzero(self.groups[after] != days)).size:
            back, ahead = self._days_to_neighbours(days[lacking])
            share = (ahead / (back + ahead))[:, None]
            values[lacking] += share * (means[after[lacking] - 1] - values[lacking])
        return values

    def _days_to_neighbours(self, days: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How far back and how far ahead the nearest groups are, round the year."""
        after = np.searchsorted(self.groups, days) % len(self.groups)
        return (days - self.groups[after - 1]) % 366, (self.groups[after] - days) % 366

    def coords(self) -> dict[str, xr.Variable]:
        dim = f"{self.name}_group"
        return {dim: xr.Variable(dim, self.groups, {"long_name": self.by})}

    def restored(self, result: xr.Dataset) -> Self:
        """Groups whose samples were all left out of the fit count as lacking."""
        groups, known = result[f"{self.name}_group"].values, ~np.isnan(self.parameters).all(1)
        if known.all():
            return replace(self, groups=groups)
        return replace(self, groups=groups[known], learned=self.parameters[known])

    @property
    def counts_days(self) -> bool:
        """Months and hours mean the same in every calendar."""
        return self.by == "dayofyear"

    def check_times(self, times: Field) -> None:
        unknown = np.setdiff1d(times.read_stored({}), self.groups)
        if self.by == "dayofyear":
            unknown = unknown[np.minimum(*self._days_to_neighbours(unknown)) > _MAX_DAYS_AWAY]
        if unknown.size:
            raise InputError(
                f"The model's climatology has no {self.by} {unknown[0]}, "
                "because no training sample had it. Fit on a longer period."
            )

    def check_folds(self, blocks: Iterable[Extras], n_folds: int) -> None:
        """A held-out sample needs its group in another fold. The result counts those without."""
        sizes = np.zeros(len(self.groups), int)
        lowest_fold, highest_fold = np.full(len(sizes), n_folds), np.full(len(sizes), -1)
        for extras in blocks:
            trains = extras[FOLD] >= 0
            fold, group = extras[FOLD][trains].astype(int), self._slots(extras)[trains]
            sizes += np.bincount(group, minlength=len(sizes))
            np.minimum.at(lowest_fold, group, fold)
            np.maximum.at(highest_fold, group, fold)
        unvalidated = int(sizes[lowest_fold == highest_fold].sum())
        if unvalidated > _MAX_UNVALIDATED * sizes.sum():
            raise InputError(
                f"{unvalidated:,} samples could not be validated, since no other fold holds their "
                'climatology group. Fold by year, or set validation.scheme = "interleaved" '
                "with a count of folds that does not divide the cycle."
            )

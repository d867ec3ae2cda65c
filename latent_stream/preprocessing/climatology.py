"""Anomalies: subtracting each column's mean for the month, the day or the hour, or a smooth cycle.

A climatology learns from the samples of its base period, and is subtracted from all samples.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import xarray as xr

from latent_stream import config
from latent_stream.coords.labels import days_since_1970, time_field
from latent_stream.coords.segments import distinct, mapped
from latent_stream.coords.selecting import dates_within
from latent_stream.errors import InputError
from latent_stream.linalg.harmonics import fit_harmonics, harmonic_terms
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.data_matrix import FOLD
from latent_stream.matrix.field import Field
from latent_stream.preprocessing.steps import Baseline, ColumnIndex, Design, Extras, StoredForm
from latent_stream.preprocessing.times import time_coordinate, time_values

_ALL_GROUPS = {"month": range(1, 13), "dayofyear": range(1, 367), "hour": range(24)}
_OUTSIDE = 1000
"""Added to the `times` of a sample outside the base period. It is larger than any group."""
_MAX_UNVALIDATED = 0.01
"""The share of the samples that cross-validation may leave out because no other fold has their
group. It is a rule of thumb that lets the last day of a lone leap year pass, and no whole month."""
_MAX_DAYS_AWAY = 16
"""A day of the year can be scored if training had one this near, as even monthly samples give."""
_FIRST_DATES = 1000
"""The spacing of the samples is judged from this many, which is plenty for a median."""
_HARMONICS, _DAYS_PER_HARMONIC = 3, 80
"""The default number of harmonics, and the days of the year that the samples must reach for each.
By this rule of thumb a lone month gets a mean, and a season one harmonic. More would follow the
weather."""


@dataclass(frozen=True, kw_only=True)
class Climatology(Baseline):
    """Learns the weighted mean of each column in each group: `learned` is (groups, p)."""

    setting: config.Climatology = field(compare=False)
    by: str
    groups: np.ndarray
    """The months, days or hours that occur in the base period, in ascending order."""

    kind = "climatology"
    stored_form = StoredForm(
        "group", "mean by month, day or hour, or coefficient of a harmonic", has_units=True
    )

    @classmethod
    def from_config(cls, setting: config.Climatology, name: str, columns: Columns) -> Self:
        """Until the samples are known, the days of the year bound the size of a smooth cycle."""
        most = _ALL_GROUPS[setting.by if setting.by and not setting.harmonics else "dayofyear"]
        return cls(name=name, setting=setting, by=setting.by or "month", groups=np.array(most))

    def for_samples(self, samples: Coordinates) -> Climatology:
        """Samples that are closer than months get a smooth cycle, unless the settings group them.

        Those that are closer than days get one for each hour. The limits of 27 and 0.9 days lie
        just under the shortest month and a day.
        """
        setting = self.setting
        if setting.by and setting.harmonics is None:
            return self
        dates = samples.coords[time_coordinate(self.kind, setting.time, samples)]
        days = np.unique(days_since_1970(dates[:_FIRST_DATES].values.reshape(-1)))
        step = np.nanmedian(np.diff(days)) if np.isfinite(days).sum() > 1 else np.inf
        if setting.harmonics is None and step >= 27:
            return self
        by = setting.by or ("hour" if step < 0.9 else "dayofyear")
        return replace(SmoothClimatology(**vars(self)), by=by)

    def times(self, samples: Coordinates) -> Field:
        """The place of each sample in the cycle, plus `_OUTSIDE` outside the base period."""
        name = time_coordinate(self.kind, self.setting.time, samples)
        return time_values(self.kind, name, samples, self._marked, by_bounds=self.setting.bounds)

    def _marked(self, dates: np.ndarray) -> np.ndarray:
        places, ends = self._places(dates), (self.setting.start, self.setting.end)
        if not self.has_base_period:
            return places
        inside = dates_within(dates.reshape(-1), *ends).reshape(dates.shape)
        return np.where(inside, places, places + _OUTSIDE)

    def _places(self, dates: np.ndarray) -> np.ndarray:
        groups = time_field(dates, self.by)
        return groups if np.isnan(groups).any() else groups.astype(np.int16)

    def _groups(self, times: np.ndarray) -> np.ndarray:
        return times.astype(np.int16) % _OUTSIDE

    def learns_from(self, extras: Extras) -> np.ndarray:
        return extras[self.name] < _OUTSIDE

    def for_times(self, times: Field) -> Self:
        values = times.read_stored({})
        inside = values[values < _OUTSIDE] if values.max() >= _OUTSIDE else values
        if not inside.size:
            raise InputError(
                f"No sample lies in the climatology's base period, {self._base_period}. "
                "Change the step's `from` and `to`."
            )
        step = self._for_base(inside)
        if step.n_terms >= math.prod(times.samples.values()):
            raise InputError(
                f"A climatology by {self.by} would leave only zeros: there is one sample "
                "in each group. Use a longer record or a coarser `by`, or remove the step."
            )
        if inside is not values and (lacking := step._lacking(values)):
            raise InputError(
                f"The climatology's base period, {self._base_period}, has no {lacking}, "
                "which other samples have. Make it longer."
            )
        return step

    @property
    def has_base_period(self) -> bool:
        return bool(self.setting.start or self.setting.end)

    def spans_base_period(self, samples: Coordinates) -> bool:
        """Whether the samples reach the first and the last year of the base period."""
        dates = samples.period(time_coordinate(self.kind, self.setting.time, samples))
        years = distinct(mapped(lambda part: time_field(part, "year").astype(float), dates))
        ends = [int(end[:4]) for end in (self.setting.start, self.setting.end) if end]
        return all(years[0] <= end <= years[-1] for end in ends)

    @property
    def _base_period(self) -> str:
        return f"from {self.setting.start or 'the start'} to {self.setting.end or 'the end'}"

    def _for_base(self, times: np.ndarray) -> Self:
        """The step adapted to the `times` of the base period."""
        return replace(self, groups=distinct(mapped(self._groups, times)).astype(np.int64))

    @property
    def n_terms(self) -> int:
        return len(self.groups)

    @property
    def n_sums(self) -> int:
        return len(self.groups)

    @property
    def keeps_months_apart(self) -> bool:
        return self.by == "month"

    def _slots(self, extras: Extras) -> np.ndarray:
        """The position in `groups` of each row's group, or of the next one round the cycle."""
        return np.searchsorted(self.groups, self._groups(extras[self.name])) % len(self.groups)

    def design(self, extras: Extras, n_rows: int) -> Design:
        return Design(self._slots(extras)[None], self.learns_from(extras)[None].astype(float))

    def baseline(self, extras: Extras, columns: ColumnIndex = slice(None)) -> np.ndarray:
        """A day that training lacked, such as the 366th, is interpolated between its neighbours."""
        means, after = self.parameters[:, columns], self._slots(extras)
        values, days = means[after], self._groups(extras[self.name])
        if (lacking := np.flatnonzero(self.groups[after] != days)).size:
            back, ahead = _days_to_neighbours(days[lacking], self.groups)
            share = (ahead / (back + ahead))[:, None]
            values[lacking] += share * (means[after[lacking] - 1] - values[lacking])
        return values

    def coords(self) -> dict[str, xr.Variable]:
        dim = f"{self.name}_group"
        return {dim: xr.Variable(dim, self.groups, {"long_name": self.by})}

    def restored(self, result: xr.Dataset) -> Climatology:
        """Groups whose samples were all left out of the fit count as lacking."""
        labels, known = result[f"{self.name}_group"], ~np.isnan(self.parameters).all(1)
        if "harmonics" in labels.attrs:
            return SmoothClimatology.of_stored(self, labels.attrs)
        if known.all():
            return replace(self, groups=labels.values)
        return replace(self, groups=labels.values[known], learned=self.parameters[known])

    @property
    def counts_days(self) -> bool:
        """Months and hours mean the same in every calendar."""
        return self.by == "dayofyear"

    def _lacking(self, times: np.ndarray) -> str | None:
        """In words, the first place in the cycle that these samples have and the step lacks."""
        unknown = np.setdiff1d(distinct(mapped(self._groups, times)), self.groups)
        if self.by == "dayofyear":
            unknown = _out_of_reach(unknown, self.groups)
        return f"{self.by} {unknown[0]}" if unknown.size else None

    def check_times(self, times: Field) -> None:
        if lacking := self._lacking(times.read_stored({})):
            raise InputError(
                f"The model's climatology has no {lacking}, "
                "because no training sample had it. Fit on a longer period, or use --baseline own."
            )

    def check_folds(self, blocks: Iterable[Extras], n_folds: int) -> None:
        """A held-out sample needs its group in the base period of another fold, or of none."""
        sizes = np.zeros(len(self.groups), int)
        lowest_fold, highest_fold = np.full(len(sizes), n_folds), np.full(len(sizes), -1)
        for extras in blocks:
            trains = (extras[FOLD] >= 0) & self.learns_from(extras)
            fold, group = extras[FOLD][trains].astype(int), self._slots(extras)[trains]
            sizes += np.bincount(group, minlength=len(sizes))
            np.minimum.at(lowest_fold, group, fold)
            np.maximum.at(highest_fold, group, fold)
        unvalidated = int(sizes[lowest_fold == highest_fold].sum()) * self.needs_y
        if unvalidated > _MAX_UNVALIDATED * sizes.sum():
            if self.has_base_period:
                raise InputError(
                    f"The climatology's base period, {self._base_period}, has parts of the cycle "
                    "in one fold alone, so that fold could not be validated. Make the base period "
                    "longer, or use more folds."
                )
            raise InputError(
                f"{unvalidated:,} samples could not be validated, since no other fold holds their "
                'climatology group. Fold by year, or set validation.scheme = "interleaved" '
                "with a count of folds that does not divide the cycle."
            )

    def check_first_fold(self, blocks: Iterable[tuple[Extras, np.ndarray]]) -> None:
        """The first forward fold needs its part of the cycle in its past, and anomalies there.

        `blocks` gives the extras of all samples, and which of them train that fold's model. A cycle
        that is extrapolated leaves like errors in X and Y, which would count as skill.
        """
        count, past, held_out = 0, [], []
        for extras, trains in blocks:
            count += int(trains.sum())
            past.append(np.unique(extras[self.name][trains & self.learns_from(extras)]))
            held_out.append(np.unique(extras[self.name][extras[FOLD] == 0]))
        if not (times := np.concatenate(past)).size and self.has_base_period:
            raise InputError(
                "Forward validation trains on the past only, and its first fold has none in "
                f"the climatology's base period, which begins in {self.setting.start}. "
                "Leave out the step's `from`, or give an earlier one, or use fewer folds."
            )
        step = self._for_base(times)
        if count <= step.n_terms or step._lacking(np.concatenate(held_out)):
            raise InputError(
                f"The first fold of forward validation trains on {count:,} samples, which are too "
                "few to learn the climatology from. Give a smaller count in validation.folds, so "
                "that the first part of the record covers the cycle, better twice."
            )


@dataclass(frozen=True, kw_only=True)
class SmoothClimatology(Climatology):
    """Learns a mean and K harmonics of the year by least squares: `learned` is (2K + 1, p).

    By hour, each hour of the day has such a cycle, so the daily cycle changes with the season. A
    sample's place is its group, which is the hour or else 0, plus the fraction of its year that has
    passed at noon. That fraction means the same in every calendar.
    """

    harmonics: int = 0
    days: np.ndarray | None = None
    """The days of the year that occur in the base period."""

    @classmethod
    def of_stored(cls, step: Climatology, attrs: dict[Any, Any]) -> Self:
        """The step that wrote these attributes in `coords`."""
        groups, days = (np.atleast_1d(attrs[name]) for name in ("groups", "days"))
        smooth = cls(**vars(step), harmonics=int(attrs["harmonics"]), days=days)
        return replace(smooth, by=str(attrs["by"]), groups=groups)

    def _places(self, dates: np.ndarray) -> np.ndarray:
        fraction = (time_field(dates, "dayofyear") - 0.5) / time_field(dates, "days_in_year")
        return fraction + (time_field(dates, "hour") if self.by == "hour" else 0)

    def _for_base(self, times: np.ndarray) -> Self:
        days, harmonics = _days_of(times), self.setting.harmonics
        if harmonics is None:
            reached = 366 - len(_out_of_reach(np.arange(1, 367), days))
            harmonics = min(_HARMONICS, reached // _DAYS_PER_HARMONIC)
        return replace(super()._for_base(times), days=days, harmonics=harmonics)

    @property
    def n_terms(self) -> int:
        return len(self.groups) * (2 * self.harmonics + 1)

    @property
    def n_sums(self) -> int:
        return len(self.groups) * (4 * self.harmonics + 1)

    @property
    def keeps_months_apart(self) -> bool:
        return False

    def design(self, extras: Extras, n_rows: int) -> Design:
        """The normal equations of K harmonics follow from the sums of 2K."""
        terms = harmonic_terms(extras[self.name] % 1, 2 * self.harmonics).T
        slots = self._slots(extras) * len(terms) + np.arange(len(terms))[:, None]
        return Design(slots, terms * self.learns_from(extras))

    def learn(self, weights: np.ndarray, sums: np.ndarray) -> Self:
        by_group = (np.split(array, len(self.groups)) for array in (weights, sums))
        return replace(self, learned=np.vstack(list(map(fit_harmonics, *by_group))))

    def baseline(self, extras: Extras, columns: ColumnIndex = slice(None)) -> np.ndarray:
        terms, slots = harmonic_terms(extras[self.name] % 1, self.harmonics), self._slots(extras)
        cycles = np.split(self.parameters[:, columns], len(self.groups))
        if len(cycles) == 1:
            return np.dot(terms, cycles[0])
        values = np.empty((len(terms), cycles[0].shape[1]))
        for slot in np.unique(slots):
            values[slots == slot] = np.dot(terms[slots == slot], cycles[slot])
        return values

    def coords(self) -> dict[str, xr.Variable]:
        assert self.days is not None
        terms = [f"{wave} {k + 1}" for k in range(self.harmonics) for wave in ("cos", "sin")]
        hours = [f"hour {hour}, " for hour in self.groups] if self.by == "hour" else [""]
        labels = np.array([hour + term for hour in hours for term in ("mean", *terms)], object)
        attrs = {"long_name": "term of the annual cycle", "by": self.by}
        lists = {"groups": self.groups.tolist(), "days": self.days.tolist()}
        dim = f"{self.name}_group"
        return {dim: xr.Variable(dim, labels, {**attrs, "harmonics": self.harmonics, **lists})}

    @property
    def counts_days(self) -> bool:
        return False

    def _lacking(self, times: np.ndarray) -> str | None:
        assert self.days is not None
        far = _out_of_reach(_days_of(times), self.days)
        return f"dayofyear {far[0]}" if far.size else super()._lacking(times)


def _days_of(places: np.ndarray) -> np.ndarray:
    """The distinct days, in a year of 366, of the places of a smooth climatology."""
    return distinct(mapped(lambda part: np.ceil(part % 1 * 366).astype(np.int16), places))


def _days_to_neighbours(days: np.ndarray, known: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How far back and how far ahead the nearest known days are, round the year."""
    after = np.searchsorted(known, days) % len(known)
    return (days - known[after - 1]) % 366, (known[after] - days) % 366


def _out_of_reach(days: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The days of the year that lie too far from all the known ones."""
    return days[np.minimum(*_days_to_neighbours(days, known)) > _MAX_DAYS_AWAY]

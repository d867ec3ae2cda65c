"""Subtracting each column's weighted least-squares line in time."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import xarray as xr

from latent_stream import config
from latent_stream.coords import labels
from latent_stream.errors import InputError
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.field import Field
from latent_stream.preprocessing.steps import Baseline, ColumnIndex, Design, Extras, StoredForm
from latent_stream.preprocessing.times import time_coordinate, time_values

_MAX_REACH = 3
"""How many training periods a trend may be extended by. There, the standard error of a line fitted
to n independent samples is 12/√n of their own standard deviation, and so still of that size."""


@dataclass(frozen=True, kw_only=True)
class Detrend(Baseline):
    """Learns each column's value at the time `origin`, and its slope: `learned` is (2, p)."""

    time: str | None = None
    origin: float = 0.0
    """The first sample's time. Times are counted from it, so that their sums cancel little."""
    span: tuple[float, float] | None = field(default=None, compare=False)
    """The earliest and the latest time in training, where they are known."""

    kind = "detrend"
    stored_form = StoredForm(
        "term", "value at the time `origin`, and slope per day or coordinate unit"
    )

    @classmethod
    def from_config(cls, setting: config.Detrend, name: str, columns: Columns) -> Self:
        return cls(name=name, time=setting.time)

    def times(self, samples: Coordinates) -> Field:
        """The time of each sample, in days since 1970 or as its numeric coordinate has it."""
        name = time_coordinate(self.kind, self.time, samples, allow_numbers=True)
        return time_values(self.kind, name, samples, _as_numbers)

    def for_times(self, times: Field) -> Self:
        values = times.read_stored({})
        span = float(values.min()), float(values.max())
        return replace(self, origin=float(values.flat[0]), span=span)

    def _elapsed(self, extras: Extras) -> np.ndarray:
        return extras[self.name].astype(np.float64) - self.origin

    @property
    def n_terms(self) -> int:
        return 2

    @property
    def n_sums(self) -> int:
        return 3

    def design(self, extras: Extras, n_rows: int) -> Design:
        """The three sums weight each row by 1, t and t²."""
        powers = np.arange(3)[:, None]
        return Design(powers.repeat(n_rows, 1), self._elapsed(extras) ** powers)

    def learn(self, weights: np.ndarray, sums: np.ndarray) -> Self:
        """slope = (Σwtx − t̄·Σwx) / (Σwt² − t̄·Σwt), over each column's observed cells.

        A column that was observed at one time only gets no slope. Its denominator is then a few
        roundings of Σwt², and the threshold of 1e-14 allows for about 50.
        """
        with np.errstate(invalid="ignore", divide="ignore"):
            mean_time, mean = weights[1] / weights[0], sums[0] / weights[0]
            time_squares = weights[2] - mean_time * weights[1]
            products = sums[1] - mean_time * sums[0]
            slope = np.where(time_squares > 1e-14 * weights[2], products / time_squares, 0)
        return replace(self, learned=np.stack([mean - slope * mean_time, slope]))

    def baseline(self, extras: Extras, columns: ColumnIndex = slice(None)) -> np.ndarray:
        time = self._elapsed(extras)
        return np.dot(np.stack([np.ones_like(time), time], 1), self.parameters[:, columns])

    def level(self, columns: ColumnIndex = slice(None)) -> np.ndarray:
        return np.nan_to_num(np.abs(self.parameters[0, columns]))

    def coords(self) -> dict[str, xr.Variable]:
        dim, terms = f"{self.name}_term", np.array(["level", "slope"], object)
        span = {"span": list(self.span)} if self.span else {}
        return {dim: xr.Variable(dim, terms, {"origin": self.origin, **span})}

    def restored(self, result: xr.Dataset) -> Self:
        attrs = result[f"{self.name}_term"].attrs
        span = tuple(attrs["span"]) if "span" in attrs else None
        return replace(self, origin=float(attrs["origin"]), span=span)

    def check_times(self, times: Field) -> None:
        if self.span is None or (length := self.span[1] - self.span[0]) == 0:
            return
        values = times.read_stored({})
        before, after = self.span[0] - values.min(), values.max() - self.span[1]
        if (reach := max(before, after) / length) > _MAX_REACH:
            remedy = 'Take the trend from the new data with --baseline own, or baseline="own".'
            if self.side == "y":
                remedy += " That does not hold for a Y that is predicted: fit without its trend."
            raise InputError(
                f"The new samples reach {reach:,.1f} times the length of the training period "
                f"{'before' if before > after else 'past'} it, and the model's trend holds for no "
                f"more than {_MAX_REACH}. {remedy}"
            )

    @property
    def counts_days(self) -> bool:
        return True


def _as_numbers(times: np.ndarray) -> np.ndarray:
    return labels.days_since_1970(times) if labels.is_time(times) else times

"""The training scores as series in time, and how many independent samples those are worth."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from latent_stream.coords.axes import time_dims
from latent_stream.linalg.autocorrelation import (
    autocorrelations,
    is_autocorrelated,
    variance_inflation,
    without_noisy_tail,
)
from latent_stream.linalg.scaling import column_squares, ratio
from latent_stream.matrix.coordinates import Coordinates

_KEPT_ROWS, _KEPT_CELLS, _N_RUNS = 2**16, 2**18, 4
"""The most samples and scores that are kept, and the runs that they form in a longer record. These
are rules of thumb: they take 2 MB, and each run outlasts a correlation of a thousand steps."""


@dataclass(frozen=True)
class TimeOrder:
    """How the n rows of a data matrix follow one another in time, or else in stored order."""

    n: int
    dim: str
    """The time dimension, or else the last one."""
    length: int
    """Its size."""
    stride: int
    """The rows from one time to the next: more than 1 if, say, members come after time."""
    is_time_series: bool

    @classmethod
    def of(cls, samples: Coordinates) -> TimeOrder:
        times = time_dims(samples.dims, samples.coords, samples.coords)
        dim = times[0] if times else samples.dims[-1]
        later = samples.shape[samples.dims.index(dim) + 1 :]
        return cls(samples.size, dim, samples.sizes[dim], math.prod(later), bool(times))

    def places(self, rows: np.ndarray) -> np.ndarray:
        """The rows' places in one long series, in which each member follows the one before."""
        step, member = np.divmod(rows, self.stride)
        return member * (self.n // self.stride) + step

    def is_kept(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Which rows a `ScoreSeries` of `count` components is made from."""
        most = min(_KEPT_ROWS, _KEPT_CELLS // count)
        if self.n <= most:
            return np.ones(len(rows), bool)
        return self.places(rows) % math.ceil(self.n / _N_RUNS) < most // _N_RUNS


@dataclass(frozen=True)
class ScoreSeries:
    """The scores of all training samples, or of some runs of them."""

    values: np.ndarray
    """(steps, A), in the order of time. NaN stands for samples that are not known."""
    weights: np.ndarray
    """The weights of the known samples."""
    is_time_series: bool

    @classmethod
    def of(
        cls, order: TimeOrder, rows: np.ndarray, scores: np.ndarray, weights: np.ndarray
    ) -> ScoreSeries | None:
        """From the scores (k, A) of these rows. None if no two of them are neighbours."""
        places = order.places(rows)
        ranks = np.argsort(places)
        is_next = np.diff(places[ranks]) == 1
        if not is_next.any():
            return None
        ranks = ranks[np.r_[False, is_next] | np.r_[is_next, False]]
        # A long break between two runs is shortened to the length of the longest run.
        steps = np.diff(places[ranks])
        longest = np.diff(np.flatnonzero(np.r_[True, steps > 1, True])).max()
        at = np.r_[0, np.minimum(steps, longest + 1).cumsum()]
        values = np.full((at[-1] + 1, scores.shape[1]), np.nan)
        values[at] = scores[ranks]
        return cls(values, weights[ranks], order.is_time_series)

    @cached_property
    def is_autocorrelated(self) -> np.ndarray:
        """(A,): whether neighbouring scores are more alike than chance would make them."""
        known = np.nan_to_num(self.values)
        n, n_pairs = len(self.weights), int(np.isfinite(np.diff(self.values[:, 0])).sum())
        lag_one = ratio(np.vecdot(known[1:].T, known[:-1].T), column_squares(known))
        lag_one *= (n - 1) / n_pairs
        return is_autocorrelated(lag_one, n_pairs + 1, is_time_series=self.is_time_series)

    def autocorrelations(self, wanted: np.ndarray) -> np.ndarray:
        """ρ (lags, A). A component that is not `wanted` gets that of independent samples."""
        own = {
            a: without_noisy_tail(autocorrelations(self.values[:, [a]]))[:, 0]
            for a in np.flatnonzero(wanted)
        }
        rho = np.zeros((max(map(len, own.values()), default=1), len(wanted)))
        for a, column in own.items():
            rho[: len(column), a] = column
        rho[0] = 1
        return rho

    @property
    def weighted_share(self) -> float:
        """The share of the samples that unequal weights leave, (Σw)²/(n·Σw²), after Kish."""
        return float(self.weights.mean() ** 2 / np.mean(self.weights**2))

    def n_effective(self, n: int) -> np.ndarray:
        """(A,): the independent samples that would give each score's variance as precisely."""
        rho = self.autocorrelations(self.is_autocorrelated)
        return n * self.weighted_share / variance_inflation(rho, rho)

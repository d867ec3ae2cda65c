"""Which samples depend on one another, and the draws and orders that respect this."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import xarray as xr

from latent_stream.coords.labels import days_since_1970, time_field
from latent_stream.errors import InputError
from latent_stream.linalg.autocorrelation import correlated_lags
from latent_stream.linalg.components import Components
from latent_stream.linalg.harmonics import harmonic_terms
from latent_stream.linalg.held_out import SampleOrder
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.preprocessing.times import time_coordinate
from latent_stream.significance.sizes import MOST_UNITS
from latent_stream.solvers.problem import Problem

# These three are rules of thumb. benchmarks/significance.py measures the coverage that they give.
_BLOCK_LAGS = 5
"""A block is this many times as long as the last lag at which samples are correlated."""
_FEWEST_BLOCKS = 16
"""Blocks are shortened until there are this many. Fewer give too rough a standard error."""
_FEWEST_GROUPS = 4
"""With fewer groups than this there is nothing to resample, and each sample counts alone."""

_DRAWS, _ORDERS = 0, 1
"""Beside the seed, these keep the random numbers of the bootstrap and of the test apart."""

GroupOf = Callable[[np.ndarray], np.ndarray]
"""Gives the group of each of some row numbers."""


def grouping(problem: Problem) -> GroupOf:
    """Replicates are a group. So are, failing those, the samples that share their position on the
    first of several sample dimensions, such as the stations on one day."""
    groups, matrix = problem.inputs.groups(), problem.inputs.matrix
    if groups and groups.count >= _FEWEST_GROUPS:
        return groups.of
    length = matrix.samples[matrix.lead]
    is_grouped = length >= _FEWEST_BLOCKS and problem.config.groups == "auto"
    return partial(_runs_of, matrix.n_samples // length if is_grouped else 1)


def _runs_of(length: int, numbers: np.ndarray) -> np.ndarray:
    return numbers // length


@dataclass(frozen=True)
class Units:
    """The runs of consecutive groups that a bootstrap draws whole."""

    group_of: GroupOf
    starts: np.ndarray
    """The first group of each unit."""

    def __len__(self) -> int:
        return len(self.starts)

    def of(self, numbers: np.ndarray) -> np.ndarray:
        """The unit of each of these rows."""
        return np.searchsorted(self.starts[1:], self.group_of(numbers), side="right")

    def counts(self, seed: int, replicates: range) -> np.ndarray:
        """How often each replicate draws each unit, after a row of ones for the data itself."""
        n = len(self)
        draws = (np.random.default_rng([seed, _DRAWS, i]).integers(n, size=n) for i in replicates)
        return np.array([np.ones(n), *(np.bincount(drawn, minlength=n) for drawn in draws)])


@dataclass(frozen=True)
class Dependence:
    """The groups of the rows that are held in memory, in the order of the data."""

    group_of: GroupOf
    numbers: np.ndarray

    @cached_property
    def _groups(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The groups that occur, the position among them of each row's, and their sizes."""
        return np.unique(self.group_of(self.numbers), return_inverse=True, return_counts=True)

    def __len__(self) -> int:
        return len(self._groups[0])

    def block_length(self, model: Components, x: np.ndarray, *, is_dated: bool) -> int:
        """The groups in a block, or 1 if neither the scores nor the residuals are correlated.

        Every table is judged as a time series would be: blocks that are not needed cost little.
        """
        _, groups, sizes = self._groups
        if len(self) < _FEWEST_GROUPS or not len(model):
            return 1
        means = np.array([np.bincount(groups, t) / sizes for t in (x @ model.projection).T]).T
        means -= means.mean(0)
        lags = correlated_lags(means, len(self), is_time_series=True)
        if not is_dated:  # taking out the means of small classes makes neighbours anticorrelated
            lags *= np.vecdot(means[1:].T, means[:-1].T) > 0
        pooled = SampleOrder.of(groups, is_time_series=True).correlated_lags(model, x)
        lag = max(lags.max(), pooled)
        return max(min(_BLOCK_LAGS * int(lag), max(len(self) // _FEWEST_BLOCKS, 2)), 1)

    def units(self, block_length: int) -> Units:
        """Units of nearly equal length, which is at least `block_length` groups."""
        count = min(len(self) // block_length, MOST_UNITS)
        return Units(self.group_of, self._groups[0][np.arange(count) * len(self) // count])

    def orders(self, seed: int, count: int, *, cyclic: bool) -> Iterator[np.ndarray]:
        """Up to `count` orders of the rows, each of which gives every group another one's rows.

        `cyclic` orders shift the series around a circle, and so keep its autocorrelation. There are
        only as many of them as there are other groups. The rest are random permutations.
        """
        _, groups, sizes = self._groups
        n, generator = len(self), np.random.default_rng([seed, _ORDERS])
        by_group, starts = np.argsort(groups, kind="stable"), sizes.cumsum() - sizes
        places = np.argsort(by_group) - starts[groups]
        shifts = generator.permutation(np.arange(1, n))[:count]
        for i in range(len(shifts) if cyclic else count):
            others = np.roll(np.arange(n), -shifts[i]) if cyclic else generator.permutation(n)
            if n == len(groups):
                yield by_group[others[groups]]
            else:  # a group that is smaller than the one whose place it takes repeats its rows
                yield by_group[starts[others][groups] + places % sizes[others][groups]]


def dates_of(samples: Coordinates, numbers: np.ndarray) -> np.ndarray | None:
    """The dates of these rows, if the samples have one time coordinate."""
    with suppress(InputError):
        coord = samples.coords[time_coordinate("significance", None, samples)]
        places = np.unravel_index(numbers, tuple(samples.sizes.values()))
        index = dict(zip(samples.dims, places, strict=True))
        return coord.isel({dim: xr.Variable("row", index[str(dim)]) for dim in coord.dims}).values
    return None


def cycle_terms(dates: np.ndarray, harmonics: int) -> np.ndarray:
    """The harmonics (n, k) of the year and of the day, for each that comes round twice."""
    names = "month", "dayofyear", "days_in_year"
    months, days, year_lengths = (time_field(dates, name) for name in names)
    of_day = days_since_1970(dates).round(6) % 1
    # A month's stamp falls on at most three days of the year, and all count as the same season.
    is_monthly = len(np.unique(days)) <= 3 * len(np.unique(months))
    of_year = months / 12 if is_monthly else (days + of_day) / year_lengths
    phases = [own for own in (of_year, of_day) if np.count_nonzero(np.diff(own) < -0.01) >= 2]
    terms = [harmonic_terms(np.nan_to_num(own.round(6)), harmonics) for own in phases]
    return np.hstack([np.zeros((len(dates), 0)), *terms])

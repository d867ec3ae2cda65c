"""How large and how long an excursion of T² or Q must be to count as an episode.

The rule works on y = (statistic / its limit)^¼. The fourth root of a multiple of χ² is close to
normal, and so is its mean over a window. The level that this mean passes once in months therefore
follows from the centre, the spread and the first few autocorrelations of y, which a record of a few
days shows well enough.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import scipy

from latent_stream.linalg.scaling import ratio

WINDOW = 8
"""The samples that are averaged. A lasting step fills the window in under ten."""
# The constants below were chosen in trials with benchmarks/episodes.py.
_SAMPLES_PER_FALSE_EPISODE = 4 * 43_200
"""For each of the two statistics: four months of minutes."""
_ASSUMED_CORRELATION = 0.97
"""That of neighbours where training does not show it. About this value needs the highest level."""
_PERSISTENCE = 0.7
"""High values outlast ordinary ones. Where the roots have the correlation ρ, the scores behind them
have about √ρ, and an excursion fades as a power of ρ between the two."""
_NEGLIGIBLE_CORRELATION = 0.05
"""A few thousand independent samples show this much by chance, which would raise the level."""
_ASSUMED_RECOVERY = 60.0
_SHORTEST_RECOVERY, _LONGEST_RECOVERY = 2 * WINDOW, 240
_LONGEST_IN_RECOVERIES = 6
_FEWEST_PAIRS = 50
"""Fewer pairs of samples at a lag say nothing of its correlation."""
_FEWEST_FREEDOM = 12
"""A tiny training set counts as this many samples, or no fault would be large enough."""
_TAIL_LEVELS = np.array([0.9, 0.99])
_LAGS = np.arange(1, WINDOW + 1)


def root(excess: np.ndarray) -> np.ndarray:
    """The fourth root, on which the rule works. NaN counts as 0."""
    return np.sqrt(np.sqrt(np.fmax(excess, 0)))


@dataclass(frozen=True)
class Variogram:
    """How much the roots of T² and Q differ between samples that are 1 to `WINDOW` steps apart."""

    shares: np.ndarray
    """(2, WINDOW): half the mean squared difference over the variance, which is 1 − ρ."""
    pairs: np.ndarray
    """(WINDOW,): the pairs of samples behind each lag."""

    @classmethod
    def unknown(cls) -> Variogram:
        return cls(np.zeros((2, WINDOW)), np.zeros(WINDOW))

    @classmethod
    def of(cls, steps: np.ndarray, values: np.ndarray, variances: np.ndarray) -> Variogram:
        """From T² and Q (2, k) at distinct `steps` in time, and their roots' `variances` (2,)."""
        order, found = np.argsort(steps), cls.unknown()
        steps, roots = steps[order], root(values[:, order])
        for column, lag in enumerate(_LAGS):
            later = np.searchsorted(steps, steps + lag).clip(max=len(steps) - 1)
            paired = np.flatnonzero(steps[later] == steps + lag)
            squares = np.square(roots[:, paired] - roots[:, later[paired]]).sum(1)
            found.shares[:, column] = ratio(squares, 2 * len(paired) * variances)
            found.pairs[column] = len(paired)
        return found

    def __add__(self, other: Variogram) -> Variogram:
        pairs = self.pairs + other.pairs
        return Variogram(ratio(self.shares * self.pairs + other.shares * other.pairs, pairs), pairs)

    @property
    def is_known(self) -> np.ndarray:
        return self.pairs >= _FEWEST_PAIRS

    def correlations(self) -> np.ndarray:
        """ρ (2, WINDOW). A lag without pairs fades slowly from the last one that has them."""
        rho = np.ones((2, WINDOW + 1))
        for lag, shares, is_known in zip(_LAGS, self.shares.T, self.is_known, strict=True):
            rho[:, lag] = 1 - shares if is_known else rho[:, lag - 1] * _ASSUMED_CORRELATION
        return np.where(rho < _NEGLIGIBLE_CORRELATION, 0, rho.clip(max=0.9999))[:, 1:]


@dataclass(frozen=True)
class EpisodeRule:
    """Each field has an entry for T² and one for Q. Sizes are multiples of the control limit."""

    level: np.ndarray
    """An episode begins when the mean root of the last `WINDOW` samples passes that of this."""
    usual: np.ndarray
    """The median of healthy samples."""
    recovery: np.ndarray
    """The number of such samples that end an episode."""

    @property
    def longest(self) -> np.ndarray:
        """An excursion that stays under `level` is an episode once it has this many samples."""
        return _LONGEST_IN_RECOVERIES * self.recovery

    @classmethod
    def learned(
        cls, excess: list[np.ndarray], variogram: Variogram, n: int, spacing: float
    ) -> EpisodeRule:
        """From held-out T² and Q over their limits, of a model of n samples `spacing` steps apart.

        The spread of the roots is their standard deviation, or more if their upper tail is longer
        than that of a normal distribution.
        """
        roots = [root(own) for own in excess]
        centre = np.array([np.median(own) for own in roots])
        tails = np.array([np.quantile(own, _TAIL_LEVELS) for own in roots]) - centre[:, None]
        spread = (tails / scipy.special.ndtri(_TAIL_LEVELS)).max(1)
        spread = np.maximum(spread, [own.std() for own in roots])
        count = min(n, *map(len, roots))  # the values may be those of a sample of the rows
        return cls._of(centre, spread, variogram, count, spacing * n / count)

    @classmethod
    def assumed(cls, freedoms: np.ndarray, confidence: float, n: int) -> EpisodeRule:
        """For statistics that are multiples of χ² with these degrees of freedom (2,)."""
        median, high, limit = (
            root(scipy.special.chdtri(freedoms, 1 - level)) for level in (0.5, 0.99, confidence)
        )
        spread = (high - median) / scipy.special.ndtri(0.99)
        return cls._of(median / limit, spread / limit, Variogram.unknown(), n, math.inf)

    @classmethod
    def _of(
        cls, centre: np.ndarray, spread: np.ndarray, variogram: Variogram, n: int, spacing: float
    ) -> EpisodeRule:
        """The mean of W roots has the variance v = Σᵢⱼρ|i − j|/W² in units of `spread`², and its
        steps have d² = 2(1 − ρ_W)/W². By Rice's formula it rises through z standard deviations
        d/(2π√v)·exp(−z²/2) times a sample. Student's t then replaces the normal z, since the centre
        and the spread come from only n/τ independent samples, with τ = (1 + ρ)/(1 − ρ).
        """
        rho = variogram.correlations()
        variance = (WINDOW + 2 * rho**_PERSISTENCE @ (WINDOW - _LAGS)) / WINDOW**2
        crossings = np.sqrt(2 * (1 - rho[:, -1]) / variance) / (2 * np.pi * WINDOW)
        z = np.sqrt(2 * np.log(crossings * _SAMPLES_PER_FALSE_EPISODE))
        per_step = rho[:, -1] ** (1 / WINDOW)
        tau = np.minimum((1 + per_step) / (1 - per_step), 2 * rho.sum(1) / (1 - rho[:, -1]) + 1)
        freedom = np.maximum(n / np.maximum(tau / spacing, 1), _FEWEST_FREEDOM)
        t = -scipy.special.stdtrit(freedom, scipy.special.ndtr(-z))
        level = centre + t * spread * np.sqrt(variance + 1 / freedom)
        recovery = (_SHORTEST_RECOVERY + 2 * (tau - 1)).clip(max=_LONGEST_RECOVERY).round()
        if not variogram.is_known.any():
            recovery = np.full(2, _ASSUMED_RECOVERY)
        return cls(np.maximum(level, 1) ** 4, centre**4, recovery)

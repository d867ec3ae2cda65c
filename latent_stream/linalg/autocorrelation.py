"""How far samples in a series resemble their neighbours, and how many count as independent.

A series (n, k) has a row for each step in time and k columns. It is centred, and NaN in its gaps.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import scipy

from latent_stream.linalg.scaling import ratio

FADED = 0.15
"""Samples count as independent from the lag at which their correlation falls under this. The value
was chosen in trials on the data sets of benchmarks/false_alarms.py."""
_CHANCE_WITH_DATES, _CHANCE_WITHOUT_DATES = 3.0, 4.5
"""Multiples of 1/√n, the standard error of the correlation at lag 1 of independent samples. They
pass 3 in about one column of 400. A table without dates is often sorted, and so needs more."""


def autocorrelations(series: np.ndarray) -> np.ndarray:
    """ρ (n, k) at the lags 0 to n − 1: ρₗ = Σxᵢxᵢ₊ₗ/Σxᵢ², the usual estimate.

    With gaps, each sum is scaled up to the n − l pairs that a complete series has.
    """
    n, observed = len(series), np.isfinite(series)
    size = scipy.fft.next_fast_len(2 * n, real=True)

    def lagged_sums(values: np.ndarray) -> np.ndarray:
        return scipy.fft.irfft(np.abs(scipy.fft.rfft(values, size, axis=0)) ** 2, size, axis=0)[:n]

    sums = lagged_sums(np.where(observed, series, 0))
    if not observed.all():
        sums *= ratio(np.arange(n, 0, -1)[:, None], lagged_sums(observed).round())
    return ratio(sums, sums[0]).clip(-1, 1)


def is_autocorrelated(lag_one: np.ndarray, n: int, *, is_time_series: bool) -> np.ndarray:
    """Whether these correlations at lag 1, of n samples, are more than chance would give."""
    chance = _CHANCE_WITH_DATES if is_time_series else _CHANCE_WITHOUT_DATES
    return np.abs(lag_one) * math.sqrt(n) > chance


def last_correlated_lag(correlation_at: Callable[[int], float], longest: int) -> int:
    """The last lag, from 1 to `longest`, before the correlation has faded. Lags grow by 25%."""
    lag = 1
    while (longer := math.ceil(1.25 * lag)) <= longest and correlation_at(longer) > FADED:
        lag = longer
    return lag


def correlated_lags(series: np.ndarray, longest: int, *, is_time_series: bool) -> np.ndarray:
    """For each column (k,), the last lag at which it is correlated, or 0 if it is independent."""
    rho = autocorrelations(series)
    longest = min(longest, len(rho) - 1)
    if longest < 1:
        return np.zeros(series.shape[1], int)
    lags = np.array([last_correlated_lag(column.item, longest) for column in rho.T], int)
    return lags * is_autocorrelated(rho[1], len(series), is_time_series=is_time_series)


def without_noisy_tail(rho: np.ndarray) -> np.ndarray:
    """The autocorrelations ρ (n, k), shrunk so that ρₗ + ρₗ₊₁ never rises over the even lags l, and
    cut off where that sum reaches 0.

    Far estimates are mostly noise. This is the initial monotone sequence of Geyer (1992).
    """
    rho = rho[: len(rho) // 2 * 2]
    sums = rho[::2] + rho[1::2]
    factors = ratio(np.minimum.accumulate(sums).clip(0), sums).repeat(2, axis=0)
    factors[:2] = 1
    return (rho * factors)[factors.any(1)]


def variance_inflation(rho: np.ndarray, other: np.ndarray) -> np.ndarray:
    """1 + 2·Σρₗρ′ₗ over the lags from 1, for two series' autocorrelations (lags, ...).

    By Bartlett's formula, the mean product of two unrelated series varies this many times more than
    that of independent samples. So does a series' variance, with ρ′ = ρ. The effective number of
    samples is n over this.
    """
    return 1 + 2 * np.einsum("l...,l...->...", rho[1:], other[1:])

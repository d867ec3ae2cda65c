"""Autocorrelations, against statsmodels and the closed forms of red noise."""

import numpy as np
import pytest
from scipy.signal import lfilter
from statsmodels.tsa.stattools import acf

from latent_stream.linalg.autocorrelation import (
    autocorrelations,
    correlated_lags,
    variance_inflation,
    without_noisy_tail,
)


def red_noise(n, k, phi, seed=0):
    series = lfilter([1], [1, -phi], np.random.default_rng(seed).normal(size=(n + 200, k)), axis=0)
    return series[200:] - series[200:].mean(0)


def test_autocorrelations_are_those_of_statsmodels():
    series = red_noise(101, 2, 0.6)
    expected = np.column_stack([acf(column, nlags=100) for column in series.T])
    np.testing.assert_allclose(autocorrelations(series), expected, atol=1e-12)


def test_gaps_do_not_lower_the_autocorrelation():
    series = red_noise(20_000, 1, 0.8)
    series[np.random.default_rng(1).random(len(series)) < 0.4] = np.nan
    np.testing.assert_allclose(autocorrelations(series)[:4, 0], 0.8 ** np.arange(4), atol=0.03)


@pytest.mark.parametrize("phi", [0, 0.5, 0.9, -0.7])
def test_variance_inflation_of_red_noise(phi):
    rho = without_noisy_tail(autocorrelations(red_noise(5000, 20, phi)))
    expected = (1 + phi**2) / (1 - phi**2)
    np.testing.assert_allclose(variance_inflation(rho, rho).mean(), expected, rtol=0.05)


def test_correlated_lags_end_where_the_correlation_fades():
    series = np.hstack([red_noise(20_000, 1, phi) for phi in (0, 0.45, 0.73)])
    # 0.45² and 0.73⁵ are over 0.15, and the next lags that are tried, 3 and 7, are under it.
    assert correlated_lags(series, 100, is_time_series=True).tolist() == [0, 2, 5]

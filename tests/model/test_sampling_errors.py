"""`n_effective` and `north_error`, against simulation, closed forms and eofs."""

import fitting
import numpy as np
import pytest
import xarray as xr
from eofs.standard import Eof
from scipy.signal import lfilter

from latent_stream import PCA

SIZES = np.array([8, 3, 1, 0.3, 0.2])


def red(n, phi, seed=0):
    """Features of unit variance times `SIZES`, with the correlations `phi` at lag 1."""
    noise = np.random.default_rng(seed).normal(size=(len(SIZES), n + 100))
    phi = np.broadcast_to(phi, len(SIZES))
    series = [lfilter([np.sqrt(1 - a * a)], [1, -a], e) for a, e in zip(phi, noise, strict=True)]
    return xr.DataArray(np.array(series).T[100:] * SIZES, dims=("time", "site"), name="x")


def test_north_error_is_the_spread_of_the_eigenvalue_on_red_noise():
    fits = [fitting.fit(red(400, 0.85, seed), n_components=1) for seed in range(100)]
    spread = np.std([fit.explained_variance for fit in fits])
    assert np.mean([fit.north_error for fit in fits]) == pytest.approx(spread, rel=0.2)
    assert spread > 2 * 64 * np.sqrt(2 / 400)


def test_independent_samples_have_the_error_of_eofs():
    data = red(200, 0)
    result = fitting.fit(data, n_components=4)
    assert (result.n_effective == 200).all()
    np.testing.assert_allclose(result.north_error, Eof(data.values).northTest(4))


@pytest.mark.parametrize("scores", [True, False])
def test_each_component_of_a_long_record_has_its_own_figure(scores):
    phi = np.array([0.9, 0, 0.6, 0, 0])
    result = PCA(3, scores=scores).fit(red(200_000, phi)).result_
    expected = 200_000 * (1 - phi**2) / (1 + phi**2)
    errors = SIZES**2 * np.sqrt(2 / expected)
    # Without scores, the autocorrelation is that of only 2,048 samples.
    np.testing.assert_allclose(result.north_error, errors[:3], rtol=0.05 if scores else 0.3)


@pytest.mark.parametrize("solver", ["covariance", "gram", "stream"])
@pytest.mark.parametrize("scores", [True, False])
def test_solvers_agree_with_and_without_scores(solver, scores):
    data = red(150, 0.8)
    data[[3, 70]] = np.nan
    expected = PCA(2).fit(data).result_.n_effective
    assert (expected < 60).all()
    found = PCA(2, solver=solver, scores=scores).fit(data).result_.n_effective
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("dims", [["time", "member"], ["member", "time"]])
def test_an_ensemble_is_followed_along_time(dims):
    data = xr.concat([red(500, 0.8, seed) for seed in range(10)], "member")
    result = PCA(1, sample_dims=dims).fit(data).result_
    np.testing.assert_allclose(result.n_effective, 5000 * 0.36 / 1.64, rtol=0.15)


def test_unequal_weights_count_for_less():
    result = PCA(1).fit(red(200, 0), sample_weight=np.tile([1, 3], 100)).result_
    np.testing.assert_allclose(result.n_effective, 400**2 / 1000)


def test_no_figure_is_given_where_no_scores_are_known():
    model = PCA(2, scores=False, limits_method="classical", solver="covariance")
    result = model.fit(red(100, 0.8)).result_
    assert result.n_effective.isnull().all()
    assert result.north_error.isnull().all()

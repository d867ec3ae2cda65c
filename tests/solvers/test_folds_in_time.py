"""Buffers and forward validation, against a fresh fit on the samples that each fold allows."""

import fitting
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numerics import change_plan, regression
from scipy.signal import lfilter
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import TimeSeriesSplit
from textbook import assert_close

from latent_stream import PLS
from latent_stream.errors import InputError


def dated(values, name, freq="MS"):
    times = pd.date_range("2001", periods=len(values), freq=freq)
    return xr.DataArray(values, {"time": times}, ("time", f"{name}_column"), name)


def red_noise(n, k, seed, memory=0.9):
    return lfilter([1], [1, -memory], np.random.default_rng(seed).normal(size=(n, k)), axis=0)


def buffered(folds, width):
    times = np.arange(len(folds))
    for test in (times[folds == fold] for fold in np.unique(folds)):
        yield times[np.abs(times[:, None] - test).min(1) > width], test


def held_out(x, y, splits, *, detrend=False):
    expected, times = np.full(y.shape, np.nan), np.arange(len(x))
    terms = np.c_[np.ones(len(x)), times]
    for train, test in splits:
        own = x - detrend * terms @ np.linalg.lstsq(terms[train], x[train])[0]
        model = PLSRegression(2, scale=False).fit(own[train], y[train])
        expected[test] = model.predict(own[test])
    return expected


def check(result, y, expected):
    np.testing.assert_allclose(result.cv_predictions, expected, 1e-6)
    known = np.isfinite(expected[:, 0])
    error = np.mean((y - expected)[known] ** 2)
    assert_close(result.rmsecv[-1], [np.sqrt(error)], 1e-6)
    assert_close(result.q2[-1], [1 - error / y[known].var()], 1e-6)


@pytest.mark.parametrize("detrend", [False, True])
@pytest.mark.parametrize("p", [6, 50], ids=["tall", "wide"])
@pytest.mark.parametrize(
    ("validation", "batch"),
    [
        ({"folds": 5, "buffer": 3}, 5),
        ({"folds": 7, "scheme": "interleaved", "buffer": 1}, 3),
        ({"folds": 12, "buffer": 5}, 5),
        ({"folds": 4, "scheme": "forward", "buffer": 2}, 3),
    ],
)
def test_only_the_allowed_samples_train(solver, validation, batch, p, detrend, tune):
    change_plan(tune, batch=batch)
    x, y = regression(43, p, 1)
    result = fitting.fit(
        dated(x, "x", "D"),
        dated(y, "y", "D"),
        x={"preprocess": [{"step": "detrend"}] * detrend},
        validation=validation,
        limits={"method": "classical"},
        **{"solver": solver, "method": "pls", "n_components": 2},
    )
    splits = buffered(result.fold.values, validation["buffer"])
    if validation.get("scheme") == "forward":
        splits = TimeSeriesSplit(4, gap=2).split(x)
    check(result, y, held_out(x, y, splits, detrend=detrend))


def test_a_duration_and_folds_by_year():
    x, y = regression(60, 5, 1)
    data = dated(x, "x"), dated(y, "y")
    result = PLS(2, folds={"by": "time.year"}, buffer="3 months").fit(*data).result_
    check(result, y, held_out(x, y, buffered(np.arange(60) // 12, 3)))
    result = PLS(2, folds={"by": "time.year"}, scheme="forward").fit(*data).result_
    check(result, y, held_out(x, y, TimeSeriesSplit(4).split(x)))
    assert not fitting.header(result)["notes"]


def test_the_samples_of_one_time_share_their_fold():
    x, y = regression(60, 5, 1)
    times = {"time": pd.date_range("2001", periods=20)}
    data = xr.DataArray(x.reshape(3, 20, 5), times, ("site", "time", "band"))
    responses = xr.DataArray(y.reshape(3, 20), times, ("site", "time"))
    model = PLS(2, sample_dims=["site", "time"], folds=4, buffer="2D").fit(data, responses)
    rows = np.arange(60).reshape(3, 20)
    splits = [(rows[:, a].ravel(), rows[:, b].ravel()) for a, b in buffered(np.arange(20) // 5, 2)]
    assert_close(model.result_.cv_predictions.values.reshape(-1, 1), held_out(x, y, splits), 1e-6)


def test_a_leak_is_noted_and_the_automatic_buffer_closes_it():
    x, y = dated(red_noise(240, 60, 0), "x"), dated(red_noise(240, 1, 1), "y")
    leaky = PLS(5, folds=40, scheme="interleaved").fit(x, y).result_
    assert leaky.cv_correlation > 0.5  # although X and Y are unrelated
    assert "may be too high" in fitting.header(leaky)["notes"][0]
    guarded = PLS(5, folds=40, buffer="auto").fit(x, y).result_
    assert guarded.cv_correlation < 0.3
    assert 6 <= fitting.header(guarded)["buffer"] <= 30
    assert not fitting.header(guarded)["notes"]


@pytest.mark.parametrize("label", [dated, lambda values, name: values], ids=["dates", "arrays"])
def test_forward_folds_wait_for_the_lead(label):
    x, y = label(red_noise(60, 5, 0, 0), "x"), label(red_noise(60, 1, 1, 0), "y")
    textbook, guarded = (
        fitting.header(PLS(1, y_lead=4, folds=3, scheme="forward", buffer=b).fit(x, y).result_)
        for b in (1, "auto")
    )
    assert "up to 2 value(s) of Y that were not yet known" in textbook["notes"][0]
    assert (guarded["buffer"], guarded["notes"]) == (3, [])


def test_independent_anomalies_get_no_buffer():
    x, y = dated(red_noise(120, 5, 0, 0), "x"), dated(red_noise(120, 1, 1, 0), "y")
    result = PLS(1, folds=40, buffer="auto").fit(x, y).result_
    assert fitting.header(result)["buffer"] == 0
    assert not fitting.header(result)["notes"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"folds": 2, "buffer": 30}, "fewer than two samples"),
        ({"buffer": "soon"}, "not a duration"),
        ({"buffer": 1, "scheme": "random"}, "random folds"),
        ({"folds": "loo", "scheme": "forward"}, "count of folds"),
        ({"folds": {"by": "time.month"}, "scheme": "forward"}, "mixed in time"),
    ],
)
def test_refusals(settings, message):
    x, y = regression(40, 5, 1)
    with pytest.raises(InputError, match=message):
        PLS(2, **settings).fit(dated(x, "x"), dated(y, "y"))


def test_gaps_are_counted_in_all_samples_although_a_fold_meets_them_first():
    """An empty sample costs the gram solver a pass, which its own fold's model saves."""
    rng, x = np.random.default_rng(0), fitting.planted(60, 100)
    y = x[:, :2] + rng.normal(size=(60, 2))
    x[rng.random(x.shape) < 0.01], x[50] = np.nan, np.nan
    options = {"method": "pls", "n_components": 2, "validation": {"folds": 3}}
    result = fitting.fit(x, y, solver="gram", **options)
    np.testing.assert_array_equal(result.prediction_degrees_of_freedom, 59 - 2 - 1)
    expected = fitting.fit(x, y, solver="covariance", **options)
    np.testing.assert_allclose(result.residual_variance, expected.residual_variance, 1e-6)

"""Prediction intervals, outliers in Y, and the figures of a calibration."""

import fitting
import numpy as np
import pytest
import textbook
import xarray as xr
from scipy import stats
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import KFold, cross_val_predict
from textbook import assert_close

from latent_stream import PCR, PLS
from latent_stream.jobs.apply import run_apply

FIGURES = ["bias", "sep", "slope", "rpd"]


def mixtures(n, p, noise=0.3, seed=0):
    rng = np.random.default_rng(seed)
    amounts = rng.standard_normal((n, 3))
    x = amounts @ rng.standard_normal((3, p)) + noise * rng.standard_normal((n, p))
    return x + 5, amounts.sum(1) + 0.3 * rng.standard_normal(n) + 20


def stored(x, y, path, first=0, chunks=None):
    data = xr.Dataset({"x": (("sample", "feature"), x), "y": ("sample", y)})
    return fitting.save(data.assign_coords(sample=first + np.arange(len(x))), path, chunks)


def fit_store(source, output, count, **sections):
    model = {"method": "pls", "n_components": count}
    return fitting.fit_store(source, output, model=model, y={"variables": "y"}, **sections)


def coverage(model, x, y):
    lower, upper = model.predict_interval(x)
    return ((lower < y) & (y < upper)).mean(0)


def figures(y, predicted):
    sep = np.std(predicted - y, ddof=1)
    return np.array(
        [np.mean(predicted - y), sep, np.polyfit(y, predicted, 1)[0], y.std(ddof=1) / sep]
    )


def assert_figures(result, y, predicted):
    assert_close(result[FIGURES].to_array() / figures(y, predicted), np.ones(4), 1e-6)


def test_cross_validated_figures(solver):
    x, y = mixtures(40, 50)
    result = fitting.fit(x, y, validation={"folds": 5}, method="pls", n_components=2, solver=solver)
    assert_figures(result, y, cross_val_predict(PLSRegression(2, scale=False), x, y, cv=KFold(5)))


def test_the_figures_and_outliers_of_a_test_set_whose_lab_values_come_late(tmp_path):
    (x, y), (model, log) = mixtures(100, 8), (str(tmp_path / name) for name in "ml")
    y[[65, 90]] += [4, -4]
    fit_store(stored(x[:60], y[:60], tmp_path / "train"), model, 3)
    first = stored(x[60:80], y[60:80], tmp_path / "a", 60)
    run_apply(model, first, log, y=first)
    run_apply(model, second := stored(x[75:], y[75:], tmp_path / "b", 75), log)
    predicted = textbook.fit(x[:60], y[:60], method="pls", n_components=3).predict(x[60:])[:, 0]
    assert_figures(fitting.load(log), y[60:80], predicted[:20])
    run_apply(model, second, log, y=second)
    result, estimator = fitting.load(log), PLS(3).fit(x[:60], y[:60])
    assert_figures(result, y[60:], predicted)
    assert_figures(estimator.evaluate(x[60:], y[60:]), y[60:], predicted)
    assert result.sample[result.y_outlier].values.tolist() == [65, 90]
    bounds = result[["prediction_lower", "prediction_upper"]].to_array()
    assert_close(bounds, estimator.predict_interval(x[60:]))


@pytest.mark.parametrize("method", [PLS, PCR])
def test_classical_intervals_at_full_rank_are_those_of_least_squares(method, solver):
    x, y = mixtures(30, 4)
    model = method(4, limits_method="classical", confidence=0.9, solver=solver).fit(x[:20], y[:20])
    design = np.column_stack([np.ones(30), x])
    coefficients, (squares,) = np.linalg.lstsq(design[:20], y[:20])[:2]
    leverage = np.vecdot(design @ np.linalg.inv(design[:20].T @ design[:20]), design)
    expected = stats.t.interval(
        0.9, 15, design @ coefficients, np.sqrt(squares / 15 * (1 + leverage))
    )
    assert_close(model.predict_interval(x), expected)
    assert_close(model.result_.prediction_upper, expected[1][:20])


@pytest.mark.parametrize("options", [{"folds": 10}, {}, {"solver": "gram", "scores": False}])
def test_intervals_hold_where_the_model_fits_its_own_samples_exactly(options):
    x, y = mixtures(1080, 300, noise=2)
    model = PLS(8, **options).fit(x[:80], y[:80])
    assert model.result_.rmse[-1] < 0.01
    assert 0.91 < coverage(model, x[80:], y[80:]) < 0.99


def test_each_response_has_its_own_interval(solver):
    x, y = mixtures(1100, 150, noise=1)
    y = np.column_stack([y, 100 * np.random.default_rng(1).standard_normal(1100)])
    model = PLS(5, y_scale="std", solver=solver).fit(x[:100], y[:100])
    assert_close(coverage(model, x[100:], y[100:]), [0.95, 0.95], 0.04)


def test_intervals_hold_where_too_many_rows_train_to_be_refitted():
    x, y = mixtures(4000, 600, noise=3)
    model = PLS(8, solver="covariance").fit(x[:2000], y[:2000])
    assert 0.93 < coverage(model, x[2000:], y[2000:]) < 0.97


def test_missing_features_widen_an_interval():
    x, y = mixtures(1500, 8)
    gappy = np.where(np.random.default_rng(0).random(x.shape) < 0.5, np.nan, x)
    gappy[:, 0], gappy[:450] = x[:, 0], x[:450]
    model = PLS(3).fit(gappy[:500], y[:500])
    assert 0.92 < coverage(model, gappy[500:], y[500:]) < 0.985
    assert_close(model.result_.prediction_upper, model.predict_interval(gappy[:500])[1], 1e-6)
    assert not model.result_.y_outlier.any()


@pytest.mark.parametrize("count", [3, 7])
def test_wrong_reference_values_are_found_and_good_ones_are_not(reference, count):
    data = reference("gasoline")
    x, y = data.nir.values, data.octane.values.copy()
    assert not PLS(count).fit(x, y).result_.y_outlier.any()
    y[[7, 30, 44]] += [3, -2, 2]
    assert np.flatnonzero(PLS(count).fit(x, y).result_.y_outlier).tolist() == [7, 30, 44]


@pytest.mark.parametrize("reciprocal", [False, True])
def test_intervals_and_outliers_of_log_y_are_in_its_own_units(reciprocal, tmp_path):
    (x, logs), (model, log) = mixtures(80, 6), (str(tmp_path / name) for name in "ml")
    logs[[3, 70]] -= 4
    y, expected = np.exp(logs), PLS(3).fit(x[:60], logs[:60])
    steps = {"variables": "y", "preprocess": [{"step": "log", "reciprocal": reciprocal}]}
    source, new = stored(x[:60], y[:60], tmp_path / "a"), stored(x[60:], y[60:], tmp_path / "b", 60)
    fitted = fitting.fit_store(source, model, model={"method": "pls", "n_components": 3}, y=steps)
    run_apply(model, new, log, y=new)
    names = ["prediction_lower", "prediction_upper", "y_outlier"]
    result = xr.concat([fitted[names], fitting.load(log)[names]], "sample")
    assert_close(np.log(result[names[:2]].to_array()), expected.predict_interval(x))
    assert np.flatnonzero(result.y_outlier).tolist() == [3, 70]


def test_an_exact_fit_has_no_outliers():
    x = mixtures(200, 4)[0]
    assert not PLS(4).fit(x, x @ [1, 2, 3, 4]).result_.y_outlier.any()


def test_variables_on_disk_are_those_in_memory(tmp_path, tune):
    x, y = mixtures(300, 6)
    y[[5, 250]] += 5
    x[::40, 2] = np.nan
    source = stored(x, y, tmp_path / "x", chunks={"sample": 64})
    expected = fit_store(source, tmp_path / "a", 3)
    tune(gathered_bytes=0, block_bytes=4000)
    result = fit_store(source, tmp_path / "b", 3)
    assert np.flatnonzero(result.y_outlier).tolist() == [5, 250]
    assert fitting.header(result)["n_y_outliers"] == 2
    assert_close(result.prediction_lower, expected.prediction_lower, 1e-6)

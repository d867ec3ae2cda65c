"""Cross-validation against a fresh fit for each fold, and PLS-DA."""

import fitting
import numpy as np
import pandas as pd
import pytest
import textbook
import xarray as xr
from numerics import change_plan, regression, regressions, with_gaps
from textbook import assert_close, assert_model

from latent_stream.config_file import load_config
from latent_stream.errors import InputError
from latent_stream.jobs.fit import plan_fit


def check(x, y, solver, validation, folds=None, *, scale="none", weights=None, **options):
    data, settings = fitting.labelled(x).to_dataset(), {"variables": "x", "scale": scale}
    if weights is not None:
        data["weight"], settings["sample_weights"] = ("sample", weights), "weight"
    data.coords["batch"] = "sample", np.resize(["b", "a", "c", "a"], len(x))
    data.coords["time"] = "sample", pd.date_range("2001", periods=len(x), freq="MS")
    result = fitting.fit(
        data, y, x=settings, validation=validation, solver=solver, missing="nipals", **options
    )
    if folds is not None:
        np.testing.assert_array_equal(result.fold, folds + 1)
    rmse, errors = textbook.cross_validate(
        x, y, result.fold.values, scale=scale, weights=weights, **options
    )
    assert_close(result.rmsecv, rmse, 1e-6, axis=1)
    assert_close(result.coefficients_se.fillna(0), errors, 1e-6)
    return result


@pytest.mark.parametrize(
    ("validation", "folds"),
    [
        ({"folds": 4}, np.repeat(range(4), [7, 7, 6, 6])),
        ({"folds": 4, "scheme": "interleaved"}, np.arange(26) % 4),
        ({"folds": "loo"}, np.arange(26)),
        ({"folds": {"by": "batch"}}, np.resize([1, 0, 2, 0], 26)),
        ({"folds": {"by": "time.year"}}, np.arange(26) // 12),
    ],
)
def test_schemes(solver, validation, folds):
    x, y = regression(26, 30, 2)
    result = check(x, y, solver, validation, folds, method="pls", n_components=3)
    assert_close(result.q2, 1 - result.rmsecv**2 / y.var(0))


def test_random_folds_follow_the_seed():
    x, y = regression(20, 5)
    schemes = [{"folds": 4, "scheme": "random", "seed": seed} for seed in (1, 1, 2)]
    a, b, c = (check(x, y, "auto", s, method="pcr", n_components=2).fold.values for s in schemes)
    assert (a == b).all()
    assert (a != c).any()
    assert np.bincount(a).tolist() == [0, 5, 5, 5, 5]


@regressions
@pytest.mark.parametrize("shape", [(40, 9), (20, 45)], ids=["tall", "wide"])
@pytest.mark.parametrize("gaps", [0, 6])
def test_weights_scaling_and_gaps_in_batches(solver, method, shape, gaps, tune):
    change_plan(tune, batch=2)
    tune(block_bytes=2500)
    x, y = regression(*shape, 2)
    x, y, weights = with_gaps(x, gaps), with_gaps(y, gaps // 6), np.linspace(1, 4, len(x))
    x[:, 1] = np.nan
    check(x, y, solver, {"folds": 3}, scale="std", weights=weights, method=method, n_components=3)


def test_gaps_that_do_not_fit_in_memory(solver, tune):
    change_plan(tune, gap_rows=1)
    x, y = regression(18, 24)
    check(with_gaps(x, 12), y, solver, {"folds": 3}, method="pls", n_components=2)


@regressions
@pytest.mark.parametrize("shape", [(40, 9), (20, 45)], ids=["tall", "wide"])
@pytest.mark.parametrize(
    "kind", ["x-outlier", "y-outlier", "constant-elsewhere", "absent-elsewhere"]
)
def test_one_fold_unlike_the_others(solver, method, shape, kind):
    x, y = regression(*shape)
    if kind.endswith("outlier"):
        (x if kind == "x-outlier" else y)[2, 0] = 1e8
    else:
        x[len(x) // 4 :, 0] = 14.62 if kind == "constant-elsewhere" else np.nan
    scale = "none" if kind.endswith("outlier") else "std"
    check(x, y, solver, {"folds": 4}, scale=scale, method=method, n_components=3)


@regressions
def test_a_fold_with_fewer_components_repeats_its_largest_model(solver, method):
    x, y = regression(8, 20, noise=1)
    result = fitting.fit(
        x, y, validation={"folds": 2}, method=method, n_components=6, solver=solver
    )
    rmse = textbook.cross_validate(x, y, np.arange(8) // 4, method=method, n_components=3)[0]
    assert_close(result.rmsecv, rmse[[0, 1, 2, 3, 3, 3, 3]])


def test_a_fold_that_leaves_y_constant_predicts_that_constant(solver):
    x, y = fitting.planted(12, 20), np.r_[1.0, 2, 3, np.zeros(9)]
    result = fitting.fit(x, y, validation={"folds": 4}, method="pls", n_components=2, solver=solver)
    squares = 14.0
    for test in np.arange(12).reshape(4, 3)[1:]:
        model = textbook.fit(
            np.delete(x, test, 0), np.delete(y, test), method="pls", n_components=2
        )
        squares += (model.predict(x[test]) ** 2).sum()
    assert_close(result.rmsecv[2], np.sqrt(squares / 12))


@regressions
@pytest.mark.parametrize("rule", ["min", "one-sigma"])
def test_choosing_the_count(solver, method, rule):
    x, y = regression(40, 16, noise=0.05)
    options = {"method": method, "solver": solver}
    result = fitting.fit(x, y, validation={"folds": 4, "choose": rule}, n_components=9, **options)
    count, best = result.sizes["component"], int(result.rmsecv[:, 0].argmin("n_components"))
    assert count == best if rule == "min" else count <= best
    assert count < 9
    assert result.sizes["n_components"] == 10
    direct = fitting.fit(x, y, validation={"folds": 4}, n_components=count, **options)
    for name in direct.drop_dims("n_components").data_vars:
        assert_close(result[name], direct[name], 1e-6)


def test_a_variance_fraction_fixes_the_count_for_the_folds(solver):
    x, y = regression(30, 12)
    options = {"method": "pcr", "solver": solver, "validation": {"folds": 3}}
    result = fitting.fit(x, y, n_components=0.95, **options)
    count = result.sizes["component"]
    rmse = textbook.cross_validate(x, y, np.arange(30) // 10, method="pcr", n_components=count)[0]
    assert_close(result.rmsecv, rmse)


@pytest.mark.parametrize("missing", ["nipals", "drop"])
def test_samples_that_do_not_train_are_not_validated(solver, missing):
    x, y = regression(28, 32)
    x[3], y[8], left_out = np.nan, np.nan, [3, 8]
    if missing == "drop":
        x[20, 4], left_out = np.nan, [3, 8, 20]
    options = {"method": "pls", "n_components": 3}
    result = fitting.fit(x, y, validation={"folds": 3}, missing=missing, solver=solver, **options)
    kept = (np.delete(a, left_out, 0) for a in (x, y, result.fold.values))
    assert_close(result.rmsecv, textbook.cross_validate(*kept, **options)[0])


def test_responses_that_no_fold_can_predict_are_reported(solver):
    x, y = regression(20, 25, 2)
    y[5:, 1] = np.nan
    result = fitting.fit(x, y, validation={"folds": 4}, method="pcr", n_components=2, solver=solver)
    assert result.rmsecv.isnull().all("n_components").values.tolist() == [False, True]
    assert result.q2[:, 1].isnull().all()
    assert "leaves out 20% of the responses" in fitting.header(result)["notes"][0]


def test_a_fold_of_empty_samples_adds_nothing(solver):
    x, y = regression(12, 15)
    x[4] = np.nan
    options = {"method": "pls", "n_components": 2}
    result = fitting.fit(x, y, validation={"folds": "loo"}, solver=solver, **options)
    rmse, errors = textbook.cross_validate(
        *(np.delete(a, 4, 0) for a in (x, y, range(12))), **options
    )
    assert_close(result.rmsecv, rmse)
    assert_close(result.coefficients_se, errors)


@pytest.mark.parametrize(
    ("classes", "unlabelled"),
    [(["oak", "ash", "elm"], ""), ([7, -2, 3], np.nan), ([7, 0, 3], None)],
    ids=["text", "numbers", "all-labelled"],
)
def test_classes(solver, classes, unlabelled):
    codes = np.arange(45) % 3
    x = (
        fitting.planted(45, 50, noise=1)
        + 2 * np.random.default_rng(5).standard_normal((3, 50))[codes]
    )
    truth, known = np.array(classes)[codes], (np.arange(45) < 39) | (unlabelled is None)
    y = xr.DataArray(truth if known.all() else np.where(known, truth, unlabelled), dims="sample")
    result = fitting.fit(
        x, y.rename("kind"), validation={"folds": 3}, method="plsda", n_components=6, solver=solver
    )
    indicators = truth[known, None] == np.sort(classes)
    expected = textbook.fit(x[known], indicators, method="pls", n_components=6)
    assert result["class"].values.tolist() == sorted(classes)
    assert_model(result.isel(sample=known), expected)
    np.testing.assert_array_equal(result.predicted_class, truth)
    np.testing.assert_array_equal(result.confusion, np.diag(indicators.sum(0)))


@pytest.mark.parametrize(
    ("folds", "cause"),
    [
        (9, "more than the 8 samples"),
        ({"by": "site"}, "at least two"),
        ({"by": "nothing"}, "nothing"),
        ({"by": "x"}, "sample dimensions"),
        ({"by": "site.year"}, "dates"),
        ({"by": "odd"}, "fewer than two"),
    ],
)
def test_senseless_folds_are_refused_by_the_plan(folds, cause, tmp_path):
    x, y = regression(8, 3)
    series = {"y": y[:, 0], "site": np.ones(8), "odd": np.arange(8) // 7}
    data = fitting.labelled(x).to_dataset().assign({k: ("sample", v) for k, v in series.items()})
    sections = {"x": {"store": fitting.save(data, tmp_path / "x"), "variables": "x"}}
    sections |= {"y": {"variables": "y"}, "model": {"method": "pls"}}
    with pytest.raises(InputError, match=cause):
        plan_fit(load_config(sections | {"validation": {"folds": folds}}))


def test_confusion_is_that_of_the_chosen_count():
    generator = np.random.default_rng(4)
    classes = generator.integers(6, size=300)
    x = generator.standard_normal((300, 40)) + 2 * np.eye(40)[classes]
    chosen = fitting.fit(x, classes, method="plsda", n_components=12, validation={"choose": "min"})
    count = chosen.sizes["component"]
    assert count < 12
    fixed = fitting.fit(x, classes, method="plsda", n_components=count, validation={})
    np.testing.assert_array_equal(chosen.confusion, fixed.confusion)

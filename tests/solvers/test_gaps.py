"""Scattered gaps, against NIPALS that skips the missing cells."""

from dataclasses import replace
from functools import partial

import fitting
import numpy as np
import pytest
import textbook
from numerics import (
    fit_both,
    methods,
    regression,
    with_gaps,
    with_spectrum,
)
from textbook import assert_close, assert_columns, assert_model

from latent_stream.errors import AccuracyError, InputError
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.reconstruct import run_reconstruct

fit = partial(fitting.fit, missing="nipals")
shapes = pytest.mark.parametrize("shape", [(60, 12), (18, 50)], ids=["tall", "wide"])


@shapes
@pytest.mark.parametrize(("method", "m"), [("pca", 1), ("pcr", 2), ("pls", 1), ("pls", 3)])
@pytest.mark.parametrize("plain", [True, False], ids=["plain", "masked-weighted-scaled"])
def test_matches_textbook_nipals(solver, shape, method, m, plain, tune):
    x, y = regression(*shape, m)
    x, options = with_gaps(x, 9), {}
    if not plain:
        tune(block_bytes=2000)
        x[:, 3], y[[2, 11], 1:2] = np.nan, np.nan
        options = {"scale": "std", "weights": np.random.default_rng(0).uniform(0.5, 3, len(x))}
    result, expected = fit_both(x, y, method=method, solver=solver, n_components=4, **options)
    assert_model(result, expected, 1e-6)
    if method != "pca":
        assert_close(result.predictions, expected.predict(x), 1e-6)
        weights, squares = options.get("weights", np.ones(len(x))), (y - expected.predict(x)) ** 2
        rmse = np.sqrt(weights @ np.nan_to_num(squares) / (weights @ np.isfinite(y)))
        assert_close(result.rmse[-1], rmse, 1e-6)
    if method == "pls":
        assert_columns(result.y_scores, expected.y_scores, 1e-6)


@pytest.mark.parametrize(
    ("method", "m", "rows"), [("pca", 1, 0), ("pcr", 2, 3), ("pls", 1, 0), ("pls", 3, 3)]
)
def test_gaps_that_do_not_fit_in_memory(solver, method, m, rows, tune):
    # Panels of rows would hand gaps over to a new plan, which has room for them.
    tune(revise_plan=lambda plan: replace(plan.without_route("gram"), gap_rows=rows))
    tune(block_bytes=4000)
    x, y = regression(20, 40, m)
    x, weights = with_gaps(x, 25), np.linspace(1, 2, 20)
    x[:, 3], y[[2, 11], 1:2] = np.nan, np.nan
    options = {"method": method, "solver": solver, "weights": weights}
    result, expected = fit_both(x, y, n_components=3, **options)
    assert_model(result, expected, 1e-6)
    assert fitting.header(result)["passes"] > 6


@shapes
@methods
def test_a_few_gaps_cost_no_pass(solver, shape, method):
    x, y = regression(*shape)
    y, options = None if method == "pca" else y, {"method": method, "solver": solver}
    clean, gappy = (fit(own, y, n_components=3, **options) for own in (x, with_gaps(x, 3)))
    assert fitting.header(gappy)["n_missing_cells"] == 3
    assert fitting.header(gappy)["passes"] <= fitting.header(clean)["passes"] * (
        1 + (solver == "stream")
    )


@methods
@pytest.mark.parametrize("shape", [(3, 2), (4, 9), (9, 9), (30, 1), (30, 8), (10, 60)])
def test_all_components_with_a_few_gaps(solver, method, shape):
    x, y = regression(*shape, noise=1)
    x, y = with_gaps(x, 1 + x.size // 100), None if method == "pca" else y
    result = fit(x, y, method=method, n_components=30, solver=solver)
    assert fitting.header(result)["converged"]
    assert result.sizes["component"] == min(shape[0] - 1, shape[1])
    assert np.isfinite(result.loadings).all()
    assert (result.explained_variance_ratio > 0).all()
    assert result.explained_variance_ratio.sum() <= 1 + 1e-12


@pytest.mark.parametrize("shape", [(120, 40), (40, 120)])
def test_flat_spectrum_with_gaps(solver, shape):
    x = with_gaps(with_spectrum(*shape, 1 - 1e-2 * np.arange(39)), 4)
    result = fit(x, n_components=5, solver=solver)
    assert result.sizes["component"] == 5
    left = x - np.nanmean(x, 0)
    for loading, score in zip(result.loadings.values, result.scores.values.T, strict=True):
        assert_close(score, textbook.slopes(left, loading), 1e-6)
        assert_close(loading, textbook.unit(textbook.slopes(left.T, score)), 1e-6)
        left -= np.outer(score, loading)


@pytest.mark.parametrize(("n", "count", "seed"), [(150, 1, 0), (150, 1, 3), (70, 4, 1)])
def test_streamed_pls_ends_where_only_the_gaps_are_left_to_fit(n, count, seed):
    x = with_gaps(with_spectrum(n, 150, 1 - 1e-3 * np.arange(n - 1), seed), count, seed)
    y = np.random.default_rng(seed).standard_normal(n)
    result = fit(x, y, method="pls", n_components=12, solver="stream")
    assert fitting.header(result)["passes"] < 40
    direct = fit(x, y, method="pls", n_components=len(result.component), solver="gram")
    assert result.sizes["component"] >= 10
    assert_close(result.coefficients, direct.coefficients, 1e-6)


@methods
def test_a_column_missing_in_whole_blocks(solver, method, tune):
    tune(block_bytes=1000)
    x, y = regression(80, 10)
    x[:35, 2], x[50:, 7] = np.nan, np.nan
    assert_model(*fit_both(x, y, method=method, solver=solver, n_components=3), 1e-6)


def test_a_variance_fraction_counts_observed_cells(solver):
    x = with_gaps(fitting.planted(40, 20), 10)
    expected = textbook.fit(x, n_components=4)
    shares = expected.explained.cumsum() * 39 / np.nansum((x - expected.x_mean) ** 2)
    result = fit(x, n_components=float(shares[1:3].mean()), solver=solver)
    assert_close(result.explained_variance_ratio.cumsum(), shares[:3])


def test_non_convergence_is_never_silent(solver, tune):
    x = with_gaps(fitting.planted(30, 8), 20)
    tune(max_sweeps=2)
    with pytest.raises(AccuracyError, match="did not converge on component 1"):
        fit(x, n_components=3, solver=solver)


def test_a_later_component_that_does_not_converge_is_dropped_and_reported(solver, tune):
    tune(max_sweeps=8)  # The first three components take up to 6 sweeps, and the fourth takes 10.
    x, y = regression(30, 8, 4)
    x = with_gaps(x, 12)
    result = fit(x, y, validation={"folds": 3}, method="pls", n_components=4, solver=solver)
    assert_model(result, textbook.fit(x, y, method="pls", n_components=3), 1e-6)
    assert not fitting.header(result)["converged"]
    assert "did not converge on component 4" in fitting.header(result)["notes"][0]


@shapes
@methods
def test_drop(solver, shape, method):
    x, y = regression(*shape, 2)
    x[[1, 7], [4, 5]], x[:, 0], y[9, 0] = np.nan, np.nan, np.nan
    y, dropped = (None, [1, 7]) if method == "pca" else (y, [1, 7, 9])
    options = {"method": method, "n_components": 3}
    result = fitting.fit(x, y, missing="drop", solver=solver, **options)
    kept = [a if a is None else np.delete(a, dropped, 0) for a in (x, y)]
    assert_model(result, textbook.fit(*kept, **options))
    assert np.flatnonzero(result.t2.isnull()).tolist() == dropped
    assert fitting.header(result)["n_dropped_samples"] == len(dropped)


@shapes
def test_error_names_the_first_gap(solver, shape):
    x = fitting.labelled(fitting.planted(*shape))
    x = x.assign_coords(sample=100 + x["sample"], feature=500 + x.feature)
    x[:, 0] = x[2] = np.nan
    assert fitting.fit(x, missing="error", solver=solver).sizes["component"] == 10
    x[7, 9] = x[12, 3] = np.nan
    with pytest.raises(InputError, match=r"2 scattered gap.*509.*107"):
        fitting.fit(x, missing="error", solver=solver)


def test_apply_scores_samples_with_gaps_and_reconstruct_fills_them(tmp_path):
    whole = fitting.planted(260, 40, rank=2, noise=0.01)
    x, model = with_gaps(whole, 30), str(tmp_path / "model")
    fitting.fit_store(fitting.save(x[:200], tmp_path / "x"), model, model={"n_components": 3})
    run_apply(model, fitting.save(x[200:], tmp_path / "new"), str(tmp_path / "out"))
    expected = textbook.fit(x[:200], n_components=3).transform(whole[200:])[:, :2]
    assert_columns(fitting.load(tmp_path / "out").scores[:, :2], expected, 0.01)
    run_reconstruct(model, str(tmp_path / "filled"))
    assert_close(fitting.load(tmp_path / "filled").x, whole[:200], 0.03)

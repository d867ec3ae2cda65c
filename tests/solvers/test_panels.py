"""The Gram matrix from panels of rows, against float64 fits of the whole data."""

import logging
from dataclasses import replace

import fitting
import numpy as np
import pandas as pd
import pytest
import textbook
import xarray as xr
from numerics import regressions, with_gaps
from plain_steps import DETREND, MONTH, MSC, SNV, names, plain_chain
from textbook import assert_close, assert_model

from latent_stream.errors import InputError


@pytest.fixture
def in_panels(tune):
    """A function that makes fits start from panels of so many float32 rows, in small blocks."""

    def force(rows, batch=None, **changes):
        def planned(best):
            plan = next((p for p in (best, *best.others) if p.route == "gram"), best)
            own = {"route": plan.route, "layout": plan.layout, "batch": batch or plan.batch}
            return replace(best, basis=rows, **own)

        tune(
            revise_plan=planned,
            **{"always_try_float32": True, "sample_cells": 0, "hold_in_memory": False} | changes,
        )

    return force


def field(n=120, p=900, *, mean=280.0, cycle=10.0, decay=0.5, noise=0.3, seed=0):
    """Monthly values with a cycle and a trend, slowly falling components, and a third as land."""
    rng, time = np.random.default_rng(seed), pd.date_range("2001", periods=n, freq="MS")
    scores = rng.standard_normal((n, 40)) * np.arange(1.0, 41) ** -decay
    x = scores @ rng.standard_normal((40, p)) + noise * rng.standard_normal((n, p))
    x += mean + cycle * np.cos(np.pi / 6 * time.month.values[:, None] + rng.uniform(0, 6, p))
    x += np.linspace(0, 1, n)[:, None] * rng.standard_normal(p)
    x[:, rng.random(p) < 1 / 3] = np.nan
    y = scores[:, :6] @ rng.standard_normal((6, 2)) + 0.3 * rng.standard_normal((n, 2))
    x = xr.DataArray(x, {"time": time, "band": np.arange(p)}, name="x")
    return x, xr.DataArray(y, {"time": time}, ("time", "response"), "y")


def check_draw(seed, force):
    """One fit of drawn data, held against the textbook."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    n, method = int(rng.integers(50, 150)), pick("pca", "pcr", "pls")
    dtype, steps = pick("f4", "f8"), pick([], [MONTH], [MONTH, DETREND], [DETREND, MONTH])
    sizes = {"mean": pick(0, 280, 1e6), "cycle": pick(0, 10, 1e3, 1e5)}
    sizes = sizes if dtype == "f8" else {name: min(size, 1e3) for name, size in sizes.items()}
    spectrum = {"decay": pick(0, 0.5, 2, 4), "noise": pick(1, 0.1, 1e-3)}
    x, y = field(n, int(rng.integers(300, 3000)), seed=seed, **sizes, **spectrum)
    match pick("as is", "as is", "anomalies", "repeats", "outlier", "smooth"):
        case "anomalies":
            x = x.copy(data=plain_chain([MONTH], x, x))
        case "repeats":
            x[n // 2 : n // 2 + 9] = x[:9].values
        case "outlier":
            x[rng.integers(n)] += 1e3 * rng.standard_normal(x.shape[1])
        case "smooth":
            x = x.rolling(time=5, min_periods=1).mean()
    x, scale = (x * pick(1, 1, 2.0**-60, 2.0**60)).astype(dtype), pick("none", "none", "std")
    force(int(n * pick(0.2, 0.5, 1)), block_bytes=pick(20_000, 200_000))
    options = {"method": method, "n_components": int(rng.integers(1, 13))}
    y = None if method == "pca" else y
    result = fitting.fit(x, y, x={"preprocess": steps, "scale": scale}, solver="gram", **options)
    is_sea = x.notnull().any("time").values
    exact, options["n_components"] = x.astype(float)[:, is_sea], result.sizes["component"]
    model = textbook.fit(plain_chain(steps, exact, exact), y, scale=scale, **options)
    assert_model(result.isel(band=is_sea), model, 1e-6)


@pytest.mark.parametrize("seed", range(24))
def test_drawn_fields(seed, in_panels):
    check_draw(seed, in_panels)


@pytest.mark.parametrize(("rows", "reads"), [(400, 2.11), (84, 3.61), (42, 4.61)])
def test_eofs_of_anomalies_with_scores_take_few_reads(rows, reads, in_panels, tmp_path):
    """With a third as land, these panels hold all, half and a quarter of the rows. The smaller
    two leave no room for the alarming rows, so the scores take a read of their own."""
    x = field()[0].astype("f4")
    store = fitting.save(x, tmp_path / "x.zarr", {"time": 3})
    in_panels(rows, block_bytes=1, always_try_float32=False)
    result = fitting.fit(store, x={"preprocess": [MONTH]}, solver="gram", n_components=5)
    exact = x.astype(float)
    assert_model(result, textbook.fit(plain_chain([MONTH], exact, exact), n_components=5), 1e-6)
    assert fitting.header(result)["bytes_read"] <= reads * x.nbytes


@pytest.mark.parametrize("method", ["pca", "pls"])
@pytest.mark.parametrize("steps", [[], [MONTH, DETREND], [SNV, MONTH], [MSC]], ids=names)
def test_every_variable_is_that_of_the_covariance_solver(method, steps, in_panels, tune):
    """That solver scores the samples in a pass. Some are empty, weightless or without a Y."""
    x, y = field(100, 300)
    x[:, 5] = 1.5
    x[[0, 50]], y[7], weights = np.nan, np.nan, np.linspace(0, 2, 100).round(1)
    data = x.to_dataset().assign(weight=("time", weights))
    of_x = {"variables": "x", "preprocess": steps, "sample_weights": "weight"}
    options = {"method": method, "n_components": 4, "limits": {"method": "classical"}}
    y, options["rotation"] = (None, "varimax") if method == "pca" else (y, "none")
    expected = fitting.fit(data, y, x=of_x, solver="covariance", **options)
    in_panels(400, always_try_float32=False)
    result = fitting.fit(data, y, x=of_x, solver="gram", **options)
    assert fitting.header(result)["passes"] == 2 + (MSC in steps)
    assert result.alarm.any()
    for name, values in expected.data_vars.items():
        own = result[name]
        if name.startswith("longest_"):  # Most are unknown without a scoring pass.
            own = own.fillna(values)
        if "_top_" in name:
            is_high = (
                expected[name[:2].strip("_")] > expected[f"sample_{name[:2].strip('_')}_limit"]
            )
            own, values = own[is_high], values[is_high]
        tolerance = 1e-5 * np.nanmax(np.abs(values.values.astype(float)), initial=0)
        np.testing.assert_allclose(own, values, atol=tolerance, err_msg=name)


@regressions
@pytest.mark.parametrize("choose", [None, "min"])
def test_folds_with_a_climatology_and_a_trend_add_no_read(method, choose, in_panels):
    (x, y), steps = field(p=200), [MONTH, DETREND]
    in_panels(400, always_try_float32=False)
    options = {"x": {"preprocess": steps}, "method": method, "n_components": 4, "solver": "gram"}
    result = fitting.fit(x, y, validation={"folds": 10, "choose": choose}, **options)
    rmse, errors = textbook.cross_validate(
        x,
        y.values,
        result.fold.values,
        prepare=lambda train: plain_chain(steps, x, x[train]),
        method=method,
        n_components=4,
    )
    assert_close(result.rmsecv, rmse, 1e-6, axis=1)
    if choose:  # the standard errors are those of the count that is kept
        options["n_components"] = result.sizes["component"]
        errors = fitting.fit(
            x, y, validation={"folds": 10}, **options | {"solver": "covariance"}
        ).coefficients_se
    assert_close(result.coefficients_se.fillna(0), np.nan_to_num(errors), 1e-5)
    assert (
        fitting.header(result)["passes"] == fitting.header(fitting.fit(x, y, **options))["passes"]
    )


@pytest.mark.parametrize("steps", [[], [MONTH, DETREND]], ids=names)
def test_the_folds_of_a_pca_share_one_gram_matrix(steps, in_panels):
    x = field(p=200)[0]
    x[:96, :20], x[96:, :20] = 0, x[96:, :20].fillna(0) - 280  # constant but for the last fold
    options = {"x": {"preprocess": steps}, "n_components": 4, "validation": {"folds": 5}}
    expected = fitting.fit(x, solver="covariance", **options)
    in_panels(400, always_try_float32=False)
    result = fitting.fit(x, solver="gram", **options)
    assert_close(result.rmsecv, expected.rmsecv)
    assert fitting.header(result)["passes"] == 3


def scaled_validation(x, y, scale, steps, **options):
    """The gram solver's result, once its folds have been held against the textbook's."""
    of_x, options = {"preprocess": steps, "scale": scale}, {"n_components": 4} | options
    result = fitting.fit(x, y, x=of_x, validation={"folds": 6}, solver="gram", **options)
    exact = x.astype(float)
    rmse, errors = textbook.cross_validate(
        exact,
        y.values,
        result.fold.values,
        prepare=lambda train: plain_chain(steps, exact, exact[train]),
        scale=scale,
        **options,
    )
    assert_close(result.rmsecv, rmse, 1e-6, axis=1)
    assert_close(result.coefficients_se.fillna(0), np.nan_to_num(errors), 1e-5)
    return result


@regressions
@pytest.mark.parametrize(
    ("scale", "steps"), [("std", []), ("std", [MONTH, DETREND]), ("pareto", [SNV, MONTH])]
)
def test_scaled_folds_share_their_reads(method, scale, steps, in_panels):
    x, y = field(p=200)
    in_panels(400, always_try_float32=False)
    result = scaled_validation(x.astype("f4"), y, scale, steps, method=method)
    # The model of all samples and the folds each take the steps, the statistics, the Gram matrix
    # and the way back.
    assert fitting.header(result)["passes"] == 2 * (bool(steps) + 3)


@regressions
@pytest.mark.parametrize("cause", ["constant", "outlier", "wild row", "faint", "steep"])
def test_scaled_folds_that_differ_or_need_float64(method, cause, in_panels):
    sizes = {"faint": {"mean": 1e6, "cycle": 1e4}, "steep": {"decay": 4, "noise": 1e-3}}
    x, y = field(p=300, **sizes.get(cause, {}))
    match cause:
        case "constant":  # but for the last fold
            x[:100, :40] = x[:100, :40] * 0 + 280
        case "outlier":
            x[30, :40] += 1e5
        case "wild row":
            x[30] += 1e4 * np.random.default_rng(0).standard_normal(300)
    in_panels(50, block_bytes=60_000)
    scaled_validation(x, y, "std", [MONTH], method=method)


@pytest.mark.parametrize("method", ["pca", "pls"])
def test_scaled_folds_with_weights_and_empty_rows_in_several_batches(method, in_panels, tune):
    x, y = field(100, 300)
    x[[0, 50]], y[7], weights = np.nan, np.nan, np.linspace(0, 2, 100).round(1)
    data, y = x.to_dataset().assign(weight=("time", weights)), None if method == "pca" else y
    of_x = {"variables": "x", "preprocess": [MONTH], "sample_weights": "weight", "scale": "std"}
    options = {"x": of_x, "method": method, "n_components": 4, "validation": {"folds": 5}}
    options["limits"] = {"method": "classical"}
    expected = fitting.fit(data, y, solver="covariance", **options)
    in_panels(40, batch=2)
    result = fitting.fit(data, y, solver="gram", **options)
    for name in {"rmsecv", "cv_predictions", "t2", "q", "q_limit"} & set(expected):
        assert_close(result[name].fillna(0), expected[name].fillna(0), 1e-6)


def test_two_fields_are_rotated_each_on_its_own(in_panels):
    x, y = field()[0], field(p=500, noise=1)[0].rename("y").rename(band="cell")
    in_panels(60)
    steps = {"preprocess": [MONTH]}
    result = fitting.fit(x, y, x=steps, y=steps, method="mca", n_components=3, solver="gram")
    e, f = (np.nan_to_num(plain_chain([MONTH], side, side)) for side in (x, y))
    left, singular, _ = np.linalg.svd(e.T @ f, full_matrices=False)
    assert_close(result.score_covariance, singular[:3] / 119, 1e-6)
    textbook.assert_columns(result.loadings.fillna(0).values.T, left[:, :3], 1e-6)


def test_float64_takes_over_where_float32_would_show(in_panels, caplog):
    x = field(decay=4, noise=1e-5, cycle=0)[0]
    in_panels(400)
    with caplog.at_level(logging.INFO):
        result = fitting.fit(x, n_components=30, solver="gram")
    assert "not accurate enough in float32" in caplog.text
    assert "takes over" not in caplog.text
    assert_model(result, textbook.fit(x, n_components=30), 1e-6)


def test_float64_does_not_resume_from_the_products_of_float32(in_panels, tmp_path):
    x = field(decay=4, noise=1e-5, cycle=0)[0]
    store = fitting.save(x, tmp_path / "x.zarr", {"time": 30})
    in_panels(400, checkpoint_share=np.inf)
    model = {"n_components": 30, "solver": "gram"}
    result = fitting.fit_store(store, tmp_path / "model.zarr", model=model)
    assert_model(result, textbook.fit(x, n_components=30), 1e-6)


def test_rounding_is_measured_though_the_first_panel_is_empty(in_panels):
    x = field(60, 200, decay=2, noise=1e-3, cycle=0)[0]
    x[:25] = np.nan
    in_panels(16, block_bytes=9000)
    result = fitting.fit(x, n_components=30, solver="gram")
    assert_model(result.isel(time=slice(25, None)), textbook.fit(x[25:], n_components=30), 1e-6)


@pytest.mark.parametrize("scale", ["none", "std"])
@pytest.mark.parametrize("land", [1e10, 1e11, 1e15, 1e16, 3e16, 1e17])
def test_a_huge_constant_on_land_changes_nothing(land, scale, in_panels):
    x = field(60, 200)[0]
    is_sea = x[0].notnull().values
    in_panels(400)
    result = fitting.fit(x.fillna(land), x={"scale": scale}, n_components=3, solver="gram")
    expected = textbook.fit(x[:, is_sea], scale=scale, n_components=3)
    assert_model(result.isel(band=is_sea), expected, 1e-6)


@pytest.mark.parametrize("size", [1e18, 1e27])
@pytest.mark.parametrize("row", [0, 1, 8, 59])
def test_a_huge_sample_of_weight_zero_changes_nothing(row, size, in_panels):
    """The first look takes some of these rows, and misses others."""
    x, trains = field(60, 200)[0], np.arange(60) != row
    x[row] *= size * np.random.default_rng(0).standard_normal(200)
    data = x.to_dataset().assign(weight=("time", trains * 1.0))
    in_panels(400)
    of_x = {"variables": "x", "sample_weights": "weight"}
    result = fitting.fit(data, x=of_x, n_components=1, solver="gram")
    assert_model(result.isel(time=trains), textbook.fit(x[trains], n_components=1), 1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_copies_of_the_sampled_rows_need_no_other_solver(seed, in_panels, caplog):
    x = field(seed=seed)[0]
    x[40:80] = x[80:] = x[:40].values
    in_panels(50, block_bytes=50_000, always_try_float32=False)
    with caplog.at_level(logging.INFO):
        result = fitting.fit(x, n_components=3, solver="gram")
    assert "takes over" not in caplog.text
    assert_model(result, textbook.fit(x, n_components=3), 1e-6)


def test_a_refusal_counts_the_empty_samples(in_panels):
    x = field(60, 200)[0]
    x[:59] = np.nan
    in_panels(400)
    with pytest.raises(InputError, match=r"there are 1 \(59 empty"):
        fitting.fit(x, n_components=1, solver="gram")


def test_an_infinite_response_is_named(in_panels):
    x, y = field(60, 200)
    y[5, 1] = np.inf
    in_panels(400)
    with pytest.raises(InputError, match=r"y\[response=1\] at time=2001-06-01 is infinite"):
        fitting.fit(x, y, method="pls", n_components=3, solver="gram")


@pytest.mark.parametrize("row", [0, 119])
def test_a_gap_hands_the_fit_to_another_solver(row, in_panels):
    x = field()[0].dropna("band")
    x[row] = with_gaps(x[row].values, 1)
    in_panels(30, block_bytes=20_000)
    result = fitting.fit(x, n_components=3, solver="gram", missing="nipals")
    assert_model(result, textbook.fit(x, n_components=3), 1e-6)


@pytest.mark.parametrize("decay", [0.0, 0.5, 10.0], ids=["flat", "falling", "steep"])
def test_leading_components_of_a_large_matrix_in_memory(decay):
    """Lanczos leaves a flat spectrum to the dense solver, and takes two turns for a steep one."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((600, 700)) * np.arange(1.0, 701) ** -decay
    assert_model(fitting.fit(x, n_components=2, solver="gram"), textbook.fit(x, n_components=2))


def test_each_fold_balances_its_classes_anew(in_panels):
    x, y = field(p=200)
    classes = xr.where(y[:, 0] > y[:, 0].quantile(0.8).item(), "rare", "common")
    options = {"y": {"balance": True}, "method": "plsda", "n_components": 3}
    options["validation"] = {"folds": 4, "stratify": False}
    expected = fitting.fit(x, classes, solver="covariance", **options)
    in_panels(400, always_try_float32=False)
    result = fitting.fit(x, classes, solver="gram", **options)
    assert_close(result.cv_predictions, expected.cv_predictions)

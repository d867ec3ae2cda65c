"""Folds that share their arithmetic, against a fresh textbook fit for each."""

import fitting
import numpy as np
import pytest
import textbook
import xarray as xr
from numerics import change_plan, regression, regressions, with_gaps, with_spectrum
from plain_steps import DETREND, MONTH, SAVGOL, SNV, names, plain_chain, spectra
from textbook import assert_close

from latent_stream.solvers.gram import columns
from latent_stream.solvers.krylov import products


@pytest.fixture
def reductions(tune):
    """The reductions that have been run, whether alone or on a read that they shared."""
    seen = []

    def note(reduction, summary):
        seen.append(reduction)
        for part in getattr(reduction, "parts", ()):
            note(part, None)

    tune(on_pass=note)
    return seen


@pytest.fixture
def gram_matrices(reductions):
    """Gives how many have been accumulated over X."""

    def is_first_pass(reduction):
        by_columns = isinstance(reduction, columns.ColumnProducts) and reduction.along == 0
        return by_columns or reduction.label == "loading a panel"

    return lambda: sum(map(is_first_pass, reductions))


def shares_products(reductions):
    return any(isinstance(reduction, products._SharedProducts) for reduction in reductions)


def assert_validation(result, x, y, **options):
    folds = result.fold.values.ravel()
    rmse, errors = textbook.cross_validate(x, y, folds, **options)
    assert_close(result.rmsecv.values.reshape(rmse.shape), rmse, 1e-7, axis=1)
    assert_close(result.coefficients_se.fillna(0).values.reshape(errors.shape), errors, 1e-7)


@regressions
@pytest.mark.parametrize("offset", [0, 1e9])
def test_folds_share_their_products(method, offset, reductions, tune):
    tune(block_bytes=4000)
    x, y = regression(40, 50, 2)
    x = with_gaps(x + np.linspace(0, 30, 40)[:, None] + offset, 3)
    x[:, 7], weights = np.nan, np.linspace(1, 4, 40)
    data = fitting.labelled(x).to_dataset().assign(weight=("sample", weights))
    options = {"method": method, "n_components": 4}
    of_x = {"variables": "x", "sample_weights": "weight"}
    result = fitting.fit(
        data, y, x=of_x, validation={"folds": 5}, solver="stream", missing="nipals", **options
    )
    rmse, _ = textbook.cross_validate(x - offset, y, result.fold.values, weights=weights, **options)
    assert_close(result.rmsecv, rmse, 1e-6, axis=1)
    assert shares_products(reductions)


@regressions
@pytest.mark.parametrize("solver", ["gram", "stream"])
@pytest.mark.parametrize("scheme", ["interleaved", "consecutive"])
@pytest.mark.parametrize(
    "steps", [[MONTH], [DETREND], [MONTH, DETREND], [SAVGOL, SNV, DETREND, MONTH]], ids=names
)
def test_folds_with_baselines_of_their_own(
    method, solver, scheme, steps, gram_matrices, reductions, tune
):
    tune(block_bytes=20_000)
    x = spectra(100, 120)
    x += 30 * np.cos(x.time.dt.month) * np.cos(x.band)
    y = xr.DataArray(regression(100, 120, 2)[1], {"time": x.time}, ("time", "response"), "y")
    options, validation = {"method": method, "n_components": 3}, {"folds": 5, "scheme": scheme}
    result = fitting.fit(
        x, y, x={"preprocess": steps}, validation=validation, solver=solver, **options
    )
    assert_validation(
        result, x, y.values, prepare=lambda train: plain_chain(steps, x, x[train]), **options
    )
    assert shares_products(reductions) if solver == "stream" else gram_matrices() == 1


@pytest.mark.parametrize("solver", ["gram", "stream"])
def test_an_outlier_stays_out_of_its_own_folds_baseline(solver):
    x, options = spectra(100, 120), {"method": "pls", "n_components": 2}
    y = x.time.copy(data=regression(100, 120)[1][:, 0]).rename("y")
    x[7] += 1e5 * np.cos(x.band)
    result = fitting.fit(
        x, y, x={"preprocess": [MONTH]}, validation={"folds": 5}, solver=solver, **options
    )
    assert_validation(
        result, x, y.values, prepare=lambda train: plain_chain([MONTH], x, x[train]), **options
    )


@regressions
@pytest.mark.parametrize("batch", [2, 6])
def test_one_gram_matrix_with_weights_a_mask_and_two_sample_dimensions(
    method, batch, gram_matrices, tune
):
    change_plan(tune, batch=batch)
    x, y = regression(30, 70, 2)
    weights, area = np.geomspace(1, 1e3, 30), np.linspace(1, 9, 70)
    x[:, 11], dims = np.nan, ("row", "column")
    data = xr.Dataset(
        {
            "x": ((*dims, "feature"), x.reshape(5, 6, 70)),
            "y": ((*dims, "response"), y.reshape(5, 6, 2)),
            "weight": (dims, weights.reshape(5, 6)),
        },
        {"area": ("feature", area)},
    )
    of_x = {"variables": "x", "sample_dims": dims, "sample_weights": "weight"}
    options = {"method": method, "n_components": 4}
    result = fitting.fit(
        data,
        x=of_x | {"area_weights": "area"},
        y={"variables": "y"},
        validation={"folds": 6},
        solver="gram",
        **options,
    )
    roots = np.sqrt(area)
    result["coefficients_se"] /= roots[:, None]
    assert_validation(result, x * roots, y, weights=weights, **options)
    assert gram_matrices() == 1


@regressions
@pytest.mark.parametrize("cause", ["steep", "gaps"])
def test_folds_are_fitted_afresh_where_one_gram_matrix_will_not_do(method, cause, gram_matrices):
    x, y = regression(24, 60)
    steep = with_spectrum(24, 60, np.append(np.linspace(2, 1, 8), 1e-5 * 0.5 ** np.arange(12)))
    x, count = (with_gaps(x, 3), 5) if cause == "gaps" else (steep, 10)
    options = {"method": method, "n_components": count}
    result = fitting.fit(x, y, validation={"folds": 4}, solver="gram", missing="nipals", **options)
    assert_validation(result, x, y, **options)
    assert gram_matrices() > 4


@regressions
@pytest.mark.parametrize("seed", range(5))
def test_faint_anomalies_under_a_large_climatology(method, seed):
    rng, options = np.random.default_rng(seed), {"method": method, "n_components": 5}
    x = spectra(36, 130, "MS").copy(data=with_spectrum(36, 130, 0.4 ** np.arange(35), seed))
    x += np.cos(x.time.dt.month.values)[:, None] * rng.standard_normal(130)
    y = x.time.copy(data=rng.standard_normal(36)).rename("y")
    result = fitting.fit(
        x, y, x={"preprocess": [MONTH]}, validation={"folds": 4}, solver="gram", **options
    )
    assert_validation(
        result, x, y.values, prepare=lambda train: plain_chain([MONTH], x, x[train]), **options
    )

"""Real data against R pls, prcomp, mdatools, eofs, nipals and NIST's certified values."""

import fitting
import numpy as np
import pytest
import xarray as xr
from numerics import regressions
from textbook import assert_close, assert_columns

from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.reconstruct import run_reconstruct

FOR_WIDE_DATA = ["gram", "stream"]
SOLVERS = ["covariance", *FOR_WIDE_DATA]
scalings = pytest.mark.parametrize("scale", ["none", "std"])


def last(array, dim="component"):
    return array.transpose(..., dim).values


def assert_regression(result, expected):
    largest = expected.isel(ncomp=-1)
    for ours, theirs in {"coefficients": "coef", "predictions": "fitted"}.items():
        assert_close(result[ours], largest[theirs])
    for name in ("intercept", "x_mean", "x_scale", "y_mean"):
        assert_close(result[name], largest[name])
    vectors = {name: name for name in ("scores", "loadings", "projection", "y_loadings")}
    for ours, theirs in (vectors | {"weights": "loading_weights"}).items():
        if ours in result and theirs in expected:
            assert_columns(last(result[ours]), expected[theirs])
    np.testing.assert_allclose(result.explained_variance_ratio, expected.explained_x, rtol=1e-7)
    assert_close(last(result.rmse, "n_components"), expected.rmsep_train)
    assert_close(
        last(result.r2, "n_components")[..., 1:], expected.r2_train[..., -len(result.component) :]
    )


def assert_validation(result, expected, kind):
    """At no components R gives the leave-one-out error, whatever the folds."""
    start = int(kind == "cv")
    rmsecv = last(result.rmsecv, "n_components")[..., start:]
    np.testing.assert_allclose(rmsecv, expected[f"rmsep_{kind}"][..., start:], rtol=1e-7)
    if f"onesigma_{kind}" in expected:
        chosen = max(int(expected[f"onesigma_{kind}"]), 1)  # a model has at least one component
        assert fitting.header(result)["recommended_n_components"] == chosen
    if f"jackknife_var_{kind}" in expected and expected.scaling == "none":
        assert_close(result.coefficients_se**2, expected[f"jackknife_var_{kind}"].isel(ncomp=-1))
    if kind == "cv":
        np.testing.assert_array_equal(result.fold, expected.fold)


@regressions
@scalings
@pytest.mark.parametrize(
    ("name", "x", "y", "count", "folds"),
    [
        ("gasoline", "nir", "octane", 10, 10),
        ("oliveoil", "chemical", "sensory", 5, 5),
        ("oliveoil", "chemical", "sensory", 5, "loo"),
        ("longley", "predictors", "employment", 6, "loo"),
    ],
)
def test_regression_matches_r_pls(reference, solver, method, scale, name, x, y, count, folds):
    data, expected = reference(name), reference(f"{name}_ref_{method}").sel(scaling=scale)
    result = fitting.fit(
        data[x],
        data[y],
        x={"scale": scale, "sample_dims": data[x].dims[0]},
        validation={"folds": folds},
        method=method,
        n_components=count,
        solver=solver,
    )
    assert_regression(result, expected)
    assert_validation(result, expected, "loo" if folds == "loo" else "cv")


def test_scaled_responses(reference, solver):
    data, expected = reference("oliveoil"), reference("oliveoil_ref_pls").sel(ncomp=3)
    std = {"scale": "std"}
    result = fitting.fit(
        data.chemical, data.sensory, x=std, y=std, method="pls", n_components=3, solver=solver
    )
    assert_close(result.coefficients, expected.coef_xy_scaled)
    assert_close(result.intercept, expected.intercept_xy_scaled)


@regressions
@scalings
def test_longley_certified_values(reference, solver, method, scale):
    data, expected = reference("longley"), reference("longley_ref_certified")
    x = {"scale": scale, "sample_dims": "year"}
    result = fitting.fit(
        data.predictors, data.employment, x=x, method=method, n_components=6, solver=solver
    )
    np.testing.assert_allclose(result.coefficients, expected.coef, rtol=1e-7)
    assert_close(result.intercept, expected.intercept)
    assert_close(result.rmse[-1] ** 2 * 16, expected.residual_sum_of_squares)


@pytest.mark.parametrize(("method", "scale"), [("pls", "none"), ("pcr", "std")])
def test_gasoline_test_set(reference, solver, method, scale, tmp_path):
    data = reference("gasoline")
    expected = reference(f"gasoline_ref_split_{method}").sel(scaling=scale)
    result = fitting.fit_store(
        fitting.save(data.isel(sample=slice(50)), tmp_path / "train"),
        tmp_path / "model",
        x={"variables": "nir", "scale": scale},
        y={"variables": "octane"},
        model={"method": method, "solver": solver},
        validation={"folds": "loo"},
    )
    assert_regression(result, expected)
    assert_validation(result, expected, "loo")
    new = fitting.save(data.isel(sample=slice(50, None)), tmp_path / "new")
    run_apply(str(tmp_path / "model"), new, str(tmp_path / "out"), y=new)
    applied = fitting.load(tmp_path / "out")
    assert_close(applied.predictions, expected.test_pred.isel(ncomp=-1))
    assert_columns(applied.scores, expected.test_scores)
    np.testing.assert_allclose(applied.rmse, expected.rmsep_test, rtol=1e-7)


@scalings
def test_gasoline_pca(reference, solver, scale):
    expected = reference("gasoline_ref_pca").sel(scaling=scale)
    result = fitting.fit(reference("gasoline").nir, x={"scale": scale}, solver=solver)
    np.testing.assert_allclose(result.explained_variance, expected.eigenvalue[:10], rtol=1e-7)
    np.testing.assert_allclose(result.explained_variance_ratio, expected.explained_x, rtol=1e-7)
    assert_columns(last(result.loadings), expected.loadings)
    assert_columns(result.scores, expected.scores)


@pytest.mark.parametrize("method", ["pca", "pls"])
@pytest.mark.parametrize(("scale", "count"), [("none", 1), ("none", 6), ("std", 3)])
def test_gasoline_diagnostics(reference, solver, method, scale, count):
    data = reference("gasoline")
    expected = reference("gasoline_ref_diagnostics").sel(scaling=scale, ncomp=count)
    y = data.octane if method == "pls" else None
    result = fitting.fit(
        data.nir,
        y,
        x={"scale": scale},
        limits={"method": "classical"},
        method=method,
        n_components=count,
        solver=solver,
    )
    for name in ("t2", "q", *(("vip", "selectivity_ratio") if method == "pls" else ())):
        assert_close(result[name], expected[f"{method}_{name}"])
    assert_close(result.t2_limit, expected[f"{method}_t2_limit_hotelling"].sel(limit="extreme"))


@pytest.mark.parametrize(
    ("name", "variable", "solver"),
    [("sst_ndjfm_anom", "sst", solver) for solver in SOLVERS]
    + [("era5_t2m_uk", "t2m", solver) for solver in SOLVERS]
    + [("ostia_monthly", "surface_temperature", solver) for solver in FOR_WIDE_DATA],
)
def test_eofs(reference, solver, name, variable):
    expected = reference(f"{name}_ref_eof")
    x = {"area_weights": "coslat", "variables": variable}
    result = fitting.fit(reference(name), x=x, n_components=5, solver=solver)
    np.testing.assert_allclose(result.explained_variance, expected.eigenvalue, rtol=1e-7)
    # eofs takes the samples for independent.
    widening = np.sqrt(result.sizes["time"] / result.n_effective.values)
    np.testing.assert_allclose(result.north_error, expected.north_error * widening, rtol=1e-7)
    assert_close(result.explained_variance_ratio, expected.variance_fraction)
    assert_columns(last(result.loadings), last(expected.eof, "mode"))
    assert_columns(result.scores, expected.pc)
    if "eof_as_correlation" in expected:
        assert_columns(last(result.correlations), last(expected.eof_as_correlation, "mode"))
        assert_columns(last(result.patterns), last(expected.eof_as_covariance, "mode"))


def test_reconstructed_field(reference, tmp_path):
    sst, expected = reference("sst_ndjfm_anom").sst, reference("sst_ndjfm_anom_ref_eof")
    source, model = fitting.save(sst, tmp_path / "sst"), tmp_path / "model"
    fitting.fit_store(source, model, x={"area_weights": "coslat"}, model={"n_components": 8})
    run_reconstruct(str(model), str(tmp_path / "out"), n_components=5)
    anomaly = fitting.load(tmp_path / "out").sst - sst.mean("time")
    assert_close(anomaly, expected.reconstruction_anomaly)


def test_packed_variables_with_grid_points_as_samples(reference, solver):
    data, expected = reference("eraint_uvz"), reference("eraint_uvz_ref_pca").sel(scaling="std")
    x = {"variables": ["z", "u", "v"], "sample_dims": ["latitude", "longitude"], "scale": "std"}
    result = fitting.fit(data, x=x, n_components=5, solver=solver)
    loadings = xr.concat([result[f"loadings_{name}"] for name in "zuv"], "field")
    np.testing.assert_allclose(result.explained_variance, expected.eigenvalue[:5], rtol=1e-7)
    assert_columns(last(loadings), expected.loadings)
    assert_columns(result.scores[::8, ::8], expected.scores)


@regressions
@pytest.mark.parametrize("solver", FOR_WIDE_DATA)
def test_ostia_predicts_the_soi_by_month(reference, solver, method):
    expected = reference(f"ostia_soi_ref_{method}").sel(scaling="none")
    field = reference("ostia_monthly").surface_temperature
    result = fitting.fit(
        field,
        reference("soi_darwin").SOI_Darwin,
        y={"match": "month"},
        validation={"folds": 6},
        method=method,
        n_components=5,
        solver=solver,
    )
    assert_regression(result, expected)
    assert_validation(result, expected, "cv")


def test_mayonnaise_classes(reference, solver, tmp_path):
    data, expected = reference("mayonnaise"), reference("mayonnaise_ref_plsda").sel(scaling="none")
    train, test = (data.isel(sample=data.train.values == flag) for flag in (1, 0))
    result = fitting.fit_store(
        fitting.save(train, tmp_path / "train"),
        tmp_path / "model",
        x={"variables": "nir"},
        y={"variables": "oil_type"},
        model={"method": "plsda", "n_components": 20, "solver": solver},
        validation={"folds": {"by": "specimen"}},
    )
    assert_regression(result, expected)
    assert_validation(result, expected, "cv")
    confusion = np.zeros((6, 6), int)
    np.add.at(confusion, (train.oil_type - 1, expected.class_cv.sel(ncomp=20) - 1), 1)
    np.testing.assert_array_equal(result.confusion, confusion)
    new = fitting.save(test, tmp_path / "new")
    run_apply(str(tmp_path / "model"), new, str(tmp_path / "out"), y=new)
    applied = fitting.load(tmp_path / "out")
    assert_close(applied.predictions, expected.test_pred.sel(ncomp=20))
    np.testing.assert_array_equal(applied.predicted_class, test.oil_type)
    assert np.trace(applied.confusion) == 42


@pytest.mark.parametrize(
    ("name", "variable", "x", "solver"),
    [("airquality", "air", {"scale": "std"}, solver) for solver in SOLVERS]
    + [("kinetic", "fluorescence", {"sample_dims": "sample"}, solver) for solver in FOR_WIDE_DATA],
)
def test_pca_with_real_gaps(reference, solver, name, variable, x):
    expected = reference(f"{name}_ref_nipals_pca")
    result = fitting.fit(
        reference(name)[variable], x=x, n_components=3, solver=solver, missing="nipals"
    )
    assert_columns(last(result.loadings), expected.loadings, 1e-6)
    assert_columns(result.scores, expected.scores, 1e-6)
    assert_close(result.explained_variance_ratio.cumsum(), expected.r2_cumulative, 1e-6)


def test_pls_with_real_gaps(reference, solver):
    air, expected = reference("airquality").air, reference("airquality_ref_nipals_pls")
    x, y = air.isel(quantity=slice(1, None)), air.isel(quantity=0, drop=True).rename("ozone")
    result = fitting.fit(
        x, y, x={"scale": "std"}, method="pls", n_components=2, solver=solver, missing="nipals"
    )
    assert fitting.header(result)["n_samples_without_y"] == 37
    result = result.sel(time=expected.time)
    assert_columns(last(result.weights), expected.loading_weights, 1e-6)
    assert_columns(last(result.loadings), expected.loadings, 1e-6)
    assert_columns(result.scores, expected.scores, 1e-6)
    assert_close(result.predictions, expected.fitted.sel(ncomp=2), 1e-6)

"""Every solver against a float64 SVD, NIPALS with explicit deflation, and scikit-learn."""

from dataclasses import replace

import fitting
import numpy as np
import pytest
import textbook
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import (
    change_plan,
    fit_both,
    methods,
    regression,
    regressions,
    with_spectrum,
)
from scipy.sparse.linalg import cg
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from textbook import assert_close, assert_columns, assert_model

from latent_stream.tuning import tuned


@methods
@pytest.mark.parametrize(
    ("n", "p", "m", "dtype", "scale"),
    [
        (200, 9, 1, "f8", "none"),
        (25, 160, 3, "f4", "std"),
        (40, 40, 2, "f8", "std"),
        (90, 30, 2, "i2", "none"),
        (12, 5000, 1, "f8", "none"),
    ],
    ids=["tall", "wide", "square", "integer", "panels"],
)
def test_shapes_and_types(solver, method, n, p, m, dtype, scale, tune):
    p = min(p, 300) if solver == "covariance" else p
    tune(block_bytes=n * p)
    x, y = regression(n, p, m)
    options = {"method": method, "solver": solver, "scale": scale, "y_scale": scale}
    result, expected = fit_both((x * 100).astype(dtype), y, n_components=6, **options)
    assert_model(result, expected)
    if method == "pls":
        assert_columns(result.weights.T, expected.weights)
        assert_columns(result.y_scores, expected.y_scores)


def test_scikit_learn_agrees(solver):
    x, y = regression(60, 14, 3)
    theirs = PCA(4, svd_solver="full").fit(x)
    ours = fitting.fit(x, n_components=4, solver=solver)
    assert_close(ours.loadings, theirs.components_)
    assert_close(ours.scores, theirs.transform(x))
    assert_close(ours.explained_variance_ratio, theirs.explained_variance_ratio_)
    theirs, std = PLSRegression(4, tol=1e-26, max_iter=5000).fit(x, y), {"scale": "std"}
    ours = fitting.fit(x, y, x=std, y=std, method="pls", n_components=4, solver=solver)
    assert_close(ours.coefficients, theirs.coef_.T)
    assert_close(ours.predictions, theirs.predict(x))
    assert_close(ours.y_scores, theirs.y_scores_)


@pytest.mark.parametrize("shape", [(50, 9), (14, 30)])
def test_identities(solver, shape):
    x, y = regression(*shape, noise=1)
    result = fitting.fit(x, y[:, 0], method="pls", n_components=4, solver=solver)
    x, y = x - x.mean(0), y[:, 0] - y.mean()
    w, p, z = (result[name].values.T for name in ("weights", "loadings", "projection"))
    t, q, b = result.scores.values, result.y_loadings.values, result.coefficients.values
    inv, m, e = np.linalg.inv, np.linalg.pinv(x.T @ x, 1e-12), x - t @ p.T
    steps = [np.eye(len(w)) - np.outer(*pair) for pair in zip(w.T, p.T, strict=True)]
    krylov = np.column_stack([np.linalg.matrix_power(x.T @ x, a) @ x.T @ y for a in range(4)])
    pairs = [
        (w.T @ w, np.eye(4)),
        (t.T @ t, np.diag(result.score_variance * (len(x) - 1))),
        ((e**2).sum(1), result.q),
        (z, w @ inv(p.T @ w)),
        (t, x @ z),
        (p.T @ z, np.eye(4)),
        (z[:, 3], steps[0] @ steps[1] @ steps[2] @ w[:, 3]),
        (z, m @ x.T @ t),
        (b, z @ q),
        (b, w @ inv(w.T @ x.T @ x @ w) @ w.T @ x.T @ y),
        (x @ m @ x.T @ t, t),
        (p, x.T @ t / (t**2).sum(0)),
        (p.T @ m @ p, inv(t.T @ t)),
        (t, x @ m @ p @ inv(p.T @ m @ p)),
        (t @ inv(t.T @ t) @ t.T @ y, x @ b),
        (x @ m @ p @ inv(p.T @ m @ p) @ p.T @ m @ x.T @ y, x @ b),
        (e, x - t @ inv(t.T @ t) @ t.T @ x),
        (e, x - x @ (p @ inv(p.T @ m @ p) @ p.T @ m).T),
        (w @ w.T @ krylov / krylov[0], krylov / krylov[0]),
        (b, cg(x.T @ x, x.T @ y, rtol=0, maxiter=4)[0]),
    ]
    for left, right in pairs:
        assert_close(left, right, 1e-9)


@settings(max_examples=15)
@given(data=st.data())
def test_any_shape_chunking_and_dimension_order(solver, data):
    sizes = {"time": st.integers(3, 30), "run": st.integers(1, 2)}
    sizes |= {"row": st.integers(1, 6), "column": st.integers(2, 7)}
    sizes = data.draw(st.fixed_dictionaries(sizes))
    sizes = {dim: sizes[dim] for dim in ("time", "run", "row", "column")}
    chunks = {dim: data.draw(st.integers(-(-n // 3), n)) for dim, n in sizes.items()}
    method = data.draw(st.sampled_from(["pca", "pcr", "pls"]))
    n, p = sizes["time"] * sizes["run"], sizes["row"] * sizes["column"]
    count, (x, y) = data.draw(st.integers(1, min(n - 1, p, 5))), regression(n, p)
    cube = xr.DataArray(x.reshape(*sizes.values()), dims=list(sizes), name="x").chunk(chunks)
    series = xr.DataArray(y.reshape(sizes["time"], -1), dims=("time", "run"), name="y")
    with tuned(block_bytes=data.draw(st.sampled_from([2 * x.size, 2**20]))):
        result = fitting.fit(
            cube.transpose(*data.draw(st.permutations(list(sizes)))),
            None if method == "pca" else series.T,
            x={"sample_dims": ["time", "run"]},
            method=method,
            n_components=count,
            solver=solver,
        )
    expected = textbook.fit(x, y, method=method, n_components=count)
    assert_columns(result.loadings.transpose("row", "column", ...), expected.loadings)
    assert_columns(result.scores.transpose("time", "run", ...), expected.scores)
    if method != "pca":
        assert_close(
            result.predictions.transpose(*series.dims).data.ravel(), expected.predict(x)[:, 0]
        )


@pytest.mark.parametrize("method", ["pca", "pcr"])
@pytest.mark.parametrize("fraction", [0.3, 0.99])
def test_variance_fraction(solver, method, fraction):
    singular = 0.97 ** np.arange(110)
    x = with_spectrum(150, 120, singular)
    y = None if method == "pca" else x[:, :3].sum(1)
    count = np.searchsorted(np.cumsum(singular**2) / (singular**2).sum(), fraction) + 1
    result = fitting.fit(x, y, method=method, n_components=fraction, solver=solver)
    assert_model(result, textbook.fit(x, y, method=method, n_components=count))


@regressions
@pytest.mark.parametrize("p", [12, 90])
def test_a_field_of_responses(solver, method, p):
    x, y = regression(40, p, 400 if solver == "covariance" else 3000)
    result, expected = fit_both(x, y, method=method, solver=solver, n_components=5)
    assert_model(result, expected)
    assert_close(result.predictions, expected.predict(x))


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("shape", [(70, 12), (30, 30)])
def test_a_badly_conditioned_field_of_responses(solver, shape, unit):
    x = fitting.planted(*shape, noise=1e-3) * np.geomspace(1e-3, 1e3, shape[1])
    y = x @ np.random.default_rng(0).standard_normal((shape[1], 80)) * unit
    assert_model(*fit_both(x, y, method="pls", solver=solver, n_components=5), 1e-6)


@pytest.mark.parametrize("difference", [0, 1e-7, 3e-4])
def test_nearly_identical_responses(solver, difference):
    x, y = regression(80, 60, 3, noise=1)
    y = y[:, :1] + difference * y
    result, expected = fit_both(x, y, method="pls", solver=solver, n_components=6)
    assert_model(result, expected)
    assert_columns(result.y_loadings.T, expected.y_loadings)


def test_pls_on_wide_data_that_fits_y_almost_exactly(solver):
    x, y = regression(30, 400)
    result = fitting.fit(x, y, method="pls", n_components=20, solver=solver)
    count = result.sizes["component"]
    found, asked = (textbook.fit(x, y, method="pls", n_components=a) for a in (count, 20))
    assert count >= 12
    assert_model(result, found, 1e-6)
    assert_close(result.coefficients, asked.coefficients)


@methods
def test_block_scaling_of_several_variables(solver, method):
    x, y = regression(30, 58, 2)
    blocks = {"a": x[:, :50] * 1e4, "b": x[:, 50:57] * 1e-3, "c": x[:, 57:]}
    data = xr.Dataset({k: (("sample", f"{k}_axis"), v) for k, v in blocks.items()})
    y, options = None if method == "pca" else y, {"method": method, "n_components": 4}
    result = fitting.fit(
        data, y, x={"variables": list(blocks), "scale": "block"}, solver=solver, **options
    )
    scaled = np.hstack([v / np.sqrt(v.var(0, ddof=1).sum()) for v in blocks.values()])
    expected = textbook.fit(scaled, y, **options)
    assert_columns(np.hstack([result[f"loadings_{k}"] for k in blocks]).T, expected.loadings)
    assert_columns(result.scores, expected.scores)
    assert_close(result.explained_variance_ratio, expected.explained / 3)


@pytest.mark.parametrize("basis", [None, 45])
def test_streaming_a_flat_spectrum(basis, tune):
    if basis:
        change_plan(tune, basis=basis)
    x = with_spectrum(300, 250, np.linspace(1, 0.9, 250))
    assert_model(*fit_both(x, None, method="pca", solver="stream", n_components=5), 1e-6)


def test_a_direct_solver_takes_over_from_slow_streaming(tune):
    prefer(tune, "stream")
    x = with_spectrum(300, 250, np.linspace(1, 0.9, 250))
    result, expected = fit_both(x, None, method="pca", solver="auto", n_components=5)
    assert fitting.header(result)["solver"] in ("covariance", "gram")
    assert fitting.header(result)["passes"] > 4
    assert_model(result, expected)


@pytest.mark.parametrize(
    ("first", "gaps", "takers"),
    [("stream", np.s_[::2, 7], ["gram"]), ("gram", np.s_[7, ::2], ["covariance", "stream"])],
)
def test_the_solver_that_can_hold_the_gaps_takes_over(first, gaps, takers, tune):
    x = fitting.planted(40, 90)
    x[gaps] = np.nan
    expected = fitting.fit(x, n_components=3, solver=first, missing="nipals")
    prefer(tune, first, gap_rows=5)
    result = fitting.fit(x, n_components=3, missing="nipals")
    assert fitting.header(result)["solver"] in takers
    assert_close(result.loadings, expected.loadings.values)


@pytest.mark.parametrize("solver", ["covariance", "gram", "stream"])
def test_a_fraction_that_outgrows_its_plan_is_planned_again(solver, tune):
    x = np.random.default_rng(0).standard_normal((90, 120))
    prefer(tune, solver, most_components=24, basis=102)
    result = fitting.fit(x, n_components=0.9, solver=solver)
    variances = np.linalg.svd(x - x.mean(0), compute_uv=False) ** 2 / 89
    count = np.searchsorted(variances.cumsum(), 0.9 * variances.sum()) + 1
    assert count > 34
    np.testing.assert_allclose(result.explained_variance, variances[:count], rtol=1e-8)


def prefer(tune, solver, **changes):
    """Make the planner start with `solver`, and keep the others in reserve."""

    def planned(best):
        plans = {plan.route: replace(plan, others=(), **changes) for plan in (best, *best.others)}
        return replace(plans.pop(solver), others=tuple(plans.values()))

    tune(revise_plan=planned)


@pytest.mark.parametrize("shape", [(400, 300), (80, 3000)])
@pytest.mark.parametrize("m", [1, 3])
def test_spare_vectors_save_passes_of_streamed_pls(shape, m, tune):
    x = fitting.planted(*shape, rank=12, noise=0.01)
    y = x @ np.random.default_rng(1).standard_normal((shape[1], m))
    tune(expensive_cells=0)
    result, expected = fit_both(x, y, method="pls", solver="stream", n_components=10)
    assert_model(result, expected)
    assert fitting.header(result)["passes"] <= 8


@pytest.mark.parametrize(
    ("solver", "method", "m", "folds", "passes"),
    [
        ("covariance", "pca", 0, None, 1),
        ("covariance", "pls", 2, None, 1),
        ("covariance", "pls", 2, 5, 1),
        ("covariance", "pcr", 2, "loo", 1),
        ("gram", "pca", 0, None, 2),
        ("stream", "pls", 1, None, 4 + 1),
        ("stream", "pls", 3, None, 4 + 1),
        ("stream", "pls", 1, 5, 4 + 1 + 1),
    ],
)
def test_passes_before_the_one_for_scores(solver, method, m, folds, passes):
    x, y = regression(*((30, 80) if solver == "gram" else (80, 30)), m, noise=1)
    result = fitting.fit(
        x,
        y if m else None,
        validation=folds and {"folds": folds},
        method=method,
        n_components=4,
        solver=solver,
    )
    assert fitting.header(result)["passes"] == passes + 1

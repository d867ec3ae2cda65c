"""PCA's cross-validation by hidden cells."""

import numpy as np
import pytest
from fitting import fit, header, labelled, planted, save
from numpy.testing import assert_allclose

from latent_stream import PCA
from latent_stream.errors import InputError
from latent_stream.report import figures

FOLDS = {"folds": 4}


def with_gaps(values, share, seed=0):
    return np.where(np.random.default_rng(seed).random(values.shape) < share, np.nan, values)


def recommended(result):
    return header(result)["recommended_n_components"]


def held_out_rmse(x, count, weights, patterns, scaled=False):
    """Hide each pattern in each row of 4 consecutive folds, with NumPy's SVD and least squares."""
    squares, cells = np.zeros(count + 1), 0
    for rows in np.array_split(np.arange(len(x)), 4):
        train, w = np.delete(x, rows, 0), np.delete(weights, rows)
        mean = np.average(train, 0, w)
        variance = np.average((train - mean) ** 2, 0, w) * len(w) / (len(w) - 1)
        scale = np.sqrt(variance) if scaled else 1
        loadings = np.linalg.svd((train - mean) / scale * np.sqrt(w)[:, None])[2].T
        test = ((x[rows] - mean) / scale).T
        for hidden in patterns:
            cells += hidden.sum() * weights[rows].sum()
            for a in range(count + 1):
                scores = np.linalg.lstsq(loadings[~hidden, :a], test[~hidden])[0]
                errors = test[hidden] - loadings[hidden, :a] @ scores
                squares[a] += (errors**2).sum(0) @ weights[rows]
    return np.sqrt(squares / cells)


@pytest.mark.parametrize("scale", ["none", "std"])
def test_the_errors_are_those_of_least_squares_on_the_other_features(solver, scale):
    x, weights = planted(41, 8, 2), np.random.default_rng(0).uniform(0.5, 2, 41)
    expected = held_out_rmse(x, 5, weights, np.eye(8, dtype=bool), scale == "std")
    # A constant feature and a masked one are neither predicted nor used.
    data = labelled(np.c_[x, np.ones(41), np.full(41, np.nan)]).assign_coords(w=("sample", weights))
    settings = {"scale": scale, "sample_weights": "w"}
    result = fit(data, x=settings, n_components=5, solver=solver, validation=FOLDS)
    assert result.rmsecv.dims == result.q2.dims == ("n_components",)
    assert_allclose(result.rmsecv, expected, 1e-5)
    assert_allclose(result.q2, 1 - (expected / expected[0]) ** 2, 1e-5)


@pytest.mark.parametrize("scale", ["none", "std"])
@pytest.mark.parametrize(
    ("n", "p", "rank"), [(100, 5, 1), (100, 5, 3), (3000, 5, 2), (300, 30, 4), (30, 300, 4)]
)
def test_both_rules_find_the_rank(n, p, rank, scale):
    settings = {"x": {"scale": scale}, "n_components": min(p, 8)}
    for seed, choose in enumerate(["one-sigma", "min"]):
        result = fit(planted(n, p, rank, seed=seed), validation={"choose": choose}, **settings)
        assert recommended(result) == result.sizes["component"] == rank
        assert result.sizes["n_components"] == min(p, 8) + 1


@pytest.mark.parametrize(
    ("n", "p", "rank", "missing"),
    [(200, 5, 2, "nipals"), (200, 5, 2, "impute"), (120, 30, 3, "impute"), (30, 200, 3, "impute")],
)
def test_the_rank_is_found_under_gaps(n, p, rank, missing):
    x = with_gaps(planted(n, p, rank, noise=0.3), 0.3 if missing == "impute" else 0.1)
    assert recommended(fit(x, n_components=5, missing=missing, validation={"folds": 3})) == rank


def test_filled_cells_are_not_judged():
    # Filled cells lie on the fill's own plane, and would bring the error under the noise.
    result = fit(with_gaps(planted(150, 30, 1, noise=1), 0.4), n_components=2, validation=FOLDS)
    assert 1 < result.rmsecv[1] < 1.15


def test_cells_are_hidden_in_the_shape_of_the_real_gaps():
    # Each signal has eight sensors. One of them is easy to predict, unless all fail together.
    rng = np.random.default_rng(0)
    x = np.repeat(rng.standard_normal((400, 4)) * [8, 4, 2, 1], 8, axis=1)
    x += 0.05 * rng.standard_normal(x.shape) + 30 * rng.standard_normal((400, 1))
    outages = np.repeat(rng.random((400, 4)) < 0.1, 8, axis=1)
    alone = fit(with_gaps(x, 0.02), n_components=4, validation=FOLDS)
    together = fit(np.where(outages, np.nan, x), n_components=4, validation=FOLDS)
    assert alone.rmsecv.min() < 0.5
    assert together.rmsecv.min() > 3


@pytest.mark.parametrize("share", [0, 0.05])
def test_chunks_threads_and_solvers_change_nothing(tmp_path, tune, solver, share):
    x = with_gaps(planted(90, 40, 3), share)
    expected = fit(x, n_components=3, validation=FOLDS)
    tune(block_bytes=2000)
    store = save(x, tmp_path / "x.zarr", {"sample": 7, "feature": 9})
    result = fit(store, n_components=3, solver=solver, validation=FOLDS, compute={"threads": 2})
    assert_allclose(result.rmsecv, expected.rmsecv, 1e-5)


def test_dropped_samples_are_not_judged():
    x = planted(60, 6, 2)
    spoilt = x.copy()
    x[::5, 0] = spoilt[::5, 0] = np.nan
    spoilt[::5] += 100
    first, second = (fit(v, n_components=3, missing="drop", validation=FOLDS) for v in (x, spoilt))
    assert_allclose(first.rmsecv, second.rmsecv)


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_the_errors_take_one_pass(solver):
    x = planted(40, 60)
    plain, validated = (fit(x, n_components=3, solver=solver, validation=v) for v in (None, FOLDS))
    assert header(validated)["passes"] == header(plain)["passes"] + 1


def test_units_change_nothing_but_the_errors_units():
    x = planted(50, 7, 2)
    usual, huge = (fit(x * unit, n_components=4, validation=FOLDS) for unit in (1, 1e70))
    assert_allclose(huge.rmsecv, usual.rmsecv * 1e70)
    assert recommended(huge) == recommended(usual) == 2


def test_one_feature_is_refused():
    with pytest.raises(InputError, match=r"two features.*Remove \[validation\]"):
        fit(planted(20, 1), n_components=1, validation=FOLDS)


def test_the_estimator_chooses_and_the_report_plots_the_curve():
    x = planted(60, 12, 3)
    model = PCA(0.99999, folds="loo", choose="one-sigma").fit(x)
    assert model.transform(x).shape == (60, 3)
    curve = figures(model.result_)["errors"].axes[0].lines[0]
    assert_allclose(curve.get_ydata(), model.result_.rmsecv)

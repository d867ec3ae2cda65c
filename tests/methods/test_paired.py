"""MCA and CCA, against NumPy on the whole cross-covariance."""

from dataclasses import replace

import fitting
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import fit_store, header, load, save
from numerics import with_spectrum

import latent_stream
from latent_stream.errors import InputError
from latent_stream.jobs.apply import run_apply
from latent_stream.report import figures

paired = pytest.mark.parametrize("method", ["mca", "cca"])
SHAPES = {"tall": (150, 12, 9), "wide": (40, 90, 70), "wide x": (40, 90, 6), "wide y": (40, 7, 80)}


def coupled(n, p, m, seed=0):
    """Two sets of columns that share five signals, and have others of their own."""
    rng = np.random.default_rng(seed)
    shared = rng.standard_normal((n, 5)) * 0.7 ** np.arange(5)
    return tuple(
        shared @ rng.standard_normal((5, k)) * 3 + fitting.planted(n, k, 8, 0.3, seed + k)
        for k in (p, m)
    )


def by_numpy(method, x, y, count, n_pcs=(5, 4)):
    """The unit weights of both sides, for centred x and y."""
    if method == "mca":
        left, _, right = np.linalg.svd(x.T @ y, full_matrices=False)
        return left[:, :count], right[:count].T
    sides = [np.linalg.svd(side, full_matrices=False) for side in (x, y)]
    bases = [vt[:k].T / s[:k] for (_, s, vt), k in zip(sides, n_pcs, strict=True)]
    left, _, right = np.linalg.svd((x @ bases[0]).T @ (y @ bases[1]))
    weights = bases[0] @ left[:, :count], bases[1] @ right[:count].T
    return tuple(w / np.linalg.norm(w, axis=0) for w in weights)


def assert_close(found, expected):
    found, size = np.asarray(found), np.abs(expected).max()
    np.testing.assert_allclose(found.reshape(np.shape(expected)), expected, 0, 1e-6 * size)


def assert_matches(result, method, x, y, n_pcs=(5, 4)):
    n, count = len(x), result.sizes["component"]
    x, y = x - x.mean(0), y - y.mean(0)
    w, c = by_numpy(method, x, y, count, n_pcs)
    stored = result.get("weights", result.loadings).values
    signs = np.sign(np.vecdot(stored, w.T))
    w, c = w * signs, c * signs
    t, u = x @ w, y @ c
    assert_close(stored, w.T)
    assert_close(result.get("y_weights", result.y_loadings), c.T)
    assert_close(result.score_correlation, np.corrcoef(t.T, u.T).diagonal(count))
    assert_close(result.y_correlations, np.corrcoef(t.T, y.T)[:count, count:])
    assert_close(result.patterns / result.x_scale, t.T @ x / (n - 1) / t.std(0, ddof=1)[:, None])
    if method == "mca":
        squares = np.linalg.svd(x.T @ y, compute_uv=False) ** 2
        assert_close(result.squared_covariance_fraction, squares[:count] / squares.sum())
    if "scores" in result:
        assert_close(result.scores, t)
        assert_close(result.y_scores, u)
        inverse = np.linalg.inv(np.atleast_2d(np.cov(t.T)))
        assert_close(result.t2, np.vecdot(t @ inverse, t))
        explained = t @ w.T if method == "mca" else t @ np.linalg.lstsq(t, x)[0]
        assert_close(result.q, ((x - explained) ** 2).sum(1))


def fit(method, x, y, /, n_pcs=(5, 4), n_components=3, **settings):
    settings |= {"n_pcs": n_pcs} if method == "cca" else {}
    return fitting.fit(x, y, method=method, n_components=n_components, **settings)


@paired
@pytest.mark.parametrize("shape", SHAPES)
def test_every_solver_matches_numpy(method, solver, shape):
    x, y = coupled(*SHAPES[shape])
    result = fit(method, x, y, solver=solver)
    assert result.sizes["component"] == 3
    assert_matches(result, method, x, y)


@paired
def test_scaling_and_whole_number_weights(method, solver):
    x, y = coupled(50, 60, 8)
    weights = np.arange(50) % 3
    data = fitting.labelled(x).to_dataset().assign(weight=("sample", weights))
    settings = {"variables": "x", "sample_weights": "weight", "scale": "std"}
    result = fitting.fit(
        data, y, x=settings, y={"scale": "std"}, method=method, n_components=2, solver=solver
    )
    x, y = (np.repeat(side, weights, 0) for side in (x, y))
    w, c = by_numpy(method, *((v - v.mean(0)) / v.std(0) for v in (x, y)), 2, (6, 6))
    assert_close(abs(result.get("weights", result.loadings)), abs(w.T))
    assert_close(abs(result.get("y_weights", result.y_loadings)), abs(c.T))


@paired
@pytest.mark.parametrize("shape", [(120, 9, 8), (30, 70, 60)])
def test_a_steep_spectrum(method, solver, shape):
    n, p, m = shape
    x, y = (with_spectrum(n, k, 10.0 ** -np.arange(7), seed=k) for k in (p, m))
    assert_matches(fit(method, x, y, (6, 5), solver=solver), method, x, y, (6, 5))


def test_a_variance_fraction_for_each_field(solver):
    x, y = coupled(200, 120, 30)
    counts = []
    for side, fraction in ((x, 0.9995), (y, 0.9)):
        squares = np.linalg.svd(side - side.mean(0), compute_uv=False) ** 2
        counts.append(int(np.searchsorted(squares.cumsum() / squares.sum(), fraction)) + 1)
    result = fit("cca", x, y, [0.9995, 0.9], solver=solver)
    assert [int(result.n_x_pcs), int(result.n_y_pcs)] == counts
    assert counts[0] > 60
    assert_matches(result, "cca", x, y, counts)


@paired
def test_there_are_no_more_pairs_than_responses(method, solver):
    x, y = coupled(60, 10, 2)
    result = fit(method, x, y, (5, 5), n_components=4, solver=solver)
    assert "2 of the 4 components" in header(result)["notes"][0]
    assert_matches(result, method, x, y, (5, 2))


def test_too_many_principal_components_are_pointed_out():
    result = fit("cca", *coupled(20, 30, 30), 12)
    assert "1 whatever the data" in header(result)["notes"][0]
    assert int(fitting.fit(*coupled(20, 30, 30), method="cca", n_components=2).n_x_pcs) == 4


@paired
def test_gaps_cannot_be_skipped_but_can_be_dropped(method, solver):
    x, y = coupled(60, 10, 70)
    x[3, 2] = y[7, 1] = np.nan
    with pytest.raises(InputError, match=r'2 scattered gap.*missing to "impute" or "drop"'):
        fit(method, x, y, solver=solver, missing="nipals")
    result = fit(method, x, y, solver=solver, missing="drop").drop_isel(sample=[3, 7])
    assert_matches(result, method, *(np.delete(side, [3, 7], 0) for side in (x, y)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "mca", "n_pcs": 3}, "n_pcs is for cca"),
        ({"method": "cca", "n_pcs": [1, 2, 3]}, "a pair"),
        ({"method": "cca", "n_pcs": 0}, "whole number"),
        ({"method": "mca", "validation": {"folds": 3}}, "mca takes no .validation"),
    ],
)
def test_settings_that_do_not_apply_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        fitting.fit(*coupled(20, 4, 4), **settings)


@pytest.fixture(scope="module")
def fields():
    """Two masked fields on different grids."""
    x, y = coupled(60, 72, 80)
    x[:, :5] = y[:, -7:] = np.nan
    time = pd.date_range("2000", periods=60, freq="MS")
    return tuple(
        xr.DataArray(
            values.reshape(60, rows, -1),
            {
                "time": time,
                "lat": np.linspace(-50, 60, rows),
                "lon": np.arange(size // rows) * 10.0,
            },
            name=name,
        )
        for name, values, rows, size in (("sst", x, 6, 72), ("slp", y, 8, 80))
    )


@paired
def test_two_stores_through_fit_apply_and_report(method, solver, fields, tmp_path):
    sst, slp = fields
    x, y, model, log = (str(tmp_path / name) for name in ("x", "y", "model", "log"))
    save(sst, x, {"time": 20}), save(slp[::-1], y)
    result = fit_store(
        x,
        model,
        x={"select": {"time": {"to": "2003-04"}}},
        y={"store": y},
        model={"method": method, "n_components": 2, "solver": solver},
    )
    assert result.y_loadings.dims == ("component", "lat_y", "lon_y")
    assert result.y_loadings.isnull().sum() == 2 * 7
    flat = sst.values.reshape(60, -1)[:, 5:], slp.values.reshape(60, -1)[:, :-7]
    w, c = by_numpy(method, *(v[:40] - v[:40].mean(0) for v in flat), 2, (8, 8))
    run_apply(model, x, log)
    assert "y_scores" not in load(log)
    run_apply(model, x, log, y=y)
    run_apply(model, save(sst[50:], tmp_path / "latest"), log)
    applied = load(log)
    for name, values, weights in zip(("scores", "y_scores"), flat, (w, c), strict=True):
        assert_close(abs(applied[name]), abs((values - values[:40].mean(0)) @ weights))
    assert_close(applied.t2[:40], result.t2.values)
    if solver == "gram":
        assert {"pair_strength", "paired_patterns", "paired_scores"} <= set(figures(model))
        assert "paired_scores" in figures(log)


@pytest.mark.parametrize("name", ["MCA", "CCA"])
def test_the_estimators(name, fields, tmp_path):
    sst, slp = fields
    options = {"n_pcs": (5, 0.9)} if name == "CCA" else {}
    model = getattr(latent_stream, name)(2, **options).fit(sst, slp)
    model.save(tmp_path / "model")
    loaded = latent_stream.load(tmp_path / "model")
    assert loaded.get_params().items() >= options.items()
    t, u = loaded.transform_pair(sst, slp[::-1])
    assert_close(t, model.result_.scores.values)
    assert_close(u, model.result_.y_scores.values)
    assert_close(xr.corr(t, u, "time"), model.score_correlation_)


@pytest.mark.parametrize(("shape", "n_passes"), [((150, 200, 180), 4), ((900, 120, 130), 3)])
def test_the_streamed_total_goes_by_rows_or_columns_in_little_memory(tune, shape, n_passes):
    labels = []

    def cramped(plan):
        return replace(plan, basis=64, layout=replace(plan.layout, spare=0, n_threads=1))

    tune(block_bytes=20_000, revise_plan=cramped, on_pass=lambda own, _: labels.append(own.label))
    x, y = coupled(*shape)
    assert_matches(fit("mca", x, y, solver="stream"), "mca", x, y)
    assert 1 < labels.count("total covariance") <= n_passes


@paired
@pytest.mark.filterwarnings("ignore")
def test_two_ocean_basins_match_xeofs(method, solver, reference):
    import xeofs

    sst = reference("sst_ndjfm_anom")["sst"].astype(float)
    west, east = sst.sel(longitude=slice(None, 180)), sst.sel(longitude=slice(185, None))
    sides = [west, east]
    if method == "cca":  # its own truncation is a randomised SVD, which is good to 1e-4 here
        eofs = [xeofs.single.EOF(8, use_coslat=True, solver="full").fit(s, "time") for s in sides]
        sides = [own.scores().rename(mode="pc") for own in eofs]
    options = {"use_coslat": method == "mca", "use_pca": False, "solver": "full"}
    theirs = getattr(xeofs.cross, method.upper())(3, **options).fit(*sides, "time")
    weighted = {"area_weights": "coslat"}
    result = fit(method, west, east, 8, x=weighted, y=weighted, solver=solver)
    pairs = [scores.transpose("time", "mode").values for scores in theirs.scores()]
    for ours, expected in zip((result.scores.values, result.y_scores.values), pairs, strict=True):
        ours, expected = (abs(scores / scores.std(0)) for scores in (ours, expected))
        assert_close(ours, expected)
    if method == "mca":
        assert_close(
            result.squared_covariance_fraction, theirs.squared_covariance_fraction().values
        )
    assert_close(result.score_correlation, np.corrcoef(pairs[0].T, pairs[1].T).diagonal(3))

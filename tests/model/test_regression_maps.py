"""Maps of a second field on the components, against SciPy, eofs and simulation."""

import fitting
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from eofs.standard import Eof
from eofs.tools.standard import correlation_map, covariance_map
from scipy import stats
from scipy.signal import lfilter

import latent_stream
from latent_stream import PCA, load
from latent_stream.config_file import check_config
from latent_stream.errors import InputError
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.fit import fit_in_memory
from latent_stream.report import figures

MAPS = ["y_patterns", "y_correlations", "y_p_value"]


def red(shape, phi, seed):
    noise = np.random.default_rng(seed).normal(size=(shape[0] + 100, *shape[1:]))
    return lfilter([np.sqrt(1 - phi**2)], [1, -phi], noise, axis=0)[100:]


def fields(n=60, phi=0.7):
    """Monthly X, and a Y with land that follows it in part."""
    time = pd.date_range("2000-01-01", periods=n, freq="MS")
    x = xr.DataArray(
        red((n, 6), phi, 0) * np.arange(6, 0, -1), {"time": time}, ("time", "site"), "x"
    )
    values = 280 + red((n, 3, 4), phi, 1) + x.values[:, None, :4] * np.linspace(0, 0.3, 3)[:, None]
    values[:, 0, 0] = np.nan
    coords = {"time": time, "lat": [10.0, 20, 30], "lon": [0.0, 10, 20, 30]}
    return x, xr.DataArray(values, coords, ("time", "lat", "lon"), "rain", {"units": "mm"})


def assert_regressions(result, scores, y, prefix=""):
    """Each cell's maps are SciPy's, over the samples that have both a score and a value."""
    scores = scores / scores.std("time", ddof=1)
    for a, lat, lon in np.ndindex(len(scores.component), *y.shape[1:]):
        pair = pd.concat([scores[:, a].to_series(), y[:, lat, lon].to_series()], axis=1, sort=True)
        t, cell = pair.dropna().values.T
        line = stats.linregress(t, cell) if len(t) else [np.nan] * 3
        found = [result[prefix + name][a, lat, lon] for name in MAPS[:2]]
        np.testing.assert_allclose(found, [line[0], line[2]], atol=1e-9)


@pytest.mark.parametrize("solver", ["covariance", "gram", "stream"])
def test_maps_are_those_of_eofs(solver):
    x, y = fields()
    result = fitting.fit(x, y, n_components=3, solver=solver)
    pcs = Eof(x.values).pcs(pcscaling=1, npcs=3)
    pcs *= np.sign(np.vecdot(pcs.T, result.scores.values.T))
    np.testing.assert_allclose(result.y_patterns, covariance_map(pcs, y.values), atol=1e-6)
    np.testing.assert_allclose(result.y_correlations, correlation_map(pcs, y.values), atol=1e-6)
    assert result.y_patterns.units == "mm"


def test_y_with_gaps_and_anomalies_leaves_the_pca_as_it_is(tmp_path):
    x, y = fields()
    x[7], x[20, 2] = np.nan, np.nan
    y = y.where(np.random.default_rng(2).random(y.shape) > 0.1)[5:50]
    y += 5 * np.cos(y.time.dt.month)
    sections = {"model": {"n_components": 2, "rotation": "varimax"}, "validation": {"folds": 3}}
    source = fitting.save(x, tmp_path / "x.zarr", {"time": 10})
    plain = fitting.fit_store(source, tmp_path / "plain.zarr", **sections)
    of_y = {"store": fitting.save(y, tmp_path / "y.zarr"), "preprocess": [{"step": "climatology"}]}
    result = fitting.fit_store(source, tmp_path / "maps.zarr", y=of_y, **sections)
    xr.testing.assert_equal(result[list(plain.data_vars)], plain)
    for key in ("passes", "model_id"):
        assert fitting.header(result)[key] == fitting.header(plain)[key]
    anomalies = y.groupby("time.month") - y.groupby("time.month").mean()
    assert_regressions(result, result.scores, anomalies)
    assert_regressions(result, result.rotated_scores, anomalies, "rotated_")

    model = load(tmp_path / "maps.zarr")
    assert model.regress_y
    xr.testing.assert_allclose(
        model.transform(x[:5]), load(tmp_path / "plain.zarr").transform(x[:5])
    )
    run_apply(str(tmp_path / "maps.zarr"), source, str(tmp_path / "log.zarr"))
    np.testing.assert_allclose(fitting.load(tmp_path / "log.zarr").scores[:5], plain.scores[:5])


def test_a_season_of_means_is_chosen_after_y_is_detrended():
    x, y = fields(240)
    winter = {"resample": "QS", "select": {"time": {"months": [1, 2, 3]}}}
    result = fitting.fit(x, y, x=winter, y={"preprocess": [{"step": "detrend"}]}, n_components=2)
    means = y.resample(time="QS").mean()
    means -= xr.polyval(means.time, means.polyfit("time", 1).polyfit_coefficients)
    assert result.sizes["time"] == 20
    assert_regressions(result, result.scores, means)


def test_a_later_y_on_lagged_components():
    x, y = fields()
    lag = [{"step": "lag", "lags": [0, 2]}]
    model = PCA(2, preprocess=lag, positive={"site": 0, "lag": 2}, regress_y=True, y_lead=3)
    result = model.fit(x, y).result_
    assert (result.loadings.sel(lag=2, site=0) > 0).all()
    assert_regressions(result, result.scores, y.shift(time=-3))


def test_independent_samples_have_the_textbook_p_value():
    x, y = (data.drop_vars("time").rename(time="sample") for data in fields(phi=0))
    result = PCA(2, regress_y=True).fit(x, y).result_
    expected = stats.pearsonr(result.scores.values.T[:, :, None, None], y.values[None], axis=1)
    np.testing.assert_allclose(result.y_p_value, expected.pvalue, rtol=1e-7)
    assert "y_p_value" not in PCA(2).fit(x, y).result_


@pytest.mark.parametrize(("phi", "slow_share"), [(0.5, 1), (0.9, 1), (0.95, 0.4)])
def test_five_percent_of_unrelated_red_noise_is_significant(phi, slow_share):
    x = xr.DataArray(red((300, 20), phi, 0) * 0.6 ** np.arange(20), dims=("time", "site"))
    y = slow_share**0.5 * red((300, 1500), phi, 1) + (1 - slow_share) ** 0.5 * red(
        (300, 1500), 0, 2
    )
    result = PCA(10, regress_y=True).fit(x, xr.DataArray(y, dims=("time", "cell"))).result_
    assert 0.035 < (result.y_p_value < 0.05).mean() < 0.07
    assert (abs(result.y_correlations) > 1.96 / np.sqrt(300)).mean() > 0.11


def test_shared_anomalies_take_their_degrees_of_freedom():
    time = {"time": pd.date_range("2000-01-01", periods=36, freq="MS")}
    x, y = (xr.DataArray(red((36, m), 0, m), time, ("time", "cell")) for m in (10, 2000))
    model = PCA(8, regress_y=True, preprocess="climatology", y_preprocess="climatology")
    assert 0.035 < (model.fit(x, y).result_.y_p_value < 0.05).mean() < 0.065


@pytest.mark.parametrize("dims", [["time"], ["time", "member"], ["member", "time"]])
@pytest.mark.parametrize("scores", [True, False])
def test_blocks_and_scores_on_disk_change_nothing(tmp_path, tune, dims, scores):
    x, y = fields(48)
    data = xr.Dataset({"x": x, "rain": y.where(np.random.default_rng(0).random(y.shape) > 0.05)})
    if len(dims) > 1:
        data = xr.concat([data, data.roll(time=9), data.roll(time=30)], "member").transpose(
            *dims, ...
        )
    expected = PCA(2, sample_dims=dims, y_variables="rain").fit(data).result_
    tune(block_bytes=1, gathered_bytes=0)
    chunks = {"time": 2} if len(dims) == 1 else {"time": 8, "member": 2}
    source, output = fitting.save(data, tmp_path / "data.zarr", chunks), str(tmp_path / "m.zarr")
    job = {"x": {"store": source, "sample_dims": dims}, "y": {"variables": "rain"}}
    job |= {"model": {"n_components": 2}, "output": {"store": output, "scores": scores}}
    result = latent_stream.fit(job)
    xr.testing.assert_allclose(result[MAPS], expected[MAPS], atol=1e-9)
    assert ("scores" in result) == scores


def test_weights_count_as_repeated_samples():
    (x, y), weights = fields(), np.tile([0, 1, 3], 20)
    result = PCA(2, regress_y=True).fit(x, y, sample_weight=weights).result_
    x, y = (data[np.repeat(np.arange(60), weights)].drop_vars("time") for data in (x, y))
    expected = PCA(2, regress_y=True).fit(x, y).result_
    xr.testing.assert_allclose(result.y_correlations, expected.y_correlations)


@pytest.mark.parametrize("method", ["mca", "cca"])
@pytest.mark.parametrize(
    ("solver", "scores"), [("covariance", True), ("gram", False), ("stream", True)]
)
def test_pairs_have_the_p_values_of_their_scores(method, solver, scores):
    x, y = fields(120)
    sections = {"model": {"method": method, "n_components": 2}, "y": {}}
    whole = fit_in_memory(check_config(sections), x, y)
    sections["model"]["solver"], sections["output"] = solver, {"scores": scores}
    result = fit_in_memory(check_config(sections), x, y)
    for a in range(2):
        alone = fitting.fit(whole.scores[:, [a]].rename(component="site"), y, n_components=1)
        np.testing.assert_allclose(result.y_p_value[a], alone.y_p_value[0], rtol=1e-4)


def test_a_constant_cell_and_an_infinite_one():
    x, y = fields()
    y[:, 1, 1] = 0.1
    cell = fitting.fit(x, y, n_components=1).isel(lat=1, lon=1)
    assert [cell[name].item() for name in MAPS] == [0, 0, 1]
    y[3, 2, 1] = np.inf
    with pytest.raises(
        InputError, match=r"rain\[lat=30.0, lon=10.0\] at time=2000-04-01.* infinite"
    ):
        fitting.fit(x, y, n_components=1)


def test_the_report_hatches_what_is_not_significant():
    x, y = fields()
    data = xr.Dataset({"x": x, "rain": y, "index": x[:, 0]})
    result = fitting.fit(data, y={"variables": ["rain", "index"]}, n_components=1)
    made = figures(result)
    hatched = sum(
        len(own.get_path().to_polygons()) for own in made["y_patterns_rain"].axes[0].patches
    )
    assert hatched == (result.y_p_value[0, :12] > 0.05).sum() > 0
    assert made["y_correlations"].axes[0].patches[0].get_height() == result.y_correlations[0, -1]

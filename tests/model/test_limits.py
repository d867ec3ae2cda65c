"""Alarms mean what they say: held-out limits, missing features, units and weights."""

import shutil
from pathlib import Path

import fitting
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import header, load, planted, save
from rig import append, fitted, write
from scipy import signal, stats
from textbook import assert_close

import latent_stream
from latent_stream import CCA, MCA, PCA, PCR, PLS
from latent_stream.jobs.apply import run_apply
from latent_stream.linalg.held_out import CompressedRows
from latent_stream.linalg.limits import predictive_quantile
from latent_stream.linalg.projector import project
from latent_stream.linalg.scatter import factor_of
from latent_stream.model.alarms import worst_alarms
from latent_stream.model.opening import open_model
from latent_stream.report import figures
from latent_stream.storage.location import Location

LIMITS = ["t2_limit", "q_limit"]


def shares(judged):
    """The shares of the samples over the limit of T², and over that of Q."""
    return [float((judged[v] > judged[f"sample_{v}_limit"]).mean()) for v in ("t2", "q")]


def assert_nominal(found, confidence=0.95):
    """Averaged over the splits, each limit is passed 0.5 to 1.5 times as often as it should be."""
    np.testing.assert_allclose(np.mean(found, 0), 1 - confidence, rtol=0.5)


def process(n, p, seed, *, memory=0.0, skew=False):
    """Four factors and noise, with the lag-1 correlation `memory`, and two responses."""
    rng = np.random.default_rng(seed)
    shocks = rng.standard_normal((n + 100, 4 + p))
    draws = signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], shocks, axis=0)[100:]
    factors, noise = np.hsplit(np.exp(0.7 * draws) if skew else draws, [4])
    x = factors * [3, 2, 1.5, 1] @ rng.standard_normal((4, p)) + noise
    return x, factors[:, :2] + rng.standard_normal((n, 2))


def test_noise_that_is_wider_than_it_is_long():
    draws = [np.random.default_rng(seed).standard_normal((440, 1000)) for seed in range(6)]
    assert_nominal([shares(PCA(5).fit(x[:140]).monitor(x[140:])) for x in draws])
    halves = np.where(np.arange(1000) % 2, np.nan, draws[0][140:])
    assert PCA(5).fit(draws[0][:140]).monitor(halves).alarm.mean() < 0.15
    classical = PCA(5, limits_method="classical").fit(draws[0][:140])
    assert shares(classical.monitor(draws[0][140:]))[1] > 0.4


@pytest.mark.parametrize(("name", "variable"), [("gasoline", "nir"), ("sst_ndjfm_anom", "sst")])
def test_ordinary_samples_of_real_data(reference, name, variable):
    x, found = reference(name)[variable].values, []
    for seed in range(30):
        new = np.random.default_rng(seed).permutation(len(x)) < len(x) / 4
        found.append(shares(PCA(5).fit(x[~new]).monitor(x[new])))
    assert_nominal(found)


@pytest.mark.parametrize(
    ("estimator", "kind", "settings"),
    [
        (PCA, {"memory": 0.9}, {}),
        (PCA, {"skew": True}, {"confidence": 0.99}),
        (PCR, {}, {"scale": "std", "solver": "gram", "scores": False}),
        (PLS, {"skew": True}, {}),
        (MCA, {}, {}),
        (CCA, {}, {}),
    ],
)
def test_simulations(estimator, kind, settings):
    n, p, found = 300 if kind else 60, 40 if kind else 150, []
    for seed in range(10):
        x, y = process(n + 1000, p, seed, **kind)
        model = estimator(2 if estimator in (MCA, CCA) else 6, **settings).fit(x[:n], y[:n])
        found.append(shares(model.monitor(x[n:])))
    assert_nominal(found, settings.get("confidence", 0.95))


@pytest.mark.parametrize("solver", ["covariance", "stream"])
@pytest.mark.parametrize("scores", [True, False])
def test_data_of_which_only_a_sample_is_held(solver, scores, tune):
    tune(sample_rows=1100)
    found = []
    for seed in range(3):
        x = process(7000, 150, seed, memory=0.8, skew=True)[0]
        model = PCA(6, solver=solver, scores=scores).fit(x[:3000])
        found.append(shares(model.monitor(x[3000:])))
    assert_nominal(found)


@pytest.mark.parametrize("estimator", [PCA, PLS])
def test_wide_streamed_data_is_held_out_in_narrowed_runs(estimator, tune):
    tune(sample_cells=2**12)
    x, y = process(400, 1500, 0, memory=0.8)
    gram, stream, classical = (
        estimator(4, **settings).fit(x, y).result_.q_limit
        for settings in ({"solver": "gram"}, {"solver": "stream"}, {"limits_method": "classical"})
    )
    assert abs(stream - gram) < 0.25 * (gram - classical)


@pytest.mark.parametrize(
    ("method", "m", "noise", "settings"),
    [
        ("pca", 0, 1, {}),
        ("pca", 0, 1e-3, {}),
        ("pca", 0, 0, {}),
        ("pls", 2, 1, {}),
        ("pcr", 2, 1, {"validation": {"folds": 3}}),
        ("mca", 1100, 1, {}),
    ],
)
def test_narrowed_rows_give_the_limits_of_a_scoring_pass(
    tmp_path, tune, method, m, noise, settings
):
    """The rows are weighted, and the 200 masked columns leave more than a narrowed row keeps."""
    tune(block_bytes=200_000, sample_cells=2**12)
    rng = np.random.default_rng(0)
    x = planted(150, 1500, noise=noise)
    x[:, :200] = np.nan
    y = x[:, -4:] @ rng.standard_normal((4, m)) + rng.standard_normal((150, m))
    data = xr.Dataset({"x": (("sample", "f"), x), "w": ("sample", rng.uniform(1, 3, 150))})
    source = save(data.assign(y=(("sample", "r"), y)) if m else data, tmp_path / "x")
    settings = settings | ({"y": {"variables": "y"}} if m else {})
    settings |= {"x": {"variables": "x", "sample_weights": "w"}}
    settings |= {"model": {"method": method, "n_components": 4, "solver": "stream"}}
    settings["x"]["store"] = source
    scored, bare = (
        latent_stream.fit(settings | {"output": {"store": f"{source}{scores}", "scores": scores}})
        for scores in (True, False)
    )
    assert header(bare)["passes"] == header(scored)["passes"] - 1
    names = [*LIMITS, *(["n_effective"] if method == "pca" else [])]
    xr.testing.assert_allclose(bare[names], scored[names], rtol=2e-3, atol=0)


def test_a_climatology_and_a_trend_are_learned_again(solver):
    time, found = pd.date_range("2000-01", periods=360, freq="MS"), []
    for seed in range(8):
        x = xr.DataArray(process(360, 100, seed)[0], {"time": time}, ("time", "cell"))
        trains = time.year % 6 == 0
        model = PCA(4, preprocess=["climatology", "detrend"], solver=solver, scores=seed % 2 == 0)
        found.append(shares(model.fit(x[trains]).monitor(x[~trains])))
    assert_nominal(found)


@pytest.mark.parametrize("held_rows", [2**14, 1100])
def test_limits_of_a_model_whose_gaps_were_filled(solver, held_rows, tune):
    tune(sample_rows=held_rows)
    x = process(5500, 30, 0)[0]
    x[:2500][np.random.default_rng(0).random((2500, 30)) < 0.3] = np.nan
    assert_nominal([shares(PCA(4, solver=solver).fit(x[:2500]).monitor(x[2500:]))])


def test_replicates_are_held_out_together():
    found = []
    for seed in range(20):
        rng, specimens = np.random.default_rng(seed), process(500, 200, seed)[0]
        ids = rng.permutation(np.repeat(np.arange(40), 3))
        scans = specimens[ids] + 0.01 * rng.standard_normal((120, 200))
        x = xr.DataArray(scans, {"specimen": ("sample", ids)}, ("sample", "feature"))
        found.append(shares(PCA(6).fit(x).monitor(specimens[40:])))
    assert_nominal(found)


@pytest.mark.parametrize("n", [39, 399])
@pytest.mark.parametrize("confidence", [0.95, 0.999])
def test_the_quantile_holds_for_one_more_value(n, confidence):
    draws = np.random.default_rng(0).exponential(size=(2000, n))
    passed = np.mean([stats.expon.sf(predictive_quantile(v, confidence)) for v in draws])
    assert passed == pytest.approx(1 - confidence, rel=0.05 if (1 - confidence) * n > 1 else 0.5)


def test_rows_are_taken_out_of_a_factor_exactly():
    x, weights = planted(50, 6), np.random.default_rng(0).uniform(0.5, 1.5, 50)
    weights /= weights.mean()
    x -= weights @ x / 50
    factor = factor_of(x * np.sqrt(weights)[:, None], np.ones(50, bool))
    rest, mean = CompressedRows(factor.rows, pivots=factor.pivots).without(x[:9], weights[:9], 50)
    assert_close(mean, np.average(x[9:], 0, weights[9:]))
    assert_close(rest.T @ rest, np.cov(x[9:].T, aweights=weights[9:], ddof=0) * weights[9:].sum())


@pytest.mark.parametrize("shape", [(60, 200), (3000, 8)])
def test_limits_cost_no_pass_and_depend_on_no_solver_or_chunk(tmp_path, tune, shape):
    tune(block_bytes=1, sample_rows=2048)
    x = planted(*shape)

    def fit(solver, rows, scores, method="held-out"):
        source = save(x, tmp_path / "x", {"sample": rows}, mode="w")
        shutil.rmtree(tmp_path / "m", ignore_errors=True)
        settings = {"x": {"store": source}, "model": {"n_components": 3, "solver": solver}}
        settings["output"] = {"store": str(tmp_path / "m"), "scores": scores}
        return latent_stream.fit(settings, {"limits.method": method}).load()

    for scores in (True, False):
        first = fit("covariance", len(x), scores)
        for solver in ["covariance", "stream", "gram"][: 2 + (len(x) < 100)]:
            other = fit(solver, len(x) // 7, scores)
            xr.testing.assert_allclose(other[LIMITS], first[LIMITS], rtol=1e-5)
            classical = fit(solver, len(x) // 7, scores, "classical")
            assert header(other)["passes"] == header(classical)["passes"]


def test_updates_without_scores_stay_incremental_and_right(tmp_path):
    x = process(30_000, 12, 0, skew=True)[0]
    data = xr.Dataset({"x": (("time", "f"), x)}, {"time": np.arange(len(x))})
    source, out = write(data.isel(time=slice(300)), tmp_path / "in", 100), tmp_path / "out"
    fitted(source, out, scores=False)
    for start in range(300, 3300, 1000):
        append(data.isel(time=slice(start, start + 1000)), source)
        assert header(fitted(source, out, scores=False))["bytes_read"] <= 1100 * 12 * 8
    np.testing.assert_allclose(shares(latent_stream.load(out).monitor(x[3300:])), 0.05, rtol=0.2)
    # The quantiles of another model say nothing of skewed data, which is therefore read again.
    settings = {"scores": False, "model": {"n_components": 5}}
    assert header(fitted(source, out, **settings))["bytes_read"] == 3300 * 12 * 8
    np.testing.assert_allclose(shares(latent_stream.load(out).monitor(x[3300:])), 0.05, rtol=0.2)


def test_a_spike_in_the_training_data_is_flagged_and_hides_no_fault():
    x = planted(300, 10, rank=2)
    x[7, 3] += 5
    model = PCA(2, confidence=0.999).fit(x[:200])
    assert model.result_.alarm[7]
    x[200:, 3] += 1.5
    assert model.monitor(x[200:]).alarm.all()


def test_training_samples_are_judged_by_limits_of_their_own():
    """Their Q is far below a new sample's, so the limit for new samples would flag none of them."""
    result = fitting.fit(np.random.default_rng(0).standard_normal((300, 1500)))
    assert result.q.max() < result.q_limit
    assert shares(result)[1] == pytest.approx(0.05, abs=0.005)
    over = (result.t2 > result.sample_t2_limit) | (result.q > result.sample_q_limit)
    np.testing.assert_array_equal(result.alarm, over)
    assert header(result)["n_alarms"] == over.sum()


def test_a_model_of_the_first_release_judges_as_before(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "model-format-1.zip", tmp_path)
    model, result = open_model(Location.parse(tmp_path))
    n, count = model.n_samples, len(model.components)
    assert latent_stream.load(tmp_path).limits_method == "classical"
    assert model.q_limit == result.q_limit
    assert_close(model.t2_limit(new_samples=True), result.t2_limit * (n + 1) / n)
    assert count == header(result)["n_components"]


@pytest.mark.parametrize("limits_method", ["held-out", "classical"])
@pytest.mark.parametrize("n_missing", [1, 20, 37])
def test_missing_tags_raise_no_more_alarms(n_missing, limits_method):
    x, rng = planted(6000, 40, rank=5), np.random.default_rng(1)
    model = PCA(5, scale="std", confidence=0.99, limits_method=limits_method).fit(x[:3000])
    new = np.where(rng.random((3000, 40)).argsort(1) < n_missing, np.nan, x[3000:])
    judged = model.monitor(new)
    np.testing.assert_array_equal(judged.n_missing, n_missing)
    assert judged.alarm.mean() < 0.03
    if n_missing < 30:
        assert_nominal([shares(judged)], 0.99)
        assert (judged.sample_q_limit < judged.q_limit).all()
        new[:, 0] = x[3000:, 0] + 2
        assert model.monitor(new).alarm.mean() > 0.99


def test_a_sample_with_gaps_gets_the_least_squares_scores(tmp_path):
    x, model, log = planted(520, 12, noise=1e-3), str(tmp_path / "model"), str(tmp_path / "log")
    result = fitting.fit_store(save(x[:500], tmp_path / "x"), model, model={"n_components": 4})
    x[500:510, :3] = x[519] = np.nan
    run_apply(model, save(x[500:], tmp_path / "new"), log)
    scored, loadings = load(log), result.loadings.values.T[3:]
    scores, q = np.linalg.lstsq(loadings, (x[500:510] - result.x_mean.values).T[3:])[:2]
    assert_close(scored.scores[:10], scores.T, 1e-5)
    assert_close(scored.q[:10], q, 1e-3)
    np.testing.assert_array_equal(scored.n_missing, [3] * 10 + [0] * 9 + [12])
    np.testing.assert_array_equal(scored.sample_q_limit[10:], result.q_limit)
    five_of_eight = stats.chi2.ppf(0.95, 5) / stats.chi2.ppf(0.95, 8)
    np.testing.assert_allclose(scored.sample_q_limit[:10] / result.q_limit, five_of_eight, 0.1)
    assert "control_chart" in figures(log)


def test_filled_cells_count_in_the_scores_and_not_in_q():
    x = planted(40, 8)
    model, x = PCA(2).fit(x)._model.components, x - x.mean(0)
    filled = np.random.default_rng(0).random(x.shape) < 0.2
    projected = project(x, model, filled=filled)
    assert_close(projected.scores, x @ model.loadings)
    residuals = x - x @ model.loadings @ model.loadings.T
    assert_close(projected.residuals(model), np.where(filled, 0, residuals))


@pytest.mark.parametrize("level", [0.0, 7.1])
def test_a_constant_feature_that_moves_is_noticed_in_any_unit(solver, level):
    x = planted(260, 8)
    x[:, 2] = level
    x[230:, 2] += 0.01
    verdicts = []
    for unit in (1e-6, 1, 1e6):
        own = x * np.where(np.arange(8) == 2, unit, 1)
        judged = PCA(4, scale="std", solver=solver).fit(own[:200]).monitor(own[200:].astype("f4"))
        assert (judged.q_top_features[30:, 0] == 2).all()
        verdicts.append(judged.alarm.values)
    assert verdicts[0][30:].all()
    assert verdicts[0][:30].mean() < 0.3
    assert (verdicts == verdicts[0]).all()


@pytest.mark.parametrize("gathered_bytes", [0, 2**24])
def test_samples_of_weight_zero_raise_no_alarms(tmp_path, tune, gathered_bytes):
    tune(gathered_bytes=gathered_bytes)
    x, weights = planted(900, 6, rank=2).reshape(30, 30, 6), np.ones((30, 30))
    x[:, :12], weights[:, :12] = 0, 0
    data = xr.Dataset({"x": (("row", "column", "band"), x), "w": (("row", "column"), weights)})
    settings = {"variables": "x", "sample_dims": ["row", "column"], "sample_weights": "w"}
    source, model = save(data, tmp_path / "x"), str(tmp_path / "model")
    result = fitting.fit_store(source, model, x=settings, model={"n_components": 2})
    run_apply(model, source, str(tmp_path / "log"))
    for judged in (result, load(tmp_path / "log")):
        assert (judged.q[:, :12] > judged.q_limit).all()
        assert not judged.alarm[:, :12].any()
        assert 20 < header(judged)["n_alarms"] == judged.alarm.sum() < 80
        assert len(worst_alarms(judged, 1000)) == judged.alarm.sum()
    for store in (model, str(tmp_path / "log")):
        chart = figures(store)["control_chart"].axes[1]
        assert np.nanmax(chart.lines[0].get_ydata()) < result.q[0, 0]


def test_training_samples_of_wide_noise_do_not_alarm_when_scored_again(tmp_path):
    x = planted(460, 600, rank=2)
    PCA(8).fit(x[:60]).save(tmp_path / "model")
    found = latent_stream.load(tmp_path / "model").monitor(x)
    assert found.alarm[:60].mean() < 0.1
    assert np.ptp(found.sample_t2_limit.values[60:]) == 0

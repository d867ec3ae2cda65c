"""The learned rule is quiet on healthy months, and quick on a step. Both are new to the model."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import plain_episodes
import pytest
import xarray as xr
from fitting import fit, header
from rig import append, fitted, write
from scipy.signal import lfilter

from latent_stream.linalg.episode_rule import WINDOW, Variogram
from latent_stream.model.fitted import read_model
from latent_stream.model.opening import open_model
from latent_stream.storage.location import Location

DAY, MONTH = 1440, 43_200


def minutes(n, rho, seed=0):
    """Ten tags `x` with three causes, and a lab value `y`. Causes and noise are AR(1) series."""
    rng = np.random.default_rng(seed)
    loadings, shocks = rng.normal(size=(3, 10)), rng.normal(size=(n + 1000, 13))
    series = lfilter([np.sqrt(1 - rho**2)], [1, -rho], shocks, axis=0)[1000:]
    x = series[:, :3] @ loadings + 0.3 * series[:, 3:]
    y = series[:, :3].sum(1) + rng.normal(0, 0.1, n)
    time = pd.date_range("2025-01-01", periods=n, freq="min")
    return xr.Dataset({"x": (("time", "f"), x), "y": ("time", y)}, {"time": time})


def excess(result, x):
    x = (x - result.x_mean.values) / result.x_scale.values
    scores = x @ result.get("projection", result.loadings).values.T
    t2 = (scores**2 / result.score_variance.values).sum(1)
    q = ((x - scores @ result.loadings.values) ** 2).sum(1)
    return np.array([t2 / float(result.t2_limit), q / float(result.q_limit)])


def episodes(result, x):
    rule = read_model(result).episode_rule_or_default
    fields = (own.tolist() for own in (rule.level, rule.usual, rule.recovery))
    return plain_episodes.learned(excess(result, x), *fields)


def assert_quiet_and_quick(result, month):
    """A step of 5 standard deviations in any tag is an episode before its eleventh sample."""
    assert (excess(result, month) > 1).any(0).sum() > 300
    assert len(episodes(result, month)) <= 1
    for tag, x in enumerate(np.split(month[:2100].copy(), 10)):
        x[200:, tag] += 5 * month[:, tag].std()
        *_, (first, last, is_open) = episodes(result, x)
        assert (last, is_open) == (209, True)
        assert 190 <= first <= 200


@pytest.mark.parametrize(("rho", "days"), [(0, 3), (0.9, 7), (0.9, 30), (0.97, 30)])
def test_a_healthy_month_and_a_step(rho, days):
    x = minutes(days * DAY + MONTH, rho).x
    result = fit(x[:-MONTH], n_components=3, limits={"confidence": 0.99})
    assert_quiet_and_quick(result, x.values[-MONTH:])


@pytest.mark.parametrize("days", [3, 30, 200])
def test_independent_samples_need_no_level_above_the_limit(days):
    """The mean of eight has a third of their spread. Only the shortest record is held whole."""
    result = fit(minutes(days * DAY, 0).x, n_components=3, limits={"confidence": 0.99})
    np.testing.assert_array_equal(result.episode_level, 1)
    np.testing.assert_array_equal(result.episode_recovery, 16)


def test_classical_limits_get_a_cautious_rule():
    x = minutes(7 * DAY + MONTH, 0.9).x
    result = fit(x[:-MONTH], n_components=3, limits={"confidence": 0.99, "method": "classical"})
    assert "episode_level" not in result
    assert_quiet_and_quick(result, x.values[-MONTH:])


@pytest.mark.parametrize("seed", range(3))
def test_pls_with_a_lab_value_every_four_hours(seed):
    data = minutes(2 * MONTH, 0.9, seed)
    x, y = data.x[:MONTH], data.y[:MONTH].where(np.arange(MONTH) % 240 == 0)
    result = fit(x, y, method="pls", n_components=3, limits={"confidence": 0.99})
    month = data.x.values[MONTH:]
    assert ((excess(result, month) > 1).mean(1) < 0.04).all()
    assert len(episodes(result, month)) <= 1
    month[500:510, seed] += 5 * month[:, seed].std()
    assert episodes(result, month[:510])[-1][1:] == (509, True)


def test_nightly_updates_keep_the_rule(tmp_path):
    data, out = minutes(18 * DAY + MONTH, 0.9), tmp_path / "model"
    source = write(data.isel(time=slice(14 * DAY)), tmp_path / "in", DAY)
    settings = {"scores": False, "limits": {"confidence": 0.99}}
    fitted(source, out, **settings)
    for day in range(14, 18):
        append(data.isel(time=slice(day * DAY, (day + 1) * DAY)), source)
        updated = fitted(source, out, **settings)
    full = fitted(source, tmp_path / "full", **settings)
    assert header(updated)["bytes_read"] < header(full)["bytes_read"] / 4
    for name, tolerance in (("level", 0.1), ("usual", 0.1), ("recovery", 0.2)):
        np.testing.assert_allclose(updated[f"episode_{name}"], full[f"episode_{name}"], tolerance)
    assert_quiet_and_quick(updated, data.x.values[-MONTH:])


def test_a_model_of_the_first_release_gets_a_rule(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "model-format-1.zip", tmp_path)
    rule = open_model(Location.parse(tmp_path))[0].episode_rule_or_default
    spike, step = np.array([rule.usual] * 40).T, np.array([rule.usual] * 40).T
    spike[:, 20:23], step[:, 30:] = 2, 50
    assert plain_episodes.learned(spike, *vars(rule).values()) == []
    assert plain_episodes.learned(step, *vars(rule).values()) == [(30, 39, True)]


def test_the_variogram_pairs_samples_by_their_steps():
    rng = np.random.default_rng(0)
    roots = 5 + lfilter([1], [1, -0.8], 0.3 * rng.normal(size=(2, 40_000)))
    steps = rng.permutation(40_000)[:20_000]
    halves = (Variogram.of(at, roots[:, at] ** 4, roots.var(1)) for at in np.split(steps, 2))
    correlations = (next(halves) + next(halves)).correlations()
    np.testing.assert_allclose(correlations, [0.8 ** np.arange(1, WINDOW + 1)] * 2, atol=0.04)


@pytest.mark.parametrize("n_components", [3, 10])
def test_real_hours_of_temperature(reference, n_components):
    """Half a month trains. In the other half, a fifth of the grid reads 5 σ high for ten hours."""
    t2m = reference("era5_t2m_uk").t2m.astype(float).stack(f=["latitude", "longitude"])
    x = xr.DataArray(t2m.values, {"time": t2m.time.values}, ("time", "f"), name="x")
    result = fit(x[:372], n_components=n_components, limits={"confidence": 0.99})
    new = x.values[372:].copy()
    assert episodes(result, new) == []
    new[-10:, ::5] += 5 * new[:, ::5].std(0)
    assert episodes(result, new) == [(362, 371, True)]

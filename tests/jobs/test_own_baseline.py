"""A model run projected on observed patterns, with its own climatology and trend."""

import fitting
import numpy as np
import pytest
import xarray as xr
from plain_steps import DETREND, MONTH, plain_chain

from latent_stream import MCA, PCA, load
from latent_stream.cli import main
from latent_stream.errors import InputError
from latent_stream.jobs.apply import run_apply


def monthly(start, n, calendar="standard", seed=0):
    time = xr.date_range(start, periods=n, freq="MS", calendar=calendar)
    x = xr.DataArray(fitting.planted(n, 8, seed=seed), {"time": time}, ("time", "site"))
    return (x + (5 + seed) * np.cos(x.time.dt.month + x.site) + np.c_[:n] / 50).rename("x")


def projected(model, anomalies):
    return (anomalies - model.mean_) @ model.components_.T


@pytest.mark.parametrize("months", [[12, 1, 2], list(range(1, 13))], ids=len)
def test_a_control_run_needs_its_own_baseline(tmp_path, months):
    run, paths = monthly("0001", 90, "noleap", 1), [str(tmp_path / n) for n in ("m", "run", "log")]
    model = PCA(3, preprocess=[MONTH, DETREND], select={"time": {"months": months}})
    model.fit(monthly("1980", 240)).save(paths[0])
    fitting.save(run, paths[1], {"time": 20})
    with pytest.raises(InputError, match="--baseline own"):
        run_apply(*paths)
    assert main(["apply", *paths, "--baseline", "own"]) == 0
    expected = projected(model, plain_chain([MONTH, DETREND], run, run))
    expected = expected[run.time.dt.month.isin(months)]
    np.testing.assert_allclose(fitting.load(paths[2]).scores, expected, atol=1e-9)
    np.testing.assert_allclose(model.transform(run, baseline="own"), expected, atol=1e-9)


def test_a_longer_input_or_another_baseline_is_scored_again(tmp_path):
    x, paths = monthly("1980", 120), [str(tmp_path / name) for name in ("m", "run", "log")]
    model, run = PCA(3, preprocess=[MONTH]).fit(x), monthly("1990", 80, seed=1)
    model.save(paths[0])
    for n, baseline in ((40, "own"), (80, "own"), (80, "training")):
        if baseline == "own":
            fitting.save(run[:n], paths[1], {"time": 20}, mode="w")
        assert run_apply(*paths, baseline=baseline).changed
        anomalies = plain_chain([MONTH], run[:n], run[:n] if baseline == "own" else x)
        np.testing.assert_allclose(fitting.load(paths[2]).scores, projected(model, anomalies))
        assert not run_apply(*paths, baseline=baseline).changed


@pytest.mark.parametrize(
    ("start", "base"), [("1975", slice("1982", "1985")), ("1984", slice(None))]
)
def test_the_base_period_holds_where_the_new_data_spans_it(start, base):
    model = PCA(3, preprocess=[MONTH | {"from": "1982", "to": "1985"}]).fit(monthly("1980", 120))
    run = monthly(start, 200, seed=1)
    expected = projected(model, plain_chain([MONTH], run, run.sel(time=base)))
    np.testing.assert_allclose(model.transform(run, baseline="own"), expected)


def test_y_has_its_own_baseline_too():
    x, y = (monthly("1980", 120, seed=seed) for seed in (0, 1))
    model = MCA(2, preprocess=[MONTH], y_preprocess=[DETREND]).fit(x, y)
    moved = [(side + 30).assign_coords(time=monthly("1700", 120).time) for side in (x, y)]
    found = model.transform_pair(*moved, baseline="own")
    np.testing.assert_allclose(found, model.transform_pair(x, y), atol=0.01)


def test_a_trend_reaches_a_little_past_its_period_and_no_further(tmp_path):
    x = monthly("1980", 400)
    model = PCA(3, preprocess=[DETREND]).fit(x[:60])
    expected = projected(model, plain_chain([DETREND], x[60:200], x[:60]))
    np.testing.assert_allclose(model.transform(x[60:200]), expected, atol=1e-9)
    with pytest.raises(InputError, match=r"5\.8 times the length of the training period past it"):
        model.transform(x)
    del model.result_.step1_term.attrs["span"]  # as the first release stored it
    model.save(tmp_path / "model")
    with pytest.raises(InputError, match="past it"):
        load(tmp_path / "model").transform(x)


def test_a_model_without_such_steps_has_no_baseline():
    x = monthly("1980", 40)
    with pytest.raises(InputError, match="no climatology or detrend"):
        PCA(2).fit(x).transform(x, baseline="own")

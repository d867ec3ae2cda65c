"""Base periods and smooth cycles, against xarray's groups and NumPy's least squares."""

import fitting
import numpy as np
import pytest
import textbook
import xarray as xr
from textbook import assert_model

import latent_stream
from latent_stream import PCA
from latent_stream.config_file import stored_config
from latent_stream.errors import InputError

BASE = {"step": "climatology", "from": "2002", "to": 2004}


def weather(n, frequency, calendar="standard", p=9):
    """Anomalies of rank 4 under annual and daily cycles that are several times as large."""
    time = xr.date_range("2001", periods=n, freq=frequency, calendar=calendar)
    x = xr.DataArray(fitting.planted(n, p), {"time": time}, ("time", "site"), name="x")
    year, day = 2 * np.pi * x.time.dt.decimal_year, 2 * np.pi * x.time.dt.hour / 24
    cycle = 60 * np.cos(year + x.site) + 9 * np.sin(day + x.site) * (2 + np.sin(year))
    return (x + cycle).rename("x")


def smooth_anomalies(x, train, harmonics=3):
    def terms(data):
        angle = 2 * np.pi * ((data.time.dt.dayofyear - 0.5) / data.time.dt.days_in_year).values
        waves = [wave(k * angle) for k in range(1, harmonics + 1) for wave in (np.cos, np.sin)]
        return np.stack([np.ones(len(angle)), *waves], 1)

    out = x.values.copy()
    for hour in np.unique(x.time.dt.hour):
        rows, own = (x.time.dt.hour == hour).values, train[train.time.dt.hour == hour]
        for j, column in enumerate(own.values.T):
            seen = ~np.isnan(column)
            out[rows, j] -= terms(x[rows]) @ np.linalg.lstsq(terms(own)[seen], column[seen])[0]
    return out


def test_a_base_period(solver):
    x = weather(72, "MS")
    means = x.sel(time=slice("2002", "2004")).groupby("time.month").mean()
    result = fitting.fit(x, x={"preprocess": [BASE]}, n_components=3, solver=solver)
    np.testing.assert_allclose(result.step1_climatology, means)
    assert_model(result, textbook.fit((x.groupby("time.month") - means).values, n_components=3))


@pytest.mark.parametrize(
    ("n", "frequency", "calendar"),
    [(400, "4D", "standard"), (400, "4D", "360_day"), (700, "54h", "noleap")],
)
def test_a_smooth_cycle_from_a_base_period(solver, n, frequency, calendar):
    x = weather(n, frequency, calendar)
    step = BASE | ({"by": "hour", "harmonics": 3} if "h" in frequency else {})
    result = fitting.fit(x.chunk(time=150), x={"preprocess": [step]}, n_components=3, solver=solver)
    expected = smooth_anomalies(x, x.sel(time=slice("2002", "2004")))
    assert_model(result, textbook.fit(expected, n_components=3))


@pytest.mark.parametrize(("n", "frequency"), [(1500, "D"), (4000, "6h")])
def test_a_plain_climatology_leaves_no_false_component(n, frequency):
    result = PCA(4, preprocess="climatology").fit(weather(n, frequency)).result_
    true = np.linalg.eigvalsh(np.cov(fitting.planted(n, 9).T))[:-5:-1]
    np.testing.assert_allclose(result.explained_variance, true, rtol=0.03)


def test_harmonics_skip_gaps():
    x = weather(300, "5D")
    x.data[np.random.default_rng(0).random(x.shape) < 0.05 * (np.arange(9) % 2)] = np.nan
    step = {"step": "climatology", "harmonics": 2}
    result = fitting.fit(x, x={"preprocess": [step]}, n_components=2, missing="nipals")
    assert_model(result, textbook.fit(smooth_anomalies(x, x, 2), n_components=2), 1e-6)


@pytest.mark.parametrize("suffix", ["zarr", "nc"])
def test_a_stored_cycle_scores_and_rebuilds_another_calendar(tmp_path, suffix):
    x, new = weather(1500, "12h"), weather(50, "12h", "360_day")
    PCA(9, preprocess="climatology").fit(x).save(tmp_path / f"model.{suffix}")
    model = latent_stream.load(tmp_path / f"model.{suffix}")
    scores = model.transform(new)
    expected = (smooth_anomalies(new, x) - model.mean_) @ model.components_.T
    np.testing.assert_allclose(scores, expected, atol=1e-9)
    np.testing.assert_allclose(model.inverse_transform(scores), new, atol=1e-9)


def test_one_season_gets_one_harmonic_and_refuses_other_seasons():
    x = weather(1500, "D")
    winters = x[x.time.dt.season == "DJF"]
    model = PCA(3, preprocess="climatology").fit(winters)
    assert_model(model.result_, textbook.fit(smooth_anomalies(winters, winters, 1), n_components=3))
    with pytest.raises(InputError, match="has no dayofyear"):
        model.transform(x)


def test_each_fold_learns_from_its_own_part_of_the_base_period(solver):
    x = weather(220, "8D", p=250)
    y = xr.DataArray(fitting.planted(220, 250)[:, 0], x.time.coords, name="y")
    settings = {"x": {"preprocess": [BASE]}, "validation": {"folds": {"by": "time.year"}}}
    result = fitting.fit(x, y, method="pls", n_components=2, solver=solver, **settings)
    errors = []
    for year in np.unique(x.time.dt.year):
        held = (x.time.dt.year == year).values
        model = latent_stream.PLS(2, preprocess=[BASE]).fit(x[~held], y[~held])
        errors.append(model.predict(x[held]).values - y.values[held])
    np.testing.assert_allclose(result.rmsecv[-1], np.sqrt(np.mean(np.concatenate(errors) ** 2)))


def test_limits_hold_outside_a_short_base_period():
    x = weather(600, "MS", p=200)
    step = {"step": "climatology", "from": 2010, "to": 2014}
    found = PCA(4, preprocess=[step]).fit(x[:360]).monitor(x[360:])
    assert (found.q > found.q_limit).mean() < 0.1


@pytest.mark.parametrize("first", [40, 50])
def test_the_base_period_counts_also_where_y_has_no_value(solver, first):
    x = weather(96, "MS", p=120)
    y = xr.DataArray(fitting.planted(96, 120)[:, 0], x.time.coords, name="y")[first:]
    anomalies = (
        x.groupby("time.month") - x.sel(time=slice("2002", "2004")).groupby("time.month").mean()
    )
    found = latent_stream.PLS(2, preprocess=[BASE], solver=solver, folds=3).fit(x, y)
    np.testing.assert_allclose(found.coef_, latent_stream.PLS(2).fit(anomalies, y).coef_, 1e-6)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"from": "1961", "to": "1990"}, "No sample lies in"),
        ({"from": "2002-03", "to": "2002-08"}, "has no month 1"),
        ({"from": "2004", "to": "2002"}, "later than"),
        ({"from": "winter"}, "give a year"),
        ({"by": "month", "harmonics": 2}, "smooth cycle"),
    ],
)
def test_unusable_settings_are_refused(step, message):
    with pytest.raises(InputError, match=message):
        PCA(2, preprocess=[{"step": "climatology"} | step]).fit(weather(72, "MS"))


def test_a_stored_grouping_by_month_stays_one():
    config = stored_config({"x": {"preprocess": [{"step": "climatology", "by": "month"}]}})
    steps = config.model_dump()["x"]["preprocess"]
    assert PCA(2, preprocess=steps).fit(weather(800, "D")).result_.sizes["step1_group"] == 12

"""`resample` and `months`, against the same done in xarray beforehand."""

import fitting
import numpy as np
import pandas as pd
import pytest
import textbook
import xarray as xr
from plain_steps import DETREND, MONTH, plain_chain
from textbook import assert_model

from latent_stream import MCA, PCA, PLS, PLSDA
from latent_stream.errors import InputError
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.reconstruct import run_reconstruct

WINTER = {"time": {"months": [12, 1, 2]}}


def record(n, frequency="D", calendar="standard", p=6, start="2001-01-10"):
    time = xr.date_range(start, periods=n, freq=frequency, calendar=calendar)
    x = xr.DataArray(fitting.planted(n, p), {"time": time}, ("time", "site"))
    year = x.time.dt.decimal_year
    return (x + 9 * np.cos(2 * np.pi * year + x.site) + year * x.site / 9).rename("x")


def rebuilt(x, **arguments):
    """What the model reads of X: a PCA of full rank gives it back."""
    model = PCA(x.sizes["site"], **arguments).fit(x)
    return model.inverse_transform(model.transform(x))


def assert_same(found, expected):
    np.testing.assert_array_equal(found.time, expected.time)
    np.testing.assert_allclose(found, expected, rtol=1e-9)


@pytest.mark.parametrize(
    ("period", "n", "frequency", "calendar"),
    [
        ("5min", 203, "min", "standard"),
        ("D", 100, "6h", "noleap"),
        ("W", 100, "D", "standard"),
        ("MS", 400, "D", "standard"),
        ("ME", 400, "D", "360_day"),
        ("QS-DEC", 1000, "D", "standard"),
        ("QS-DEC", 1000, "D", "360_day"),
        ("QE-NOV", 40, "MS", "standard"),
        ("YS-JUL", 120, "MS", "julian"),
    ],
)
def test_means_of_complete_periods(period, n, frequency, calendar, tune):
    tune(block_bytes=200)
    longer = record(n + 3, frequency, calendar, p=4)
    x, longer[[1, -1]] = longer[2:-1], np.nan
    expected = longer[1:].resample(time=period).mean(skipna=False).dropna("time")
    assert_same(rebuilt(x.chunk(time=37, site=3), resample=period), expected)


def test_a_hole_leaves_out_only_its_periods():
    x = record(365, start="2001")
    x = x.drop_sel(time=[pd.Timestamp("2001-03-31"), *pd.date_range("2001-06-01", "2001-07-02")])
    expected = x.resample(time="MS").mean()[[0, 1, 3, 4, 7, 8, 9, 10, 11]]
    assert_same(rebuilt(x[::-1], resample="MS"), expected)


def test_working_days_are_no_holes():
    x = record(262, "B", start="2001")
    assert_same(rebuilt(x, resample="MS"), x.resample(time="MS").mean()[:12])


def test_bounds_weigh_the_months_and_place_them():
    x = record(61, "MS", start="2001")
    ends = np.stack([x.time[:-1], x.time[1:]], 1)
    data = x[:-1].assign_coords(time=ends[:, 1]).to_dataset().assign(ends=(("time", "two"), ends))
    data.time.attrs["bounds"] = "ends"
    x, days = x[:-1], x.time[:-1].dt.days_in_month
    expected = ((x * days).resample(time="QS-DEC").sum() / days.resample(time="QS-DEC").sum())[1:-1]
    model = PCA(6, resample="QS-DEC").fit(data)
    assert_same(model.inverse_transform(model.transform(data)), expected)
    assert model.result_.time_period[3] == np.datetime64("2002-01-15")


def test_gaps_are_skipped_but_a_month_of_them_is_a_gap():
    x = record(1400, start="2001-03").astype("f4")
    x[::7, 0] = x.loc["2001-12", 1] = x[:, 2] = np.nan
    monthly = x.astype("f8").resample(time="MS").mean()[:45]
    days = monthly.time.dt.days_in_month
    sums = (monthly * days).resample(time="QS-DEC").sum(skipna=False)
    expected = sums / days.resample(time="QS-DEC").sum()
    result = fitting.fit(x, x={"resample": "QS-DEC"}, n_components=2, missing="nipals")
    assert fitting.header(result)["n_missing_cells"] == 1
    assert_model(result, textbook.fit(expected.values, n_components=2), 1e-6)


def test_sample_weights_weigh_the_means_and_the_periods():
    x = record(730, start="2001")
    w = x[:, 0].copy(data=np.random.default_rng(0).integers(0, 3, 730))
    totals = w.resample(time="MS").sum()
    means = (x * w).resample(time="MS").sum() / totals
    expected = PCA(3).fit(means, sample_weight=w.resample(time="MS").mean())
    model = PCA(3, resample="MS").fit(x, sample_weight=w)
    np.testing.assert_allclose(model.explained_variance_, expected.explained_variance_)


@pytest.mark.parametrize("steps", [[MONTH], [MONTH, DETREND]], ids=len)
@pytest.mark.parametrize("setting", ["select", "exclude"])
def test_months_are_chosen_after_the_steps_have_learned(solver, steps, setting):
    x = record(96, "MS", p=30)
    chosen = WINTER if setting == "select" else {"time": {"months": list(range(3, 12))}}
    settings = {setting: chosen, "preprocess": steps}
    result = fitting.fit(x.chunk(time=20), x=settings, n_components=3, solver=solver)
    is_winter = (x.time.dt.season == "DJF").values
    assert_model(result, textbook.fit(plain_chain(steps, x, x)[is_winter], n_components=3))
    np.testing.assert_array_equal(result.time, x.time[is_winter])


@pytest.mark.parametrize(("period", "last"), [("QS-DEC", 2), ("YS-DEC", 3)])
def test_winter_means_of_monthly_anomalies(solver, period, last):
    x, months = record(150, "MS", p=30, start="2001"), [12, *range(1, last + 1)]
    base = x.sel(time=slice("2003", "2008")).groupby("time.month").mean()
    anomalies = (x.groupby("time.month") - base)[x.time.dt.month.isin(months)]
    expected = anomalies.resample(time="YS-DEC").mean()[1:]
    steps = [{"step": "climatology", "from": "2003", "to": "2008"}]
    settings = {"select": {"time": {"months": months}}, "resample": period, "preprocess": steps}
    result = fitting.fit(x, x=settings, n_components=3, solver=solver)
    assert_model(result, textbook.fit(expected.values, n_components=3))
    np.testing.assert_array_equal(result.time, expected.time)


def test_a_fold_holds_out_the_months_around_its_samples(solver):
    x = record(72, "MS", p=30, start="2001")
    y = x[:, 0].copy(data=fitting.planted(72, 30)[:, 0]).rename("y")
    summer = {"select": {"time": {"months": [6, 7]}}, "preprocess": [DETREND]}
    folds = {"folds": {"by": "time.year"}}
    result = fitting.fit(
        x, y, x=summer, validation=folds, method="pls", n_components=2, solver=solver
    )
    errors = []
    for year in range(2001, 2007):
        held = (x.time.dt.year == year).values
        predicted = PLS(2, **summer).fit(x[~held], y[~held]).predict(x[held])
        errors.append((predicted - y).values)
    np.testing.assert_allclose(result.rmsecv[-1], np.sqrt(np.mean(np.concatenate(errors) ** 2)))


def test_y_is_averaged_as_x_is_or_over_its_own_months():
    x = record(4000)
    y = record(4000, p=3).rename(site="place") ** 2
    means = [side.resample(time="MS").mean()[1:-1] for side in (x, y)]
    expected = PLS(2).fit(*means).coef_
    for given in (y, y.values, means[1]):
        np.testing.assert_allclose(PLS(2, resample="MS").fit(x, given).coef_, expected)
    seasons = {"select": {"time": {"months": [3, 4]}}, "y_select": {"time": {"months": [7]}}}
    found = MCA(2, resample="YS", **seasons).fit(x, y)
    spring, july = x[x.time.dt.month.isin([3, 4])], y[y.time.dt.month == 7]
    expected = MCA(2).fit(*(side.resample(time="YS").mean() for side in (spring, july)))
    np.testing.assert_allclose(found.result_.score_covariance, expected.result_.score_covariance)


def test_a_yearly_y_keeps_its_values():
    x, y = record(121, "MS", start="2000-12"), record(10, "YS-JUL", start="2001-07")[:, 0]
    result = PLS(1, resample="YS-DEC", select=WINTER).fit(x, y).result_
    np.testing.assert_array_equal(result.observed, y)


def test_a_data_frame_comes_back_with_the_periods():
    frame = record(600, "min").to_pandas()
    scores = PCA(2, resample="h").fit(frame).transform(frame)
    means = frame.resample("h").mean()
    pd.testing.assert_frame_equal(scores, PCA(2).fit(means).transform(means), check_freq=False)


@pytest.mark.parametrize("resample", [None, "MS"])
def test_a_growing_store_is_fitted_and_logged_by_complete_periods(tmp_path, resample):
    x = record(1200, start="2001")
    data = xr.Dataset({"x": x, "y": x[:, 0] ** 2})
    store, model, log = (str(tmp_path / f"{name}.zarr") for name in ("data", "model", "log"))
    settings = {"variables": "x", "select": WINTER, "resample": resample}
    job = {"x": settings, "y": {"variables": "y"}, "model": {"method": "pls", "n_components": 2}}
    for part in (data.isel(time=slice(750)), data.isel(time=slice(750, None))):
        if part.time[0] == data.time[0]:
            fitting.save(part, store, {"time": 50}, consolidated=False)
        else:
            part.to_zarr(store, append_dim="time", consolidated=False)
        result = fitting.fit_store(store, model, **job)
        run_apply(model, store, log, y=store)
        seen = data.sel(time=slice(part.time[-1]))
        seen = seen.resample(time="MS").mean().isel(time=slice(-1)) if resample else seen
        seen = seen.sel(time=seen.time.dt.season == "DJF")
        expected = PLS(2).fit(seen.x, seen.y).predict(seen.x)
        for found in (result, fitting.load(log)):
            assert_same(found.predictions, expected)
            np.testing.assert_allclose(found.observed, seen.y)
    run_reconstruct(model, str(tmp_path / "rebuilt.zarr"))
    np.testing.assert_array_equal(fitting.load(tmp_path / "rebuilt.zarr").time, seen.time)


@pytest.mark.parametrize("way", [{}, {"hold_in_memory": False, "always_copy": True}], ids=len)
def test_the_input_is_read_once_for_all_passes_over_its_means(tmp_path, solver, tune, way):
    tune(**way)
    x = record(1461, start="2000-12", p=20)
    store = fitting.save(x, tmp_path / "x.zarr", {"time": 1461})
    settings = {"resample": "MS", "select": WINTER, "preprocess": [MONTH, DETREND]}
    result = fitting.fit(store, x=settings, n_components=3, solver=solver)
    means = x.resample(time="MS").mean()
    expected = plain_chain([MONTH, DETREND], means, means)[means.time.dt.season == "DJF"]
    assert_model(result, textbook.fit(expected, n_components=3))
    assert way or fitting.header(result)["bytes_read"] == pytest.approx(x.nbytes, 1e-3)


def test_an_infinity_in_another_month_is_named():
    x = record(48, "MS", start="2001")
    x.loc["2004-07-01", 2] = np.inf
    with pytest.raises(InputError, match=r"site=2\] at time=2004-07-01 is infinite"):
        PCA(2, select=WINTER, preprocess="detrend").fit(x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"resample": "winter"}, "not a period"),
        ({"resample": "10YS"}, "no complete period"),
        ({"resample": "YS", "select": WINTER}, "YS-DEC"),
        ({"resample": "MS", "sample_dims": "site"}, "labelled with dates"),
        ({"select": {"time": {"months": [0, 1]}}}, "from 1 to 12"),
        ({"select": {"time": {"from": "2001-03", "to": "2001-09", "months": 1}}}, "No sample"),
    ],
)
def test_unusable_settings_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        PCA(2, **arguments).fit(record(1000))


def test_classes_have_no_mean():
    with pytest.raises(InputError, match="classes have no mean"):
        PLSDA(2, resample="MS").fit(record(100), np.arange(100) % 2)

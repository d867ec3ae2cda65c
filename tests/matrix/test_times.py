"""CF times: units, calendars, the time dimension, and bounds."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import fit, header, load, save
from grids import assert_pca, command, grid, least_squares, series  # noqa: F401

from latent_stream import PCA, PLS
from latent_stream.errors import InputError

MONTHLY = [{"step": "climatology", "by": "month"}]


def counted(data, counts, units, **attrs):
    return data.assign_coords(time=("time", counts, {"units": units, **attrs}))


def anomalies(data, by="month"):
    return data.groupby(f"time.{by}") - data.groupby(f"time.{by}").mean()


def with_bounds(data, stamp="end", freq="MS", calendar="standard"):
    """The data as means over periods from 2001 on, stamped at their start or their end."""
    edges = xr.date_range("2001", periods=len(data) + 1, freq=freq, calendar=calendar).values
    stamps = edges[1:] if stamp == "end" else edges[:-1]
    data = data.assign_coords(time=("time", stamps, {"bounds": "time_bnds"})).to_dataset()
    return data.assign(time_bnds=(("time", "nv"), np.column_stack([edges[:-1], edges[1:]])))


@pytest.mark.parametrize(
    ("units", "calendar", "counts", "dates"),
    [
        ("months since 1960-01-01", "360", [480.5, 481.5], ["2000-01-16", "2000-02-16"]),
        ("months since 1960-01-01", "standard", [1, 14], ["1960-02-01", "1961-03-01"]),
        ("Months since 1960-1-31 06:00", "NOLEAP", [-1, 1], ["1959-12-31", "1960-02-28"]),
        ("month since 0000-01", "gregorian", [12.5, 13.5], ["0001-01-16", "0001-02-15"]),
        (
            "years since 1900",
            "julian",
            np.float32([100, 100 + 5 / 12]),
            ["2000-01-01", "2000-06-01"],
        ),
        ("days since 2001-01-01", "365", [59, 365], ["2001-03-01", "2002-01-01"]),
        (
            "hours since 1-1-1 00:00:0.0",
            "Standard",
            [17067072, 17067096],
            ["1948-01-01", "1948-01-02"],
        ),
        ("days since 2001-01-01", "366_day", [59, 366], ["2001-02-29", "2002-01-01"]),
    ],
)
def test_units_and_calendars_decode(units, calendar, counts, dates):
    result = fit(counted(grid(2), counts, units, calendar=calendar), n_components=1)
    assert [str(date)[:10] for date in result.time.values] == dates


@pytest.mark.parametrize("calendar", ["360", "standard"])
def test_months_since_two_epochs(tmp_path, calendar):
    x, months = grid(48, 2, 2), np.arange(48) + 0.5
    y = counted(series(x), months + 468, "months since 1961-01-01", calendar=calendar)
    y.to_netcdf(tmp_path / "y.nc")
    for year, part in ((2000, slice(24)), (2002, slice(24, 48))):
        own = counted(x[part], months[:24], f"months since {year}-01-01", calendar=calendar)
        own.to_netcdf(tmp_path / f"x{year}.nc")
    stores = str(tmp_path / "x*.nc"), str(tmp_path / "y.nc")
    result = fit(*stores, method="pls", n_components=4)
    np.testing.assert_allclose(result.predictions, least_squares(x, y))
    assert_pca(fit(stores[0], x={"preprocess": MONTHLY}, n_components=2), anomalies(x))


def test_a_time_that_was_never_written_is_not_the_epoch():
    data = counted(grid(3), [1, np.nan, 3], "days since 2001-01-01", calendar="noleap")
    with pytest.raises(InputError, match="A time is missing"):
        fit(data, n_components=1)


@pytest.mark.parametrize("name", ["valid_time", "time_counter", "T"])
def test_the_time_dimension_needs_no_option(command, tmp_path, name):  # noqa: F811
    x = grid(24, 2, 2)
    for i in (0, 1):
        x[12 * i : 12 * i + 12].rename(time=name).to_netcdf(tmp_path / f"x{i}.nc")
    select = {"time": {"to": "2002-08"}}
    model = PLS(4, select=select).fit(str(tmp_path / "x*.nc"), series(x)[::-1])
    np.testing.assert_allclose(model.predict(x)[:20], least_squares(x[:20], series(x)[:20]))
    assert command("import", "x0.nc", "-o", "x.zarr")[0] == 0
    assert_pca(fit(str(tmp_path / "x.zarr"), n_components=2), x[:12])


def test_two_time_dimensions_need_the_option():
    data = grid().rename(time="start", lon="valid_time")
    data = data.assign_coords(valid_time=pd.date_range("2001", periods=4))
    with pytest.raises(InputError, match=r"x\.sample_dims"):
        fit(data)
    assert_pca(fit(data, x={"sample_dims": "start"}, n_components=2), data)


@pytest.mark.filterwarnings("ignore:Variable time has datetime type")
@pytest.mark.parametrize(
    ("route", "calendar"), [("memory", "standard"), ("netcdf", "noleap"), ("zarr", "360_day")]
)
def test_bounds_decide_the_period(tmp_path, route, calendar):
    x = grid(36, 2, 2)
    given = data = with_bounds(x, calendar=calendar)
    data.time.encoding["units"] = "days since 2000-01-01"
    if route != "memory":
        given = str(tmp_path / route)
        data.to_netcdf(given) if route == "netcdf" else data.to_zarr(given, consolidated=False)
    year = fit(given, x={"select": {"time": "2002"}}, n_components=2)
    assert_pca(year, x[12:24])
    np.testing.assert_array_equal(year.time, data.time[12:24])

    model = PCA(4, preprocess=MONTHLY).fit(given)
    np.testing.assert_allclose(model.result_.step1_climatology, x.groupby("time.month").mean())
    np.testing.assert_allclose(model.transform(x), model.transform(data), atol=1e-9)
    np.testing.assert_allclose(model.inverse_transform(model.transform(data)), x)
    with pytest.raises(InputError, match=r"names bounds.*whole Dataset"):
        model.transform(data.sst)

    folds = {"folds": {"by": "time.year"}}
    result = fit(
        given, series(x), y={"match": "month"}, validation=folds, method="pls", n_components=4
    )
    np.testing.assert_allclose(result.predictions, least_squares(x, series(x)))
    np.testing.assert_array_equal(result.fold, np.arange(36) // 12 + 1)


@pytest.mark.parametrize(("freq", "by"), [("D", "dayofyear"), ("h", "hour")])
def test_bounds_of_days_and_hours(freq, by):
    x = grid(400, 1, 2, freq=freq)
    steps = [{"step": "climatology", "by": by}]
    result = fit(with_bounds(x, freq=freq), x={"preprocess": steps}, n_components=1)
    np.testing.assert_allclose(result.step1_climatology, x.groupby(f"time.{by}").mean())


def test_stamps_that_agree_with_their_bounds_stand():
    x = grid()
    result = fit(
        with_bounds(x, "start"), x={"select": {"time": {"to": "2001-06-01"}}}, n_components=2
    )
    assert_pca(result, x[:6])
    assert "time_period" not in result.coords


def test_a_stamp_is_not_paired_with_the_next_period():
    x = grid(24, 2, 2)
    y, data = series(x), with_bounds(x)

    def predictions(responses, **settings):
        return fit(data, responses, y=settings, method="pls", n_components=4).predictions

    expected = least_squares(x, y)
    np.testing.assert_allclose(
        predictions(with_bounds(y).isel(time=slice(None, None, -1))), expected
    )
    np.testing.assert_allclose(predictions(y.assign_coords(time=data.time.values)), expected)
    with pytest.raises(InputError, match=r"y\.match"):
        predictions(with_bounds(y, "start"))
    with pytest.raises(InputError, match=r'other has no bounds.*"month".*"stamp"'):
        predictions(y)
    np.testing.assert_allclose(predictions(y, match="month"), expected)
    np.testing.assert_allclose(predictions(y, match="stamp")[:-1], least_squares(x[:-1], y[1:]))


def test_late_lab_values_join_the_periods_of_a_log(command, tmp_path):  # noqa: F811
    x = grid(36, 2, 2)
    data, y = with_bounds(x), series(x)
    PLS(4, match="month").fit(data.isel(time=slice(24)), y).save(tmp_path / "model")
    first = save(data.isel(time=slice(24, 30)), tmp_path / "first")
    second = save(data.isel(time=slice(30, 36)), tmp_path / "second")
    assert command("apply", "model", first, "log")[0] == 0
    lab = save(y.rename(time="date"), tmp_path / "lab")
    assert command("apply", "model", second, "log", "--y", lab)[0] == 0
    np.testing.assert_allclose(load(tmp_path / "log").observed, y[24:])


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_a_day_that_training_lacked_can_be_scored(calendar):
    x = grid(730, 1, 2, freq="D")
    model = PCA(2, preprocess=[{"step": "climatology", "by": "dayofyear"}])
    model.fit(x.convert_calendar(calendar))
    means = x.groupby("time.dayofyear").mean().values
    new = grid(3, 1, 2, freq="D", start="2004-12-30")
    new[:] = [means[-1], (means[-1] + means[0]) / 2, means[0]]
    np.testing.assert_allclose(model.transform(new), 0, atol=1e-9)
    np.testing.assert_allclose(model.inverse_transform(model.transform(new)), new)


def test_a_season_that_training_lacked_is_refused():
    x = grid(1095, 1, 2, freq="D")
    model = PCA(2, preprocess=[{"step": "climatology", "by": "dayofyear"}])
    model.fit(x[x.time.dt.season == "DJF"])
    assert np.isfinite(model.transform(grid(2, 1, 2, freq="D", start="2004-02-28"))).all()
    with pytest.raises(InputError, match="no dayofyear 182"):
        model.transform(grid(2, 1, 2, freq="D", start="2005-07-01"))


def test_a_range_may_end_on_a_day_that_the_calendar_lacks():
    x = grid(100).assign_coords(time=xr.date_range("2001", periods=100, calendar="360_day"))
    result = fit(x, x={"select": {"time": slice("2001-01-31", "2001-03-31")}}, n_components=2)
    assert header(result)["n_samples"] == 60
    assert_pca(result, x[30:90])


def test_time_is_selected_by_the_dates_along_a_bare_counter():
    x = grid()
    data = x.rename(time="time_counter").assign_coords(
        time_centered=("time_counter", x.time.values),
        time_counter=("time_counter", np.zeros(24), {"axis": "T"}),
    )
    assert_pca(fit(data, x={"select": {"time": "2002"}}, n_components=2), x[12:])


def test_a_model_that_took_months_for_numbers_goes_on_doing_so():
    x, units = grid(), "months since 1960-01-01"
    numbers = x.assign_coords(time=("time", np.arange(24.0), {"time_units": units}))
    model = PCA(2, preprocess="detrend").fit(numbers)
    scores = model.transform(counted(x, np.arange(24.0), units))
    np.testing.assert_allclose(scores, model.result_.scores, atol=1e-9)

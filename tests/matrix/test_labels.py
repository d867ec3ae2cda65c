"""`select`, area weights, and the pairing of Y with X."""

import datetime

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import fit, header, planted, save
from grids import assert_pca, grid, least_squares, matrix, series, small_blocks  # noqa: F401

from latent_stream.errors import InputError

TEXT_TYPES = [object, "U", "S", np.dtypes.StringDType()]


def regress(data, responses, solver="auto", **options):
    return fit(data, responses, method="pls", n_components=4, solver=solver, **options)


def in_calendar(data, calendar):
    times = xr.date_range("2001", periods=len(data), freq="MS", calendar=calendar, use_cftime=True)
    return data.assign_coords(time=times)


@pytest.mark.parametrize(
    ("select", "taken"),
    [
        ({"lat": {"from": -30.05, "to": 30.05}}, {"lat": [1, 2, 3]}),
        ({"lat": {"from": 30.05, "to": -30.05}}, {"lat": [1, 2, 3]}),
        ({"lat": {"from": 0}}, {"lat": [0, 1, 2]}),
        ({"lon": [30.3, 0]}, {"lon": [0, 3]}),
        ({"lon": 10.1}, {"lon": 1}),
        ({"time": "2002"}, {"time": slice(12, 24)}),
        ({"time": 2002}, {"time": slice(12, 24)}),
        ({"time": {"from": "2001-03", "to": "2001-09"}}, {"time": slice(2, 9)}),
        ({"time": {"from": "2002", "to": "2001-07"}}, {"time": slice(6, 24)}),
        ({"time": {"to": datetime.date(2001, 9, 1)}}, {"time": slice(9)}),
        ({"time": ["2001-02", "2002"], "lat": 0}, {"time": [1, *range(12, 24)], "lat": 2}),
    ],
)
@pytest.mark.parametrize("calendar", [None, "360_day"])
def test_select(select, taken, calendar):
    data = grid(lat=5)[:, ::-1]
    data = data.assign_coords(lat=data.lat.astype("f4"), lon=data.lon.astype("f4"))
    data = in_calendar(data, calendar) if calendar else data
    result = fit(data, x={"select": select}, n_components=2)
    assert_pca(result, data.isel(taken))
    xr.testing.assert_allclose(result.x_mean, data.isel(taken).mean("time"))


@pytest.mark.usefixtures("small_blocks")
def test_select_across_chunks(tmp_path, solver):
    data = grid(lat=5, lon=6)
    select = {"time": {"from": "2001-04"}, "lon": [0, 30.3, 50.5], "lat": {"to": 31}}
    store = save(data, tmp_path / "in", {"time": 7, "lon": 4})
    result = fit(store, x={"select": select}, n_components=2, solver=solver)
    assert_pca(result, data[3:, :4, [0, 3, 5]])


@pytest.mark.parametrize("dtype", TEXT_TYPES)
def test_select_by_name(dtype):
    data = grid().assign_coords(lon=np.array(["w", "x", "y", "z"], dtype))
    assert_pca(fit(data, x={"select": {"lon": ["z", "x"]}}, n_components=2), data[..., [1, 3]])
    between = {"lon": {"from": "x", "to": "y"}}
    assert_pca(fit(data, x={"select": between}, n_components=2), data[..., 1:3])


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ({"latitude": 0}, "not a dimension.*lat, lon, time"),
        ({"lat": 5}, "matches no label.*-60.1 to 60.1"),
        ({"lon": [0, 7]}, "= 7 matches no label"),
        ({"lon": []}, "matches no label"),
        ({"lat": "north"}, "matches no label"),
        ({"time": "soon"}, "matches no label"),
        ({"time": {"from": "2030"}}, "matches no label"),
        ({"lat": {"start": 0}}, "'from' and 'to'"),
    ],
)
def test_bad_select(select, message):
    with pytest.raises(InputError, match=message):
        fit(grid(), x={"select": select})


@pytest.mark.parametrize("kind", ["coslat", "curvilinear", "cells"])
def test_area_weights_follow_scaling(tmp_path, kind, solver):
    data = grid().to_dataset()
    area = np.cos(np.deg2rad(data.lat)).broadcast_like(data.sst[0]).transpose("lat", "lon").values
    if kind == "curvilinear":
        data = data.rename(lat="j")
        data = data.assign_coords(nav=data.j.broadcast_like(data.lon)).drop_vars("j")
    if kind == "cells":
        data["cells"] = ("lon", "lat"), area.T
    x = {"area_weights": kind if kind == "cells" else "coslat", "scale": "std"}
    result = fit(save(data, tmp_path / "in"), x=x, n_components=2, solver=solver)
    assert_pca(result, (data.sst / data.sst.std("time", ddof=1)).values * np.sqrt(area))


@pytest.mark.usefixtures("small_blocks")
def test_y_shuffled_and_partly_overlapping(tmp_path, solver):
    x = grid(30, 2, 2)
    y = series(x)
    shuffled = y[np.random.default_rng(0).permutation(np.arange(4, 30))]
    stores = save(x[:26], tmp_path / "x", {"time": 7}), save(shuffled, tmp_path / "y", {"time": 5})
    result = regress(*stores, solver)
    np.testing.assert_allclose(result.predictions[4:], least_squares(x[4:26], y[4:26]))
    counts = [header(result)[k] for k in ("n_samples_without_y", "n_unpaired_y_samples")]
    assert counts == [4, 4]


@pytest.mark.parametrize(
    ("match", "freq", "shift"), [("day", "D", "12h"), ("month", "MS", "14D"), ("year", "YS", "99D")]
)
def test_match_by_period(match, freq, shift):
    x = grid(20, 2, 2, freq=freq)
    y = series(x)
    later = y.assign_coords(time=y.time + pd.Timedelta(shift))[::-1]
    np.testing.assert_allclose(
        regress(x, later, y={"match": match}).predictions, least_squares(x, y)
    )
    with pytest.raises(InputError, match=r"no label of 'time'.*y.match"):
        regress(x, later)


def test_calendars_pair_only_by_month_or_year():
    x = grid(20, 2, 2)
    y = in_calendar(series(x), "noleap")
    np.testing.assert_allclose(regress(x, y, y={"match": "month"}).predictions, least_squares(x, y))
    with pytest.raises(InputError, match="calendars differ"):
        regress(x, y)


def test_ambiguous_or_unlike_labels_are_refused():
    x = grid(20, 2, 2)
    y = series(x)
    for bad, settings, message in [
        (y[[0, *range(20)]], {}, "2001-01-01 is there more than once"),
        (y, {"match": "year"}, "shares its year"),
        (y.assign_coords(time=range(20)), {}, "dates and the other numbers"),
        (y[1:].drop_vars("time"), {}, "lengths differ"),
        (y.drop_vars("time").rename(time="site"), {}, "none of the sample dimensions"),
    ]:
        with pytest.raises(InputError, match=message):
            regress(x, bad, y=settings)


def test_numbers_that_differ_by_rounding_pair():
    x = grid(20, 2, 2).assign_coords(time=np.arange(20) * 0.1)
    y = series(x).assign_coords(time=np.arange(20) / 10)
    assert (x.time.values != y.time.values).any()
    np.testing.assert_allclose(regress(x, y).predictions, least_squares(x, y))


def test_zoned_times_pair_as_instants():
    times = pd.date_range("2001", periods=20, freq="h", tz="UTC")
    x = grid(20, 2, 2).assign_coords(time=times, lon=pd.interval_range(0, 2))
    y = series(x).assign_coords(time=times.tz_convert("Asia/Tokyo"))
    result = regress(x, y[::-1])
    np.testing.assert_allclose(result.predictions, least_squares(x, y))
    assert result.lon.values.tolist() == ["(0, 1]", "(1, 2]"]


def test_infinity_is_not_a_class():
    with pytest.raises(InputError, match="do not look like classes"):
        fit(planted(12, 3), np.array([0, 1, np.inf] * 4), method="plsda")


@pytest.mark.parametrize("calendar", ["360_day", "noleap", "julian"])
def test_a_trend_counts_the_days_of_the_calendar(calendar):
    data = in_calendar(grid(), calendar)
    days = np.array([(time - data.time.values[0]).days for time in data.time.values])
    result = fit(data, x={"preprocess": [{"step": "detrend"}]}, n_components=2)
    assert_pca(result, matrix(data) - least_squares(days, matrix(data)))


def test_missing_dates_are_not_partners():
    x = grid(20, 2, 2)
    y, times = series(x), x.time.values.copy()
    times[0] = np.datetime64("NaT", "ns")
    for match in ("exact", "month"):
        result = regress(
            x.assign_coords(time=times), y.assign_coords(time=times)[::-1], y={"match": match}
        )
        np.testing.assert_allclose(result.predictions[1:], least_squares(x[1:], y[1:]))


@pytest.mark.parametrize("dtype", TEXT_TYPES)
@pytest.mark.parametrize("version", [None, 2, 3])
def test_text_labels_pair_whatever_their_type(tmp_path, dtype, version):
    names = np.array([f"é{i}" for i in range(20)])
    x = xr.DataArray(planted(20, 4), {"sample": names}, ("sample", "band"), "x")
    y = series(x)
    labels = np.char.encode(names) if dtype == "S" else names.astype(dtype)
    other = y.assign_coords(sample=labels)[::-1]
    other = save(other, tmp_path / "y", zarr_format=version) if version else other
    np.testing.assert_allclose(regress(x, other).predictions, least_squares(x, y))


@pytest.mark.usefixtures("small_blocks")
def test_y_on_one_of_two_sample_dimensions(solver):
    rows = planted(30, 4)
    x = xr.DataArray(rows.reshape(3, 10, 4), {"time": range(10)}, ("member", "time", "band"))
    y = xr.DataArray(planted(10, 1)[:, 0], {"time": range(10)}, name="y")
    result = regress(x, y[::-1], solver, x={"sample_dims": ["member", "time"]})
    np.testing.assert_allclose(result.predictions.values.flat, least_squares(rows, np.tile(y, 3)))


def test_a_field_as_y_with_the_names_of_x(solver):
    x, y = grid(20, 2, 2), grid(20, 3, 2, seed=5)
    result = regress(x, y.transpose("lat", "time", "lon"), solver)
    assert result.coefficients.dims == ("lat", "lon", "lat_y", "lon_y")
    np.testing.assert_array_equal(result.lat_y, y.lat)
    np.testing.assert_allclose(matrix(result.predictions), least_squares(x, matrix(y)))


@pytest.mark.parametrize("y_select", [{}, {"time": {"to": "2002-06"}}])
def test_y_in_the_same_store_follows_the_selection(y_select):
    x = grid(24, 2, 2)
    data = xr.merge([x, series(x), series(x, "nao", 2)])
    settings = {"variables": ["soi", "nao"], "select": y_select}
    result = regress(data, None, x={"select": {"time": {"from": "2001-04"}}}, y=settings)
    used = data.isel(time=slice(3, 18 if y_select else 24))
    expected = least_squares(used.sst, np.stack([used.soi, used.nao], 1))
    np.testing.assert_allclose(result.predictions[: len(expected)], expected)
    assert result.response.values.tolist() == ["soi", "nao"]

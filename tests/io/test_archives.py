"""Lists and globs of files, with a file for each variable, period and member."""

import json
import pickle
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import xarray as xr
from fitting import fit, header, load, save
from grids import assert_pca, command, grid, least_squares, matrix, series, small_blocks  # noqa: F401

from latent_stream import PCA
from latent_stream.errors import InputError
from latent_stream.importing.files import import_files
from latent_stream.io.opening import open_source

BOTH = {"variables": ["msl", "t2m"]}
POOLED = {"sample_dims": ["time", "member"]}


def fields(n=36):
    return xr.Dataset({"msl": grid(n, seed=1).assign_attrs(units="Pa"), "t2m": grid(n)})


def side_by_side(data):
    return np.hstack([matrix(variable) for variable in data.values()])


def by_year(data, folder, stem="", **attrs):
    """Write a file for each variable and year, and give their glob."""
    for name, variable in data.items():
        for year, part in variable.groupby("time.year"):
            part.to_dataset().assign_attrs(attrs).to_netcdf(folder / f"{name}{stem}_{year}.nc")
    return str(folder / "*.nc")


def ensemble(folder, n=36):
    """Three members as CMIP has them, each cut at another date. Gives (time, member, lat, lon)."""
    members = [grid(n, seed=seed) for seed in range(3)]
    for number, member, cut in zip((1, 2, 10), members, (12, 24, 7), strict=True):
        for i, part in enumerate((member[:cut], member[cut:])):
            data = part.to_dataset().assign_attrs(variant_label=f"r{number}i1p1f1")
            data.to_netcdf(folder / f"sst_r{number}_{i}.nc")
    return xr.concat(members, "member").transpose("time", ...)


@pytest.mark.usefixtures("small_blocks")
def test_a_file_for_each_variable_and_year(tmp_path, solver):
    data = fields()
    by_year(data[["t2m"]], tmp_path)
    data.msl[:17].to_netcdf(tmp_path / "msl_b.nc")
    data.msl[17:].transpose().to_netcdf(tmp_path / "msl_a.nc")
    stores = [str(tmp_path / "t2m_*.nc"), str(tmp_path / "msl_*.nc")]
    result = fit(stores, x=BOTH, n_components=3, solver=solver)
    assert_pca(result, side_by_side(data))
    np.testing.assert_array_equal(result.time, data.time)
    np.testing.assert_allclose(result.x_mean_msl.transpose("lat", "lon"), data.msl.mean("time"))


def test_downloads_that_name_time_in_two_ways_and_mix_their_variables(tmp_path):
    data = fields()
    data.isel(time=slice(12)).to_netcdf(tmp_path / "old.nc")
    new = data.isel(time=slice(12, None)).assign_coords(number=0, expver=("time", ["0001"] * 24))
    for name in new:
        new[name].rename(time="valid_time").to_netcdf(tmp_path / f"{name}.nc")
    result = fit(str(tmp_path / "*.nc"), x=BOTH, n_components=2)
    assert_pca(result, side_by_side(data))


def test_a_file_for_each_time(tmp_path):
    data = grid(12).assign_coords(month=("time", np.arange(12) + 1))
    for i in range(10):
        data[i].to_netcdf(tmp_path / f"{11 - i}.nc")
    data[10:].to_netcdf(tmp_path / "last.nc")
    result = fit(str(tmp_path / "*.nc"), n_components=2)
    assert_pca(result, data)
    np.testing.assert_array_equal(result.month, data.month)


@pytest.mark.usefixtures("small_blocks")
def test_members_that_only_an_attribute_tells_apart(tmp_path, solver):
    data, pattern = ensemble(tmp_path), str(tmp_path / "*.nc")
    result = fit(pattern, x=POOLED, n_components=3, solver=solver)
    assert_pca(result, data.values.reshape(108, -1))
    assert result.member.values.tolist() == ["r1i1p1f1", "r2i1p1f1", "r10i1p1f1"]


def test_members_are_samples_or_features_as_the_user_says(tmp_path):
    data, pattern = ensemble(tmp_path), str(tmp_path / "*.nc")
    with pytest.raises(InputError, match=r'\["time", "member"\].*\["time"\]'):
        fit(pattern)
    x = {"sample_dims": ["time"]}
    assert_pca(fit(pattern, x=x, n_components=2), data)
    one = fit(pattern, x=x | {"select": {"member": "r2i1p1f1"}}, n_components=2)
    assert_pca(one, data[:, 1])
    across = fit(pattern, x={"sample_dims": "member_id"}, n_components=2)
    assert_pca(across, data.transpose("member", ...))


@pytest.mark.parametrize("as_dimension", [False, True])
def test_members_and_levels_by_their_coordinates(tmp_path, as_dimension):
    values = grid(24 * 6).values.reshape(24, 3, 2, 3, 4)
    coords = {"time": grid().time, "number": [0, 1, 2], "level": [500, 850]}
    data = xr.DataArray(values, coords, ("time", "number", "level", "lat", "lon"), "u")
    for i, (number, level, half) in enumerate(np.ndindex(3, 2, 2)):
        part = data[12 * half : 12 * half + 12, [number] if as_dimension else number, level]
        part.to_netcdf(tmp_path / f"{20 - i}.nc")
    result = fit(str(tmp_path / "*.nc"), x={"sample_dims": ["time", "number"]}, n_components=2)
    assert_pca(result, values.reshape(72, -1))
    np.testing.assert_allclose(result.x_mean, data.mean(["time", "number"]))


def test_variables_keep_their_own_heights_and_grids_and_share_cell_areas(tmp_path):
    tas = grid().rename("tas").assign_coords(height=2.0)
    uas = grid(seed=1).rename("uas").assign_coords(height=10.0, lat=tas.lat.astype("f4"))
    ua = grid(lon=5, seed=2).rename("ua")
    for variable in (tas, uas):
        pattern = by_year(variable.to_dataset(), tmp_path, variant_label="r1i1p1f1")
    area = xr.ones_like(tas[0].reset_coords(drop=True)).rename("areacella").to_dataset()
    area.assign_attrs(variant_label="r0i0p0").to_netcdf(tmp_path / "areacella.nc")
    x = {"variables": ["tas", "uas"], "area_weights": "areacella"}
    result = fit(pattern, x=x, n_components=2)
    assert (result.height_tas, result.height_uas) == (2, 10)
    rows = np.hstack([matrix(tas), matrix(uas)])
    squares = np.linalg.svd(rows - rows.mean(0), compute_uv=False) ** 2
    np.testing.assert_allclose(result.explained_variance_ratio, squares[:2] / squares.sum())
    by_year(ua.to_dataset(), tmp_path)
    result = fit(pattern, x={"variables": ["tas", "ua"]}, n_components=2)
    assert_pca(result, np.hstack([matrix(tas), matrix(ua)]))
    assert result.loadings_ua.dims == ("component", "lat", "lon_ua")


def test_variables_of_different_members_are_not_paired(tmp_path):
    data = fields()
    by_year(data[["msl"]], tmp_path, variant_label="r1i1p1f1")
    pattern = by_year(data[["t2m"]], tmp_path, variant_label="r2i1p1f1")
    with pytest.raises(InputError, match="'msl' for member r2i1p1f1"):
        fit(pattern, x=BOTH | POOLED)


def test_a_period_that_one_variable_lacks_is_named(tmp_path):
    data, pattern = fields(), by_year(fields(), tmp_path)
    (tmp_path / "msl_2002.nc").unlink()
    with pytest.raises(InputError, match="'msl' for time 2002-01-01 to 2002-12-01"):
        fit(pattern, x=BOTH)
    assert_pca(fit(pattern, x={"variables": "t2m"}, n_components=2), data.t2m)
    late = fit(pattern, x=BOTH | {"select": {"time": "2003"}}, n_components=2)
    assert_pca(late, side_by_side(data)[24:])
    rest = fit(pattern, x=BOTH | {"absent_chunks": "missing"}, missing="drop", n_components=2)
    assert_pca(rest, np.delete(side_by_side(data), np.s_[12:24], 0))


def test_a_period_that_one_member_lacks_is_named(tmp_path):
    data, pattern = ensemble(tmp_path), str(tmp_path / "*.nc")
    (tmp_path / "sst_r2_1.nc").unlink()
    with pytest.raises(InputError, match="time 2003-01-01 to 2003-12-01, member r2i1p1f1"):
        fit(pattern, x=POOLED)
    data[24:, 1] = np.nan
    rows = data.values.reshape(108, -1)
    result = fit(pattern, x=POOLED | {"absent_chunks": "missing"}, n_components=2)
    assert_pca(result, rows[~np.isnan(rows[:, 0])])


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_a_period_that_all_files_lack_is_named(tmp_path, calendar):
    data = fields().convert_calendar(calendar, align_on="date")
    pattern = by_year(data, tmp_path)
    for name in data:
        (tmp_path / f"{name}_2002.nc").unlink()
    with pytest.raises(InputError, match=r"between 2001-12-01.* and 2003-01-01"):
        fit(pattern, x=BOTH)
    late = fit(pattern, x=BOTH | {"select": {"time": {"from": "2002"}}}, n_components=2)
    assert_pca(late, side_by_side(data)[24:])
    rest = fit(pattern, x=BOTH | {"absent_chunks": "missing"}, n_components=2)
    assert_pca(rest, np.delete(side_by_side(data), np.s_[12:24], 0))


@pytest.mark.parametrize(
    ("months", "is_whole"),
    [
        ([[0, 1, 2], [12, 13, 14], [24, 25, 26]], True),  # a season of each year
        ([[0, 1, 2], [12, 13, 14], [36, 37, 38]], False),
        ([[0, 1, 5], [7, 10, 16], [40, 42, 49]], True),  # no usual step
        ([[0], [1], [2], [3]], True),
        ([[0], [1], [2], [4]], False),
    ],
)
def test_only_a_break_in_a_regular_series_is_a_missing_period(tmp_path, months, is_whole):
    data = grid(50)
    for i, own in enumerate(months):
        data[own].to_netcdf(tmp_path / f"{i}.nc")
    if is_whole:
        assert_pca(fit(str(tmp_path / "*.nc"), n_components=2), data[np.ravel(months)])
    else:
        with pytest.raises(InputError, match="A period is missing"):
            fit(str(tmp_path / "*.nc"))


def test_what_is_doubled_is_named(tmp_path):
    data, pattern = fields(), by_year(fields(), tmp_path)
    with pytest.raises(InputError, match=r"msl_2001\.nc is given twice"):
        fit([pattern, str(tmp_path / "msl_2001.nc")], x=BOTH)
    data.msl[15:18].to_netcdf(tmp_path / "again.nc")
    with pytest.raises(InputError, match=r"msl_2002.nc and .*again.nc.*2002-04-01 to 2002-06-01"):
        fit(pattern, x=BOTH)
    levels = grid().rename(lat="level").assign_coords(level=[500, 700, 850])
    levels[:, :2].to_netcdf(tmp_path / "a.nc4")
    levels[:, 1:].to_netcdf(tmp_path / "b.nc4")
    with pytest.raises(InputError, match="both hold 'sst' for level 700"):
        fit(str(tmp_path / "*.nc4"))


def test_variables_with_other_time_stamps_are_refused(tmp_path):
    grid().to_netcdf(tmp_path / "a.nc")
    grid(start="2001-01-01 12:00").rename("pr").to_netcdf(tmp_path / "b.nc")
    with pytest.raises(InputError, match="'time' differs"):
        fit(str(tmp_path / "*.nc"), x={"variables": ["sst", "pr"]})


def test_any_part_is_read_after_pickling(tmp_path):
    data = ensemble(tmp_path)
    source = open_source(str(tmp_path / "*.nc"), ["time"])
    variable = pickle.loads(pickle.dumps(source.dataset)).sst
    for key in (np.s_[3], np.s_[::-5, 1], np.s_[[30, 2], [0, 2], 1:], np.s_[7:7], np.s_[-1, 2, 0]):
        np.testing.assert_array_equal(variable[key], data[key], strict=True)


def test_a_new_year_of_each_variable_is_all_that_an_update_reads(command, tmp_path, tune):  # noqa: F811
    tune(block_bytes=12 * 24 * 8)
    data = fields(12 * 8)
    (tmp_path / "job.toml").write_text(
        '[x]\nstore = ["msl_*.nc", "t2m_*.nc"]\nvariables = ["msl", "t2m"]\n'
        '[model]\nn_components = 2\nsolver = "covariance"\n[output]\nstore = "m.zarr"\n'
    )
    read = []
    for part in (slice(84), slice(84, None)):
        by_year(data.isel(time=part), tmp_path)
        assert command("fit", "job.toml", output__scores="false")[0] == 0
        assert command("apply", "m.zarr", "msl_*.nc", "t2m_*.nc", "log.zarr")[0] == 0
        read.append(header(load("m.zarr"))["bytes_read"])
    assert read[1] <= 2 * read[0] / 7
    assert "Nothing has changed" in command("fit", "job.toml", output__scores="false")[1]
    assert_pca(load("m.zarr").assign(scores=load("log.zarr").scores), side_by_side(data))
    data["msl"][:12] *= 2
    data.msl[:12].to_netcdf("msl_2001.nc")
    assert command("fit", "job.toml")[0] == 0
    assert_pca(load("m.zarr"), side_by_side(data))


def test_a_list_of_stores_and_urls_for_x_and_y(command, tmp_path):  # noqa: F811
    data, y = grid(), series(grid())
    save(data[:10], "early.zarr", {"time": 4})
    save(data[10:], "late.zarr", {"time": 4})
    by_year(y.to_dataset(), tmp_path)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/late.zarr?token=hunter2"
        job = {
            "x__store": json.dumps([url, "early.zarr"]),
            "y__store": "[soi_2001.nc, soi_2002.nc]",
        }
        job |= {"model__method": "pls", "model__n_components": 12}
        try:
            runs = [command("fit", **job, output__store=out) for out in ("m.zarr", "early.zarr/m")]
        finally:
            server.shutdown()
    np.testing.assert_allclose(load("m.zarr").predictions, least_squares(data, y))
    assert "hunter2" not in json.dumps(header(load("m.zarr")))
    assert (runs[1][0], "lies inside the input" in runs[1][2]) == (2, True)


def test_an_estimator_and_an_import_take_the_same_files(tmp_path):
    data = fields()
    by_year(data, tmp_path)
    paths = sorted(tmp_path.glob("*.nc"))
    import_files(paths, tmp_path / "all.zarr")
    for given in (paths, list(map(str, paths)), tmp_path / "all.zarr"):
        model = PCA(2, **BOTH).fit(given)
        assert_pca(model.result_, side_by_side(data))
        np.testing.assert_allclose(model.transform(given), model.result_.scores, atol=1e-9)

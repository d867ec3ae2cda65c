"""NetCDF files as direct input."""

import pickle
import subprocess
import sys

import netCDF4
import numpy as np
import pytest
import xarray as xr
from fitting import fit, fit_store, header, save
from grids import assert_pca, grid, least_squares, series, small_blocks  # noqa: F401
from scipy.io import netcdf_file

from latent_stream.errors import InputError
from latent_stream.io.opening import open_source


def files(folder, *parts):
    for i, part in enumerate(parts):
        part.to_netcdf(folder / f"part{i}.nc")
    return str(folder / "part*.nc")


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.usefixtures("small_blocks")
def test_one_file_with_text_labels(tmp_path, solver, form):
    data = grid().assign_coords(lon=["a", "bb", "é", "d"], site=("lat", ["x", "yy", "z"]))
    data.to_netcdf(tmp_path / "in.nc", format=form)
    x, model = {"select": {"lon": ["a", "é"]}}, {"n_components": 2, "solver": solver}
    result = fit_store(tmp_path / "in.nc", tmp_path / "out", x=x, model=model)
    assert_pca(result, data[..., [0, 2]])
    assert result.site.values.tolist() == ["x", "yy", "z"]
    np.testing.assert_array_equal(result.time, data.time)


def test_classes_as_one_character_per_sample(tmp_path):
    grid().to_netcdf(tmp_path / "in.nc", format="NETCDF3_CLASSIC")
    with netCDF4.Dataset(tmp_path / "in.nc", "a") as file:
        file.createVariable("kind", "S1", ("time",))[:] = np.array(list("ab" * 12), "S1")
    result = fit(str(tmp_path / "in.nc"), y={"variables": "kind"}, method="plsda", n_components=2)
    assert result["class"].values.tolist() == ["a", "b"]


def test_classes_as_characters(tmp_path):
    data = grid().to_dataset().assign(kind=("time", np.array([b"ab", b"c"] * 12)))
    data.to_netcdf(tmp_path / "in.nc", format="NETCDF3_CLASSIC")
    result = fit(str(tmp_path / "in.nc"), y={"variables": "kind"}, method="plsda", n_components=2)
    assert result["class"].values.tolist() == ["ab", "c"]


@pytest.mark.usefixtures("small_blocks")
def test_files_join_in_time_order_each_with_its_own_packing(tmp_path, solver):
    data = np.round(grid(30, 2, 2), 1)
    parts = [data[20:].copy(), data[:9].copy(), data[9:20].copy()]
    for part, scale, unit in zip(parts, (0.1, 0.05, -0.01), ("days", "hours", "days"), strict=True):
        part.encoding = {"dtype": "i2", "scale_factor": scale, "_FillValue": -32768, "zlib": True}
        part.time.encoding = {"units": f"{unit} since {part.time.values[0].astype('M8[D]')}"}
    pattern, y = files(tmp_path, *parts), series(data)
    result = fit(pattern, save(y, tmp_path / "y"), method="pls", n_components=4, solver=solver)
    np.testing.assert_array_equal(result.time, data.time)
    np.testing.assert_allclose(result.predictions, least_squares(data, y))


@pytest.mark.filterwarnings("error::xarray.SerializationWarning")
def test_files_on_both_sides_of_the_year_2262(tmp_path):
    times = xr.date_range("2250", periods=24, freq="YS", use_cftime=True)
    data = grid().assign_coords(time=times)
    result = fit(files(tmp_path, data[:8], data[8:]))
    np.testing.assert_array_equal(result.time.dt.year, range(2250, 2274))


def months_since(data, year):
    attrs = {"units": f"months since {year}-01-01"}
    return data.assign_coords(time=("time", np.arange(len(data)), attrs))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (grid()[:12], grid()[11:], "overlap"),
        (grid()[::2], grid()[1::2], "overlap"),
        (grid()[:12], grid()[12:].assign_coords(lon=[1, 2, 3, 4]), "'lon' differs"),
        (grid()[:12].assign_coords(z=2), grid()[12:].assign_coords(z=9), "'z' differs"),
        (grid()[:12], grid()[12:, :2], "differs"),
        (grid()[:12], grid()[12:].assign_attrs(units="degC"), "'sst' differs"),
        (grid()[:12], grid()[12:].rename("other"), "sst, other"),
        (grid()[:12], grid()[12:].convert_calendar("noleap"), "'time' differs"),
        (months_since(grid()[:12], 2001), months_since(grid()[12:], 2001), "overlap"),
    ],
)
def test_files_that_do_not_belong_together(tmp_path, first, second, message):
    with pytest.raises(InputError, match=message):
        fit(files(tmp_path, first, second))


def test_a_variable_without_samples_must_agree_if_it_is_used(tmp_path):
    data = grid().to_dataset().assign(area=(("lat", "lon"), np.ones((3, 4))))
    late = data.isel(time=slice(12, None)).assign(area=2 * data.area)
    pattern, x = files(tmp_path, data.isel(time=slice(12)), late), {"variables": "sst"}
    assert_pca(fit(pattern, x=x, n_components=2), data.sst)
    with pytest.raises(InputError, match=r"'area' differs.*other values"):
        fit(pattern, x=x | {"area_weights": "area"}, n_components=2)


def test_joined_files_are_read_lazily_by_any_index_and_after_pickling(tmp_path):
    data = grid()
    source = open_source(files(tmp_path, data[:5], data[5:].transpose()))
    variable = pickle.loads(pickle.dumps(source.dataset)).sst
    for key in (np.s_[3], np.s_[::-5, 1], np.s_[[9, 2, 2], :, [3, 0]], np.s_[7:7], np.s_[-1, 2, 3]):
        np.testing.assert_array_equal(variable[key], data[key], strict=True)


@pytest.mark.parametrize("chunks", [None, {"time": 6}])
def test_an_open_xarray_file_stays_on_disk_until_it_is_loaded(tmp_path, chunks):
    grid().to_netcdf(tmp_path / "in.nc")
    with xr.open_dataset(tmp_path / "in.nc", chunks=chunks) as data:
        assert not open_source(data).stored("sst", False)[0].in_memory
        assert open_source(data.load().transpose()).stored("sst", False)[0].in_memory


def test_a_new_file_means_a_new_fit(tmp_path):
    data, model = grid(), {"n_components": 2}
    pattern = files(tmp_path, data[:8], data[8:16])
    assert_pca(fit_store(pattern, tmp_path / "out", model=model), data[:16])
    data[16:].to_netcdf(tmp_path / "part10.nc")
    assert_pca(fit_store(pattern, tmp_path / "out", model=model), data)
    files(tmp_path, data[:8] * 2)
    data[:8] *= 2
    assert_pca(fit_store(pattern, tmp_path / "out", model=model), data)


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_cells_never_written_are_missing(tmp_path, dtype):
    values = np.round(grid().values[:, 0] * 10)
    with netCDF4.Dataset(tmp_path / "in.nc", "w") as file:
        file.createDimension("time", 26)
        file.createDimension("band", 4)
        file.createVariable("x", dtype, ("time", "band"))[:24] = values
    result = fit(str(tmp_path / "in.nc"), n_components=2)
    assert_pca(result, values)
    assert header(result)["n_empty_samples"] == 2


@pytest.mark.parametrize("form", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_a_truncated_file_is_refused(tmp_path, form):
    file = tmp_path / "in.nc"
    grid(200).drop_vars(["time", "lat", "lon"]).to_netcdf(file, format=form)
    file.write_bytes(file.read_bytes()[:-4000])
    with pytest.raises(InputError, match=r"in\.nc"):
        fit(str(file))


@pytest.mark.parametrize(("n", "unlimited"), [(4, []), (24, ["time"]), (90_000, [])])
def test_a_64_bit_data_file_that_lacks_its_last_value_is_refused(tmp_path, n, unlimited):
    file, data = tmp_path / "in.nc", grid(n, freq="h").drop_vars(["time", "lat", "lon"])
    data.to_netcdf(file, format="NETCDF3_64BIT_DATA", engine="netcdf4", unlimited_dims=unlimited)
    assert_pca(fit(str(file), n_components=2), data)
    for end in (-8, 100):  # in the last value, and in the header
        file.write_bytes(file.read_bytes()[:end])
        with pytest.raises(InputError, match=r"in\.nc is shorter"):
            fit(str(file))


@pytest.mark.parametrize("form", ["NETCDF3_CLASSIC", "NETCDF3_64BIT", "NETCDF4"])
def test_attributes_may_have_any_name(tmp_path, form):
    names = dict.fromkeys(["mode", "fp", "variables", "dimensions", "data", "shape", "close"], "w")
    data = grid().assign_attrs(names).to_dataset().assign_attrs(names)
    data.to_netcdf(tmp_path / "in.nc", format=form, engine="netcdf4")
    assert_pca(fit(str(tmp_path / "in.nc"), n_components=2), data.sst)


def test_integers_whose_fill_value_is_nan(tmp_path):
    counts = np.round(grid().values[:, 0] * 100).astype("i2")
    counts[3] = 0
    with netcdf_file(tmp_path / "in.nc", "w") as file:  # the NetCDF library writes no such file
        file.createDimension("time", 24)
        file.createDimension("band", 4)
        file.createVariable("band", "i2", ("band",))[:] = range(4)
        file.createVariable("x", "i2", ("time", "band"))[:] = counts
        file.variables["x"].scale_factor = -0.5
        for variable in file.variables.values():
            variable._FillValue = np.float64("nan")
    result = fit(str(tmp_path / "in.nc"), n_components=2)
    assert_pca(result, counts * -0.5)
    assert result.band.values.tolist() == [0, 1, 2, 3]


def test_text_in_a_file_that_xarray_holds_open(tmp_path):
    """The fault was a crash of the process, so the test needs a process of its own."""
    grid().assign_coords(lon=list("abcd")).to_netcdf(tmp_path / "in.nc")
    script = """
import xarray as xr
from latent_stream.io.opening import open_source

held = xr.open_dataset("in.nc", engine="netcdf4")
for _ in range(20):
    source = open_source("in.nc")
    assert source.decoded("lon").values.tolist() == list("abcd")
    assert (source.decoded("sst").values == held.sst.values).all()
    reuse_of_freed_memory = [bytearray(b"x" * n) for n in range(1, 3000, 7)]
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_small_region_of_many_large_chunks(tmp_path):
    values = np.arange(40 * 400 * 400, dtype="i4").reshape(40, 400, 400)
    data = xr.DataArray(values, dims=("time", "lat", "lon"), name="v")
    data.to_netcdf(tmp_path / "in.nc", encoding={"v": {"chunksizes": (1, 400, 400)}})
    variable = open_source(str(tmp_path / "in.nc")).dataset.v
    for key in (np.s_[1:39, 5:9, [0, 399]], np.s_[[0, 1, 38], 7]):
        np.testing.assert_array_equal(variable[key], data[key], strict=True)

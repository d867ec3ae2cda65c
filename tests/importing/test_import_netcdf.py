"""NetCDF files read back from the store as xarray reads them from the files."""

import netCDF4
import numpy as np
import pytest
import xarray as xr
from fitting import fit
from grids import assert_pca, grid, matrix

from latent_stream.errors import InputError
from latent_stream.importing.files import import_files

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PACKED = {"dtype": "i2", "scale_factor": -0.01, "add_offset": 280.0, "_FillValue": -32768}


def field(start, calendar="360_day"):
    times = xr.date_range(start, periods=8, freq="6h", calendar=calendar).values
    values = 280 + np.random.default_rng(int(start[:4])).normal(size=(3, 7, 2))
    values[0, :, 0] = np.nan
    return xr.Dataset(
        {
            "sst": (("lat", "time", "lon"), values, {"units": "K", "grid_mapping": "crs"}),
            "time_bnds": (("time", "bnds"), np.c_[times[:-1], times[1:]]),
            "crs": ((), np.int32(netCDF4.default_fillvals["i4"]), {"radius": np.float32(6371)}),
        },
        {
            "time": ("time", times[:-1], {"bounds": "time_bnds"}),
            "lat": [0.1, 0.2, 0.3],
            "ship": ("time", list("abcdefg")),
            "site": ("lon", ["west", "east"]),
        },
        {"title": "Sea"},
    )


def save(dataset, path, sst=PACKED, units="hours since 2000-01-01", **options):
    time = {"units": units, "dtype": "f8"}
    dataset.to_netcdf(
        path, encoding={"sst": dict(sst), "time": time, "time_bnds": dict(time)}, **options
    )
    return path


def joined(*paths):
    parts = [xr.load_dataset(path) for path in paths]
    return xr.concat(parts, "time", data_vars="minimal", coords="minimal", compat="override")


@pytest.mark.parametrize("file_format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_packing_calendar_and_bounds_are_kept(tmp_path, file_format):
    late = save(field("2001-02-29"), tmp_path / "a.nc", format=file_format)
    early = save(field("2000-02-29"), tmp_path / "b.nc", format=file_format)
    summary = import_files([late, early], tmp_path / "out.zarr", chunk_bytes=80)
    store = xr.open_zarr(tmp_path / "out.zarr")
    assert store.attrs.pop("latent_stream")["n_samples"] == 14
    xr.testing.assert_identical(store, joined(early, late))
    assert (store.sst.encoding["dtype"], store.sst.encoding["chunks"]) == ("i2", (3, 5, 2))
    assert summary.variables == ("sst",)


@pytest.mark.parametrize("calendar", ["360_day", "standard"])
def test_files_with_their_own_packing_and_time_units(tmp_path, calendar):
    paths = [
        save(field("2000-01-01", calendar), tmp_path / "a.nc"),
        save(
            field("2001-01-01", calendar),
            tmp_path / "b.nc",
            PACKED | {"scale_factor": 0.002, "add_offset": 270.0},
            "days since 1850-01-01",
        ),
        save(field("2002-01-01", calendar), tmp_path / "c.nc", {"_FillValue": 1e20}),
    ]
    import_files(paths, tmp_path / "out.zarr")
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "out.zarr"), joined(*paths))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.isel(lat=[2, 1, 0]), "'lat' differs.*has other values"),
        (lambda d: d.isel(lat=[0, 1]), "has the shape"),
        (
            lambda d: d.assign(sst=d.sst.assign_attrs(units="degC")),
            "units 'K', and then units 'degC'",
        ),
        (lambda d: d.assign(extra=d.sst), "holds 'extra' for time 2000-01-01"),
        (lambda d: field("2001-01-01", "noleap"), "noleap calendar"),
        (lambda d: field("2000-01-02"), "overlap in time"),
    ],
)
def test_files_that_do_not_continue_each_other(tmp_path, change, message):
    first = save(field("2000-01-01"), tmp_path / "a.nc")
    second = save(change(field("2001-01-01")), tmp_path / "b.nc")
    with pytest.raises(InputError, match=message):
        import_files([first, second], tmp_path / "out.zarr")
    assert not (tmp_path / "out.zarr").exists()


def test_another_sample_dimension_must_be_named(tmp_path):
    counts = xr.Dataset({"counts": (("scan", "band"), np.arange(6, dtype="u2").reshape(2, 3))})
    counts.to_netcdf(tmp_path / "a.nc")
    with pytest.raises(InputError, match="'scan', 'band' with --sample-dim"):
        import_files(tmp_path / "a.nc", tmp_path / "out.zarr")
    import_files(tmp_path / "a.nc", tmp_path / "out.zarr", sample_dim="scan")
    xr.testing.assert_equal(xr.open_zarr(tmp_path / "out.zarr"), counts)


def test_a_truncated_file_is_named(tmp_path):
    for file_format in ("NETCDF4", "NETCDF3_CLASSIC"):
        path = tmp_path / "a.nc"
        xr.Dataset({"a": (("time", "band"), np.ones((50, 40)))}).to_netcdf(path, format=file_format)
        path.write_bytes(path.read_bytes()[:-4000])
        with pytest.raises(InputError, match=r"a\.nc.*Fetch it again"):
            import_files(path, tmp_path / "out.zarr")


def assert_fit_and_import_give(folder, parts, expected, **x):
    """Write the parts, and fit both the files and their import. Returns the first fit."""
    for number, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
        part.to_netcdf(folder / f"part{number}.nc")
    import_files(folder / "part*.nc", folder / "out.zarr", chunk_bytes=300)
    direct, imported = (
        fit(str(folder / name), x=x, n_components=2) for name in ("part*.nc", "out.zarr")
    )
    assert_pca(direct, expected, rtol=1e-9)
    xr.testing.assert_allclose(direct, imported, rtol=1e-9)
    return direct


def encoded(data, **encoding):
    data = data.copy()
    data.encoding = encoding
    return data


DATA = grid()
EARLY, LATE = DATA[:12], DATA[12:]
NUMBERED = DATA.assign_coords(time=2**60 + np.arange(24))
SAME_DATA = {
    "a float32 grid": [EARLY, LATE.assign_coords(lat=LATE.lat.astype("f4"))],
    "another order of dimensions": [EARLY, encoded(LATE.transpose(), chunksizes=(2, 3, 5))],
    "a file with no samples": [DATA[:0], LATE, EARLY],
    "numbered samples out of order": [NUMBERED[12:], NUMBERED[:12]],
    "no labels": {2: EARLY.drop_vars("time"), 10: LATE.drop_vars("time")},
    "labels of two widths": [
        EARLY.assign_coords(time=np.arange(12, dtype="i4")),
        NUMBERED[12:],
    ],
    "text of two kinds": [
        EARLY.assign_coords(time=np.array([f"a{n}" for n in range(12)], "S")),
        LATE.assign_coords(time=[f"late {n}" for n in range(12)]),
    ],
}


@pytest.mark.parametrize("parts", SAME_DATA.values(), ids=SAME_DATA)
def test_a_fit_of_files_equals_a_fit_of_their_import(tmp_path, parts):
    result = assert_fit_and_import_give(tmp_path, parts, DATA)
    assert len(set(result.time.values.tolist())) == 24


def test_each_file_is_unpacked_in_float64_with_its_own_valid_range(tmp_path):
    counts = np.round(DATA * 100).astype("i2")
    counts[:12, 0, 0], counts[12:, 0, 0] = 9000, 8000
    scales, offset = np.float32([0.01, 0.03]), np.float32(1e4)
    parts = [
        part.assign_attrs(scale_factor=scale, add_offset=offset, valid_max=np.int16(most))
        for part, scale, most in zip((counts[:12], counts[12:]), scales, (8500, 7500), strict=True)
    ]
    expected = matrix(counts)[:, 1:] * scales.repeat(12)[:, None] + offset
    assert_fit_and_import_give(tmp_path, parts, expected)


@pytest.mark.parametrize("dtype", ["f4", "i4", "i8"])
def test_cells_never_written_are_missing_after_an_import(tmp_path, dtype):
    values = np.round(DATA * 10).astype(dtype)
    values[:, 0, 0] = netCDF4.default_fillvals[dtype]
    parts = [encoded(part, _FillValue=None) for part in (values[:12], values[12:])]
    assert_fit_and_import_give(tmp_path, parts, matrix(values)[:, 1:])
    assert xr.open_zarr(tmp_path / "out.zarr").sst[:, 0, 0].isnull().all()


def test_times_finer_than_a_microsecond_are_kept(tmp_path):
    times = np.datetime64("2024-01-01", "ns") + np.arange(24) * np.timedelta64(250, "ns")
    data = DATA.assign_coords(time=times)
    result = assert_fit_and_import_give(tmp_path, [data[12:], data[:12]], DATA)
    np.testing.assert_array_equal(result.time, times)

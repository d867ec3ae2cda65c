"""Fills, packing and valid ranges mean the same for every variable, by every route."""

import netCDF4
import numpy as np
import pytest
import xarray as xr
from fitting import fit, header, planted
from grids import assert_pca, command, grid  # noqa: F401

COUNTS = np.random.default_rng(0).integers(1, 200, (12, 5))
ROUTES = ["file", "imported", "decoded by xarray", "undecoded"]


def write(path, **variables):
    """Each variable is (dims, stored numbers, attributes), and is written with no conversion."""
    with netCDF4.Dataset(path, "w") as file:
        file.createDimension("sample", len(COUNTS))
        file.createDimension("band", COUNTS.shape[1])
        for name, (dims, values, attrs) in variables.items():
            own = file.createVariable(name, values.dtype, dims, fill_value=attrs.get("_FillValue"))
            own.set_auto_maskandscale(False)
            own.setncatts({key: value for key, value in attrs.items() if key != "_FillValue"})
            own[:] = values
    return str(path)


@pytest.fixture(params=ROUTES)
def route(request, command, tmp_path):  # noqa: F811
    def given(path):
        if request.param == "imported":
            assert command("import", path, "-o", "copy.zarr")[0] == 0
            return str(tmp_path / "copy.zarr")
        if request.param == "file":
            return path
        return xr.load_dataset(path, decode_cf=request.param != "undecoded")

    return given


@pytest.mark.parametrize(
    ("dtype", "mark", "attrs"),
    [
        ("i2", 32000, {"scale_factor": 0.1, "valid_range": np.int16([0, 300])}),
        ("i2", 32000, {"scale_factor": -0.5, "add_offset": 3.0, "valid_max": np.int16(199)}),
        ("i2", 999, {"valid_range": np.float32([0, 200])}),
        ("i1", 251, {"_Unsigned": "true", "valid_range": np.int8([0, -6])}),
        ("i1", 255, {"_Unsigned": "true", "_FillValue": np.int8(-1), "scale_factor": 2.0}),
        ("i4", -2147483647, {}),
        ("f8", 1e20, {"valid_range": [0.0, 1e3]}),
        ("f4", netCDF4.default_fillvals["f4"], {}),
    ],
)
def test_data_and_areas_are_decoded_alike(tmp_path, route, dtype, mark, attrs):
    stored = np.where(np.arange(5) == 2, mark, COUNTS).astype(dtype)
    physical = np.delete(COUNTS, 2, 1) * attrs.get("scale_factor", 1) + attrs.get("add_offset", 0)
    # The areas must be positive, whichever way the data is scaled.
    of_areas = attrs | ({"add_offset": 200.0} if "add_offset" in attrs else {})
    areas = physical[0] - attrs.get("add_offset", 0) + of_areas.get("add_offset", 0)
    plain = planted(12, 5)
    variables = {
        "v": (("sample", "band"), stored, attrs),
        "plain": (("sample", "band"), plain, {}),
        "area": (("band",), stored[0], of_areas),
    }
    given = route(write(tmp_path / "in.nc", **variables))
    assert_pca(fit(given, x={"variables": "v"}, n_components=2), physical)
    result = fit(given, x={"variables": "plain", "area_weights": "area"}, n_components=2)
    assert_pca(result, np.delete(plain, 2, 1) * np.sqrt(areas))


@pytest.mark.parametrize(
    ("mark", "attrs"), [(-2147483647, {}), (99, {"valid_range": np.int32([1, 2])})]
)
def test_a_fill_is_no_class(tmp_path, route, mark, attrs):
    classes = (("sample",), np.int32([mark] + [1, 2] * 5 + [mark]), attrs)
    path = write(tmp_path / "in.nc", v=(("sample", "band"), COUNTS, {}), kind=classes)
    result = fit(route(path), y={"variables": "kind"}, method="plsda", n_components=2)
    assert result["class"].values.tolist() == [1, 2]
    assert header(result)["n_samples_without_y"] == 2


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("suffix", ["nc", "zarr"])
@pytest.mark.parametrize(
    ("attrs", "encoding"),
    [
        ({"valid_range": [0, 100]}, {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -32768}),
        (
            {"valid_min": 0},
            {"dtype": "i2", "scale_factor": 0.01, "add_offset": 9.0, "_FillValue": 1},
        ),
        ({"valid_range": [0.0, 5.0]}, {"dtype": "i2", "scale_factor": 0.1, "_FillValue": -9}),
        ({}, {"dtype": "i1", "_Unsigned": "true", "scale_factor": 0.2, "_FillValue": -1}),
        (
            {},
            {
                "dtype": "u1",
                "_Unsigned": "false",
                "scale_factor": 0.5,
                "add_offset": 9.0,
                "_FillValue": 127,
            },
        ),
    ],
)
def test_what_xarray_wrote_reads_as_xarray_reads_it(tmp_path, suffix, attrs, encoding):
    data, path = abs(grid()).assign_attrs(attrs).to_dataset(), str(tmp_path / f"in.{suffix}")
    data.sst[:, 0, 0] = np.nan
    (data.to_netcdf if suffix == "nc" else data.to_zarr)(path, encoding={"sst": encoding})
    read = xr.load_dataset(path).sst
    for given in (path, read):
        result = fit(given, n_components=2, missing="nipals")
        np.testing.assert_allclose(result.x_mean, read.mean("time"), rtol=1e-6)


def test_each_file_has_its_own_rules(tmp_path, command):  # noqa: F811
    codings = [
        ("i2", 32000, {"valid_range": np.int16([0, 300])}),
        ("i1", 251, {"_Unsigned": "true", "valid_max": np.int8(-6)}),
        ("i4", -2147483647, {}),
        ("f4", -999, {"valid_min": np.float32(0)}),
    ]
    for i, (dtype, mark, attrs) in enumerate(codings):
        stored = np.where(np.arange(5) == 2, mark, COUNTS + i).astype(dtype)
        write(tmp_path / f"part{i}.nc", v=(("sample", "band"), stored, attrs))
    assert command("import", *sorted(tmp_path.glob("*.nc")), "-o", "copy.zarr")[0] == 0
    expected = np.vstack([np.delete(COUNTS, 2, 1) + i for i in range(4)])
    for given in ("part*.nc", "copy.zarr"):
        assert_pca(fit(str(tmp_path / given), n_components=2), expected)


def test_floats_with_a_fill_value_keep_what_a_stale_range_leaves_out(tmp_path, route):
    attrs = {"valid_range": [150.0, 400.0], "_FillValue": -999.0}
    path = write(tmp_path / "in.nc", v=(("sample", "band"), COUNTS - 100.0, attrs))
    assert_pca(fit(route(path), n_components=2), COUNTS)

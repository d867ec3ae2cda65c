"""Whatever way a Zarr store holds its numbers, the fit sees the values as written."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest
import xarray as xr
import zarr
from fitting import fit, fit_store, header, planted, save
from grids import assert_pca, command, grid, matrix, small_blocks  # noqa: F401

from latent_stream.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")
formats = pytest.mark.parametrize("version", [2, 3])


def write(data, path, version=3, **encoding):
    return save(data, path / "in.zarr", zarr_format=version, encoding={data.name: encoding})


def plain(path, values, version, name=None, **options):
    array = zarr.create_array(
        path / "in.zarr", name=name, shape=values.shape, dtype=values.dtype, zarr_format=version,
        **{"chunks": (7, *values.shape[1:]), **options},
    )  # fmt: skip
    array[:] = values
    return str(path / "in.zarr")


def chunk_file(store, version, name="sst"):
    return Path(store, name, "1.0.0" if version == 2 else "c/1/0/0")


@pytest.mark.parametrize(
    ("version", "encoding"),
    [
        (3, {"chunks": (101, 6, 7)}),
        (2, {"chunks": (50, 6, 7)}),
        (2, {"chunks": (101, 2, 4)}),
        (3, {"chunks": (40, 4, 5)}),
        (3, {"chunks": (25, 3, 7), "shards": (50, 6, 7)}),
    ],
)
@pytest.mark.usefixtures("small_blocks")
def test_chunking_does_not_matter(tmp_path, solver, version, encoding):
    data = grid(101, 6, 7)
    data[:, :4] *= 1e-3
    data[:, :, :5] *= 1e-3
    assert_pca(fit(write(data, tmp_path, version, **encoding), n_components=3, solver=solver), data)


@pytest.mark.usefixtures("small_blocks")
def test_several_sample_dimensions_and_variables(tmp_path, solver):
    rows = planted(24, 10)
    data = xr.Dataset(
        {
            "a": (("time", "member", "lat", "lon"), rows[:, :6].reshape(8, 3, 2, 3)),
            "b": (("time", "member", "level"), rows[:, 6:9].reshape(8, 3, 3)),
            "c": (("time", "member"), rows[:, 9].reshape(8, 3)),
        }
    ).transpose("lat", "member", "level", "lon", "time")
    x = {"variables": ["a", "b", "c"], "sample_dims": ["time", "member"]}
    result = fit(save(data, tmp_path / "in", {"time": 5}), x=x, n_components=3, solver=solver)
    assert_pca(result, rows)
    assert result.scores.dims == ("time", "member", "component")
    np.testing.assert_allclose(result.x_mean_a, data.a.mean(["time", "member"]))
    assert result.loadings_c.dims == ("component",)


@formats
@pytest.mark.parametrize("dtype", ["u2", "?", ">f4", ">i2", "f2", "i8"])
def test_plain_zarr_keeps_its_zeros(tmp_path, version, dtype):
    values = (np.random.default_rng(0).integers(0, 2, (20, 5)) * [60, 50, 4, 3, 1]).astype(dtype)
    values[7:14] = 0
    result = fit(plain(tmp_path, values, version), n_components=2)
    assert_pca(result, values)
    assert result.loadings.dims == ("component", "feature")


@formats
@pytest.mark.parametrize("dtype", ["u2", "?", "f4"])
def test_a_chunk_of_zeros_from_xarray_stays_zeros(tmp_path, version, dtype):
    data = ((grid() > 7) * 60000).astype(dtype)
    data[6:12] = 0
    assert_pca(fit(write(data, tmp_path, version, chunks=(6, 3, 4)), n_components=2), data)


def test_fortran_order_and_unnamed_dimensions_in_a_group(tmp_path, solver):
    values = grid().values
    result = fit(plain(tmp_path, values, 2, "a", order="F"), n_components=2, solver=solver)
    assert_pca(result, values)
    np.testing.assert_allclose(result.x_mean, values.mean(0))


@formats
def test_packed_with_a_negative_scale(tmp_path, version, solver):
    data = grid()
    data[:, 0, 0] = np.nan
    packing = {"dtype": "i2", "scale_factor": -0.01, "add_offset": 5.0, "_FillValue": -32768}
    result = fit(write(data, tmp_path, version, **packing), n_components=3, solver=solver)
    assert_pca(result, matrix(np.round(data, 2))[:, 1:])
    np.testing.assert_allclose(result.x_mean, np.round(data, 2).mean("time"))


@formats
@pytest.mark.parametrize("key", ["_FillValue", "missing_value"])
@pytest.mark.parametrize(("dtype", "mark"), [("f4", 1e20), ("f8", -999.9), ("i2", -999)])
def test_marks_of_missing_data_from_xarray(tmp_path, version, key, dtype, mark):
    data = np.round(grid() * 10)
    data[:, 0, 0] = np.nan
    result = fit(write(data, tmp_path, version, dtype=dtype, **{key: mark}), n_components=2)
    assert_pca(result, matrix(data)[:, 1:])


@pytest.mark.parametrize(
    ("version", "options"),
    [
        (2, {"fill_value": -999}),
        (3, {"fill_value": -999}),
        (2, {"attributes": {"missing_value": -999}}),
        (2, {"attributes": {"_FillValue": -999}}),
        (3, {"attributes": {"_FillValue": -999.0}}),
        (3, {"attributes": {"_FillValue": "AAAAAAA4j8A="}}),
        (3, {"attributes": {"missing_value": [-999, -888]}}),
    ],
)
@pytest.mark.parametrize("form", ["bare", "named"])
def test_marks_of_missing_data_from_plain_zarr(tmp_path, version, options, form):
    values, dims = planted(20, 5).astype("f4"), ["time", "band"]
    values[:, 0] = -999
    if form == "named" and version == 3:
        options = {**options, "dimension_names": dims}
    elif form == "named":
        attributes = {**options.get("attributes", {}), "_ARRAY_DIMENSIONS": dims}
        options = {**options, "attributes": attributes}
    store = plain(tmp_path, values, version, "a" if form == "named" else None, **options)
    result = fit(store, n_components=2)
    assert_pca(result, values[:, 1:])
    assert header(result)["n_masked_features"] == 1


def test_valid_range_and_unsigned_bytes():
    counts = np.random.default_rng(0).integers(0, 256, (20, 4))
    signed = xr.DataArray(counts.astype("u1").view("i1"), dims=("time", "band"))
    assert_pca(fit(signed.assign_attrs(_Unsigned="true"), n_components=2), counts)
    counts[:, 0] = 999
    ranged = signed.copy(data=counts).assign_attrs(valid_range=[0, 255])
    assert_pca(fit(ranged, n_components=2), counts[:, 1:])


@formats
@pytest.mark.parametrize(
    ("encoding", "absent"),
    [
        ({}, "auto"),
        ({"dtype": "i2", "scale_factor": 0.5, "add_offset": 70.0}, "auto"),
        ({"dtype": "i2", "scale_factor": 0.5}, "missing"),
        ({"dtype": "i2"}, "missing"),
    ],
)
def test_a_deleted_chunk_is_missing_data(tmp_path, version, encoding, absent, solver):
    data = np.round(grid() * 10)
    store = write(data, tmp_path, version, chunks=(6, 3, 4), **encoding)
    chunk_file(store, version).unlink()
    result = fit(store, x={"absent_chunks": absent}, n_components=2, solver=solver)
    assert_pca(result, np.delete(data.values, range(6, 12), 0))
    assert (header(result)["n_absent_chunks"], header(result)["n_empty_samples"]) == (1, 6)


@formats
@pytest.mark.parametrize("way", ["path", "object"])
@pytest.mark.parametrize("marks", [{"_FillValue": -32768}, {"add_offset": 0.0}])
@pytest.mark.filterwarnings("ignore::xarray.SerializationWarning")
def test_the_dry_days_of_packed_rain_are_zeros(tmp_path, version, way, marks):
    rain = np.round(abs(grid()), 1)
    rain[::2] = 0
    store = write(rain, tmp_path, version, chunks=(1, 3, 4), dtype="i2", scale_factor=0.1, **marks)
    result = fit(store if way == "path" else zarr.storage.LocalStore(store), n_components=2)
    assert_pca(result, rain)
    np.testing.assert_allclose(result.x_mean, rain.mean("time"))


@formats
@pytest.mark.parametrize("n", [20, 5])
def test_unnamed_arrays_of_other_lengths_beside_the_spectra(tmp_path, version, n):
    spectra, wavelengths = planted(n, 5), np.arange(900.0, 1000, 20)
    arrays = {"X": spectra, "wavelength": wavelengths, "y": spectra[:, 0], "test": spectra[:2]}
    for name, values in arrays.items():
        store = plain(tmp_path, values, version, name)
    x = {"variables": "X", "select": {"wavelength": {"from": 920}}}
    result = fit(store, x=x, n_components=2)
    assert_pca(result, spectra[:, 1:])
    np.testing.assert_array_equal(result.loadings.wavelength, wavelengths[1:])


@formats
def test_an_absent_chunk_of_integers_is_reported(tmp_path, version, caplog):
    store = write(grid().astype("i2"), tmp_path, version, chunks=(6, 3, 4))
    chunk_file(store, version).unlink()
    assert header(fit(store, n_components=2))["n_absent_chunks"] == 1
    assert 'absent_chunks = "missing"' in caplog.text


@formats
@pytest.mark.parametrize("encoding", [{}, {"compressors": None}])
@pytest.mark.parametrize("size", [0, 40])
def test_a_truncated_chunk_is_named(tmp_path, version, encoding, size):
    store = write(grid(), tmp_path, version, chunks=(6, 3, 4), **encoding)
    file = chunk_file(store, version)
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(InputError, match=f"{file} is damaged"):
        fit(store)


def test_a_truncated_coordinate_is_named(tmp_path):
    store = write(grid(), tmp_path)
    (tmp_path / "in.zarr/lat/c/0").write_bytes(b"abc")
    with pytest.raises(InputError, match=r"lat.* is damaged"):
        fit(store)


@formats
def test_stale_consolidated_metadata_hides_no_samples(tmp_path, version):
    data = grid().drop_vars("time")
    store = write(data[:12], tmp_path, version)
    zarr.open_array(f"{store}/sst", mode="a").append(data.values[12:])
    assert_pca(fit(store, n_components=2), data)


@pytest.mark.usefixtures("small_blocks")
def test_mask_empty_step_gap_and_infinity(tmp_path, solver):
    data = grid()
    data[:, 0, 0] = data[5] = np.nan
    result = fit(data, n_components=2, solver=solver)
    assert_pca(result, np.delete(matrix(data), 5, 0)[:, 1:])
    assert result.loadings[:, 0, 0].isnull().all()
    assert result.scores[5].isnull().all()
    data[-1, -1, -1] = np.nan
    assert header(fit(data, n_components=2, solver=solver))["n_missing_cells"] == 1
    dropped = fit(data, n_components=2, solver=solver, missing="drop")
    assert_pca(dropped, np.delete(matrix(data), [5, 23], 0)[:, 1:])
    with pytest.raises(InputError, match=r"lat=60.1, lon=30.*2002-12-01"):
        fit(data, n_components=2, solver=solver, missing="error")
    data[-1, -1, -1] = np.inf
    with pytest.raises(InputError, match=r"lat=60.1, lon=30.*2002-12-01 is infinite"):
        fit(data, n_components=2, solver=solver)


def test_bounds_and_grid_mappings_are_not_data(tmp_path):
    data = grid().assign_attrs(grid_mapping="crs").to_dataset().assign(crs=0)
    data["edges"] = ("time", "nv"), np.stack([data.time, data.time], 1)
    data.time.attrs["bounds"] = "edges"
    result = fit_store(save(data, tmp_path / "in"), tmp_path / "out", model={"n_components": 2})
    assert_pca(result, data.sst)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attributes": {"scale_factor": "none"}}, "scale_factor = 'none' is not a number"),
        ({"dimension_names": ["time", "time"]}, "two dimensions of one name"),
    ],
)
@pytest.mark.filterwarnings("ignore:Duplicate dimension names")
def test_metadata_that_makes_no_sense(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fit(plain(tmp_path, planted(8, 8), 3, **options))


def test_a_group_inside_a_store(tmp_path):
    save(grid(), tmp_path / "in", group="ocean")
    assert_pca(fit(str(tmp_path / "in/ocean"), n_components=2), grid())
    with pytest.raises(InputError, match="ocean"):
        fit(str(tmp_path / "in"))


@formats
@pytest.mark.parametrize("query", ["", "?sig=a%2Bb%3D&v=1"])
def test_a_store_served_over_http(tmp_path, version, query):
    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            signed = parse_qs(urlsplit(self.path).query) == parse_qs(query[1:])
            return super().send_head() if signed else self.send_error(403)

    write(grid(), tmp_path, version, chunks=(6, 3, 4))
    handler = partial(Handler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            result = fit(f"http://127.0.0.1:{server.server_port}/in.zarr{query}", n_components=2)
        finally:
            server.shutdown()
    assert_pca(result, grid())
    np.testing.assert_array_equal(result.time, grid().time)


@pytest.mark.parametrize(
    ("code", "denied", "status"), [(401, "", 2), (403, "", 2), (403, "sst/c/", 1)]
)
def test_a_refusing_web_server_gives_one_message(command, tmp_path, code, denied, status):  # noqa: F811
    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            return self.send_error(code) if denied in self.path else super().send_head()

        def log_message(self, *arguments):
            pass

    write(grid(), tmp_path, 3, chunks=(6, 3, 4))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/in.zarr?token=hunter2"
        try:
            runs = [command("fit", "-q", x__store=url, output__store="out.zarr")]
            runs += [] if denied else [command("info", url)]
        finally:
            server.shutdown()
    for found, _, err in runs:
        assert (found, err.count("\n")) == (status, 1)
        assert str(code) in err
        assert "hunter2" not in err
        assert "damaged" not in err
    assert not (tmp_path / "out.zarr").exists()


@formats
@pytest.mark.filterwarnings("ignore:The data type")  # from writing the input
def test_labels_of_one_byte_are_not_joined_into_a_word(tmp_path, version):
    data = grid().assign_coords(lon=np.array(list("abcd"), "S1"))
    data.to_zarr(tmp_path / "in.zarr", zarr_format=version)
    result = fit(str(tmp_path / "in.zarr"), n_components=2)
    assert result.lon.values.tolist() == list("abcd")
    assert_pca(result, data)

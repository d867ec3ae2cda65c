"""Results as NetCDF, CSV, Parquet, workbooks and GeoTIFF, read back with other libraries."""

import csv
import json
import zipfile

import fitting
import netCDF4
import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray  # noqa: F401 (it adds the accessor `rio`)
import xarray as xr
from fitting import load, planted, save
from numpy.testing import assert_allclose, assert_array_equal

import latent_stream
from latent_stream import PCA, PLS, PLSDA, InputError, export
from latent_stream.cli import main
from latent_stream.errors import DamagedError
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.reconstruct import run_reconstruct
from latent_stream.storage.location import Location

LABELS = ["=1+1", "+x", "-5", "@SUM(A1)", "<r><t>x</t></r>", 'a,"b"\nç', "007", "https://a.b"]
READERS = {
    ".csv": pd.read_csv,
    ".parquet": pd.read_parquet,
    ".xlsx": lambda path: pd.read_excel(path, engine="calamine"),
}
suffixes = pytest.mark.parametrize("suffix", [".nc", *READERS])


def spectra(n=24):
    x = planted(n, 6)
    y = np.column_stack([x[:, 0] + x[:, 1], x[:, 2]])
    variables = {"nir": (("sample", "nm"), x), "lab": (("sample", "part"), y, {"units": "%"})}
    labels = {"sample": [f"S{i}" for i in range(n)], "nm": 900.0 + np.arange(6) / 2}
    return xr.Dataset(variables, labels | {"part": ["fat", "protein"]})


def field(calendar="standard"):
    time = xr.date_range("2001-01-16T12", periods=36, freq="30D", calendar=calendar)
    values = planted(36, 12).reshape(36, 3, 4)
    values[:, 0, 0] = np.nan
    lat = xr.Variable("lat", [-10.0, 0, 10], {"units": "degrees_north"})
    attrs = {"units": "K", "cell_measures": "area: areacello"}
    labels = {"time": time, "lat": lat, "lon": [0.0, 10, 20, 30], "depth": 5.0}
    return xr.DataArray(values, labels, ("time", "lat", "lon"), "sst", attrs)


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    """The path of a PLS model in Zarr, and that of its data."""
    folder = tmp_path_factory.mktemp("calibration")
    source = save(spectra(), folder / "in.zarr")
    PLS(2, variables="nir", y_variables="lab", folds=3).fit(source).save(folder / "model.zarr")
    return str(folder / "model.zarr"), source


def fit_to(source, output, **sections):
    job = {"x": {"store": str(source), **sections.pop("x", {})}, "output": {"store": str(output)}}
    return latent_stream.fit({"model": {"n_components": 2}} | job | sections)


def test_a_model_in_netcdf_is_the_model_in_zarr(tmp_path):
    source = save(field("360_day"), tmp_path / "in.zarr")
    x = {"preprocess": [{"step": "climatology"}, {"step": "detrend"}], "area_weights": "coslat"}
    for suffix in (".zarr", ".nc"):
        model, scores, rebuilt = (str(tmp_path / (name + suffix)) for name in "msr")
        fit_to(source, model, x=x)
        run_apply(model, source, scores)
        run_reconstruct(model, rebuilt)
    for name in "msr":
        expected = load(tmp_path / f"{name}.zarr")
        xr.testing.assert_allclose(xr.load_dataset(tmp_path / f"{name}.nc"), expected)
    assert_allclose(latent_stream.load(model).transform(source), load(tmp_path / "s.zarr").scores)
    assert not main(["report", model, "-o", str(tmp_path / "report.html")])
    with netCDF4.Dataset(model) as file:
        assert file.Conventions == "CF-1.10"
        assert json.loads(file.latent_stream)["method"] == "pca"
        assert all("long_name" in variable.ncattrs() for variable in file.variables.values())
        assert file["patterns"].units == "K"
        assert file["time"].units.startswith("hours since")
        assert "_FillValue" not in file["lat"].ncattrs()
    with netCDF4.Dataset(rebuilt) as file:
        assert "cell_measures" not in file["sst"].ncattrs()


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_bounds_follow_their_selected_cells(tmp_path, calendar):
    data = field(calendar).to_dataset()
    data["period"] = ("time", "nv"), np.stack([data.time.dt.floor("D"), data.time.dt.ceil("D")], 1)
    data["edges"] = ("nv", "lon"), data.lon.values + np.array([[-5], [5]])
    data.time.attrs["bounds"], data.lon.attrs["bounds"] = "period", "edges"
    data.time.encoding["units"] = "hours since 2001-01-01"
    data.to_netcdf(source := tmp_path / "in.nc")
    fit_to(source, model := str(tmp_path / "model.zarr"), x={"select": {"lon": [10, 30]}})
    export(model, tmp_path / "model.nc")
    run_reconstruct(str(tmp_path / "model.nc"), str(tmp_path / "rebuilt.nc"))
    for name in ("model.nc", "rebuilt.nc"):
        result = xr.load_dataset(tmp_path / name)
        assert_array_equal(result[result.lon.bounds], [[5, 15], [25, 35]])
        assert_array_equal(result[result.time.bounds], data.period)
    assert "time" not in latent_stream.load(model, scores=False).result_.dims


def test_bounds_move_with_longitudes_that_cross_the_seam(tmp_path):
    data = field().assign_coords(lon=[0.0, 90, 180, 270]).to_dataset()
    data["edges"] = ("lon", "nv"), data.lon.values[:, None] + [-45, 45]
    data.lon.attrs["bounds"] = "edges"
    export(PCA(2, select={"lon": {"from": -90, "to": 90}}).fit(data), tmp_path / "model.nc")
    result = xr.load_dataset(tmp_path / "model.nc")
    assert_array_equal(result.lon_bnds, [[-135, -45], [-45, 45], [45, 135]])


def test_a_refit_follows_the_model_in_a_netcdf_file(tmp_path):
    source, model = save(field(), tmp_path / "in.zarr"), tmp_path / "model.nc"
    first = fit_to(source, model)
    assert fitting.header(fit_to(source, model))["run_id"] == fitting.header(first)["run_id"]
    assert "component_drift" in fit_to(source, model, x={"select": {"time": {"to": "2003"}}})


def test_labels_of_every_type_come_back_from_netcdf(tmp_path):
    times = np.datetime64("2020-01-01", "ns") + np.arange(8).astype("m8[ns]")
    labels = {"sample": LABELS, "big": 2**62 + np.arange(8), "lag": np.arange(8).astype("m8[h]")}
    labels |= {"when": np.where(np.arange(8) == 3, np.datetime64("NaT", "ns"), times)}
    x = fitting.labelled(planted(8, 5)).assign_coords({k: ("sample", v) for k, v in labels.items()})
    model = PLSDA(2).fit(x, np.array(["ash", "élm"] * 4))
    export(model, tmp_path / "model.nc")
    loaded = latent_stream.load(tmp_path / "model.nc")
    xr.testing.assert_equal(loaded.result_, model.result_)
    assert_array_equal(loaded.predict(x), model.predict(x))


def test_a_damaged_or_foreign_file_is_no_model(tmp_path, calibration):
    export(calibration[0], path := tmp_path / "model.nc")
    with netCDF4.Dataset(path, "a") as file:
        file["loadings"][0, 0] = 7
    with pytest.raises(DamagedError, match="loadings"):
        latent_stream.load(path)
    spectra().to_netcdf(tmp_path / "data.nc")
    export(calibration[0], tmp_path / "model.csv")
    (tmp_path / "short.nc").write_bytes(path.read_bytes()[:5000])
    for name in ("data.nc", "model.csv", "short.nc"):
        with pytest.raises(InputError, match="not a latent-stream result"):
            latent_stream.load(tmp_path / name)


@pytest.mark.parametrize("suffix", READERS)
def test_tables_have_a_row_for_each_sample_or_feature(tmp_path, calibration, suffix):
    (model, source), path = calibration, str(tmp_path / f"out{suffix}")
    expected = load(model)
    assert not main(["apply", model, source, path])
    table = READERS[suffix](path)
    assert list(table)[:4] == [
        "sample",
        "predictions_fat",
        "predictions_protein",
        "prediction_lower_fat",
    ]
    assert_array_equal(table["sample"], expected["sample"])
    assert_allclose(table[["predictions_fat", "predictions_protein"]], expected.predictions)
    assert_allclose(table[["scores_1", "scores_2"]], expected.scores)

    assert not main(["export", model, path, "--table", "features"])
    table = READERS[suffix](path)
    assert_array_equal(table["nm"], expected.nm)
    assert_allclose(table["coefficients_protein"], expected.coefficients.sel(part="protein"))

    assert not main(["reconstruct", model, path])
    table = READERS[suffix](path)
    assert list(table) == ["sample", "900", "900.5", "901", "901.5", "902", "902.5"]
    assert_allclose(table.iloc[:, 1:], expected.scores @ expected.loadings + expected.x_mean)


def test_a_fit_writes_a_table_and_still_returns_its_result(tmp_path, calibration):
    result = fit_to(calibration[1], tmp_path / "out.csv", x={"variables": "nir"})
    assert_allclose(pd.read_csv(tmp_path / "out.csv")["q"], result.q)


def test_a_workbook_has_a_sheet_for_each_table(tmp_path, calibration):
    export(calibration[0], tmp_path / "model.xlsx")
    sheets = pd.read_excel(tmp_path / "model.xlsx", None, engine="calamine", index_col=0)
    expected = load(calibration[0])
    assert list(sheets) == ["samples", "features", "errors", "responses", "components", "about"]
    assert_allclose(sheets["errors"]["rmsecv_fat"], expected.rmsecv.sel(part="fat"))
    assert_allclose(sheets["responses"]["intercept"], expected.intercept)
    assert sheets["about"].loc["q_limit", "value"] == pytest.approx(float(expected.q_limit))
    assert sheets["about"].loc["predictions", "units"] == "%"


@pytest.mark.parametrize("suffix", READERS)
def test_a_field_has_a_row_for_each_cell(tmp_path, suffix):
    PCA(2).fit(field()).save(model := str(tmp_path / "model.nc"))
    for name in ("field.zarr", f"field{suffix}"):
        run_reconstruct(model, str(tmp_path / name))
    expected = load(tmp_path / "field.zarr").sst.to_series()
    table = READERS[suffix](tmp_path / f"field{suffix}")
    assert list(table) == ["time", "lat", "lon", "sst"]
    assert_array_equal(pd.to_datetime(table["time"]), expected.index.get_level_values("time"))
    assert_allclose(table["sst"], expected)


def test_variables_on_different_grids_get_a_table_each(tmp_path):
    data = field().to_dataset().assign(zonal=field().isel(lon=1, drop=True))
    data["index"] = data.zonal.isel(lat=1, drop=True)
    model = PCA(2, variables=["zonal", "sst", "index"]).fit(data)
    export(model, tmp_path / "model.xlsx")
    sheets = pd.read_excel(tmp_path / "model.xlsx", None, engine="calamine")
    assert_allclose(sheets["features_zonal"]["x_mean_zonal"], data.zonal.mean("time"))
    assert_allclose(sheets["features_sst"]["x_mean_sst"], data.sst.mean("time").values.ravel())
    assert_allclose(sheets["components"]["loadings_index"], model.result_.loadings_index)
    with pytest.raises(InputError, match="features_sst, features_zonal"):
        export(model, tmp_path / "model.csv", table="features")


def test_labels_stay_text(tmp_path):
    labels = {"sample": LABELS, "feature": ["=A1", "b", "c"]}
    PCA(1).fit(fitting.labelled(planted(8, 3)).assign_coords(labels)).save(tmp_path / "m.zarr")
    for suffix in (".csv", ".xlsx"):
        run_reconstruct(str(tmp_path / "m.zarr"), str(tmp_path / f"out{suffix}"))
    with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["sample", "'=A1", "b", "c"]
    assert [row[0] for row in rows] == ["'=1+1", "'+x", "-5", "'@SUM(A1)", *LABELS[4:]]
    sheet = pd.read_excel(tmp_path / "out.xlsx", engine="calamine", dtype=object)
    assert (sheet["sample"].tolist(), list(sheet)[1]) == (LABELS, "=A1")
    with zipfile.ZipFile(tmp_path / "out.xlsx") as book:
        assert b"<f>" not in book.read("xl/worksheets/sheet1.xml")


@pytest.mark.parametrize("suffix", [".nc", ".csv", ".parquet"])
def test_a_result_of_many_blocks(tmp_path, suffix):
    x = xr.DataArray(planted(150_000, 3).reshape(3, 50_000, 3), dims=("a", "b", "feature"))
    result = PCA(2, sample_dims=["a", "b"]).fit(x).result_
    export(result[["scores", "q_top_features"]], path := tmp_path / f"out{suffix}")
    if suffix == ".nc":
        assert_array_equal(xr.load_dataset(path).scores, result.scores)
        return
    table = READERS[suffix](path)
    assert_array_equal(table["a"] * 50_000 + table["b"], np.arange(150_000))
    assert_allclose(table[["scores_1", "scores_2"]], result.scores.values.reshape(-1, 2))
    top = result.q_top_features.values[..., 0].ravel()
    assert_array_equal(table["q_top_features_1"] == "x[feature=2]", top == 2)


def test_too_large_for_a_workbook(tmp_path, capsys):
    tall = save(np.zeros((2**20, 1), "i1"), tmp_path / "tall.zarr")
    assert main(["fit", f"--set=x.store={tall}", f"--set=output.store={tmp_path}/out.xlsx"]) == 2
    assert "1,048,576 rows" in capsys.readouterr().err  # and not that the data is constant
    PCA(1).fit(planted(4, 2**14)).save(tmp_path / "wide.zarr")
    with pytest.raises(InputError, match=r"16,385 columns.*\.csv, \.parquet or \.nc"):
        run_reconstruct(str(tmp_path / "wide.zarr"), str(tmp_path / "out.xlsx"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["tall.zarr", "wide.zarr"]


@suffixes
def test_a_file_is_replaced_but_not_what_is_somebody_elses(tmp_path, calibration, suffix):
    (model, source), path = calibration, tmp_path / f"out{suffix}"
    run_apply(model, source, str(path))
    path.chmod(0o600)
    run_apply(model, save(spectra().isel(sample=[3, 4]), tmp_path / "few.zarr"), str(path))
    assert len(READERS.get(suffix, xr.load_dataset)(path)["q"]) == 2
    assert path.stat().st_mode & 0o777 == 0o600

    (folder := tmp_path / f"folder{suffix}").mkdir()
    with pytest.raises(InputError, match="is a folder"):
        export(model, folder)
    if suffix != ".csv":
        path.write_bytes(b"somebody's data")
        with pytest.raises(InputError, match="did not write"):
            export(model, path)
        assert path.read_bytes() == b"somebody's data"


def test_inputs_and_models_are_never_replaced(tmp_path):
    field().to_netcdf(source := tmp_path / "in_1.nc")
    model = str(tmp_path / "model.nc")
    fit_to(source, model)
    attempts = [
        lambda: fit_to(source, source),
        lambda: fit_to(tmp_path / "in_*.nc", tmp_path / "in_2.nc"),
        lambda: export(model, model),
        lambda: export(model, source),
        lambda: run_reconstruct(model, model),
    ]
    for attempt in attempts:
        with pytest.raises(InputError, match="the input"):
            attempt()
    export(model, copy := str(tmp_path / "copy.nc"))
    with pytest.raises(InputError, match="holds model output"):
        run_reconstruct(model, copy)
    with pytest.raises(InputError, match=r"names no format.*\.parquet"):
        export(model, tmp_path / "model.txt")


def test_no_zarr_folder_gets_the_name_of_a_file(tmp_path, calibration, capsys):
    for name in ("scores.xls", "scores.csv.gz"):
        with pytest.raises(InputError, match=r"No result is written as.*\.xlsx"):
            run_apply(*calibration, str(tmp_path / name))
    field().to_netcdf(source := tmp_path / "in.nc")
    assert main(["import", str(source), "-o", str(tmp_path / "out.nc")]) == 2
    assert "is a Zarr store" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_a_failed_export_leaves_the_earlier_file(tmp_path):
    x = fitting.labelled(planted(4, 3))
    export(PCA(1).fit(x), path := tmp_path / "model.xlsx")
    before = path.read_bytes()
    with pytest.raises(InputError, match="40,000 characters"):
        export(PCA(1).fit(x.assign_coords(sample=[*"abc", "d" * 40_000])), path)
    with pytest.raises(InputError, match="cannot hold the name '#'"):
        export(PCA(1).fit(x.rename(feature="#")), tmp_path / "model.nc")
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_files_on_s3(s3_url, calibration):
    model, source = f"{s3_url}/model.nc", calibration[1]
    for _ in range(2):
        export(calibration[0], model)
        run_apply(model, source, f"{s3_url}/scores.parquet")
    assert {key for key, _ in Location(s3_url).files()} == {"model.nc", "scores.parquet"}
    table = pd.read_parquet(f"{s3_url}/scores.parquet")
    assert_allclose(table["q"], load(calibration[0]).q)


def image():
    values = planted(48, 5).T.reshape(5, 6, 8)
    values[:, 2, 3] = np.nan
    labels = {"y": 5_000_000 - 30.0 * np.arange(6), "x": 400_000 + 30.0 * np.arange(8)}
    return xr.DataArray(values, labels, ("band", "y", "x"), "image").rio.write_crs(32633)


@pytest.mark.parametrize(("dims", "name"), [(["y", "x"], "scores"), (["band"], "loadings")])
def test_maps_as_geotiff(tmp_path, dims, name):
    model = PCA(2, sample_dims=dims, select={"x": {"from": 400_060}}).fit(image())
    for _ in range(2):
        export(model, tmp_path / "maps.tif")
    with rasterio.open(tmp_path / "maps.tif") as file:
        assert file.crs.to_epsg() == 32633
        assert file.xy(1, 1) == (400_090, 4_999_970)
        band = file.read(file.descriptions.index(f"{name}_2") + 1)
    assert_array_equal(band, model.result_[name].sel(component=2))
    export(model, tmp_path / "maps.nc")
    maps = xr.load_dataset(tmp_path / "maps.nc", decode_coords="all")
    assert maps[name].encoding["grid_mapping"] == "spatial_ref"
    assert (maps.x.standard_name, maps.x.units) == ("projection_x_coordinate", "m")
    assert "standard_name" not in model.result_.x.attrs


def test_a_model_of_a_geographic_image_goes_through_netcdf(tmp_path):
    data = image().assign_coords(y=50 - np.arange(6.0), x=np.arange(8.0) - 4)
    data.rio.write_crs(4326).rio.to_raster(source := str(tmp_path / "in.tif"))
    result = fit_to(source, model := str(tmp_path / "model.nc"), x={"sample_dims": ["y", "x"]})
    assert result.y.units == "degrees_north"
    run_apply(model, source, str(tmp_path / "scores.tif"))
    with rasterio.open(tmp_path / "scores.tif") as file, rasterio.open(source) as given:
        assert (file.crs, file.transform) == (given.crs, given.transform)
        assert_allclose(file.read(file.descriptions.index("q") + 1), result.q)


def test_a_map_of_classes_and_what_is_no_map(tmp_path, calibration):
    data = image()
    classes = xr.where(data.isel(band=0, drop=True) > data[0].median(), "wood", "field")
    model = PLSDA(2, sample_dims=["y", "x"]).fit(data, classes)
    export(model, tmp_path / "classes.tif")
    with rasterio.open(tmp_path / "classes.tif") as file:
        legend = {float(key[6:]): name for key, name in file.tags(1).items()}
        names = [legend.get(number, "") for number in file.read(1).ravel()]
    assert_array_equal(names, model.result_.predicted_class.values.ravel())
    with pytest.raises(InputError, match="not evenly spaced"):
        export(PCA(1, sample_dims="band").fit(data.isel(x=[0, 1, 5])), tmp_path / "maps.tif")
    with pytest.raises(InputError, match="georeferenced"):
        export(calibration[0], tmp_path / "maps.tif")

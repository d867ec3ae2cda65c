"""The fill job from and to files: what was observed is kept, and the output is an input again."""

import numpy as np
import pandas as pd
import pytest
import rioxarray  # noqa: F401 (it adds the accessor `rio`)
import xarray as xr
from fitting import planted
from numpy.testing import assert_allclose, assert_array_equal

import latent_stream
from latent_stream.cli import main
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.fill import run_fill

ANALYTES = ["pH", "Ca", "Mg", "Na", "K", "Cl"]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def gappy(n, p):
    hidden = np.random.default_rng(0).random((n, p)) < 0.1
    return np.where(hidden, np.nan, planted(n, p))


def fit(source, output="model.nc", **x):
    job = {"x": {"store": source, **x}, "model": {"n_components": 2}, "output": {"store": output}}
    return latent_stream.fit(job)


def field():
    return xr.Dataset({"sst": (("sample", "row", "column"), 280 + gappy(40, 12).reshape(40, 3, 4))})


def save_image(bands, path, crs=32633):
    labels = {"y": 5_000_000 - 30.0 * np.arange(6), "x": 400_000 + 30.0 * np.arange(8)}
    image = xr.DataArray(bands.reshape(-1, 6, 8), labels, ("band", "y", "x"))
    image.rio.write_crs(crs).rio.to_raster(path)


def lab_table():
    table = pd.DataFrame(gappy(40, 6).round(3), [f"S{i}" for i in range(40)], ANALYTES)
    return table.rename_axis("id")


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_packed_values_stay_as_xarray_reads_them(kind):
    packing = {"dtype": "i2", "scale_factor": kind(0.01), "add_offset": kind(280), "_FillValue": -1}
    field().to_netcdf("in.nc", encoding={"sst": packing})
    fit("in.nc")
    run_fill("model.nc", "in.nc", "filled.nc")
    given, filled = xr.load_dataset("in.nc").sst, xr.load_dataset("filled.nc").sst
    assert filled.dtype == given.dtype
    assert_array_equal(filled.where(given.notnull()), given)
    assert filled.notnull().all()


def test_a_mask_takes_no_observed_value_away():
    data = field().assign(ocean=(("row", "column"), np.arange(12).reshape(3, 4) % 5 > 0))
    data.to_netcdf("in.nc")
    fit("in.nc", mask="ocean")
    run_fill("model.nc", "in.nc", "filled.nc")
    filled = xr.load_dataset("filled.nc").sst
    assert_array_equal(filled.where(data.sst.notnull()), data.sst)
    assert_array_equal(filled.notnull(), data.sst.notnull() | data.ocean)


def test_a_filled_field_is_fitted_without_naming_it():
    field().to_netcdf("in.nc")
    fit("in.nc")
    run_fill("model.nc", "in.nc", "filled.nc")
    assert_allclose(
        fit("filled.nc", "second.nc").x_mean, xr.load_dataset("filled.nc").sst.mean("sample")
    )


def test_a_file_of_one_time_is_filled_as_that_time_of_the_series():
    data = field().rename(sample="time").assign_coords(time=pd.date_range("2001", periods=40))
    data.to_netcdf("in.nc")
    data.isel(time=7).to_netcdf("day.nc")
    fit("in.nc")
    run_fill("model.nc", "in.nc", "all.nc")
    run_fill("model.nc", "day.nc", "one.nc")
    xr.testing.assert_allclose(xr.load_dataset("one.nc"), xr.load_dataset("all.nc").isel(time=[7]))


def test_a_filled_table_keeps_its_headings():
    (table := lab_table()).to_csv("in.csv")
    fit("in.csv")
    run_fill("model.nc", "in.csv", "filled.csv")
    filled = pd.read_csv("filled.csv", index_col=0)
    assert list(filled) == ANALYTES + [f"{name}_error" for name in ANALYTES]
    assert_array_equal(filled[ANALYTES].where(table.notna()), table)
    run_apply("model.nc", "filled.csv", "scores.csv")
    assert list(pd.read_csv("scores.csv")["sample"]) == list(table.index)


@pytest.mark.parametrize(("names", "suffix"), [(ANALYTES, "xlsx"), (range(900, 906), "csv")])
def test_a_filled_table_is_fitted_without_its_errors(names, suffix):
    lab_table().set_axis(names, axis=1).to_csv("in.csv")
    fit("in.csv")
    run_fill("model.nc", "in.csv", f"filled.{suffix}")
    assert list(fit(f"filled.{suffix}", "second.nc").feature.values) == list(names)


def test_tables_number_unlabelled_cells_as_the_input_did():
    data = xr.Dataset({"x": (("sample", "tag"), gappy(40, 6))})
    data.to_netcdf("in.nc")
    model = fit("in.nc", exclude={"tag": [2], "sample": [0]})
    run_fill("model.nc", "in.nc", "filled.csv")
    observed = data.x[:, 3].notnull().values
    assert_allclose(pd.read_csv("filled.csv")["x_3"][observed], data.x[observed, 3])
    latent_stream.export(model, "samples.csv")
    assert list(pd.read_csv("samples.csv")["sample"]) == list(range(1, 40))


def test_a_filled_image_keeps_the_numbers_of_its_bands():
    save_image(gappy(48, 6).T, "in.tif")
    fit("in.tif", exclude={"band": [2]})
    run_fill("model.nc", "in.tif", "filled.tif")
    run_fill("model.nc", "in.tif", "filled.nc")
    from_tiff, from_netcdf = (
        fit(f"filled.{s}", f"{s}.nc", sample_dims=["y", "x"]) for s in ("tif", "nc")
    )
    assert list(from_tiff.band.values) == [1, 3, 4, 5, 6]
    assert_allclose(from_tiff.x_mean, from_netcdf.x_mean)


def test_other_features_are_not_blamed_on_the_responses(capsys):
    lab_table().to_csv("in.csv")
    fit("in.csv")
    other = xr.DataArray(gappy(4, 2), {"feature": ["Fe", "Zn"]}, ("sample", "feature"), "x")
    other.to_netcdf("other.nc")
    assert main(["apply", "model.nc", "other.nc", "scores.csv"]) == 2
    assert "Y has no value" not in capsys.readouterr().err


def test_one_new_scene_is_filled_by_a_model_of_many():
    save_image(scenes := gappy(20, 48), "in.tif")
    save_image(scenes[3], "scene.tif")
    fit("in.tif", sample_dims=["band"])
    run_fill("model.nc", "in.tif", "all.nc")
    run_fill("model.nc", "scene.tif", "one.nc")
    assert_allclose(xr.load_dataset("one.nc").band_data, xr.load_dataset("all.nc").band_data[[3]])


def test_the_same_labels_in_another_utm_zone_are_not_paired():
    save_image(scenes := gappy(20, 48), "in.tif")
    save_image(scenes, "west.tif", 32632)
    save_image(np.arange(48.0) % 2, "map.tif", 32632)
    fit("in.tif", sample_dims=["band"])
    regression = {"x.store": "in.tif", "y.store": "map.tif", "model.method": "pls"}
    attempts = [
        lambda: run_fill("model.nc", "west.tif", "filled.nc"),
        lambda: fit("in.tif", mask={"store": "map.tif", "variable": "band_data"}),
        lambda: latent_stream.fit(None, regression | {"output.store": "pls.nc"}),
    ]
    for attempt in attempts:
        with pytest.raises(latent_stream.InputError, match=r"meridian is 9\.0, not 15\.0"):
            attempt()


@pytest.mark.parametrize("command", ["apply", "fill"])
def test_the_last_input_is_not_taken_for_a_forgotten_output(command, capsys):
    lab_table()[:20].to_csv("a.csv")
    lab_table()[20:].to_csv("b.csv")
    fit("a.csv")
    assert main([command, "model.nc", "a.csv", "b.csv"]) == 2
    assert "looks like one more input" in capsys.readouterr().err
    assert_array_equal(pd.read_csv("b.csv", index_col=0), lab_table()[20:])
    for _ in range(2):
        assert main([command, "model.nc", "a.csv", "b.csv", "out.csv"]) == 0

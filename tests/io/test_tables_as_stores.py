"""A table serves wherever a store does, and gives what its numbers give in NumPy."""

import gc
import os
import sys
import tempfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xarray as xr
from measured_jobs import Job, run
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cross_decomposition import PLSRegression

import latent_stream
from latent_stream.cli import main
from latent_stream.errors import InputError
from latent_stream.importing.files import import_files

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(30, 12)).round(4)
Y = (X @ RANDOM.normal(size=(12, 2)) + RANDOM.normal(size=(30, 2))).round(3)
IDS = pd.Index([f"S{n}" for n in range(30)], name="Sample ID")
SPECTRA = pd.DataFrame(X, IDS, np.arange(900, 924, 2).astype(str))
LAB = pd.DataFrame(Y, IDS, ["protein", "Fat %"]).sample(frac=1, random_state=0)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def expected(y=Y[:, 0], rows=slice(None), x=X):
    return PLSRegression(3, scale=False, tol=1e-20, max_iter=5000).fit(x[rows], y[rows]).predict(x)


def fit(x, method="pls", **settings):
    settings = {key.replace("_", ".", 1): value for key, value in settings.items()}
    job = {"x.store": x, "model.method": method, "model.n_components": 3}
    return latent_stream.fit(None, job | {"output.store": "model.zarr"} | settings)


def applied(*arguments):
    assert main(["apply", "model.zarr", arguments[0], "log.zarr", *arguments[1:]]) == 0
    return xr.open_zarr("log.zarr").load()


def save(table, file):
    getattr(table, {"csv": "to_csv", "parquet": "to_parquet", "xlsx": "to_excel"}[file[2:]])(file)
    return file


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_spectra_and_shuffled_lab_values_pair_by_id(suffix):
    lab = save(LAB.assign(lead="<0.5", analysed="2024-03-01"), f"y.{suffix}")
    result = fit(save(SPECTRA[:20], f"x.{suffix}"), y_store=lab, y_variables="protein")
    assert_array_equal(result.feature, np.arange(900, 924, 2))
    log = applied(save(SPECTRA[20:].iloc[:, ::-1], f"n.{suffix}"), "--y", lab)
    assert log["sample"].values.tolist() == list(IDS[20:])
    assert_allclose(log.predictions, expected(rows=slice(20))[20:], rtol=1e-6)
    assert_allclose(log.observed, Y[20:, 0], rtol=1e-6)


@pytest.mark.parametrize("x", ["x.csv", "x.zarr"])
@pytest.mark.parametrize("y", ["y.csv", "y.zarr"])
def test_ids_pair_tables_that_were_imported_with_no_index(x, y):
    import_files(save(SPECTRA, "x.csv"), "x.zarr")
    import_files(save(LAB, "y.csv"), "y.zarr", y="protein")
    assert_allclose(fit(x, y_store=y, y_variables="protein").predictions, expected(), rtol=1e-6)


def test_from_a_workbook_to_a_file_of_predictions():
    with pd.ExcelWriter("book.xlsx") as book:
        SPECTRA.to_excel(book, sheet_name="Spectra")
        LAB[["protein"]].drop(IDS[20:]).to_excel(book, sheet_name="Lab values")
    with pytest.raises(InputError, match=r"several sheets.*book\.xlsx#"):
        fit("book.xlsx", "pca")
    fit("book.xlsx#Spectra", y_store="book.xlsx#Lab values")
    assert main(["apply", "model.zarr", "book.xlsx#Spectra", "book.xlsx"]) == 2
    assert openpyxl.load_workbook("book.xlsx").sheetnames == ["Spectra", "Lab values"]
    assert main(["apply", "model.zarr", "book.xlsx#Spectra", "predictions.csv"]) == 0
    found = pd.read_csv("predictions.csv", index_col="sample").predictions
    assert_allclose(found[IDS], expected(rows=slice(20)), rtol=1e-6)


def test_the_job_gives_the_columns_their_roles():
    weights = np.r_[np.ones(20), np.zeros(10)]
    table = SPECTRA.add_prefix("tag").join(LAB[["Fat %"]]).assign(w=weights, day=np.arange(30) % 3)
    roles = {"y_variables": "Fat %", "x_sample_weights": "w", "validation_folds": {"by": "day"}}
    result = fit(save(table, "x.csv"), **roles)
    assert result.sizes["feature"] == 12
    assert_allclose(result.predictions, expected(Y[:, 1], slice(20)), rtol=1e-6)
    assert_allclose(applied("x.csv", "--y", "x.csv").observed, Y[:, 1], rtol=1e-6)


def test_new_data_has_the_columns_of_the_model_in_any_spelling():
    table = pd.DataFrame(X[:, :3], columns=["flow", "temp", "run time"])
    table.to_csv("x.csv", index=False)
    scores = fit("x.csv", "pca").scores
    new = table.rename(columns=str.upper).assign(lead=["<0.5", "1"] * 15)
    new.iloc[:, ::-1].to_csv("n.csv", index=False, sep=";", decimal=",")
    assert_allclose(applied("n.csv").scores, scores, atol=1e-6)


def test_settings_name_columns_as_the_table_does():
    table = SPECTRA.assign(**{"fat g/kg": Y[:, 0], "scanned": "01/02/2024"})
    exclude = {"Sample ID": list(IDS[20:])}
    result = fit(save(table, "x.csv"), y_variables="fat g/kg", x_exclude=exclude)
    assert_allclose(result.predictions, expected(rows=slice(20))[:20], rtol=1e-6)
    assert_allclose(applied("x.csv", "--y", "x.csv").observed, Y[:, 0], rtol=1e-6)


@pytest.mark.parametrize("choice", [{"y_select": {"lab": "A"}}, {"y_mask": "checked"}])
def test_the_responses_are_chosen_by_another_of_their_columns(choice):
    is_kept = LAB.index.isin(IDS[:20])
    lab = LAB.assign(lab=np.where(is_kept, "A", "B"), checked=is_kept.astype(int))
    y = {"y_store": save(lab, "y.csv"), "y_variables": "protein"}
    result = fit(save(SPECTRA, "x.csv"), **y, **choice)
    assert_allclose(result.predictions[:20], expected(rows=slice(20))[:20], rtol=1e-6)


def test_a_table_without_the_columns_of_the_model(capsys):
    fit(save(SPECTRA, "x.csv"), "pca")
    assert main(["apply", "model.zarr", save(LAB.assign(lab="A"), "y.csv"), "log.zarr"]) == 2
    assert "from feature=900.0 to feature=922.0" in capsys.readouterr().err


def test_a_table_is_the_mask_of_another():
    save(pd.DataFrame({"good": np.arange(30) < 20}, IDS).astype(int)[::-1], "m.csv")
    mask = {"store": "m.csv", "variable": "good"}
    result = fit(save(SPECTRA, "x.csv"), y_store=save(LAB[["protein"]], "y.csv"), x_mask=mask)
    assert_allclose(result.predictions[:20], expected(rows=slice(20))[:20], rtol=1e-6)


def test_several_responses_and_named_predictors():
    result = fit(save(SPECTRA, "x.csv"), y_store=save(LAB, "y.csv"))
    assert result.response.values.tolist() == ["protein", "Fat %"]
    assert_allclose(applied("x.csv", "--y", "y.csv").predictions, expected(Y), rtol=1e-5)
    save(SPECTRA.set_axis([*"abcdefghijkl"], axis=1).join(LAB), "x.csv")
    result = fit("x.csv", x_variables=[*"abcd"], y_variables="protein")
    assert_allclose(result.predictions, expected(x=X[:, :4]), rtol=1e-6)
    with pytest.raises(InputError, match=r"no column 'protien'.*'protein'"):
        fit("x.csv", y_variables="protien")


def test_estimators_take_tables():
    x, y = save(SPECTRA, "x.csv"), save(LAB[["protein"]], "y.parquet")
    model = latent_stream.PLS(3).fit(x, y)
    lazy = model.predict(x)
    model.predict(x)  # which must leave the first copy alone
    gc.collect()
    assert_allclose(lazy.copy(deep=True), expected(), rtol=1e-6)
    assert model.score(x, y) == pytest.approx(1 - np.var(expected() - Y[:, 0]) / np.var(Y[:, 0]))
    classes = pd.DataFrame({"origin": np.where(X[:, 0] > 0, "north", "south")}, IDS)
    model = latent_stream.PLSDA(3).fit(x, save(classes[::-1], "c.csv"))
    assert model.score(x, "c.csv") == np.mean(model.predict(X) == classes.origin) > 0.8


def test_a_model_of_a_store_applies_to_a_table():
    coords = {"specimen": IDS.to_numpy(), "wavelength": np.arange(900, 924, 2)}
    data = {"nir": (("specimen", "wavelength"), X), "protein": ("specimen", Y[:, 0])}
    xr.Dataset(data, coords).to_netcdf("x.nc")
    fit("x.nc", x_sample_dims="specimen", x_variables="nir", y_variables="protein")
    save(LAB[:0], "y.csv")
    assert applied(save(SPECTRA, "n.csv"), "--y", "y.csv").observed.isnull().all()
    log = applied("n.csv", "--y", save(LAB, "y.csv"))
    assert_allclose(log.predictions, expected(), rtol=1e-6)
    assert_allclose(log.observed.sel(specimen=IDS.to_numpy()), Y[:, 0], rtol=1e-6)


@pytest.mark.parametrize("store", ["index.txt", "index.zarr"])
def test_a_climate_index_is_the_response_of_a_field(store):
    months = pd.date_range("2000-01", periods=30, freq="MS")
    field = xr.Dataset({"sst": (("time", "cell"), X)}, {"time": months + pd.Timedelta("14D")})
    field[{"time": slice(2, None)}].to_netcdf("x.nc")
    lines = [f"{t:%Y %m} {a} 0.5 {b} 0.5\n" for t, (a, b) in zip(months, Y, strict=True)]
    with open("index.txt", "w") as file:
        file.writelines(["YR MON NINO3 ANOM NINO4 ANOM\n", *lines])
    import_files("index.txt", "index.zarr", y="NINO3", drop="ANOM")
    result = fit("x.nc", y_store=store, y_variables="NINO3", y_match="month")
    assert_allclose(result.predictions, expected(rows=slice(2, None))[2:], rtol=1e-6)


def test_a_refit_follows_the_file_and_leaves_no_copy(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    (folder / "latent-stream-table-of-a-killed-run" / "store").mkdir(parents=True)
    runs = []
    for rows in (20, None, 30):
        if rows:
            save(SPECTRA[:rows], "x.csv")
        runs.append(fit("x*.csv", "pca").attrs["latent_stream"])
    assert runs[0]["run_id"] == runs[1]["run_id"]
    assert [header["n_samples"] for header in runs] == [20, 20, 30]
    gc.collect()
    assert not os.listdir(folder)


def test_a_doubt_says_where_the_option_goes():
    with pytest.raises(InputError, match=r"--transpose.*latent-stream import"):
        fit(save(SPECTRA.T.rename_axis("nm"), "x.csv"), "pca")


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
def test_tables_stay_inside_the_budget(tmp_path):
    header, rows = pd.DataFrame(np.tile(X, 25)).add_prefix("c").to_csv(index=False).split("\n", 1)
    (tmp_path / "x.csv").write_text(f"{header}\n{rows * 1000}")  # 72 MB as float64
    config = {"x.store": str(tmp_path / "x.csv"), "model.n_components": 2, "compute.threads": 1}
    found = run(Job(30_000, 300), config, 340)
    assert found.needed is None
    assert found.peak <= 340
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["CA1000000"] = 1
    book.save("x.xlsx")
    with pytest.raises(InputError, match="stray cells"):
        fit("x.xlsx", "pca", compute_memory="2GiB")

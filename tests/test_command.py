"""The config, and the command's output and exit status."""

import datetime
import json
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import header, load, planted, save
from grids import assert_pca, command, grid, least_squares, series  # noqa: F401

from latent_stream.config_file import load_config, public_values

JOB = {"x__store": "in.zarr", "x__variables": "sst", "output__store": "out.zarr"}
PLS = {"model__method": "pls", "y__variables": "soi"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    x = grid()
    data = xr.merge([x, series(x)]).assign(name=("time", list("ab" * 12)), empty=x * np.nan)
    return save(data.assign(flat=x * 0), tmp_path_factory.mktemp("source") / "in.zarr")


@pytest.fixture
def run(command, source, tmp_path):  # noqa: F811
    (tmp_path / "in.zarr").symlink_to(source)
    return command


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model.n_components=5", 5),
        ("model.n_components = 0.9", 0.9),
        ("x.scale=std", "std"),
        ('x.scale="std"', "std"),
        ("x.variables=u", ["u"]),
        ("x.variables=[u, v]", ["u", "v"]),
        ('x.variables=["u,v", "w"]', ["u,v", "w"]),
        ("x.variables=500", ["500"]),
        ("x.variables=[500, 850]", ["500", "850"]),
        ("x.sample_weights=nan", "nan"),
        ("x.select={lat={from=-5,to=5}}", {"lat": {"from": -5, "to": 5}}),
        ("x.select.time.from=2001-03", {"time": {"from": "2001-03"}}),
        ("x.select.time=2001-03-04", {"time": datetime.date(2001, 3, 4)}),
        ("x.select.site=[a, 7]", {"site": ["a", 7]}),
        ("output.scores=false", False),
        ("compute.memory=1.5GiB", 3 * 2**29),
    ],
)
def test_set(override, expected):
    section, key = override.partition("=")[0].strip().split(".")[:2]
    assert getattr(getattr(load_config(None, [override]), section), key) == expected


def test_paths_are_relative_to_where_they_were_written(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs/a.toml").write_text('x.store = "../in.zarr"\noutput.store = "s3://b/out"')
    monkeypatch.chdir(tmp_path)
    config = load_config("jobs/a.toml")
    assert (config.x.store, config.output.store) == (str(tmp_path / "in.zarr"), "s3://b/out")
    config = load_config("jobs/a.toml", ["output.store=2024-01-01"])
    assert config.output.store == str(tmp_path / "2024-01-01")


def test_the_recorded_config_loads_again_and_holds_no_secret():
    overrides = ["x.store=https://me:hunter2@host/a?sig=hunter2", "x.select.time.to=2001-01-01"]
    values = public_values(load_config(None, overrides))
    assert "hunter2" not in json.dumps(values)
    assert public_values(load_config(values)) == values


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model__n_component": 3}, "Did you mean 'model.n_components'?"),
        ({"modle__method": "pls"}, "Did you mean 'model'?"),
        ({"model__scale": "std"}, "Did you mean 'x.scale'?"),
        ({"n_components": 3}, "Did you mean 'model.n_components'?"),
        ({"x__preprocess": '[{step="savgol", size=3}]'}, "takes: step, window"),
        ({"x__preprocess": '[{step="smooth"}]'}, "'climatology'"),
        ({"x__preprocess": '[{step="savgol", window=4}]'}, "odd window"),
        ({"x__preprocess": "[snv]"}, '{ step = "snv" }'),
        ({"model": 3}, "table"),
        ({"model__n_components": 0}, "whole number"),
        ({"model__method": "ica"}, "'pca', 'pcr', 'pls', 'plsda', 'mca' or 'cca'"),
        ({"model__method": "pls"}, "y.variables"),
        ({**PLS, "model__n_components": 0.9}, "not a fraction"),
        ({**PLS, "validation__folds": 1}, "count from 2"),
        ({**PLS, "validation__folds": "{by=3}"}, '{ by = "name" }'),
        ({**PLS, "validation__folds": 99}, "folds"),
        ({**PLS, "y__variables": "name"}, "plsda"),
        ({**PLS, "model__method": "plsda"}, "do not look like classes"),
        ({"compute__memory": "lots"}, "2GiB"),
        ({"compute__memory": "1MiB"}, "compute.memory"),
        ({"x__store": "absent.zarr"}, "nothing at"),
        ({"x__store": "in.zarr/zarr.json"}, "neither a Zarr store nor"),
        ({"x__store": "in.zarr/sst/c"}, "no Zarr store"),
        ({"x__variables": "ssst"}, "no variable 'ssst'"),
        ({"x__variables": "empty"}, "24 empty"),
        ({"x__variables": "flat"}, "constant"),
        ({"x__sample_dims": "day"}, "no dimension 'day'"),
        ({"x__select__time": "[2001-01]"}, "sample"),
        ({"x__area_weights": "soi"}, "feature dimensions"),
        ({"x__sample_weights": "sst"}, "sample dimensions only"),
        ({"output__store": "in.zarr"}, "input"),
        ({"output__store": "in.zarr/model"}, "input"),
        ({"output__store": '""'}, "output.store"),
    ],
)
def test_a_bad_job_exits_2_with_one_message(run, tmp_path, settings, message):
    before = sorted(tmp_path.glob("in.zarr/*"))
    status, out, err = run("fit", "-q", **JOB | settings)
    assert (status, out) == (2, "")
    assert message in err
    assert err.splitlines()[-1].startswith("error: ")
    assert "Traceback" not in err
    assert [path.name for path in tmp_path.iterdir()] == ["in.zarr"]
    assert sorted(tmp_path.glob("in.zarr/*")) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("fit", "no input"),
        ("fit --set x.store=in.zarr", "output.store"),
        ("fit --set x.store", "KEY=VALUE"),
        ("fit absent.toml", "Cannot read"),
        ("fit in.zarr", "--set x.store="),
        ("fit in.zarr/zarr.json", "not valid TOML"),
        ("plan --set x.store=in.zarr", "x.variables"),
        ("info in.zarr", "no latent-stream result"),
        ("apply absent in.zarr out", "no latent-stream result"),
        ("reconstruct in.zarr out", "no latent-stream result"),
        ("apply absent in.zarr out --set x.scale=std", "only compute.*"),
    ],
)
def test_a_bad_command_exits_2(run, tmp_path, words, message):
    status, _, err = run(*words.split())
    assert status == 2
    assert message in err
    assert [path.name for path in tmp_path.iterdir()] == ["in.zarr"]


def test_somebody_elses_folder_is_left_alone(run, tmp_path):
    (tmp_path / "out.zarr").mkdir()
    (tmp_path / "out.zarr/thesis.txt").write_text("mine")
    assert run("fit", **JOB)[0] == 2
    assert [path.name for path in tmp_path.glob("out.zarr/*")] == ["thesis.txt"]


def test_plan_fit_apply_reconstruct_info(run, tmp_path):
    job = JOB | PLS | {"model__n_components": 3, "validation__folds": 4}
    plan = json.loads(run("plan", "--json", **job)[1])
    assert (plan["n_samples"], plan["n_features"]) == (24, 12)
    assert plan["solver"] in run("plan", **job)[1]
    assert not (tmp_path / "out.zarr").exists()
    assert "PLS model: 3 component(s), 24 samples × 12 features" in run("fit", **job)[1]
    assert "up to date" in run("fit", **job)[1]
    result, info = load("out.zarr"), json.loads(run("info", "out.zarr", "--json")[1])
    assert info["solver"] == plan["solver"]
    np.testing.assert_array_equal(info["rmsecv"], result.rmsecv)
    assert f"{float(result.rmsecv[3]):.5g}" in run("info", "out.zarr")[1]
    assert run("apply", "out.zarr", "in.zarr", "scores", "--y", "in.zarr")[0] == 0
    np.testing.assert_allclose(load("scores").rmse, result.rmse)
    assert run("reconstruct", "out.zarr", "rebuilt", "--n-components", 2)[0] == 0
    assert "scores: 3 component(s)" in run("info", "scores")[1]
    assert "reconstruction: 2 component(s)" in run("info", "rebuilt")[1]
    status, _, err = run("apply", "scores", "in.zarr", "more")
    assert (status, "needs model" in err) == (2, True)


def test_without_scores(run):
    assert run("fit", **JOB, output__scores="false")[0] == 0
    assert "time" not in load("out.zarr").dims
    assert "loadings" in run("info", "out.zarr")[1]
    assert run("apply", "out.zarr", "in.zarr", "scores")[0] == 0
    assert_pca(load("out.zarr").assign(scores=load("scores").scores), grid())
    status, _, err = run("reconstruct", "out.zarr", "rebuilt")
    assert (status, "output.scores = true" in err) == (2, True)


def test_alarms_exit_3_only_on_request(run):
    assert run("fit", "--fail-on-alarm", **JOB, limits__confidence=0.999999)[0] == 0
    save(grid()[:2] + 100, "odd.zarr")
    assert run("apply", "out.zarr", "odd.zarr", "a")[0] == 0
    assert run("apply", "out.zarr", "odd.zarr", "b", "--fail-on-alarm")[0] == 3
    assert load("b").alarm.all()


@pytest.mark.parametrize("kind", ["pca", "pls", "plsda", "netcdf"])
def test_the_command_that_import_prints_fits_its_store(run, kind):
    rows = planted(24, 4)
    table = pd.DataFrame(rows, columns=["a b", "é", "900", "q"])
    table.insert(0, "day", pd.date_range("2001-01-01", periods=24))
    y = {"pls": planted(24, 1, seed=1)[:, 0], "plsda": ["red", "green", "blue"] * 8}.get(kind)
    (table if y is None else table.assign(**{"my y": y})).to_csv("my data.csv", index=False)
    xr.DataArray(rows, dims=("time", "band"), name="x").to_netcdf("a.nc")
    words = ["a.nc"] if kind == "netcdf" else ["my data.csv", "--index", "day"]
    out = run("import", *words, *([] if y is None else ["--y", "my y"]), "-o", "my store")[1]
    assert run(*shlex.split(out.splitlines()[-1])[1:])[0] == 0
    result = load("model.zarr")
    if y is None:
        assert_pca(result, rows)
    else:
        target = pd.get_dummies(y) if kind == "plsda" else y
        np.testing.assert_allclose(result.predictions, least_squares(rows, target), 1e-6, 1e-9)
    assert header(result)["n_samples"] == 24


@pytest.mark.parametrize(
    ("words", "unwanted"),
    [
        (["--help"], {"numpy", "pydantic", "xarray", "zarr", "fsspec", "psutil", "filelock"}),
        (["--version"], {"numpy", "pydantic", "ctypes", "psutil", "filelock"}),
        (
            ["fit", *(f"--set={k.replace('__', '.')}={v}" for k, v in JOB.items())],
            {"prefect", "sklearn", "matplotlib"},
        ),
        (["apply", "out.zarr", "in.zarr", "log.zarr"], {"sklearn", "scipy.linalg.blas"}),
    ],
)
def test_only_what_is_needed_is_imported(run, words, unwanted):
    if words[0] == "apply":
        assert run("fit", **JOB)[0] == 0
    python = [sys.executable, "-X", "importtime", "-m", "latent_stream"]
    log = subprocess.run([*python, *words], capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "argparse" in imported
    assert not imported & unwanted

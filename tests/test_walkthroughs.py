"""The walk-throughs run as they are written, and give the output that they quote."""

import doctest
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from eofs.standard import Eof
from eofs.tools.standard import covariance_map
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import cross_val_predict

from latent_stream.cli import main

DOCS = Path(__file__).parents[1] / "docs"
FENCE = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys):
    """Runs every fenced block of a page, in order, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(page):
        names = {}
        text = (DOCS / f"walkthrough-{page}.md").read_text(encoding="utf-8")
        for language, title, body in FENCE.findall(text):
            if title:
                Path(title).write_text(body, encoding="utf-8")
            elif language == "python":
                exec(body, names)
            elif language == "pycon":
                run_examples(body, names)
            else:
                assert language == "console"
                run_commands(body, capsys)

    return run


def run_examples(body, names):
    test, said = doctest.DocTestParser().get_doctest(body, names, "page", None, 0), []
    failed, tried = doctest.DocTestRunner(verbose=False).run(
        test, out=said.append, clear_globs=False
    )
    assert tried
    assert not failed, "".join(said)
    names.update(test.globs)


def run_commands(body, capsys):
    """A command must succeed unless the page goes on to show its status."""
    status = 0
    for entry in re.split(r"^\$ ", body, flags=re.MULTILINE)[1:]:
        command, _, quoted = entry.partition("\n")
        if command == "echo $?":
            assert status == int(quoted)
            status = 0
            continue
        assert status == 0
        program, *arguments = shlex.split(command)
        assert program == "latent-stream"
        capsys.readouterr()
        status = main(arguments)
        printed = capsys.readouterr()
        pattern = ".*".join(map(re.escape, re.split(r"\.\.\.\n", quoted or "...\n")))
        assert status in (0, 3), printed.err
        assert re.fullmatch(pattern, printed.out, re.DOTALL), f"{command}\n{printed.out}"
    assert status == 0


def leading_pcs(field, count):
    """The solver of eofs for a field, and its standardised principal components."""
    weights = np.sqrt(np.cos(np.deg2rad(field.latitude.values.astype(float))))[:, None]
    solver = Eof(field.values.astype(float), weights=weights)
    return solver, solver.pcs(pcscaling=1, npcs=count)


@pytest.mark.filterwarnings("ignore:Ambiguous reference date")
def test_climate(follow):
    follow("climate")
    result, (solver, pcs) = xr.open_zarr("enso.zarr"), leading_pcs(xr.load_dataset("sst.nc").sst, 3)
    np.testing.assert_allclose(result.explained_variance, solver.eigenvalues(3), rtol=1e-6)
    np.testing.assert_allclose(result.north_error[0], solver.northTest(1), rtol=1e-6)
    low, high = (result.explained_variance + sign * result.north_error for sign in (-1, 1))
    assert low[0] > high[1]  # North's rule
    heights = xr.load_dataset("z500.nc").z.sel(time=slice("1963", None)).values[:, 0]
    pcs *= np.sign(np.vecdot(pcs.T, result.scores.values.T))
    np.testing.assert_allclose(result.y_patterns, covariance_map(pcs, heights), atol=1e-5)
    assert "Alarms" not in Path("enso.html").read_text(encoding="utf-8")

    monthly = xr.load_dataset("ostia.nc").surface_temperature.sel(longitude=slice(120, 280))
    days = monthly.time.dt.days_in_month
    totals, lengths = (v.resample(time="QS-DEC").sum(skipna=False) for v in (monthly * days, days))
    winters = (totals / lengths).sel(time=totals.time.dt.month == 12)
    scores = xr.open_zarr("winters.zarr").scores.values
    np.testing.assert_allclose(
        abs(scores / scores.std(ddof=1)), abs(leading_pcs(winters, 1)[1]), rtol=1e-4
    )
    np.testing.assert_allclose(xr.open_zarr("run.zarr").scores, scores, rtol=1e-3)


def test_calibration(follow, reference):
    data = reference("gasoline")
    x, y, wavelengths = data.nir.values, data.octane.values, data.wavelength.values
    table = pd.DataFrame(x, [f"G{i:02d}" for i in range(1, 61)], [f"{w:g} nm" for w in wavelengths])
    table.insert(0, "octane", y)
    table.to_csv("gasoline.csv", index_label="id")
    follow("calibration")
    assert "exclude.sample = [&#34;G20&#34;]" in Path("first.html").read_text(encoding="utf-8")

    x = (x - x.mean(1, keepdims=True)) / x.std(1, ddof=1, keepdims=True)
    x -= np.array([np.polynomial.Polynomial.fit(wavelengths, row, 2)(wavelengths) for row in x])
    train, theirs = np.delete(np.arange(60), [19, *range(5, 60, 6)]), PLSRegression(3, scale=False)
    held_out = cross_val_predict(theirs, x[train], y[train], cv=len(train))
    np.testing.assert_allclose(xr.open_zarr("octane.zarr").cv_predictions, held_out, rtol=1e-8)
    exported = pd.read_csv("predicted.csv")
    predicted = theirs.fit(x[train], y[train]).predict(x[5::6])
    np.testing.assert_allclose(exported.predictions, predicted, rtol=1e-8)
    assert exported.observed.between(exported.prediction_lower, exported.prediction_upper).all()


def test_classification(follow):
    follow("classification")
    page = Path("map.html").read_text(encoding="utf-8")
    assert all(title in page for title in ("Class map", "Sensitivity and specificity", "78.7%"))


def test_forecast(follow):
    follow("forecast")
    sst, result = xr.load_dataset("sst.nc").sst, xr.open_zarr("forecast.zarr").load()
    ocean = np.isfinite(sst.values[0])
    weights = np.sqrt(np.cos(np.deg2rad(sst.latitude.values.astype(float))))[:, None]
    rows = (sst.values * weights)[:, ocean]
    x, y = np.hstack([rows[1:-1], rows[:-2]]), rows[2:]
    held_out = np.empty_like(y)
    for test in np.array_split(np.arange(len(y)), 10):
        train = np.setdiff1d(np.arange(len(y)), np.arange(test[0] - 2, test[-1] + 3))
        reference = PLSRegression(3, scale=False, tol=1e-20, max_iter=5000).fit(x[train], y[train])
        held_out[test] = reference.predict(x[test])
    found = (result.cv_predictions.values * weights)[:-1, ocean]
    np.testing.assert_allclose(found, held_out, atol=1e-6)
    assert "Skill of the forecast" in Path("forecast.html").read_text(encoding="utf-8")


def test_monitoring(follow):
    follow("monitoring")
    assert "pressure" in Path("alarms.html").read_text(encoding="utf-8")
    plant = pd.concat(pd.read_csv(file, index_col=0) for file in sorted(Path("export").iterdir()))
    normal, faulty = plant.pressure[:"2025-01-31"], plant.pressure["2025-01-31 18":"2025-02-01"]
    assert faulty.between(normal.min(), normal.max()).mean() > 0.9

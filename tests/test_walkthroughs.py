"""The walk-throughs run as they are written, and give the output that they quote."""

import doctest
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from eofs.standard import Eof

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


def test_climate(follow):
    follow("climate")
    field, result = xr.load_dataset("sst.nc").sst, xr.open_zarr("eofs.zarr")
    weights = np.sqrt(np.cos(np.deg2rad(field.latitude.values.astype(float))))[:, None]
    expected = Eof(field.values, weights=weights).eigenvalues(5)
    np.testing.assert_allclose(result.explained_variance, expected, rtol=1e-6)
    low, high = (result.explained_variance + sign * result.north_error for sign in (-1, 1))
    assert low[0] > 2 * high[1]
    assert "rotated_patterns" in xr.open_zarr("rotated.zarr")


def test_calibration(follow):
    follow("calibration")
    coefficients = xr.open_zarr("protein.zarr").coefficients.load()
    assert (coefficients.sel(feature=[1510, 2055, 2180]) > 0).all()


def test_classification(follow):
    follow("classification")
    page = Path("map.html").read_text(encoding="utf-8")
    assert all(title in page for title in ("Class map", "Sensitivity and specificity", "78.7%"))


def test_monitoring(follow):
    follow("monitoring")
    assert "sensor=pressure" in Path("alarms.html").read_text(encoding="utf-8")
    normal, live = (
        xr.open_zarr(path, consolidated=False).reading.sel(sensor="pressure").values
        for path in ("normal.zarr", "live.zarr")
    )
    assert normal.min() < live.min() < live.max() < normal.max()

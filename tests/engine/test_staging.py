"""Copies of the input, on disk or in memory, change no result. And what a pass shows."""

import io
import itertools
import logging
import sys

import numpy as np
import pytest
import xarray as xr
from fitting import header
from rig import PLS, Meddler, Stopped, afresh, assert_same, fitted, series, small_blocks, write  # noqa: F401

from latent_stream.engine import progress
from latent_stream.tuning import tuned

pytestmark = pytest.mark.usefixtures("small_blocks")


def packed_grid(tmp_path, chunks):
    """int16 on (lat, time, lon), with a masked cell, and selected off the chunk edges."""
    data = series(50, 20)
    x = data.x.values.reshape(50, 4, 5).transpose(1, 0, 2).copy()
    x[2, :, 3] = np.nan
    coords = {"time": data.time, "lon": np.arange(5)}
    data = xr.Dataset({"x": (("lat", "time", "lon"), x), "y": data.y}, coords)
    packing = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -32768, "chunks": chunks}
    select = {"time": {"from": "1900-01-04"}, "lon": [0, 1, 3, 4]}
    return write(data, tmp_path / "in.zarr", x=packing), {"select": select}


@pytest.mark.parametrize(
    ("solver", "chunks"), [("covariance", (1, 50, 2)), ("gram", (4, 10, 5)), ("stream", (1, 50, 2))]
)
def test_copies_give_the_same_model(tmp_path, solver, chunks, tune):
    source, x = packed_grid(tmp_path, chunks)
    settings = {"x": x, "model": {**PLS, "solver": solver}}
    tune(hold_in_memory=False)
    direct = afresh(source, **settings)

    def note_copies():
        files.extend(f for f in tmp_path.glob(".scratch.zarr.*/scratch/**/*") if f.is_file())

    files = []
    with tuned(always_copy=True, max_block_bytes=3000 if solver != "gram" else 800):
        with pytest.raises(Stopped):
            fitted(source, tmp_path / "scratch.zarr", runner=Meddler(), **settings)
        watcher = Meddler(note_copies, "scores")
        assert_same(fitted(source, tmp_path / "scratch.zarr", runner=watcher, **settings), direct)
    assert len(files) > 2

    labels = []
    tune(hold_in_memory=True, on_pass=lambda reduction, summary: labels.append(reduction.label))
    result = fitted(source, tmp_path / "held.zarr", compute={"threads": 2}, **settings)
    assert_same(result, direct)
    assert "copying" in labels
    assert header(result)["bytes_read"] <= 47 * (16 * 2 + 8)
    assert not list(tmp_path.glob(".*latent-stream"))


@pytest.mark.parametrize(("zlib", "reads"), [(True, 1), (False, 2)])
def test_input_is_kept_in_memory_only_if_it_is_slow_to_decode(tmp_path, zlib, reads):
    data = series(200, 12)
    data.to_netcdf(tmp_path / "in.nc", encoding={"x": {"zlib": zlib}})
    result = fitted(tmp_path / "in.nc", tmp_path / "out.zarr", model={"solver": "covariance"})
    assert header(result)["bytes_read"] == reads * data.x.nbytes


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_progress_is_a_bar_on_a_terminal_and_lines_elsewhere(monkeypatch, tune, caplog, stream):
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr("tqdm.std.time", itertools.count().__next__)
    tune(log_seconds=-1)
    with caplog.at_level(logging.INFO):
        meter = progress.Meter("Pass 1", 4096)
        meter.advance(1024)
        meter.close()
    assert ("25%|" in sys.stderr.getvalue()) == (stream is Terminal)
    assert ("Pass 1: 25%" in caplog.text) == (stream is not Terminal)

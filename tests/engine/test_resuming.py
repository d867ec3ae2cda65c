"""Runs that are stopped or fail lose little, and harm nothing."""

import errno
import logging
import os
import shutil
import signal
import threading

import numpy as np
import pytest
import xarray as xr
from fitting import header, load
from rig import (
    PLS,
    Meddler,
    Stopped,
    append,
    assert_same,
    before_opening,
    eigenvalues,
    fitted,
    job,
    series,
    small_blocks,  # noqa: F401
    stored,
    write,
)

from latent_stream.errors import BusyError, InputError
from latent_stream.jobs.fit import run_fit

pytestmark = pytest.mark.usefixtures("small_blocks")
ROW = 12 * 8


@pytest.fixture
def source(tmp_path):
    return write(series(110), tmp_path / "in.zarr", x={"chunks": (20, 3)})


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


@pytest.fixture
def large_scores(tune):
    tune(gathered_bytes=0)


@pytest.fixture(autouse=True)
def nothing_held(tune):
    tune(retry_delays=(0, 0, 0), hold_in_memory=False)


def stopped(source, out, word="Pass", nth=1, **settings):
    with pytest.raises(Stopped):
        fitted(source, out, runner=Meddler(word=word, nth=nth), **settings)


def work_folder(out):
    return out.parent / f".{out.name}.latent-stream"


def test_a_large_streamed_fit_resumes_on_fewer_threads(tmp_path, out, tune):
    tune(expensive_cells=0)
    source, model = write(series(1200, 60), tmp_path / "in.zarr", 100), {"solver": "stream"}
    clean = fitted(source, tmp_path / "clean.zarr", model=model)
    stopped(source, out, "Pass 3", model=model, compute={"threads": 2})
    result = fitted(source, out, model=model)
    assert_same(result, clean)
    assert header(result)["bytes_read"] < 0.6 * header(clean)["bytes_read"]


def test_every_solver_resumes(tmp_path, source, out, solver):
    settings = {"model": {**PLS, "solver": solver}}
    clean = fitted(source, tmp_path / "clean.zarr", **settings)
    for nth in (1, 2):
        stopped(source, out, nth=nth, **settings)
        assert not out.exists()
    result = fitted(source, out, **settings)
    assert_same(result, clean)
    assert header(result)["bytes_read"] <= header(clean)["bytes_read"] - 1.4 * 110 * ROW
    assert not work_folder(out).exists()


def test_a_checkpoint_of_rewritten_data_is_not_used(source, out, solver):
    stopped(source, out, model={"solver": solver})
    stored(source)[0, 0] = 50.0
    result = fitted(source, out, model={"solver": solver}, scores=False)
    np.testing.assert_allclose(result.explained_variance, eigenvalues(stored(source)[:]), 1e-7)


def test_a_resumed_run_still_serves_the_next_append(source, out):
    stopped(source, out, "scores")
    assert header(fitted(source, out))["bytes_read"] <= 50 * ROW
    append(series(15, seed=1), source)
    assert header(fitted(source, out, scores=False))["bytes_read"] == 25 * ROW


def sites(tmp_path):
    data = series(120)
    variables = {
        "x": (("time", "site", "f"), data.x.values.reshape(30, 4, 12)),
        "y": (("time", "site"), data.y.values.reshape(30, 4)),
    }
    data = xr.Dataset(variables, {"time": data.time[:30], "site": [4, 3, 2, 1]})
    x = {"sample_dims": ["time", "site"], "select": {"time": {"from": "1900-01-04"}}}
    return write(data, tmp_path / "in.zarr", 8, x={"chunks": (8, 3, 12)}), {"x": x, "model": PLS}


def classes(tmp_path):
    data = series(110)
    data["y"] = "time", np.where(data.y > data.y.median(), "high", "löw").astype(object)
    data.x.values[7] = np.nan
    settings = {"model": {"method": "plsda"}, "x": {"select": {"time": {"from": "1900-01-06"}}}}
    return write(data, tmp_path / "in.zarr"), settings


@pytest.mark.parametrize("case", [sites, classes])
def test_scores_resume_whether_gathered_or_written(tmp_path, case, tune):
    source, settings = case(tmp_path)
    clean = fitted(source, tmp_path / "clean.zarr", **settings)
    for limit in (2**20, 0):
        tune(gathered_bytes=limit)
        stopped(source, out := tmp_path / f"{limit}.zarr", "scores", **settings)
        result = fitted(source, out, **settings)
        assert_same(result, clean)
        assert header(result)["n_alarms"] == header(clean)["n_alarms"]
        assert header(result)["bytes_read"] <= 0.25 * header(clean)["bytes_read"]


@pytest.mark.usefixtures("large_scores")
def test_scores_that_are_gone_are_written_again(source, out):
    stopped(source, out, "scores")
    (chunk,) = work_folder(out).glob("checkpoints/*/scores/c/0/0")
    chunk.unlink()
    result, x = fitted(source, out), stored(source)[:]
    np.testing.assert_allclose(result.scores, (x - x.mean(0)) @ result.loadings.values.T, 0, 1e-9)


@pytest.mark.usefixtures("large_scores")
def test_scores_that_vanish_during_the_pass_are_not_published(source, out):
    def remove():
        shutil.rmtree(next(work_folder(out).glob("checkpoints/*/q/c")))

    with pytest.raises(InputError, match="are gone"):
        fitted(source, out, runner=Meddler(remove, "scores"))
    assert not out.exists()


def failing_reads(monkeypatch, fail, calls):
    """Call `fail` before those reads, counted from 0, that are among `calls`."""
    seen = []

    def flaky():
        seen.append(None)
        if len(seen) - 1 in calls:
            fail()

    before_opening(monkeypatch, r"in\.zarr/x/c/\d+/0", flaky)  # the first chunk of each block
    return seen


def raising(code):
    def fail(*_):
        raise OSError(code, errno.errorcode[code])

    return fail


def test_a_transient_error_is_retried(source, out, monkeypatch, caplog):
    failing_reads(monkeypatch, raising(errno.EIO), {2, 3, 4})
    with caplog.at_level(logging.WARNING):
        result = fitted(source, out)
    np.testing.assert_allclose(result.explained_variance, eigenvalues(stored(source)[:]), 1e-9)
    assert caplog.text.count("tried again") == 3


@pytest.mark.parametrize(("code", "tries"), [(errno.EIO, 4), (errno.EACCES, 1)])
def test_a_lasting_fault_ends_the_run(source, out, monkeypatch, code, tries):
    with monkeypatch.context() as patch:
        seen = failing_reads(patch, raising(code), range(4, 99))
        with pytest.raises(OSError, match=errno.errorcode[code]):
            fitted(source, out, scores=False)
    assert len(seen) == 4 + tries
    assert header(fitted(source, out, scores=False))["bytes_read"] <= 50 * ROW


def test_ctrl_c_stops_the_threads_and_keeps_the_progress(tmp_path, out, monkeypatch):
    source = write(series(110), tmp_path / "in.zarr", 5)

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch:
            failing_reads(patch, interrupt, {12})
            with pytest.raises(KeyboardInterrupt):
                fitted(source, out, scores=False, compute={"threads": 2})
    finally:
        signal.signal(signal.SIGINT, handler)
    result = fitted(source, out, scores=False)
    assert header(result)["bytes_read"] <= 50 * ROW
    np.testing.assert_allclose(result.explained_variance, eigenvalues(stored(source)[:]), 1e-9)


@pytest.mark.parametrize("full_at", [".npz", "/zarr.json"])
def test_a_full_disk_leaves_the_old_result(source, out, monkeypatch, full_at):
    before, replace = fitted(source, out), os.replace
    stored(source)[0, 0] = 50.0

    def limited(partial, path):
        (raising(errno.ENOSPC) if str(path).endswith(full_at) else replace)(partial, path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", limited)  # the last step in writing any file
        with pytest.raises(OSError, match="ENOSPC"):
            fitted(source, out)
    xr.testing.assert_identical(load(out), before)
    result = fitted(source, out)
    np.testing.assert_allclose(result.explained_variance, eigenvalues(stored(source)[:]), 1e-9)


def test_a_second_run_at_the_same_output_is_refused(source, out):
    def second():
        with pytest.raises(BusyError):
            run_fit(job(source, out, model={"n_components": 1}))

    result = fitted(source, out, runner=(meddler := Meddler(second)))
    assert meddler.acted
    np.testing.assert_allclose(result.explained_variance, eigenvalues(stored(source)[:]), 1e-9)

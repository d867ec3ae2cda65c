"""Small growing stores, read in many blocks, and ways to watch and stop the runs on them."""

import builtins
import re
import warnings

import numpy as np
import pandas as pd
import psutil
import pytest
import xarray as xr
import zarr
from fitting import load, planted

from latent_stream.config_file import load_config
from latent_stream.jobs.fit import fit_in_memory, run_fit
from latent_stream.jobs.running import Runner

PLS = {"method": "pls", "n_components": 3}


@pytest.fixture
def small_blocks(tune):
    """A block per chunk, a task batch per block or two, and a checkpoint after every batch."""
    tune(block_bytes=1, batch_seconds=1e-9, checkpoint_share=np.inf)


def series(n, p=12, seed=0):
    """Daily `x`, with a response `y` and weights `w`."""
    x, rng = planted(n, p, seed=seed), np.random.default_rng(seed + 1)
    y = x @ rng.standard_normal(p) + rng.standard_normal(n)
    variables = {"x": (("time", "f"), x), "y": ("time", y), "w": ("time", rng.uniform(1, 2, n))}
    days = pd.date_range("1900-01-01", periods=n)
    return xr.Dataset(variables, {"time": days, "f": np.arange(p) * 10})


def write(data, path, rows=20, **encoding):
    """In chunks of `rows` along time, unless `encoding` says otherwise for a variable."""
    chunks = {
        name: {"chunks": tuple(rows if d == "time" else n for d, n in variable.sizes.items())}
        for name, variable in data.data_vars.items()
    }
    with warnings.catch_warnings(action="ignore"):
        data.to_zarr(str(path), mode="w", encoding=chunks | encoding, consolidated=False)
    return str(path)


def append(data, path):
    with warnings.catch_warnings(action="ignore"):
        data.to_zarr(str(path), append_dim="time", consolidated=False)


def stored(path, name="x"):
    return zarr.open_array(f"{path}/{name}", mode="r+")


def job(source, output, *, x=None, model=None, scores=True, compute=None, **sections):
    model = {"n_components": 3, "solver": "covariance", **(model or {})}
    if model.get("method", "pca") != "pca":
        sections["y"] = {"variables": ["y"], **sections.get("y", {})}
    sections |= {
        "x": {"store": str(source), "variables": ["x"], **(x or {})},
        "model": model,
        "output": {"store": str(output), "scores": scores},
        "compute": {"threads": 1} if compute is None else compute,
    }
    return load_config(sections)


def fitted(source, output, *, full=False, runner=None, **settings):
    run_fit(job(source, output, **settings), full=full, runner=runner)
    return load(output)


def afresh(source, **settings):
    """A fit that has nothing saved, and saves nothing."""
    return fit_in_memory(job(source, "unused.zarr", **settings), None)


def assert_same(result, expected, tolerance=1e-7):
    """In every variable and label. Only the earlier model, and so the signs, may differ.

    Without scores, an update has only quantiles of the old samples to set held-out limits from.
    test_limits.py and test_episode_rule.py measure how well that works.
    """
    result, expected = (r.drop_vars("component_drift", errors="ignore") for r in (result, expected))
    assert set(result.variables) == set(expected.variables)
    header, fresh = (r.attrs["latent_stream"] for r in (result, expected))
    if "held_out" in header and "q" not in result and header["bytes_read"] < fresh["bytes_read"]:
        expected = expected.drop_vars(["t2_limit", "q_limit", "q_degrees_of_freedom"])
        expected = expected.drop_vars(["episode_level", "episode_usual", "episode_recovery"])
        if "prediction_se" in result and "rmsecv" not in result:  # no old row can be held out
            np.testing.assert_allclose(result.prediction_se, expected.prediction_se, 0.05)
            expected = expected.drop_vars("prediction_se")
    if "n_effective" in result and "q" not in result and header["bytes_read"] < fresh["bytes_read"]:
        expected = expected.drop_vars(["n_effective", "north_error"])  # they need the old scores
    for name, wanted in expected.variables.items():
        got, wanted = result[name].values, wanted.values
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(got, wanted, name)
            continue
        if "component" in result[name].dims:
            got, wanted = abs(got), abs(wanted)
        size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        own = max(tolerance, 10 * np.finfo(wanted.dtype).eps)
        np.testing.assert_allclose(got, wanted, 0, own * size, err_msg=name)


def eigenvalues(x, count=3):
    x = np.asarray(x).reshape(len(x), -1)
    return np.linalg.svd(x - x.mean(0), compute_uv=False)[:count] ** 2 / (len(x) - 1)


def bytes_read_by(action):
    """What the operating system says that this process read meanwhile, from any file."""
    process = psutil.Process()
    if not psutil.LINUX:
        pytest.skip("Only Linux counts the reads that its cache serves.")
    before = process.io_counters().read_chars
    action()
    return process.io_counters().read_chars - before


def before_opening(monkeypatch, pattern, action):
    """Call `action` whenever this process opens a file whose path ends in `pattern`."""
    real_open = builtins.open

    def watched(file, *args, **options):
        if re.search(f"{pattern}$", str(file)):
            action()
        return real_open(file, *args, **options)

    monkeypatch.setattr(builtins, "open", watched)


def forbid_reading(monkeypatch, source):
    """Fail the test if this process opens a chunk of the store's `x`."""
    chunk = re.escape(str(source)) + r"/x/c/[\d/]+"
    before_opening(monkeypatch, chunk, lambda: pytest.fail("A chunk of x was read."))


class Stopped(BaseException):
    pass


def stop():
    raise Stopped


class Meddler(Runner):
    """Does something once, halfway through the `nth` pass whose name holds `word`."""

    def __init__(self, action=stop, word="Pass", nth=1):
        self.action, self.word, self.nth = action, word, nth
        self.seen, self.acted = set(), False

    def progress(self, name, fraction):
        if self.word in name and fraction >= 0.5:
            self.seen.add(name)
            if len(self.seen) == self.nth and not self.acted:
                self.acted = True
                self.action()

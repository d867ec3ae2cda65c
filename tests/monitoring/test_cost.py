"""A night reads and writes the same chunks whatever the length of the log, and stays right."""

import builtins
import io
import re
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from fitting import header, load
from plant import NOISE, TAGS, readings

from latent_stream.cli import main
from latent_stream.coords.segments import SEGMENT

JOB = """
x = { store = "live.zarr", scale = "std" }
model = { n_components = 2 }
limits = { confidence = 0.999, consecutive = 20 }
output = { store = "model.zarr", scores = false }
apply = { input = "live.zarr", output = "log.zarr" }
"""
WITH_LAB_VALUES = 'y = { store = "lab.zarr", variables = ["quality"] }'
CHUNK, NIGHT, BETWEEN_LAB_VALUES = 2**13, 1024, 512
SHORT, LONG = 2 * SEGMENT + CHUNK, 5 * SEGMENT + CHUNK
"""At both lengths, the latest 30 lab values lie in the last chunk of the log."""
FAULT = slice(CHUNK + 100, CHUNK + 200)


class Plant:
    """Has logged `n` minutes, with one fault early among them."""

    def __init__(self, folder, n, *, with_lab_values=False, settings=()):
        folder.mkdir(exist_ok=True)
        self.folder, self.n, self.settings = folder, 0, [f"--set={each}" for each in settings]
        self.tags, self.quality = readings(n // 1440 + 4, per_day=1440)
        self.tags.iloc[FAULT, 2] += 20 * NOISE
        job = JOB.replace("model = {", 'model = { method = "pcr",') + WITH_LAB_VALUES
        (folder / "job.toml").write_text(job if with_lab_values else JOB)
        self.night(CHUNK)
        self.night(n - CHUNK)

    def add(self, count):
        new = slice(self.n, self.n + count)
        tags, quality = self.tags.iloc[new], self.quality.iloc[new][::BETWEEN_LAB_VALUES]
        self._append("live.zarr", xr.DataArray(tags.rename_axis(columns="tag"), name="reading"))
        self._append("lab.zarr", xr.DataArray(quality))
        self.n += count

    def _append(self, name, values):
        if self.n:
            values.to_zarr(self.folder / name, append_dim="time", consolidated=False)
            return
        time = {"units": "minutes since 2025-01-01", "dtype": "int64", "chunks": (CHUNK,)}
        encoding = {values.name: {"chunks": (CHUNK, *values.shape[1:])}, "time": time}
        values.to_zarr(self.folder / name, consolidated=False, encoding=encoding)

    def run(self):
        assert main(["run", str(self.folder / "job.toml"), *self.settings]) in (0, 3)

    def night(self, count=NIGHT):
        self.add(count)
        self.run()


def chunks_opened(job):
    """How often a job opens a chunk, by its store and variable and by whether it writes."""
    counts, plain = Counter(), io.open

    def counting(file, mode="r", *arguments, **options):
        if match := re.search(r"(\w+)\.zarr.*/(\w+)/c/\d", str(file)):
            counts[*match.groups(), "read" if "r" in mode else "written"] += 1
        return plain(file, mode, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(io, "open", counting)
        patch.setattr(builtins, "open", counting)
        job()
    return counts


def chunks_of_a_night(folder, **case):
    """The chunks that one night opens after a short log, and after a long one."""
    counts = []
    for n in (SHORT, LONG):
        plant = Plant(folder / str(n), n, **case)
        plant.add(NIGHT)
        counts.append(chunks_opened(plant.run))
        logged = header(load(plant.folder / "log.zarr"))
        assert (logged["n_samples"], logged["n_new_samples"]) == (n + NIGHT, NIGHT)
    assert counts[0]["live", "reading", "read"]
    assert counts[0]["log", "q", "written"]
    return counts


@pytest.mark.parametrize("settings", [[], [f"x.window={10 * CHUNK}"]], ids=["all", "window"])
def test_a_night_opens_as_many_chunks_of_a_long_log_as_of_a_short_one(tmp_path, settings):
    short, long = chunks_of_a_night(tmp_path, settings=settings)
    assert long == short


def test_a_night_with_lab_values_opens_no_more_of_a_long_log(tmp_path):
    """The refit does read all of the input's labels, to pair them with the lab's."""
    short, long = chunks_of_a_night(tmp_path, with_lab_values=True)
    del long["live", "time", "read"]
    assert long <= short


def test_a_long_input_trains_without_its_fault(tmp_path):
    plant = Plant(tmp_path, SHORT)
    plant.night()
    log, model = load(tmp_path / "log.zarr"), load(tmp_path / "model.zarr")
    tags = plant.tags.iloc[: plant.n]
    np.testing.assert_array_equal(log.time, tags.index)
    n_judged = plant.n - header(log)["n_undecided"]
    is_healthy = (log.episode.values == log.episode.values[0]) & (np.arange(plant.n) < n_judged)
    assert not is_healthy[FAULT].any()
    assert header(model)["n_samples"] == is_healthy.sum() > plant.n - 500
    np.testing.assert_allclose(model.x_mean.sel(tag=TAGS), tags[is_healthy].mean(), rtol=1e-12)


def test_an_old_label_of_a_long_input_may_be_corrected(tmp_path):
    """Such labels are not read again while their files stay the same."""
    plant = Plant(tmp_path, SHORT)
    zarr.open_array(tmp_path / "live.zarr/time", mode="r+")[0] = -60
    plant.night()
    earlier = plant.tags.index[0] - pd.Timedelta(hours=1)
    expected = plant.tags.index[: plant.n].insert(0, earlier)
    np.testing.assert_array_equal(load(tmp_path / "log.zarr").time, expected)

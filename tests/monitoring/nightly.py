"""A plant whose store gains a day at a time, and the job that monitors it."""

import numpy as np
from fitting import header, load
from plant import NOISE, TAGS, append, readings

from latent_stream.cli import main

JOB = """
x = { store = "live.zarr", scale = "std" }
model = { n_components = 2 }
limits = { confidence = 0.99 }
output = { store = "model.zarr", scores = false }
apply = { input = "live.zarr", output = "log.zarr" }
"""
NOTIFY = ("--set", "notify.env=PLANT_ALERTS")
DAY = 96


class Plant:
    def __init__(self, folder, capsys):
        self.folder, self.capsys = folder, capsys
        self.tags, self.n_days = readings(40)[0], 0
        (folder / "job.toml").write_text(JOB)

    def days(self, count=1):
        start, self.n_days = self.n_days * DAY, self.n_days + count
        append(self.tags.iloc[start : self.n_days * DAY], self.folder / "live.zarr")
        return self

    def command(self, name, *options):
        status = main([name, str(self.folder / "job.toml"), *options])
        self.printed = "".join(self.capsys.readouterr())
        return status

    def run(self, *options):
        return self.command("run", *options)

    def spoil(self, first, stop=None, tag="pressure", by=10 * NOISE):
        self.tags.iloc[first:stop, TAGS.index(tag)] += by

    @property
    def model(self):
        return load(self.folder / "model.zarr")

    @property
    def log(self):
        return load(self.folder / "log.zarr")


def assert_trained_on(model, rows):
    assert header(model)["n_samples"] == len(rows)
    np.testing.assert_allclose(model.x_mean, rows.mean(), rtol=1e-12)
    expected = np.linalg.eigvalsh(rows.corr())[::-1][:2]
    np.testing.assert_allclose(model.explained_variance, expected, rtol=1e-7)

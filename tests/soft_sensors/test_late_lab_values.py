"""Lab values join a log whenever they come, and the log shows the running error."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
from fitting import header, load, save
from lab import as_array, by_merge_asof, off_the_grid
from plant import append, readings

from latent_stream import PLS
from latent_stream.cli import main
from latent_stream.jobs.apply import run_apply
from latent_stream.score_log.chunking import MIN_CHUNK_SAMPLES
from latent_stream.score_log.staged import StagedLog

TAGS, QUALITY = readings(5)
NEAREST = {"nearest": "5min"}
JOB = """
model = { method = "pls", n_components = 2 }
output = { store = "model.zarr" }
apply = { input = "night.csv", y = "lab.csv", output = "log.zarr" }
y = { store = "first_lab.csv", match = { nearest = "5min" }, lead = "30min" }
x = { store = "healthy.csv", preprocess = [{ step = "lag", lags = [0, 1, 2] }] }
"""


def later(lab, duration):
    return lab.set_axis(lab.index + pd.Timedelta(duration))


def assert_has_errors_of(log, observed, per_value=1):
    """The figures of the log are those of these lab values, of which 30 are the latest."""
    np.testing.assert_allclose(log.observed.squeeze(), observed)
    errors = pd.Series(log.predictions.squeeze().values - observed.values).dropna()
    recent = errors[-30 * per_value :]
    np.testing.assert_allclose(log.rmse[-1], np.sqrt((errors**2).mean()))
    np.testing.assert_allclose(log.bias, errors.mean())
    np.testing.assert_allclose(log.recent_rmse, np.sqrt((recent**2).mean()))
    np.testing.assert_allclose(log.recent_bias, recent.mean())
    assert log.n_recent_lab_values == len(recent) / per_value
    np.testing.assert_array_equal(log.y_scores[:, 0].notnull(), observed.notna())


def test_nightly_runs_with_a_lead_lags_and_late_lab_values(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("job.toml").write_text(JOB)
    lab = off_the_grid(QUALITY[::3]).sort_index()
    TAGS[:192].to_csv("healthy.csv")
    lab[:64].to_csv("first_lab.csv")
    for day in (2, 3, 4):
        TAGS[96 * day : 96 * (day + 1)].to_csv("night.csv")
        lab[64 : 32 * day + 10].to_csv("lab.csv")
        assert main(["run", "job.toml"]) in (0, 3)
        samples, log = TAGS.index[194 : 96 * (day + 1)], load("log.zarr")
        np.testing.assert_array_equal(log["sample"], samples)
        expected = by_merge_asof(samples + pd.Timedelta("30min"), lab[64 : 32 * day + 10], "5min")
        assert_has_errors_of(log, expected)
    assert header(log)["n_unpaired_y_samples"] == 74 - expected.count()
    line = f"its latest 30 lab value(s): RMSE {log.recent_rmse.item():.4g}"
    assert line in capsys.readouterr().out
    lab[100:101].mul(np.nan).to_csv("lab.csv")
    assert main(["apply", "model.zarr", "night.csv", "log.zarr", "--y", "lab.csv"]) == 0
    assert (expected == lab.iloc[100]).any()
    assert_has_errors_of(load("log.zarr"), expected.mask(expected == lab.iloc[100]))


class Sensor:
    """A model of the first day, and its log."""

    def __init__(self, folder, match):
        self.folder, self.model, self.log = folder, str(folder / "model"), str(folder / "log")
        PLS(2, match=match).fit(as_array(TAGS[:96]), as_array(QUALITY[:96:4])).save(self.model)

    def apply(self, tags, lab):
        """`tags` is a table, or a store."""
        if isinstance(tags, pd.DataFrame):
            tags = save(as_array(tags), self.folder / "tags", mode="w")
        lab = save(as_array(lab), self.folder / "lab", mode="w")
        run_apply(self.model, str(tags), self.log, y=lab)
        return load(self.log)


def test_values_of_an_hour_are_corrected_and_withdrawn_but_not_forgotten(tmp_path):
    sensor, lab = Sensor(tmp_path, "hour"), later(QUALITY[96:288:4], "37min")
    assert_has_errors_of(sensor.apply(TAGS[96:288], lab), lab.repeat(4), 4)
    lab.iloc[[40, 45]] = 7, np.nan
    assert_has_errors_of(sensor.apply(TAGS[280:288], lab.iloc[[40, 45]]), lab.repeat(4), 4)


def test_a_value_moves_to_a_nearer_sample_that_comes_later(tmp_path):
    sensor, lab = Sensor(tmp_path, {"nearest": "20min"}), later(QUALITY.iloc[[99, 109]], "10min")
    for start, stop in ((96, 110), (110, 120)):
        log = sensor.apply(TAGS[start:stop], lab)
        assert_has_errors_of(log, by_merge_asof(TAGS.index[96:stop], lab, "20min"))
    np.testing.assert_array_equal(log.observed_offset.dropna("time"), [-300, -300])


def test_a_night_reads_only_the_parts_of_the_log_that_get_lab_values(tmp_path, monkeypatch):
    tags, quality = readings(4 * MIN_CHUNK_SAMPLES // 1440 + 2, 1440)
    sensor, lab, live = Sensor(tmp_path, NEAREST), later(quality[::60], "20s"), tmp_path / "live"
    append(tags[:-100], live, MIN_CHUNK_SAMPLES)
    sensor.apply(live, lab[:-10])
    append(tags[-100:], live)
    chunks, read = set(), StagedLog.read

    def counted(self, region, name):
        chunks.add(region["time"].start // MIN_CHUNK_SAMPLES)
        return read(self, region, name)

    monkeypatch.setattr(StagedLog, "read", counted)
    assert_has_errors_of(sensor.apply(live, lab), by_merge_asof(tags.index, lab, "5min"))
    assert chunks == {4}
    lab.iloc[[300, 301]] = 7, np.nan
    log = sensor.apply(live, lab)
    assert chunks == {1, 4}
    assert_has_errors_of(log, by_merge_asof(tags.index, lab.dropna(), "5min"))


def test_lab_values_join_a_log_of_the_first_release(tmp_path):
    model, log = str(tmp_path / "model"), str(tmp_path / "log")
    for name, folder in (("model", model), ("log", log)):
        shutil.unpack_archive(Path(__file__).parents[1] / f"fixtures/{name}-format-1.zip", folder)
    before = load(log)
    night = load(model)[["x_mean_sst", "x_mean_wind"]].rename(x_mean_sst="sst", x_mean_wind="wind")
    night = night.expand_dims(time=[np.datetime64("2003-07-01", "ns")])
    lab = pd.Series([4.0, 5.0, 6.0], pd.Index([*before.time.values[[0, 3]], night.time.values[0]]))
    lab = lab.rename_axis("time")
    run_apply(model, save(night, tmp_path / "night"), log, y=save(as_array(lab), tmp_path / "lab"))
    after = load(log)
    np.testing.assert_array_equal(after.predictions.sel(time=before.time), before.predictions)
    np.testing.assert_array_equal(after.observed, lab.reindex(after.time))
    errors = after.predictions.sel(time=lab.index.values).values - lab.values
    np.testing.assert_allclose([after.rmse[-1], after.recent_rmse], np.sqrt((errors**2).mean()))

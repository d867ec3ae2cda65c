"""Sixty nights of a plant with a soft sensor, whose historian exports a CSV file every day."""

import subprocess

import numpy as np
import pandas as pd
from fitting import header, load
from plant import NOISE, readings
from prefect_server import COMMAND, PATIENCE

from latent_stream.cli import main

JOB = """
x = { store = "export/*.csv", scale = "std", window = "10d" }
y = { store = "lab.csv", match = { nearest = "5min" } }
model = { method = "pls", n_components = 2 }
limits = { confidence = 0.99 }
output = { store = "model.zarr", scores = false }
apply = { input = "export/*.csv", output = "log.zarr" }
notify = { env = "PLANT_ALERTS" }
"""
DAY, HISTORY = 96, 20
OUTAGE, BACK_FILL, KILL = (15, 16, 17), 20, 11


def at(night, hour=0):
    """The row of an hour of the day that ends in this night."""
    return (HISTORY + night - 1) * DAY + 4 * hour


def plant_with_faults():
    tags, quality = readings(HISTORY + 60, DAY, seed=1)
    rows = np.arange(len(tags))
    tags["pressure"] += 10 * NOISE * ((at(5, 18) <= rows) & (rows < at(7, 12)))
    tags.loc[(at(KILL, 6) <= rows) & (rows < at(KILL + 2)), "cooling"] = np.nan
    tags["steam"] += 0.12 * NOISE * (rows.clip(at(22), at(44)) - at(22)) / DAY
    tags["level"] += 10 * NOISE * (rows >= at(51, 3))
    lab = quality[::2]
    return tags.round(4), lab.set_axis(lab.index + pd.Timedelta(minutes=3)).round(4)


def test_every_event_is_reported_once_and_the_log_is_whole(tmp_path, monkeypatch, alerts, wait):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.toml").write_text(JOB)
    (tmp_path / "export").mkdir()
    tags, lab = plant_with_faults()

    def export(night, n_days=1):
        """Each file repeats the last hour of the day before."""
        rows = tags[max(at(night + 1 - n_days) - 4, 0) : at(night + 1)]
        rows.to_csv(f"export/{rows.index[-1]:%Y-%m-%d}.csv")

    told, statuses, judged = {}, {}, {}
    wait(-24 * (KILL + 1))  # the killed run is a process of its own, which sees the true clock
    for night in range(61):
        wait(24)
        if night not in OUTAGE:
            export(night, HISTORY if night == 0 else 1)
        for late in OUTAGE if night == BACK_FILL else ():
            export(late)
        lab[: at(night - 1) // 2].to_csv("lab.csv")  # two days late
        if night == KILL:
            killed = subprocess.Popen([*COMMAND, "run", "job.toml", "-q"])
            alerts.refusing = killed.kill  # after the verdicts, before the message and the refit
            assert killed.wait(PATIENCE) == -9
            alerts.refusing = None
        statuses[night] = main(["run", "job.toml", "-q"])
        if messages := alerts.take():
            told[night] = [message["message"] for message in messages]
        if night in (47, 56):
            assert main(["accept", "job.toml", "-q"]) == 0
        if night % 10 == 0:
            log = load("log.zarr")
            judged[night] = pd.Series(log.q.values, log["sample"].values)

    (drift,) = set(told) - {5, KILL, OUTAGE[1], 51}
    assert 35 < drift < 47  # when the window's mean has moved by one or two times the noise
    expected = {
        5: ("Episode 1 since 2025-01-25T18", "pressure"),
        KILL: ("Data alarm since 2025-01-31T06", "cooling"),
        OUTAGE[1]: ("Stale input", "48.0 hours"),
        drift: ("Drift", "steam"),
        51: ("Episode 2 since 2025-03-12T03", "level"),
    }
    for night, (opening, cause) in expected.items():
        (message,) = told[night]
        assert message.startswith(opening)
        assert cause in message
    going_on = {KILL + 1, OUTAGE[2]}
    assert {n for n, status in statuses.items() if status} == set(expected) | going_on
    assert set(statuses.values()) == {0, 3}

    log = load("log.zarr")
    np.testing.assert_array_equal(log["sample"], tags.index)
    assert np.isfinite(log.q).all()
    for earlier in judged.values():
        np.testing.assert_array_equal(log.q.sel(sample=earlier.index), earlier)
    np.testing.assert_array_equal(log.data_alarm, tags.cooling.isna())
    assert (log.episode[at(5, 18) : at(7, 12)] == 1).all()
    assert (log.episode[at(51, 3) : at(57)] == 2).all()
    assert not log.episode[at(58) :].any()
    observed = log.observed.values.ravel()
    np.testing.assert_allclose(observed[: at(59) : 2], lab[: at(59) // 2], rtol=1e-6)
    errors = log.predictions.values.ravel() - observed
    np.testing.assert_allclose(log.rmse[-1], np.sqrt(np.nanmean(errors**2)), rtol=1e-6)
    assert header(load("model.zarr"))["n_samples"] <= (at(59) - at(51)) // 2

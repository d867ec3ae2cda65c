"""`run` judges before it learns, learns only from healthy samples, and says what it found."""

import json
import logging

import numpy as np
import pandas as pd
import pytest
import zarr
from fitting import fit, header
from nightly import DAY, NOTIFY, Plant, assert_trained_on
from plant import NOISE, TAGS, append, inbox, readings

from latent_stream.cli import main
from latent_stream.errors import InputError


def test_a_lasting_fault_is_reported_once_and_never_learned(plant):
    start, first = 20 * DAY + 40, header(plant.model)["model_id"]
    plant.spoil(start)
    assert plant.days().run() == 3
    assert "Episode 1 since 2025-01-21T10" in plant.printed
    assert "Leading features: reading[tag=pressure]" in plant.printed
    before = plant.log
    assert set(before.model_id.values) == {first}
    for _ in range(3):
        assert plant.days().run() == 0
        assert "Still in alarm. Episode 1" in plant.printed
    log = plant.log
    assert log.alarm.values[start:].all()
    assert (log.episode.values[start:] == 1).all()
    assert_trained_on(plant.model, plant.tags[: 24 * DAY][log.episode.values == 0])
    for name in ("t2", "q", "model_id"):
        np.testing.assert_array_equal(log[name][: 21 * DAY], before[name])


def test_updates_read_only_the_new_samples_after_a_fault_too(plant):
    plant.spoil(20 * DAY + 40, 21 * DAY + 30)
    for _ in range(5):
        plant.days().run()
        assert header(plant.model)["bytes_read"] <= 2 * DAY * len(TAGS) * 8
        assert header(plant.log)["bytes_read"] <= 2 * DAY * len(TAGS) * 8
    trains = plant.log.episode.values == 0
    trains[len(trains) - header(plant.log)["n_undecided"] :] = False
    assert_trained_on(plant.model, plant.tags[: 25 * DAY][trains])


def test_a_training_store_of_its_own_is_not_refitted_for_a_fault(tmp_path, capsys):
    plant = Plant(tmp_path, capsys)
    append(plant.tags[: 20 * DAY], tmp_path / "normal.zarr")
    plant.n_days, normal = 20, ("--set", f"x.store={tmp_path / 'normal.zarr'}")
    assert plant.command("fit", *normal) == 0
    fitted = header(plant.model)["run_id"]
    plant.spoil(20 * DAY + 40)
    assert plant.days().run(*normal) == 3
    assert header(plant.model)["run_id"] == fitted
    assert plant.command("accept", *normal) == 2
    assert "x.store has no sample from 2025-01-21T" in plant.printed


def test_a_dead_tag_and_an_empty_night_alarm_and_do_not_train(plant):
    plant.tags.iloc[20 * DAY : 21 * DAY, 3] = np.nan
    plant.tags.iloc[22 * DAY : 23 * DAY] = np.nan
    assert plant.days().run() == 3
    assert "no values for reading[tag=inlet]" in plant.printed
    assert [plant.days().run() for _ in range(3)] == [0, 3, 0]
    log = plant.log
    np.testing.assert_array_equal(log.data_alarm, plant.tags[: 24 * DAY].isna().any(axis=1))
    assert header(plant.model)["n_missing_cells"] == 0


def test_the_end_of_a_fault_is_printed_once(plant):
    plant.tags.iloc[20 * DAY : 21 * DAY + 30, 3] = np.nan
    assert [plant.days().run() for _ in range(2)] == [3, 3]
    assert "Ended. Data alarm from 2025-01-21 to 2025-01-22T07:15" in plant.printed
    assert plant.days().run() == 0
    assert "Data alarm" not in plant.printed


def test_an_input_is_stale_by_the_clock_of_arrivals(plant, wait, alerts):
    for _ in range(3):
        wait(24)
        assert plant.days().run(*NOTIFY) == 0
    statuses = []
    for _ in range(3):
        wait(24)
        statuses.append(plant.run(*NOTIFY))
    assert statuses == [0, 3, 3]
    (message,) = alerts.take()
    assert "48.0 hours ago" in message["message"]
    assert plant.days().run(*NOTIFY) == 0
    wait(2)
    assert plant.run(*NOTIFY) == 0
    assert plant.run("--set", "apply.stale_after=1h") == 3


def test_weekends_stop_being_stale(plant, wait):
    stale = []
    for day in range(21):
        wait(24)
        stale.append((plant.days() if day % 7 < 5 else plant).run() == 3)
    assert np.flatnonzero(stale).tolist() == [6, 13]


def test_a_rolling_window_is_updated_between_its_steps(plant):
    window, reads = ("--set", "x.window=20d"), []
    for day in range(21, 26):
        assert plant.days().run(*window) == 0
        stop = day * DAY - header(plant.log)["n_undecided"]
        assert_trained_on(plant.model, plant.tags[(stop - 20 * DAY) // 192 * 192 : stop])
        reads.append(header(plant.model)["bytes_read"] / (DAY * len(TAGS) * 8))
    assert sum(read <= 2 for read in reads) >= 2


@pytest.mark.parametrize(
    ("window", "message"), [("3d", "have no dates"), (1, "fewer than two"), ("x", "not a duration")]
)
def test_a_window_that_cannot_be_used_is_refused(window, message):
    with pytest.raises(InputError, match=message):
        fit(readings(1)[0].values, x={"window": window})


def test_slow_drift_is_reported_once_and_can_be_accepted(plant, alerts):
    plant.spoil(20 * DAY, by=np.arange(20 * DAY) * 0.15 * NOISE / DAY)
    options = (*NOTIFY, "--set", "x.window=5d")
    statuses = [plant.days().run(*options) for _ in range(19)]
    assert not plant.log.episode.any()
    assert statuses.count(3) == 1
    (message,) = alerts.take()
    assert message["message"].startswith("Drift: the residual of reading[tag=pressure] is 1.")
    assert plant.command("accept", *options) == 0
    assert plant.days().run(*options) == 0
    assert " is 1.0" in plant.printed or " is 1.1" in plant.printed


def test_each_service_gets_each_message_once_and_no_url_is_kept(plant, alerts, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    with inbox() as other:
        monkeypatch.setenv("PLANT_ALERTS", f"{alerts.url} {other.url}")
        other.refusing = lambda: None
        plant.spoil(20 * DAY + 40)
        assert plant.days().run(*NOTIFY, "-v") == 3
        said = plant.printed
        assert "did not take a message" in said
        stored = [f.read_bytes() for f in plant.folder.rglob("*") if f.is_file()]
        other.refusing = None
        for _ in range(2):
            assert plant.run(*NOTIFY) == 0
        for server in (alerts, other):
            assert [message["title"] for message in server.take()] == ["model.zarr: episode 1"]
    for secret in ("hunter2", "s3cret"):
        assert secret not in said + caplog.text
        assert not any(secret.encode() in content for content in stored)


def test_a_flood_of_episodes_is_summed_up(tmp_path, capsys, alerts):
    plant = Plant(tmp_path, capsys).days(20)
    assert (
        plant.run(*NOTIFY, "--set", "limits.consecutive=1", "--set", "limits.confidence=0.9") == 3
    )
    n_runs = np.count_nonzero(np.diff(plant.log.alarm.values.astype(int), prepend=0) == 1)
    summed_up, *single = alerts.take()
    assert summed_up["message"].startswith(f"{n_runs - 50} earlier episodes")
    assert [m["title"] for m in single] == [
        f"model.zarr: episode {number + 1}" for number in range(n_runs - 50, n_runs)
    ]


def test_a_failed_run_is_told(plant, alerts):
    (plant.folder / "live.zarr").rename(plant.folder / "away")
    assert plant.run(*NOTIFY) == 2
    (message,) = alerts.take()
    assert message["title"] == "model.zarr: the run failed"
    assert "live.zarr" in message["message"]


@pytest.mark.parametrize("urls", ["", "nonsense://hunter2@host"])
def test_unusable_urls_are_refused_without_being_shown(plant, monkeypatch, urls):
    monkeypatch.setenv("PLANT_ALERTS", urls)
    assert plant.run(*NOTIFY) == 2
    assert "PLANT_ALERTS" in plant.printed
    assert plant.run("--set", "notify.env=json://hunter2@host") == 2
    assert "hunter2" not in plant.printed


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("{}", "<b>*P*</b> @everyone"),
        ("{}?format=html", "&lt;b&gt;*P*&lt;/b&gt;"),
        ("mmost://127.0.0.1:{port}/token", "@\u200beveryone"),
    ],
)
def test_tag_names_stay_text(tmp_path, capsys, alerts, monkeypatch, url, shown):
    monkeypatch.setenv("PLANT_ALERTS", url.format(alerts.url, port=alerts.server_port))
    plant = Plant(tmp_path, capsys)
    plant.spoil(10 * DAY + 40)
    plant.tags = plant.tags.rename(columns={"pressure": "<b>*P*</b> @everyone"})
    assert [plant.days(count).run(*NOTIFY) for count in (10, 1)] == [0, 3]
    assert shown in json.dumps(alerts.take(), ensure_ascii=False)


def test_events_from_before_the_first_run_are_not_news(tmp_path, capsys):
    plant = Plant(tmp_path, capsys).days(20)
    assert plant.command("fit") == 0
    plant.spoil(20 * DAY + 10, 20 * DAY + 40)
    plant.days()
    assert main(["apply", *(str(tmp_path / f"{n}.zarr") for n in ("model", "live", "log"))]) == 0
    assert plant.run() == 0
    assert header(plant.model)["n_left_out_samples"] >= 30


def test_samples_without_labels_are_left_out_by_position(tmp_path, capsys):
    plant = Plant(tmp_path, capsys)
    plant.spoil(20 * DAY + 10, 20 * DAY + 40)
    for rows, status in ((slice(20 * DAY), 0), (slice(20 * DAY, 21 * DAY), 3)):
        data = pd.DataFrame(plant.tags[rows].values).to_xarray().to_dataarray("tag", "reading")
        data = data.drop_vars("index").rename(index="sample").T
        more = {"append_dim": "sample"} if status else {}
        data.to_zarr(tmp_path / "live.zarr", consolidated=False, **more)
        assert plant.run() == status
    trains = plant.log.episode.values == 0
    trains[len(trains) - header(plant.log)["n_undecided"] :] = False
    assert_trained_on(plant.model, plant.tags[: 21 * DAY][trains])


def test_an_event_outlives_a_refit_that_fails(plant):
    plant.spoil(20 * DAY + 10, 20 * DAY + 40)
    assert plant.days().run("--set", "x.store=absent.zarr") == 2
    assert "Episode 1" in plant.printed
    assert plant.days().run() == 3
    assert "Episode 1 from 2025-01-21T02:30" in plant.printed
    assert plant.days().run() == 0


@pytest.mark.parametrize(
    ("columns", "stand_in"), [(2, np.nan), (2, 50), (slice(None), 50)], ids=str
)
def test_values_that_come_late_are_judged_before_they_train(plant, columns, stand_in):
    plant.spoil(20 * DAY)
    true = plant.tags.copy()
    plant.tags.iloc[20 * DAY :, columns] = stand_in
    assert plant.days().run() == 3
    before = plant.log
    stored = zarr.open_array(plant.folder / "live.zarr/reading", mode="r+")
    stored[20 * DAY :] = true.values[20 * DAY : 21 * DAY]
    plant.run()
    log = plant.log
    assert (log.q != before.q)[20 * DAY + 1 :].all()
    assert not log.data_alarm.any()
    assert log.episode[20 * DAY + 1 :].all()
    np.testing.assert_array_equal(log.q[: 20 * DAY], before.q[: 20 * DAY])
    np.testing.assert_array_equal(log.first_alarm, before.first_alarm)
    assert_trained_on(plant.model, true[: 21 * DAY][log.episode.values == 0])


def test_a_second_fault_inside_an_episode_is_reported_once(plant, alerts):
    plant.spoil(20 * DAY + 40)
    plant.spoil(22 * DAY + 10, 22 * DAY + 50, "steam", 100 * NOISE)
    assert [plant.days().run(*NOTIFY) for _ in range(4)] == [3, 0, 3, 0]
    first, second = (message["message"] for message in alerts.take())
    assert "Leading features: reading[tag=pressure]" in first
    assert second.startswith("Another cause. Episode 1")
    assert "Leading features: reading[tag=steam]" in second


@pytest.mark.parametrize("name", ["state.json", "reference.npz"])
def test_a_damaged_file_of_the_monitor_is_named_and_told(plant, alerts, name):
    file = plant.folder / "model.zarr.monitor" / name
    file.write_bytes(file.read_bytes()[:40])
    assert plant.days().run(*NOTIFY) == 2
    (message,) = alerts.take()
    assert f"{name} is damaged" in message["message"]
    file.unlink()
    assert plant.run(*NOTIFY) == 0

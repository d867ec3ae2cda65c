"""`accept` makes the new normal that a person means, and hides no other fault."""

import numpy as np
from fitting import header
from nightly import DAY, Plant, assert_trained_on
from plant import NOISE, readings


def test_an_accepted_fault_is_the_new_normal(plant):
    plant.spoil(20 * DAY + 90)
    assert plant.days().run() == 3
    assert plant.command("accept") == 2
    assert "needs at least 20" in plant.printed
    plant.days(4).run()
    assert plant.command("accept") == 0
    start = int(plant.log.episode.values.argmax())
    assert_trained_on(plant.model, plant.tags[start : 25 * DAY])
    assert [plant.days().run() for _ in range(3)] == [0, 0, 0]
    assert "Still in alarm" not in plant.printed
    assert 7 * DAY < header(plant.model)["n_samples"] <= 28 * DAY - start


def accepted_step(plant):
    plant.spoil(20 * DAY)
    assert plant.days(4).run() == 3
    assert plant.command("accept") == 0


def test_a_fault_right_after_an_accepted_one_is_a_new_episode(plant):
    accepted_step(plant)
    plant.spoil(24 * DAY + 3, tag="steam")
    assert plant.days().run() == 3
    assert "Episode 2 since 2025-01-25T00" in plant.printed
    assert plant.log.episode_is_open.values.tolist() == [False, True]


def test_a_mended_sensor_inside_the_new_normal_does_not_train(plant):
    plant.tags.iloc[21 * DAY : 22 * DAY, 6] = 50
    accepted_step(plant)
    trains = (plant.log.episode.values == 1) & ~plant.log.data_alarm.values
    assert_trained_on(plant.model, plant.tags[: 24 * DAY][trains])
    plant.tags.iloc[24 * DAY : 24 * DAY + 30, 6] = 50
    assert plant.days().run() == 3
    assert "stuck values of reading[tag=level]" in plant.printed


def test_a_dead_tag_is_accepted_only_with_its_start(plant):
    plant.tags.iloc[20 * DAY :, 6] = np.nan
    assert plant.days(4).run() == 3
    assert plant.command("accept") == 0
    assert "--from 2025-01-21" in plant.printed
    assert header(plant.model)["n_samples"] > 19 * DAY
    assert plant.command("accept", "--from", "2025-01-21") == 0
    assert "Accepted too" in plant.printed
    assert header(plant.model)["n_masked_features"] == 1
    assert [plant.days().run() for _ in range(2)] == [0, 0]
    assert header(plant.model)["n_samples"] > 5 * DAY


def test_a_mistaken_acceptance_can_be_undone(plant):
    assert plant.command("accept", "--undo") == 2
    accepted_step(plant)
    healthy = plant.tags[: 24 * DAY][plant.log.episode.values == 0]
    assert plant.days().run() == 0
    assert plant.command("accept", "--undo") == 0
    assert_trained_on(plant.model, healthy)
    assert plant.days().run() == 3
    assert "Episode 2 since 2025-01-26" in plant.printed
    assert_trained_on(plant.model, healthy)


def test_a_new_normal_with_too_few_lab_values_is_refused(tmp_path, capsys):
    plant = Plant(tmp_path, capsys).days(20)
    readings(40)[1][::16].to_xarray().to_zarr(tmp_path / "lab.zarr", consolidated=False)
    pcr = "--set", "model.method=pcr", "--set", f"y.store={tmp_path / 'lab.zarr'}"
    assert plant.run(*pcr) == 0
    plant.spoil(20 * DAY, by=30 * NOISE)
    assert plant.days(2).run(*pcr) == 3
    before = header(plant.model)["run_id"]
    assert plant.command("accept", *pcr) == 2
    assert "Only 12 sample(s)" in plant.printed
    assert header(plant.model)["run_id"] == before

"""`run` on a historian's folder parses each file once, and logs and learns each sample once."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from fitting import header, load
from historian import export
from numpy.testing import assert_allclose, assert_array_equal
from plant import NOISE, readings

from latent_stream.cli import main
from latent_stream.io.tables import copying
from latent_stream.io.tables.series import parsing
from latent_stream.storage.location import Location

JOB = """
x = { store = "export", scale = "std" }
model = { n_components = 2 }
limits = { confidence = 0.99 }
output = { store = "model.zarr", scores = false }
apply = { input = "export", output = "log.zarr" }
"""
DAY, OVERLAP = 96, 8
TAGS = readings(14)[0].round(4)
CACHE = Path("model.zarr.monitor/imports")


def day(number, tags=TAGS):
    return tags[max(number * DAY - OVERLAP, 0) : (number + 1) * DAY]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Does a run, and gives the names of the files that it opened as tables."""
    monkeypatch.chdir(tmp_path)
    Path("job.toml").write_text(JOB)
    opened, open_tables = set(), parsing.open_tables

    def counting(files, *rest):
        opened.update(file.name for file in files)
        return open_tables(files, *rest)

    def run(status=0):
        opened.clear()
        found = main(["run", "job.toml"])
        run.printed = "".join(capsys.readouterr())
        assert found == status, run.printed
        return opened

    for module in (parsing, copying):
        monkeypatch.setattr(module, "open_tables", counting)
    return run


def export_days(numbers):
    for number in numbers:
        export(f"{number}.csv", day(number))


def assert_whole(logged, trained=None):
    """The log has these rows, and the model is that of those among them that may train."""
    log, model = load("log.zarr"), load("model.zarr")
    assert_array_equal(log["sample"], logged.index)
    trains = (log.episode.values == 0) & ~log.data_alarm.values
    trains[len(trains) - header(log)["n_undecided"] :] = False
    rows = logged if trained is None else trained
    rows = rows[~rows.index.isin(logged.index[~trains])]
    assert header(model)["n_samples"] == len(rows)
    assert_allclose(model.x_mean, rows.mean(), rtol=1e-12)
    assert_allclose(model.explained_variance, np.linalg.eigvalsh(rows.corr())[:-3:-1], rtol=1e-7)


def test_each_night_parses_its_own_file_and_updates_the_model(run):
    export_days(range(8))
    run()
    faulty = TAGS.copy()
    faulty.iloc[9 * DAY + 40 : 9 * DAY + 60, 2] += 10 * NOISE
    for number in range(8, 12):
        export(f"{number}.csv", day(number, faulty))
        assert run(3 if number == 9 else 0) == {f"{number}.csv"}
        assert ("Episode 1" in run.printed) == (number == 9)
        assert header(load("log.zarr"))["n_new_samples"] == DAY
        for result in ("model.zarr", "log.zarr"):
            assert header(load(result))["bytes_read"] <= 3 * DAY * TAGS.shape[1] * 8
    assert not run()
    assert_whole(faulty[: 12 * DAY])


def test_files_that_are_unfinished_late_rewritten_or_archived(run):
    export_days([*range(6), 7])
    run()
    export("8.csv", day(8).to_csv()[:3000])
    export("9.csv", "")
    assert run() == {"8.csv"}
    assert "has no line end" in run.printed
    export_days([8, 9, 6])
    assert run() == {"6.csv", "8.csv", "9.csv"}
    rows = TAGS[: 10 * DAY]
    assert_whole(rows)

    judged, corrected = load("log.zarr").q, rows.copy()
    corrected.iloc[3 * DAY + 20 : 3 * DAY + 30, 0] += 0.125
    export("3.csv", day(3, corrected))
    assert run() == {"3.csv"}
    assert_whole(rows, corrected)

    n_cached = len(os.listdir(CACHE))
    os.remove("export/0.csv")
    export_days([10])
    assert run() == {"1.csv", "10.csv"}  # the earliest file gives the columns their roles
    assert_whole(
        TAGS[: 11 * DAY], pd.concat([corrected, TAGS[10 * DAY : 11 * DAY]])[DAY - OVERLAP :]
    )
    assert_array_equal(load("log.zarr").q[: len(rows)], judged)
    assert len(os.listdir(CACHE)) == n_cached


def test_an_added_tag_changes_nothing_and_a_dropped_one_is_a_data_alarm(run):
    export_days(range(8))
    run()
    export("8.csv", day(8).assign(purge=1.5))
    run()
    assert "adds 'purge'" in run.printed
    assert_whole(TAGS[: 9 * DAY])
    export("9.csv", day(9).drop(columns="steam"))
    run(3)
    assert "lacks 'steam'" in run.printed
    assert load("log.zarr").n_missing.values[-DAY:].tolist() == [1] * DAY
    Path("job.toml").write_text(JOB.replace('scale = "std"', 'exclude.feature = ["steam"]'))
    run()
    export("10.csv", day(10).drop(columns="steam"))
    run()
    assert not load("log.zarr").data_alarm.values[-DAY:].any()


@pytest.mark.parametrize(("start", "cut"), [("2025-10-18", 13), ("2025-03-22", 8)])
def test_a_clock_change_between_two_nights_is_no_event(run, start, cut):
    """In autumn, the files meet at the second 02:15."""
    times = pd.date_range(start, periods=len(TAGS), freq="15min", tz="Europe/Berlin", name="time")
    rows = TAGS.set_axis(times.tz_localize(None))[: 10 * DAY]
    for number, (first, stop) in enumerate([(0, 7), (7, 8), (8, 9)]):
        export(f"{number}.csv", rows[first and first * DAY + cut : stop * DAY + cut])
        assert run() == {f"{number}.csv"}
    assert_whole(rows[: 9 * DAY + cut].sort_index(kind="stable"))


@pytest.mark.parametrize("kind", ["rows", "index"])
def test_a_kill_while_the_cache_is_written_loses_nothing(run, monkeypatch, kind):
    export_days(range(8))
    run()
    export_days([8])
    write_bytes = Location.write_bytes

    def dying(file, content):
        if not file.name.startswith(kind + "-"):
            return write_bytes(file, content)
        Path(file.path).write_bytes(content[: len(content) // 2])
        shutil.copytree(".", f"../{Path.cwd().name}-as-killed", dirs_exist_ok=True)
        raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(Location, "write_bytes", dying)
        with pytest.raises(SystemExit):
            run()
    shutil.rmtree(CACHE)
    shutil.move(f"../{Path.cwd().name}-as-killed/{CACHE}", CACHE)  # undo any tidying up
    assert len(run()) == (1 if kind == "rows" else 9)
    assert_whole(TAGS[: 9 * DAY])
    assert not run()


def test_a_damaged_or_deleted_cache_is_made_again(run):
    export_days(range(8))
    run()
    for file in [*CACHE.glob("rows-*"), *CACHE.glob("table-*")]:
        file.write_bytes(file.read_bytes()[:-40])
    export_days([8])
    run()
    assert_whole(TAGS[: 9 * DAY])
    shutil.rmtree(CACHE)
    model_id = header(load("model.zarr"))["model_id"]
    assert len(run()) == 9
    assert header(load("model.zarr"))["model_id"] == model_id

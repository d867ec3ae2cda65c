"""Data alarms against run lengths from pandas, however the samples are split into runs."""

import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import fit_store, header, load, save
from plant import append, readings

from latent_stream.cli import main
from latent_stream.jobs.apply import run_apply
from latent_stream.score_log.data_alarms import read_data_faults

N_TRAINING = 960
LIMIT = 8
"""For a feature that never repeated or went missing."""


def store(tags, path, chunk=96):
    coords = {"time": tags.index.values, "tag": np.array(tags.columns, object)}
    return save(xr.DataArray(tags.values, coords, name="reading"), path, {"time": chunk}, mode="w")


def longer_than(hits, limit):
    lengths = hits.groupby((hits != hits.shift()).cumsum()).transform("size")
    return hits & (lengths > limit)


def expected(tags):
    """`data_alarm` by a model of noisy and complete tags."""
    flags = tags.isna().all(axis=1)
    rest = tags[~flags]
    repeats = rest == rest.shift()
    frozen = (repeats | rest.isna() & rest.isna().shift(fill_value=False)).all(axis=1)
    flags[rest.index[frozen]] = True
    for hits in (rest.isna()[~frozen], repeats[~frozen]):
        found = hits.apply(longer_than, limit=LIMIT).any(axis=1)
        flags[found.index[found]] = True
    return flags.values


def faults(log):
    return [
        (f.kind, f.positions, [name[12:-1] for name in f.features]) for f in read_data_faults(log)
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    normal = store(readings(10)[0], folder / "normal.zarr")
    fit_store(normal, folder / "model.zarr", x={"scale": "std"}, model={"n_components": 2})
    return str(folder / "model.zarr")


@pytest.fixture
def tags():
    return readings(13)[0][N_TRAINING:].copy()


@pytest.fixture
def apply(model, tmp_path):
    def run(tags, chunk=96, model=model, **options):
        source = store(tags, tmp_path / "batch.zarr", chunk)
        run_apply(model, source, str(tmp_path / "log.zarr"), **options)
        return load(tmp_path / "log.zarr")

    return run


def spoil(tags):
    tags.iloc[10:18, 0] = np.nan  # one sample too short
    tags.iloc[30:90, [1, 4]] = np.nan
    tags.iloc[50:55] = np.nan
    tags.iloc[100:109, 2] = np.nan
    tags.iloc[120:144, 3] = tags.iloc[119, 3]
    tags.iloc[150:158, 5] = tags.iloc[149, 5]  # one sample too short
    tags.iloc[170:200] = tags.iloc[169].values
    tags.iloc[270:, 7] = np.nan
    return [
        ("dead", range(30, 90), ["steam", "outlet"]),
        ("empty", range(50, 55), []),
        ("dead", range(100, 109), ["pressure"]),
        ("stuck", range(120, 144), ["inlet"]),
        ("frozen", range(170, 200), []),
        ("dead", range(270, 288), ["flow"]),
    ]


@pytest.mark.parametrize("how", ["files", "growing", "window"])
def test_faults_are_the_same_in_any_split(how, model, tags, apply, tmp_path):
    planted, n_new = spoil(tags), 0
    cuts = [0, 14, 35, 52, 53, 104, 120, 125, 170, 185, 275, 288]
    for start, stop in pairwise(cuts):
        if how == "growing":
            append(tags[start:stop], tmp_path / "live.zarr", chunk=11)
            run_apply(model, str(tmp_path / "live.zarr"), str(tmp_path / "log.zarr"))
            log = load(tmp_path / "log.zarr")
        else:
            log = apply(tags[max(start - 3 * (how == "window"), 0) : stop], chunk=7)
        np.testing.assert_array_equal(log.data_alarm, expected(tags[:stop]))
        n_new += header(log)["n_new_data_alarms"]
    assert faults(log) == planted
    assert [fault.is_open for fault in read_data_faults(log)] == [False] * 5 + [True]
    assert n_new == header(log)["n_data_alarms"] == expected(tags).sum()
    assert header(log)["n_data_faults"] == 6
    (last,) = read_data_faults(log, after=5)
    assert (pd.Timestamp(last.start), pd.Timestamp(last.end)) == (tags.index[270], tags.index[-1])


def test_one_sample_in_each_run(tags, apply):
    tags.iloc[1:12, 0] = tags.iloc[0, 0]
    tags.iloc[4:5] = np.nan
    for stop in range(1, 14):
        log = apply(tags[stop - 1 : stop])
        np.testing.assert_array_equal(log.data_alarm, expected(tags[:stop]))
    assert faults(log) == [("empty", range(4, 5), []), ("stuck", range(1, 12), ["feed"])]


def test_an_empty_night_gives_status_3_once(model, tags, tmp_path):
    night = store(tags[:24] * np.nan, tmp_path / "night.zarr")
    command = ["apply", model, night, str(tmp_path / "log.zarr"), "--fail-on-alarm"]
    assert [main(command), main(command)] == [3, 0]
    store(tags[:24] * np.nan, night)
    assert main(command) == 0
    log = load(tmp_path / "log.zarr")
    assert log.data_alarm.all()
    assert (log.n_missing == 8).all()


@pytest.mark.parametrize("only_new", [False, True])
def test_a_back_fill_clears_the_flags(only_new, tags, apply):
    spoilt = tags.copy()
    spoilt.iloc[20:60], spoilt.iloc[100:140, 2] = np.nan, np.nan
    apply(spoilt)
    log = apply(tags[20:110], only_new=only_new)
    assert faults(log) == [("dead", range(110, 140), ["pressure"])]
    np.testing.assert_array_equal(np.flatnonzero(log.data_alarm), range(110, 140))
    log = apply(tags[105:135], only_new=only_new)  # what is left is too short
    assert not log.data_alarm.any()
    assert [header(log)[f"n_{key}"] for key in ("data_alarms", "data_faults")] == [0, 2]


def test_samples_that_arrive_late_move_the_later_faults(tags, apply):
    planted = spoil(tags)
    late = tags.index[60:70].append(tags.index[210:220])
    apply(tags.drop(late)[:-5])
    apply(tags.loc[late])
    log = apply(tags[-5:])
    np.testing.assert_array_equal(log.data_alarm, expected(tags))
    assert faults(log) == planted


def test_an_input_that_runs_backwards(tags, apply):
    tags.iloc[30:90, 1] = np.nan
    assert faults(apply(tags[::-1])) == [("dead", range(30, 90), ["steam"])]


def test_a_sample_that_keeps_its_values_is_not_empty(tags, apply):
    apply(tags[:20])
    log = apply(tags[10:30] * np.nan)
    np.testing.assert_array_equal(np.flatnonzero(log.data_alarm), range(20, 30))


def fitted(tags, folder, **x):
    source = store(tags, folder / "training.zarr", len(tags))
    fit_store(source, folder / "own.zarr", x=x, model={"n_components": 2, "missing": "nipals"})
    return str(folder / "own.zarr")


def test_quantised_and_slow_tags_alarm_only_when_they_stick(apply, tmp_path):
    tags, month = readings(60, per_day=288)[0], 30 * 288
    rng = np.random.default_rng(0)
    tags["feed"] = (tags.feed / 4).round()
    tags["steam"] = tags.steam.resample("2h").transform("first")
    tags["pressure"] = tags.pressure.where(rng.random(len(tags)) < 1 / 200).ffill().bfill()
    tags["inlet"] = tags.inlet.clip(50)
    tags["outlet"] = tags.outlet.mask(rng.random(len(tags)) < 0.2)
    tags["cooling"], tags["level"] = 1.0, np.nan
    model = fitted(tags[:month], tmp_path)
    assert not apply(tags[month:-300], 2000, model).data_alarm.any()
    tags.iloc[-300:, 0] = 100
    assert faults(apply(tags[-300:], 2000, model)) == [
        ("stuck", range(month - 299, month), ["feed"])
    ]


def test_a_historian_that_always_holds_its_values_is_not_frozen(apply, tmp_path):
    tags = readings(40)[0].resample("6h").transform("first")
    tags.iloc[-120:] = tags.iloc[-121].values
    log = apply(tags[-480:], 480, fitted(tags[:-480], tmp_path))
    assert faults(log) == [("frozen", range(337, 480), [])]


@pytest.mark.parametrize("decimals", [0, 1])
def test_real_weather_raises_none(decimals, reference, tmp_path):
    hours = reference("era5_t2m_uk").t2m[:, ::2, ::2].round(decimals)
    model, log = tmp_path / "model.zarr", tmp_path / "log.zarr"
    fit_store(save(hours[:372], tmp_path / "old.zarr"), model, model={"n_components": 3})
    run_apply(str(model), save(hours[372:], tmp_path / "new.zarr"), str(log))
    assert not load(log).data_alarm.any()


def test_lags_mark_only_the_dead_samples(tags, apply, tmp_path):
    model = fitted(readings(10)[0], tmp_path, preprocess=[{"step": "lag", "lags": [0, 3]}])
    tags.iloc[30:60, 1] = np.nan
    apply(tags[:40], model=model)
    log = apply(tags[40:], model=model)
    marked = log.time[log.data_alarm.values]
    np.testing.assert_array_equal(marked, tags.index[30:60])
    assert [fault.features for fault in read_data_faults(log)] == [("reading[tag=steam]",)]


def test_a_fault_goes_on_under_a_model_with_other_tags(tags, apply, tmp_path):
    tags.iloc[30:90, 4] = np.nan
    apply(tags[:35])
    fewer = tags.columns[:1:-1]
    log = apply(tags[35:][fewer], model=fitted(readings(10)[0][fewer], tmp_path))
    assert faults(log) == [("dead", range(30, 90), ["outlet"])]


def test_a_model_of_the_first_release_finds_dead_features_and_outages(tmp_path):
    model, log = str(tmp_path / "model"), str(tmp_path / "log")
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "model-format-1.zip", model)
    values = np.random.default_rng(0).normal(10, 1, (50, 6))
    values[5:20, 4], values[22], values[30:45] = np.nan, np.nan, values[29]
    data = xr.Dataset(
        {
            "sst": (("time", "lat", "lon"), values[:, :4].reshape(-1, 2, 2)),
            "wind": (("time", "site"), values[:, 4:]),
        },
        {name: load(model)[name].values for name in ("lat", "lon", "site")}
        | {"time": pd.date_range("2003-01", periods=50, freq="MS")},
    )
    run_apply(model, save(data, tmp_path / "new"), log)
    marked = np.flatnonzero(load(log).data_alarm)
    np.testing.assert_array_equal(marked, np.r_[5:20, 22, 30:45])


def test_of_samples_on_a_grid_only_an_empty_date_alarms(tmp_path):
    time = pd.date_range("2025-01-01", periods=12)
    values = np.random.default_rng(0).normal(size=(12, 30, 4))
    values[:, :12] = values[8:10] = np.nan
    scenes = xr.DataArray(values, {"time": time}, ("time", "pixel", "band"), name="x")
    model, log = tmp_path / "model.zarr", tmp_path / "log.zarr"
    x = {"sample_dims": ["time", "pixel"]}
    fit_store(save(scenes[:6], tmp_path / "old.zarr"), model, x=x, model={"n_components": 2})
    run_apply(str(model), save(scenes[6:], tmp_path / "new.zarr"), str(log))
    np.testing.assert_array_equal(
        load(log).data_alarm,
        scenes[6:].isnull().all(["pixel", "band"]).broadcast_like(scenes[6:, :, 0]),
    )

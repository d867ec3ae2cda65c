"""The output of `apply` is a log: refits, back-fills and late lab values lose nothing."""

import json
import os

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import header, load, save
from rig import PLS, append, fitted, series, write
from s3_server import s3_server, s3_url  # noqa: F401

from latent_stream.errors import InputError
from latent_stream.jobs.apply import run_apply
from latent_stream.model.alarms import worst_alarms
from latent_stream.report import figures
from latent_stream.storage.location import Location

DATA = series(300)
MODELS = {
    "first": {"model": PLS},
    "stricter": {"model": PLS, "limits": {"confidence": 0.7}},
    "fewer": {"model": {"method": "pcr", "n_components": 2}},
    "more": {"model": {"method": "pls", "n_components": 5}},
    "other_tags": {"model": PLS, "x": {"select": {"f": [110, 30, 40, 50, 60, 70]}}},
    "pca": {},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    source = write(DATA.isel(time=slice(100)), folder / "in.zarr", 100)
    for name, settings in MODELS.items():
        fitted(source, folder / name, **settings)
    return {name: str(folder / name) for name in MODELS}


class Plant:
    """Writes each input and each set of lab values afresh, as a rolling export does."""

    def __init__(self, folder, models):
        self.folder, self.models, self.log = folder, models, str(folder / "log.zarr")

    def apply(self, data, model="first", y=None, log=None, **options):
        source = write(data, self.folder / "live.zarr")
        if y is not None:
            y = source if y is data else save(y, self.folder / "lab.zarr", mode="w")
        model = self.models.get(model, model)
        self.outcome = run_apply(model, source, log or self.log, y=y, **options)
        return load(log or self.log)


@pytest.fixture
def plant(tmp_path, models):
    return Plant(tmp_path, models)


def days(start, stop=None):
    return DATA.isel(time=start if stop is None else slice(start, stop))


def by_numpy(model, data):
    """Scores, T², Q and predictions from a model's stored variables."""
    model = load(model)
    x = (data.x.sel(f=model.f) - model.x_mean).values
    scores = x @ model.get("projection", model.loadings).values.T
    found = {
        "scores": scores,
        "t2": (scores**2 / model.score_variance.values).sum(1),
        "q": ((x - scores @ model.loadings.values) ** 2).sum(1),
    }
    if "y_loadings" in model:
        steps = scores * model.y_loadings.values * model.y_scale.values
        found["path"] = model.y_mean.values + np.c_[np.zeros(len(x)), steps.cumsum(1)]
    return found


@pytest.mark.parametrize(
    ("earlier", "later"),
    [("first", "stricter"), ("more", "fewer"), ("pca", "more"), ("other_tags", "pca")],
)
def test_a_refit_leaves_the_other_samples_as_they_are(plant, models, earlier, later):
    before = plant.apply(days(100, 160), earlier)
    after = plant.apply(days(140, 200), later)
    np.testing.assert_array_equal(after.time, days(100, 200).time)
    kept = {"time": before.time[:40], "component": before.component}
    for name in (name for name in before.data_vars if "time" in before[name].dims):
        own = {dim: labels for dim, labels in kept.items() if dim in before[name].dims}
        xr.testing.assert_equal(after[name].sel(own), before[name].sel(own))
    np.testing.assert_array_equal(after.f[: before.sizes["f"]], before.f)
    np.testing.assert_array_equal(after.first_alarm[:60], before.alarm)

    alone, new = (
        plant.apply(days(140, 200), later, log=str(plant.folder / "alone")),
        after.isel(time=slice(40, None)),
    )
    expected = by_numpy(models[later], days(140, 200))
    count = expected["scores"].shape[1]
    np.testing.assert_allclose(new.scores[:, :count], expected["scores"], atol=1e-9)
    assert new.scores[:, count:].isnull().all()
    np.testing.assert_allclose(new.q, expected["q"], 1e-7)
    assert set(new.model_id.values) == {header(load(models[later]))["model_id"]}
    np.testing.assert_array_equal(new.sample_q_limit, load(models[later]).q_limit)
    np.testing.assert_array_equal(new.sample_t2_limit, after.t2_limit)
    named = alone.q_top_features.values >= 0
    causes = (log.f.values[log.q_top_features.values[named]] for log in (new, alone))
    np.testing.assert_array_equal(*causes)
    over = (after.t2 > after.sample_t2_limit) | (after.q > after.sample_q_limit)
    np.testing.assert_array_equal(after.alarm, over)
    assert header(after)["n_alarms"] == over.sum() == len(worst_alarms(after, 1000))


def test_the_control_chart_marks_each_sample_by_its_own_limit(plant):
    plant.apply(days(100, 160), "stricter")
    log = plant.apply(days(160, 220))
    marked = figures(plant.log)["control_chart"].axes[1].lines[-1].get_xdata()
    assert len(marked) == (log.q > log.sample_q_limit).sum() > (log.q > log.q_limit).sum()


def test_a_refit_raises_no_alarm_twice(plant):
    before = plant.apply(days(100, 200))
    after = plant.apply(days(100, 200), "stricter")
    assert plant.outcome.n_alarms == (after.alarm & ~before.alarm).sum() > 0
    np.testing.assert_array_equal(after.first_alarm, before.alarm)
    plant.apply(days(100, 200), "first")
    assert plant.outcome.n_alarms == 0


def test_only_full_removes_samples(plant):
    plant.apply(days(100, 160), "more")
    assert plant.apply(days(160, 170), full=True).scores.shape == (10, 3)


def test_a_sample_that_the_input_blanks_out_keeps_its_verdict(plant):
    before, emptied = plant.apply(days(100, 160)), days(100, 160).copy(deep=True)
    emptied.x[:20] = np.nan
    after = plant.apply(emptied, "fewer")
    xr.testing.assert_equal(after.scores[:20], before.scores[:20])
    assert header(after)["n_skipped_samples"] == 0


LABELS = {
    "dates": DATA.time.values,
    "360-day dates": xr.date_range("2001", periods=300, freq="D", calendar="360_day").values,
    "numbers": np.arange(300) / 10,
    "text": np.array([f"lot {i}" for i in range(300)], object),
}


@pytest.mark.parametrize("kind", LABELS)
def test_any_run_of_nights_matches_a_dictionary(plant, models, kind):
    """Back-fills, overlaps, shuffles, refits and late lab values, against a plain record."""
    rng, record, labs = np.random.default_rng(len(kind)), {}, set()
    data = DATA.assign_coords(time=LABELS[kind], shift=("time", np.arange(300) % 3))
    for night in range(6):
        model = ["first", "fewer", "more"][rng.integers(3)]
        rows = np.sort(rng.choice(np.arange(40) + rng.integers(100, 260), 25, replace=False))
        rows = rng.permutation(rows) if night == 3 and kind != "numbers" else rows
        found = by_numpy(models[model], days(rows))
        for i, row in enumerate(rows):
            record[row] = found["q"][i], np.r_[found["path"][i], [found["path"][i, -1]] * 5][:6]
        measured = rng.choice(np.arange(100, 300), 60, replace=False)
        y = data.y.isel(time=measured) if night % 3 else None
        labs |= set(measured) & set(record) if night % 3 else set()
        log = plant.apply(data.isel(time=rows), model, y)

        order = list(record) if kind == "text" else sorted(record)
        np.testing.assert_array_equal(log.time, data.time[order])
        np.testing.assert_array_equal(log["shift"], data["shift"][order])
        np.testing.assert_allclose(log.q, [record[row][0] for row in order], 1e-7)
        assert header(log)["n_alarms"] == log.alarm.sum()
        if labs:
            known = [DATA.y.values[row] if row in labs else np.nan for row in order]
            np.testing.assert_array_equal(log.observed, known)
            errors = np.array([record[row][1] - DATA.y.values[row] for row in labs])
            mean_squares = (errors**2).mean(0)[: log.sizes["n_components"]]
            np.testing.assert_allclose(log.rmse, np.sqrt(mean_squares), 1e-7)
            np.testing.assert_allclose(log.r2, 1 - mean_squares / np.nanvar(known), atol=1e-7)
    assert "shift" in log.coords


def test_a_back_fill_can_be_sliced_by_date(plant):
    plant.apply(days(np.arange(100, 200, 2)))
    log = plant.apply(days(np.arange(101, 200, 2)))
    assert log.sel(time=slice("1900-05-01", "1900-05-31")).sizes["time"] == 31


def test_repeated_times_pair_in_turn(plant, models):
    data = days(100, 110).assign_coords(time=DATA.time.values[[0, 1, 2, 3, 2, 3, 4, 5, 6, 7]])
    plant.apply(data.isel(time=slice(5)))
    log = plant.apply(data, y=data)
    order = np.argsort(data.time.values, kind="stable")
    np.testing.assert_allclose(log.q, by_numpy(models["first"], data)["q"][order], 1e-7)
    np.testing.assert_array_equal(log.observed, data.y[order])


@pytest.mark.parametrize("start", [3, 4, 5])
def test_a_window_that_rolls_through_repeated_times_overwrites_nothing(plant, models, start):
    data = days(100, 110).assign_coords(time=DATA.time.values[[0, 1, 2, 3, 2, 3, 4, 5, 6, 7]])
    plant.apply(data.isel(time=slice(8)))
    log = plant.apply(data.isel(time=slice(start, None)))
    order = np.argsort(data.time.values, kind="stable")
    np.testing.assert_allclose(log.q, by_numpy(models["first"], data)["q"][order], 1e-7)


@pytest.mark.parametrize(
    ("kind", "missing"), [("dates", np.datetime64("NaT")), ("numbers", np.nan), ("text", "")]
)
def test_a_sample_without_a_label_is_neither_overwritten_nor_doubled(plant, models, kind, missing):
    labels = LABELS[kind].copy()
    labels[[3, 12, 20]] = missing
    data = DATA.assign_coords(time=labels)
    plant.apply(data.isel(time=slice(10)))
    log = plant.apply(data.isel(time=slice(20)))
    expected = by_numpy(models["first"], days(0, 20))["q"]
    np.testing.assert_allclose(np.sort(log.q), np.sort(expected), 1e-7)
    for unclear in ([20], [0, 20]):
        with pytest.raises(InputError, match="no label at position"):
            plant.apply(data.isel(time=unclear))
    log = plant.apply(data.isel(time=slice(20, 30)))
    expected = by_numpy(models["first"], days(0, 30))["q"]
    np.testing.assert_allclose(np.sort(log.q), np.sort(expected), 1e-7)


@pytest.mark.parametrize("masked", [np.s_[:, 5], np.s_[[0, 4, 8]]], ids=["column", "rows"])
def test_masked_images_without_labels_are_told_apart(plant, masked):
    images = DATA.x.values[:270].reshape(3, 9, 10, 12).copy()
    for image in images:
        image[masked] = np.nan
    training, first, second = (xr.Dataset({"x": (("row", "col", "f"), x)}) for x in images)
    model = str(plant.folder / "model")
    fitted(write(training, plant.folder / "in.zarr"), model, x={"sample_dims": ["row", "col"]})
    before = plant.apply(first, model)
    after = plant.apply(second, model)
    assert after.q.shape == (18, 10)
    xr.testing.assert_equal(after.q[:9], before.q)


@pytest.mark.parametrize(("start", "n_logged"), [(0, 40), (1, 69)])
def test_an_unlabelled_log_of_the_first_release_recognises_its_input(plant, start, n_logged):
    """That release kept no hash of the values, and its fingerprints of files were others."""
    plant.apply(days(0, 30).drop_vars("time"))
    root = plant.folder / "log.zarr" / "zarr.json"
    metadata = json.loads(root.read_text())
    metadata["attributes"]["latent_stream"]["covered"] = {"offset": 0, "settled": 20, "stamp": "a"}
    root.write_text(json.dumps(metadata))
    assert plant.apply(days(start, 40).drop_vars("time")).sizes["time"] == n_logged


def test_a_daily_lab_value_joins_the_whole_day(plant):
    model, source = str(plant.folder / "model"), write(days(0, 100), plant.folder / "in.zarr")
    fitted(source, model, model=PLS, y={"match": "day"})
    data = days(0, 3).assign_coords(time=pd.date_range("2020-01-01", periods=3, freq="6h"))
    plant.apply(data.isel(time=[0, 1]), model)
    log = plant.apply(data.isel(time=[2]), model, y=data.y[2:])
    np.testing.assert_array_equal(log.observed, [data.y[2]] * 3)


def test_a_coordinate_may_gain_a_dimension(plant):
    data = days(0, 100).expand_dims(line=2, axis=1)
    model, source = str(plant.folder / "model"), write(data, plant.folder / "in.zarr")
    fitted(source, model, x={"sample_dims": ["time", "line"]})
    plant.apply(data.isel(time=[0, 1]).assign_coords(crew=("time", [1, 2])), model)
    later = data.isel(time=[2]).assign_coords(crew=(("line", "time"), [[3], [4]]))
    assert plant.apply(later, model).crew.values.tolist() == [[1, 1], [2, 2], [3, 4]]


def test_a_coordinate_that_only_some_inputs_have_stays(plant):
    plant.apply(days(100, 103).assign_coords(lot=("time", ["a", "b", "c"])))
    log = plant.apply(days(103, 105).assign_coords(crew=("time", [1, 2])))
    assert log.lot.values.tolist() == ["a", "b", "c", "", ""]
    np.testing.assert_array_equal(log.crew, [np.nan] * 3 + [1, 2])


def test_a_coordinate_may_be_called_model_id(plant):
    log = plant.apply(days(100, 103).assign_coords(model_id=("time", ["a", "b", "c"])))
    assert log.model_id_x.values.tolist() == ["a", "b", "c"]


@pytest.mark.parametrize("lab", [days(0, 5).y, days(0, 0).y, days(100, 110).y * np.nan])
def test_no_lab_value_has_come_yet(plant, lab):
    log = plant.apply(days(100, 110), y=lab)
    assert log.observed.isnull().all()
    assert "rmse" not in log
    assert "control_chart" in figures(plant.log)


def test_late_lab_values_join_samples_that_left_the_input(plant):
    on_time = plant.apply(days(100, 120), y=days(100, 120).y, log=str(plant.folder / "on time"))
    plant.apply(days(100, 120))
    plant.apply(days(120, 140), "pca")
    plant.apply(days(140, 160), "fewer", y=days(100, 120).y)
    log = plant.apply(days(160, 180), "first")
    xr.testing.assert_equal(log.observed[:20], on_time.observed)
    xr.testing.assert_allclose(log.rmse, on_time.rmse)


def test_late_lab_values_get_their_y_scores(plant):
    on_time = plant.apply(days(100, 120), y=days(100, 120).y, log=str(plant.folder / "on time"))
    plant.apply(days(100, 120))
    log = plant.apply(days(120, 140), "more", y=days(100, 120).y)
    xr.testing.assert_allclose(log.y_scores[:20, :3], on_time.y_scores)


def test_the_errors_follow_a_corrected_sample_and_ignore_other_ones(plant, models):
    first = plant.apply(days(100, 120), y=days(100, 120).y)
    xr.testing.assert_identical(plant.apply(days(120, 125)).rmse, first.rmse)
    corrected = days(100, 120).assign(x=days(100, 120).x * 1.1)
    errors = by_numpy(models["first"], corrected)["path"] - corrected.y.values[:, None]
    np.testing.assert_allclose(plant.apply(corrected).rmse, np.sqrt((errors**2).mean(0)), 1e-7)


def test_fields_of_responses_and_paired_methods_share_a_log(plant):
    data = DATA.assign(field=DATA.x[:, :4].rename(f="site") ** 2)
    source, field = write(data.isel(time=slice(100)), plant.folder / "in.zarr"), ["field"]
    mca, pls = str(plant.folder / "mca"), str(plant.folder / "pls")
    fitted(source, mca, model={"method": "mca", "n_components": 2}, y={"variables": field})
    fitted(source, pls, model=PLS, y={"variables": field})
    first, second, third = (data.isel(time=slice(at, at + 10)) for at in (100, 110, 120))
    before = plant.apply(first, mca, y=first)
    plant.apply(second, "first", y=second)
    log = plant.apply(third, pls, y=third)
    np.testing.assert_array_equal(log.y_scores[:10, :2], before.y_scores)
    np.testing.assert_array_equal(log.observed.sel(response="y")[10:20], second.y)
    np.testing.assert_array_equal(log.observed.drop_sel(response="y")[20:], third.field)
    mean_squares = ((log.observed - log.predictions) ** 2).mean("time")
    np.testing.assert_allclose(log.rmse[-1], np.sqrt(mean_squares))


def test_a_lab_value_is_corrected_but_not_erased(plant):
    plant.apply(days(100, 104), y=days(100, 104).y)
    corrected = days(100, 104).y.copy(data=[np.nan, 7, np.nan, np.nan])
    log = plant.apply(days(100, 104), y=corrected)
    np.testing.assert_array_equal(log.observed, corrected.fillna(days(100, 104).y))
    with pytest.raises(InputError, match="y at time=1900-04-12 is infinite"):
        plant.apply(days(100, 104), y=corrected * np.inf)
    xr.testing.assert_equal(load(plant.log), log)


def test_classes_accumulate(plant, tmp_path):
    grades = np.array(["low", "mid", "top"], object)[pd.qcut(DATA.y.values, 3, labels=False)]
    data, models = DATA.assign(y=("time", grades)), []
    for left_out in ("low", "top"):
        source = write(data.isel(time=grades != left_out), tmp_path / "train.zarr", 300)
        models.append(str(tmp_path / f"without {left_out}"))
        fitted(source, models[-1], model={"method": "plsda", "n_components": 2})
    unknown = data.y[:50].copy(data=np.full(50, "", object))
    first = plant.apply(data.isel(time=slice(50)), models[0], y=unknown)
    log = plant.apply(data.isel(time=slice(50, 100)), models[1], y=data.y)
    assert log["class"].values.tolist() == ["mid", "top", "low"]
    xr.testing.assert_equal(log.predicted_class[:50], first.predicted_class)
    counts = pd.crosstab(grades[:100], log.predicted_class.values.astype(object))
    np.testing.assert_array_equal(log.confusion, counts.loc[log["class"], log["class"]])
    with pytest.raises(InputError, match="--full"):
        plant.apply(days(100, 110))
    known = data.isel(time=np.flatnonzero(grades != "low")[:20])
    plant.apply(known, models[0], y=known, full=True)
    observed = plant.apply(known, models[1]).observed
    np.testing.assert_array_equal(observed, observed["class"].values == known.y.values[:, None])


@pytest.mark.parametrize("place", ["local", "s3"])
def test_an_append_writes_only_the_last_chunk(request, models, tmp_path, place):
    n, live = 35_000, tmp_path / "live.zarr"  # the last chunk of the log has room
    data = DATA.isel(time=np.arange(n + 2) % 300)
    data["time"] = pd.date_range("2020", periods=n + 2, freq="min")
    log = (
        Location.parse(tmp_path if place == "local" else request.getfixturevalue("s3_url")) / "log"
    )
    write(data.isel(time=slice(n)), live, 2000)
    run_apply(models["first"], str(live), log.url, y=str(live))
    for row, add in ((n, append), (n + 1, write))[: 2 if place == "local" else 1]:
        before = dict(log.files())
        add(data.isel(time=[row]), live)
        outcome = run_apply(models["first"], str(live), log.url, y=str(live))
        assert outcome.header["bytes_read"] <= 2000 * 12 * 8
        after = dict(log.files())
        assert after.keys() == before.keys()
        if place == "local":
            written = [k for k in after if "/c/" in k and after[k].modified != before[k].modified]
            assert max(pd.Series(map(os.path.dirname, written)).value_counts()) == 1
    result, data = load(log.url), data.isel(time=slice(row + 1))
    np.testing.assert_array_equal(result.time, data.time)
    np.testing.assert_array_equal(result.observed, data.y)
    np.testing.assert_allclose(result.q, by_numpy(models["first"], data)["q"], 1e-7)


def test_a_back_fill_of_a_long_log_moves_the_later_chunks(plant, models):
    data = DATA.isel(time=np.arange(50_000) % 300)
    data["time"] = pd.date_range("2020", periods=50_000, freq="min")
    late = [17_000, 33_000, 33_001]
    source = write(data.drop_isel(time=late), plant.folder / "long.zarr", 5000)
    run_apply(models["first"], source, plant.log)
    log = plant.apply(data.isel(time=late))
    assert (plant.outcome.header["n_new_samples"], plant.outcome.first_new) == (3, 17_000)
    np.testing.assert_array_equal(log.time, data.time)
    np.testing.assert_allclose(log.q, by_numpy(models["first"], data)["q"], 1e-7)

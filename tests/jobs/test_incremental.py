"""A fit redoes what changed, and nothing else."""

import logging

import numpy as np
import pytest
from fitting import header, load
from rig import (
    PLS,
    Meddler,
    afresh,
    append,
    assert_same,
    bytes_read_by,
    eigenvalues,
    fitted,
    forbid_reading,
    job,
    series,
    small_blocks,  # noqa: F401
    stored,
    write,
)

from latent_stream.jobs.fit import run_fit

pytestmark = pytest.mark.usefixtures("small_blocks")
ROW = 12 * 8


@pytest.fixture
def source(tmp_path):
    return write(series(130).isel(time=slice(110)), tmp_path / "in.zarr")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.zarr"


def test_reads_as_the_system_counts_them(tmp_path, out):
    data = series(10_250, 100)
    source = write(data.isel(time=slice(10_050)), tmp_path / "in.zarr", rows=250)

    def reads(**settings):
        return bytes_read_by(lambda: run_fit(job(source, out, scores=False, **settings)))

    first = reads()
    assert first > 7e6
    assert reads() < 0.01 * first
    append(data.isel(time=slice(10_050, None)), source)
    assert reads() < 0.15 * first
    np.testing.assert_allclose(load(out).explained_variance, eigenvalues(data.x), 1e-9)
    assert reads(limits={"confidence": 0.99}) < 0.05 * first
    assert reads(model={"n_components": 4}) < 0.05 * first


def test_unchanged_input_leaves_the_result_alone(source, out, caplog):
    first = run_fit(job(source, out))
    with caplog.at_level(logging.INFO):
        again = run_fit(job(source, out, compute={"threads": 2}))
    assert not again.changed
    assert again.header["run_id"] == first.header["run_id"]
    assert "unchanged" in caplog.text


def with_gaps(data):
    data.x.values[[3, 50, 105, 120], [1, 2, 3, 4]] = np.nan


def with_mask(data):
    data.x.values[:, 5] = data.x.values[7] = data.y.values[9] = np.nan


@pytest.mark.parametrize(
    ("prepare", "encoding", "settings"),
    [
        (None, {}, {}),
        (None, {"x": {"chunks": (5, 6), "shards": (20, 12)}}, {}),
        (None, {"y": {"chunks": (1000,)}}, {"model": PLS}),
        (None, {}, {"model": PLS, "x": {"sample_weights": "w", "scale": "std"}}),
        (None, {}, {"model": PLS, "validation": {"folds": 3, "scheme": "interleaved"}}),
        (None, {}, {"x": {"select": {"time": {"from": "1900-01-08"}, "f": [0, 20, 30, 70]}}}),
        (with_gaps, {}, {"model": PLS | {"missing": "nipals"}}),
        (with_mask, {}, {"model": PLS}),
    ],
    ids=["plain", "shards", "y whole", "weights", "folds", "select", "gaps", "mask"],
)
def test_an_append_equals_a_refit(tmp_path, out, prepare, encoding, settings):
    data = series(130)
    if prepare:
        prepare(data)
    source = write(data.isel(time=slice(110)), tmp_path / "in.zarr", **encoding)
    fitted(source, out, scores=False, **settings)
    append(data.isel(time=slice(110, None)), source)
    result = fitted(source, out, scores=False, **settings)
    assert_same(result, afresh(source, scores=False, **settings))
    read_again = 4 if prepare is with_gaps else 0  # a model holds no rows, also none with gaps
    assert 0 < header(result)["bytes_read"] <= (30 + read_again) * (ROW + 8)


@pytest.mark.parametrize("method", ["pls", "plsda"])
def test_an_append_leaves_replicates_and_classes_in_their_interleaved_folds(tmp_path, out, method):
    data, specimen = series(130), np.arange(130) // 3
    data = data.assign_coords(specimen=("time", specimen))
    data["y"] = "time", specimen % 5 // 2
    settings = {"model": PLS | {"method": method}}
    settings["validation"] = {"folds": 3, "scheme": "interleaved"}
    source = write(data.isel(time=slice(110)), tmp_path / "in.zarr")
    before = fitted(source, out, **settings).fold
    fitted(source, out, scores=False, **settings)
    append(data.isel(time=slice(110, None)), source)
    result, refit = fitted(source, out, scores=False, **settings), afresh(source, **settings)
    np.testing.assert_allclose(result.rmsecv, refit.rmsecv)
    np.testing.assert_array_equal(refit.fold[:110], before)
    for_confusion = 130 * ROW * (method == "plsda")
    assert header(result)["bytes_read"] - for_confusion <= 50 * (ROW + 8)


@pytest.mark.parametrize("rows", [20, 1000])
@pytest.mark.parametrize("lag", [0, 4])
def test_responses_in_another_store_may_lag(tmp_path, out, rows, lag):
    data = series(130)
    x = write(data[["x"]].isel(time=slice(110)), tmp_path / "x.zarr")
    y = write(data[["y"]].isel(time=slice(110 - lag)), tmp_path / "y.zarr", rows)
    settings = {"model": PLS, "y": {"store": y}, "scores": False}
    fitted(x, out, **settings)
    append(data[["x"]].isel(time=slice(110, None)), x)
    append(data[["y"]].isel(time=slice(110 - lag, None)), y)
    result = fitted(x, out, **settings)
    assert_same(result, afresh(x, **settings))
    # Six rows of the last chunk are too few to leave out of the saved moments alone.
    assert header(result)["bytes_read"] <= (50 if lag else 30) * (ROW + 8)


def test_files_added_to_a_glob(tmp_path, out):
    data = series(120)
    for i in range(6):
        data.isel(time=slice(20 * i, 20 * i + 20)).to_netcdf(tmp_path / f"part{i}.nc")
        if i >= 3:
            result = fitted(tmp_path / "part*.nc", out, scores=False)
    np.testing.assert_allclose(result.explained_variance, eigenvalues(data.x), 1e-9)
    assert header(result)["bytes_read"] <= 40 * ROW
    data.x.values[3] += 50
    data.isel(time=slice(20)).to_netcdf(tmp_path / "part0.nc")
    result = fitted(tmp_path / "part*.nc", out, scores=False)
    np.testing.assert_allclose(result.explained_variance, eigenvalues(data.x), 1e-9)


def test_a_masked_feature_that_gains_values(tmp_path, out):
    data = series(130)
    data.x.values[:110, 5] = np.nan
    source = write(data.isel(time=slice(110)), tmp_path / "in.zarr")
    fitted(source, out, model={"missing": "drop"})
    append(data.isel(time=slice(110, None)), source)
    result = fitted(source, out, model={"missing": "drop"})
    np.testing.assert_allclose(result.explained_variance, eigenvalues(data.x[110:]), 1e-9)


def assign(name, where, value):
    return lambda source: stored(source, name).__setitem__(where, value)


CHANGES = {
    "old cell": assign("x", (3, 3), 40.0),
    "last chunk": assign("x", (105, 3), 40.0),
    "response": assign("y", 3, 400.0),
    "weight": assign("w", 3, 9.0),
    "feature label": assign("f", 3, 35),
    "sample label": assign("time", 0, -5),
    "chunk emptied": assign("x", slice(20, 40), np.nan),
    "scale_factor": lambda source: stored(source).attrs.update(scale_factor=2.0),
    "time units": lambda source: stored(source, "time").attrs.update(units="days since 1950-01-01"),
    "shortened": lambda source: [
        (a := stored(source, name)).resize((70, *a.shape[1:])) for name in ("x", "y", "w", "time")
    ],
}


def test_every_change_of_the_input_is_noticed(source, out):
    settings = {"model": PLS, "x": {"sample_weights": "w"}}
    fitted(source, out, **settings)
    for name, change in CHANGES.items():
        change(source)
        assert run_fit(job(source, out, **settings)).changed, name
        assert_same(load(out), afresh(source, **settings))


def test_every_change_of_settings_is_noticed(source, out):
    changes = [
        {"x": {"select": {"f": {"from": 0, "to": 50}}}},
        {"x": {"select": {"f": {"from": 60, "to": 110}}}},
        {"x": {"preprocess": [{"step": "snv"}]}},
        {"x": {"preprocess": [{"step": "detrend"}]}},
        {"x": {"sample_weights": "w"}},
        {"validation": {"folds": 3, "scheme": "random", "seed": 1}},
        {"validation": {"folds": 3, "scheme": "random", "seed": 2}},
    ]
    for settings in changes:
        result = fitted(source, out, model=PLS, scores=False, **settings)
        clean = afresh(source, model=PLS, scores=False, **settings)
        assert_same(result, clean)


def test_settings_that_the_moments_answer_cost_no_read(source, out, monkeypatch):
    settings = {"x": {"scale": "std"}, "model": {"n_components": 2}, "scores": False}
    expected = afresh(source, **settings)
    fitted(source, out, scores=False)
    with monkeypatch.context() as patch:
        forbid_reading(patch, source)
        assert_same(fitted(source, out, **settings), expected)
    append(series(130).isel(time=slice(110, None)), source)
    assert header(fitted(source, out, **settings))["bytes_read"] == 30 * ROW


def test_full_and_damaged_progress_read_everything(source, out):
    first = fitted(source, out, scores=False)
    assert header(fitted(source, out, scores=False, full=True))["bytes_read"] == 110 * ROW
    for file in (out / "_progress").glob("*.npz"):
        file.write_bytes(file.read_bytes()[:500])
    result = fitted(source, out, scores=False, model={"n_components": 4})
    assert header(result)["bytes_read"] == 110 * ROW
    np.testing.assert_allclose(result.explained_variance[:3], first.explained_variance, 1e-9)


def test_every_solver_follows_an_append(source, out, solver, caplog):
    data, settings = series(130), {"model": {"solver": solver}}
    fitted(source, out, **settings)
    append(data.isel(time=slice(110, None)), source)
    with caplog.at_level(logging.INFO):
        result = fitted(source, out, **settings)
    np.testing.assert_allclose(result.explained_variance, eigenvalues(data.x), 1e-7)
    np.testing.assert_allclose(
        result.scores, (data.x - data.x.mean("time")).dot(result.loadings, "f"), 0, 1e-5
    )
    assert ("refit" in caplog.text) == (solver != "covariance")


def test_signs_are_kept_and_drift_is_recorded(tmp_path, out):
    data, rng = series(200, 2), np.random.default_rng(0)
    directions = np.repeat([[1, -0.9], [0.7, -1]], 100, axis=0)
    data.x.values[:] = rng.standard_normal((200, 1)) * directions
    source = write(data.isel(time=slice(100)), tmp_path / "in.zarr")
    before = fitted(source, out, model={"n_components": 1}).loadings.values[0]
    append(data.isel(time=slice(100, None)), source)
    result = fitted(source, out, model={"n_components": 1})
    fresh = afresh(source, model={"n_components": 1})
    np.testing.assert_allclose(result.loadings, -fresh.loadings)
    angle = np.degrees(np.arccos(before @ result.loadings.values[0]))
    assert 1 < angle < 20
    np.testing.assert_allclose(result.component_drift, [angle])


def test_samples_that_arrive_during_a_run_wait_for_the_next(source, out):
    data = series(130)
    grow = Meddler(lambda: append(data.isel(time=slice(110, None)), source))
    result = fitted(source, out, runner=grow)
    assert grow.acted
    np.testing.assert_array_equal(result.time, data.time[:110])
    np.testing.assert_allclose(result.explained_variance, eigenvalues(data.x[:110]), 1e-9)
    np.testing.assert_allclose(fitted(source, out).explained_variance, eigenvalues(data.x), 1e-9)


@pytest.mark.parametrize("row", [3, 90])
def test_a_rewrite_during_a_run_starts_it_again(source, out, tune, row):
    tune(restart_delays=(0,))
    result = fitted(source, out, runner=Meddler(lambda: assign("x", row, 40.0)(source)))
    assert stored(source)[row, 0] == 40
    np.testing.assert_allclose(result.explained_variance, eigenvalues(stored(source)[:]), 1e-9)

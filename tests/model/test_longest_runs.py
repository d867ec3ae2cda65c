"""The longest repeats and gaps that a fit learns, against run lengths from itertools."""

from itertools import groupby

import numpy as np
import pytest
from fitting import fit, load
from rig import append, bytes_read_by, fitted, job, series, small_blocks, write  # noqa: F401

from latent_stream.jobs.fit import run_fit

GAPS = {"missing": "nipals"}


def longest(hits):
    return max((len(list(run)) for hit, run in groupby(hits) if hit), default=0)


def assert_learned(model, x):
    """No sample of `x` may be frozen."""
    empty = np.isnan(x).all(1)
    x = x[~empty]
    repeats = [1 + longest(own) for own in (x[1:] == x[:-1]).T]
    np.testing.assert_array_equal(model.longest_repeat, repeats)
    np.testing.assert_array_equal(model.longest_gap, [longest(own) for own in np.isnan(x).T])
    assert (model.longest_outage, model.longest_freeze) == (longest(empty), 1)


def record():
    """Runs that cross the chunks of 20 samples, and the places where the tests append."""
    data = series(200)
    x = data.x.values
    x[15:66, 0], x[95:131, 1], x[118:120, 2], x[140:, 3] = 1, 2, 3, 4
    x[:, 4] = x[:, 4].round()
    x[37:43, 5] = x[108:124, 6] = x[:3, 7] = x[195:, 8] = np.nan
    x[58:62] = x[159:164] = np.nan
    return data


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("solver", "scores"), [("covariance", False), ("covariance", True), ("stream", True)]
)
def test_a_fit_learns_runs_across_chunks(solver, scores, tmp_path):
    source = write(data := record(), tmp_path / "in.zarr")
    model = fitted(source, tmp_path / "out.zarr", model=GAPS | {"solver": solver}, scores=scores)
    assert_learned(model, data.x.values)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("gaps", [False, True])
def test_updates_learn_what_a_refit_does(gaps, tmp_path):
    data, done = record(), 100
    data = data if gaps else data.assign(x=data.x.fillna(series(200, seed=3).x))
    source = write(data.isel(time=slice(done)), tmp_path / "in.zarr")
    for stop in (100, 110, 120, 161, 200):
        if stop > done:
            append(data.isel(time=slice(done, done := stop)), source)
        model = fitted(source, tmp_path / "out.zarr", model=GAPS, scores=False)
        assert_learned(model, data.x.values[:stop])


def test_an_update_keeps_the_runs_of_samples_that_it_does_not_read(tmp_path):
    data = series(10_250, 100)
    data.x.values[300:340, 0], data.x.values[9_900:10_100, 1] = 1, 2
    source = write(data.isel(time=slice(10_050)), tmp_path / "in.zarr", rows=250)
    config = job(source, tmp_path / "out.zarr", scores=False)
    assert run_fit(config).header["passes"] == 1
    append(data.isel(time=slice(10_050, None)), source)
    assert bytes_read_by(lambda: run_fit(config)) < 0.15 * data.x.nbytes
    assert_learned(load(tmp_path / "out.zarr"), data.x.values)


def test_frozen_samples_are_no_repeats_of_a_feature():
    x = series(60).x.values
    x[20:27] = x[20]
    model = fit(x, n_components=2)
    assert model.longest_freeze == 7
    assert (model.longest_repeat == 1).all()


def test_every_lag_has_the_runs_of_its_feature():
    data = series(80).x
    data[30:37, 2] = 5
    model = fit(data, x={"preprocess": [{"step": "lag", "lags": [0, 2]}]}, n_components=2)
    np.testing.assert_array_equal(model.longest_repeat.isel(f=2), [7, 7])
    assert (model.longest_repeat.drop_isel(f=2) == 1).all()


@pytest.mark.parametrize("solver", ["gram", "stream"])
def test_repeats_stay_unknown_where_finding_them_would_take_another_pass(solver, tmp_path):
    source = write(series(60, 300), tmp_path / "in.zarr")
    model = fitted(source, tmp_path / "out.zarr", model={"solver": solver}, scores=False)
    assert model.longest_repeat.isnull().all()
    assert (model.longest_gap == 0).all()

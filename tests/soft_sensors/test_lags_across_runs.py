"""New samples take their lags from the input's past or from the log, and never from the model."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from fitting import load, save
from plant import readings

from latent_stream import PCA, PLS
from latent_stream.errors import InputError
from latent_stream.inputs import kept_rows
from latent_stream.inputs.kept_rows import InputEnd, KeptRows
from latent_stream.jobs.apply import run_apply
from latent_stream.matrix.data_matrix import DataMatrix
from latent_stream.matrix.field import Field

TAGS, QUALITY = readings(2)
X = xr.DataArray(TAGS, dims=["time", "tag"], name="reading")
LAGS = [0, 1, 3]
STEP = [{"step": "lag", "lags": LAGS}]


def saved(estimator, folder, *data):
    estimator.fit(*data).save(path := str(folder / "model.zarr"))
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    y = xr.DataArray(QUALITY[:96])
    return saved(PLS(2, preprocess=STEP), tmp_path_factory.mktemp("lags"), X[:96], y)


def applied(model, folder, *nights, **options):
    for night in nights:
        store = save(night, folder / "night.zarr", {"time": 8}, mode="w", **options)
        run_apply(model, store, str(folder / "log.zarr"))
    return load(folder / "log.zarr")


def assert_has_scores_of(log, model, x, times):
    """The log has these samples, with what xarray's `shift` gives them as their past."""
    model = load(model)
    lagged = xr.concat([x.shift(time=lag) for lag in LAGS], pd.Index(LAGS, name="lag"))
    centred = lagged.sel(time=times) - model.x_mean
    expected = xr.dot(centred, model.get("projection", model.loadings), dim=model.x_mean.dims)
    np.testing.assert_array_equal(log.time, times)
    np.testing.assert_allclose(log.scores, expected.transpose(*log.scores.dims), atol=1e-6)


def test_inputs_without_their_past_give_the_scores_of_the_whole_record(model, tmp_path):
    """Two inputs are shorter than the longest lag, and one has its tags in another order."""
    nights = X[96:120], X[120:121], X[121:123, ::-1], X[123:150]
    assert_has_scores_of(applied(model, tmp_path, *nights), model, X, X.time[99:150])


def test_the_model_gives_no_past(model, tmp_path):
    with pytest.raises(InputError, match="full past"):
        applied(model, tmp_path, X[96:99])


def test_no_lag_reaches_across_an_outage_and_a_late_file_finds_its_past(model, tmp_path):
    log = applied(model, tmp_path, X[96:110], X[111:130], X[140:150])
    assert_has_scores_of(log, model, X, X.time[np.r_[99:110, 112, 114:130, 143:150]])
    log = applied(model, tmp_path, X[130:140], X[150:155])
    assert_has_scores_of(log, model, X, X.time[np.r_[99:110, 112, 114:140, 143:155]])


def test_a_model_with_other_tags_scores_the_same_night_again(model, tmp_path):
    applied(model, tmp_path, X[96:110], X[110:120])
    fewer = X[:, [5, 0, 2]]
    other = saved(PCA(2, preprocess=STEP), tmp_path, fewer[:96])
    log = applied(other, tmp_path, X[110:120])
    assert_has_scores_of(log.isel(time=slice(11, None)), other, fewer, X.time[110:120])


def test_packed_months_of_several_sites(tmp_path):
    months = xr.date_range("2001", periods=48, freq="MS", calendar="360_day")
    values = TAGS.values[:96].reshape(48, 2, 8).round(2)
    x = xr.DataArray(values, {"time": months}, ["time", "site", "tag"], "reading")
    model = saved(PCA(2, preprocess=STEP, sample_dims=["time", "site"]), tmp_path, x[:30])
    for night, scale in ((x[30:40], 0.01), (x[40:], 0.005)):
        packing = {"dtype": "int16", "scale_factor": scale, "_FillValue": -1}
        log = applied(model, tmp_path, night, encoding={"reading": packing})
    assert_has_scores_of(log, model, x, x.time[33:])


@pytest.mark.parametrize(
    ("room", "expected"), [(3, [13, 98, 99]), (6, [8, 9, 12, 13, 98, 99]), (1000, None)]
)
def test_the_latest_rows_stay_first_and_then_those_around_the_input(monkeypatch, room, expected):
    monkeypatch.setattr(kept_rows, "MOST_BYTES", 8 * room)
    times, own = np.arange(100), np.arange(10, 14)
    record = DataMatrix({"t": 4}, (Field.of("x", -1.0 * own[:, None], ("t", "f"), {"t": 4}),))
    kept = InputEnd(record, 10, own[2:], 2, KeptRows(times, 1.0 * times[:, None, None])).to_keep()
    assert kept.times.tolist() == (expected or [8, 9, 12, 13, *range(40, 100)])
    signs = np.where(np.isin(kept.times, own), -1, 1)
    np.testing.assert_array_equal(kept.values.ravel(), signs * kept.times)

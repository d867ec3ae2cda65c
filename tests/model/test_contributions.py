import numpy as np
import pandas as pd
import pytest
import textbook
import xarray as xr
from fitting import planted
from numpy.testing import assert_allclose

import latent_stream
from latent_stream import CCA, MCA, PCA, PCR, PLS, PLSDA
from latent_stream.model.history import History
from latent_stream.storage.location import Location

X = planted(120, 8, rank=3, noise=0.3)
Y = X @ np.random.default_rng(1).normal(size=(8, 3))
TRAIN, NEW = X[:100], X[100:] + np.eye(20, 8) * 9


def holed(values, share=0.1):
    return np.where(np.random.default_rng(2).random(values.shape) < share, np.nan, values)


def assert_sums(model, new):
    t2, q = (np.reshape(terms, (len(terms), -1)) for terms in model.contributions(new))
    logged = model.monitor(new)
    assert_allclose(t2.sum(1)[-len(logged.t2) :], logged.t2, rtol=1e-9)
    assert_allclose(np.abs(q).sum(1)[-len(logged.q) :], logged.q, rtol=1e-9)
    assert np.isfinite(logged.q).all()


@pytest.mark.parametrize("estimator", [PCA, PLS])
def test_the_terms_are_the_textbook_ones(estimator):
    method = estimator.__name__.lower()
    plain = textbook.fit(TRAIN, Y[:100, 0], method=method, n_components=2, scale="std")
    x, scores = (NEW - plain.x_mean) / plain.x_scale, plain.transform(NEW)
    rotation = plain.weights @ np.linalg.inv(plain.loadings.T @ plain.weights)
    residuals = x - scores @ plain.loadings.T
    found = estimator(2, scale="std").fit(TRAIN, Y[:100, 0]).contributions(NEW)
    assert_allclose(found.t2, x * (scores / plain.scores.var(0, ddof=1) @ rotation.T), atol=1e-7)
    assert_allclose(found.q, np.sign(residuals) * residuals**2, atol=1e-7)


@pytest.mark.parametrize("estimator", [PCA, PCR, PLS, PLSDA, MCA, CCA])
def test_every_methods_terms_sum_to_its_statistics_with_gaps(estimator):
    y = Y[:100, 0] > np.median(Y[:, 0]) if estimator is PLSDA else Y[:100]
    options = {"n_pcs": 3} if estimator is CCA else {}
    assert_sums(estimator(2, limits_method="classical", **options).fit(TRAIN, y), holed(NEW))


@pytest.mark.parametrize(
    ("options", "train"),
    [
        ({"preprocess": ["snv"]}, holed(TRAIN, 0.03)),
        ({"missing": "nipals"}, holed(TRAIN, 0.03)),
        ({"preprocess": [{"step": "lag", "lags": [0, 2]}]}, TRAIN),
        ({"rotation": "varimax"}, TRAIN),
    ],
)
def test_the_terms_sum_to_the_statistics_after_steps(options, train):
    assert_sums(PCA(2, limits_method="classical", **options).fit(train), holed(NEW))


def test_a_missing_feature_adds_nothing_to_q_and_an_empty_sample_has_no_terms():
    new = NEW.copy()
    new[0, 3] = new[1] = np.nan
    t2, q = PCA(2).fit(TRAIN).contributions(new)
    assert q[0, 3] == 0
    assert np.isnan(t2[1]).all()
    assert np.isnan(q[1]).all()


@pytest.mark.parametrize("move", [-0.01, 0.01])
def test_a_constant_that_moves_leads_q_with_the_sign_of_its_move(move):
    model = PCA(2, scale="std").fit(np.column_stack([TRAIN, np.full(100, 7.0)]))
    new = np.column_stack([X[100:], np.full(20, 7 + move)])
    assert_sums(model, new)
    assert (model.contributions(new).q[:, -1] * np.sign(move) > model.result_.q_limit.item()).all()


def test_the_terms_come_in_the_container_of_x():
    time = pd.date_range("2025", periods=120, freq="h", name="time")
    table = pd.DataFrame(X, time, list("abcdefgh"))
    model = PCA(2).fit(table)
    q = model.contributions(table.iloc[:, ::-1]).q
    pd.testing.assert_frame_equal(q, pd.DataFrame(model.contributions(X).q, time, table.columns))

    coords = {"time": time, "lat": [0, 10], "lon": [1, 2, 3, 4]}
    field = xr.DataArray(X.reshape(-1, 2, 4), coords, name="sst", attrs={"units": "K"})
    field = field.where((field.lat > 0) | (field.lon > 1))
    lazy = PCA(2).fit(field).contributions(field.chunk(time=50)).t2
    assert lazy.chunks
    assert lazy.dims == field.dims
    assert not lazy.attrs
    assert lazy.isnull().equals(field.isnull())
    expected = PCA(2).fit(X[:, 1:]).contributions(X[:, 1:]).t2
    assert_allclose(lazy.values.reshape(120, 8)[:, 1:], expected, atol=1e-8)


def test_the_monitoring_settings_are_arguments_that_a_saved_model_keeps(tmp_path):
    arguments = {"window": 50, "consecutive": 3, "keep": 2}
    model = PCA(2, **arguments).fit(X)
    assert_allclose(model.mean_, X[-50:].mean(0))
    for count in (3, 4, 5):
        PCA(count).fit(X).save(tmp_path / "model.zarr")
    model.save(tmp_path / "model.zarr")
    assert len(History.of(Location.parse(tmp_path / "model.zarr")).earlier) == 2
    assert arguments.items() <= latent_stream.load(tmp_path / "model.zarr").get_params().items()


def test_a_window_takes_the_latest_rows_of_y_too():
    expected = textbook.fit(X[-50:], Y[-50:, 0], method="pls", n_components=2).predict(NEW)
    assert_allclose(PLS(2, window=50).fit(X, Y[:, 0]).predict(NEW), expected[:, 0])


def test_lab_values_join_the_nearest_sample():
    time = pd.date_range("2025", periods=120, freq="h", name="time")
    lab = pd.Series(Y[::2, 0], time[::2] + pd.Timedelta("7min"))
    model = PLS(2, match={"nearest": "10min"}).fit(pd.DataFrame(X, time), lab)
    expected = textbook.fit(X[::2], lab, method="pls", n_components=2).predict(NEW)
    assert_allclose(model.predict(NEW), expected[:, 0])

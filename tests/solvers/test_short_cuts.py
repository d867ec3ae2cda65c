"""The quicker ways that large data takes, at sizes where the plain answer can be had."""

import tracemalloc
from dataclasses import replace

import fitting
import numpy as np
import pandas as pd
import pytest
import textbook
import xarray as xr
from numerics import (
    fit_both,
    methods,
    regression,
    with_spectrum,
)
from scipy.signal import savgol_filter
from textbook import assert_close, assert_model

from latent_stream.errors import InputError
from latent_stream.preprocessing.savgol import Savgol
from latent_stream.preprocessing.spectra import Spectrum


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_scores_of_many_folds_take_little_memory():
    x, y = regression(20_000, 30)
    options = {"method": "pcr", "solver": "stream", "compute": {"threads": 1}}
    assert peak_bytes(lambda: fitting.fit(x, y, validation={"folds": 30}, **options)) < 50 * 2**20


@methods
@pytest.mark.parametrize("masked", [slice(8180, 8200), slice(1, None, 5)], ids=["few", "many"])
def test_masked_and_weighted_rows_wider_than_a_panel(method, masked, tune):
    tune(block_bytes=10**6)
    x, y = regression(50, 10_400, 2)
    x[:, masked] = np.nan
    options = {"method": method, "solver": "stream", "weights": np.linspace(1, 3, 50)}
    assert_model(*fit_both(x, y, n_components=4, **options))


@pytest.fixture
def large(tune):
    tune(expensive_cells=0, block_bytes=50_000)


@methods
def test_a_look_at_the_first_blocks_saves_a_pass(large, method, tune):
    singular = np.maximum(0.8 ** np.arange(300) * (np.arange(300) < 16), 3e-3)
    x = with_spectrum(900, 300, singular)
    y = x @ np.random.default_rng(1).standard_normal(300)[:, None] + 1e-3 * x[::-1, :1]
    result, expected = fit_both(x, y, method=method, solver="stream", n_components=10)
    assert_model(result, expected)
    tune(block_bytes=x.nbytes)
    blind, _ = fit_both(x, y, method=method, solver="stream", n_components=10)
    assert fitting.header(result)["passes"] < fitting.header(blind)["passes"]


@methods
def test_a_slow_spectrum_in_a_store_gets_wider_blocks(large, method, tune, tmp_path):
    tune(hold_in_memory=False, block_bytes=10**6)
    x = with_spectrum(1600, 1200, np.arange(1, 1201) ** -0.5) + 280
    y = None if method == "pca" else x @ x[:2].T - x @ x[2:4].T
    store = fitting.save(x, tmp_path / "x", {"sample": 100})
    result = fitting.fit(store, y, method=method, solver="stream", n_components=10)
    assert_model(result, textbook.fit(x, y, method=method, n_components=10), 1e-7)
    assert fitting.header(result)["passes"] <= (7 if method == "pls" else 6) + 1  # and the scores


@pytest.mark.parametrize(("power", "solver"), [(4, "stream"), (0.3, "gram")])
def test_the_first_look_chooses_between_two_close_plans(large, tune, power, solver):
    def stream_first(plan):
        plans = {own.solver: own for own in reversed((plan, *plan.others))}
        rival = replace(plans["gram"], seconds=1.1 * plans["stream"].seconds)
        return replace(plans["stream"], others=(rival,))

    tune(revise_plan=stream_first)
    x = with_spectrum(400, 600, np.arange(1.0, 101) ** -power)
    result = fitting.fit(x, n_components=3, compute={"threads": 2})
    assert fitting.header(result)["solver"] == solver
    assert_model(result, textbook.fit(x, None, method="pca", n_components=3))


@pytest.mark.parametrize("gappy", [False, True])
@pytest.mark.parametrize("order", [("climatology", "detrend"), ("detrend", "climatology")])
def test_consecutive_baselines_share_a_pass(order, gappy, tune):
    """The anomalies are a millionth of the mean. With a gap, each step needs a pass of its own."""
    time, rng = pd.date_range("2000-01", periods=100, freq="MS"), np.random.default_rng(0)
    days, weights = np.asarray((time - time[0]).days), rng.uniform(1, 3, 100)
    x = 280 + rng.random((12, 20))[time.month - 1] + 1e-3 * days[:, None]
    x += 3e-4 * rng.standard_normal(x.shape)
    x[:, 3] = x[7] = np.nan
    x[50, 5] = np.nan if gappy else x[50, 5]
    data = xr.Dataset({"x": (("time", "cell"), x), "w": ("time", weights)}, {"time": time})

    steps, labels = [{"step": kind} for kind in order], []
    tune(on_pass=lambda reduction, summary: labels.append(reduction.label))
    settings = {"variables": "x", "sample_weights": "w", "preprocess": steps}
    result = fitting.fit(data, x=settings, solver="covariance", missing="nipals", n_components=2)
    rows = np.flatnonzero(~np.isnan(x[:, 5]))
    terms = {"climatology": np.eye(12)[time.month - 1], "detrend": np.c_[np.ones(100), days]}
    left, roots = x[rows, 5], np.sqrt(weights[rows])
    for i, kind in enumerate(order):
        own = terms[kind][rows]
        expected = np.linalg.lstsq(own * roots[:, None], left * roots)[0]
        found = result[f"step{i + 1}_{kind}"].isel(cell=5)
        np.testing.assert_allclose(own @ found.values, own @ expected, rtol=0, atol=1e-10)
        left = left - own @ expected
    assert labels.count("preprocessing") == 1 + gappy


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("spectrum", ["steep", "level"])
def test_wide_passes_of_pls_keep_their_accuracy(large, spectrum, seed):
    rng, order = np.random.default_rng(seed), np.arange(150)
    level = np.maximum(0.8**order * (order < 16), 1e-3)
    x = with_spectrum(600, 150, 0.2**order if spectrum == "steep" else level, seed)
    y = x @ rng.standard_normal((150, 1))
    y += (spectrum == "steep") * 0.01 * y.std() * rng.standard_normal(y.shape)
    assert_model(*fit_both(x, y, method="pls", solver="stream", n_components=10), 5e-8)


@methods
@pytest.mark.parametrize("scale", ["none", "std"])
@pytest.mark.parametrize("start", ["empty", "constant", "gappy", "unrelated", "faint"])
def test_first_blocks_that_mislead(large, method, scale, start):
    x, y = regression(600, 200, rank=8)
    if start == "unrelated":  # the strongest component is on other rows and other columns
        x[:200, 100:] = x[200:, :100] = 0
        x[:200, :100] -= x[:200, :100].mean(0)
        x[200:, 100:] = 5 * (x[200:, 100:] - x[200:, 100:].mean(0))
    elif start == "faint":
        x[:200, :5] *= 1e-9
    elif start == "gappy":
        x[:200, 3] = np.nan
    else:
        x[:200] = np.nan if start == "empty" else 7.0
    options = {"method": method, "solver": "stream", "n_components": 6, "scale": scale}
    result, expected = fit_both(x, y, **options)
    if start == "empty":
        expected = fit_both(x[200:], y[200:], **options)[1]
    assert_model(result, expected, 1e-6)


@methods
def test_a_pass_that_the_basis_takes_only_in_part_does_not_end_the_search(large, method):
    """Weak components at the edge of the noise, with columns of very different sizes."""
    for seed in range(12):
        rng, order = np.random.default_rng(seed), np.arange(100)
        singular = np.maximum(0.95**order * (order < 8), 1e-3 * rng.uniform(0.3, 1, 100))
        x = with_spectrum(600, 100, singular, seed)
        y = x @ rng.standard_normal((100, 3)) + 0.05 * rng.standard_normal((600, 3))
        x *= 10 ** rng.uniform(-3, 3, 100)
        assert_model(*fit_both(x, y, method=method, solver="stream", n_components=10), 1e-7)


def test_a_mask_hides_neither_a_value_nor_an_infinity(solver):
    x = fitting.planted(30, 8)
    x[:, 2] = x[3:, 5] = np.nan
    assert_model(*fit_both(x, None, method="pca", solver=solver, n_components=2), 1e-6)
    x[:, 5] = np.nan
    x[4, 5] = np.inf
    with pytest.raises(InputError, match="infinite"):
        fitting.fit(x, solver=solver)


@pytest.mark.parametrize(
    ("window", "order", "deriv"), [(3, 0, 0), (3, 2, 2), (11, 2, 1), (15, 4, 3), (51, 3, 2)]
)
def test_the_savgol_filter_is_scipys(window, order, deriv):
    spectra = (Spectrum(0, (1, window, 1)),)
    step = Savgol(
        name="step1",
        spectra=spectra,
        stretches=((0, window),),
        window=window,
        polyorder=order,
        deriv=deriv,
    )
    expected = savgol_filter(np.eye(window), window, order, deriv)
    assert_close(step.apply(np.eye(window), {}), expected, 1e-10)

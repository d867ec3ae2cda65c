"""The default treatment of gaps: its errors, what it reads, and what it may not see."""

import fitting
import numpy as np
import pytest
import rig
import textbook
import xarray as xr
from clouds import dineof_error, hidden_patches, usable
from numerics import regression, with_gaps
from scipy import signal
from textbook import assert_close, assert_columns, assert_model

from latent_stream import PCA, PLS
from latent_stream.errors import InputError
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.fill import run_fill
from latent_stream.jobs.fit import plan_fit


@pytest.fixture
def fill(tmp_path):
    """Fits a model to some data and fills that, or `new` data. Gives the result and the fill."""

    def run(data, new=None, name="a", **sections):
        paths = [str(tmp_path / f"{name}-{part}.zarr") for part in ("x", "model", "new", "filled")]
        sections.setdefault("model", {"n_components": 3})
        result = fitting.fit_store(fitting.save(data, paths[0]), paths[1], **sections)
        run_fill(paths[1], paths[0] if new is None else fitting.save(new, paths[2]), paths[3])
        return result, fitting.load(paths[3])

    return run


def plant(n=1500, p=24, seed=0):
    """Tags that follow five slow factors, each with a noise of its own size."""
    rng = np.random.default_rng(seed)
    factors = signal.lfilter([0.3], [1, -0.95], rng.standard_normal((n, 5)), axis=0)
    noise = rng.standard_normal((n, p)) * rng.uniform(0.1, 0.6, p)
    return factors * 0.7 ** np.arange(5) @ rng.standard_normal((5, p)) + noise + 20


def hide(truth, hidden):
    return np.where(hidden, np.nan, truth)


def rms(errors):
    return np.sqrt(np.mean(np.square(errors)))


def coverage(filled, truth, hidden):
    return np.mean((abs(filled.x.values - truth) < 1.96 * filled.x_error.values)[hidden])


@pytest.mark.parametrize("share", [0.3, 0.5, 0.7])
@pytest.mark.parametrize("name", ["ostia", "era5", "plant"])
def test_fills_beat_dineof_and_keep_the_eigenvalues(reference, fill, name, share):
    truth, widths = {
        "ostia": lambda: (reference("ostia_monthly").surface_temperature[:, ::2, ::3], (0, 1, 2)),
        "era5": lambda: (reference("era5_t2m_uk").t2m[::5, ::2, ::3], (0, 1.5, 1)),
        "plant": lambda: (plant(), (15, 0)),
    }[name]()
    truth, hidden = usable(np.asarray(truth), hidden_patches(truth.shape, share, widths))
    result, filled = fill(hide(truth, hidden))
    error = rms((filled.x.values - truth)[hidden])
    assert error <= dineof_error(truth, hidden) * (1.1 if share > 0.6 else 1)
    assert 0.88 < coverage(filled, truth, hidden) < 0.99
    assert fitting.header(result)["n_missing_cells"] == hidden.sum()
    if share <= 0.5:
        np.testing.assert_allclose(result.explained_variance, rig.eigenvalues(truth), 0.15)


@pytest.mark.parametrize("share", [0.5, 0.7, 0.85])
@pytest.mark.parametrize("seed", range(2))
def test_a_few_cloudy_scenes_are_never_filled_far_outside_their_range(reference, fill, share, seed):
    truth = reference("ostia_monthly").surface_temperature.values[:12, :10, 200:230]
    truth, hidden = usable(truth, hidden_patches(truth.shape, share, (0, 1, 1), seed))
    values = fill(hide(truth, hidden), model={"n_components": 8})[1].x.values
    assert abs(values - truth.mean()).max() < np.ptp(truth)


@pytest.mark.parametrize("shape", [(80, 12), (24, 60)], ids=["tall", "wide"])
@pytest.mark.parametrize("method", ["pca", "pcr", "pls"])
def test_the_model_is_the_textbook_one_of_the_filled_data(fill, solver, shape, method):
    x, y = regression(*shape)
    x = with_gaps(x, x.size // 8)
    x[:, 2] = x[5] = np.nan
    data = xr.Dataset({"x": fitting.labelled(x), "y": ("sample", y[:, 0])})
    settings = {"method": method, "n_components": 3}
    sections = {"x": {"variables": "x", "scale": "std"}, "model": settings | {"solver": solver}}
    result, filled = fill(
        data, **sections, **({} if method == "pca" else {"y": {"variables": "y"}})
    )
    expected = textbook.fit(
        np.delete(filled.x.values, 5, 0),
        None if method == "pca" else np.delete(y, 5, 0),
        scale="std",
        **settings,
    )
    assert_model(result, expected, 1e-6)


def test_the_fill_depends_on_neither_chunks_nor_units(tune):
    x = with_gaps(plant(120, 10), 150)
    whole = fitting.fit(x, x={"scale": "std"}, n_components=3)
    tune(block_bytes=500)
    x[:, 3] *= 1e-9
    other = fitting.fit(fitting.labelled(x).chunk(sample=7), x={"scale": "std"}, n_components=3)
    assert_close(other.scores, whole.scores, 1e-6)


def test_a_rank_above_the_usual_one_is_found(fill):
    rng = np.random.default_rng(0)
    truth = rng.standard_normal((300, 45)) @ rng.standard_normal((45, 100))
    truth += 0.1 * rng.standard_normal(truth.shape)
    hidden = rng.random(truth.shape) < 0.1
    assert rms((fill(hide(truth, hidden))[1].x.values - truth)[hidden]) < 0.25


def test_data_without_noise_is_filled_exactly(fill):
    truth = fitting.planted(100, 30, rank=3, noise=0)
    assert_close(fill(with_gaps(truth, 600))[1].x, truth, 1e-5)


@pytest.mark.parametrize("shape", [(3, 2), (4, 9), (30, 1), (2, 5)])
def test_tiny_data(solver, shape):
    x = with_gaps(fitting.planted(*shape), 1)
    result = fitting.fit(x, n_components=1, solver=solver)
    assert 0 < result.explained_variance.item() < 3 * np.nanvar(x, 0, ddof=0).sum()


def test_fill_leaves_observed_cells_and_labels_as_they_are(reference, fill):
    truth = reference("ostia_monthly")[["surface_temperature"]].isel(longitude=slice(150, 300, 3))
    field = truth.surface_temperature
    hidden = hidden_patches(field.shape, 0.3, (0, 2, 2))
    hidden[7] = True
    steps = [{"step": "climatology"}, {"step": "detrend"}]
    _, filled = fill(truth.where(~field.copy(data=hidden)), x={"preprocess": steps})
    values, errors = filled.surface_temperature, filled.surface_temperature_error
    assert (values.dtype, values.units, errors.units) == (np.float32, "K", "K")
    xr.testing.assert_equal(values.time, field.time)
    np.testing.assert_array_equal(values.values[~hidden], field.values[~hidden])
    np.testing.assert_array_equal(errors.isnull(), values.isnull())
    assert values[7].isnull().all()
    sea = field.notnull().values
    assert (errors.values[sea & ~hidden] == 0).all()
    hidden[7] = False
    assert values.notnull().values[sea & hidden].all()
    assert rms((values - field).values[sea & hidden]) < 0.6 * field.std("time").mean()
    assert 0.88 < np.mean((abs(values - field) < 1.96 * errors).values[sea & hidden]) < 0.99
    assert fitting.header(filled)["n_filled_cells"] == (sea & hidden).sum()


@pytest.mark.parametrize("trained_with_gaps", [False, True])
def test_errors_cover_the_gaps_of_new_samples(reference, fill, trained_with_gaps):
    truth = reference("era5_t2m_uk").t2m.values[:, ::2, ::2]
    truth, hidden = usable(truth, hidden_patches(truth.shape, 0.4, (0, 2, 2)))
    new = np.arange(len(truth)) // 24 % 4 == 2
    training = hide(truth, hidden & trained_with_gaps)[~new]
    _, filled = fill(training, hide(truth, hidden)[new], model={"n_components": 10})
    assert 0.88 < coverage(filled, truth[new], hidden[new]) < 0.99
    assert rms((filled.x.values - truth[new])[hidden[new]]) < 0.5 * truth.std(0).mean()


def test_spectra_are_filled_before_they_are_filtered(reference, fill):
    truth = reference("gasoline").nir.values
    steps = {"preprocess": [{"step": "snv"}, {"step": "savgol", "deriv": 1}, {"step": "msc"}]}
    result, filled = fill(with_gaps(truth, 500), x=steps)
    assert rms(filled.x - truth) < 0.3 * rms((truth - truth.mean(0)) * (filled.x_error.values > 0))
    assert_columns(result.scores, fitting.fit(filled.x, x=steps, n_components=3).scores, 1e-6)
    with pytest.raises(InputError, match="msc step has no inverse"):
        fill(truth, with_gaps(truth, 5), "complete", x=steps)


def test_a_stored_model_scores_its_training_data_as_the_fit_did(tmp_path, solver):
    source = fitting.save(with_gaps(plant(90, 10), 200), tmp_path / "x")
    model = {"n_components": 3, "solver": solver}
    result = fitting.fit_store(source, tmp_path / "model", model=model)
    run_apply(str(tmp_path / "model"), source, str(tmp_path / "log"))
    for name in ("scores", "q", "n_missing"):
        assert_close(fitting.load(tmp_path / "log")[name], result[name], 1e-9)
    assert result.step0_term.attrs["rank"] == result.sizes["step0_term"] - 3


@pytest.mark.parametrize("share", [0.002, 0.4])
def test_limits_hold_for_new_samples_with_and_without_gaps(share):
    x = fitting.planted(5000, 30, noise=0.5)
    gappy = hide(x, hidden_patches(x.shape, share, (0, 1)))
    model = PCA(4).fit(gappy[:1000])
    for new in (x[1000:], gappy[1000:], hide(x, np.arange(30) == 4)[1000:]):
        found = model.monitor(new)
        assert 0.02 < np.mean(found.q > found.sample_q_limit) < 0.08
        assert 0.02 < np.mean(found.t2 > found.sample_t2_limit) < 0.08


def test_neither_y_nor_a_held_out_fold_informs_the_fill(solver):
    x, y = regression(60, 10, noise=1)
    x, settings = with_gaps(x, 120), {"method": "pls", "n_components": 2, "solver": solver}
    result = fitting.fit(x, y, validation={"folds": 3}, **settings)
    assert_close(fitting.fit(x, y[::-1], **settings).step0_fill, result.step0_fill, 1e-9)
    errors = []
    for held_out in np.split(np.arange(60), 3):
        model = PLS(2).fit(np.delete(x, held_out, 0), np.delete(y, held_out, 0))
        errors.append(model.predict(x[held_out]) - y[held_out])
    assert_close(result.rmsecv[-1], [rms(errors)], 1e-6)


def test_responses_with_gaps_are_skipped_and_not_filled():
    x, y = regression(400, 8, 2)
    gappy = y.copy()
    gappy[::2, 1] = np.nan
    settings = {"method": "pcr", "n_components": 4}
    result = fitting.fit(with_gaps(x, 30), gappy, **settings)
    assert_close(result.coefficients, textbook.fit(x, y, **settings).coefficients, 0.1)


@pytest.mark.parametrize("method", ["mca", "cca"])
def test_both_fields_of_a_pair_are_filled(solver, method):
    x, y = np.hsplit(fitting.planted(150, 50), [30])
    settings = {"method": method, "n_components": 2, "solver": solver}
    settings |= {"n_pcs": 2} if method == "cca" else {}
    result = fitting.fit(with_gaps(x, 900), with_gaps(y, 600), **settings)
    assert_close(result.score_covariance, fitting.fit(x, y, **settings).score_covariance, 0.02)


@pytest.mark.parametrize("steps", [[], [{"step": "climatology"}, {"step": "detrend"}]])
def test_data_larger_than_memory_takes_the_passes_that_the_plan_states(
    tmp_path, solver, tune, steps
):
    tune(fill_holds_rows=False, hold_in_memory=False, block_bytes=20_000)
    data = rig.series(200, 120)
    hidden = hidden_patches(data.x.shape, 0.5, (0, 3))
    source = rig.write(data.assign(x=data.x.where(~hidden)), tmp_path / "x")
    settings = {"model": {"solver": solver}, "x": {"preprocess": steps}}
    planned = plan_fit(rig.job(source, tmp_path / "out", **settings))
    result = rig.fitted(source, tmp_path / "out", **settings)
    assert 10 < fitting.header(result)["passes"] <= planned["most_passes_with_gaps"] == 20
    complete = rig.afresh(rig.write(data, tmp_path / "whole"), **settings)
    assert_close(result.explained_variance, complete.explained_variance, 0.1 if steps else 0.02)


@pytest.mark.parametrize("method", ["pca", "pls"])
def test_a_few_gaps_cost_little_more_than_their_chunks(tmp_path, solver, tune, method):
    tune(cells_for_few_gaps=0, hold_in_memory=False)
    data = rig.series(*((200, 300) if solver == "gram" else (3000, 40)))
    gappy, rows = data.assign(x=(data.x.dims, with_gaps(data.x.values, 2))), len(data.time) // 50
    model = {"method": method, "solver": solver}
    clean, filled = (
        rig.fitted(rig.write(own, tmp_path / name, rows), tmp_path / f"{name}-out", model=model)
        for name, own in (("clean", data), ("gappy", gappy))
    )
    extra = fitting.header(filled)["bytes_read"] - fitting.header(clean)["bytes_read"]
    assert 0 < extra <= (2 + 3) / 50 * (data.x.nbytes + data.y.nbytes)  # theirs, and 5% of 50
    assert_close(filled.explained_variance, clean.explained_variance, 1e-4)
    assert_close(filled.scores, clean.scores, 2e-3)


@pytest.mark.parametrize("outage", [1, 300], ids=["a cell", "an outage"])
def test_an_update_reads_little_but_the_new_samples_and_the_gaps(tmp_path, tune, outage):
    tune(cells_for_few_gaps=0)
    data, model = rig.series(8000, 3), tmp_path / "model"
    data.x.values[1000 : 1000 + outage, 1] = np.nan
    source = rig.write(data.isel(time=slice(7800)), tmp_path / "x", 200)
    rig.fitted(source, model, scores=False, model={"n_components": 2})
    rig.append(data.isel(time=slice(7800, None)), source)
    result = rig.fitted(source, model, scores=False, model={"n_components": 2})
    assert fitting.header(result)["bytes_read"] < 0.25 * data.x.nbytes
    rig.assert_same(result, rig.afresh(source, scores=False, model={"n_components": 2}))


def test_a_column_too_rare_for_the_sample_is_still_filled():
    x = fitting.planted(60_000, 4)
    x[3:, 0] = np.nan
    result = fitting.fit(x, n_components=2)
    assert x[:3, 0].min() < result.x_mean[0] < x[:3, 0].max()
    assert fitting.header(result)["passes"] < 10

"""Each step against its plain xarray, NumPy or SciPy form."""

import fitting
import numpy as np
import pytest
import textbook
import xarray as xr
from numerics import with_gaps
from plain_steps import CHAINS, DETREND, MONTH, MSC, SAVGOL, SNV, names, plain, plain_chain, spectra
from scipy.signal import savgol_filter
from textbook import assert_close, assert_columns, assert_model

from latent_stream.config_file import load_config
from latent_stream.errors import InputError
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.fit import plan_fit
from latent_stream.jobs.reconstruct import run_reconstruct


@pytest.mark.parametrize("steps", CHAINS, ids=names)
def test_steps_across_chunks(solver, steps, tune):
    tune(block_bytes=8000)
    x = spectra(40, 64)
    chunked = x.chunk(time=25, band=30)
    result = fitting.fit(chunked, x={"preprocess": steps}, n_components=4, solver=solver)
    assert_model(result, textbook.fit(plain_chain(steps, x, x), n_components=4))


@pytest.mark.parametrize(("by", "frequency"), [("hour", "5h"), ("dayofyear", "73D")])
def test_other_climatologies(by, frequency):
    x, steps = spectra(90, 6, frequency), [MONTH | {"by": by}]
    result = fitting.fit(x, x={"preprocess": steps}, n_components=3)
    assert_model(result, textbook.fit(plain_chain(steps, x, x), n_components=3))


@pytest.mark.parametrize("steps", CHAINS[:4], ids=names)
def test_steps_skip_gaps_and_masks(solver, steps):
    x = spectra(60, 70)
    x.data = with_gaps(x.values, 8)
    x[:, 5] = np.nan
    result = fitting.fit(
        x, x={"preprocess": steps}, n_components=3, solver=solver, missing="nipals"
    )
    assert_model(result, textbook.fit(plain_chain(steps, x, x), n_components=3), 1e-6)


@pytest.mark.parametrize("steps", [[MONTH], [DETREND], [MONTH, DETREND]], ids=names)
def test_a_constant_feature_stays_constant(solver, steps):
    x, settings = spectra(90, 100), {"preprocess": steps, "scale": "std"}
    x[:, :3] = [-1.8, 271.35, 14.62]
    result = fitting.fit(x, x=settings, n_components=3, solver=solver)
    assert fitting.header(result)["n_constant_features"] == 3
    expected = textbook.fit(plain_chain(steps, x, x)[:, 3:], n_components=3, scale="std")
    assert_model(result.isel(band=slice(3, None)), expected)


def test_a_spectral_axis_among_others():
    x = spectra(20, 60)
    cube = xr.DataArray(x.values.reshape(20, 2, 10, 3), dims=("time", "a", "band", "b"), name="x")
    steps = [SAVGOL | {"dim": "band"}, SNV | {"dim": "band"}]
    smooth = cube.copy(data=savgol_filter(cube, 7, 3, 1, axis=2))
    expected = textbook.fit(plain(SNV, smooth, None).values.reshape(20, 60), n_components=3)
    assert_columns(
        fitting.fit(cube, x={"preprocess": steps}, n_components=3).scores, expected.scores
    )


@pytest.mark.parametrize("steps", [[SNV], *CHAINS[-2:]], ids=names)
def test_apply_replays_what_the_steps_learned(steps, tmp_path):
    x, model = spectra(90, 12), str(tmp_path / "model")
    train, new = x[:70], x[70:]
    settings = {"x": {"preprocess": steps}, "model": {"n_components": 3}}
    fitting.fit_store(fitting.save(train, tmp_path / "x"), model, **settings)
    run_apply(model, fitting.save(new, tmp_path / "new"), str(tmp_path / "out"))
    expected = textbook.fit(plain_chain(steps, train, train), n_components=3)
    scores = expected.transform(plain_chain(steps, new, train))
    assert_columns(fitting.load(tmp_path / "out").scores, scores)


@pytest.mark.parametrize("lasting", [[], [SNV]], ids=["all", "back-to-snv"])
def test_reconstruct_undoes_the_steps_that_have_an_inverse(lasting, tmp_path):
    x, model = spectra(70, 8), str(tmp_path / "model")
    settings = {"preprocess": [*lasting, MONTH, DETREND], "scale": "std"}
    fitting.fit_store(fitting.save(x, tmp_path / "x"), model, x=settings, model={"n_components": 8})
    run_reconstruct(model, str(tmp_path / "out"))
    assert_close(fitting.load(tmp_path / "out").x, plain_chain(lasting, x, x), 1e-10)


@pytest.mark.parametrize("steps", CHAINS[3:], ids=names)
def test_every_fold_learns_the_steps_afresh(solver, steps):
    x, y = spectra(45, 50), np.random.default_rng(0).standard_normal(45)
    folds, options = np.arange(45) % 3, {"method": "pls", "n_components": 3}
    result = fitting.fit(
        x,
        x.time.copy(data=y).rename("y"),
        x={"preprocess": steps},
        validation={"folds": 3, "scheme": "interleaved"},
        solver=solver,
        **options,
    )
    rmse, errors = textbook.cross_validate(
        x, y, folds, prepare=lambda train: plain_chain(steps, x, x[train]), **options
    )
    assert_close(result.rmsecv, rmse[:, 0])
    assert_close(result.coefficients_se, errors[:, 0])


def test_a_fold_that_holds_all_of_a_month_is_refused(solver):
    x = spectra(30, 40)
    y = x.time.copy(data=np.arange(30.0)).rename("y")
    with pytest.raises(InputError, match="climatology"):
        fitting.fit(
            x, y, x={"preprocess": [MONTH]}, validation={"folds": 3}, method="pls", solver=solver
        )


@pytest.mark.parametrize(
    ("change", "step", "cause"),
    [
        (lambda x: x.drop_vars("time"), MONTH, "time coordinate"),
        (lambda x: x.drop_vars("time"), DETREND, "time coordinate"),
        (lambda x: x, MONTH | {"by": "hour", "time": "band"}, "time coordinate"),
        (lambda x: x, MONTH | {"by": "dayofyear"}, "one sample"),
        (lambda x: x.assign_coords(band=list("abcdefgh")), SAVGOL, "ordered"),
        (lambda x: x.roll(band=3, roll_coords=True), SAVGOL, "ordered"),
        (lambda x: x.expand_dims(level=2, axis=1), SAVGOL, "one ordered"),
        (lambda x: x, SAVGOL | {"window": 9}, "longer"),
        (lambda x: x, SNV | {"dim": "colour"}, "colour"),
        (lambda x: x[:, :1], SNV, "at least"),
        (lambda x: x[:, :2], MSC, "at least"),
    ],
)
def test_senseless_steps_are_refused_by_the_plan(change, step, cause, tmp_path):
    store = fitting.save(change(spectra(20, 8)), tmp_path / "x")
    with pytest.raises(InputError, match=cause):
        plan_fit(load_config({"x": {"store": store, "preprocess": [step]}}))

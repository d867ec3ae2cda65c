"""The `log` and `baseline` steps against NumPy."""

import fitting
import numpy as np
import pytest
import textbook
from numerics import with_gaps
from plain_steps import MSC, SNV, names, plain_chain, spectra
from textbook import assert_close, assert_columns, assert_model

from latent_stream import PCA
from latent_stream.errors import InputError
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.fill import run_fill

LOG, BASELINE = {"step": "log"}, {"step": "baseline"}


def positive(n, p):
    x = np.exp(spectra(n, p) / 4).assign_attrs(units="1")
    return x.assign_coords(band=1e7 / np.linspace(1000, 2500, p))


@pytest.mark.parametrize("steps", [[LOG, MSC], [SNV, BASELINE | {"degree": 3}]], ids=names)
def test_the_steps_inside_folds(solver, steps):
    x, y = positive(30, 40), np.random.default_rng(0).standard_normal(30)
    options = {"method": "pls", "n_components": 3}
    given = x.chunk(time=16, band=25), x.time.copy(data=y).rename("y")
    result = fitting.fit(
        *given, x={"preprocess": steps}, validation={"folds": 3}, solver=solver, **options
    )
    assert_model(result, textbook.fit(plain_chain(steps, x, x), y, **options))
    rmse, _ = textbook.cross_validate(
        x, y, np.arange(30) // 10, prepare=lambda train: plain_chain(steps, x, x[train]), **options
    )
    assert_close(result.rmsecv, rmse[:, 0])
    assert "units" not in result.x_mean.attrs


@pytest.mark.parametrize(
    ("settings", "function"),
    [
        ({"reciprocal": True}, lambda x: np.log10(1 / x)),
        ({"base": "e", "offset": 1}, np.log1p),
        ({"base": 2}, np.log2),
    ],
)
def test_the_kinds_of_logarithm_and_their_inverses(settings, function):
    x = positive(20, 5).values
    model = PCA(5, preprocess=[LOG | settings]).fit(x)
    assert_close(model.mean_, function(x).mean(0))
    assert_close(model.inverse_transform(model.transform(x)), x)


def test_a_value_without_a_logarithm_is_named(solver):
    x = positive(20, 30).assign_coords(band=np.arange(30) * 10)
    x[3, 27] = -0.5
    with pytest.raises(InputError, match=r"x\[band=270\] at time=2001-02-03 .* -0.5.* above 0\."):
        fitting.fit(x.chunk(band=20), x={"preprocess": [LOG]}, solver=solver, n_components=2)


def test_gaps_are_filled_after_the_logarithm(tmp_path):
    """Values over many decades would be filled with negative ones before it."""
    truth = positive(300, 12) ** 3
    x, paths = truth.copy(data=with_gaps(truth.values, 200)), [str(tmp_path / n) for n in "xmfa"]
    settings = {"x": {"preprocess": [LOG]}, "model": {"n_components": 3}}
    model = fitting.fit_store(fitting.save(x, paths[0]), paths[1], **settings)
    assert_close(model.scores, fitting.fit(np.log10(x), n_components=3).scores, 1e-6)
    run_fill(paths[1], paths[0], paths[2])
    filled, gaps = fitting.load(paths[2]), np.isnan(x.values)
    assert 0.55 < (abs(filled.x - truth) < filled.x_error).values[gaps].mean() < 0.8
    run_apply(paths[1], paths[0], paths[3])
    assert_close(fitting.load(paths[3]).scores, model.scores, 1e-6)


def test_a_baseline_spans_gaps_masks_and_bands_that_were_cut_out():
    x, step = positive(40, 120), BASELINE | {"degree": 5}
    x.data = with_gaps(x.values, 30)
    x[:, 7] = x[5, 15:] = np.nan
    settings = {"preprocess": [step], "exclude": {"band": {"from": 5000, "to": 6000}}}
    result = fitting.fit(x, x=settings, n_components=2, missing="nipals")
    kept = x.sel(band=result.band)
    assert_model(result, textbook.fit(plain_chain([step], kept, kept), n_components=2), 1e-6)


def test_a_baseline_along_one_of_several_dimensions():
    x = positive(60, 10)
    cube = x.values.reshape(20, 3, 10).swapaxes(1, 2)
    cube = fitting.labelled(cube, dims=("sample", "band", "side")).assign_coords(band=x.band)
    result = fitting.fit(cube, x={"preprocess": [BASELINE | {"dim": "band"}]}, n_components=2)
    expected = textbook.fit(plain_chain([BASELINE], x, x).reshape(20, 30), n_components=2)
    assert_columns(result.scores, expected.scores)


def test_a_spectrum_that_the_polynomial_would_fit_exactly_is_missing():
    x = positive(20, 9)
    x[4, 3:] = np.nan
    result = fitting.fit(x, x={"preprocess": [BASELINE]}, n_components=2, missing="nipals")
    assert np.flatnonzero(np.isnan(result.q)).tolist() == [4]


@pytest.mark.parametrize("labels", [list("abcde"), [1, 2, 2, 3, 4], [1, 2, np.nan, 3, 4]])
def test_a_baseline_needs_numbers_for_labels(labels):
    with pytest.raises(InputError, match="distinct numbers"):
        fitting.fit(positive(9, 5).assign_coords(band=labels), x={"preprocess": [BASELINE]})

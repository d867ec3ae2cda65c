"""NIPALS that skips missing cells never returns fills far outside the data's range."""

import fitting
import numpy as np
import pytest
from clouds import hidden_patches
from numerics import change_plan, methods, with_gaps, with_spectrum
from textbook import assert_close

from latent_stream.errors import AccuracyError


def under_cloud(field, share, seed, size):
    """Scenes as rows, with this share of the cells hidden in smooth random patches."""
    clear = hidden_patches(field.shape, 1 - share, (0, size, size), seed)
    return np.where(clear, field, np.nan).reshape(len(field), -1)


def fit(x, method="pca", **settings):
    y = None if method == "pca" else np.nan_to_num(x - np.nanmean(x)).mean(1)
    return fitting.fit(x, y, method=method, missing="nipals", **{"n_components": 5} | settings)


def assert_in_range(result, x):
    low, high = np.nanmin(x), np.nanmax(x)
    for count in range(1, result.sizes["component"] + 1):
        fills = (
            result.x_mean.values + result.scores.values[:, :count] @ result.loadings.values[:count]
        )
        assert low - (high - low) < np.nanmin(fills)
        assert np.nanmax(fills) < high + (high - low)


@pytest.fixture(scope="module")
def fields(reference):
    sea = reference("ostia_monthly").surface_temperature.values[:, ::2, ::3].astype(float)
    air = reference("era5_t2m_uk").t2m.values[::12, ::2, ::2].astype(float)
    return {"sea": sea, "air": air, "few scenes": sea[:12, :, 40:74]}


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@methods
@pytest.mark.parametrize(
    ("name", "share"), [("sea", 0.7), ("air", 0.5), ("air", 0.7), ("few scenes", 0.85)]
)
def test_fields_under_patchy_cloud(fields, name, share, method):
    fitted = 0
    for seed in range(4):
        x = under_cloud(fields[name], share, seed, 4)
        try:
            result = fit(x, method)
        except AccuracyError as error:
            assert 'missing = "impute"' in str(error)  # noqa: PT017
            continue
        assert_in_range(result, x)
        assert fitting.header(result)["converged"] == (result.sizes["component"] == 5)
        fitted += 1
    assert fitted


@pytest.mark.parametrize("in_passes", [False, True], ids=["in memory", "in passes"])
@pytest.mark.parametrize("method", ["pca", "pcr"])
def test_a_collapse_drops_that_component_and_the_later_ones(
    fields, solver, in_passes, method, tune
):
    x = under_cloud(fields["air"], 0.5, 2, 4)
    sound = fit(x, method, n_components=2)
    assert fitting.header(sound)["converged"]
    if in_passes:
        change_plan(tune, gap_rows=0, others=())
    result = fit(x, method, solver=solver)
    assert not fitting.header(result)["converged"]
    assert "component 3" in fitting.header(result)["notes"][0]
    assert_close(result.scores, sound.scores, 1e-6)


@pytest.mark.parametrize("shape", [(120, 40), (40, 120)])
@pytest.mark.parametrize("in_passes", [False, True], ids=["in memory", "in passes"])
def test_a_first_component_that_collapses_onto_one_gap_is_refused(solver, shape, in_passes, tune):
    x = with_gaps(with_spectrum(*shape, 1 - 1e-3 * np.arange(39)), 4)
    if in_passes:
        change_plan(tune, gap_rows=0, others=())
    with pytest.raises(AccuracyError, match=r'component 1.*missing = "impute"'):
        fit(x, solver=solver, n_components=1)


def test_pls_in_passes_finds_the_collapse_too(fields, tune):
    x = under_cloud(fields["few scenes"], 0.85, 3, 3)
    change_plan(tune, gap_rows=0, others=())
    with pytest.raises(AccuracyError, match="component 1"):
        fit(x, "pls")


@methods
def test_a_large_fill_in_an_extreme_sample_is_no_collapse(solver, method):
    whole = fitting.planted(3000, 12, rank=2, noise=0.01)
    whole[7] += 20 * (whole[7] - whole.mean(0))
    x, widest = whole.copy(), np.abs(whole[7] - whole.mean(0)).argmax()
    x[7, widest] = np.nan
    assert fitting.header(fit(x, method, solver=solver, n_components=2))["converged"]

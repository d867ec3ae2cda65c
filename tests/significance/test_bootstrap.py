"""Standard errors against a plain bootstrap with the same draws, and against the truth."""

import numpy as np
import pytest
import xarray as xr
from fitting import fit, fit_store, header, labelled, planted, save
from plain_bootstrap import dated, falling, red_noise, standard_errors
from textbook import assert_close

from latent_stream import MCA, PCA
from latent_stream.errors import InputError

CLASSICAL = {"method": "classical"}


def errors_of(data, y=None, replicates=12, block_length=1, **settings):
    significance = {"bootstrap": replicates, "block_length": block_length}
    settings = {"n_components": 3, "limits": CLASSICAL} | settings
    result = fit(data, y, significance=significance, **settings)
    return result.explained_variance_se.values, result.loadings_se.values


def assert_errors(found, expected, tolerance=1e-4):
    assert_close(found[0] / expected[0], np.ones(len(expected[0])), tolerance)
    assert_close(found[1], expected[1], tolerance, axis=1)


def linked(n, p, m):
    rng = np.random.default_rng(1)
    x, directions = falling(rng, n, p)
    return x, x @ directions[:, :4] @ rng.standard_normal((4, m)) + 0.3 * rng.normal(size=(n, m))


@pytest.mark.parametrize("method", ["pca", "pls", "mca", "cca"])
@pytest.mark.parametrize(("n", "p"), [(80, 12), (40, 220)], ids=["tall", "wide"])
def test_small_data_gives_the_plain_bootstrap_with_every_solver(method, n, p, solver):
    x, y = linked(n, p, 8)
    y, more = None if method == "pca" else y, {"n_pcs": 6} if method == "cca" else {}
    found = errors_of(x, y, method=method, solver=solver, **more)
    assert_errors(found, standard_errors(method, x, y, 3, 12, **more))


@pytest.mark.parametrize("method", ["pca", "pcr"])
def test_a_y_changes_nothing_for_principal_components(method, solver):
    x, y = linked(40, 200, 2)
    assert_errors(errors_of(x, y, method=method, solver=solver), errors_of(x))


@pytest.mark.parametrize("scale", ["std", "block"])
@pytest.mark.parametrize("p", [12, 220])
def test_each_replicate_learns_its_own_scales(scale, p):
    x = planted(50, p, noise=1) * np.geomspace(1, 30, p)
    expected = standard_errors("pca", x, None, 3, 12, scale=scale)
    assert_errors(errors_of(x, x={"scale": scale}), expected)


@pytest.mark.parametrize("method", ["pca", "pls"])
def test_a_subspace_is_well_within_the_error_of_200_replicates(method):
    x, y = linked(240, 300, 1)
    y = None if method == "pca" else y
    expected = standard_errors(method, x, y, 3, 100)
    found = [errors_of(x, y, 100, method=method, solver=name) for name in ("gram", "stream")]
    assert_errors(*found)
    assert_close(found[0][0] / expected[0], np.ones(3), 0.02)
    assert np.median(np.abs(found[0][1] / expected[1] - 1)) < 0.01


def test_replicates_are_drawn_whole_and_keep_their_weights():
    rng, specimens = np.random.default_rng(0), np.tile(np.arange(20), 3)
    x, weights = planted(20, 200)[specimens] + rng.normal(size=(60, 200)), rng.uniform(1, 3, 60)
    data = labelled(x).assign_coords(specimen=("sample", specimens), w=("sample", weights))
    result = PCA(3, sample_weights="w", bootstrap=12, block_length=1).fit(data).result_
    expected = standard_errors("pca", x, None, 3, 12, specimens, weights=weights)
    assert_errors((result.explained_variance_se.values, result.loadings_se.values), expected)


def test_blocks_are_consecutive_and_masks_and_dropped_samples_stay_out(solver):
    x = planted(62, 200, noise=1)
    gappy = x.copy()
    gappy[:, :7], gappy[10], gappy[30, 50] = np.nan, np.nan, np.nan
    variance, loadings = errors_of(gappy, block_length=10, missing="drop", solver=solver)
    used = np.delete(x, [10, 30], axis=0)[:, 7:]
    assert np.isnan(loadings[:, :7]).all()
    expected = standard_errors("pca", used, None, 3, 12, np.arange(60) // 10)
    assert_errors((variance, loadings[:, 7:]), expected)


def test_a_few_filled_gaps_change_little(solver):
    x = planted(80, 30, noise=0.5)
    gappy = np.where(np.random.default_rng(0).random(x.shape) < 0.005, np.nan, x)
    assert_errors(errors_of(gappy, solver=solver), errors_of(x), 0.05)


def test_weak_components_keep_their_errors():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 8)) * np.geomspace(1, 1e-12, 8) @ rng.normal(size=(8, 200)) + 5
    assert_errors(errors_of(x, n_components=4), standard_errors("pca", x, None, 4, 12), 1e-3)


@pytest.mark.parametrize(("n", "p"), [(60, 400), (500, 60)], ids=["wide", "tall"])
def test_chunks_threads_and_batches_change_nothing(tmp_path, tune, n, p):
    tune(subspace_width=20, held_rows=200)
    x, y = linked(n, p, 2)
    data = xr.merge([dated(x, "x", "D"), dated(y, "y", "D")])
    settings = {
        "x": {"variables": "x", "preprocess": [{"step": "detrend"}]},
        "y": {"variables": "y"},
        "model": {"method": "pls", "n_components": 3},
        "significance": {"bootstrap": 10, "permutations": 39},
    }
    whole = fit_store(save(data, tmp_path / "a.zarr"), tmp_path / "a-model.zarr", **settings)
    tune(resampling_bytes=60_000, block_bytes=1)
    store = save(data, tmp_path / "b.zarr", {"time": 17})
    parts = fit_store(store, tmp_path / "b-model.zarr", compute={"threads": 3}, **settings)
    assert header(whole)["passes"] <= 9 < header(parts)["passes"]
    for name in ("explained_variance_se", "loadings_se", "p_value"):
        assert_close(parts[name], whole[name], 1e-4)


def test_long_data_is_summed_in_a_pass(tune):
    """With half of the rows in memory, each unit is a few consecutive samples."""
    x = planted(4000, 6, noise=1)
    expected = errors_of(x, replicates=300)
    tune(held_rows=2000)
    assert_errors(errors_of(x, replicates=300), expected, 0.2)


def test_intervals_cover_the_truth_of_red_noise():
    variances, covered, if_independent = np.array([9, 3, 1, 0.3]), [], []
    for seed in range(50):
        x = dated(red_noise(np.random.default_rng(seed), 1500, 4, 0.8) * np.sqrt(variances), "x")
        for length, found in (("auto", covered), (1, if_independent)):
            significance = {"bootstrap": 30, "block_length": length}
            result = fit(x, n_components=4, significance=significance, limits=CLASSICAL)
            errors = np.abs(result.explained_variance - variances) / result.explained_variance_se
            found.append(errors.values < 1.96)
    assert np.mean(if_independent) < 0.75 < 0.87 < np.mean(covered) < 1


def test_the_seed_decides_the_draws_and_a_stored_model_remembers_it():
    x, y = linked(40, 6, 3)
    first, again, other = (MCA(2, bootstrap=10, seed=s).fit(x, y).result_ for s in (1, 1, 2))
    assert first.loadings_se.equals(again.loadings_se)
    assert not np.allclose(first.loadings_se, other.loadings_se)
    assert header(first)["config"]["significance"]["seed"] == 1


@pytest.mark.parametrize(
    ("significance", "model", "message"),
    [
        ({}, {}, "set bootstrap or permutations"),
        ({"bootstrap": 1}, {}, "one replicate"),
        ({"permutations": 99}, {}, "is for pls, plsda, mca or cca"),
        ({"bootstrap": 9}, {"missing": "nipals"}, "needs complete samples"),
        ({"bootstrap": 9, "groups": "batch"}, {}, "no variable 'batch' .significance.groups"),
        ({"bootstrap": 9, "block_length": 0}, {}, "whole number from 1"),
        ({"bootstrap": 9, "block_length": 20}, {}, "fewer than two blocks"),
    ],
)
def test_unusable_settings_are_refused(significance, model, message):
    with pytest.raises(InputError, match=message):
        fit(planted(30, 5), significance=significance, **model)

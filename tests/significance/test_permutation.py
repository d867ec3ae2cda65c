"""The permutation test: exact cases, its size where nothing is linked, and its power."""

import numpy as np
import pytest
from fitting import fit, header, labelled
from plain_bootstrap import dated, falling, red_noise

from latent_stream import PLS, PLSDA, load
from latent_stream.model.summary import render, summarise
from latent_stream.report import figures


def permuted(x, y, method="pls", count=1, permutations=39, **significance):
    significance["permutations"], limits = permutations, {"method": "classical"}
    return fit(x, y, method=method, n_components=count, significance=significance, limits=limits)


def test_all_shifts_of_a_short_series_give_the_exact_p_value():
    rng = np.random.default_rng(1)
    x, y = red_noise(rng, 50, 6, 0.9), red_noise(rng, 50, 1, 0.9)
    result = permuted(x, y, permutations=199)
    x, y = x - x.mean(0), y - y.mean()
    rho, shifted = np.vdot(x[1:], x[:-1]) / np.vdot(x, x), [np.roll(y, i) for i in range(50)]
    kernel = rho ** np.abs(np.subtract.outer(range(50), range(50)))
    covariances = np.array([np.sum((x.T @ f) ** 2) / np.vdot(f, kernel @ f) for f in shifted])
    assert header(result)["significance"] == {"n_permutations": 49, "cyclic": True, "n_tested": 50}
    assert result.p_value.item() == np.mean(covariances >= covariances[0]) > 0.1


def unrelated(kind, rng):
    if kind == "replicates":
        specimens = np.arange(15).repeat(rng.integers(2, 6, 15))
        x = rng.normal(size=(15, 20))[specimens] + 0.1 * rng.normal(size=(len(specimens), 20))
        coords = {"specimen": ("sample", specimens)}
        y = labelled(rng.normal(size=15)[specimens], "y")
        return labelled(x).assign_coords(coords), y
    x, y = red_noise(rng, 120, 30, 0.8), red_noise(rng, 120, 4, 0.8)
    if kind == "seasons":
        cycle = np.cos(2 * np.pi * np.arange(120) / 12)[:, None]
        return dated(x * (1 + 0.8 * cycle) + 3 * cycle, "x"), dated(
            y * (1 + 0.8 * cycle) + cycle, "y"
        )
    return x, y


@pytest.mark.parametrize(
    ("kind", "method", "naive"),
    [
        ("red", "pls", {"block_length": 1}),
        ("red", "cca", {"block_length": 1}),
        ("seasons", "mca", {"block_length": 1}),
        ("replicates", "pls", {"block_length": 1, "groups": "none"}),
    ],
)
def test_p_values_are_uniform_where_free_permutations_would_find_a_link(kind, method, naive):
    cases = [unrelated(kind, np.random.default_rng(seed)) for seed in range(40)]
    p_values = np.array([permuted(*case, method).p_value.item() for case in cases])
    # The mean of 40 uniform values has a standard deviation of 0.046.
    assert 0.38 < p_values.mean() < 0.66
    assert np.count_nonzero(p_values <= 0.05) <= 5
    assert (
        np.median([permuted(*case, method, **naive).p_value.item() for case in cases[:5]]) <= 0.05
    )


@pytest.mark.parametrize("method", ["pls", "mca", "cca"])
def test_two_links_are_found_and_no_third(method):
    found = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        shared = red_noise(rng, 200, 2, 0.5) * [2, 1]
        x, y = (red_noise(rng, 200, p, 0.5) + shared @ rng.normal(size=(2, p)) for p in (200, 8))
        found.append(permuted(dated(x, "x"), dated(y, "y"), method, 3).p_value.values)
    first, second, third = np.transpose(found)
    assert (first == 1 / 40).all()
    assert (second == 1 / 40).all()
    assert np.median(third) > 0.1


def test_a_table_sorted_by_class_is_permuted_freely():
    rng, classes = np.random.default_rng(0), np.arange(45) // 15
    x = rng.normal(size=(45, 10)) + 3 * np.eye(3, 10)[classes]
    result = permuted(x, classes, "plsda", 3, 199)
    assert not header(result)["significance"]["cyclic"]
    assert list(result.p_value.values[:2]) == [1 / 200] * 2
    assert result.p_value.values[2] > 0.05


def test_the_summary_the_plots_and_a_stored_model_show_it(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 5))
    model = PLS(2, bootstrap=10, permutations=99, seed=3).fit(x, x[:, 0] + rng.normal(size=40))
    text = render(summarise(model.result_))
    assert "10 bootstrap replicates of 40 blocks; 99 permutations of 40 samples" in text
    assert "p-value" in text
    bars = figures(model.result_)["scree"].axes[0]
    assert [float(label.get_text()) for label in bars.texts] == list(model.result_.p_value.values)
    low, high = np.array(bars.collections[0].get_segments())[:, :, 1].T
    expected = model.result_.explained_variance_se / x.var(0, ddof=1).sum()
    np.testing.assert_allclose((high - low) / 2, expected)
    model.save(tmp_path / "model.zarr")
    arguments = load(tmp_path / "model.zarr").get_params()
    assert [arguments[key] for key in ("bootstrap", "permutations", "seed")] == [10, 99, 3]


def test_balancing_a_rare_class_makes_no_link():
    classes, p_values = (np.arange(60) % 10 == 0).astype(int), []
    for seed in range(20):
        x = np.random.default_rng(seed).normal(size=(60, 20))
        model = PLSDA(1, balance=True, permutations=39).fit(x, classes)
        p_values.append(model.result_.p_value.item())
    assert 0.35 < np.mean(p_values) < 0.7


def test_later_components_of_pls_find_no_link_in_noise():
    found = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        found.append(permuted(falling(rng, 60, 120)[0], rng.normal(size=60), count=3).p_value)
    assert np.count_nonzero(np.min(found, axis=1) <= 0.05) <= 5


def test_oils_differ_behind_the_scatter_that_the_first_component_takes(reference):
    data = reference("mayonnaise")
    p_values = permuted(data.nir, data.oil_type, "plsda", 3, 199).p_value.values
    assert p_values[0] > 0.3
    assert (p_values[1:] <= 0.01).all()


def test_many_small_classes_are_permuted_freely():
    classes = np.arange(400) // 4
    x = np.random.default_rng(0).normal(size=(400, 6)) + classes[:, None] % 3
    assert permuted(x, classes, "plsda", 2).p_value.values[0] == 1 / 40


@pytest.mark.parametrize(("freq", "period"), [("3D", 365.25 / 3), ("10min", 144)])
def test_a_strong_shared_cycle_is_no_link_and_hides_none(freq, period):
    cycle, found = 30 * np.cos(2 * np.pi * np.arange(600) / period)[:, None], []
    for seed in range(8):
        x, y = np.hsplit(np.random.default_rng(seed).normal(size=(600, 6)), [5])
        pairs = (x + cycle, y + cycle), (x + cycle, y + cycle + 0.3 * x[:, :1])
        found.append([permuted(dated(a, "x", freq), dated(b, "y", freq)).p_value for a, b in pairs])
    unlinked, linked = np.squeeze(found).T
    assert np.median(unlinked) > 0.2
    assert (linked == 1 / 40).all()

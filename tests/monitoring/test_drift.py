"""The drift between two models, against the reference's residuals on simulated samples."""

from itertools import permutations

import numpy as np
from fitting import fit
from plant import readings

from latent_stream.model.fitted import read_model
from latent_stream.monitoring.drift import Distribution, Drift


def test_drift_is_how_the_reference_scores_the_current_data():
    rng, p = np.random.default_rng(0), 40
    mixing, units = rng.normal(size=(2, p)), rng.uniform(0.1, 10, p)
    then, now = rng.normal(size=(2, 20_000, 2)) @ mixing + rng.normal(0, 0.2, (2, 20_000, p))
    now[:, 3] += 0.5
    now[:, 7] += rng.normal(0, 0.4, len(now))
    results = [fit(units * rows, n_components=2, x={"scale": "std"}) for rows in (then, now)]
    reference, current = (Distribution.of(read_model(result)) for result in results)

    axes = np.linalg.eigh(np.corrcoef(then.T))[1][:, -2:]
    scaled = [(rows - then.mean(0)) / then.std(0, ddof=1) for rows in (then, now)]
    squares = [np.mean((rows - rows @ axes @ axes.T) ** 2, 0) for rows in scaled]
    drift = Drift.between(reference, current)
    np.testing.assert_allclose(drift.residuals, np.sqrt(squares[1] / squares[0]), rtol=0.05)
    assert drift.excess[0] > 1 > drift.excess[1]
    np.testing.assert_allclose(Drift.between(reference, reference).residuals, 1)


def largest_excess(results):
    models = [Distribution.of(read_model(result)) for result in results]
    return max(max(Drift.between(*pair).excess) for pair in permutations(models, 2))


def test_a_pls_whose_last_component_follows_noise_has_not_drifted():
    tags, quality = (values.values[::2] for values in readings(200, seed=1))
    windows = [slice(start, start + 480) for start in range(0, 9120, 96)]
    results = [
        fit(tags[rows], quality[rows, None], method="pls", n_components=2, x={"scale": "std"})
        for rows in windows
    ]
    unexplained = [float(result.residual_variance.sum()) for result in results]
    assert max(unexplained) > 10 * np.median(unexplained)
    assert largest_excess(results) < 1


def test_components_that_swap_at_the_cut_are_no_drift():
    rng = np.random.default_rng(2)
    axes = np.linalg.qr(rng.normal(size=(12, 3)))[0].T
    causes = rng.normal(size=(2, 5000, 3)) * [[[4, 1.1, 0.9]], [[4, 0.9, 1.1]]]
    records = causes @ axes + rng.normal(0, 0.1, (2, 5000, 12))
    assert largest_excess([fit(rows, n_components=2) for rows in records]) < 1

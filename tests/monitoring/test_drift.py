"""The drift between two models, against the reference's residuals on simulated samples."""

import numpy as np
from fitting import fit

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

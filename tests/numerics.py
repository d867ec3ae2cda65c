"""Data and switches that the numerical tests share."""

from dataclasses import replace

import fitting
import numpy as np
import pytest
import textbook

methods = pytest.mark.parametrize("method", ["pca", "pcr", "pls"])
regressions = pytest.mark.parametrize("method", ["pcr", "pls"])


def regression(n, p, m=1, seed=0, **options):
    """Planted X, and noisy responses that depend on it."""
    x, rng = fitting.planted(n, p, seed=seed, **options), np.random.default_rng(seed + 1000)
    y = x @ rng.standard_normal((p, m)) / np.sqrt(p) + 0.3 * rng.standard_normal((n, m)) + 3
    return x, y


def with_spectrum(n, p, singular, seed=0):
    """Centred rows with these singular values."""
    rng = np.random.default_rng(seed)
    left = rng.standard_normal((n, len(singular)))
    right = np.linalg.qr(rng.standard_normal((p, len(singular))))[0]
    return np.linalg.qr(left - left.mean(0))[0] * singular @ right.T


def with_gaps(values, count, seed=0):
    values = values.copy()
    values.flat[np.random.default_rng(seed).choice(values.size, count, replace=False)] = np.nan
    return values


def fit_both(x, y, *, method, solver, n_components, scale="none", y_scale="none", weights=None):
    """The package's result and the textbook's model. PCA leaves out `y`, and both skip gaps."""
    y, data, settings = None if method == "pca" else y, fitting.labelled(x), {"scale": scale}
    if weights is not None:
        data = data.to_dataset().assign(weight=("sample", weights))
        settings |= {"variables": "x", "sample_weights": "weight"}
    shared = {"method": method, "n_components": n_components}
    of_y = None if y is None else {"scale": y_scale}
    result = fitting.fit(data, y, x=settings, y=of_y, solver=solver, missing="nipals", **shared)
    return result, textbook.fit(x, y, scale=scale, y_scale=y_scale, weights=weights, **shared)


def change_plan(tune, **changes):
    """Make the test's fits follow the planner's choice with these fields changed."""
    tune(revise_plan=lambda plan: replace(plan, **changes))

"""`y.balance` against NIPALS on rows that are weighted as scikit-learn weighs classes."""

import numpy as np
import pytest
import xarray as xr
from fitting import fit, fit_store, header, save

from latent_stream import PLS, PLSDA
from latent_stream.errors import InputError


def rare_classes(n, p):
    rng = np.random.default_rng(0)
    y = rng.permutation(np.digitize(np.arange(n) / n, [0.7, 0.9]))
    x = rng.standard_normal((n, p)) + 1.5 * np.eye(3, p)[y]
    return x, y, rng.uniform(0.5, 2, n)


def balanced_predictions(x, y, weights, new, count=2):
    """PLS by the SVD of XᵀWY, with each class's weights scaled to a sum of 1."""
    weights = weights / np.bincount(y, weights)[y]
    ones = np.eye(3)[y]
    x_mean, y_mean = (np.average(side, 0, weights) for side in (x, ones))
    e, f = (x - x_mean) * weights[:, None] ** 0.5, (ones - y_mean) * weights[:, None] ** 0.5
    new, predicted = new - x_mean, y_mean
    for _ in range(count):
        w = np.linalg.svd(e.T @ f, full_matrices=False)[0][:, 0]
        t, u = e @ w, new @ w
        p, q = t @ e / (t @ t), t @ f / (t @ t)
        e, new, predicted = e - np.outer(t, p), new - np.outer(u, p), predicted + np.outer(u, q)
    return predicted


@pytest.mark.parametrize("p", [8, 150])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_classes_weigh_alike_in_the_model_and_in_each_fold(solver, p, is_weighted):
    x, y, weights = rare_classes(83, p)
    weights = weights if is_weighted else np.ones(83)
    model = PLSDA(2, balance=True, folds=4, stratify=False, solver=solver)
    result = model.fit(x, y, weights if is_weighted else None).result_
    expected = balanced_predictions(x, y, weights, x)
    np.testing.assert_allclose(result.predictions, expected, atol=1e-6)
    for fold in range(1, 5):
        out = result.fold.values == fold
        expected[out] = balanced_predictions(x[~out], y[~out], weights[~out], x[out])
    np.testing.assert_allclose(result.cv_predictions, expected, atol=1e-6)
    assert not header(result)["notes"]


def test_only_the_samples_that_train_count(solver):
    x, y, weights = rare_classes(90, 8)
    labels, given = y.astype(float), x.copy()
    given[np.flatnonzero(y == 2)[:4]], given[0, 0], labels[1:5], weights[5] = (
        np.nan,
        np.nan,
        np.nan,
        0,
    )
    model = PLSDA(2, balance=True, missing="drop", solver=solver).fit(given, labels, weights)
    used = np.isfinite(given.sum(1) + labels)
    expected = balanced_predictions(x[used], y[used], weights[used], x)
    np.testing.assert_allclose(model.decision_function(x), expected, atol=1e-6)


def test_a_rare_class_of_an_image_is_found_and_no_sums_are_kept(tmp_path, tune):
    x, y, _ = rare_classes(1200, 4)
    image = {"x": (("row", "col", "band"), x.reshape(40, 30, 4))}
    image["kind"] = ("col", "row"), y.reshape(40, 30).T
    source = save(xr.Dataset(image), tmp_path / "image", {"row": 7, "col": 11})
    tune(block_bytes=4000)
    sections = {"x": {"sample_dims": ["row", "col"]}, "validation": {"folds": 3}}
    model = {"method": "plsda", "n_components": 2}
    plain = fit(source, y={"variables": "kind"}, **sections, **model)
    classes = {"variables": "kind", "balance": True}
    result = fit_store(source, tmp_path / "model", y=classes, model=model, **sections)
    expected = balanced_predictions(x, y, np.ones(1200), x)
    np.testing.assert_allclose(result.predictions.values.reshape(-1, 3), expected, atol=1e-6)
    assert plain.sensitivity[2] < 0.5 < 0.7 < result.sensitivity[2]
    assert not list((tmp_path / "model").glob("_progress/*.npz"))


def test_balance_is_refused_without_classes():
    x, y, _ = rare_classes(30, 4)
    with pytest.raises(InputError, match="balance is for plsda"):
        PLS(2, balance=True).fit(x, y)

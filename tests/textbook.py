"""Slow, plain implementations to compare with. They share no code with the package."""

from dataclasses import dataclass

import numpy as np


def assert_close(actual, expected, tolerance=1e-7, axis=None):
    """Within `tolerance` of the largest expected value, taken along `axis`. NaN must coincide."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    size = np.abs(np.nan_to_num(expected)).max(axis, keepdims=True)
    error = np.abs(np.nan_to_num(actual - expected)) / np.where(size > 0, size, 1)
    assert error.max() <= tolerance, f"relative error {error.max():.1e}"


def assert_columns(actual, expected, tolerance=1e-7):
    """Each index of the last axis by itself, and up to its sign."""
    actual, expected = (np.reshape(np.array(a), (-1, a.shape[-1])) for a in (actual, expected))
    assert actual.shape == expected.shape
    assert_close(actual * np.sign(np.nansum(actual * expected, 0)), expected, tolerance, axis=0)


def assert_model(result, model, tolerance=1e-7):
    """A result for plain matrices is the textbook's model."""
    assert_columns(result.loadings.values.T, model.loadings, tolerance)
    scores = result.scores.values
    assert_columns(scores[np.isfinite(scores).all(1)], model.scores, tolerance)
    assert_close(result.explained_variance / model.explained, np.ones(scores.shape[1]), tolerance)
    if "coefficients" in result:
        coefficients = np.nan_to_num(result.coefficients.values).reshape(len(model.loadings), -1)
        assert_close(coefficients, model.coefficients, tolerance)


def slopes(matrix, vector):
    """Each row's least-squares slope on `vector`, from the row's observed cells."""
    squares = np.isfinite(matrix) @ vector**2
    return np.nan_to_num(matrix) @ vector / np.where(squares > 0, squares, 1)


def unit(vector):
    return vector / np.linalg.norm(vector)


def fixed_point(step, point):
    for _ in range(100_000):
        point, previous = step(point), point
        if np.abs(point - previous).max() < 1e-13:
            return point
    raise AssertionError("the textbook iteration did not converge")


def principal_direction(e, f):
    start = np.linalg.svd(np.nan_to_num(e), full_matrices=False)[2][0]
    return fixed_point(lambda w: unit(slopes(e.T, slopes(e, w))), start)


def pls_direction(e, f):
    start = np.linalg.svd(np.nan_to_num(e).T @ np.nan_to_num(f), full_matrices=False)[0][:, 0]
    if np.isfinite(e).all() and np.isfinite(f).all():
        return start
    return fixed_point(lambda w: unit(slopes(e.T, slopes(f, slopes(f.T, slopes(e, w))))), start)


def nipals(e, f, count, is_pls):
    """W, P, Q, T, U and the explained sums of squares, deflating X and Y explicitly."""
    found = []
    for _ in range(count):
        w = (pls_direction if is_pls else principal_direction)(e, f)
        t = slopes(e, w)
        p, q = slopes(e.T, t) if is_pls else w, slopes(f.T, t)
        left = e - np.outer(t, p)
        found.append((w, p, q, t, slopes(f, q), np.nansum((e - left) * (e + left))))
        e, f = left, f - np.outer(t, q)
    return [np.stack(parts, -1) for parts in zip(*found, strict=True)]


def svd(x, count):
    left, singular, right = np.linalg.svd(x, full_matrices=False)
    return right[:count].T, left[:, :count] * singular[:count], singular[:count] ** 2


def mean_and_scale(values, weights, mode):
    seen = np.isfinite(values)
    total, count = weights @ seen, seen.sum(0)
    with np.errstate(invalid="ignore", divide="ignore"):
        mean = weights @ np.nan_to_num(values) / total
        variance = weights @ np.nan_to_num(values - mean) ** 2 / total * count / (count - 1)
    varies = variance > 1e-28 * mean**2
    deviation = np.sqrt(np.abs(variance))
    return mean, np.where(varies, {"std": deviation, "pareto": np.sqrt(deviation)}.get(mode, 1), 1)


@dataclass
class Model:
    x_mean: np.ndarray
    x_scale: np.ndarray
    y_mean: np.ndarray
    y_scale: np.ndarray
    weights: np.ndarray
    loadings: np.ndarray
    y_loadings: np.ndarray
    scores: np.ndarray
    y_scores: np.ndarray
    explained: np.ndarray

    @property
    def coefficients(self):
        loadings = np.nan_to_num(self.loadings)
        inner = np.triu(loadings.T @ self.weights, 1) + np.eye(len(self.explained))
        prepared = self.weights @ np.linalg.solve(inner, self.y_loadings.T)
        return prepared / self.x_scale[:, None] * self.y_scale

    def transform(self, x):
        e, scores = (x - self.x_mean) / self.x_scale, []
        for w, p in zip(self.weights.T, np.nan_to_num(self.loadings.T), strict=True):
            scores.append(slopes(e, w))
            e = e - np.outer(scores[-1], p)
        return np.column_stack(scores)

    def predict(self, x):
        return self.transform(x) @ self.y_loadings.T * self.y_scale + self.y_mean


def fit(x, y=None, *, method="pca", n_components, scale="none", y_scale="none", weights=None):
    """PCA, PCR or PLS in float64. Missing cells are skipped, and weights count as rows."""
    n, x = len(x), np.asarray(x, float)
    y = np.zeros((n, 0)) if y is None else np.reshape(np.array(y, float), (n, -1))
    weights = np.ones(n) if weights is None else weights / weights.mean()
    xs, ys = mean_and_scale(x, weights, scale), mean_and_scale(y, weights, y_scale)
    roots = np.sqrt(weights)[:, None]
    e, f = (x - xs[0]) / xs[1] * roots, (y - ys[0]) / ys[1] * roots
    e[:, np.isnan(xs[0])] = 0
    if method == "pls" or np.isnan(e).any():
        w, p, q, t, u, explained = nipals(e, f, n_components, method == "pls")
    else:
        w, t, explained = svd(e, n_components)
        p, u = w, t
    if method != "pls":
        lengths = np.linalg.norm(t, axis=0)
        solved = [np.linalg.lstsq(t[c == c] / lengths, c[c == c])[0] / lengths for c in f.T]
        q = np.reshape(solved, (-1, n_components))
    p = np.where(np.isnan(xs[0])[:, None], np.nan, p)
    return Model(*xs, *ys, w, p, q, t / roots, u / roots, explained / (n - 1))


def cross_validate(x, y, folds, *, n_components, weights=None, prepare=None, **options):
    """RMSECV (A + 1, m) and the jackknife errors, by a fresh fit for each fold and count.

    `prepare(train)` gives all of X after preprocessing that learned from the rows `train`.
    """
    y, coefficients = np.reshape(y, (len(y), -1)), []
    weights = np.ones(len(y)) if weights is None else weights
    errors = np.zeros((n_components + 1, *y.shape))
    for fold in np.unique(folds):
        train, test = folds != fold, folds == fold
        own = prepare(train) if prepare else x
        for a in range(1, n_components + 1):
            model = fit(own[train], y[train], n_components=a, weights=weights[train], **options)
            errors[a, test] = y[test] - model.predict(own[test])
        errors[0, test] = y[test] - model.y_mean
        coefficients.append(model.coefficients)
    rmse = np.sqrt(weights @ np.nan_to_num(errors) ** 2 / (weights @ np.isfinite(y)))
    return rmse, np.sqrt((len(coefficients) - 1) * np.var(coefficients, axis=0))


def varimax(loadings):
    """Kaiser's normalised varimax by plane rotations, in order of falling variance."""
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
    a = loadings / lengths
    for _ in range(5000):
        angles = []
        for i, j in zip(*np.triu_indices(a.shape[1], 1), strict=True):
            pair = a[:, i] + 1j * a[:, j]
            angles.append(np.angle((pair**4).sum() - (pair**2).sum() ** 2 / len(a)) / 4)
            pair *= np.exp(-1j * angles[-1])
            a[:, i], a[:, j] = pair.real, pair.imag
        if np.abs(angles).max() < 1e-13:
            break
    a *= lengths
    return a[:, np.argsort(-(a**2).sum(0))]

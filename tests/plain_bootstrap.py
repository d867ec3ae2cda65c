"""A bootstrap that refits the whole data each time, and data to try significance on."""

import numpy as np
import xarray as xr
from scipy.optimize import linear_sum_assignment
from scipy.signal import lfilter


def red_noise(rng, n, p, rho):
    """Independent AR(1) series of unit variance."""
    white = rng.standard_normal((n + 200, p)) * np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], white, axis=0)[200:]


def falling(rng, n, p, rho=0.0):
    """Rows whose eigenvalues fall as 1/i, and the directions (p, k) that those belong to."""
    k = min(p, 2 * n)
    directions = np.linalg.qr(rng.standard_normal((p, k)))[0]
    return red_noise(rng, n, k, rho) / np.sqrt(np.arange(1, k + 1)) @ directions.T, directions


def dated(values, name, freq="MS"):
    times = xr.date_range("1950-01-01", periods=len(values), freq=freq)
    return xr.DataArray(values, {"time": times}, ("time", f"{name}_cell"), name)


def _principal(x, count):
    left, singular, right = np.linalg.svd(x, full_matrices=False)
    return left[:, :count], singular[:count], right[:count]


def components(method, x, y, count, n_pcs=None):
    """The loadings (A, p) of centred data, and the sums of squares that they explain."""
    if method == "pca":
        _, singular, loadings = _principal(x, count)
        return loadings, singular**2
    if method == "mca":
        weights = _principal(x.T @ y, count)[0]
        return weights.T, ((x @ weights) ** 2).sum(0)
    if method == "cca":
        of_x, of_y = _principal(x, n_pcs)[0], _principal(y, n_pcs)[0]
        products = (of_x @ _principal(of_x.T @ of_y, count)[0]).T @ x
        weights = np.linalg.pinv(x, 1e-10) @ of_x @ _principal(of_x.T @ of_y, count)[0]
        return products * np.linalg.norm(weights, axis=0)[:, None], (products**2).sum(1)
    loadings, explained = [], []
    for _ in range(count):
        t = x @ _principal(x.T @ y, 1)[0][:, 0]
        loadings.append(t @ x / (t @ t))
        explained.append(t @ t * (loadings[-1] @ loadings[-1]))
        x = x - np.outer(t, loadings[-1])
    return np.array(loadings), np.array(explained)


def standard_errors(
    method, x, y, count, replicates, units=None, scale="none", weights=None, **more
):
    """Of the explained variance and the loadings. The draws are those of the package's seed 0."""
    units = np.arange(len(x)) if units is None else units
    weights = np.ones(len(x)) if weights is None else weights
    k, y = units.max() + 1, x[:, :0] if y is None else y

    def fitted(counts, count):
        w = counts[units] * weights
        w, own_x, own_y = w[w > 0] * len(w) / w.sum(), x[w > 0], y[w > 0]
        own_x, own_y = ((v - w @ v / len(x)) * np.sqrt(w)[:, None] for v in (own_x, own_y))
        variance = (own_x**2).sum(0) / (len(x) - 1)
        divisor = {"none": 1, "std": variance, "block": variance.sum()}[scale]
        return components(method, own_x / np.sqrt(divisor), own_y, count, **more)

    def unit(rows):
        return rows / np.linalg.norm(rows, axis=1, keepdims=True)

    reference, found = unit(fitted(np.ones(k), count)[0]), []
    for i in range(replicates):
        drawn = np.random.default_rng([0, 0, i]).integers(k, size=k)
        loadings, explained = fitted(np.bincount(drawn, minlength=k), count + 3)
        cosines = reference @ unit(loadings).T
        pairs = linear_sum_assignment(-np.abs(cosines))
        signs = np.sign(cosines[pairs])[:, None]
        found.append((explained[pairs[1]] / (len(x) - 1), loadings[pairs[1]] * signs))
    return [np.std(own, axis=0, ddof=1) * np.sqrt(k / (k - 1)) for own in zip(*found, strict=True)]

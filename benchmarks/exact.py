"""The exact answers for the generated stores, by textbook algorithms in float64."""

import numpy as np
import xarray as xr
import zarr
from scipy.linalg import eigh, svdvals
from scipy.linalg.blas import dger
from scipy.sparse.linalg import LinearOperator, eigsh

COMPONENTS, FOLDS = 10, 10


def nipals(x, y):
    """PLS coefficients for 1 to COMPONENTS components, by explicit deflation. Uses up x."""
    weights, loadings, y_loadings, path = [], [], [], []
    for _ in range(COMPONENTS):
        w = np.linalg.svd(x.T @ y, full_matrices=False)[0][:, 0]
        t = x @ w
        p, q = t @ x / (t @ t), t @ y / (t @ t)
        x, y = dger(-1.0, p, t, a=x.T, overwrite_a=True).T, y - np.outer(t, q)
        weights.append(w)
        loadings.append(p)
        y_loadings.append(q)
        w_all = np.transpose(weights)
        path.append(w_all @ np.linalg.solve(np.array(loadings) @ w_all, np.array(y_loadings)))
    return path


def leading_pairs(x):
    """The largest eigenvalues of XXᵀ in falling order, and their eigenvectors as columns."""
    values, vectors = eigh(x @ x.T, subset_by_index=(len(x) - COMPONENTS, len(x) - 1))
    return values[::-1], vectors[:, ::-1]


def pcr(x, y):
    """PCR coefficients for 1 to COMPONENTS components: b = Σ Xᵀu uᵀY / λ."""
    values, vectors = leading_pairs(x)
    return np.cumsum(np.einsum("ap,ar->apr", (vectors / values).T @ x, vectors.T @ y), axis=0)


def rmsecv(x, y, regression, prepare=lambda x, training: x.copy()):
    """A refit for each consecutive fold. `prepare` learns from the rows in the mask `training`."""
    folds, squares = np.arange(len(x)) * FOLDS // len(x), 0
    for fold in range(FOLDS):
        training = folds != fold
        prepared, responses = prepare(x, training), y - y[training].mean(0)
        prepared -= prepared.mean(0, where=training[:, None])
        held_x, held_y = prepared[~training], responses[~training]
        path = regression(prepared[training], responses[training])
        squares += np.array([((held_y - held_x @ b) ** 2).sum(0) for b in path])
    return np.sqrt(squares / len(x))


def tall_rmsecv(x, y):
    """PLS refitted for each consecutive fold, on a Cholesky factor of its training rows."""
    joint, p, squares = np.hstack([x, y]), x.shape[1], 0
    folds = np.array_split(joint, FOLDS)
    products = [fold.T @ fold for fold in folds]
    for k, fold in enumerate(folds):
        n = len(joint) - len(fold)
        mean = sum(other.sum(0) for i, other in enumerate(folds) if i != k) / n
        product = sum(c for i, c in enumerate(products) if i != k) - n * np.outer(mean, mean)
        factor, held = np.linalg.cholesky(product).T, fold - mean
        path = nipals(factor[:, :p].copy(), factor[:, p:])
        squares += np.array([((held[:, p:] - held[:, :p] @ b) ** 2).sum(0) for b in path])
    return np.sqrt(squares / len(x))


def centred(values):
    values = values.astype(np.float64)
    values -= values.mean(0)
    return values


def eigenvalues(x, divisor):
    """The largest eigenvalues of XᵀX / divisor, in falling order."""
    covariance = LinearOperator(2 * x.shape[1:], lambda v: x.T @ (x @ v) / divisor, dtype="f8")
    return np.sort(eigsh(covariance, COMPONENTS, tol=1e-12)[0])[::-1]


def of_table(path):
    group = zarr.open_group(path, mode="r")
    x, y = (centred(group[name][:]) for name in "xy")
    answers = {"pca": eigenvalues(x, len(x) - 1)}
    if len(x) > 100 * x.shape[1]:
        answers["cv"] = tall_rmsecv(x, y)
    return answers | {"pls": nipals(x, y)[-1]}


def of_repeated(path, copies):
    """Each copy of the rows adds the same XᵀX."""
    array = zarr.open_array(path / "x", mode="r")
    n = array.shape[0]
    return {"pca": eigenvalues(centred(array[: n // copies]), (n - 1) / copies)}


class Field:
    """A field's ocean cells `x`, centred, and its responses `y`.

    `rotated` is an n × n matrix with the same XXᵀ. It gives the same eigenvalues and predictions
    much sooner, under any preprocessing that treats all columns alike.
    """

    def __init__(self, path):
        data = xr.open_zarr(path, chunks=None)
        x = data.x.values.reshape(data.sizes["time"], -1)
        self.x, self.y = centred(x.compress(~np.isnan(x[0]), axis=1)), data.y.values
        self.months = data.time.dt.month.values
        values, vectors = eigh(self.x @ self.x.T)
        self.rotated = vectors * np.sqrt(values.clip(0))

    def anomalies(self, x, training=True):
        x = x.copy()
        for month in range(1, 13):
            x[self.months == month] -= x[(self.months == month) & training].mean(0)
        return x

    def detrended(self, x, training):
        x, line = self.anomalies(x, training), np.vander(np.arange(len(x)), 2)
        return x - line @ np.linalg.lstsq(line[training], x[training])[0]

    def standardised(self, x, training):
        x = self.anomalies(x, training)
        x /= x[training].std(0)
        return x


def of_field(path, partner=None):
    """With the path of a second field, also the answers for cross-validation and MCA."""
    field = Field(path)
    x, y, divisor = field.rotated, field.y, len(field.y) - 1
    answers = {"pca": leading_pairs(field.anomalies(x))[0] / divisor}
    if partner:
        other = field.anomalies(Field(partner).rotated)
        answers["mca"] = svdvals(field.anomalies(x).T @ other)[:COMPONENTS] / divisor
        answers["cv"] = rmsecv(x, y, nipals)
        answers["pcr"] = rmsecv(x, y, pcr, field.anomalies)
        answers["pcr-trend"] = rmsecv(x, y, pcr, field.detrended)
        answers["pcr-std"] = rmsecv(field.x, y, pcr, field.standardised)
    return answers

"""Generated stores with planted components, and their exact answers in float64.

python benchmarks/stores.py FOLDER NAME writes the store NAME and NAME.npz beside it.
"""

import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zarr
from scipy.linalg.blas import dger
from scipy.sparse.linalg import LinearOperator, eigsh

COMPONENTS, RESPONSES, FOLDS, RANK = 10, 3, 10, 20


@dataclass(frozen=True)
class Shape:
    n: int
    p: int
    chunks: tuple[int, int]


SHAPES = {
    "tall": Shape(1_000_000, 500, (16_000, 500)),
    "wide": Shape(2_000, 200_000, (40, 200_000)),
    "square": Shape(20_000, 20_000, (400, 20_000)),
    "small": Shape(60, 401, (60, 401)),
}


def planted_parts(n, p, decay=0.8, seed=0):
    """Scores (n, RANK) whose sizes fall by `decay`, and patterns (RANK, p)."""
    rng = np.random.default_rng(seed)
    scores = rng.standard_normal((n, RANK), np.float32) * (3 * decay ** np.arange(RANK, dtype="f4"))
    return scores, rng.standard_normal((RANK, p), np.float32)


def write_store(path, shape, *, dtype="f4", decay=0.8, change=None, attrs=None, **options):
    """x is 280 + the planted part + unit noise, like a temperature; y follows the scores.

    `change` may alter each block before it is stored, and `options` go to Zarr.
    """
    scores, patterns = planted_parts(shape.n, shape.p, decay)
    rng = np.random.default_rng(1)
    group = zarr.open_group(path, mode="w")
    x = group.create_array(
        "x", shape=(shape.n, shape.p), chunks=shape.chunks, dtype=dtype, attributes=attrs,
        dimension_names=("sample", "feature"), **options,
    )  # fmt: skip
    rows, columns = x.shards or x.chunks
    columns = columns * max(2**23 // (rows * columns), 1)
    rows = rows * max(2**23 // (rows * min(columns, shape.p)), 1)
    for i in range(0, shape.n, rows):
        for j in range(0, shape.p, columns):
            block = scores[i : i + rows] @ patterns[:, j : j + columns]
            block += rng.standard_normal(block.shape, np.float32) + np.float32(280)
            x[i : i + rows, j : j + columns] = change(block) if change else block
    y = scores @ rng.standard_normal((RANK, RESPONSES)) + rng.standard_normal((shape.n, RESPONSES))
    chunks = (max(shape.chunks[0], 1000), RESPONSES)
    group.create_array(
        "y", data=y.astype("f4"), chunks=chunks, dimension_names=("sample", "response")
    )
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(path)


def nipals(x, y):
    """Coefficients for 1 to COMPONENTS components, by explicit deflation. Uses up x."""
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


def rmsecv(x, y):
    """A refit for each consecutive fold, on a Cholesky factor of its training rows."""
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


def exact_answers(path):
    group = zarr.open_group(path, mode="r")
    x, y = (group[name][:].astype(np.float64) for name in "xy")
    x -= x.mean(0)
    y -= y.mean(0)
    (n, p), answers = x.shape, {}
    covariance = LinearOperator((p, p), lambda v: x.T @ (x @ v) / (n - 1), dtype=np.float64)
    answers["pca"] = np.sort(eigsh(covariance, COMPONENTS, tol=1e-12)[0])[::-1]
    if n > 100 * p:
        answers["cv"] = rmsecv(x, y)
    answers["pls"] = nipals(x, y)[-1]
    return answers


if __name__ == "__main__":
    folder, name = Path(sys.argv[1]), sys.argv[2]
    write_store(folder / f"{name}.zarr", SHAPES[name])
    np.savez(folder / f"{name}.npz", **exact_answers(folder / f"{name}.zarr"))

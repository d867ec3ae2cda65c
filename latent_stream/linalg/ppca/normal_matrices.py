"""The matrices of least squares over observed cells: Σ vⱼvⱼᵀ, over the j that a row or column has.

They depend on where the gaps are and not on the data's values, so they take no pass. A mask is kept
as bits, by `np.packbits` along each row.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

SLAB_CELLS = 2**19
"""The size of the temporary arrays. A rule of thumb: large enough for BLAS to run at full speed."""
_FEW_ROWS = 96
"""With fewer rows, a product for each is quicker than forming every vⱼvⱼᵀ. A rule of thumb."""


def _triangles(vectors: np.ndarray) -> np.ndarray:
    """The upper triangle of vvᵀ for each row v of `vectors`, as the columns of the result."""
    rows, columns = np.triu_indices(vectors.shape[1])
    transposed = np.ascontiguousarray(vectors.T)
    return transposed[rows] * transposed[columns]


def _symmetric(triangles: np.ndarray, k: int) -> np.ndarray:
    """The matrices (n, k, k) whose upper triangles are the rows of `triangles`."""
    place = np.zeros((k, k), np.intp)
    place[np.triu_indices(k)] = np.arange(triangles.shape[1])
    return triangles.take(np.maximum(place, place.T), axis=1)


def _slabs(bits: np.ndarray, p: int, k: int) -> Iterator[tuple[slice, np.ndarray]]:
    """The mask as ones and zeros, some columns at a time."""
    step = 8 * max(SLAB_CELLS // max(len(bits), k * k) // 8, 8)
    for start in range(0, p, step):
        stop = min(start + step, p)
        mask = np.unpackbits(bits[:, start // 8 : (stop + 7) // 8], axis=1, count=stop - start)
        yield slice(start, stop), mask.astype(np.float64)


def of_rows(bits: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """WₒᵀWₒ (n, k, k) for each row of the mask, with Wₒ the `loadings` (p, k) that it observes."""
    p, k = loadings.shape
    if len(bits) >= _FEW_ROWS:
        sums = np.zeros((len(bits), k * (k + 1) // 2))
        for columns, mask in _slabs(bits, p, k):
            sums += np.dot(mask, _triangles(loadings[columns]).T)
        return _symmetric(sums, k)
    matrices, whole = np.empty((len(bits), k, k)), np.dot(loadings.T, loadings)
    for matrix, row in zip(matrices, bits, strict=True):
        observed = np.unpackbits(row, count=p).view(bool)
        has_most = 2 * np.count_nonzero(observed) > p  # then the gaps' share is taken off the whole
        part = loadings.compress(observed != has_most, axis=0)
        matrix[:] = whole - np.dot(part.T, part) if has_most else np.dot(part.T, part)
    return matrices


def of_columns(
    bits: np.ndarray, p: int, triangles: np.ndarray, k: int
) -> Iterator[tuple[slice, np.ndarray]]:
    """For each column, the sum of a matrix (k, k) over its observed rows, some columns at a time.

    `triangles` has the upper triangle of each row's matrix.
    """
    for columns, mask in _slabs(bits, p, k):
        yield columns, _symmetric(np.dot(mask.T, triangles), k)

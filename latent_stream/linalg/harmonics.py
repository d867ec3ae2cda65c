"""Least-squares fits of a periodic function, from sums that one pass over the rows adds up."""

from __future__ import annotations

import numpy as np

_RCOND = 1e-12
"""Smaller eigenvalues of the normal matrix, relative to its largest, are taken for rounding."""
_BATCH_CELLS = 2**18
"""The most entries of normal matrices that are held at once, which take 2 MiB."""


def harmonic_terms(phases: np.ndarray, count: int) -> np.ndarray:
    """(n, 2·count + 1): 1, cos θ, sin θ, cos 2θ and so on, with θ = 2π·phase."""
    angles = np.outer(2 * np.pi * phases, np.arange(1, count + 1))
    terms = np.ones((len(phases), 2 * count + 1))
    terms[:, 1::2], terms[:, 2::2] = np.cos(angles), np.sin(angles)
    return terms


def fit_harmonics(weights: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """The coefficients (2K + 1, p) of K harmonics in each column, and NaN in an empty column.

    With f the `harmonic_terms` of 2K harmonics, `weights` is Σwf and `sums` is Σwfx over each
    column's observed cells. Both are (4K + 1, p). Columns without gaps share one normal matrix.
    """
    size = len(weights) // 2 + 1
    products, fullest = _products(size // 2), weights[:, weights[0].argmax()]
    found = np.linalg.pinv(products @ fullest, _RCOND, hermitian=True) @ sums[:size]
    gappy = np.flatnonzero((weights != fullest[:, None]).any(0) & (weights[0] > 0))
    for at in np.array_split(gappy, len(gappy) * size**2 // _BATCH_CELLS + 1):
        normal = np.moveaxis(products @ weights[:, at], -1, 0)
        found[:, at] = np.matvec(
            np.linalg.pinv(normal, _RCOND, hermitian=True), sums[:size, at].T
        ).T
    found[:, weights[0] == 0] = np.nan
    return found


def _products(count: int) -> np.ndarray:
    """(2K + 1, 2K + 1, 4K + 1): the product of each two terms, as a sum of those of 2K harmonics.

    For example cos θ·cos 2θ = (cos θ + cos 3θ)/2. Values at 4K + 1 even phases fix such a sum.
    """
    phases = np.arange(4 * count + 1) / (4 * count + 1)
    terms = harmonic_terms(phases, count)
    to_sum = np.linalg.inv(harmonic_terms(phases, 2 * count))
    return np.round(2 * np.einsum("kn,ni,nj->ijk", to_sum, terms, terms)) / 2

"""Observed cells that are hidden while the model learns, to choose its rank and shrinkage on.

A cell under a cloud, or in an outage, is far harder to estimate than a lone one. So the hidden
cells take the shapes of the real gaps, as in Beckers, Barth and Alvera-Azcárate (2006).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

# These are rules of thumb. More cells steady the choice, and take information and time.
_EVERY, _FEW_GAPS = 4, 0.15
"""One row in this many gets hidden cells, or twice as many if a smaller share is missing."""
MOST_ROWS = 384
MOST_CELLS = 2**15
"""The hidden cells that are scored. The rest only give the gaps their shape."""


@dataclass(frozen=True)
class HeldOutCells:
    """t rows with hidden cells, and c of the hidden cells of each."""

    rows: np.ndarray
    """(t,), rising."""
    remaining: np.ndarray
    """The bits of the mask of those rows, without the hidden cells."""
    columns: np.ndarray
    """(t, c)."""
    weights: np.ndarray
    """(t, c): how many hidden cells each stands for. It is 0 where a row has fewer than c."""

    @classmethod
    def of(
        cls, bits: np.ndarray, known: np.ndarray, rng: np.random.Generator, every: int | None = None
    ) -> HeldOutCells:
        """Lay the gaps of some rows over others. `known` (p,) marks the columns with any value."""
        n, p = len(bits), len(known)
        gaps = ~bits & np.packbits(known)
        has_few = np.bitwise_count(gaps).sum() < _FEW_GAPS * n * known.sum()
        every = every or (_EVERY // 2 if has_few else _EVERY)
        donors = np.flatnonzero(gaps.any(1))
        rows = np.unique(np.linspace(0, n - 1, min(n // every + 1, MOST_ROWS)).astype(int))
        width = min(p, MOST_CELLS // len(rows))
        columns, weights = np.zeros((len(rows), width), np.intp), np.zeros((len(rows), width))
        remaining = bits[rows]
        # New samples may have their gaps anywhere. If most columns have had none, every other
        # row's hidden cells therefore move to random columns.
        is_local = 2 * np.bitwise_count(np.bitwise_or.reduce(gaps)).sum() < known.sum()
        for i in range(len(rows)):
            observed = np.unpackbits(remaining[i], count=p).view(bool)
            shape = np.arange(p) == known.argmax()
            if donors.size:
                shape = np.unpackbits(gaps[rng.choice(donors)], count=p).view(bool)
            if is_local and i % 2:
                shape[known] = np.roll(shape[known], rng.integers(p))
            hidden = np.flatnonzero(shape & observed)
            if 0 < len(hidden) < observed.sum():
                remaining[i] = np.packbits(observed & ~shape)
                scored = rng.choice(hidden, min(len(hidden), width), replace=False)
                columns[i, : len(scored)] = scored
                weights[i, : len(scored)] = len(hidden) / len(scored)
        used, width = weights.any(1), int(weights.any(0).sum())
        return cls(rows[used], remaining[used], columns[used, :width], weights[used, :width])

    def errors_by_rank(
        self, values: np.ndarray, loadings: np.ndarray, normals: np.ndarray, products: np.ndarray
    ) -> np.ndarray:
        """The mean squared error (k,) in `values` (t, c) of the first 1 to k `loadings` (p, k).

        `normals` (t, k, k) and `products` (t, k) are the two sides of each row's regression. With
        LLᵀ its normal matrix and u = L⁻¹·products, the estimate of a cell with the loadings w is
        Σₐ uₐ·(L⁻¹w)ₐ. L is triangular, so the first terms are the estimate at a lower rank.
        """
        inverses = np.linalg.inv(np.linalg.cholesky(normals))
        terms = loadings[self.columns] @ inverses.mT
        terms *= np.matvec(inverses, products)[:, None]
        errors = np.cumsum(terms, axis=2, out=terms)
        errors -= values[..., None]
        return np.tensordot(self.weights, np.square(errors, out=errors)) / self.weights.sum()

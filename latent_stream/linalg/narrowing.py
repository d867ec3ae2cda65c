"""Rows of wide data in about a thousand columns, so that a large sample of them can be held.

Taking rows out of compressed rows and fitting again needs only inner products of rows. Those that
matter most lie along the stream solver's test vectors, whose span holds the model's directions.
The passes find the rows' scores along these vectors anyway, so that part of a row is kept exactly.
What lies outside the span is kept on a random subset of c of the p columns, times √(p/c), which
leaves its inner products right on average.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from latent_stream.linalg.scaling import ratio

SUBSET_COLUMNS = 1024
"""A rule of thumb: four times the rows of a run, whose chance products then add little."""
_MIN_EIGENVALUE = 1e-8
"""A combination of unit vectors whose squared length is under this is left out of their span. It
would magnify the rounding in their scores more than 10,000 times."""


@dataclass(frozen=True)
class ColumnSubset:
    """The columns of X or of Y on which rows are kept."""

    columns: np.ndarray
    gain: float
    """√(p/c), which is 1 where the subset lacks no column that varies."""

    @classmethod
    def of(cls, varies: np.ndarray) -> ColumnSubset:
        """Chosen at random among the columns that `varies` (p,) marks."""
        used = np.flatnonzero(varies) if varies.any() else np.arange(len(varies))[:1]
        columns = np.sort(np.random.default_rng(0).permutation(used)[:SUBSET_COLUMNS])
        return cls(columns, float(np.sqrt(max(len(used) / SUBSET_COLUMNS, 1))))


@dataclass(frozen=True)
class Narrowing:
    """Narrows rows F (k, p) of X or of Y, whose scores along some vectors Z (r, p) are known."""

    mix: np.ndarray
    """M (r, rank), such that the columns of ZᵀM are an orthonormal basis."""
    basis: np.ndarray
    """MᵀZ on the columns of the subset (rank, c)."""
    gain: float

    @classmethod
    def of(cls, subset: ColumnSubset, vectors: Sequence[np.ndarray]) -> Narrowing:
        """`vectors` are blocks of Z's rows. A subset that lacks no column needs no basis."""
        on_subset = np.vstack([block[:, subset.columns] for block in vectors])
        mix = np.zeros((len(on_subset), 0))
        if subset.gain > 1:
            gram = np.block([[first @ second.T for second in vectors] for first in vectors])
            scales = ratio(1, np.sqrt(gram.diagonal()))
            squares, mix = np.linalg.eigh(gram * np.outer(scales, scales))
            kept = squares > _MIN_EIGENVALUE
            mix = scales[:, None] * mix[:, kept] / np.sqrt(squares[kept])
        return cls(mix, mix.T @ on_subset, subset.gain)

    @property
    def width(self) -> int:
        return sum(self.basis.shape)

    def __call__(self, scores: np.ndarray, values: np.ndarray) -> np.ndarray:
        """From the `scores` FZᵀ (k, r), and the `values` (k, c) of F in the subset.

        The result is the coordinates C = FZᵀM, followed by the subset of √(p/c)·(F − CMᵀZ).
        """
        inside = scores @ self.mix
        return np.hstack([inside, self.gain * (values - inside @ self.basis)])

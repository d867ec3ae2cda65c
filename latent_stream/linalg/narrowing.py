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

    def narrowed(
        self, vectors: Sequence[np.ndarray], scores: np.ndarray, values: np.ndarray
    ) -> np.ndarray:
        """Rows F (k, p) narrowed, from their `scores` FZᵀ (k, r) and `values` (k, c) in the subset.

        `vectors` are blocks of the rows of Z (r, p). With M such that the columns of ZᵀM are an
        orthonormal basis, the result is C = FZᵀM, followed by the subset of √(p/c)·(F − CMᵀZ).
        """
        if self.gain == 1:
            return values
        gram = np.block([[first @ second.T for second in vectors] for first in vectors])
        scales = ratio(1, np.sqrt(gram.diagonal()))
        squares, mix = np.linalg.eigh(gram * np.outer(scales, scales))
        kept = squares > _MIN_EIGENVALUE
        mix = scales[:, None] * mix[:, kept] / np.sqrt(squares[kept])
        inside = scores @ mix
        outside = values - inside @ (mix.T @ np.vstack([z[:, self.columns] for z in vectors]))
        outside *= self.gain
        return np.hstack([inside, outside])

"""Rows of wide data in about a thousand columns, so that long runs of them can be held out.

Taking rows out of compressed rows R and fitting again needs only inner products: those among R's
rows, those of the rows with R, and those among the rows. The first two are kept exactly, as
coordinates in the span of R. What lies outside that span is kept on a random subset of c of the p
columns, times √(p/c), which leaves its inner products right on average.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latent_stream.linalg.held_out import CompressedRows
from latent_stream.linalg.scatter import factor_of

SUBSET_COLUMNS = 1024
"""A rule of thumb: four times the rows of a run, whose chance products then add little."""


@dataclass(frozen=True)
class _NarrowedSide:
    """X or Y, with its part R (r, p) of the compressed rows."""

    rows: np.ndarray
    mix: np.ndarray
    """M (r, rank), such that the columns of RᵀM are an orthonormal basis."""
    subset: np.ndarray
    gain: float

    @classmethod
    def of(cls, rows: np.ndarray) -> _NarrowedSide:
        """Columns that R does not use are masked or constant, and are left out of the subset."""
        used = np.flatnonzero(rows.any(0))
        if rows.shape[1] <= SUBSET_COLUMNS or not used.size:
            return cls(rows, np.zeros((len(rows), 0)), np.arange(rows.shape[1])[:SUBSET_COLUMNS], 1)
        factor = factor_of(rows.T, np.ones(rows.shape[1], bool))
        subset = np.sort(np.random.default_rng(0).permutation(used)[:SUBSET_COLUMNS])
        gain = float(np.sqrt(len(used) / len(subset)))
        return cls(rows, factor.dual(np.eye(len(factor.rows))), subset, gain)

    @property
    def width(self) -> int:
        return self.mix.shape[1] + len(self.subset)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        inside = values @ self.rows.T @ self.mix
        outside = values[:, self.subset] - inside @ self.mix.T @ self.rows[:, self.subset]
        return np.hstack([inside, self.gain * outside])


@dataclass(frozen=True)
class Narrowing:
    """Turns prepared rows of [X Y] into narrowed X, narrowed Y and their rows of U."""

    x: _NarrowedSide
    y: _NarrowedSide
    vectors: np.ndarray

    @classmethod
    def of(cls, compressed: CompressedRows, p: int) -> Narrowing:
        assert compressed.vectors is not None
        x, y = map(_NarrowedSide.of, np.hsplit(compressed.rows, [p]))
        return cls(x, y, compressed.vectors)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        x, y = np.hsplit(rows, [self.x.rows.shape[1]])
        return np.hstack([self.x(x), self.y(y), rows @ self.vectors.T])

    def compressed(self) -> CompressedRows:
        """The compressed rows of the narrowed data. Its last columns are U, with UᵀU = I."""
        count, width = len(self.vectors), self.x.width + self.y.width
        rows = np.hstack([self.x(self.x.rows), self.y(self.y.rows), np.eye(count)])
        return CompressedRows(rows, np.eye(count, width + count, width))

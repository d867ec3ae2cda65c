"""A fitted model, and its estimates of the cells that a row lacks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from latent_stream.linalg.gaps import distinct_bits
from latent_stream.linalg.ppca import normal_matrices
from latent_stream.linalg.scaling import ratio


@dataclass(frozen=True)
class Ppca:
    """x = mean + scale·(Wz + ε). A column that the model does not know has the mean NaN."""

    mean: np.ndarray
    scale: np.ndarray
    noise: np.ndarray
    """(p,): the variance of ε in each column."""
    loadings: np.ndarray
    """W (p, k), with orthogonal columns from the longest down."""
    shrinkage: float
    """The ridge λ of a row's regression on W. Where the noise of neighbouring cells is alike, the
    best λ is far above the variance of that noise."""
    error_factor: float = 1.0
    """What held-out cells showed that the model's standard errors must be multiplied by."""
    held_out_error: float = 1.0
    """The root mean squared error of those cells, in standard deviations of their columns."""

    @property
    def rank(self) -> int:
        return self.loadings.shape[1]

    def standardised(self, x: np.ndarray, observed: np.ndarray) -> np.ndarray:
        """(x − mean)/scale in the `observed` cells (n, p), and 0 in the others."""
        values = np.where(observed, x - self.mean, 0)
        values *= ratio(1, self.scale)
        return values

    def _regressions(self, x: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Some rows at a time, with their (WₒᵀWₒ + λI)⁻¹ and scores. `o` marks observed cells."""
        step = max(normal_matrices.SLAB_CELLS // self.rank**2, 1)
        for rows in (slice(start, start + step) for start in range(0, len(x), step)):
            observed = ~np.isnan(x[rows]) & ~np.isnan(self.mean)
            bits = np.packbits(observed, axis=1)
            first, pattern = distinct_bits(bits)
            normals = normal_matrices.of_rows(bits[first], self.loadings)
            inverses = np.linalg.inv(normals + self.shrinkage * np.eye(self.rank))[pattern]
            scores = np.matvec(inverses, self.standardised(x[rows], observed) @ self.loadings)
            scores[~observed.any(1)] = np.nan
            yield rows, inverses, scores

    def scores(self, x: np.ndarray) -> np.ndarray:
        """z = (WₒᵀWₒ + λI)⁻¹Wₒᵀxₒ for each row of x (n, p), which has NaN in its gaps.

        An empty row gets NaN.
        """
        scores = np.empty((len(x), self.rank))
        for rows, _, own in self._regressions(x):
            scores[rows] = own
        return scores

    def estimates(self, scores: np.ndarray, columns: slice | np.ndarray) -> np.ndarray:
        """The expected values in some `columns`, of rows with these scores (n, k)."""
        values = np.dot(scores, self.loadings[columns].T)
        values *= self.scale[columns]
        return np.add(values, self.mean[columns], out=values)

    def scores_and_errors(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`scores`, and the standard error of each gap's estimate (n, p), with 0 in other cells."""
        scores, errors = np.empty((len(x), self.rank)), np.zeros(x.shape)
        for rows, inverses, found in self._regressions(x):
            scores[rows] = found
            for row, own, inverse in zip(x[rows], errors[rows], inverses, strict=True):
                gaps = np.flatnonzero(np.isnan(row))
                own[gaps] = self.standard_errors(inverse, gaps) * self.scale[gaps]
        return scores, errors

    def standard_errors(self, inverse: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Of standardised cells: √(noise + wᵀCw), with C = λ·`inverse` the covariance of z."""
        loadings = self.loadings[columns]
        uncertainty = self.shrinkage * np.vecdot(loadings @ inverse, loadings)
        return self.error_factor * np.sqrt(self.noise[columns] + uncertainty)

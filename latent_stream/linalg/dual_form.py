"""The dual form of a wide matrix: a fit on n columns in place of p, projected back afterwards.

If LLᵀ = XXᵀ for X (n, p), then X = LQᵀ for some Q with orthonormal columns. L is thus a rotation of
X that needs at most n columns, and a model of L has the same scores. A vector v of that model, such
as a loading, is Qv on X's columns. Q is never formed: Qv = Xᵀa, where a solves Lᵀa = v.

Columns with gaps cannot be rotated, so they stay as they are, beside L.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from latent_stream.linalg.components import Components
from latent_stream.linalg.decompositions import Goal, principal_components
from latent_stream.linalg.scatter import Factor, factor_of


@dataclass(frozen=True)
class DualForm:
    """A matrix X (n, p) as L (n, r) for its complete columns, followed by its other columns."""

    factor: Factor
    """The factor whose rows are Lᵀ."""
    kept: np.ndarray
    """The positions in X of the columns that are not rotated."""
    values: np.ndarray
    """Those columns (n, len(kept))."""

    @classmethod
    def of(cls, matrix: np.ndarray) -> DualForm:
        """The dual form. A matrix with up to two complete columns for each row is kept as it is."""
        gappy = np.isnan(matrix.sum(0))
        if (~gappy).sum() <= 2 * len(matrix):
            nothing = Factor(np.zeros((0, len(matrix))), np.zeros(0, int))
            return cls(nothing, np.arange(matrix.shape[1]), matrix)
        return cls(factor_of(matrix.T, ~gappy), np.flatnonzero(gappy), matrix[:, gappy])

    @property
    def matrix(self) -> np.ndarray:
        """L and the kept columns, side by side."""
        parts = [part for part in (self.factor.rows.T, self.values) if part.size]
        return parts[0] if len(parts) == 1 else np.hstack([self.factor.rows.T, self.values])

    def duals(self, vectors: np.ndarray) -> np.ndarray:
        """The solutions a (n, c) of Lᵀa = v, for c `vectors` over the columns of `matrix`."""
        return self.factor.dual(vectors[: len(self.factor.rows)])

    def finish(self, vectors: np.ndarray, back_projected: np.ndarray) -> np.ndarray:
        """Complete Xᵀa (p, c) in place, with the entries that `vectors` has for kept columns."""
        back_projected[self.kept] = vectors[len(self.factor.rows) :]
        return back_projected


def fit_in_dual_form(
    x: np.ndarray, y: np.ndarray, fit: Callable[[np.ndarray, np.ndarray], Components]
) -> Components:
    """`fit` on the dual forms of x and y, with its vectors projected back onto their columns."""
    sides = DualForm.of(x), DualForm.of(y)
    model = fit(sides[0].matrix, sides[1].matrix)
    x_vectors, y_vectors = (
        side.finish(vectors, (side.duals(vectors).T @ matrix).T)
        if len(side.kept) < matrix.shape[1]
        else vectors
        for side, matrix, vectors in zip(sides, (x, y), model.vectors(), strict=True)
    )
    return model.with_vectors(x_vectors, y_vectors, has_gaps=bool(np.isnan(x.sum() + y.sum())))


def leading_components(x: np.ndarray, goal: Goal) -> Components:
    """The PCA of complete rows of any shape."""
    return fit_in_dual_form(x, x[:, :0], partial(principal_components, goal=goal))

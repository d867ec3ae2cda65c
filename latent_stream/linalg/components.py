"""The form that every method's model takes, and how sensitive it is to rounding.

Prepared data is modelled as X = TPᵀ + E and Y = TQᵀ + F, with the scores T = XZ (n, A). The letters
are those of PLS: weights W, loadings P and Q, and residuals E and F.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from latent_stream.linalg.scaling import Scaling, column_squares, ratio

NEGLIGIBLE = 1e-13
"""A score vector this much shorter than X's Frobenius norm is taken for rounding. The value is a
rule of thumb: 450 times float64's epsilon leaves room for the error that deflation builds up."""


@dataclass(frozen=True)
class Components:
    """A model of prepared X (p features) and Y (m responses), with a column for each component."""

    weights: np.ndarray
    """W (p, A), of unit length. For PCA and PCR these are the loadings."""
    loadings: np.ndarray
    """P (p, A)."""
    y_loadings: np.ndarray
    """Q (m, A)."""
    y_shares: np.ndarray
    """(m, A). Their squares are the sums of squares of Y that each component explains."""
    score_squares: np.ndarray
    """tᵀt (A,)."""
    x_explained: np.ndarray
    """(A,): the sum of squares of X that each explains."""
    y_path: np.ndarray | None = None
    """(m, A, A): Q of each smaller model, where it is not Q's first columns (PCR with gaps)."""
    converged: bool = True
    """False where the next component was dropped because its iteration did not settle."""
    condition: float = 0.0
    """How much the fit magnifies a relative error in the cross-products, in steps that leave no
    trace in these vectors."""

    X_VECTORS: ClassVar[tuple[str, ...]] = ("weights", "loadings")
    Y_VECTORS: ClassVar[tuple[str, ...]] = ("y_loadings", "y_shares")
    """The fields that have a row for each column of X, and of Y."""

    def __len__(self) -> int:
        return len(self.score_squares)

    def _with_each(self, change: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
        """Apply `change` to each field of vectors. Fields that share an array still share one."""
        arrays = {name: getattr(self, name) for name in (*self.X_VECTORS, *self.Y_VECTORS)}
        changed = {key: change(array) for key, array in {id(a): a for a in arrays.values()}.items()}
        return {name: changed[id(array)] for name, array in arrays.items()}

    def first(self, count: int) -> Self:
        """The model with fewer components."""
        if count >= len(self):
            return self
        fields = self._with_each(lambda vectors: vectors[:, :count])
        if self.y_path is not None:
            fields["y_loadings"] = self.y_loadings_of(count)
            fields["y_path"] = self.y_path[:, :count, :count]
        squares, explained = self.score_squares[:count], self.x_explained[:count]
        return replace(self, **fields, score_squares=squares, x_explained=explained, converged=True)

    def _distinct(self, names: tuple[str, ...]) -> list[np.ndarray]:
        """The arrays in these fields, with a shared one listed only once."""
        return list({id(getattr(self, name)): getattr(self, name) for name in names}.values())

    def vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """Everything that is a vector over X's columns, side by side, and the same for Y."""
        x, y = self._distinct(self.X_VECTORS), self._distinct(self.Y_VECTORS)
        path = [] if self.y_path is None else [self.y_path.reshape(len(self.y_path), -1)]
        return x[0] if len(x) == 1 else np.hstack(x), np.hstack(y + path)

    def with_vectors(self, x: np.ndarray, y: np.ndarray, *, has_gaps: bool) -> Self:
        """The inverse of `vectors`, once those have been projected onto other columns.

        The projection leaves a trace of the strong components in the weak ones. Orthogonalising
        removes it from the weights, where they should be orthogonal.
        """
        count, placed = len(self), {}
        for side, names in ((x, self.X_VECTORS), (y, self.Y_VECTORS)):
            for i, array in enumerate(self._distinct(names)):
                part = side[:, i * count : (i + 1) * count]
                is_orthogonal = not has_gaps and self._is_orthogonal(array)
                placed[id(array)] = orthonormalised(part) if is_orthogonal else part.copy()
        fields = self._with_each(lambda array: placed[id(array)])
        if self.y_path is not None:
            fields["y_path"] = y[:, -(count**2) :].reshape(len(y), count, count)
        return replace(self, **fields)

    def _is_orthogonal(self, vectors: np.ndarray) -> bool:
        return vectors is self.weights

    def y_loadings_of(self, count: int) -> np.ndarray:
        """Q of the model with `count` components, or of the largest if there are fewer."""
        count = min(count, len(self))
        if self.y_path is None or not count:
            return self.y_loadings[:, :count]
        return self.y_path[:, :count, count - 1]

    @cached_property
    def projection(self) -> np.ndarray:
        """Z (p, A), which gives the scores of complete rows as T = XZ."""
        return projection(self.weights, self.loadings)

    def coefficients(self, count: int) -> np.ndarray:
        """B = ZQᵀ (p, m) of the model with `count` components, between prepared X and Y."""
        return self.projection[:, :count] @ self.y_loadings_of(count).T

    def raw_coefficients(self, count: int, x: Scaling, y: Scaling) -> np.ndarray:
        """The coefficients (p, m) between centred X and Y in their own units."""
        return self.coefficients(count) * x.factor[:, None] * y.unit

    def flipped(self, signs: np.ndarray) -> Self:
        """The same model with each component multiplied by its entry in `signs` (A,)."""
        path = None if self.y_path is None else self.y_path * signs[:, None]
        return replace(self, **self._with_each(lambda vectors: vectors * signs), y_path=path)

    def whitened(self, scores: np.ndarray) -> np.ndarray:
        """scores·(TᵀT)⁻¹, for Hotelling's T²."""
        return scores / self.score_squares

    def explained_products(self, vectors: np.ndarray) -> np.ndarray:
        """V(XᵀX − EᵀE) for `vectors` V (k, p), where E = X − TPᵀ is the residual."""
        return (vectors @ self.loadings * self.score_squares) @ self.loadings.T

    def explained_squares(self) -> np.ndarray:
        """The diagonal (p,) of XᵀX − EᵀE."""
        return self.loadings**2 @ self.score_squares

    def above_noise(self, noise: np.ndarray) -> Self:
        """The model without the last components that the rounding of the stored data would explain.

        `noise` (p,) bounds the sum of squares that this rounding adds to each feature. Independent
        errors add Σⱼ noiseⱼ·zⱼ² to a component's tᵀt. The first component is always kept.
        """
        real = np.flatnonzero(self.score_squares > noise @ self.projection**2)
        return self.first(real[-1] + 1 if real.size else 1)

    def amplification(self, squares: np.ndarray) -> float:
        """The largest factor by which a relative error in C = XᵀX grows in a component's tᵀt.

        `squares` (p,) is the diagonal c of C. If each entry (i, j) has an independent error of
        ε·√(cᵢcⱼ), then tᵀt = zᵀCz has an error of about ε·Σⱼ cⱼzⱼ².
        """
        return float(np.max(squares @ self.projection**2 / self.score_squares, initial=0))

    def coefficient_amplification(self, x_squares: np.ndarray, y_squares: np.ndarray) -> float:
        """The factor by which a relative error in XᵀX and XᵀY grows in the coefficients B.

        Errors of ε, as in `amplification`, change a component's q by zᵀ(δ(XᵀY) − δ(XᵀX)·B)/tᵀt.
        That has a size of about ε·√(Σⱼ cⱼzⱼ²)·√(‖Y‖² + Σⱼ cⱼ‖Bⱼ‖²)/tᵀt, and it moves B by ‖z‖ times
        as much. The result is the largest such move, relative to ε‖B‖. It is large where a weak
        component meets a strong Y.
        """
        z, qq = self.projection, self.y_loadings.T @ self.y_loadings
        size, reach = np.vdot(z.T @ z, qq), (z.T * x_squares) @ z
        errors = column_squares(z) * reach.diagonal() / self.score_squares / self.score_squares
        total = y_squares.sum() + np.vdot(reach, qq)
        return float(np.sqrt(errors.max() / size * total)) if size > 0 else 0.0

    @property
    def weakest(self) -> float:
        """The least sum of squares of X along a component's direction: the minimum of tᵀt/zᵀz."""
        return float((self.score_squares / column_squares(self.projection)).min(initial=np.inf))

    def turn_sensitivity(self, y_squares: np.ndarray) -> float:
        """The relative change in B per radian that a score vector turns towards Y's residual F.

        A small turn θ changes the component's q by θ‖F‖/‖t‖, and so B by θ‖F‖‖z‖/‖t‖. That is
        largest for the weakest component. `y_squares` (m,) are Y's sums of squares.
        """
        z, q = self.projection, self.y_loadings
        left = max(y_squares.sum() - column_squares(self.y_shares).sum(), 0)
        return float(np.sqrt(ratio(left / self.weakest, np.vdot(z.T @ z, q.T @ q)))) if left else 0

    def _compared(self) -> list[np.ndarray]:
        return [self.score_squares[None], self.weights, self.loadings, self.coefficients(len(self))]

    def distance(self, other: Components) -> float:
        """The largest relative difference in the variances, the vectors and the coefficients."""
        if len(self) != len(other):
            return np.inf
        other = other.flipped(np.where(np.vecdot(self.weights.T, other.weights.T) < 0, -1, 1))
        pairs = zip(self._compared(), other._compared(), strict=True)
        changes = [column_squares(a - b) / column_squares(a).clip(1e-300) for a, b in pairs]
        return float(np.sqrt(np.concatenate(changes).max(initial=0)))


def projection(weights: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """Z = W(PᵀW)⁻¹ (p, A), with which the scores T = XZ need no deflated X.

    NIPALS takes tₐ = Xwₐ − Σ tᵢ·pᵢᵀwₐ over the earlier components i. Only the part of PᵀW above
    its diagonal enters there, so the rest is taken as the identity. With complete data it is, and
    with gaps this still gives the right scores for the complete rows.
    """
    if not weights.shape[1]:
        return weights
    mix = np.linalg.inv(np.eye(weights.shape[1]) + np.triu(loadings.T @ weights, 1))
    return (mix.T @ weights.T).T


def signs_of(vectors: np.ndarray) -> np.ndarray:
    """The sign of each column's largest entry, which fixes the arbitrary sign of a component.

    Among entries within 1e-4 of the largest, the first decides. That margin is well above the
    solvers' errors, so they agree on a symmetric pattern.
    """
    size = np.abs(vectors)
    first = (size >= (1 - 1e-4) * size.max(0, initial=0)).argmax(0)
    return np.where(vectors[first, np.arange(vectors.shape[1])] < 0, -1.0, 1.0)


def orthonormalised(vectors: np.ndarray) -> np.ndarray:
    """VR⁻¹ with RᵀR = VᵀV (Cholesky QR), for nearly orthogonal columns V (p, A).

    Each row of the result comes from that row of V alone, so features in small units keep their
    relative accuracy.
    """
    if not vectors.shape[1]:
        return vectors
    mix = np.linalg.inv(np.linalg.cholesky(vectors.T @ vectors, upper=True))
    return (mix.T @ vectors.T).T

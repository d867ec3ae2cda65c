"""The singular value decomposition that the methods build on, and when to stop it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
import scipy

from latent_stream.linalg import lanczos
from latent_stream.linalg.components import NEGLIGIBLE, Components, orthonormalised

_MIN_EIGENVALUE_RATIO = 1e-5
"""An eigenvalue of XᵀX has an error of about 1e-16 times the largest. Down to this share of the
largest it therefore keeps 11 digits. The margin is a rule of thumb."""


@dataclass(frozen=True)
class Goal:
    """How many components to find."""

    count: int
    """The most components."""
    explained: float | None = None
    """Stop as soon as this sum of squares of X is explained."""
    reach: float = field(default=0.0, kw_only=True)
    """How far from its mean the widest feature goes, by which NIPALS judges its fills of gaps."""
    n_features: int = field(default=1, kw_only=True)
    """The features that vary. The rows of a dual form do not show how many those are."""
    angle: float = field(default=1e-10, kw_only=True)
    """How far off a vector may be, where it is found by iteration."""

    @classmethod
    def of(cls, wanted: int | float, rank: int, total: float) -> Goal:
        """For a count, or a fraction of the `total` sum of squares."""
        return Goal(rank, wanted * total) if wanted < 1 else Goal(min(int(wanted), rank))

    def enough(self, explained: np.ndarray | list[float]) -> int | None:
        """How many components meet the goal, given what each explains, or else None."""
        if self.explained is not None:
            reached = np.flatnonzero(np.cumsum(explained) >= self.explained * (1 - 1e-12))
            if reached.size:
                return min(int(reached[0]) + 1, self.count)
        return self.count if len(explained) >= self.count else None


def principal_components(x: np.ndarray, y: np.ndarray, goal: Goal) -> Components:
    """The PCA of x (k, p), with y (k, m) regressed on its scores. y may have no columns.

    With the SVD x = USPᵀ, the scores are T = US, the loadings P = xᵀUS⁻¹, and Q = yᵀUS⁻¹. The rows
    need not be the data: any rows with the data's cross-products give the same model.
    """
    left, singular = left_singular(x, goal)
    loadings = orthonormalised(x.T @ (left / singular))
    shares = y.T @ left
    return Components(loadings, loadings, shares / singular, shares, singular**2, singular**2)


def _eigenpairs(x: np.ndarray, goal: Goal) -> tuple[np.ndarray, np.ndarray]:
    """At least the `goal.count` largest eigenvalues of xxᵀ, falling, and their vectors."""
    side, count = len(x), goal.count
    if lanczos.pays(side, count) and (found := lanczos.leading_eigenpairs(x, count, goal.angle)):
        return found
    wanted = [max(side - count, 0), side - 1] if 4 * count < side else None
    values, vectors = scipy.linalg.eigh(np.dot(x, x.T).T, subset_by_index=wanted, overwrite_a=True)
    return values[::-1], vectors[:, ::-1]


def left_singular(x: np.ndarray, goal: Goal) -> tuple[np.ndarray, np.ndarray]:
    """The leading left singular vectors (k, A) and values (A,) of x (k, p).

    They come from the eigenvectors of the smaller of xxᵀ and xᵀx, which for ten components of
    1,000 × 1,000 is three times faster than an SVD. If the last component is too weak to survive
    the squaring, a large matrix is deflated by the strong ones and searched again. Otherwise, or if
    that is not enough, the SVD takes over.
    """
    if not x.any():
        return np.zeros((len(x), 0)), np.zeros(0)
    left, singular, is_done = _strong_components(x, goal)
    if not is_done and lanczos.pays(min(x.shape), goal.count):
        explained = goal.explained and goal.explained - singular @ singular
        rest = replace(goal, count=goal.count - len(singular), explained=explained)
        deflated = left @ (left.T @ x)
        more, weaker, is_done = _strong_components(np.subtract(x, deflated, out=deflated), rest)
        left, singular = np.hstack([left, more]), np.append(singular, weaker)
        is_done = is_done and singular[-1] > _MIN_EIGENVALUE_RATIO * singular[0]
    if is_done:
        return left, singular
    left, singular, _ = scipy.linalg.svd(x, full_matrices=False)
    singular = singular[singular > NEGLIGIBLE * np.linalg.norm(singular)]
    count = goal.enough(singular**2) or len(singular)
    return left[:, :count].copy(), singular[:count]


def _strong_components(x: np.ndarray, goal: Goal) -> tuple[np.ndarray, np.ndarray, bool]:
    """As many as survive the squaring, and whether those are all that the goal asks for."""
    wide = len(x) == min(x.shape)
    values, vectors = _eigenpairs(x if wide else x.T, goal)
    wanted = goal.enough(values) or len(values)
    count = np.count_nonzero(values[:wanted] > _MIN_EIGENVALUE_RATIO * values[0])
    singular = np.sqrt(values[:count])
    left = vectors[:, :count].copy() if wide else x @ vectors[:, :count] / singular
    return left, singular, bool(count == wanted)

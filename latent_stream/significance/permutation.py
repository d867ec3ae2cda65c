"""A p-value for each component, from pairing the rows of X with other rows of Y.

Component a is tested on E and F, which the earlier components leave of X and Y. Its statistic is
σ₁(EᵀF)²/|F|², with σ₁ the largest singular value: the strongest covariance that is left. For
autocorrelated samples `_squares` takes the place of |F|². The p-value is the share of the orders
of F's rows, the true one among them, that reach this statistic.

What was regressed out of F, such as a trend, is regressed out again after each reordering.
Otherwise only the true order would be orthogonal to it.

The pairs of MCA and CCA fall in strength, so each p-value is raised to the largest before it. That
would not do for PLS, whose first components may only clear away strong variation in X. But its
later ones also undo what the earlier ones overfit, and so find a link in pure noise. Their p-values
are therefore raised to that of a test for any link at all.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
from scipy import linalg

from latent_stream.linalg.decompositions import Goal
from latent_stream.linalg.dual_form import leading_components
from latent_stream.linalg.scaling import column_squares, ratio
from latent_stream.methods.base import Method
from latent_stream.significance.rows import PRODUCT_CELLS

_Y_DIRECTIONS = 32
"""A wide Y is cut to this many principal components, plus twice `Method.depth`. A rule of thumb:
each adds to the time of every permutation, and faint ones add little to a covariance."""
_LEAST_SPREAD = 0.2
"""No season's spread is taken as less than this share of the mean, so that no noise is blown up."""
_ROUNDING = 1e-9
"""Relative sizes below this are taken for rounding: a residual, a term, or a gap between ties."""


@dataclass(frozen=True)
class PermutationTest:
    method: Method
    goal: Goal
    weights: np.ndarray
    """(n,), of the rows. They shape the components but not the statistic: a weight may follow from
    X or from Y, and could not go with both.
    """
    terms: np.ndarray
    """(n, k): regressors that X and Y may share without being linked, such as the seasons."""
    spread_terms: np.ndarray
    """(n, j): regressors with which the variance of Y may change. It is evened out first."""
    orders: Callable[[], Iterator[np.ndarray]]
    """Gives the same orders of the rows at each call."""
    is_cyclic: bool
    """Whether those are shifts, which keep the autocorrelation."""

    def p_values(self, x: np.ndarray, y: np.ndarray, count: int) -> np.ndarray:
        """For the first `count` components of x (n, p) and y (n, m). It is 1 past their rank."""
        roots = np.sqrt(self.weights)[:, None]
        x, y = (_residuals(side * roots, _basis(roots)) for side in (x, y))
        if y.shape[1] > (width := _Y_DIRECTIONS + 2 * self.method.depth(count)):
            y = y @ leading_components(y, Goal(width)).weights
        x, y = self.method.compared_sides(x, y, self.goal)
        model, p_values = self.method.fit(x, y, self.goal).first(count), np.ones(count)
        scores = x @ model.projection
        of_y = scores if self.method.predicts else self.method.y_scores(model, y, scores)
        x, y, scores, of_y = (values / roots for values in (x, y, scores, of_y))
        any_link = 1.0
        for a in range(len(model)):
            earlier = scores[:, : a * self.method.predicts]
            removed = _basis(np.hstack([np.ones_like(roots), self.terms, earlier]))
            e = _residuals(x - scores[:, :a] @ model.loadings[:, :a].T, removed)
            f = _residuals(y - of_y[:, :a] @ model.y_loadings[:, :a].T, removed)
            if any(linalg.norm(r) <= _ROUNDING * linalg.norm(s) for r, s in ((e, x), (f, y))):
                break
            f = self._evened(f)
            p_values[a] = _share_reaching(self._statistics(e, f, removed, np.ones((1, 1)))[0])
            if a == 0 and self.method.predicts and count > 1:
                any_link = self._any_link(e, f, removed)
        if not self.method.predicts:
            return np.maximum.accumulate(p_values)
        return np.append(p_values[0], p_values[1:].clip(any_link))

    def _any_link(self, e: np.ndarray, f: np.ndarray, removed: np.ndarray) -> float:
        """The p-value of a link in the strong directions of E = USVᵀ, or in its faint ones.

        The statistic is taken of US/√(S² + sₖ²), which evens out the first k directions as ridge
        regression does, for k = 1, 4, 16 and so on. Each k's is standardised over the orders, and
        the largest counts.
        """
        left, singular, _ = np.linalg.svd(e, full_matrices=False)
        real = singular[singular > _ROUNDING * singular[0]]
        levels = real[4 ** np.arange(int(math.log(len(real), 4)) + 1) - 1]
        factors = singular / np.hypot(singular, levels[:, None])
        statistics = self._statistics(left, f, removed, factors)
        deviations = statistics - statistics.mean(1, keepdims=True)
        spread = statistics.std(1, keepdims=True) + _ROUNDING * statistics.max()
        return _share_reaching(ratio(deviations, spread).max(0))

    def _evened(self, f: np.ndarray) -> np.ndarray:
        """Each column over its spread at that time of the year or day, relative to its mean spread.

        A shift would otherwise pair X's lively season with Y's quiet one, and covary too little.
        """
        if not self.spread_terms.size:
            return f
        basis = _basis(np.hstack([np.ones((len(f), 1)), self.spread_terms]))
        spread = ratio(basis @ (basis.T @ np.abs(f)), np.abs(f).mean(0))
        return f / spread.clip(_LEAST_SPREAD)

    def _statistics(
        self, e: np.ndarray, f: np.ndarray, removed: np.ndarray, factors: np.ndarray
    ) -> np.ndarray:
        """(k, orders): the statistics of E times each row of `factors`. The true order is first."""
        (n, m), found = f.shape, []
        persistence = _lag_one(e * factors[0]) if self.is_cyclic else 0
        orders = chain([np.arange(n)], self.orders())
        while batch := list(islice(orders, max(PRODUCT_CELLS // (m * max(n, 4 * e.shape[1])), 1))):
            moved = _residuals(f[np.transpose(batch)].reshape(n, -1), removed)
            squares = _squares(moved, persistence).reshape(-1, m).sum(1)
            cross = (e.T @ moved).reshape(-1, len(batch), m).swapaxes(0, 1)
            cross = cross * factors[:, None, :, None]
            gram = cross.mT @ cross if m <= e.shape[1] else cross @ cross.mT
            found.append(ratio(np.linalg.eigvalsh(gram)[..., -1], squares))
        return np.hstack(found)


def _lag_one(series: np.ndarray) -> float:
    """The correlation of neighbouring rows, pooled over the columns, or 0 if it is negative."""
    return max(float(np.vdot(series[1:], series[:-1]) / np.vdot(series, series)), 0)


def _squares(f: np.ndarray, persistence: float) -> np.ndarray:
    """Σᵢⱼ ρ^|i − j|·fᵢfⱼ for each column f, with ρ the `persistence`. For ρ = 0 that is |f|².

    It is the expected |Eᵀf|² of red noise E. A shift joins the end of f to its start, and that
    break lowers |Eᵀf|² a little. With many features a little is significant, unless it cancels.
    """
    if not persistence:
        return column_squares(f)
    # The sums gᵢ = fᵢ + ρ·gᵢ₋₁ solve a triangular system with two diagonals.
    diagonals = np.repeat([[1.0], [-persistence]], len(f), axis=1)
    sums = linalg.lapack.dtbtrs(diagonals, f, uplo="L")[0]
    return 2 * np.einsum("ij,ij->j", f, sums) - column_squares(f)


def _share_reaching(statistics: np.ndarray) -> float:
    """The share of the statistics that are as large as the first."""
    return float(np.mean(statistics >= statistics[0] - _ROUNDING * np.abs(statistics).max()))


def without_sorting(x: np.ndarray, y: np.ndarray, *, classes: bool) -> np.ndarray:
    """x less what it owes to the classes, or to a response by which the table is sorted.

    Neighbours in such a table resemble each other because X follows Y, which is no dependence.
    """
    steps = np.diff(y, axis=0)
    by = y if classes else y[:, (steps >= 0).all(0) | (steps <= 0).all(0)]
    return _residuals(x, _basis(by)) if by.any() else x


def _basis(terms: np.ndarray) -> np.ndarray:
    """Orthonormal columns that span the terms, whatever their units."""
    return linalg.orth(ratio(terms, np.abs(terms).max(0)), _ROUNDING)


def _residuals(values: np.ndarray, basis: np.ndarray) -> np.ndarray:
    return values - basis @ (basis.T @ values)

"""Components that come in pairs: a score t = Xw in X with a score u = Yc in Y."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from latent_stream.linalg.components import Components

CROSS_TOTAL = "cross_total"
"""The name of |XᵀY|² among a model's `facts`. It is made exact whichever solver is used."""


@dataclass(frozen=True, kw_only=True)
class PairedComponents(Components):
    """Y is not regressed on the scores: `y_loadings` are to u what `loadings` are to t.

    The scores of different components may be correlated.
    """

    y_weights: np.ndarray
    """C (m, A), of unit length."""
    x_shares: np.ndarray
    """(p, A): Xᵀt/|t|, as `y_shares` is Yᵀt/|t|."""
    score_products: np.ndarray
    """TᵀT (A, A)."""
    y_score_squares: np.ndarray
    """uᵀu (A,)."""
    cross_products: np.ndarray
    """tᵀu (A,)."""
    facts: dict[str, float] = field(default_factory=dict)
    """Figures of the whole model, by name."""

    X_VECTORS = ("weights", "loadings", "x_shares")
    Y_VECTORS = ("y_weights", "y_loadings", "y_shares")

    @classmethod
    def of(
        cls, x: np.ndarray, y: np.ndarray, w: np.ndarray, c: np.ndarray, *, orthogonal: bool
    ) -> Self:
        """From compressed rows and unit weights.

        `orthogonal` weights are their own loadings. Otherwise the scores must be orthogonal, and
        the loadings are the regressions on them, p = Xᵀt/tᵀt.
        """
        t, u = x @ w, y @ c
        tt, uu, x_products = np.vecdot(t.T, t.T), np.vecdot(u.T, u.T), x.T @ t
        p, q = (w, c) if orthogonal else (x_products / tt, y.T @ u / uu)
        return cls(
            weights=w,
            loadings=p,
            y_loadings=q,
            y_shares=y.T @ t / np.sqrt(tt),
            score_squares=tt,
            x_explained=tt * np.vecdot(p.T, p.T),
            y_weights=c,
            x_shares=x_products / np.sqrt(tt),
            score_products=t.T @ t,
            y_score_squares=uu,
            cross_products=np.vecdot(t.T, u.T),
        )

    @property
    def correlations(self) -> np.ndarray:
        """Of t with u."""
        return (self.cross_products / np.sqrt(self.score_squares * self.y_score_squares)).clip(
            max=1
        )

    @cached_property
    def projection(self) -> np.ndarray:
        return self.weights

    def first(self, count: int) -> Self:
        return replace(
            super().first(count),
            score_products=self.score_products[:count, :count],
            y_score_squares=self.y_score_squares[:count],
            cross_products=self.cross_products[:count],
        )

    def flipped(self, signs: np.ndarray) -> Self:
        products = self.score_products * np.outer(signs, signs)
        return replace(super().flipped(signs), score_products=products)

    def _is_orthogonal(self, vectors: np.ndarray) -> bool:
        return self.loadings is self.weights and (
            vectors is self.weights or vectors is self.y_weights
        )

    def whitened(self, scores: np.ndarray) -> np.ndarray:
        return np.linalg.solve(self.score_products, scores.T).T

    def explained_products(self, vectors: np.ndarray) -> np.ndarray:
        """XᵀX − EᵀE = XᵀTPᵀ + PTᵀX − PTᵀTPᵀ."""
        p, x_products = self.loadings, self.x_shares * np.sqrt(self.score_squares)
        along = vectors @ p
        return (vectors @ x_products - along @ self.score_products) @ p.T + along @ x_products.T

    def explained_squares(self) -> np.ndarray:
        x_products = self.x_shares * np.sqrt(self.score_squares)
        return np.vecdot(2 * x_products - self.loadings @ self.score_products, self.loadings)

    def coefficient_amplification(self, x_squares: np.ndarray, y_squares: np.ndarray) -> float:
        """There are no coefficients. `condition` covers the weights."""
        return 0.0

    def turn_sensitivity(self, y_squares: np.ndarray) -> float:
        return 0.0

    def _compared(self) -> list[np.ndarray]:
        sizes = [self.score_squares[None], self.cross_products[None]]
        return [*sizes, self.weights, self.loadings, self.y_weights, self.y_loadings]

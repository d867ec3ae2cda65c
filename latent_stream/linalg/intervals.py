"""Prediction intervals, and the limit beyond which a residual of Y is an outlier.

A sample with Hotelling's T² has the leverage h = 1/n + T²/(n − 1). As in a linear regression on the
A scores, the error of its prediction has the variance s²(1 + h) if it is new, and its residual has
s²(1 − h) if it trained the model. But PLS has chosen its scores to fit Y, so its training residuals
understate s, by any amount. The constructors of `Uncertainty` are the ways to do better.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import scipy

from latent_stream.linalg.components import Components
from latent_stream.linalg.scaling import column_squares, ratio

_SUSPECT_SHARE = 0.1
"""The search for outliers starts without this share of the residuals, the largest. It can find
that many wrong values. The share is a rule of thumb."""
_EXACT_FIT = 1e-6
"""A residual under this share of a response's spread is within the precision of a fit."""


def leverage(t2: np.ndarray, n: int) -> np.ndarray:
    """h (k, 1) of samples with `t2` (k,), under a model of n samples."""
    return (1 / n + t2 / (n - 1))[:, None]


@dataclass(frozen=True)
class Uncertainty:
    """For each of m responses, s and the degrees of freedom ν of Student's t.

    Below, `n` (m,) counts the training samples that have each response, and `count` is A.
    """

    se: np.ndarray
    freedom: np.ndarray

    @classmethod
    def held_out(cls, rmse: np.ndarray, n: np.ndarray, count: int) -> Uncertainty:
        """From the `rmse` (m,) of held-out samples, which includes their mean leverage (A + 1)/n.

        A held-out error keeps its degrees of freedom when A nears n, so ν is at least n/2.
        """
        return cls(rmse / np.sqrt(1 + ratio(count + 1, n)), np.maximum(n - count - 1, n / 2))

    @classmethod
    def classical(cls, rmse: np.ndarray, n: np.ndarray, count: int) -> Uncertainty:
        """s² = RSS/ν with ν = n − A − 1, from the training `rmse` (m,). NaN if no ν is left."""
        freedom = np.where(n > count + 1, n - count - 1.0, np.nan)
        return cls(rmse * np.sqrt(n / freedom), freedom)

    @classmethod
    def estimated(cls, rmse: np.ndarray, n: np.ndarray, spent: np.ndarray) -> Uncertainty:
        """By generalised cross-validation, s² = RSS·ν/(ν − d)², with ν = n − A − 1.

        `rmse` (≥ A + 1, m) is that of the training samples with 0, 1, … components, and `spent`
        (A + 1,) is d, from `spent_on_weights`. The formula magnifies an error in d as d nears ν.
        So it is applied to the largest of those models with d ≤ ν/2, as further components of PLS
        change the held-out error little.
        """
        freedom = n - 1.0 - np.arange(len(spent))[:, None]
        count = (2 * spent[:, None] < freedom)[1:].cumprod(0).sum(0)
        own, freedom = rmse[count, np.arange(len(n))], n - 1.0 - count
        return cls(own * ratio(np.sqrt((n * freedom).clip(0)), freedom - spent[count]), freedom)

    def half_widths(
        self, leverage: np.ndarray, gap_se: np.ndarray | float, confidence: float
    ) -> np.ndarray:
        """t·√(s²(1 + h) + g²) (k, m), where `gap_se` g is the error that missing features add."""
        t = t_quantile(self.freedom, confidence)
        return t * np.sqrt(self.se**2 * (1 + leverage) + np.square(gap_se))

    def outlier_widths(self, n: int, confidence: float) -> float:
        """The half widths between its prediction and a new value of Y that is an outlier.

        That is as unlikely as an outlier among the n training samples.
        """
        factor = t_quantile(self.freedom, confidence, n * int(np.isfinite(self.se).sum() or 1))
        return float(np.fmax.reduce(factor / t_quantile(self.freedom, confidence)))


def spent_on_weights(model: Components, x_total: float, rank: int) -> np.ndarray:
    """(A + 1,): the degrees of freedom that PLS spends on its weights, for 0 to A components.

    PLS fits a direction of X with the eigenvalue λ to the share 1 − Πₐ(1 − λ/θₐ), where θ are the
    eigenvalues of WᵀXᵀXW. For the r weak directions in the residual E that is about λ·Σ1/θₐ, which
    adds up to u = |E|²·Σₐ|zₐ|²/tₐᵀtₐ. No share passes 1, so the answer is r(1 − exp(−u/r)).
    `x_total` is |X|², and `rank` that of X.
    """
    left = (x_total - model.x_explained.cumsum()).clip(0)
    linear = left * (column_squares(model.projection) / model.score_squares).cumsum()
    directions = (rank - np.arange(1, len(model) + 1)).clip(0)
    return np.append(0, -directions * np.expm1(-ratio(linear, directions)))


def t_quantile(freedom: np.ndarray | float, confidence: float, n_values: int = 1) -> np.ndarray:
    """The size that `n_values` values of Student's t all stay under, by Bonferroni's rule."""
    return -scipy.special.stdtrit(freedom, (1 - confidence) / (2 * n_values))


def outlier_limits(
    residuals: np.ndarray, spread: np.ndarray, count: int, n_values: int, confidence: float
) -> np.ndarray:
    """(m,): the size beyond which a training residual r/√(1 − h) marks a wrong value of Y.

    `residuals` (k, m) are such values, of all training samples or of some, with NaN where Y is
    missing. `spread` (m,) is Y's standard deviation. The limit is `t_quantile` times the root
    mean square of the residuals within it, so that wrong values cannot hide themselves or one
    another. It is found by starting from the smallest residuals, and admitting more.
    """
    limits = np.full(len(spread), np.inf)
    for j, own in enumerate(np.abs(residuals.T)):
        own = np.sort(own[~np.isnan(own)])
        squares = np.cumsum(own**2)
        kept, within = 0, len(own) - math.ceil(_SUSPECT_SHARE * len(own))
        while within > max(kept, count + 1):
            kept = within
            factor = t_quantile(kept - count - 1, confidence, n_values)
            limits[j] = max(factor * math.sqrt(squares[kept - 1] / kept), _EXACT_FIT * spread[j])
            within = int(own.searchsorted(limits[j], side="right"))
    return limits

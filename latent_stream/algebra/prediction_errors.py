"""Errors of held-out predictions for every component count, and the choices made from them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latent_stream.algebra.additive import Additive
from latent_stream.algebra.scaling import ratio


@dataclass
class Errors(Additive):
    """Pooled over samples, in Y's units: (A + 1, m) sums for the counts 0 to A."""

    squares: np.ndarray
    sums: np.ndarray
    weight: np.ndarray
    """(m,): of the samples that have each response."""
    confusion: np.ndarray
    """(A + 1, m, m), true class by predicted class; empty unless classes are predicted."""

    @classmethod
    def zeros(cls, count: int, m: int, *, classes: bool) -> Errors:
        confusion = np.zeros((count + 1, m * classes, m * classes), np.int64)
        return cls(np.zeros((count + 1, m)), np.zeros((count + 1, m)), np.zeros(m), confusion)

    def add(self, count: int, residuals: np.ndarray, roots: np.ndarray) -> None:
        """`residuals` are NaN where Y is, and carry the square roots of the weights, `roots`."""
        gaps = np.isnan(residuals)
        residuals = np.where(gaps, 0, residuals)
        self.squares[count] += np.einsum("ij,ij->j", residuals, residuals)
        self.sums[count] += roots @ residuals
        if count == 0:
            self.weight += roots**2 @ ~gaps

    @property
    def rmse(self) -> np.ndarray:
        return np.where(self.weight > 0, np.sqrt(ratio(self.squares, self.weight)), np.nan)

    def best_count(self, rule: str, y_factor: np.ndarray, n: int) -> int:
        """`min`, or `one-sigma`: the fewest within one standard error of the lowest error.

        Several responses are pooled in their prepared units.
        """
        total = self.weight[y_factor > 0].sum()
        rmse = np.sqrt(ratio(self.squares @ y_factor**2, total))
        if rule == "min":
            return max(int(rmse.argmin()), 1)
        variance = (rmse**2 - ratio(self.sums @ y_factor, total) ** 2).clip(0)
        within = rmse - np.sqrt(variance / (n - 1)) <= rmse.min()
        return max(int(within.argmax()), 1)


@dataclass
class Jackknife:
    """Running mean and spread of the folds' coefficients."""

    mean: np.ndarray | float = 0.0
    squares: np.ndarray | float = 0.0
    folds: int = 0

    def add(self, coefficients: np.ndarray) -> None:
        self.folds += 1
        step = coefficients - self.mean
        self.mean = self.mean + step / self.folds
        self.squares = self.squares + step * (coefficients - self.mean)

    @property
    def standard_errors(self) -> np.ndarray:
        return np.sqrt(np.asarray(self.squares) * (self.folds - 1) / self.folds)

"""Errors of held-out predictions for every component count, and the choices made from them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from latent_stream.linalg.scaling import EPS, column_squares, ratio

FIGURES = ("bias", "sep", "slope", "rpd")
"""The figures by which a calibration is judged, beside its root mean squared error."""


@dataclass
class Confusion:
    """A confusion matrix, stored sparsely, since with many classes most pairs never occur."""

    n_classes: int
    pairs: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """The pairs that occurred, as true · n_classes + predicted, in rising order."""
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """How often each pair occurred."""

    @classmethod
    def of(cls, n_classes: int, true: np.ndarray, predicted: np.ndarray) -> Confusion:
        return cls(n_classes, *np.unique(true * n_classes + predicted, return_counts=True))

    def __add__(self, other: Confusion) -> Confusion:
        at = np.searchsorted(self.pairs, other.pairs)
        is_new = np.append(self.pairs, -1)[at] != other.pairs
        counts = self.counts.copy()
        counts[at[~is_new]] += other.counts[~is_new]
        return Confusion(
            self.n_classes,
            np.insert(self.pairs, at[is_new], other.pairs[is_new]),
            np.insert(counts, at[is_new], other.counts[is_new]),
        )

    @property
    def matrix(self) -> np.ndarray:
        """(m, m): true class by predicted class."""
        matrix = np.zeros((self.n_classes, self.n_classes), np.int64)
        matrix.flat[self.pairs] = self.counts
        return matrix


def confusion_variables(matrix: np.ndarray) -> dict[str, np.ndarray]:
    """A confusion `matrix` (m, m), with each class's TP/(TP + FN) and TN/(TN + FP), or NaN."""
    right, true, given = matrix.diagonal(), matrix.sum(1), matrix.sum(0)
    others = true.sum() - true
    return {
        "confusion": matrix,
        "sensitivity": np.where(true > 0, ratio(right, true), np.nan),
        "specificity": np.where(others > 0, 1 - ratio(given - right, others), np.nan),
    }


@dataclass
class Errors:
    """Sums of the residuals r = y − ŷ, in Y's units, over samples with the weights w.

    Row a of each sum belongs to the model with a components, from 0 (the mean) to A.
    """

    squares: np.ndarray
    """Σwr² (A + 1, m)."""
    sums: np.ndarray
    """Σwr (A + 1, m)."""
    weight: np.ndarray
    """Σw (m,), over the samples that have each response."""
    confusion: dict[int, Confusion]
    """The confusion matrix by component count. It is empty unless classes are predicted."""
    origin: np.ndarray
    """(m,): a value near the mean of y. The next two sums are of d = y − origin."""
    observed: np.ndarray
    """Σwd and Σwd² (2, m)."""
    products: np.ndarray
    """Σwdr (A + 1, m)."""
    rows: list[np.ndarray] = field(default_factory=list)
    """The numbers of the samples, in parts, if the pass was asked to keep their scores."""
    scores: list[np.ndarray] = field(default_factory=list)
    """The scores (k, A) of each part."""

    @classmethod
    def zeros(cls, count: int, m: int, *, classes: bool, choices: Iterable[int] = ()) -> Errors:
        """Empty sums for up to `count` components. With `classes`, a confusion matrix is kept for
        `count` and for each of the smaller counts in `choices`."""
        confusion = {a: Confusion(m) for a in (*choices, count) if classes}
        squares, sums, products = (np.zeros((count + 1, m)) for _ in range(3))
        return cls(squares, sums, np.zeros(m), confusion, np.zeros(m), np.zeros((2, m)), products)

    def __add__(self, other: Errors) -> Errors:
        """The sums of both. The other's are moved to this origin by adding a shift to each d."""
        origin = np.where(self.weight > 0, self.origin, other.origin)
        shift, (total, squares) = other.origin - origin, other.observed
        moved = total + shift * other.weight
        return Errors(
            self.squares + other.squares,
            self.sums + other.sums,
            self.weight + other.weight,
            {count: own + other.confusion[count] for count, own in self.confusion.items()},
            origin,
            self.observed + np.array([moved, squares + shift * (total + moved)]),
            self.products + other.products + shift * other.sums,
            self.rows + other.rows,
            self.scores + other.scores,
        )

    def add(self, y: np.ndarray, predictions: Iterable[np.ndarray], roots: np.ndarray) -> None:
        """Add rows `y` (n, m), with their `predictions` by each number of components from 0.

        Both are measured from `origin` and multiplied by `roots` (n,), which is √w. `y` is NaN
        where it is missing.
        """
        gaps = np.isnan(y)
        y = np.where(gaps, 0, y)
        residuals, seen = np.zeros_like(y), ~gaps if gaps.any() else True
        self.weight += roots**2 @ ~gaps
        self.observed += [roots @ y, column_squares(y)]
        for count, predicted in enumerate(predictions):
            np.subtract(y, predicted, out=residuals, where=seen)
            self.squares[count] += column_squares(residuals)
            self.sums[count] += roots @ residuals
            self.products[count] += np.einsum("ij,ij->j", y, residuals)

    @property
    def centred_sums(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sums of squares of y (m,) and of ŷ (A + 1, m), and their sum of products (A + 1, m).

        All are weighted, and about the means of these samples. They follow from ŷ = y − r.
        """
        total, squares = self.observed
        yy = squares - ratio(total**2, self.weight)
        yr = self.products - ratio(total * self.sums, self.weight)
        rr = self.squares - ratio(self.sums**2, self.weight)
        return yy.clip(0), (yy - 2 * yr + rr).clip(0), yy - yr

    @property
    def correlation(self) -> np.ndarray:
        """Pearson's correlation (A + 1, m) of ŷ with y, and NaN where either is constant."""
        observed, predicted, products = self.centred_sums
        # A constant is left with some roundings of the sums that it was taken from.
        rounding = 64 * EPS * (self.observed[1] + self.squares)
        varies = np.minimum(observed, predicted) > rounding
        return np.where(varies, ratio(products, np.sqrt(observed * predicted)).clip(-1, 1), np.nan)

    def figures(self, count: int, n: np.ndarray) -> dict[str, np.ndarray]:
        """The `FIGURES` (m,) of the model with `count` components, on `n` (m,) samples.

        With e = ŷ − y, `bias` is the mean of e and `sep` its standard deviation. `slope` is that of
        the least-squares line of ŷ against y, and `rpd` is y's standard deviation over `sep`.
        """
        y_squares, _, products = self.centred_sums
        varies = y_squares > 64 * EPS * self.observed[1]
        with np.errstate(divide="ignore", invalid="ignore"):
            bias = -self.sums[count] / self.weight
            squares = (self.squares[count] - self.weight * bias**2).clip(0)
            sep = np.where(n > 1, np.sqrt(squares / self.weight * n / (n - 1)), np.nan)
            slope = np.where(varies, products[count] / y_squares, np.nan)
            rpd = np.where(varies, np.sqrt(y_squares / squares), np.nan)
        return dict(zip(FIGURES, (bias, sep, slope, rpd), strict=True))

    @property
    def rmse(self) -> np.ndarray:
        """√(Σwr²/Σw) (A + 1, m), and NaN for a response that no sample has."""
        return np.where(self.weight > 0, np.sqrt(ratio(self.squares, self.weight)), np.nan)

    def best_count(self, rule: str, y_factor: np.ndarray, n: int) -> int:
        """The number of components, at least 1, that `rule` picks from the errors of n samples.

        "min" picks the lowest RMSE. "one-sigma" picks the fewest components whose RMSE, less the
        standard error sd(r)/√n, reaches that lowest one. Several responses are pooled after
        scaling by `y_factor` (m,).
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
    """The mean and the centred sum of squares of the coefficients b of K folds' models.

    They are updated one fold at a time, so only one fold's coefficients are held.
    """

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
        """The jackknife standard errors, √((K − 1)/K · Σ(b − mean)²)."""
        return np.sqrt(np.asarray(self.squares) * (self.folds - 1) / self.folds)

"""The constants behind class probabilities and `unlike_any_class`, from held-out samples.

A model separates its own samples better than it will separate new ones, and on wide data it
separates them perfectly even if the classes mean nothing. Each sample here is therefore measured
against the class means of a model that was fitted without it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy

from latent_stream.linalg.classes import ClassCalibration, ClassMeans, softmax
from latent_stream.linalg.limits import predictive_quantile, without_outliers
from latent_stream.linalg.scaling import ratio

# The constants below were chosen in trials on the data sets of benchmarks/class_probabilities.py.
_LEAST_EXCESS = 1e-6
"""Keeps the distances finite where the classes have no spread at all."""
_SLOPE_PRIOR = 0.5
"""The slope s is drawn towards the 1 of normal data by this many times s − ln s."""
_OFFSET_VARIANCE = 1.0
"""The variance of the normal prior on what is added to each class's log share."""
_POOLED_SAMPLES = 5
"""A class's mean distance is drawn towards that of all classes as if by this many samples."""
_FEWEST_FOR_LIMITS = 5
"""With fewer held-out samples, the limits are those of normal data."""


@dataclass(frozen=True)
class HeldOutFold:
    """k samples, as a model sees them that has learned their classes from other samples."""

    means: ClassMeans
    scores: np.ndarray
    """(k, A). The other fields are (k,)."""
    q: np.ndarray
    classes: np.ndarray
    weights: np.ndarray
    groups: np.ndarray
    """Replicates share a number, and count as one sample."""

    def thinned(self, step: int) -> HeldOutFold:
        """Every `step`th sample of each class."""
        at = np.argsort(self.classes, kind="stable")[::step]
        fields = self.scores, self.q, self.classes, self.weights, self.groups
        return HeldOutFold(self.means, *(values[at] for values in fields))

    def variates(self) -> np.ndarray:
        """The coordinates (k, r) along the canonical variates."""
        return self.scores @ self.means.axes[:, : len(self.means.between)]

    def deviations(self) -> np.ndarray:
        """The squared deviations (k, r) from the class means, along the canonical variates."""
        return (self.variates() - self.means.means[self.classes]) ** 2


def calibrate(
    means: ClassMeans,
    folds: Sequence[HeldOutFold],
    shape: tuple[int, int],
    q: np.ndarray,
    confidence: float,
) -> ClassCalibration:
    """The calibration of a model of X (n, p). `q` are values of Q that new samples can have.

    Without any held-out sample, the data is taken as normal, and the excess variance as p/n, which
    is the share of pure noise that least squares would fit.
    """
    classes, groups, own_q, weights = (
        np.concatenate([np.zeros(0, int), *(getattr(fold, name) for fold in folds)])
        for name in ("classes", "groups", "q", "weights")
    )
    (m, r), (n, p) = means.means.shape, shape
    excess = _excess_variance(folds) if len(classes) else p / n
    measured = [fold.means.distances(fold.scores, excess) for fold in folds]
    squares = np.hstack([np.zeros((m, 0)), *(own for own, _ in measured)])
    t2 = np.concatenate([np.zeros(0), *(own for _, own in measured)])
    groups = np.unique(groups * m + classes, return_inverse=True)[1]

    slope, offsets, doubt = 1.0, np.zeros(m), 1 / (n + 2)
    if len(np.unique(classes)) > 1:
        weights = _as_counts(weights, classes, groups, means.shares)
        doubt = 1 / (weights.sum() + 2)
        slope, offsets = _most_likely(squares, classes, weights, doubt)
    elif len(classes):  # nothing shows that the other classes would be recognised
        doubt = max(doubt, 1 - means.shares[classes[0]])
    offsets += np.log(means.shares, where=means.shares > 0, out=np.zeros(m))

    n_others = len(means.axes) - r
    level = 1 - (1 - confidence) / (3 if n_others else 2)
    own, in_training = squares[classes, np.arange(len(classes))].clip(0), 1 - means.between
    limits = []
    for values, freedom, training_mean in (
        (own, r, (in_training / means.within(excess)).sum()),
        (t2, n_others, n_others),
    ):
        if len(values) < _FEWEST_FOR_LIMITS or not values.any():
            limits.append(np.full(m, scipy.special.chdtri(max(freedom, 1), 1 - level)))
        else:
            # A component that has fitted noise has large scores in the training samples alone.
            widening = max(training_mean / values.mean(), 1)
            limits.append(np.fmax(widening * _class_limits(values, classes, groups, m, level), 1))
    q_limit = np.full(m, predictive_quantile(without_outliers(q), level))
    if len(own_q) >= _FEWEST_FOR_LIMITS and own_q.any():
        pooled = predictive_quantile(without_outliers(own_q), level)
        q_limit *= ratio(_class_limits(own_q, classes, groups, m, level), pooled)
    return ClassCalibration(excess, slope, offsets, float(doubt), limits[0], limits[1], q_limit)


def accuracies(calibration: ClassCalibration, folds: Sequence[HeldOutFold]) -> np.ndarray:
    """The accuracy (2,) of the largest prediction, and of the class that the distances favour.

    With the coordinates z and the class means μ, the predictions are shareₖ·(1 + μₖᵀz).
    """
    right, total = np.zeros(2), 0.0
    for fold in folds:
        means = fold.means
        predictions = means.shares[:, None] * (1 + means.means @ fold.variates().T)
        squares = means.distances(fold.scores, calibration.excess_variance)[0]
        chosen = predictions.argmax(0), calibration.logits(means, squares).argmax(0)
        right += np.equal(chosen, fold.classes) @ fold.weights
        total += fold.weights.sum()
    return ratio(right, total)


def _excess_variance(folds: Sequence[HeldOutFold]) -> float:
    """The excess e for which the variances 1 − λ + e·λ match the held-out samples' deviations.

    The canonical variates count in proportion to λ.
    """
    surplus = expected = 0.0
    for fold in folds:
        between = fold.means.between
        surplus += fold.weights @ (fold.deviations() - (1 - between)) @ between
        expected += fold.weights.sum() * (between @ between)
    return max(float(ratio(surplus, expected)), _LEAST_EXCESS)


def _as_counts(
    weights: np.ndarray, classes: np.ndarray, groups: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    """Weights that give the classes their `shares`, and sum to the effective number of groups.

    That number is Kish's (Σw)²/Σw², with w the weights of the groups.
    """
    weights = weights * ratio(shares, np.bincount(classes, weights, len(shares)))[classes]
    return weights * (weights.sum() / np.square(np.bincount(groups, weights)).sum())


def _most_likely(
    squares: np.ndarray, classes: np.ndarray, counts: np.ndarray, doubt: float
) -> tuple[float, np.ndarray]:
    """The slope and the offsets (m,) that best predict the classes from the distances (m, k).

    They maximise the likelihood times the priors above. Only the classes that occur compete, and
    the offsets do not yet include the logarithms of their shares.
    """
    from scipy.optimize import minimize  # it is slow to import, and only a fit of classes needs it

    m, (seen, classes) = len(squares), np.unique(classes, return_inverse=True)
    own, log_shares = (classes, np.arange(len(classes))), np.log(np.bincount(classes, counts))
    closeness = (squares[seen].min(0) - squares[seen]) / 2

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        """The negative log posterior of ln(slope) and the offsets, and its gradient."""
        slope, offsets = np.exp(parameters[0]), parameters[1:]
        errors = softmax(slope * closeness + (log_shares + offsets)[:, None])
        sure = (1 - doubt) * errors[own]
        errors[own] -= 1
        pull = counts * sure / (sure + doubt / m)
        value = _SLOPE_PRIOR * (slope - parameters[0]) + offsets @ offsets / (2 * _OFFSET_VARIANCE)
        by_slope = slope * np.einsum("ij,ij->j", errors, closeness) @ pull
        by_slope += _SLOPE_PRIOR * (slope - 1)
        gradient = np.append(by_slope, errors @ pull + offsets / _OFFSET_VARIANCE)
        return value - counts @ np.log(sure + doubt / m), gradient

    # The doubt leaves the loss flat where the slope is far too steep, so several starts are tried.
    starts = [np.append(log_slope, np.zeros(len(seen))) for log_slope in range(0, -15, -2)]
    start = min(starts, key=lambda parameters: loss(parameters)[0])
    bounds = [(-30, 5)] + [(None, None)] * len(seen)
    best = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x
    offsets = np.zeros(m)
    offsets[seen] = best[1:]
    return float(np.exp(best[0])), offsets


def _class_limits(
    values: np.ndarray, classes: np.ndarray, groups: np.ndarray, m: int, level: float
) -> np.ndarray:
    """For each of m classes, what a new sample's value stays under with the probability `level`.

    The classes' values are taken to differ by a factor alone. Each value is divided by the mean of
    its class without its own group, as a new sample's would be, and all then set one quantile.
    """
    usual = values.clip(0, without_outliers(values)[-1])
    parts = 1 / np.bincount(groups)[groups]
    sums = np.bincount(classes, parts * usual, m) + _POOLED_SAMPLES * usual.mean()
    counts = np.bincount(classes, parts, m) + _POOLED_SAMPLES
    of_others = (sums[classes] - np.bincount(groups, parts * usual)[groups]) / (counts[classes] - 1)
    return sums / counts * predictive_quantile(without_outliers(ratio(values, of_others)), level)

"""How probable each class is for a sample, and whether the sample is like any of them.

Both follow from the distances between the sample's scores and the class means, as in linear
discriminant analysis. `class_calibration.py` sets the constants from held-out samples.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from latent_stream.linalg.components import Components
from latent_stream.linalg.scaling import ratio


@dataclass(frozen=True)
class ClassMeans:
    """The means of m classes, on axes along which the A training scores have unit variance.

    The first r = min(m − 1, A) axes are the canonical variates, along which the means differ.
    """

    shares: np.ndarray
    """(m,): each class's share of the training weight."""
    axes: np.ndarray
    """(A, A): turns scores into coordinates."""
    means: np.ndarray
    """(m, r)."""
    between: np.ndarray
    """λ (r,): the share of each canonical variate's variance that lies between the classes."""

    @classmethod
    def of(cls, products: np.ndarray, shares: np.ndarray, variance: np.ndarray) -> ClassMeans:
        """From the mean `products` (m, A) of 0/1 columns and scores, and the scores' `variance`."""
        means = ratio(products, shares[:, None]) / np.sqrt(variance)
        between, axes = np.linalg.eigh((means.T * shares) @ means)
        between, axes, r = between[::-1], axes[:, ::-1], np.count_nonzero(shares) - 1
        on_axes = means @ axes[:, :r]
        return cls(shares, axes / np.sqrt(variance)[:, None], on_axes, between[:r].clip(0, 1))

    @classmethod
    def of_model(
        cls, model: Components, n: int, shares: np.ndarray, y_scale: np.ndarray
    ) -> ClassMeans:
        """From a model of n samples alone: its Y loadings are q = Yᵀt/tᵀt."""
        variance = model.score_squares / n
        return cls.of(model.y_loadings * y_scale[:, None] * variance, shares, variance)

    def within(self, excess: float) -> np.ndarray:
        """The variance (r,) of new samples about their class's mean: 1 − λ + excess·λ."""
        return 1 - self.between + excess * self.between

    def distances(self, scores: np.ndarray, excess: float) -> tuple[np.ndarray, np.ndarray]:
        """The squared Mahalanobis distances (m, n) from each class, and T² (n,) of the other axes.

        The classes come first, since NumPy is slow to sum along a short last axis.
        """
        variates, others = np.split(self.axes.T @ scores.T, [len(self.between)])
        deviation = np.sqrt(self.within(excess))
        variates, means = variates / deviation[:, None], self.means / deviation
        squares = np.dot(-2 * means, variates)
        squares += np.vecdot(means, means)[:, None]
        squares += np.einsum("ij,ij->j", variates, variates)
        return squares, np.einsum("ij,ij->j", others, others)


@dataclass(frozen=True)
class ClassCalibration:
    """What held-out samples have shown about a model's m classes. A result stores each field."""

    excess_variance: float
    """How much further new samples lie from their class than training ones: see `within`."""
    slope: float
    offsets: np.ndarray
    """(m,). At the squared distance d², a class has log p = offset − slope·d²/2 + a constant."""
    doubt: float
    """The probability that is spread over all classes, since few samples cannot prove certainty."""
    distance_limit: np.ndarray
    t2_limit: np.ndarray
    q_limit: np.ndarray
    """(m,) each: a sample is like a class if its two `distances` and its Q are within these."""

    @classmethod
    def of(cls, read: Callable[[str], Any]) -> ClassCalibration:
        """From stored values, which `read` gives by the name of each field."""
        stored: list[Any] = [np.asarray(read(field.name), float)[()] for field in fields(cls)]
        return cls(*stored)

    def logits(self, means: ClassMeans, squares: np.ndarray) -> np.ndarray:
        """Turn squared distances (m, n) into log probabilities but for a constant, in place."""
        squares *= -self.slope / 2
        squares += np.where(means.shares > 0, self.offsets, -np.inf)[:, None]
        return squares

    def judge(
        self, means: ClassMeans, scores: np.ndarray, predictions: np.ndarray, q: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The probabilities (n, m), and which samples (n,) are unlike every class."""
        squares, t2 = means.distances(scores, self.excess_variance)
        is_unlike = squares > self.distance_limit[:, None]
        is_unlike |= t2 > self.t2_limit[:, None]
        is_unlike |= q > self.q_limit[:, None]
        probabilities = _led_by(softmax(self.logits(means, squares)), predictions.argmax(1))
        # The doubt is spread a little unevenly, so that the predictions decide every tie.
        spread = np.maximum(predictions.T, 0, out=np.empty_like(probabilities))
        spread += 1
        spread *= self.doubt / spread.sum(0)
        probabilities *= 1 - self.doubt
        probabilities += spread
        return probabilities.T, np.logical_and.reduce(is_unlike[means.shares > 0])


def softmax(logits: np.ndarray) -> np.ndarray:
    """exp(logits) (m, n) with each column scaled to a sum of 1, in place."""
    logits -= logits.max(0)
    # The floor changes no sum, and avoids subnormal numbers, which are many times slower.
    np.exp(np.maximum(logits, -100, out=logits), out=logits)
    logits /= logits.sum(0)
    return logits


def _led_by(probabilities: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    """The nearest probabilities (m, n) in which no class is ahead of the `predicted` one (n,).

    That class and those ahead of it get their mean, as in isotonic regression. It works in place.
    """
    own = probabilities[predicted, np.arange(len(predicted))]
    behind = np.flatnonzero(own < probabilities.max(0))
    others, place = probabilities[:, behind], (predicted[behind], np.arange(len(behind)))
    others[place] = 0
    sums = own[behind] + np.sort(others, axis=0)[:0:-1].cumsum(0)
    others[place] = level = (sums / np.arange(2, len(others) + 1)[:, None]).max(0)
    probabilities[:, behind] = np.minimum(others, level)
    return probabilities

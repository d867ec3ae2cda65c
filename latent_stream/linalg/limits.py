"""Control limits for Hotelling's T² and for Q, the residual sum of squares."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import scipy

from latent_stream.linalg.components import Components
from latent_stream.linalg.scaling import ratio

_OUTLIER_JUMP, _FEWEST_FOR_OUTLIERS = 10, 20
"""Among 20 or more values, one that is 10 times the next is an outlier. That is a rule of thumb:
even for the heavy tail of χ²(1), chance gives such a jump in under one of 500 sets of 20."""


def t2_limit(count: int, n: int, confidence: float, *, new_samples: bool) -> float:
    """The limit of Hotelling's T² for `count` = A components fitted to n samples.

    It is A(n − 1)/(n − A) times the `confidence` quantile of F(A, n − A). A new sample is also
    independent of the fitted mean, whose variance makes its limit (n + 1)/n times as large.
    """
    limit = count * (n - 1) / (n - count) * scipy.special.fdtri(count, n - count, confidence)
    return float(limit * (n + 1) / n if new_samples else limit)


def residual_inflation(count: int, n: int) -> float:
    """How many times larger a new sample's Q is than a training one's, if the A scores are clear.

    A regression on them and a mean leaves residuals with the variance σ²(n − A − 1)/n, and predicts
    with the variance σ²(n + A + 1)/n.
    """
    return (n + count + 1) / max(n - count - 1, 1)


@dataclass(frozen=True)
class QMoments:
    """The mean and variance of the training samples' Q."""

    mean: float
    variance: float

    @classmethod
    def of(cls, q: np.ndarray) -> QMoments:
        """The moments of the samples' own Q (n,)."""
        return cls(float(q.mean()), float(q.var(ddof=1)))

    @classmethod
    def if_normal(cls, squares: float, fourth: float, n: int, p: int) -> QMoments:
        """The moments for normal residuals E (n, p), from `squares` tr(EᵀE), `fourth` tr((EᵀE)²).

        With residual covariance Σ, Q has the mean tr(Σ) and the variance 2·tr(Σ²). For S = EᵀE/n,
        tr(S²) exceeds tr(Σ²) by about tr(Σ)²/n, so that is subtracted. The result is kept above
        tr(Σ)²/p, which is its value when all p eigenvalues are equal, and the least possible.
        """
        mean = squares / n
        return cls(mean, 2 * max(fourth / n**2 - mean**2 / n, mean**2 / p))

    @property
    def freedom(self) -> float:
        """The degrees of freedom h of the g·χ²(h) that has this mean, gh, and variance, 2g²h."""
        return 2 * self.mean**2 / self.variance if self.variance > 0 and self.mean > 0 else 1.0

    def limit(self, confidence: float) -> float:
        """The `confidence` quantile of Q, by the approximation Q ~ g·χ²(h) of Box (1954)."""
        if self.variance <= 0 or self.mean <= 0:
            return self.mean
        return float(self.mean / self.freedom * scipy.special.chdtri(self.freedom, 1 - confidence))


def predictive_quantile(values: np.ndarray, confidence: float | np.ndarray) -> np.ndarray:
    """The level that one more value like these n stays under, with the probability `confidence`.

    The value of rank r is passed with the probability 1 − r/(n + 1), whatever the distribution.
    Beyond the largest value the tail is taken as exponential. Let the largest k = √n values exceed
    the next one by s in all. Allowing for the error of s, a level higher by z is then passed
    (1 + z/s)⁻ᵏ times as often. That is applied from the largest value and from that next one, and
    the higher result counts, since real tails are often heavier.
    """
    values = np.sort(values)
    n, k = len(values), min(max(math.isqrt(len(values)), 2), len(values) - 1)
    excess, rank = (values[n - k :] - values[n - k - 1]).sum(), (1 - confidence) * (n + 1)
    beyond = [values[-r] + excess * ((r / rank) ** (1 / max(k, 1)) - 1) for r in (1, k + 1)]
    return np.where(rank < 1, np.maximum(*beyond), np.interp(n - rank, np.arange(n), values))


def without_outliers(values: np.ndarray) -> np.ndarray:
    """The values in order, less any of the largest 2% that are far above all below them.

    A spike in the training data would otherwise set a high limit, and hide all smaller faults.
    """
    values = np.sort(values)
    if len(values) < _FEWEST_FOR_OUTLIERS:
        return values
    first = len(values) - max(len(values) // 50, 1)
    jumps = np.flatnonzero(values[first:] > _OUTLIER_JUMP * values[first - 1 : -1])
    return values[: first + jumps[0]] if jumps.size else values


def as_if_complete(values: np.ndarray, n_gaps: np.ndarray, directions: int) -> np.ndarray:
    """T² and Q (2, k) of complete rows, from those of rows with `n_gaps` (k,) gaps.

    If half of the rows are complete, those are the answer. Otherwise each Q is scaled up to all the
    `directions` that the model leaves, of which every gap takes one. A mean over νₒ directions in
    place of ν has a variance that is larger by 2·mean²·(1/νₒ − 1/ν), which is taken out again.
    """
    if 2 * np.count_nonzero(n_gaps) <= len(n_gaps):
        return values[:, n_gaps == 0]
    whole = max(directions, 1)
    own = (whole - n_gaps).clip(1)
    q = values[1] * whole / own
    added = 2 * q.mean() ** 2 * np.mean(1 / own - 1 / whole)
    kept = max(1 - float(ratio(added, q.var())), 1 / np.mean(whole / own))
    return np.array([values[0], q.mean() + (q - q.mean()) * np.sqrt(kept)])


def fourth_moment(products: np.ndarray, test_vectors: np.ndarray, model: Components) -> float:
    """An estimate of tr((EᵀE)²) for the residuals E, from `products` = V·XᵀX (b, p).

    The result is the sum of squares of V·EᵀE. That is exact for test vectors V (b, p) with VᵀV = I.
    For random signs divided by √b, it is the trace estimator of Hutchinson (1989).
    """
    explained = model.explained_products(test_vectors)
    return float(np.square(products - explained).sum())

"""How far a model has moved from a reference model.

Refits follow a slow drift in steps that raise no alarm. The reference does not follow it, so the
test is how the reference would score the data that the current model describes.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from latent_stream.linalg.scaling import ratio
from latent_stream.model.fitted import Model

_RESIDUAL_LIMIT, _SCORE_LIMIT = 1.5, 3.0
"""Rules of thumb. A residual is mostly noise, whose size a few days of samples settle. A score
follows the load and the weather, and its spread can double between one healthy week and another."""


@dataclass(frozen=True)
class Distribution:
    """The data as a model describes it: a mean, components L, and residuals of variance ψ."""

    n_samples: int
    mean: np.ndarray
    factor: np.ndarray
    """(p,): what the centred features are multiplied by."""
    loadings: np.ndarray
    """P (p, A)."""
    projection: np.ndarray
    """Z (p, A), which gives the scores."""
    score_variance: np.ndarray
    """(A,), with L = P·diag(score_variance)^½."""
    noise: np.ndarray
    """ψ (p,)."""

    @classmethod
    def of(cls, model: Model) -> Distribution:
        vectors = model.components.loadings, model.components.projection
        scaling = model.x.mean, np.where(model.x.masked, 0, model.x.factor)
        return cls(model.n_samples, *scaling, *vectors, model.score_variance, model.feature_noise)

    @property
    def spread(self) -> np.ndarray:
        """L (p, A)."""
        return self.loadings * np.sqrt(self.score_variance)

    def split(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scores (A, k) and residuals (p, k) of scaled vectors (p, k)."""
        scores = self.projection.T @ columns
        return scores, columns - self.loadings @ scores

    def passed_on(self, noise: np.ndarray) -> np.ndarray:
        """diag((I − PZᵀ)D(I − PZᵀ)ᵀ): the residual variances that independent noise D leaves."""
        loadings, projection = self.loadings, self.projection
        in_scores = projection.T * noise @ projection
        direct = noise * (1 - 2 * np.vecdot(loadings, projection))
        return np.maximum(direct + np.vecdot(loadings @ in_scores, loadings), 0)

    def scaled_like(self, other: Distribution) -> Distribution:
        """The same distribution, in the other's scaling."""
        rescale = ratio(other.factor, self.factor)
        return replace(
            self,
            factor=other.factor,
            loadings=rescale[:, None] * self.loadings,
            projection=ratio(self.factor, other.factor)[:, None] * self.projection,
            noise=rescale**2 * self.noise,
        )


@dataclass(frozen=True)
class Drift:
    """The root mean squares of the reference's residuals (p,) and scores (A,), for the current
    model's data, as multiples of those for its own. A model that has not moved has ones."""

    residuals: np.ndarray
    scores: np.ndarray
    chance: float
    """What sampling errors may add to the largest of them."""

    @classmethod
    def between(cls, reference: Distribution, current: Distribution) -> Drift:
        now, then = _mean_squares(reference, current), _mean_squares(reference, reference)
        judged = (reference.noise > 0) & (current.noise > 0)
        residuals = np.where(judged, np.sqrt(ratio(now[0], then[0])), 1)
        # The largest of p ratios of root mean squares of n values exceeds 1 by about √(ln p / n).
        n = min(reference.n_samples, current.n_samples)
        chance = 3 * float(np.sqrt(np.log(len(residuals) + 1) / n))
        return cls(residuals, np.sqrt(now[1] / then[1]), chance)

    @property
    def limits(self) -> tuple[float, float]:
        """Those of `residuals` and of `scores`."""
        return _RESIDUAL_LIMIT + self.chance, _SCORE_LIMIT + self.chance

    @property
    def excess(self) -> tuple[float, float]:
        """The largest of `residuals` and of `scores`, each divided by its limit."""
        residual, score = self.limits
        return float(self.residuals.max()) / residual, float(self.scores.max()) / score


def _mean_squares(model: Distribution, data: Distribution) -> tuple[np.ndarray, np.ndarray]:
    """E[e²] (p,) and E[t²] (A,) of the model's residuals e = x − PZᵀx and scores t = Zᵀx.

    x is Cu + ε, where C is the data's L beside the shift of the mean, u has unit mean squares, and
    ε is the data's own residual. Then E[t²] = diag(ZᵀCCᵀZ), and E[e²] = diag(RRᵀ) + ψ with
    R = C − PZᵀC. This is exact while both have the same projection PZᵀ, and `_noise_ratio`
    corrects ψ where they do not.
    """
    shift = np.nan_to_num(data.mean - model.mean) * model.factor
    data = data.scaled_like(model)
    scores, left = model.split(np.column_stack([data.spread, shift]))
    noise = _noise_ratio(model, data) * data.noise
    return np.vecdot(left, left) + noise, np.vecdot(scores, scores)


def _noise_ratio(model: Distribution, data: Distribution) -> np.ndarray:
    """(p,): the model's residual variance over that of the data's own model, on unchanged samples.

    Refits of a healthy plant differ. Two components of similar variance swap at the cut, so that
    the residuals of the refit hold a part of the model's L. The last component of a PLS, with
    little of Y left to follow, reads its score from one noisy sensor and spreads that noise over
    the others. The smaller of the two ψ is the better estimate of the sensors' own noise. It is
    still rough, so the ratio is kept from passing 1, where it could make up a drift.
    """
    sensors = min(model.noise, data.noise, key=np.sum)
    _, missed = data.split(model.spread)
    spreading = np.maximum(ratio(data.passed_on(sensors), model.passed_on(sensors)), 1)
    return ratio(model.noise, spreading * model.noise + np.vecdot(missed, missed))

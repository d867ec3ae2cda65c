"""Scores and control limits for a new sample that lacks some of a model's features.

The model is read as x = Bs + e, with standardised scores s, B = P·cov(t)^½ and independent noise e
of variance σ². Given the observed features o, the expected scores are the ridge regression

    ŝ = M⁻¹Bₒᵀxₒ,  with M = BₒᵀBₒ + σ²I,

as in probabilistic PCA. This is least squares where the observed features determine a score, and
falls back to the mean where they do not. The gaps are filled with Bŝ, and the row is then scored
like a complete one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from latent_stream.linalg.components import Components
from latent_stream.linalg.gaps import distinct_rows

_SYSTEM_CELLS = 2**17
"""The matrices M that are held at a time have this many cells, which is 1 MiB."""
_LEAST_NOISE = 1e-14
"""σ² is at least this share of the explained variance, so that rounding cannot make M singular."""
_LEAST_SHARE = 1e-3
"""The lowest share of T² or Q that a row is expected to keep. With no more features than components
its Q is close to rounding, which must raise no alarm. The value is a rule of thumb."""


def _weighted_products(left: np.ndarray, weights: np.ndarray, right: np.ndarray) -> np.ndarray:
    """leftᵀ·diag(w)·right for each row w of `weights` (k, p), stacked."""
    return np.stack([(weights * column) @ right for column in left.T], 1)


@dataclass(frozen=True)
class MissingFeatures:
    """The regression of a model's scores on any subset of its p features."""

    basis: np.ndarray
    """B (p, A)."""
    residual_variance: np.ndarray
    """ψ (p,), which is 0 for a masked or constant feature."""
    noise: float
    """σ², the residual variance for each direction that the model leaves."""

    @classmethod
    def of(cls, model: Components, n: int, residual_variance: np.ndarray) -> MissingFeatures:
        """For a model of n samples. With LLᵀ = cov(t)⁻¹, B is PL⁻ᵀ, less what noise accounts for.

        Noise alone gives components with variances up to σ²(1 + √(p/n))², the edge of the
        Marchenko-Pastur law. Only what a component has beyond that can fill a gap.
        """
        p, variances = np.count_nonzero(residual_variance), model.x_explained / (n - 1)
        noise = max(
            residual_variance.sum() / max(p - len(model), 1), _LEAST_NOISE * variances.sum()
        )
        real = (1 - noise * (1 + np.sqrt(p / n)) ** 2 / variances).clip(_LEAST_SHARE)
        root = np.linalg.cholesky(model.whitened(np.eye(len(model))) * (n - 1))
        basis = model.loadings * np.sqrt(real) @ np.linalg.inv(root).T
        return cls(basis, residual_variance, float(noise))

    @cached_property
    def _varies(self) -> np.ndarray:
        return self.residual_variance > 0

    def _products(self, weights: np.ndarray) -> np.ndarray:
        """Bᵀ·diag(w)·B (k, A, A) for each row w of `weights` (k, p)."""
        return _weighted_products(self.basis, weights, self.basis)

    def _inverses(self, seen: np.ndarray) -> np.ndarray:
        """M⁻¹ (k, A, A) for the k patterns of observed features in `seen` (k, p)."""
        return np.linalg.inv(self._products(seen) + self.noise * np.eye(self.basis.shape[1]))

    def _batches(self, gaps: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Some rows at a time, their distinct patterns of observed features, and each row's."""
        step = max(_SYSTEM_CELLS // self.basis.shape[1] ** 2, 1)
        for start in range(0, len(gaps), step):
            rows = slice(start, start + step)
            first, pattern = distinct_rows(gaps[rows])
            yield rows, ~gaps[rows][first], pattern

    def fill(self, prepared: np.ndarray) -> np.ndarray:
        """The rows (n, p) with their NaN replaced by Bŝ."""
        gaps = np.isnan(prepared)
        filled = np.where(gaps, 0, prepared)
        for rows, seen, pattern in self._batches(gaps):
            scores = np.vecdot(self._inverses(seen)[pattern], (filled[rows] @ self.basis)[:, None])
            np.copyto(filled[rows], scores @ self.basis.T, where=gaps[rows])
        return filled

    def limit_factors(self, gaps: np.ndarray, q_freedom: float, confidence: float) -> np.ndarray:
        """(2, n): the limits of T² and Q for rows with these `gaps`, over a complete row's.

        Both statistics are taken as multiples of χ², with the moments that the observed features
        leave them. T² keeps the share of its A degrees of freedom that those determine. Q keeps the
        share of its mean that `_moments` gives, and has 1/(1/h + 1/νₒ − 1/ν) degrees of freedom,
        where a complete row has h = `q_freedom`. That is exact for independent, equal residuals.
        """
        count, factors = self.basis.shape[1], np.empty((2, len(gaps)))
        scores, directions, mean = self._complete
        freedom = min(max(q_freedom, 1), directions)

        def per_freedom(degrees: np.ndarray | float) -> np.ndarray:
            return scipy.special.chdtri(degrees, 1 - confidence) / degrees

        for rows, seen, pattern in self._batches(gaps):
            own_scores, own_directions, own_mean = self._moments(seen)
            shares = np.clip([own_scores / scores, own_mean / mean], _LEAST_SHARE, 1)
            shares[0] *= per_freedom((shares[0] * count).clip(1)) / per_freedom(count)
            own_freedom = 1 / (1 / freedom + 1 / own_directions - 1 / directions)
            shares[1] *= per_freedom(own_freedom.clip(1)) / per_freedom(freedom)
            factors[:, rows] = shares[:, pattern]
        return factors

    def prediction_errors(self, gaps: np.ndarray, model: Components) -> np.ndarray:
        """(n, m): the standard error that the `gaps` (n, p) add to each row's prediction TQᵀ.

        The missing features g are filled with an error B_g(s − ŝ) + e_g, where s − ŝ has the
        covariance σ²M⁻¹. With U = B_gᵀZ_g, the scores T = XZ are then off by an error with the
        covariance σ²UᵀM⁻¹U + Z_gᵀ·cov(e_g)·Z_g.
        """
        z, q = model.projection, model.y_loadings
        if len(q) < len(model):  # the predictions themselves are then fewer than the scores
            z, q = z @ q.T, np.eye(len(q))
        errors = np.empty((len(gaps), len(q)))
        for rows, seen, pattern in self._batches(gaps):
            u = _weighted_products(z, ~seen, self.basis)  # Uᵀ
            covariance = self.noise * u @ self._inverses(seen) @ u.mT
            covariance += _weighted_products(z, ~seen * self._feature_noise, z)
            variance = sum(covariance[:, a] @ q.T * q[:, a] for a in range(q.shape[1]))
            errors[rows] = np.sqrt(np.clip(variance, 0, None))[pattern]
        return errors

    @cached_property
    def _complete(self) -> tuple[float, float, float]:
        """`_moments` of a complete row."""
        scores, directions, _ = self._moments(self._varies[None])
        return float(scores[0]), float(directions[0]), float(self.residual_variance.sum())

    @cached_property
    def _feature_noise(self) -> np.ndarray:
        """Each feature's noise variance, ψⱼ/(1 − hⱼ), with hⱼ its leverage in a complete row."""
        leverage = np.vecdot(self.basis @ self._inverses(self._varies[None])[0], self.basis)
        return self.residual_variance / (1 - leverage).clip(_LEAST_SHARE)

    def _moments(self, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each pattern: how many scores it determines, how many directions νₒ it leaves, and Q.

        With the leverages hⱼ = bⱼᵀM⁻¹bⱼ of the observed features, these are Σhⱼ, Σ(1 − hⱼ), and
        Σ(1 − hⱼ) times each feature's noise variance.
        """
        inverses, noise = self._inverses(seen), seen * self._feature_noise
        scores = self.basis.shape[1] - self.noise * np.trace(inverses, axis1=1, axis2=2)
        directions = (np.count_nonzero(seen & self._varies, axis=1) - scores).clip(1)
        return scores, directions, noise.sum(1) - (inverses * self._products(noise)).sum((1, 2))

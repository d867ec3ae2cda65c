"""What a fitted model says about its features."""

from __future__ import annotations

import numpy as np

from latent_stream.algebra.components import Components, signs_of
from latent_stream.algebra.scaling import column_squares, ratio
from latent_stream.errors import AccuracyError


def vip(model: Components, n_features: int) -> np.ndarray:
    """Variable importance in projection (p,), from the NIPALS weights and all responses."""
    explained = column_squares(model.y_shares)
    return np.sqrt(n_features * ratio(model.weights**2 @ explained, explained.sum()))


def selectivity_ratio(model: Components, x_squares: np.ndarray) -> np.ndarray:
    """(p, m): explained over residual sum of squares of X, after projection on each prediction."""
    weighted = model.y_loadings * model.score_squares
    explained = ratio((model.loadings @ weighted.T) ** 2, np.vecdot(weighted, model.y_loadings))
    return ratio(explained, np.maximum(x_squares[:, None] - explained, 1e-16 * explained))


def varimax(loadings: np.ndarray) -> np.ndarray:
    """The rotation (A, A) that maximises Kaiser's normalised varimax criterion.

    `loadings` (p, A) carry the components' standard deviations. The rotated components come in
    order of falling variance, each with its largest loading positive.
    """
    lengths = np.linalg.norm(loadings, axis=1)
    unit = loadings[lengths > 0] / lengths[lengths > 0, None]
    rotation = np.eye(loadings.shape[1])
    for sweep in range(20_000):
        turned = unit @ rotation
        squares = turned * turned
        squares -= squares.mean(0)
        gradient = unit.T @ (turned * squares)
        # The plain iteration can circle for ever; a pull towards the last point ends that.
        pull = np.linalg.norm(gradient, 2) * (1e-12 if sweep < 50 else 0.5) + 1e-12 * len(unit)
        left, _, right = np.linalg.svd(gradient + pull * rotation)
        rotation, previous = left @ right, rotation
        if np.abs(rotation - previous).max() < 1e-11:
            rotation = rotation[:, np.argsort(-column_squares(loadings @ rotation), kind="stable")]
            return rotation * signs_of(loadings @ rotation)
    raise AccuracyError("Varimax did not converge. Rotate fewer components.")

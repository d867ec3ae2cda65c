"""What a fitted model says about its features."""

from __future__ import annotations

import itertools

import numpy as np

from latent_stream.errors import AccuracyError
from latent_stream.linalg.components import Components, signs_of
from latent_stream.linalg.scaling import column_squares, ratio

_PLAIN_STEPS = 100
"""Varimax has many optima. These first steps, a rule of thumb, have no momentum, and so head for
the optimum that the textbook iteration reaches."""
_STEPS_PER_COMPONENT = 40
"""Plane rotations take over after this many more. Noise needed up to 25 for each component."""
_MAX_PLANE_CYCLES = 20_000
"""A guard against a hang."""
_TILE_CELLS = 2**15
"""The gradient takes this many loadings at a time (256 KiB), which stay in the CPU's cache."""


def vip(model: Components, n_features: int) -> np.ndarray:
    """Variable importance in projection (p,): VIPⱼ = √(p·Σₐ SSₐ·wⱼₐ² / Σₐ SSₐ).

    The w are the NIPALS weights, and SSₐ is the sum of squares of all responses that component a
    explains. `n_features` is p without the masked features, so that VIP² averages 1 over the rest.
    """
    explained = column_squares(model.y_shares)
    return np.sqrt(n_features * ratio(model.weights**2 @ explained, explained.sum()))


def selectivity_ratio(model: Components, x_squares: np.ndarray) -> np.ndarray:
    """The selectivity ratio (p, m) of each feature for each response (Rajalahti et al., 2009).

    Feature x is regressed on the fitted response ŷ = Tq, which explains (xᵀŷ)²/ŷᵀŷ of its sum of
    squares in `x_squares` (p,). The ratio is that over the rest, and is capped at 1e16, where the
    rest is rounding. Orthogonal scores give Xᵀŷ = P·TᵀT·q, so the data is not needed.
    """
    weighted = model.y_loadings * model.score_squares
    explained = ratio((model.loadings @ weighted.T) ** 2, np.vecdot(weighted, model.y_loadings))
    return ratio(explained, np.maximum(x_squares[:, None] - explained, 1e-16 * explained))


def varimax(loadings: np.ndarray) -> np.ndarray:
    """The rotation (A, A) that maximises the normalised varimax criterion of Kaiser (1958).

    The criterion is the variance of each component's squared loadings, summed over the components,
    after each feature's row of loadings has been scaled to unit length.

    `loadings` (p, A) carry the components' standard deviations. The rotated components come in
    order of falling variance, each with its largest loading positive.
    """
    lengths = np.linalg.norm(loadings, axis=1)
    unit = loadings[lengths > 0] / lengths[lengths > 0, None]
    rotation = _by_planes(unit, _by_gradient(unit))
    rotation = rotation[:, np.argsort(-column_squares(loadings @ rotation), kind="stable")]
    return rotation * signs_of(loadings @ rotation)


def _by_gradient(unit: np.ndarray) -> np.ndarray:
    """A rotation R near the optimum, for loadings Λ (p, A) with rows of unit length.

    Each step replaces R by the orthogonal matrix nearest to the criterion's gradient. A trace of R
    is added, so that R stays where the gradient vanishes. With many components that crawls, so the
    gradient is taken ahead of R, by k/(k + 3) of the last move (Nesterov's momentum). Here k counts
    the steps since the gradient last pointed backwards.

    The iteration can still circle or rest on a saddle, so plane rotations finish it.
    """
    (p, count), products = unit.shape, unit.T @ unit
    rotation = ahead = np.eye(count)
    k = 0
    for step in range(_PLAIN_STEPS + _STEPS_PER_COMPONENT * count):
        turned = _nearest_orthogonal(_gradient(unit, products, ahead) + 1e-12 * p * ahead)
        ascent, move, rotation = turned - ahead, turned - rotation, turned
        if np.abs(ascent).max() < 1e-12:
            break
        k = k + 1 if step >= _PLAIN_STEPS and np.vdot(ascent, move) > 0 else 0
        ahead = _nearest_orthogonal(rotation + k / (k + 3) * move) if k else rotation
    return rotation


def _gradient(unit: np.ndarray, products: np.ndarray, rotation: np.ndarray) -> np.ndarray:
    """Λᵀ(L³ − L ∘ the column means of L²), with L = ΛR and `products` ΛᵀΛ."""
    crossed, step = products @ rotation, max(_TILE_CELLS // len(rotation), 1)
    gradient = -crossed * np.vecdot(rotation.T, crossed.T) / len(unit)
    for start in range(0, len(unit), step):
        tile = unit[start : start + step]
        turned = tile @ rotation
        turned *= turned * turned
        gradient += tile.T @ turned
    return gradient


def _nearest_orthogonal(matrix: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(matrix)
    return left @ right


def _by_planes(unit: np.ndarray, start: np.ndarray) -> np.ndarray:
    """From the rotation `start`, turn each pair of components to its best angle until none gains.

    With the pair's loadings as complex numbers z = x + iy, the best angle is a quarter of the
    argument of Σz⁴ − (Σz²)²/p. Each row of `rows` holds a component's p loadings and then its
    column of the rotation, so that both turn together.
    """
    p = len(unit)
    rows = np.hstack([start.T @ unit.T, start.T])
    for _ in range(_MAX_PLANE_CYCLES):
        converged = True
        for i, j in itertools.combinations(range(len(rows)), 2):
            pair = rows[i] + 1j * rows[j]
            squares = pair[:p] ** 2
            gain = squares @ squares - squares.sum() ** 2 / p
            angle = np.angle(gain) / 4
            if abs(angle * gain) > 1e-13 * p:
                pair *= np.exp(-1j * angle)
                rows[i], rows[j], converged = pair.real, pair.imag, False
        if converged:
            return rows[:, p:].T
    raise AccuracyError("Varimax did not converge. Rotate fewer components.")

"""Whether the rounding of a Gram matrix from panels could show in the model.

A further model is fitted to the matrix with random errors added. Its vectors take the way back that
the model's own will take, so the distance of the two is what such errors do to a result. This holds
for any method, and for float32 and float64 alike.
"""

from __future__ import annotations

import numpy as np

from latent_stream.engine.in_threads import in_threads
from latent_stream.engine.reduction import Passes
from latent_stream.linalg.row_factor import RowGram
from latent_stream.linalg.scaling import column_squares
from latent_stream.linalg.scatter import SINGLE_TOLERANCE
from latent_stream.preprocessing.steps import Side
from latent_stream.solvers.gram.rotated import Rotated, with_projected
from latent_stream.solvers.problem import Fit, Problem, Unsuitable
from latent_stream.solvers.row_sample import DualRows
from latent_stream.terminal import get_logger

log = get_logger(__name__)

_DRAWS, _CLEARLY_SMALL = 4, 1e-7
"""One draw can miss the one direction that matters, as between two close eigenvalues. So four are
made, unless the first shows under a tenth of the promised error. Both are rules of thumb."""
_Q_DIGITS = 1e5
"""The typical Q must be this many times the rounding of a row's squared length."""


def checked_fit(
    problem: Problem, grams: dict[Side, RowGram], at_once: int
) -> Passes[tuple[Rotated, Fit] | None]:
    """The rotated problem and its model, or None if the matrices are not accurate enough."""

    def rotated_with(draw: int | None) -> Rotated:
        return Rotated(problem, {side: gram.factor(draw) for side, gram in grams.items()})

    rotated, disturbed = rotated_with(None), rotated_with(0)
    fit, other = yield from in_threads("solving", [rotated.fit, disturbed.fit], at_once)
    if not len(fit.components):
        raise Unsuitable("The model has no component")
    left = fit.prepared.x_total - fit.components.explained_squares().sum()
    if left / fit.prepared.counts.n_samples <= _Q_DIGITS * rotated.factors["x"].blur:
        return None
    for draw in range(_DRAWS):
        if draw:
            del disturbed, other
            other = (disturbed := rotated_with(draw)).fit()
        distance = _distance(rotated, fit, disturbed, other)
        log.debug("Rounding would move the model by about %.1g.", distance)
        if not distance < SINGLE_TOLERANCE:
            return None
        if distance < _CLEARLY_SMALL and not draw:
            break
    return rotated, fit


def _distance(rotated: Rotated, fit: Fit, disturbed: Rotated, other: Fit) -> float:
    """The largest relative difference in the variances, vectors, coefficients and scores."""
    if len(other.components) != len(fit.components):
        return np.inf
    duals = disturbed.duals(other.components)
    vectors = {side: rotated.factors[side].vectors(own) for side, own in duals.items()}
    try:
        moved = with_projected(other.components, vectors)
    except np.linalg.LinAlgError:  # some of its vectors are mere rounding
        return np.inf
    scores, others = _scores(fit), _scores(other)
    changes = column_squares(scores - others * np.sign(np.vecdot(scores.T, others.T)))
    return max(fit.components.distance(moved), np.sqrt((changes / column_squares(scores)).max()))


def _scores(fit: Fit) -> np.ndarray:
    assert isinstance(fit.rows, DualRows)
    return fit.rows.x @ fit.components.projection

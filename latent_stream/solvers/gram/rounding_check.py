"""Whether the rounding of a Gram matrix from panels could show in the model.

A further model is fitted to the matrix with random errors added. Its vectors take the way back that
the model's own will take, so the distance of the two is what such errors do to a result. This holds
for any method, and for float32 and float64 alike.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from latent_stream.engine.in_threads import in_threads
from latent_stream.engine.reduction import Passes
from latent_stream.linalg.components import Components
from latent_stream.linalg.row_factor import RowGram
from latent_stream.linalg.scaling import column_squares
from latent_stream.linalg.scatter import SINGLE_TOLERANCE
from latent_stream.preprocessing.steps import Side
from latent_stream.solvers.gram.rotated import Rotated, with_projected
from latent_stream.solvers.problem import Fit, Problem, Unsuitable
from latent_stream.solvers.row_sample import DualRows
from latent_stream.terminal import get_logger

log = get_logger(__name__)

_DRAWS, _CLEARLY_SMALL = ((0,), (1, 2, 3)), 1e-7
"""One draw can miss the one direction that matters, as between two close eigenvalues. So three more
are made, unless the first shows under a tenth of the promised error. Both are rules of thumb."""
_Q_DIGITS = 1e5
"""The typical Q must be this many times the rounding of a row's squared length."""


@dataclass(frozen=True)
class _Trial:
    """All that is kept of a model of disturbed matrices."""

    components: Components
    duals: dict[Side, np.ndarray]
    scores: np.ndarray


def checked_fit(
    problem: Problem, grams: dict[Side, RowGram], at_once: int, held_out: int | None = None
) -> Passes[tuple[Rotated, Fit] | None]:
    """The rotated problem and its model, or None if the matrices are not accurate enough.

    Only `at_once` models have their factors and rows in memory. So the model itself is fitted after
    the disturbed ones, and once more if it takes further draws.
    """

    def fitted(draw: int | None = None) -> tuple[Rotated, Fit]:
        rotated = Rotated(problem, {side: gram.factor(draw) for side, gram in grams.items()})
        return rotated, rotated.fit(held_out)

    def tried(draw: int) -> _Trial:
        disturbed, fit = fitted(draw)
        return _Trial(fit.components, disturbed.duals(fit.components), _scores(fit))

    for draws in _DRAWS:
        calls: list[Callable[[], Any]] = [*(partial(tried, draw) for draw in draws), fitted]
        *trials, (rotated, fit) = yield from in_threads("solving", calls, at_once)
        if not len(fit.components):
            raise Unsuitable("The model has no component")
        left = fit.prepared.x_total - fit.components.explained_squares().sum()
        typical_q = left / fit.prepared.counts.n_samples
        if held_out is None and typical_q <= _Q_DIGITS * rotated.factors["x"].blur:
            return None
        distance = np.max([_distance(rotated, fit, trial) for trial in trials])
        log.debug("Rounding would move the model by about %.1g.", distance)
        if distance < (SINGLE_TOLERANCE if draws is _DRAWS[-1] else _CLEARLY_SMALL):
            return rotated, fit
        if not distance < SINGLE_TOLERANCE:
            break
        del rotated, fit
    return None


def _distance(rotated: Rotated, fit: Fit, trial: _Trial) -> float:
    """The largest relative difference in the variances, vectors, coefficients and scores."""
    if len(trial.components) != len(fit.components):
        return np.inf
    vectors = {side: rotated.factors[side].vectors(own) for side, own in trial.duals.items()}
    try:
        moved = with_projected(trial.components, vectors)
    except np.linalg.LinAlgError:  # some of its vectors are mere rounding
        return np.inf
    scores, others = _scores(fit), trial.scores
    changes = column_squares(scores - others * np.sign(np.vecdot(scores.T, others.T)))
    return max(fit.components.distance(moved), np.sqrt((changes / column_squares(scores)).max()))


def _scores(fit: Fit) -> np.ndarray:
    assert isinstance(fit.rows, DualRows)
    return fit.rows.x @ fit.components.projection

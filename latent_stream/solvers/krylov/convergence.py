"""When the stream solver may stop, judged from the residuals that its passes measure."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import numpy as np

from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.components import NEGLIGIBLE, Components
from latent_stream.linalg.projector import project
from latent_stream.linalg.scaling import EPS, column_squares, ratio
from latent_stream.methods.base import Directions, Search
from latent_stream.terminal import get_logger
from latent_stream.tuning import current_tuning

log = get_logger(__name__)

TOLERANCE = 1e-8
"""On the estimated error of each component's direction: a hundredth of the promised 1e-6."""
_STALLED_TOLERANCE = 5e-7
"""Half of the promise, for a component that no further pass would improve."""
_WEAK = 1e-5
"""The weakest scores, as a share of X's norm, that spare test vectors can find. The coefficients'
error is then about 1e-13 divided by that share, which here is `TOLERANCE`."""
_FITTED = 1e-8
"""Each pass gets Y's residual by subtraction. Once that is this small beside Y, the subtraction's
rounding would show in the next component, so PLS ends unless the coefficients still move."""


@dataclass(frozen=True)
class Residuals:
    """For each of a model's directions, the part of its scores that the basis lacked."""

    size: np.ndarray
    """Its length, relative to that of the scores."""
    explained: np.ndarray
    """The sum of squares of X along it."""
    missed: np.ndarray
    """The share of it that the Krylov basis lacks still."""
    grew: bool
    """Whether the pass added anything but rounding to the basis."""


@dataclass
class Convergence:
    """A pass measures the residuals of the model before it, and improves on that model."""

    search: Search
    prepared: Prepared
    residuals: list[Residuals] = field(default_factory=list)
    """One entry for each pass."""
    restarted: int = 0
    """The pass at which the basis last started afresh."""
    y_rounding: np.ndarray | float = 0.0
    """By component, the relative rounding in the residual of Y that it starts from."""

    @property
    def passes(self) -> int:
        return len(self.residuals)

    @property
    def since_restart(self) -> int:
        return self.passes - self.restarted

    def record(self, residuals: Residuals) -> None:
        self.residuals.append(residuals)
        log.debug("Largest residual: %.1e", residuals.size.max(initial=0))

    def until_y_is_fitted(self, x: np.ndarray, y: np.ndarray, model: Components) -> Components:
        """A PLS model without the last components that change nothing. Sets `y_rounding`."""
        left = _unexplained(x, y, model)
        steps = np.sqrt(column_squares(model.projection) * column_squares(model.y_loadings))
        matters = (left > _FITTED) | (steps > _FITTED * steps.sum())
        model = model.first(int(np.flatnonzero(matters).max(initial=-1)) + 1)
        self.y_rounding = ratio(16 * EPS, left[: len(model)]).clip(max=_STALLED_TOLERANCE)
        return model

    def is_too_steep(self, lengths: np.ndarray) -> bool:
        """Whether a PLS component is too weak to be found together with the strong ones."""
        weakest = lengths.min(initial=np.inf)
        return self.search.spare > 0 and weakest < _WEAK * math.sqrt(self.prepared.x_total)

    @property
    def is_stalled(self) -> bool:
        """Whether further passes would find only rounding.

        Either the last one added nothing to the basis, or three have failed to halve a residual
        that is within tolerance, or that is small and was mostly refused by the basis.
        """
        recent = self.residuals[-3:]
        if recent and not recent[-1].grew:
            return True
        if self.since_restart < 3 or not all(r.size.size for r in recent):
            return False
        refused = all(r.missed[r.size.argmax()] > 0.5 for r in recent)
        return recent[0].size.max() / 2 < recent[-1].size.max() < (1e-5 if refused else TOLERANCE)

    def is_reached(self, found: Directions) -> bool:
        """Whether every direction's residual is within tolerance, or as small as rounding allows.

        While passes still help, it asks for a hundredth of the tolerance, since a small gap in the
        spectrum makes a direction's error larger than its residual.
        """
        count = len(found.lengths)
        if not self.residuals or len(self.residuals[-1].size) < count:
            return False
        totals = np.full(count, self.prepared.x_total)
        totals[found.x.shape[1] :] = self.prepared.y_squares.sum()
        negligible = NEGLIGIBLE * current_tuning().rounding_allowance
        rounding = negligible * np.sqrt(totals) / found.lengths + self.y_rounding
        tolerance = np.maximum(TOLERANCE if self.is_stalled else TOLERANCE / 100, rounding)
        done = self.residuals[-1].size[:count] <= tolerance
        return bool((done | self._is_done_by_rate(found.model, count)).all())

    def _is_done_by_rate(self, model: Components, count: int) -> np.ndarray:
        """Which directions' residuals fall so fast that the improved model is within tolerance.

        If residuals fall by the rate ρ in each pass, what is left after a residual r is the
        geometric series rρ/(1 − ρ). The estimate divides by 1 − ρ once more, as a margin for a rate
        that slows.
        """
        # The pass that rebuilds the basis measures whole scores, which gives no rate.
        has_rate = self.since_restart > (2 if self.restarted else 1)
        in_step = self.search.has_spare_vectors and not self.search.is_two_sided
        if not (has_rate and in_step) or len(self.residuals[-2].size) < count:
            return np.zeros(count, bool)
        before, last = self.residuals[-2].size[:count], self.residuals[-1]
        size, share = last.size[:count], last.explained[:count] / np.abs(model.x_explained)
        # A component that has just been found falls faster than it can go on. From then on the
        # rate is about the share that X has along its residual, beside that along its scores.
        rate = np.maximum(ratio(size, before), share.clip(max=0.1))
        of_scores = size * (ratio(rate, (1 - rate) ** 2) + last.missed[:count])
        of_loadings = of_scores * np.sqrt(share.clip(max=1))
        of_others = of_scores * max(model.turn_sensitivity(self.prepared.y_squares), 1)
        return (size < before) & (of_loadings <= TOLERANCE) & (of_others <= 10 * TOLERANCE)

    def has_ended(self, found: Directions) -> bool:
        """Whether a model that depends on Y has stalled short of the tolerance.

        An eigenvector's residual can always fall to rounding, but these take in Y's rounding too.
        """
        depends_on_y = bool(self.search.held_responses or self.search.is_two_sided)
        is_measured = bool(self.residuals) and len(self.residuals[-1].size) == len(found.lengths)
        return depends_on_y and is_measured and self.is_stalled

    def accurate_part(self, found: Directions) -> Components:
        """The components before the first that stalled too far from the data's own."""
        model, inaccurate = found.model, self.residuals[-1].size > _STALLED_TOLERANCE
        count = int(found.needed_from[inaccurate].min(initial=len(model)))
        return model if count >= len(model) else replace(model.first(count), converged=False)

    def remaining_passes(self) -> float:
        """The passes to go at the last one's rate. PLS with few responses ends by itself."""
        if self.passes < 3 or self.search.held_responses:
            return 0
        before, last = (max(r.size.max(initial=0), TOLERANCE) for r in self.residuals[-2:])
        return math.log(TOLERANCE / last) / math.log(min(last / before, 0.9))


def _unexplained(x: np.ndarray, y: np.ndarray, model: Components) -> np.ndarray:
    """Before each component, the largest relative length of a response's residual."""
    scores, left, totals = project(x, model).scores, [], column_squares(np.nan_to_num(y))
    for score, q in zip(scores.T, model.y_loadings.T, strict=True):
        left.append(ratio(column_squares(np.nan_to_num(y)), totals).max())
        y = y - np.outer(score, q)
    return np.sqrt(left)

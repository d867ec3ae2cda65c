"""NIPALS that skips missing cells.

The algorithm is that of Wold, Sjöström and Eriksson (2001), "PLS-regression: a basic tool of
chemometrics", with the regressions of `gaps`. A sweep is one such pair of regressions over all
rows. The iteration is a generator that yields a `NipalsStep` for each sweep and is sent its sums,
so it runs unchanged on rows in memory and on rows that are read again for every sweep.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace

import numpy as np

from latent_stream.driving import drive
from latent_stream.linalg.components import NEGLIGIBLE, Components
from latent_stream.linalg.decompositions import Goal
from latent_stream.linalg.gaps import NipalsStep, RegressionSums, RowsWithGaps
from latent_stream.linalg.scaling import ratio
from latent_stream.tuning import current_tuning

_Found = tuple[np.ndarray, RegressionSums, bool]

_PATIENCE = 200
"""With gaps and several responses, PLS can circle for ever. After this many sweeps with no
progress it tries plain half steps, and after as many again it gives up. The number is a rule of
thumb: a larger one only delays the remedy, and a smaller one may give up on slow progress."""
_MAX_FILL = 2.0
"""How many times further from the mean than the data a fill may lie. On sea and air temperatures
under patchy cloud, fills within this had at most 1.6 times the error of the features' means, and
those past it up to 10⁸ times."""


class _Anderson:
    """Anderson acceleration (Walker and Ni, 2011) of an iteration x ← g(x) on unit vectors.

    With the step f = g(x) − x, and the differences ΔF and ΔG of the latest steps and images g(x),
    the next point is g(x) − ΔG·γ, where γ minimises ‖f − ΔF·γ‖. A fit with gaps is three to five
    times faster with it.

    Every eigenvector is a fixed point, and acceleration is drawn to all of them, so there are
    safeguards. Their thresholds, and the history of 20 steps, are rules of thumb.
    """

    def __init__(self) -> None:
        self.history: deque[tuple[np.ndarray, np.ndarray]] = deque(maxlen=20)
        self.best = -np.inf

    def next(self, point: np.ndarray, image: np.ndarray, objective: float | None) -> np.ndarray:
        """The point to try next, given `image` = g(`point`) and any `objective` that must rise."""
        if objective is not None and objective < self.best * (1 - 1e-13) and len(self.history) > 1:
            plain = self.history[-1][0]  # the last jump did harm, so take the plain step instead
            self.history.clear()
            return plain
        self.best = objective or 0.0
        step = image - point
        if np.linalg.norm(step) > 0.1:  # too far from the fixed point for g to be nearly linear
            self.history.clear()
        self.history.append((image, step))
        if len(self.history) == 1:
            return image
        images, steps = (np.diff(side, axis=0) for side in zip(*self.history, strict=True))
        sizes = np.linalg.norm(steps, axis=1, keepdims=True)
        mix = np.linalg.lstsq(ratio(steps, sizes).T, step, rcond=1e-10)[0]
        jump = step - mix @ ratio(images, sizes)
        # The plain step leads away from a saddle, so a jump against it is turned round.
        return _unit(point + (jump if jump @ step > 0 else step - jump))


def _unit(vector: np.ndarray) -> np.ndarray:
    return ratio(vector, float(np.linalg.norm(vector)))


@dataclass(frozen=True)
class Nipals(ABC):
    """NIPALS from the starting guesses in `start`, for X and Y with these sums of squares.

    Each regression of the textbook algorithm runs over the observed cells alone. A component is a
    fixed point of two such regressions, which subclasses define.
    """

    goal: Goal
    start: Components
    x_total: float
    y_total: float
    max_sweeps: int
    tolerance: float

    @classmethod
    def in_memory(
        cls,
        x: np.ndarray,
        y: np.ndarray,
        goal: Goal,
        fit_complete: Callable[[np.ndarray, np.ndarray, Goal], Components],
    ) -> Components:
        """The fit with zeros in the gaps gives the starting guesses."""
        rows = RowsWithGaps(x, y)
        x, y = rows.x.filled, rows.y.filled
        totals = float(np.vdot(x, x)), float(np.vdot(y, y))
        max_sweeps = current_tuning().max_sweeps
        iteration = cls(goal, fit_complete(x, y, goal), *totals, max_sweeps, 1e-12).run()
        return drive(iteration, rows.regress)

    def run(self) -> Generator[NipalsStep, RegressionSums, Components]:
        """Find components until the goal is met, X is used up, or one fails or collapses."""
        p, m = len(self.start.weights), len(self.start.y_loadings)
        done = NipalsStep(np.zeros((p, 0)), np.zeros((p, 0)), np.zeros((m, 0)), np.zeros(p))
        answers: list[RegressionSums] = []
        explained: list[float] = []
        converged = True
        while not self.goal.enough(explained):
            weight, sums, converged = yield from self._component(done, len(answers))
            if not converged or sums.squares <= NEGLIGIBLE**2 * self.x_total:
                break
            loading, y_loading = self._loadings(weight, sums)
            extended = done.with_component(weight, loading, y_loading)
            measured = yield replace(extended, measures_fills=True)
            if not (converged := self._is_in_range(*measured.extremes)):
                break
            done = extended
            answers.append(sums)
            # Deflation lowers the sum of squares of the observed cells by 2pᵀEᵀt − Σⱼ pⱼ²·tᵀt.
            explained.append(loading @ (2 * sums.x_cross - loading * sums.x_squares))
        count = len(answers)
        cross, gram = np.zeros((m, count)), np.zeros((m, count, count))
        for a, sums in enumerate(answers):
            cross[:, a] = sums.y_cross
            gram[:, a, : a + 1] = gram[:, : a + 1, a] = sums.y_squares
        norms = np.sqrt(np.diagonal(gram, axis1=1, axis2=2))
        squares = np.array([sums.squares for sums in answers])
        model = Components(
            done.weights,
            done.loadings,
            done.y_loadings,
            ratio(cross, norms),
            squares,
            np.array(explained),
            converged=converged,
        )
        return self._finished(model, gram, norms)

    def _is_in_range(self, fill: float, value: float, length: float) -> bool:
        """Whether the largest fill is near the data, given the three `Observed.extremes`.

        A component can collapse: its weight gathers on cells that some rows lack, so those rows'
        scores are divided by almost nothing. It then fits the observed cells ever better and fills
        the gaps with anything. The data's reach is its largest value beside the gaps. Where gaps
        are few, it is that of the widest feature, or three times the largest root mean square of a
        row.
        """
        of_rows = 3 * length / np.sqrt(self.goal.n_features)
        return bool(fill <= _MAX_FILL * max(value, self.goal.reach, of_rows))

    def _guess(self, guesses: np.ndarray, a: int) -> np.ndarray:
        """Column `a` of `guesses` at unit length, or a seeded random vector if there is none."""
        if a < guesses.shape[1]:
            return _unit(guesses[:, a])
        return _unit(np.random.default_rng(a).standard_normal(len(guesses)))

    def _step(
        self, point: np.ndarray, image: np.ndarray, sums: RegressionSums
    ) -> tuple[np.ndarray, float]:
        """The image at unit length and with the point's sign, and its distance from the point.

        The distance is 0 once it is within the tolerance or within rounding. The scores are found
        by subtraction from X, so their relative rounding grows as ‖X‖/‖t‖.
        """
        image = _unit(image)
        image *= 1 if image @ point >= 0 else -1
        rounding = NEGLIGIBLE * np.sqrt(self.x_total / max(sums.squares, 1e-300))
        step = float(np.linalg.norm(image - point))
        return image, step * (step > max(self.tolerance, rounding))

    @abstractmethod
    def _component(self, done: NipalsStep, a: int) -> Generator[NipalsStep, RegressionSums, _Found]:
        """Component `a`: its weight, its last sweep's sums, and whether it converged."""

    @abstractmethod
    def _loadings(self, weight: np.ndarray, sums: RegressionSums) -> tuple[np.ndarray, np.ndarray]:
        """The p and q by which X and Y are deflated."""

    def _finished(self, model: Components, gram: np.ndarray, norms: np.ndarray) -> Components:
        """`gram` (m, A, A) is TᵀT over the rows that have each response, with diagonal `norms`²."""
        return model


class PrincipalNipals(Nipals):
    """PCA: t = Ew/wᵀw, and w ∝ Eᵀt/tᵀt."""

    def _component(self, done: NipalsStep, a: int) -> Generator[NipalsStep, RegressionSums, _Found]:
        weight, accelerator = self._guess(self.start.weights, a), _Anderson()
        for _ in range(self.max_sweeps):
            sums = yield replace(done, direction=weight)
            image, step = self._step(weight, ratio(sums.x_cross, sums.x_squares), sums)
            if not step:
                return weight, sums, True
            weight = accelerator.next(weight, image, sums.explained)
        return weight, sums, False

    def _loadings(self, weight: np.ndarray, sums: RegressionSums) -> tuple[np.ndarray, np.ndarray]:
        return weight, np.zeros(len(sums.y_cross))

    def _finished(self, model: Components, gram: np.ndarray, norms: np.ndarray) -> Components:
        """Regress Y on the scores anew for each count, since scores with gaps are not orthogonal.

        With the Cholesky factor LLᵀ = TᵀT, the coefficients are L⁻ᵀL⁻¹Tᵀy. L is triangular, so the
        partial sums of that product are the coefficients of the smaller models.
        """
        model = replace(model, loadings=model.weights)
        if not gram.size:
            return model
        unit = ratio(gram, norms[:, :, None] * norms[:, None]) + NEGLIGIBLE * np.eye(len(model))
        inverse = np.linalg.inv(np.linalg.cholesky(unit))
        shares = np.einsum("mab,mb->ma", inverse, model.y_shares)
        path = ratio(np.cumsum(inverse.swapaxes(1, 2) * shares[:, None], axis=2), norms[:, :, None])
        return replace(model, y_loadings=path[:, :, -1], y_shares=shares, y_path=path)


class PlsNipals(Nipals):
    """PLS: u = Fq/qᵀq, w ∝ Eᵀu/uᵀu, t = Ew/wᵀw, and q ∝ Fᵀt/tᵀt. It iterates on q."""

    def _component(self, done: NipalsStep, a: int) -> Generator[NipalsStep, RegressionSums, _Found]:
        q, accelerator = self._guess(self.start.y_loadings, a), _Anderson()
        closest, closest_at, damped = np.inf, 0, False
        for sweep in range(self.max_sweeps):
            sums = yield replace(done, direction=q, from_y=True)
            weight = _unit(ratio(sums.x_cross, sums.x_squares))
            floor = NEGLIGIBLE / 10 * np.sqrt(self.x_total * self.y_total)
            if np.linalg.norm(sums.x_cross) <= floor:  # Y has nothing left for X to fit
                return weight, replace(sums, squares=0.0), True
            sums = yield replace(done, direction=weight)
            image, step = self._step(q, ratio(sums.y_cross, sums.y_squares[:, -1]), sums)
            if not step:
                return weight, sums, True
            if step < 0.9 * closest:
                closest, closest_at = step, sweep
            elif sweep > closest_at + _PATIENCE:
                if damped:
                    break
                damped, closest = True, np.inf
            q = _unit(q + image) if damped else accelerator.next(q, image, None)
        return weight, sums, False

    def _loadings(self, weight: np.ndarray, sums: RegressionSums) -> tuple[np.ndarray, np.ndarray]:
        return ratio(sums.x_cross, sums.x_squares), ratio(sums.y_cross, sums.y_squares[:, -1])

"""Canonical correlation analysis on the leading principal components of X and of Y.

With Uₓ and Uᵧ the principal scores at unit length, the SVD UₓᵀUᵧ = ARBᵀ gives the canonical
correlations R and the canonical variates UₓA and UᵧB. Without first keeping few
components, fields with more cells than samples would have correlations of 1 whatever their values.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.components import NEGLIGIBLE, Components
from latent_stream.linalg.decompositions import Goal
from latent_stream.linalg.dual_form import leading_components
from latent_stream.linalg.paired_components import PairedComponents
from latent_stream.methods.base import Directions, PartialRows, Search, Variables
from latent_stream.methods.paired import Paired, paired
from latent_stream.methods.pca import KRYLOV_PASSES, OVERSAMPLING

DEFAULT_PCS = 20
SAMPLES_PER_PC = 5
"""By default each field keeps 20 principal components, or one for every five samples if that is
fewer. Both are rules of thumb: with more components, chance alone gives high correlations."""


@dataclass(frozen=True)
class CcaGoal(Goal):
    sides: tuple[Goal, ...] = field(default=(), kw_only=True)
    """How many principal components to keep of X, and of Y."""


@dataclass(frozen=True)
class Cca(Paired):
    has_own_weights = True
    shortfall = "there are no more canonical pairs among the components that n_pcs keeps"

    @property
    def _n_pcs(self) -> tuple[int | float | None, ...]:
        wanted = self.settings.n_pcs
        return wanted if isinstance(wanted, tuple) else (wanted, wanted)

    def goal(self, prepared: Prepared) -> CcaGoal:
        default = max(min(DEFAULT_PCS, prepared.counts.n_samples // SAMPLES_PER_PC), 1)
        ranks = prepared.x_rank, prepared.y_rank
        totals = prepared.x_total, prepared.y_squares.sum()
        sides = tuple(
            Goal.of(wanted or default, rank, total)
            for wanted, rank, total in zip(self._n_pcs, ranks, totals, strict=True)
        )
        count = min(int(self.settings.n_components), *(side.count for side in sides))
        return CcaGoal(count, sides=sides)

    def fit_complete(self, x: np.ndarray, y: np.ndarray, goal: Goal) -> PairedComponents:
        assert isinstance(goal, CcaGoal)
        return _canonical(x, y, list(map(leading_components, (x, y), goal.sides)), goal)

    def depth(self, count: int) -> int:
        return max(int(wanted or 0) or DEFAULT_PCS for wanted in self._n_pcs)

    def refitting(self, model: Components, count: int) -> Self:
        """A variance fraction in `n_pcs` keeps the counts that it came to in the model."""
        n_pcs = tuple(int(n) for n in paired(model).facts.values())
        settings = self.settings.model_copy(update={"n_components": count, "n_pcs": n_pcs})
        return replace(self, settings=settings)

    def compared_sides(
        self, x: np.ndarray, y: np.ndarray, goal: Goal
    ) -> tuple[np.ndarray, np.ndarray]:
        """Uₓ and Uᵧ, whose covariances are correlations."""
        assert isinstance(goal, CcaGoal)
        x_pcs, y_pcs = map(leading_components, (x, y), goal.sides)
        return x @ _whitening(x_pcs), y @ _whitening(y_pcs)

    def search(self, count: int, m: int, *, found: int, expensive: bool) -> Search:
        planned = sum(int(wanted or 0) or DEFAULT_PCS for wanted in self._n_pcs)
        width = max(planned, found) + 2 * OVERSAMPLING
        return Search(width, 2 * KRYLOV_PASSES, width, is_two_sided=True)

    def directions(self, rows: PartialRows, goal: Goal) -> Directions:
        """Refine the principal components of X and of Y. The rows then give UₓᵀUᵧ exactly."""
        assert isinstance(goal, CcaGoal)
        kept, spare = [], []
        for values, side in zip((rows.x, rows.y), goal.sides, strict=True):
            leading = leading_components(values, Goal(min(side.count + OVERSAMPLING, len(values))))
            kept.append(leading.first(side.enough(leading.x_explained) or len(leading)))
            spare.append(leading.weights[:, len(kept[-1]) :][:, :OVERSAMPLING])
        lengths = np.sqrt(np.concatenate([pcs.score_squares for pcs in kept]))
        model = rows.trim(_canonical(rows.x, rows.y, kept, goal))
        needed_from = np.zeros(len(lengths), int)
        return Directions(model, kept[0].weights, kept[1].weights, lengths, needed_from, *spare)

    def variables(self, model: Components, whole: Components, prepared: Prepared) -> Variables:
        yield from super().variables(model, whole, prepared)
        yield from paired(model).facts.items()

    def notes(self, model: Components, prepared: Prepared) -> list[str]:
        n, kept = prepared.counts.n_samples, sum(paired(model).facts.values())
        if kept < n:
            return []
        return [
            f"{kept} principal components are kept of {n} samples, so the first canonical "
            "correlations are 1 whatever the data. Lower model.n_pcs."
        ]


def _whitening(pcs: Components) -> np.ndarray:
    """The directions that give the principal scores at unit length."""
    return pcs.weights / np.sqrt(pcs.score_squares)


def _canonical(
    x: np.ndarray, y: np.ndarray, pcs: list[Components], goal: CcaGoal
) -> PairedComponents:
    """The canonical pairs of x (k, p) and y (k, m), within their principal components `pcs`."""
    x_basis, y_basis = map(_whitening, pcs)
    left, correlations, right = np.linalg.svd((x @ x_basis).T @ (y @ y_basis), full_matrices=False)
    count = min(goal.count, np.count_nonzero(correlations > NEGLIGIBLE))
    weights = x_basis @ left[:, :count], y_basis @ right[:count].T
    w, c = (vectors / np.linalg.norm(vectors, axis=0) for vectors in weights)
    # Scaling to unit length divides by the weakest component kept, which magnifies errors by the
    # ratio of the largest eigenvalue to the smallest. The ratio counts as infinite if a component
    # was asked for and not found, since rounding may have hidden it.
    spreads = [
        own.score_squares[0] / own.score_squares[-1]
        if len(own) and side.enough(own.x_explained)
        else np.inf
        for own, side in zip(pcs, goal.sides, strict=True)
    ]
    return replace(
        PairedComponents.of(x, y, w, c, orthogonal=False),
        condition=float(max(spreads)),
        facts={"n_x_pcs": len(pcs[0]), "n_y_pcs": len(pcs[1])},
    )

"""NIPALS with gaps where the rows that have them do not fit in memory: a pass for each sweep."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from latent_stream.driving import relay
from latent_stream.engine.reduction import Passes, Reduction
from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.gaps import NipalsStep, RegressionSums, RowsWithGaps
from latent_stream.matrix.data_matrix import Block, DataMatrix
from latent_stream.solvers.problem import Fallback, Fit, Problem, Subset, weights_of
from latent_stream.solvers.separate_groups import refusing_separate_groups, sides_to_check
from latent_stream.terminal import get_logger

log = get_logger(__name__)

MAX_SWEEPS = 1000
"""The most passes for one component. It is lower than for rows in memory, since each is a read."""


def refine(problem: Problem, subset: Subset, fit: Fit) -> Passes[Fit]:
    """Take an initial guess to convergence on all the rows. Any other fit is returned as it is.

    Gaps that split the samples into groups are refused on the way.
    """
    prepared, sides = fit.prepared, []
    if subset.held_out is None:
        sides = sides_to_check(problem, prepared.counts, prepared.n_observed, ["x"])
    return refusing_separate_groups(problem, subset, sides, _refined(problem, subset, fit))


def _refined(problem: Problem, subset: Subset, fit: Fit) -> Passes[Fit]:
    """A solver gives only a guess when it could not hold all the rows with gaps. If another solver
    of the plan can hold them, that one takes over."""
    if not fit.is_initial_guess:
        return fit
    prepared, counts = fit.prepared, fit.prepared.counts
    # The columns that have gaps take as much memory as this many whole rows.
    partial = (prepared.observed > 0) & (prepared.observed < counts.n_samples * (1 - 1e-12))
    in_columns = partial.sum() * counts.n_samples / len(partial)
    for plan in problem.plan.others:
        if plan.gap_rows >= (in_columns if plan.holds_gaps_by_column else counts.n_gappy):
            raise Fallback(plan, "The gaps do not fit in memory this way")
    log.info(
        "The %s samples with gaps do not fit in memory, so each step of NIPALS is a pass. "
        "A larger compute.memory would be quicker.",
        f"{prepared.counts.n_gappy:,}",
    )
    totals = prepared.x_total, float(prepared.y_squares.sum())
    nipals = problem.method.nipals
    assert nipals is not None
    iteration = nipals(
        problem.method.goal(prepared), fit.components, *totals, MAX_SWEEPS, 1e-10
    ).run()
    model = yield from relay(iteration, lambda sweep: SweepSums(subset, prepared, sweep, partial))
    model = model.above_noise(prepared.noise)
    return replace(fit, components=model, q_moments=None, is_initial_guess=False)


@dataclass(frozen=True)
class SweepSums(Reduction[RegressionSums | None]):
    """The sums of one regression of NIPALS, over all training rows."""

    subset: Subset
    prepared: Prepared
    sweep: NipalsStep
    gappy: np.ndarray
    """Which columns of [X Y] have gaps."""
    label = "NIPALS"

    def start(self, matrix: DataMatrix) -> None:
        return None

    def add(self, summary: RegressionSums | None, block: Block) -> RegressionSums | None:
        p = self.prepared.p
        for tile in self.subset.tiles(block):
            weights = weights_of(tile) * ~np.isnan(tile.x).all(1)
            x = self.prepared.rows(tile.x, weights, slice(p))
            y = self.prepared.rows(tile.y, weights, slice(p, None))
            summary = self.merge(summary, RowsWithGaps(x, y, self.gappy[:p]).regress(self.sweep))
        return summary

    def merge(
        self, first: RegressionSums | None, second: RegressionSums | None
    ) -> RegressionSums | None:
        return first + second if first and second else first or second

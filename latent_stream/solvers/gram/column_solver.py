"""The gram solver's route by whole columns: XXᵀ in one pass, and the loadings in a second.

It suits a store that is chunked by columns. It also does what panels of rows cannot: it holds
columns with gaps as they are, and takes a QR factor of badly conditioned data.
"""

from __future__ import annotations

import numpy as np

from latent_stream.engine.reduction import ROWS, Passes
from latent_stream.linalg.components import Components
from latent_stream.linalg.limits import QMoments
from latent_stream.linalg.projector import project
from latent_stream.matrix.data_matrix import product_rows
from latent_stream.solvers.base import FLOPS, SWEEP_RATE, Needs, Solver, count_rounds
from latent_stream.solvers.gram.accuracy import resolves
from latent_stream.solvers.gram.dual_problem import DualProblem, dual_problem
from latent_stream.solvers.gram.workspace import refitting_bytes, workspace_bytes
from latent_stream.solvers.problem import Fit, Problem, Subset
from latent_stream.solvers.row_sample import DualRows, RowSampler
from latent_stream.solvers.shape import Shape
from latent_stream.terminal import get_logger

log = get_logger(__name__)


class ColumnSolver(Solver):
    name = "gram"
    route = "gram by columns"
    holds_gaps_by_column = True

    def needs(self, shape: Shape, batch: int, basis: int) -> Needs:
        n, matrix, fits = shape.n, shape.inputs.matrix, shape.folds + 1
        rounds, at_once = count_rounds(shape, batch), min(batch + 1, fits)
        narrow = sum(f.width for f in matrix.fields if f.width <= n)
        wide = sum(f.width for f in matrix.fields if f.width > n)
        square, dual_form = 8 * n * n * (wide > 0), 8 * n * (narrow + 2 * n * (wide > 0))
        passes = {i: rounds * (1 + (f.width > n)) for i, f in enumerate(matrix.fields)}
        gathers = {step.side for step in shape.inputs.steps if step.needs_whole_rows}
        sides = ["x"] * len(matrix.x) + ["y"] * len(matrix.y)
        side = min(n, shape.p)
        # Narrow fields that are wide together are held as they came while they are factored.
        pieces = 8 * n * narrow * (narrow > n)
        flops = shape.method.flops(n, side, min(n, shape.m), shape.count)
        kept = 8 * n * (narrow + min(wide, n * len(set(sides))))
        solving = 3 * dual_form + pieces + max(24 * side**2, workspace_bytes(shape))
        return Needs(
            per_thread=(at_once + 2) * square
            + 8 * 3 * n * min(product_rows(n), max(f.width for f in matrix.fields)),
            resident=at_once * (2 * square + 16 * n * narrow + 2 * shape.fit_bytes),
            solve=max(
                at_once * (dual_form + shape.fit_bytes) + solving,
                kept + refitting_bytes(shape) + shape.fit_bytes,
            ),
            passes={**passes, ROWS: rounds if shape.folds else 0},
            work=fits * n * (wide * n / FLOPS + (wide + narrow) * 8 / SWEEP_RATE),
            solves=fits,
            solve_seconds=flops / FLOPS + 60 * n * side / SWEEP_RATE,
            rounds=rounds,
            extra_bytes={i: 8 * n for i, own in enumerate(sides) if own in gathers},
            kept=kept,
        )

    def sampler(self, shape: Shape, basis: int) -> RowSampler | None:
        return shape.sampler_beside_dual_rows

    def solve(self, problem: Problem, subset: Subset) -> Passes[Fit]:
        return _solve(problem, subset)


def _solve(problem: Problem, subset: Subset, *, exact: bool = False) -> Passes[Fit]:
    form = yield from dual_problem(problem, subset, exact=exact)
    method, prepared = problem.method, form.prepared
    small = method.fit(form.x.matrix, form.y.matrix, method.goal(prepared))
    if not (exact or resolves(form, small, prepared, method)):
        log.info("The data is badly conditioned, so it is read again for a QR factor.")
        del form
        return (yield from _solve(problem, subset, exact=True))
    problem.check_count(len(small))
    q_moments, (x, y) = _q_moments(form, small), small.vectors()
    x, y = (yield from form.back_projected(x)), (yield from form.back_projected(y, of_y=True))
    gappy = form.is_initial_guess or any(np.isnan(side.values).any() for side in (form.x, form.y))
    model = small.with_vectors(x, y, has_gaps=gappy).above_noise(prepared.noise)
    known = q_moments if len(model) == len(small) else None
    rows = _dual_rows(form) if problem.keeps_rows(subset) and not form.is_initial_guess else None
    return Fit("gram", prepared, model, known, form.is_initial_guess, rows=rows)


def _dual_rows(form: DualProblem) -> DualRows:
    roots = np.sqrt(form.weights / form.weights.mean())[:, None]
    return DualRows(form.x.matrix / roots, form.y.matrix / roots, form.rows, form.weights)


def _q_moments(form: DualProblem, model: Components) -> QMoments:
    """The dual form has a row for each sample, so it gives each sample's Q."""
    residuals = project(form.x.matrix, model).residuals(model)
    return QMoments.of(np.vecdot(residuals, residuals) * form.weights.mean() / form.weights)

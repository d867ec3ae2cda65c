"""The solver for tall data: centred moments of [X Y] in one pass, and the model from a factor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from latent_stream.engine.reduction import ROWS, Passes, together
from latent_stream.errors import InputError
from latent_stream.linalg.held_out import CompressedRows
from latent_stream.linalg.limits import QMoments
from latent_stream.linalg.projector import project
from latent_stream.linalg.runs import RunSearch
from latent_stream.linalg.scatter import MAX_AMPLIFICATION, SINGLE_TOLERANCE, ScatterMatrix
from latent_stream.matrix.data_matrix import product_rows
from latent_stream.solvers.base import FLOPS, SWEEP_RATE, Collect, Needs, Solver, count_rounds
from latent_stream.solvers.filling.first_pass import RowPass, filled_pass, offering
from latent_stream.solvers.held_out import errors_from_moments
from latent_stream.solvers.nipals import refine
from latent_stream.solvers.problem import REST, Batch, Fit, Problem, Subset
from latent_stream.solvers.row_moments import (
    Groups,
    Precision,
    RowMoments,
    restore_incomplete_rows,
    summarise_rows,
)
from latent_stream.solvers.row_sample import RowSampler
from latent_stream.solvers.row_summary import RowSummary
from latent_stream.solvers.shape import Shape
from latent_stream.terminal import get_logger
from latent_stream.tuning import current_tuning

log = get_logger(__name__)
T = TypeVar("T")

_LEAST_SAMPLE_ROWS = 2048
"""Half of these are scattered, and ten of those lie over a 99% limit."""


class Imprecise(Exception):
    """The moments are not accurate enough for the model. Carries the precision that is."""


class CovarianceSolver(Solver):
    name = route = "covariance"
    adds_new_samples = True

    def needs(self, shape: Shape, batch: int, basis: int) -> Needs:
        d, folds = shape.p + shape.m, shape.folds
        square, rounds = 8 * d * d, count_rounds(shape, batch)
        mixed = uses_mixed_precision(shape)
        groups = (shape.groups_per_fold * batch + 1 if folds else 1) * (2 if mixed else 1)
        sweeps = folds + 1 if shape.refits_folds else rounds
        flops = shape.method.flops(d, shape.p, shape.m, shape.count)
        return Needs(
            per_thread=(groups + 2) * square + shape.tile_bytes(product_rows(d), 2.5),
            resident=2 * groups * square,
            solve=(groups + 6 + (math.ceil(math.log2(batch + 1)) if folds else 0)) * square,
            passes={ROWS: rounds + (rounds if folds and self.reads_held_out_rows(shape) else 0)},
            work=sweeps * shape.n * d * (d * (0.5 if mixed else 1) / FLOPS + 4 / SWEEP_RATE),
            solves=folds + 1,
            solve_seconds=flops / FLOPS + 40 * d * d / SWEEP_RATE,
            rounds=rounds,
            kept=square,
        )

    def sampler(self, shape: Shape, basis: int) -> RowSampler | None:
        """However wide the data, the sample may be as large as a tile for XᵀX is."""
        return shape.sampler(max(shape.sample_rows, _LEAST_SAMPLE_ROWS))

    def reads_held_out_rows(self, shape: Shape) -> bool:
        return bool(shape.learning_steps) or not _gives_errors(shape)

    def preference(self, shape: Shape, holds_all_folds: bool) -> float:
        """The moments of tall data serve the next run too, unless the folds must take turns."""
        return 0.5 if shape.n >= shape.p + shape.m and holds_all_folds else 1

    def solve(self, problem: Problem, subset: Subset) -> Passes[Fit]:
        def solved(request: RowMoments, groups: Groups) -> Fit:
            return solve(problem, subset, groups[REST], is_main=subset.held_out is None)

        return (yield from with_moments(problem, subset, range(0), solved))

    def resample(
        self, problem: Problem, batches: Sequence[range], collect: Collect, main: Fit | None = None
    ) -> Passes[Fit]:
        """From each fold's moments, unless each fold has steps or weights of its own."""
        while batches and not problem.shape.refits_folds:
            batch = yield from _from_moments(problem, batches[0], main)
            main, batches = batch.main, batches[1:]
            yield from collect(batch)
        return (yield from super().resample(problem, batches, collect, main))


def uses_mixed_precision(shape: Shape) -> bool:
    """Whether float32 products could save more than checking their accuracy costs.

    The check solves the model twice and repeats some products in float64. As a rule of thumb,
    it pays from 128 columns, 200 rows for each, and a third of a second of products.
    """
    if current_tuning().always_try_float32:
        return True
    d = shape.p + shape.m
    return d >= 128 and shape.n >= 200 * d and shape.n * d * d >= 2e10 and not shape.learning_steps


def _gives_errors(shape: Shape) -> bool:
    """Whether a fold's moments give its errors. Hidden cells and classes need single rows."""
    return shape.validates_responses and not shape.config.model.classifies


def _from_moments(problem: Problem, folds: range, main: Fit | None) -> Passes[Batch]:
    """One pass gives each fold's moments, and merging those gives every training set's."""
    subset, settings = Subset(problem.inputs.steps), problem.config.model

    def solved(request: RowMoments, groups: Groups) -> Batch:
        whole = main or solve(problem, subset, request.joined(groups.values()), is_main=True)
        batch, each = Batch(whole, {}, {}), problem.as_many_as(whole)
        with_gaps = settings.skips_gaps
        has_all_rows = not with_gaps or all(group.holds_all_gaps for group in groups.values())
        for fold, others in request.leaving_out(groups, folds):
            batch.folds[fold] = solve(each, subset, others, is_main=False)
            if has_all_rows and _gives_errors(problem.shape):
                batch.errors[fold] = errors_from_moments(
                    batch.folds[fold],
                    request.held_out(groups, fold),
                    len(whole.components),
                    with_gaps,
                )
        return batch

    batch = yield from with_moments(problem, subset, folds, solved)
    guesses: list[tuple[int | None, Fit]] = [(None, batch.main), *batch.folds.items()]
    fits = yield from together(
        [refine(problem, Subset(subset.steps, fold), fit) for fold, fit in guesses]
    )
    return Batch(fits[0], dict(zip(batch.folds, fits[1:], strict=True)), batch.errors)


def with_moments(
    problem: Problem, subset: Subset, folds: range, use: Callable[[RowMoments, Groups], T]
) -> Passes[T]:
    """Accumulate the moments as cheaply as `use` will accept, and return what it makes of them.

    The order is float32 products, float64 products and a QR factor. `use` asks for the next by
    raising `Imprecise`.
    """
    request = RowMoments(
        subset,
        "pilot" if uses_mixed_precision(problem.shape) else "double",
        folds=folds,
        capacity=problem.plan.gap_rows * problem.config.model.skips_gaps,
        sampler=problem.sampler_in_fit,
        allows_single=partial(_allows_single, problem, subset),
        watch=problem.watch_in_fit(subset),
    )
    filled = filled_pass(problem, subset)
    while True:
        if filled:
            request, groups, filled = filled.request, filled.groups, None
        else:
            request, groups = yield from summarise_rows(request)
        if not problem.config.model.drops_gaps:
            yield from restore_incomplete_rows(request, groups)
        try:
            with offering(RowPass(request, groups).if_whole()):
                return use(request, groups)
        except Imprecise as imprecise:
            request = replace(request, precision=imprecise.args[0])
        del groups
        log.info("The data is badly conditioned, so it is read again at a higher precision.")


def solve(problem: Problem, subset: Subset, summary: RowSummary, *, is_main: bool) -> Fit:
    """The model of a summary. Raises `Imprecise` if the summary's rounding could show in it."""
    product = summary.moments.product
    if product.has_single and not np.isfinite(product.diagonal).all():
        raise Imprecise("double")
    fit, rank = _solve(problem, subset, summary, for_limits=is_main)
    needed: Precision | None = None
    if isinstance(product, ScatterMatrix):
        prepared, model = fit.prepared, fit.components
        full_rank = min(summary.moments.count - 1, int(np.count_nonzero(product.diagonal)))
        # The factor drops directions at the level of rounding, which the model may have needed.
        cut_short = rank < full_rank and not problem.method.goal(prepared).enough(model.x_explained)
        x_squares = prepared.squares[: prepared.p]
        magnified = max(
            model.condition,
            model.amplification(x_squares),
            # The estimate for the coefficients is a worst case, so it gets 100 times the room.
            model.coefficient_amplification(x_squares, prepared.y_squares) / 100,
        )
        if cut_short or magnified > MAX_AMPLIFICATION:
            needed = "qr"
        elif is_main and product.has_single and not _tolerates(problem, subset, summary, None, fit):
            needed = "double"
    if needed:
        raise Imprecise(needed)
    problem.check_count(len(fit.components))
    return fit


def _solve(
    problem: Problem, subset: Subset, summary: RowSummary, *, for_limits: bool = False
) -> tuple[Fit, int]:
    """The model of a summary, and the rank of its scatter matrix.

    A factor R with RᵀR = [X Y]ᵀ[X Y] has the data's cross-products, so its rows stand in for the
    complete samples. Rows with gaps join them as they are.
    """
    prepared = summary.prepare(problem, subset)
    factor = summary.moments.product.factor()
    rows, rank, p = factor.rows, len(factor.rows), prepared.p
    rows *= prepared.factor
    with_gaps = summary.incomplete.n_gappy > 0 and problem.config.model.skips_gaps
    if with_gaps:
        rows = np.vstack([rows, prepared.rows(*summary.other_rows())])
    model = problem.method.fit(rows[:, :p], rows[:, p:], problem.method.goal(prepared))
    model = model.above_noise(prepared.noise)
    is_guess = with_gaps and not summary.holds_all_gaps
    fit = Fit("covariance", prepared, model, is_initial_guess=is_guess)
    if for_limits:
        if problem.watch_in_fit(subset):  # saved moments hold no runs, and may cover all rows
            fit = replace(fit, runs=summary.runs or RunSearch())
        residuals = project(rows[:, :p], model).residuals(model)
        squares = (
            np.dot(residuals.T, residuals) if len(rows) > p else np.dot(residuals, residuals.T)
        )
        fourth = float(np.vdot(squares, squares))
        q_moments = QMoments.if_normal(squares.trace(), fourth, prepared.counts.n_samples, p)
        kept = CompressedRows(rows, pivots=factor.pivots)
        is_kept = problem.keeps_rows(subset) and not with_gaps
        fit = replace(
            fit, q_moments=q_moments, rows=kept if is_kept else None, sample=summary.sample
        )
    return fit, rank


def _tolerates(
    problem: Problem, subset: Subset, summary: RowSummary, rows: int | None, fit: Fit | None = None
) -> bool:
    """Whether the model stays put when the moments move by the error of float32 products."""
    moments = summary.moments
    moved = replace(summary, moments=replace(moments, product=moments.product.disturbed(rows)))
    if not np.isfinite(moved.moments.product.matrix).all():
        return False
    fit = fit or _solve(problem, subset, summary)[0]
    distance = fit.components.distance(_solve(problem, subset, moved)[0].components)
    log.debug("float32 products would move the model by at most about %.1g.", distance)
    return distance < SINGLE_TOLERANCE


def _allows_single(problem: Problem, subset: Subset, summary: RowSummary) -> bool:
    """Whether float32 products are accurate enough, judged on the summary of the first blocks."""
    try:
        return _tolerates(
            problem.with_model(missing="drop"), subset, summary, summary.moments.count
        )
    except InputError:  # the first blocks alone may be empty or constant
        return False

"""The gram solver's route for wide data without gaps: read once or twice, and ask many questions.

1. Panels of rows give the Gram matrix, and so X rotated (`panels.py`). The steps learn on the way.
2. The model and all its folds are fitted to that in memory (`rotated.py`).
3. One more read projects their vectors back onto the features (`way_back.py`).

Data that proves to have gaps, or to be badly conditioned, is left to another solver.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from latent_stream.engine.in_threads import in_threads
from latent_stream.engine.reduction import ROWS, Passes, PassOptions, Reduction, together
from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.row_factor import RowGram
from latent_stream.preprocessing.steps import Side, steps_of
from latent_stream.solvers.base import Collect, Needs, Solver
from latent_stream.solvers.gram.last_pass import column_statistics
from latent_stream.solvers.gram.panel_needs import PanelShape
from latent_stream.solvers.gram.panels import SideRows, panel_grams
from latent_stream.solvers.gram.rotated import Rotated, deferred_steps
from latent_stream.solvers.gram.rounding_check import checked_fit
from latent_stream.solvers.gram.scaled_folds import ScaledFolds
from latent_stream.solvers.gram.way_back import WayBack
from latent_stream.solvers.problem import Batch, Fit, Problem, Subset, Unsuitable
from latent_stream.solvers.row_sample import RowSampler
from latent_stream.solvers.shape import Shape
from latent_stream.solvers.step_fitting import learn_steps
from latent_stream.terminal import get_logger

log = get_logger(__name__)


class PanelSolver(Solver):
    """Its `basis` is the number of rows in a panel, if they are float32 and no column is masked."""

    name = "gram"
    route = "gram"
    holds_gaps = False

    def basis_sizes(self, shape: Shape) -> Sequence[int]:
        return PanelShape(shape).panel_sizes()

    def needs(self, shape: Shape, batch: int, basis: int) -> Needs:
        return PanelShape(shape).needs(batch, basis)

    def sampler(self, shape: Shape, basis: int) -> RowSampler | None:
        return shape.sampler_beside_dual_rows

    def fit(self, problem: Problem, held_out: int | None = None) -> Passes[Fit]:
        assert held_out is None, "`resample` fits the folds"
        return self.solve(problem, Subset(problem.inputs.steps))

    def solve(self, problem: Problem, subset: Subset) -> Passes[Fit]:
        """The subset's steps need not have learned yet."""
        inputs = replace(problem.inputs, steps=subset.steps)
        return (yield from (yield from _solve(replace(problem, inputs=inputs))).main())

    def resample(
        self, problem: Problem, batches: Sequence[range], collect: Collect, main: Fit | None = None
    ) -> Passes[Fit]:
        """The first batch of folds shares the last read with the model of all samples.

        Folds with scales of their own come after that model.
        """
        back = yield from _solve(problem)
        if PanelShape(problem.shape).scales_folds:
            main = main or (yield from back.main())
            scaled = ScaledFolds(problem, back.rotated.original, back.sides["x"], main)
            del back
            for folds in batches:
                yield from collect((yield from scaled.batch(folds)))
            return main
        rotated = Rotated(back.rotated.original.as_many_as(back.fit), back.rotated.factors)
        at_once = PanelShape(problem.shape).fits_at_once(problem.plan.basis)
        for folds in batches:
            calls = [partial(rotated.validated, k, len(back.fit.components)) for k in folds]
            fits, errors = zip(*(yield from in_threads("folds", calls, at_once)), strict=True)
            if main:
                products = yield from back.fold_products(fits)
            else:
                both: list[Passes[Any]] = [back.main(), back.fold_products(fits)]
                main, products = yield from together(both)
            assert main is not None
            models = {k: back.fold(fits[i], products[i], main) for i, k in enumerate(folds)}
            del products
            known = {k: own for k, own in zip(folds, errors, strict=True) if own is not None}
            yield from collect(Batch(main, models, known))
        assert main is not None
        return main


def _solve(problem: Problem) -> Passes[WayBack]:
    """The model of the rotated data, from the lowest precision that is accurate enough for it."""
    shape, plan, matrix = PanelShape(problem.shape), problem.plan, problem.inputs.matrix
    learning = _Learning(learn_steps(problem))
    if not (shape.learns_on_the_way and learning.can_ride):
        yield from learning.finish()
    subset = learning.subset or Subset(problem.inputs.steps)
    prepared = (yield from column_statistics(problem, subset)) if shape.is_scaled else None
    sides = {side: _side_rows(problem, subset, prepared, side) for side in shape.sides}
    if "y" not in sides and not problem.config.model.classifies:  # classes are held as numbers
        matrix = replace(matrix, y=tuple(field.loaded() for field in matrix.y))
    # The steps of folds must still be unfitted, Y's too, since each fold learns its own.
    steps = problem.inputs.steps if problem.shape.folds else subset.steps
    to_rotate = replace(problem, inputs=replace(problem.inputs, matrix=matrix, steps=steps))
    grid, panel_bytes = plan.layout.read_plans[ROWS].grid, shape.panel_bytes(plan.basis)
    for dtype in (np.float32, np.float64) if shape.tries_float32 else (np.float64,):
        grams: dict[Side, RowGram] = {}
        for side, rows in sides.items():
            (grams[side],), ridden = yield from panel_grams(
                rows, matrix.samples, grid, panel_bytes, dtype, learning.waiting
            )
            subset = yield from learning.finish(ridden)
            del ridden
        if found := (yield from checked_fit(to_rotate, grams, shape.fits_at_once(plan.basis))):
            problem.check_count(len(found[1].components))
            return WayBack(problem, subset, prepared, sides, *found)
        log.info("The Gram matrix is not accurate enough in %s.", np.dtype(dtype))
    raise Unsuitable("The data is badly conditioned")


class _Learning:
    """The learning of the steps, held at its first pass so that this can ride on another."""

    def __init__(self, passes: Passes[Subset]) -> None:
        self._passes = passes
        self.waiting: Reduction[Any] | None = None
        self.subset: Subset | None = None
        self._advance(None)

    def _advance(self, summary: Any) -> None:
        try:
            self.waiting = self._passes.send(summary)
        except StopIteration as learned:
            self.waiting, self.subset = None, learned.value

    @property
    def can_ride(self) -> bool:
        return self.waiting is not None and self.waiting.options == PassOptions()

    def finish(self, ridden: Any = None) -> Passes[Subset]:
        """Run the passes that are left. `ridden` is the waiting one's summary, if it has ridden."""
        if ridden is not None:
            self._advance(ridden)
        while self.waiting is not None:
            self._advance((yield self.waiting))
        assert self.subset is not None
        return self.subset


def _side_rows(problem: Problem, subset: Subset, prepared: Prepared | None, side: Side) -> SideRows:
    inputs = problem.inputs
    steps = steps_of(subset.steps, side)
    steps = steps[: len(steps) - len(deferred_steps(steps, side))]
    if prepared:
        return SideRows(side, steps, getattr(prepared, side).factor)
    area, width = (
        (inputs.area, problem.shape.p) if side == "x" else (inputs.y_area, problem.shape.m)
    )
    return SideRows(side, steps, np.ones(width) if area is None else area)

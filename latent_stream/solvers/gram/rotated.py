"""A fit to X rotated onto about n columns, which is small enough to stay in memory.

A rotation changes neither scores nor predictions, and it commutes with all that is done down the
samples: centring, weights, baselines and the choice of a fold. So the ordinary steps run on the
rotated problem, as often as there are folds, and only the models' vectors are projected back.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np

from latent_stream.driving import drive
from latent_stream.engine.reduction import Passes, Reduction, single
from latent_stream.errors import InputError
from latent_stream.inputs.gaps import Counts
from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.components import Components
from latent_stream.linalg.prediction_errors import Errors
from latent_stream.linalg.row_factor import RowFactor
from latent_stream.linalg.scaling import ColumnStats, column_squares
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.data_matrix import Block, InfinityFound, tile_rows
from latent_stream.matrix.field import Field
from latent_stream.preprocessing.steps import Baseline, Side, Step, steps_of
from latent_stream.solvers.held_out import FoldErrors
from latent_stream.solvers.problem import Fit, Problem, Subset, Unsuitable, weights_of
from latent_stream.solvers.row_sample import DualRows
from latent_stream.solvers.step_fitting import learn_steps

T = TypeVar("T")


def deferred_steps(steps: tuple[Step, ...], side: Side) -> tuple[Step, ...]:
    """The baselines that end a side's steps, and so can wait until it is rotated.

    One that learns from all months cannot, since only the chosen months are rotated.
    """

    def can_wait(step: Step) -> bool:
        return isinstance(step, Baseline) and not step.of_all_months

    return tuple(takewhile(can_wait, reversed(steps_of(steps, side))))[::-1]


@dataclass(frozen=True)
class Rotated:
    """A problem, with factors in the place of X and perhaps of Y."""

    original: Problem
    factors: Mapping[Side, RowFactor]
    """Of each side after all but its `deferred_steps`, and after scaling."""

    @cached_property
    def problem(self) -> Problem:
        inputs, config = self.original.inputs, self.original.config
        matrix = replace(inputs.matrix, all_months=None)
        column = "_".join(matrix.samples) + "_"  # unlike any sample dimension's name
        steps = tuple(step for step in inputs.steps if step.side not in self.factors)
        for side, factor in self.factors.items():
            values = factor.values.reshape(*matrix.samples.values(), -1)
            field = Field.of(side, values, (*matrix.samples, column), matrix.samples)
            columns = Columns({side: Coordinates(field.features, {})})
            if side == "x":
                matrix = replace(matrix, x=(field,))
                inputs = replace(inputs, features=columns, area=None)
            else:
                matrix = replace(matrix, y=(field,))
                inputs = replace(inputs, responses=columns, y_area=None)
            steps += tuple(replace(s, learned=None) for s in deferred_steps(inputs.steps, side))
            unscaled = getattr(config, side).model_copy(update={"scale": "none"})
            config = config.model_copy(update={side: unscaled})
        return Problem(replace(inputs, matrix=matrix, steps=steps), config, self.original.plan)

    def run(self, computation: Passes[T]) -> T:
        """Run passes over the rotated problem, which is a single block."""
        matrix = self.problem.inputs.matrix
        block = Block(matrix, {})

        def summarise(reduction: Reduction[Any]) -> Any:
            return reduction.add(reduction.start(matrix), block)

        return drive(computation, summarise)

    def fit(self, held_out: int | None = None) -> Fit:
        """The model of all samples or of all but one fold, with its rows."""
        problem = self.problem
        try:
            subset = self.run(learn_steps(problem, held_out))
            x, y, numbers, weights = self._training_rows(subset)
        except InfinityFound as found:  # It is in Y, whose columns are numbered after those of X.
            row, column = found.args
            raise InfinityFound(row, column - problem.shape.p + self.original.shape.p) from None
        counts = Counts(len(x), float(weights.sum()))
        mean = weights @ x / counts.weight
        x -= mean
        roots = np.sqrt(weights / weights.mean())[:, None]
        if is_weighted := bool((roots != 1).any()):
            x *= roots
        ones = np.ones(len(mean), np.int64)
        squares = column_squares(x) * weights.mean()
        stats = ColumnStats(ones * len(x), ones * counts.weight, mean, squares)
        for start in range(0, y.shape[1], step := tile_rows(len(y))):  # each takes a few copies
            stats = stats.beside(ColumnStats.of(y[:, start : start + step], weights))
        try:
            prepared = Prepared.of(problem.inputs, problem.config, subset.steps, stats, counts)
        except InputError:  # A huge constant feature can make every rotated column look constant.
            raise Unsuitable("The rotated data leaves nothing to fit") from None
        y = prepared.rows(y, weights, slice(prepared.p, None))
        model = problem.method.fit(x, y, problem.method.goal(prepared))
        if is_weighted:
            x /= roots
            y /= roots
        return Fit("gram", prepared, model, rows=DualRows(x, y, numbers, weights))

    def _training_rows(self, subset: Subset) -> tuple[np.ndarray, ...]:
        """Preprocessed X and Y of the rows that train, with their numbers and their weights."""
        matrix, settings = self.problem.inputs.matrix, self.problem.config.model
        block = Block(matrix, {})
        x, y = (np.empty((len(block.rows), d)) for d in (matrix.n_features, matrix.n_responses))
        numbers, weights, end = [], [], 0
        for whole in subset.tiles(block):
            tile = whole.part(~np.isnan(whole.x[:, -1]))  # a row of the factor is whole or empty
            at = slice(end, end + len(tile.x))
            x[at], y[at], end = tile.x, tile.y, at.stop
            numbers.append(block.rows[tile.at])
            weights.append(weights_of(tile))
        if end < 2:  # The next solver counts the reasons, and refuses the data.
            raise Unsuitable("Too few samples are usable")
        rows = x[:end], y[:end], np.concatenate(numbers), np.concatenate(weights)
        gaps = np.isnan(rows[1])
        is_gappy = (gaps & ~gaps.all(0)).any(1)
        if is_gappy.any() and not settings.skips_gaps:
            raise Unsuitable("Y has gaps")
        return rows

    def validated(self, fold: int, count: int, fit: Fit | None = None) -> tuple[Fit, Errors | None]:
        """The model that leaves out a fold, and its errors there if those are errors in Y.

        `fit` is that model, if it is known already.
        """
        fit = replace(fit or self.fit(fold), rows=None)
        if not self.problem.shape.validates_responses:
            return fit, None
        return fit, self.run(single(FoldErrors.of(self.problem, fit, fold, count)))

    def duals(self, model: Components) -> dict[Side, np.ndarray]:
        """For each rotated side, the duals of a model's `vectors`."""
        vectors = dict(zip(("x", "y"), model.vectors(), strict=True))
        return {side: factor.duals(vectors[side]) for side, factor in self.factors.items()}


def with_projected(model: Components, projected: Mapping[Side, np.ndarray]) -> Components:
    """A rotated model with these in the place of its `vectors` over X, and perhaps over Y."""
    x, y = model.vectors()
    return model.with_vectors(projected.get("x", x), projected.get("y", y), has_gaps=False)

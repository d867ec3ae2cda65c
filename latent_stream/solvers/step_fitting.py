"""Fitting the preprocessing steps that learn from the training data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from latent_stream.engine.reduction import Passes, PassOptions, Reduction, together
from latent_stream.inputs.buffers import fold_groups, trains
from latent_stream.matrix.data_matrix import Block, DataMatrix, Tile
from latent_stream.preprocessing.fill import Fill
from latent_stream.preprocessing.steps import Baseline, Side, Step, before_baselines
from latent_stream.solvers.filling.learning import learn_fill
from latent_stream.solvers.problem import REST, Problem, Subset, span_of, weights_of
from latent_stream.solvers.shape import Shape
from latent_stream.solvers.shared_by_folds import SharedByFolds


def learn_steps(problem: Problem, held_out: int | None = None) -> Passes[Subset]:
    """Fit the steps to the samples outside the fold `held_out`.

    A step that learns takes one pass over what the steps before it give, and a fill several.
    Consecutive baselines share a pass, and so do X's and Y's steps.
    """
    steps, class_factors = problem.inputs.steps, problem.class_factors(held_out)
    while True:
        fitted, runs = _next_to_learn(steps, problem.shape)
        subset = Subset(fitted, held_out, class_factors)
        if not runs:
            return subset
        required = (yield ObservedColumns(subset)) if problem.config.model.drops_gaps else None
        learning = [_learn(problem, subset, run, required) for run in runs]
        learned = {step.name: step for run in (yield from together(learning)) for step in run}
        steps = tuple(learned.get(step.name, step) for step in steps)


def _learn(
    problem: Problem, subset: Subset, run: tuple[Step, ...], required: np.ndarray | None
) -> Passes[list[Step]]:
    """The first of a run of steps fitted, and as many of the others as its pass can serve."""
    if isinstance(step := run[0], Fill):
        return [(yield from learn_fill(subset, step, problem.shape.n))]
    if step.of_all_months:  # a fill knows only the chosen months
        subset = replace(subset, steps=tuple(own for own in subset.steps if not own.fills_gaps))
    by_model = bool(problem.inputs.folds and problem.inputs.folds.barred)
    request = StepSums(_needed_by(step, subset), run, required, by_model)
    return request.learned((yield request))


def _next_to_learn(
    steps: Sequence[Step], shape: Shape
) -> tuple[tuple[Step, ...], list[tuple[Step, ...]]]:
    """The steps that can be applied already, and each side's first run that has yet to learn."""
    fitted: list[Step] = []
    waiting: set[Side] = set()
    for step in steps:
        if step.n_sums and step.learned is None:
            waiting.add(step.side)
        elif step.side not in waiting:
            fitted.append(step)
    return tuple(fitted), [runs[0] for runs in shape.learning_runs(steps) if runs]


def _needed_by(step: Step, subset: Subset) -> Subset:
    """The subset without the other side's final baselines.

    The other side only decides which rows train, through its gaps, and baselines make no gaps.
    """
    return replace(subset, steps=before_baselines(subset.steps, "y" if step.side == "x" else "x"))


@dataclass(frozen=True)
class ObservedColumns(Reduction[np.ndarray]):
    """Which columns of [X Y] hold any value. The others are masked, and their NaN are no gaps."""

    subset: Subset
    label = "mask"

    def start(self, matrix: DataMatrix) -> np.ndarray:
        return np.zeros(matrix.width, bool)

    def add(self, summary: np.ndarray, block: Block) -> np.ndarray:
        for tile in self.subset.tiles(block):
            summary |= ~np.concatenate([np.isnan(tile.x).all(0), np.isnan(tile.y).all(0)])
        return summary

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return first | second


@dataclass(frozen=True)
class StepSums(SharedByFolds[np.ndarray]):
    """The two arguments of `Step.learn` for a run of steps, stacked: (2, n_sums, columns).

    All the sums are taken of the values before the first step. The columns are those of the steps'
    side, followed by the terms of each baseline but the last.
    """

    subset: Subset
    steps: tuple[Step, ...]
    required: np.ndarray | None
    """Over the columns of [X Y]. If given, rows that lack one of these columns do not count."""
    by_model: bool = False
    """Whether a fold's sums are of the rows that train its model, and the first sums of all rows.
    That is for folds that bar more than their own rows."""
    folds: range = range(0)
    """Each of these folds gets `n_sums` sums of its own, after those of all the other rows."""
    label = "preprocessing"

    @property
    def options(self) -> PassOptions:
        return PassOptions(of_all_months=self.steps[0].of_all_months)

    @property
    def n_sums(self) -> int:
        return sum(step.n_sums for step in self.steps)

    @property
    def _carried(self) -> list[Baseline]:
        """The baselines whose terms the pass sums, for the sake of the steps after them."""
        return [step for step in self.steps[:-1] if isinstance(step, Baseline)]

    def learned(self, summary: np.ndarray) -> list[Step]:
        """The fitted steps, up to the first one that needs a pass of its own.

        A later step learns from X − TC, with T the terms and C the parameters of the baselines
        before it. Its sums of that are DX − (DT)C, where D is its design. This holds only for
        columns that have a value in every row and a parameter for every term.
        """
        width = summary.shape[2] - sum(step.n_terms for step in self._carried)
        ends = np.cumsum([step.n_sums for step in self.steps])
        fitted: list[Step] = []
        for step, own in zip(self.steps, np.split(summary, ends[:-1], axis=1), strict=True):
            (weights, sums), (of_rows, of_terms) = np.split(own, [width], axis=2)
            if fitted:
                parameters, seen = np.vstack([s.parameters for s in fitted]), weights.any(0)
                is_whole = (weights == of_rows[:, :1]).all(0) & ~np.isnan(parameters).any(0)
                if (seen & ~is_whole).any():
                    break
                sums = sums - of_terms[:, : len(parameters)] @ np.where(seen, parameters, 0)
            fitted.append(step.learn(weights, sums))
        return fitted

    def start(self, matrix: DataMatrix) -> np.ndarray:
        width = matrix.n_features if self.steps[0].side == "x" else matrix.n_responses
        width += sum(step.n_terms for step in self._carried)
        return np.zeros((2, self.n_sums * (len(self.folds) + 1), width))

    def add(self, summary: np.ndarray, block: Block) -> np.ndarray:
        for tile in replace(self.subset, needs_y=self.steps[0].needs_y).tiles(block):
            # With a mask, one vector stands for the gaps of every row.
            x_gaps, y_gaps = (
                (np.isnan(tile.x), np.isnan(tile.y)) if tile.mask is None else tile.split_mask()
            )
            values, gaps = (tile.x, x_gaps) if self.steps[0].side == "x" else (tile.y, y_gaps)
            if terms := [step.terms(tile.extras) for step in self._carried]:
                values = np.hstack([values, *terms])
                none = np.zeros((*gaps.shape[:-1], values.shape[1] - gaps.shape[-1]), bool)
                gaps = np.concatenate([gaps, none], axis=-1)
            used, design = self._design(tile, weights_of(tile) * self._trains(x_gaps, y_gaps))
            if tile.mask is None:
                weights = design @ (~gaps).astype(float)
                sums = design @ np.where(gaps, 0, values).astype(np.float64, copy=False)
            else:
                weights = np.outer(design.sum(1), ~gaps)
                sums = design @ values.astype(np.float64, copy=False)
                sums[:, gaps] = 0
            summary[0, used] += weights
            summary[1, used] += sums
        return summary

    def _trains(self, x_gaps: np.ndarray, y_gaps: np.ndarray) -> np.ndarray:
        """Which rows count: those with a value in both X and any Y, and every required one."""
        trains = ~x_gaps.all(-1)
        if not self.steps[0].needs_y:
            y_gaps = np.zeros_like(y_gaps)
        if y_gaps.shape[-1]:
            trains &= ~y_gaps.all(-1)
        if self.required is not None:
            of_x, of_y = np.split(self.required, [x_gaps.shape[-1]])
            trains &= ~((x_gaps & of_x).any(-1) | (y_gaps & of_y).any(-1))
        return np.asarray(trains)

    def _design(self, tile: Tile, weights: np.ndarray) -> tuple[np.ndarray, Any]:
        """The numbers of the sums that a tile adds to, and their sparse (sums, rows) design."""
        from scipy.sparse import csr_array

        n, rows = len(weights), np.arange(len(weights))
        designs = [step.design(tile.extras, n) for step in self.steps]
        starts = accumulate((step.n_sums for step in self.steps[:-1]), initial=0)
        slots = np.vstack([own.slots + start for own, start in zip(designs, starts, strict=True)])
        factors = np.vstack([own.factors for own in designs])
        if self.folds and self.by_model:
            models, rows = trains(tile.extras, np.array([REST, *self.folds])[:, None]).nonzero()
            slots, factors = slots[:, rows] + self.n_sums * models, factors[:, rows]
        elif self.folds:
            groups = fold_groups(tile.extras, self.folds)
            slots = slots + self.n_sums * (groups - self.folds.start + 1) * (groups != REST)
        used, positions = np.unique(slots.ravel(), return_inverse=True)
        places = positions, np.tile(rows, len(slots))
        return used, csr_array(((factors * weights[rows]).ravel(), places), (len(used), n))

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.add(first, second, out=first)

    def can_share(self, parts: list[StepSums]) -> bool:
        return all(
            Subset(part.steps).has_steps_of(Subset(self.steps))
            and part.subset.has_steps_of(self.subset)
            and part.required is None
            for part in parts
        )

    def shared(self, parts: list[StepSums]) -> Passes[list[np.ndarray]]:
        """Each model's sums are added up from those of the folds that train it."""
        held_out = [part.subset.held_out for part in parts]
        folds = span_of(held_out)
        sums = yield replace(self, subset=Subset(self.subset.steps), folds=folds)
        if self.by_model:
            each = sums.reshape(2, len(folds) + 1, self.n_sums, -1)
            return [each[:, 0 if own is None else 1 + own - folds.start] for own in held_out]
        included = np.array([[group != own for group in (REST, *folds)] for own in held_out], float)
        totals = included @ sums.reshape(2, len(folds) + 1, -1)
        return list(totals.reshape(2, len(parts), self.n_sums, -1).swapaxes(0, 1))

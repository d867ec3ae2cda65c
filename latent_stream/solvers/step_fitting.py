"""Fitting the preprocessing steps that learn from the training data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latent_stream.engine.reduction import Passes, PassOptions, Reduction, together
from latent_stream.matrix.data_matrix import Block, DataMatrix, Tile
from latent_stream.preprocessing.fill import Fill
from latent_stream.preprocessing.steps import Side, Step, before_baselines
from latent_stream.solvers.filling.learning import learn_fill
from latent_stream.solvers.problem import REST, Problem, Subset, fold_groups, span_of, weights_of
from latent_stream.solvers.shared_by_folds import SharedByFolds


def learn_steps(problem: Problem, held_out: int | None = None) -> Passes[Subset]:
    """Fit the steps to the samples outside the fold `held_out`.

    A step that learns takes one pass over what the steps before it give, and a fill several. X's
    and Y's steps share those passes: each fits the next step that learns on both sides.
    """
    steps, class_factors = problem.inputs.steps, problem.class_factors(held_out)
    while True:
        fitted, unfitted = _next_to_learn(steps)
        subset = Subset(fitted, held_out, class_factors)
        if not unfitted:
            return subset
        required = (yield ObservedColumns(subset)) if problem.config.model.drops_gaps else None
        learning = [_learn(problem, subset, step, required) for step in unfitted]
        learned = {step.name: step for step in (yield from together(learning))}
        steps = tuple(learned.get(step.name, step) for step in steps)


def _learn(
    problem: Problem, subset: Subset, step: Step, required: np.ndarray | None
) -> Passes[Step]:
    if isinstance(step, Fill):
        return (yield from learn_fill(subset, step, problem.shape.n))
    if step.of_all_months:  # a fill knows only the chosen months
        subset = replace(subset, steps=tuple(own for own in subset.steps if not own.fills_gaps))
    return step.learn(*(yield StepSums(_needed_by(step, subset), step, required)))


def _next_to_learn(steps: Sequence[Step]) -> tuple[tuple[Step, ...], list[Step]]:
    """The steps that can be applied already, and each side's first step that has yet to learn."""
    fitted: list[Step] = []
    unfitted: dict[Side, Step] = {}
    for step in steps:
        if step.n_sums and step.learned is None:
            unfitted.setdefault(step.side, step)
        elif step.side not in unfitted:
            fitted.append(step)
    return tuple(fitted), list(unfitted.values())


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
    """The two arguments of `Step.learn`, stacked: (2, n_sums, the columns of the step's side)."""

    subset: Subset
    step: Step
    required: np.ndarray | None
    """Over the columns of [X Y]. If given, rows that lack one of these columns do not count."""
    folds: range = range(0)
    """Each of these folds gets `n_sums` sums of its own, after those of all the other rows."""
    label = "preprocessing"

    @property
    def options(self) -> PassOptions:
        return PassOptions(of_all_months=self.step.of_all_months)

    def start(self, matrix: DataMatrix) -> np.ndarray:
        width = matrix.n_features if self.step.side == "x" else matrix.n_responses
        return np.zeros((2, self.step.n_sums * (len(self.folds) + 1), width))

    def add(self, summary: np.ndarray, block: Block) -> np.ndarray:
        for tile in self.subset.tiles(block):
            # With a mask, one vector stands for the gaps of every row.
            x_gaps, y_gaps = (
                (np.isnan(tile.x), np.isnan(tile.y)) if tile.mask is None else tile.split_mask()
            )
            values, gaps = (tile.x, x_gaps) if self.step.side == "x" else (tile.y, y_gaps)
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
        if y_gaps.shape[-1]:
            trains &= ~y_gaps.all(-1)
        if self.required is not None:
            of_x, of_y = np.split(self.required, [x_gaps.shape[-1]])
            trains &= ~((x_gaps & of_x).any(-1) | (y_gaps & of_y).any(-1))
        return np.asarray(trains)

    def _design(self, tile: Tile, weights: np.ndarray) -> tuple[np.ndarray, Any]:
        """The numbers of the sums that a tile adds to, and their sparse (sums, rows) design."""
        from scipy.sparse import csr_array

        n = len(weights)
        slots, factors = self.step.design(tile.extras, n)
        if self.folds:
            groups = fold_groups(tile.extras, self.folds)
            slots = slots + self.step.n_sums * (groups - self.folds.start + 1) * (groups != REST)
        used, positions = np.unique(slots.ravel(), return_inverse=True)
        places = positions, np.tile(np.arange(n), len(slots))
        return used, csr_array(((factors * weights).ravel(), places), (len(used), n))

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.add(first, second, out=first)

    def can_share(self, parts: list[StepSums]) -> bool:
        return all(
            part.step is self.step
            and part.subset.has_steps_of(self.subset)
            and part.required is None
            for part in parts
        )

    def shared(self, parts: list[StepSums]) -> Passes[list[np.ndarray]]:
        """Each model's sums are added up from those of the folds that train it."""
        held_out = [part.subset.held_out for part in parts]
        folds = span_of(held_out)
        sums = yield replace(self, subset=Subset(self.subset.steps), folds=folds)
        included = np.array([[group != own for group in (REST, *folds)] for own in held_out], float)
        totals = included @ sums.reshape(2, len(folds) + 1, -1)
        return list(totals.reshape(2, len(parts), self.step.n_sums, -1).swapaxes(0, 1))

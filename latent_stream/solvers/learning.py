"""Fitting the preprocessing steps that learn from the training data."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latent_stream.data.steps import Step
from latent_stream.data.table import Block, Table
from latent_stream.engine.reduction import Passes, Reduction
from latent_stream.solvers.training import Problem, Subset, weights_of


def learn_steps(problem: Problem, held_out: int | None = None) -> Passes[Subset]:
    """One pass for each step that learns, each on what the steps before it give."""
    subset = Subset((), held_out)
    for step in problem.inputs.steps:
        if step.n_sums:
            drop = problem.config.model.missing == "drop"
            required = (yield Observed(subset)) if drop else None
            step = step.learn(*(yield StepSums(subset, step, required)))
        subset = Subset((*subset.steps, step), held_out)
    return subset


@dataclass(frozen=True)
class Observed(Reduction[np.ndarray]):
    """Which columns of [X Y] hold any value."""

    subset: Subset
    label = "mask"

    def start(self, table: Table) -> np.ndarray:
        return np.zeros(table.width, bool)

    def add(self, summary: np.ndarray, block: Block) -> np.ndarray:
        for tile in self.subset.tiles(block):
            summary |= ~np.concatenate([np.isnan(tile.x).all(0), np.isnan(tile.y).all(0)])
        return summary

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return first | second


@dataclass(frozen=True)
class StepSums(Reduction[np.ndarray]):
    """(2, k, p): a step's design times the weights of the observed cells, and times the values."""

    subset: Subset
    step: Step
    required: np.ndarray | None
    """Rows that lack one of these columns do not count."""
    label = "preprocessing"

    @property
    def cumulative(self) -> bool:
        return not any(step.n_sums for step in self.subset.steps)

    def start(self, table: Table) -> np.ndarray:
        return np.zeros((2, self.step.n_sums, table.n_features))

    def add(self, summary: np.ndarray, block: Block) -> np.ndarray:
        from scipy.sparse import csr_array

        for tile in self.subset.tiles(block):
            x, weights, n = tile.x, weights_of(tile), len(tile.x)
            gaps = np.isnan(x) if tile.mask is None else tile.mask
            if gaps.ndim == 2:
                x = np.where(gaps, 0, x)
            if self.required is not None:
                of_x, of_y = np.split(self.required, [x.shape[1]])
                weights = weights * ~((gaps & of_x).any(-1) | (np.isnan(tile.y) & of_y).any(1))
            design = self.step.design(tile.extras, n)
            used, slots = np.unique(np.concatenate(design.slots), return_inverse=True)
            entries = np.concatenate([factors * weights for factors in design.factors])
            matrix = csr_array(
                (entries, (slots, np.tile(np.arange(n), len(design.slots)))), (len(used), n)
            )
            mix = matrix.toarray() if len(used) <= 32 else matrix
            sums = mix @ x.astype(np.float64, copy=False)
            if gaps.ndim == 2:
                summary[0, used] += mix @ (~gaps).astype(float)
            else:
                summary[0, used] += np.outer(mix.sum(1), ~gaps)
                sums[:, gaps] = 0
            summary[1, used] += sums
        return summary

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.add(first, second, out=first)

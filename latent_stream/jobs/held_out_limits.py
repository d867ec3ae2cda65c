"""The T² and Q that new samples can be expected to have, from what a fit still holds in memory.

There are three sources, from the best:

1. All training rows, as they are or in the gram solver's dual form. They are cross-validated.
2. A sample of the rows, with the solver's compressed rows. Runs of the sample are taken out of the
   model, which shows by how much the training values of all rows must be inflated.
3. The training values alone, inflated as the residuals of a linear regression would be.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

import numpy as np

from latent_stream.jobs.held_out_classes import HeldOutClasses
from latent_stream.jobs.held_out_responses import HeldOutResponses
from latent_stream.linalg.components import Components
from latent_stream.linalg.decompositions import Goal
from latent_stream.linalg.episode_rule import WINDOW
from latent_stream.linalg.held_out import (
    ENOUGH_HELD_OUT,
    N_FOLDS,
    CompressedRows,
    SampleOrder,
    Side,
    cross_validate,
    distances,
    inflation,
)
from latent_stream.linalg.limits import as_if_complete, residual_inflation
from latent_stream.linalg.scaling import scale_power
from latent_stream.matrix.data_matrix import WEIGHT, Block, Tile
from latent_stream.model.fitted import Model
from latent_stream.model.new_data import calendar_of
from latent_stream.preprocessing import steps
from latent_stream.solvers.held_out import scorable
from latent_stream.solvers.problem import Fit, Problem, weights_of
from latent_stream.solvers.row_sample import DualRows, NarrowedRows, RowSample, is_scattered

_FREE_FLOPS, _SHARE_OF_FIT = 2e10, 0.5
"""Refits may take a third of a second, plus this many operations for each that the cross-products
of the data take, which is about a quarter of their time. One refit is always made."""
_FREE_CELLS = 2 * 10**7
"""Preparing a fold's rows takes time too. Past two refits, they may have this many cells in all."""
_ROUGH_ANGLE = 1e-3
"""A refit's vectors need be no better, since the fold itself turns them much further."""
_FEWEST_ROWS = 4
"""With fewer training samples, a fold would leave too few to estimate a variance from."""
_ROWS_AT_ONCE = 512
"""The sample is scored in parts of this size, so that no second copy of it is held."""


@dataclass(frozen=True)
class HeldOut:
    """Estimates the held-out T² and Q of a model's training samples."""

    problem: Problem
    fit: Fit
    model: Model
    sample: RowSample
    classes: HeldOutClasses | None = None
    """For a classifier, what collects the held-out samples of each refit."""
    responses: HeldOutResponses | None = None
    """For a regression, what collects their errors in Y."""
    _validated: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """The `series` of all rows, once `values` has cross-validated them."""

    @property
    def narrow(self) -> NarrowedRows | None:
        """What stands in for `sample` where the data is too wide for whole rows."""
        return self.fit.rows if isinstance(self.fit.rows, NarrowedRows) else None

    def values(self, trained: np.ndarray) -> np.ndarray:
        """T² and Q (2, k) of typical new samples that are complete.

        `trained` (3, j) has T², Q and the number of gaps of training samples spread over the data.
        """
        model, rows, dual = self.model, self._rows, self.fit.rows
        n, scale = model.n_samples, self._scale_inflation
        if n >= _FEWEST_ROWS and len(rows.x) == n and not self.narrow:
            x, y = np.hsplit(self._prepared(rows), [self.problem.shape.p])
            if rows.filled is not None:  # the fill has seen every row, so each fold fills anew
                x[rows.filled] = np.nan
            return self._cross_validated(
                DualRows(x, y, self._numbers, weights_of(rows)), as_is=True
            )
        if n >= _FEWEST_ROWS and isinstance(dual, DualRows):
            return self._unfilled(self._cross_validated(dual, as_is=False), trained) * scale
        learned = self._n_baseline_terms
        factor = self._inflation() * scale * (n + learned) / max(n - learned, 1)
        return self._as_if_complete(trained[:2], trained[2]) * factor

    def series(self, first_row: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The numbers (k,) of sampled rows that lie close together, and their T² and Q (2, k).

        They are held-out values if `values` has cross-validated all rows, and else training ones.
        """
        if self._validated:
            return self._validated[-1]
        model, numbers = self.model, self._numbers
        if self.narrow:
            return numbers, self._distances_narrowed(self.narrow)
        is_close = np.diff(numbers) <= WINDOW
        has_neighbour = np.r_[is_close, False] | np.r_[False, is_close]
        at = np.flatnonzero(has_neighbour[: len(numbers)] & (numbers >= first_row))
        values = np.zeros((2, len(at)))
        for start in range(0, len(at), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            rows = model.x.prepare(self._rows.x[at[part]])
            values[:, part] = distances(model.components, model.n_samples, rows)
        return numbers[at], values

    def trained_values(self, first_row: int = 0) -> np.ndarray:
        """T², Q and the number of gaps (3, j) of the scattered rows of the sample."""
        if self.narrow:
            return self._trained_narrowed(self.narrow)
        model, rows = self.model, self.scattered(first_row)
        if not len(rows.x):
            return np.zeros((3, 0))
        x = model.x.prepare(rows.x)
        gaps = np.isnan(x) if rows.filled is None else np.isnan(x) | rows.filled
        found = distances(model.components, model.n_samples, x, rows.filled)
        return np.vstack([found, gaps.sum(1)])

    def scattered(self, first_row: int = 0) -> Tile:
        """The whole rows of the sample, from `first_row` on, that spread evenly over the data."""
        share = sampler.share if (sampler := self.problem.sampler_of_whole_rows) else 0
        return self._rows.part(is_scattered(self._numbers, share) & (self._numbers >= first_row))

    def _trained_narrowed(self, narrow: NarrowedRows) -> np.ndarray:
        """`trained_values` of the rows without filled cells, or of none if those are under half."""
        assert self.problem.plan.sampler is not None
        chosen = is_scattered(narrow.numbers, self.problem.plan.sampler.share)
        complete = chosen & ~narrow.is_filled
        if 2 * complete.sum() < chosen.sum():
            return np.zeros((3, 0))
        return np.vstack([self._distances_narrowed(narrow), np.zeros(len(chosen))])[:, complete]

    def _distances_narrowed(self, narrow: NarrowedRows) -> np.ndarray:
        t2, q = distances(self._whole, self.model.n_samples, narrow.rows[:, : narrow.p])
        return np.array([t2, (q + narrow.lost_squares()).clip(0)])

    @cached_property
    def _whole(self) -> Components:
        """The model of all samples, in the columns that the sampled rows have."""
        return self._refitted(self.narrow.compressed.rows) if self.narrow else self.model.components

    @property
    def _widths(self) -> tuple[int, int]:
        """The columns of X and of Y in the compressed rows."""
        sizes = self.narrow or self.problem.shape
        return sizes.p, sizes.m

    def _refitted(self, rows: np.ndarray) -> Components:
        """The model of some compressed rows."""
        p, m = self._widths
        return self.model.method.fit(rows[:, :p], rows[:, p : p + m], self._goal(len(rows)))

    @cached_property
    def _rows(self) -> Tile:
        """The sampled rows that trained the model, in the order of the data."""
        model, shape = self.model, self.problem.shape
        if own := self.narrow:
            return Tile(own.rows, own.rows[:, :0], own.numbers, {WEIGHT: own.weights}, None)
        rows = self.sample.joined(shape.p, shape.m)
        return rows.part(scorable(rows, model.x, model.y, drop=model.config.model.drops_gaps))

    @property
    def _numbers(self) -> np.ndarray:
        return np.asarray(self._rows.at)

    def _prepared(self, rows: Tile) -> np.ndarray:
        """[X Y] in the space of the fit, without the sample weights."""
        return (
            rows.x
            if self.narrow
            else self.fit.prepared.unweighted_rows(np.hstack([rows.x, rows.y]))
        )

    def _unfilled(self, values: np.ndarray, trained: np.ndarray) -> np.ndarray:
        """`values` of a dual form, in which filled cells cannot be told from observed ones.

        A filled cell has too small a residual. The scoring pass has measured Q on the observed
        cells, which `values` then only inflate. Without that pass, the fill's own estimate of what
        it left out is added.
        """
        prepared, model = self.fit.prepared, self.model
        if not (unfilled := prepared.unfilled_variance.sum()):
            return values
        if not trained.size:
            return values + np.array([[0], [unfilled]])
        left = prepared.x_total - model.components.explained_squares().sum()
        in_training = np.array([[len(model.components)], [left / model.n_samples]])
        factor = inflation(values.mean(1, keepdims=True), in_training)
        return self._as_if_complete(trained[:2], trained[2]) * factor

    def _as_if_complete(self, values: np.ndarray, n_gaps: np.ndarray) -> np.ndarray:
        p = int(np.count_nonzero(self.fit.prepared.factor[: self.problem.shape.p]))
        return as_if_complete(values, n_gaps, p - len(self.model.components))

    @cached_property
    def _n_baseline_terms(self) -> int:
        """The parameters of each feature's climatology and trend, less the mean in each."""
        return sum(len(step.parameters) - 1 for step in steps.final_baselines(self.model.steps))

    @property
    def _scale_inflation(self) -> float:
        """A normal value divided by a standard deviation with ν degrees of freedom follows
        Student's t, whose variance is ν/(ν − 2). Dividing by its root gives new samples ν/(ν − 1)
        times the variance of the training ones. This serves where no fold estimates the scales."""
        freedom = max(self.model.n_samples - 1 - self._n_baseline_terms, 3)
        return freedom / (freedom - 2 * scale_power(self.model.config.x.scale))

    def _goal(self, n_rows: int) -> Goal:
        count = min(len(self.model.components), n_rows)
        goal = self.model.method.goal(self.fit.prepared)
        return replace(goal, count=count, explained=None, angle=_ROUGH_ANGLE)

    def _most_fits(self, k: int, p: int, m: int) -> int:
        """How many models of k rows, p features and m responses may be fitted."""
        shape, count = self.problem.shape, len(self.model.components)
        allowed = _FREE_FLOPS + _SHARE_OF_FIT * shape.n * shape.p * min(shape.n, shape.p)
        return max(int(allowed / shape.method.flops(k, p, m, count)), 1)

    def _cross_validated(self, rows: DualRows, *, as_is: bool) -> np.ndarray:
        """From all training rows. Only with their features `as_is` can a fold scale them anew."""
        inputs, config = self.problem.inputs, self.problem.config
        extras = {name: v[rows.numbers] for name, v in Block(inputs.matrix, {}).extras.items()}

        def side(name: steps.Side, values: np.ndarray) -> Side:
            baselines = steps.final_baselines(self.model.steps, name, of_any_months=True)
            terms = tuple(step.terms(extras) for step in baselines)
            # Only the features' scales enter T² and Q directly, so Y keeps those of the whole.
            power = scale_power(config.x.scale) if as_is and name == "x" else 0
            return Side(values, terms, power, tuple(step.learns_from(extras) for step in baselines))

        noise = self.fit.prepared.noise
        least_noise = noise.min(initial=np.inf, where=noise > 0)  # holds for any rotation

        def refit(x: np.ndarray, y: np.ndarray) -> Components:
            model = self.model.method.fit_complete(x, y, self._goal(len(x) - 1))
            return model.above_noise(np.full(x.shape[1], least_noise))

        n, groups = len(rows.x), inputs.groups()
        numbers = groups.of(rows.numbers) if groups else rows.numbers
        order = SampleOrder.of(numbers, is_time_series=calendar_of(inputs.samples) is not None)
        order, on_fold = self.classes.ordered(order, rows) if self.classes else (order, None)
        most = self._most_fits(n, min(rows.x.shape), min(rows.y.shape))
        most = min(most, max(_FREE_CELLS // (n * min(rows.x.shape)), 2))
        weights = rows.weights / rows.weights.mean()
        x, y = side("x", rows.x), side("y", rows.y)
        on_fold = self.responses.collector(y, weights) if self.responses else on_fold
        stand_in = None if as_is else self.fit.stand_in
        whole = stand_in.components.first(len(self.model.components)) if stand_in else None
        values = cross_validate(x, y, weights, order, refit, most, on_fold, whole)
        self._validated.append((rows.numbers, values))
        return self._as_if_complete(values, np.isnan(rows.x).sum(1))

    def _inflation(self) -> np.ndarray:
        """(2, 1): held-out over training T² and Q, for data of which only a sample is held.

        The ratio for Q is at least 1. A last PLS component can be so unstable that each refit
        leaves less of X than the model does, and new samples are judged by the model.
        """
        n, count = self.model.n_samples, len(self.model.components)
        pairs: list[np.ndarray] = []
        for pair in self._taken_out():
            pairs.append(pair)
            if sum(pair.shape[-1] for pair in pairs) >= ENOUGH_HELD_OUT:
                break
        if pairs:
            return np.maximum(inflation(*np.concatenate(pairs, axis=-1)), [[0], [1]])
        return np.array([[(n + 1) / max(n - count - 1, 1)], [residual_inflation(count, n)]])

    def _taken_out(self) -> Iterator[np.ndarray]:
        """For one fold of the sample after another, held-out and training values (2, 2, k)."""
        compressed = self.narrow.compressed if self.narrow else self.fit.rows
        sampler, counts = self.problem.plan.sampler, self.fit.prepared.counts
        n, (p, m) = counts.n_samples, self._widths
        if not (isinstance(compressed, CompressedRows) and sampler and n >= _FEWEST_ROWS):
            return
        whole = self._whole
        folds = sampler.folds(self._numbers, max(n // N_FOLDS, 1))
        for removed, judged in islice(folds, self._most_fits(len(compressed.rows), p, m)):
            tile = self._rows.part(removed)
            rows = np.nan_to_num(self._prepared(tile), copy=False)
            rest, mean = compressed.without(rows, weights_of(tile) * n / counts.weight, n)
            if len(rest) and len(refitted := self._refitted(rest)) == len(whole):
                x = rows[judged[removed], :p]
                held_out = distances(refitted, n - len(rows), x - mean[:p])
                if self.classes:
                    self.classes.add_run(tile.part(judged[removed]), x, whole, refitted, mean)
                yield np.array([held_out, distances(whole, n, x)])

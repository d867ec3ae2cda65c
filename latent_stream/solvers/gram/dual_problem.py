"""The data in dual form: a factor of each side's Gram matrix, and the way back to its columns."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass, replace

import numpy as np

from latent_stream.engine.reduction import ROWS, Passes
from latent_stream.inputs.gaps import Counts
from latent_stream.inputs.prepared import Prepared, check_counts
from latent_stream.linalg.dual_form import DualForm
from latent_stream.linalg.scaling import ColumnStats
from latent_stream.linalg.scatter import Factor, merged
from latent_stream.matrix.data_matrix import ROW, Block
from latent_stream.preprocessing.steps import Side, steps_of
from latent_stream.solvers.filling.first_pass import added_fills, offering
from latent_stream.solvers.gram.columns import BackProjection, ColumnProducts, ColumnSummary, Slabs
from latent_stream.solvers.problem import Problem, Subset, earliest


@dataclass(frozen=True)
class _Summaries:
    """Every field's summary over the rows that train, and who was left out on the way."""

    subset: Subset
    slabs: list[Slabs]
    summaries: list[ColumnSummary]
    counts: Counts


@dataclass(frozen=True)
class DualProblem:
    """The training rows of X and of Y in dual form, and the way back to their own columns."""

    prepared: Prepared
    x: DualForm
    y: DualForm
    rows: np.ndarray
    weights: np.ndarray
    wide: tuple[list[Slabs], list[Slabs]]
    """X's and Y's fields that went into a Gram matrix."""
    is_initial_guess: bool

    def back_projected(self, vectors: np.ndarray, *, of_y: bool = False) -> Passes[np.ndarray]:
        """Vectors v over the columns of one side's dual form L, as vectors over that side's own.

        With d such that Lᵀd = v, the answer is Xᵀd, which takes a pass over the wide fields.
        """
        prepared, side = self.prepared, self.y if of_y else self.x
        mean = np.concatenate([prepared.x.mean, prepared.y.mean])
        projected = np.zeros((len(mean) - prepared.p if of_y else prepared.p, vectors.shape[1]))
        for slabs in self.wide[of_y]:
            duals = side.duals(vectors) * np.sqrt(self.weights)[:, None]
            for piece in (yield BackProjection(slabs, mean, duals)):
                values = np.nan_to_num(piece.values) * prepared.factor[piece.columns, None]
                projected[piece.columns - of_y * prepared.p] = values
        return side.finish(vectors, projected)


def dual_problem(problem: Problem, subset: Subset, *, exact: bool = False) -> Passes[DualProblem]:
    """Read the data by columns. `exact` takes a QR factor in place of the Gram matrix's."""
    found = None if exact else _filled(problem, subset)
    found = found or (yield from _summarise_all(problem, subset, exact))
    stats = _stats(problem, found.summaries)
    is_initial_guess = any(summary.n_lost for summary in found.summaries)
    with offering(None if is_initial_guess or subset.held_out is not None else found):
        prepared = Prepared.of(problem.inputs, problem.config, subset.steps, stats, found.counts)
    n_x, first = len(problem.inputs.matrix.x), found.slabs[0]
    sides = range(n_x), range(n_x, len(found.slabs))
    x_wide, y_wide = (
        [found.slabs[i] for i in fields if found.summaries[i].product] for fields in sides
    )
    x, y = (_dual_form(problem, prepared, found, fields) for fields in sides)
    return DualProblem(
        prepared, x, y, first.rows, first.weights, (x_wide, y_wide), is_initial_guess
    )


def _filled(problem: Problem, subset: Subset) -> _Summaries | None:
    """The summaries of the problem's first pass, if any, with the kept columns filled."""
    earlier = problem.first_pass
    if not isinstance(earlier, _Summaries) or subset.held_out is not None:
        return None
    if (fills := added_fills(earlier.subset, subset)) is None:
        return None
    rows, weights = earlier.slabs[0].rows, earlier.slabs[0].weights
    slabs, summaries = _slabs(problem, subset, rows, weights), copy.deepcopy(earlier.summaries)
    for own, summary in zip(slabs, summaries, strict=True):
        for fill in steps_of(fills, own.side):
            for piece in summary.kept:
                piece.values[:] = fill.apply(piece.values, {ROW: rows}, piece.columns - own.offset)
                summary.stats.append((piece.columns, ColumnStats.of(piece.values, weights)))
    has_gaps = any(np.isnan(piece.values).any() for own in summaries for piece in own.kept)
    counts = earlier.counts
    counts = counts if has_gaps else replace(counts, n_gappy=0, n_gaps=0, first_gap=None)
    return _Summaries(subset, slabs, summaries, counts)


def _summarise_all(problem: Problem, subset: Subset, exact: bool) -> Passes[_Summaries]:
    """Summarise Y and then X.

    Which rows are empty shows only once all columns are read. The pass is then repeated without
    them, since they would have entered the means.
    """
    matrix = problem.inputs.matrix
    everything = Block(matrix, {})
    weights = subset.weights(everything)
    rows, n_x = np.flatnonzero(subset.allows(everything)), len(matrix.x)
    counts = Counts(len(rows), 0.0, n_zero_weight=int((weights == 0).sum()))
    while True:
        counts = replace(counts, n_samples=len(rows), weight=float(weights[rows].sum()))
        check_counts(problem.config, counts)
        slabs = _slabs(problem, subset, rows, weights[rows])
        of_y = yield from _summarise(problem, slabs[n_x:], exact)
        if of_y and (absent := _observed(of_y) == 0).any():
            counts = replace(counts, n_without_y=counts.n_without_y + int(absent.sum()))
        else:
            summaries = (yield from _summarise(problem, slabs[:n_x], exact)) + of_y
            counts, absent = _left_out(problem, counts, summaries, rows)
            if not absent.any():
                return _Summaries(subset, slabs, summaries, counts)
            del summaries
        rows = rows[~absent]


def _slabs(problem: Problem, subset: Subset, rows: np.ndarray, weights: np.ndarray) -> list[Slabs]:
    matrix, grid = problem.inputs.matrix, problem.plan.layout.read_plans[ROWS].grid
    sides: list[tuple[Side, int]] = [("x", 0)] * len(matrix.x)
    sides += [("y", matrix.n_features)] * len(matrix.y)
    return [
        Slabs(i, rows, weights, steps_of(subset.steps, side), side, offset, grid)
        for i, (side, offset) in enumerate(sides)
    ]


def _observed(summaries: list[ColumnSummary]) -> np.ndarray:
    """For each row, how many of its cells have a value."""
    return np.sum([summary.observed for summary in summaries], axis=0)


def _left_out(
    problem: Problem, counts: Counts, summaries: list[ColumnSummary], rows: np.ndarray
) -> tuple[Counts, np.ndarray]:
    """The counts brought up to date, and the rows to leave out: empty ones first, then gappy
    ones."""
    empty = _observed(summaries[: len(problem.inputs.matrix.x)]) == 0
    if empty.any():
        return replace(counts, n_empty=counts.n_empty + int(empty.sum())), empty
    lacking = sum(len(columns) for s in summaries for columns, _ in s.stats) - _observed(summaries)
    if lacking.any():
        first, n_gappy = earliest(*(s.first_gap for s in summaries)), int((lacking > 0).sum())
        spans = rows[lacking > 0, None].repeat(2, axis=1)
        counts = replace(
            counts, n_gappy=n_gappy, n_gaps=int(lacking.sum()), first_gap=first, gap_spans=spans
        )
    return counts, (lacking > 0) & problem.config.model.drops_gaps


def _summarise(problem: Problem, slabs: list[Slabs], exact: bool) -> Passes[list[ColumnSummary]]:
    """One pass for each field. They share the room for columns with gaps."""
    matrix, config, summaries = problem.inputs.matrix, problem.config, []
    capacity = problem.plan.gap_rows * matrix.width // matrix.n_samples
    for own in slabs:
        is_x = own.index < len(matrix.x)
        settings = config.x if is_x else config.y
        assert settings is not None
        area = problem.inputs.area if is_x else problem.inputs.y_area
        summaries.append((yield ColumnProducts(own, settings.scale, area, exact, capacity)))
        if summaries[-1].product is not None:
            capacity -= summaries[-1].n_kept
    return summaries


def _stats(problem: Problem, summaries: list[ColumnSummary]) -> ColumnStats:
    """The statistics of all columns of [X Y], gathered from the slabs that had them."""
    stats = ColumnStats.empty(problem.inputs.matrix.width)
    for summary in summaries:
        for columns, own in summary.stats:
            for name, values in vars(own).items():
                getattr(stats, name)[columns] = values
    return stats


def _dual_form(problem: Problem, prepared: Prepared, found: _Summaries, fields: range) -> DualForm:
    """X or Y as a factor of its wide fields' Gram matrix, beside its kept columns."""
    matrix, weights = problem.inputs.matrix, found.slabs[0].weights
    is_x, n = fields.start == 0, len(weights)
    by_block = is_x and problem.config.x.scale == "block"
    products, pieces = [], [piece for i in fields for piece in found.summaries[i].kept]
    for i in fields:
        if (product := found.summaries[i].product) is not None:
            block = prepared.x.scale[matrix.offset(i)] if by_block else 1
            products.append(product.times(np.sqrt(n / weights.sum()) / block))
            found.summaries[i].product = None
    factor = Factor(np.zeros((0, n)), np.zeros(0, int))
    if products:
        factor = functools.reduce(merged, products).factor()
    columns = np.concatenate([np.zeros(0, int), *(piece.columns for piece in pieces)])
    values = np.hstack([np.zeros((n, 0)), *(piece.values for piece in pieces)])
    return DualForm(
        factor, columns - (0 if is_x else prepared.p), prepared.rows(values, weights, columns)
    )

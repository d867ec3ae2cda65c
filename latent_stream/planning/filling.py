"""The plan of a fit that has turned out to have gaps: which rows its fill learns from, and how.

The constants here are rules of thumb.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from latent_stream.inputs.gaps import GapsFound
from latent_stream.linalg.ppca.em import FEWEST_SWEEPS, USUAL_RANK
from latent_stream.planning.fill_needs import MOST_SCORED_ROWS, smallest_fill
from latent_stream.preprocessing.fill import Fill, FillPlan, with_fill
from latent_stream.preprocessing.steps import Side, Step, steps_of
from latent_stream.solvers.plan import MOST_PASSES_WITH_GAPS, Plan
from latent_stream.solvers.problem import Problem
from latent_stream.storage.state import size_of
from latent_stream.tuning import current_tuning

_HIGH_RANKS, _SWEEP_FLOPS = (128, 96, 64), 6e10
"""Small data may get a higher rank than usual, as long as a sweep takes about two seconds."""
_SIZES = [(5000, 32), (2500, 24), (2500, 16), (1200, 12), (1200, 8)]
"""The most rows and the highest rank, from the best fill to the smallest."""
_SIZES_FOR_FEW_GAPS = [(1200, 32), (300, 32), (300, 12), (64, 8), (64, 2)]
_FEW_GAPS = 0.01
"""With a smaller share of cells missing, the fill hardly moves the model, and a sample serves."""
_SLOWDOWN, _CELLS_FOR_FEW_GAPS = 1.2, 2**24
"""For so few gaps, a fill may slow the plan down by this factor, and learn from this many cells."""
_LOCAL = 0.25
"""Gaps in up to this share of the chunks, or of a column, leave most of the data as it is."""
_SAMPLED, _ENOUGH_CHUNKS = 0.05, 4
"""The share of the other chunks that a fill then reads, and how many do if they are long."""
_RARE_VALUES = 30
"""A sample that should hold this many of a column's values is sure to hold some."""
_SWEEPS, _MOST_SWEEPS, _FREE_FLOPS = 12, 50, 1e11
"""Further sweeps gain a few percent, and are made while they take a few seconds in all."""
_SPARE_PASSES = 2
"""Left for a solver that needs more passes than planned, as on badly conditioned data."""
_WIDE = 1024
"""Rows this wide are slow to fill, so their scores are kept."""


def plan_with_fill(problem: Problem, found: GapsFound, passes_made: int) -> Problem:
    """The problem with a `Fill` for each side that has gaps, as large as the budget allows."""
    inputs, replan = problem.inputs, problem.plan.for_inputs
    assert replan is not None
    sides = [_Gaps(problem, found, side) for side in found.sides]
    are_few = all(gaps.are_few for gaps in sides)
    # A fill comes after steps only if they have an inverse, to put its values in physical units.
    comes_last = are_few and all(step.has_inverse for step in inputs.steps)
    are_local = not inputs.steps and all(gaps.local_chunks is not None for gaps in sides)
    # Those steps need not learn again, unless each fold has its own.
    steps = found.steps if comes_last and not problem.shape.folds else inputs.steps

    def with_fills(plans: tuple[FillPlan, ...]) -> tuple[Step, ...]:
        filled = steps
        for gaps, plan in zip(sides, plans, strict=True):
            filled = with_fill(filled, Fill.of_side(gaps.side, plan, comes_first=not comes_last))
        return filled

    sizes = list(zip(*(gaps.plans(are_few) for gaps in sides), strict=True))
    # Keeping the first pass saves a read, and so comes before a larger fill.
    kept = [found.first_pass] if found.first_pass and (comes_last or are_local) else []
    choices = [(plans, first_pass) for first_pass in (*kept, None) for plans in sizes]
    best, plan = replan(
        [(replace(inputs, steps=with_fills(plans)), size_of(held)) for plans, held in choices],
        problem.plan.seconds * _SLOWDOWN if are_few else math.inf,
    )
    plans, first_pass = choices[best]
    if first_pass is not None:
        plan = next((p for p in (plan, *plan.others) if p.route == problem.plan.route), plan)
    plans = tuple(_within_passes(own, plan, passes_made) for own in plans)
    return Problem(replace(inputs, steps=with_fills(plans)), problem.config, plan, first_pass)


def fill_notes(steps: tuple[Step, ...]) -> list[str]:
    """A warning for each fill of many gaps that the memory budget has kept from a higher rank."""
    return [
        f"The memory budget held the fill of {fill.side.upper()}'s gaps to rank {fill.model.rank}. "
        "A larger compute.memory may fill them better."
        for fill in steps
        if isinstance(fill, Fill) and fill.plan
        if fill.comes_first and fill.model.rank == fill.plan.most_rank
        if fill.model.rank < min(USUAL_RANK, len(fill.plan.columns), len(fill.plan.rows))
    ]


def _within_passes(fill: FillPlan, plan: Plan, passes_made: int) -> FillPlan:
    """The fill with as many sweeps as keep the whole fit within its bound on passes."""
    if fill.holds_rows:
        return fill
    free = MOST_PASSES_WITH_GAPS - passes_made - plan.passes - _SPARE_PASSES
    return replace(fill, most_sweeps=max(fill.most_sweeps + free, FEWEST_SWEEPS))


@dataclass(frozen=True)
class _Gaps:
    """The gaps of X or of Y."""

    problem: Problem
    found: GapsFound
    side: Side

    @cached_property
    def _shares(self) -> np.ndarray:
        """For each column, the share of the training rows that have a value there."""
        counts = np.split(self.found.n_observed, [self.problem.shape.p])[self.side == "y"]
        return counts / self.found.counts.n_samples

    @property
    def _is_large(self) -> bool:
        return self.problem.shape.n * len(self._shares) > current_tuning().cells_for_few_gaps

    @property
    def are_few(self) -> bool:
        """Whether the data is large, and nearly complete."""
        shares = self._shares[self._shares > 0]
        return self._is_large and shares.mean() > 1 - _FEW_GAPS and shares.min() > 1 - _LOCAL

    def plans(self, are_few: bool) -> Iterator[FillPlan]:
        """The ways to learn the fill, from the best to the one that takes least memory."""
        ranges = self.local_chunks
        ranges = np.array([[0, self.problem.shape.n]]) if ranges is None else ranges
        smallest = self._plan(ranges, *smallest_fill(self.problem.shape), holds_rows=False)
        if are_few:
            most_rows = max(_CELLS_FOR_FEW_GAPS // len(self._shares), _SIZES_FOR_FEW_GAPS[-1][0])
            for rows, rank in _SIZES_FOR_FEW_GAPS:
                yield self._plan(ranges, min(rows, most_rows), rank, holds_rows=True)
            yield smallest
            return
        if current_tuning().fill_holds_rows:
            rows = _SIZES[0][0]
            n, p = min(rows, self.problem.shape.n), len(self._shares)
            for rank in _HIGH_RANKS:
                # The products with the mask, and a system of equations for each row and column.
                is_quick = 2 * n * p * rank**2 + 3 * (n + p) * rank**3 <= _SWEEP_FLOPS
                yield self._plan(ranges, rows, rank if is_quick else USUAL_RANK, holds_rows=True)
            yield self._plan(ranges, rows, USUAL_RANK, holds_rows=True)
        for rows, rank in _SIZES:
            yield self._plan(ranges, rows, rank, holds_rows=False)
        yield smallest

    def _plan(self, ranges: np.ndarray, most_rows: int, rank: int, *, holds_rows: bool) -> FillPlan:
        """The plan that draws rows from these (start, stop) `ranges` of row numbers."""
        n, counts, spans = self.problem.shape.n, self.found.counts, self.found.counts.gap_spans
        # More rows are drawn where many of them are empty, or have no weight.
        usable = max(counts.n_samples + counts.n_without_y, n / 100)
        lengths, rng = np.diff(ranges)[:, 0], np.random.default_rng(0)
        ends = np.cumsum(lengths)
        drawn = rng.choice(ends[-1], min(math.ceil(most_rows * n / usable), ends[-1]), False)
        within = np.searchsorted(ends, drawn, side="right")
        rows = drawn + (ranges[:, 1] - ends)[within]
        if counts.n_gappy * len(rows) < _RARE_VALUES * ends[-1]:
            # The draw could miss the rows with gaps, whose shapes the held-out cells are to have.
            inside = np.searchsorted(ranges.ravel(), spans[:, 0], side="right") % 2 == 1
            rows = np.append(rows, _spread(spans[inside, 0], most_rows // 8))
        # A step after the fill may spread gaps, so a column that is empty after it may be needed.
        steps = steps_of(self.problem.inputs.steps, self.side)
        may_spread = any(step.needs_whole_rows for step in steps)
        reads_everything = ends[-1] == n
        is_rare = (self._shares > 0) & (self._shares * most_rows < _RARE_VALUES)
        flops = 2 * len(rows) * len(self._shares) * min(rank, USUAL_RANK) ** 2
        sweeps = int(np.clip(_FREE_FLOPS / flops, _SWEEPS, _MOST_SWEEPS))
        return FillPlan(
            np.unique(rows),
            (self._shares > 0) | may_spread,
            np.flatnonzero(is_rare & (reads_everything and len(drawn) < n)),
            reads_everything,
            min(rank, len(self._shares), n),
            holds_rows,
            sweeps if holds_rows else _SWEEPS,
            self._rows_to_score,
        )

    @cached_property
    def local_chunks(self) -> np.ndarray | None:
        """The (start, stop) rows of the chunks with gaps and of some others, if those are few."""
        edges, spans = self.problem.inputs.matrix.chunk_rows(), self.found.counts.gap_spans
        n_chunks, (first, last) = len(edges) - 1, np.searchsorted(edges, spans.T, side="right") - 1
        steps = np.bincount(first, minlength=n_chunks + 1) - np.bincount(
            last + 1, None, n_chunks + 1
        )
        has_gaps = np.cumsum(steps)[:-1] > 0
        if not self._is_large or has_gaps.mean() > _LOCAL:
            return None
        enough = max(math.ceil(_SIZES_FOR_FEW_GAPS[0][0] * n_chunks / edges[-1]), _ENOUGH_CHUNKS)
        count = min(math.ceil(n_chunks * _SAMPLED), enough)
        # A feature in an outage has values only in the other chunks, which must then be as many.
        count = count if self.are_few else max(count, int(has_gaps.sum()))
        chosen = np.union1d(np.flatnonzero(has_gaps), _spread(np.flatnonzero(~has_gaps), count))
        return np.column_stack([edges[chosen], edges[chosen + 1]])

    @cached_property
    def _rows_to_score(self) -> np.ndarray | None:
        """The rows with gaps, if their scores are worth keeping. A pass by columns needs them."""
        n, plan = self.problem.shape.n, self.problem.plan
        by_column = any(own.holds_gaps_by_column for own in (plan, *plan.others))
        if not by_column and (len(self._shares) < _WIDE or n > MOST_SCORED_ROWS):
            return None
        spans = self.found.counts.gap_spans.tolist()
        return np.unique(np.concatenate([np.arange(first, last + 1) for first, last in spans]))


def _spread(values: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of the values, from the middles of equal parts."""
    count = min(count, len(values))
    return values[(2 * np.arange(count) + 1) * len(values) // max(2 * count, 1)]

"""The memory and the passes that learning a fill takes, before the solver starts.

A factor 8 is the size of a float64. The counts of copies are allowances, against which
tests/engine/test_memory.py holds the measured peak.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from latent_stream.engine.reduction import ROWS
from latent_stream.linalg.ppca.held_out_cells import MOST_CELLS, MOST_ROWS
from latent_stream.linalg.ppca.normal_matrices import SLAB_CELLS
from latent_stream.matrix.data_matrix import tile_rows
from latent_stream.preprocessing.fill import Fill, FillPlan, with_fill
from latent_stream.preprocessing.steps import Side
from latent_stream.solvers.base import FLOPS, Needs
from latent_stream.solvers.filling.learning import CALIBRATION_CELLS
from latent_stream.solvers.shape import Shape

MOST_SCORED_ROWS = 2**16
"""A fill keeps the scores of no more rows, unless the gram solver needs them."""


def smallest_fill(shape: Shape) -> tuple[int, int]:
    """The rows and the rank below which a fill of many gaps would spoil the model.

    A component past the fill's rank loses its variance in the gaps. As a rule of thumb, those past
    the eighth are too weak to refuse a job for.
    """
    return 300, min(shape.count + 1, 8)


def with_smallest_fills(shape: Shape) -> Shape:
    """The shape with the least that filling gaps would add to it, if its settings fill any."""
    model, steps, (n, rank) = shape.config.model, shape.inputs.steps, smallest_fill(shape)
    widths: dict[Side, int] = {"x": shape.p, "y": shape.m * model.takes("y_field")}
    if model.missing != "impute" or any(step.fills_gaps for step in steps):
        return shape
    for side, width in widths.items():
        if width:
            rows = np.arange(n + n // 8)  # with the rows that are added for their gaps
            scored = rows if shape.n <= MOST_SCORED_ROWS else None
            plan = FillPlan(rows, np.ones(width, bool), rows[:0], True, rank, False, 1, scored)
            steps = with_fill(steps, Fill.of_side(side, plan))
    return replace(shape, inputs=replace(shape.inputs, steps=steps))


def with_fills(needs: Needs, shape: Shape, fits: int) -> Needs:
    """A solver's needs with those of the fills, of which `fits` of each side learn at once."""
    kept = learning = between = in_sweep = applying = passes = 0
    seconds = 0.0
    for fill in shape.inputs.steps:
        if not (isinstance(fill, Fill) and (plan := fill.plan)):
            continue
        n, p, k = min(len(plan.rows), shape.n), len(plan.columns), plan.most_rank + 1
        keeps_scores = plan.scored_rows is not None
        # The rows or their mask, an inverse for each, and the model with a sweep's sums.
        size = shape.inputs.matrix.x[0].dtype.itemsize if _is_as_stored(shape, fill) else 8
        learning += n * p * size * plan.holds_rows + 3 * n * p // 8 + 8 * k * (n * k + 4 * p)
        kept += 8 * k * (p + 2 * shape.n * keeps_scores)
        slabs = 4 * min(SLAB_CELLS, max(n, p) * k * k + n * p)
        held_out = 3 * k * (min(MOST_CELLS, n * p) + min(n, MOST_ROWS) * k)
        between = max(between, 8 * (n * k * k + 3 * p * k + max(slabs, held_out)))
        in_sweep = max(in_sweep, 8 * (slabs + 2 * p * k))
        applying = max(applying, 8 * (slabs + p * k))
        # The survey is counted with the steps, as a pass.
        sweeps = plan.most_sweeps * (not plan.holds_rows)
        scoring = keeps_scores and not (plan.holds_rows and n == shape.n)
        passes = max(passes, (sweeps + scoring) * plan.reads_everything)
        seconds += 2 * n * p * k * k / FLOPS
    if not learning:
        return needs
    tiles = shape.tile_bytes(tile_rows(shape.p + shape.m), 3)
    return replace(
        needs,
        per_thread=max(needs.per_thread + applying, tiles + in_sweep),
        resident=max(needs.resident, fits * learning) + fits * kept,
        solve=max(needs.solve, fits * learning + between + tiles) + fits * kept,
        passes={**needs.passes, ROWS: needs.passes.get(ROWS, 0) + needs.rounds * passes},
        solve_seconds=max(needs.solve_seconds, seconds),
    )


def _is_as_stored(shape: Shape, fill: Fill) -> bool:
    """Whether the fill gets X's values in the type that they are stored in."""
    return shape.is_plain and fill.side == "x" and shape.inputs.steps[0] is fill


def filling_bytes(p: int, k: int) -> tuple[int, int]:
    """For a model of rank k, what the `fill` job takes between its passes, and in each thread."""
    calibrating = 6 * CALIBRATION_CELLS + 3 * k * (MOST_CELLS + p)
    return 8 * calibrating, 8 * (4 * SLAB_CELLS + 2 * p * k + CALIBRATION_CELLS)

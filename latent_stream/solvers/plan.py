"""What the planner decides for a fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from latent_stream.config import Solver
from latent_stream.engine.executor import Layout
from latent_stream.engine.resources import Resources
from latent_stream.inputs.labelled import Inputs
from latent_stream.matrix.data_matrix import DataMatrix
from latent_stream.solvers.row_sample import RowSampler

MOST_PASSES_WITH_GAPS = 20
"""The bound on the passes of a fit that fills gaps. The fill gets what the rest leaves over."""


@dataclass(frozen=True)
class Plan:
    solver: Solver
    route: str
    """The key of the solver in the registry."""
    layout: Layout
    passes: int
    """Expected, for data without gaps that is not badly conditioned."""
    bytes_to_read: int
    peak_memory: int
    seconds: float
    """A rough figure, good for comparing plans."""
    batch: int
    """Folds that share their passes."""
    basis: int
    """Vectors that the stream solver may hold."""
    gap_rows: int = 0
    """Rows with gaps, or as many cells of columns, that one fit may hold in memory."""
    holds_gaps_by_column: bool = False
    keeps_fold_models: bool = False
    """Whether the folds' models stay in memory until the scoring pass, for `cv_predictions`."""
    sampler: RowSampler | None = None
    """Chooses the rows that are kept for held-out limits, if those need any."""
    most_components: float = math.inf
    """For a variance fraction, how many components there is room for."""
    for_count: Callable[[int], Plan] | None = None
    """Plans again, for a variance fraction that has turned out to take this many components."""
    for_inputs: Callable[[Sequence[tuple[Inputs, int]], float], tuple[int, Plan]] | None = None
    """Plans again for one of these inputs, each beside some held bytes, and says for which.

    That is the first to take less than so many seconds, or else the quickest.
    """
    without_route: Callable[[str], Plan] | None = None
    """Plans again without one of the solvers, for data that has proved not to suit it."""
    reason: str = ""
    others: tuple[Plan, ...] = ()
    """The other solvers that fit, from the best: one takes over if the data proves to suit it."""

    @property
    def patience(self) -> float:
        """How many more passes are quicker than starting again with the next solver."""
        return self.others[0].seconds / self.seconds * self.passes if self.others else math.inf

    @property
    def copies(self) -> bool:
        """Whether any pass reads a scratch copy."""
        return any(read_plan.copy_grids for read_plan in self.layout.read_plans.values())

    def describe(
        self, matrix: DataMatrix, resources: Resources, *, fills_gaps: bool
    ) -> dict[str, Any]:
        return {
            "n_samples": matrix.n_samples,
            "n_features": matrix.n_features,
            "n_responses": matrix.n_responses,
            "solver": self.solver,
            "reason": self.reason,
            "passes": self.passes,
            "most_passes_with_gaps": MOST_PASSES_WITH_GAPS if fills_gaps else None,
            "bytes_to_read": self.bytes_to_read,
            "scratch_bytes": sum(f.nbytes for f in matrix.x) if self.copies else 0,
            "peak_memory": self.peak_memory,
            "memory_budget": int(resources.memory),
            "threads": self.layout.n_threads,
            "workers": resources.workers,
        }

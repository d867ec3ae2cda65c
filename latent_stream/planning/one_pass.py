"""The plan of a job that reads its rows once, as `apply`, `fill` and `reconstruct` do."""

from __future__ import annotations

from dataclasses import dataclass, replace

from latent_stream.engine.budget import refuse, room_for, thread_counts
from latent_stream.engine.executor import Layout
from latent_stream.engine.read_plans import ReadPlanner
from latent_stream.engine.reduction import ROWS
from latent_stream.engine.resources import Resources
from latent_stream.matrix.data_matrix import DataMatrix, tile_rows

_TILE_COPIES = 6
"""The float64 tiles allowed to each thread. A rule of thumb that covers the decoded, preprocessed
and scaled rows, their residuals, and the terms of T² and Q."""


@dataclass(frozen=True)
class OnePass:
    """The memory that a single pass over the rows needs."""

    matrix: DataMatrix
    width: int
    """The number of columns in the tiles that the pass computes on."""
    row_bytes: int
    """The bytes that the pass holds for each sample of a block, besides the block itself."""
    afterwards: int = 0
    """The memory that the job takes once the pass is over."""
    per_thread: int = 0
    """What each thread needs besides its block and its tiles."""

    def layout(self, resources: Resources, scratch_room: float) -> Layout | None:
        """The blocks for as many threads as fit the budget, or None if not even one does."""
        spare_afterwards = room_for(resources, 1) - self.afterwards
        if resources.client is None and spare_afterwards < 0:
            return None
        for n_threads in thread_counts(self.matrix, resources):
            room = room_for(resources, n_threads) // n_threads - self._beside_block
            reader = ReadPlanner(self.matrix, room, n_threads, scratch_room)
            if room > 0 and (read_plan := reader.read_plan(ROWS, 1, self.row_bytes)):
                spare = min(n_threads * (room - read_plan.memory), spare_afterwards)
                layout = Layout({ROWS: read_plan}, n_threads, spare=max(spare, 0))
                if not (whole := self.matrix.all_months):
                    return layout
                if learning := replace(reader, matrix=whole.matrix).read_plan(ROWS, 1):
                    return replace(layout, all_months=learning, spare=0)
        return None

    @property
    def _beside_block(self) -> int:
        rows = min(tile_rows(self.width), self.matrix.n_samples)
        return 8 * _TILE_COPIES * rows * self.width + self.per_thread

    def spare(self, resources: Resources, layout: Layout) -> int:
        """The bytes of the budget that the job does not need with this layout."""
        block = max(plan.memory for plan in (layout.read_plans[ROWS], layout.all_months) if plan)
        in_pass = layout.n_threads * (block + self._beside_block)
        return room_for(resources, layout.n_threads) - max(in_pass, self.afterwards)

    def fits(self, resources: Resources) -> bool:
        return self.layout(resources, 0) is not None

    def plan(self, resources: Resources, scratch_room: float = 0) -> Layout:
        """The layout, or an error that names a budget which would do."""
        return self.layout(resources, scratch_room) or refuse(resources, self.fits)

"""The one place that runs passes. It alone knows of threads, clusters, progress and resuming.

A pass moves along the first dimension of a chunk grid, in task batches of a few seconds each.
After each batch it merges what the tasks found, reports its progress and may save a checkpoint.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np

from latent_stream.driving import drive
from latent_stream.engine.blas import ambient_blas_threads, blas_limit
from latent_stream.engine.checkpoint_store import CheckpointStore
from latent_stream.engine.checkpointer import Checkpointer
from latent_stream.engine.disclosure import last_safe_edge
from latent_stream.engine.heap import keep_under
from latent_stream.engine.progress import Listener, Meter
from latent_stream.engine.read_plans import ReadPlan
from latent_stream.engine.reduction import ROWS, Passes, Reduction
from latent_stream.engine.resources import Resources
from latent_stream.engine.staging import Copy, MemoryCopy, ScratchCopy, windowed
from latent_stream.engine.tasks import TaskBatch, Threads, run_on_cluster
from latent_stream.errors import InputError
from latent_stream.matrix.chunk_grid import ChunkGrid
from latent_stream.matrix.data_matrix import IN_ALL_MONTHS, TILE_CELLS, DataMatrix
from latent_stream.matrix.field import Field
from latent_stream.storage.location import Location
from latent_stream.tuning import current_tuning

T = TypeVar("T")

_MAX_BLOCKS_PER_TASK = 1024
"""A rule of thumb that bounds a batch whose first blocks happened to be very quick."""


@dataclass(frozen=True)
class Layout:
    """How the matrix is read."""

    read_plans: dict[int, ReadPlan]
    """The read plan for each value of `Reduction.along`."""
    n_threads: int
    """The number of blocks in progress at once, in this process or on each worker."""
    hold: dict[int, ChunkGrid] = field(default_factory=dict)
    """The fields to keep in memory once they have been read, and the blocks to read them in."""
    spare: int = 0
    """Bytes of the budget that the plan does not need."""
    has_long_solves: bool = False
    """Whether the work between passes gains from BLAS's threads. After each use they spin for a
    tenth of a second, in the way of the next pass and of another library's."""
    all_months: ReadPlan | None = None
    """The read plan for the rows of `DataMatrix.over_all_months`, if those are others."""

    def over_all_months(self) -> Layout:
        assert self.all_months is not None
        return replace(self, read_plans={ROWS: self.all_months})


def _blas_threads(matrix: DataMatrix, resources: Resources) -> int:
    """How many threads BLAS may use in all.

    Small products are faster on one. A limit in the environment, such as OMP_NUM_THREADS, holds
    unless `compute.threads` is set.
    """
    if matrix.n_samples * matrix.width < TILE_CELLS:
        return 1
    ambient = [] if resources.threads_are_set else ambient_blas_threads()
    return min([resources.threads, *ambient])


class Executor:
    """Runs the passes of one job. `scratch` is needed only if the layout makes a copy on disk."""

    def __init__(
        self,
        matrix: DataMatrix,
        layout: Layout,
        resources: Resources,
        scratch: Location | None = None,
        checkpoints: CheckpointStore | None = None,
        listener: Listener | None = None,
    ) -> None:
        self.matrix, self.resources = matrix, resources
        self.scratch, self.checkpoints, self.listener = scratch, checkpoints, listener
        self.tuning, self.bytes_read = current_tuning(), 0
        self._passes = 0.0
        self._fingerprint = cache(matrix.fingerprint)
        self._copies: dict[int | None, DataMatrix] = {}
        """The scratch copies by `Reduction.along`, and the copy in memory under None."""
        self._of_all_months: Executor | None = None
        self.layout = layout
        self.follow(layout)

    def follow(self, layout: Layout) -> None:
        """Use another layout from now on, and drop the copies that it has no use for."""
        held = self._copies.get(None)
        is_kept = held is not None and layout.hold.keys() == self.layout.hold.keys()
        self._copies = {None: held} if held and is_kept else {}
        self.layout = layout
        self._batch_blocks: dict[tuple[str, int], int] = {}
        """The number of blocks for the next batch, by the label and `along` of the pass."""
        self._threads = Threads(layout.n_threads, _blas_threads(self.matrix, self.resources))
        if self._of_all_months:
            self._of_all_months.follow(layout.over_all_months())

    @property
    def passes(self) -> int:
        """How many times the computation went over X, a part counting as one."""
        return math.ceil(self._passes - 1e-9)

    def run(self, computation: Passes[T]) -> T:
        """Run each pass that the computation asks for, and return its result."""
        with self.solving():
            return drive(computation, self._pass)

    def solving(self) -> AbstractContextManager[Any]:
        """Limits BLAS to the threads that suit the work between passes."""
        return blas_limit(self._threads.blas_threads if self.layout.has_long_solves else 1)

    def _pass(self, reduction: Reduction[Any]) -> Any:
        options = reduction.options
        if options.of_all_months and self.matrix.all_months:
            with self._over_all_months() as other:
                return other._pass(reduction)
        grid = options.grid or self.layout.read_plans[reduction.along].grid
        checkpointer = self._checkpointer(reduction, grid)
        position, summary = checkpointer.resume() if checkpointer else (options.start, None)
        end = options.stop or grid.extent
        # A saved warm start serves wherever it stopped.
        if position >= end or (options.stop and summary is not None):
            return reduction.start(self.matrix) if summary is None else summary
        matrix, name = self._matrix_for(reduction, position), self._name(reduction)
        share = (end - position) / grid.extent
        self._passes += share * self._share_of_x(reduction) * options.counts_as_pass
        with closing(Meter(name, self._size(reduction) * share)) as meter:
            while position < end:
                if summary is not None and (after_pilot := reduction.options.after_pilot):
                    reduction = after_pilot(summary)
                stop = options.stop or self._batch_end(reduction, grid, position)
                if checkpointer and not options.stop and position < checkpointer.complete_length:
                    stop = min(stop, checkpointer.complete_length)
                latest = self._run_batch(reduction, matrix, grid, slice(position, stop), meter)
                summary = latest if summary is None else reduction.merge(summary, latest)
                position = stop
                del latest  # The budget has no room for it beside the next batch's summaries.
                if checkpointer:
                    checkpointer.reached(position, summary)
                if self.listener:
                    self.listener(name, position / end)
        if not options.is_written(position):
            raise InputError(
                "Files that this run wrote beside its output are gone. Leave that folder alone "
                "during a run, and on a cluster put the output where every worker reaches it."
            )
        self.tuning.on_pass(reduction, summary)
        return summary

    @contextmanager
    def _over_all_months(self) -> Iterator[Executor]:
        """The executor of the rows that the steps learn from. Its passes count as this one's."""
        other = self._of_all_months = self._of_all_months or Executor(
            self.matrix.over_all_months(),
            self.layout.over_all_months(),
            self.resources,
            self.scratch and self.scratch / "all-months",
            self.checkpoints,
            self.listener,
        )
        other._passes, other.bytes_read = self._passes, self.bytes_read
        try:
            yield other
        except Exception as error:
            error.add_note(IN_ALL_MONTHS)
            raise
        self._passes, self.bytes_read = other._passes, other.bytes_read

    def _checkpointer(self, reduction: Reduction[Any], grid: ChunkGrid) -> Checkpointer | None:
        """None if the pass saves nothing, or if the input cannot show that it is unchanged."""
        fingerprint_at = partial(self._fingerprint_at, reduction)
        if not (self.checkpoints and reduction.options.resumable and fingerprint_at(1)):
            return None
        complete_length = 0
        if reduction.options.without_rows:
            complete_length = last_safe_edge(self.matrix, grid, self.checkpoints.min_rows)
        size = self._size(reduction)
        return Checkpointer(
            self.checkpoints, reduction, fingerprint_at, grid.extent, size, complete_length
        )

    def _name(self, reduction: Reduction[Any]) -> str:
        if reduction.options.counts_as_pass:
            return f"Pass {self.passes + 1} ({reduction.label})"
        return reduction.label.capitalize()

    def _fingerprint_at(self, reduction: Reduction[Any], position: int) -> str | None:
        """A summary of columns depends on all the samples, whatever its position."""
        return self._fingerprint(position if reduction.along == ROWS else None)

    def _fields(self, reduction: Reduction[Any]) -> tuple[Field, ...]:
        """Those that a pass reads."""
        matrix, along = self.matrix, reduction.along
        sides = {"x": matrix.x, "y": matrix.y}
        in_rows = tuple(f for side in reduction.options.sides for f in sides[side])
        return in_rows if along == ROWS else (matrix.fields[along],)

    def _size(self, reduction: Reduction[Any]) -> int:
        """The bytes that a whole pass reads."""
        return sum(f.nbytes for f in self._fields(reduction))

    def _share_of_x(self, reduction: Reduction[Any]) -> float:
        """The share of X's columns that a pass reads."""
        read = {id(f) for f in self._fields(reduction)}
        return sum(f.width for f in self.matrix.x if id(f) in read) / self.matrix.n_features

    def _n_threads(self, reduction: Reduction[Any]) -> int:
        return self.layout.n_threads * (1 if reduction.options.is_local else self.resources.workers)

    def _batch_end(self, reduction: Reduction[Any], grid: ChunkGrid, position: int) -> int:
        """Where the next batch ends. It takes in a remainder of up to half its own length."""
        n_threads = self._n_threads(reduction)
        if reduction.options.after_pilot:
            return grid.advance(position, n_threads)
        blocks = self._batch_blocks.get((reduction.label, reduction.along), 2 * n_threads)
        stop = grid.advance(position, blocks)
        return grid.extent if grid.advance(stop, blocks // 2) == grid.extent else stop

    def _run_batch(
        self,
        reduction: Reduction[Any],
        matrix: DataMatrix,
        grid: ChunkGrid,
        span: slice,
        meter: Meter,
    ) -> Any:
        """The summary of the blocks in a span of positions. Its time sizes the next batch."""
        regions, began = grid.regions(span.start, span.stop), time.monotonic()
        size = self._size(reduction) * (span.stop - span.start) / grid.extent
        n_threads = self._n_threads(reduction)
        client = None if reduction.options.is_local else self.resources.client
        if client and reduction.along == ROWS:
            matrix = windowed(matrix, span)
        batch = TaskBatch(reduction, matrix, self.tuning.retry_delays)
        keep_under(self.resources.baseline + self.layout.spare)
        if client:
            result = run_on_cluster(batch, regions, n_threads, client)
            meter.advance(size)
        else:
            result = self._threads.run(batch, regions, lambda: meter.advance(size / len(regions)))
        keep_under(self.resources.baseline + self.layout.spare)
        self.bytes_read += result.bytes_read
        block_seconds = max(time.monotonic() - began, 1e-4) / math.ceil(len(regions) / n_threads)
        per_task = min(math.ceil(self.tuning.batch_seconds / block_seconds), _MAX_BLOCKS_PER_TASK)
        self._batch_blocks[reduction.label, reduction.along] = n_threads * per_task
        return result.summary

    def _matrix_for(self, reduction: Reduction[Any], position: int) -> DataMatrix:
        """The matrix, or the copy of it that the layout plans. That is made when first needed."""
        if not (reduction.options.counts_as_pass or reduction.options.stop):
            return self.matrix
        read_plan = self.layout.read_plans[reduction.along]
        if self.layout.hold and (position == 0 or None in self._copies):
            return self._copy(None, self.layout.hold)
        if read_plan.copy_grids and (position == 0 or self._copy_pays(reduction, position)):
            return self._copy(reduction.along, read_plan.copy_grids)
        return self.matrix

    def _copy_pays(self, reduction: Reduction[Any], position: int) -> bool:
        """Whether a pass that resumes at `position` should still make its scratch copy.

        Appended samples are read from the store, unless that decodes more than a copy would.
        """
        if not reduction.options.without_rows:
            return True
        grid, fields = self.layout.read_plans[ROWS].grid, self.matrix.fields
        rest = {**grid.bounds, self.matrix.lead: np.unique(grid.lead.clip(position))}
        return sum(f.decoded_bytes(rest) - f.decoded_bytes({}) for f in fields) > 0

    def _copy(self, along: int | None, grids: dict[int, ChunkGrid]) -> DataMatrix:
        """The matrix served from scratch files for passes `along`, or for None from memory."""
        if along is None and None not in self._copies and (months := self.matrix.all_months):
            with self._over_all_months() as other:
                held = other._copy(None, grids).taking(months.dim, months.chosen)
            self._copies[None] = self.matrix.with_fields(held.fields)
        if along not in self._copies:
            fields = list(self.matrix.fields)
            for i, grid in grids.items():
                target: MemoryCopy | ScratchCopy
                if along is None:
                    target = MemoryCopy(fields[i])
                else:
                    assert self.scratch is not None
                    read = self.layout.read_plans[along].grid
                    target = ScratchCopy(self.scratch / f"{along}.{i}", fields[i], grid, read)
                self._pass(Copy(i, target, grid))
                fields[i] = fields[i].holding(target)
            self._copies[along] = self.matrix.with_fields(fields)
        return self._copies[along]

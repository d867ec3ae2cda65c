"""How a pass gets whole rows, or whole columns, out of the stored chunks, and at what cost."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from latent_stream.engine.reduction import ROWS
from latent_stream.engine.resources import MIB
from latent_stream.matrix.chunk_grid import ChunkGrid, cut
from latent_stream.matrix.data_matrix import DataMatrix, product_rows
from latent_stream.matrix.field import Field
from latent_stream.tuning import current_tuning

SCRATCH_WRITE_RATE, SCRATCH_READ_RATE = 4e8, 3e9
"""Writing a scratch copy and reading it back, in bytes per second and thread. They rank plans."""

_ROW_BOOKKEEPING = 48
"""An allowance, in bytes, for each row's number, weight, fold and masks."""


@dataclass(frozen=True)
class ReadPlan:
    """The blocks in which a pass reads, and what that costs."""

    grid: ChunkGrid
    memory: int
    """Bytes that one thread holds while it reads a block."""
    decoded: int
    """Bytes decoded from the input in one pass."""
    seconds: float
    """The time that one thread would spend reading in one pass."""
    copy_grids: dict[int, ChunkGrid] | None = None
    """If the passes read a scratch copy: by field, the blocks in which that copy is made."""
    copy_seconds: float = 0.0

    def cost(self, passes: float) -> float:
        return self.copy_seconds + passes * self.seconds


@dataclass(frozen=True)
class ReadPlanner:
    """Finds read plans for threads that have `room` bytes each for reading.

    A position is one row of a block of rows, or one column of a block of columns. Throughout,
    `unit` is the bytes that a position takes, and `target` and `limit` are the wanted and the
    largest number of positions in a block.
    """

    matrix: DataMatrix
    room: int
    n_threads: int
    scratch_room: float = math.inf

    def read_plan(self, along: int, passes: float, extra_bytes: int = 0) -> ReadPlan | None:
        """The cheapest way to read `passes` times, or None if no block fits the room.

        Where the stored chunks lie across the blocks, each is decoded several times in a pass. The
        alternative is to decode them once, into a scratch copy. `along` is as in `Reduction`, and
        `extra_bytes` is what the pass holds for each position.
        """
        matrix = self.matrix
        indices = range(len(matrix.fields)) if along == ROWS else [along]
        fields = [matrix.fields[i] for i in indices]
        sizes = matrix.samples if along == ROWS else fields[0].features
        lengths = [f.width if along == ROWS else matrix.n_samples for f in fields]
        unit = sum(
            n * f.dtype.itemsize * (1 + f.is_reordered)
            for n, f in zip(lengths, fields, strict=True)
        )
        unit += extra_bytes + _ROW_BOOKKEEPING
        target = self._target(fields) // unit
        if along != ROWS:
            target = max(target, product_rows(matrix.n_samples))
        if current_tuning().always_copy and (
            copied := self._by_scratch(sizes, indices, unit, target)
        ):
            return copied
        direct = self._direct(sizes, fields, unit, target)
        once = sum(f.decoded_bytes({}) for f in fields)
        are_means = any(f.array.read_factor > 1 for f in fields)  # which are far cheaper to copy
        if direct is not None and direct.decoded <= 1.5 * once and not are_means:
            return direct  # So little is decoded twice that a copy is not worth considering.
        candidates = [direct, self._by_scratch(sizes, indices, unit, target)]
        return min(filter(None, candidates), key=lambda plan: plan.cost(passes), default=None)

    def native(self, field: Field) -> ReadPlan | None:
        """A plan that reads a field in blocks of whole chunks, as is done to copy it."""
        unit = field.dtype.itemsize * 2
        sizes = {dim: len(indexer) for dim, indexer in field.indexers.items()}
        return self._direct(sizes, [field], unit, 2 * self._target([field]) // unit)

    def _target(self, fields: Sequence[Field]) -> int:
        """The bytes that a block should have.

        By rule of thumb, each thread gets at least four blocks, so that they finish together. A
        block has from 2 MiB, to be worth its overhead, up to 16 MiB, or 64 MiB where it must hide
        a network's latency.
        """
        if block_bytes := current_tuning().block_bytes:
            return block_bytes
        largest = (64 if any(f.array.is_remote for f in fields) else 16) * MIB
        return min(max(sum(f.nbytes for f in fields) // (4 * self.n_threads), 2 * MIB), largest)

    def _direct(
        self, sizes: dict[str, int], fields: Sequence[Field], unit: int, target: int
    ) -> ReadPlan | None:
        """A plan that reads the store itself in every pass."""

        def in_flight(field: Field, block_bytes: float) -> int:
            """The memory for decoding. A chunk is there twice, compressed and decoded."""
            chunk = field.array.chunk_bytes
            return 2 * chunk * min(field.array.concurrency, math.ceil(block_bytes / max(chunk, 1)))

        limit = (self.room - max(in_flight(f, self.room / 3) for f in fields)) // unit
        if limit < 1:
            return None
        grid = _cut(sizes, fields, unit, target, limit)
        decoded = [f.decoded_bytes(grid.bounds) for f in fields]
        overhead = max(in_flight(f, n / grid.count) for f, n in zip(fields, decoded, strict=True))
        stored = [(f, n) for f, n in zip(fields, decoded, strict=True) if not f.array.in_memory]
        seconds = sum(n / f.array.read_rate for f, n in stored)
        idle = self.n_threads / min(self.n_threads, grid.count)
        return ReadPlan(
            grid, grid.cells * unit + overhead, sum(n for _, n in stored), seconds * idle
        )

    def _by_scratch(
        self, sizes: dict[str, int], indices: Sequence[int], unit: int, target: int
    ) -> ReadPlan | None:
        """A plan that first copies the fields to scratch files, cut to suit its blocks."""
        fields = {i: self.matrix.fields[i] for i in indices}
        natives = {i: self.native(f) for i, f in fields.items() if not f.array.in_memory}
        copies = {i: read_plan for i, read_plan in natives.items() if read_plan is not None}
        size, limit = sum(fields[i].nbytes for i in natives), self.room // (2 * unit)
        if not copies or len(copies) < len(natives) or limit < 1 or size > self.scratch_room:
            return None
        # There is a file for each pair of a block written and a block read. Blocks therefore grow
        # with the square root of the data, or the files would be too many and too small.
        target = max(target, math.isqrt(size * MIB // 2) // unit, 1)
        grid = _cut(sizes, [], unit, target, limit)
        return ReadPlan(
            grid,
            max(2 * grid.cells * unit, *(read_plan.memory for read_plan in copies.values())),
            sum(read_plan.decoded for read_plan in copies.values()),
            size / SCRATCH_READ_RATE,
            {i: read_plan.grid for i, read_plan in copies.items()},
            sum(read_plan.seconds for read_plan in copies.values()) + size / SCRATCH_WRITE_RATE,
        )


def _cut(
    sizes: dict[str, int], fields: Sequence[Field], unit: int, target: int, limit: int
) -> ChunkGrid:
    """Blocks of about `target` and at most `limit` positions, each of which takes `unit` bytes."""
    limit = min(limit, max(current_tuning().max_block_bytes // unit, 1))
    return cut(sizes, fields, max(target, 1), limit)

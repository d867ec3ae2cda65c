"""How all of a solver's passes get their data: from the input, a scratch copy, or memory."""

from __future__ import annotations

from dataclasses import dataclass, replace

from latent_stream.engine.executor import Layout
from latent_stream.engine.read_plans import ReadPlan, ReadPlanner
from latent_stream.engine.reduction import ROWS
from latent_stream.engine.resources import Resources
from latent_stream.matrix.data_matrix import DataMatrix
from latent_stream.solvers.base import Needs
from latent_stream.solvers.shape import Shape
from latent_stream.tuning import current_tuning

_HELD_SHARE = 0.8
"""The share of the spare memory that data kept in memory may take. The rest is a margin, by rule
of thumb."""
_FRESH_MEMORY_RATE = 6e8
"""The bytes of new memory that one thread fills in a second, as measured on a virtual machine. It
is slower than decoding zstd, so keeping such data pays only from the fourth pass."""


@dataclass(frozen=True)
class Reading:
    """The way that a plan's passes read, and what they cost together."""

    layout: Layout
    memory: int
    """The peak bytes during a pass, without `held`."""
    seconds: float
    """The time that one thread would spend reading."""
    decoded: int
    """The bytes decoded from the input."""
    held: int = 0
    """The bytes of data that stay in memory between passes."""


@dataclass(frozen=True)
class ReadingPlanner:
    shape: Shape
    resources: Resources
    scratch_room: float

    def reading(self, needs: Needs, room: int, n_threads: int) -> Reading | None:
        """The cheapest way to make the passes within `room` bytes, or None if there is none."""
        per_thread = (room - needs.in_pass(n_threads)) // n_threads
        if per_thread <= 0:
            return None
        reader = ReadPlanner(self.shape.inputs.matrix, per_thread, n_threads, self.scratch_room)
        extra = {ROWS: self.shape.sample_bytes, **needs.extra_bytes}
        read_plans = {}
        for along, count in needs.passes.items():
            if not (read_plan := reader.read_plan(along, count, extra.get(along, 0))):
                return None
            read_plans[along] = read_plan
        # If a step needs whole rows, each block of columns takes a pass over the rows to fill.
        passes = dict(needs.passes)
        passes[ROWS] += sum(passes[i] * read_plans[i].grid.count for i in needs.extra_bytes)

        layout = Layout(read_plans, n_threads)
        block = max(read_plan.memory for read_plan in read_plans.values())
        seconds = sum(read_plans[along].cost(n) for along, n in passes.items() if n)
        if all_months := reader.matrix.all_months:  # those are also what would be held in memory
            reader = replace(reader, matrix=all_months.matrix)
            learning = needs.rounds * self.shape.learning_steps
            if not (read_plan := reader.read_plan(ROWS, learning)):
                return None
            layout, block = replace(layout, all_months=read_plan), max(block, read_plan.memory)
            seconds += read_plan.cost(learning) - learning * read_plans[ROWS].seconds
        memory = needs.in_pass(n_threads) + n_threads * block
        if loads := self._loads(reader, room - max(memory, needs.solve), seconds):
            return self._from_memory(layout, memory, loads)
        # With a scratch copy, the input itself is decoded only once.
        reads = {i: min(n, 1) if read_plans[i].copy_grids else n for i, n in passes.items()}
        decoded = int(sum(read_plans[along].decoded * n for along, n in reads.items()))
        return Reading(layout, memory, seconds, decoded)

    def _loads(self, reader: ReadPlanner, spare: int, seconds: float) -> dict[int, ReadPlan]:
        """By field, the read plans that bring the data into memory.

        There are none unless the data fits in `spare` bytes, and loading it beats the
        `seconds` that the passes would spend reading.
        """
        fields = {i: f for i, f in enumerate(reader.matrix.fields) if not f.array.in_memory}
        if self.resources.client or sum(f.nbytes for f in fields.values()) > _HELD_SHARE * spare:
            return {}
        loads = {i: read_plan for i, f in fields.items() if (read_plan := reader.native(f))}
        worthwhile = _held_seconds(reader.matrix, loads) < seconds
        if (forced := current_tuning().hold_in_memory) is not None:
            worthwhile = forced
        return loads if worthwhile and len(loads) == len(fields) else {}

    def _from_memory(self, layout: Layout, memory: int, loads: dict[int, ReadPlan]) -> Reading:
        """The same blocks, cut from data that is loaded once and so needs no scratch copy."""
        matrix = self.shape.inputs.matrix.over_all_months()
        direct = {i: replace(plan, copy_grids=None) for i, plan in layout.read_plans.items()}
        return Reading(
            replace(layout, read_plans=direct, hold={i: load.grid for i, load in loads.items()}),
            memory,
            seconds=_held_seconds(matrix, loads),
            decoded=sum(load.decoded for load in loads.values()),
            held=sum(matrix.fields[i].nbytes for i in loads),
        )


def _held_seconds(matrix: DataMatrix, loads: dict[int, ReadPlan]) -> float:
    """The time that one thread takes to read these fields into memory."""
    size = sum(matrix.fields[i].nbytes for i in loads)
    return sum(load.seconds for load in loads.values()) + size / _FRESH_MEMORY_RATE

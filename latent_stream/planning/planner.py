"""The quickest way to fit inside the budget, from what each solver says that it needs.

For each solver the planner tries numbers of threads, of folds fitted at once and of basis vectors,
from the most to the fewest. It adds the steps, the scoring and the result to the solver's `Needs`,
finds blocks that fit in what is left, and estimates the time. The quickest plan wins.

The constants here are rules of thumb. The times only rank the plans, while
tests/engine/test_memory.py holds the measured peak against the estimates of memory.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from latent_stream.engine.budget import enough_memory, refuse, room_for, thread_counts
from latent_stream.engine.reduction import ROWS
from latent_stream.engine.resources import Resources
from latent_stream.inputs.labelled import Inputs
from latent_stream.matrix.data_matrix import tile_rows
from latent_stream.planning import result_memory
from latent_stream.planning.fill_needs import with_fills, with_smallest_fills
from latent_stream.planning.reading import Reading, ReadingPlanner
from latent_stream.significance.sizes import Sizes
from latent_stream.solvers.base import SWEEP_RATE, Needs, Solver
from latent_stream.solvers.plan import Plan
from latent_stream.solvers.registry import SOLVERS
from latent_stream.solvers.row_sample import RowSampler
from latent_stream.solvers.shape import Shape
from latent_stream.tuning import current_tuning

_MAX_BATCH = 256
"""The most folds that share a pass. Beside their arithmetic, a further pass costs little."""
_CLEARLY_QUICKER = 0.9
"""Estimates are rough, so a plan with less room must promise to save a tenth of the time."""
_PASS_SECONDS = 1e-3
"""The cost of starting a pass. On small data it favours the solver with fewer passes."""
_NARROWING_SECONDS = 0.5
"""Held-out limits from narrowed rows are the roughest, so a plan with them must save this much."""
_FOLD_MODEL_BYTES = 2**24
"""Every plan has this much room for the folds' models. More are kept only in spare memory."""
_LONG_SOLVE_SECONDS = 0.2
"""A solve that takes longer gains from BLAS's threads. See `Layout.has_long_solves`."""


def make_plan(shape: Shape, resources: Resources, scratch_room: float = math.inf) -> Plan:
    """The cheapest plan within the budget, or an error with the budget that one needs."""
    found = _plans(shape, resources, scratch_room)
    ranked = sorted(filter(None, found.values()), key=lambda plan: _preference(plan, shape))
    if not ranked:
        # The budget that is named must do even if the data turns out to have gaps.
        gap_free = tuple(route for route, solver in SOLVERS.items() if not solver.holds_gaps)
        gappy = replace(with_smallest_fills(shape.at_most), ruled_out=gap_free)
        fits = partial(has_plan, gappy, scratch_room=scratch_room)
        refuse(resources, fits, _remedy(shape, resources, scratch_room))
    plan = ranked[0]
    names = {route: "its other route" if route == plan.solver else route for route in found}
    others = [
        f"{names[route]} would take about {other.seconds / plan.seconds:.1f} times as long"
        if other
        else f"{names[route]} does not fit the budget"
        for route, other in found.items()
        if other is not plan
    ]

    def without_route(route: str) -> Plan:
        return make_plan(
            replace(shape, ruled_out=(*shape.ruled_out, route)), resources, scratch_room
        )

    replanning: dict[str, Any] = {
        "without_route": without_route,
        "for_count": lambda count: make_plan(replace(shape, found=count), resources, scratch_room),
        "for_inputs": partial(_first_that_fits, shape, resources, scratch_room),
    }
    return replace(
        plan,
        reason="; ".join(others) if shape.config.model.solver == "auto" else "set by model.solver",
        others=tuple(replace(other, **replanning) for other in ranked[1:]),
        **replanning,
    )


def _first_that_fits(
    shape: Shape,
    resources: Resources,
    scratch_room: float,
    choices: Sequence[tuple[Inputs, int]],
    most_seconds: float,
) -> tuple[int, Plan]:
    """`Plan.for_inputs`. If none fits, the error names the budget that the last one needs."""
    jobs = [
        (
            replace(shape, inputs=inputs, ruled_out=()),
            replace(resources, baseline=resources.baseline + held),
        )
        for inputs, held in choices
    ]
    best, least = len(jobs) - 1, math.inf
    for i, job in enumerate(jobs):
        plans = filter(None, _plans(*job, scratch_room).values())
        if (seconds := min((plan.seconds for plan in plans), default=math.inf)) < least:
            best, least = i, seconds
        if least < most_seconds:
            break
    return best, make_plan(*jobs[best], scratch_room)


def has_plan(shape: Shape, resources: Resources, scratch_room: float = 0) -> bool:
    return any(_plans(shape, resources, scratch_room).values())


def _plans(shape: Shape, resources: Resources, scratch_room: float) -> dict[str, Plan | None]:
    """The best plan of each solver that the config allows, or None where it does not fit."""
    asked = shape.config.model.solver
    planner = _Planner(shape, resources, scratch_room, result_memory.publishing_bytes(shape))
    allowed = [s for s in SOLVERS.values() if asked in (s.name, "auto") and s.basis_sizes(shape)]
    return {s.route: planner.best(s) for s in allowed if s.route not in shape.ruled_out}


def _remedy(shape: Shape, resources: Resources, scratch_room: float) -> str:
    """What a user can change, other than the budget, when no plan fits."""
    if shape.is_fraction:
        most = shape.at_most.count
        remedy = f"lower model.n_components: this fraction can take up to {most:,} components"
        if most > shape.count:
            few = enough_memory(resources, partial(has_plan, shape, scratch_room=scratch_room))
            remedy += f". If it takes no more than {shape.count}, {few}MiB will do"
        return remedy
    if shape.config.model.solver != "auto":
        return 'set model.solver = "auto"'
    # A part of the job is blamed once it is four times the size of what it is compared with.
    result, gathered = result_memory.result_bytes(shape), result_memory.collected_bytes(shape)
    if shape.gathers and gathered > max(result, 4 * current_tuning().gathered_bytes):
        return "keep the per-sample results out of memory, with output.store or scores = false"
    if result > 4 * max(f.array.chunk_bytes for f in shape.inputs.matrix.fields):
        return "use fewer components or features"
    return "store the data in smaller chunks"


def _preference(plan: Plan, shape: Shape) -> float:
    """The plan's time, weighted by its solver. The lowest is chosen."""
    holds_all_folds = plan.batch >= min(shape.folds, _MAX_BATCH)
    narrows = plan.sampler is not None and plan.sampler.narrowed_width > 0
    seconds = plan.seconds + _NARROWING_SECONDS * narrows
    return seconds * SOLVERS[plan.route].preference(shape, holds_all_folds)


def _replaces(leaner: Plan, best: Plan) -> bool:
    spares_a_copy = best.copies and not leaner.copies
    return leaner.seconds < best.seconds * (1 if spares_a_copy else _CLEARLY_QUICKER)


@dataclass(frozen=True)
class _Choice:
    """One combination that the planner tries."""

    solver: Solver
    n_threads: int
    batch: int
    """The number of folds that share their passes."""
    basis: int
    """One of the solver's `basis_sizes`."""


@dataclass(frozen=True)
class _Planner:
    shape: Shape
    resources: Resources
    scratch_room: float
    publishing_bytes: int

    def best(self, solver: Solver) -> Plan | None:
        """The solver's quickest plan. Fewer threads are tried only while memory is tight."""
        plans = []
        for n_threads in thread_counts(self.shape.inputs.matrix, self.resources):
            if plan := self._with_threads(solver, n_threads):
                plans.append(plan)
                if self._is_roomy(plan):
                    break
        return min(plans, key=lambda plan: plan.seconds, default=None)

    def _is_roomy(self, plan: Plan) -> bool:
        """Whether the plan leaves so much memory free that a leaner one would be no quicker."""
        return plan.peak_memory < self.resources.memory / 2

    def _with_threads(self, solver: Solver, n_threads: int) -> Plan | None:
        """The plan with the largest batch and basis that fit beside a reserve for rows with gaps.

        A plan with a smaller batch or basis, or without the reserve, replaces it only if that makes
        it clearly quicker, or spares a scratch copy and costs no time.
        """
        best = None
        for reserve in (self._gap_reserve(), 0) if solver.holds_gaps else (0,):
            for choice in self._choices(solver, n_threads):
                plan = self._plan(choice, reserve)
                if plan and (best is None or _replaces(plan, best)):
                    best = plan
                if best and self._is_roomy(best):
                    return best
            if best is None:
                break
        return best

    def _choices(self, solver: Solver, n_threads: int) -> Iterator[_Choice]:
        """Every basis size for each batch of folds, halving the batch down to one."""
        batch = max(min(self.shape.folds, _MAX_BATCH), 1)
        while True:
            for basis in solver.basis_sizes(self.shape):
                yield _Choice(solver, n_threads, batch, basis)
            if batch == 1:
                return
            batch = math.ceil(batch / 2)

    def _plan(self, choice: _Choice, reserve: int) -> Plan | None:
        """The plan for one choice, or None if it does not fit with `reserve` bytes left free."""
        needs, room = self._needs(choice), room_for(self.resources, choice.n_threads)
        if needs.solve > room - reserve:
            return None
        planner = ReadingPlanner(self.shape, self.resources, self.scratch_room)
        if not (reading := planner.reading(needs, room - reserve, choice.n_threads)):
            return None
        most, peak = math.inf, max(reading.memory, needs.solve) + reading.held
        if self.shape.is_fraction:
            most, peak = self._most_components(choice, reading, room)
        fold_models = result_memory.fold_model_bytes(self.shape, choice.solver)
        unplanned = max(fold_models - _FOLD_MODEL_BYTES, 0)
        if keeps_fold_models := fold_models > 0 and unplanned <= room - peak:
            room -= unplanned
        # Rotated models run side by side. BLAS's threads would wait on one another at each of the
        # many small steps, which on a busy machine has taken ten times as long.
        has_long_solves = needs.solve_seconds > _LONG_SOLVE_SECONDS and not needs.is_rotated
        spare = room - peak
        # A pass over the columns of each of X's fields in turn counts as one pass.
        column_passes = max(needs.passes.get(i, 0) for i in range(len(self.shape.inputs.matrix.x)))
        return Plan(
            choice.solver.name,
            choice.solver.route,
            replace(reading.layout, spare=spare, has_long_solves=has_long_solves),
            passes=math.ceil(needs.passes[ROWS] + column_passes),
            bytes_to_read=reading.decoded,
            peak_memory=self.resources.memory - spare,
            seconds=self._seconds(needs, reading),
            batch=choice.batch,
            basis=choice.basis,
            gap_rows=self._gap_rows(needs, reading, room)
            // self._fits(choice.batch)
            * choice.solver.holds_gaps,
            holds_gaps_by_column=choice.solver.holds_gaps_by_column,
            keeps_fold_models=keeps_fold_models,
            sampler=self._sampler(choice),
            most_components=most,
        )

    def _seconds(self, needs: Needs, reading: Reading) -> float:
        """Threads share the reading, cores the arithmetic, and workers both. Solves are serial."""
        n_threads, cores = reading.layout.n_threads, self.resources.threads
        shared = reading.seconds / n_threads + needs.work / min(n_threads, cores)
        overhead = _PASS_SECONDS * sum(needs.passes.values())
        workers = 1 if needs.is_local else self.resources.workers
        return shared / workers + needs.solves * needs.solve_seconds + overhead

    def _gap_rows(self, needs: Needs, reading: Reading, room: int) -> int:
        """How many rows with gaps the memory that the plan leaves free can hold, in float64.

        In a pass there is a copy of them for each thread, and one more. A solve has five copies of
        them, four of their scores, and a dozen other numbers for each.
        """
        width, n_threads = self.shape.inputs.matrix.width, reading.layout.n_threads
        in_pass, in_solve = room - reading.held - reading.memory, room - reading.held - needs.solve
        per_thread = min((in_pass + needs.idle_at_first) // (n_threads + 1), in_pass)
        return min(
            per_thread // (8 * (width + 1)),
            in_solve // (8 * (5 * width + 4 * self.shape.count + 12)),
        )

    def _most_components(self, choice: _Choice, reading: Reading, room: int) -> tuple[int, int]:
        """The most components that fit when the data is read in this way, and their memory."""
        read_plans = reading.layout.read_plans
        block = max(read_plan.memory for read_plan in read_plans.values())

        def memory(count: int) -> int:
            shape = replace(self.shape, found=count)
            needs = replace(self, shape=shape)._needs(choice)
            scores = read_plans[ROWS].grid.cells * (shape.sample_bytes - self.shape.sample_bytes)
            in_pass = needs.in_pass(choice.n_threads) + choice.n_threads * (block + scores)
            return max(in_pass, needs.solve) + reading.held

        counts = range(self.shape.count, self.shape.rank + 1)
        most = counts[max(bisect.bisect_right(counts, room, key=memory) - 1, 0)]
        return most, memory(most)

    def _fits(self, batch: int) -> int:
        """The number of models fitted at once: a batch of folds, and the model of all samples."""
        return batch + 1 if self.shape.folds else 1

    def _gap_reserve(self) -> int:
        """Bytes set aside so that a few rows with gaps stay cheap even when the budget is full.

        It is seven float64 copies of a dozen rows, and at most a tenth of the room.
        """
        wanted = 8 * self.shape.inputs.matrix.width * 7 * 12
        return min(wanted, max(room_for(self.resources, 1), 0) // 10)

    def _sampler(self, choice: _Choice) -> RowSampler | None:
        is_needed = self.shape.config.holds_samples_out
        return choice.solver.sampler(self.shape, choice.basis) if is_needed else None

    def _needs(self, choice: _Choice) -> Needs:
        """The solver's needs, plus learning the steps before its passes and scoring after them."""
        shape, batch, scores = self.shape, choice.batch, self.shape.config.output.scores
        needs = with_fills(
            choice.solver.needs(shape, batch, choice.basis), shape, self._fits(batch)
        )
        fits, sums = 1 if needs.is_rotated else self._fits(batch), shape.step_sums_bytes
        sampler, collected = self._sampler(choice), result_memory.collected_bytes(shape)
        scores = scores or (sampler is not None and not sampler.suffices)
        # Held-out limits keep the solver's rows, and a sample from the scoring pass or the first.
        sample, refitting = result_memory.sample_bytes(shape, sampler)
        rows = needs.kept * (shape.keeps_rows or needs.is_rotated) + sample
        results, in_fit = result_memory.result_bytes(shape) + collected, sample * (not scores)
        at_end = results + rows + max(self.publishing_bytes, refitting)
        validation = result_memory.confusion_bytes(shape, batch * (choice.n_threads + 1) + 1)
        validation += min(result_memory.fold_model_bytes(shape, choice.solver), _FOLD_MODEL_BYTES)
        # Scoring is allowed four copies of a tile, and six elementwise operations for each cell.
        tiles = shape.tile_bytes(tile_rows(shape.p + shape.m), 4)
        scores = scores and not (needs.gives_scores and sampler is None)
        scoring_seconds = scores * shape.n * shape.p * 6 / SWEEP_RATE
        # Each fit keeps its statistics through the passes, taken as a third of a whole model.
        kept = fits * (shape.fit_bytes // 3 + sums)
        in_scoring = max(results, 2 * shape.fit_bytes // 3 + collected + rows)
        row_passes = needs.passes.get(ROWS, 0) + needs.rounds * shape.learning_steps + scores
        needs = replace(
            needs,
            per_thread=max(needs.per_thread, (fits + 1) * sums + tiles),
            resident=max(needs.resident + in_fit, in_scoring) + kept + validation,
            solve=max(needs.solve + fits * sums + in_fit, at_end) + validation,
            passes={**needs.passes, ROWS: row_passes},
            work=needs.work + scoring_seconds,
        )
        if shape.config.significance is None:
            return needs
        depth, is_dual = shape.method.depth(shape.count), choice.solver.name == "gram"
        sizes = Sizes(shape, shape.count, depth, is_dual)
        return sizes.added_to(needs, choice.n_threads, held=collected + rows)

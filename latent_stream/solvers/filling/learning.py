"""The passes that fit a `Fill`: a survey of its rows, and then the sweeps of EM over them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import numpy as np

from latent_stream.driving import drive, relay
from latent_stream.engine.reduction import Passes, PassOptions, Reduction
from latent_stream.linalg.ppca.em import USUAL_RANK, Em, Sweep, SweepSums
from latent_stream.linalg.ppca.held_out_cells import HeldOutCells
from latent_stream.linalg.ppca.model import Ppca
from latent_stream.linalg.scaling import ColumnStats
from latent_stream.matrix.data_matrix import ROW, Block, DataMatrix
from latent_stream.preprocessing.fill import Fill, FillPlan
from latent_stream.preprocessing.steps import Side, Step, leftover, preprocess, steps_of
from latent_stream.solvers.problem import Subset

CALIBRATION_CELLS, _CALIBRATION_ROWS = 2**21, 384
"""The size of the sample that `calibrated` holds. A rule of thumb, at 16 MiB."""
_LARGER_SWEEPS = 9
"""For a fill above the usual rank, whose sweeps are slow. A rule of thumb."""

S = TypeVar("S")
Numbered = tuple[np.ndarray, np.ndarray]
"""The numbers of some rows in the data, and an array with an entry for each."""


def learn_fill(subset: Subset, fill: Fill, n_rows: int) -> Passes[Fill]:
    """Fit the fill to the subset's rows, as the steps before it leave them.

    It sees its own side alone, so Y never informs the fill of X. Nor does the held-out fold.
    """
    plan = fill.plan
    assert plan is not None
    subset = replace(subset, steps=steps_of(subset.steps, fill.side))
    rows = Rows(subset, fill.side, plan.rows, plan.reads_everything)
    survey = yield Surveying(rows, plan)
    numbers, bits = _in_order(survey.bits, (len(plan.columns) + 7) // 8)
    stats = survey.stats.above(leftover(subset.steps, side=fill.side))
    em = Em.start(bits, stats, min(plan.most_rank, USUAL_RANK))
    sweeps = em.run(plan.most_sweeps)
    if plan.holds_rows:
        in_memory = partial(_sweep_in_memory, numbers, survey.held)
        model = drive(sweeps, in_memory)
        if plan.most_rank > model.rank == USUAL_RANK and em.wants_more_components:
            larger = drive(Em.start(bits, stats, plan.most_rank).run(_LARGER_SWEEPS), in_memory)
            model = min(model, larger, key=lambda own: own.held_out_error)
        del in_memory
    else:
        model = yield from relay(sweeps, partial(Sweeping, replace(rows, numbers=numbers)))
    # A rare column that the rows lacked is filled with its mean over all the others.
    lacking = (stats.count[plan.rare] == 0) & (survey.rare.count > 0)
    model.mean[plan.rare[lacking]] = survey.rare.mean[lacking]
    model.scale[plan.rare[lacking]] = np.sqrt(survey.rare.variance[lacking])
    model.noise[plan.rare[lacking]] = 1
    if plan.scored_rows is None:
        return fill.with_model(model)

    scores = np.full((n_rows, model.rank), np.nan)
    for own, values in survey.held:
        scores[own] = model.scores(values)
    rest = np.setdiff1d(plan.scored_rows, plan.rows if plan.holds_rows else [])
    del survey
    if rest.size:
        is_pass = plan.reads_everything or len(rest) > len(plan.rows)
        for own, values in (yield RowScores(Rows(subset, fill.side, rest, is_pass), model)):
            scores[own] = values
    return replace(fill.with_model(model), scores=scores)


def calibrated(
    model: Ppca, steps: tuple[Step, ...], n_rows: int, *, is_tuned: bool
) -> Passes[Ppca]:
    """The model with errors that suit the gaps of these rows, as in `Em.calibrate`."""
    known = ~np.isnan(model.mean)
    count = min(
        max(CALIBRATION_CELLS // max(len(known), model.rank**2), 1), _CALIBRATION_ROWS, n_rows
    )
    chosen = np.unique(np.linspace(0, n_rows - 1, count).astype(int))
    plan = FillPlan(chosen, known, np.zeros(0, int), False, model.rank, True, 1)
    survey = yield Surveying(Rows(Subset(steps), "x", chosen, is_pass=False), plan)
    if not survey.held:
        return model
    numbers, bits = _in_order(survey.bits, (len(known) + 7) // 8)
    cells = HeldOutCells.of(bits, known, np.random.default_rng(0), every=1)
    sweeps = Em(model, bits, cells, survey.stats.count).calibrate(is_tuned=is_tuned)
    return drive(sweeps, partial(_sweep_in_memory, numbers, survey.held))


def _in_order(parts: list[Numbered], width: int) -> Numbered:
    numbers = np.concatenate([np.zeros(0, int), *(own for own, _ in parts)])
    order = np.argsort(numbers)
    return numbers[order], np.vstack([np.zeros((0, width), np.uint8), *(v for _, v in parts)])[
        order
    ]


def _sweep_in_memory(numbers: np.ndarray, held: list[Numbered], sweep: Sweep) -> SweepSums:
    sums = sweep.start()
    for own, values in held:
        sweep.add(sums, values, np.searchsorted(numbers, own))
    return sums


@dataclass(frozen=True)
class Rows:
    """Some rows of X or of Y, by their numbers in the data."""

    subset: Subset
    side: Side
    numbers: np.ndarray
    is_pass: bool
    """Whether they lie all over the data. Otherwise only the chunks that hold them are read."""

    def of(self, block: Block) -> Iterator[Numbered]:
        """Those in a block that may train and are not empty, preprocessed, a tile at a time."""
        for part in [block] if self.is_pass else block.chunks_holding(self.numbers):
            yield from self.among(part, np.isin(part.rows, self.numbers))

    def among(self, block: Block, chosen: np.ndarray | bool) -> Iterator[Numbered]:
        for tile in block.tiles(self.subset.allows(block) & chosen):
            values = getattr(preprocess(tile, self.subset.steps), self.side)
            if (has_value := ~np.isnan(values).all(1)).any():
                yield tile.extras[ROW][has_value], values[has_value]


@dataclass(frozen=True)
class _OverRows(Reduction[S]):
    rows: Rows

    @property
    def options(self) -> PassOptions:
        return PassOptions(counts_as_pass=self.rows.is_pass, resumable=False)

    def add(self, summary: S, block: Block) -> S:
        for numbers, values in self.rows.of(block):
            self.add_rows(summary, numbers, values)
        return summary

    @abstractmethod
    def add_rows(self, summary: S, numbers: np.ndarray, values: np.ndarray) -> None: ...


@dataclass
class Survey:
    stats: ColumnStats
    rare: ColumnStats
    """Of the plan's rare columns, over all the rows of the data."""
    bits: list[Numbered] = field(default_factory=list)
    """Which cells have a value."""
    held: list[Numbered] = field(default_factory=list)


@dataclass(frozen=True)
class Surveying(_OverRows[Survey]):
    """Where the rows' gaps are, their statistics, and their values if the plan holds those."""

    plan: FillPlan
    label = "gaps"

    def start(self, matrix: DataMatrix) -> Survey:
        plan = self.plan
        return Survey(ColumnStats.empty(len(plan.columns)), ColumnStats.empty(len(plan.rare)))

    def add(self, summary: Survey, block: Block) -> Survey:
        for _, values in self.rows.among(block, True) if self.plan.rare.size else ():
            stats = ColumnStats.of(values[:, self.plan.rare], np.ones(len(values)))
            summary.rare = summary.rare.merge(stats)
        return super().add(summary, block)

    def add_rows(self, summary: Survey, numbers: np.ndarray, values: np.ndarray) -> None:
        values[:, ~self.plan.columns] = np.nan
        summary.stats = summary.stats.merge(ColumnStats.of(values, np.ones(len(values))))
        summary.bits.append((numbers, np.packbits(~np.isnan(values), axis=1)))
        if self.plan.holds_rows:
            summary.held.append((numbers, values))

    def merge(self, first: Survey, second: Survey) -> Survey:
        stats, rare = first.stats.merge(second.stats), first.rare.merge(second.rare)
        return Survey(stats, rare, first.bits + second.bits, first.held + second.held)


@dataclass(frozen=True)
class Sweeping(_OverRows[SweepSums]):
    sweep: Sweep
    label = "filling"

    def start(self, matrix: DataMatrix) -> SweepSums:
        return self.sweep.start()

    def add_rows(self, summary: SweepSums, numbers: np.ndarray, values: np.ndarray) -> None:
        self.sweep.add(summary, values, np.searchsorted(self.rows.numbers, numbers))

    def merge(self, first: SweepSums, second: SweepSums) -> SweepSums:
        first += second
        return first


@dataclass(frozen=True)
class RowScores(_OverRows[list[Numbered]]):
    model: Ppca
    label = "rows with gaps"

    def start(self, matrix: DataMatrix) -> list[Numbered]:
        return []

    def add_rows(self, summary: list[Numbered], numbers: np.ndarray, values: np.ndarray) -> None:
        summary.append((numbers, self.model.scores(values)))

    def merge(self, first: list[Numbered], second: list[Numbered]) -> list[Numbered]:
        return first + second

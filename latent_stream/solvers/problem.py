"""What every solver starts from and ends with."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import is_
from typing import Any

import numpy as np

from latent_stream.config import Config, Solver
from latent_stream.inputs.balance import balancing_factors, class_totals
from latent_stream.inputs.buffers import REST as REST
from latent_stream.inputs.buffers import trains
from latent_stream.inputs.labelled import Inputs
from latent_stream.inputs.prepared import Prepared
from latent_stream.inputs.weights import class_numbers
from latent_stream.linalg.components import Components
from latent_stream.linalg.held_out import CompressedRows
from latent_stream.linalg.limits import QMoments
from latent_stream.linalg.prediction_errors import Errors
from latent_stream.linalg.runs import RunSearch
from latent_stream.matrix.data_matrix import WEIGHT, Block, Tile
from latent_stream.methods.base import Method
from latent_stream.preprocessing.steps import Step, preprocess
from latent_stream.solvers.plan import Plan
from latent_stream.solvers.row_sample import DualRows, NarrowedRows, RowSample, RowSampler
from latent_stream.solvers.run_search import Watch, is_series
from latent_stream.solvers.shape import Shape
from latent_stream.solvers.stand_in import StandIn


@dataclass(frozen=True)
class Problem:
    """A fit that is planned and ready to run."""

    inputs: Inputs
    config: Config
    plan: Plan
    first_pass: Any = None
    """`GapsFound.first_pass`, where the solver is to go on from it."""

    @cached_property
    def shape(self) -> Shape:
        return Shape(self.inputs, self.config)

    @property
    def method(self) -> Method:
        return self.shape.method

    def as_many_as(self, fit: Fit) -> Problem:
        """With as many components as another model has."""
        return self.with_model(n_components=max(len(fit.components), 1))

    def with_model(self, **settings: object) -> Problem:
        """With some of the `[model]` settings changed."""
        model = self.config.model.model_copy(update=settings)
        return replace(self, config=self.config.model_copy(update={"model": model}))

    def keeps_rows(self, subset: Subset) -> bool:
        """Whether this subset's rows are needed after the fit."""
        return subset.held_out is None and self.shape.keeps_rows

    @property
    def sampler_of_whole_rows(self) -> RowSampler | None:
        """The plan's sampler, unless the solver narrows the rows that it chooses."""
        sampler = self.plan.sampler
        return sampler if sampler and not sampler.narrowed_width else None

    @property
    def sampler_in_fit(self) -> RowSampler | None:
        """What the solver's first pass keeps for the limits. If a scoring pass follows, it does."""
        sampler = self.sampler_of_whole_rows
        return sampler if sampler and sampler.suffices and not self.config.output.scores else None

    @cached_property
    def watch(self) -> Watch | None:
        """The search for the longest gaps and repeats of the training samples."""
        return Watch.of_training(self.inputs.features) if is_series(self.inputs.matrix) else None

    def watch_in_fit(self, subset: Subset) -> Watch | None:
        """That search, if it must ride on the solver's pass since no scoring pass may follow."""
        return None if self.config.output.scores or subset.held_out is not None else self.watch

    def class_factors(self, held_out: int | None) -> tuple[float, ...] | None:
        """What balances the classes again among the samples that train one model, if needed."""
        usable = self.inputs.usable_shares
        if not self.config.balances_classes or (held_out is None and usable is None):
            return None
        totals = class_totals(self.inputs.matrix, Subset(held_out=held_out).allows)
        return balancing_factors(totals if usable is None else totals * usable)

    def choices(self, count: int) -> range:
        """The counts that a model fitted with `count` components may end up with."""
        settings = self.config.validation
        return range(1 if settings and settings.choose else count, count + 1)

    def check_count(self, count: int) -> None:
        """Ask for a new plan if a variance fraction took more components than fit the budget."""
        if count > self.plan.most_components:
            raise TooManyComponents(count, count)


class TooManyComponents(Exception):
    """A variance fraction takes more components or directions than the plan has room for."""

    def __init__(self, least: int, most: int) -> None:
        super().__init__(least, most)
        self.least, self.most = least, most
        """The fewest that it is worth planning for, and as many as are sure to do."""


class Unsuitable(Exception):
    """The planned solver cannot fit the data at all. The argument is the cause."""


class Fallback(Exception):
    """The data has turned out to suit another of the plan's solvers better."""

    def __init__(self, plan: Plan, cause: str) -> None:
        super().__init__(f"{cause}, so the {plan.route} solver takes over.")
        self.plan = plan


@dataclass(frozen=True)
class Subset:
    """The samples that train one model, and the steps fitted to them."""

    steps: tuple[Step, ...] = ()
    held_out: int | None = None
    """The fold that is left out, or None for the model of all samples."""
    class_factors: tuple[float, ...] | None = None
    """What multiplies the weights of each class's samples, so that the classes weigh alike here."""
    needs_y: bool = True
    """Whether the samples without a response are left out."""

    def has_steps_of(self, other: Subset) -> bool:
        """Whether both hold the very same step objects, and keep the weights as they are."""
        if self.class_factors or other.class_factors:
            return False
        return len(self.steps) == len(other.steps) and all(map(is_, self.steps, other.steps))

    def allows(self, block: Block) -> np.ndarray:
        """Which of a block's rows may train: those of positive weight that are not barred."""
        allowed = np.ones(len(block.rows), bool)
        if WEIGHT in block.extras:
            allowed &= block.extras[WEIGHT] > 0
        if self.held_out is not None:
            allowed &= trains(block.extras, self.held_out)
        return allowed

    def tiles(
        self, block: Block, among: np.ndarray | bool = True, rows: int | None = None
    ) -> Iterator[Tile]:
        """A block's training rows, preprocessed, at most `rows` at a time. `among` narrows them."""
        weights = self.weights(block) if self.class_factors else None
        has_y = block.has_y if self.needs_y else True
        for tile in block.tiles(self.allows(block) & has_y & among, rows):
            extras = tile.extras if weights is None else {**tile.extras, WEIGHT: weights[tile.at]}
            yield preprocess(replace(tile, extras=extras), self.steps)

    def weights(self, block: Block) -> np.ndarray:
        """The weight of each of a block's rows in this subset's model."""
        weights = block.extras.get(WEIGHT, np.ones(len(block.rows))).astype(np.float64)
        if self.class_factors:
            weights *= np.take(self.class_factors, class_numbers(block.matrix, block.rows))
        return weights


def weights_of(tile: Tile) -> np.ndarray:
    return tile.extras[WEIGHT].astype(np.float64) if WEIGHT in tile.extras else np.ones(len(tile.x))


def span_of(held_out: Iterable[int | None]) -> range:
    """The shortest range that covers these folds. None stands for the model of all samples."""
    folds = [fold for fold in held_out if fold is not None]
    return range(min(folds), max(folds) + 1)


def earliest(*cells: tuple[int, int] | None) -> tuple[int, int] | None:
    """The first of the (row, column) pairs that are given. Saved ones come back as lists."""
    return min(((cell[0], cell[1]) for cell in cells if cell), default=None)


@dataclass(frozen=True)
class Fit:
    """One model as a solver returns it."""

    solver: Solver
    prepared: Prepared
    components: Components
    q_moments: QMoments | None = None
    """The moments of the training samples' Q, where the solver learns them at no cost."""
    is_initial_guess: bool = False
    """Whether it lacks rows with gaps that did not fit in memory, and so is only a start."""
    has_exact_rows: bool = True
    """False where the rows had the data's cross-products only along the model's directions."""
    rows: CompressedRows | DualRows | NarrowedRows | None = None
    """The rows that the model was fitted to, if held-out limits will need them."""
    sample: RowSample = field(default_factory=RowSample)
    """The rows that the solver's own pass has kept for those limits."""
    stand_in: StandIn | None = None
    """What gives the training samples' scores without a pass, if anything does."""
    coefficient_span: tuple[np.ndarray, np.ndarray] | None = None
    """For a fold that was fitted to rotated features: an orthonormal basis (r, c) that spans its
    coefficients there, and those vectors as coefficients (p, c) of the data's own features."""
    runs: RunSearch | None = None
    """The gaps and repeats that the solver's own pass has found, in the rows that it read."""

    def raw_coefficients(self, count: int) -> np.ndarray:
        """The coefficients (p, m) between centred X and Y in their own units."""
        if self.coefficient_span is None:
            return self.components.raw_coefficients(count, self.prepared.x, self.prepared.y)
        basis, projected = self.coefficient_span
        return projected @ (basis.T @ self.components.coefficients(count)) * self.prepared.y.unit


@dataclass(frozen=True)
class Batch:
    """Models fitted on shared passes. A fold's errors come with it where they cost no pass."""

    main: Fit
    folds: dict[int, Fit]
    errors: dict[int, Errors]

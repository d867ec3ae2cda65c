"""What a solver must say: how it compresses the data, and what that costs."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

from latent_stream import config
from latent_stream.engine.reduction import Passes, together
from latent_stream.inputs.gaps import GapsFound
from latent_stream.solvers.cross_total import with_cross_total
from latent_stream.solvers.nipals import refine
from latent_stream.solvers.problem import Batch, Fit, Problem, Subset
from latent_stream.solvers.row_sample import RowSampler
from latent_stream.solvers.shape import Shape
from latent_stream.solvers.step_fitting import learn_steps

FLOPS = 6e10
"""Per second and thread, of a float64 matrix product on the benchmarks' machine."""
SWEEP_RATE = 3e9
"""Cells per second and thread, of one elementwise operation there. Both only rank the plans."""

Collect = Callable[[Batch], Passes[None]]


@dataclass(frozen=True)
class Needs:
    """Memory in bytes and work in seconds on one thread, for the fits that share their passes."""

    per_thread: int
    """Memory of each thread in a pass, besides its block."""
    resident: int
    """Memory beside the threads' in a pass."""
    solve: int
    """Memory between passes."""
    passes: dict[int, float]
    """By `Reduction.along`."""
    work: float
    solves: int
    solve_seconds: float
    """Of each solve between passes."""
    rounds: int
    """How often the steps are learned."""
    extra_bytes: dict[int, int] = field(default_factory=dict)
    """Memory per row or column of a block."""
    idle_at_first: int = 0
    """The part of `resident` that the first pass does not use."""
    kept: int = 0
    """Memory of the rows that a fit keeps for held-out limits, or to give the scores."""
    other_passes: tuple[tuple[int, int], ...] = ()
    """`resident` and `per_thread` of further passes, to which the planner adds nothing."""
    is_rotated: bool = False
    """Whether all models are fitted to rotated data, so that no fold has steps for each feature."""
    gives_scores: bool = False
    """Whether the training samples are scored from what the fit holds."""
    is_local: bool = False
    """Whether most of the work stays in this process even if there is a cluster."""

    def in_pass(self, n_threads: int) -> int:
        """The most memory in any pass, besides the threads' blocks."""
        passes = (self.resident, self.per_thread), *self.other_passes
        return max(resident + n_threads * each for resident, each in passes)


def count_rounds(shape: Shape, batch: int) -> int:
    """How many groups the folds are fitted in, `batch` at a time."""
    return max(math.ceil(shape.folds / batch), 1)


class Solver(ABC):
    """Reduces the data to rows that have its cross-products, and has the method fit those."""

    name: ClassVar[config.Solver]
    route: ClassVar[str]
    """Tells apart the solvers that share a `name`."""
    holds_gaps: ClassVar[bool] = True
    """Whether it keeps data with gaps in memory. If not, it leaves such data to another solver."""
    adds_new_samples: ClassVar[bool] = False
    """Whether a later fit reads only what was appended."""
    holds_gaps_by_column: ClassVar[bool] = False
    """Whether it keeps in memory the columns that have gaps, and not the rows."""

    @abstractmethod
    def needs(self, shape: Shape, batch: int, basis: int) -> Needs:
        """With `batch` folds fitted at once, and one of `basis_sizes`."""

    def basis_sizes(self, shape: Shape) -> Sequence[int]:
        """How many vectors it may hold, from the quickest choice to the smallest."""
        return [0]

    def sampler(self, shape: Shape, basis: int) -> RowSampler | None:
        """Chooses the rows that held-out limits need beside the solver's own, if any."""
        return shape.sampler(shape.sample_rows)

    def reads_held_out_rows(self, shape: Shape) -> bool:
        """Whether the errors of the folds come from `FoldErrors`, and not from a summary."""
        return True

    def preference(self, shape: Shape, holds_all_folds: bool) -> float:
        """What its estimated time is multiplied by when solvers are compared."""
        return 1

    @abstractmethod
    def solve(self, problem: Problem, subset: Subset) -> Passes[Fit]:
        """The model of some samples, whose steps are learned already."""

    def fit(self, problem: Problem, held_out: int | None = None) -> Passes[Fit]:
        """The model of all samples, or of all but one fold, from the steps on."""
        subset = yield from learn_steps(problem, held_out)
        fit = yield from refine(problem, subset, (yield from self.solve(problem, subset)))
        return (yield from with_cross_total(problem, subset, fit))

    def resample(
        self, problem: Problem, batches: Sequence[range], collect: Collect, main: Fit | None = None
    ) -> Passes[Fit]:
        """Give `collect` the models of each batch of folds, and return the model of all samples.

        By default every fold is a fit of its own, and those of a batch share only their reading.
        A solver that can serve the folds from one summary overrides this.
        """
        if main is None and problem.shape.is_fraction:  # the folds need to know the count
            main = yield from self.fit(problem)
        for folds in batches:
            each = problem if main is None else problem.as_many_as(main)
            late: list[GapsFound] = []
            fitting = [_holding_back(self.fit(each, fold), late) for fold in folds]
            found = yield from together([self.fit(each), *fitting] if main is None else fitting)
            if late:
                raise late[0]
            fits = [fit for fit in found if fit is not None]
            del found
            main = main or fits.pop(0)
            models = {fold: _no_longer_than(main, fits.pop(0)) for fold in folds}
            yield from collect(Batch(main, models, {}))
        assert main is not None
        return main


def _holding_back(fitting: Passes[Fit], gaps: list[GapsFound]) -> Passes[Fit | None]:
    """A fold's fit, or None if it has met gaps, which are then added to `gaps`.

    A fold may meet them a pass before the model of all samples does, which must report them, since
    its counts are kept.
    """
    try:
        return (yield from fitting)
    except GapsFound as found:
        gaps.append(found.with_traceback(None))
        return None


def _no_longer_than(main: Fit, fit: Fit) -> Fit:
    """A fold that was fitted beside the main model did not know how many components that has."""
    if not 0 < len(main.components) < len(fit.components):
        return fit
    model = fit.components.first(len(main.components))
    return replace(fit, components=model.above_noise(fit.prepared.noise))

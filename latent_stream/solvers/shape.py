"""The sizes of a fit, from which its memory and its time are estimated before any data is read."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from latent_stream.config import Config
from latent_stream.engine.disclosure import MAX_OBSERVED_RESPONSES
from latent_stream.inputs.labelled import Inputs
from latent_stream.inputs.weights import share_with_a_class
from latent_stream.methods.base import Method, Search
from latent_stream.methods.registry import method_of
from latent_stream.methods.regression import MAX_COEFFICIENTS
from latent_stream.preprocessing.steps import Baseline, Step, learning_runs, steps_of
from latent_stream.solvers.row_sample import RowSampler
from latent_stream.tuning import current_tuning

_MOST_SORTED_ROWS = 2**18
"""More samples are not sorted by their groups, which would take memory. A rule of thumb: with so
many, a model no longer learns single specimens by heart."""
_FRACTION_GUESS = 24
"""The components to plan for at first, where a variance fraction decides. A rule of thumb."""
_FEW_SAMPLES = 2**17
"""The scores of this many samples take 1 MiB for each component. No Gram matrix has more rows."""


@dataclass(frozen=True)
class Shape:
    """n samples, p features, m responses and `count` components."""

    inputs: Inputs
    config: Config
    gathers: bool = False
    """Whether the per-sample results stay in memory, however large they are."""
    found: int = 0
    """The components that a variance fraction takes, once that is known."""
    ruled_out: tuple[str, ...] = ()
    """The routes of the solvers that the data has proved not to suit."""

    @cached_property
    def method(self) -> Method:
        return method_of(self.config)

    @cached_property
    def search(self) -> Search:
        """How the stream solver would go about it."""
        expensive = self.has_expensive_passes
        return self.method.search(self.count, self.m, found=self.found, expensive=expensive)

    @cached_property
    def n(self) -> int:
        return self.inputs.matrix.n_samples

    @cached_property
    def p(self) -> int:
        return self.inputs.matrix.n_features

    @cached_property
    def m(self) -> int:
        return self.inputs.matrix.n_responses

    @property
    def count(self) -> int:
        wanted = self.config.model.n_components
        return min(int(wanted) or self.found or _FRACTION_GUESS, self.rank)

    @property
    def rank(self) -> int:
        return max(min(self.n - 1, self.p), 1)

    @property
    def is_fraction(self) -> bool:
        return self.config.model.n_components < 1

    @property
    def at_most(self) -> Shape:
        """With the most components that a variance fraction can take: that share of them all."""
        if self.found or not self.is_fraction:
            return self
        return replace(self, found=math.ceil(self.config.model.n_components * self.rank))

    @property
    def folds(self) -> int:
        return self.inputs.folds.count if self.inputs.folds else 0

    @property
    def groups_per_fold(self) -> int:
        """The summaries that a fold takes: one, and one more for each end that a buffer covers."""
        folds = self.inputs.folds
        return 3 if folds and folds.buffer else 1

    @property
    def has_coefficients(self) -> bool:
        """Whether the result holds coefficients, which it does unless they are too many."""
        return self.method.predicts and self.p * self.m <= MAX_COEFFICIENTS

    @property
    def validates_responses(self) -> bool:
        """Whether a fold's errors are those of Y. They do not change when X's rows or columns are
        rotated, so a solver may take them from its summary."""
        return self.method.validated_by == "responses"

    @property
    def keeps_held_out_scores(self) -> bool:
        """Whether a pass over a fold's samples keeps their scores, in place of the fold's model."""
        return self.n <= max(_FEW_SAMPLES, self.folds * self.p)

    def learning_runs(self, steps: Sequence[Step]) -> list[list[tuple[Step, ...]]]:
        """For X and for Y, the groups of these steps that learn on one pass each."""
        return [
            learning_runs(steps_of(steps, "x"), self.p),
            learning_runs(steps_of(steps, "y"), self.m),
        ]

    @cached_property
    def learning_steps(self) -> int:
        """The passes that it takes to fit the steps. X's and Y's share theirs."""
        return max(map(len, self.learning_runs(self.inputs.steps)))

    @property
    def refits_folds(self) -> bool:
        """Whether a fold sees other values or weights than the whole, and so cannot share sums."""
        return bool(self.learning_steps) or self.config.balances_classes

    @cached_property
    def step_sums_bytes(self) -> int:
        """The most that one such pass adds up: two float64 arrays for a run of each side."""

        def cells(run: tuple[Step, ...], width: int) -> int:
            n_terms = sum(step.n_terms for step in run[:-1] if isinstance(step, Baseline))
            n_sums = sum(step.n_sums for step in run if not step.fills_gaps)  # a fill has its own
            return n_sums * (width + n_terms)

        sides = zip(self.learning_runs(self.inputs.steps), (self.p, self.m), strict=True)
        return 16 * sum(
            max((cells(run, width) for run in runs), default=0) for runs, width in sides
        )

    @property
    def has_expensive_passes(self) -> bool:
        """Whether a streamed pass is worth saving at the price of more arithmetic."""
        return self.n * self.p >= current_tuning().expensive_cells and not self.folds

    @property
    def keeps_rows(self) -> bool:
        """Whether the solver's rows outlast the fit, for held-out limits or for resampling."""
        return self.config.holds_samples_out or self.config.significance is not None

    @property
    def has_warm_start(self) -> bool:
        """Whether the stream solver takes its first test vectors from a look at a few blocks."""
        search = self.search
        return self.has_expensive_passes and search.has_spare_vectors and not search.is_two_sided

    @property
    def sample_rows(self) -> int:
        """How many rows may be kept for held-out limits."""
        tuning = current_tuning()
        return min(tuning.sample_cells // (self.p + self.m), tuning.sample_rows)

    def sampler(self, size: int) -> RowSampler:
        """What chooses about `size` rows. Of an image, only a few pixels may have a class."""
        return RowSampler.of(self.n, size, self._labelled_share, self.places_by_group)

    @cached_property
    def _labelled_share(self) -> float:
        return share_with_a_class(self.inputs.matrix)

    @cached_property
    def places_by_group(self) -> np.ndarray | None:
        """Each row's place once replicates stand together, where a classifier's do not."""
        if not self.config.model.classifies or self.n > _MOST_SORTED_ROWS:
            return None
        codes = groups.of(np.arange(self.n)) if (groups := self.inputs.groups()) else np.zeros(0)
        if (np.diff(codes) >= 0).all():
            return None
        return np.argsort(np.argsort(codes, kind="stable")).astype(np.int32)

    @property
    def sampler_beside_dual_rows(self) -> RowSampler | None:
        """The dual form has every row. But a fold can rescale only the features themselves, so a
        scoring pass keeps those where they are few."""
        sampler = self.sampler(self.sample_rows)
        return sampler if sampler.holds_all and self.config.output.scores else None

    def tile_bytes(self, rows: int, copies: float) -> int:
        """Of `copies` float64 tiles of [X Y], and those that decoding and the steps make."""
        copies += bool(self.inputs.steps) + (not self.is_plain)
        return int(8 * copies * min(rows, self.n) * (self.p + self.m))

    @property
    def is_plain(self) -> bool:
        """Whether tiles are views of the blocks."""
        x = self.inputs.matrix.x
        return len(x) == 1 and x[0].dtype.kind == "f" and x[0].packing == type(x[0].packing)()

    @property
    def fit_bytes(self) -> int:
        """One fitted model, with its statistics and what its steps learned."""
        sums = sum(step.n_sums for step in self.inputs.steps)
        return 8 * (self.p + self.m) * (3 * self.count + 12 + sums)

    @property
    def n_predicted(self) -> int:
        """A sample's predicted values: the model's, its fold's, and probabilities or bounds."""
        more = 1 if self.config.model.classifies else 2 * (self.m <= MAX_OBSERVED_RESPONSES)
        return self.m * self.method.predicts * (1 + bool(self.folds) + more)

    @property
    def sample_bytes(self) -> int:
        """What scoring holds for each sample of a block."""
        return 16 * (3 * self.count + self.n_predicted + 10)

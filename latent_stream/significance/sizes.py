"""How much resampling holds in memory, for the planner and for the passes themselves.

A factor 8 is the size of a float64. The counts of copies are allowances, against which
tests/engine/test_memory.py holds the measured peak.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from latent_stream.config import Significance
from latent_stream.coords.labels import is_time
from latent_stream.engine.reduction import ROWS
from latent_stream.preprocessing.steps import Baseline
from latent_stream.significance.rows import PRODUCT_CELLS
from latent_stream.solvers.base import Needs
from latent_stream.solvers.shape import Shape
from latent_stream.tuning import current_tuning

MOST_UNITS = 4096
"""A bootstrap draws from at most this many units. Joining samples into so many adds an error of
1/√(2·4096), or 1%, to a standard error."""
MEAN_HARMONICS, SPREAD_HARMONICS = 6, 2
"""The harmonics of a cycle in the mean and in the spread. Six give any twelve monthly means."""
_LEAST_BATCH = 16
"""A plan has room for this many replicates to share a pass. Spare memory makes it more."""


@dataclass(frozen=True)
class Sizes:
    shape: Shape
    count: int
    """The components of the model."""
    depth: int
    """`Method.depth`."""
    has_dual_rows: bool
    """Whether the solver leaves every row in memory, rotated onto at most n columns."""

    @property
    def settings(self) -> Significance:
        assert self.shape.config.significance is not None
        return self.shape.config.significance

    @cached_property
    def columns(self) -> tuple[int, ...]:
        """The width of X, and of Y if the components depend on it."""
        return (self.shape.p, self.shape.m)[: 1 + self.shape.method.has_y_scores]

    @cached_property
    def scales(self) -> tuple[str, ...]:
        """The scaling that each replicate learns anew. That of a lone response changes nothing."""
        x, y = self.shape.config.x, self.shape.config.y
        modes = x.scale, y.scale if y and self.shape.m > 1 else "none"
        return tuple(mode if self.settings.bootstrap else "none" for mode in modes)[
            : len(self.columns)
        ]

    @property
    def rescales(self) -> bool:
        return any(mode != "none" for mode in self.scales)

    @property
    def leading(self) -> int:
        """The leading directions that the subspace of a side has, besides the model's own."""
        return current_tuning().subspace_width + 3 * self.depth

    @property
    def most_width(self) -> int:
        """A side with more columns than this is reduced to as many."""
        return self.leading + len(self.columns) * self.count

    @property
    def reduces_x(self) -> bool:
        return self.shape.p > self.most_width

    @property
    def uses_dual_rows(self) -> bool:
        """Rotated columns cannot be rescaled."""
        return self.has_dual_rows and self.reduces_x and not self.rescales

    @property
    def width(self) -> int:
        """The columns of the reduced rows."""
        return sum(own if own <= self.most_width else self._basis_width for own in self.columns)

    @property
    def _basis_width(self) -> int:
        return min(self.most_width, self.shape.n)

    @property
    def n_terms(self) -> int:
        """A bound on the regressors of the permutation test: baselines, and cycles in dates."""
        inputs = self.shape.inputs
        of_steps = sum(step.n_sums for step in inputs.steps if isinstance(step, Baseline))
        is_dated = any(map(is_time, inputs.samples.coords.values()))
        return of_steps + 2 * (2 * MEAN_HARMONICS + 1) * is_dated

    @property
    def held_rows(self) -> int:
        """The most reduced rows that are held in memory."""
        if self.uses_dual_rows:  # no pass could reduce the others
            return self.shape.n
        tuning = current_tuning()
        return min(
            max(tuning.held_cells // (self.width + self.n_terms), MOST_UNITS), tuning.held_rows
        )

    def moments_bytes(self, n_threads: int) -> int:
        """For each replicate, its cross-products in every thread and in their merged sum."""
        return 8 * (n_threads + 1) * (self.width + 1) ** 2

    def replicate_bytes(self, n_threads: int) -> int:
        """For each replicate, its draws, its model, and the sums from which it rescales."""
        scales = (2 * n_threads + 5) * sum(self.columns) * self.rescales
        return 8 * (2 * min(self.shape.n, MOST_UNITS) + 2 * self.width * self.count + scales)

    def loadings_bytes(self, n_threads: int, itemsize: int) -> int:
        """For each replicate, its loadings in every thread and in their merged sum."""
        return itemsize * (n_threads + 1) * self.shape.p * self.count * self.reduces_x

    @property
    def basis_bytes(self) -> int:
        """The directions of the subspaces."""
        lengths = (min(own, self.shape.n) if self.uses_dual_rows else own for own in self.columns)
        return sum(8 * own * self._basis_width for own in lengths if own > self.most_width)

    @property
    def held_bytes(self) -> int:
        return 8 * min(self.shape.n, self.held_rows) * (self.width + 4)

    @property
    def working_bytes(self) -> int:
        """The temporary products of one thread."""
        return 4 * 8 * min(PRODUCT_CELLS, self.shape.n * self.width * (self.width + self.count))

    def least_room(self, n_threads: int) -> int:
        """The memory that every plan has for replicates."""
        batch = min(self.settings.bootstrap, _LEAST_BATCH) + 1
        # Where rows are few, a quarter of X in float32 is held in place of the loadings.
        loadings = min(batch * self.loadings_bytes(n_threads, 4), self.shape.n * self.shape.p)
        return batch * (self.replicate_bytes(n_threads) + self.moments_bytes(n_threads)) + loadings

    def added_to(self, needs: Needs, n_threads: int, held: int) -> Needs:
        """The needs of a fit that resampling follows, when the fit still holds `held` bytes."""
        shape, settings = self.shape, self.settings
        replicates = self.least_room(n_threads)
        # The sums of the loadings' deviations and of their squares, and the standard errors.
        errors = 4 * 8 * shape.p * self.count
        # The test holds a few copies of its regressors, and reads the times of all samples.
        terms = 5 * min(shape.n, self.held_rows) * self.n_terms
        terms += 2 * shape.n * (len(shape.inputs.matrix.extras) + 1) * bool(shape.learning_steps)
        stages = [
            (n_threads + 2) * self.basis_bytes,
            self.basis_bytes + 7 * self.held_bytes + 8 * terms * (settings.permutations > 0),
            (self.basis_bytes + self.held_bytes + replicates + errors) * (settings.bootstrap > 0),
        ]
        peak = shape.fit_bytes + held + max(stages) + n_threads * self.working_bytes
        passes = 1 + 2 * (self.basis_bytes > 0)
        if self.uses_dual_rows:
            passes = int(not shape.config.output.scores)
        if settings.bootstrap:
            passes += self.rescales + (shape.n > self.held_rows) + self.reduces_x
        return replace(
            needs,
            resident=max(needs.resident, peak),
            solve=max(needs.solve, peak),
            passes={**needs.passes, ROWS: needs.passes[ROWS] + passes},
        )

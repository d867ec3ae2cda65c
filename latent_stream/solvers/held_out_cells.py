"""Cross-validation for a method without Y: hidden cells of the held-out rows are predicted.

Which cells are hidden depends only on the data, the row's number and `validation.seed`, and so not
on chunks, threads or the solver. `linalg.cell_errors` has the arithmetic.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from latent_stream.engine.reduction import Passes, Reduction
from latent_stream.errors import InputError
from latent_stream.linalg.cell_errors import CellErrors, hidden_squares
from latent_stream.linalg.scaling import ratio
from latent_stream.matrix.data_matrix import FOLD, Block, DataMatrix, Tile, tile_rows
from latent_stream.methods.base import Variables
from latent_stream.preprocessing.fill import fill_of
from latent_stream.solvers.cross_validation import CrossValidation
from latent_stream.solvers.problem import Fit, Problem, Subset, weights_of
from latent_stream.terminal import get_logger

log = get_logger(__name__)

N_GROUPS = 10
"""The random groups of features. Hiding a tenth of a row leaves its scores nearly as they are."""
N_SAMPLED_ROWS, FEWEST_GAP_PATTERNS = 64, 10
"""The rows whose gaps are looked at, and how many of them must have gaps for those to be hidden in
other rows. Both are rules of thumb. The sample takes as much memory as one float64 row."""
ENOUGH_CELLS = 10**7
"""Smaller data is gone over with several patterns for each row, until it counts as this many cells
or all patterns are used. It is a rule of thumb, for a fraction of a second."""


def shuffled(rows: np.ndarray, seed: int) -> np.ndarray:
    """A pseudo-random whole number below 2⁶³ for each row number, by multiplying and shifting."""
    keys = rows.astype(np.uint64) + np.random.SeedSequence(seed).generate_state(1, np.uint64)
    for _ in range(3):
        keys = (keys ^ (keys >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴/golden ratio
    return (keys >> np.uint64(1)).astype(np.int64)


class CellValidation(CrossValidation):
    """The errors of hidden cells of X, in the scaled and weighted space of each fold's model."""

    def __init__(self, problem: Problem, main: Fit) -> None:
        super().__init__(problem, main)
        assert problem.config.validation is not None
        self.seed, self.errors = problem.config.validation.seed, CellErrors.zeros(self.count)
        self.varies = main.prepared.factor > 0
        self.p = int(self.varies.sum())
        self.unit = math.sqrt(main.prepared.variance.sum() / self.p)
        """Errors are added up in this unit, so that their fourth powers do not overflow."""
        self.patterns = self._random_groups()
        """Each row marks features that are hidden together, as bits."""
        self.full_row = self.p
        """The number of values that the fullest tenth of the rows have."""

    def _random_groups(self) -> np.ndarray:
        count, groups = min(N_GROUPS, self.p), np.full(len(self.varies), -1)
        groups[self.varies] = np.random.default_rng(self.seed).permutation(self.p) % count
        return np.array([np.packbits(groups == group) for group in range(count)])

    def prepare(self) -> Passes[None]:
        """Take the data's own gaps as the patterns, if there are enough of them to tell by.

        They must come from several rows and reach half of the features, or the errors would speak
        of a few features only. And a row must keep at least two cells for each component.
        """
        has_gaps = self.prepared.counts.n_gappy or fill_of(self.prepared.steps)
        if self.problem.config.model.drops_gaps or not has_gaps:
            return
        sample = (yield GapPatterns(self.varies, self.seed)).bits
        n_values = self.p - np.bitwise_count(sample).sum(1, dtype=int)
        self.full_row = int(np.quantile(n_values, 0.9))
        patterns = sample[n_values < self.p]
        reached = np.bitwise_count(np.bitwise_or.reduce(patterns)).sum()
        n_visible = n_values.mean() ** 2 / self.p
        is_telling = 2 * reached >= self.p and n_visible >= 2 * self.count
        if len(patterns) >= FEWEST_GAP_PATTERNS and is_telling:
            log.info("Validation hides cells where %d other samples have gaps.", len(patterns))
            self.patterns = patterns

    def fold_errors(self, fit: Fit, fold: int) -> HiddenCellErrors:
        shape = self.problem.shape
        repeats = min(math.ceil(ENOUGH_CELLS / (shape.n * shape.p)), len(self.patterns))
        fewest = max(min(self.count + 1, self.full_row - math.ceil(self.full_row / N_GROUPS)), 1)
        drop = self.problem.config.model.drops_gaps
        return HiddenCellErrors(
            fit, fold, self.count, self.patterns, self.seed, repeats, fewest, self.unit, drop
        )

    def add(self, fold: int, fit: Fit, errors: CellErrors) -> None:
        self.errors += errors
        self.n_unconverged += not fit.components.converged

    def best_count(self, rule: str) -> int:
        if not self.errors.weight:
            raise InputError(
                "Cross-validation predicts some values of a sample from its others, and no sample "
                "has two features that vary. Remove [validation], or add features."
            )
        return self.errors.best_count(rule)

    def variables(self, count: int) -> Variables:
        """The errors are pooled over the features, and stand in the place of one response."""
        mean_square = self.errors.mean_square[:, None]
        yield "rmsecv", np.sqrt(mean_square) * self.unit
        yield "q2", ratio(mean_square[0] - mean_square, mean_square[0])


@dataclass(frozen=True)
class GapSample:
    """The gaps of the rows with the lowest keys."""

    keys: np.ndarray
    bits: np.ndarray


@dataclass(frozen=True)
class GapPatterns(Reduction[GapSample]):
    """A random sample of the rows' gaps in the features that `varies` (p,) marks."""

    varies: np.ndarray
    seed: int
    label = "gap patterns"

    def start(self, matrix: DataMatrix) -> GapSample:
        return GapSample(np.zeros(0, np.int64), np.packbits(self.varies)[None][:0])

    def add(self, summary: GapSample, block: Block) -> GapSample:
        for tile in Subset().tiles(block):
            gaps = np.isnan(tile.x) & self.varies
            trains = gaps.sum(1) < self.varies.sum()
            keys = shuffled(block.rows[tile.at][trains], self.seed)
            summary = self.merge(summary, GapSample(keys, np.packbits(gaps[trains], axis=1)))
        return summary

    def merge(self, first: GapSample, second: GapSample) -> GapSample:
        keys = np.concatenate([first.keys, second.keys])
        kept = np.argsort(keys)[:N_SAMPLED_ROWS]
        return GapSample(keys[kept], np.vstack([first.bits, second.bits])[kept])


@dataclass(frozen=True)
class HiddenCellErrors(Reduction[CellErrors]):
    """The errors of hidden cells in one fold's rows, under the model that left those rows out."""

    fit: Fit
    fold: int
    count: int
    patterns: np.ndarray
    seed: int
    repeats: int
    """How many of the patterns are hidden in each row, one at a time."""
    fewest_visible: int
    """A pattern that leaves a row fewer cells is skipped there. Scores from no more cells than
    components are wild, and their errors would drown those of the other rows."""
    unit: float
    drop: bool
    label = "validation"

    def start(self, matrix: DataMatrix) -> CellErrors:
        return CellErrors.zeros(self.count)

    def add(self, summary: CellErrors, block: Block) -> CellErrors:
        # A row takes about eight arrays over the components, beside the copies of its features.
        height = tile_rows(block.matrix.width + 8 * self.count)
        held_out = block.extras[FOLD] == self.fold
        for tile in Subset(self.fit.prepared.steps).tiles(block, held_out, height):
            summary += self._errors(tile, shuffled(block.rows[tile.at], self.seed))
        return summary

    def _errors(self, tile: Tile, keys: np.ndarray) -> CellErrors:
        prepared, loadings = self.fit.prepared, self.fit.components.loadings
        x = prepared.x.prepare(tile.x)
        gaps = np.isnan(x) if tile.filled is None else np.isnan(x) | tile.filled
        weights = weights_of(tile) * ~(gaps.any(1) & self.drop)
        usable = ~gaps & (prepared.factor > 0)
        np.copyto(x, 0, where=gaps)
        x /= self.unit
        squares, cells = np.zeros((len(x), loadings.shape[1] + 1)), np.zeros(len(x))
        for repeat in range(self.repeats):
            bits = self.patterns[(keys + repeat) % len(self.patterns)]
            hidden = np.unpackbits(bits, axis=1, count=x.shape[1]).view(bool) & usable
            visible = usable & ~hidden
            hidden &= (visible.sum(1) >= self.fewest_visible)[:, None]
            squares += hidden_squares(x, visible, hidden, loadings)
            cells += hidden.sum(1)
        # A fold that supports fewer components than the others repeats its largest model.
        squares = squares[:, np.arange(self.count + 1).clip(max=loadings.shape[1])]
        return CellErrors.of(squares * weights[:, None], cells * weights)

    def merge(self, first: CellErrors, second: CellErrors) -> CellErrors:
        return first + second

"""The pass that regresses a field on the training scores. It reads only that field, never X."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from latent_stream.engine.reduction import PassOptions, Reduction
from latent_stream.linalg.regression_maps import LAGS, RegressionSums
from latent_stream.matrix.chunk_grid import ChunkGrid
from latent_stream.matrix.data_matrix import Block, DataMatrix, Tile, scoring_rows
from latent_stream.model.arrays import SampleArrays
from latent_stream.model.score_series import TimeOrder
from latent_stream.solvers.problem import Subset, weights_of

_MOST_JOINED = 16
"""The most blocks that a task reads in turn. Only the first reads the times before it again."""


@dataclass(frozen=True)
class Regressing(Reduction[RegressionSums]):
    """The `RegressionSums` of a matrix's columns, after the steps of `subset`."""

    subset: Subset
    order: TimeOrder
    read: ChunkGrid = field(compare=False)
    """The blocks that the field is read in."""
    n_threads: int
    scores: np.ndarray | SampleArrays = field(compare=False)
    """The scores (n, A), which are NaN for a sample that did not train."""
    standardising: np.ndarray
    """(A, k): turns the scores into the k series that the field is regressed on."""
    label = "regression maps"

    @property
    def options(self) -> PassOptions:
        """Neighbouring blocks are joined as long as each thread still gets four."""
        lead, cuts = next(iter(self.read.bounds.items()))
        joined = int(np.clip((len(cuts) - 1) // (4 * self.n_threads), 1, _MOST_JOINED))
        return PassOptions(
            ChunkGrid(self.read.bounds | {lead: np.union1d(cuts[::joined], cuts[-1])})
        )

    def start(self, matrix: DataMatrix) -> RegressionSums:
        return RegressionSums.zeros(self.standardising.shape[1], matrix.n_features)

    def add(self, summary: RegressionSums, block: Block) -> RegressionSums:
        earlier = _Earlier(self.order)
        for part in block.others(self.read.within(block.region).regions()):
            dim, start = self.order.dim, part.region[self.order.dim].start
            if start and not (dim == block.matrix.lead and start > block.region[dim].start):
                span = slice(max(start - max(LAGS), 0), start)
                for before in block.others([{**part.region, dim: span}]):
                    for tile in self._tiles(before):
                        earlier.parts.append((before.rows[tile.at], tile.x.copy()))
            scores = self._scores(part) @ self.standardising
            for tile in self._tiles(part):
                for lag, changes in earlier.changes(part.rows[tile.at], tile.x):
                    summary.add_changes(lag, changes)
                trained = tile.part(np.isfinite(scores[tile.at]).all(1))
                if len(trained.x):
                    summary.add(trained.x, scores[trained.at], weights_of(trained))
            del part
        return summary

    def _tiles(self, block: Block) -> Iterator[Tile]:
        return self.subset.tiles(block, rows=scoring_rows(block.matrix.width))

    def _scores(self, block: Block) -> np.ndarray:
        if isinstance(self.scores, np.ndarray):
            return self.scores[block.rows]
        return self.scores.read(block.region, "scores").reshape(len(block.rows), -1)

    def merge(self, first: RegressionSums, second: RegressionSums) -> RegressionSums:
        return first.merge(second)


@dataclass
class _Earlier:
    """The rows that a task has read, and that later ones may yet be compared with."""

    order: TimeOrder
    parts: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """Rising row numbers (k,), and those rows (k, m)."""

    def changes(self, rows: np.ndarray, values: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """For each lag, how the next rows differ from those of that many times before."""
        stride, parts = self.order.stride, [*self.parts, (rows, values)]
        for lag, (seen, earlier) in itertools.product(LAGS, parts):
            before = rows - lag * stride
            known = np.isin(before, seen) & (rows // stride % self.order.length >= lag)
            if known.any():
                later, at = values[_span(np.flatnonzero(known))], seen.searchsorted(before[known])
                yield lag, np.subtract(later, earlier[_span(at)], dtype=np.float64)
        needed = [seen + max(LAGS) * stride > rows[-1] for seen, _ in parts]
        self.parts = [
            (seen[own], earlier[own])
            for (seen, earlier), own in zip(parts, needed, strict=True)
            if own.any()
        ]


def _span(positions: np.ndarray) -> slice | np.ndarray:
    """Rising positions as a slice, which copies nothing, if they are consecutive."""
    is_run = positions[-1] - positions[0] < len(positions)
    return slice(positions[0], positions[-1] + 1) if is_run else positions

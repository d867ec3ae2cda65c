"""The last pass of a fit from panels of rows, which leads back to the data's own columns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latent_stream.engine.reduction import Passes, Reduction
from latent_stream.inputs.prepared import Prepared
from latent_stream.matrix.data_matrix import Block, DataMatrix, Tile, vector_product_rows
from latent_stream.solvers.gram.panels import SideRows
from latent_stream.solvers.problem import REST, Problem, Subset
from latent_stream.solvers.row_moments import RowMoments, summarise_rows

_COLUMNS = 2**12
"""The columns that are widened to float64 at a time. A rule of thumb: they stay in the cache."""


def column_statistics(problem: Problem, subset: Subset) -> Passes[Prepared]:
    """The statistics of the training rows, with no products."""
    nothing = np.zeros((0, problem.inputs.matrix.width))
    _, groups = yield from summarise_rows(RowMoments(subset, test_vectors=nothing))
    return groups[REST].prepare(problem, subset)


@dataclass(frozen=True)
class DualProducts(Reduction[np.ndarray]):
    """DᵀX (c, p) for the rows X of one side, without their factor, and the `duals` D (n, c)."""

    rows: SideRows
    duals: np.ndarray
    label = "loadings"

    def start(self, matrix: DataMatrix) -> np.ndarray:
        return np.zeros((self.duals.shape[1], len(self.rows.factor)))

    def add(self, summary: np.ndarray, block: Block) -> np.ndarray:
        duals, width = self.duals[block.rows], summary.shape[1]
        # An empty row has no duals. A masked column gets NaN.
        for at, values in self.rows.tiles(block, duals.any(1), vector_product_rows(width)):
            own = np.ascontiguousarray(duals[at].T)
            for columns in (slice(i, i + _COLUMNS) for i in range(0, width, _COLUMNS)):
                summary[:, columns] += own @ values[:, columns].astype(np.float64, copy=False)
        return summary

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.add(first, second, out=first)


@dataclass(frozen=True)
class KeptRows(Reduction[list[Tile]]):
    """Copies of some rows as they were read. Their `at` holds their numbers in the data."""

    numbers: np.ndarray
    label = "alarms"

    def start(self, matrix: DataMatrix) -> list[Tile]:
        return []

    def add(self, summary: list[Tile], block: Block) -> list[Tile]:
        for tile in block.tiles(np.isin(block.rows, self.numbers)):
            x = tile.x if tile.x.base is None else tile.x.copy()
            summary.append(Tile(x, tile.y[:, :0].copy(), block.rows[tile.at], tile.extras, None))
        return summary

    def merge(self, first: list[Tile], second: list[Tile]) -> list[Tile]:
        return first + second

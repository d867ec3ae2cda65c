"""The two passes over whole columns behind the gram solver."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from latent_stream.engine.reduction import Reduction
from latent_stream.linalg.centring import centre
from latent_stream.linalg.scaling import ColumnStats, Scaling, column_squares
from latent_stream.linalg.scatter import ScatterMatrix, TsqrFactor, merged
from latent_stream.matrix.chunk_grid import ChunkGrid
from latent_stream.matrix.data_matrix import (
    Block,
    DataMatrix,
    finite_columns,
    product_rows,
    refuse_infinity,
)
from latent_stream.preprocessing.steps import Side, Step, leftover, preprocess
from latent_stream.solvers.problem import earliest


@dataclass(frozen=True)
class Slabs:
    """One field's training rows, preprocessed, a few columns at a time."""

    index: int
    rows: np.ndarray
    weights: np.ndarray
    steps: tuple[Step, ...]
    """Those of the field's side, X or Y."""
    side: Side
    offset: int
    """The first column of that side in [X Y]."""
    row_grid: ChunkGrid = field(compare=False)

    def tiles(self, block: Block) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Column numbers in [X Y], and their values."""
        columns, step = block.columns(self.index), product_rows(len(self.rows))
        gathered = (
            self._gather(block, columns) if any(s.needs_whole_rows for s in self.steps) else None
        )
        rows = slice(None) if len(self.rows) == block.matrix.n_samples else self.rows
        for at in (slice(start, start + step) for start in range(0, len(columns), step)):
            if gathered is not None:
                yield columns[at], gathered[rows, at]
                continue
            values = block.matrix.fields[self.index].packing.decode(
                block.stored(self.index)[rows, at]
            )
            if not finite_columns(values).all():
                refuse_infinity(values, self.rows, columns[at])
            for own in self.steps:
                values = own.apply(
                    values, {k: v[rows] for k, v in block.extras.items()}, columns[at] - self.offset
                )
            yield columns[at], values

    def _gather(self, block: Block, columns: np.ndarray) -> np.ndarray:
        """A step that needs whole rows makes each slab cost a pass over them."""
        out = np.empty((block.matrix.n_samples, len(columns)))
        for other in block.others(self.row_grid.regions()):
            for tile in other.tiles(np.isin(other.rows, self.rows)):
                done = preprocess(tile, self.steps)
                values = done.x if self.side == "x" else done.y
                out[other.rows[tile.at]] = values[:, columns - self.offset]
        return out


@dataclass(frozen=True)
class Piece:
    """Some columns' numbers in [X Y], with values that belong to them."""

    columns: np.ndarray
    values: np.ndarray


@dataclass
class ColumnSummary:
    """What a pass over one field's columns has found."""

    product: ScatterMatrix | TsqrFactor | None
    """XXᵀ over the complete columns that are not kept."""
    observed: np.ndarray
    """Per row, how many cells have a value."""
    stats: list[tuple[np.ndarray, ColumnStats]] = field(default_factory=list)
    kept: list[Piece] = field(default_factory=list)
    """Columns as they are: all of a narrow field, and those with gaps while they fit."""
    n_lost: int = 0
    """Columns with gaps that did not fit, which make the model only an initial guess."""
    first_gap: tuple[int, int] | None = None

    @property
    def n_kept(self) -> int:
        return sum(len(piece.columns) for piece in self.kept)


@dataclass(frozen=True)
class ColumnProducts(Reduction[ColumnSummary]):
    """G = Σⱼ xⱼxⱼᵀ over a field's columns, each centred and scaled as soon as it is read.

    A field with no more columns than there are samples is simply kept. `exact` accumulates a QR
    factor of Xᵀ in place of G, and `capacity` is how many columns with gaps may be kept.
    """

    slabs: Slabs
    scale: str
    """The `scale` setting. "block" needs all columns, so it is applied later, to G."""
    area: np.ndarray | None
    exact: bool
    capacity: int = field(default=0, compare=False)
    label = "Gram matrix"

    @property
    def along(self) -> int:
        return self.slabs.index

    def start(self, matrix: DataMatrix) -> ColumnSummary:
        n, is_wide = len(self.slabs.rows), matrix.fields[self.along].width > matrix.n_samples
        product = (TsqrFactor if self.exact else ScatterMatrix).zeros(n) if is_wide else None
        return ColumnSummary(product, np.zeros(n, np.int64))

    def add(self, summary: ColumnSummary, block: Block) -> ColumnSummary:
        for columns, values in self.slabs.tiles(block):
            complete, blank = np.ones(len(columns), bool), np.zeros(len(columns), bool)
            if not finite_columns(values).all():
                gaps = np.isnan(values)
                counts = gaps.sum(0)
                complete, blank = counts == 0, counts == len(gaps)
                if (counts[~blank] > 0).any():
                    row, column = divmod(int((gaps & ~blank).argmax()), len(columns))
                    first = int(self.slabs.rows[row]), int(columns[column])
                    summary.first_gap = earliest(first, summary.first_gap)
            complete &= summary.product is not None
            self._keep(summary, columns, values, ~complete & ~blank)
            if complete.any():
                values = values if complete.all() else values.compress(complete, 1)
                self._multiply(summary, columns[complete], values)
        return summary

    def _keep(
        self, summary: ColumnSummary, columns: np.ndarray, values: np.ndarray, which: np.ndarray
    ) -> None:
        """Keep the marked columns as they are, because they have gaps or the field is narrow."""
        if not which.any():
            return
        columns, values = columns[which], values.compress(which, 1).astype(np.float64, copy=False)
        summary.stats.append((columns, ColumnStats.of(values, self.slabs.weights)))
        summary.observed += (~np.isnan(values)).sum(1)
        self._store(summary, Piece(columns, values))

    def _store(self, summary: ColumnSummary, piece: Piece) -> None:
        if summary.product is None or summary.n_kept + len(piece.columns) <= self.capacity:
            summary.kept.append(piece)
        else:
            summary.n_lost += len(piece.columns)

    def _multiply(self, summary: ColumnSummary, columns: np.ndarray, values: np.ndarray) -> None:
        """Add complete columns to G."""
        assert summary.product is not None
        weights, centred = self.slabs.weights, np.empty(values.shape)
        mean = centre(values, weights / weights.sum(), centred)
        if (weights != 1).any():
            centred *= np.sqrt(weights)[:, None]
        ones = np.ones(len(columns), np.int64)
        stats = ColumnStats(
            ones * len(weights), ones * weights.sum(), mean, column_squares(centred)
        )
        in_side = columns - self.slabs.offset
        stats = stats.above(leftover(self.slabs.steps, in_side, self.slabs.side))
        area = None if self.area is None else self.area[in_side]
        factor = Scaling.of(stats, self.scale, area, blocks=()).factor * stats.varies
        if (factor != 1).any():
            centred *= factor
        summary.product.add(centred.T)
        summary.stats.append((columns, stats))
        summary.observed += len(columns)

    def merge(self, first: ColumnSummary, second: ColumnSummary) -> ColumnSummary:
        if first.product is not None and second.product is not None:
            first.product = merged(first.product, second.product)
        first.observed = first.observed + second.observed
        first.stats += second.stats
        first.n_lost += second.n_lost
        for piece in second.kept:
            self._store(first, piece)
        first.first_gap = earliest(first.first_gap, second.first_gap)
        return first


@dataclass(frozen=True)
class BackProjection(Reduction[list[Piece]]):
    """Xᵀd for the centred columns of one field, and the vectors d in `duals` (n, c)."""

    slabs: Slabs
    mean: np.ndarray
    duals: np.ndarray
    label = "loadings"

    @property
    def along(self) -> int:
        return self.slabs.index

    def start(self, matrix: DataMatrix) -> list[Piece]:
        return []

    def add(self, summary: list[Piece], block: Block) -> list[Piece]:
        for columns, values in self.slabs.tiles(block):
            summary.append(Piece(columns, np.dot(self.duals.T, values - self.mean[columns]).T))
        return summary

    def merge(self, first: list[Piece], second: list[Piece]) -> list[Piece]:
        return first + second

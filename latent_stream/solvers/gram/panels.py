"""The Gram matrix of X or of Y from panels of rows, with no transposed copy of the data.

One panel stays in memory, without its masked columns, while the later rows stream past it in
strips. With P panels the data is read (P + 1)/2 times.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from latent_stream.engine.reduction import Passes, PassOptions, Reduction
from latent_stream.linalg.row_factor import Audit, RowBasis, RowGram, rounding_of, row_products
from latent_stream.linalg.scaling import ratio
from latent_stream.matrix.chunk_grid import ChunkGrid
from latent_stream.matrix.data_matrix import Block, DataMatrix, flat_positions, tile_rows
from latent_stream.preprocessing.steps import Side, Step
from latent_stream.solvers.problem import Unsuitable

BASIS_ROWS = 8
"""The most rows in a `RowBasis`: enough for a mean, two harmonics and a trend."""
_SAMPLED_SHARE, _MOST_SAMPLED_BLOCKS = 0.1, 4
"""Those rows come from a tenth of the blocks, or from four. A rule of thumb."""
_GOLDEN = (math.sqrt(5) - 1) / 2
"""Multiples of the golden ratio pick those blocks. They spread well, and follow no cycle."""
_GAPS, _EXTREME = "The data has gaps or infinite values", "The values are extremely large or small"
_UNLIKE = "The scales of the folds differ widely"
_LARGEST_EXPONENT = 200
"""Sampled values may reach 2 to this power, or to its negative. Their fourth powers fit float64."""


def strip_rows(panel_rows: int) -> int:
    """The rows of a strip. BLAS reaches 60% of its speed at 60 rows, 80% at 120 and 95% at 240."""
    return min(max(panel_rows // 7, 16), 256)


def count_reads(n: int, panel_rows: int) -> float:
    """How often the data is read: once for each panel, from that panel's first row on."""
    return sum(n - first for first in range(0, n, panel_rows)) / n


@dataclass(frozen=True)
class SideRows:
    """All rows of X or of Y, after some fitted steps, and with each column times a factor."""

    side: Side
    steps: tuple[Step, ...]
    factor: np.ndarray

    def tiles(
        self, block: Block, among: np.ndarray | None = None, rows: int | None = None
    ) -> Iterator[tuple[slice | np.ndarray, np.ndarray]]:
        """Places in the block, and the rows there without the factor."""
        rows = rows or tile_rows(len(self.factor))
        for at, values in block.side_tiles(among, rows, of_y=self.side == "y"):
            for step in self.steps:
                values = step.apply(values, {name: own[at] for name, own in block.extras.items()})
            yield at, values


@dataclass(frozen=True)
class _Residuals:
    """Splits the rows of a side, which must all have the same columns or else be empty."""

    rows: SideRows
    columns: np.ndarray
    """The numbers of the columns that are not masked."""
    factor: np.ndarray
    """Those columns' factors, times a power of 2 that keeps float32 products from overflowing."""
    basis: RowBasis

    def write(self, block: Block, at: slice, out: np.ndarray) -> np.ndarray:
        """Write the residuals of some rows to `out`, and return their coordinates."""
        among, parts = np.zeros(len(block.rows), bool), []
        among[at] = True
        for _, values in self.rows.tiles(block, among):
            own, out = out[: len(values)], out[len(values) :]
            parts.append(self._split(values, own))
        return np.vstack(parts)

    def _split(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        n_masked = values.shape[1] - len(self.columns)
        kept = values.take(self.columns, axis=1) if n_masked else values
        with np.errstate(invalid="ignore", over="ignore"):
            coordinates = self.basis.split(kept * self.factor, out)
        # A row with any gap or infinity has no coordinates. The count shows if it is wholly empty.
        is_empty = ~np.isfinite(coordinates).all(1)
        expected = n_masked * len(values) + len(self.columns) * is_empty.sum()
        if (n_masked or is_empty.any()) and np.count_nonzero(np.isnan(values)) != expected:
            raise Unsuitable(_GAPS)
        out[is_empty] = 0
        return coordinates


def panel_grams(
    rows: SideRows,
    samples: dict[str, int],
    grid: ChunkGrid,
    panel_bytes: int,
    dtype: type[np.floating[Any]],
    rider: Reduction[Any] | None = None,
    factors: Sequence[np.ndarray] = (),
) -> Passes[tuple[Iterator[RowGram], Any]]:
    """The Gram matrix of a side that is read on `grid`, and the summary of a `rider`.

    The rider is another pass. It rides on the reads for the first panel, which cover all the data.
    With `factors`, the same reads give a matrix for each of those in the place of `rows.factor`,
    which must be no smaller. The matrices stay triangles until the iterator comes to them.
    """
    residuals, unit = yield from _sampled(rows, samples, grid)
    weights = tuple(ratio(own, rows.factor)[residuals.columns] ** 2 for own in factors)
    n, width = math.prod(samples.values()), len(residuals.columns)
    step = n // grid.extent  # rows in one position of the first dimension
    height = min(panel_bytes // (width * np.dtype(dtype).itemsize), n)
    buffer, strip = np.empty((height, width), dtype), strip_rows(height)
    coordinates = np.empty((n, len(residuals.basis.rows)))
    triangles = [_Triangle(residuals.basis, own) for own in weights or (None,)]
    first, ridden = 0, None
    while first < grid.extent:
        last = grid.floor(first + height // step, above=first)
        held = buffer[: (last - first) * step]
        panel = _Panel(residuals, first, last, first * step, buffer.dtype.name, weights, held)
        loaded = yield _Load(panel, rider)
        strips = grid.coarsened(max(strip // step, 1), first, last)
        found = yield _Products(panel, rider, grid, strips, strip)
        for numbers, values in loaded.pieces:
            coordinates[numbers] = values
        for i, triangle in enumerate(triangles):
            triangle.add(panel, [(numbers, own[i]) for numbers, own in found.pieces], coordinates)
        if rider:
            ridden, rider = rider.merge(loaded.ridden, found.ridden), None
        first = last
        panel.values = np.zeros((0, 0))  # The executor may still hold the pass, and so the panel.
    return (triangle.gram(coordinates, unit, dtype) for triangle in triangles), ridden


@dataclass(frozen=True)
class _Triangle:
    """The lower triangle of one Gram matrix in the pieces that the panels have given."""

    basis: RowBasis
    weights: np.ndarray | None
    """Of the columns, where the matrix has other factors than the panels."""
    blocks: list[tuple[np.ndarray, int, np.ndarray]] = field(default_factory=list)
    audits: list[Audit] = field(default_factory=list)
    overlaps: list[np.ndarray] = field(default_factory=list)
    """As `RowGram.reweighted` takes them, for a few rows each."""

    def add(self, panel: _Panel, pieces: _Pieces, coordinates: np.ndarray) -> None:
        held, start = panel.values, panel.first_row
        self.blocks.extend((numbers, start, values) for numbers, values in pieces)
        own = coordinates[start : start + len(held)]
        self.audits.append(Audit.of(held, start, own, self.weights))
        if self.weights is not None:
            vectors, rows = self.basis.vectors * self.weights, strip_rows(0)
            self.overlaps.extend(
                row_products(held[i : i + rows], vectors) for i in range(0, len(held), rows)
            )

    def gram(self, coordinates: np.ndarray, unit: float, dtype: type[np.floating[Any]]) -> RowGram:
        """The whole matrix in the data's own units. This uses up the pieces."""
        products = np.zeros((len(coordinates), len(coordinates)))
        while self.blocks:
            numbers, start, values = self.blocks.pop()
            products[numbers, start : start + len(values)] = values.T / np.float64(unit**2)
        _check_range(products.diagonal() * unit**2, coordinates, dtype)
        rounding = rounding_of(products, self.audits, unit)
        gram = RowGram(products, coordinates / unit, self.basis.rows, rounding)
        if self.weights is None:
            return gram
        metric = row_products(self.basis.vectors, self.basis.vectors, self.weights)
        if not (weighted := gram.reweighted(np.vstack(self.overlaps) / unit, metric)):
            raise Unsuitable(_UNLIKE)
        _check_range(weighted.products.diagonal() * unit**2, weighted.coordinates * unit, dtype)
        return weighted


def _check_range(
    squares: np.ndarray, coordinates: np.ndarray, dtype: type[np.floating[Any]]
) -> None:
    """Refuse rows so much longer or shorter than the sampled ones that their products are lost.

    `squares` are those of the residuals. A row's squared length must keep to the upper half of the
    negative exponents, which leaves the lower half for a residual that is far shorter than its row.
    """
    whole = squares + np.nansum(coordinates**2, axis=1)
    if not np.isfinite(whole).all() or whole[whole > 0].min() < np.sqrt(np.finfo(dtype).tiny):
        raise Unsuitable(_EXTREME)


def _sampled(
    rows: SideRows, samples: dict[str, int], grid: ChunkGrid
) -> Passes[tuple[_Residuals, float]]:
    """Read a few rows, which show the masked columns and give the basis.

    The unit, which is returned too, is the power of 2 that brings their largest value near 1.
    """
    regions = grid.regions()
    count = min(math.ceil(_SAMPLED_SHARE * len(regions)), _MOST_SAMPLED_BLOCKS)
    each = max(min(BASIS_ROWS, math.prod(samples.values()) // 4) // count, 1)
    wanted = []
    for share in (np.arange(1, count + 1) * _GOLDEN) % 1:
        own = flat_positions(samples, regions[int(share * len(regions))])
        wanted.append(own[np.linspace(0, len(own) - 1, each).astype(int)])
    pieces = yield _Sample(rows, np.unique(np.concatenate(wanted)), grid.extent)
    numbers, values = (np.concatenate(part) for part in zip(*pieces, strict=True))
    order = [i for i in np.argsort(numbers) if not np.isnan(values[i]).all()]
    columns = np.flatnonzero(~np.isnan(values).all(0))
    sample = values[np.ix_(order, columns)] * rows.factor[columns]
    if not np.isfinite(sample).all():
        raise Unsuitable(_GAPS)
    if not sample.any():
        raise Unsuitable("The rows of the first look are all empty or zero")
    exponent = int(np.frexp(np.abs(sample).max())[1])
    if abs(exponent) > _LARGEST_EXPONENT:
        raise Unsuitable(_EXTREME)
    unit = 2.0**-exponent
    basis = RowBasis.of(numbers[order], sample * unit)
    return _Residuals(rows, columns, rows.factor[columns] * unit, basis), unit


_Pieces = list[tuple[np.ndarray, np.ndarray]]
"""The numbers of some rows, each time with values that belong to them."""


@dataclass(frozen=True)
class _Sample(Reduction[_Pieces]):
    """Copies of the rows with these `numbers`. Only the blocks that hold one are read."""

    rows: SideRows
    numbers: np.ndarray
    extent: int
    label = "first look"

    @property
    def options(self) -> PassOptions:
        return PassOptions(stop=self.extent, counts_as_pass=False, resumable=False, is_local=True)

    def start(self, matrix: DataMatrix) -> _Pieces:
        return []

    def add(self, summary: _Pieces, block: Block) -> _Pieces:
        tiles = self.rows.tiles(block, np.isin(block.rows, self.numbers))
        return summary + [(block.rows[at], values.copy()) for at, values in tiles]

    def merge(self, first: _Pieces, second: _Pieces) -> _Pieces:
        return first + second


@dataclass
class _Found:
    pieces: list[tuple[np.ndarray, Any]]
    ridden: Any
    """The rider's summary."""


@dataclass
class _Panel:
    """The residuals of the rows between two positions on the first dimension."""

    residuals: _Residuals
    first: int
    last: int
    first_row: int
    precision: str
    """Part of a checkpoint's key, so that saved float32 products never pass for float64 ones."""
    weights: tuple[np.ndarray, ...]
    """Of the columns, for each of several Gram matrices. Empty for the one of the rows as held."""
    values: np.ndarray = field(compare=False)

    def products(self, rows: np.ndarray, stop: int | None = None) -> list[np.ndarray]:
        """For each Gram matrix, those of the panel up to `stop` with some rows.

        Several matrices are kept in the panel's precision, since they take the panel's room.
        """
        held = self.values[:stop]
        if not self.weights:
            return [row_products(held, rows)]
        with np.errstate(over="ignore"):  # `_check_range` looks for an overflow.
            return [row_products(held, rows, own).astype(held.dtype) for own in self.weights]


@dataclass(frozen=True)
class _PanelPass(Reduction[_Found]):
    panel: _Panel
    rider: Reduction[Any] | None

    def start(self, matrix: DataMatrix) -> _Found:
        return _Found([], self.rider.start(matrix) if self.rider else None)

    def _ride(self, summary: _Found, block: Block) -> None:
        if self.rider:
            summary.ridden = self.rider.add(summary.ridden, block)

    def merge(self, first: _Found, second: _Found) -> _Found:
        ridden = self.rider.merge(first.ridden, second.ridden) if self.rider else None
        return _Found(first.pieces + second.pieces, ridden)


@dataclass(frozen=True)
class _Load(_PanelPass):
    """Fills the panel with the residuals of its rows. The pieces are their coordinates."""

    label = "loading a panel"

    @property
    def options(self) -> PassOptions:
        """`_Products` counts the reading of the panel as its own."""
        return PassOptions(
            start=self.panel.first,
            stop=self.panel.last,
            counts_as_pass=False,
            resumable=False,
            is_local=True,
        )

    def add(self, summary: _Found, block: Block) -> _Found:
        edges = [0, *(np.flatnonzero(np.diff(block.rows) > 1) + 1), len(block.rows)]
        for at in map(slice, edges[:-1], edges[1:]):  # runs of consecutive rows
            out = self.panel.values[block.rows[at.start] - self.panel.first_row :]
            summary.pieces.append((block.rows[at], self.panel.residuals.write(block, at, out)))
        self._ride(summary, block)
        return summary


@dataclass(frozen=True)
class _Products(_PanelPass):
    """The pieces are the `_Panel.products` with its own rows and with all later ones."""

    read: ChunkGrid = field(compare=False)
    strips: ChunkGrid = field(compare=False)
    """The blocks of this pass. Each lies in the panel or after it, and may span several `read`."""
    strip_rows: int = field(compare=False)
    label = "Gram matrix"

    @property
    def options(self) -> PassOptions:
        sides = (self.panel.residuals.rows.side,)
        return PassOptions(self.strips, self.panel.first, sides=sides, is_local=True)

    def add(self, summary: _Found, block: Block) -> _Found:
        start, stop = (
            block.rows[0] - self.panel.first_row,
            block.rows[-1] + 1 - self.panel.first_row,
        )
        if stop <= len(self.panel.values):
            products = self.panel.products(self.panel.values[start:stop], stop)
            return replace(summary, pieces=[*summary.pieces, (block.rows, products)])
        for numbers, strip in self._read_strips(summary, block):
            summary.pieces.append((numbers, self.panel.products(strip)))
        return summary

    def _read_strips(
        self, summary: _Found, block: Block
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The numbers and the residuals of the block's rows, in one buffer that is used again."""
        height = math.ceil(len(block.rows) / math.ceil(len(block.rows) / self.strip_rows))
        strip = np.empty((height, self.panel.values.shape[1]), self.panel.values.dtype)
        numbers, filled = np.empty(height, np.int64), 0
        for part in block.others(self.read.within(block.region).regions()):
            self._ride(summary, part)
            done = 0
            while count := min(len(part.rows) - done, height - filled):
                at = slice(done, done + count)
                self.panel.residuals.write(part, at, strip[filled:])
                numbers[filled : filled + count] = part.rows[at]
                done, filled = done + count, (filled + count) % height
                if not filled:
                    yield numbers.copy(), strip
            del part
        if filled:
            yield numbers[:filled], strip[:filled]

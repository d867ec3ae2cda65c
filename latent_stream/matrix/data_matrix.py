"""The data of a job as one matrix [X Y], and the blocks and tiles in which a pass sees it.

A block is a region of whole chunks, which one task reads. A tile is a few rows of a block,
decoded to physical values, and is what the arithmetic works on.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from latent_stream.coords.spans import Positions
from latent_stream.matrix.field import Field, Region
from latent_stream.storage.state import digest

TILE_CELLS = 2**20
"""The usual size of a tile. It is a rule of thumb: larger tiles spend less time in Python and suit
BLAS, and smaller ones stay in the processor's cache."""

WEIGHT, FOLD = "weight", "fold"
"""The names of the sample weights and of the fold numbers among the extras."""
ROW = "row"
"""The name under which a block adds the numbers of its rows to the extras."""


@dataclass(frozen=True)
class DataMatrix:
    """The variables of X and Y side by side, with one row for each sample."""

    samples: dict[str, int]
    """The sizes of the sample dimensions, which are flattened in C order."""
    x: tuple[Field, ...]
    y: tuple[Field, ...] = ()
    extras: dict[str, Field] = field(default_factory=dict)
    """Fields of one value per sample that travel with the rows: weights, folds and times."""
    all_months: AllMonths | None = None
    """Where the rows are those of some months, and the steps learn from the others too."""

    @property
    def n_samples(self) -> int:
        return math.prod(self.samples.values())

    @property
    def n_features(self) -> int:
        return sum(f.width for f in self.x)

    @property
    def n_responses(self) -> int:
        return sum(f.width for f in self.y)

    @property
    def width(self) -> int:
        return self.n_features + self.n_responses

    @property
    def fields(self) -> tuple[Field, ...]:
        """X's variables, then Y's."""
        return (*self.x, *self.y)

    @property
    def lead(self) -> str:
        """The dimension along which a store may grow."""
        return next(iter(self.samples))

    def chunk_rows(self) -> np.ndarray:
        """The number of the first row of each of X's chunks along `lead`, and then the end.

        Data without chunks counts as cut every 16 positions.
        """
        length, edges = self.samples[self.lead], self.x[0].edges(self.lead)
        edges = np.append(np.arange(0, length, 16), length) if edges is None else edges
        return edges * (self.n_samples // length)

    def with_fields(self, fields: Sequence[Field]) -> DataMatrix:
        """The matrix with these in the place of its `fields`."""
        return replace(self, x=tuple(fields[: len(self.x)]), y=tuple(fields[len(self.x) :]))

    def with_extras(self, extras: Mapping[str, Field]) -> DataMatrix:
        """The matrix with these extras beside those that it has."""
        return replace(self, extras={**self.extras, **extras})

    def taking(self, dim: str, positions: Positions) -> DataMatrix:
        """The matrix of the rows at these positions along a sample dimension."""
        x, y = (tuple(f.taking(dim, positions) for f in side) for side in (self.x, self.y))
        extras = {name: extra.taking(dim, positions) for name, extra in self.extras.items()}
        return DataMatrix(self.samples | {dim: len(positions)}, x, y, extras)

    def over_all_months(self) -> DataMatrix:
        """The matrix that the steps learn from.

        A sample of another month takes the extras that it lacks, such as its fold, from the
        nearest chosen one. A fold that holds out a winter thus holds out the months around it.
        """
        if self.all_months is None:
            return self
        matrix, dim, chosen = self.all_months
        nearest = np.searchsorted((chosen[1:] + chosen[:-1]) / 2, np.arange(matrix.samples[dim]))
        lacking = {name: f for name, f in self.extras.items() if name not in matrix.extras}
        return matrix.with_extras({name: f.taking(dim, nearest) for name, f in lacking.items()})

    def only_y(self) -> DataMatrix:
        """The matrix with Y in the place of X."""
        whole = self.all_months and self.all_months._replace(matrix=self.all_months.matrix.only_y())
        return replace(self, x=self.y, y=(), all_months=whole)

    def offset(self, index: int) -> int:
        """The first column of a field in [X Y]."""
        return sum(f.width for f in self.fields[:index])

    @property
    def _fields_and_extras(self) -> tuple[Field, ...]:
        return (*self.fields, *self.extras.values())

    def fingerprint(self, stop: int | None = None) -> str | None:
        """A hash that changes if the samples before `stop` on the leading dimension do.

        It is None if some field has no fingerprint.
        """
        stop = self.samples[self.lead] if stop is None else stop
        fingerprints = [f.fingerprint(self.lead, stop) for f in self._fields_and_extras]
        form = [len(self.x), list(self.extras), {**self.samples, self.lead: stop}]
        return None if None in fingerprints else digest(form, fingerprints)

    def complete_length(self) -> int:
        """How far along the leading dimension an append would leave everything untouched."""
        return min(f.complete_length(self.lead) for f in self._fields_and_extras)

    def was_rewritten(self) -> bool:
        """Whether any complete chunk has changed since its store was opened."""
        return any(f.was_rewritten(self.lead) for f in self._fields_and_extras)


class AllMonths(NamedTuple):
    """A matrix before its months were chosen, and the chosen positions along `dim`."""

    matrix: DataMatrix
    dim: str
    chosen: np.ndarray


IN_ALL_MONTHS = "This happened while the steps were learning from all months."
"""The note on an exception whose row is one of `over_all_months`."""


class InfinityFound(Exception):
    """An infinite value. The arguments are its row and column in [X Y], for `Inputs` to name."""


class GapFound(Exception):
    """A gap that the model refuses. The arguments are its row and column in [X Y]."""


@dataclass(frozen=True)
class Tile:
    """Some rows of a block as physical values. The arrays are not to be written to."""

    x: np.ndarray
    y: np.ndarray
    at: slice | np.ndarray
    """The rows' places in the block."""
    extras: Mapping[str, np.ndarray]
    mask: np.ndarray | None
    """Over the columns of [X Y], those that are all NaN in this tile, as land is in a sea field.

    It is None if any other cell is NaN too. With a mask, nothing needs to search for gaps.
    """
    filled: np.ndarray | None = None
    """Which cells of `x` were gaps that a step has filled. None if there are no such cells."""

    def part(self, rows: np.ndarray) -> Tile:
        """The tile of those rows for which `rows` is true."""
        if rows.all():
            return self
        places = np.r_[self.at][rows]
        extras = {name: values[rows] for name, values in self.extras.items()}
        filled = None if self.filled is None else self.filled[rows]
        return Tile(self.x[rows], self.y[rows], places, extras, self.mask, filled)

    def split_mask(self) -> list[np.ndarray]:
        """X's part of the mask, and Y's. The tile must have a mask."""
        assert self.mask is not None
        return np.split(self.mask, [self.x.shape[1]])

    def is_complete(self, x_masked: np.ndarray, y_masked: np.ndarray) -> bool:
        """Whether every cell is known to have a value, outside a model's masked columns."""
        if self.mask is None:
            return False
        masked = np.concatenate([x_masked, y_masked]) if self.y.shape[1] else x_masked
        return not (self.mask & ~masked).any()


class Block:
    """A region of the matrix. Each variable is read when first needed, once for all who use it."""

    def __init__(self, matrix: DataMatrix, region: Region) -> None:
        self.matrix, self.region = matrix, region
        self._stored: dict[int, np.ndarray] = {}
        self._parts: dict[tuple[int, int], Block] = {}
        self.bytes_read = 0

    @cached_property
    def rows(self) -> np.ndarray:
        """The numbers of the block's rows in the matrix."""
        return flat_positions(self.matrix.samples, self.region)

    @cached_property
    def extras(self) -> dict[str, np.ndarray]:
        """The matrix's extras, as a vector each over the block's rows."""
        return {ROW: self.rows} | {
            name: extra.packing.decode(extra.read(self.region))[:, 0]
            for name, extra in self.matrix.extras.items()
        }

    def others(self, regions: Iterable[Region]) -> Iterator[Block]:
        """The blocks of other regions. What they read is added to this block's `bytes_read`."""
        for region in regions:
            yield (other := type(self)(self.matrix, region))
            self.bytes_read += other.bytes_read

    def chunks_holding(self, rows: np.ndarray) -> Iterator[Block]:
        """The parts of the block that reach from the first to the last of these rows in each chunk.

        Reductions that share a pass and ask for the same rows share the reading of them too.
        """
        matrix, rows = self.matrix, rows[np.isin(rows, self.rows)]
        chunks = np.searchsorted(matrix.chunk_rows(), rows, side="right")
        places = rows // (matrix.n_samples // matrix.samples[matrix.lead])
        for own in np.split(places, np.flatnonzero(np.diff(chunks)) + 1) if rows.size else ():
            span = int(own[0]), int(own[-1]) + 1
            new = next(self.others([{**self.region, matrix.lead: slice(*span)}]))
            yield (part := self._parts.setdefault(span, new))
            self.bytes_read, part.bytes_read = self.bytes_read + part.bytes_read, 0

    def columns(self, index: int) -> np.ndarray:
        """Where a field's features in this region lie in [X Y]."""
        return self.matrix.offset(index) + flat_positions(
            self.matrix.fields[index].features, self.region
        )

    def stored(self, index: int) -> np.ndarray:
        """The undecoded numbers of one of the matrix's `fields`, as (rows, columns)."""
        if index not in self._stored:
            self._stored[index] = self.read(index)
        return self._stored[index]

    def read(self, index: int, *, as_matrix: bool = True) -> np.ndarray:
        """Read a field without keeping it, as a matrix or else with its stored dimensions."""
        source = self.matrix.fields[index]
        values = source.read(self.region) if as_matrix else source.read_stored(self.region)
        if not source.array.in_memory:
            self.bytes_read += round(values.nbytes * source.array.read_factor)
        return values

    @cached_property
    def has_y(self) -> np.ndarray:
        """Which rows have any response; all of them where the matrix has no Y."""
        if not self.matrix.y:
            return np.ones(len(self.rows), bool)
        parts = self._tile_places(None, tile_rows(self.matrix.n_responses))
        return np.concatenate([~np.isnan(self.y(at)).all(1) for at in parts])

    def tiles(self, keep: np.ndarray | None = None, rows: int | None = None) -> Iterator[Tile]:
        """The rows for which `keep` is true, in tiles of at most `rows` rows."""
        p = self.matrix.n_features
        for at in self._tile_places(keep, rows or tile_rows(self.matrix.width)):
            x, y = self._decode(range(len(self.matrix.x)), at), self.y(at)
            x_mask, y_mask = mask_of(x), mask_of(y)
            if x_mask is None:
                refuse_infinity(x, self.rows[at], range(p))
            if y_mask is None:
                refuse_infinity(y, self.rows[at], range(p, self.matrix.width))
            mask = None if x_mask is None or y_mask is None else np.concatenate([x_mask, y_mask])
            yield Tile(x, y, at, {name: values[at] for name, values in self.extras.items()}, mask)

    def side_tiles(
        self, keep: np.ndarray | None, rows: int, *, of_y: bool
    ) -> Iterator[tuple[slice | np.ndarray, np.ndarray]]:
        """As `tiles`, but only the places and the values of X or of Y, with no look at them."""
        n_x = len(self.matrix.x)
        indices = range(n_x, len(self.matrix.fields)) if of_y else range(n_x)
        for at in self._tile_places(keep, rows):
            yield at, self._decode(indices, at)

    def _tile_places(self, keep: np.ndarray | None, rows: int) -> Iterator[slice | np.ndarray]:
        """Tiles of nearly equal height. Consecutive rows come as a slice, which copies nothing."""
        chosen = range(len(self.rows)) if keep is None or keep.all() else np.flatnonzero(keep)
        if len(chosen):
            step = math.ceil(len(chosen) / math.ceil(len(chosen) / rows))
            for start in range(0, len(chosen), step):
                at = chosen[start : start + step]
                yield slice(at[0], at[-1] + 1) if at[-1] - at[0] < len(at) else np.asarray(at)

    def y(self, at: slice | np.ndarray) -> np.ndarray:
        """Some of the block's rows of Y as physical values. X is not read."""
        if not self.matrix.y:
            return np.empty((len(self.rows[at]), 0))
        indices = range(len(self.matrix.x), len(self.matrix.fields))
        return self._decode(indices, at).astype(np.float64, copy=False)

    def _decode(self, indices: range, at: slice | np.ndarray) -> np.ndarray:
        parts = [self.matrix.fields[i].packing.decode(self.stored(i)[at]) for i in indices]
        return parts[0] if len(parts) == 1 else np.hstack(parts)


def tile_rows(width: int, at_least: int = 16, max_cells: int = 2 * TILE_CELLS) -> int:
    """The rows in a tile of this width.

    Wide tiles keep `at_least` rows, as far as `max_cells` allows, because matrix products of very
    few rows are slow. Narrow tiles stop at 2¹⁵ rows, so that what is computed for each row stays
    small too. These heights, and those below, are rules of thumb that trade speed for memory.
    """
    width = max(width, 1)
    return max(min(TILE_CELLS // width, 2**15), min(at_least, max_cells // width), 1)


def product_rows(width: int) -> int:
    """The rows in a tile for XᵀX: enough to outweigh adding to a width × width sum."""
    return tile_rows(width, 2048, 2048 * width)


def vector_product_rows(width: int) -> int:
    """The rows in a tile that is multiplied by a few vectors."""
    return tile_rows(width, 64, 8 * TILE_CELLS)


def scoring_rows(width: int) -> int:
    """The rows in a tile that is scored: half the usual, since its residuals share the cache."""
    return tile_rows(2 * width, 16, 4 * TILE_CELLS)


def finite_columns(values: np.ndarray) -> np.ndarray:
    """Which columns have a finite sum.

    This BLAS product took a ninth of the time of `np.isfinite(values).all(0)` on 32 columns, and
    about half on thousands.
    """
    with np.errstate(all="ignore"):
        return np.isfinite(np.dot(np.ones(len(values), values.dtype), values))


def mask_of(values: np.ndarray) -> np.ndarray | None:
    """The columns that are all NaN, provided that there are others and that those are finite."""
    mask = ~finite_columns(values)
    count = np.count_nonzero(mask)
    is_mask = not count or np.count_nonzero(np.isnan(values)) == count * len(values) < values.size
    return mask if is_mask else None


def refuse_infinity(values: np.ndarray, rows: np.ndarray, columns: range | np.ndarray) -> None:
    """Raise `InfinityFound` for the first infinite value. `rows` and `columns` number them."""
    infinite = np.isinf(values)
    if infinite.any():
        row, column = np.unravel_index(infinite.argmax(), values.shape)
        raise InfinityFound(int(rows[row]), int(columns[column]))


def flat_positions(sizes: Mapping[str, int], region: Region) -> np.ndarray:
    """The positions of a region's cells when dimensions of these sizes are flattened."""
    positions = np.zeros(1, np.int64)
    for dim, size in sizes.items():
        part = range(size)[region.get(dim, slice(None))]
        positions = (positions[:, None] * size + np.arange(part.start, part.stop)).reshape(-1)
    return positions

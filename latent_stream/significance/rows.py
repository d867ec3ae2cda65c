"""The prepared training rows, in memory or read by a pass, and two things to do with them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from latent_stream.engine.reduction import Passes, PassOptions, Reduction
from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.scaling import Scaling
from latent_stream.matrix.data_matrix import Block, DataMatrix, finite_columns
from latent_stream.preprocessing.steps import steps_of
from latent_stream.solvers.held_out import scorable
from latent_stream.solvers.problem import Subset, weights_of

T = TypeVar("T")


@dataclass(frozen=True)
class Rows:
    """Some training samples, centred and scaled as in the fit, with 0 in any gaps."""

    sides: tuple[np.ndarray, ...]
    """X, and then Y if the components depend on it. The sample weights are not applied."""
    numbers: np.ndarray
    """The rows' numbers in the data."""
    weights: np.ndarray
    """Their weights, which average 1 over all training samples."""

    @classmethod
    def joined(cls, parts: Sequence[Rows]) -> Rows:
        """The rows of all `parts`, in the order of the data."""
        numbers = np.concatenate([part.numbers for part in parts])
        order = np.argsort(numbers)
        sides = zip(*(part.sides for part in parts), strict=True)
        weights = np.concatenate([part.weights for part in parts])
        return cls(tuple(np.vstack(own)[order] for own in sides), numbers[order], weights[order])

    def part(self, chosen: slice | np.ndarray) -> Rows:
        sides = tuple(side[chosen] for side in self.sides)
        return Rows(sides, self.numbers[chosen], self.weights[chosen])

    def same_samples(self, other: Rows) -> Rows:
        """Those of these rows, which must be in the order of the data, that `other` has too."""
        return self.part(np.searchsorted(self.numbers, other.numbers))


@dataclass(frozen=True)
class StoredRows:
    """Makes `Rows` of the blocks of a pass."""

    subset: Subset
    prepared: Prepared
    n_sides: int
    drops_gaps: bool
    then: Callable[[Rows], Rows] | None = None
    """Is applied to the rows of each tile."""

    def of(self, block: Block) -> Iterator[Rows]:
        prepared, counts = self.prepared, self.prepared.counts
        mean_weight = counts.weight / counts.n_samples
        spans = (slice(prepared.p), slice(prepared.p, None))[: self.n_sides]
        for tile in self.subset.tiles(block):
            if not (is_complete := tile.is_complete(prepared.x.masked, prepared.y.masked)):
                tile = tile.part(scorable(tile, prepared.x, prepared.y, drop=self.drops_gaps))
            if not len(tile.x):
                continue
            means = np.full(len(tile.x), mean_weight)
            sides = tuple(map(prepared.rows, (tile.x, tile.y), (means, means), spans))
            for side in () if is_complete else sides:
                np.nan_to_num(side, copy=False)
            rows = Rows(sides, block.rows[tile.at], weights_of(tile) / mean_weight)
            yield self.then(rows) if self.then else rows


@dataclass(frozen=True)
class StoredColumns:
    """Makes `Rows` of some features alone, for training samples whose `numbers` are known."""

    subset: Subset
    x: Scaling
    numbers: np.ndarray
    columns: np.ndarray
    dtype: np.dtype

    def of(self, block: Block) -> Iterator[Rows]:
        """Steps that treat each feature by itself are applied to the chosen features only."""
        subset, later = self.subset, steps_of(self.subset.steps, "x")
        if any(step.needs_whole_rows or step.fills_gaps for step in later):
            later = ()
        else:
            subset = replace(subset, steps=())
        mean, factor = self.x.mean[self.columns], self.x.factor[self.columns]
        for tile in subset.tiles(block, np.isin(block.rows, self.numbers)):
            x = tile.x.take(self.columns, axis=1)
            for step in later:
                x = step.apply(x, tile.extras, self.columns)
            x = np.multiply(x - mean, factor, out=np.empty(x.shape, self.dtype), casting="unsafe")
            if not finite_columns(x).all():
                np.nan_to_num(x, copy=False)
            yield Rows((x,), block.rows[tile.at], np.ones(len(x)))


Source = Rows | StoredRows
"""All training rows. Those that are in memory cost no pass."""


def summed(
    source: Source, zeros: Callable[[], np.ndarray], add: Callable[[np.ndarray, Rows], None]
) -> Passes[np.ndarray]:
    """An array that starts as `zeros()`, and to which `add` has added all rows in place."""
    if isinstance(source, StoredRows):
        return (yield _Sum(source, zeros, add))
    add(total := zeros(), source)
    return total


def gathered(source: Source | StoredColumns, take: Callable[[Rows], T]) -> Passes[list[T]]:
    """What `take` makes of each part of the rows, in no particular order."""
    return [take(source)] if isinstance(source, Rows) else (yield _Gather(source, take))


@dataclass(frozen=True)
class _RowPass(Reduction[Any]):
    source: StoredRows | StoredColumns
    label = "significance"
    options = PassOptions(resumable=False)


@dataclass(frozen=True)
class _Sum(_RowPass):
    zeros: Callable[[], np.ndarray]
    add_rows: Callable[[np.ndarray, Rows], None]

    def start(self, matrix: DataMatrix) -> np.ndarray:
        return self.zeros()

    def add(self, summary: np.ndarray, block: Block) -> np.ndarray:
        for rows in self.source.of(block):
            self.add_rows(summary, rows)
        return summary

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.add(first, second, out=first)


@dataclass(frozen=True)
class _Gather(_RowPass):
    take: Callable[[Rows], Any]

    def start(self, matrix: DataMatrix) -> list[Any]:
        return []

    def add(self, summary: list[Any], block: Block) -> list[Any]:
        return [*summary, *map(self.take, self.source.of(block))]

    def merge(self, first: list[Any], second: list[Any]) -> list[Any]:
        return first + second


PRODUCT_CELLS = 2**20
"""The size of a temporary product. A rule of thumb: large enough for BLAS to run at full speed."""


def add_product(total: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """total += left @ right, a few columns at a time, so that no second `total` is needed."""
    step = max(PRODUCT_CELLS // len(total), 1)
    for start in range(0, total.shape[1], step):
        total[:, start : start + step] += left @ right[:, start : start + step]

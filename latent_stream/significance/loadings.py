"""The replicates' loadings on all features, and their standard errors.

A loading is XᵀWs/tᵀWs, with W the replicate's weights and s its scores. X is the whole data here,
so the loadings vary outside the subspace in which the replicate was fitted, as they should.

All replicates are one matrix product AᵀX, with A (n, b·A) their dual vectors Ws/tᵀWs. Either each
pass adds up that product for some replicates, or it holds some columns of X and the product is
taken for all replicates at once. The second takes less memory where the rows are few.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from latent_stream.engine.blas import blas_limit
from latent_stream.engine.reduction import Passes
from latent_stream.significance.bootstrap import Draws, Replicate, with_ones
from latent_stream.significance.rows import (
    PRODUCT_CELLS,
    Rows,
    StoredColumns,
    StoredRows,
    add_product,
    gathered,
    summed,
)

Reduce = Callable[[Rows], Rows]

_SLAB_CELLS = 4 * PRODUCT_CELLS
"""The size of the columns of X that are multiplied at a time, and of their product."""


@dataclass
class Spread:
    """Sums over the replicates, from which the standard errors follow."""

    sums: np.ndarray
    """(2, A, p): of the loadings' deviations from the data's own, and of their squares."""
    score_squares: list[np.ndarray] = field(default_factory=list)
    """For each batch, tᵀt (b, A). It is 0 where a replicate has no match for a component."""
    lengths: list[np.ndarray] = field(default_factory=list)
    """For each batch, pᵀp (b, A)."""

    def begin(self, replicates: Sequence[Replicate]) -> None:
        """Start a batch. Its first replicate is the data itself."""
        self.score_squares.append(np.array([own.score_squares for own in replicates[1:]]))
        self.lengths.append(np.zeros(self.score_squares[-1].shape))

    def add(self, loadings: np.ndarray, columns: slice | np.ndarray) -> None:
        """Add the batch's `loadings` (1 + b, A, c) on some columns. They are overwritten."""
        own = loadings[1:]
        self.lengths[-1] += np.vecdot(own, own)
        own -= loadings[0]
        own[self.score_squares[-1] == 0] = 0
        self.sums[0][:, columns] += own.sum(0)
        self.sums[1][:, columns] += np.einsum("bac,bac->ac", own, own)

    def standard_errors(self, *, unit_length: bool, is_regression: bool) -> list[np.ndarray]:
        """Those of the explained sums of squares (A,), and of the loadings (A, p).

        Loadings that are a regression on the scores explain tᵀt·pᵀp, and the others tᵀt. Where the
        model's have `unit_length`, the errors are scaled to that.
        """
        squares, lengths = np.vstack(self.score_squares), np.vstack(self.lengths)
        found = squares > 0
        n = np.where(found.sum(0) > 1, found.sum(0), np.nan)
        explained = squares * lengths if is_regression else squares
        explained = (explained - explained.sum(0) / n) * found
        variance = (self.sums[1] - self.sums[0] ** 2 / n[:, None]).clip(0) / (n[:, None] - 1)
        if unit_length:
            variance /= (lengths.sum(0) / n)[:, None]
        return [np.sqrt(np.vecdot(explained.T, explained.T) / (n - 1)), np.sqrt(variance)]


def precision(x_total: float, score_squares: np.ndarray, n: int) -> np.dtype:
    """float32 where its rounding is under a thousandth of a standard error, and else float64.

    Rounding changes a loading Xᵀt/tᵀt by about ε|X|/|t|, and sampling by about 1/√n.
    """
    rounding = np.finfo(np.float32).eps * math.sqrt(x_total / score_squares.min())
    is_enough = rounding * math.sqrt(n) < 1e-3 and 1e-40 < x_total < 1e40
    return np.dtype(np.float32 if is_enough else np.float64)


@dataclass(frozen=True)
class BackProjection:
    """Adds one batch of replicates to a `Spread`."""

    source: StoredRows
    draws: Draws
    duals: np.ndarray
    """(d, b·A): `Replicate.duals` side by side."""
    factors: np.ndarray | None
    """(b, p): how each replicate rescales the features."""
    dtype: np.dtype

    def by_rows(self, spread: Spread, reduce: Reduce) -> Passes[None]:
        """In one pass. `reduce` gives the reduced form of some rows."""
        zeros = partial(np.zeros, (self.duals.shape[1], self.source.prepared.p), self.dtype)
        products = yield from summed(self.source, zeros, partial(self._add_rows, reduce))
        self._add(spread, products, slice(None))

    def by_columns(self, spread: Spread, reduced: Rows, room: int, threads: int) -> Passes[None]:
        """From all `reduced` rows, and as many columns of X in each pass as fit in `room` bytes."""
        prepared, duals = self.source.prepared, self._dual_vectors(reduced)
        varying = np.flatnonzero(prepared.factor[: prepared.p])
        size = self.dtype.itemsize * duals.shape[1] * len(varying)
        room = max(room - 2 * duals.nbytes, room // 2)
        cells = min(_SLAB_CELLS, room // (12 * self.dtype.itemsize))
        step = max(cells // max(duals.shape), 1)
        n_passes = min(math.ceil(size / (room - 3 * self.dtype.itemsize * cells)), len(varying))
        for columns in np.array_split(varying, n_passes):
            source = StoredColumns(
                self.source.subset, prepared.x, reduced.numbers, columns, self.dtype
            )
            numbers, parts = zip(*(yield from gathered(source, _numbered)), strict=True)
            ordered = duals[:, np.searchsorted(reduced.numbers, np.concatenate(numbers))]
            with blas_limit(threads):
                for at in (slice(start, start + step) for start in range(0, len(columns), step)):
                    self._add(spread, ordered @ np.vstack([x[:, at] for x in parts]), columns[at])
            del parts, ordered

    def _dual_vectors(self, reduced: Rows) -> np.ndarray:
        """Aᵀ (b·A, k) for k reduced rows."""
        scores = (self.duals.T @ with_ones(reduced).T).astype(self.dtype, copy=False)
        by_replicate = scores.reshape(len(self.draws), -1, scores.shape[1])
        by_replicate *= self.draws.weights(reduced)[:, None]
        return scores

    def _add_rows(self, reduce: Reduce, total: np.ndarray, rows: Rows) -> None:
        step = max(PRODUCT_CELLS // len(total), 1)
        for start in range(0, len(rows.numbers), step):
            part = rows.part(slice(start, start + step))
            add_product(total, self._dual_vectors(reduce(part)), part.sides[0].astype(self.dtype))

    def _add(self, spread: Spread, products: np.ndarray, columns: slice | np.ndarray) -> None:
        loadings = products.reshape(len(self.draws), -1, products.shape[1])
        if self.factors is not None:
            loadings *= self.factors[:, None, columns]
        spread.add(loadings, columns)


def _numbered(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    return rows.numbers, rows.sides[0]

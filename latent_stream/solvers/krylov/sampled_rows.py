"""What the passes record of a sample of wide rows, so that held-out limits need no pass.

Every pass keeps the sampled rows' scores, which the Krylov basis turns into their rows of U. One
pass also keeps their lengths and a subset of their columns. `linalg.narrowing` does the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.held_out import CompressedRows
from latent_stream.linalg.krylov_basis import KrylovBasis
from latent_stream.linalg.narrowing import ColumnSubset, Narrowing
from latent_stream.linalg.small_products import wide_product
from latent_stream.linalg.vector_products import PanelledTile
from latent_stream.matrix.data_matrix import ROW, Tile
from latent_stream.solvers.problem import weights_of
from latent_stream.solvers.row_sample import NarrowedRows, RowSampler

_ROWS_AT_ONCE = 256
"""Rows that are narrowed together, so that their copies take little memory."""


@dataclass(frozen=True)
class Record:
    """What one pass has kept of k sampled rows, which are centred and root-weighted."""

    numbers: np.ndarray
    weights: np.ndarray
    is_filled: np.ndarray
    """(k,): whether a row had gaps that a step has filled."""
    scores: np.ndarray
    """(k, 2, b): the parts of each score that come from X and from Y."""
    values: np.ndarray
    """(k, c): the rows on a subset of the columns, before scaling."""
    squares: np.ndarray
    """(k,): the squared length of each row of prepared X."""

    @classmethod
    def joined(cls, records: Sequence[Record]) -> Record:
        """All the rows, in the order of the data."""
        order = np.argsort(np.concatenate([record.numbers for record in records]))
        parts = ([getattr(record, field.name) for record in records] for field in fields(cls))
        return cls(*(np.concatenate(part)[order] for part in parts))


@dataclass(frozen=True)
class Recording:
    """What a pass is to keep. Only the first such pass needs the fields after `p`.

    All of them count only the columns that the pass multiplies.
    """

    sampler: RowSampler
    p: int
    """The number of X's columns."""
    basis: np.ndarray | None = None
    """Vectors (r, d) that were tested earlier. Their scores go in front of the pass's own."""
    columns: np.ndarray | None = None
    """The columns of [X Y] to keep, in ascending order."""
    factor: np.ndarray | None = None
    """`Prepared.factor`, with which the lengths of the rows are measured."""

    def scores(
        self, tile: Tile, panels: PanelledTile, test_vectors: np.ndarray, records: list[Record]
    ) -> np.ndarray:
        """Tᵀ (b, rows) of a tile of complete rows. Its sampled rows are added to `records`."""
        chosen = self.sampler.chooses(tile.extras[ROW])
        if not (k := int(chosen.sum())):
            return panels.scores(test_vectors)
        at = slice(None) if chosen.all() else chosen
        r, c = (0 if part is None else len(part) for part in (self.basis, self.columns))
        own = np.zeros((k, 2, r + len(test_vectors)))
        values, squares = np.zeros((k, c)), np.zeros(k)

        def measure(columns: slice, panel: np.ndarray) -> None:
            side = int(columns.start >= self.p)
            if side:
                own[:, 1, r:] += panel[at] @ test_vectors[:, columns].T
            if self.basis is None or self.columns is None or self.factor is None:
                return
            rows = panel[at]
            own[:, side, :r] += wide_product(rows, self.basis[:, columns].T)
            kept = slice(*np.searchsorted(self.columns, [columns.start, columns.stop]))
            values[:, kept] = rows[:, self.columns[kept] - columns.start]
            if not side:  # `@` would hold the GIL, as it does for any result of under 500 numbers
                squares[:] += np.dot(np.square(rows), self.factor[columns] ** 2)

        scores = panels.scores(test_vectors, measure=measure)
        own[:, 0, r:] = scores.T[at] - own[:, 1, r:]
        is_filled = np.zeros(k, bool) if tile.filled is None else tile.filled[at].sum(1) > 0
        numbers, weights = tile.extras[ROW][at].copy(), weights_of(tile)[at]
        records.append(Record(numbers, weights, is_filled, own, values, squares))
        return scores


class SampledRows:
    """Asks each pass for its record of the sampled rows, and narrows them in the end."""

    def __init__(self, sampler: RowSampler, prepared: Prepared) -> None:
        self._sampler, self._prepared = sampler, prepared
        self._sides = slice(prepared.p), slice(prepared.p, None)
        self._subsets = [ColumnSubset.of(prepared.factor[at] > 0) for at in self._sides]
        self._columns = np.append(self._subsets[0].columns, self._subsets[1].columns + prepared.p)
        self._first: Record | None = None
        self._last: tuple[np.ndarray, np.ndarray] | None = None
        """The last pass's test vectors and scores. The basis drops combinations of those that have
        next to no scores, and the model's directions may lie outside its span without them."""

    def recording(self, krylov: KrylovBasis, multiplied: np.ndarray | slice) -> Recording:
        """What to ask of the next pass, which covers the columns `multiplied`."""
        self._last, factor = None, self._prepared.factor[multiplied]
        numbers = np.arange(len(self._prepared.factor))[multiplied]
        p = int(np.searchsorted(numbers, self._prepared.p))
        if self._first is not None:
            return Recording(self._sampler, p)
        basis = np.multiply(krylov.basis[:, multiplied], factor, order="F")
        return Recording(self._sampler, p, basis, np.searchsorted(numbers, self._columns), factor)

    def scores(
        self, test_vectors: np.ndarray, records: Sequence[Record], krylov: KrylovBasis
    ) -> np.ndarray:
        """The scores (b, 2k) of a pass's test vectors, for `KrylovBasis.extend`.

        Each row has two columns there, for the parts of its score from X and from Y.
        After the first pass with a recording, the basis also gets those of its own vectors.
        """
        record = Record.joined(records)
        scores = record.scores.reshape(2 * len(record.numbers), -1).T
        if self._first is None:
            self._first = record
            krylov.sampled, scores = np.split(scores, [len(krylov)])
        self._last = test_vectors, scores
        return scores

    def narrowed(self, krylov: KrylovBasis) -> NarrowedRows | None:
        """The sampled rows and the compressed rows of the basis, in the same few columns."""
        if (first := self._first) is None or self._last is None or not len(krylov):
            return None
        prepared, count, (last, of_last) = self._prepared, len(krylov), self._last
        vectors = [[block[:, at] for block in (krylov.basis, last)] for at in self._sides]
        sides = list(map(Narrowing.of, self._subsets, vectors))
        p, m = (side.width for side in sides)

        def narrow(scores: Sequence[np.ndarray], values: np.ndarray, u: np.ndarray) -> np.ndarray:
            parts = np.hsplit(values, [len(self._subsets[0].columns)])
            return np.hstack([sides[0](scores[0], parts[0]), sides[1](scores[1], parts[1]), u])

        # The last columns hold U itself, whose compressed rows are UᵀU = I.
        along = [
            np.hstack([krylov.rows[:, at] @ block.T for block in own])
            for at, own in zip(self._sides, vectors, strict=True)
        ]
        compressed = CompressedRows(
            narrow(along, krylov.rows[:, self._columns], np.eye(count)),
            np.eye(count, p + m + count, p + m),
        )
        weights = first.weights * (prepared.counts.n_samples / prepared.counts.weight)
        narrowed = np.empty((len(weights), p + m + count))
        for start in range(0, len(weights), _ROWS_AT_ONCE):
            at, pairs = (slice(k * start, k * (start + _ROWS_AT_ONCE)) for k in (1, 2))
            scores = np.vstack([krylov.sampled[:, pairs], of_last[:, pairs]]).T
            x, y = scores[::2], scores[1::2]
            values = first.values[at] * prepared.factor[self._columns]
            narrowed[at] = narrow((x, y), values, (x + y)[:, :count]) / np.sqrt(weights[at, None])
        squares = first.squares / weights
        return NarrowedRows(
            compressed, p, m, narrowed, first.numbers, first.weights, squares, first.is_filled
        )

"""The stream solver's passes after the first, when the means and the blank columns are known."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from latent_stream.engine.reduction import Passes, Reduction, together
from latent_stream.inputs.buffers import trains
from latent_stream.linalg.centring import CompleteRows
from latent_stream.linalg.vector_products import PanelledTile, VectorProducts
from latent_stream.matrix.data_matrix import Block, DataMatrix, Tile, vector_product_rows
from latent_stream.preprocessing.steps import Baseline, before_baselines, final_baselines
from latent_stream.solvers.krylov.sampled_rows import Record, Recording
from latent_stream.solvers.problem import Subset, weights_of
from latent_stream.solvers.screening import Screened
from latent_stream.solvers.shared_by_folds import SharedByFolds

_MAX_SHARED_VECTORS = 128
"""The most test vectors multiplied together. With more, centring is a small part of the work, and
TᵀT grows with their square."""
_MAX_OFFSET = 100
"""In standard deviations, how far from its own mean a model's rows may be centred. An offset of
100 costs four digits in the cross-products."""
_FEW_MASKED = 0.1
"""Up to this share, multiplying masked columns as zeros is quicker than gathering the others."""


@dataclass(frozen=True)
class Centre:
    """The mean of one model's complete rows, and the steps that come before subtracting it."""

    subset: Subset
    blank: np.ndarray
    mean: np.ndarray
    deviation: np.ndarray
    """Infinite for the columns that the model does not use."""

    @property
    def baselines(self) -> list[Baseline]:
        return final_baselines(self.subset.steps)

    @cached_property
    def multiplied(self) -> np.ndarray | slice:
        """The columns that the products cover. Masked ones are left out if they are many."""
        return np.flatnonzero(~self.blank) if self.blank.mean() > _FEW_MASKED else slice(None)

    def serves(self, other: Centre) -> bool:
        """Whether rows centred here can give the other model's products, at no loss of accuracy.

        They can if the two differ only in their means and baselines, and by little.
        """
        first, second = (
            replace(s, steps=before_baselines(s.steps)) for s in (self.subset, other.subset)
        )
        if not first.has_steps_of(second):
            return False
        distance = np.abs(self.mean - other.mean)
        for own, theirs in zip(self.baselines, other.baselines, strict=True):
            if not np.array_equal(np.isnan(own.parameters), np.isnan(theirs.parameters)):
                return False
            level = replace(own, learned=theirs.parameters - own.parameters).level()
            distance[: len(level)] += level
        is_near = bool((distance <= _MAX_OFFSET * other.deviation).all())
        return is_near and np.array_equal(self.blank, other.blank)

    def terms(self, tile: Tile) -> np.ndarray:
        """(rows, k): what centring and the baselines take off is linear in these."""
        terms = [np.ones((len(tile.x), 1)), *(step.terms(tile.extras) for step in self.baselines)]
        return np.hstack(terms) * np.sqrt(weights_of(tile))[:, None]

    def shifts(self, other: Centre) -> np.ndarray:
        """How much more of each of the k terms the other model takes off the multiplied columns."""
        shifts = [other.mean - self.mean]
        for own, theirs in zip(self.baselines, other.baselines, strict=True):
            of_x = np.nan_to_num(theirs.parameters - own.parameters, copy=False)
            shifts.append(np.pad(of_x, ((0, 0), (0, len(self.mean) - of_x.shape[1]))))
        return np.vstack(shifts)[:, self.multiplied]

    def panels(self, rows: CompleteRows) -> PanelledTile:
        """The multiplied columns of these rows, to be centred one panel at a time."""
        columns, mean = self.multiplied, self.mean[self.multiplied]
        if isinstance(columns, slice):
            return PanelledTile(
                rows, len(rows), lambda at, x, out: rows.centre(at, x, out, mean[at])
            )
        (x, y), p = rows.parts, rows.parts[0].shape[1]
        n_features = int(np.searchsorted(columns, p))
        # These views give only the shapes. Gathering a panel at a time spares a copy of the tile.
        narrow = CompleteRows((x[:, :n_features], y[:, : len(columns) - n_features]), rows.weights)

        def fill(at: slice, _: np.ndarray, out: np.ndarray) -> None:
            side, own = (x, columns[at]) if at.start < n_features else (y, columns[at] - p)
            # No index wraps around, but this mode gathers a quarter faster than the default.
            narrow.centre(at, side.take(own, 1, mode="wrap"), out, mean[at])

        return PanelledTile(narrow, len(rows), fill)

    def screened(self, block: Block, per_row: int) -> Iterator[tuple[Screened, CompleteRows]]:
        """In tiles that stay small with `per_row` scores and terms, too."""
        height = vector_product_rows(max(block.matrix.width, 4 * per_row))
        for tile in self.subset.tiles(block, rows=height):
            screened = Screened.of(tile, self.blank)
            if rows := screened.complete_rows():
                yield screened, rows


Answer = tuple[VectorProducts, list[Record]]


@dataclass(frozen=True)
class Products(SharedByFolds[Answer]):
    """VAᵀA for test vectors V, where A is the centred complete rows of [X Y].

    V and the products cover only the columns `Centre.multiplied`.
    """

    centre: Centre
    test_vectors: np.ndarray
    recording: Recording | None = None
    """What to keep of some of the rows, if anything."""
    label = "products"

    def start(self, matrix: DataMatrix) -> Answer:
        return VectorProducts.zeros(*self.test_vectors.shape), []

    def add(self, summary: Answer, block: Block) -> Answer:
        products, records = summary[0], list[Record]()
        for screened, rows in self.centre.screened(block, len(self.test_vectors)):
            panels = self.centre.panels(rows)
            if self.recording:
                tile = screened.complete
                scores = self.recording.scores(tile, panels, self.test_vectors, records)
            else:
                scores = panels.scores(self.test_vectors)
            panels.add_products(products, scores)
        if records:  # one for the block, since a checkpoint of many small arrays is slow
            summary[1].append(Record.joined(records))
        return summary

    def merge(self, first: Answer, second: Answer) -> Answer:
        return first[0].merge(second[0]), first[1] + second[1]

    def can_share(self, parts: list[Products]) -> bool:
        return all(parts[-1].centre.serves(part.centre) for part in parts)

    def shared(self, parts: list[Products]) -> Passes[list[Answer]]:
        """The folds' test vectors are multiplied together, so that they share the centring.

        The model of all samples comes first, and centres rows of its own if it records some.
        """
        centre, alone = parts[-1].centre, [self] if self.recording else []
        parts = parts[len(alone) :]
        size = max(_MAX_SHARED_VECTORS // max(len(part.test_vectors) for part in parts), 1)
        groups = [_share(centre, parts[i : i + size]) for i in range(0, len(parts), size)]
        return list(itertools.chain(*(yield from together([*map(_unshared, alone), *groups]))))


def multiply(
    centre: Centre, test_vectors: np.ndarray, factor: np.ndarray, recording: Recording | None
) -> Passes[Answer]:
    """The pass of `Products` for `test_vectors` times `factor`, with all their columns."""
    columns = centre.multiplied
    scaled = np.multiply(test_vectors[:, columns], factor[columns], order="F")
    answer, records = yield Products(centre, scaled, recording)
    if not isinstance(columns, slice):
        products = np.zeros(test_vectors.shape)
        products[:, columns] = answer.products
        answer = replace(answer, products=products)
    return answer, records


def _unshared(part: Products) -> Passes[list[Answer]]:
    return [(yield part)]


def _share(centre: Centre, parts: list[Products]) -> Passes[list[Answer]]:
    """One pass for several folds' products.

    A fold's own rows are A − DS, with A the rows centred in common, D their `terms` and S its
    `shifts`. So its scores are T = AVᵀ − DSVᵀ outside the fold, and its products TᵀA − (TᵀD)S.
    """
    counts = [len(part.test_vectors) for part in parts]
    folds = [-1 if (k := part.centre.subset.held_out) is None else k for part in parts]
    answer, sums = yield _SharedProducts(
        replace(centre, subset=Subset(centre.subset.steps)),
        np.hstack([part.test_vectors.T for part in parts]).T,
        np.repeat(folds, counts),
        np.vstack([part.test_vectors @ centre.shifts(part.centre).T for part in parts]),
    )
    spans = [slice(*ends) for ends in itertools.pairwise(np.cumsum([0, *counts]))]
    for part, span in zip(parts, spans, strict=True):
        answer.products[span] -= sums[span] @ centre.shifts(part.centre)
    return [(answer[span], []) for span in spans]


_Shared = tuple[VectorProducts, np.ndarray]


@dataclass(frozen=True)
class _SharedProducts(Reduction[_Shared]):
    """Each model's own scores times rows with a common centre, and times the rows' terms."""

    centre: Centre
    test_vectors: np.ndarray
    held_out: np.ndarray
    """By test vector, the fold that its model leaves out."""
    offsets: np.ndarray
    """By test vector and term, the score of what its model takes off beyond the common centre."""
    label = "products"

    def start(self, matrix: DataMatrix) -> _Shared:
        return VectorProducts.zeros(*self.test_vectors.shape), np.zeros(self.offsets.shape)

    def add(self, summary: _Shared, block: Block) -> _Shared:
        products, sums = summary
        for screened, rows in self.centre.screened(block, sum(self.offsets.shape)):
            panels, terms = self.centre.panels(rows), self.centre.terms(screened.complete)
            scores = panels.scores(self.test_vectors) - self.offsets @ terms.T
            scores *= trains(screened.complete.extras, self.held_out[:, None])
            panels.add_products(products, scores)
            sums += scores @ terms
        return summary

    def merge(self, first: _Shared, second: _Shared) -> _Shared:
        return first[0].merge(second[0]), first[1] + second[1]

"""Errors of a model on samples that did not train it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from latent_stream.engine.reduction import Reduction
from latent_stream.linalg.components import Components
from latent_stream.linalg.prediction_errors import Confusion, Errors
from latent_stream.linalg.projector import Projected, project
from latent_stream.linalg.scaling import Scaling
from latent_stream.matrix.data_matrix import FOLD, Block, DataMatrix, Tile
from latent_stream.solvers.problem import Fit, Problem, Subset, weights_of
from latent_stream.solvers.row_summary import RowSummary


def add_errors(
    errors: Errors,
    model: Components,
    scaling: Scaling,
    scores: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
) -> None:
    """Add to `errors` those of rows with these scores, and with responses `y` in physical units."""
    roots = np.sqrt(weights)[:, None]
    _add(errors, model, scaling, scores * roots, (y - scaling.mean) * roots, roots)


def _add(
    errors: Errors,
    model: Components,
    scaling: Scaling,
    scores: np.ndarray,
    y: np.ndarray,
    roots: np.ndarray,
) -> None:
    """Add the residuals y − TQᵀ for each number of components.

    `y` is centred, and both it and the scores are multiplied by the column `roots`, the square
    roots of the weights.
    """

    def predicted(count: int) -> np.ndarray:
        return scores[:, :count] @ (model.y_loadings_of(count).T * scaling.unit)

    errors.origin = np.nan_to_num(scaling.mean)
    errors.add(y, map(predicted, range(len(errors.squares))), roots[:, 0])
    for count in errors.confusion:
        true, chosen = ((v / roots + scaling.mean).argmax(1) for v in (y, predicted(count)))
        errors.confusion[count] += Confusion.of(y.shape[1], true, chosen)


def errors_from_moments(fit: Fit, held_out: RowSummary, count: int, with_gaps: bool) -> Errors:
    """A fold's errors without a pass.

    A sum of squared residuals depends only on the cross-products of [X Y]. So the rows of the
    factor of the fold's scatter matrix, and one row for its mean, stand in for its samples.
    """
    x, y, p = fit.prepared.x, fit.prepared.y, fit.prepared.p
    errors = Errors.zeros(count, len(y.mean), classes=False)
    rows = held_out.moments.product.factor().rows
    scores = project(rows[:, :p] * x.factor, fit.components).scores
    _add(errors, fit.components, y, scores, rows[:, p:], np.zeros((len(rows), 1)))
    rows, weights = held_out.other_rows(with_gaps)
    scores = project(x.prepare(rows[:, :p]), fit.components).scores
    add_errors(errors, fit.components, y, scores, rows[:, p:], weights)
    return errors


def projected_rows(
    tile: Tile,
    model: Components,
    x: Scaling,
    y: Scaling,
    *,
    drop: bool,
    fill: Callable[[np.ndarray], np.ndarray] | None = None,
) -> tuple[Tile, Projected]:
    """The rows that a model can score, and their projection. `fill` is as in `project`."""
    if not (complete := tile.is_complete(x.masked, y.masked)):
        tile = tile.part(scorable(tile, x, y, drop=drop))
    filled = None if tile.filled is None else tile.filled & ~x.masked
    return tile, project(x.prepare(tile.x), model, complete=complete, fill=fill, filled=filled)


def scorable(tile: Tile, x: Scaling, y: Scaling, *, drop: bool) -> np.ndarray:
    """Which rows have a value in X, and no gap if rows with gaps are dropped."""
    gaps = np.isnan(tile.x)
    skipped = (gaps | x.masked).all(1)
    if drop:
        skipped |= (gaps & ~x.masked).any(1)
    if drop and tile.y.size:
        gaps = np.isnan(tile.y)
        skipped |= (gaps & ~y.masked).any(1) & ~gaps.all(1)
    return ~skipped


@dataclass(frozen=True)
class FoldErrors(Reduction[Errors]):
    """The prediction errors of one fold's samples, under the model that left them out."""

    fit: Fit
    fold: int
    count: int
    classes: bool
    drop: bool
    choices: tuple[int, ...]
    keeps_scores: bool
    """Whether the errors also hold the scores of the fold's samples."""
    label = "validation"

    @classmethod
    def of(cls, problem: Problem, fit: Fit, fold: int, count: int) -> FoldErrors:
        model = problem.config.model
        classes, drop = model.classifies, model.drops_gaps
        choices = tuple(problem.choices(count))
        return cls(fit, fold, count, classes, drop, choices, problem.shape.keeps_held_out_scores)

    def start(self, matrix: DataMatrix) -> Errors:
        return Errors.zeros(
            self.count, matrix.n_responses, classes=self.classes, choices=self.choices
        )

    def add(self, summary: Errors, block: Block) -> Errors:
        model, x, y = self.fit.components, self.fit.prepared.x, self.fit.prepared.y
        for rows in Subset(self.fit.prepared.steps).tiles(block, block.extras[FOLD] == self.fold):
            tile, projected = projected_rows(rows, model, x, y, drop=self.drop)
            add_errors(summary, model, y, projected.scores, tile.y, weights_of(tile))
            if self.keeps_scores:
                summary.rows.append(block.rows[tile.at])
                summary.scores.append(projected.scores)
        return summary

    def merge(self, first: Errors, second: Errors) -> Errors:
        return first + second

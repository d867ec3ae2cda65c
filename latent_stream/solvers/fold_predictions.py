"""The prediction of each sample by the model that left its fold out.

The number of components is chosen only after the last fold, and the predictions of all samples may
not fit in memory. So each fold leaves behind what it takes to predict its samples, and the scoring
pass makes the predictions block by block.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from latent_stream.linalg.components import Components
from latent_stream.linalg.prediction_errors import Errors
from latent_stream.linalg.scaling import Scaling
from latent_stream.matrix.data_matrix import FOLD, ROW, Tile
from latent_stream.preprocessing.steps import Step, invert, preprocess, steps_of
from latent_stream.solvers.held_out import projected_rows
from latent_stream.solvers.problem import Fit


@dataclass(frozen=True)
class FoldModel:
    """One fold's model. Where the scores of the fold's samples are known, X's part is dropped."""

    steps: tuple[Step, ...]
    components: Components
    y: Scaling
    x: Scaling | None = None
    rows: np.ndarray | None = None
    """Without `x`: the rising numbers (k,) of the samples that the model could score."""
    scores: np.ndarray | None = None
    """Their scores (k, A)."""

    @classmethod
    def of(cls, fit: Fit, errors: Errors) -> FoldModel:
        prepared, model = fit.prepared, fit.components
        if not errors.rows:
            return cls(prepared.steps, model, prepared.y, prepared.x)
        rows, nothing = np.concatenate(errors.rows), np.zeros((0, len(model)))
        order = rows.argsort()
        model = replace(model, weights=nothing, loadings=nothing, y_shares=nothing)
        scores = np.vstack(errors.scores)[order]
        return cls(steps_of(prepared.steps, "y"), model, prepared.y, None, rows[order], scores)

    def predict(self, tile: Tile, count: int, *, drop: bool) -> tuple[Tile, np.ndarray]:
        """The rows that the model can score, and their predictions in Y's own units."""
        if self.x is not None:
            tile = preprocess(tile, self.steps)
            tile, projected = projected_rows(tile, self.components, self.x, self.y, drop=drop)
            scores = projected.scores
        else:
            assert self.rows is not None
            assert self.scores is not None
            at = np.searchsorted(self.rows[:-1], tile.extras[ROW])
            is_known = self.rows[at] == tile.extras[ROW]
            tile, scores = tile.part(is_known), self.scores[at[is_known]]
        predicted = self.y.restore(scores[:, :count] @ self.components.y_loadings_of(count).T)
        return tile, invert(predicted, self.steps, tile.extras, "y")


@dataclass(frozen=True)
class FoldPredictions:
    """The models of all folds, by fold number."""

    models: dict[int, FoldModel]
    drop: bool
    """Whether samples with gaps are left out."""

    def predict(self, tile: Tile, count: int) -> np.ndarray:
        """Ŷ (n, m) with `count` components, for rows as they were read. NaN outside the folds."""
        n, folds = len(tile.y), tile.extras[FOLD]
        tile, predictions = replace(tile, at=slice(0, n)), np.full(tile.y.shape, np.nan)
        for fold in np.unique(folds).tolist():
            if model := self.models.get(fold):
                own, predicted = model.predict(tile.part(folds == fold), count, drop=self.drop)
                predictions[own.at] = predicted
        return predictions

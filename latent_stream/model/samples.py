"""What a model says about each sample: scores, predictions, distances and their causes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from latent_stream.engine.disclosure import MAX_OBSERVED_RESPONSES
from latent_stream.linalg.prediction_errors import Errors
from latent_stream.linalg.projector import Projected, project
from latent_stream.linalg.scaling import area_mean
from latent_stream.matrix.data_matrix import (
    FOLD,
    ROW,
    Block,
    DataMatrix,
    GapFound,
    Tile,
    scoring_rows,
)
from latent_stream.model.fitted import Model
from latent_stream.preprocessing.steps import invert, preprocess
from latent_stream.solvers.fold_predictions import FoldPredictions
from latent_stream.solvers.held_out import add_errors, projected_rows
from latent_stream.solvers.problem import weights_of

TOP_FEATURES = 3
"""How many features are named as the cause of a high T² or Q. Each adds 16 bytes to a sample."""
_SAME_T2 = 1e-6
"""Two values of T² this close are one sample's. That is above the rounding of either, even where
the training one came from a float32 Gram matrix."""
CAUSES = ("t2_top_features", "t2_top_shares", "q_top_features", "q_top_shares")
SAMPLE_LIMITS = ("sample_t2_limit", "sample_q_limit")
CLASS_VERDICTS = ("probabilities", "unlike_any_class")
BOUNDS = ("prediction_lower", "prediction_upper")
GIVEN_WEIGHT = "given weight"
"""The name of new samples' weights among the extras. They only mark samples that do not count."""


@dataclass(frozen=True)
class Column:
    """A per-sample variable: the length of its second axis, if any, and its value when skipped."""

    width: int | None
    dtype: Any = np.float64
    blank: Any = np.nan

    def blanks(self, n: int) -> np.ndarray:
        return np.full((n,) if self.width is None else (n, self.width), self.blank, self.dtype)


FLAG = Column(None, np.bool_, False)


@dataclass(frozen=True)
class Scorer:
    """Computes a model's per-sample variables for blocks of rows."""

    model: Model
    training: bool = False
    """Whether these are the model's own samples, whose limits are not known yet."""
    q_threshold: float | None = None
    """The top features are named for each Q above this. None means the model's Q limit."""
    only: tuple[str, ...] | None = None
    """The names of the variables to compute. None means all of them."""
    folds: FoldPredictions | None = None
    """The models that left out each fold of the training samples."""
    has_gaps: bool = False
    """Whether any training sample has gaps. The fit adds the `BOUNDS` of its samples later, and
    then needs their `prediction_gap_se`."""

    @cached_property
    def t2_limit(self) -> float:
        return self.model.t2_limit(new_samples=not self.training)

    def columns(self, matrix: DataMatrix) -> dict[str, Column]:
        """The variables that scoring this data gives, by name."""
        model, top = self.model, min(TOP_FEATURES, matrix.n_features)
        count, m = len(model.components), len(model.y.mean)
        columns = {"scores": Column(count), "t2": Column(None), "q": Column(None)}
        columns |= {"alarm": FLAG, "n_missing": Column(None, np.int32, -1)}
        for name in ("t2", "q"):
            columns[f"sample_{name}_limit"] = Column(None)
            columns[f"{name}_top_features"] = Column(top, np.int32, -1)
            columns[f"{name}_top_shares"] = Column(top, np.float32)
        is_forecast = self.folds is not None and model.lead is not None
        optional = {
            "rotated_scores": (model.rotation is not None, Column(count)),
            "predictions": (model.method.predicts, Column(m)),
            "cv_predictions": (self.folds is not None, Column(m)),
            "observed": (
                bool(matrix.y) and model.method.predicts and m <= MAX_OBSERVED_RESPONSES,
                Column(m),
            ),
            "observed_mean": (is_forecast and m > MAX_OBSERVED_RESPONSES, Column(None)),
            "y_scores": (bool(matrix.y) and model.method.has_y_scores, Column(count)),
            "fold": (FOLD in matrix.extras, Column(None, np.int32, 0)),
        }
        # Bounds would triple the size of a predicted field, which gets them only on request.
        has_bounds = model.predicts_amounts and (m <= MAX_OBSERVED_RESPONSES or bool(self.only))
        optional |= dict.fromkeys(BOUNDS, (has_bounds and not self.training, Column(m)))
        optional["prediction_gap_se"] = (has_bounds and self.has_gaps, Column(m, np.float32))
        columns |= {name: column for name, (wanted, column) in optional.items() if wanted}
        if (classes := model.classes) is not None:
            numeric = classes.dtype.kind in "biu"
            blank = min(int(classes.min()), 0) - 1 if numeric else ""
            columns["predicted_class"] = Column(None, np.int64 if numeric else object, blank)
            if self.training or model.calibration:
                columns["probabilities"] = Column(m)
                columns["unlike_any_class"] = Column(None, np.bool_, False)
        return {k: v for k, v in columns.items() if self.only is None or k in self.only}

    def blanks(self, matrix: DataMatrix, n: int) -> dict[str, np.ndarray]:
        """Every variable for `n` samples, all marked as skipped."""
        return {name: column.blanks(n) for name, column in self.columns(matrix).items()}

    def score(self, block: Block, errors: Errors | None = None) -> dict[str, np.ndarray]:
        """Flat values for the block's rows. Test-set errors are added to `errors`."""
        model, settings = self.model, self.model.config.model
        out = self.blanks(block.matrix, len(block.rows))
        for name, limit in zip(SAMPLE_LIMITS, (self.t2_limit, model.q_limit), strict=True):
            if name in out:
                out[name][:] = limit
        # A training sample without a response took no part in the fit, and is skipped here too.
        # In PLS-DA it is scored all the same, which gives it a predicted class.
        scored = block.has_y if self.training and not model.stacker.classifies else None
        for raw in block.tiles(scored, scoring_rows(block.matrix.width)):
            if "n_missing" in out:
                out["n_missing"][raw.at] = _count_missing(raw, model)
            if "observed_mean" in out:
                out["observed_mean"][raw.at] = area_mean(raw.y, model.y)
            if self.folds and "cv_predictions" in out:
                out["cv_predictions"][raw.at] = self.folds.predict(raw, len(model.components))
            tile, projected = self.projected(raw)
            if projected.gaps is not None and settings.missing == "error":
                row, column = np.argwhere(projected.gaps)[0]
                raise GapFound(int(block.rows[tile.at][row]), int(column))
            if "observed" in out:
                out["observed"][tile.at] = raw.y[raw.extras[ROW].searchsorted(tile.extras[ROW])]
            for name, values in self._values(tile, projected, out).items():
                if name in out:
                    out[name][tile.at] = values
            if errors is not None:
                known = block.has_y[tile.at]
                rows = projected.scores[known], tile.y[known], weights_of(tile)[known]
                add_errors(errors, model.components, model.y, *rows)
        return out

    def projected(self, raw: Tile) -> tuple[Tile, Projected]:
        """The rows of a tile that can be scored, after the steps, and their projection."""
        model = self.model
        # The training samples keep the scores that NIPALS gave them.
        regression = None if self.training else model.missing_features
        return projected_rows(
            preprocess(raw, model.steps),
            model.components,
            model.x,
            model.y,
            drop=model.config.model.drops_gaps,
            fill=regression.fill if regression else None,
        )

    def deviations(self, projected: Projected) -> tuple[np.ndarray, np.ndarray]:
        """S⁻¹t (n, A), with S the covariance of the training scores, and the residuals (n, p)."""
        model = self.model
        residuals = projected.residuals(model.components)
        self._mark_moved_constants(projected, residuals)
        return model.components.whitened(projected.scores) * (model.n_samples - 1), residuals

    def causes(self, tile: Tile) -> dict[str, np.ndarray]:
        """The `CAUSES` alone, for rows as they were read that have no gaps."""
        model, tile = self.model, preprocess(tile, self.model.steps)
        projected = project(model.x.prepare(tile.x), model.components, complete=True)
        values = self._distances(tile, projected, explain=True)
        return {name: values[name] for name in CAUSES}

    def _values(self, tile: Tile, projected: Projected, wanted: dict[str, Any]) -> dict[str, Any]:
        """A tile's values of the variables named in `wanted`, and of any that cost nothing."""
        model, scores = self.model, projected.scores
        values: dict[str, Any] = {"scores": scores}
        judges_classes = model.calibration and not wanted.keys().isdisjoint(CLASS_VERDICTS)
        if "q" in wanted or judges_classes:
            values |= self._distances(tile, projected, explain="q_top_features" in wanted)
        if model.rotation is not None:
            values["rotated_scores"] = scores @ model.score_rotation
        if "predictions" in wanted or "predicted_class" in wanted or judges_classes:
            values["predictions"] = invert(model.predict(scores), model.steps, tile.extras, "y")
        if "predicted_class" in wanted and model.classes is not None:
            values["predicted_class"] = model.classes[values["predictions"].argmax(1)]
        if judges_classes:
            # A sample with gaps has a limit of Q of its own, and the classes' limits move with it.
            q = values["q"] * np.nan_to_num(model.q_limit / values["sample_q_limit"], nan=1)
            verdicts = model.judge_classes(scores, values["predictions"], q)
            values |= zip(CLASS_VERDICTS, verdicts, strict=True)
        if "prediction_gap_se" in wanted:
            values["prediction_gap_se"] = model.gap_se(projected.gaps)
        if BOUNDS[0] in wanted:
            if (t2 := values.get("t2")) is None:
                t2 = np.vecdot(scores, model.components.whitened(scores)) * (model.n_samples - 1)
            gap_se = model.gap_se(projected.gaps)
            bounds = model.bounds(model.predict(scores), t2, gap_se, tile.extras)
            values |= zip(BOUNDS, bounds, strict=True)
        if "y_scores" in wanted:
            u = model.method.y_scores(model.components, model.y.prepare(tile.y), scores)
            values["y_scores"] = np.where(np.isnan(tile.y).all(1, keepdims=True), np.nan, u)
        if "fold" in wanted:
            values["fold"] = tile.extras[FOLD] + 1
        return values

    def _distances(self, tile: Tile, projected: Projected, *, explain: bool) -> dict[str, Any]:
        """T² = (n − 1)·tᵀ(TᵀT)⁻¹t and Q = |x − Pt|² of each row x with scores t, and its alarm.

        With `explain`, rows with a high T² or Q also get the features that add most to it.
        """
        model = self.model
        weighted, residuals = self.deviations(projected)
        t2, q = np.vecdot(projected.scores, weighted), np.vecdot(residuals, residuals)
        t2_limit, q_limit = limits = self._limits(tile, projected, t2)
        values = {"t2": t2, "q": q, "alarm": (t2 > t2_limit) | (q > q_limit)}
        values |= zip(SAMPLE_LIMITS, limits, strict=True)
        if explain:
            threshold = q_limit if self.q_threshold is None else self.q_threshold
            high = np.flatnonzero(q > threshold)
            terms = residuals.take(high, axis=0)
            values["q_top_features"], values["q_top_shares"] = _largest(
                np.square(terms, out=terms), high, q
            )
            high = np.flatnonzero(t2 > t2_limit)
            terms = projected.contributions(model.components, weighted[high], high)
            values["t2_top_features"], values["t2_top_shares"] = _largest(terms, high, t2)
        return values

    def _limits(self, tile: Tile, projected: Projected, t2: np.ndarray) -> np.ndarray:
        """The limits of T² and Q (2, n), for the features that each row has; NaN at weight 0."""
        model, gaps = self.model, projected.gaps
        limits = np.array([[self.t2_limit], [model.q_limit]]).repeat(len(projected.scores), 1)
        if gaps is not None and not self.training and model.missing_features:
            gappy = np.flatnonzero(gaps.any(1))
            limits[:, gappy] *= model.missing_features.limit_factors(
                gaps[gappy], model.q_freedom, model.config.limits.confidence
            )
        if (known := model.training_t2) is not None:
            # A training sample that is scored again is known by its T², and keeps its own limit.
            nearest = known[np.searchsorted(known[:-1], t2 * (1 - _SAME_T2))]
            limits[0, np.abs(nearest - t2) <= _SAME_T2 * t2] = known[-1]
        if GIVEN_WEIGHT in tile.extras:
            limits[:, tile.extras[GIVEN_WEIGHT] == 0] = np.nan
        return limits

    def _mark_moved_constants(self, projected: Projected, residuals: np.ndarray) -> None:
        """Give a standardised feature that was constant in training a residual without a unit.

        Any move is infinitely many of its standard deviations. It adds to Q the sum of squares of
        all the training data, or twice the limit if that is more, and so always raises an alarm.
        """
        model, (at, rounding) = self.model, self.model.constant_features
        if at.size and model.residual_variance is not None:
            variance = model.residual_variance.sum() + (model.scaled_loadings**2).sum()
            size = np.sqrt(np.fmax(model.n_samples * variance, 2 * model.q_limit))
            moves = projected.prepared[:, at]
            residuals[:, at] = np.copysign(size, moves) * (np.abs(moves) > rounding)


def _count_missing(tile: Tile, model: Model) -> np.ndarray | int:
    """How many of the model's features each row lacks."""
    if tile.is_complete(model.x.masked, model.y.masked):
        return 0
    return np.count_nonzero(np.isnan(tile.x) & ~model.x.masked, axis=1)


def _largest(
    terms: np.ndarray, rows: np.ndarray, totals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The features with the largest terms in each of the k `rows`, and their shares of its total.

    `terms` (k, p) is overwritten. Both results have a row for each of the `totals` (n,), and hold
    −1 and NaN outside `rows` and where a term is not positive.
    """
    shape = len(totals), min(TOP_FEATURES, terms.shape[1])
    features, shares = np.full(shape, -1, np.int32), np.full(shape, np.nan, np.float32)
    own = np.arange(len(rows))
    best, sizes = np.empty((shape[1], len(rows)), np.intp), np.empty((shape[1], len(rows)))
    for rank in range(shape[1]):
        cells = own, terms.argmax(1, out=best[rank])
        sizes[rank], terms[cells] = terms[cells], -np.inf
    features[rows] = np.where(sizes > 0, best, -1).T
    shares[rows] = np.where(sizes > 0, sizes / totals[rows], np.nan).T
    return features, shares

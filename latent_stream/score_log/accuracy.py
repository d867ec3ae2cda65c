"""Test-set errors of a log: each sample's lab values against what its own model predicted."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import xarray as xr

from latent_stream.linalg.prediction_errors import FIGURES, Errors, confusion_variables
from latent_stream.linalg.scaling import ColumnStats, ratio
from latent_stream.score_log.judged import Judged
from latent_stream.score_log.lab_values import LabValues, join_lab_values, rows_by_model
from latent_stream.score_log.merging import Merge
from latent_stream.score_log.predictors import Predictor, Predictors
from latent_stream.score_log.staged import StagedLog
from latent_stream.score_log.stored import PublishedLog
from latent_stream.storage.manifest import FileRecord


def with_lab_values(
    judged: Judged, merge: Merge, model_id: str, lab_values: LabValues | None
) -> tuple[dict[str, xr.Variable], dict[str, FileRecord]]:
    """Add Y to the log. Returns the test-set errors, and the old log's records to keep.

    The errors are worked out only if they may be new.
    """
    old, staged, schema = judged.old, judged.staged, judged.staged.schema
    predictors = Predictors(old, merge.logged.convert)
    if judged.model.method.predicts:
        predictors.known[model_id] = Predictor.of(judged.model).converted(merge.scored.convert)
    has_lab_values = "observed" in schema.columns
    if has_lab_values:
        rescored = judged.changes.rescored_with_lab_values
        changed = join_lab_values(staged, lab_values, rescored, predictors)
    else:  # the first release logged errors without Y itself if there were many responses
        changed = judged.changes.n_new_samples > 0
    if old and not changed and old.schema.has_error_shapes_of(schema):
        errors = stored_errors(old)
    else:
        errors = prediction_errors(staged, predictors) if has_lab_values else {}
    if "confusion" in errors:
        errors |= confusion_variables(errors["confusion"])
    variables: dict[str, xr.Variable] = {}
    for name, values in errors.items():
        variables |= schema.stacker.variable(name, values)
    return variables, predictors.store(staged.target.location, model_id)


def stored_errors(log: PublishedLog) -> dict[str, np.ndarray]:
    """The errors that a log holds already, in the shapes that `prediction_errors` gives."""
    stored = {
        n: log.result[n].values for n in ("rmse", "r2", "confusion") if n in log.result.data_vars
    }
    figures = {n: log.result[n].values.ravel() for n in FIGURES if n in log.result.data_vars}
    return {name: values.reshape(len(values), -1) for name, values in stored.items()} | figures


def prediction_errors(staged: StagedLog, predictors: Predictors) -> dict[str, np.ndarray]:
    """`rmse` and `r2` (A + 1, m) for 0 to A components, and `FIGURES` or a `confusion` (m, m).

    There are none until a sample with a prediction has a lab value. The last row is the error of
    the logged predictions. R² = 1 − MSE / var(y), with the variance of the lab values about their
    own mean.
    """
    columns, stacker = staged.schema.columns, staged.schema.stacker
    if "predictions" not in columns:
        return {}
    last, m = columns["scores"].width or 0, stacker.responses.size
    squares, counts = np.zeros((2, last + 1, m))
    y_stats, confusion = ColumnStats.empty(m), np.zeros((m, m) if stacker.classifies else 0, int)
    logged = Errors.zeros(0, m, classes=False)

    def add(n_components: int, residuals: np.ndarray) -> None:
        squares[n_components] += np.nansum(residuals**2, 0)
        counts[n_components] += (~np.isnan(residuals)).sum(0)

    for y, scores, predicted, predictor in _samples_with_lab_values(staged, predictors):
        if predictor is not None:  # as in a fit, the errors are those of Y after its steps
            y, predicted = [predictor.after_steps(v, scores, predicted) for v in (y, predicted)]
        add(last, y - predicted)
        if predictor is not None:
            for n_components in range(last):
                add(n_components, y - predictor.predict(scores, n_components))
        compared = np.where(np.isnan(predicted), np.nan, y)
        y_stats = y_stats.merge(ColumnStats.of(compared, np.ones(len(y))))
        if stacker.classifies:
            np.add.at(confusion, (np.nanargmax(y, 1), np.nanargmax(predicted, 1)), 1)
        else:
            own = replace(Errors.zeros(0, m, classes=False), origin=y_stats.mean)
            own.add(compared - own.origin, [predicted - own.origin], np.ones(len(y)))
            logged += own
    if not counts.any():
        return {}
    mean_squares = np.where(counts > 0, ratio(squares, counts), np.nan)
    variance = ratio(y_stats.squares, y_stats.weight)
    errors = {
        "rmse": np.sqrt(mean_squares),
        "r2": np.where(variance > 0, 1 - ratio(mean_squares, variance), np.nan),
    }
    return errors | (
        {"confusion": confusion} if stacker.classifies else logged.figures(0, logged.weight)
    )


def _samples_with_lab_values(
    staged: StagedLog, predictors: Predictors
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, Predictor | None]]:
    """Their lab values, scores and predictions, for one chunk and one model at a time."""
    for region in staged.target.grid.regions():
        if np.isnan(observed := staged.read(region, "observed")).all():
            continue
        scores, predictions = staged.read(region, "scores"), staged.read(region, "predictions")
        for rows, predictor in rows_by_model(staged, region, observed, predictors):
            yield observed[rows], scores[rows], predictions[rows], predictor

"""Test-set errors of a log: each sample's lab values against what its own model predicted."""

from __future__ import annotations

import numpy as np
import xarray as xr

from latent_stream.linalg.prediction_errors import FIGURES, confusion_variables
from latent_stream.matrix.field import Region
from latent_stream.score_log.error_sums import PartSums
from latent_stream.score_log.judged import Judged
from latent_stream.score_log.lab_index import LabIndex, n_in_place
from latent_stream.score_log.lab_joining import join_lab_values
from latent_stream.score_log.lab_values import LabValues
from latent_stream.score_log.merging import Merge
from latent_stream.score_log.predictors import Predictor, Predictors
from latent_stream.score_log.running_error import running_error
from latent_stream.score_log.stored import PublishedLog
from latent_stream.storage.manifest import FileRecord


def with_lab_values(
    judged: Judged, merge: Merge, model_id: str, lab_values: LabValues | None
) -> tuple[dict[str, xr.Variable], dict[str, FileRecord]]:
    """Add Y to the log. Returns the test-set errors, and the old log's records to keep."""
    old, staged, schema = judged.old, judged.staged, judged.staged.schema
    predictors = Predictors(old, merge.logged.convert)
    if judged.model.method.predicts:
        predictors.known[model_id] = Predictor.of(judged.model).converted(merge.scored.convert)
    errors = {}
    if "observed" in schema.columns:
        rescored = judged.changes.rescored_with_lab_values
        changed = join_lab_values(staged, lab_values, rescored, predictors)
        index = lab_values.index if lab_values else LabIndex.still_valid(old, merge.placement)
        if index:
            index.store(staged.target.location)
        if "predictions" in schema.columns:
            errors = _prediction_errors(judged, predictors, changed)
    elif old and not judged.changes.n_new_samples and old.schema.has_error_shapes_of(schema):
        errors = _stored_errors(old)
    if "confusion" in errors:
        errors |= confusion_variables(errors["confusion"])
    variables: dict[str, xr.Variable] = {}
    for name, values in errors.items():
        variables |= schema.stacker.variable(name, values)
    return variables, predictors.store(staged.target.location, model_id)


def _stored_errors(log: PublishedLog) -> dict[str, np.ndarray]:
    """The errors that the first release logged without Y itself, as it did for many responses."""
    stored = {
        n: log.result[n].values for n in ("rmse", "r2", "confusion") if n in log.result.data_vars
    }
    figures = {n: log.result[n].values.ravel() for n in FIGURES if n in log.result.data_vars}
    return {name: values.reshape(len(values), -1) for name, values in stored.items()} | figures


def _prediction_errors(
    judged: Judged, predictors: Predictors, changed: list[Region]
) -> dict[str, np.ndarray]:
    """Those of the whole log and the latest. There are none until a prediction has a lab value."""
    staged, classifies = judged.staged, judged.staged.schema.stacker.classifies
    unmoved = n_in_place(judged.pairing.placement)
    sums = PartSums.updated(judged.old, staged, predictors, changed, unmoved)
    sums.store(staged)
    if (total := sums.total) is None or not total.counts.any():
        return {}
    return total.errors(classifies) | ({} if classifies else running_error(judged, sums))

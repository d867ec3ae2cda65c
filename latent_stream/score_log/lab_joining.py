"""Writing lab values into a log, with the variables that follow from them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from latent_stream.matrix.field import Region
from latent_stream.methods.pls import y_scores
from latent_stream.score_log.lab_values import LabValues
from latent_stream.score_log.predictors import Predictor, Predictors
from latent_stream.score_log.schema import Conversion
from latent_stream.score_log.staged import StagedLog


def join_lab_values(
    staged: StagedLog, arrived: LabValues | None, rescored: list[Region], predictors: Predictors
) -> list[Region]:
    """Write the `LAB_VARIABLES` where they change, and return those regions.

    `rescored` are the regions in which a sample that has lab values got other scores.
    """
    changed = list(rescored)
    if arrived is not None:
        stacker = replace(staged.schema.stacker, responses=arrived.responses)
        convert = Conversion(stacker, staged.schema)
        for region in arrived.regions(staged.target.grid):
            if _join(staged, region, arrived, convert) and region not in rescored:
                changed.append(region)
    for region in changed:
        observed = staged.read(region, "observed")
        if "y_scores" in staged.schema.columns:
            staged.write(region, {"y_scores": _y_scores(staged, region, observed, predictors)})
        if "y_outlier" in staged.schema.columns:
            staged.write(region, {"y_outlier": _outliers(staged, region, observed, predictors)})
    return changed


def _join(staged: StagedLog, region: Region, arrived: LabValues, convert: Conversion) -> bool:
    """Lay the lab values over a region's logged ones, and say whether that changes any."""
    values, are_withdrawn = arrived.read(region), arrived.are_withdrawn(region)
    if arrived.nearest is None and np.isnan(values).all() and not are_withdrawn.any():
        return False
    given = {"observed": convert("observed", values)}
    had_values = ~np.isnan(staged.read(region, "observed")).all(1)
    is_replaced = ~np.isnan(given["observed"])
    if "observed_offset" in staged.schema.columns:
        offsets = arrived.offsets(region)
        given["observed_offset"] = np.where(is_replaced, offsets[:, None], np.nan)
        is_replaced |= arrived.have_left(region, staged.read(region, "observed_offset"))
    is_replaced |= are_withdrawn[:, None]
    has_changed = False
    for name, new in given.items():
        logged = staged.read(region, name)
        joined = np.where(is_replaced, new, logged)
        if not np.array_equal(joined, logged, equal_nan=True):
            staged.write(region, {name: joined})
            has_changed = True
    if has_changed and "y_scores" in staged.schema.columns:
        has_lost = had_values & np.isnan(staged.read(region, "observed")).all(1)
        if has_lost.any():
            left = np.where(has_lost[:, None], np.nan, staged.read(region, "y_scores"))
            staged.write(region, {"y_scores": left})
    return has_changed


def _y_scores(
    staged: StagedLog, region: Region, observed: np.ndarray, predictors: Predictors
) -> np.ndarray:
    """The Y scores of a region. Samples whose model has no predictor keep those that they have."""
    scores, found = staged.read(region, "scores"), staged.read(region, "y_scores").copy()
    for rows, predictor in rows_by_model(staged, region, observed, predictors):
        if predictor is None:
            continue
        found[rows] = np.nan
        if predictor.has_y_scores:
            logged = staged.read(region, "predictions")[rows]
            y = predictor.after_steps(observed[rows], scores[rows], logged)
            count, y = predictor.n_components, predictor.scaling.prepare(y)
            found[rows, :count] = y_scores(predictor.y_loadings, y, scores[rows, :count])
    return found


def _outliers(
    staged: StagedLog, region: Region, observed: np.ndarray, predictors: Predictors
) -> np.ndarray:
    """Which samples have a lab value far outside the interval that was logged for them."""
    names = ("scores", "predictions", "prediction_upper")
    scores, predictions, upper = (staged.read(region, name) for name in names)
    found = np.zeros(len(observed), bool)
    for rows, predictor in rows_by_model(staged, region, observed, predictors):
        if predictor is not None:
            y, centre, end = (
                predictor.after_steps(values[rows], scores[rows], predictions[rows])
                for values in (observed, predictions, upper)
            )
            found[rows] = (abs(y - centre) > predictor.outlier_widths * abs(end - centre)).any(1)
    return found


def rows_by_model(
    staged: StagedLog, region: Region, observed: np.ndarray, predictors: Predictors
) -> Iterator[tuple[np.ndarray, Predictor | None]]:
    """The rows of a region that have scores and lab values, grouped by the model of each."""
    rows = np.flatnonzero(~np.isnan(observed).all(1) & ~np.isnan(staged.read(region, "q")))
    for model_id, own in staged.by_model(region, rows).items() if len(rows) else ():
        yield own, predictors.get(model_id)

"""True responses, which join the samples of a log whenever they arrive, and stay."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from latent_stream.coords.headroom import reserve
from latent_stream.coords.labels import pair
from latent_stream.coords.periods import period_name
from latent_stream.coords.segments import lazily
from latent_stream.errors import InputError
from latent_stream.inputs.assembly import SMALL_FIELD_BYTES, count_absent
from latent_stream.inputs.seasons import Season
from latent_stream.io.source import Source
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.data_matrix import flat_positions
from latent_stream.matrix.field import Field, Region
from latent_stream.matrix.selection import NoOverlapError, Selected
from latent_stream.methods.pls import y_scores
from latent_stream.model.fitted import Model
from latent_stream.model.new_data import new_responses, selected_responses
from latent_stream.score_log.coordinates import Coordinate, Encoded, Encoding
from latent_stream.score_log.pairing import Pairing
from latent_stream.score_log.placement import Placement, pairing_bytes
from latent_stream.score_log.predictors import Predictor, Predictors
from latent_stream.score_log.schema import Conversion
from latent_stream.score_log.staged import StagedLog, leading_span
from latent_stream.terminal import get_logger

log = get_logger(__name__)


@dataclass(frozen=True)
class LabValues:
    """Y, lined up so that it can be read for any region of the new log."""

    fields: tuple[Field, ...]
    responses: Columns
    samples: Coordinates
    """The samples that the fields follow, which are either the log's or the input's."""
    placement: Placement | None
    """Where the input's samples lie in the log, if the fields follow those."""
    n_absent_chunks: int

    @classmethod
    def open(
        cls, model: Model, x: Source, y: Source, given: Coordinates, pairing: Pairing
    ) -> LabValues | None:
        """Y for the log's samples by label, or else for the input's samples (`given`) by position.

        The answer is None where Y has nothing for any of them yet.
        """
        selected, names = selected_responses(model, y, given)
        if any(selected.sizes(name).get(dim) == 0 for name in names for dim in given.dims):
            log.info("%s has no lab values yet.", y.name)
            return None
        labels, placement = pairing.labels, pairing.placement
        samples, lead = given, given.dims[0]
        by_label = False
        if labels is not None and (y is not x or model.lead) and not placement.is_input_alone:
            by_label = _pairs_by_label(model, selected, lead, labels)
        if labels is not None and by_label:
            coords = given.coords | {lead: _labels_of_log(labels, placement)}
            if (dates := pairing.coordinates.get(period_name(lead))) is not None:
                coords[period_name(lead)] = _labels_of_log(dates, placement)
            samples = Coordinates(given.sizes | {lead: placement.size}, coords)
        try:
            responses = new_responses(model, y, samples, _scored_part(model, x, given))
        except NoOverlapError as error:
            log.warning("No lab value belongs to a sample of the log yet. %s", error)
            return None
        fields = tuple(f.loaded() if f.nbytes <= SMALL_FIELD_BYTES else f for f in responses.fields)
        absent = count_absent(responses.fields)
        return cls(
            fields, model.stacker.responses, samples, None if by_label else placement, absent
        )

    def read(self, region: Region) -> np.ndarray:
        """(samples, responses) for a region of the log, with NaN where Y has no value."""
        lead, span = self.samples.dims[0], leading_span(region)
        at = self.placement.sources(span)[1] if self.placement else np.arange(span.start, span.stop)
        inner = np.prod([side.stop - side.start for side in region.values()]) // len(at)
        values = np.full((len(at), inner, self.responses.size), np.nan)
        if (present := at >= 0).any():
            low, high = int(at[present].min()), int(at.max()) + 1
            own = {**region, lead: slice(low, high)}
            found = np.hstack([f.packing.decode(f.read(own)) for f in self.fields])
            self._refuse_infinity(found, own)
            values[present] = found.reshape(high - low, inner, -1)[at[present] - low]
        return values.reshape(-1, self.responses.size)

    def _refuse_infinity(self, values: np.ndarray, region: Region) -> None:
        for row, column in np.argwhere(np.isinf(values))[:1]:
            sample = self.samples.describe(flat_positions(self.samples.sizes, region)[row])
            raise InputError(
                f"{self.responses.describe(column)} at {sample} is infinite. "
                "Correct it, or make it NaN."
            )


def _scored_part(model: Model, x: Source, given: Coordinates) -> Selected:
    """The input's samples that are scored, for a Y that follows them by position."""
    data, season = Selected(x, {}), Season.of(model.config.x)
    if model.config.x.lags and not model.config.x.resample:
        dim = given.time_dim
        if (positions := given.positions(dim)) is not None:
            return data.taking(dim, positions.values)
        return data.taking(dim, np.asarray(pair(given.coords[dim], data.values(dim), "x and y")))
    if season is None or model.config.x.resample:
        return data
    name = next(n for n in x.data_variables if set(given.dims) <= set(data.sizes(n)))
    return season.chosen(data, name, given.dims)


def _pairs_by_label(model: Model, y: Selected, lead: str, labels: Coordinate) -> bool:
    """Whether Y may have values for samples of the log that are not in the input.

    If its labels are just the input's, it pairs with the input, which allows for repeated labels.
    """
    if lead not in y.source.variables or y.source.variables[lead].dims != (lead,):
        return False
    if model.lead:
        return model.lead.length is not None
    if model.config.y and model.config.y.match not in ("exact", "stamp"):
        return True
    offered, given = y.values(lead), labels.given
    if len(offered) != len(given) or Encoding.common([offered]) != given.encoding:
        return True
    return not Encoded(offered, given.encoding).repeats(given, 0)


def _labels_of_log(labels: Coordinate, placement: Placement) -> xr.Variable:
    """The labels of the new log. Text takes too much memory to hold, so it is read on demand."""
    if labels.encoding.kind != "text":
        reserve(pairing_bytes(placement.size, labels.encoding.dtype) // 2)
        return labels.decoded(*placement.sources(slice(0, placement.size)))

    def read(at: np.ndarray) -> np.ndarray:
        if not at.size:
            return np.empty(at.shape, object)
        span = slice(int(at.min()), int(at.max()) + 1)
        logged_at, given_at = (side[at.ravel() - span.start] for side in placement.sources(span))
        return labels.encoded(logged_at, given_at).reshape(at.shape)

    reserve(8 * placement.size)
    return lazily(read, xr.Variable(labels.template.dims, np.arange(placement.size)), object)


def join_lab_values(
    staged: StagedLog, arrived: LabValues | None, rescored: list[Region], predictors: Predictors
) -> bool:
    """Write the `LAB_VARIABLES` where they change, and say whether they do anywhere.

    `rescored` are the regions in which a sample that has lab values got other scores.
    """
    changed = False
    for region, values in _arriving(staged, arrived, rescored):
        logged = staged.read(region, "observed")
        observed = np.where(np.isnan(values), logged, values)
        if region in rescored or not np.array_equal(observed, logged, equal_nan=True):
            changed = True
            staged.write(region, {"observed": observed})
            if "y_scores" in staged.schema.columns:
                staged.write(region, {"y_scores": _y_scores(staged, region, observed, predictors)})
            if "y_outlier" in staged.schema.columns:
                staged.write(region, {"y_outlier": _outliers(staged, region, observed, predictors)})
    return changed


def _arriving(
    staged: StagedLog, arrived: LabValues | None, rescored: list[Region]
) -> Iterator[tuple[Region, np.ndarray | float]]:
    """The regions whose lab values may change, each with its new values or else NaN."""
    if arrived is None:
        yield from ((region, np.nan) for region in rescored)
        return
    convert = Conversion(replace(staged.schema.stacker, responses=arrived.responses), staged.schema)
    for region in staged.target.grid.regions():
        values = arrived.read(region)
        if region in rescored or not np.isnan(values).all():
            yield region, convert("observed", values)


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

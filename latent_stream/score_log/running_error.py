"""The error of a log's predictions over its latest lab values."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from latent_stream.coords.labels import time_keys
from latent_stream.coords.periods import period_name
from latent_stream.linalg.scaling import ratio
from latent_stream.matrix.coordinates import Columns
from latent_stream.matrix.lead import valid_name
from latent_stream.score_log.error_sums import PartSums
from latent_stream.score_log.judged import Judged
from latent_stream.score_log.lab_index import PERIODS
from latent_stream.score_log.staged import StagedLog

RECENT_LAB_VALUES = 30
"""How many of each response's lab values the running error covers. The standard error of an RMSE
of n normal errors is about 1/√(2n) of it, which is then 13%."""
RECENT = ("recent_rmse", "recent_bias", "n_recent_lab_values")
_RESPONSES_IN_HEADER = 6


def running_error(judged: Judged, sums: PartSums) -> dict[str, np.ndarray]:
    """The variables `RECENT` (m,), in Y's own units.

    The log is read backwards, and only in parts that have values of a response that lacks some.
    Samples that share one lab value, as those of an hour may, count as one.
    """
    staged, m = judged.staged, judged.staged.schema.stacker.responses.size
    totals, n_seen = np.zeros((3, m)), np.zeros(m, np.int64)
    earliest = np.full(m, np.iinfo(np.int64).max)
    for part, own in reversed(sums.parts.items()):
        edges = staged.target.grid.lead
        edges = edges[(edges >= part * sums.step) & (edges <= (part + 1) * sums.step)].tolist()
        for span in map(slice, edges[-2::-1], edges[:0:-1]):
            # One more value must be seen, to be sure that all samples of the last one have been.
            if not ((own.logged.weight > 0) & (n_seen <= RECENT_LAB_VALUES)).any():
                break
            keys, by_value = _by_lab_value(judged, span)
            has_value = by_value[0] > 0
            ranks = n_seen + np.cumsum(has_value & (keys[:, None] != earliest), 0)
            totals += (by_value * (ranks <= RECENT_LAB_VALUES)).sum(1)
            n_seen = ranks[-1]
            earliest = np.where(has_value, keys[:, None], earliest).min(0)
    count, errors, squares = totals
    means = (np.where(count > 0, ratio(total, count), np.nan) for total in (squares, errors))
    figures = np.sqrt(next(means)), next(means), n_seen.clip(max=RECENT_LAB_VALUES)
    return dict(zip(RECENT, figures, strict=True))


def _by_lab_value(judged: Judged, span: slice) -> tuple[np.ndarray, np.ndarray]:
    """A key (k,) for each lab value that a span can have, latest first, and sums (3, k, m)."""
    keys, firsts = np.unique(_lab_value_keys(judged, span), return_index=True)
    return keys[::-1], np.add.reduceat(_by_position(judged.staged, span), firsts, 1)[:, ::-1]


def _by_position(staged: StagedLog, span: slice) -> np.ndarray:
    """(3, positions, m): the count, the sum and the sum of squares of prediction − lab value."""
    shape = span.stop - span.start, -1, staged.schema.stacker.responses.size
    sums = np.zeros((3, shape[0], shape[2]))
    for region in staged.target.grid.regions(span.start, span.stop):
        errors = staged.read(region, "predictions") - staged.read(region, "observed")
        errors = errors.reshape(shape)
        sums[0] += (~np.isnan(errors)).sum(1)
        sums[1] += np.nansum(errors, 1)
        sums[2] += np.nansum(errors**2, 1)
    return sums


def _lab_value_keys(judged: Judged, span: slice) -> np.ndarray:
    """A number for each leading position. They rise, but are equal where a lab value is shared."""
    pairing, settings, labels = judged.pairing, judged.model.config.y, judged.pairing.labels
    is_dated = labels is not None and labels.encoding.kind in ("dates", "cftime")
    if is_dated and settings and isinstance(settings.match, str) and settings.match in PERIODS:
        name = valid_name(pairing.samples) or pairing.samples.dims[0]
        coordinate = pairing.coordinates.get(period_name(name), pairing.coordinates.get(name))
        if coordinate is not None:
            dates = coordinate.decoded(*pairing.placement.sources(span)).values
            return np.maximum.accumulate(time_keys(dates, settings.match))
    return np.arange(span.start, span.stop)


def running_error_header(result: xr.Dataset, responses: Columns) -> dict[str, Any]:
    """The header's `recent_errors`, for a log of a few responses."""
    if RECENT[0] not in result.data_vars or responses.size > _RESPONSES_IN_HEADER:
        return {}
    figures = zip(*(result[name].values.ravel().tolist() for name in RECENT), strict=True)
    return {
        "recent_errors": [
            {"response": responses.describe(at), "rmse": rmse, "bias": bias, "n_lab_values": count}
            for at, (rmse, bias, count) in enumerate(figures)
            if count
        ]
    }

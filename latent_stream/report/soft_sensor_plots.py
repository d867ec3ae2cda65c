"""The errors of a soft sensor over time, as its lab values arrive."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from latent_stream.coords.labels import is_time, time_keys
from latent_stream.matrix.lead import valid_name
from latent_stream.report import style, thinning
from latent_stream.report.axis import Axis
from latent_stream.report.sample_plots import sample_axes, share_x
from latent_stream.report.style import Plot
from latent_stream.report.subject import Subject
from latent_stream.report.thinning import Series
from latent_stream.score_log.lab_index import PERIODS
from latent_stream.score_log.running_error import RECENT_LAB_VALUES


def running_error(subject: Subject) -> Iterator[Plot]:
    """Only a log of dated samples gets this plot, once it has lab values."""
    samples = subject.samples
    if subject.is_model or subject.stacker.classifies or "rmse" not in subject:
        return
    dates = samples.axis(samples.dims[0])
    if "observed" not in subject or len(samples.dims) > 1 or dates is None or not is_time(dates):
        return
    columns = []
    for response in subject.responses:
        predicted, measured = (
            thinning.in_batches(response.of(subject[name])) for name in ("predictions", "observed")
        )
        errors = predicted - measured
        columns += [*thinning.extremes(errors), *_running(subject, errors)]
    scales = sample_axes(samples, columns)
    figure, axes = style.panels(len(subject.responses), 1, 2.2)
    for i, (ax, response) in enumerate(zip(axes, subject.responses, strict=True)):
        _draw_errors(ax, columns[3 * i : 3 * i + 3], scales[3 * i : 3 * i + 3])
        style.set_title(ax, response.title)
    share_x(axes)
    style.add_legend(axes[0], loc="lower right", bbox_to_anchor=(1, 0.97), ncols=3, borderpad=0)
    caption = (
        "Each dot is a prediction less its lab value. The lines are the root mean square and the "
        f"mean over the last {RECENT_LAB_VALUES} lab values. A lasting bias shows drift."
    )
    if samples.size > thinning.N_BINS:
        caption += " Each short run of samples shows its lowest and its highest error."
    yield Plot("running_error", "Running error", caption + subject.response_note, figure)


def _draw_errors(ax: Axes, columns: list[Series], scales: list[Axis]) -> None:
    errors, rmse, bias = (
        (axis.values, own.values) for axis, own in zip(scales, columns, strict=True)
    )
    ax.plot(*errors, ".", color=style.GREY, markersize=3, alpha=0.7, label="error")
    ax.plot(*rmse, color=style.ORANGE, linewidth=1.4, label="RMSE")
    ax.plot(*bias, color=style.BLUE, linewidth=1.4, label="bias")
    ax.axhline(0, color=style.INK, linewidth=0.6)
    ax.margins(x=0.01)
    scales[0].label(ax.xaxis)


def _running(subject: Subject, errors: xr.Variable) -> tuple[Series, Series]:
    """The RMSE and the bias over the latest lab values, at the last lab value of each bin."""
    width = math.ceil(errors.size / thinning.N_BINS)
    positions, moments = np.full(thinning.N_BINS, -1), np.zeros((thinning.N_BINS, 2))
    earlier: list[pd.DataFrame] = []
    for start, (values,) in thinning.batches([errors], 1):
        if not (at := np.flatnonzero(np.isfinite(values[:, 0]))).size:
            continue
        own, rows = values[at, 0], start + at
        columns = {"square": own**2, "error": own, "n": 1, "row": rows}
        samples = pd.DataFrame(columns, _lab_value_keys(subject, rows))
        groups = pd.concat([*earlier, samples]).groupby(level=0, sort=False)
        by_value = groups.sum().assign(row=groups["row"].max())
        sums = by_value[["square", "error", "n"]].rolling(RECENT_LAB_VALUES, 1).sum().to_numpy()
        ends = by_value["row"].to_numpy()
        drawn = (ends >= start) & (np.diff(ends // width, append=-1) != 0)
        bins = ends[drawn] // width
        positions[bins], moments[bins] = ends[drawn], sums[drawn, :2] / sums[drawn, 2:]
        earlier = [by_value.iloc[-RECENT_LAB_VALUES:]]
    positions, (squares, bias) = positions[positions >= 0], moments[positions >= 0].T
    return Series(positions, np.sqrt(squares.clip(0))), Series(positions, bias)


def _lab_value_keys(subject: Subject, rows: np.ndarray) -> np.ndarray:
    """A number for each row, which is the same for the samples of a period that `y.match` names."""
    samples, match = subject.samples, subject.header["config"].get("y", {}).get("match")
    if not (isinstance(match, str) and match in PERIODS):
        return rows
    return time_keys(samples.period(valid_name(samples) or samples.dims[0])[rows].values, match)

"""The errors of a soft sensor over time, as its lab values arrive."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from latent_stream.coords.labels import is_time
from latent_stream.report import style, thinning
from latent_stream.report.axis import Axis
from latent_stream.report.sample_plots import sample_axes, share_x
from latent_stream.report.style import Plot
from latent_stream.report.subject import Subject
from latent_stream.report.thinning import Series

WINDOW = 20
"""The lab values behind each point of the running error."""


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
        columns += [*thinning.extremes(errors), *_running(errors)]
    scales = sample_axes(samples, columns)
    figure, axes = style.panels(len(subject.responses), 1, 2.2)
    for i, (ax, response) in enumerate(zip(axes, subject.responses, strict=True)):
        _draw_errors(ax, columns[3 * i : 3 * i + 3], scales[3 * i : 3 * i + 3])
        style.set_title(ax, response.title)
    share_x(axes)
    style.add_legend(axes[0], loc="lower right", bbox_to_anchor=(1, 0.97), ncols=3, borderpad=0)
    caption = (
        "Each dot is a prediction less its lab value. The lines are the root mean square and the "
        f"mean of the last {WINDOW} of those. A bias that stays away from 0 shows drift."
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


def _running(errors: xr.Variable) -> tuple[Series, Series]:
    """The RMSE and the mean of the last `WINDOW` errors, at the last error of each bin."""
    width = math.ceil(errors.size / thinning.N_BINS)
    positions, moments = np.full(thinning.N_BINS, -1), np.zeros((thinning.N_BINS, 2))
    earlier = np.zeros(0)
    for start, (values,) in thinning.batches([errors], 1):
        at = np.flatnonzero(np.isfinite(values[:, 0]))
        known = np.append(earlier, values[at, 0])
        means = pd.DataFrame({"square": known**2, "error": known}).rolling(WINDOW, 1).mean()
        bins = (start + at) // width
        is_last = np.diff(bins, append=-1) != 0
        positions[bins[is_last]] = start + at[is_last]
        moments[bins[is_last]] = means.to_numpy()[len(earlier) :][is_last]
        earlier = known[-WINDOW:]
    positions, (squares, bias) = positions[positions >= 0], moments[positions >= 0].T
    return Series(positions, np.sqrt(squares.clip(0))), Series(positions, bias)

"""Scatter plots in which a label of the samples chooses the colours."""

from __future__ import annotations

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter

from latent_stream.coords.labels import is_time, show
from latent_stream.errors import InputError
from latent_stream.report import style
from latent_stream.report.subject import Subject


def label_values(subject: Subject, name: str, rows: np.ndarray) -> np.ndarray:
    """A label's values at some samples. `name` may also take a part of a date, as "time.month"."""
    samples, labels = subject.samples, _labels(subject)
    base, _, part = name.rpartition(".")
    if name in labels:
        base, part = name, ""
    if base in labels:
        index = np.unravel_index(rows, samples.shape)
        places = {dim: xr.Variable("row", i) for dim, i in zip(samples.dims, index, strict=True)}
        values = xr.DataArray(labels[base].isel(places, missing_dims="ignore").compute())
        if not part:
            return values.values
        if is_time(values.variable) and isinstance(
            own := getattr(values.dt, part, None), xr.DataArray
        ):
            return own.values
    raise InputError(
        f"There is no label '{name}' to colour the samples by. The result has "
        f"{', '.join(labels) or 'none'}. A date also gives its parts, as in time.month."
    )


def _labels(subject: Subject) -> dict[str, xr.Variable]:
    """What has one value for each sample: coordinates, responses and the folds."""
    dims = subject.samples.dims
    labels = {name: coord for name, coord in subject.samples.coords.items() if coord.ndim}
    found = {name: subject[name] for name in ("fold", "predicted_class") if name in subject}
    if "observed" in subject and not subject.stacker.classifies:
        found |= {own.name: own.of(subject["observed"]) for own in subject.responses}
    for name, variable in found.items():
        labels.setdefault(name, copy := variable.copy(deep=False))
        copy.dims = dims
    return labels


def draw_coloured(
    ax: Axes, x: np.ndarray, y: np.ndarray, labels: np.ndarray, name: str, *, has_key: bool
) -> None:
    """A few groups get a colour each, and other numbers or dates a colour scale."""
    size, most = (22 if len(x) < 500 else 7), len(style.CLASS_COLOURS)
    is_ordered = labels.dtype.kind in "iuf" or is_time(xr.Variable("row", labels))
    codes, groups = pd.factorize(labels, sort=is_ordered)
    if is_ordered and len(groups) > most:
        is_number = labels.dtype.kind in "iuf"
        shades = labels if is_number else np.where(codes < 0, np.nan, codes)
        scale = colormaps["viridis"].with_extremes(bad=style.MASK)
        points = ax.scatter(x, y, size, shades, cmap=scale, linewidths=0, plotnonfinite=True)
        if has_key:
            dates = FuncFormatter(lambda i, _: show(groups[int(np.clip(i, 0, len(groups) - 1))]))
            style.add_colourbar(ax, points, style.plain(name), format=None if is_number else dates)
        return
    counts = np.bincount(codes[codes >= 0], minlength=len(groups))
    largest = np.sort(np.argsort(-counts, kind="stable")[:most])
    if (rest := ~np.isin(codes, largest)).any():
        ax.scatter(x[rest], y[rest], size, style.MASK, linewidths=0, label="others")
    for code, colour in zip(largest, style.CLASS_COLOURS, strict=False):
        # The space keeps Matplotlib from hiding a label that begins with an underscore.
        label, own = " " + style.plain(show(groups[code]), 22), codes == code
        ax.scatter(x[own], y[own], size, colour, alpha=0.8, linewidths=0, label=label)
    if has_key:
        title = {"title": style.plain(name, 22), "title_fontsize": 8}
        style.add_legend(ax, loc="upper left", bbox_to_anchor=(1, 1), **title)

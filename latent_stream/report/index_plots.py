"""Plots that show the components of a field as indices, such as those of El Niño or the NAO."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from latent_stream.config import Limits
from latent_stream.coords.axes import LATITUDE, LONGITUDE
from latent_stream.coords.labels import is_time, show
from latent_stream.model.score_series import TimeOrder
from latent_stream.report import style, thinning
from latent_stream.report.axis import geographic
from latent_stream.report.fields import Panel, draw_fields
from latent_stream.report.maps import long_dims, map_of
from latent_stream.report.sample_plots import binning_note, draw_series
from latent_stream.report.style import Plot
from latent_stream.report.subject import Subject
from latent_stream.report.thinning import Series

_ABOVE, _BELOW = "#d6604d", "#4393c3"
"""The red and the blue of the maps."""
_NAMED = 3
"""How many of an index's peaks get their date, on each side of zero."""
_APART = 0.07
"""The share of the axis that one such date takes."""


def is_field_in_time(subject: Subject) -> bool:
    """Whether the components are patterns of a geographic field in time, and predict nothing."""
    fields = subject.stacker.features.by_variable.values()
    return (
        not {"predictions", "intercept"} & subject.result.data_vars.keys()
        and TimeOrder.of(subject.samples).is_time_series
        and any(
            geographic(axes, kind) is not None for axes in fields for kind in (LATITUDE, LONGITUDE)
        )
    )


def is_index(subject: Subject) -> bool:
    """Whether a result is taken for a climate index, whose large values are no faults.

    A job with `[schedule]`, `[apply]` or a confidence of its own monitors its input. So does a log
    of `apply`, unless its model has the fixed sign that an index needs.
    """
    config = subject.header["config"]
    monitors = "schedule" in config or "apply" in config
    monitors |= config["limits"]["confidence"] != Limits().confidence
    has_sign = "positive" in config["model"]
    return is_field_in_time(subject) and not monitors and (subject.is_model or has_sign)


def indices(subject: Subject) -> Iterator[Plot]:
    if not is_field_in_time(subject):
        return
    samples = subject.samples
    for prefix, title in (("", "Indices"), ("rotated_", "Rotated indices")):
        if (name := f"{prefix}scores") not in subject:
            continue
        titles = subject.component_titles(prefix)
        scores, sizes = subject[name][..., : len(titles)], np.ones(len(titles))
        caption = "The scores of the samples on the model's patterns."
        if subject.is_model:
            variance = "rotated_explained_variance" if prefix else "score_variance"
            sizes = np.sqrt(subject[variance].values[: len(titles)])
            caption = (
                "The scores, in standard deviations. The patterns below are for a value of +1."
            )
        if map_of(samples) is not None:
            panels = [Panel(t, scores[..., a].chunk() / sizes[a]) for a, t in enumerate(titles)]
            yield Plot(f"{prefix}indices", title, caption, draw_fields(samples, panels))
            continue
        columns = thinning.extremes(scores, len(samples.dims))
        columns = [Series(c.positions, c.values / s) for c, s in zip(columns, sizes, strict=True)]
        figure = draw_series(samples, columns, titles)
        for ax, series in zip(figure.axes, columns, strict=True):
            _shade(ax, subject.is_model)
            _name_peaks(ax, subject, series)
        yield Plot(f"{prefix}indices", title, caption + binning_note(samples), figure)


def _shade(ax: Axes, is_standardised: bool) -> None:
    """Colour a line's positive and negative phases, and mark one standard deviation."""
    x, y = map(np.asarray, ax.lines[0].get_data())
    ax.lines[0].set(color=style.INK, linewidth=0.7 if len(x) < 600 else 0, marker="")
    for side, colour in ((y >= 0, _ABOVE), (y <= 0, _BELOW)):
        ax.fill_between(x, y, where=side, interpolate=True, color=colour, linewidth=0.3)
    ax.axhline(0, color=style.GREY, linewidth=0.6)
    for level in (-1, 1) if is_standardised else ():
        ax.axhline(level, color=style.GREY, linewidth=0.5, linestyle=":")
    reach = 1.35 * float(np.abs(y[np.isfinite(y)]).max(initial=0)) or 1
    ax.set_ylim(-reach, reach)


def _name_peaks(ax: Axes, subject: Subject, series: Series) -> None:
    """Write the dates of the highest and the lowest values, but for any that would collide."""
    samples, x = subject.samples, np.asarray(ax.lines[0].get_xdata())
    labels = samples.axis((long_dims(samples) or samples.dims)[0])
    if labels is None or labels.size != samples.size:
        return
    for sign in (1, -1):
        heights = np.nan_to_num(sign * series.values)
        heights[(heights < np.r_[0, heights[:-1]]) | (heights < np.r_[heights[1:], 0])] = 0
        for _ in range(_NAMED):
            if heights[peak := heights.argmax()] <= 0:
                break
            at = int(series.positions[peak])
            is_first, is_last = (
                room < _APART * samples.size / 2 for room in (at, samples.size - 1 - at)
            )
            ax.annotate(
                style.plain(_date(labels, at), 16),
                (x[peak], series.values[peak]),
                (0, 2 * sign),
                textcoords="offset points",
                ha="left" if is_first else "right" if is_last else "center",
                va="bottom" if sign > 0 else "top",
                fontsize=7,
                color=style.INK,
            )
            heights[np.abs(series.positions - at) < _APART * samples.size] = 0


def _date(labels: xr.Variable, at: int) -> str:
    """A sample's label. A date is given to the day, or to the month if no neighbour shares that."""
    texts = [show(label) for label in labels[max(at - 1, 0) : at + 2].values]
    text = texts[min(at, 1)]
    if not is_time(labels):
        return text
    return text[:7] if len({other[:7] for other in texts}) == len(texts) else text[:10]

"""Plots of components that pair a pattern of X with a pattern of Y."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import xarray as xr
from matplotlib.ticker import PercentFormatter

from latent_stream.matrix.coordinates import Coordinates
from latent_stream.report import style, thinning
from latent_stream.report.axis import whole_numbers
from latent_stream.report.fields import Panel, draw_side_by_side
from latent_stream.report.model_plots import mark_p_values
from latent_stream.report.regression_plots import HATCHING_NOTE, LEVEL
from latent_stream.report.sample_plots import binning_note, draw_series, sample_axes
from latent_stream.report.style import Plot
from latent_stream.report.subject import Subject
from latent_stream.report.thinning import Series


def strength(subject: Subject) -> Iterator[Plot]:
    if "score_correlation" not in subject:
        return
    titles = {
        "squared_covariance_fraction": "Share of the squared covariance",
        "score_correlation": "Correlation of the paired scores",
    }
    shown = [name for name in titles if name in subject]
    figure, axes = style.panels(len(shown), 2, 2.7)
    for ax, name in zip(axes, shown, strict=True):
        values = subject[name].values
        ax.bar(np.arange(len(values)) + 1, values, 0.7, color=style.BLUE)
        ax.set(xlabel="component", ylim=(0, 1.04))
        whole_numbers(ax.xaxis)
        style.set_title(ax, titles[name])
        if name == "squared_covariance_fraction":
            ax.yaxis.set_major_formatter(PercentFormatter(1))
    caption = "These are of the training samples, where a correlation is higher than on new ones."
    caption += mark_p_values(subject, axes[0])
    yield Plot("pair_strength", "How closely the pairs agree", caption, figure)


def patterns(subject: Subject) -> Iterator[Plot]:
    if "score_correlation" not in subject:
        return
    titles, y_axes = _titles(subject), subject.response_coordinates
    values, y_units = subject["y_patterns"], style.units_of(y_axes.attrs)
    caption = "The change in X and in Y for one standard deviation of the X score."
    hatched = xr.zeros_like(values, bool)
    if "y_p_value" in subject:
        hatched = subject["y_p_value"] > LEVEL
        caption += f"{HATCHING_NOTE} The scores were chosen to suit Y, so the test is lenient."
    if not y_axes.dims:  # a single series is drawn as one bar
        y_axes = Coordinates({"response": 1}, {})
        values, hatched = (own.set_dims((*own.dims, "response")) for own in (values, hatched))
    of_y = [Panel(f"Y, {t}", values[a], y_units, hatched=hatched[a]) for a, t in enumerate(titles)]
    for block, variable in subject.over_features("patterns"):
        units = style.units_of(block.coordinates.attrs)
        of_x = [Panel(f"X, {text}", variable[a], units) for a, text in enumerate(titles)]
        figure = draw_side_by_side([(block.coordinates, of_x), (y_axes, of_y)])
        title = "Paired patterns" + (f": {block.label}" if block.label else "")
        yield Plot(f"paired_patterns{block.suffix}", title, caption, figure)


def scores(subject: Subject) -> Iterator[Plot]:
    """Where Y has scores of its own and is not predicted."""
    if "y_scores" not in subject or "predictions" in subject:
        return
    titles, samples = _titles(subject), subject.samples
    of_x, of_y = (_standardised(subject, name, len(titles)) for name in ("scores", "y_scores"))
    figure = draw_series(samples, of_x, [text.capitalize() for text in titles])
    for ax, series, axis in zip(figure.axes, of_y, sample_axes(samples, of_y), strict=False):
        x_line = ax.lines[0]
        (y_line,) = ax.plot(axis.values, series.values, color=style.ORANGE, linewidth=1)
    figure.legend([x_line, y_line], ["X", "Y"], loc="outside upper right", ncols=2, frameon=False)
    unit = "standard deviations" if subject.is_model else "root mean squares of the lines"
    caption = f"The scores of X and of Y, in {unit}." + binning_note(samples)
    yield Plot("paired_scores", "Paired scores", caption, figure)


def _titles(subject: Subject) -> list[str]:
    names = [f"component {a + 1}" for a in range(len(subject.component_titles()))]
    if "score_correlation" not in subject:
        return names
    correlations = subject["score_correlation"].values
    return [f"{name} (r = {r:.2f})" for name, r in zip(names, correlations, strict=False)]


def _standardised(subject: Subject, name: str, count: int) -> list[Series]:
    columns = thinning.extremes(subject[name][..., :count], len(subject.samples.dims))
    variance = name.replace("scores", "score_variance")
    if variance in subject:
        sizes = np.sqrt(subject[variance].values)
    else:
        sizes = np.array([np.sqrt(np.nansum(c.values**2) / len(c.values)) or 1 for c in columns])
    return [Series(c.positions, c.values / size) for c, size in zip(columns, sizes, strict=False)]

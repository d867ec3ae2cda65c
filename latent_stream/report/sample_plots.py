"""Plots over the samples: scores, and T² and Q with their alarms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, ListedColormap, LogNorm
from matplotlib.figure import Figure

from latent_stream.matrix.coordinates import Coordinates
from latent_stream.report import event_plots, outliers, style, thinning
from latent_stream.report.axis import Axis, axis_of
from latent_stream.report.colouring import draw_coloured, label_values
from latent_stream.report.fields import Panel, draw_fields, draw_line, map_panels
from latent_stream.report.maps import grid_of, long_dims, map_of
from latent_stream.report.style import Plot
from latent_stream.report.subject import Subject
from latent_stream.report.thinning import Series

MAX_POINTS = 5000
"""A scatter of more samples is drawn as their density. Chosen by eye."""
_MANY_SAMPLES = 10 * thinning.N_BINS
"""With more samples most bins hold a chance alarm, so the chart adds the share of alarms."""
DISTANCES = {"t2": "Hotelling's T²", "q": "Residual Q"}
_DENSITY_COLOURS = ListedColormap(colormaps["Blues"](np.linspace(0.42, 1, 64)))
_ALARM_COLOURS = ListedColormap(["#f4f7fa", "#d5e2ee", "#f5b04d", "#e5632e", "#b3141f", "#56060c"])


def scores(subject: Subject) -> Iterator[Plot]:
    for prefix, title in (("", "Scores"), ("rotated_", "Rotated scores")):
        if (name := f"{prefix}scores") in subject:
            titles = subject.component_titles(prefix)
            figure = draw_samples(subject.samples, subject[name][..., : len(titles)], titles)
            caption = "How much of each component a sample holds." + binning_note(subject.samples)
            yield Plot(name, title, caption, figure)


def draw_samples(samples: Coordinates, variable: xr.Variable, titles: Sequence[str]) -> Figure:
    """Draw a variable over the samples, with a panel for each position on its last dimension."""
    if map_of(samples) is not None:
        return draw_fields(samples, [Panel(t, variable[..., a]) for a, t in enumerate(titles)])
    return draw_series(samples, thinning.extremes(variable, len(samples.dims)), titles)


def draw_series(samples: Coordinates, columns: Sequence[Series], titles: Sequence[str]) -> Figure:
    figure, axes = style.panels(len(titles), 1, 1.5 if len(titles) > 2 else 2.2)
    _draw_lines(axes, columns, sample_axes(samples, columns), titles)
    share_x(axes)
    return figure


def _draw_lines(
    axes: Sequence[Axes], columns: Sequence[Series], scales: Sequence[Axis], titles: Sequence[str]
) -> None:
    for ax, series, axis, title in zip(axes, columns, scales, titles, strict=True):
        draw_line(ax, axis, series)
        axis.label(ax.xaxis)
        style.set_title(ax, title)


def share_x(axes: Sequence[Axes]) -> None:
    """Give panels above one another the horizontal axis of the lowest."""
    for ax in axes[:-1]:
        ax.sharex(axes[-1])
        ax.tick_params(labelbottom=False)
        ax.set_xlabel("")


def sample_axes(samples: Coordinates, columns: Sequence[Series]) -> list[Axis]:
    """An axis for each series. They share one scale, and the labels are read only once."""
    ends = [0, samples.size - 1]
    positions = np.unique(np.concatenate([ends, *(series.positions for series in columns)]))
    dims = long_dims(samples) or samples.dims[:1]
    if len(dims) == 1:
        axis = axis_of(samples, dims[0], positions)
    else:
        axis = Axis(positions, f"position in {style.plain(' × '.join(dims))}")
    places = (positions.searchsorted(series.positions) for series in columns)
    return [Axis(axis.values[at], axis.title, axis.ticks) for at in places]


def binning_note(samples: Coordinates) -> str:
    """A sentence for the caption if a line over these samples is thinned."""
    if samples.size <= thinning.N_BINS or map_of(samples) is not None:
        return ""
    return " The line joins the lowest and the highest sample of each short run."


def score_scatter(subject: Subject) -> Iterator[Plot]:
    titles = subject.component_titles()[:3]
    if "scores" not in subject or len(titles) < 2:
        return
    values = subject["scores"][..., : len(titles)]
    figure, axes = style.panels(len(titles) - 1, 2, 3.6)
    if name := subject.colour_by:
        size = subject.samples.size
        rows = np.sort(np.random.default_rng(0).choice(size, min(size, MAX_POINTS), replace=False))
        points = thinning.at(values, rows, len(subject.samples.dims))
        labels = label_values(subject, name, rows)
        for a, ax in enumerate(axes, 1):
            draw_coloured(ax, points[:, 0], points[:, a], labels, name, has_key=ax is axes[-1])
        caption = "Samples that lie close together are alike."
        caption += f" These are {MAX_POINTS:,} samples, drawn at random." * (size > MAX_POINTS)
    elif subject.samples.size > MAX_POINTS:
        columns = thinning.extremes(values, len(subject.samples.dims))
        for a, ax in enumerate(axes, 1):
            ranges = [thinning.value_range(columns[i]) for i in (0, a)]
            draw_density(ax, values[..., 0], values[..., a], ranges)
        caption = "The number of samples in each cell. A lone sample colours its cell too."
    else:
        for a, ax in enumerate(axes, 1):
            _draw_points(ax, subject, values[..., 0].values.ravel(), values[..., a].values.ravel())
        style.add_legend(axes[-1], loc="upper left", bbox_to_anchor=(1, 1))
        caption = "Samples that lie close together are alike. Rings mark alarms."
    for a, ax in enumerate(axes, 1):
        ax.set(xlabel=titles[0], ylabel=titles[a], box_aspect=0.85)
    yield Plot("score_scatter", "Scores against each other", caption, figure)


def _draw_points(ax: Axes, subject: Subject, x: np.ndarray, y: np.ndarray) -> None:
    """A scatter plot, with a colour for each class and a ring around each alarm."""
    size, classes = (22 if len(x) < 500 else 7), subject.classes
    groups = {"sample": np.ones(len(x), bool)}
    if 0 < len(classes) <= len(style.CLASS_COLOURS):
        source = "observed" if "observed" in subject else "predictions"
        members = subject[source].values.reshape(len(x), -1)
        own = np.where(np.isnan(members).any(1), -1, members.argmax(1))
        verb = "class" if source == "observed" else "predicted"
        groups = {f"{verb} {label}": own == i for i, label in enumerate(classes)}
        groups["no class"] = (own < 0) & np.isfinite(x)
    for (label, chosen), colour in zip(groups.items(), style.CLASS_COLOURS * 2, strict=False):
        if chosen.any():
            shade = style.GREY if label == "no class" else colour
            ax.scatter(x[chosen], y[chosen], size, shade, alpha=0.8, linewidths=0, label=label)
    alarm = subject["alarm"].values.ravel().astype(bool)
    ax.scatter(x[alarm], y[alarm], 2.6 * size, "none", edgecolors=style.ALARM, label="alarm")


def draw_density(
    ax: Axes, x: xr.Variable, y: xr.Variable, ranges: Sequence[tuple[float, float]] | None = None
) -> None:
    ranges = ranges or [thinning.value_range(*thinning.extremes(v, v.ndim)) for v in (x, y)]
    counts = thinning.density(x, y, ranges)
    edges = [np.linspace(low, high, len(counts) + 1) for low, high in ranges]
    occupied, scale = np.ma.masked_equal(counts, 0), LogNorm(1, max(counts.max(), 10))
    mesh = ax.pcolormesh(*edges, occupied, cmap=_DENSITY_COLOURS, norm=scale, rasterized=True)
    ax.use_sticky_edges = False
    style.add_colourbar(ax, mesh, "samples")


def influence(subject: Subject) -> Iterator[Plot]:
    if "t2" not in subject:
        return
    limits = subject.common_limits
    x, y = (subject.judged(name) if limits else subject.over_limit(name) for name in DISTANCES)
    figure, (ax,) = style.panels(1, 1, 3.8)
    if x.size > MAX_POINTS:
        draw_density(ax, x, y)
    else:
        ax.scatter(
            x.values, y.values, 22 if x.size < 500 else 7, style.BLUE, alpha=0.8, linewidths=0
        )
    rows = subject.worst_alarms[: outliers.MAX_NAMED]
    worst = thinning.at(x, rows), thinning.at(y, rows)
    tools: Any = (
        (ax.axvline, ax.set_xscale, ax.set_xlabel),
        (ax.axhline, ax.set_yscale, ax.set_ylabel),
    )
    for name, own, (add_line, set_scale, set_label) in zip(DISTANCES, worst, tools, strict=True):
        limit = limits[name] if limits else 1.0
        add_line(limit, color=style.ALARM, linewidth=1, linestyle="--")
        set_label(DISTANCES[name] + ("" if limits else ", times its limit"))
        if (own > 20 * limit).any() and limit > 0 and x.size <= MAX_POINTS:
            set_scale("symlog", linthresh=10 ** np.ceil(np.log10(limit)))
    ax.autoscale_view()
    ax.set(xlim=(0, None), ylim=(0, None))
    outliers.mark(ax, *worst, outliers.names_of(subject.samples, rows))
    caption = (
        "A sample to the right is extreme, and pulls the model if it trains. One at the top holds "
        "something that the model does not describe. Rings mark those furthest over a limit."
    )
    yield Plot("influence", "Influence", caption, figure)


def control_chart(subject: Subject) -> Iterator[Plot]:
    if "t2" not in subject:
        return
    samples, confidence = subject.samples, subject.header["config"]["limits"]["confidence"]
    limits = subject.common_limits
    relative = limits is None
    columns = {
        f"{title}, times its limit" if relative else title: thinning.extremes(
            subject.over_limit(name) if relative else subject.judged(name), len(samples.dims)
        )[0]
        for name, title in DISTANCES.items()
    }
    caption = (
        "T² is high for an extreme mix of the known components, and Q for something that they "
        f"do not describe. By chance, about {100 * (1 - confidence):.3g}% of ordinary samples "
        "pass each limit."
    )
    if relative:
        caption += (
            " Each sample is divided by its own limit, which depends on the model that judged it "
            "and on the features that it has."
        )
    elif subject.header["kind"] == "model":
        t2, q = (float(subject[f"{name}_limit"].values) for name in DISTANCES)
        if limits != {"t2": t2, "q": q}:
            caption += (
                " The model was fitted to these samples, so they have limits of their own. "
                f"Those for new samples are {t2:.4g} and {q:.4g}."
            )
    if samples.size > thinning.N_BINS:
        caption += " Each short run of samples shows its highest, so no run hides an alarm."
    if samples.size > _MANY_SAMPLES:
        shares = thinning.bin_means(subject.judged("alarm"))
        columns["Samples with an alarm (%)"] = Series(shares.positions, 100 * shares.values)
    if subject.events:
        caption += (
            " The strip marks episodes with their numbers, data alarms, and where a new model "
            "began to judge. Episodes are shaded too, and the shortest is widened to be seen."
        )
    figure, charts = _draw_charts(subject, columns)
    for ax, name in zip(charts, DISTANCES, strict=False):
        limit = limits[name] if limits else 1.0
        _mark_alarms(
            ax, limit, "limit" if relative else f"{100 * confidence:g}% limit, {limit:.4g}"
        )
    for ax in charts:
        ax.set_ylim(bottom=0)
    yield Plot("control_chart", "T² and Q", caption, figure)


def _draw_charts(subject: Subject, columns: dict[str, Series]) -> tuple[Figure, list[Axes]]:
    """A line for each column, and below them a strip of the log's events, if it has any."""
    samples, events, count = subject.samples, subject.events, len(columns)
    heights = [2.2] * count + [1.0] * bool(events)
    figure, axes = style.panels(len(heights), 1, heights)
    marked = event_plots.marked_positions(events).astype(int)
    rows = marked * (samples.size // samples.shape[0])
    *scales, of_marks = sample_axes(samples, [*columns.values(), Series(rows, rows)])
    _draw_lines(axes[:count], [*columns.values()], scales, [*columns])
    if events:
        strip, x = axes[-1], np.asarray(axes[0].convert_xunits(of_marks.values), float)
        strip.xaxis.update_units(of_marks.values)
        of_marks.label(strip.xaxis)
    share_x(axes)
    if events:
        event_plots.mark_events(strip, axes[:count], events, lambda at: x[marked.searchsorted(at)])
    return figure, axes[:count]


def _mark_alarms(ax: Axes, limit: float, label: str) -> None:
    """Add the limit to a control chart, and mark the drawn samples that are over it."""
    x, y = map(np.asarray, ax.lines[0].get_data())
    ax.axhline(limit, color=style.ALARM, linewidth=1, linestyle="--", label=label)
    over = y > limit
    size = 4.5 if over.sum() < 200 else 2.5
    ax.plot(x[over], y[over], "o", color=style.ALARM, markersize=size, label="alarm")
    if (y > 20 * limit).any() and limit > 0:  # a linear scale would flatten all other samples
        ax.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(limit)))
    style.add_legend(ax, loc="lower right", bbox_to_anchor=(1, 0.97), ncols=2, borderpad=0)


def alarm_map(subject: Subject) -> Iterator[Plot]:
    if "t2" not in subject or len(long_dims(subject.samples)) < 2:
        return
    grid = grid_of(subject.samples, most=100)  # so that each cell has a pixel to itself
    figure, axes = map_panels(2, grid.aspect)
    levels = BoundaryNorm([0, 0.5, np.nextafter(1, 2), 2, 5, 20], _ALARM_COLOURS.N, extend="max")
    for ax, (name, title) in zip(axes, DISTANCES.items(), strict=True):
        excess = thinning.block_maxima(subject.over_limit(name), grid.axes, grid.steps)
        mesh = grid.draw(ax, excess, cmap=_ALARM_COLOURS, norm=levels)
        style.add_colourbar(ax, mesh, "times the limit")
        style.set_title(ax, title)
    caption = "Each cell shows the highest of its samples. Orange and red are over the limit."
    yield Plot("alarm_map", "Where the alarms are", caption, figure)

"""Draw panels of values as maps, lines or bars, whichever suits their dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latent_stream.matrix.coordinates import Coordinates
from latent_stream.report import style
from latent_stream.report.axis import Axis, axis_of, tick_labels
from latent_stream.report.maps import Grid, Places, long_dims, map_of
from latent_stream.report.thinning import Series, extremes

MAX_NAMED_BARS = 40
MAX_NUMBERED_BARS = 12
"""More values than these, with text labels or without, are drawn as a line. Chosen by eye."""


@dataclass(frozen=True)
class Panel:
    """What one set of axes shows."""

    title: str
    values: xr.Variable
    """Its dimensions are those of the coordinates that it is drawn over, in the same order."""
    units: str = ""
    errors: xr.Variable | None = None
    """Half the height of an error band. Maps leave it out."""
    baseline: float | None = 0.0
    """The level that values are compared with. Maps about 0 are blue below and red above."""
    hatched: xr.Variable | None = None
    """True where the value is not significant."""
    limit: float | None = None
    """The end of a map's colours on each side of 0. Default: its largest value."""


def draw_fields(coordinates: Coordinates, fields: Sequence[Panel]) -> Figure:
    """A figure with one set of axes for each panel, all over the same coordinates."""
    shape, count = map_of(coordinates), len(fields)
    if shape is None:
        columns = 2 if coordinates.size <= MAX_NUMBERED_BARS else 1
        figure, axes = style.panels(count, columns, 2.5 if count < 3 else 1.9)
        for ax, panel in zip(axes, fields, strict=True):
            _draw_along(ax, coordinates, panel)
        return figure
    figure, axes = map_panels(count, shape.aspect)
    for ax, panel in zip(axes, fields, strict=True):
        _draw_map(ax, shape, panel)
    return figure


def draw_side_by_side(sides: Sequence[tuple[Coordinates, Sequence[Panel]]]) -> Figure:
    """One column for each side, which has coordinates of its own and as many panels as the rest."""
    shapes, count = [map_of(coordinates) for coordinates, _ in sides], len(sides)
    heights = [(style.WIDTH / count - 1.35) * s.aspect + 0.75 if s else 1.9 for s in shapes]
    figure, axes = style.panels(count * len(sides[0][1]), count, min(max(*heights, 1.4), 3.6))
    for column, ((coordinates, panels), shape) in enumerate(zip(sides, shapes, strict=True)):
        for ax, panel in zip(axes[column::count], panels, strict=True):
            if shape is None:
                _draw_along(ax, coordinates, panel)
            else:
                _draw_map(ax, shape, panel)
    return figure


def map_panels(count: int, aspect: float) -> tuple[Figure, list[Axes]]:
    """Axes for `count` maps, with fewer to a row the wider they are. Sizes were chosen by eye."""
    in_pairs = count == 4 or aspect < (0.75 if count == 3 else 0.9)
    columns = min(1 if aspect < 0.3 else 2 if in_pairs else 3, count)
    return style.panels(count, columns, min((style.WIDTH / columns - 1.35) * aspect, 3.6) + 0.75)


def _draw_map(ax: Axes, shape: Grid | Places, panel: Panel) -> None:
    values, place = shape.pick(panel.values)
    if panel.baseline == 0:
        limit = panel.limit or float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0
        drawn = shape.draw(ax, values, cmap="RdBu_r", vmin=-limit, vmax=limit)
    else:
        drawn = shape.draw(ax, values, cmap="viridis")
    if panel.hatched is not None:
        chosen = shape.pick(panel.hatched, by=panel.values)[0]
        shape.hatch(ax, drawn, chosen & np.isfinite(values))
    style.add_colourbar(ax, drawn, panel.units)
    style.set_title(ax, panel.title + (f"\nat {style.plain(place, 30)}" if place else ""))


def _draw_along(ax: Axes, coordinates: Coordinates, panel: Panel) -> None:
    """Draw values over one dimension, as bars if they are few and otherwise as a line."""
    dim = (long_dims(coordinates) or coordinates.dims)[0]
    key = tuple(slice(None) if d == dim else 0 for d in coordinates.dims)
    series = extremes(panel.values[key])[0]
    errors = None if panel.errors is None else panel.errors[key][series.positions].values
    axis = axis_of(coordinates, dim, series.positions)
    hatched = np.zeros(len(series.values), bool)
    if panel.hatched is not None:
        hatched = panel.hatched[key][series.positions].values & np.isfinite(series.values)
    named = (
        dim in coordinates.coords and coordinates.coords[dim].dtype.kind in "OUST" and axis.ticks
    )
    if coordinates.size <= (MAX_NAMED_BARS if named else MAX_NUMBERED_BARS):
        if dim in coordinates.coords:
            axis = Axis(
                series.positions, axis.title, tick_labels(coordinates.coords[dim], coordinates.size)
            )
        lines = {"ecolor": style.INK, "elinewidth": 1}
        ax.bar(axis.values, series.values, 0.7, color=style.BLUE, yerr=errors, error_kw=lines)
        if hatched.any():
            pale: dict[str, Any] = style.HATCH | {"facecolor": "#d5e2ee"}
            ax.bar(axis.values[hatched], series.values[hatched], 0.7, **pale)
    else:
        if hatched.any():
            ax.fill_between(axis.values, series.values, where=hatched, **style.HATCH)
        if len(series.values) == coordinates.size:  # no line runs across a band that was cut out
            at = np.flatnonzero(axis.gaps) + 1
            axis = replace(axis, values=np.insert(axis.values, at, axis.values[at]))
            series = replace(series, values=np.insert(series.values, at, np.nan))
            errors = None if errors is None else np.insert(errors, at, np.nan)
        draw_line(ax, axis, series)
        if errors is not None:
            low, high = series.values - errors, series.values + errors
            ax.fill_between(axis.values, low, high, color=style.BLUE, alpha=0.22, linewidth=0)
    ax.axhline(panel.baseline or 0, color=style.GREY, linewidth=0.7, zorder=0)
    axis.label(ax.xaxis)
    ax.set_ylabel(panel.units)
    style.set_title(ax, panel.title)


def draw_line(ax: Axes, axis: Axis, series: Series) -> None:
    """Draw the series as a line. A value between two gaps would not show, so it gets a dot."""
    known = np.pad(np.isfinite(series.values), 1)
    alone = known[1:-1] & ~known[:-2] & ~known[2:]
    width = 1.2 if len(series.values) < 600 else 0.7
    dots = "." if len(series.values) <= 100 else ""
    ax.plot(axis.values, series.values, color=style.BLUE, linewidth=width, marker=dots, ms=4)
    ax.plot(axis.values[alone], series.values[alone], ".", color=style.BLUE, markersize=3)
    ax.margins(x=0.01)

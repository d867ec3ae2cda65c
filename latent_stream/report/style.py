"""The look of the plots, set on each figure so that Matplotlib's own settings stay untouched."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.text import Text

BLUE, ORANGE, ALARM, INK, GREY, MASK = (
    "#2b6ca3", "#d9822b", "#c9252d", "#26303b", "#7b8591", "#c9cdd2",
)  # fmt: skip
GREEN = "#2f9470"
CLASS_COLOURS = (BLUE, ORANGE, GREEN, "#8b62b5", "#c2609b", "#8a6a4a", "#4fb3d1", "#a3a32b")
HATCH: dict[str, Any] = {"hatch": "//////", "facecolor": "none", "edgecolor": "#59626d", "lw": 0}
"""How a patch marks what is not significant."""
WIDTH = 9.6
"""The width of every figure, in inches."""


@dataclass(frozen=True)
class Plot:
    """A figure, with its key in `figures()` and the title and caption that the page gives it."""

    name: str
    title: str
    caption: str
    figure: Figure

    def __post_init__(self) -> None:
        # Labels come from the user's data, so they must never be run through LaTeX.
        for text in self.figure.findobj(Text):
            text.set_usetex(False)


def plain(label: Any, limit: int = 60) -> str:
    """A label from the user's data as one short line, which Matplotlib will not parse as maths."""
    text = "".join(c if c.isprintable() else " " for c in str(label)[: limit + 1])
    return (text if len(text) <= limit else text[: limit - 1] + "…").replace("$", r"\$")


def units_of(attrs: Mapping[Any, Any]) -> str:
    units = str(attrs.get("units", ""))
    return {"1": "", "degrees_north": "°N", "degrees_east": "°E"}.get(units, plain(units, 24))


def with_units(name: Any, attrs: Mapping[Any, Any]) -> str:
    units = units_of(attrs)
    return plain(name) + (f" ({units})" if units else "")


def panels(count: int, columns: int, height: float | Sequence[float]) -> tuple[Figure, list[Axes]]:
    """`count` axes in rows of `columns`, with a `height` in inches for all rows or for each."""
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    layout = ConstrainedLayoutEngine(h_pad=0.07, w_pad=0.07)
    heights = list(height) if isinstance(height, Sequence) else [height] * rows
    figure = Figure((WIDTH, sum(heights) + 0.3), layout=layout, facecolor="white")
    grid = figure.add_gridspec(rows, columns, height_ratios=heights)
    axes = [figure.add_subplot(grid[i], facecolor="white") for i in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.spines[:].set_color(GREY)
        ax.tick_params(labelsize=8, color=GREY, labelcolor=INK, length=3)
        for label in (ax.xaxis.label, ax.yaxis.label):
            label.set(fontsize=9, color=INK)
        for axis in (ax.xaxis, ax.yaxis):
            axis.get_offset_text().set_fontsize(8)
    return figure, axes


def set_title(ax: Axes, text: str) -> None:
    ax.set_title(text, loc="left", fontsize=9.5, color=INK, fontweight="bold")


def add_legend(ax: Axes, **options: Any) -> None:
    ax.legend(frameon=False, fontsize=8, labelcolor=INK, **options)


def add_colourbar(ax: Axes, drawn: Any, label: str = "", **options: Any) -> None:
    """Add a colour bar that is as high as the axes, whatever their aspect."""
    bar = ax.figure.colorbar(drawn, cax=ax.inset_axes((1.02, 0, 0.025, 1)), **options)
    bar.outline.set_visible(False)
    bar.ax.tick_params(labelsize=8, color=GREY, labelcolor=INK, length=2)
    bar.ax.yaxis.get_offset_text().set_fontsize(8)
    bar.set_label(label, fontsize=8, color=INK)

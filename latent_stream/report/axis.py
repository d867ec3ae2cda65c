"""A dimension of the user's data as an axis of a plot."""

from __future__ import annotations

from dataclasses import dataclass, field

import cftime
import matplotlib.axis
import numpy as np
import xarray as xr
from matplotlib import dates
from matplotlib.ticker import MaxNLocator

from latent_stream.coords.axes import LONGITUDE, is_geographic
from latent_stream.coords.labels import show
from latent_stream.coords.spacing import gaps, is_monotonic
from latent_stream.matrix.coordinates import INPUT_STEP, Coordinates
from latent_stream.report.style import plain, with_units
from latent_stream.report.thinning import evenly_spaced


@dataclass(frozen=True)
class Axis:
    """Where to draw some positions of a dimension, and how to label them."""

    values: np.ndarray
    """The coordinate on the plot of each position."""
    title: str
    ticks: dict[int, str] = field(default_factory=dict)
    """Tick labels by position. Empty for numbers or times on a continuous scale."""
    longest_step: float = np.inf
    """A longer step between two values jumps over positions that were not selected."""
    is_longitude: bool = False

    @property
    def gaps(self) -> np.ndarray:
        """(n − 1,): where nothing may be drawn between a value and the next."""
        if self.ticks or self.values.dtype.kind not in "iuf":
            return np.zeros(len(self.values) - 1, bool)
        return gaps(self.values, self.longest_step)

    def label(self, axis: matplotlib.axis.Axis) -> None:
        axis.set_label_text(self.title)
        if self.ticks:
            crowded = len(self.ticks) * max(map(len, self.ticks.values())) > 50
            slanted = crowded and isinstance(axis, matplotlib.axis.XAxis)
            axis.set_ticks(list(self.ticks), list(self.ticks.values()))
            for text in axis.get_ticklabels() if slanted else ():
                text.set(rotation=35, ha="right", rotation_mode="anchor")
        elif self.values.dtype.kind == "M":
            locator = dates.AutoDateLocator(minticks=3, maxticks=9)
            axis.set_major_locator(locator)
            axis.set_major_formatter(dates.ConciseDateFormatter(locator, show_offset=False))
        elif self.is_longitude and np.nanmax(self.values) > 360:
            axis.set_major_formatter(lambda east, _: f"{(east + 180) % 360 - 180:g}")
        elif self.values.dtype.kind in "iu":
            whole_numbers(axis)


def whole_numbers(axis: matplotlib.axis.Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def geographic(coordinates: Coordinates, kind: str) -> xr.Variable | None:
    """The "latitude" or "longitude" coordinate. One that labels a dimension comes first."""
    coords = coordinates.coords
    found = [name for name, c in coords.items() if c.size > 1 and is_geographic(name, c, kind)]
    found.sort(key=lambda name: name not in coordinates.dims)
    return coords[found[0]] if found else None


def axis_of(
    coordinates: Coordinates,
    dim: str,
    positions: np.ndarray,
    most_ticks: int = 10,
    least_for_scale: int = 2,
) -> Axis:
    """The axis for these positions along `dim`.

    Monotonic numbers or times, if there are `least_for_scale` of them or more, give a continuous
    scale. Other labels are drawn at their positions, with up to `most_ticks` written out.
    """
    coord, stride = coordinates.coords.get(dim), np.diff(positions).max(initial=1)
    if coord is None or coord.dims != (dim,):
        stored = coordinates.positions(dim)
        if stored is not None and is_monotonic(taken := stored[positions].values):
            return Axis(taken, f"{plain(dim)} (position)", longest_step=stride)
        return Axis(positions, f"{plain(dim)} (position)")
    title = with_units(dim, coord.attrs)
    if (scale := _scale(coord, positions)) is not None and coord.size >= least_for_scale:
        is_longitude = is_geographic(dim, coord, LONGITUDE)
        if is_longitude and not is_monotonic(scale):
            scale = np.unwrap(scale.astype(float), period=360)
        if is_monotonic(scale):
            start = f", from {scale.min().astype('M8[D]')}" if scale.dtype.kind == "M" else ""
            longest_step = coord.attrs.get(INPUT_STEP, np.inf) * stride
            return Axis(scale, title + start, {}, longest_step, is_longitude)
    return Axis(positions, title, tick_labels(coord, most_ticks))


def tick_labels(coord: xr.Variable, most: int) -> dict[int, str]:
    at = evenly_spaced(coord.size, most)
    texts = (show(label).removesuffix(" 00:00:00") for label in coord[at].values)
    return {int(i): plain(text, 22) for i, text in zip(at, texts, strict=True)}


def _scale(coord: xr.Variable, positions: np.ndarray) -> np.ndarray | None:
    """The labels as numbers or times, or None if they are neither.

    Matplotlib has no model calendars, so such dates become decimal years. For a span of under four
    years that would be hard to read, and the answer is None.
    """
    if coord.dtype.kind in "fiuM":
        return coord[positions].values
    if not isinstance(coord[:1].values[0], cftime.datetime):
        return None
    times = coord[positions].values
    if abs(times[-1].year - times[0].year) < 4:
        return None
    return xr.DataArray(times).dt.decimal_year.values

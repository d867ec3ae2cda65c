"""How a map lies on the globe: its projection, its coastlines and its lines of latitude."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from latent_stream.coords.sphere import cell_sizes, unit_vectors
from latent_stream.report.style import GREY, INK

# These bounds, in degrees, were chosen by eye.
_SMALLEST_MAP = 1.0
"""A smaller map gets no coastlines, which are true to a few kilometres only."""
_WIDEST_VIEW = 91.0
"""A map that reaches further from its middle, which a hemisphere does not, is drawn flat."""
_MIDDLE = 45.0
"""A map that stays under this latitude is hardly distorted when it is drawn flat."""
_POLAR, _WIDE_SECTOR = 75.0, 90.0
"""A regular grid is projected if it passes this latitude and spans this many longitudes."""


@cache
def coastlines() -> tuple[np.ndarray, np.ndarray]:
    """The latitudes and longitudes of Natural Earth's coastlines, with NaN between two lines.

    They are in the public domain, and tools/make_coastlines.py makes the file.
    """
    with (files(__package__) / "coastlines.npz").open("rb") as file, np.load(file) as stored:
        points, ends = stored["steps"].cumsum(1) / 100, stored["lengths"].cumsum()
    east, north = np.insert(points, ends, np.nan, axis=1)
    return north, east


def draw_flat_coastlines(ax: Axes) -> None:
    """Add coastlines to axes of longitude and latitude, whichever turn of the globe they show."""
    (west, right), (north, east) = sorted(ax.get_xlim()), coastlines()
    if _SMALLEST_MAP < right - west < 720:
        turns = range(math.ceil((west - 180) / 360), math.floor((right + 180) / 360) + 1)
        _add_coast(ax, np.hstack([east + 360 * turn for turn in turns]), np.tile(north, len(turns)))


def _add_coast(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    ax.add_artist(Line2D(x, y, color=INK, linewidth=0.35, snap=False, gid="coastlines", zorder=2.5))


@dataclass(frozen=True)
class Azimuthal:
    """Lambert's azimuthal equal-area projection, which suits a pole or a region of any shape.

    A point at the angle c from the centre lies at the distance 2·sin(c/2), in its true direction.
    """

    north: float
    east: float
    """The centre. Its meridian runs down the map, with north up unless the centre is a pole."""
    limits: tuple[float, float, float, float] = (-2, 2, -2, 2)
    """Left, right, bottom and top."""

    @classmethod
    def fitting(cls, north: np.ndarray, east: np.ndarray, *, is_regular: bool) -> Azimuthal | None:
        """The projection for cells at these degrees, or None if a flat map suits them better."""
        points = unit_vectors(north, east).reshape(-1, 3)
        if not np.isfinite(points).all():
            return None
        meridians = np.unique(np.asarray(east) % 360)
        span = 360 - np.diff(meridians, append=meridians[0] + 360).max()
        highest = np.abs(north).max()
        if highest < _MIDDLE or (is_regular and (highest < _POLAR or span < _WIDE_SECTOR)):
            return None
        if span > 270:  # the cells surround a pole
            view = cls(math.copysign(90, points[:, 2].sum()), 0)
        else:
            x, y, z = points.mean(0)
            view = cls(*np.degrees([math.atan2(z, math.hypot(x, y)), math.atan2(y, x)]))
        reach = math.degrees(math.acos((points @ view.axes[2]).min().clip(-1, 1)))
        return view.framing(north, east) if _SMALLEST_MAP / 2 < reach <= _WIDEST_VIEW else None

    def framing(self, north: np.ndarray, east: np.ndarray) -> Azimuthal:
        """With limits around these places, which are neither very flat nor very tall."""
        x, y = self.project(north, east)
        sides = 1.1 * max(np.ptp(x), np.ptp(y) / 1.3), 1.1 * max(np.ptp(y), 0.4 * np.ptp(x))
        left, right, bottom, top = (
            float(v.min() + v.max() + sign * side) / 2
            for v, side in zip((x, y), sides, strict=True)
            for sign in (-1, 1)
        )
        return Azimuthal(self.north, self.east, (left, right, bottom, top))

    @property
    def axes(self) -> np.ndarray:
        """The unit vectors (3, 3) to the map's right, to its top, and to its centre."""
        return unit_vectors([0, self.north + 90, self.north], [self.east + 90, *[self.east] * 2])

    @property
    def aspect(self) -> float:
        left, right, bottom, top = self.limits
        return (top - bottom) / (right - left)

    def project(self, north: ArrayLike, east: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """x and y on the map. They are NaN around the point opposite the centre."""
        x, y, cosine = np.moveaxis(unit_vectors(north, east) @ self.axes.T, -1, 0)
        stretch = np.sqrt(2 / np.where(cosine > -0.95, 1 + cosine, np.nan))
        return x * stretch, y * stretch

    def decorate(self, ax: Axes) -> None:
        """Frame the map, and add its coastlines and its labelled parallels and meridians."""
        ax.set(xlim=self.limits[:2], ylim=self.limits[2:], xticks=[], yticks=[])
        ax.set_box_aspect(self.aspect)
        ax.spines[:].set_visible(True)
        _add_coast(ax, *self.project(*coastlines()))
        # Meridians run towards the nearer pole, and parallels from the far side eastwards.
        along = np.linspace(-90, 90, 1801) * math.copysign(1, self.north)
        around = self.east + np.linspace(-180, 180, 3601)
        latitudes = along[self._shows(*self.project(along, self.east))]
        middle = 0.8 * latitudes[0] + 0.2 * latitudes[-1]
        longitudes = around[self._shows(*self.project(middle, around))]
        for north in _round_degrees(latitudes, 4):
            if abs(north) < 90:
                text = f"{abs(north):g}°{'N' * (north > 0)}{'S' * (north < 0)}"
                self._add_line(ax, north, around, text, is_parallel=True)
        step = 60.0 if self.is_polar else float(np.diff(_round_degrees(longitudes, 5))[0])
        for east in np.arange(math.ceil(-180 / step), math.ceil(180 / step)) * step:
            if abs((east - self.east + 180) % 360 - 180) <= 20 * step:
                text = f"{abs(east):g}°{'E' * int(east > 0)}{'W' * int(-180 < east < 0)}"
                self._add_line(ax, along, east, text, is_parallel=False)

    @property
    def is_polar(self) -> bool:
        return abs(self.north) == 90

    def _shows(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        left, right, bottom, top = self.limits
        return (left <= x) & (x <= right) & (bottom <= y) & (y <= top)

    def _add_line(
        self, ax: Axes, north: ArrayLike, east: ArrayLike, text: str, *, is_parallel: bool
    ) -> None:
        """A parallel or a meridian. It is labelled where it meets the left or the lower edge.

        Around a pole, meridians are labelled at every edge, and parallels inside the map.
        """
        x, y = self.project(north, east)
        if not (shown := np.flatnonzero(self._shows(x, y))).size:
            return
        ax.add_artist(Line2D(x, y, color=GREY, linewidth=0.4, linestyle=":", zorder=2.4))
        left, right, bottom, top = self.limits
        if is_parallel and self.is_polar:
            at, edge = len(x) // 12, "top"
        else:
            at = shown[0] if is_parallel or self.is_polar else shown[y[shown].argmin()]
            gaps = {"left": x[at] - left, "right": right - x[at]}
            gaps |= {"bottom": y[at] - bottom, "top": top - y[at]}
            edge = min(gaps, key=gaps.__getitem__)
            is_at_edge = gaps[edge] < 0.05 * (right - left)
            if not (self.is_polar or (is_at_edge and edge == ("bottom", "left")[is_parallel])):
                return
        is_beside = edge in ("left", "right")
        offset, ha, va = ((-2, 0), "right", "center") if is_beside else ((0, -3), "center", "top")
        look: dict[str, Any] = {"fontsize": 6.5, "color": INK, "ha": ha, "va": va, "zorder": 3}
        ax.annotate(text, (x[at], y[at]), offset, textcoords="offset points", **look)


def _round_degrees(degrees: np.ndarray, most: int) -> list[float]:
    """About `most` round values over the range of `degrees`."""
    locator = MaxNLocator(most, steps=[1, 2, 3, 5, 6, 10])
    return list(map(float, locator.tick_values(degrees.min(), degrees.max())))


def nearest_cells(north: np.ndarray, east: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A regular raster over cells at any places: its latitudes (k,), its longitudes (l,), and for
    each pixel (k, l) the flat position of the nearest cell, or −1 outside the cells."""
    from scipy.spatial import KDTree

    points = unit_vectors(north, east)
    known = np.flatnonzero(np.isfinite(points).all(-1))
    rows = np.linspace(np.nanmin(north), np.nanmax(north), 200)
    columns = np.linspace(np.nanmin(east), np.nanmax(east), 400)
    tree = KDTree(points.reshape(-1, 3)[known])
    distances, nearest = tree.query(unit_vectors(rows[:, None], columns))
    reach = 0.65 * np.hypot(*cell_sizes(points)).ravel()[known]  # over half of a cell's diagonal
    return rows, columns, np.where(distances <= reach[nearest], known[nearest], -1)

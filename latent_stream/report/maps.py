"""Values over two or more dimensions, or at scattered places, as a map or an image."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from latent_stream.coords.spacing import cell_edges, unbroken
from latent_stream.matrix.coordinates import INPUT_LENGTH, INPUT_STEP, Coordinates
from latent_stream.report.axis import Axis, axis_of, geographic
from latent_stream.report.style import MASK
from latent_stream.report.thinning import evenly_spaced

# These bounds are rules of thumb, which trade detail for the time and size of a report.
MAX_CELLS = 300
"""The most cells along one side of a map."""
MAX_SLICES = 24
"""The most slices that are read to choose one, for data with more than two dimensions."""
MAX_PLACES = 5000
"""The most points on a map of scattered places."""


@dataclass(frozen=True)
class Grid:
    """The two dimensions that a map or an image shows, thinned to fit a panel."""

    coordinates: Coordinates
    dims: tuple[str, str]
    """The vertical dimension, then the horizontal one."""
    steps: tuple[int, int]
    """The stride along each of `dims`."""
    y: Axis
    x: Axis
    downward: bool
    """Whether the vertical axis increases downwards, as depth and the rows of an image do."""
    aspect: float
    """Height over width."""

    @property
    def axes(self) -> list[int]:
        return [self.coordinates.dims.index(dim) for dim in self.dims]

    def pick(self, variable: xr.Variable) -> tuple[np.ndarray, str]:
        """The 2-D values to draw, and their labels along any further dimensions.

        With further dimensions, the slice with the largest sum of squares is chosen.
        """
        rest = {d: n for d, n in self.coordinates.sizes.items() if d not in self.dims}
        others = Coordinates(rest, self.coordinates.coords)
        strides = {d: slice(None, None, s) for d, s in zip(self.dims, self.steps, strict=True)}

        def read(position: int) -> tuple[np.ndarray, int]:
            index = zip(rest, map(int, np.unravel_index(position, others.shape)), strict=True)
            key = strides | dict(index)
            values = variable[tuple(key[dim] for dim in self.coordinates.dims)].values
            return (values if self.axes[0] < self.axes[1] else values.T), position

        slices = map(read, evenly_spaced(others.size, MAX_SLICES))
        values, position = max(slices, key=lambda found: np.nansum(found[0] ** 2))
        return values, others.describe(position) if others.size > 1 else ""

    def draw(self, ax: Axes, values: np.ndarray, **colours: Any) -> Any:
        x, y, shading = self.x.values, self.y.values, "nearest"
        if x.ndim == 1 and "M" not in (x.dtype.kind, y.dtype.kind):
            y, values = _cells(self.y, values, 0)
            x, values = _cells(self.x, values, 1)
            shading = "flat"
        with warnings.catch_warnings():
            # Curvilinear coordinates are not monotonic, yet edges midway between them are right.
            warnings.filterwarnings("ignore", "The input coordinates to pcolormesh")
            mesh = ax.pcolormesh(x, y, values, shading=shading, rasterized=True, **colours)  # type: ignore[arg-type]
        ax.set_facecolor(MASK if self.x.values.ndim == 1 else "#e4e6e9")
        _label_map(ax, self)
        ax.yaxis.set_inverted(self.downward)
        return mesh


def _cells(axis: Axis, values: np.ndarray, along: int) -> tuple[np.ndarray, np.ndarray]:
    """The edges of an axis's cells in rising order, and the values with a blank in each gap."""
    order = np.argsort(axis.values)
    axis = replace(axis, values=axis.values[order])
    ends, after = cell_edges(axis.values, axis.longest_step), np.flatnonzero(axis.gaps) + 1
    edges = np.insert(np.r_[ends[0, 0], ends[:, 1]], after + 1, ends[after, 0])
    return edges, np.insert(values.take(order, along).astype(float), after, np.nan, along)


@dataclass(frozen=True)
class Places:
    """Stations or mesh cells: one dimension, with a latitude and a longitude along it."""

    positions: np.ndarray
    y: Axis
    x: Axis
    aspect: float

    def pick(self, variable: xr.Variable) -> tuple[np.ndarray, str]:
        key = tuple(self.positions if n > 1 else 0 for n in variable.shape)
        return variable[key].values, ""

    def draw(self, ax: Axes, values: np.ndarray, **colours: Any) -> Any:
        size = np.clip(20_000 / len(values), 6, 60)
        ax.set_facecolor("#e4e6e9")
        _label_map(ax, self)
        return ax.scatter(self.x.values, self.y.values, size, values, linewidths=0, **colours)


def _label_map(ax: Axes, shape: Grid | Places) -> None:
    shape.x.label(ax.xaxis)
    shape.y.label(ax.yaxis)
    ax.set_box_aspect(shape.aspect)


def long_dims(coordinates: Coordinates) -> list[str]:
    """The dimensions that have more than one position."""
    return [dim for dim, size in coordinates.sizes.items() if size > 1]


def map_of(coordinates: Coordinates) -> Grid | Places | None:
    """How to draw values over these coordinates as a map. None if a line or bars suit them."""
    dims = long_dims(coordinates)
    if len(dims) > 1:
        return grid_of(coordinates)
    latitude, longitude = geographic(coordinates, "latitude"), geographic(coordinates, "longitude")
    if latitude is None or longitude is None or not latitude.ndim == longitude.ndim == 1:
        return None
    at = evenly_spaced(coordinates.size, MAX_PLACES)
    y, x = _degrees(latitude[at].values, unbroken(longitude[at].values))
    return Places(at, y, x, _geographic_aspect(y.values, x.values))


def grid_of(coordinates: Coordinates, most: int = MAX_CELLS) -> Grid:
    """Choose the two dimensions of a map, and thin them to at most `most` cells each."""
    latitude, longitude = geographic(coordinates, "latitude"), geographic(coordinates, "longitude")
    up, across = dims = _map_dims(coordinates, latitude, longitude)
    steps = math.ceil(coordinates.sizes[up] / most), math.ceil(coordinates.sizes[across] / most)
    # Without a geographic grid, a few numbers are more likely categories than a scale.
    least = 2 if latitude is not None and longitude is not None else 7
    y, x = (
        axis_of(coordinates, dim, evenly_spaced(coordinates.sizes[dim], most), 16, least)
        for dim in dims
    )
    coord = coordinates.coords.get(up)
    downward = coord is None or bool(y.ticks) or _points_down(coord)
    aspect = float(np.clip(coordinates.sizes[up] / coordinates.sizes[across], 0.4, 1.2))
    if latitude is not None and longitude is not None:
        if (latitude.dims, longitude.dims) == ((up,), (across,)) and not (y.ticks or x.ticks):
            x = replace(x, values=unbroken(x.values))
            aspect = _geographic_aspect(y.values, x.values)
        elif set(latitude.dims) == set(longitude.dims) == set(dims):  # a curvilinear grid
            north, east = (
                c.transpose(*dims)[:: steps[0], :: steps[1]].values for c in (latitude, longitude)
            )
            downward = bool(np.nansum(north[0] - north[-1]) > 0)
            # A seam disappears when each row's longitudes are counted on from its first.
            turns = (unbroken(east), east, _unwrapped(east))
            whole = next((e for e in turns if _is_smooth(e) and _is_smooth(north)), None)
            if whole is not None and not any(_has_holes(coordinates, dim) for dim in dims):
                y, x = _degrees(north, whole)
                downward, aspect = False, _geographic_aspect(north, whole)
    return Grid(coordinates, dims, steps, y, x, downward, aspect)


def _map_dims(
    coordinates: Coordinates, latitude: xr.Variable | None, longitude: xr.Variable | None
) -> tuple[str, str]:
    """Latitude and longitude, or else y and x, or else the two longest dimensions."""
    dims = long_dims(coordinates)
    if latitude is not None and longitude is not None:
        spanned = [d for d in dict.fromkeys((*latitude.dims, *longitude.dims)) if d in dims]
        if len(spanned) == 2:
            dims = [str(dim) for dim in spanned]
            return ("y", "x") if dims == ["x", "y"] else (dims[0], dims[1])
    if {"x", "y"} <= set(dims):
        return "y", "x"
    longest = sorted(dims, key=coordinates.sizes.__getitem__)[-2:]
    up, across = (dim for dim in dims if dim in longest)
    return up, across


def _points_down(coord: xr.Variable) -> bool:
    pressure = str(coord.attrs.get("units")) in ("Pa", "hPa", "mbar", "millibars", "dbar")
    return pressure or str(coord.attrs.get("positive")).lower() == "down"


def _unwrapped(east: np.ndarray) -> np.ndarray:
    rows = np.unwrap(east.astype(float), period=360, axis=1)
    rows += (np.unwrap(rows[:, 0], period=360) - rows[:, 0])[:, None]
    return rows if np.ptp(rows) < 380 else east


def _has_holes(coordinates: Coordinates, dim: str) -> bool:
    """Whether rows or columns were left out inside a grid, so that cells would stretch over them.

    A jump from the grid's last column to its first is no hole.
    """
    stored, axis = coordinates.positions(dim), coordinates.axis(dim)
    if stored is not None:
        return bool((np.diff(stored.values) % stored.attrs[INPUT_LENGTH] > 1).any())
    if axis is None or INPUT_STEP not in axis.attrs:
        return False
    return bool((np.diff(axis.values.astype(float)) > axis.attrs[INPUT_STEP]).any())


def _is_smooth(degrees: np.ndarray) -> bool:
    """Whether 2-D coordinates have no gap and no seam, which would smear cells over the map."""
    return all((np.abs(np.diff(degrees, axis=axis)) < 90).all() for axis in (0, 1))


def _degrees(north: np.ndarray, east: np.ndarray) -> tuple[Axis, Axis]:
    return Axis(north, "latitude (°N)"), Axis(east, "longitude (°E)", is_longitude=True)


def _geographic_aspect(north: np.ndarray, east: np.ndarray) -> float:
    """Height over width for true scale at the middle latitude, clipped to stay readable."""
    (south, top), (west, right) = ((np.nanmin(v), np.nanmax(v)) for v in (north, east))
    width = float(right - west) * math.cos(math.radians((south + top) / 2))
    return float(np.clip((top - south) / width, 0.14, 1.3)) if width > 0 else 1.0

"""Values over two or more dimensions, or at scattered places, as a map or an image."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.patches import PathPatch
from matplotlib.path import Path

from latent_stream.coords.spacing import cell_edges, unbroken
from latent_stream.matrix.coordinates import INPUT_LENGTH, INPUT_STEP, Coordinates
from latent_stream.report.axis import Axis, axis_of, geographic
from latent_stream.report.globe import Azimuthal, draw_flat_coastlines, nearest_cells
from latent_stream.report.style import HATCH, INK, MASK
from latent_stream.report.thinning import evenly_spaced

# These bounds are rules of thumb, which trade detail for the time and size of a report.
MAX_CELLS = 300
"""The most cells along one side of a map."""
MAX_SLICES = 24
"""The most slices that are read to choose one, for data with more than two dimensions."""
MAX_PLACES = 5000
"""The most points on a map of scattered places."""
_CORNERS = np.array([[[0, 0, 1, 1]], [[0, 1, 1, 0]]])
"""The steps along the rows and the columns of a mesh that go round a cell."""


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
    is_map: bool = False
    """Whether `y` and `x` are latitude and longitude."""
    view: Azimuthal | None = None
    """The projection. Without one, `y` and `x` are drawn as they are."""
    is_torn: bool = False
    """Whether 2-D coordinates have seams or gaps, so that the cells are drawn through a raster."""

    @property
    def axes(self) -> list[int]:
        return [self.coordinates.dims.index(dim) for dim in self.dims]

    def pick(self, variable: xr.Variable, by: xr.Variable | None = None) -> tuple[np.ndarray, str]:
        """The 2-D values to draw, and their labels along any further dimensions.

        With further dimensions, the slice is chosen in which the variable, or else the one `by`,
        has the largest sum of squares.
        """
        rest = {d: n for d, n in self.coordinates.sizes.items() if d not in self.dims}
        others = Coordinates(rest, self.coordinates.coords)
        strides = {d: slice(None, None, s) for d, s in zip(self.dims, self.steps, strict=True)}

        def read(source: xr.Variable, position: int) -> np.ndarray:
            index = zip(rest, map(int, np.unravel_index(position, others.shape)), strict=True)
            key = strides | dict(index)
            values = source[tuple(key[dim] for dim in self.coordinates.dims)].values
            return values if self.axes[0] < self.axes[1] else values.T

        position, judged = 0, variable if by is None else by
        if others.size > 1:
            slices = evenly_spaced(others.size, MAX_SLICES).tolist()
            position = max(slices, key=lambda at: np.nansum(read(judged, at) ** 2))
        return read(variable, position), others.describe(position) if others.size > 1 else ""

    def draw(self, ax: Axes, values: np.ndarray, **colours: Any) -> Any:
        x, y, values, shading = self._mesh(values)
        with warnings.catch_warnings():
            # Curvilinear coordinates are not monotonic, yet edges midway between them are right.
            warnings.filterwarnings("ignore", "The input coordinates to pcolormesh")
            mesh = ax.pcolormesh(x, y, values, shading=shading, rasterized=True, **colours)
        if self.view:
            mesh.set_cmap(mesh.get_cmap().with_extremes(bad=MASK))
        else:
            ax.set_facecolor(MASK if self.x.values.ndim == 1 else "#e4e6e9")
            ax.yaxis.set_inverted(self.downward)
        _label_map(ax, self)
        return mesh

    def hatch(self, ax: Axes, drawn: Any, chosen: np.ndarray) -> None:
        """Hatch the `chosen` cells of what `draw` has `drawn`, in white where they are dark."""
        chosen = self._mesh(chosen.astype(float))[2] == 1
        is_dark = drawn.to_rgba(drawn.get_array())[..., :3].mean(-1) < 0.45
        for own, colour in ((chosen & ~is_dark, HATCH["edgecolor"]), (chosen & is_dark, "white")):
            if own.any():
                rows, columns = np.argwhere(own).T[..., None] + _CORNERS
                outline = Path.make_compound_path_from_polys(drawn.get_coordinates()[rows, columns])
                cells = PathPatch(outline, gid="hatching", **HATCH | {"edgecolor": colour})
                cells.set_hatch_linewidth(0.45)
                ax.add_artist(cells)

    def _mesh(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
        """The x, y, values and shading for `pcolormesh`."""
        x, y, shading = self.x.values, self.y.values, "nearest"
        if self.is_torn:
            y, x, nearest = self._raster
            values = np.append(values, np.nan)[nearest]
        elif x.ndim == 1 and "M" not in (x.dtype.kind, y.dtype.kind):
            y, values = _cells(self.y, values, 0)
            x, values = _cells(self.x, values, 1)
            shading = "flat"
        if self.view:
            x, y = self.view.project(y.clip(-90, 90)[:, None] if y.ndim == 1 else y, x)
        return x, y, values, shading

    @cached_property
    def _raster(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return nearest_cells(self.y.values, self.x.values)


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
    view: Azimuthal | None = None
    is_map = True

    def pick(self, variable: xr.Variable, by: xr.Variable | None = None) -> tuple[np.ndarray, str]:
        key = tuple(self.positions if n > 1 else 0 for n in variable.shape)
        return variable[key].values, ""

    def draw(self, ax: Axes, values: np.ndarray, **colours: Any) -> Any:
        size = np.clip(20_000 / len(values), 6, 60)
        ax.set_facecolor("#e4e6e9")
        x, y = self.x.values, self.y.values
        x, y = self.view.project(y, x) if self.view else (x, y)
        points = ax.scatter(x, y, size, values, linewidths=0, zorder=2.6, **colours)
        _label_map(ax, self)
        return points

    def hatch(self, ax: Axes, drawn: Any, chosen: np.ndarray) -> None:
        """Cross out the `chosen` ones of the points that `draw` has `drawn`."""
        x, y = drawn.get_offsets()[chosen].T
        ax.scatter(
            x, y, drawn.get_sizes(), INK, marker="x", linewidths=0.45, zorder=2.7, gid="hatching"
        )


def _label_map(ax: Axes, shape: Grid | Places) -> None:
    if shape.view:
        shape.view.decorate(ax)
        return
    shape.x.label(ax.xaxis)
    shape.y.label(ax.yaxis)
    ax.set_box_aspect(shape.aspect)
    if shape.is_map:
        draw_flat_coastlines(ax)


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
    view = Azimuthal.fitting(y.values, x.values, is_regular=True)
    return Places(at, y, x, view.aspect if view else _geographic_aspect(y.values, x.values), view)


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
    grid = Grid(coordinates, dims, steps, y, x, downward, aspect)
    if latitude is None or longitude is None:
        return grid
    if (latitude.dims, longitude.dims) == ((up,), (across,)) and not (y.ticks or x.ticks):
        return _regular(grid)
    if set(latitude.dims) == set(longitude.dims) == set(dims):
        north, east = (
            c.transpose(*dims)[:: steps[0], :: steps[1]].values for c in (latitude, longitude)
        )
        return _curvilinear(grid, north, east)
    return grid


def _regular(grid: Grid) -> Grid:
    """The grid of latitudes and longitudes as a map, which is projected if it is polar."""
    north, east = grid.y.values, unbroken(grid.x.values)
    if view := Azimuthal.fitting(north[:, None], east, is_regular=True):
        view = view.framing(
            cell_edges(north).clip(-90, 90).reshape(-1, 1), cell_edges(east).ravel()
        )
    aspect = view.aspect if view else _geographic_aspect(north, east)
    return replace(grid, x=replace(grid.x, values=east), aspect=aspect, view=view, is_map=True)


def _curvilinear(grid: Grid, north: np.ndarray, east: np.ndarray) -> Grid:
    """The grid with these 2-D coordinates as a map: projected if it is a region or a polar cap."""
    is_known = np.isfinite(north + east)
    if is_known.sum() < 4:
        return grid
    has_holes = any(_has_holes(grid.coordinates, dim) for dim in grid.dims)
    view = None if has_holes else Azimuthal.fitting(north, east, is_regular=False)
    east = unbroken(east)
    is_torn = not view and (has_holes or not (_is_smooth(north) and _is_smooth(east)))
    y, x = _degrees(north, east)
    aspect = view.aspect if view else _geographic_aspect(north, east)
    return replace(
        grid, y=y, x=x, downward=False, aspect=aspect, view=view, is_map=True, is_torn=is_torn
    )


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

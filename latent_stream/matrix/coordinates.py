"""The labels of a matrix's rows or columns, and the way back to labelled N-D arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.coords.labels import is_time, show
from latent_stream.coords.periods import period_name
from latent_stream.coords.spans import Positions, Spans, in_spans

INPUT_LENGTH, KEPT_CELLS, INPUT_STEP = "input_length", "kept_cells", "input_step"
"""The attributes by which a result remembers its selection. The first marks the positions that
were taken from a dimension without labels, and the second a mask. The third is the longest step of
an axis before labels were left out of it."""
ENDS = "bnds"
"""The dimension of the two ends of a cell."""


def is_derived(coord: xr.Variable) -> bool:
    """Whether a coordinate records a selection, and so did not come with the input."""
    return INPUT_LENGTH in coord.attrs or KEPT_CELLS in coord.attrs


def bounds_name(coord: str) -> str:
    return f"{coord}_{ENDS}"


@dataclass(frozen=True)
class Coordinates:
    """Dimensions that are flattened in C order, with the coordinates over them."""

    sizes: dict[str, int]
    coords: dict[str, xr.Variable]
    attrs: dict[str, Any] = field(default_factory=dict)
    """The attributes of the variable that these dimensions belong to, such as its units."""
    bounds: dict[str, xr.Variable] = field(default_factory=dict)
    """By coordinate, the two ends of each of its cells. They are only passed on to results."""

    @property
    def with_bounds(self) -> dict[str, xr.Variable]:
        """The coordinates, and beside them their bounds as CF has them."""
        coords = dict(self.coords)
        for name in self.bounds.keys() & coords.keys():
            coords[name] = coords[name].copy(deep=False)
            coords[name].attrs = coords[name].attrs | {"bounds": bounds_name(name)}
            coords[bounds_name(name)] = self.bounds[name]
        return coords

    @property
    def dims(self) -> tuple[str, ...]:
        return tuple(self.sizes)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sizes.values())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def time_dim(self) -> str:
        """The dimension along which samples follow one another: one with dates, or the first."""
        dated = (dim for dim in self.dims if (axis := self.axis(dim)) is not None and is_time(axis))
        return next(dated, self.dims[0])

    def axis(self, dim: str) -> xr.Variable | None:
        """A dimension's labels, if it has any. They are not read yet."""
        coord = self.coords.get(dim)
        return coord if coord is not None and coord.dims == (dim,) else None

    def labels(self, dim: str) -> np.ndarray | None:
        """A dimension's labels in memory, if it has any."""
        return None if (axis := self.axis(dim)) is None else axis.values

    def positions(self, dim: str) -> xr.Variable | None:
        """Where in the input each position lay, for a narrowed dimension that has no labels."""
        own = (c for c in self.coords.values() if c.dims == (dim,) and INPUT_LENGTH in c.attrs)
        return next(own, None)

    def input_length(self, dim: str) -> int:
        """The length that a dimension without labels had before it was narrowed."""
        positions = self.positions(dim)
        return self.sizes[dim] if positions is None else positions.attrs[INPUT_LENGTH]

    def period(self, name: str) -> xr.Variable:
        """The dates that tell each sample's period: the coordinate's own, unless bounds differ."""
        stamps, dates = self.coords[name], self.coords.get(period_name(name))
        if dates is None or dates.shape != stamps.shape or not is_time(dates):
            return stamps
        return dates.fillna(stamps) if dates.dtype.kind == "M" else dates

    def taking(self, dim: str, positions: Positions) -> Coordinates:
        """The labels at these positions along a dimension."""

        def taken(variable: xr.Variable) -> xr.Variable:
            if isinstance(positions, Spans):
                return in_spans(variable, dim, positions)
            return variable.isel({dim: positions}, missing_dims="ignore")

        coords, bounds = (
            {name: taken(variable) for name, variable in own.items()}
            for own in (self.coords, self.bounds)
        )
        return Coordinates(self.sizes | {dim: len(positions)}, coords, self.attrs, bounds)

    def has_axes_of(self, other: Coordinates) -> bool:
        """Whether both have the same dimensions, with the same labels."""
        pairs: Iterator[Any] = ((self.labels(dim), other.labels(dim)) for dim in self.dims)
        return self.sizes == other.sizes and all(itertools.starmap(np.array_equal, pairs))

    def describe(self, index: int) -> str:
        """A flat position in the user's labels, such as "lat=50.0, lon=2.5"."""
        places = zip(self.dims, np.unravel_index(index, self.shape or (1,)), strict=False)
        return ", ".join(
            f"{dim}={show(self.coords[dim][int(i)].values) if dim in self.coords else i}"
            for dim, i in places
        )

    def flatten(self, variable: xr.Variable) -> np.ndarray:
        """A variable over some of these dimensions, repeated along the rest, as one vector."""
        return variable.set_dims(self.sizes).values.reshape(-1)


@dataclass(frozen=True)
class Columns:
    """The labels of X's or Y's columns: each variable's features, side by side."""

    by_variable: dict[str, Coordinates]

    @property
    def size(self) -> int:
        return sum(coordinates.size for coordinates in self.by_variable.values())

    @property
    def spans(self) -> dict[str, slice]:
        """The columns of each variable."""
        sizes = (coordinates.size for coordinates in self.by_variable.values())
        ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return dict(zip(self.by_variable, itertools.starmap(slice, ends), strict=True))

    def describe(self, index: int) -> str:
        """A column in the user's labels, such as "sst[lat=50.0, lon=2.5]"."""
        name, span = next((n, s) for n, s in self.spans.items() if index < s.stop)
        place = self.by_variable[name].describe(index - span.start)
        return f"{name}[{place}]" if place else name

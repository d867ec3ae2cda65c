"""Variables of one source, narrowed by `select` and lined up with other labels."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.config.data import Match, Nearest
from latent_stream.coords import labels
from latent_stream.coords.axes import LATITUDE, LONGITUDE, axis_in, is_geographic, kind_of
from latent_stream.coords.georeference import is_grid_mapping, placed_at, reference_of
from latent_stream.coords.headroom import reserve
from latent_stream.coords.matching import pair_axes, pair_nearest
from latent_stream.coords.periods import period_name
from latent_stream.coords.segments import SEGMENT, Values
from latent_stream.coords.selecting import select_labels
from latent_stream.coords.spans import Positions
from latent_stream.errors import InputError
from latent_stream.io.decoding import decode_bounds
from latent_stream.io.periods import refuse_holes
from latent_stream.io.source import Source, plain_attrs
from latent_stream.matrix.coordinates import (
    ENDS,
    INPUT_LENGTH,
    INPUT_STEP,
    KEPT_CELLS,
    Coordinates,
    is_derived,
)
from latent_stream.matrix.field import Field, Indexer, taken


class NoOverlapError(InputError):
    """Two sides that are paired by label have none in common."""


@dataclass(frozen=True)
class Selected:
    """A source with a selection along some of its dimensions, as `isel` would make it."""

    source: Source
    indexers: dict[str, Indexer | int]
    """The selected positions. An integer drops its dimension."""
    absent_is_missing: bool = False
    """Whether a chunk without a file reads as missing values, whatever the fill value."""
    masks: dict[str, tuple[xr.Variable, ...]] = dataclasses.field(default_factory=dict)
    """For each variable, conditions over several stored dimensions. A cell must meet them all."""
    cut: frozenset[str] = frozenset()
    """The dimensions that were narrowed by anything but `select` on their own labels."""

    @classmethod
    def of(cls, source: Source, select: Mapping[str, Any], absent_chunks: str = "auto") -> Selected:
        """Find the positions of the labels in a `select` whose keys are dimensions."""
        whole = cls(source, {}, absent_chunks == "missing")
        indexers = {}
        for dim, choice in select.items():
            if not whole.is_dimension(dim):
                raise whole.unknown_dimension(dim, "select")
            own = whole.stored_labels(dim)
            is_circle = dim in source.variables and is_geographic(dim, own, LONGITUDE)
            found = own if own.size > SEGMENT else own.values
            indexers[dim] = select_labels(found, choice, f"select.{dim}", is_circle=is_circle)
        return replace(whole, indexers=indexers)

    def is_dimension(self, key: str) -> bool:
        return any(key in variable.dims for variable in self.source.variables.values())

    def unknown_dimension(self, key: str, setting: str) -> InputError:
        known = {str(d) for v in self.source.variables.values() for d in v.dims}
        return InputError(
            f"{setting} names '{key}', which is not a dimension of {self.source.name}, nor a "
            f"variable over the data's dimensions. It has: {', '.join(sorted(known))}."
        )

    def stored_size(self, dim: str) -> int:
        name = next(name for name, v in self.source.variables.items() if dim in v.dims)
        return len(replace(self, indexers={}).positions(name)[dim])

    def stored_labels(self, key: str) -> xr.Variable:
        """What `select` looks at: all of a coordinate, or the positions of a bare dimension."""
        if self.is_dimension(key) and axis_in(self.source.variables, key) is None:
            reserve(8 * (size := self.stored_size(key)))
            return xr.Variable(key, np.arange(size), {"standard_name": "position"})
        return replace(self, indexers={}).period(key)

    def choose(self, names: Sequence[str] | None, key: str, taken: Collection[Any]) -> list[str]:
        """The variables that the setting `key` names, or else the only one not `taken`."""
        if names is None:
            names = candidates(self.source, taken)
            if len(names) != 1:
                raise InputError(
                    f"{self.source.name} has {len(names)} data variables that could be {key[0]} "
                    f"({', '.join(names) or 'none'}). Name those to use in {key}."
                )
        if len(set(names)) < len(names):
            raise InputError(f"{key} names a variable twice. List each once.")
        for name in names:
            self.source.require(name, key)
        return list(names)

    def sizes(self, name: str) -> dict[str, int]:
        """The dimensions that the selection leaves to a variable."""
        indexers = self.positions(name)
        return {d: len(p) for d, p in indexers.items() if not isinstance(self.indexers.get(d), int)}

    def positions(self, name: str) -> dict[str, Indexer]:
        """The selected positions along each of a variable's stored dimensions."""
        dims = map(str, self.source.variables[name].dims)
        shape = self.source.stored(name, self.absent_is_missing)[0].shape
        indexers = {
            dim: self.indexers.get(dim, range(n)) for dim, n in zip(dims, shape, strict=True)
        }
        return {d: range(p, p + 1) if isinstance(p, int) else p for d, p in indexers.items()}

    def taken(self, variable: xr.Variable) -> xr.Variable:
        """The selected part of a variable over stored positions. A lazy variable stays lazy."""
        index = {
            dim: slice(indexer.start, indexer.stop) if isinstance(indexer, range) else indexer
            for dim, indexer in self.indexers.items()
            if dim in variable.dims
        }
        return variable.isel(index) if index else variable.copy(deep=False)

    def taking(self, dim: str, positions: Positions) -> Selected:
        """The selection narrowed to these of its positions along a dimension."""
        own = self.indexers.get(dim, range(self.stored_size(dim)))
        assert not isinstance(own, int)
        indexers = self.indexers | {dim: labels.as_range(taken(own, positions))}
        return replace(self, indexers=indexers, cut=self.cut | {dim})

    def values(self, name: str) -> xr.Variable:
        """A variable's selected values, decoded."""
        variable = self.taken(self.source.decoded(name))
        variable.attrs, variable.encoding = plain_attrs(variable.attrs), {}
        if variable.size > SEGMENT:
            variable.encoding = {"preferred_chunks": self.chunks(name)}
        return variable

    def period(self, name: str) -> xr.Variable:
        """As `values`, but a time stamp that its bounds contradict gives way to their middle."""
        dates = self.source.periods(name)
        if dates is None and period_name(name) in self.source.coordinates:  # as a result has it
            return self.values(period_name(name))
        return self.values(name) if dates is None else self.taken(dates)

    def cells(self, name: str) -> list[xr.Variable]:
        """A variable's masks over its selected cells, with those that share a dimension joined."""
        joined: list[xr.Variable] = []
        for mask in map(self.taken, self.masks.get(name, ())):
            apart = [other for other in joined if not set(other.dims) & set(mask.dims)]
            sharing = (other for other in joined if set(other.dims) & set(mask.dims))
            joined = [*apart, reduce(operator.and_, sharing, mask)]
        return joined

    def chunks(self, name: str) -> dict[str, int]:
        """The longest side of a stored chunk, along each dimension that has chunks."""
        array = self.source.stored(name, self.absent_is_missing)[0]
        sides = zip(self.source.variables[name].dims, array.edges, strict=True)
        return {str(dim): int(np.diff(e).max(initial=1)) for dim, e in sides if e is not None}

    def axis(self, dim: str) -> Values | None:
        """A dimension's selected labels, if it has any. Long ones are not read yet."""
        if dim not in self.source.variables or self.source.variables[dim].dims != (dim,):
            return None
        variable = self.values(dim)
        return variable if variable.size > SEGMENT else variable.values

    def labels(self, dim: str) -> np.ndarray | None:
        return None if (axis := self.axis(dim)) is None else np.asarray(axis)

    def own_coordinates(self, name: str) -> list[str]:
        """The coordinates on a variable's dimensions.

        On a staggered grid, the variable's `coordinates` attribute says which latitude and
        longitude are its own.
        """
        variables, variable = self.source.variables, self.source.variables[name]
        listed = str((variable.encoding | variable.attrs).get("coordinates")).split()
        found = [c for c in self.source.coordinates if set(variables[c].dims) <= set(variable.dims)]
        numeric = (c for c in found if variables[c].dtype.kind in "iuf" and c not in variable.dims)
        kinds = {coord: kind_of(coord, variables[coord]) for coord in numeric}
        claimed = {kinds.get(coord) for coord in listed} & {LATITUDE, LONGITUDE}
        found = [coord for coord in found if coord in listed or kinds.get(coord) not in claimed]
        return [coord for coord in found if not is_derived(variables[coord])]

    def geographic(self, name: str, kind: str) -> list[str]:
        """A variable's latitudes, or its longitudes. One that labels a dimension stands alone."""
        variables = self.source.variables
        found = [c for c in self.own_coordinates(name) if is_geographic(c, variables[c], kind)]
        found = [coord for coord in found if variables[coord].ndim]
        return [coord for coord in found if coord in variables[name].dims] or found

    def coordinates(self, name: str, dims: Sequence[str], *, scalars: bool = False) -> Coordinates:
        """The given dimensions of a variable, with every coordinate that lies on them.

        `scalars` adds the coordinates that have no dimension left, such as a selected level.
        """
        sizes = self.sizes(name)
        coords = {}
        for coord in self.own_coordinates(name):
            own = set(map(str, self.source.variables[coord].dims))
            kept = {dim for dim in own if not isinstance(self.indexers.get(dim), int)}
            if kept <= set(dims) and (kept or scalars):
                coords[coord] = self.values(coord)
                if kept and self.source.periods(coord) is not None:
                    coords[period_name(coord)] = self.period(coord)
        for dim in (dim for dim in dims if axis_in(coords, dim) is None):
            if dim in self.cut or isinstance(self.indexers.get(dim), np.ndarray):
                at = coords[f"{dim}_position"] = self.taken(self.stored_labels(dim))
                at.attrs = {
                    "long_name": "position in the input",
                    INPUT_LENGTH: self.stored_size(dim),
                }
        coords = {key: coord for key, coord in coords.items() if not is_grid_mapping(coord)}
        attrs = plain_attrs(self.source.variables[name].attrs)
        if reference := reference_of(name, self.source.variables):
            # The reference goes with the map's cells, which are the samples of an image.
            mapping, sides = reference
            attrs["grid_mapping"] = mapping
            if (any if scalars else all)(side in dims for side in sides):
                scalar = xr.Variable((), 0, plain_attrs(self.source.variables[mapping].attrs))
                coords[mapping] = placed_at(scalar, coords, sides)
        axes = [dim for dim in dims if axis_in(coords, dim) is not None and ENDS not in sizes]
        bounds = {dim: ends for dim in axes if (ends := self._bounds(dim)) is not None}
        return Coordinates({dim: sizes[dim] for dim in dims}, coords, attrs, bounds)

    def _bounds(self, dim: str) -> xr.Variable | None:
        """The ends of a dimension's selected cells, if it has any and is short enough to hold."""
        if dim not in self.source.variables or (key := self.source.bounds(dim)) is None:
            return None
        ends = self.taken(decode_bounds(self.source.decoded(key), self.source.variables[dim]))
        if ends.ndim != 2 or ends.size > 2 * SEGMENT:
            return None
        return xr.Variable((dim, ENDS), ends.transpose(dim, ...).values)

    def features(self, name: str, dims: Sequence[str], *, scalars: bool = False) -> Coordinates:
        """As `coordinates`, with what `apply` and the maps must know of the selection."""
        axes = self.coordinates(name, dims, scalars=scalars)
        for dim in dims:
            axis, indexer = axes.axis(dim), self.indexers.get(dim)
            if isinstance(indexer, np.ndarray) and axis is not None and axis.dtype.kind in "iuf":
                steps = np.abs(np.diff(self.source.decoded(dim).values.astype(np.float64)))
                beside = steps[np.clip([indexer - 1, indexer], 0, len(steps) - 1)]
                axis.attrs[INPUT_STEP] = float(np.nan_to_num(beside).max())
        masks = [mask for mask in self.cells(name) if set(mask.dims) & set(dims)]
        if not masks:
            return axes
        mask = reduce(operator.and_, masks)
        if not set(mask.dims) <= set(dims):
            raise InputError(
                f"A selection or mask of '{name}' lies over both samples and features "
                f"({', '.join(map(str, mask.dims))}), so it could not hold for new samples. "
                "Make those cells NaN in the data."
            )
        mask.attrs = {"long_name": "cells that were selected", KEPT_CELLS: int(mask.values.sum())}
        return replace(axes, coords=axes.coords | {mask_name(name): mask})

    def field(
        self, name: str, samples: dict[str, int], feature_dims: Sequence[str] | None = None
    ) -> Field:
        """A variable as a matrix. By default all its other dimensions are features."""
        array, packing = self.source.stored(name, self.absent_is_missing)
        if array.dtype.kind not in "biuf":
            kind = "text" if array.dtype.kind in "STU" else array.dtype
            raise InputError(
                f"'{name}' holds {kind} values, not real numbers. "
                "Choose a numeric variable; class labels go with model.method = plsda."
            )
        if len(self.positions(name)) < len(array.shape):
            raise InputError(f"'{name}' has two dimensions of one name. Rename one of them.")
        if 0 in array.shape:
            raise InputError(f"'{name}' is empty: its shape is {array.shape}.")
        if not self.absent_is_missing:
            refuse_holes(self.source, name, self.positions(name))
        if feature_dims is None:
            feature_dims = [dim for dim in self.sizes(name) if dim not in samples]
        field = Field(name, array, packing, self.positions(name), samples, tuple(feature_dims))
        return field.masked(*self.cells(name))

    def paired(
        self,
        name: str,
        coordinates: Coordinates,
        what: str,
        match: Match = "exact",
        by: str | None = None,
        has_value: np.ndarray | None = None,
    ) -> Selected:
        """The selection reordered so that a variable's labels follow those of `coordinates`.

        A label that the variable lacks gets the position −1. A dimension without labels on both
        sides is paired by position. `what` names the two sides in errors. Dates pair by their
        stamps if `match` is "exact", and otherwise by their periods, which "period" compares whole.
        `by` names a coordinate that stands in for the variable's own labels. `has_value` is that
        of `pair_nearest`.
        """
        indexers, own = dict(self.indexers), self.positions(name)
        for dim in (dim for dim in self.sizes(name) if dim in coordinates.sizes):
            wanted = coordinates.axis(dim)
            if wanted is None or not (by or axis_in(self.source.variables, dim) is not None):
                indexers[dim] = self._by_position(dim, own[dim], coordinates, what)
                continue
            offered = self.values(by or dim)
            rule: Match = "exact"
            if match not in ("exact", "stamp") and labels.is_time(wanted):
                wanted, offered = coordinates.period(dim), self.period(dim)
                rule = "exact" if match == "period" else match
            sides = f"{what} along '{dim}'"
            found = (
                pair_nearest(wanted, offered, sides, rule, has_value)
                if isinstance(rule, Nearest)
                else pair_axes(dim, wanted, offered, sides, rule)
            )
            if isinstance(found, np.ndarray):
                if found.max() < 0:
                    raise NoOverlapError(_no_overlap(what, dim, wanted, offered, rule))
                indexers[dim] = labels.as_range(taken(own[dim], found))
        return replace(self, indexers=indexers)

    def _by_position(self, dim: str, own: Indexer, other: Coordinates, what: str) -> Indexer:
        """The positions that the other side kept of an input of this length, or else one's own."""
        length, wanted = other.sizes[dim], other.positions(dim)
        if len(own) != length and wanted is not None and other.input_length(dim) == len(own):
            return labels.as_range(taken(own, wanted.values))
        if len(own) != length:
            raise InputError(
                f"Cannot pair {what} along '{dim}': it has no labels on both sides, and "
                f"the lengths differ ({length} and {len(own)})."
            )
        return own


def candidates(source: Source, taken: Collection[Any]) -> list[str]:
    """The data variables that are not `taken`, nor the errors or flags of one of those left."""
    names = [name for name in source.data_variables if name not in taken]
    lists = (source.variables[name].attrs.get("ancillary_variables", "") for name in names)
    ancillary = {word for own in lists for word in str(own).split()}
    return [name for name in names if name not in ancillary] or names


def mask_name(variable: str) -> str:
    """The coordinate in which a result keeps the mask over a variable's features."""
    return f"{variable}_selected"


def _no_overlap(what: str, dim: str, wanted: Values, offered: Values, rule: Match) -> str:
    spans = [f"{labels.show(v[0])} to {labels.show(v[-1])}" for v in (wanted, offered)]
    hint = " If the stamps differ within an hour, a day, a month or a year, set y.match."
    if isinstance(rule, Nearest):
        hint = f" None is within {rule.nearest} of another. Check the time zones, and y.match."
    return (
        f"Cannot pair {what}: no label of '{dim}' is on both sides ({spans[0]}, and {spans[1]})."
        + (hint if labels.is_time(wanted) else "")
    )

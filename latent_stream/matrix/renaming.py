"""A source whose dimensions go by the names that another side has for the same axes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import xarray as xr

from latent_stream.coords.axes import LATITUDE, axis_in, kind_of
from latent_stream.io.arrays import Stored
from latent_stream.io.packing import Packing
from latent_stream.io.source import Source, unindexed_dataset
from latent_stream.matrix.coordinates import Coordinates


class Renamed(Source):
    """Another source with some dimensions renamed, each with the variable that labels it."""

    def __init__(self, source: Source, dims: Mapping[str, str]) -> None:
        self.inner, self.dims = source, dict(dims)
        names = {name: name for name in source.variables}
        for old, new in dims.items():
            other = source.variables.get(new)
            if other is not None and other.dims == (old,):
                continue  # a coordinate that has the new name already, and so gives the labels
            if other is not None:
                names[new] = f"{new}_"
            if old in names:
                names[old] = new
        self.old_names = {new: old for old, new in names.items()}
        variables = {names[n]: self.with_new_dims(v) for n, v in source.variables.items()}
        super().__init__(source.name, unindexed_dataset(variables, source.dataset.attrs))
        self.coordinates = [names[name] for name in source.coordinates]
        self.published = source.published

    def with_new_dims(self, variable: xr.Variable) -> xr.Variable:
        variable = variable.to_base_variable().copy(deep=False)
        variable.dims = tuple(self.dims.get(str(dim), dim) for dim in variable.dims)
        return variable

    def _stored(self, name: str, absent_is_missing: bool) -> tuple[Stored, Packing]:
        return self.inner.stored(self.old_names[name], absent_is_missing)

    def _decoded(self, name: str) -> xr.Variable:
        return self.with_new_dims(self.inner.decoded(self.old_names[name]))


class _Counted(Renamed):
    """Another source whose times in some units stay the numbers that it stores."""

    def __init__(self, source: Source, units: set[str]) -> None:
        super().__init__(source, {})
        self.units = units

    def _decoded(self, name: str) -> xr.Variable:
        variable = self.variables[name]
        if str(variable.attrs.get("units")) not in self.units:
            return super()._decoded(name)
        counts = Packing.of_variable(variable).decode(variable.values)
        return xr.Variable(variable.dims, counts, variable.attrs)


def with_counts_of(samples: Coordinates, source: Source) -> Source:
    """The source with its times as numbers, where a model has those of these samples as numbers.

    Its trend is then per unit of those numbers, and its logs are labelled by them.
    """
    units = {str(c.attrs["time_units"]) for c in samples.coords.values() if "time_units" in c.attrs}
    return _Counted(source, units) if units else source


def origin(source: Source) -> Source:
    """The source as it was opened."""
    return origin(source.inner) if isinstance(source, Renamed) else source


def renamed_like(source: Source, names: Sequence[str], *sides: Coordinates) -> Source:
    """The source with the dimensions of the variables `names` called as `sides` call them.

    A dimension is renamed if it is the only one of the kind that a side lacks, as `latitude` is
    for `lat`. The two dimensions of a curvilinear grid go by their lengths, or else by their
    order. Whether the axes really are the same is left to their labels.
    """
    taken = {str(dim) for variable in source.variables.values() for dim in variable.dims}
    wanted = {dim: side.axis(dim) for side in sides for dim in side.dims}
    spare = {str(d) for name in names for d in source.variables[name].dims} - set(wanted)
    dims = {}
    for dim in (dim for dim in wanted if dim not in taken):
        kind = kind_of(dim, wanted[dim])
        alike = [own for own in spare if kind_of(own, axis_in(source.variables, own)) == kind]
        if len(alike) == 1 and alike[0] not in dims:
            dims[alike[0]] = dim
    if set(wanted) - taken - set(dims.values()):
        own = _grid_dims({name: source.variables[name] for name in source.coordinates})
        other = _grid_dims({name: coord for side in sides for name, coord in side.coords.items()})
        if len(own) == len(other) and set(own) <= spare - set(dims) and not set(other) & taken:
            lengths = {dim: side.input_length(dim) for side in sides for dim in side.dims}
            sizes = [source.dataset.sizes[dim] for dim in own]
            is_transposed = sizes != sizes[::-1] == [lengths.get(dim) for dim in other]
            dims |= dict(zip(own[::-1] if is_transposed else own, other, strict=True))
    return Renamed(source, dims) if dims else source


def _grid_dims(coords: Mapping[str, xr.Variable]) -> tuple[str, ...]:
    """The dimensions of the first latitude that does not label a dimension itself."""
    for name, coord in coords.items():
        if coord.dtype.kind == "f" and name not in coord.dims and kind_of(name, coord) == LATITUDE:
            return tuple(map(str, coord.dims))
    return ()

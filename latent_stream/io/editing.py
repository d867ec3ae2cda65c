"""Sources made from others, with variables renamed or with a dimension added. Nothing is read."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.io.arrays import MemoryArray, Stored, lazy_variable
from latent_stream.io.mosaic import Rearranged
from latent_stream.io.packing import DEFAULT_FILLS
from latent_stream.io.source import Source, unindexed_dataset
from latent_stream.storage.state import digest

Piece = tuple[xr.Variable, Stored]
"""A variable, for its dimensions and attributes, and the array that holds its numbers."""

_REFERENCES = ("coordinates", "bounds", "climatology", "grid_mapping", "cell_measures")
"""The CF attributes that name other variables."""


def source_of(name: str, pieces: Mapping[str, Piece], attrs: Mapping[Any, Any]) -> Source:
    variables = {key: _variable(like.dims, like, array) for key, (like, array) in pieces.items()}
    arrays = {key: array for key, (_, array) in pieces.items()}
    return Source(name, unindexed_dataset(variables, attrs), arrays)


def _variable(dims: Any, like: xr.Variable, array: Stored) -> xr.Variable:
    variable = lazy_variable(dims, array, like.attrs)
    variable.encoding = {DEFAULT_FILLS: like.encoding.get(DEFAULT_FILLS, [])}
    return variable


def _pieces(source: Source) -> dict[str, Piece]:
    return {name: (own, source.stored(name, False)[0]) for name, own in source.variables.items()}


def with_pieces(source: Source, pieces: Mapping[str, Piece]) -> Source:
    return source_of(source.name, _pieces(source) | dict(pieces), source.dataset.attrs)


def with_label(source: Source, name: str, label: str | int) -> Source:
    """The source with one more scalar coordinate."""
    values = np.array(label, object if isinstance(label, str) else None)
    pieces = _pieces(source) | {name: (xr.Variable((), values), _Label(values))}
    attrs = source.dataset.attrs
    listed = f"{attrs.get('coordinates', '')} {name}".strip()
    return source_of(source.name, pieces, attrs | {"coordinates": listed})


class _Label(MemoryArray):
    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str:
        return digest(self.values)


def renamed(source: Source, names: Mapping[str, str]) -> Source:
    """The source with these variables and dimensions renamed, also where attributes name them."""
    if all(old == new for old, new in names.items()):
        return source

    def referring(attrs: dict[Any, Any]) -> dict[Any, Any]:
        words = {key: str(attrs[key]).split() for key in _REFERENCES if key in attrs}
        return attrs | {key: " ".join(names.get(w, w) for w in own) for key, own in words.items()}

    pieces = {}
    for name, (like, array) in _pieces(source).items():
        variable = _variable([names.get(str(dim), dim) for dim in like.dims], like, array)
        variable.attrs = referring(like.attrs)
        pieces[names.get(name, name)] = variable, array
    return source_of(source.name, pieces, referring(source.dataset.attrs))


def expanded(source: Source, dim: str, names: Collection[str], after: str | None = None) -> Source:
    """The source with a dimension of length 1 in these variables and their bounds.

    It comes first, or second in a variable that starts with the dimension `after`.
    """
    pieces = _pieces(source)
    bounds = [str(pieces[name][0].attrs.get("bounds")) for name in names if name in pieces]
    for name in {*names, *bounds} & pieces.keys():
        like, array = pieces[name]
        dims, axes = list(like.dims), list[int | None](range(like.ndim))
        position = int(dims[:1] == [after])
        dims.insert(position, dim)
        axes.insert(position, None)
        array = Rearranged(array, axes)
        pieces[name] = _variable(dims, like, array), array
    return source_of(source.name, pieces, source.dataset.attrs)

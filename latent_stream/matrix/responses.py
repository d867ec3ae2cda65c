"""Y's variables, lined up with X's samples."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from latent_stream.coords import labels
from latent_stream.coords.headroom import reserve
from latent_stream.coords.segments import distinct, mapped, numbered
from latent_stream.errors import InputError
from latent_stream.io.arrays import Indicators
from latent_stream.io.packing import Packing
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.field import Field, Indexer
from latent_stream.matrix.selection import Selected

MAX_CLASSES = 1000
CLASS = "class"
"""The dimension along which a variable of classes becomes one 0/1 column for each."""


@dataclass(frozen=True)
class Responses:
    """Y's part of a data matrix, with the labels of its columns."""

    fields: tuple[Field, ...]
    columns: Columns
    records: dict[str, Indexer]
    """For each sample dimension that all of Y has, the position in Y for each position in X."""
    n_unpaired: int = 0
    """Samples of Y that have no partner in X."""


def line_up(
    y: Selected, x: Selected, names: Sequence[str], samples: Coordinates, match: str
) -> Selected:
    """Y's selection, reordered to follow X's samples.

    Within one store the samples correspond by position. Otherwise they are paired by label.
    """
    if match != "exact" and not any(labels.is_time(c) for c in samples.coords.values()):
        raise InputError(f"y.match = {match} needs dates as sample labels. Use exact.")
    for name in names:
        if not set(y.sizes(name)) & set(samples.dims):
            raise InputError(
                f"'{name}' ({', '.join(y.sizes(name))}) has none of the sample dimensions of x "
                f"({', '.join(samples.dims)}). Rename its dimension, or set x.sample_dims."
            )
    if y.source is x.source and not set(y.indexers) & set(samples.dims):
        shared = {d: p for d, p in x.indexers.items() if d in samples.dims}
        return replace(y, indexers=shared | y.indexers)
    widest = max(names, key=lambda name: len(set(y.sizes(name)) & set(samples.dims)))
    return y.paired(widest, samples, "x and y", match)


def numeric_responses(y: Selected, names: Sequence[str], samples: Coordinates) -> Responses:
    """The variables as they are. `y` is already lined up with the samples."""
    fields = tuple(y.field(name, samples.sizes) for name in names)
    columns = Columns({f.name: y.coordinates(f.name, f.feature_dims) for f in fields})
    return Responses(fields, columns, _records(y, names, samples))


def _records(y: Selected, names: Sequence[str], samples: Coordinates) -> dict[str, Indexer]:
    shared = [dim for dim in samples.dims if all(dim in y.sizes(name) for name in names)]
    positions = {dim: y.indexers.get(dim, range(samples.sizes[dim])) for dim in shared}
    return {dim: own for dim, own in positions.items() if not isinstance(own, int)}


def class_responses(
    y: Selected, names: Sequence[str], samples: Coordinates, classes: np.ndarray | None = None
) -> Responses:
    """One 0/1 column for each class. NaN and empty text mean that a sample has no class.

    `classes` are those of a fitted model. Without them, they are those of the selected samples.
    """
    name = names[0]
    if len(names) > 1 or not set(y.sizes(name)) <= set(samples.dims):
        raise InputError("plsda takes one variable in y.variables, with one class per sample.")
    whole = replace(y, indexers={d: p for d, p in y.indexers.items() if isinstance(p, int)})
    variable = whole.values(name)
    codes, found = _class_codes(variable, name)
    if classes is not None:
        found = found if found.size else classes[:0]  # no sample has a class yet
        known = np.asarray(labels.pair(found, classes, "the classes with the model's"))
        if (known < 0).any():
            unknown = labels.show(found[known.argmin()])
            raise InputError(f"'{name}' has the class {unknown}, which the model does not know.")
        codes, found = _renumbered(codes, known), classes
    dims = tuple(map(str, variable.dims))
    codes = _selected_codes(codes, [y.indexers.get(dim) for dim in dims])
    if classes is None:
        used = np.setdiff1d(distinct(codes), -1)
        if len(used) < 2:
            raise InputError(f"plsda needs at least two classes, and '{name}' has {len(used)}.")
        if len(used) < len(found):
            codes = _renumbered(codes, np.searchsorted(used, np.arange(len(found))))
            found = found[used]
    array = Indicators(codes, len(found))
    indexers: dict[str, Indexer] = dict(zip((*dims, CLASS), map(range, array.shape), strict=True))
    coordinates = Coordinates({CLASS: len(found)}, {CLASS: xr.Variable(CLASS, found)})
    field = Field(name, array, Packing(), indexers, samples.sizes, (CLASS,))
    return Responses((field,), Columns({name: coordinates}), _records(y, names, samples))


def _selected_codes(codes: np.ndarray, indexers: Sequence[Indexer | int | None]) -> np.ndarray:
    """The class numbers at the selected positions of each axis. A position of −1 gives −1."""
    for axis, indexer in enumerate(indexers):
        if isinstance(indexer, range):
            codes = codes[(slice(None),) * axis + (slice(indexer.start, indexer.stop),)]
        elif isinstance(indexer, np.ndarray):
            reserve(2 * codes.nbytes)
            codes = np.insert(codes, codes.shape[axis], -1, axis).take(indexer, axis)
    return codes


def _renumbered(codes: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """`numbers[codes]`, in which −1 stays −1."""
    return mapped(np.append(numbers, -1).astype(np.int16).take, codes)


def _class_codes(variable: xr.Variable, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Each value's class number, or −1 if it has no class, and the sorted classes."""
    found = values = distinct(variable, MAX_CLASSES + 1)
    if found.dtype.kind in "OU":
        found = values = found[found != ""]
    if found.dtype.kind == "O":
        found = np.array(found.tolist())
    fractional = found.dtype.kind == "f" and (np.isinf(found) | (found != np.round(found))).any()
    if fractional or len(found) > MAX_CLASSES:
        raise InputError(
            f"'{name}' has {len(found):,} or more different values that do not look like classes: "
            f"plsda takes up to {MAX_CLASSES:,} integers or names. "
            "Use pls for a continuous response."
        )
    return numbered(variable, values), found.astype(int) if found.dtype.kind == "f" else found

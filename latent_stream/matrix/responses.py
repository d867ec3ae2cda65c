"""Y's variables, lined up with X's samples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.config.data import Match, Nearest
from latent_stream.coords import labels
from latent_stream.coords.axes import SAMPLE_ID, axis_in
from latent_stream.coords.headroom import reserve
from latent_stream.coords.segments import distinct, loaded, mapped, numbered
from latent_stream.errors import InputError
from latent_stream.io.arrays import Indicators
from latent_stream.io.packing import Packing
from latent_stream.matrix.alignment import check_same_projection
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.field import Field, Indexer
from latent_stream.matrix.renaming import Renamed, origin, renamed_like
from latent_stream.matrix.selection import NoOverlapError, Selected

_TABLE_CELLS = 2**21
"""A rule of thumb for the largest table of lab values: 20 responses every hour for 12 years."""
_TABLE_TIME_UNITS = "nanoseconds since 1970-01-01"
"""The units of times that were read from a table."""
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
    y: Selected,
    x: Selected,
    names: Sequence[str],
    samples: Coordinates,
    match: Match,
    but: str | None = None,
) -> Selected:
    """Y's selection, reordered to follow X's samples.

    Within one store, or along equal labels, the samples correspond by position. Otherwise they are
    paired by label. The dimension `but` is left as it is.
    """
    is_exact = match in ("exact", "stamp")
    if not is_exact and not any(labels.is_time(c) for c in samples.coords.values()):
        shown = "nearest" if isinstance(match, Nearest) else match
        raise InputError(f"y.match = {shown} needs dates as sample labels. Use exact.")
    y = with_sample_dims(y, names, samples)
    for name in names:
        if not set(y.sizes(name)) & set(samples.dims):
            raise InputError(
                f"'{name}' ({', '.join(y.sizes(name))}) has none of the sample dimensions of x "
                f"({', '.join(samples.dims)}). Rename its dimension, or set x.sample_dims."
            )
        check_same_projection(y, name, samples, "x")
    if match == "hour" or isinstance(match, Nearest):
        _check_same_zone(x, y, samples.time_dim)
    is_one_store = origin(y.source) is origin(x.source)
    for dim in samples.dims:
        owners = [name for name in names if dim in y.sizes(name)]
        if not owners or dim == but:
            continue
        if is_exact and not is_one_store and (ids := _ids_to_pair(y, samples, dim)):
            along = Coordinates({dim: samples.sizes[dim]}, {dim: samples.coords[ids[0]]})
            y = y.paired(owners[0], along, "x and y", by=ids[1])
            continue
        rule = _time_rule(y, x, dim) if match == "exact" else match
        if (is_one_store and (is_exact or dim not in y.indexers)) or (
            is_exact and rule != "period" and _has_labels_of(y, x, dim, samples.sizes[dim])
        ):
            y = _following(y, x, dim)
            continue
        along = Coordinates({dim: samples.sizes[dim]}, samples.coords)
        y = paired_along(y, owners, along, "x and y", "stamp" if rule == "unclear" else rule)
        if rule == "unclear":
            raise InputError(
                f"Cannot pair x and y along '{dim}': the time bounds of one put its values in "
                "other periods than its stamps do, and the other has no bounds. Set y.match to "
                '"day", "month" or "year" to pair the periods, or to "stamp" to pair the stamps.'
            )
    return y


def _check_same_zone(x: Selected, y: Selected, dim: str) -> None:
    """Refuse a table with UTC times beside one with local times, which would pair wrongly.

    Other formats hold UTC by convention.
    """
    names = {}
    for source in (x.source, y.source):
        axis = axis_in(source.variables, dim)
        if axis is not None and axis.attrs.get("units") == _TABLE_TIME_UNITS:
            names["time_zone" in axis.attrs] = source.name
    if len(names) > 1:
        raise InputError(
            f"The times of {names[True]} have a time zone, and those of {names[False]} have none, "
            "so they could be hours apart. Write both with UTC offsets, or convert the second "
            "with `import --timezone`."
        )


def paired_along(
    y: Selected, names: Sequence[str], along: Coordinates, what: str, match: Match
) -> Selected:
    """Y reordered to follow the labels of one dimension, which the variables `names` have."""
    has_value = rows_with_values(y, names, along.dims[0]) if isinstance(match, Nearest) else None
    return y.paired(names[0], along, what, match, has_value=has_value)


def small_table(y: Selected, names: Sequence[str], dim: str) -> list[np.ndarray] | None:
    """Each variable with a row for each position of `dim`, or None if Y is too large to hold."""
    if (n_cells := sum(math.prod(y.sizes(name).values()) for name in names)) > _TABLE_CELLS:
        return None
    reserve(n_cells * labels.POSITION_BYTES)
    variables = (y.values(name).transpose(dim, ...) for name in names)
    return [loaded(variable).reshape(len(variable), -1) for variable in variables]


def rows_with_values(y: Selected, names: Sequence[str], dim: str) -> np.ndarray | None:
    """Which positions of `dim` have any value, or None if Y is too large to look."""
    if (table := small_table(y, names, dim)) is None:
        return None
    return np.any([(pd.notna(values) & (values != "")).any(1) for values in table], axis=0)


def with_sample_dims(y: Selected, names: Sequence[str], samples: Coordinates) -> Selected:
    """Y with X's names for the sample dimensions, such as `time` for `valid_time`."""
    source = renamed_like(y.source, names, samples)
    if source is y.source:
        return y
    assert isinstance(source, Renamed)
    return replace(
        y,
        source=source,
        indexers={source.dims.get(dim, dim): own for dim, own in y.indexers.items()},
        masks={name: tuple(map(source.with_new_dims, own)) for name, own in y.masks.items()},
        cut=frozenset(source.dims.get(dim, dim) for dim in y.cut),
    )


def _ids_to_pair(y: Selected, samples: Coordinates, dim: str) -> tuple[str, str] | None:
    """X's and Y's coordinates of sample ids, where a side has no labels along a dimension.

    A table that was imported with no index has such ids. Pairing by position would ignore them.
    """
    own = {name: y.source.variables[name] for name in y.source.coordinates}
    found = []
    for coords in (samples.coords, own):
        names = [n for n in (dim, *filter(SAMPLE_ID.fullmatch, coords)) if n in coords]
        found += [name for name in names if coords[name].dims == (dim,)][:1]
    if len(found) < 2 or found == [dim, dim]:
        return None
    kinds = {ids.dtype.kind for ids in (samples.coords[found[0]], y.source.decoded(found[1]))}
    return (found[0], found[1]) if kinds <= set("OU") or kinds <= set("iuf") else None


def _time_rule(y: Selected, x: Selected, dim: str) -> str:
    """What an exact match compares along a dimension: "stamp", "period", or "unclear"."""
    sources = [s for s in (x.source, y.source) if axis_in(s.variables, dim) is not None]
    if len(sources) < 2 or all(source.periods(dim) is None for source in sources):
        return "stamp"
    return "period" if all(source.bounds(dim) for source in sources) else "unclear"


def _has_labels_of(y: Selected, x: Selected, dim: str, length: int) -> bool:
    """Whether the two stores have the same labels along a dimension, of which X uses `length`.

    Without labels, stores of one length do, unless `select` has made their lengths agree anyway.
    """
    if any(axis_in(side.source.variables, dim) is None for side in (x, y)):
        size = y.stored_size(dim)
        own_length = len(y.indexers.get(dim, range(size)))  # type: ignore[arg-type]
        is_cut = dim in x.cut | y.cut or own_length != length
        return is_cut and dim in x.indexers | y.indexers and size == x.stored_size(dim)
    own, other = (replace(side, indexers={}).values(dim) for side in (y, x))
    is_same_unit = own.attrs.get("units") == other.attrs.get("units")
    return is_same_unit and len(x.values(dim)) == length and labels.are_same(own, other)


def _following(y: Selected, x: Selected, dim: str) -> Selected:
    """Y at X's positions along a dimension. Those that Y's own selection leaves out are missing."""
    wanted, own = x.indexers.get(dim, range(y.stored_size(dim))), y.indexers.get(dim)
    assert not isinstance(wanted, int)
    assert not isinstance(own, int)
    found = wanted
    if own is not None:
        reserve(max(len(wanted), len(own)) * labels.POSITION_BYTES)
        found = labels.as_range(np.where(np.isin(wanted, own), wanted, -1))
    if isinstance(found, np.ndarray) and found.max() < 0:
        raise NoOverlapError(f"The selections of x and y have nothing of '{dim}' in common.")
    return replace(y, indexers=y.indexers | {dim: found})


def numeric_responses(y: Selected, names: Sequence[str], samples: Coordinates) -> Responses:
    """The variables as they are. `y` is already lined up with the samples."""
    fields = tuple(y.field(name, samples.sizes) for name in names)
    columns = Columns({f.name: y.features(f.name, f.feature_dims) for f in fields})
    return Responses(fields, columns, _records(y, names, samples))


def _records(y: Selected, names: Sequence[str], samples: Coordinates) -> dict[str, Indexer]:
    shared = [dim for dim in samples.dims if all(dim in y.sizes(name) for name in names)]
    positions = {dim: y.indexers.get(dim, range(samples.sizes[dim])) for dim in shared}
    return {dim: own for dim, own in positions.items() if not isinstance(own, int)}


def class_responses(
    y: Selected,
    names: Sequence[str],
    samples: Coordinates,
    classes: np.ndarray | None = None,
    masks: Sequence[xr.Variable] = (),
) -> Responses:
    """One 0/1 column for each class. NaN and empty text mean that a sample has no class.

    `classes` are those of a fitted model. Without them, they are those of the selected samples.
    The samples at which one of X's `masks` is false have no class.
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
    for mask in (m for m in (*y.cells(name), *masks) if set(m.dims) <= set(dims)):
        codes = np.where(mask.set_dims(dims).values, codes, codes.dtype.type(-1))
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

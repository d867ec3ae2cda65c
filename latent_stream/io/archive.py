"""Files or stores combined by their coordinates into one Source. Both `fit` and `import` read this.

`dimensions.py` finds the dimensions that the files are joined along. This module gives each file
its place along those, and makes a `Mosaic` of each variable.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pandas as pd

from latent_stream.coords.axes import axis_in
from latent_stream.errors import InputError
from latent_stream.io.dimensions import (
    along,
    main_variables,
    sample_dim,
    stacked,
    with_labels,
    with_own_grids,
)
from latent_stream.io.editing import Piece, source_of, with_pieces
from latent_stream.io.joining import (
    CheckedOnRead,
    as_strings,
    check_alike,
    check_equal,
    difference,
    identity,
    in_one_coding,
    inherit_time_units,
    is_text,
)
from latent_stream.io.mosaic import Mosaic
from latent_stream.io.periods import Spans, describe_cells, in_order, spans_of
from latent_stream.io.source import Source

Starts = dict[Source, int]
"""The position at which each file begins along one dimension."""

_MOST_CELLS_PER_FILE = 100
"""Files that fill less than a hundredth of the array that their labels span do not belong together.
The figure is a rule of thumb, which bounds the memory that finding the holes takes."""


def combine(name: str, files: Sequence[Source], sample_dims: Sequence[str] | None) -> Source:
    """The global attributes are those of the first file."""
    places: dict[str, Starts] = {}
    for file in files:
        inherit_time_units(file)
    if len(files) > 1:
        files, places = _arranged(files, sample_dims or ())
    elif sample_dims and not set(sample_dims) & set(files[0].dataset.dims):
        dim = sample_dim(files, sample_dims)  # a file of one time may hold it as a scalar
        files = along(files, dim) if dim else files
    sizes = {
        dim: max(start + file.dataset.sizes[dim] for file, start in starts.items())
        for dim, starts in places.items()
    }
    holders = defaultdict(list)
    for file in files:
        for key in file.variables:
            holders[key].append(file)
    coordinates = {key for file in files for key in file.coordinates}
    pieces = {}
    for key in sorted(holders, key=lambda key: key not in coordinates):  # a grid is checked first
        if places.keys() & holders[key][0].variables[key].dims:
            pieces[key] = _tiled(holders[key], key, places, sizes)
        else:
            pieces[key] = _shared(holders[key], key, is_coordinate=key in coordinates)
    dim = next(iter(places), None)
    mains = {key for file in files for key in main_variables(file, dim)}
    kept = {key: _kept(pieces[key], is_main=key in mains) for key in holders}
    listed = {word for f in files for word in str(f.dataset.attrs.get("coordinates", "")).split()}
    attrs = files[0].dataset.attrs | ({"coordinates": " ".join(sorted(listed))} if listed else {})
    try:
        source = source_of(name, {key: piece for key, piece in kept.items() if piece}, attrs)
    except ValueError as error:
        raise InputError(f"The files of {name} are not on one grid: {error}.") from None
    for key in sorted(mains):
        _refuse_doubled(source, key, holders[key])
    return source


def _arranged(
    files: Sequence[Source], sample_dims: Sequence[str]
) -> tuple[list[Source], dict[str, Starts]]:
    """The files with all the dimensions that they are joined along, and their places on those."""
    dim = sample_dim(files, sample_dims)
    if dim:
        files = _with_samples(along(files, dim), dim)
    files = with_own_grids(files, dim)
    spans = spans_of(_holding(files, dim), dim) if dim else {}
    files, spans = with_labels(files, dim, spans, sample_dims)
    before, (files, others) = files, stacked(files, dim, spans, sample_dims)
    spans = {new: spans[old] for old, new in zip(before, files, strict=True) if old in spans}
    places = {other: _by_label(_holding(files, other), other) for other in others}
    if dim:
        places = {dim: _along_samples(_holding(files, dim), dim, spans, places)} | places
    if not places and len(files) > len({min(main_variables(f, None), default="") for f in files}):
        raise InputError(
            f"{files[0].name} has no dimension '{(*sample_dims, 'time')[0]}' to be joined along, "
            "and no coordinate tells the files apart."
        )
    return files, places


def _holding(files: Sequence[Source], dim: str | None) -> list[Source]:
    return [file for file in files if dim in file.dataset.dims]


def _with_samples(files: Sequence[Source], dim: str) -> list[Source]:
    """The files but for those that are empty along `dim`, with its labels in one coding."""
    filled = [file for file in files if file.dataset.sizes.get(dim) != 0]
    if not _holding(filled, dim):
        raise InputError(f"{files[0].name} holds no samples along '{dim}'. Fetch it again.")
    labelled = [file for file in filled if axis_in(file.variables, dim) is not None]
    if not labelled:
        return filled
    if bare := [file for file in _holding(filled, dim) if dim not in file.variables]:
        raise difference(dim, labelled[0], bare[0], "only one of them has labels for it")
    check_alike(labelled, dim, [dim])
    template, arrays = in_one_coding(labelled, dim)
    recoded = {
        file: with_pieces(file, {dim: (template, array)})
        for file, array in zip(labelled, arrays, strict=True)
        if array is not file.stored(dim, False)[0]
    }
    return [recoded.get(file, file) for file in filled]


def _along_samples(
    files: Sequence[Source], dim: str, spans: Spans, places: dict[str, Starts]
) -> Starts:
    """The files of each variable and member end to end, or by label if those series differ."""
    mains = {name for file in files for name in main_variables(file, dim)}
    grouped = defaultdict(list)
    for file in files:
        place = [starts.get(file) for starts in places.values()]
        for name in mains & file.variables.keys() or [""]:
            grouped[name, *place].append(file)
    first, *others = (
        in_order(own, dim, spans) for own in dict.fromkeys(map(tuple, grouped.values()))
    )
    expected = _all_labels(first, dim) if others else None
    if not all(np.array_equal(_all_labels(series, dim), expected) for series in others):  # type: ignore[arg-type]
        if dim not in files[0].variables:
            raise difference(dim, first[0], others[0][0], "the variables have other lengths")
        return _by_label(files, dim)
    starts: Starts = {}
    for series in (first, *others):
        lengths = [file.dataset.sizes[dim] for file in series]
        starts |= zip(series, np.cumsum([0, *lengths]).tolist(), strict=False)
    return starts


def _all_labels(files: Sequence[Source], dim: str) -> np.ndarray:
    """The files' labels end to end, or the number of their samples if they have no labels."""
    if dim not in files[0].variables:
        return np.array(sum(file.dataset.sizes[dim] for file in files))
    return np.concatenate([file.stored(dim, False)[0].read_all() for file in files])


def _by_label(files: Sequence[Source], dim: str) -> Starts:
    """The files' places among all their labels, which rise or fall as they do within a file.

    Labels that are text stay in the order of the files.
    """
    files = [file for file in files if dim in file.variables]
    check_alike(files, dim, [dim])
    keys = {file: identity(file, dim) for file in files}
    distinct = list({key: file for file, key in keys.items()}.values())
    template, arrays = in_one_coding(distinct, dim)
    runs = {file: array.read_all() for file, array in zip(distinct, arrays, strict=True)}
    if is_text(template):
        runs = {file: as_strings(run) for file, run in runs.items()}
        labels = pd.Index(pd.unique(np.concatenate(list(runs.values()))))
    else:
        falls = any(run[-1] < run[0] for run in runs.values())
        labels = pd.Index(np.unique(np.concatenate(list(runs.values())))[:: -1 if falls else 1])
    starts = {}
    for file, run in runs.items():
        positions = labels.get_indexer(run)
        if (np.diff(positions) != 1).any():
            raise difference(
                dim, file, next(other for other in reversed(files) if keys[other] != keys[file])
            )
        starts[keys[file]] = int(positions[0])
    return {file: starts[key] for file, key in keys.items()}


def _tiled(
    files: Sequence[Source], name: str, places: dict[str, Starts], sizes: dict[str, int]
) -> Piece:
    check_alike(files, name, places)
    template, tiles = in_one_coding(files, name)
    dims = list(map(str, template.dims))
    starts = np.array([[places.get(dim, {}).get(file, 0) for dim in dims] for file in files])
    mosaic = Mosaic([sizes.get(dim, template.sizes[dim]) for dim in dims], tiles, starts)
    if math.prod(len(cuts) - 1 for cuts in mosaic.cuts) > _MOST_CELLS_PER_FILE * max(
        map(len, places.values())
    ):
        raise difference(name, files[0], files[-1], "their coordinates form no grid")
    return template, mosaic


def _shared(files: Sequence[Source], name: str, *, is_coordinate: bool) -> Piece:
    """A variable that the files are not joined along, such as the grid, which they must agree on.

    A coordinate is checked now. Another variable is checked when it is read, so that one which
    the job does not use, such as a date of processing, may differ.
    """
    if len(files) > 1 and not is_coordinate:
        return files[0].variables[name], CheckedOnRead(files, name)
    check_equal(files, name)
    return files[0].variables[name], files[0].stored(name, False)[0]


def _kept(piece: Piece, *, is_main: bool) -> Piece | None:
    """A variable that comes along with the main ones is read from one copy, if it is complete."""
    template, array = piece
    if not isinstance(array, Mosaic) or (is_main and not is_text(template)):
        return piece
    return None if array.has_holes else (template, array.without_repeats())


def _refuse_doubled(source: Source, name: str, files: Sequence[Source]) -> None:
    array = source.stored(name, False)[0] if name in source.variables else None
    if not isinstance(array, Mosaic) or array.counts.max() < 2:
        return
    cell = np.argwhere(array.counts > 1)[0]
    region = [slice(*cuts[i : i + 2]) for cuts, i in zip(array.cuts, cell, strict=True)]
    corner = [side.start for side in region]
    one, other = np.flatnonzero(((array.starts <= corner) & (array.stops > corner)).all(1))[:2]
    raise InputError(
        f"{files[one].name} and {files[other].name} overlap: both hold '{name}' for "
        f"{describe_cells(source, name, region) or 'all its labels'}. Leave one out, or cut the "
        "overlap from it."
    )

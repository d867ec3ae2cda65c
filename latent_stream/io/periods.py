"""Files along the samples: their order, and the periods that are doubled or missing."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.coords.labels import show
from latent_stream.coords.segments import SEGMENT
from latent_stream.coords.times import has_time_units
from latent_stream.errors import InputError
from latent_stream.io.arrays import SHORT_LABELS
from latent_stream.io.decoding import decode
from latent_stream.io.joining import is_known, is_text
from latent_stream.io.mosaic import Mosaic
from latent_stream.io.source import Source

Spans = dict[Source, tuple[Any, Any]]
"""Each file's lowest and highest label. It is empty unless all the files have numbers or dates."""

_GO_ON = 'To fit without it, set absent_chunks = "missing".'


def spans_of(files: Sequence[Source], dim: str) -> Spans:
    """The files' labels must be in one coding. A long axis is never held whole."""
    spans = {}
    for file in files:
        if dim not in file.variables or is_text(file.variables[dim]):
            return {}
        (labels, packing), found = file.stored(dim, False), []
        for start in range(0, labels.shape[0], step := 4 * SEGMENT):
            rest = (slice(0, n) for n in labels.shape[1:])
            values = labels.read((slice(start, min(start + step, labels.shape[0])), *rest))
            if (known := values[is_known(values, packing)]).size:
                found += [known.min(), known.max()]
        if not found:
            return {}
        ends = packing.decode(np.array(found)) if packing.is_packed else np.array(found)
        spans[file] = ends.min(), ends.max()
    return spans


def in_order(files: Sequence[Source], dim: str, spans: Spans) -> list[Source]:
    """The files of one variable and member by their lowest label, or else as they were given."""
    if not spans:
        return list(files)
    ordered = sorted(files, key=lambda file: spans[file][0])
    for earlier, later in pairwise(ordered):
        attrs, (start, end) = later.variables[dim].attrs, spans[later]
        if has_time_units(attrs) and start <= spans[earlier][1]:
            coding = {key: attrs[key] for key in ("units", "calendar") if key in attrs}
            shared = decode(xr.Variable(dim, [start, min(end, spans[earlier][1])], coding)).values
            raise InputError(
                f"{earlier.name} and {later.name} overlap in time: both hold {_period(*shared)}, "
                "so samples would repeat. Leave one out, or cut the overlap from it. If they are "
                "members of an ensemble, give each a scalar coordinate that says which."
            )
    return ordered


def _period(first: Any, last: Any) -> str:
    return show(first) if first == last else f"{show(first)} to {show(last)}"


def describe_cells(source: Source, name: str, region: Sequence[slice]) -> str:
    """A region of a variable in the user's labels, with the dimensions that it does not fill."""
    places = []
    for (dim, size), side in zip(source.variables[name].sizes.items(), region, strict=True):
        if side.stop - side.start < size:
            ends: Any = [side.start, side.stop - 1]
            ends = source.decoded(str(dim))[ends].values if dim in source.variables else ends
            places.append(f"{dim} {_period(*ends)}")
    return ", ".join(places)


def refuse_holes(source: Source, name: str, selected: Mapping[str, range | np.ndarray]) -> None:
    """Refuse a variable if no file holds some of its `selected` positions, by dimension."""
    array = source.stored(name, False)[0]
    if (
        isinstance(array, Mosaic)
        and array.has_holes
        and (hole := _first_hole(array, list(selected.values())))
    ):
        raise InputError(
            f"No file of {source.name} holds '{name}' for {describe_cells(source, name, hole)}, "
            f"which other files cover. Add the file, or leave that part out of the others. {_GO_ON}"
        )


def refuse_breaks(source: Source, selected: Mapping[str, range | np.ndarray]) -> None:
    """Refuse a period that all the files lack, if times on both sides of it are `selected`."""
    for dim, positions in selected.items():
        for after in _breaks(source, dim):
            if after - 1 in positions and after in positions:
                ends = map(show, source.decoded(dim)[after - 1 : after + 1].values)
                raise InputError(
                    f"A period is missing from {source.name}: no file holds the times between "
                    f"{' and '.join(ends)}. Add the file. {_GO_ON}"
                )


def _first_hole(array: Mosaic, selected: Sequence[range | np.ndarray]) -> list[slice] | None:
    """The first selected cell that no tile covers, with those that follow it on the first axis."""
    is_hole = array.counts == 0
    for axis, (cuts, positions) in enumerate(zip(array.cuts, selected, strict=True)):
        rising = positions if isinstance(positions, range) else np.sort(positions)
        unused = np.diff([bisect_left(rising, cut) for cut in cuts.tolist()]) == 0
        is_hole[(slice(None),) * axis + (unused,)] = False
    if not is_hole.any():
        return None
    first = np.argwhere(is_hole)[0]
    last = first + 1
    last[0] = first[0] + np.append(is_hole[first[0] :, *first[1:]], False).argmin()
    return [slice(cuts[i], cuts[j]) for cuts, i, j in zip(array.cuts, first, last, strict=True)]


def _breaks(source: Source, dim: str) -> list[int]:
    """The positions at which a file begins more than a usual step after the one before.

    Only evenly spaced times have a usual step. A break that comes after every file, as between the
    winters of successive years, is meant. The factor 1.5 lies between the ratio of two months'
    lengths and the 2 that one missing time makes.
    """
    if dim not in source.variables or not has_time_units(source.variables[dim].attrs):
        return []
    times, packing = source.stored(dim, False)
    if not isinstance(times, Mosaic) or len(times.cuts) > 1 or len(times.cuts[0]) < 3:
        return []
    starts = times.cuts[0][1:-1]
    before, after = (packing.decode(times.read((starts - i,))) for i in (1, 0))
    between, inside = after - before, []
    for tile in times.tiles:
        head = packing.decode(tile.read((slice(0, min(tile.shape[0], SHORT_LABELS)),)))
        inside += [np.abs(np.diff(head))] if len(head) > 1 else []
    typical = np.median([np.median(steps) for steps in inside] or between)
    if np.mean([np.mean(abs(s - typical) < typical / 5) for s in inside or [between]]) < 0.5:
        return []
    usual = max(typical, *(steps.max() for steps in inside), between.min() * (len(between) > 1))
    return starts[between > 1.5 * usual].tolist()

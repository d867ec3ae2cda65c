"""From the settings `select`, `exclude` and `mask` to the samples and features that are used.

A condition along one dimension removes positions. One over several dimensions cannot, so the cells
that fail it read as missing.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from latent_stream import config
from latent_stream.coords.axes import LATITUDE, LONGITUDE, TIME, is_geographic, time_dims
from latent_stream.coords.headroom import reserve
from latent_stream.coords.labels import POSITION_BYTES, as_range, is_time
from latent_stream.coords.segments import distinct, loaded, mapped
from latent_stream.coords.selecting import matching, without_seam
from latent_stream.errors import InputError
from latent_stream.io.source import Source
from latent_stream.matrix.companions import companion
from latent_stream.matrix.selection import Selected

_ROLES = {"lat": LATITUDE, "lon": LONGITUDE, "time": TIME}
"""Keys that find their coordinate by its CF attributes, whatever the store calls it."""


def narrow(source: Source, names: Sequence[str], settings: config.Variables, side: str) -> Selected:
    """The variables `names` as the config's section `side` narrows them."""
    data = Selected(source, {})
    select = _by_coordinate(data, names, settings.select, "select")
    along = {coord: choice for coord, choice, _ in select if data.is_dimension(coord)}
    data = Selected.of(source, along, settings.absent_chunks)
    for coord, choice, owners in select:
        if coord not in along:
            data = _keeping(data, owners, _matches(data, coord, choice, "select"), "select")
    data = _cropped(data, names)
    for coord, choice, owners in _by_coordinate(data, names, settings.exclude, "exclude"):
        if not isinstance(choice, list) or choice:  # a script may have found nothing to exclude
            data = _keeping(data, owners, ~_matches(data, coord, choice, "exclude"), "exclude")
    return _masked(data, names, settings.mask, f"{side}.mask") if settings.mask else data


def coordinates_meant(data: Selected, name: str, key: str) -> list[str]:
    """What a key of `select` or `exclude` can stand for in the variable `name`."""
    variables, dims = data.source.variables, data.positions(name)
    if key in dims:
        return [key]
    found = []
    if _ROLES.get(key) == TIME and key not in variables:
        found = time_dims(dims, variables, data.source.coordinates)
        along = [c for c in data.own_coordinates(name) if variables[c].dims == tuple(found)]
        dated = [coord for coord in along if is_time(data.source.decoded(coord))]
        found = found if set(found) & set(dated) or not dated else dated
    elif key in _ROLES:
        found = data.geographic(name, _ROLES[key])
    lies_on_it = key in variables and variables[key].ndim and set(variables[key].dims) <= set(dims)
    return [key] if lies_on_it and len(found) != 1 else found


def _by_coordinate(
    data: Selected, names: Sequence[str], entries: Mapping[str, Any], setting: str
) -> list[tuple[str, Any, list[str]]]:
    """For each entry: the coordinate that it is about, its value, and the variables it narrows."""
    found = []
    for key, choice in entries.items():
        owners: dict[str, list[str]] = {key: []} if data.is_dimension(key) else {}
        for name in names:
            meant = coordinates_meant(data, name, key)
            if len(meant) > 1:
                raise InputError(
                    f"{setting}.{key} could mean {' or '.join(meant)} of '{name}'. "
                    f"Name one, as in {setting}.{meant[0]}."
                )
            for coord in meant:
                owners.setdefault(coord, []).append(name)
        if not owners:
            raise data.unknown_dimension(key, setting)
        found += [(coord, choice, own) for coord, own in owners.items()]
    return found


def _matches(data: Selected, coord: str, choice: Any, setting: str) -> xr.Variable:
    """Which of a coordinate's stored labels an entry asks for."""
    labels = data.stored_labels(coord)
    is_circle = is_geographic(coord, labels, LONGITUDE)
    flat = labels if labels.ndim == 1 else loaded(labels).reshape(-1)
    found = matching(flat, choice, f"{setting}.{coord}", is_circle=is_circle)
    return xr.Variable(labels.dims, found.reshape(labels.shape))


def _keeping(data: Selected, names: Sequence[str], keep: xr.Variable, setting: str) -> Selected:
    """The selection without the cells at which `keep`, over the stored positions, is false."""
    left = data.taken(keep)
    if left.ndim > 1:
        data = replace(data, masks=data.masks | {n: (*data.masks.get(n, ()), keep) for n in names})
    if not left.values.any() or not all(m.values.any() for n in names for m in data.cells(n)):
        raise InputError(f"{setting} leaves nothing of '{', '.join(map(str, keep.dims))}'.")
    if left.ndim != 1 or left.values.all():
        return data
    dim = str(left.dims[0])
    reserve(left.size * POSITION_BYTES)
    stored = data.indexers.get(dim, range(left.size))
    positions = np.flatnonzero(left.values)
    positions = positions + stored.start if isinstance(stored, range) else stored[positions]  # type: ignore[index]
    if is_geographic(dim, labels := data.stored_labels(dim), LONGITUDE):
        positions = without_seam(labels.values, positions)
    return replace(data, indexers=data.indexers | {dim: as_range(positions)}, cut=data.cut | {dim})


def _cropped(data: Selected, names: Sequence[str]) -> Selected:
    """The selection cut to the box around the cells that 2-D coordinates have chosen.

    Where the grid closes round the globe, the box may cross the grid's seam.
    """
    masks = [(name, mask) for name in names for mask in data.cells(name)]
    for dim in dict.fromkeys(str(dim) for _, mask in masks for dim in mask.dims):
        own = [(name, mask) for name, mask in masks if dim in mask.dims]
        if len(own) < sum(dim in data.sizes(name) for name in names):
            continue  # another variable needs all of the dimension
        used = np.flatnonzero(np.any([m.any(set(m.dims) - {dim}).values for _, m in own], axis=0))
        stored = np.asarray(data.positions(own[0][0])[dim])
        holes = np.diff(used, prepend=used[-1] - len(stored))
        start = holes.argmax() if dim not in data.indexers and _closes(data, own[0][0], dim) else 0
        box = np.roll(stored, -used[start])[: len(stored) - holes[start] + 1]
        if len(box) < len(stored):
            data = replace(
                data, indexers=data.indexers | {dim: as_range(box)}, cut=data.cut | {dim}
            )
    return data


def _closes(data: Selected, name: str, dim: str) -> bool:
    """Whether the grid's last column along `dim` is next to its first, or overlaps it a little."""
    for coord in data.geographic(name, LONGITUDE):
        if dim in (longitude := data.source.decoded(coord)).dims:
            east = longitude.transpose(..., dim).values.astype(np.float64)
            steps = (np.diff(east) + 180) % 360 - 180
            return bool(np.median(np.abs(steps.sum(-1)) + 2 * np.abs(steps).mean(-1)) >= 360)
    return False


def _masked(data: Selected, names: Sequence[str], setting: config.Mask, key: str) -> Selected:
    """The selection without what a mask leaves out, in each variable that has its dimensions."""
    masks = {name: companion(data, name, setting, key) for name in names}
    if all(mask is None for mask in masks.values()):
        raise InputError(
            f"{key} does not lie on the dimensions of '{names[0]}' "
            f"({', '.join(data.sizes(names[0]))}). Rename its dimensions, or choose another."
        )
    before = data
    for name, mask in masks.items():
        if mask is not None:
            positions = [before.positions(name)[str(dim)] for dim in mask.dims]
            keep = np.zeros([data.stored_size(str(dim)) for dim in mask.dims], bool)
            box = [slice(p.start, p.stop) for p in positions if isinstance(p, range)]
            keep[tuple(box) if len(box) == keep.ndim else np.ix_(*positions)] = _truth(
                mask, setting.keep, key
            )
            data = _keeping(data, [name], xr.Variable(mask.dims, keep), key)
    return data


def _truth(mask: xr.Variable, keep: Any, key: str) -> np.ndarray:
    """The cells that a mask keeps. A missing value keeps nothing."""
    if not mask.ndim:
        raise InputError(f"{key} is a single value. Give a variable over features or samples.")
    if keep is not None:
        return matching(loaded(mask).reshape(-1), keep, f"{key}.keep").reshape(mask.shape)
    if mask.dtype.kind not in "biuf" or np.count_nonzero(distinct(mask, 2)) > 1:
        raise InputError(
            f"{key} holds more than true and false. Say which values to keep, as in "
            f'{key} = {{ variable = "NAME", keep = {{ from = 0.5 }} }} or keep = [1, 2].'
        )
    return mapped(lambda part: np.nan_to_num(part) != 0, mask)

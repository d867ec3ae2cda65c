"""Which samples are replicates of one another, and so must be held out together.

Samples are in one group if they share a label, a sample id or a record of Y, or are connected
through other samples that do. A model that has seen one scan of a specimen predicts its other scans
far better than it will predict a new specimen.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.coords import labels
from latent_stream.coords.axes import SAMPLE_ID
from latent_stream.coords.headroom import reserve
from latent_stream.coords.repeats import repeats
from latent_stream.coords.segments import SEGMENT, lazily, segments
from latent_stream.errors import InputError
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.matrix.data_matrix import DataMatrix, flat_positions
from latent_stream.matrix.field import Indexer
from latent_stream.matrix.selection import Selected

_OTHER_ID = re.compile(r".*([ _.-](?i:id)|[a-z](ID|Id))")


@dataclass(frozen=True)
class SampleGroups:
    """A division of the samples into `count` groups, numbered as they first appear."""

    codes: xr.Variable
    """The group numbers. A group extends along every sample dimension that they lack."""
    count: int
    samples: dict[str, int]

    def of(self, rows: np.ndarray) -> np.ndarray:
        """The groups of these rows of the matrix."""
        return self.codes.values.reshape(-1)[_projected(rows, self.samples, self.codes.sizes)]


def find_groups(
    setting: str,
    matrix: DataMatrix,
    x: Selected,
    samples: Coordinates,
    y_records: Mapping[str, Indexer] | None,
    key: str,
) -> SampleGroups | None:
    """The groups, or None if each sample is alone. `setting` is `Config.groups`.

    `y_records` has the sample dimensions of Y, each with the position in Y for each position in X.
    `key` names the setting in errors.
    """
    if setting == "none":
        return None
    dims = list(samples.dims if y_records is None else y_records)
    if setting != "auto":
        ids = [group_labels(setting, key, x, samples)]
    else:
        # A dimension such as `specimen` is an id too, unless Y's dimensions make the groups.
        wide = samples.dims if 1 < len(samples.dims) == len(dims) else ()
        names = [dim for dim in wide if SAMPLE_ID.fullmatch(dim)]
        names += [n for n in samples.coords if n not in samples.dims and _is_id(n, matrix, samples)]
        ids = [group_labels(name, key, x, samples) for name in names]
    grid = {d: n for d, n in samples.sizes.items() if d in dims and all(d in v.dims for v in ids)}

    sets = _DisjointSets(math.prod(grid.values()))
    for variable in ids:
        for pairs in repeats(variable):
            sets.join(_projected(pairs, variable.sizes, grid))
    for dim in grid:
        axis, records = samples.axis(dim), (y_records or {}).get(dim)
        for values, missing in ((axis, ""), (records, -1)):
            if values is not None and not isinstance(values, range):
                for pairs in _along(dim, repeats(values, missing), grid):
                    sets.join(pairs)
    if sets.parents is None and sets.size == samples.size:
        return None
    codes, count = sets.numbered()
    return SampleGroups(
        xr.Variable(tuple(grid), codes.reshape(tuple(grid.values()))), count, samples.sizes
    )


def _is_id(name: str, matrix: DataMatrix, samples: Coordinates) -> bool:
    """Whether a coordinate identifies what was measured, going by its name or else by Y.

    A column of a table does if, in the first rows, Y never differs under one label. Where Y holds
    classes or other whole numbers, a name for the class would pass that test too. Such a label must
    be named as an id, and have more values than Y has.
    """
    if SAMPLE_ID.fullmatch(name):
        return True
    label = samples.coords[name]
    if len(samples.dims) > 1 or not matrix.y or label.dtype.kind not in "iuOSTU":
        return False
    first = slice(0, max(SEGMENT // matrix.n_responses, 64))
    y = np.hstack([f.packing.decode(f.read({matrix.lead: first})) for f in matrix.y])
    ids = np.asarray(label[first])
    given = ~np.isnan(y).all(1) & pd.notna(ids) & ~pd.Index(ids).isin([""])
    y, ids = np.nan_to_num(y[given]), pd.factorize(ids[given])[0]
    values = np.unique(y, axis=0, return_inverse=True)[1].reshape(-1)
    n_ids, n_values = (int(codes.max(initial=-1)) + 1 for codes in (ids, values))
    if not 1 < n_values <= n_ids < len(y) or len(np.unique(ids * n_values + values)) > n_ids:
        return False
    return bool((y % 1).any() or (_OTHER_ID.fullmatch(name) and n_ids > n_values))


def _projected(positions: np.ndarray, sizes: Mapping, onto: Mapping) -> np.ndarray:
    """Flat positions among dimensions of these sizes, as flat positions among some of them."""
    if list(sizes) == list(onto):
        return positions
    index = dict(zip(sizes, np.unravel_index(positions, tuple(sizes.values())), strict=True))
    flat = np.zeros_like(positions)
    for dim, size in onto.items():
        flat = flat * size + index[dim]
    return flat


def _along(dim: str, found: Iterator[np.ndarray], grid: Mapping[str, int]) -> Iterator[np.ndarray]:
    """Pairs of positions along one dimension, as flat pairs at every position of the others."""
    sizes = list(grid.values())
    stride = math.prod(sizes[list(grid).index(dim) + 1 :])
    for pairs in (pairs for pairs in found if pairs.size):
        reserve(16 * math.prod(sizes) // grid[dim])
        starts = flat_positions(grid, {dim: slice(0, 1)})
        step = max(SEGMENT // pairs.shape[1], 1)
        for at in range(0, len(starts), step):
            yield (pairs[:, :, None] * stride + starts[at : at + step]).reshape(2, -1)


class _DisjointSets:
    """Union-find on the numbers below `size`, many pairs at a time. A set's root is its least."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.parents: np.ndarray | None = None
        """Allocated at the first join, so that data without replicates takes no memory."""

    def _allocated(self) -> np.ndarray:
        if self.parents is None:
            dtype = np.promote_types(np.min_scalar_type(-self.size), np.int32)
            reserve(self.size * dtype.itemsize)
            self.parents = np.arange(self.size, dtype=dtype)
        return self.parents

    def _roots(self, members: np.ndarray) -> np.ndarray:
        parents = self._allocated()
        while ((above := parents[parents[members]]) != parents[members]).any():
            parents[members] = above
        return above

    def join(self, pairs: np.ndarray) -> None:
        """Unite the sets of the two numbers in each column of `pairs` (2, k)."""
        while (pairs := pairs[:, pairs[0] != pairs[1]]).size:
            roots = self._roots(pairs)
            np.minimum.at(self._allocated(), roots.max(0), roots.min(0))
            pairs = self._roots(roots)

    def numbered(self) -> tuple[np.ndarray, int]:
        """Each member's set, counted from 0, and the number of sets. It overwrites the parents."""
        parents, count = self._allocated(), 0
        for at, _ in segments(parents):
            self._roots(np.arange(at.start, at.stop))
        for at, roots in segments(parents):
            roots = roots.copy()
            own = roots[roots == np.arange(at.start, at.stop)]
            parents[own] = count + np.arange(len(own))
            parents[at] = parents[roots]
            count += len(own)
        return parents, count


def group_labels(by: str, key: str, selected: Selected, samples: Coordinates) -> xr.Variable:
    """The variable that the setting `key` names, or a part of its dates as in "time.year"."""
    name, _, part = (by, "", "") if by in selected.source.variables else by.partition(".")
    if name in samples.dims and name not in selected.source.variables:
        reserve(8 * samples.sizes[name])
        return xr.Variable(name, np.arange(samples.sizes[name]))
    selected.source.require(name, key)
    variable = selected.period(name) if part else selected.values(name)
    if not set(variable.dims) <= set(samples.dims):
        raise InputError(f"{key} = '{name}' needs a variable over the sample dimensions only.")
    variable = variable if variable.ndim else variable.set_dims(samples.dims[:1])
    if not part:
        return variable
    try:
        first = labels.time_field(np.asarray(variable[:1]), part)
    except (AttributeError, TypeError):
        raise InputError(
            f"Cannot take '{part}' of '{name}' for {key}. "
            "It needs dates, and a part such as year, month or season."
        ) from None
    # Years and months are taken as floats, so that a missing date can give NaN.
    dtype = float if first.dtype.kind in "biu" else object
    parts = lazily(partial(_time_part, part, dtype), variable, dtype)
    parts.encoding = variable.encoding
    return parts


def _time_part(part: str, dtype: type, times: np.ndarray) -> np.ndarray:
    return labels.time_field(times, part).astype(dtype)

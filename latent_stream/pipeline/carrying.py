"""What an output of `apply` keeps from the one before it."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
import zarr

from latent_stream.data import labels
from latent_stream.data.frame import Frame
from latent_stream.data.inputs import Inputs
from latent_stream.data.table import Table
from latent_stream.errors import InputError
from latent_stream.results.arrays import SampleArrays
from latent_stream.results.naming import read_naming
from latent_stream.results.store import open_result
from latent_stream.storage.location import Location

Positions = np.ndarray | range


@dataclass(frozen=True)
class Carried:
    """The new output is the input's samples, and around them the old ones that it no longer has.

    Positions count along the leading sample dimension; those held here are the old output's.
    """

    samples: Frame
    """Of the new output."""
    before: Positions = range(0)
    after: Positions = range(0)
    reused: range = range(0)
    """Of the input's first samples, which need no scoring."""
    partners: np.ndarray | None = None
    """For each of its other samples, which are scored, the old one with its label or −1."""

    @property
    def offset(self) -> int:
        """Where the input's samples begin in the new output."""
        return len(self.before)

    @property
    def begin(self) -> int:
        """The first position of the input that must be scored."""
        return len(self.reused)

    def copy(self, output: Location, target: SampleArrays) -> None:
        end = self.samples.shape[0] - len(self.after)
        head = labels.as_range(np.r_[np.asarray(self.before, int), np.asarray(self.reused, int)])
        for start, sources in ((0, head), (end, labels.as_range(self.after))):
            for name in target.arrays if len(sources) else ():
                if (output / name).exists():
                    _copy(output, target, name, sources, start)


def _copy(output: Location, target: SampleArrays, name: str, sources: Positions, to: int) -> None:
    """Whole chunks that stay where they are get linked; other values are copied."""
    array, old = target.arrays[name], _open(output, name)
    step, linked = array.chunks[0], 0
    if isinstance(sources, range) and sources.start == to == 0 and old.chunks == array.chunks:
        linked = len(sources) // step
        keys = [key for key, _ in (output / name).listing() if key.startswith("c/")]
        whole = [key for key in keys if int(key.split("/")[1]) < linked]
        (output / name).copy_keys(whole, target.location / name)
    for start in range(linked * step, len(sources), step):
        rows = sources[start : start + step]
        which = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
        array[to + start : to + start + len(rows)] = old.oindex[which]


def _open(output: Location, name: str) -> zarr.Array:
    return zarr.open_array(output.zarr_store(), path=name, mode="r")


@dataclass(frozen=True)
class News:
    """The samples that the old output lacked, or that had other values there."""

    n_samples: int
    n_alarms: int
    first: int
    """On the leading dimension of the new output."""


def find_news(carried: Carried, output: Location, arrays: SampleArrays, q_limit: float) -> News:
    """A sample that is scored again only because it shares a chunk with a new one is no news."""
    walk, partners, lead = arrays.walk, carried.partners, carried.samples.dims[0]
    rounding = {"t2": 1e-9, "q": 1e-9 * q_limit}
    old = {} if partners is None else {name: _open(output, name) for name in rounding}
    n_samples, n_alarms, first = 0, 0, carried.samples.shape[0]
    for box in walk.boxes(carried.begin):
        alarm, (own, *others) = arrays.read(box, "alarm"), box.values()
        is_new = np.ones(alarm.shape, bool)
        if partners is not None:
            places = partners[own.start - carried.begin : own.stop - carried.begin]
            if (known := places >= 0).any():
                region: Any = (places[known], *others)
                same = [
                    np.isclose(arrays.read(box, k)[known], old[k].oindex[region], 1e-9, atol, True)
                    for k, atol in rounding.items()
                ]
                is_new[known] = ~np.all(same, axis=0)
        n_samples, n_alarms = n_samples + is_new.sum(), n_alarms + (alarm & is_new).sum()
        if is_new.any():
            first = min(first, carried.offset + box[lead].start + is_new.nonzero()[0][0])
    return News(int(n_samples), int(n_alarms), int(first))


def carried_over(
    output: Location, header: dict[str, Any] | None, model_id: str, inputs: Inputs
) -> Carried:
    """Nothing is carried where the model has changed."""
    samples, lead = inputs.samples, inputs.table.lead
    if header is None or header.get("model_id") != model_id:
        return Carried(samples)
    result = open_result(output)
    old = read_naming(result).samples
    old_labels, new_labels = old.labels(old.dims[0]), samples.labels(lead)
    if (
        old.dims != samples.dims
        or (old_labels is None) != (new_labels is None)
        or not all(_same_axis(old, samples, dim) for dim in samples.dims[1:])
    ):
        raise InputError(
            f"{output} holds this model's scores for other sample dimensions or labels "
            f"({old.sizes}). Choose another output, or pass --full to replace it."
        )
    offset, settled = header["covered"]["offset"], _unchanged(header["covered"], inputs.table)
    if settled and not _is_whole(output, result, lead):
        settled = 0
    if old_labels is None or new_labels is None:
        partners = np.arange(settled, samples.shape[0])
        partners[partners >= old.shape[0]] = -1
        return Carried(samples, reused=range(settled), partners=partners)
    what = f"'{lead}' with {output}"
    lacking = np.flatnonzero(~labels.among(old_labels, new_labels, what))
    common = range(offset, offset + labels.common_start(old_labels[offset:], new_labels))
    reused = common[:settled]
    others = _partners(new_labels[len(common) :], old_labels, common, what)
    partners = np.r_[np.asarray(common[len(reused) :], int), others]
    before, after = _around(lacking, old_labels, new_labels)
    joined = _joined(old, before, samples, after) if lacking.size else samples
    return Carried(joined, before, after, reused, partners)


def _unchanged(covered: dict[str, Any], table: Table) -> int:
    """How many of the input's first positions hold what they held at the last run."""
    settled = covered["settled"]
    if table.y or not 0 < settled <= table.samples[table.lead]:  # test-set errors need them all
        return 0
    return settled if covered["stamp"] and covered["stamp"] == table.stamp(settled) else 0


def _is_whole(output: Location, result: xr.Dataset, lead: str) -> bool:
    """A lost chunk would read as skipped samples."""
    files = Counter(key.partition("/c/")[0] for key, _ in output.listing())
    return all(
        files[str(name)] >= math.prod(map(_count_chunks, v.shape, v.encoding["chunks"]))
        for name, v in result.data_vars.items()
        if lead in v.dims
    )


def _count_chunks(length: int, step: int) -> int:
    return math.ceil(length / step)


def _partners(wanted: np.ndarray, offered: np.ndarray, taken: range, what: str) -> np.ndarray:
    free = np.r_[: taken.start, taken.stop : len(offered)]
    free = free[~pd.Index(offered[free]).duplicated()]
    if not (len(free) and len(wanted)):
        return np.full(len(wanted), -1)
    return np.append(free, -1)[labels.pair(wanted, offered[free], what)]


def _around(lacking: np.ndarray, old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The old samples that go before the input's, and the later dates, which go after."""
    if not (lacking.size and labels.is_time(new)):
        return lacking, lacking[:0]
    days = labels.days_since_1970(old[lacking])
    order = np.argsort(days, kind="stable")
    count = np.searchsorted(days[order], labels.days_since_1970(new).max(), side="right")
    return lacking[order[:count]], lacking[order[count:]]


def _same_axis(old: Frame, new: Frame, dim: str) -> bool:
    return old.sizes[dim] == new.sizes[dim] and np.array_equal(old.labels(dim), new.labels(dim))  # type: ignore[arg-type]


def _joined(old: Frame, before: np.ndarray, new: Frame, after: np.ndarray) -> Frame:
    """Coordinates along the leading dimension survive where both sides have them."""
    lead, coords = new.dims[0], {}
    for name, coord in new.coords.items():
        if lead not in coord.dims:
            coords[name] = coord
        elif name in old.coords and old.coords[name].dims == coord.dims:
            own = old.coords[name].compute()
            parts = [own.isel({lead: before}), coord.compute(), own.isel({lead: after})]
            if coord.dtype.kind in "UST":
                parts = [part.astype(object) for part in parts]
            coords[name] = xr.Variable.concat(parts, lead)
    size = len(before) + new.sizes[lead] + len(after)
    return replace(new, sizes={**new.sizes, lead: size}, coords=coords)

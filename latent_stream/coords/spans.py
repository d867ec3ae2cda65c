"""Positions along a dimension as a few ranges, so that nothing is as long as the dimension."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.coords.lazy import on_demand
from latent_stream.coords.segments import SEGMENT


@dataclass(frozen=True, eq=False)
class Spans:
    """Rising positions. No range is empty, and none touches the next."""

    starts: np.ndarray
    stops: np.ndarray

    @classmethod
    def of(cls, ranges: Iterable[range]) -> Spans:
        """The positions that are in any of the ranges."""
        ends = sorted((part.start, part.stop) for part in ranges if part)
        starts, stops = np.array(ends, np.int64).reshape(-1, 2).T
        reached = np.maximum.accumulate(stops)
        is_apart = np.r_[True, starts[1:] > reached[:-1]][: len(starts)]
        return cls(starts[is_apart], reached[np.roll(is_apart, -1)])

    @classmethod
    def where(cls, mask: np.ndarray) -> Spans:
        changes = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        return cls(changes[::2], changes[1::2])

    def __len__(self) -> int:
        return int(self._counts[-1])

    def ranges(self) -> Iterator[range]:
        return itertools.starmap(range, zip(self.starts.tolist(), self.stops.tolist(), strict=True))

    @cached_property
    def _counts(self) -> np.ndarray:
        """The number of positions before each range, and then in all."""
        return np.r_[0, np.cumsum(self.stops - self.starts)]

    def at(self, places: Any) -> np.ndarray:
        """The positions at these places among them, as `positions()[places]` would give."""
        own = np.searchsorted(self._counts, places, side="right") - 1
        return self.starts[own] + places - self._counts[own]

    def positions(self) -> np.ndarray:
        skipped = np.repeat(self.starts - self._counts[:-1], self.stops - self.starts)
        return np.add(skipped, np.arange(len(self)), out=skipped)

    def count_before(self, bounds: Any) -> np.ndarray:
        """How many positions are below each bound. There must be some positions."""
        own = np.maximum(np.searchsorted(self.starts, bounds, side="right") - 1, 0)
        start, stop = self.starts[own], self.stops[own]
        return self._counts[own] + np.clip(bounds, start, stop) - start

    def moved(self, by: int) -> Spans:
        return Spans(self.starts + by, self.stops + by)

    def within(self, start: int, stop: int) -> Spans:
        starts, stops = np.maximum(self.starts, start), np.minimum(self.stops, stop)
        return Spans(starts[starts < stops], stops[starts < stops])

    def others(self, start: int, stop: int) -> Spans:
        """The positions from `start` to `stop` that are not among these."""
        return Spans(np.r_[start, self.stops], np.r_[self.starts, stop]).within(start, stop)

    def without(self, other: Spans) -> Spans:
        end = int(self.stops.max(initial=0))
        return Spans.of([*self.others(0, end).ranges(), *other.ranges()]).others(0, end)


Positions = np.ndarray | Spans


def in_spans(variable: xr.Variable, dim: str, spans: Spans) -> xr.Variable:
    """A variable at these positions along a dimension, if it has that. A long one stays lazy."""
    if dim not in variable.dims or len(spans.starts) == 1:
        whole = slice(int(spans.starts[0]), int(spans.stops[-1]))
        return variable.isel({dim: whole}, missing_dims="ignore")
    if variable.size <= SEGMENT:
        return variable.isel({dim: spans.positions()})
    shape = tuple((dict(variable.sizes) | {dim: len(spans)}).values())
    read = partial(_read, variable, variable.dims.index(dim), spans)
    taken = on_demand(variable.dims, shape, variable.dtype, read, variable.attrs)
    taken.encoding = variable.encoding
    return taken


def _read(variable: xr.Variable, axis: int, spans: Spans, key: tuple[Any, ...]) -> np.ndarray:
    part = key[axis]
    places = np.arange(*part.indices(len(spans))) if isinstance(part, slice) else part
    return np.asarray(variable[*key[:axis], spans.at(places), *key[axis + 1 :]])

"""The one place that runs passes. It alone knows of threads, clusters, progress and resuming."""

from __future__ import annotations

import logging
import math
import time
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

from latent_stream.data.table import Table
from latent_stream.data.walk import Walk
from latent_stream.engine.journal import Entry, Journal
from latent_stream.engine.progress import Listener, Meter
from latent_stream.engine.reduction import ROWS, Passes, Reduction
from latent_stream.engine.resources import Resources
from latent_stream.engine.routes import Route
from latent_stream.engine.staging import Copy, Held, Pieces
from latent_stream.engine.waves import Wave, blas
from latent_stream.storage.location import Location
from latent_stream.storage.state import digest
from latent_stream.version import VERSION

log = logging.getLogger(__name__)
T = TypeVar("T")

WAVE_SECONDS = 8.0
"""A pass stops this often to merge, report and save what it has."""


@dataclass(frozen=True)
class Layout:
    """How the table is read."""

    routes: dict[int, Route]
    """By `Reduction.along`."""
    lanes: int
    """Blocks in progress at once, in this process or on each worker."""
    hold: dict[int, Walk] = field(default_factory=dict)
    """The fields to keep in memory once they have been read, and the blocks to read them in."""


class Driver:
    def __init__(
        self,
        table: Table,
        layout: Layout,
        resources: Resources,
        scratch: Location,
        journal: Journal | None = None,
        listener: Listener | None = None,
    ) -> None:
        self.table, self.layout, self.resources = table, layout, resources
        self.scratch, self.journal, self.listener = scratch, journal, listener
        self.bytes_read = 0
        self._covered = 0.0
        self._staged: dict[int | None, Table] = {}
        self._wave_blocks: dict[tuple[str, int], int] = {}
        self._stamp = cache(table.stamp)

    @property
    def passes(self) -> int:
        """How many times the computation went over X, a part counting as one."""
        return math.ceil(self._covered - 1e-9)

    def run(self, computation: Passes[T]) -> T:
        with blas().limit(limits=self.resources.threads):
            try:
                reduction = next(computation)
                while True:
                    reduction = computation.send(self._pass(reduction))
            except StopIteration as finished:
                return finished.value

    def key(self, reduction: Reduction[Any]) -> str:
        return digest(VERSION, reduction)

    def _pass(self, reduction: Reduction[Any]) -> Any:
        walk = reduction.own_walk or self.layout.routes[reduction.along].walk
        journal = self.journal if reduction.resumable and self._stamp_at(reduction, 1) else None
        key = self.key(reduction) if journal else ""

        def stamp_at(position: int) -> str | None:
            return self._stamp_at(reduction, position) if position <= walk.extent else None

        saved = journal.find(key, stamp_at) if journal else None
        position, summary = (saved.position, saved.summary) if saved else (reduction.first, None)
        if saved:
            log.info(
                "%s: %.0f%% is saved from an earlier run.",
                reduction.label,
                100 * position / walk.extent,
            )
        del saved
        settled = self.table.settled() if journal and reduction.cumulative else 0
        table = (
            self._table_for(reduction, from_start=position == 0)
            if position < walk.extent
            else self.table
        )
        x_bytes = sum(f.nbytes for f in self.table.x)
        size = self._size(reduction)
        name = reduction.label.capitalize()
        if reduction.counts_as_pass:
            name = f"Pass {self.passes + 1} ({reduction.label})"
        self._count(reduction, (walk.extent - position) / walk.extent)
        unsaved_since = time.monotonic()
        with closing(Meter(name, size * (walk.extent - position) / walk.extent)) as meter:
            while True:
                if journal and position == settled > 0:
                    journal.keep(key, Entry(position, str(stamp_at(position)), summary), x_bytes)
                if position >= walk.extent:
                    return reduction.start(table) if summary is None else summary
                if reduction.is_pilot and summary is not None:
                    reduction = reduction.tuned(summary)
                stop = self._wave_end(reduction, walk, position, settled)
                latest = self._wave(Wave(reduction, table), walk, position, stop, meter, size)
                summary = latest if summary is None else reduction.merge(summary, latest)
                position = stop
                del latest
                if self.listener:
                    self.listener(name, position / walk.extent)
                past_settled = 0 < settled < position
                if (
                    journal
                    and not past_settled
                    and journal.is_worth_saving(summary, time.monotonic() - unsaved_since)
                ):
                    journal.save(key, Entry(position, str(stamp_at(position)), summary))
                    unsaved_since = time.monotonic()

    def _stamp_at(self, reduction: Reduction[Any], position: int) -> str | None:
        return self._stamp(position if reduction.along == ROWS else None)

    def _size(self, reduction: Reduction[Any]) -> int:
        index = reduction.index if isinstance(reduction, Copy) else reduction.along
        fields = self.table.fields if index == ROWS else [self.table.fields[index]]
        return sum(f.nbytes for f in fields)

    def _count(self, reduction: Reduction[Any], share: float) -> None:
        if reduction.along != ROWS:
            x = self.table.x
            share *= (
                x[reduction.along].width / self.table.n_features if reduction.along < len(x) else 0
            )
        self._covered += share * reduction.counts_as_pass

    def _wave_end(self, reduction: Reduction[Any], walk: Walk, position: int, settled: int) -> int:
        lanes = self.layout.lanes * self.resources.workers
        blocks = self._wave_blocks.get((reduction.label, reduction.along), 2 * lanes)
        stop = walk.advance(position, lanes if reduction.is_pilot else blocks)
        if not reduction.is_pilot and walk.advance(stop, blocks // 2) == walk.extent:
            stop = walk.extent
        return min(stop, settled) if position < settled else stop

    def _wave(self, wave: Wave, walk: Walk, start: int, stop: int, meter: Meter, size: int) -> Any:
        boxes, began = walk.boxes(start, stop), time.monotonic()
        size_done = size * (stop - start) / walk.extent
        lanes, resources = self.layout.lanes * self.resources.workers, self.resources
        if resources.client:
            outcome = wave.on_cluster(boxes, lanes, resources.client)
            meter.advance(size_done)
        else:
            outcome = wave.on_threads(
                boxes, lanes, resources.threads, lambda: meter.advance(size_done / len(boxes))
            )
        self.bytes_read += outcome.bytes_read
        rounds = math.ceil(len(boxes) / lanes) * WAVE_SECONDS / max(time.monotonic() - began, 1e-4)
        self._wave_blocks[wave.reduction.label, wave.reduction.along] = lanes * min(
            math.ceil(rounds), 1024
        )
        return outcome.summary

    def _table_for(self, reduction: Reduction[Any], *, from_start: bool) -> Table:
        """The table, or a copy of it that suits the pass. A copy is made when first needed."""
        if not reduction.counts_as_pass:
            return self.table
        route = self.layout.routes[reduction.along]
        if self.layout.hold and (from_start or None in self._staged):
            return self._copy(None, self.layout.hold)
        if route.copy_walks and (from_start or not reduction.cumulative):
            return self._copy(reduction.along, route.copy_walks)
        return self.table

    def _copy(self, along: int | None, walks: dict[int, Walk]) -> Table:
        if along not in self._staged:
            fields = list(self.table.fields)
            for i, walk in walks.items():
                target: Held | Pieces = (
                    Held(fields[i])
                    if along is None
                    else Pieces(
                        self.scratch / f"{along}.{i}",
                        fields[i],
                        walk,
                        self.layout.routes[along].walk,
                    )
                )
                self._pass(Copy(i, target, walk))
                fields[i] = fields[i].holding(target)
            self._staged[along] = self.table.with_fields(fields)
        return self._staged[along]

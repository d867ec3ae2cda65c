"""The runs of gaps and repeats among the samples that were just scored, as the log has them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from latent_stream.linalg.runs import DEAD, EMPTY, KINDS, RunSearch, Stretch
from latent_stream.matrix.coordinates import Columns
from latent_stream.matrix.field import Region
from latent_stream.model.watching import is_dated, run_limits, watched_by
from latent_stream.score_log.judged import Judged
from latent_stream.score_log.label_union import positions_in
from latent_stream.score_log.run_record import Run, RunRecord, inverse
from latent_stream.score_log.staged import StagedLog, leading_span


@dataclass(frozen=True)
class FoundRun:
    run: Run
    is_head: bool = False
    is_tail: bool = False
    """Whether it touches the first or the last of the scored samples."""


@dataclass(frozen=True)
class Found:
    """The runs that are too long, or that may be part of one that is."""

    runs: list[FoundRun] = field(default_factory=list)
    searched: dict[int, range] = field(default_factory=dict)
    """For each kind, the span of the log that has been searched for it."""
    scored: np.ndarray | None = None
    """The rising positions of the scored samples, if other samples of the log lie among them."""
    limits: dict[tuple[int, int], float] = field(default_factory=dict)
    """By kind and column."""
    reaches_end: bool = False
    """Whether the log ends with the scored samples."""

    def has_scored(self, run: Run) -> bool:
        return self.scored is None or bool(np.ptp(self.scored.searchsorted([run.start, run.stop])))

    def unscored(self, start: int, stop: int) -> list[range]:
        """The stretches of logged samples that lie among the scored ones, between two positions."""
        if self.scored is None:
            return []
        return _ranges(np.setdiff1d(np.arange(start, stop), self.scored, assume_unique=True))


def found_runs(judged: Judged, record: RunRecord, features: Columns) -> tuple[Found, RunRecord]:
    """The runs among the log's `features`, and the record with its new last sample."""
    model, search, n_rows = judged.model, judged.summary.runs, judged.inputs.samples.shape[0]
    at, has_dates = _places(judged), is_dated(judged.inputs.samples)
    if search is None or judged.pairing.begin == n_rows:
        is_searched = has_dates and judged.pairing.begin < n_rows
        return _empty_positions(judged, at) if is_searched else Found(), record
    columns, places = watched_by(model), positions_in(model.input_features, features)
    columns = columns if places is None else places[columns]
    (whole,) = search.stretches
    is_rising = isinstance(at, range) or bool((np.diff(at[whole.start :]) > 0).all())
    before = None
    if (
        is_rising
        and record.last
        and whole.first is not None
        and at[whole.first_row] > record.last_at
    ):
        before = np.array([record.last.get(column, np.nan) for column in columns.tolist()])
    search, stretch = search.following(before)
    search = replace(search, limits=run_limits(model, is_dated=has_dates))
    found = _placed(search, stretch, at, columns, judged.pairing.placement.size, is_rising)
    if judged.old:
        found = replace(found, runs=list(_without_kept_values(found.runs, judged, len(columns))))
    if found.reaches_end and stretch.last is not None:
        last_row = max(stretch.first_row, stretch.ends[1:, 1].max() - 1)
        record = record.ending_with(int(at[last_row]), columns, stretch.last)
    return found, record


def _places(judged: Judged) -> range | np.ndarray:
    """The log's position for each of the input's."""
    start, given = judged.pairing.placement.start, judged.pairing.placement.given
    return range(start, start + len(given)) if isinstance(given, range) else start + inverse(given)


def _placed(
    search: RunSearch,
    stretch: Stretch,
    at: range | np.ndarray,
    columns: np.ndarray,
    n_positions: int,
    is_rising: bool,
) -> Found:
    """Runs are found in the order of the input, and so may lie in pieces in the log."""
    assert search.limits is not None
    limits = {
        (kind, column): limit
        for kind in KINDS
        for column, limit in zip(
            columns.tolist() if kind >= DEAD else [0], search.limits[kind].tolist(), strict=False
        )
    }
    runs = np.concatenate([*search.long, stretch.runs])
    is_long = runs["length"] > search.limits[runs["kind"], runs["column"]]
    heads, tails = stretch.is_at_start(runs) & is_rising, stretch.is_at_end(runs) & is_rising
    runs["column"] = np.where(runs["kind"] >= DEAD, columns[runs["column"]], 0)
    found: list[FoundRun] = []
    for i in np.flatnonzero(is_long | heads | tails).tolist():
        kind, column, start, stop, length = runs[i].item()
        whole = Run(kind, column, start, stop, length, limits[kind, column])
        found += _in_pieces(FoundRun(whole, bool(heads[i]), bool(tails[i])), at[start:stop])
    searched = {
        kind: _hull(at[start:stop])
        for kind, (start, stop) in enumerate(stretch.ends.tolist())
        if start >= 0
    }
    scored = None if isinstance(at, range) else np.sort(at[stretch.start :])
    return Found(found, searched, scored, limits, is_rising and at[-1] + 1 == n_positions)


def _hull(positions: range | np.ndarray) -> range:
    return (
        positions if isinstance(positions, range) else range(positions.min(), positions.max() + 1)
    )


def _ranges(positions: np.ndarray) -> list[range]:
    """Rising positions as stretches of consecutive ones."""
    pieces = np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1)
    return [range(piece[0], piece[-1] + 1) for piece in pieces if len(piece)]


def _in_pieces(found: FoundRun, positions: range | np.ndarray) -> Iterator[FoundRun]:
    """The run at these positions of the log. Each piece keeps the length of the whole."""
    pieces = [positions] if isinstance(positions, range) else _ranges(np.sort(positions))
    for i, piece in enumerate(pieces):
        run = replace(found.run, start=piece.start, stop=piece.stop)
        yield FoundRun(run, found.is_head and i == 0, found.is_tail and i == len(pieces) - 1)


def _without_kept_values(runs: list[FoundRun], judged: Judged, width: int) -> Iterator[FoundRun]:
    """A logged sample keeps its values if the input now has only gaps there, and is not empty."""
    staged = judged.staged

    @cache
    def are_empty(start: int, stop: int) -> np.ndarray:
        region = {staged.schema.stacker.samples.dims[0]: slice(start, stop)}
        return np.isnan(staged.read(region, "q")) | (staged.read(region, "n_missing") >= width)

    for found in runs:
        if (run := found.run).kind != EMPTY:
            yield found
            continue
        spans = [leading_span(region) for region in regions_over(staged, run.start, run.stop)]
        empty = np.concatenate([are_empty(span.start, span.stop) for span in spans])
        empty = empty[run.start - spans[0].start : run.stop - spans[0].start]
        if empty.all():
            yield found
        else:
            own = FoundRun(run, found.is_head and empty[0], found.is_tail and empty[-1])
            yield from _in_pieces(own, run.start + np.flatnonzero(empty))


def _empty_positions(judged: Judged, at: range | np.ndarray) -> Found:
    """Of samples on several dimensions, the dates at which all are empty."""
    span, staged = _hull(at[judged.pairing.begin :]), judged.staged
    width, regions = (
        np.count_nonzero(~judged.model.x.masked),
        regions_over(staged, span.start, span.stop),
    )
    start, stop = leading_span(regions[0]).start, leading_span(regions[-1]).stop
    empty = np.ones(stop - start, bool)
    for region in regions:
        own = empty[leading_span(region).start - start : leading_span(region).stop - start]
        if own.any():
            own &= (staged.read(region, "n_missing") >= width).reshape(len(own), -1).all(1)
    search, rows = RunSearch(np.zeros((len(KINDS), 1))), np.array(span)
    search.add(span.start, span.stop, rows, rows[:, None] * 1.0, empty[rows - start])
    size = judged.pairing.placement.size
    return _placed(*search.following(None), range(span.stop), np.zeros(1, int), size, True)


def regions_over(staged: StagedLog, start: int, stop: int) -> list[Region]:
    """The whole chunks of the log that hold the leading positions from `start` to `stop`."""
    edges = staged.target.grid.lead
    first, last = edges[edges.searchsorted(start, "right") - 1], edges[edges.searchsorted(stop)]
    return staged.target.grid.regions(int(first), int(last))

"""Joining the runs that were just found to those of the log, and grouping them into faults."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from dataclasses import replace

from latent_stream.linalg.runs import DEAD, STUCK
from latent_stream.model.longest_runs import SHORTEST_FAULT
from latent_stream.score_log.found_runs import Found, FoundRun
from latent_stream.score_log.run_record import Run

_LONGEST_LULL = 4 * SHORTEST_FAULT
"""A gap ends a run of repeats. If the feature is stuck again this soon, that is the same fault."""


def joined_runs(logged: list[Run], found: Found, first_new: int | None) -> list[Run]:
    """The new log's runs that are in alarm or open.

    `first_new` is given if verdicts stay. Other limits then change nothing before that position.
    """
    groups: dict[tuple[int, int], tuple[list[Run], list[FoundRun]]] = defaultdict(lambda: ([], []))
    for run in logged:
        groups[run.kind, run.column][0].append(run)
    for new in found.runs:
        groups[new.run.kind, new.run.column][1].append(new)
    runs = []
    for key, (old, own) in groups.items():
        runs += _joined(old, own, found, key, first_new) if key[0] in found.searched else old
    return [run for run in runs if run.is_alarm or run.is_open]


def _joined(
    logged: list[Run],
    new: list[FoundRun],
    found: Found,
    key: tuple[int, int],
    first_new: int | None,
) -> list[Run]:
    """The runs of one kind and column. What the search saw replaces what the log had there."""
    span, limit = found.searched[key[0]], found.limits.get(key, math.inf)
    kept, inside, between, before, after = [], [], [], None, None
    for run in sorted(logged, key=lambda run: (run.stop, run.is_open)):
        stays = run.is_alarm and first_new is not None and run.length <= limit
        is_reached = run.stop >= span.start or run.is_open
        closed = replace(run, is_open=False) if run.is_open and found.reaches_end else run
        if (
            stays
            or not is_reached
            or run.start > span.stop
            or (span.start < run.start and run.stop < span.stop and not found.has_scored(run))
        ):
            kept.append(closed)
        else:
            before = _part(run, run.start, span.start, limit) or before
            after = _part(closed, span.stop, run.stop, limit) or after
            unscored = found.unscored(max(run.start, span.start), min(run.stop, span.stop))
            between += [_part(closed, own.start, own.stop, limit) for own in unscored]
        if is_reached:
            inside.append(run)
    starts, stops = [run.start for run in inside], [run.stop for run in inside]
    for own in new:
        run = replace(own.run, is_open=own.is_tail and found.reaches_end)
        if own.is_head and before:
            run.start, run.length, before = before.start, run.length + before.length, None
        if own.is_tail and after:
            run.stop, run.length, run.is_open = after.stop, run.length + after.length, after.is_open
            after = None
        _judge(run, inside[bisect_right(stops, run.start) : bisect_left(starts, run.stop)])
        if run.fault or first_new is None or run.stop > first_new or not run.is_alarm:
            kept.append(run)
    if before:
        before.is_open = False
    kept += [part for part in (before, *between, after) if part]
    return _without_seams(kept) if between else kept


def _without_seams(runs: list[Run]) -> list[Run]:
    """Join the runs that touch, as back-filled samples do with the logged ones around them."""
    joined: list[Run] = []
    for run in sorted(runs, key=lambda run: run.start):
        if joined and joined[-1].stop == run.start:
            parts = [joined.pop(), run]
            run = replace(run, start=parts[0].start, length=parts[0].length + run.length)
            _judge(run, parts)
        joined.append(run)
    return joined


def _part(run: Run, start: int, stop: int, limit: float) -> Run | None:
    """What is left of a logged run between two positions. It may be too short for an alarm."""
    start, stop = max(run.start, start), min(run.stop, stop)
    if start >= stop:
        return None
    if (start, stop) == (run.start, run.stop):
        return replace(run)
    length = max(run.length - (run.stop - run.start) + stop - start, 1)
    is_alarm = run.is_alarm and stop - start > min(limit, run.limit)
    return replace(run, start=start, stop=stop, length=length, is_alarm=is_alarm)


def _judge(run: Run, logged: list[Run]) -> None:
    """Set the alarm of a run, which takes the place of the `logged` ones.

    An open run keeps the limit that it began with. Otherwise each refit would learn the run as far
    as it has come, and the limit would always stay ahead of it.
    """
    if math.isfinite(run.limit):
        run.limit = min([run.limit, *(old.limit for old in logged if not old.is_alarm)])
    run.is_alarm = run.length > run.limit
    run.fault = min((old.fault for old in logged if old.fault), default=0) * run.is_alarm


def number_faults(runs: list[Run], n_faults: int) -> int:
    """Give a fault to each run in alarm that has none, and return the highest number.

    Features that die or stick within `SHORTEST_FAULT` samples of one another are one fault.
    """
    alarming = sorted((run for run in runs if run.is_alarm), key=lambda run: run.start)
    openings: dict[int, list[Run]] = {}
    together: list[list[Run]] = []
    for run in alarming:
        group = openings.get(run.kind)
        if not group or run.kind < DEAD or run.start - group[0].start >= SHORTEST_FAULT:
            together.append(group := [])
            openings[run.kind] = group
        group.append(run)
    latest: dict[int, Run] = {}
    for group in together:
        related = list(group)
        for run in group if group[0].kind == STUCK else ():
            if (last := latest.get(run.column)) and run.start - last.stop <= _LONGEST_LULL:
                related.append(last)
            latest[run.column] = run
        if not all(run.fault for run in group):
            number = min((run.fault for run in related if run.fault), default=n_faults + 1)
            n_faults = max(n_faults, number)
            for run in group:
                run.fault = run.fault or number
    return n_faults

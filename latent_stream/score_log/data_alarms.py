"""The data alarms of a log: features that die or stick, and samples that are frozen or empty.

The header's entry `runs` lists the faults, with the fields of `DataFault`.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.coords.labels import show
from latent_stream.coords.spans import Spans
from latent_stream.linalg.runs import DEAD
from latent_stream.matrix.coordinates import Columns
from latent_stream.matrix.lagged import input_columns
from latent_stream.score_log.fault_runs import joined_runs, number_faults
from latent_stream.score_log.found_runs import Found, found_runs, regions_over
from latent_stream.score_log.judged import Events, Judged
from latent_stream.score_log.pairing import Pairing
from latent_stream.score_log.run_record import Run, RunRecord
from latent_stream.score_log.staged import StagedLog, leading_span

_KINDS = ("empty", "frozen", "dead", "stuck")
"""The names of `linalg.runs.KINDS`."""
_MOST_NAMES = 100
"""A fault names no more features than these, so that a field's faults leave the header small."""


@dataclass(frozen=True)
class DataFault:
    """One cause of data alarms, however many samples and runs it lasts."""

    number: int
    """From 1, in the order in which the faults were found. It never changes."""
    kind: str
    """"dead", "stuck", "frozen" or "empty"."""
    positions: range
    """Those of its samples on the log's leading dimension."""
    start: str
    end: str
    """The labels of its first and last sample."""
    is_open: bool
    """Whether it lasts to the log's last sample."""
    features: tuple[str, ...]
    """The names of the features that died or stuck, or of the first hundred."""
    n_features: int = 0
    """How many they are."""


def read_data_faults(log: xr.Dataset, after: int = 0) -> list[DataFault]:
    """The log's faults whose numbers are above `after`."""
    return [
        _fault(entry)
        for entry in log.attrs["latent_stream"].get("data_faults", [])
        if entry["number"] > after
    ]


def _fault(entry: dict[str, Any]) -> DataFault:
    fault = DataFault(**entry)
    return replace(fault, positions=range(*entry["positions"]), features=tuple(fault.features))


def mark_data_alarms(judged: Judged) -> Events:
    """Write `data_alarm`. The header gets `n_data_faults`, the highest number given so far,
    `n_data_alarms`, the samples that have one, and `n_new_data_alarms`, those of this run."""
    staged, pairing = judged.staged, judged.pairing
    header = judged.old.header if judged.old else {}
    features = input_columns(staged.schema.stacker.features)
    logged = RunRecord.of(judged.old, pairing.placement, features)
    found, record = found_runs(judged, logged, features)
    runs = joined_runs(logged.runs, found, judged.changes.first if pairing.only_new else None)
    n_faults = number_faults(runs, header.get("n_data_faults", 0))
    replace(record, runs=runs).store(staged.target.location)
    n_gained, n_cleared = _write_flags(staged, logged.runs, runs, found)
    return Events(
        header={
            "n_data_faults": n_faults,
            "n_data_alarms": header.get("n_data_alarms", 0) + n_gained - n_cleared,
            "n_new_data_alarms": n_gained,
            "data_faults": _entries(
                runs, logged.runs, header.get("data_faults", []), pairing, features
            ),
        },
        cleared=_cleared(logged.runs, runs) if n_cleared else [],
    )


def _edges(runs: list[Run]) -> np.ndarray:
    """The rising positions at which `data_alarm` turns true and false by turns."""
    edges: list[int] = []
    for start, stop in sorted((run.start, run.stop) for run in runs if run.is_alarm):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], stop)
        else:
            edges += [start, stop]
    return np.array(edges, int)


def _cleared(old: list[Run], new: list[Run]) -> list[range]:
    """The positions that are in alarm by the old runs and not by the new."""
    before, after = (
        Spans.of([range(run.start, run.stop) for run in own if run.is_alarm]) for own in (old, new)
    )
    return list(before.without(after).ranges())


def _write_flags(
    staged: StagedLog, old: list[Run], new: list[Run], found: Found
) -> tuple[int, int]:
    """Write the chunks that change, and count the samples that gain and that lose the flag."""
    edges, n_gained, n_cleared = _edges(new), 0, 0
    spans = np.setxor1d(_edges(old), edges).reshape(-1, 2)
    if found.scored is not None:  # a sample that a back-fill put inside a fault has no flag yet
        spans = np.vstack([spans, found.scored[[0, -1]] + [0, 1]])
    if not spans.size:
        return 0, 0
    for region in regions_over(staged, spans.min(), spans.max()):
        own = leading_span(region)
        if not ((spans[:, 0] < own.stop) & (spans[:, 1] > own.start)).any():
            continue
        before = staged.read(region, "data_alarm")
        after = edges.searchsorted(np.arange(own.start, own.stop), "right") % 2 == 1
        after = after.repeat(len(before) // len(after))
        if (before != after).any():
            staged.write(region, {"data_alarm": after})
            n_gained += int((after & ~before).sum())
            n_cleared += int((before & ~after).sum())
    return n_gained, n_cleared


def _by_fault(runs: list[Run]) -> dict[int, tuple[int, int, bool, int, list[int]]]:
    """The start and stop of each fault, whether it is open, its kind and its columns."""
    groups = defaultdict(list)
    for run in runs:
        if run.is_alarm:
            groups[run.fault].append(run)
    return {
        number: (
            min(run.start for run in own),
            max(run.stop for run in own),
            any(run.is_open for run in own),
            own[0].kind,
            sorted({run.column for run in own if run.kind >= DEAD}),
        )
        for number, own in sorted(groups.items())
    }


def _entries(
    runs: list[Run],
    logged: list[Run],
    old_entries: list[dict[str, Any]],
    pairing: Pairing,
    features: Columns,
) -> list[dict[str, Any]]:
    """The header's list of faults. Labels and names are read only for those that have changed."""
    before, stored, entries = _by_fault(logged), {own["number"]: own for own in old_entries}, []
    for number, (start, stop, is_open, kind, columns) in _by_fault(runs).items():
        old_start, old_stop, _, _, old_columns = before.get(number, (-1, -1, False, kind, None))
        entry = {"number": number, "kind": _KINDS[kind]} | stored.get(number, {})
        entry |= {"positions": [start, stop], "is_open": is_open, "n_features": len(columns)}
        if start != old_start:
            entry["start"] = _label(pairing, start)
        if stop != old_stop:
            entry["end"] = _label(pairing, stop - 1)
        if columns != old_columns:
            entry["features"] = [features.describe(column) for column in columns[:_MOST_NAMES]]
        entries.append(entry)
    return entries


def _label(pairing: Pairing, position: int) -> str:
    if pairing.labels is None:
        return str(position)
    sources = pairing.placement.sources(slice(position, position + 1))
    return show(pairing.labels.decoded(*sources).values[0])

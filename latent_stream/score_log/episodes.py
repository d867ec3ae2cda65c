"""The episodes of a log: excursions that are too long or too large to be chance.

After an append, the search goes on from the state that the header holds. After any other change it
starts again a little before the first changed sample, and what it finds takes over the numbers of
the episodes that were there. Episodes that no changed sample is near stay as they are, since
another model's rule may have found them.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd

from latent_stream.coords.axes import time_dims
from latent_stream.linalg.episode_rule import WINDOW, EpisodeRule
from latent_stream.score_log.episode_peaks import CAUSES, STATISTICS
from latent_stream.score_log.episode_table import (
    Episode,
    Table,
    joined,
    read_episodes,
    read_table,
    rows_of,
    table_variables,
)
from latent_stream.score_log.excursions import SPAN, Consecutive, Learned, Search
from latent_stream.score_log.judged import Events, Judged
from latent_stream.score_log.sample_series import SampleSeries, spans_of

__all__ = ["Episode", "mark_episodes", "read_episodes"]

_MOST_SERIES, _MOST_UNDATED_SAMPLES = 100, 2**18
"""Rules of thumb. More series than this, or more undated samples at once, are taken for pixels."""


def mark_episodes(judged: Judged) -> Events:
    """Write `episode`. The header gets `n_episodes`, the highest number given so far, and
    `n_undecided`, how many of the last samples may yet turn out to be in an episode."""
    header, log = judged.old.header if judged.old else {}, SampleSeries(judged)
    before, n_episodes = header.get("episode_search", {}), header.get("n_episodes", 0)
    if (rule := _rule_for(judged, has_searched=bool(before))) is None:
        return Events()
    kind = rule if isinstance(rule, int) else "learned"
    old, is_same_rule = _old_table(judged), before.get("rule") == kind
    if old and old["is_open"][old["number"] <= judged.last_accepted_episode].any():
        old["is_open"], before = np.zeros_like(old["is_open"]), before | {"state": None}
    first = judged.changes.first
    resumes = is_same_rule and first >= before["next"]
    rescored = not (is_same_rule or judged.pairing.only_new)
    begin = first if resumes else log.restart(_reach(rule), first, old) if is_same_rule else 0
    state = before["state"] if resumes else None
    search: Search = (
        Consecutive(rule, log.n_series, state) if isinstance(rule, int) else Learned(rule, state)
    )
    after_scored = log.search(search, begin) or before.get("next", 0)
    found, logged = np.sort(search.spans(), order=["found_at", "series"]), spans_of(old)

    stays = ~logged["is_open"].astype(bool)
    if judged.old and not resumes:
        found, stays = _changed_only(found, logged, log.changed(begin, rescored), begin, log.size)
    replaced = np.flatnonzero(~stays)
    partners = np.append(replaced, -1)[_partners(found, logged[replaced], log.size)]
    is_new = partners < 0
    numbers = np.append(old.get("number", []), 0)[partners].astype(np.int32)
    numbers[is_new] = n_episodes + 1 + np.arange(is_new.sum())

    undecided = search.undecided()
    known = _known_causes(rows_of(old, replaced), before.get("undecided_peak"))
    earlier = rows_of(old, partners[~is_new]) if resumes and old else {}
    fresh, undecided_peak = _described(log, found, numbers, earlier, undecided, known)
    table = joined(rows_of(old, stays), fresh)
    log.paint(table, int(_stretches(found, numbers, earlier)["first"].min(initial=begin)))

    n_undecided = log.size - min(undecided.values(), default=log.size)
    if log.n_series > 1:  # a series that has fallen silent must not hold up the others for good
        n_undecided = min(n_undecided, _reach(rule))
    entry = {"rule": kind, "next": after_scored, "state": search.state()}
    return Events(
        table_variables(table),
        {
            "n_episodes": n_episodes + int(is_new.sum()),
            "n_undecided": n_undecided,
            "episode_search": entry | {"undecided_peak": undecided_peak},
        },
    )


def _rule_for(judged: Judged, *, has_searched: bool) -> int | EpisodeRule | None:
    """`limits.consecutive`, or else the model's own rule if the samples follow one another."""
    if (count := judged.model.config.limits.consecutive) is not None:
        return count
    samples = judged.inputs.samples
    n_series = math.prod(samples.shape[1:])
    if samples.dims[0] in time_dims(samples.dims, samples.coords, samples.coords):
        is_in_time = n_series <= _MOST_SERIES
    else:
        is_few = samples.size - judged.pairing.begin <= _MOST_UNDATED_SAMPLES
        is_in_time = n_series == 1 and (is_few or has_searched or judged.pairing.only_new)
    return judged.model.episode_rule_or_default if is_in_time else None


def _reach(rule: int | EpisodeRule) -> int:
    """The most samples that an excursion can have before it is an episode."""
    return rule if isinstance(rule, int) else int(rule.longest.max()) + WINDOW


def _old_table(judged: Judged) -> Table:
    """The old log's episodes, at the positions that their samples have in the new log."""
    table = read_table(judged.old.result) if judged.old else {}
    placement, first = judged.pairing.placement, judged.changes.first
    if table and table["last_position"].max() >= first:
        moved = first + np.flatnonzero(placement.sources(slice(first, placement.size))[0] >= 0)
        for name in ("first_position", "last_position"):
            at = table[name]
            table[name] = np.where(at >= first, moved[(at - first).clip(0)], at)
    return table


def _overlaps(spans: np.ndarray, others: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The order of `others`, and for each span (2, k) the range in it of those that it overlaps."""
    order = np.lexsort((others["first"], others["series"]))
    offsets, own = others["series"][order] * size, spans["series"] * size
    low = np.searchsorted(offsets + others["last"][order], own + spans["first"])
    high = np.searchsorted(offsets + others["first"][order], own + spans["last"], side="right")
    return order, np.array([low, high])


def _changed_only(
    found: np.ndarray, logged: np.ndarray, changed: np.ndarray, begin: int, size: int
) -> tuple[np.ndarray, np.ndarray]:
    """The found episodes that count, and which logged ones stay. `changed` starts at `begin`."""
    counts = np.r_[0, changed.cumsum()]

    def is_touched(spans: np.ndarray) -> np.ndarray:
        ends = np.array([spans["first"] - WINDOW, spans["last"] + WINDOW + 1]) - begin
        low, high = counts[ends.clip(0, len(changed))]
        return (high > low) | (spans["is_open"] > 0)

    def meets(spans: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.less(*_overlaps(spans, others, size)[1])

    is_redone = is_touched(logged) & (logged["last"] >= begin)
    found = found[is_touched(found) | meets(found, logged[is_redone])]
    return found, ~(is_redone | meets(logged, found))


def _partners(found: np.ndarray, logged: np.ndarray, size: int) -> np.ndarray:
    """For each found episode, the first logged one that it overlaps and that is still free, or −1.

    `logged` is in the order of the numbers, so episodes that have grown together keep the lower.
    """
    order, (low, high) = _overlaps(found, logged, size)
    partners = np.full(len(found), -1)
    taken: set[int] = set()
    for row in np.flatnonzero(high > low):
        partners[row] = min(set(order[low[row] : high[row]].tolist()) - taken, default=-1)
        taken.add(partners[row])
    return partners


def _stretches(found: np.ndarray, numbers: np.ndarray, earlier: Table) -> np.ndarray:
    """The part of each episode that its row in `earlier` does not cover yet."""
    stretches = found.copy()
    if earlier:
        stretches["first"][np.isin(numbers, earlier["number"])] = earlier["last_position"] + 1
    return stretches


def _known_causes(replaced: Table, undecided_peak: dict[str, Any] | None) -> dict[float, Any]:
    """The signed contributions that earlier runs have worked out, by the excess at their peak."""
    rows = np.flatnonzero(np.isfinite(replaced["contributions"][:, 0])) if replaced else ()
    known = {float(replaced["excess"][i]): [replaced[name][i] for name in CAUSES] for i in rows}
    if undecided_peak:
        names, *numbers = (undecided_peak[name] for name in CAUSES)
        known[undecided_peak["excess"]] = [names, *(np.array(own, float) for own in numbers)]
    return known


def _described(
    log: SampleSeries,
    found: np.ndarray,
    numbers: np.ndarray,
    earlier: Table,
    undecided: dict[int, int],
    known: dict[float, Any],
) -> tuple[Table, dict[str, Any] | None]:
    """The rows of the found episodes, and the causes of the highest undecided sample.

    That sample may become a peak in a run that can no longer read it. `earlier` has the rows of the
    episodes that go on from the last run, in the order of `found`.
    """
    waiting = [(0, undecided[0], log.size - 1, 0, 0)] if undecided and log.n_series == 1 else []
    stretches = np.concatenate([_stretches(found, numbers, earlier), np.array(waiting, SPAN)])
    if not len(stretches):
        return {}, None
    peaks = log.peaks(stretches)
    goes_on = np.flatnonzero(np.isin(numbers, earlier.get("number", ())))
    is_past = peaks.excess[goes_on] <= earlier.get("excess", 0)
    peaks.excess[goes_on[is_past]] = 0
    causes = peaks.causes(log.judged, stretches["series"], known)
    undecided_peak = None
    if waiting and np.isfinite(causes["contributions"][-1, 0]):
        undecided_peak = {"excess": float(peaks.excess[-1])} | {
            name: [None if pd.isna(value) else value for value in own[-1].tolist()]
            for name, own in causes.items()
        }
    if not (k := len(found)):
        return {}, undecided_peak

    peaked = np.where(peaks.excess[:k] > 0, peaks.position[:k], found["last"])
    starts = np.where(np.isin(np.arange(k), goes_on), found["last"], found["first"])
    start, end, peak = log.labels(np.array([starts, found["last"], peaked]))
    table = {
        "number": numbers,
        "first_position": found["first"],
        "last_position": found["last"],
        "start": start,
        "end": end,
        "is_open": found["is_open"] > 0,
        "peak": peak,
        "statistic": np.array(STATISTICS, object)[peaks.which[:k]],
        "excess": peaks.excess[:k],
    } | {name: own[:k] for name, own in causes.items()}
    if log.later.dims:
        places = [log.later.describe(series) for series in found["series"].tolist()]
        table |= {"series": found["series"], "place": np.array(places, object)}
    if earlier:
        table["start"][goes_on] = earlier["start"]
        for name in ("peak", "statistic", "excess", *CAUSES):
            table[name][goes_on[is_past]] = earlier[name][is_past]
    return table, undecided_peak

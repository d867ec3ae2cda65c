"""Finding episodes in series of verdicts, which arrive a stretch at a time.

A search keeps all that it needs of earlier samples in a small state, which the log's header holds
between runs. It passes over samples that were not scored. A log with one sample dimension is one
series, and any other has a series for each position on its later dimensions.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from latent_stream.linalg.episode_rule import WINDOW, EpisodeRule, root

SPAN = np.dtype([(name, int) for name in ("series", "first", "last", "found_at", "is_open")])
"""An episode: its series, its first and last position, and the one at which the rule was met."""
_STEP = 2**12
"""The samples that are examined at once. The work on those after an event is done again."""
_LARGEST_ROOT = 100.0
"""Larger roots, and infinite ones, would cost the running sums their digits."""
_FASTEST_RECOVERY = 2.0
"""The most usual samples that one very low sample counts for."""
_HIGHEST_USUAL_ROOT = 0.95
"""At a very low confidence, the median is no lower than the limit."""
_NEVER = np.iinfo(np.int64).max


class Search(Protocol):
    def add(self, start: int, series: np.ndarray, excess: np.ndarray) -> None:
        """Take T² and Q over their limits (2, n, m), at n positions from `start` in m series."""

    def spans(self) -> np.ndarray:
        """The episodes that were open in the first state or have been found since."""

    def undecided(self) -> dict[int, int]:
        """By series, the first position that later samples may yet draw into an episode."""

    def state(self) -> Any:
        """JSON values from which another search can go on."""


class Consecutive:
    """The search for runs of at least `count` alarms."""

    def __init__(self, count: int, n_series: int, state: list[list[int]] | None) -> None:
        self.count = count
        self.ended: list[np.ndarray] = []
        self.runs = np.zeros((n_series, 4), int)
        """The run of alarms that each series ends in: its length, `first`, `last`, `found_at`."""
        for series, *run in state or ():
            self.runs[series] = run

    def add(self, start: int, series: np.ndarray, excess: np.ndarray) -> None:
        worst = np.fmax(*excess).T
        column, at = np.nonzero(~np.isnan(worst))
        if not at.size:
            return
        alarm, owner, at = worst[column, at] > 1, series[column], at + start
        begins_series = np.r_[True, owner[1:] != owner[:-1]]
        ends_series = np.r_[begins_series[1:], True]
        self._end(owner[begins_series & ~alarm])

        low = np.flatnonzero(alarm & (begins_series | ~np.roll(alarm, 1)))
        high = np.flatnonzero(alarm & (ends_series | ~np.roll(alarm, -1)))
        before, first, _, found_at = (self.runs[owner[low]] * begins_series[low, None]).T
        length, first = before + high - low + 1, np.where(before, first, at[low])
        reached = at[(low + self.count - before - 1).clip(low, high)]
        found_at = np.where(before >= self.count, found_at, reached)
        runs, goes_on = np.column_stack([length, first, at[high], found_at]), ends_series[high]
        self.ended.append(self._spans(owner[low][~goes_on], runs[~goes_on], is_open=False))
        self.runs[owner[ends_series]] = 0
        self.runs[owner[low][goes_on]] = runs[goes_on]

    def _end(self, series: np.ndarray) -> None:
        self.ended.append(self._spans(series, self.runs[series], is_open=False))
        self.runs[series] = 0

    def _spans(self, series: np.ndarray, runs: np.ndarray, *, is_open: bool) -> np.ndarray:
        rows = np.column_stack([series, runs[:, 1:], np.full(len(series), int(is_open))])
        return np.ascontiguousarray(rows[runs[:, 0] >= self.count], int).view(SPAN).ravel()

    def spans(self) -> np.ndarray:
        going_on = self._spans(np.arange(len(self.runs)), self.runs, is_open=True)
        return np.concatenate([*self.ended, going_on])

    def undecided(self) -> dict[int, int]:
        return {series: first for series, n, first, *_ in self.state() if n < self.count}

    def state(self) -> list[list[int]]:
        series = np.flatnonzero(self.runs[:, 0])
        return np.column_stack([series, self.runs[series]]).tolist()


class _Excursion(NamedTuple):
    found_at: int
    first: int
    last: int
    ended_at: int
    """The position at which the statistic was seen to have recovered."""


class _Marks(NamedTuple):
    """An `EpisodeRule` for one statistic, with sizes as roots."""

    usual: float
    level: float
    recovery: float
    longest: float

    @classmethod
    def of(cls, rule: EpisodeRule, which: int) -> _Marks:
        usual, level = root(np.array([rule.usual[which], rule.level[which]])).tolist()
        usual = min(usual, _HIGHEST_USUAL_ROOT)
        return cls(usual, level, rule.recovery[which], rule.longest[which])

    @property
    def far(self) -> float:
        """A root over this shows a large fault. It and `aftermath` were chosen in trials."""
        return self.level + (self.level - self.usual) / 4

    @property
    def aftermath(self) -> int:
        return int(3 * self.recovery)


@dataclass
class _Statistic:
    """Follows the roots y of T² or of Q through one series, with Page's cumulative sums.

    An excursion is a stretch in which S = max(S + y − 1, 0) stays above 0. Once it has met the
    rule, the sum D = max(D + (m − y)/(m − u), 0) takes over, where u is the usual root and m lies
    halfway from there to the limit. Usual samples thus add 1, and samples near the limit take
    away. The excursion has ended when D reaches `recovery`, and its last sample is the last alarm
    at which D was 0. In the aftermath of a large fault, an alarm must also pass the rule's level,
    since a healthy plant that moves slowly may well come back to a little over the limit.
    """

    recent: list[float] = field(default_factory=list)
    """The roots before the next one in its window."""
    total: float = 0
    """S or D."""
    length: int = 0
    """The samples since S was 0. While D has taken over, those since one was far over the limit."""
    first: int = -1
    last: int = -1
    found_at: int = -1
    """The first and last position of the excursion, and where it met the rule, or −1."""

    def add(self, at: np.ndarray, y: np.ndarray, marks: _Marks) -> list[_Excursion]:
        """Take the roots at some positions, and return the excursions that have ended."""
        padded = np.r_[self.recent or [marks.usual] * (WINDOW - 1), y]
        self.recent = padded[1 - WINDOW :].tolist()
        is_high = np.convolve(padded, np.ones(WINDOW), "valid") > WINDOW * marks.level
        ended, done = [], 0
        while done < len(y):
            part = slice(done, done + _STEP)
            if self.found_at < 0:
                done += self._watch(at[part], y[part], is_high[part], marks)
                continue
            done += self._follow(at[part], y[part], marks)
            if self.total >= marks.recovery:
                ended.append(_Excursion(self.found_at, self.first, self.last, int(at[done - 1])))
                self.total, self.length, self.first, self.last, self.found_at = 0, 0, -1, -1, -1
        return ended

    def _watch(self, at: np.ndarray, y: np.ndarray, is_high: np.ndarray, marks: _Marks) -> int:
        """Go on until the rule is met, and return the number of samples used."""
        totals = _page_sums(self.total, y - 1)
        lengths = _run_lengths(totals > 0, self.length)
        is_met = (y > 1) & (totals > 0) & (is_high | (lengths >= marks.longest))
        end = _first_or_end(is_met)
        self.total, self.length = float(totals[end]), int(lengths[end])
        if self.length <= end + 1:
            self.first = int(at[end + 1 - self.length]) if self.length else -1
        if is_met[end]:
            self.total, self.last, self.found_at = 0, int(at[end]), int(at[end])
            self.length = 0 if y[end] > marks.far else marks.aftermath
        return end + 1

    def _follow(self, at: np.ndarray, y: np.ndarray, marks: _Marks) -> int:
        """Go on until the statistic has recovered, and return the number of samples used."""
        gains = np.minimum((1 + marks.usual - 2 * y) / (1 - marks.usual), _FASTEST_RECOVERY)
        totals = _page_sums(self.total, gains)
        since_far = _run_lengths(y <= marks.far, self.length)
        end = _first_or_end(totals >= marks.recovery)
        is_inside = (totals == 0) & (y > np.where(since_far < marks.aftermath, marks.level, 1))
        if (inside := np.flatnonzero(is_inside[: end + 1])).size:
            self.last = int(at[inside[-1]])
        self.total, self.length = float(totals[end]), int(since_far[end])
        return end + 1


def _run_lengths(flags: np.ndarray, before: int) -> np.ndarray:
    """How many flags in a row are set at each place, if `before` were set ahead of the first."""
    steps = np.arange(len(flags))
    return steps - np.maximum.accumulate(np.where(flags, -1 - before, steps))


def _page_sums(start: float, steps: np.ndarray) -> np.ndarray:
    """Sₜ = max(Sₜ₋₁ + stepₜ, 0): the plain sum, less its lowest point below 0 so far."""
    sums = start + np.cumsum(steps)
    return sums - np.minimum.accumulate(np.minimum(sums, 0))


def _first_or_end(flags: np.ndarray) -> int:
    return int(flags.argmax()) if flags.any() else len(flags) - 1


class _Series:
    """Joins the excursions of T² and Q that go on at the same time into episodes."""

    def __init__(self, state: dict[str, Any] | None = None) -> None:
        state = state or {"statistics": [{}, {}], "earliest": 0, "open": []}
        self.statistics = [_Statistic(**own) for own in state["statistics"]]
        self.earliest: int = state["earliest"]
        """The position after the episodes that earlier searches saw to their end."""
        self.ended = [_Excursion(*own) for own in state["open"]]

    def episodes(self) -> list[_Excursion]:
        going_on = [
            _Excursion(own.found_at, own.first, own.last, _NEVER)
            for own in self.statistics
            if own.found_at >= 0
        ]
        joined: list[_Excursion] = []
        for own in sorted(self.ended + going_on):
            if joined and own.found_at <= (before := joined[-1]).ended_at:
                last, ended_at = max(before.last, own.last), max(before.ended_at, own.ended_at)
                joined[-1] = before._replace(last=last, ended_at=ended_at)
            else:
                earliest = joined[-1].last + 1 if joined else self.earliest
                joined.append(own._replace(first=max(own.first, earliest)))
        return joined

    def undecided(self) -> int | None:
        episodes = self.episodes()
        after = episodes[-1].last + 1 if episodes else self.earliest
        if episodes and episodes[-1].ended_at == _NEVER:
            return after
        firsts = [own.first for own in self.statistics if own.first >= 0]
        return max(min(firsts), after) if firsts else None

    def state(self) -> dict[str, Any]:
        """An open episode is kept as an excursion that just reaches those that are going on."""
        episodes, reach = self.episodes(), max(own.found_at for own in self.statistics)
        closed = [own.last + 1 for own in episodes if own.ended_at != _NEVER]
        return {
            "statistics": [asdict(own) for own in self.statistics],
            "earliest": max(closed, default=self.earliest),
            "open": [[*own[:3], reach] for own in episodes if own.ended_at == _NEVER],
        }


class Learned:
    """The search by an `EpisodeRule`."""

    def __init__(self, rule: EpisodeRule, state: dict[str, Any] | None) -> None:
        self.rule = rule
        self.series = defaultdict(_Series, {int(k): _Series(v) for k, v in (state or {}).items()})

    def add(self, start: int, series: np.ndarray, excess: np.ndarray) -> None:
        for number, values in zip(series.tolist(), np.moveaxis(excess, 2, 0), strict=True):
            if not (at := np.flatnonzero(~np.isnan(np.fmax(*values)))).size:
                continue
            own = self.series[number]
            for which, statistic in enumerate(own.statistics):
                y = np.minimum(root(values[which, at]), _LARGEST_ROOT)
                own.ended += statistic.add(at + start, y, _Marks.of(self.rule, which))

    def spans(self) -> np.ndarray:
        found = [
            (number, own.first, own.last, own.found_at, own.ended_at == _NEVER)
            for number, series in self.series.items()
            for own in series.episodes()
        ]
        return np.array(found, SPAN)

    def undecided(self) -> dict[int, int]:
        firsts = {number: series.undecided() for number, series in self.series.items()}
        return {number: first for number, first in firsts.items() if first is not None}

    def state(self) -> dict[str, Any]:
        return {str(number): series.state() for number, series in self.series.items()}

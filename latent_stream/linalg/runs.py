"""Runs of consecutive samples that are empty or frozen, or in which a feature is dead or stuck.

Empty samples are passed over in the search for the other kinds, and frozen ones in the search for
dead and stuck features. An outage is thus one run, and does not cut a longer fault in two.
A run of repeats begins with the first sample that repeats, not with the one that it repeats.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

KINDS = EMPTY, FROZEN, DEAD, STUCK = range(4)
RUN = np.dtype(
    [("kind", "i1"), ("column", "i4"), ("start", "i8"), ("stop", "i8"), ("length", "i8")]
)
"""`length` leaves out the samples that are passed over. Runs of whole samples have column 0."""
_SHALLOW = 16
"""Most runs at an end of a tile are shorter than this, so only these rows are searched at first."""
_SPARSE = 64
"""With fewer hits than one in this many cells, sorting them is quicker than scanning the cells."""


def no_runs() -> np.ndarray:
    return np.zeros(0, RUN)


def runs_of(kind: int, columns: np.ndarray, rows: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """The runs between the places `ends` (2, k) among the samples whose numbers are `rows`."""
    runs = np.empty(len(columns), RUN)
    runs["kind"], runs["column"], runs["length"] = kind, columns, ends[1] - ends[0]
    runs["start"], runs["stop"] = rows[ends[0]], rows[ends[1] - 1] + 1
    return runs


def keys(runs: np.ndarray) -> np.ndarray:
    """One number for each pair of kind and column."""
    return runs["column"].astype(np.int64) * len(KINDS) + runs["kind"]


def longest_runs(hits: np.ndarray) -> np.ndarray:
    """The most consecutive true rows in each column of `hits` (n, p), in 2·log₂(longest) steps.

    Level k marks where 2ᵏ true rows begin. The lengths are then found bit by bit from the highest
    level down, as in a binary search. Eight columns share a byte.
    """
    n, p = hits.shape
    levels = [np.packbits(hits, 1)]
    while (step := 2 ** (len(levels) - 1)) < len(levels[-1]) and levels[-1].any():
        levels.append(levels[-1][:-step] & levels[-1][step:])
    lengths, begins = np.zeros(p, np.int64), np.full((n + 1, levels[0].shape[1]), 255, np.uint8)
    for k, level in reversed(list(enumerate(levels))):
        longer = level & begins[2**k :]
        found = np.bitwise_or.reduce(longer, 0)
        begins &= ~found
        begins[: len(longer)] |= longer
        lengths += np.unpackbits(found, count=p).astype(np.int64) << k
    return lengths


def _sparse_runs(kind: int, hits: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """All runs of true rows in the columns of `hits` (n, p), of which there is at least one."""
    places, columns = np.divmod(np.flatnonzero(hits), hits.shape[1])
    height = len(hits) + 1  # so that no run goes on into the next column
    cells = np.sort(columns * height + places)
    firsts = np.flatnonzero(np.diff(cells, prepend=-2) > 1)
    columns, starts = np.divmod(cells[firsts], height)
    stops = starts + np.diff(firsts, append=len(cells))
    return runs_of(kind, columns, rows, np.array([starts, stops]))


def _take_leading(hits: np.ndarray) -> np.ndarray:
    """How many rows each column begins with that are true. Those are set to false.

    No column may be true throughout.
    """
    depth = _SHALLOW
    while hits[:depth].all(0).any():
        depth *= 4
    top = hits[:depth]
    lengths = top.argmin(0)
    top &= np.arange(len(top))[:, None] >= lengths
    return lengths


@dataclass
class Stretch:
    """Consecutive samples, with what is needed to continue the runs at either end."""

    start: int
    stop: int
    ends: np.ndarray = field(default_factory=lambda: np.full((len(KINDS), 2), -1))
    """For each kind, the first sample that was searched and the one after the last, or −1."""
    runs: np.ndarray = field(default_factory=no_runs)
    """The runs that touch those ends."""
    first_row: int = -1
    """The first sample that is not empty. Its kinds are known once the one before it is."""
    first: np.ndarray | None = None
    last: np.ndarray | None = None
    """The values of that sample, and of the last one that is not empty."""

    def is_at_start(self, runs: np.ndarray) -> np.ndarray:
        return runs["start"] == self.ends[runs["kind"], 0]

    def is_at_end(self, runs: np.ndarray) -> np.ndarray:
        return runs["stop"] == self.ends[runs["kind"], 1]


@dataclass
class RunSearch:
    """What has been found in some stretches of samples, which may come in any order."""

    limits: np.ndarray | None = None
    """(4, p): runs longer than these are kept. Without limits, only `longest` is."""
    longest: np.ndarray | None = None
    """(4, p): among the runs that touch no end of a stretch."""
    long: list[np.ndarray] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)

    def add(
        self, start: int, stop: int, rows: np.ndarray, x: np.ndarray, empty: np.ndarray
    ) -> None:
        """Search the values `x` of the samples `rows`, which are all that count in a range."""
        stretch = Stretch(start, stop)
        self._search(stretch, EMPTY, empty[:, None].copy(), rows)
        if empty.any():
            rows, x = rows[~empty], x[~empty]
        if len(rows):
            self._compare(stretch, rows[1:], x)
            stretch.first_row, stretch.first, stretch.last = int(rows[0]), x[0].copy(), x[-1].copy()
        self.stretches.append(stretch)
        if len(self.stretches) > 1 and self.stretches[-2].stop == start:
            self.stretches[-2:] = [self._joined(*self.stretches[-2:])]

    def merged(self, other: RunSearch) -> RunSearch:
        """Both together, with neighbouring stretches joined. Neither is changed."""
        found = [own.longest for own in (self, other) if own.longest is not None]
        limits = other.limits if self.limits is None else self.limits
        both = RunSearch(limits, np.max(found, 0) if found else None, self.long + other.long)
        for stretch in sorted(self.stretches + other.stretches, key=lambda own: own.start):
            if both.stretches and both.stretches[-1].stop == stretch.start:
                stretch = both._joined(both.stretches.pop(), stretch)
            both.stretches.append(stretch)
        return both

    def following(self, before: np.ndarray | None) -> tuple[RunSearch, Stretch]:
        """The finished search and its one stretch, given the values of the sample before it.

        Without those, the search for repeats begins after the first sample.
        """
        done = self.merged(RunSearch())
        (stretch,) = done.stretches
        early = Stretch(stretch.start, stretch.start, last=before)
        if before is None and stretch.first is not None:
            done._search(early, DEAD, np.isnan(stretch.first)[None], np.array([stretch.first_row]))
        return done, done._joined(early, stretch)

    def _compare(self, stretch: Stretch, rows: np.ndarray, x: np.ndarray) -> None:
        """Search the samples `rows`, whose values are those of `x` after its first."""
        if not len(rows):
            return
        same = x[1:] == x[:-1]
        gaps = np.isnan(x) if np.isnan(x.min()) else np.zeros((len(x), 0), bool)
        unchanged = same | gaps[1:] & gaps[:-1] if gaps.size else same
        frozen = unchanged[:, 0] & unchanged[:, -1]
        frozen[frozen] = unchanged[frozen].all(1)
        self._search(stretch, FROZEN, frozen[:, None].copy(), rows)
        live = ~frozen if frozen.any() else slice(None)
        self._search(stretch, DEAD, gaps[1:][live], rows[live])
        self._search(stretch, STUCK, same[live], rows[live])

    def _search(self, stretch: Stretch, kind: int, hits: np.ndarray, rows: np.ndarray) -> None:
        """Find the runs of true rows in the columns of `hits` (n, p), which is overwritten."""
        if not (n := len(rows)):
            return
        stretch.ends[kind] = rows[0], rows[-1] + 1
        if not (n_hits := np.count_nonzero(hits)):
            return
        if n_hits * _SPARSE < hits.size:
            runs = _sparse_runs(kind, hits, rows)
            at_an_end = stretch.is_at_start(runs) | stretch.is_at_end(runs)
            stretch.runs = np.concatenate([stretch.runs, runs[at_an_end]])
            self._keep(runs[~at_an_end])
            return
        if (whole := hits.all(0)).any():
            hits &= ~whole
        heads, tails = _take_leading(hits) + n * whole, _take_leading(hits[::-1])
        found = [stretch.runs]
        for ends in (np.array([0 * heads, heads]), np.array([n - tails, 0 * tails + n])):
            columns = np.flatnonzero(ends[1] > ends[0])
            found.append(runs_of(kind, columns, rows, ends[:, columns]))
        stretch.runs = np.concatenate(found)
        if not hits.any():
            return
        longest = longest_runs(hits)
        if self.limits is None:
            self._note_longest(np.array(kind), np.arange(len(longest)), longest)
            return
        columns = np.flatnonzero(longest > self.limits[kind, : len(longest)])
        # Every column now begins and ends with false, so its changes come in pairs.
        among, changes = np.nonzero(np.diff(hits[:, columns].T))
        self._keep(runs_of(kind, columns[among[::2]], rows, changes.reshape(-1, 2).T + 1))

    def _note_longest(self, kinds: np.ndarray, at: np.ndarray, lengths: np.ndarray) -> None:
        assert self.longest is not None
        np.maximum.at(self.longest, (kinds, at), lengths)

    def _keep(self, runs: np.ndarray) -> None:
        """Take note of runs that have ended on both sides."""
        if self.limits is None:
            self._note_longest(runs["kind"], runs["column"], runs["length"])
        elif (is_long := runs["length"] > self.limits[runs["kind"], runs["column"]]).any():
            self.long.append(runs[is_long])

    def _joined(self, early: Stretch, late: Stretch) -> Stretch:
        seam = Stretch(late.start, late.start)
        if early.last is not None and late.first is not None:
            self._compare(seam, np.array([late.first_row]), np.array([early.last, late.first]))
        ends, runs = early.ends, early.runs
        for part in (seam, late):
            ends, runs = _continued(ends, runs, part)
        opening = late if early.first is None else early
        last = early.last if late.last is None else late.last
        both = Stretch(early.start, late.stop, ends, runs, opening.first_row, opening.first, last)
        if not (at_an_end := both.is_at_start(runs) | both.is_at_end(runs)).all():
            self._keep(runs[~at_an_end])
            both.runs = runs[at_an_end]
        return both


def merged_searches(searches: Iterable[RunSearch | None]) -> RunSearch | None:
    given = [search for search in searches if search]
    return functools.reduce(RunSearch.merged, given) if given else None


def _continued(ends: np.ndarray, runs: np.ndarray, late: Stretch) -> tuple[np.ndarray, np.ndarray]:
    """The `Stretch.ends` and the runs of some samples together with those that follow them."""
    following = late.runs
    if len(runs) and len(following):
        tails = np.flatnonzero(runs["stop"] == ends[runs["kind"], 1])
        heads = np.flatnonzero(late.is_at_start(following))
        _, left, right = np.intersect1d(keys(runs)[tails], keys(following)[heads], True, True)
        runs, joining = runs.copy(), following[heads[right]]
        runs["stop"][tails[left]] = joining["stop"]
        runs["length"][tails[left]] += joining["length"]
        following = np.delete(following, heads[right])
    starts = np.where(ends[:, 0] < 0, late.ends[:, 0], ends[:, 0])
    both = np.concatenate([runs, following]) if len(following) else runs
    return np.column_stack([starts, np.maximum(ends[:, 1], late.ends[:, 1])]), both

"""A log that is being built, as the series of verdicts that the search for episodes reads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from latent_stream.linalg.episode_rule import WINDOW
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.matrix.data_matrix import flat_positions
from latent_stream.matrix.field import Region
from latent_stream.score_log.episode_peaks import STATISTICS, Peaks
from latent_stream.score_log.episode_table import Table
from latent_stream.score_log.excursions import SPAN, Search
from latent_stream.score_log.judged import Judged
from latent_stream.score_log.staged import leading_span

_SAME_EXCESS = 1e-6
"""A sample whose T² and Q over their limits have moved by less than this share has not changed."""


def spans_of(table: Table) -> np.ndarray:
    spans = np.zeros(len(table.get("number", ())), SPAN)
    if table:
        spans["first"], spans["last"] = table["first_position"], table["last_position"]
        spans["series"], spans["is_open"] = table.get("series", 0), table["is_open"]
    return spans


def _over_limits(read: Callable[[str], np.ndarray]) -> np.ndarray:
    """T² and Q over their limits (2, ...), with NaN for a sample that has no verdict."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.array([read(name) / read(f"sample_{name}_limit") for name in STATISTICS])


@dataclass(frozen=True)
class SampleSeries:
    """The new log, read a chunk at a time as positions by series."""

    judged: Judged

    @property
    def size(self) -> int:
        return self.judged.pairing.placement.size

    @cached_property
    def later(self) -> Coordinates:
        """The sample dimensions after the leading one."""
        samples = self.judged.pairing.samples
        return Coordinates({dim: samples.sizes[dim] for dim in samples.dims[1:]}, samples.coords)

    @property
    def n_series(self) -> int:
        return self.later.size

    def _regions(self, begin: int) -> list[Region]:
        """The whole chunks that have a position from `begin` on."""
        grid = self.judged.staged.target.grid
        return grid.regions(grid.floor(begin, above=-1)) if begin < self.size else []

    def _series(self, region: Region) -> np.ndarray:
        return flat_positions(self.later.sizes, region)

    def _read(self, region: Region, name: str) -> np.ndarray:
        span = leading_span(region)
        return self.judged.staged.read(region, name).reshape(span.stop - span.start, -1)

    def _excess(self, region: Region) -> np.ndarray:
        return _over_limits(partial(self._read, region))

    def search(self, search: Search, begin: int) -> int:
        """Search from `begin` on. The result is the position after the last verdict, or else 0."""
        after = 0
        for region in self._regions(begin):
            start = max(begin, leading_span(region).start)
            excess = self._excess(region)[:, start - leading_span(region).start :]
            search.add(start, self._series(region), excess)
            if (scored := np.flatnonzero(~np.isnan(excess[1]).all(1))).size:
                after = max(after, start + int(scored[-1]) + 1)
        return after

    def restart(self, reach: int, first: int, old: Table) -> int:
        """A position that is `reach` verdicts before `first`, and outside the `old` episodes."""
        begin, counts = first, np.zeros(self.n_series, int)
        grid = self.judged.staged.target.grid
        while begin > 0 and counts.min() < reach:
            low = grid.floor(begin - 1, above=-1)
            for region in grid.regions(low, grid.advance(low, 1)):
                scored = ~np.isnan(self._excess(region)[1, : begin - low])
                counts[self._series(region)] += scored.sum(0)
            begin = low + (max(int(counts.min()) - reach, 0) if self.n_series == 1 else 0)
        spans = spans_of(old)
        spans["last"][spans["is_open"] > 0] = self.size
        while (around := (spans["first"] - WINDOW < begin) & (spans["last"] >= begin)).any():
            if (begin := int(spans["first"][around].min()) - WINDOW) <= 0:
                return 0
        return begin

    def changed(self, begin: int, rescored: bool) -> np.ndarray:
        """Which positions from `begin` on have other verdicts than in the old log.

        With `rescored`, all that the input has count as such.
        """
        judged, changed = self.judged, np.zeros(self.size - begin, bool)
        assert judged.old is not None
        logged = judged.old.samples(judged.staged.schema)
        for region in self._regions(begin):
            span = leading_span(region)
            logged_at, given_at = judged.pairing.placement.sources(span)
            new = self._excess(region)
            old = _over_limits(partial(logged.read, at=logged_at, region=region))
            is_same = np.isclose(new, old.reshape(new.shape), _SAME_EXCESS, 0, equal_nan=True)
            differs = ~is_same.all((0, 2))
            differs |= rescored & (given_at >= 0)
            start = max(begin, span.start)
            changed[start - begin : span.stop - begin] |= differs[start - span.start :]
        return changed

    def _owners(self, region: Region, spans: np.ndarray) -> np.ndarray:
        """(n, m): the index of the span that each sample of a region is in, or −1."""
        span, series = leading_span(region), self._series(region)
        meets = (spans["first"] < span.stop) & (spans["last"] >= span.start)
        rows = np.flatnonzero(meets & np.isin(spans["series"], series))
        columns = np.searchsorted(series, spans["series"][rows])
        steps = np.zeros((span.stop - span.start + 1, len(series)), int)
        for ends, sign in ((spans["first"][rows], 1), (spans["last"][rows] + 1, -1)):
            places = ends.clip(span.start, span.stop) - span.start, columns
            np.add.at(steps, places, sign * (rows + 1))
        return steps[:-1].cumsum(0) - 1

    def peaks(self, stretches: np.ndarray) -> Peaks:
        peaks = Peaks.none(len(stretches))
        for region in self._regions(int(stretches["first"].min())):
            if ((owners := self._owners(region, stretches)) >= 0).any():
                peaks.add(self.judged.staged, region, self._excess(region), owners)
        return peaks

    def paint(self, table: Table, begin: int) -> None:
        """Bring `episode` into line with the table, from `begin` on."""
        spans, numbers = spans_of(table), np.append(table.get("number", []), 0).astype(np.int32)
        for region in self._regions(begin):
            values = numbers[self._owners(region, spans)]
            if not np.array_equal(values, self._read(region, "episode")):
                self.judged.staged.write(region, {"episode": values.ravel()})

    def labels(self, positions: np.ndarray) -> np.ndarray:
        """The labels of the leading dimension at these positions, or else the positions."""
        pairing, grid = self.judged.pairing, self.judged.staged.target.grid
        if pairing.labels is None:
            return positions
        wanted, inverse = np.unique(positions, return_inverse=True)
        sources = [
            np.array(pairing.placement.sources(slice(own[0], own[-1] + 1)))[:, own - own[0]]
            for own in np.split(wanted, np.searchsorted(wanted, grid.lead[1:-1]))
            if own.size
        ]
        values = pairing.labels.decoded(*np.hstack(sources)).values
        return values[inverse].reshape(positions.shape)

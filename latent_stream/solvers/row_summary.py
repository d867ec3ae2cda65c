"""What a pass over rows finds: the moments of the complete rows, and a record of the others."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from latent_stream.inputs.gaps import Counts
from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.moments import Moments
from latent_stream.linalg.runs import RunSearch
from latent_stream.linalg.scaling import ColumnStats
from latent_stream.solvers.problem import Problem, Subset, earliest
from latent_stream.solvers.row_sample import RowSample


@dataclass
class IncompleteRows:
    """The rows that are not in the moments. Those with gaps are recorded, and the rest counted."""

    stats: ColumnStats | None = None
    """The column statistics of the rows with gaps."""
    kept: list[np.ndarray] = field(default_factory=list)
    """Some or all of them, each row followed by its weight."""
    weight: float = 0.0
    first_gap: tuple[int, int] | None = None
    n_gappy: int = 0
    n_empty: int = 0
    n_without_y: int = 0
    n_zero_weight: int = 0
    spans: list[tuple[int, int]] = field(default_factory=list)
    """The first and the last flat number of runs of rows, between which all with gaps lie."""
    is_withheld: bool = False
    """Whether the values of some were left out of a saved summary, and must be read again."""

    @property
    def n_kept(self) -> int:
        return sum(map(len, self.kept))

    def merge(self, other: IncompleteRows, capacity: int) -> IncompleteRows:
        """Both together, keeping at most `capacity` rows."""
        mine, theirs, kept, room = self.stats, other.stats, list(self.kept), capacity - self.n_kept
        for rows in other.kept:
            if room > 0:
                kept.append(rows[:room])
                room -= len(rows)
        return IncompleteRows(
            mine.merge(theirs) if mine and theirs else mine or theirs,
            kept,
            self.weight + other.weight,
            earliest(self.first_gap, other.first_gap),
            self.n_gappy + other.n_gappy,
            self.n_empty + other.n_empty,
            self.n_without_y + other.n_without_y,
            self.n_zero_weight + other.n_zero_weight,
            self.spans + other.spans,
            self.is_withheld or other.is_withheld,
        )

    def withheld(self) -> IncompleteRows:
        """With the counts and the places of the rows, but nothing of their values."""
        if self.stats is None:
            return self
        stats = replace(ColumnStats.empty(len(self.stats.count)), count=self.stats.count)
        return replace(self, stats=stats, kept=[], is_withheld=True)


@dataclass
class RowSummary:
    """The complete rows' moments, and the other rows beside them."""

    moments: Moments[Any]
    seen: np.ndarray
    """Per column, how many rows of the moments have a value there."""
    incomplete: IncompleteRows = field(default_factory=IncompleteRows)
    sample: RowSample = field(default_factory=RowSample)
    runs: RunSearch | None = None

    @property
    def blank(self) -> np.ndarray:
        """The columns without any value."""
        return self.seen + (self.incomplete.stats.count if self.incomplete.stats else 0) == 0

    @property
    def holds_all_gaps(self) -> bool:
        return self.incomplete.n_kept == self.incomplete.n_gappy

    def keeping(self, capacity: int) -> RowSummary:
        """With at most this many of the rows with gaps."""
        return replace(self, incomplete=IncompleteRows().merge(self.incomplete, capacity))

    def prepare(self, problem: Problem, subset: Subset) -> Prepared:
        """The statistics of the training samples, with the rows that have gaps if those train."""
        moments, incomplete = self.moments, self.incomplete
        weight = (self.seen > 0) * moments.weight
        stats = ColumnStats(self.seen, weight, moments.mean, moments.product.diagonal)
        counts = Counts(
            moments.count,
            moments.weight,
            incomplete.n_empty,
            incomplete.n_without_y,
            incomplete.n_zero_weight,
        )
        if incomplete.stats:
            n_gaps = int((incomplete.n_gappy - incomplete.stats.count)[~self.blank].sum())
            counts = replace(
                counts,
                n_gappy=incomplete.n_gappy,
                n_gaps=n_gaps,
                first_gap=incomplete.first_gap,
                gap_spans=np.array(sorted(map(tuple, incomplete.spans))),
            )
            if not problem.config.model.drops_gaps:
                stats = stats.merge(incomplete.stats)
                counts = replace(
                    counts,
                    n_samples=moments.count + incomplete.n_gappy,
                    weight=moments.weight + incomplete.weight,
                )
        return Prepared.of(problem.inputs, problem.config, subset.steps, stats, counts)

    def other_rows(self, with_gaps: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The rows, and their weights, that the scatter matrix lacks.

        It is centred on the complete rows' mean. About any other centre they have one more row:
        that mean, with all their weight. The rows with gaps follow it.
        """
        mean = np.append(self.moments.mean, self.moments.weight)
        rows = np.vstack([mean, *(self.incomplete.kept if with_gaps else [])])
        return rows[:, :-1], rows[:, -1]

"""The pass over rows behind the covariance and stream solvers.

Complete rows go into moments. Rows with scattered gaps are set aside, and kept while they fit.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from latent_stream.engine.disclosure import RowCounts
from latent_stream.engine.reduction import Passes, PassOptions
from latent_stream.inputs.buffers import extras_of_groups, fold_groups, trains
from latent_stream.linalg.centring import CompleteRows
from latent_stream.linalg.moments import Moments
from latent_stream.linalg.runs import RunSearch, merged_searches
from latent_stream.linalg.scaling import ColumnStats
from latent_stream.linalg.scatter import ScatterMatrix, TsqrFactor
from latent_stream.linalg.vector_products import VectorProducts
from latent_stream.matrix.data_matrix import (
    FOLD,
    WEIGHT,
    Block,
    DataMatrix,
    Tile,
    product_rows,
    tile_rows,
    vector_product_rows,
)
from latent_stream.solvers.problem import (
    REST,
    Subset,
    span_of,
    weights_of,
)
from latent_stream.solvers.row_sample import RowSample, RowSampler
from latent_stream.solvers.row_summary import IncompleteRows, RowSummary
from latent_stream.solvers.run_search import Watch
from latent_stream.solvers.screening import Screened
from latent_stream.solvers.shared_by_folds import SharedByFolds

Precision = Literal["pilot", "single", "double", "qr"]
"""Of the products: float32, float64 or a QR factor. A pilot tries float32 on the first blocks."""
_AUDIT_EVERY = 40
"""One float32 tile in this many is repeated in float64 to measure the error, at 5% of the time."""
_PILOT_AUDIT_ROWS = 2**14
"""The rows of a pilot that are computed both ways. A rule of thumb."""
_MOST_SPANS = 16
"""Of rows with gaps in a tile, and the rows between two. More would spare little reading."""


Groups = dict[int, RowSummary]
"""A summary for each of the `fold_groups`: without buffers, each fold and all other rows."""


@dataclass(frozen=True)
class RowMoments(SharedByFolds[Groups]):
    """The mean and the scatter matrix of [X Y], for each of `folds` and for the other rows."""

    subset: Subset
    precision: Precision = "double"
    test_vectors: np.ndarray | None = None
    """If given, only the scatter matrix's products with these are accumulated."""
    folds: range = range(0)
    blank: np.ndarray | None = None
    """The columns without any value. Until that is known, each tile guesses from itself."""
    capacity: int = field(default=0, compare=False)
    """Rows with gaps that each summary may keep."""
    sampler: RowSampler | None = field(default=None, compare=False)
    allows_single: Callable[[RowSummary], bool] | None = field(default=None, compare=False)
    watch: Watch | None = field(default=None, compare=False)

    @property
    def label(self) -> str:
        if self.test_vectors is not None:
            return "products"
        return "QR" if self.precision == "qr" else "moments"

    @property
    def options(self) -> PassOptions:
        """Moments are cumulative unless a step learns from the data, since an append changes it."""
        learns = any(step.n_sums for step in self.subset.steps)
        return PassOptions(
            without_rows=self.without_rows if self.test_vectors is None and not learns else None,
            after_pilot=self.after_pilot if self.precision == "pilot" else None,
        )

    def without_rows(self, summary: Groups) -> tuple[Groups, RowCounts]:
        """The summary as a model may hold it, and the number of rows in each fold's moments."""
        groups = {
            fold: replace(own, incomplete=own.incomplete.withheld(), sample=RowSample(), runs=None)
            for fold, own in summary.items()
        }
        return groups, RowCounts.of({fold: own.moments for fold, own in summary.items()})

    def after_pilot(self, summary: Groups) -> RowMoments:
        assert self.allows_single is not None
        single = bool(summary) and self.allows_single(self.joined(summary.values()))
        return replace(self, precision="single" if single else "double")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"allows_single": None}

    def start(self, matrix: DataMatrix) -> Groups:
        return {}

    def _empty(self, width: int) -> RowSummary:
        kind = TsqrFactor if self.precision == "qr" else ScatterMatrix
        product: Any = (
            kind.zeros(width)
            if self.test_vectors is None
            else VectorProducts.zeros(*self.test_vectors.shape)
        )
        return RowSummary(Moments(product, np.zeros(width)), np.zeros(width, np.int64))

    def add(self, summary: Groups, block: Block) -> Groups:
        width, n = block.matrix.width, len(block.rows)
        groups = fold_groups(block.extras, self.folds) if self.folds else np.full(n, REST)
        rows = product_rows(width) if self.test_vectors is None else vector_product_rows(width)
        for group in np.unique(groups).tolist() if self.folds else [REST]:
            own = summary[group] = summary.get(group) or self._empty(width)
            among = groups == group
            weighted = block.extras[WEIGHT] > 0 if WEIGHT in block.extras else np.True_
            own.incomplete.n_zero_weight += int((among & ~weighted).sum())
            own.incomplete.n_without_y += int((among & weighted & ~block.has_y).sum())
            for tile in self.subset.tiles(block, among, rows):
                self.add_tile(own, tile, block.rows[tile.at])
        if self.sampler and self.subset.held_out is None:
            own.sample += self.sampler.take(block, self.subset.tiles)
        if self.watch and self.subset.held_out is None:
            runs = _take_runs(summary) or self.watch.start(block.matrix)
            own.runs = self.watch.add(runs, block)
        return summary

    def add_tile(self, summary: RowSummary, tile: Tile, numbers: np.ndarray) -> None:
        """Add preprocessed rows, whose flat numbers in the data are `numbers`."""
        screened = Screened.of(tile, self.blank)
        self._keep_incomplete(summary, screened, numbers)
        if complete := screened.complete_rows():
            self._accumulate(summary, complete)

    def _keep_incomplete(
        self, summary: RowSummary, screened: Screened, numbers: np.ndarray
    ) -> None:
        """Count a tile's empty rows, and record those with gaps."""
        tile, places = screened.tile, np.flatnonzero(screened.gappy)
        summary.incomplete.n_empty += int(screened.empty.sum())
        if places.size:
            summary.incomplete.spans += _spans(numbers[places])
        step = tile_rows(len(screened.blank), 1)
        for at in (places[i : i + step] for i in range(0, len(places), step)):
            rows = np.column_stack([tile.x[at], tile.y[at], weights_of(tile)[at]])
            first = int(numbers[at[0]]), int((np.isnan(rows[0, :-1]) & ~screened.blank).argmax())
            stats = ColumnStats.of(rows[:, :-1], rows[:, -1])
            found = IncompleteRows(stats, [rows], rows[:, -1].sum(), first, len(rows))
            summary.incomplete = summary.incomplete.merge(found, self.capacity)

    def _accumulate(self, summary: RowSummary, rows: CompleteRows) -> None:
        moments = summary.moments
        known = moments.product.rounding if isinstance(moments.product, ScatterMatrix) else None
        summary.seen += len(rows) if rows.blank is None else len(rows) * ~rows.blank
        if self.test_vectors is not None:
            moments.add_vector_products(rows, self.test_vectors)
        elif self.precision == "single":
            due = known and known.single_rows > _AUDIT_EVERY * (known.audited_rows + len(rows))
            moments.add_single(rows, audit=bool(due))
        elif self.precision == "pilot" and not (known and known.audited_rows >= _PILOT_AUDIT_ROWS):
            moments.add_single(rows, audit=True)
        else:
            moments.add(rows)

    def join(self, first: RowSummary, second: RowSummary) -> RowSummary:
        # Merging vector products overwrites the first, and a fold's are needed again.
        if self.folds and self.test_vectors is not None:
            first = replace(first, moments=copy.deepcopy(first.moments))
        return RowSummary(
            first.moments.merge(second.moments, self.test_vectors),
            first.seen + second.seen,
            first.incomplete.merge(second.incomplete, self.capacity * (len(self.folds) + 1)),
            first.sample + second.sample,
            merged_searches([first.runs, second.runs]),
        )

    def joined(self, summaries: Iterable[RowSummary]) -> RowSummary:
        return functools.reduce(self.join, summaries)

    def merge(self, first: Groups, second: Groups) -> Groups:
        for group in list(second):
            other = second.pop(group)
            first[group] = self.join(first[group], other) if group in first else other
        if runs := _take_runs(first):
            first[min(first)].runs = runs
        return first

    def leaving_out(
        self, groups: Groups, folds: Sequence[int], common: RowSummary | None = None
    ) -> Iterator[tuple[int, RowSummary]]:
        """Each fold with the merged summary of `common` and of the groups that train its model.

        The folds are halved again and again, which takes K·log K merges for K folds.
        Subtracting a fold from the total would take fewer, but cancels where the fold has an
        outlier.
        """
        keys = np.array(list(groups), np.int64)
        allowed = trains(extras_of_groups(keys), np.array(folds)[:, None])
        parts = list(filter(None, [common, *(groups[k] for k in keys[allowed.all(0)].tolist())]))
        common = self.joined(parts) if parts else None
        if len(folds) == 1:
            assert common is not None
            yield folds[0], common
            return
        undecided = {key: groups[key] for key in keys[allowed.any(0) & ~allowed.all(0)].tolist()}
        for half in (folds[: len(folds) // 2], folds[len(folds) // 2 :]):
            yield from self.leaving_out(undecided, half, common)

    def held_out(self, groups: Groups, fold: int) -> RowSummary:
        """The summary of a fold's own rows."""
        keys = np.array(list(groups), np.int64)
        return self.joined(groups[k] for k in keys[extras_of_groups(keys)[FOLD] == fold].tolist())

    def can_share(self, parts: list[RowMoments]) -> bool:
        """With fewer than three folds, a summary for each costs as much as one for each model."""
        return sum(part.subset.held_out is not None for part in parts) >= 3 and all(
            part.subset.has_steps_of(self.subset)
            and part.blank is None
            and part.test_vectors is not None
            and np.array_equal(part.test_vectors, self.test_vectors)  # type: ignore[arg-type]
            for part in parts
        )

    def shared(self, parts: list[RowMoments]) -> Passes[list[Groups]]:
        """Each model's summary is merged from those of the folds that train it."""
        held_out = [part.subset.held_out for part in parts]
        folds = [fold for fold in held_out if fold is not None]
        request = replace(self, subset=Subset(self.subset.steps), folds=span_of(folds))
        groups = yield request
        found: dict[int | None, RowSummary] = {}
        if None in held_out:
            found[None] = request.joined(groups.values())
        found |= request.leaving_out(groups, folds)
        return [{REST: found[fold].keeping(self.capacity)} for fold in held_out]


@dataclass(frozen=True)
class WarmStart(RowMoments):
    """The same over the samples before `stop` alone. A saved one serves wherever it stopped."""

    stop: int = field(default=0, compare=False)

    @property
    def label(self) -> str:
        return "first look"

    @property
    def options(self) -> PassOptions:
        return replace(super().options, stop=self.stop, counts_as_pass=False)


@dataclass(frozen=True)
class IncompleteRowsPass(RowMoments):
    """Only the rows with gaps, read from the parts of blocks that `spans` say hold some."""

    spans: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), int))

    @property
    def label(self) -> str:
        return "rows with gaps"

    @property
    def options(self) -> PassOptions:
        return PassOptions(counts_as_pass=False, resumable=False)

    def _empty(self, width: int) -> RowSummary:
        return RowSummary(Moments(ScatterMatrix.zeros(0), np.zeros(0)), np.zeros(width, np.int64))

    def add(self, summary: Groups, block: Block) -> Groups:
        matrix, span = block.matrix, block.region[block.matrix.lead]
        spans = self.spans // (matrix.n_samples // matrix.samples[matrix.lead]) - span.start
        length = span.stop - span.start
        wanted = np.zeros(length + 2, bool)  # False at both ends, so that every run has two edges
        for first, last in spans[(spans[:, 1] >= 0) & (spans[:, 0] < length)]:
            wanted[1:-1][max(first, 0) : last + 1] = True
        runs = np.flatnonzero(np.diff(wanted)).reshape(-1, 2) + span.start
        for part in block.others(
            {**block.region, matrix.lead: slice(*run)} for run in runs.tolist()
        ):
            summary = super().add(summary, part)
        return summary

    def _accumulate(self, summary: RowSummary, rows: CompleteRows) -> None:
        pass

    def join(self, first: RowSummary, second: RowSummary) -> RowSummary:
        capacity = self.capacity * (len(self.folds) + 1)
        return replace(first, incomplete=first.incomplete.merge(second.incomplete, capacity))


def _take_runs(groups: Groups) -> RunSearch | None:
    """Take the runs out of the groups. They belong to no fold, and so any one group holds them."""
    runs = merged_searches([own.runs for own in groups.values()])
    for own in groups.values():
        own.runs = None
    return runs


def _spans(numbers: np.ndarray) -> list[tuple[int, int]]:
    """The first and the last of runs of these rising numbers, parted at the widest steps."""
    distances = np.diff(numbers)
    widest = np.argsort(-distances, kind="stable")[: _MOST_SPANS - 1]
    runs = np.split(numbers, np.sort(widest[distances[widest] > _MOST_SPANS]) + 1)
    return [(int(run[0]), int(run[-1])) for run in runs]


def summarise_rows(request: RowMoments) -> Passes[tuple[RowMoments, Groups]]:
    """Run the pass; a second time if a column that some tiles lacked has values elsewhere."""
    groups: Groups = yield request
    blank = np.all([summary.blank for summary in groups.values()], axis=0)
    if any((summary.seen[~blank] < summary.moments.count).any() for summary in groups.values()):
        del groups
        request = replace(request, blank=blank)
        groups = yield request
    return replace(request, blank=blank), groups


def restore_incomplete_rows(request: RowMoments, groups: Groups) -> Passes[None]:
    """Read again the rows with gaps, if `groups` go back to moments that a model held."""
    if any(summary.incomplete.is_withheld for summary in groups.values()):
        spans = np.array([span for summary in groups.values() for span in summary.incomplete.spans])
        found: Groups = yield IncompleteRowsPass(
            request.subset,
            folds=request.folds,
            blank=request.blank,
            capacity=request.capacity,
            spans=spans,
        )
        for fold, own in found.items():
            saved = groups[fold].incomplete
            saved.stats, saved.kept = own.incomplete.stats, own.incomplete.kept
            saved.is_withheld = False

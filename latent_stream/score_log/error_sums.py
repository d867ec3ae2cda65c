"""The sums behind a log's test-set errors, kept for each part of the log.

A late lab value changes one part. Only that is read again, and the sums of all parts are added up.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from latent_stream.linalg.prediction_errors import Confusion, Errors
from latent_stream.linalg.scaling import ColumnStats, ratio
from latent_stream.matrix.field import Region
from latent_stream.score_log.chunking import MIN_CHUNK_SAMPLES
from latent_stream.score_log.lab_joining import rows_by_model
from latent_stream.score_log.predictors import Predictor, Predictors
from latent_stream.score_log.records import read_record, write_record
from latent_stream.score_log.staged import StagedLog, leading_span
from latent_stream.score_log.stored import PublishedLog

_RECORD = "error_sums.npz"
_OF_LOGGED = ("squares", "sums", "weight", "origin", "observed", "products")
"""The arrays of `Errors`."""


@dataclass(frozen=True)
class ErrorSums:
    """Sums over samples that have a lab value, each predicted by its own model."""

    squares: np.ndarray
    """(A + 1, m): the squared residuals with 0 to A components."""
    counts: np.ndarray
    """(A + 1, m): how many those are."""
    logged: Errors
    """The sums for the logged predictions."""
    confusion: Confusion

    @classmethod
    def of(
        cls,
        y: np.ndarray,
        scores: np.ndarray,
        predicted: np.ndarray,
        predictor: Predictor | None,
        classifies: bool,
    ) -> ErrorSums:
        """The sums for `y` (n, m), with the `scores` (n, A) and predictions of one model."""
        last, m = scores.shape[1], y.shape[1]
        squares, counts = np.zeros((2, last + 1, m))
        if predictor is not None:  # as in a fit, the errors are those of Y after its steps
            y, predicted = [predictor.after_steps(v, scores, predicted) for v in (y, predicted)]
        for count in range(last + 1) if predictor else [last]:
            own = predictor.predict(scores, count) if predictor and count < last else predicted
            squares[count], counts[count] = (
                np.nansum((y - own) ** 2, 0),
                np.isfinite(y - own).sum(0),
            )
        compared, ones = np.where(np.isnan(predicted), np.nan, y), np.ones(len(y))
        logged = replace(
            Errors.zeros(0, m, classes=False), origin=ColumnStats.of(compared, ones).mean
        )
        logged.add(compared - logged.origin, [predicted - logged.origin], ones)
        confusion = Confusion(m)
        if classifies:
            confusion = Confusion.of(m, np.nanargmax(y, 1), np.nanargmax(predicted, 1))
        return cls(squares, counts, logged, confusion)

    def __add__(self, other: ErrorSums) -> ErrorSums:
        return ErrorSums(*map(add, vars(self).values(), vars(other).values()))

    def errors(self, classifies: bool) -> dict[str, np.ndarray]:
        """`rmse` and `r2` (A + 1, m), and `FIGURES` (m,) or a `confusion` (m, m).

        The last row is the error of the logged predictions. R² = 1 − MSE / var(y), with the
        variance of the lab values about their own mean.
        """
        mean_squares = np.where(self.counts > 0, ratio(self.squares, self.counts), np.nan)
        variance = ratio(self.logged.centred_sums[0], self.logged.weight)
        errors = {
            "rmse": np.sqrt(mean_squares),
            "r2": np.where(variance > 0, 1 - ratio(mean_squares, variance), np.nan),
        }
        if classifies:
            return errors | {"confusion": self.confusion.matrix}
        return errors | self.logged.figures(0, self.logged.weight)


@dataclass(frozen=True)
class PartSums:
    """The sums of each part that has lab values. Part k begins at the position k · `step`."""

    step: int
    parts: dict[int, ErrorSums]

    @classmethod
    def updated(
        cls,
        old: PublishedLog | None,
        staged: StagedLog,
        predictors: Predictors,
        changed: Iterable[Region],
        n_in_place: int,
    ) -> PartSums:
        """The old log's sums, with those worked out again that hold a `changed` region, or any
        position from `n_in_place` on."""
        grid, step = staged.target.grid, _part_length(staged)
        stored = cls._stored(old) if old and old.schema.has_error_shapes_of(staged.schema) else None
        if stored is None or stored.step != step:
            stored, n_in_place = cls(step, {}), 0
        stale = {leading_span(region).start // step for region in changed}
        if n_in_place < grid.extent:
            stale |= set(range(n_in_place // step, math.ceil(grid.extent / step)))
        parts = {part: sums for part, sums in stored.parts.items() if part not in stale}
        for part in stale:
            regions = grid.regions(part * step, min((part + 1) * step, grid.extent))
            if (total := _total(_sums_by_model(staged, regions, predictors))) is not None:
                parts[part] = total
        return cls(step, dict(sorted(parts.items())))

    @property
    def total(self) -> ErrorSums | None:
        return _total(iter(self.parts.values()))

    @classmethod
    def _stored(cls, log: PublishedLog) -> PartSums | None:
        if (arrays := read_record(log, _RECORD)) is None:
            return None
        m, parts = log.schema.stacker.responses.size, {}
        ends = np.cumsum(arrays["n_pairs"])
        for at, part in enumerate(arrays["parts"].tolist()):
            own = {name: arrays[f"logged_{name}"][at] for name in _OF_LOGGED}
            pairs = arrays["confusion"][:, ends[at] - arrays["n_pairs"][at] : ends[at]]
            logged, confusion = Errors(**own, confusion={}), Confusion(m, *pairs)
            parts[part] = ErrorSums(arrays["squares"][at], arrays["counts"][at], logged, confusion)
        return cls(int(arrays["step"]), parts)

    def store(self, staged: StagedLog) -> None:
        """Each array is stacked over the parts, since reading many small ones would be slow."""
        parts = list(self.parts.values())
        pairs = [np.stack([sums.confusion.pairs, sums.confusion.counts]) for sums in parts]
        arrays = {f"logged_{n}": [getattr(sums.logged, n) for sums in parts] for n in _OF_LOGGED}
        arrays |= {n: [getattr(sums, n) for sums in parts] for n in ("squares", "counts")}
        layout = {
            "step": self.step,
            "parts": np.array(list(self.parts), np.int64),
            "n_pairs": np.array([own.shape[1] for own in pairs], np.int64),
            "confusion": np.hstack([np.zeros((2, 0), np.int64), *pairs]),
        }
        write_record(staged.target.location, _RECORD, arrays | layout)


def _part_length(staged: StagedLog) -> int:
    """Whole chunks along the leading dimension, with enough samples that their sums are small."""
    length, samples = staged.target.arrays["q"].chunks[0], staged.schema.stacker.samples
    return length * math.ceil(MIN_CHUNK_SAMPLES / (length * math.prod(samples.shape[1:])))


def _sums_by_model(
    staged: StagedLog, regions: list[Region], predictors: Predictors
) -> Iterator[ErrorSums]:
    """Those of one chunk and one model at a time."""
    classifies = staged.schema.stacker.classifies
    for region in regions:
        if np.isnan(observed := staged.read(region, "observed")).all():
            continue
        scores, predictions = staged.read(region, "scores"), staged.read(region, "predictions")
        for rows, own in rows_by_model(staged, region, observed, predictors):
            yield ErrorSums.of(observed[rows], scores[rows], predictions[rows], own, classifies)


def _total(sums: Iterator[ErrorSums]) -> ErrorSums | None:
    first = next(sums, None)
    return first and reduce(add, sums, first)

"""The search for gaps and repeats in X as it was read. It rides on the blocks of another pass."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from latent_stream.engine.reduction import Reduction
from latent_stream.linalg.runs import KINDS, RunSearch
from latent_stream.matrix.coordinates import Columns
from latent_stream.matrix.data_matrix import WEIGHT, Block, DataMatrix, tile_rows
from latent_stream.matrix.lagged import LAG, input_columns

MAX_WATCHED = 2**12
"""Of a field with more features, only this many are watched, at even distances. A rule of thumb
that covers a plant's tags and most spectra, and keeps the cost small on a large grid."""


def is_series(matrix: DataMatrix) -> bool:
    """Whether the samples follow one another. Those on several dimensions, as pixels are, don't."""
    return len(matrix.samples) == 1


def watched_features(n_features: int) -> np.ndarray:
    """Their flat positions among an input's features."""
    count = min(n_features, MAX_WATCHED)
    return np.arange(count) * (n_features - 1) // max(count - 1, 1)


def latest_columns(features: Columns, positions: np.ndarray) -> np.ndarray:
    """The columns of X that hold some of the input's features at their shortest lag."""
    columns, inputs = positions.copy(), input_columns(features)
    for name, span in inputs.spans.items():
        axes, size = features.by_variable[name], span.stop - span.start
        lag = int(axes.coords[LAG].values.argmin()) if axes.size > size else 0
        shift = features.spans[name].start + lag * size - span.start
        columns[(span.start <= positions) & (positions < span.stop)] += shift
    return columns


def input_positions(features: Columns) -> np.ndarray:
    """The input's feature behind each column of X."""
    return np.concatenate(
        [
            np.resize(np.arange(span.start, span.stop), features.by_variable[name].size)
            for name, span in input_columns(features).spans.items()
        ]
    )


@dataclass(frozen=True)
class Watch(Reduction[RunSearch]):
    """Finds the runs of `linalg.runs` in some columns of X. Samples of weight 0 do not count."""

    columns: np.ndarray
    limits: np.ndarray | None = field(default=None, compare=False)
    is_partial: bool = False
    """Whether the input has further features, which may show that a sample is not empty."""
    weights: str = WEIGHT
    """The name of the sample weights among the extras."""
    label = "gaps and repeats"

    @classmethod
    def of_training(cls, features: Columns) -> Watch:
        size = input_columns(features).size
        return cls(latest_columns(features, watched_features(size)), None, size > MAX_WATCHED)

    def start(self, matrix: DataMatrix) -> RunSearch:
        if self.limits is not None:
            return RunSearch(self.limits)
        return RunSearch(longest=np.zeros((len(KINDS), len(self.columns)), np.int64))

    def add(self, summary: RunSearch, block: Block) -> RunSearch:
        n, step = len(block.rows), tile_rows(len(self.columns))
        weights = block.extras.get(self.weights)
        for start in range(0, n, step):
            at = slice(start, start + step)
            rows = block.rows[at]
            bounds = int(rows[0]), int(rows[-1]) + 1
            x = self._values(block, at)
            empty = _are_empty(x)
            for place in np.flatnonzero(empty) if self.is_partial else ():
                empty[place] = _has_no_value(block, start + int(place))
            if weights is not None and not (counts := weights[at] != 0).all():
                rows, x, empty = rows[counts], x[counts], empty[counts]
            summary.add(*bounds, rows, x, empty)
        return summary

    def _values(self, block: Block, at: slice) -> np.ndarray:
        parts, offset = [], 0
        for index, own in enumerate(block.matrix.x):
            low, high = self.columns.searchsorted([offset, offset + own.width])
            stored = block.stored(index)[at]
            if high - low < own.width:
                stored = stored.take(self.columns[low:high] - offset, 1)
            parts.append(own.packing.decode(stored))
            offset += own.width
        return parts[0] if len(parts) == 1 else np.hstack(parts)

    def merge(self, first: RunSearch, second: RunSearch) -> RunSearch:
        return first.merged(second)


def _are_empty(x: np.ndarray) -> np.ndarray:
    """Which rows are all NaN. Only those that lack the fullest of a few columns are looked at."""
    probes = np.isnan(x[:, :: max(x.shape[1] // 4, 1)])
    empty = probes[:, probes[:: max(len(x) // 16, 1)].sum(0).argmin()].copy()
    empty[empty] = np.isnan(x[empty]).all(1)
    return empty


def _has_no_value(block: Block, place: int) -> bool:
    rows = (own.packing.decode(block.stored(i)[place]) for i, own in enumerate(block.matrix.x))
    return all(np.isnan(row).all() for row in rows)

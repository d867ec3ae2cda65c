"""The training rows that a fit keeps in memory, so that its control limits need no further pass.

Whether a row is in the sample depends only on its position, and so not on chunks or threads.
A model never stores these rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from latent_stream.matrix.data_matrix import Block, Tile

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""2⁶⁴ over the golden ratio. Its multiples spread evenly, and fall in step with no cycle."""
_MOST_RUNS, _LEAST_RUN, _RUN_ROWS = 8, 64, 2048
"""Runs of consecutive rows take half of the sample, up to 2,048 rows. These are rules of thumb:
long runs outlast an autocorrelation, and several runs see several parts of the record."""
_ENOUGH_ROWS = 1024
"""A smaller sample leaves too few scattered rows to place a 99% limit among."""


def is_scattered(numbers: np.ndarray, share: float) -> np.ndarray:
    """Which of these row numbers are among a `share` of all rows that is spread evenly."""
    if share >= 1:
        return np.ones(len(numbers), bool)
    return (numbers.astype(np.uint64) + np.uint64(1)) * _GOLDEN < np.uint64(share * 2.0**64)


@dataclass
class RowSample:
    """The sampled rows that a pass has found, preprocessed but not yet centred."""

    tiles: list[Tile] = field(default_factory=list)
    """Their `at` holds the rows' numbers in the data."""
    n_read: int = 0
    """The rows that the pass has read. If it began from saved moments, they are the last ones."""

    def __add__(self, other: RowSample) -> RowSample:
        return RowSample(self.tiles + other.tiles, self.n_read + other.n_read)

    def joined(self, p: int, m: int) -> Tile:
        """All rows of p features and m responses as one tile, in the order of the data."""
        tiles = self.tiles or [Tile(np.zeros((0, p)), np.zeros((0, m)), np.zeros(0, int), {}, None)]
        order = np.argsort(np.concatenate([tile.at for tile in tiles]))

        def join(parts: Iterable[np.ndarray | slice]) -> np.ndarray:
            return np.concatenate(list(parts))[order]

        x, y, numbers = map(join, zip(*((t.x, t.y, t.at) for t in tiles), strict=True))
        extras = {name: join(t.extras[name] for t in tiles) for name in tiles[0].extras}
        return Tile(x, y, numbers, extras, None)


@dataclass(frozen=True)
class RowSampler:
    """Chooses all of n rows if they are at most `size`, and otherwise about that many.

    Scattered rows then show how T² and Q are distributed. Runs of consecutive rows are there to be
    held out, which single rows cannot be where their neighbours resemble them.
    """

    n: int
    size: int

    @property
    def holds_all(self) -> bool:
        return self.n <= self.size

    @property
    def suffices(self) -> bool:
        """Whether the sample gives the limits without the scores of the other rows."""
        return self.size >= min(self.n, _ENOUGH_ROWS)

    @property
    def _run_rows(self) -> int:
        return 0 if self.holds_all else min(self.size // 2, _RUN_ROWS)

    @property
    def share(self) -> float:
        """The share of all rows that are among the scattered ones."""
        return min((self.size - self._run_rows) / self.n, 1)

    def is_scattered(self, numbers: np.ndarray) -> np.ndarray:
        return is_scattered(numbers, self.share)

    def _runs(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """Each row's run or else −1, its place in that run, and the length of a run."""
        count = min(max(self._run_rows // _LEAST_RUN, 1), _MOST_RUNS)
        period, length = max(self.n // count, 1), self._run_rows // count
        run, place = np.divmod(numbers, period)
        place -= (period - length) // 2
        return np.where((place >= 0) & (place < length) & (run < count), run, -1), place, length

    def take(self, block: Block, tiles: Callable[[Block, np.ndarray], Iterator[Tile]]) -> RowSample:
        """Copies of a block's sampled rows. `tiles` gives the training rows among some of them."""
        chosen = self.is_scattered(block.rows) | (self._runs(block.rows)[0] >= 0)
        copies = [
            replace(
                tile,
                x=tile.x.copy(),
                y=tile.y.copy(),
                at=block.rows[tile.at].copy(),
                extras={name: values.copy() for name, values in tile.extras.items()},
                mask=None,
            )
            for tile in (tiles(block, chosen) if chosen.any() else ())
        ]
        return RowSample(copies, len(block.rows))

    def folds(self, numbers: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Which of the sampled rows to take out together, about `size` of them, and which to judge.

        Only the middle half of a run is judged, since its ends resemble the rows that stay. An
        update may have read no run, and its new rows are then taken out as they come.
        """
        run, place, length = self._runs(numbers)
        judged = (place >= length // 4) & (place < length - length // 4)
        fold = run // max(size // max(length, 1), 1)
        if not (judged & (run >= 0)).any():
            fold, judged = np.arange(len(numbers)) // size, np.ones(len(numbers), bool)
        for number in np.unique(fold[judged & (fold >= 0)]):
            yield fold == number, judged


@dataclass(frozen=True)
class DualRows:
    """Prepared X and Y with a row for each training sample, without the sample weights.

    The columns of each may be a rotation of its own, which leaves T² and Q as they are.
    """

    x: np.ndarray
    y: np.ndarray
    numbers: np.ndarray
    """The rows' numbers in the data."""
    weights: np.ndarray

"""The training rows that a fit keeps in memory, so that its control limits need no further pass.

Whether a row is in the sample depends only on its position, and so not on chunks or threads.
A model never stores these rows.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from latent_stream.linalg.held_out import CompressedRows
from latent_stream.matrix.data_matrix import Block, Tile

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""2⁶⁴ over the golden ratio. Its multiples spread evenly, and fall in step with no cycle."""
_MOST_RUNS, _LEAST_RUN, _RUN_ROWS = 8, 64, 2048
"""Runs of consecutive rows take half of the sample, up to 2,048 rows. These are rules of thumb:
long runs outlast an autocorrelation, and several runs see several parts of the record."""
_ENOUGH_SCATTERED = 512
"""Fewer scattered rows are too few to place a 99% limit among."""
_NARROWED_RUN, _NARROWED_RUN_ROWS, _NARROWED_SCATTERED = 256, 1024, 2048
"""Of narrowed rows: the longest run, the most rows in runs, and the most scattered rows, of which
20 pass a 99% limit. These are rules of thumb, and a row takes about 10 kB."""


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
        filled = join(np.zeros(t.x.shape, bool) if t.filled is None else t.filled for t in tiles)
        return Tile(x, y, numbers, extras, None, filled if filled.any() else None)


@dataclass(frozen=True)
class RowSampler:
    """Chooses some of n rows.

    Scattered rows show how T² and Q are distributed. Runs of consecutive rows are there to be held
    out, which single rows cannot be where their neighbours resemble them.
    """

    n: int
    n_scattered: int
    n_runs: int = 0
    run_length: int = 0
    narrowed_width: int = 0
    """If not 0, the rows are kept in at most this many columns, as `linalg.narrowing` has them."""
    labelled: float = 1
    """The share of the rows that can train. The others are chosen too, but take no memory."""
    places: np.ndarray | None = field(default=None, compare=False)
    """The order in which the rows make runs, if it is not that of the data."""

    @classmethod
    def of(
        cls, n: int, size: int, labelled: float = 1, places: np.ndarray | None = None
    ) -> RowSampler:
        """All rows if at most `size` of them can train, and otherwise about that many."""
        if n * labelled <= size:
            return cls(n, n, labelled=labelled)
        in_runs = min(size // 2, _RUN_ROWS)
        count = min(max(in_runs // _LEAST_RUN, 1), _MOST_RUNS)
        return cls(
            n, int((size - in_runs) / labelled), count, in_runs // count, 0, labelled, places
        )

    def narrowed(self, width: int, *, scattered: bool) -> RowSampler:
        """For data too wide to sample as it is. A run has at most a tenth of the rows.

        `scattered` rows are needed only if no scoring pass gives the T² and Q of all rows.
        """
        length = min(max(self.n // 10, 1), _NARROWED_RUN)
        return replace(
            self,
            n_scattered=min(self.n, int(_NARROWED_SCATTERED / self.labelled)) * scattered,
            n_runs=max(min(self.n, _NARROWED_RUN_ROWS) // length, 1),
            run_length=length,
            narrowed_width=width,
        )

    @property
    def size(self) -> int:
        return min(round(self.n_scattered * self.labelled) + self.n_runs * self.run_length, self.n)

    @property
    def holds_all(self) -> bool:
        return self.n_scattered == self.n and not self.narrowed_width

    @property
    def suffices(self) -> bool:
        """Whether the sample gives the limits without the scores of the other rows."""
        return self.n_scattered == self.n or self.n_scattered * self.labelled >= _ENOUGH_SCATTERED

    @property
    def share(self) -> float:
        """The share of all rows that are among the scattered ones."""
        return self.n_scattered / self.n

    def _runs(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's run or else −1, and its place in that run."""
        period = self.n // max(self.n_runs, 1)
        run, place = np.divmod(numbers if self.places is None else self.places[numbers], period)
        place -= (period - self.run_length) // 2
        inside = (place >= 0) & (place < self.run_length) & (run < self.n_runs)
        return np.where(inside, run, -1), place

    def chooses(self, numbers: np.ndarray) -> np.ndarray:
        """Which of these row numbers are in the sample."""
        return is_scattered(numbers, self.share) | (self._runs(numbers)[0] >= 0)

    def take(self, block: Block, tiles: Callable[[Block, np.ndarray], Iterator[Tile]]) -> RowSample:
        """Copies of a block's sampled rows. `tiles` gives the training rows among some of them."""
        chosen, copies = self.chooses(block.rows), []
        for tile in tiles(block, chosen) if chosen.any() else ():
            own = replace(tile, x=tile.x.copy(), y=tile.y.copy())
            extras = {name: values.copy() for name, values in own.extras.items()}
            copies.append(replace(own, at=block.rows[own.at].copy(), extras=extras, mask=None))
        return RowSample(copies, len(block.rows))

    def folds(self, numbers: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Which of the sampled rows to take out together, about `size` of them, and which to judge.

        Only the middle half of a run is judged, since its ends resemble the rows that stay. An
        update may have read no run, and its new rows are then taken out as they come.
        """
        (run, place), length = self._runs(numbers), self.run_length
        judged = (place >= length // 4) & (place < length - length // 4)
        fold = run if self.narrowed_width else run // max(size // max(length, 1), 1)
        if not (judged & (run >= 0)).any():
            fold, judged = np.arange(len(numbers)) // size, np.ones(len(numbers), bool)
        for number in np.unique(fold[judged & (fold >= 0)]):
            yield fold == number, judged


@dataclass(frozen=True)
class NarrowedRows:
    """k sampled rows of prepared [X Y] and a solver's compressed rows, in the same few columns.

    The first p columns stand for X, the next m for Y, and the others hold U.
    """

    compressed: CompressedRows
    p: int
    m: int
    rows: np.ndarray
    """The sampled rows, without the sample weights."""
    numbers: np.ndarray
    weights: np.ndarray
    squares: np.ndarray
    """(k,): the squared length of each row of X, before it was narrowed."""
    is_filled: np.ndarray
    """(k,): whether a row had gaps that a step has filled."""

    def lost_squares(self) -> np.ndarray:
        """(k,): how much of its squared length, and so of its Q, each row lost in narrowing.

        A difference under 1e-10 of the squared length may be rounding, and counts as 0.
        """
        x = self.rows[:, : self.p]
        lost = self.squares - np.vecdot(x, x)
        return np.where(np.abs(lost) > 1e-10 * self.squares, lost, 0)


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

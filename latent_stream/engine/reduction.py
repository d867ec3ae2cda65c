"""What a pass over the data is, and how several computations share one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from latent_stream.engine.disclosure import RowCounts
from latent_stream.matrix.chunk_grid import ChunkGrid
from latent_stream.matrix.data_matrix import Block, DataMatrix

S = TypeVar("S")
T = TypeVar("T")
ROWS = -1
"""The value of `Reduction.along` for a pass in blocks of whole rows."""


@dataclass(frozen=True)
class PassOptions:
    """How a pass departs from the usual one, which reads all the data on the plan's chunk grid.

    A position is a place on the first dimension of the grid.
    """

    grid: ChunkGrid | None = None
    """The blocks to use in place of the plan's, where they must match the files being written."""
    start: int = 0
    """The position at which the pass begins."""
    stop: int | None = None
    """For a warm start, which looks at the first blocks only, the position at which it ends."""
    counts_as_pass: bool = True
    """Whether this is among the passes over X that a result reports."""
    of_all_months: bool = False
    """Whether it reads the rows of `DataMatrix.over_all_months`."""
    sides: tuple[str, ...] = ("x", "y")
    """Those that a pass along the rows reads, by which its bytes and the passes are counted."""
    is_local: bool = False
    """Whether its tasks share memory, and so run in this process even if there is a cluster."""
    resumable: bool = True
    """Whether a saved summary may stand in for reading."""
    is_written: Callable[[int], bool] = lambda position: True
    """Says whether the files that the pass writes are all there, up to a position."""
    without_rows: Callable[[Any], tuple[Any, RowCounts]] | None = None
    """Given only by a cumulative pass, whose summary is kept in the result so that a later run
    reads only the new rows. It returns the summary with no single row of the data left in it, and
    the number of rows in each of its sums."""
    after_pilot: Callable[[Any], Reduction[Any]] | None = None
    """Given only by a pass that starts with a trial on one block per thread. It takes the trial's
    summary and returns the reduction for the remaining blocks."""


class Reduction(ABC, Generic[S]):
    """One pass over the data, which boils it down to a summary of type S.

    Each thread makes an empty summary with `start` and puts its blocks into it with `add`. The
    threads' summaries are then joined with `merge`. In flox's words, `add` is the chunk step and
    `merge` the combine step, and the computation that asked for the pass finalizes.

    Subclasses are frozen dataclasses. Their compared fields identify the pass, so that a saved
    summary is found again. `add` and `merge` may overwrite the summaries that they are given.
    """

    @property
    def label(self) -> str:
        """The name of the pass in progress messages."""
        return "reading"

    @property
    def along(self) -> int:
        """`ROWS` to read all fields in blocks of whole rows, or else the number of the one field
        to read, in blocks of whole columns."""
        return ROWS

    @property
    def options(self) -> PassOptions:
        return PassOptions()

    def alongside(self, others: Sequence[Reduction[Any]]) -> Passes[list[Any]]:
        """The summaries of this reduction and the others, from one pass."""
        return (yield Fused((self, *others)))

    @abstractmethod
    def start(self, matrix: DataMatrix) -> S: ...

    @abstractmethod
    def add(self, summary: S, block: Block) -> S: ...

    @abstractmethod
    def merge(self, first: S, second: S) -> S: ...


Passes: TypeAlias = Generator[Reduction[Any], Any, T]
"""A computation that yields the passes it needs, is sent their summaries, and returns a T."""


def single(reduction: Reduction[S]) -> Passes[S]:
    """The computation that is just one pass."""
    return (yield reduction)


@dataclass(frozen=True)
class Fused(Reduction[list[Any]]):
    """Several reductions on one read of each block."""

    parts: tuple[Reduction[Any], ...]

    @property
    def label(self) -> str:
        return self.parts[0].label

    @property
    def along(self) -> int:
        return self.parts[0].along

    @property
    def options(self) -> PassOptions:
        return PassOptions(
            counts_as_pass=any(part.options.counts_as_pass for part in self.parts),
            of_all_months=self.parts[0].options.of_all_months,
            resumable=all(part.options.resumable for part in self.parts),
        )

    def start(self, matrix: DataMatrix) -> list[Any]:
        return [part.start(matrix) for part in self.parts]

    def add(self, summary: list[Any], block: Block) -> list[Any]:
        return [part.add(own, block) for part, own in zip(self.parts, summary, strict=True)]

    def merge(self, first: list[Any], second: list[Any]) -> list[Any]:
        return [part.merge(first.pop(0), second.pop(0)) for part in self.parts]


def together(computations: Sequence[Passes[T]]) -> Passes[list[T]]:
    """Run computations in step, so that what they ask for at the same time costs one pass."""
    results: dict[int, T] = {}
    waiting: dict[int, Reduction[Any]] = {}
    answers: dict[int, Any] = dict.fromkeys(range(len(computations)))
    while True:
        for i in list(answers):
            try:
                waiting[i] = computations[i].send(answers.pop(i))
            except StopIteration as finished:
                results[i] = finished.value
        if not waiting:
            return [results[i] for i in range(len(computations))]
        reads = {i: (own.along, own.options.of_all_months) for i, own in waiting.items()}
        ready = [i for i in reads if reads[i] == next(iter(reads.values()))]
        first, *others = map(waiting.pop, ready)
        summaries = (yield from first.alongside(others)) if others else [(yield first)]
        answers = dict(zip(ready, summaries, strict=True))
        del first, others, summaries

"""Work that reads no data, as a pass, so that the executor's threads can share it."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from latent_stream.engine.reduction import Passes, PassOptions, Reduction
from latent_stream.matrix.chunk_grid import ChunkGrid
from latent_stream.matrix.data_matrix import Block, DataMatrix

T = TypeVar("T")


def in_threads(name: str, calls: Sequence[Callable[[], T]], at_once: int) -> Passes[list[T]]:
    """What the calls return. At most `at_once` of them run at a time, in this process."""
    if not calls:
        return []
    found = yield _Calls(name, calls, min(at_once, len(calls)), contextvars.copy_context())
    return [found[i] for i in range(len(calls))]


@dataclass(frozen=True)
class _Calls(Reduction[dict[int, Any]]):
    """Block i makes the calls i, i + `at_once`, and so on."""

    name: str
    calls: Sequence[Callable[[], Any]]
    at_once: int
    context: contextvars.Context

    @property
    def label(self) -> str:
        return self.name

    @property
    def options(self) -> PassOptions:
        grid = ChunkGrid({"call": np.arange(self.at_once + 1)})
        return PassOptions(grid, sides=(), counts_as_pass=False, resumable=False, is_local=True)

    def start(self, matrix: DataMatrix) -> dict[int, Any]:
        return {}

    def add(self, summary: dict[int, Any], block: Block) -> dict[int, Any]:
        own = range(block.region["call"].start, len(self.calls), self.at_once)
        return summary | {i: self.context.copy().run(self.calls[i]) for i in own}

    def merge(self, first: dict[int, Any], second: dict[int, Any]) -> dict[int, Any]:
        return first | second

"""A function of each block of samples, with its results as NumPy arrays or as lazy Dask arrays.

Both forms call the same function on the same chunk grid. NumPy arrays are filled by a pass of the
executor, and Dask arrays are computed by whichever scheduler their user chooses.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latent_stream.engine.reduction import Reduction
from latent_stream.engine.tasks import RetryingBlock
from latent_stream.inputs.labelled import Inputs
from latent_stream.io.arrays import LazyArray, Selection, Stored, take
from latent_stream.matrix.chunk_grid import ChunkGrid
from latent_stream.matrix.data_matrix import Block, DataMatrix
from latent_stream.matrix.field import Field, Region
from latent_stream.storage.published import Published
from latent_stream.tuning import current_tuning


@dataclass(frozen=True)
class BlockFunction:
    """A function that gives, by name, arrays with one row for each sample of a block."""

    function: Callable[[Block], Mapping[str, np.ndarray]]
    templates: Mapping[str, np.ndarray]
    """One row of each result, which gives its dtype and its other axes."""
    published: Published | None = None
    """The stored result that the blocks come from, if they do. It must not be replaced."""

    def __call__(self, block: Block) -> dict[str, np.ndarray]:
        """The results, with the rows unstacked to the block's sample dimensions."""
        try:
            values = self.function(block)
        finally:
            if self.published is not None:
                self.published.check_not_replaced()
        sides = [side.stop - side.start for side in block.region.values()]
        return {k: values[k].reshape(*sides, *row.shape[1:]) for k, row in self.templates.items()}

    @property
    def row_bytes(self) -> int:
        return sum(row.nbytes for row in self.templates.values())


@dataclass(frozen=True)
class MapBlocks(Reduction[None]):
    """The pass that fills `out` with a function's results. It runs on this process's threads."""

    function: BlockFunction
    out: dict[str, np.ndarray]
    label = "new samples"

    @classmethod
    def over(cls, matrix: DataMatrix, function: BlockFunction) -> MapBlocks:
        shape, rows = tuple(matrix.samples.values()), function.templates.items()
        return cls(function, {k: np.empty(shape + row.shape[1:], row.dtype) for k, row in rows})

    def start(self, matrix: DataMatrix) -> None:
        return None

    def add(self, summary: None, block: Block) -> None:
        for name, values in self.function(block).items():
            self.out[name][tuple(block.region.values())] = values

    def merge(self, first: None, second: None) -> None:
        return None


def dask_array_of(field: Field) -> Any:
    """The Dask array behind a field, or None."""
    array = field.array
    return array.variable.data if isinstance(array, LazyArray) and array.variable.chunks else None


def map_lazily(function: BlockFunction, inputs: Inputs, grid: ChunkGrid) -> dict[str, Any]:
    """The results as Dask arrays, with one task and one chunk for each block of `grid`.

    A task reads a store by itself. An input that is a Dask array stays part of the graph, so that
    its chunks are computed once and can be shared with the user's other work.
    """
    import dask.array
    from dask.highlevelgraph import HighLevelGraph

    matrix, token = inputs.matrix, uuid.uuid4().hex
    upstream = {f.name: _rechunked(f, grid) for f in matrix.x if dask_array_of(f) is not None}
    fields = [f.holding(_Delivered(np.empty(0))) if f.name in upstream else f for f in matrix.x]
    # The labels of the samples are left out, or the graph would grow with the data.
    bare = replace(
        inputs,
        matrix=matrix.with_fields(fields),
        samples=replace(inputs.samples, coords={}, bounds={}),
    )
    chunks = tuple(tuple(np.diff(cuts).tolist()) for cuts in grid.bounds.values())
    indices = list(np.ndindex(*map(len, chunks)))
    shared, blocks = f"shared-{token}", f"blocks-{token}"
    delays = current_tuning().retry_delays
    tasks: dict[Any, Any] = {shared: _LazyTasks(bare, function, grid.regions(), delays)}
    for position, index in enumerate(indices):
        by_dim = dict(zip(grid.bounds, index, strict=True))
        keys = [
            (upstream[f.name].name, *(by_dim.get(dim, 0) for dim in f.indexers))
            for f in matrix.x
            if f.name in upstream
        ]
        tasks[blocks, *index] = (_LazyTasks.run, shared, position, *keys)
    graph = HighLevelGraph.from_collections(blocks, tasks, list(upstream.values()))
    out = {}
    for position, (name, row) in enumerate(function.templates.items()):
        key, axes = f"{name}-{token}", row.shape[1:]
        parts: dict[Any, Any] = {
            (key, *i, *(0 for _ in axes)): (_nth_result, (blocks, *i), position) for i in indices
        }
        own = HighLevelGraph({**graph.layers, key: parts}, {**graph.dependencies, key: {blocks}})
        meta = np.empty((0,) * (len(chunks) + len(axes)), row.dtype)
        out[name] = dask.array.Array(own, key, (*chunks, *((n,) for n in axes)), meta=meta)
    return out


class _Delivered(Stored):
    """Stands in for a Dask array, whose chunk the scheduler hands to the task."""

    in_memory = True

    def __init__(self, values: np.ndarray) -> None:
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def read(self, selection: Selection) -> np.ndarray:
        return self.values


@dataclass(frozen=True, eq=False)
class _LazyTasks:
    """All that the tasks of a lazy result share. It is in the graph once."""

    inputs: Inputs
    function: BlockFunction
    regions: list[Region]
    retry_delays: tuple[float, ...]

    def run(self, position: int, *chunks: np.ndarray) -> dict[str, np.ndarray]:
        """The results of one block. `chunks` are its parts of the inputs that are Dask arrays."""
        matrix, delivered = self.inputs.matrix, iter(chunks)
        fields = [
            f.holding(_Delivered(np.asarray(next(delivered))))
            if isinstance(f.array, _Delivered)
            else f
            for f in matrix.x
        ]
        block = RetryingBlock(matrix.with_fields(fields), self.regions[position], self.retry_delays)
        with self.inputs.naming_cells():
            return self.function(block)


def _rechunked(field: Field, grid: ChunkGrid) -> Any:
    """The selected part of a field's Dask array, with one chunk for each block of the grid."""
    indexers = [
        slice(p.start, p.stop) if isinstance(p, range) else p for p in field.indexers.values()
    ]
    chunks = [
        tuple(np.diff(grid.bounds[d]).tolist()) if d in grid.bounds else -1 for d in field.indexers
    ]
    return take(dask_array_of(field), tuple(indexers)).rechunk(tuple(chunks))


def _nth_result(values: dict[str, np.ndarray], position: int) -> np.ndarray:
    """A result is taken by position, since Dask would read a name in a task as a possible key."""
    return list(values.values())[position]

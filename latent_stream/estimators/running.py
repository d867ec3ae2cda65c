"""Planning and running the one pass behind `transform`, `predict`, `score` and their like."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

from latent_stream.config import Compute
from latent_stream.engine.executor import Executor, Layout
from latent_stream.engine.mapping import BlockFunction, MapBlocks, dask_array_of, map_lazily
from latent_stream.engine.reduction import ROWS, Reduction, single
from latent_stream.engine.resources import MIB, Resources, usable_cores
from latent_stream.inputs.labelled import Inputs
from latent_stream.matrix.data_matrix import Block, DataMatrix
from latent_stream.model.fitted import Model
from latent_stream.planning.one_pass import OnePass
from latent_stream.tuning import current_tuning, tuned

S = TypeVar("S")

_BLOCK_BYTES, _MAX_BLOCK_BYTES = 32 * MIB, 256 * MIB
"""The usual and the largest size of a block with its results, as rules of thumb. Blocks become the
chunks of a lazy result, whose workers may have less memory than this machine."""
_UNLIMITED = Resources(memory=2**60, baseline=0, threads=1, threads_are_set=True)
"""For a plan that does not depend on this machine's memory, and is bounded by the sizes above."""


def map_samples(
    function: BlockFunction, inputs: Inputs, model: Model, *, lazy: bool
) -> dict[str, Any]:
    """The function's results for all samples: Dask arrays if `lazy` or if X is one, else NumPy."""
    matrix = inputs.matrix
    if lazy or any(dask_array_of(field) is not None for field in matrix.x):
        layout = _layout(matrix, model, function.row_bytes, _UNLIMITED)
        assert layout is not None
        return map_lazily(function, inputs, layout.read_plans[ROWS].grid)
    reduction = MapBlocks.over(matrix, function)
    with inputs.naming_cells():
        run_pass(reduction, matrix, model, function.row_bytes)
    return reduction.out


def run_pass(reduction: Reduction[S], matrix: DataMatrix, model: Model, row_bytes: int = 0) -> S:
    """The summary of a pass that holds `row_bytes` of results for each sample of a block."""
    size = matrix.n_samples * (8 * matrix.width + row_bytes)
    if size <= _block_bytes() and all(field.array.in_memory for field in matrix.fields):
        # One block that is in memory leaves nothing to plan, retry or share among threads. Setting
        # up the executor would add 0.2 ms to the 0.4 ms that 60 samples of 401 features take.
        whole = Block(matrix, {dim: slice(0, n) for dim, n in matrix.samples.items()})
        return reduction.add(reduction.start(matrix), whole)
    return _executor(matrix, model, row_bytes).run(single(reduction))


def _block_bytes() -> int:
    return current_tuning().block_bytes or _BLOCK_BYTES


def _executor(matrix: DataMatrix, model: Model, row_bytes: int) -> Executor:
    """An executor with the threads of the model's fit and the default memory budget.

    The fit's own budget is for the whole process, which may have grown past it since. The model
    may also have been fitted on a machine with more cores.
    """
    threads = model.config.compute.threads
    resources = Resources.of(Compute(threads=threads and min(threads, usable_cores())))
    layout = _layout(matrix, model, row_bytes, resources)
    # The user has set no budget to refuse by, and a memory-mapped X can fill the default one with
    # pages that are free to be dropped. So a pass that does not fit runs on a single thread.
    layout = layout or _layout(matrix, model, row_bytes, _UNLIMITED)
    assert layout is not None
    # Freed memory is left with the allocator, which is faster, for as long as the budget allows.
    spare = resources.memory - resources.baseline
    return Executor(matrix, replace(layout, spare=spare), resources)


def _layout(
    matrix: DataMatrix, model: Model, row_bytes: int, resources: Resources
) -> Layout | None:
    tile_width = max(matrix.width, model.stacker.features.size)
    with tuned(block_bytes=_block_bytes(), max_block_bytes=_MAX_BLOCK_BYTES):
        return OnePass(matrix, tile_width, row_bytes).layout(resources, scratch_room=0)

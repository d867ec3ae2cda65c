"""What the memory budget leaves for a number of threads, and the refusal when it is too small."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NoReturn

from latent_stream.data.table import Table
from latent_stream.engine.progress import show_bytes
from latent_stream.engine.resources import MIB, Resources
from latent_stream.errors import InputError

_RESERVE, _RESERVE_PER_LANE = 40 * MIB, 12 * MIB
"""For modules not yet imported, BLAS's buffers and what the allocator keeps."""


def refuse(
    resources: Resources, fits: Callable[[Resources], bool], solver: str = "auto"
) -> NoReturn:
    needed = resources.memory
    while not fits(replace(resources, memory=needed)):
        needed = math.ceil(1.06 * needed / MIB) * MIB
    remedy = "store the data in smaller chunks" if solver == "auto" else 'set model.solver = "auto"'
    raise InputError(
        f"This job needs about {math.ceil(needed / MIB) + 8}MiB of memory "
        f"({show_bytes(resources.baseline)} is in use already), and the budget is "
        f"{show_bytes(resources.memory)}. Raise compute.memory, or {remedy}."
    )


def lane_counts(table: Table, resources: Resources) -> Iterator[int]:
    """Waiting on a network takes no core, so remote data gets more threads than cores."""
    remote = any(f.array.is_remote for f in table.x) and not resources.threads_are_set
    lanes = resources.threads * (4 if remote else 1)
    yield lanes
    while lanes > 1 and resources.client is None:
        yield (lanes := lanes // 2)


def room_for(resources: Resources, lanes: int) -> int:
    return resources.memory - resources.baseline - _RESERVE - lanes * _RESERVE_PER_LANE

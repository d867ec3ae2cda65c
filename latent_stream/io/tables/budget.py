"""The memory in which a job reads the tables that it is given in place of a store."""

from __future__ import annotations

import psutil

from latent_stream.errors import InputError

BLOCK_BYTES, CHUNK_BYTES = 2**21, 2**22
"""A quarter of what `import` takes, so that reading fits wherever a job does."""
SMALL_BYTES = BLOCK_BYTES // 8
"""Files of less than this are read whatever the budget."""
_READING_BYTES = 96 * 2**20  # the peak of reading a long table in such blocks, as measured


def room_to_read(file: object, size: int, budget: int | None) -> int | None:
    """What the budget leaves for a workbook, or for the columns of a wide table."""
    if budget is None:
        return None
    used = psutil.Process().memory_info().rss
    if size >= SMALL_BYTES and used + _READING_BYTES > budget:
        raise InputError(
            f"Reading {file} takes about {_READING_BYTES >> 20} MiB beside the {used >> 20} "
            f"MiB in use, and the budget is {budget >> 20} MiB. Raise compute.memory."
        )
    return budget - used - _READING_BYTES // 2

"""The size of a log's chunks, and the memory that updating one of them takes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from latent_stream.model.arrays import CHUNK_BYTES

MIN_CHUNK_SAMPLES = 2**14
"""A chunk of this many samples takes a few milliseconds to write, little more than an empty one."""
_LONGER_FOR_MONITORING = 4
"""Each run links and checks every file of a log, so one that grows for years has longer chunks.
Ten years of minutes then make 81 for each variable, and the last takes some 30 ms to write."""
_MAX_CHUNK_BYTES = 2 * CHUNK_BYTES
"""The limit for one chunk of all variables together. An append writes the last chunk again."""


def log_chunks(preferred: Sequence[int], row_bytes: int, *, is_monitored: bool) -> tuple[int, ...]:
    """The preferred shape of a chunk, with its leading side changed if that is too short or long.

    Short chunks would make too many files, and long ones would make an append slow.
    """
    length, *others = preferred
    per_position = math.prod(others)
    longest = max(_MAX_CHUNK_BYTES // (per_position * row_bytes), 1)
    samples = MIN_CHUNK_SAMPLES * (_LONGER_FOR_MONITORING if is_monitored else 1)
    shortest = min(math.ceil(samples / per_position), max(longest // 2, 1))
    if length > longest:
        length = (shortest + longest + 1) // 2  # this leaves room for a model with wider rows
    return max(length, shortest), *others


def update_bytes(n_samples: int, row_bytes: int) -> int:
    """An update holds a chunk of the log three times: as it was, as scored, and as it will be."""
    return 3 * min(n_samples * row_bytes, max(_MAX_CHUNK_BYTES, row_bytes))

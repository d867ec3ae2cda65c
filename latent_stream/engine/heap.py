"""Keeping glibc's allocator from holding on to memory that the budget counts as free.

By default each thread has a heap of its own, and each heap keeps up to 64 MiB that it no longer
uses. Other C libraries lack these calls, and the need.
"""

from __future__ import annotations

import ctypes
import platform
from functools import cache

import psutil

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def share_one_heap() -> None:
    """Threads started from now on reuse what the others free, and each block the last one's."""
    if glibc := _glibc():
        glibc.mallopt(_M_ARENA_MAX, 1)
        glibc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        glibc.mallopt(_M_TRIM_THRESHOLD, 2**27)


def keep_under(resident: int) -> None:
    """Hand back freed memory if the process holds more than this. Fresh pages are slow."""
    if (glibc := _glibc()) and psutil.Process().memory_info().rss > resident:
        glibc.malloc_trim(0)

"""Limits on the threads of BLAS, so that they and the executor's do not compete for the cores."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import LibController, ThreadpoolController

_lock = threading.Lock()
_limits: list[int] = []
"""The limits that are in force, with the newest last."""
_original: dict[str, int] = {}
"""By its path, each library's number of threads from before the first of those limits."""


def _libraries() -> list[LibController]:
    """Finding the BLAS libraries takes milliseconds, so it is repeated only to find SciPy's."""
    return _find_libraries("scipy.linalg" in sys.modules)


@cache
def _find_libraries(with_scipy: bool) -> list[LibController]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


def ambient_blas_threads() -> list[int]:
    """How many threads each BLAS library uses apart from our limits, as set by the environment."""
    with _lock:
        return [_original.get(lib.filepath, lib.num_threads) for lib in _libraries()]


@contextmanager
def blas_limit(n_threads: int) -> Iterator[None]:
    """Run BLAS on `n_threads` threads.

    The setting belongs to the whole process, and several threads may ask for a limit at once, such
    as the tasks of a Dask worker or the requests of a server. The newest limit holds, and the
    original setting returns when the last one ends, in whichever order they do.
    """
    with _lock:
        _limits.append(n_threads)
        _apply()
    try:
        yield
    finally:
        with _lock:
            del _limits[-1 - _limits[::-1].index(n_threads)]
            _apply()


def _apply() -> None:
    for library in _libraries():
        original = _original.setdefault(library.filepath, library.num_threads)
        library.set_num_threads(_limits[-1] if _limits else original)
    if not _limits:
        _original.clear()

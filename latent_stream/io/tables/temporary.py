"""The temporary folder that holds the copy of a table while a job or a lazy result reads it."""

from __future__ import annotations

import glob
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from typing import Any

from filelock import BaseFileLock, FileLock

_PREFIX = "latent-stream-table-"
_HELD: weakref.WeakSet[TemporaryCopy] = weakref.WeakSet()


class TemporaryCopy:
    """A folder that only its user can read, and that lasts as long as anything refers to this.

    Its lock tells other processes that it is in use. A copy that is sent to a worker owns nothing.
    """

    def __init__(self) -> None:
        _remove_abandoned()
        self.path = tempfile.mkdtemp(prefix=_PREFIX)
        self.store = os.path.join(self.path, "store")
        lock = _lock(self.path)
        lock.acquire()
        weakref.finalize(self, _remove, self.path, lock, os.getpid())
        _HELD.add(self)

    @staticmethod
    def count() -> int:
        """How many such folders this process holds."""
        return len(_HELD)

    def __deepcopy__(self, memo: dict[int, Any]) -> TemporaryCopy:
        return self


def _lock(folder: str) -> BaseFileLock:
    return FileLock(os.path.join(folder, "lock"), timeout=0, thread_local=False)


def _remove(folder: str, lock: BaseFileLock, owner: int) -> None:
    if os.getpid() == owner:  # and not a forked child
        lock.release()
        shutil.rmtree(folder, ignore_errors=True)


def _remove_abandoned() -> None:
    """Delete the copies that killed processes left. A folder gets its store after its lock."""
    pattern = os.path.join(glob.escape(tempfile.gettempdir()), f"{_PREFIX}*", "store")
    for folder in map(os.path.dirname, glob.glob(pattern)):
        with suppress(OSError):  # it is locked, or gone
            if not os.path.islink(folder) and _is_own(folder):
                with _lock(folder):
                    pass
                shutil.rmtree(folder)


def _is_own(folder: str) -> bool:
    """Windows has no user ids, and gives each user a folder of their own for temporary files."""
    return not hasattr(os, "getuid") or os.stat(folder).st_uid == os.getuid()

"""Build a store beside its destination, then put it in place whole."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial

from latent_stream.errors import BusyError, InputError
from latent_stream.storage.faults import opening, writing
from latent_stream.storage.guard import check_contents, check_output, check_place
from latent_stream.storage.header import FORMAT_VERSION, read_header
from latent_stream.storage.lease import hold_lease
from latent_stream.storage.location import PARTIAL_SUFFIX, Location
from latent_stream.storage.locks import Verify, hold_file_lock
from latent_stream.storage.redaction import redact
from latent_stream.storage.result_files import put_file
from latent_stream.storage.swap import finish_swap, swap
from latent_stream.storage.work_folder import WorkFolder, without_system_files
from latent_stream.terminal import get_logger

__all__ = ["FORMAT_VERSION", "Workspace", "check_output", "claim", "hold_lock", "read_header"]

logger = get_logger(__name__)


@dataclass(frozen=True)
class Workspace:
    """The folders in which a run may write while it holds the lock on its output.

    Only `checkpoints` is kept when a run fails. The lock stays in this process, so send workers the
    locations and not the workspace.
    """

    output: Location
    staging: Location
    scratch: Location
    checkpoints: Location
    _swap: Callable[[Collection[str]], None] = field(repr=False)
    publish_file: Callable[[Callable[[str], None]], None] = field(repr=False)
    """For an output that is one file: replaces it with what a function writes at a local path."""

    def publish(self, keeping: Collection[str] = ()) -> None:
        """Replace the output with `staging`, whose header gains the list `contents`.

        The output's files named in `keeping` join the new store without being written again.
        """
        self._swap(keeping)


@contextmanager
def claim(output: Location, inputs: Sequence[Location], kind: str) -> Iterator[Workspace]:
    """Check and lock the output, clear what a dead run left, and tidy up afterwards.

    `kind` is the kind of result that will be written, such as "model".
    """
    work, run = WorkFolder.beside(output), uuid.uuid4().hex[:12]
    with opening(output):
        check_place(work, inputs)
        try:
            check_contents(work, kind)
        except InputError:
            if not work.lock.exists():  # else another run may be halfway through a replacement
                raise
    with writing(output), hold_lock(work, run) as verify:
        finish_swap(work, verify)
        check_contents(work, kind)
        resumable = True
        try:
            _clear(work, keep_checkpoints=True)
            yield Workspace(
                work.output,
                work.staging / run,
                work.scratch / run,
                work.checkpoints,
                partial(swap, work, run, kind, verify),
                partial(put_file, work, run, kind, verify),
            )
            resumable = False
        except InputError:  # the same job would fail again, so its checkpoints are of no use
            resumable = False
            raise
        finally:
            _leave(work, run, verify, keep_checkpoints=resumable)


def hold_lock(work: WorkFolder, run: str) -> AbstractContextManager[Verify]:
    """The lock that suits the output's storage. `run` is any name that is this run's alone."""
    return hold_file_lock(work) if work.output.is_local else hold_lease(work, run)


def _leave(work: WorkFolder, run: str, verify: Verify, *, keep_checkpoints: bool) -> None:
    """Tidy the work folder. An error here is only logged, so that the run's outcome stands."""
    try:
        try:
            verify()
        except BusyError:  # the rest of the folder is now another run's
            if not work.journal.exists():
                (work.staging / run).remove()
            (work.scratch / run).remove()
            return
        finish_swap(work, verify)
        _clear(work, keep_checkpoints=keep_checkpoints)
    except Exception as error:
        logger.warning("Left %s for the next run to clear: %s", work.root, redact(str(error)))


def _clear(work: WorkFolder, *, keep_checkpoints: bool) -> None:
    """Delete what runs have left in the work folder, except complete checkpoints if asked."""
    names = work.root.names()
    # `previous` is deleted first. While it exists, `finish_swap` takes the staged store to be
    # complete, and would publish a half-deleted one.
    for part in (work.previous, work.staging, work.scratch):
        if part.name in names:
            part.remove()
    for name in names - without_system_files(names):
        (work.root / name).remove()
    if work.checkpoints.name in names:
        keys = {key for key, _ in work.checkpoints.listing()}
        unfinished = {key for key in keys if key.endswith(PARTIAL_SUFFIX)}
        if not keep_checkpoints or keys == unfinished:
            work.checkpoints.remove()
        elif unfinished:
            work.checkpoints.remove_keys(unfinished)

"""The sizes and delays that steer how a job runs, and a way to change them for a while.

Tests use `tuned` to send small data down the paths that large or difficult data takes.
The defaults are rules of thumb, and each says what it trades off.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Tuning:
    block_bytes: int | None = None
    """The size that blocks aim for. None lets the read planner choose from the size of the data."""
    max_block_bytes: int = 2**62
    """A chunk larger than this is read in several blocks, even if the budget would hold it."""
    hold_in_memory: bool | None = None
    """Whether data that fits the budget stays in memory between passes. None: if that is faster."""
    always_copy: bool = False
    """Whether passes read a scratch copy even where reading the store itself is faster."""
    gathered_bytes: int = 2**24
    """Per-sample results up to this size are gathered in memory. Larger ones are written block
    by block, which takes more files and a pass for the alarms."""
    expensive_cells: int = 5 * 10**7
    """From this many cells of X a pass takes about half a second, and the stream solver spends
    more arithmetic to save one."""
    sample_cells: int = 2**20
    sample_rows: int = 2**14
    """The most values and rows of the data that a fit keeps for its held-out limits. More make the
    limits steadier, and take more memory and time."""
    subspace_width: int = 128
    """The leading directions in which resampling refits a model, besides three for each component.
    More bring its standard errors nearer to those of a plain bootstrap, and take more time."""
    held_cells: int = 2**22
    held_rows: int = 2**16
    """The most values and rows of the reduced data that resampling holds. More give the permutation
    test of long data more power, and take more memory and time."""
    resampling_bytes: int = 2**31
    """The most memory that the replicates of one pass take, however much the budget has."""
    always_try_float32: bool = False
    """Whether float32 products are tried even on data too small to repay the check on them."""
    rounding_allowance: float = 1.0
    """Multiplies the rounding that the stream solver accepts in a residual. At 0 it behaves as on
    data whose rounding is worse than expected."""
    max_sweeps: int = 20_000
    """The most iterations for one component of NIPALS with gaps, where the rows are in memory."""
    cells_for_few_gaps: int = 2**19
    """From this many cells on, a few gaps are filled from a sample of the chunks. Smaller data is
    quick to read again, and its fill then does not depend on the chunks."""
    fill_holds_rows: bool = True
    """Whether a fill keeps the rows that it learns from in memory, where they fit."""
    batch_seconds: float = 8.0
    """How long a task batch should take. Threads idle at the end of each, and only then is a
    checkpoint saved."""
    checkpoint_share: float = 0.02
    """The share of a pass's time that may go to writing checkpoints."""
    log_seconds: float = 10.0
    """The time between progress lines, where there is no terminal for a bar."""
    retry_delays: tuple[float, ...] = (0.2, 1.0, 4.0)
    """Seconds before each further attempt at a read that met a transient error."""
    restart_delays: tuple[float, ...] = (1.0, 5.0)
    """Seconds before each further attempt at a job whose input changed while it was read. They
    leave time for an append or a swap to finish."""
    stage_retry_delays: tuple[float, ...] = (5.0, 20.0, 60.0)
    """Seconds before each further attempt at a stage of a Prefect flow. Together they outlast a
    short network outage."""
    lease_heartbeat_seconds: float = 5.0
    """How often a run renews its lease on an output in an object store."""
    lease_expiry_seconds: float = 60.0
    """How long a lease lasts without a renewal. A longer one survives longer outages, but makes a
    run wait longer after a crash on another machine."""
    report_image_bytes: int = 3_300_000
    """The size of all of a report's images. Base64 adds a third, which keeps it under 5 MB."""
    report_batch_cells: int = 2**21
    """The values that a report reads at a time. More take more memory, and fewer more reads."""
    revise_plan: Callable[[Any], Any] = lambda plan: plan
    """Is given the first `Plan` of a fit, and returns the one to follow."""
    on_pass: Callable[[Any, Any], None] = lambda reduction, summary: None
    """Is given the `Reduction` and the summary of each pass once it has run."""


_DEFAULT = Tuning()
_CURRENT = ContextVar("tuning", default=_DEFAULT)


def current_tuning() -> Tuning:
    """The values in force on this thread. A job reads them there and hands them to its tasks."""
    return _CURRENT.get()


@contextmanager
def tuned(**changes: Any) -> Iterator[None]:
    """Change fields of `Tuning` for the jobs that this thread runs inside the `with` block."""
    token = _CURRENT.set(replace(_CURRENT.get(), **changes))
    try:
        yield
    finally:
        _CURRENT.reset(token)

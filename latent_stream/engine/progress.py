"""How far a pass has come: a bar on a terminal, log lines elsewhere."""

from __future__ import annotations

import logging
import sys
import threading
import time
from collections.abc import Callable

from latent_stream.terminal import get_logger, printable
from latent_stream.tuning import current_tuning

log = get_logger(__name__)

Listener = Callable[[str, float], None]
"""Is called on the job's thread after each task batch, with the pass's name and progress."""


def show_bytes(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} {unit}" if unit == "B" or size >= 100 else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


class Meter:
    """Shows the progress of one pass over `total` bytes. Any thread may call `advance`."""

    def __init__(self, name: str, total: float) -> None:
        self.name, self.total, self.done = name, total, 0.0
        self.began = self.logged = time.monotonic()
        self.log_seconds = current_tuning().log_seconds
        self.lock, self.bar = threading.Lock(), None
        if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
            from tqdm import tqdm

            self.bar = tqdm(
                desc=printable(name),
                total=total,
                unit="B",
                unit_scale=True,
                unit_divisor=1024,
                leave=False,
                delay=0.2,
            )

    def advance(self, size: float) -> None:
        with self.lock:
            self.done += size
            if self.bar is not None:
                self.bar.update(min(size, self.total - self.bar.n))
            elif self.total and time.monotonic() - self.logged > self.log_seconds:
                self.logged = time.monotonic()
                left = (self.total - self.done) / self._rate
                share = self.done / self.total
                log.info(
                    "%s: %.0f%%, %s/s, %.0f s left",
                    self.name,
                    100 * share,
                    show_bytes(self._rate),
                    left,
                )

    @property
    def _rate(self) -> float:
        return self.done / max(time.monotonic() - self.began, 1e-9)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        seconds = time.monotonic() - self.began
        level = logging.INFO if seconds > 0.2 and self.total else logging.DEBUG
        log.log(
            level,
            "%s: %s in %.1f s, %s/s",
            self.name,
            show_bytes(self.done),
            seconds,
            show_bytes(self._rate),
        )

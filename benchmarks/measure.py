"""Running a command in a fresh process, and what it cost."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
STORES = Path(os.environ.get("LATENT_STREAM_BENCHMARK_STORES", HERE / "stores"))
# These variables would hold OpenBLAS to older kernels, or make Python compile at every start.
UNSET = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "PYTHONDONTWRITEBYTECODE")
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in UNSET}
ENVIRONMENT["PREFECT_HOME"] = str(STORES / "prefect")


COST_COLUMNS = ("wall s", "user s", "system s", "peak MiB")


def print_heading(title, *columns):
    print(f"\n### {title}\n\n| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")


@dataclass(frozen=True)
class Cost:
    wall: float
    user: float
    system: float
    peak_mib: float
    failure: str | None
    stopped: bool
    """Whether the process was killed at its time limit."""
    bytes_read: int
    """Linux's count of the bytes read from files, the imported modules included."""
    bytes_written: int

    def __str__(self):
        return f"{self.wall:.2f} | {self.user:.2f} | {self.system:.2f} | {self.peak_mib:,.0f}"


def measure(*arguments, limit=600.0, environment=None, successes=(0,)):
    """Of `python *arguments`. A child's peak starts at its parent's, so keep the caller small.

    An exit status that is not among `successes` is a failure.
    """
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        variables = ENVIRONMENT | (environment or {})
        process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
        timer = threading.Timer(limit, os.kill, (process.pid, signal.SIGKILL))
        timer.start()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        wall = time.perf_counter() - began
        timer.cancel()
        read, written = map(int, Path(f"/proc/{process.pid}/io").read_text().split()[1:4:2])
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        log.seek(0)
        last = (log.read().strip().splitlines() or ["killed"])[-1]
    stopped = status != 0 and wall >= limit
    failed = os.waitstatus_to_exitcode(status) not in successes
    failure = f"stopped at {limit:.0f} s" if stopped else last if failed else None
    peak_mib = usage.ru_maxrss / 1024
    return Cost(wall, usage.ru_utime, usage.ru_stime, peak_mib, failure, stopped, read, written)


def drop_from_cache(files):
    """Linux drops only pages that are already on the disk, so each file is flushed first."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def store_for(name):
    """The path of a store of generate.py, which is written on first use."""
    if not (STORES / f"{name}.npz").exists():
        cost = measure(HERE / "generate.py", STORES, name, limit=3600)
        assert cost.failure is None, cost.failure
    return STORES / f"{name}.zarr"


def written_by(*arguments):
    """The text that `python *arguments FILE` writes."""
    with tempfile.NamedTemporaryFile("r") as file:
        cost = measure(*arguments, file.name)
        return cost.failure or file.read()


def options(settings):
    """In the keys of `settings`, "__" stands for a dot."""
    return [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]


def ours(command, *arguments, **settings):
    """The arguments that run our command."""
    return ["-m", "latent_stream", command, *arguments, *options(settings)]

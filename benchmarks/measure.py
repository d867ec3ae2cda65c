"""Running a command in a fresh process, and what it cost."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
STORES = Path(os.environ.get("LATENT_STREAM_BENCHMARK_STORES", HERE / "stores"))
# Where these are set they hold OpenBLAS to older kernels.
ENVIRONMENT = {
    k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
} | {"PREFECT_HOME": str(STORES / "prefect")}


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

    def __str__(self):
        return f"{self.wall:.2f} | {self.user:.2f} | {self.system:.2f} | {self.peak_mib:,.0f}"


def measure(*arguments, limit=600.0, environment=None):
    """Of `python *arguments`. A child's peak starts at its parent's, so keep the caller small."""
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        command = [sys.executable, *map(str, arguments)]
        variables = ENVIRONMENT | (environment or {})
        process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
        timer = threading.Timer(limit, process.kill)
        timer.start()
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - began
        timer.cancel()
        process.returncode = status
        log.seek(0)
        last = (log.read().strip().splitlines() or ["killed"])[-1]
    failure = None if status == 0 else f"stopped at {limit:.0f} s" if wall >= limit else last
    return Cost(wall, usage.ru_utime, usage.ru_stime, usage.ru_maxrss / 1024, failure)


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

"""What is not one local fit: import, report, repeated runs, S3, a cluster, threads, estimators.

A floor is the library call that moves the same bytes.
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

from breadth import variant
from cases import PLS, SCORES, settings_for
from measure import (
    COST_COLUMNS,
    HERE,
    STORES,
    measure,
    options,
    ours,
    print_heading,
    store_for,
    written_by,
)
from servers import free_port, on_s3, serving

PYTHON = HERE / "from_python.py"
INTERFACES = ("command", "Python", "flow")


def show(title, *arguments, environment=None):
    cost = measure(*arguments, limit=120, environment=environment)
    print(f"| {title} | {cost.failure or cost} |", flush=True)


def fits(store, output, **settings):
    """By interface, the arguments that run one job."""
    settings = settings_for(store, output, settings)
    return {
        "command": ours("fit", **settings),
        "Python": [PYTHON, "job", *options(settings)],
        "flow": ours("fit", "--prefect", **settings),
    }


def fit(store, output, **settings):
    return fits(store, output, **settings)["command"]


def importing(folder):
    readers = {
        "csv": "import sys, pyarrow.csv as c; [0 for _ in c.open_csv(sys.argv[1])]",
        "parquet": "import sys, pyarrow.parquet as p; p.read_table(sys.argv[1])",
        "netcdf": "import sys, netCDF4; netCDF4.Dataset(sys.argv[1])['x'][:]",
    }
    for name, reader in readers.items():
        index = [] if name == "netcdf" else ["--index", "time"]
        show(name, *ours("import", variant(name), "-o", folder / f"{name}.zarr", *index))
        show(f"{name}: Python", PYTHON, "importing", variant(name), folder / name, *index[1:])
        show(f"{name}: floor, reading", "-c", reader, variant(name))


def report(folder):
    for name, settings in {"PCA": {}, "PLS, 10 folds": PLS | {"validation__folds": 10}}.items():
        measure(*fit(variant("medium"), folder / "model.zarr", **SCORES, **settings))
        show(name, *ours("report", folder / "model.zarr", "-o", folder / "report.html"))
        show(f"{name}: Python", PYTHON, "report", folder / "model.zarr", folder / "report.html")


_APPEND = "import sys, zarr; x = zarr.open_array(sys.argv[1]); x.append(x[: x.shape[0] // 50])"


def repeated(folder):
    store, model = folder / "in.zarr", folder / "fixed.zarr"
    shutil.copytree(variant("tall"), store, ignore=shutil.ignore_patterns("y"))
    measure(*fit(store, model))
    for name, flags in {"command": [], "Python": None, "flow": ["--prefect"]}.items():
        jobs = {"fit": fits(store, folder / f"{name}.zarr")[name]}
        if flags is not None:
            jobs["apply"] = ours("apply", model, store, folder / f"{name}-scores.zarr", *flags)
        for state in ("first run", "unchanged", "2% appended"):
            if state == "2% appended":
                measure("-c", _APPEND, store / "x")
            for job, arguments in jobs.items():
                show(f"{job}, {state}: {name}", *arguments)
    offline = {"PREFECT_SERVER_ANALYTICS_ENABLED": "false", "DO_NOT_TRACK": "1"}
    show("floor: an empty flow", PYTHON, "empty-flow", environment=offline)


_DOWNLOAD = "import sys, zarr; zarr.open_array(sys.argv[1], mode='r')[:]"


def s3(folder):
    """Against moto's server, which shares the cores."""
    with on_s3(variant("medium")) as (store, environment):
        runs = {
            "floor: reading with Zarr": ["-c", _DOWNLOAD, f"{store}/x"],
            **{
                f"input on S3: {name}": fits(store, folder / f"{name}.zarr")[name]
                for name in INTERFACES
            },
            "output on S3 too": fit(store, "s3://data/model.zarr"),
            "the same with scores": fit(store, "s3://data/scored.zarr", **SCORES),
        }
        for title, arguments in runs.items():
            show(title, *arguments, environment=environment)


def cluster(folder):
    """Two worker processes of one thread. CPU time and memory are the driver's alone."""
    port = free_port()
    scheduler = {"host": "127.0.0.1", "port": port, "dashboard_address": "127.0.0.1:0"}
    worker = {"nthreads": 1, "memory_limit": "2GiB", "host": "127.0.0.1"}
    address = f"tcp://127.0.0.1:{port}"

    def spec(kind, options):
        text = json.dumps({"cls": f"distributed.{kind}", "opts": options})
        return "distributed.cli.dask_spec", "--spec", text

    with (
        serving(port, *spec("Scheduler", scheduler)),
        serving(port, *spec("Nanny", worker), address),
        serving(port, *spec("Nanny", worker), address),
    ):
        remote = {"compute__scheduler": address, "compute__memory": "2GiB"}
        measure(*fit(variant("medium"), folder / "warm-up.zarr", **remote))
        for name in INTERFACES:
            show(f"tall: {name}", *fits(variant("tall"), folder / f"{name}.zarr", **remote)[name])
        for name in ("tall", "square", "wide"):
            show(
                f"{name}, with scores",
                *fit(variant(name), folder / f"{name}.zarr", **SCORES, **remote),
            )


def threads(folder):
    """Wall seconds, and in brackets the gain over one thread once start-up is taken off."""
    counts = [2**k for k in range(len(os.sched_getaffinity(0)).bit_length())]
    print_heading("threads", "start-up", *map(str, counts))

    def quickest(store, **settings):
        command = fit(store, folder / "model.zarr", **settings)
        return min(measure(*command, "--full").wall for _ in range(3))

    start = quickest(store_for("small"))
    for name, settings in (("tall", {}), ("tall", SCORES), ("square", {}), ("wide", {})):
        one, *more = (
            quickest(variant(name), compute__threads=n, compute__memory="8GiB", **settings)
            for n in counts
        )
        cells = [f"{wall:.2f} ({(one - start) / (wall - start):.2f})" for wall in more]
        title = name + ", with scores" * bool(settings)
        print(f"| {title} | {start:.2f} | {one:.2f} | {' | '.join(cells)} |", flush=True)


def containers(folder):
    methods = "fit", "transform", "predict", "monitor", "score", "inverse_transform"
    print_heading("PLS from Python, seconds", *methods)
    print(written_by(PYTHON, "containers", variant("medium")))


def small(folder):
    print("\n### 60 × 401 from Python\n")
    print(written_by(PYTHON, "small", store_for("small")))


OWN_HEADINGS = (threads, containers, small)
JOBS = {job.__name__: job for job in (importing, report, repeated, s3, cluster, *OWN_HEADINGS)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"of: {', '.join(JOBS)} (default: all)")
    STORES.mkdir(parents=True, exist_ok=True)
    for name in parser.parse_args().jobs or JOBS:
        if JOBS[name] not in OWN_HEADINGS:
            print_heading(name, *COST_COLUMNS)
        with tempfile.TemporaryDirectory(dir=STORES) as temporary:
            JOBS[name](Path(temporary))

"""Fits of any shape on made-up stores, each run in a fresh process whose peak memory is measured.

`python measured_jobs.py WAY SETTINGS` is that process.
"""

import json
import os
import re
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xarray as xr
import zarr

MIB = 2**20


@dataclass(frozen=True)
class Job:
    samples: int
    features: int
    method: str = "pca"
    components: float = 5
    responses: int = 1
    """For plsda, the number of classes."""
    second_field: bool = False
    """Whether a PCA has those responses too."""
    variables: int = 1
    files: int = 0
    """How many NetCDF files hold the data. 0 is one Zarr store."""
    labels: str | None = None
    """Of the samples: "text" or "dates"."""
    y_apart: str | None = None
    """Y in a store of its own, with its samples "in order" or "shuffled"."""
    chunk_cells: int = 2**21
    rank: int = 12
    """Of the planted components. 0 is a flat spectrum."""
    gaps: float = 0
    """The share of the samples that lack a cell."""
    cloud: float = 0
    """The share of the cells that are missing besides."""
    way: str = "command"
    """Or "python", which leaves the allocator as it is, or "estimator", or "plan"."""
    settings: dict = field(default_factory=dict)
    """More of the config, by dotted key."""


@dataclass(frozen=True)
class Run:
    budget: int
    peak: float
    planned: float | None
    needed: int | None
    """The budget that a refusal named. All four are in MiB."""
    seconds: float
    """Of processor time."""
    tuned_allocator: bool


def draw(seed):
    """A job of a few seconds, with any shape, method and options."""
    generator = np.random.default_rng(seed)

    def pick(*options):
        return options[generator.integers(len(options))]

    samples, features = pick((300_000, 20), (20_000, 400), (2_500, 3_000), (200, 50_000))
    method, labels = pick("pca", "pca", "pcr", "pls", "plsda"), pick(None, "text", "dates")
    is_tall, is_pca = samples > 4 * features, method == "pca"
    solvers = ["auto", "auto", "stream"] + ["covariance"] * is_tall + ["gram"] * (samples < 3000)
    steps = ["snv", "msc", *(["climatology", "detrend"] if labels == "dates" else [])]
    settings = {
        "model.solver": pick(*solvers),
        "model.missing": pick("nipals", "drop"),
        "x.scale": pick("none", "std"),
        "x.preprocess": pick([], [], [{"step": pick(*steps)}]),
        "output.scores": pick(True, True, False),
        "compute.threads": pick(1, 2, 4),
    }
    if is_pca:
        settings["model.rotation"] = pick("none", "varimax")
    elif pick(True, False):
        settings |= {"validation.folds": pick(3, 5), "validation.choose": pick(None, "min")}
    return Job(
        samples,
        features,
        method,
        components=pick(2, 8, *([0.9] if method in ("pca", "pcr") else [])),
        responses=pick(2, 4, 30),
        variables=pick(1, 1, 4),
        files=pick(0, 0, 6) if labels == "dates" else 0,
        labels=labels,
        y_apart=pick(None, "in order", "shuffled") if labels and not is_pca else None,
        gaps=pick(0, 0, 5 / samples),
        way=pick("command", "python", "estimator"),
        settings=settings,
    )


def _tile(job, rows, generator):
    """The rows of X and Y that the whole data repeats."""
    scores = generator.standard_normal((rows, job.rank), "f4") * 0.8 ** np.arange(job.rank)
    x = generator.standard_normal((rows, job.features), "f4")
    x += (10 * scores).astype("f4") @ generator.standard_normal((job.rank, job.features), "f4")
    if job.method == "plsda":
        y = (x[:, 0].argsort().argsort() * job.responses // rows).astype("i2")
    else:
        y = x[:, :12] @ generator.standard_normal((min(12, job.features), job.responses), "f4")
        y += generator.standard_normal(y.shape, "f4")
    gappy = np.flatnonzero(generator.random(rows) < job.gaps)
    x[gappy, generator.integers(job.features, size=len(gappy))] = np.nan
    if job.cloud:
        x[generator.random(x.shape) < job.cloud] = np.nan
    return x, y


def _labels(job):
    if job.labels == "text":
        return np.array([f"batch-2024/specimen-{i:09}" for i in range(job.samples)], object)
    return np.datetime64("1990", "s") + np.arange(job.samples) * (10**9 // job.samples)


def _write_repeated(path, name, tile, length, rows):
    """Quick at any length, because the chunks after the tile's are links to them."""
    array = zarr.open_group(path).create_array(
        name,
        shape=(length, *tile.shape[1:]),
        chunks=(rows, *tile.shape[1:]),
        dtype=tile.dtype,
        dimension_names=("time", f"{name}_index")[: tile.ndim],
        compressors=zarr.codecs.ZstdCodec(level=1),
        config={"write_empty_chunks": True},
    )
    array[: len(tile)] = tile
    own, rest = -(-len(tile) // rows), "/0" * (tile.ndim - 1)
    for i in range(own, -(-length // rows)):
        (file := path / f"{name}/c/{i}{rest}").parent.mkdir(exist_ok=True)
        file.hardlink_to(path / f"{name}/c/{i % own}{rest}")


def write_data(job, folder):
    """Write the job's input into an empty folder, and return its config by dotted key."""
    generator, store = np.random.default_rng(0), folder / "x.zarr"
    rows = min(max(job.chunk_cells // (job.features + job.responses), 1), job.samples, 2**18)
    x, y = _tile(job, min(max(4, 1000 // rows) * rows, job.samples), generator)
    arrays = {f"x{i}": part for i, part in enumerate(np.array_split(x, job.variables, 1))}
    config = {"x.store": str(store), "x.variables": list(arrays), "model.method": job.method}
    config |= {"model.n_components": job.components, "compute.threads": 2}
    coords = {"time": _labels(job)} if job.labels else {}
    if job.method != "pca" or job.second_field:
        config["y.variables"] = ["y"]
        arrays |= {} if job.y_apart else {"y": y}
    with warnings.catch_warnings(action="ignore"):
        if job.files:
            config["x.store"] = str(folder / "*.nc")
            for i, at in enumerate(np.array_split(np.arange(job.samples), job.files)):
                part = {name: _variable(name, tile, at) for name, tile in arrays.items()}
                xr.Dataset(part, {"time": coords["time"][at]}).to_netcdf(folder / f"{i:05}.nc")
        else:
            xr.Dataset(coords=coords).to_zarr(store, consolidated=False)
            for name, tile in arrays.items():
                _write_repeated(store, name, tile, job.samples, rows)
        if job.y_apart:
            config["y.store"] = str(folder / "y.zarr")
            shuffled = job.y_apart == "shuffled"
            at = generator.permutation(job.samples) if shuffled else np.arange(job.samples)
            apart = xr.Dataset({"y": _variable("y", y, at)}, {"time": coords["time"][at]})
            apart.to_zarr(config["y.store"], consolidated=False)
    return config | job.settings


def _variable(name, tile, positions):
    return xr.Variable(("time", f"{name}_index")[: tile.ndim], tile[positions % len(tile)])


def run(job, config, budget):
    """Fit in a fresh process, within `budget` MiB. A second fit replaces the first one's result."""
    output = Path(config["x.store"]).with_name("model.zarr")
    config = config | {"compute.memory": f"{budget}MiB", "output.store": str(output)}
    command = [sys.executable, __file__, job.way, json.dumps(config)]
    # Idle OpenBLAS threads spin, which on a busy machine would count as most of the work.
    environment = os.environ | {"OPENBLAS_THREAD_TIMEOUT": "4"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return Run(budget, **json.loads(done.stdout))


def _fit_and_report(way, settings):
    symbols = set()
    sys.addaudithook(lambda event, of: symbols.add(of[1]) if event == "ctypes.dlsym" else None)

    from latent_stream.config_file import load_config
    from latent_stream.engine.heap import share_one_heap
    from latent_stream.errors import InputError
    from latent_stream.jobs.fit import fit_in_memory, plan_fit, run_fit

    sections = {}
    for key, value in settings.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    config, planned, needed = load_config(sections), None, None
    if way in ("command", "plan"):
        share_one_heap()
    try:
        if way == "estimator":
            fit_in_memory(config, None).load()
        else:
            planned = plan_fit(config)["peak_memory"] / MIB
        if way in ("command", "python"):
            run_fit(config)
    except InputError as error:
        if not (named := re.search(r"needs about (\d+)MiB", str(error))):
            raise
        needed = int(named[1])
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    found = {"peak": peak, "planned": planned, "needed": needed, "seconds": time.process_time()}
    print(json.dumps(found | {"tuned_allocator": "mallopt" in symbols}))


if __name__ == "__main__":
    _fit_and_report(sys.argv[1], json.loads(sys.argv[2]))

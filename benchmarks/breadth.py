"""latent-stream alone, on other encodings, features and sizes: time, and memory against the plan.

All groups but `scale` go through the command, an estimator and the flow, and take a few minutes
each. `scale` writes about 20 GB of stores.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from cases import PCR, PLS, SCORES, settings_for, steps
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

SUFFIXES = {"netcdf": "nc", "csv": "csv", "parquet": "parquet"}
CLIMATE = SCORES | {"x__sample_dims": "time", "x__area_weights": "coslat"}
IMAGE = SCORES | {"x__sample_dims": "[row,column]"}
ANOMALIES = CLIMATE | steps('step = "climatology", by = "month"')
BY_YEAR = {"validation__folds__by": "time.year"}
ENCODINGS = (
    "medium",
    "packed",
    "float64",
    "blosc",
    "uncompressed",
    "tiny-chunks",
    "by-column",
    "shards",
    "masked",
    "netcdf",
)
GROUPS = {
    "encodings": {
        **{name: (name, {}) for name in ENCODINGS},
        "one-chunk, 2 GiB": ("one-chunk", {"compute__memory": "2GiB"}),
        "three variables": ("medium", {"x__variables": "[x0,x1,x2]"}),
        "flat spectrum, 8,000 × 8,000": ("flat", {}),
    },
    "features": {
        "PCA": ("medium", {}),
        "one thread": ("medium", {"compute__threads": 1}),
        "scores": ("medium", SCORES),
        "varimax and scores": ("medium", SCORES | {"model__rotation": "varimax"}),
        "weights": ("medium", {"x__sample_weights": "weight"}),
        "climatology": ("medium", steps('step = "climatology", by = "dayofyear"')),
        "detrend": ("medium", steps('step = "detrend"')),
        "snv": ("medium", steps('step = "snv"')),
        "msc": ("medium", steps('step = "msc"')),
        "savgol": ("medium", steps('step = "savgol", deriv = 1')),
        "20,000 gaps": ("many-gaps", {}),
        "PLS": ("medium", PLS),
        "PLS, streamed": ("medium", PLS | {"model__solver": "stream"}),
        "PLS, 10 random folds": ("medium", PLS | {"validation__scheme": "random"}),
        "PLS-DA, 10 folds": (
            "medium",
            {"model__method": "plsda", "y__variables": "kind", "validation__folds": 10},
        ),
    },
    "uses": {
        "EOFs of anomalies": ("climate", ANOMALIES),
        "PLS of a field, 5 folds": ("climate", CLIMATE | PLS | {"validation__folds": 5}),
        "PLS of anomalies, 5 folds": ("climate", ANOMALIES | PLS | {"validation__folds": 5}),
        "PCR of a field, 10 folds": ("climate", CLIMATE | PCR | {"validation__folds": 10}),
        "PLS of monthly anomalies, 40 folds": ("monthly", ANOMALIES | PLS | BY_YEAR),
        "PCA of an image": ("spectra", IMAGE),
        "PLS of an image, snv": ("spectra", IMAGE | PLS | steps('step = "snv"')),
    },
    "gaps": {
        f"{shape}{suffix}": (f"{shape}{suffix}", {})
        for shape in ("tall", "wide", "square")
        for suffix in ("", "-gaps")
    },
    "scale": {
        "2,000 × 200,000 by rows": ("wide", SCORES),
        "2,000 × 200,000 by columns": ("wide-by-column", SCORES),
        "30,000 × 30,000": ("30000-square", SCORES),
        "5,000,000 × 200": ("5000000-tall", SCORES),
        "1,600,000 × 500 packed, 2 GiB": ("tenth-of-huge", SCORES | {"compute__memory": "2GiB"}),
        "16,000,000 × 500 packed, 2 GiB": ("huge", SCORES | {"compute__memory": "2GiB"}),
    },
}


def variant(name):
    if name in ("tall", "wide", "square"):
        return store_for(name)
    if not (STORES / f"{name}.done").exists():
        cost = measure(HERE / "variants.py", STORES, name, limit=3600)
        assert cost.failure is None, cost.failure
    return STORES / f"{name}.{SUFFIXES.get(name, 'zarr')}"


def run(title, store, settings, *, everywhere):
    """Through the command; and either through Python and the flow too, or with a check."""
    with tempfile.TemporaryDirectory(dir=STORES) as folder:
        settings = settings_for(variant(store), f"{folder}/model.zarr", settings)
        plan = json.loads(
            subprocess.check_output([sys.executable, *ours("plan", "--json", **settings)])
        )
        command = ours("fit", "--full", **settings)
        cost = min(
            (measure(*command, limit=120) for _ in range(1 + everywhere)), key=lambda c: c.wall
        )
        if cost.failure:
            return print(f"| {title} | {cost.failure} |", flush=True)
        root = json.loads(Path(folder, "model.zarr", "zarr.json").read_text())
        header = root["attributes"]["latent_stream"]
        cells = [title, header["solver"], header["passes"], cost, plan["peak_memory"] // 2**20]
        if everywhere:
            python = [HERE / "from_python.py", "fit", *options(settings)]
            for other in (measure(*python, limit=120), measure(*command, "--prefect", limit=120)):
                cells.append(other.failure or f"{other.wall:.2f}")
        else:
            cells.append(written_by(HERE / "variants.py", folder, "model.zarr"))
    return print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="+", choices=list(GROUPS))
    parser.add_argument("--only", default="", help="only the rows whose titles hold this text")
    args = parser.parse_args()
    STORES.mkdir(parents=True, exist_ok=True)
    for group in args.groups:
        everywhere = group != "scale"
        more = ("Python, wall s", "flow, wall s") if everywhere else ("recovery",)
        print_heading(group, "solver", "passes", *COST_COLUMNS, "planned MiB", *more)
        for title, (store, settings) in GROUPS[group].items():
            if args.only in title:
                run(title, store, settings, everywhere=everywhere)

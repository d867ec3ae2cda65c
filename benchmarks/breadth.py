"""latent-stream alone, on other encodings, features and sizes: time, and memory against the plan.

`encodings` and `features` take a few minutes. `scale` writes about 20 GB of stores.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import store_for
from measure import COST_COLUMNS, HERE, STORES, measure, ours, print_heading

PLS = {"model__method": "pls", "y__variables": "y"}
SCORES = {"output__scores": "true"}


def steps(*tables):
    return {"x__preprocess": f"[{', '.join(f'{{ {table} }}' for table in tables)}]"}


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
    return STORES / f"{name}.{'nc' if name == 'netcdf' else 'zarr'}"


def run(title, store, settings, check):
    with tempfile.TemporaryDirectory(dir=STORES) as folder:
        defaults = {"x__store": variant(store), "x__variables": "x", "x__sample_dims": "sample"}
        defaults |= {"compute__memory": "1GiB", "output__scores": "false"}
        settings = defaults | settings | {"output__store": f"{folder}/model.zarr"}
        cost = measure(*ours("fit", **settings), limit=120)
        if cost.failure:
            return print(f"| {title} | {cost.failure} |", flush=True)
        plan = json.loads(
            subprocess.check_output([sys.executable, *ours("plan", "--json", **settings)])
        )
        root = json.loads(Path(folder, "model.zarr", "zarr.json").read_text())
        header, recovered = root["attributes"]["latent_stream"], ""
        if check:
            measure(HERE / "variants.py", folder, "model.zarr")
            recovered = Path(folder, "recovery.txt").read_text() + " |"
    planned = f"{plan['peak_memory'] / 2**20:,.0f}"
    return print(
        f"| {title} | {header['solver']} | {header['passes']} | {cost} | {planned} | {recovered}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="+", choices=list(GROUPS))
    parser.add_argument("--only", default="", help="only the rows whose titles hold this text")
    args = parser.parse_args()
    STORES.mkdir(parents=True, exist_ok=True)
    for group in args.groups:
        print_heading(group, "solver", "passes", *COST_COLUMNS, "planned MiB")
        for title, (store, settings) in GROUPS[group].items():
            if args.only in title:
                run(title, store, settings, check=group == "scale")

"""latent-stream beside its peers: the same store, a fresh process each, every answer checked.

Prints a Markdown table per case. Stores are generated on first use and take about 4 GB.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from measure import COST_COLUMNS, HERE, STORES, measure, ours, print_heading, written_by

TOLERANCE = 1e-6
QUICK_PCA = (
    "scikit-learn PCA",
    "scikit-learn PCA, float32 centred first",
    "scikit-learn PCA, float64",
)
DASK_PCA = ("dask-ml PCA", "xeofs", "xeofs, QR iterator")
LARGE_PCA = ("floor: decoding", *QUICK_PCA, "scikit-learn PCA, float64 ARPACK", *DASK_PCA)
IKPLS_1, IKPLS_2 = ("ikpls 1", "ikpls 1, float32"), ("ikpls 2", "ikpls 2, float32")
SKLEARN_PLS, DASK_COV = "scikit-learn PLSRegression", "dask.array.cov and eigh"
PLAIN_IKPLS = "ikpls 2, own loading and centring"
FLOORS = ("floor: decoding", "floor: decoding and float32 XᵀX")


@dataclass(frozen=True)
class Case:
    store: str
    task: str
    peers: tuple[str, ...]
    scores: bool = False


CASES = {
    "tall-pca": Case(
        "tall", "pca", (*FLOORS, *QUICK_PCA, DASK_COV, "scikit-learn IncrementalPCA", *DASK_PCA)
    ),
    "tall-pls": Case("tall", "pls", (*IKPLS_1, *IKPLS_2, PLAIN_IKPLS, SKLEARN_PLS)),
    "tall-pls-cv": Case(
        "tall", "cv", ("ikpls fast cross-validation", "ikpls fast cross-validation, float32")
    ),
    "tall-pca-scores": Case("tall", "pca", (*QUICK_PCA, DASK_COV), scores=True),
    "tall-pls-scores": Case("tall", "pls", (*IKPLS_1, *IKPLS_2), scores=True),
    "wide-pca": Case("wide", "pca", LARGE_PCA),
    "wide-pls": Case("wide", "pls", (*IKPLS_1, SKLEARN_PLS)),
    "square-pca": Case("square", "pca", LARGE_PCA),
    "square-pls": Case("square", "pls", (*IKPLS_1, SKLEARN_PLS)),
    "small-pls": Case("small", "pls", ("ikpls 1", SKLEARN_PLS), scores=True),
}
_READ = """
import sys, numpy, xarray
numpy.save(sys.argv[1], xarray.open_zarr(sys.argv[2])[sys.argv[3]].values)
"""
_ANSWER = {"pca": "explained_variance", "pls": "coefficients", "cv": "rmsecv"}


def store_for(name):
    if not (STORES / f"{name}.npz").exists():
        cost = measure(HERE / "stores.py", STORES, name)
        assert cost.failure is None, cost.failure
    return STORES / f"{name}.zarr"


def fit_arguments(case, output):
    settings = {"x__store": store_for(case.store), "x__variables": "x", "output__store": output}
    settings |= {"output__scores": str(case.scores).lower(), "compute__memory": "1GiB"}
    if case.task != "pca":
        settings |= {"model__method": "pls", "y__variables": "y"}
    if case.task == "cv":
        settings["validation__folds"] = 10
    return ours("fit", **settings)


def run_once(case, name, limit):
    """The cost, and the answer's relative error if there is an answer."""
    with tempfile.TemporaryDirectory(dir=STORES) as folder:
        answer = Path(folder) / "answer.npy"
        if name == "latent-stream":
            cost = measure(*fit_arguments(case, f"{folder}/model.zarr"))
            measure("-c", _READ, answer, f"{folder}/model.zarr", _ANSWER[case.task])
        else:
            arguments = name, store_for(case.store), folder, str(case.scores).lower()
            cost = measure(HERE / "peers.py", *arguments, limit=limit)
        if cost.failure or not (found := np.load(answer)).size:
            return cost, None
    exact = np.load(STORES / f"{case.store}.npz")[case.task]
    scale = np.abs(exact).max(0) if case.task == "pls" else exact
    return cost, float(np.max(np.abs(found[-len(exact) :] - exact) / scale))


def best_of(repeats, run):
    """Slow runs are not repeated: noise hardly changes their rank."""
    runs = [run()]
    while len(runs) < repeats and runs[0][0].wall < 12:
        runs.append(run())
    return min(runs, key=lambda result: result[0].wall)


def compare(title, case, args):
    print_heading(title, *COST_COLUMNS, "error")
    right = {}
    for name in ("latent-stream", *case.peers):
        if name == "latent-stream" or args.peers in name:
            cost, error = best_of(args.repeats, lambda: run_once(case, name, args.limit))  # noqa: B023
            verdict = (
                "" if error is None else f"{error:.0e}" + ("" if error <= TOLERANCE else " wrong")
            )
            print(f"| {name} | {cost} | {cost.failure or verdict} |", flush=True)
            if error is not None and error <= TOLERANCE:
                right[name] = cost
    if (own := right.pop("latent-stream", None)) and right:
        name, peer = min(right.items(), key=lambda item: item[1].wall)
        wall, user = peer.wall / own.wall, peer.user / own.user
        print(f"\nAgainst {name}: {wall:.2f}x in wall time, {user:.2f}x in user time.")


def apply_and_reconstruct(args):
    print_heading("apply and reconstruct", *COST_COLUMNS)
    with tempfile.TemporaryDirectory(dir=STORES) as folder:
        model, store = f"{folder}/model.zarr", store_for("tall")
        measure(*fit_arguments(CASES["tall-pca-scores"], model))

        def floor(name):
            return lambda out: [HERE / "peers.py", name, store, out, "true"]

        commands = {
            "apply": lambda out: ours(
                "apply", model, store, f"{out}/o.zarr", compute__memory="1GiB"
            ),
            "floor: decoding and writing": floor("floor: decoding and writing"),
            "reconstruct": lambda out: ours(
                "reconstruct", model, f"{out}/o.zarr", compute__memory="1GiB"
            ),
            "floor: writing": floor("floor: writing"),
        }

        def run(command):
            with tempfile.TemporaryDirectory(dir=folder) as out:
                return measure(*command(out)), None

        for name, command in commands.items():
            cost, _ = best_of(args.repeats, lambda: run(command))  # noqa: B023
            print(f"| {name} | {cost} | {cost.failure or ''}", flush=True)


def small_from_python(args):
    print("\n### 60 × 401 from Python\n")
    print(written_by(HERE / "from_python.py", "small", store_for("small")))


OTHERS = {"apply": apply_and_reconstruct, "small-python": small_from_python}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"of: {', '.join([*CASES, *OTHERS])} (default: all)"
    )
    parser.add_argument("--repeats", type=int, default=3, help="the quickest run is shown")
    parser.add_argument("--limit", type=float, default=40, help="seconds before a peer is stopped")
    parser.add_argument("--peers", default="", help="only the peers whose names hold this text")
    args = parser.parse_args()
    STORES.mkdir(parents=True, exist_ok=True)
    for title in args.cases or [*CASES, *OTHERS]:
        OTHERS[title](args) if title in OTHERS else compare(title, CASES[title], args)

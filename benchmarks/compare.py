"""latent-stream beside its peers: the same store, a fresh process each, every answer checked.

Prints a Markdown table for each case, and then one of all the races. Stores are generated on first
use. They take 8 GB, and that of the case "beyond-ram" another 27 GB.
"""

import argparse
import json
import math
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from cases import CASES, Case, Floor, OneFit, Peers, settings_for
from measure import (
    COST_COLUMNS,
    HERE,
    STORES,
    Cost,
    drop_from_cache,
    measure,
    ours,
    print_heading,
    store_for,
)
from servers import on_s3

TOLERANCE = 1e-6
REPEATED_BELOW = 12
"""Runs of more seconds than this are not repeated, since noise hardly changes their rank."""
RESULT_VARIABLES = {"pca": "explained_variance", "pls": "coefficients", "mca": "score_covariance"}
"""The variable of our result that holds each exact answer. All other answers are in `rmsecv`."""
_READ = "import sys, numpy, zarr; numpy.save(sys.argv[1], zarr.open_array(sys.argv[2])[:])"


@dataclass(frozen=True)
class Run:
    name: str
    cost: Cost
    error: float | None = None
    passes: int | None = None

    @property
    def is_right(self):
        return not self.cost.failure and (self.error is None or self.error <= TOLERANCE)

    @property
    def verdict(self):
        if self.cost.failure or self.error is None:
            return self.cost.failure or ""
        return f"{self.error:.0e}" + ("" if self.is_right else " wrong")


@dataclass(frozen=True)
class Track:
    """A case, with its input in place."""

    case: Case
    store: str
    files: list[Path]
    environment: dict | None

    def measure(self, *arguments, limit=600.0):
        if self.case.source == "cold":
            drop_from_cache(self.files)
        return measure(*arguments, limit=limit, environment=self.environment)

    def error(self, folder):
        """Relative to each exact value, or for coefficients to the largest of each response."""
        exact = np.load(STORES / f"{self.case.store}.npz")[self.case.answer]
        scale = np.abs(exact).max(0) if self.case.answer == "pls" else exact
        found = np.load(folder / "answer.npy")[-len(exact) :]
        return float(np.max(np.abs(found - exact) / scale))


@contextmanager
def track_for(case):
    path = store_for(case.store)
    folder = path.with_suffix(".files") if case.source == "netcdf" else path
    files = [file for file in folder.rglob("*") if file.is_file()]
    if case.source != "cold":
        for file in files:
            file.read_bytes()
    if case.source == "s3":
        with on_s3(path) as (url, environment):
            yield Track(case, url, files, environment)
    else:
        yield Track(case, f"{folder}/*.nc" if case.source == "netcdf" else str(path), files, None)


def run_ours(track, folder, name="latent-stream"):
    case, model = track.case, folder / "model.zarr"
    cost = track.measure(*ours("fit", **settings_for(track.store, model, case.settings)))
    if cost.failure:
        return Run(name, cost)
    if case.command != "fit":
        inputs = [model, track.store] if case.command == "apply" else [model]
        command = ours(case.command, *inputs, folder / "out.zarr", compute__memory="1GiB")
        return Run(name, track.measure(*command))
    passes = json.loads((model / "zarr.json").read_text())["attributes"]["latent_stream"]["passes"]
    if case.answer is None:
        return Run(name, cost, passes=passes)
    variable = RESULT_VARIABLES.get(case.answer, "rmsecv")
    measure("-c", _READ, folder / "answer.npy", model / variable)
    return Run(name, cost, track.error(folder), passes)


def run_peer(track, folder, name, script="peers.py", limit=600.0):
    scores = track.case.settings.get("output__scores", "false")
    cost = track.measure(HERE / script, name, track.store, folder, scores, limit=limit)
    if (left := folder / "seconds_left.txt").exists():
        cost = replace(cost, wall=cost.wall + float(left.read_text()))
    has_answer = not cost.failure and np.load(folder / "answer.npy").size
    return Run(name, cost, track.error(folder) if has_answer else None)


def quickest(track, run, repeats):
    """Calls `run(track, folder)` up to `repeats` times, and prints the quickest run."""
    runs = []
    for _ in range(repeats):
        with tempfile.TemporaryDirectory(dir=STORES) as folder:
            runs.append(run(track, Path(folder)))
        if not runs[0].is_right or runs[0].cost.wall > REPEATED_BELOW:
            break
    best = min(runs, key=lambda run: run.cost.wall)
    reads = best.cost.bytes_read / sum(file.stat().st_size for file in track.files)
    counts = f"{best.passes or ''} | {best.cost.bytes_read / 1e6:,.0f} | {reads:.1f}"
    print(f"| {best.name} | {best.cost} | {counts} | {best.verdict} |", flush=True)
    return best


def race_peers(track, own, peers, args):
    """A peer is stopped past the target, or once it is slower than another that is right.

    The race is against the quickest that is right, else those that were stopped, else a wrong one.
    """
    limit, runs = min(args.margin * peers.target * own.cost.wall, args.limit), []
    for name in filter(lambda name: args.peers in name, peers.names):
        peer = partial(run_peer, name=name, script=peers.script, limit=limit)
        runs.append(quickest(track, peer, args.repeats))
        if runs[-1].is_right:
            limit = min(limit, runs[-1].cost.wall)
    runs = [run for run in runs if run.cost.stopped or not run.cost.failure]
    if not runs:
        return "no peer ran", "", "", "", ""
    best = min(runs, key=lambda run: (not run.is_right, not run.cost.stopped, run.cost.wall))
    ratio = best.cost.wall / own.cost.wall
    outcome = "met" if ratio >= peers.target else "not decided" if best.cost.stopped else "missed"
    if best.cost.stopped:
        names = "; ".join(run.name for run in runs if run.cost.stopped)
        cells = names, f"over {best.cost.wall:.1f}", "", f"over {math.floor(10 * ratio) / 10}x"
    else:
        cells = *figures(best), f"{ratio:.2f}x" + ("" if best.is_right else ", and it is wrong")
    return *cells, f"{peers.target}x: {outcome}"


def race_floor(track, own, floor, args):
    """Against a floor, or against our own fit of a smaller job."""
    if isinstance(floor, OneFit):
        settings = {key: value for key, value in track.case.settings.items() if key != floor.key}
        track = replace(track, case=replace(track.case, settings=settings, answer=None))
        run = quickest(track, partial(run_ours, name="one fit of ours"), args.repeats)
    else:
        run = quickest(track, partial(run_peer, name=floor.name), args.repeats)
    if run.cost.failure:
        return run.name, "failed", "", "", ""
    ratio = own.cost.wall / run.cost.wall
    target = floor.target and f"{floor.target}: {'met' if ratio <= floor.target else 'missed'}"
    return *figures(run), f"{ratio:.2f} times its time", target or ""


def figures(run):
    return run.name, f"{run.cost.wall:.2f}", f"{run.cost.peak_mib:,.0f}"


RACES = {Peers: race_peers, Floor: race_floor, OneFit: race_floor}


def compare(title, args):
    """Prints the runs of one case, and returns a row of the summary for each of its races."""
    print_heading(title, *COST_COLUMNS, "passes", "MB read", "times the input", "error")
    with track_for(CASES[title]) as track:
        own = quickest(track, run_ours, args.repeats)
        start = title, *figures(own)[1:], str(own.passes or ""), own.verdict
        if own.cost.failure or args.alone:
            return [start]
        races = (RACES[type(rival)](track, own, rival, args) for rival in track.case.rivals)
        return [(*start, *race) for race in races]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of: {', '.join(CASES)} (default: all)")
    parser.add_argument("--repeats", type=int, default=3, help="the quickest run is shown")
    parser.add_argument(
        "--margin",
        type=float,
        default=1.1,
        help="a peer is stopped at this multiple of the time that meets the target (default: 1.1)",
    )
    parser.add_argument("--limit", type=float, default=600, help="most seconds for any peer")
    parser.add_argument("--peers", default="", help="only the peers whose names hold this text")
    parser.add_argument("--alone", action="store_true", help="run only latent-stream")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"no case is named {', '.join(sorted(unknown))}")
    STORES.mkdir(parents=True, exist_ok=True)
    rows = [row for title in args.cases or CASES for row in compare(title, args)]
    columns = "seconds", "MiB", "passes", "error", "against", "its seconds", "its MiB"
    print_heading("All races", *columns, "result", "target")
    for row in rows:
        print(f"| {' | '.join(row)} |")


if __name__ == "__main__":
    main()

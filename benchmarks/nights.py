"""The cost of one night's `latent-stream run`, against a log of one week and one of ten years.

python benchmarks/nights.py [CASE ...]

The plant of plant_records.py has 12 tags and a sample a minute, and the model trains on the live
input. Each figure is the median of five nights, each a whole process. The long logs are prepared
on first use, which takes some minutes, and later calls carry on from their last night.
"""

import shutil
import statistics
import sys
from dataclasses import dataclass, field

from measure import COST_COLUMNS, HERE, STORES, measure, ours, print_heading

WEEK, TEN_YEARS = 7, 3653
HEALTHY_DAYS = 2
"""The first model is fitted on these, which have no fault."""
NIGHTS = 5
SETTINGS = {
    "x__scale": "std",
    "model__n_components": 0.9,
    "limits__confidence": 0.99,
    "compute__memory": "2GiB",
    "output__scores": "false",
    "output__keep": 7,
}


@dataclass(frozen=True)
class Case:
    live: str = "live.zarr"
    lab: str | None = None
    settings: dict = field(default_factory=dict)


CASES = {
    "all": Case(),
    "window": Case(settings={"x__window": "6d"}),
    "lab": Case(lab="lab.zarr", settings={"model__method": "pcr", "y__variables": '["quality"]'}),
    "csv": Case(live="csv"),
}


class Plant:
    """The records, model and log of one case. The file `days` says how far the records go."""

    def __init__(self, name, age):
        self.case, self.age, self.folder = CASES[name], age, STORES / "nights" / f"{name}-{age}"

    def prepare(self):
        """A week's log is made afresh, since earlier calls have made it longer."""
        if self.age == WEEK or not (self.folder / "days").exists():
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir(parents=True)
            (self.folder / "plant.toml").touch()
            self.advance(0, HEALTHY_DAYS)
            self.advance(HEALTHY_DAYS, self.age - 1)
        self.night()  # not measured: after a change of the code, it may have to refit

    def night(self):
        days = self.folder / "days"
        first = int(days.read_text()) if days.exists() else self.age - 1
        cost = self.advance(first, first + 1)
        days.write_text(str(first + 1))
        return cost

    def advance(self, first, stop):
        """Add these days to the records, and return the cost of the run that follows."""
        kinds = filter(None, (self.case.live, self.case.lab))
        written = measure(HERE / "plant_records.py", self.folder, first, stop, *kinds)
        assert written.failure is None, written.failure
        cost = measure(*self.command(), limit=3600, successes=(0, 3))
        assert cost.failure is None, cost.failure
        return cost

    def command(self):
        case = self.case
        stores = {"x__store": case.live, "apply__input": case.live, "y__store": case.lab}
        stores |= {"output__store": "model.zarr", "apply__output": "log.zarr"}
        paths = {key: self.folder / name for key, name in stores.items() if name}
        return ours("run", self.folder / "plant.toml", **SETTINGS, **paths, **case.settings)


def row(costs):
    wall, user, system, peak, read, written = (
        statistics.median(getattr(cost, name) for cost in costs)
        for name in ("wall", "user", "system", "peak_mib", "bytes_read", "bytes_written")
    )
    times = f"{wall:.2f} | {user:.2f} | {system:.2f}"
    return f"{times} | {peak:,.0f} | {read / 1e6:.1f} | {written / 1e6:.1f}"


def main(names):
    print_heading("One night", *COST_COLUMNS, "MB read", "MB written")
    for name in names:
        plants = {"one week": Plant(name, WEEK), "ten years": Plant(name, TEN_YEARS)}
        for plant in plants.values():
            plant.prepare()
        # The logs take turns, so that a busy moment of the machine costs both alike.
        nights = [[plant.night() for plant in plants.values()] for _ in range(NIGHTS)]
        for age, costs in zip(plants, zip(*nights, strict=True), strict=True):
            print(f"| {name}, {age} | {row(costs)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(CASES))

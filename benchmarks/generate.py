"""The stores of compare.py, and their exact answers.

python benchmarks/generate.py FOLDER NAME ... writes NAME.zarr and NAME.npz, where they are absent.
"""

import sys
from functools import partial
from pathlib import Path

import exact
import numpy as np
from fields import Grid, write_field, write_yearly_files
from stores import SHAPES, SLOWLY_FALLING, Shape, write_repeated, write_store

COPIES = 85
"""With this many copies of its rows, the store "beyond-ram" takes 27.2 GB, or 25.3 GiB."""


def table(shape, **options):
    return partial(write_store, shape=shape, **options), exact.of_table


def field(grid, answers=exact.of_field):
    return partial(write_field, grid=grid), answers


def with_partner(path):
    return exact.of_field(path, partner=written(path.parent, "partner"))


def with_yearly_files(path):
    write_yearly_files(path.with_suffix(".files"), path)
    return exact.of_field(path)


RECIPES = {
    **{name: table(shape) for name, shape in SHAPES.items()},
    "square-slow": table(SHAPES["square"], sizes=SLOWLY_FALLING),
    "field": field(Grid(2920, 240, 480, (60, 240, 480)), with_partner),
    "partner": field(Grid(2920, 240, 480, (60, 240, 480), seed=2)),
    "field-long": field(Grid(5479, 120, 240, (365, 120, 240))),
    "field-tiles": field(Grid(1461, 300, 400, (1461, 50, 100))),
    "field-short": field(Grid(1461, 180, 360, (30, 180, 360)), with_yearly_files),
    "beyond-ram": (
        partial(write_repeated, shape=Shape(160_000, 500, (16_000, 500)), copies=COPIES),
        partial(exact.of_repeated, copies=COPIES),
    ),
}
"""For each store, the function that writes it and the one that gives its exact answers."""


def written(folder, name):
    """A store gets its name only once it is whole."""
    path, (write, _) = folder / f"{name}.zarr", RECIPES[name]
    if not path.exists():
        write(path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return path


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name in sys.argv[2:]:
        if not (folder / f"{name}.npz").exists():
            _, answers = RECIPES[name]
            np.savez(folder / f"{name}.npz", **answers(written(folder, name)))

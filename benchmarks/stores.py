"""Generated tables with planted components."""

import shutil
import warnings
from dataclasses import dataclass

import numpy as np
import zarr
from measure import drop_from_cache

RESPONSES = 3
QUICKLY_FALLING = 3 * 0.8 ** np.arange(20, dtype="f4")
"""The standard deviations of the planted scores, unless others are given."""
SLOWLY_FALLING = 3 / np.sqrt(np.arange(1, 501, dtype="f4"))
"""Standard deviations whose variances fall as 1/i."""


@dataclass(frozen=True)
class Shape:
    n: int
    p: int
    chunks: tuple[int, int]


SHAPES = {
    "tall": Shape(1_000_000, 500, (16_000, 500)),
    "wide": Shape(2_000, 200_000, (40, 200_000)),
    "square": Shape(20_000, 20_000, (400, 20_000)),
    "small": Shape(60, 401, (60, 401)),
}


def planted_parts(n, p, sizes=QUICKLY_FALLING):
    """Scores (n, rank) with the standard deviations `sizes`, and patterns (rank, p)."""
    rng = np.random.default_rng(0)
    scores = rng.standard_normal((n, len(sizes)), np.float32) * sizes
    return scores, rng.standard_normal((len(sizes), p), np.float32)


def write_store(
    path, shape, *, dtype="f4", sizes=QUICKLY_FALLING, change=None, attrs=None, **options
):
    """x is 280 + the planted part + unit noise, like a temperature; y follows the scores.

    `change` may alter each block before it is stored, and `options` go to Zarr.
    """
    scores, patterns = planted_parts(shape.n, shape.p, sizes)
    rng = np.random.default_rng(1)
    group = zarr.open_group(path, mode="w")
    x = group.create_array(
        "x", shape=(shape.n, shape.p), chunks=shape.chunks, dtype=dtype, attributes=attrs,
        dimension_names=("sample", "feature"), **options,
    )  # fmt: skip
    rows, columns = x.shards or x.chunks
    columns = columns * max(2**23 // (rows * columns), 1)
    rows = rows * max(2**23 // (rows * min(columns, shape.p)), 1)
    for i in range(0, shape.n, rows):
        for j in range(0, shape.p, columns):
            block = scores[i : i + rows] @ patterns[:, j : j + columns]
            block += rng.standard_normal(block.shape, np.float32) + np.float32(280)
            x[i : i + rows, j : j + columns] = change(block) if change else block
    y = scores @ rng.standard_normal((len(sizes), RESPONSES))
    y += rng.standard_normal(y.shape)
    chunks = (max(shape.chunks[0], 1000), RESPONSES)
    group.create_array(
        "y", data=y.astype("f4"), chunks=chunks, dimension_names=("sample", "response")
    )
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(path)


def write_repeated(path, shape, copies):
    """An uncompressed x that holds a table of `shape` many times, each in files of its own."""
    write_store(path, shape, compressors=None)
    group = zarr.open_group(path, use_consolidated=False)
    del group["y"]
    count = group["x"].nchunks
    for chunk in range(count, count * copies):
        copy = shutil.copytree(path / f"x/c/{chunk % count}", path / f"x/c/{chunk}")
        drop_from_cache(copy.iterdir())
    group["x"].resize((shape.n * copies, shape.p))
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(path)

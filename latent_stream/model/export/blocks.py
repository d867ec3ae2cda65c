"""Going through a result in blocks of bounded size, and the text and dates in them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

BLOCK_BYTES = 2**22
"""A rule of thumb: larger blocks are no quicker, and a writer holds a few copies of one."""
_TEXT_BYTES = 128
"""An allowance for a label as a Python object."""
TIME_UNITS = {
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}
"""NumPy's units of time, from the coarsest, with their CF names."""

Region = dict[Hashable, slice]


def value_bytes(variable: xr.Variable) -> int:
    return _TEXT_BYTES if variable.dtype.kind in "OSTU" else variable.dtype.itemsize


def _chunks(variable: xr.Variable) -> Mapping[Hashable, int]:
    return variable.encoding.get("preferred_chunks", {})


def block_bytes(variables: Sequence[xr.Variable]) -> int:
    """The size of a block. It holds the largest chunk, since a read decodes that whole."""
    sizes = (math.prod(_chunks(v).values()) * value_bytes(v) for v in variables)
    return max(BLOCK_BYTES, max(sizes, default=0))


def regions(
    sizes: Mapping[Hashable, int], variables: Sequence[xr.Variable], at_least: int = 0
) -> Iterator[Region]:
    """Consecutive parts of these dimensions, in C order, that hold a block of the variables each.

    The variables' other dimensions stay whole. A block takes `at_least` bytes.
    """
    if not sizes:
        yield {}
        return
    own = (math.prod(n for d, n in v.sizes.items() if d not in sizes) for v in variables)
    cell_bytes = sum(n * value_bytes(v) for n, v in zip(own, variables, strict=True))
    cells = max(max(block_bytes(variables), at_least) // max(cell_bytes, 1), 1)
    steps = {}
    for dim in reversed(list(sizes)):
        step, chunk = max(cells, 1), max(_chunks(v).get(dim, 1) for v in variables)
        steps[dim] = step // chunk * chunk if chunk <= step < sizes[dim] else step
        cells //= max(sizes[dim], 1)
    for starts in itertools.product(*(range(0, n, steps[dim]) for dim, n in sizes.items())):
        places = zip(sizes.items(), starts, strict=True)
        yield {dim: slice(start, min(start + steps[dim], n)) for (dim, n), start in places}


def blocks(variable: xr.Variable) -> Iterator[tuple[Region, np.ndarray]]:
    """The values of one variable, a region at a time."""
    for region in regions(variable.sizes, [variable]):
        yield region, variable.isel(region).values


def text(values: np.ndarray) -> np.ndarray:
    """Labels as Python strings. A missing one is empty."""
    flat = values.astype(str if values.dtype.kind == "S" else object).reshape(-1).astype(object)
    if pd.api.types.infer_dtype(flat, skipna=False) != "string":
        flat = np.array(["" if pd.isna(value) else str(value) for value in flat], object)
    return flat.reshape(values.shape)


def time_unit(variable: xr.Variable) -> str:
    """The coarsest of `TIME_UNITS` that holds all of these dates or durations exactly."""
    units = list(TIME_UNITS)
    for _, values in blocks(variable):
        values = as_numpy_times(values)
        values = values[~np.isnat(values)]
        while (
            len(units) > 1 and (values.astype(f"{values.dtype.kind}8[{units[0]}]") != values).any()
        ):
            units.pop(0)
    return units[0]


def as_numpy_times(values: np.ndarray) -> np.ndarray:
    """NumPy's dates and durations as they are, and cftime's dates as the time since 1970."""
    if values.dtype != object:
        return values
    epoch = values.flat[0].replace(
        year=1970, month=1, day=1, hour=0, minute=0, second=0, microsecond=0
    )
    return np.asarray(values - epoch).astype("m8[us]")

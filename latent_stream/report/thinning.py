"""Reduce arrays of any length to what a plot can show, reading a batch of samples at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from latent_stream.tuning import current_tuning

N_BINS = 1000
"""The bins that a long series is divided into: about one for each pixel across a plot."""


@dataclass(frozen=True)
class Series:
    """Some samples of a longer series: their flat positions, in order, and their values."""

    positions: np.ndarray
    values: np.ndarray


def batches(
    variables: Sequence[xr.Variable], ndim: int
) -> Iterator[tuple[int, tuple[np.ndarray, ...]]]:
    """Yield the flat position of each batch's first sample, and each variable's rows in it.

    The first `ndim` dimensions count the samples, and the rest become columns.
    """
    shape = variables[0].shape[:ndim]
    batch_cells = current_tuning().report_batch_cells
    rows = max(batch_cells // max(sum(math.prod(v.shape[ndim:]) for v in variables), 4), 1)
    # A batch is a range along the dimension `cut`, and takes every later sample dimension whole.
    cut = next(d for d in range(ndim) if math.prod(shape[d + 1 :]) <= rows)
    step, start = rows // math.prod(shape[cut + 1 :]), 0
    for outer in np.ndindex(shape[:cut]):
        for low in range(0, shape[cut], step):
            key = (*outer, slice(low, low + step))
            parts = tuple(v[key].values.reshape(-1, math.prod(v.shape[ndim:])) for v in variables)
            yield start, parts
            start += len(parts[0])


def in_batches(variable: xr.Variable) -> xr.Variable:
    """A variable over the samples as Dask chunks, so that arithmetic on it waits to be read."""
    rows = current_tuning().report_batch_cells * len(variable) // (2 * variable.size)
    return variable.chunk({variable.dims[0]: max(rows, 1)})


def at(variable: xr.Variable, rows: np.ndarray, ndim: int | None = None) -> np.ndarray:
    """The values of the samples at some flat positions. By default all dimensions count samples."""
    if not len(rows):
        return np.zeros(0)
    index = np.unravel_index(rows, variable.shape[:ndim])
    return variable[tuple(xr.Variable("row", own) for own in index)].values


def extremes(variable: xr.Variable, ndim: int = 1) -> list[Series]:
    """For each column, the lowest and the highest sample of each of at most `N_BINS` bins.

    No peak is lost, however long the series. A bin with no value keeps a NaN.
    """
    n, k = math.prod(variable.shape[:ndim]), math.prod(variable.shape[ndim:])
    width = math.ceil(n / N_BINS)
    starts = np.arange(0, n, width)
    # `best` and `where` are (columns, 2, bins): the value and the position of the extremes so far.
    # Side 0 is the lowest, negated so that `argmax` finds both sides.
    best = np.full((k, 2, len(starts)), -np.inf)
    where = np.broadcast_to(starts, best.shape).copy()
    for start, (values,) in batches([variable], ndim):
        # A batch may begin and end inside a bin, so it is padded to whole bins with −∞.
        first, before = divmod(start, width)
        count = math.ceil((before + len(values)) / width)
        bins = slice(first, first + count)
        padded = np.full(count * width, -np.inf)
        for column, side in np.ndindex(k, 2):
            signed = values[:, column] if side else -values[:, column]
            np.fmax(signed, -np.inf, out=padded[before : before + len(values)])  # NaN becomes −∞
            places = padded.reshape(count, width).argmax(1) + np.arange(count) * width
            better = padded[places] > best[column, side, bins]
            best[column, side, bins][better] = padded[places][better]
            where[column, side, bins][better] = places[better] + first * width
    found = np.where(best == -np.inf, np.nan, best) * [[-1], [1]]
    unique = (np.unique(positions, return_index=True) for positions in where.reshape(k, -1))
    return [Series(at, own.ravel()[i]) for own, (at, i) in zip(found, unique, strict=True)]


def bin_means(variable: xr.Variable) -> Series:
    """The mean of the values in each bin of `extremes`, at its first sample. NaN does not count."""
    width = math.ceil(variable.size / N_BINS)
    starts = np.arange(0, variable.size, width)
    sums, counts = np.zeros((2, len(starts)))
    for start, (values,) in batches([variable], variable.ndim):
        bins = np.arange(start, start + len(values)) // width
        sums += np.bincount(bins, np.nan_to_num(values[:, 0]), len(starts))
        counts += np.bincount(bins, ~np.isnan(values[:, 0]), len(starts))
    return Series(starts, sums / np.where(counts > 0, counts, np.nan))


def value_range(*series: Series) -> tuple[float, float]:
    """The lowest and the highest value, set apart where they are equal or absent."""
    values = np.concatenate([s.values[np.isfinite(s.values)] for s in series])
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    return (low, high) if low < high else (low - (abs(low) or 1), high + (abs(high) or 1))


def density(
    x: xr.Variable, y: xr.Variable, ranges: Sequence[tuple[float, float]], cells: int = 120
) -> np.ndarray:
    """How many samples fall in each cell of a square grid over `ranges`, as (y, x)."""
    counts = np.zeros(cells**2, int)
    for _, pair in batches([x, y], x.ndim):
        known = np.isfinite(pair[0] + pair[1])
        i, j = (
            ((values[known] - low) * (cells / (high - low))).astype(int).clip(0, cells - 1)
            for values, (low, high) in zip(pair, ranges, strict=True)
        )
        counts += np.bincount(j * cells + i, minlength=cells**2)
    return counts.reshape(cells, cells)


def block_maxima(variable: xr.Variable, axes: Sequence[int], steps: Sequence[int]) -> np.ndarray:
    """The highest value in each block of `steps` along two axes, over all the other axes."""
    shape = [math.ceil(variable.shape[a] / step) for a, step in zip(axes, steps, strict=True)]
    highest = np.full(math.prod(shape), np.nan)
    for start, (values,) in batches([variable], variable.ndim):
        index = np.unravel_index(np.arange(start, start + len(values)), variable.shape)
        row, column = (index[a] // step for a, step in zip(axes, steps, strict=True))
        np.fmax.at(highest, row * shape[1] + column, values[:, 0])
    return highest.reshape(shape)


def evenly_spaced(size: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced positions, from the first."""
    return np.arange(0, size, max(math.ceil(size / most), 1))

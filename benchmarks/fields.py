"""Generated daily fields, like a sea surface temperature.

Each has land, a mean of 280, a seasonal cycle, a trend, and red noise in time. The variances of its
MODES patterns fall as 1/i. The variable `y` holds three responses that follow the anomalies.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import xarray as xr
import zarr
from scipy.ndimage import gaussian_filter
from scipy.signal import lfilter

MODES, RESPONSES, LAND, PERSISTENCE = 300, 3, 0.3, 0.9


@dataclass(frozen=True)
class Grid:
    """Fields of the same length share their modes' time series, and `seed` gives their patterns."""

    days: int
    rows: int
    columns: int
    chunks: tuple[int, int, int]
    seed: int = 1


def red_noise(rng, days, count):
    """Series (days, count) of unit variance, with a correlation of PERSISTENCE at lag 1."""
    shocks = rng.standard_normal((days, count))
    return lfilter([np.sqrt(1 - PERSISTENCE**2)], [1, -PERSISTENCE], shocks, axis=0)


def write_field(path, grid):
    rng, cells = np.random.default_rng(grid.seed), (grid.rows, grid.columns)
    days, latitude = np.arange(grid.days), np.linspace(-89, 89, grid.rows)
    modes = red_noise(np.random.default_rng(0), grid.days, MODES) / np.arange(1, MODES + 1) ** 0.5
    modes += 0.3 * modes.std(0) * red_noise(rng, grid.days, MODES)
    angle = 2 * np.pi * days / 365.25
    series = np.column_stack([modes, np.cos(angle), np.sin(angle), days / grid.days]).astype("f4")
    patterns = rng.standard_normal((MODES + 3, *cells), "f4") / 2
    patterns[MODES] += 8 * np.sin(np.radians(latitude))[:, None]
    patterns[-1] += 0.5
    relief = gaussian_filter(rng.standard_normal(cells), grid.rows / 12, mode="wrap")
    land = relief > np.quantile(relief, 1 - LAND)

    y = modes[:, :30] @ rng.standard_normal((30, RESPONSES))
    y += 0.3 * rng.standard_normal(y.shape)
    coordinates = {
        "time": xr.date_range("2000", periods=grid.days),
        "lat": latitude,
        "lon": np.linspace(0, 360, grid.columns, endpoint=False),
    }
    xr.Dataset({"y": (("time", "response"), y)}, coordinates).to_zarr(
        path, mode="w", consolidated=False
    )
    x = zarr.open_group(path).create_array(
        "x",
        shape=(grid.days, *cells),
        chunks=grid.chunks,
        dtype="f4",
        fill_value=np.nan,
        dimension_names=tuple(coordinates),
    )
    length, height, _ = grid.chunks
    for day in range(0, grid.days, length):
        for row in range(0, grid.rows, height):
            block = np.tensordot(series[day : day + length], patterns[:, row : row + height], 1)
            block += 280 + 0.3 * rng.standard_normal(block.shape, "f4")
            block[:, land[row : row + height]] = np.nan
            x[day : day + length, row : row + height] = block
    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(path)


def write_yearly_files(folder, store):
    """The field in `store` as a compressed NetCDF file for each year, with a chunk for each day."""
    folder.mkdir(exist_ok=True)
    for year, data in xr.open_zarr(store, chunks=None).drop_encoding().groupby("time.year"):
        encoding = {"zlib": True, "complevel": 1, "chunksizes": (1, *data.x.shape[1:])}
        data.to_netcdf(folder / f"{year}.nc", encoding={"x": encoding})

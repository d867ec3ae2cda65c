"""Adds days to the records of a simulated plant, which has a sample a minute.

python benchmarks/plant_records.py FOLDER FIRST_DAY STOP_DAY [KIND ...]

The kinds are live.zarr (a chunk for each day), week.zarr (only the latest week), lab.zarr (three
values a day) and csv (a file for each day).
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.csv
import xarray as xr

PER_DAY, BETWEEN_LAB_VALUES = 1440, 480
TAGS = [f"TI{number}" for number in range(101, 113)]
RESPONSE = np.random.default_rng(0).normal(size=(3, len(TAGS) + 1))
TIME_ENCODING = {"units": "seconds since 2015-01-01", "dtype": "int64", "chunks": (PER_DAY,)}


def day(number):
    """The tags, which follow three causes, and in the last column what a lab would measure.

    On every hundredth day, from the third on, one tag is wrong for an hour.
    """
    rng = np.random.default_rng([1, number])
    values = 50 + rng.normal(size=(PER_DAY, 3)) @ RESPONSE + rng.normal(0, 0.2, (PER_DAY, 13))
    values[600:660, 4] += 3 * (number % 100 == 2)
    return values.astype("f4")


def records(first, stop):
    values = np.concatenate([day(number) for number in range(first, stop)])
    minutes = np.arange(first * PER_DAY, stop * PER_DAY).astype("m8[m]")
    time = (np.datetime64("2015-01-01") + minutes).astype("M8[ns]")
    variables = {"reading": (("time", "tag"), values[:, :-1]), "quality": ("time", values[:, -1])}
    return xr.Dataset(variables, {"time": time, "tag": np.array(TAGS, object)})


def append(data, store):
    if store.exists():
        data.drop_vars("tag", errors="ignore").to_zarr(store, append_dim="time", consolidated=False)
    else:
        write(data, store)


def write(data, store):
    encoding = {name: {"chunks": (PER_DAY, *data[name].shape[1:])} for name in data.data_vars}
    data.to_zarr(store, mode="w", consolidated=False, encoding=encoding | {"time": TIME_ENCODING})


def write_days(readings, folder):
    folder.mkdir(exist_ok=True)
    times, values = readings.time.values.astype("M8[s]"), readings.values
    for start in range(0, len(times), PER_DAY):
        rows = slice(start, start + PER_DAY)
        table = pyarrow.table([times[rows], *values[rows].T.round(3)], ["time", *TAGS])
        pyarrow.csv.write_csv(table, folder / f"{pd.Timestamp(times[start]):%Y-%m-%d}.csv")


def main(folder, first, stop, kinds):
    new = records(first, stop)
    if "live.zarr" in kinds:
        append(new[["reading"]], folder / "live.zarr")
    if "week.zarr" in kinds:
        write(records(max(stop - 7, 0), stop)[["reading"]], folder / "week.zarr")
    if "lab.zarr" in kinds:
        append(new[["quality"]].isel(time=slice(0, None, BETWEEN_LAB_VALUES)), folder / "lab.zarr")
    if "csv" in kinds:
        write_days(new.reading, folder / "csv")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])

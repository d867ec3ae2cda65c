"""False data alarms in healthy held-out samples, and how soon a dead or stuck tag is found.

python benchmarks/data_alarms.py FOLDER [--plants N]

FOLDER holds the public reference data. Each simulated plant trains on a month of minutes, and is
judged on the next. A real record trains on one half, is judged on the other, and then the reverse.
"""

from __future__ import annotations

import argparse
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from scipy.signal import lfilter

from latent_stream.config_file import load_config
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.fit import run_fit
from latent_stream.model.fitted import read_model
from latent_stream.model.watching import run_limits
from latent_stream.score_log.data_alarms import DataFault, read_data_faults

MONTH = 43_200
PER_KIND = 3


def tags(rng: np.random.Generator, n: int) -> dict[str, np.ndarray]:
    """Healthy minutes (n, `PER_KIND`) of each kind of tag."""
    shape = (n, PER_KIND)

    def process(memory: float) -> np.ndarray:
        return lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=shape), axis=0)

    def held(updates: np.ndarray) -> np.ndarray:
        latest = np.maximum.accumulate(np.arange(n)[:, None] * updates)
        return np.take_along_axis(process(0.99), latest, 0)

    return {
        "noisy": process(0.9),
        "rounded to 0.1 sd": process(0.99).round(1),
        "rounded to 1 sd": process(0.99).round(),
        "read every hour": held(np.broadcast_to(np.arange(n)[:, None] % 60 == 0, shape)),
        "set about once a day": held(rng.random(shape) < 1 / 1440),
        "at its stop a third of the time": process(0.99).clip(-0.43),
        "5% missing at random": np.where(rng.random(shape) < 0.05, np.nan, process(0.9)),
    }


def judged(training: xr.DataArray, new: xr.DataArray) -> tuple[list[DataFault], int, np.ndarray]:
    """The faults of the new samples, the samples that they mark, and the model's limits."""
    with tempfile.TemporaryDirectory() as folder:
        old, batch, model, log = (f"{folder}/{name}.zarr" for name in "abcd")
        for data, path in ((training, old), (new, batch)):
            data.drop_encoding().to_zarr(path, consolidated=False)
        x = {"store": old, "sample_dims": [training.dims[0]]}
        settings = {"n_components": 2, "missing": "nipals"}
        run_fit(load_config({"x": x, "model": settings, "output": {"store": model}}))
        run_apply(model, batch, log)
        result, limits = (
            xr.open_zarr(log),
            run_limits(read_model(xr.load_dataset(model)), is_dated=True),
        )
        return read_data_faults(result), int(result.data_alarm.sum()), limits


def simulated(n_plants: int) -> None:
    counts: Counter[str] = Counter()
    limits = []
    for seed in range(n_plants):
        kinds = tags(np.random.default_rng(seed), 2 * MONTH)
        time = pd.date_range("2025-01-01", periods=2 * MONTH, freq="min")
        names = np.array([f"{kind} {i}" for kind in kinds for i in range(PER_KIND)], object)
        data = xr.DataArray(np.hstack([*kinds.values()]), {"time": time, "tag": names}, name="x")
        faults, _, own = judged(data[:MONTH], data[MONTH:])
        counts.update(kind for kind in kinds for fault in faults if kind in str(fault.features))
        counts["all"] += len(faults)
        limits.append(own[2:].reshape(2, len(kinds), PER_KIND))
    print(f"{counts['all']} false data alarms in {n_plants} months")
    print("Tag | false alarms | median limit for a gap | for repeats")
    for kind, (dead, stuck) in zip(kinds, np.median(limits, (0, 3)).T, strict=True):
        print(f"{kind} | {counts[kind]} | {dead:,.0f} | {stuck:,.0f}")


def real_records(folder: Path) -> Iterator[tuple[str, xr.DataArray]]:
    def load(name: str, variable: str) -> xr.DataArray:
        return xr.load_dataset(folder / f"{name}.nc")[variable]

    era5 = load("era5_t2m_uk", "t2m")
    yield "ERA5 hours", era5
    yield "ERA5 hours, rounded to 0.1 K", era5.round(1)
    yield "ERA5 hours, rounded to 1 K", era5.round()
    yield "New York air quality", load("airquality", "air")
    yield "OSTIA months", load("ostia_monthly", "surface_temperature")
    yield "Gasoline spectra", load("gasoline", "nir")
    yield "Mayonnaise spectra", load("mayonnaise", "nir")
    yield "Kinetic fluorescence", load("kinetic", "fluorescence")


def real(folder: Path) -> None:
    print("Record | samples | features | data alarms | samples marked")
    for name, data in real_records(folder):
        halves = data[: len(data) // 2], data[len(data) // 2 :]
        found = [judged(*pair) for pair in (halves, halves[::-1])]
        kinds = Counter(fault.kind for own in found for fault in own[0])
        n_marked = sum(own[1] for own in found)
        print(f"{name} | {len(data)} | {data[0].size:,} | {dict(kinds) or 0} | {n_marked}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--plants", type=int, default=12)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    real(arguments.folder)
    simulated(arguments.plants)

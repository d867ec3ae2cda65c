"""How often ordinary new samples pass each control limit, on real data and in simulations.

python benchmarks/false_alarms.py FOLDER [--splits N] [--limits classical] [--only TEXT]

FOLDER holds the public reference data. Each figure is a percentage, averaged over the splits.
"""

from __future__ import annotations

import argparse
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from scipy import signal

from latent_stream import CCA, MCA, PCA, PLS, PLSDA

Generator = np.random.Generator
Split = Callable[[Generator], tuple[xr.Dataset, xr.Dataset]]
CONFIDENCES = (0.95, 0.99)


@dataclass(frozen=True)
class Case:
    """A way to draw training samples and new ones, and the model to fit."""

    name: str
    split: Split
    estimator: Any = PCA
    count: int = 5
    settings: dict[str, Any] = field(default_factory=dict)


def at_random(data: xr.Dataset, replicates: int = 1) -> Split:
    """A quarter of the samples are new. Consecutive `replicates` stay together."""
    n = data.sizes["sample"] // replicates

    def split(rng: Generator) -> tuple[xr.Dataset, xr.Dataset]:
        new = np.repeat(rng.permutation(n) < n / 4, replicates)
        return data.isel(sample=~new), data.isel(sample=new)

    return split


def in_a_block(data: xr.Dataset) -> Split:
    """A quarter of the record is new. It starts anywhere, and wraps around the end."""
    n = data.sizes["time"]

    def split(rng: Generator) -> tuple[xr.Dataset, xr.Dataset]:
        new = np.roll(np.arange(n) < n / 4, rng.integers(n))
        return data.isel(time=~new), data.isel(time=new)

    return split


def simulated(n: int, p: int, *, rank: int = 4, skew: bool = False, memory: float = 0) -> Split:
    """Factors and noise that are normal or log-normal, with the lag-1 correlation `memory`."""

    def split(rng: Generator) -> tuple[xr.Dataset, xr.Dataset]:
        shocks = rng.standard_normal((200 + n + 2000, rank + p))
        draws = signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], shocks, axis=0)[200:]
        factors, noise = np.hsplit(np.exp(0.7 * draws) if skew else draws, [rank])
        x = factors * 3 * 0.7 ** np.arange(rank) @ rng.standard_normal((rank, p)) + noise
        y = factors[:, :3] + rng.standard_normal((len(x), min(rank, 3)))
        data = xr.Dataset({"x": (("sample", "feature"), x), "y": (("sample", "response"), y)})
        return data.isel(sample=slice(n)), data.isel(sample=slice(n, None))

    return split


def real_cases(folder: Path) -> Iterator[Case]:
    def load(name: str, x: str, y: str | None = None) -> xr.Dataset:
        data = xr.load_dataset(folder / f"{name}.nc").drop_encoding()
        return xr.Dataset({"x": data[x]} | ({"y": data[y]} if y else {}))

    std, area = {"scale": "std"}, {"area_weights": "coslat"}
    gasoline = at_random(load("gasoline", "nir", "octane"))
    yield Case("gasoline, PCA", gasoline)
    yield Case("gasoline, PLS, standardised", gasoline, PLS, settings=std)
    mayonnaise = at_random(load("mayonnaise", "nir", "oil_type"), 3)
    yield Case("mayonnaise, PLS-DA, by specimen", mayonnaise, PLSDA, 10)
    kinetic = at_random(load("kinetic", "fluorescence").rename(time="delay"))
    yield Case("kinetic, PCA, gaps skipped", kinetic, count=3, settings={"missing": "nipals"})
    air = in_a_block(load("airquality", "air"))
    yield Case("airquality, PCA, with gaps", air, count=2, settings=std)
    sst = load("sst_ndjfm_anom", "sst")
    yield Case("sst_ndjfm_anom, PCA", in_a_block(sst), settings=area)
    yield Case(
        "sst_ndjfm_anom, PCA, at random", at_random(sst.rename(time="sample")), settings=area
    )
    ostia = in_a_block(load("ostia_monthly", "surface_temperature"))
    yield Case("ostia_monthly, PCA", ostia)
    era5 = in_a_block(load("era5_t2m_uk", "t2m"))
    yield Case("era5_t2m_uk, PCA", era5, settings=area)
    hourly = {"preprocess": [{"step": "climatology", "by": "hour"}]}
    yield Case("era5_t2m_uk, PCA of anomalies", era5, settings=hourly)
    winds = xr.load_dataset(folder / "eraint_uvz.nc").to_dataarray().values.reshape(18, -1).T
    yield Case(
        "eraint_uvz, PCA", at_random(xr.Dataset({"x": (("sample", "f"), winds)})), settings=std
    )


def simulated_cases() -> Iterator[Case]:
    std, bare = {"scale": "std"}, {"scores": False}
    yield Case("normal noise 140 × 1,000", simulated(140, 1000, rank=0))
    yield Case("normal 60 × 2,000, standardised", simulated(60, 2000), settings=std)
    yield Case(
        "normal 60 × 2,000, standardised, no scores", simulated(60, 2000), settings=std | bare
    )
    yield Case("normal 100 × 300, MCA", simulated(100, 300), MCA, 3)
    yield Case("normal 100 × 300, CCA", simulated(100, 300), CCA, 3)
    yield Case("skewed 200 × 40, PLS", simulated(200, 40, skew=True), PLS)
    yield Case("skewed 30,000 × 40, no scores", simulated(30_000, 40, skew=True), settings=bare)
    yield Case("correlated 0.5, 100 × 300", simulated(100, 300, memory=0.5))
    yield Case("correlated 0.9, 500 × 40", simulated(500, 40, memory=0.9))
    yield Case("correlated 0.8, 200 × 1,500", simulated(200, 1500, memory=0.8), count=8)
    wide = simulated(1000, 3000, memory=0.8)
    yield Case("correlated 0.8, 1,000 × 3,000, stream", wide, settings={"solver": "stream"})
    for solver in ("covariance", "stream"):
        settings = {"solver": solver}
        name = f"correlated 0.9, 4,000 × 500, {solver}"
        yield Case(name, simulated(4000, 500, memory=0.9), settings=settings)
        yield Case(f"normal 4,000 × 500, PLS, {solver}", simulated(4000, 500), PLS, 5, settings)


def shares(case: Case, rng: Generator, limits: str, gaps: float) -> list[float]:
    """For one split, the shares of the new samples over the limits of T² and Q, by confidence."""
    (training, new), found = case.split(rng), []
    data = (training.x,) if case.estimator is PCA else (training.x, training.y)
    for confidence in CONFIDENCES:
        settings = case.settings | {"confidence": confidence, "limits_method": limits}
        model = case.estimator(case.count, **settings).fit(*data)
        judged = model.monitor(new.x.where(rng.random(new.x.shape) >= gaps))
        found += [float((judged[v] > judged[f"sample_{v}_limit"]).mean()) for v in ("t2", "q")]
    return found


def count_splits(case: Case, usual: int) -> int:
    """Five times as many where a split has few new samples, and an eighth for large data."""
    training, new = case.split(np.random.default_rng(0))
    if training.x.size > 10**6:
        return max(usual // 8, 1)
    return 5 * usual if len(new.x) < 100 else usual


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=40)
    parser.add_argument("--limits", default="held-out")
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    parser.add_argument("--gaps", type=float, default=0, help="hide this share of the new cells")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Data and model | T², 0.95 | Q, 0.95 | T², 0.99 | Q, 0.99 |\n|---|---|---|---|---|")
    for case in (*real_cases(args.folder), *simulated_cases()):
        if args.only in case.name:
            rngs = map(np.random.default_rng, range(count_splits(case, args.splits)))
            rates = 100 * np.mean([shares(case, rng, args.limits, args.gaps) for rng in rngs], 0)
            print(f"| {case.name} | {' | '.join(f'{rate:.1f}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main()

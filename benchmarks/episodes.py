"""False episodes in simulated months of healthy minutes, and how soon a step becomes an episode.

python benchmarks/episodes.py [--plants N] [--limits classical] [--lab-every N] [--scale std]

Each plant has its own loadings and training record. Three causes drive its tags, and both the
causes and the noise are AR(1) series. The search is the one that `apply` runs on its log.
"""

from __future__ import annotations

import argparse
import itertools
import logging
from collections.abc import Callable

import numpy as np
import pandas as pd
import xarray as xr
from scipy import signal

from latent_stream.config_file import check_config
from latent_stream.jobs.fit import fit_in_memory
from latent_stream.linalg.held_out import distances
from latent_stream.model.fitted import Model, read_model
from latent_stream.score_log.excursions import Learned

DAY, MONTH = 1440, 43_200
N_CAUSES, NOISE = 3, 0.3
CORRELATIONS = ((0, 0), (0.9, 0), (0.99, 0), (0.9, 0.9), (0.97, 0.97), (0.99, 0.99))
"""At one minute, of the causes and of the noise."""
ONSET, FAULT = 100, 300
"""A step begins at this sample of a stretch, and lasts for this many."""


def autoregressive(rng: np.random.Generator, n: int, width: int, rho: float) -> np.ndarray:
    """Stationary AR(1) series (n, width) of unit variance."""
    shocks = rng.standard_normal((width, n))
    shocks[:, 1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], shocks).T


def plant(seed: int, p: int, rho: tuple[float, float]) -> Callable[[int], np.ndarray]:
    """A function that gives the next n minutes of a plant's tags."""
    rng = np.random.default_rng(seed)
    loadings = rng.standard_normal((N_CAUSES, p))

    def minutes(n: int) -> np.ndarray:
        causes = autoregressive(rng, n, N_CAUSES, rho[0])
        return causes @ loadings + NOISE * autoregressive(rng, n, p, rho[1])

    return minutes


def fitted(x: np.ndarray, count: int, scale: str, lab_every: int = 0, **limits: object) -> Model:
    """PCA, or PLS of the sum of the tags, which a lab gives for every `lab_every`th sample."""
    time = pd.date_range("2025-01-01", periods=len(x), freq="min")
    data, lab = xr.DataArray(x, {"time": time}, ("time", "tag"), name="x"), None
    job = {"x": {"scale": scale}, "model": {"n_components": count}, "limits": limits}
    if lab_every:
        lab = data.sum("tag").where(np.arange(len(x)) % lab_every == 0).rename("y")
        job |= {"y": {}, "model": {"method": "pls", "n_components": count}}
    return read_model(fit_in_memory(check_config(job), data, lab))


def excess_of(model: Model, x: np.ndarray) -> np.ndarray:
    """T² and Q over their limits (2, n)."""
    values = distances(model.components, model.n_samples, model.x.prepare(x))
    return values / [[model.t2_limit(new_samples=True)], [model.q_limit]]


def episodes(model: Model, x: np.ndarray) -> np.ndarray:
    search = Learned(model.episode_rule_or_default, None)
    search.add(0, np.zeros(1, int), excess_of(model, x)[:, :, None])
    return search.spans()


def after_steps(model: Model, healthy: np.ndarray, sizes: np.ndarray) -> list[tuple[float, ...]]:
    """For a step in each tag: the samples until its episode is found, the errors of its first and
    last sample, and the number of episodes."""
    results: list[tuple[float, ...]] = []
    for tag, x in enumerate(np.array_split(healthy[: 1000 * len(sizes)].copy(), len(sizes))):
        x[ONSET : ONSET + FAULT, tag] += sizes[tag]
        found = episodes(model, x)
        found = found[(found["last"] >= ONSET) & (found["first"] < ONSET + FAULT)]
        if not len(found):
            results.append((np.inf, np.nan, np.nan, 0))
            continue
        errors = found["first"][0] - ONSET, found["last"][-1] - (ONSET + FAULT - 1)
        results.append((found["found_at"][0] - ONSET + 1, *np.abs(errors), len(found)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", type=int, default=20)
    parser.add_argument("--months", type=int, default=2)
    parser.add_argument("--tags", type=int, default=12)
    parser.add_argument("--days", type=int, nargs="+", default=[3, 30])
    parser.add_argument("--limits", default="held-out")
    parser.add_argument("--scale", default="none")
    parser.add_argument("--lab-every", type=int, default=0)
    parser.add_argument("--confidence", type=float, default=0.99)
    args = parser.parse_args()
    limits = {"confidence": args.confidence, "method": args.limits}
    logging.disable(logging.WARNING)
    print("rho | days | alarms a day | false episodes a month: mean, worst plant")
    print("| 5 sd of the tag: % found in 10, % one episode, 90% error of start and end")
    print("| 5 sd of the noise: % found in 10, % found at all")
    for rho, days in itertools.product(CORRELATIONS, args.days):
        alarms, false, large, small = [], [], [], []
        for seed in range(args.plants):
            minutes = plant(seed, args.tags, rho)
            training, new = minutes(days * DAY), minutes(args.months * MONTH)
            model = fitted(training, N_CAUSES, args.scale, args.lab_every, **limits)
            alarms.append((excess_of(model, new) > 1).any(0).mean() * DAY)
            false.append(len(episodes(model, new)) / args.months)
            large += after_steps(model, new, 5 * new.std(0)[:12])
            small += after_steps(model, new, np.full(min(args.tags, 12), 5 * NOISE))
        delay, start, end, count = np.transpose(large)
        small_delay = np.transpose(small)[0]
        print(
            f"{rho[0]}, {rho[1]} | {days} | {np.mean(alarms):.0f} "
            f"| {np.mean(false):.2f}, {max(false):.1f} "
            f"| {np.mean(delay <= 10):.1%}, {np.mean(count == 1):.1%}, "
            f"{np.nanquantile(start, 0.9):.0f}, {np.nanquantile(end, 0.9):.0f} "
            f"| {np.mean(small_delay <= 10):.0%}, {np.isfinite(small_delay).mean():.0%}",
            flush=True,
        )


if __name__ == "__main__":
    main()

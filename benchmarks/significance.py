"""Whether `[significance]` means what it says, on made-up data whose truth is known.

python benchmarks/significance.py [agreement] [coverage] [size] [--trials N] [--only TEXT]

agreement: the standard errors over those of a plain bootstrap of the whole data, with the same
draws. coverage: how often the truth lies within 1.96 standard errors. size: how often each
component has a p-value of at most 0.05.
"""

from __future__ import annotations

import argparse
import logging
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import xarray as xr

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from fitting import fit
from plain_bootstrap import dated, falling, red_noise, standard_errors

QUICK = {"limits": {"method": "classical"}, "compute": {"threads": 1}}
Case = tuple[str, Callable[[], str]]


def show(values: np.ndarray, form: str = ".2f") -> str:
    return " ".join(format(value, form) for value in values)


def agreement(trials: int) -> Iterator[Case]:
    """The variances' ratios, then the median and 95th percentile of the loadings' |ratio − 1|."""

    def compared(method: str, n: int, p: int, m: int, scale: str = "none", **more: int) -> str:
        rng = np.random.default_rng(0)
        x, directions = falling(rng, n, p)
        y = x @ directions[:, :4] @ rng.standard_normal((4, m)) + rng.standard_normal((n, m))
        y = y if m else None
        settings = {"significance": {"bootstrap": 40, "block_length": 1}, "x": {"scale": scale}}
        result = fit(x, y, method=method, n_components=4, **settings, **QUICK, **more)
        variance, loadings = standard_errors(method, x, y, 4, 40, scale=scale, **more)
        off = np.quantile(np.abs(result.loadings_se.values / loadings - 1), [0.5, 0.95])
        return f"{show(result.explained_variance_se.values / variance)} | {show(off, '.1%')}"

    yield "PCA, 500 × 1,500", lambda: compared("pca", 500, 1500, 0)
    yield "PCA, 1,500 × 400", lambda: compared("pca", 1500, 400, 0)
    yield "PCA, 500 × 1,500, standardised", lambda: compared("pca", 500, 1500, 0, "std")
    yield "PLS, 500 × 1,500", lambda: compared("pls", 500, 1500, 1)
    yield "MCA, 500 × 800 and 300", lambda: compared("mca", 500, 800, 300)
    yield "CCA, 400 × 500 and 200", lambda: compared("cca", 400, 500, 200, n_pcs=10)


def coverage(trials: int) -> Iterator[Case]:
    """Of the two variances, and of their loadings."""

    def covered(n: int, p: int, rho: float, copies: int = 1) -> str:
        found, variances = [], np.array([1.0, 0.25]) * p
        for seed in range(trials):
            rng = np.random.default_rng(seed)
            truth = np.linalg.qr(rng.standard_normal((p, 2)))[0].T
            x = red_noise(rng, n, 2, rho) * np.sqrt(variances) @ truth
            x = (x + 0.5 * red_noise(rng, n, p, rho)).repeat(copies, axis=0)
            ids = {"specimen": ("sample", np.arange(n).repeat(copies))}
            data = xr.DataArray(x, ids, ("sample", "feature"), "x")
            result = fit(data, n_components=2, significance={"bootstrap": 60}, **QUICK)
            loadings = result.loadings.values
            loadings = loadings * np.sign(np.vecdot(loadings, truth))[:, None]
            errors = result.explained_variance.values - variances - 0.25
            of_loadings = np.abs(loadings - truth) < 1.96 * result.loadings_se.values
            of_variances = np.abs(errors) < 1.96 * result.explained_variance_se.values
            found.append([of_variances.mean(), of_loadings.mean()])
        return show(np.mean(found, 0), ".0%")

    yield "Independent, 400 × 20", lambda: covered(400, 20, 0)
    yield "Independent, 100 × 1,000", lambda: covered(100, 1000, 0)
    yield "Three scans of 100 specimens", lambda: covered(100, 20, 0, copies=3)
    yield "Red noise, ρ = 0.5, 600 × 20", lambda: covered(600, 20, 0.5)
    yield "Red noise, ρ = 0.9, 2,000 × 20", lambda: covered(2000, 20, 0.9)


def size(trials: int) -> Iterator[Case]:
    """For the first two components."""

    def rejected(
        method, n, p, m, rho=0.0, link=0.0, seasons=False, steps=(), is_falling=False
    ) -> str:
        found = []
        for seed in range(trials):
            rng = np.random.default_rng(seed)
            x, y = red_noise(rng, n, p, rho), red_noise(rng, n, m, rho)
            if is_falling:
                x = falling(rng, n, p, rho)[0]
            shared = link * red_noise(rng, n, 1, rho)
            x, y = (own + shared * rng.choice([-1, 1], own.shape[1]) for own in (x, y))
            if seasons:
                cycle = np.cos(2 * np.pi * np.arange(n) / 12)[:, None]
                x, y = (own * (1 + 0.8 * cycle) + 3 * cycle for own in (x, y))
            if method == "plsda":
                y = np.arange(n) * 3 // n
            data = (dated(x, "x"), dated(y, "y")) if rho or seasons else (x, y)
            preprocess = {"preprocess": [{"step": step} for step in steps]}
            significance = {"permutations": 99, "seed": seed}
            settings = {"x": preprocess, "y": preprocess, "significance": significance}
            result = fit(*data, method=method, n_components=2, **settings, **QUICK)
            found.append(result.p_value.values <= 0.05)
        return show(np.mean(found, 0), ".1%")

    anomalies = {"seasons": True, "steps": ("climatology", "detrend")}
    yield "No link: PLS, 60 × 300", lambda: rejected("pls", 60, 300, 1)
    yield "No link: PLS, falling spectrum", lambda: rejected("pls", 60, 120, 1, is_falling=True)
    yield "No link: PLS-DA, sorted by class", lambda: rejected("plsda", 60, 40, 1)
    yield "No link: PLS, ρ = 0.8", lambda: rejected("pls", 240, 300, 1, 0.8)
    yield "No link: MCA, ρ = 0.8", lambda: rejected("mca", 240, 40, 30, 0.8)
    yield "No link: CCA, ρ = 0.8", lambda: rejected("cca", 240, 40, 30, 0.8)
    yield "No link: PLS, shared seasons", lambda: rejected("pls", 240, 40, 1, 0.5, seasons=True)
    yield "No link: MCA, shared seasons", lambda: rejected("mca", 240, 40, 30, 0.5, seasons=True)
    yield "No link: MCA of anomalies", lambda: rejected("mca", 240, 40, 30, 0.5, **anomalies)
    yield "One link: PLS, 60 × 300", lambda: rejected("pls", 60, 300, 1, link=1)
    yield "One link: PLS, 200 × 20", lambda: rejected("pls", 200, 20, 1, link=0.5)
    yield "One link: MCA, ρ = 0.5", lambda: rejected("mca", 240, 40, 30, 0.5, link=0.3)
    yield "One link: CCA, ρ = 0.5", lambda: rejected("cca", 240, 40, 30, 0.5, link=0.5)


def main() -> None:
    parts = {part.__name__: part for part in (agreement, coverage, size)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--only", default="")
    options = parser.parse_args()
    logging.getLogger("latent_stream").setLevel(logging.ERROR)
    for part in options.parts:
        for name, measure in parts[part](options.trials):
            if options.only in name:
                print(f"| {name} | {measure()} |", flush=True)


if __name__ == "__main__":
    main()

"""How often held-out lab values lie inside their prediction intervals, and what `y_outlier` finds.

    python benchmarks/interval_coverage.py DATA_FOLDER [SPLITS]

Each data set is split at random, many times. A model of the first part gives intervals for the
rest. Then one training value is moved by six times the held-out error, and the fit is made again.
"""

import sys
from pathlib import Path

import numpy as np
import xarray as xr
from sklearn.datasets import load_diabetes

from latent_stream import PLS

TRAINING_SHARE = 0.75
SOURCES = {
    "no validation": {},
    "10 folds": {"folds": 10},
    "classical": {"limits_method": "classical"},
}


def data_sets(folder):
    """The name, X, Y, number of components and scaling of each case."""
    gasoline, oil, air, sea = (
        xr.load_dataset(folder / f"{name}.nc")
        for name in ("gasoline", "oliveoil", "airquality", "ostia_monthly")
    )
    for count in (3, 10):
        yield "gasoline", gasoline.nir.values, gasoline.octane.values, count, "none"
    yield "oliveoil", oil.chemical.values, oil.sensory.values, 2, "std"
    days = air.air.values[np.isfinite(air.air.values[:, 0])]
    yield "airquality", days[:, 1:], days[:, 0], 2, "std"
    yield "diabetes", *load_diabetes(return_X_y=True), 3, "std"
    index = xr.load_dataset(folder / "soi_darwin.nc").SOI_Darwin.sel(
        time=slice("2006-04", "2010-09")
    )
    yield (
        "ostia and SOI",
        sea.surface_temperature.values.reshape(54, -1)[:, ::7],
        index.values,
        5,
        "none",
    )


def measure(x, y, count, scale, n_splits):
    """The coverage for each of the `SOURCES`, and the shares of wrong and good values flagged."""
    rng, rows = np.random.default_rng(0), []
    y = y.reshape(len(y), -1).astype(float)
    for _ in range(n_splits):
        train, test = np.split(rng.permutation(len(y)), [int(TRAINING_SHARE * len(y))])
        models = [
            PLS(count, scale=scale, **own).fit(x[train], y[train]) for own in SOURCES.values()
        ]
        bounds = [model.predict_interval(x[test]) for model in models]
        covered = [np.mean((lower < y[test]) & (y[test] < upper)) for lower, upper in bounds]
        wrong = y[train].copy()
        wrong[0, 0] += rng.choice([-6, 6]) * models[1].result_.rmsecv.values[-1, 0]
        flagged = PLS(count, scale=scale).fit(x[train], wrong).result_.y_outlier.values
        rows.append([*covered, flagged[0], flagged[1:].mean(), models[0].result_.y_outlier.mean()])
    return np.mean(rows, 0)


def main(folder, n_splits=50):
    titles = [*SOURCES, "wrong value found", "others flagged", "flagged, none wrong"]
    print("| Data | Components | " + " | ".join(titles) + " |")
    for name, x, y, count, scale in data_sets(Path(folder)):
        shares = measure(x, y, count, scale, int(n_splits))
        print(f"| {name} | {count} | " + " | ".join(f"{v:.1%}" for v in shares) + " |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""How good PLS-DA's probabilities are on held-out samples, and what `unlike_any_class` marks.

python benchmarks/class_probabilities.py FOLDER [--repeats N] [--only TEXT]

FOLDER holds the public reference data. Each sample is held out once in each repeat, with its
replicates. The peers are scikit-learn's calibrations of its own PLS on the same folds.
"""

from __future__ import annotations

import argparse
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xarray as xr
from sklearn import datasets
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.cross_decomposition import PLSRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from latent_stream import PLSDA

PEERS = ("sigmoid", "isotonic", "temperature")


@dataclass(frozen=True)
class Case:
    name: str
    x: np.ndarray
    y: np.ndarray
    count: int
    scale: str = "none"
    replicates: int = 1

    @property
    def specimens(self) -> np.ndarray:
        return np.arange(len(self.y)) // self.replicates

    def fitted(self, rows: np.ndarray) -> PLSDA:
        coords = {"specimen": ("sample", self.specimens[rows])}
        x = xr.DataArray(self.x[rows], coords, ("sample", "feature"))
        return PLSDA(self.count, scale=self.scale).fit(x, self.y[rows])


class PlainPlsda(ClassifierMixin, BaseEstimator):
    def __init__(self, count: int) -> None:
        self.count = count

    def fit(self, x: np.ndarray, y: np.ndarray) -> PlainPlsda:
        self.classes_ = np.unique(y)
        self.pls_ = PLSRegression(self.count, scale=False).fit(x, y[:, None] == self.classes_)
        return self

    def decision_function(self, x: np.ndarray) -> np.ndarray:
        values = self.pls_.predict(x)
        return values[:, 1] - values[:, 0] if len(self.classes_) == 2 else values

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.classes_[self.pls_.predict(x).argmax(1)]


def cases(folder: Path) -> Iterator[Case]:
    data = xr.load_dataset(folder / "mayonnaise.nc")
    yield Case("mayonnaise", data.nir.values, data.oil_type.values, 20, replicates=3)
    data = xr.load_dataset(folder / "oliveoil.nc")
    yield Case("olive oil", data.chemical.values, data.country.values.astype(str), 2, "std")
    yield Case("digits", *datasets.load_digits(return_X_y=True), 15)
    yield Case("wine", *datasets.load_wine(return_X_y=True), 3, "std")
    yield Case("breast cancer", *datasets.load_breast_cancer(return_X_y=True), 5, "std")
    rng = np.random.default_rng(0)
    yield Case("noise, 60 × 2,000", rng.normal(size=(60, 2000)), np.arange(60) % 2, 5)
    x = rng.normal(size=(40, 500)).repeat(3, 0) + 0.1 * rng.normal(size=(120, 500))
    yield Case("noise, 40 specimens × 3", x, np.arange(120) // 3 % 2, 5, replicates=3)
    y = (rng.random(2000) < 0.05).astype(int)
    yield Case("a class of 5%", rng.normal(size=(2000, 10)) + 0.6 * y[:, None], y, 2)


def splits(case: Case, rows: np.ndarray, count: int, seed: int) -> list[tuple[np.ndarray, ...]]:
    """Stratified folds of whole specimens, as positions among `rows`."""
    folds = StratifiedGroupKFold(count, shuffle=True, random_state=seed)
    return list(folds.split(rows, case.y[rows], case.specimens[rows]))


def peer(case: Case, train: np.ndarray, method: str) -> CalibratedClassifierCV:
    plain = make_pipeline(StandardScaler(with_std=case.scale == "std"), PlainPlsda(case.count))
    fewest = np.unique(case.y[train], return_counts=True)[1].min() // case.replicates
    folds = splits(case, train, int(np.clip(fewest, 2, 10)), 0)
    calibrated = CalibratedClassifierCV(plain, method=method, cv=folds, ensemble=False)
    return calibrated.fit(case.x[train], case.y[train])


def calibration_error(y: np.ndarray, probabilities: np.ndarray) -> float:
    """The mean gap between the largest probability and the accuracy, over ten bins of it."""
    confidence, is_right = probabilities.max(1), probabilities.argmax(1) == y
    gaps = np.bincount((confidence * 10).astype(int).clip(0, 9), confidence - is_right)
    return np.abs(gaps).sum() / len(y)


def measure(case: Case, repeats: int) -> list[str]:
    classes, codes = np.unique(case.y, return_inverse=True)
    everything, found, true, marked = np.arange(len(codes)), {}, [], []
    for seed in range(repeats):
        for train, test in splits(case, everything, 4, seed):
            models = {"own": case.fitted(train)} | {m: peer(case, train, m) for m in PEERS}
            for name, model in models.items():
                found.setdefault(name, []).append(model.predict_proba(case.x[test]))
            true.append(codes[test])
            marked.append(models["own"].monitor(case.x[test]).unlike_any_class.values)
    y, cells = np.concatenate(true), []
    for probabilities in map(np.vstack, found.values()):
        loss, error = log_loss(y, probabilities), calibration_error(y, probabilities)
        cells.append(f"{loss:.3f}, {100 * error:.1f}%")
    unknown = [
        case.fitted(case.y != own).monitor(case.x[case.y == own]).unlike_any_class.mean()
        for own in classes
        if len(classes) > 2
    ]
    left_out = f"{np.mean(unknown):.0%}" if unknown else ""
    return [case.name, *cells, f"{np.concatenate(marked).mean():.1%}", left_out]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| Data | latent-stream |", " | ".join(PEERS), "| Marked | Left-out class marked |")
    for case in cases(arguments.folder):
        if arguments.only in case.name:
            print("|", " | ".join(measure(case, arguments.repeats)), "|", flush=True)


if __name__ == "__main__":
    main()

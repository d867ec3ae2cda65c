"""The held-out samples that calibrate a classifier, from the refits for the control limits."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from latent_stream.inputs.weights import class_numbers
from latent_stream.linalg.class_calibration import HeldOutFold, accuracies, calibrate
from latent_stream.linalg.classes import ClassCalibration, ClassMeans
from latent_stream.linalg.components import Components
from latent_stream.linalg.held_out import OnFold, SampleOrder
from latent_stream.linalg.projector import project
from latent_stream.linalg.scaling import ratio
from latent_stream.matrix.data_matrix import Tile
from latent_stream.model.fitted import Model
from latent_stream.solvers.problem import Problem, weights_of
from latent_stream.solvers.row_sample import DualRows

_MOST_CELLS = 2**19
"""About this many distances between a sample and a class set the calibration. A rule of thumb."""
_HARMLESS_OPTIMISM = 1.05
"""Training samples stand in for new ones if holding some out has raised their distances from
their classes by no more than this factor. A rule of thumb."""
_SAMPLES_PER_FEATURE = 40
"""Where none could be held out, they do so with this many samples for each feature. Least squares
then has a held-out error of (n + p)/(n − p) = 1.05 times the training one."""
_FEWEST_FEATURES_OF_A_COPY = 10
"""A rule of thumb. With fewer, rows may be equal by chance, and no model learns them by heart."""


class _Labels(NamedTuple):
    classes: np.ndarray
    weights: np.ndarray
    groups: np.ndarray

    def part(self, rows: np.ndarray) -> _Labels:
        return _Labels(*(values[rows] for values in self))


@dataclass
class HeldOutClasses:
    """Collects what each refitted model makes of the samples that it has not seen."""

    problem: Problem
    model: Model
    folds: list[HeldOutFold] = field(default_factory=list)
    in_training: list[HeldOutFold] = field(default_factory=list)
    """The same samples under the whole model, where only a sample of the rows is held."""
    is_cross_validated: bool = False

    def ordered(self, order: SampleOrder, rows: DualRows) -> tuple[SampleOrder, OnFold]:
        """How to divide all training rows by class, and what takes in each fold."""
        self.is_cross_validated = True
        classes, groups = class_numbers(self.problem.inputs.matrix, rows.numbers), order.groups
        if groups.max() + 1 == len(groups):
            groups = _copies(rows.x)
        order = SampleOrder.of(groups, is_time_series=order.is_time_series, classes=classes)
        labels = _Labels(classes, rows.weights, order.groups)
        return order, partial(self._add_fold, labels)

    def _add_fold(
        self,
        labels: _Labels,
        refitted: Components,
        rows: np.ndarray,
        held_out: np.ndarray,
        trains: np.ndarray,
    ) -> None:
        own = labels.weights[trains] / labels.weights[trains].sum()
        places = labels.classes[trains], np.arange(len(own))
        members = scipy.sparse.csr_array((own, places), (len(self.model.y.mean), len(own)))
        scores = (rows @ refitted.projection)[trains]
        means = ClassMeans.of(members @ scores, members.sum(1), own @ scores**2)
        self.folds.append(_fold(means, refitted, rows[held_out], labels.part(held_out)))

    def add_run(
        self, tile: Tile, x: np.ndarray, whole: Components, refitted: Components, shift: np.ndarray
    ) -> None:
        """Rows `x` of a run, without which the mean of prepared [X Y] moves by `shift`."""
        y, p, labels = self.model.y, x.shape[1], self._labels(tile)
        # Narrowed rows have no column for a class whose samples all have the weight 0.
        columns = (y.mean > 0) | (len(whole.y_loadings) == len(y.mean))
        shares = y.mean.copy()
        shares[columns] += shift[p : p + columns.sum()] * y.scale[columns]
        shares[shares < 1e-6 * y.mean] = 0  # but for rounding, the whole class was taken out

        def means(model: Components, shares: np.ndarray) -> ClassMeans:
            loadings = np.zeros((len(shares), len(model)))
            loadings[columns] = model.y_loadings
            padded = replace(model, y_loadings=loadings)
            return ClassMeans.of_model(padded, self.model.n_samples, shares * (y.mean > 0), y.scale)

        self.folds.append(_fold(means(refitted, shares), refitted, x - shift[:p], labels))
        self.in_training.append(_fold(means(whole, y.mean), whole, x, labels))

    def _labels(self, tile: Tile) -> _Labels:
        """A sample holds too little of each group for its rows to count as replicates."""
        numbers = np.asarray(tile.at)
        return _Labels(
            class_numbers(self.problem.inputs.matrix, numbers), weights_of(tile), numbers
        )

    def calibration(
        self, sample: Tile, q: np.ndarray, least_q: float
    ) -> tuple[ClassCalibration, list[str]]:
        """The calibration, and what a reader of the probabilities should know.

        `sample` holds training rows that are spread over the data, and `q` held-out values of Q.
        """
        model, folds = self.model, self.folds
        if len(sample.x) and self._training_rows_serve():
            rows, labels = model.x.prepare(sample.x), self._labels(sample)
            folds = [_fold(model.class_means, model.components, rows, labels)]
        cells = sum(len(fold.q) for fold in folds) * len(model.y.mean)
        folds = [fold.thinned(cells // _MOST_CELLS + 1) for fold in folds]
        shape, confidence = self.problem.shape, model.config.limits.confidence
        found = calibrate(model.class_means, folds, (model.n_samples, shape.p), q, confidence)
        return replace(found, q_limit=found.q_limit.clip(least_q)), _notes(found, folds)

    def _training_rows_serve(self) -> bool:
        """Scattered rows are preferred, since a few runs of rows may not show every class."""
        if self.is_cross_validated:
            return False
        if not sum(len(fold.q) for fold in self.folds):
            return self.model.n_samples >= _SAMPLES_PER_FEATURE * self.problem.shape.p
        held_out, trained = (
            np.concatenate([fold.deviations() @ fold.means.between for fold in folds]).mean()
            for folds in (self.folds, self.in_training)
        )
        return held_out <= _HARMLESS_OPTIMISM * trained


def _notes(calibration: ClassCalibration, folds: list[HeldOutFold]) -> list[str]:
    """A loss of a tenth, and of two standard errors, is worth a note. That is a rule of thumb."""
    own, possible = accuracies(calibration, folds)
    weights = np.concatenate([[], *(fold.weights for fold in folds)])
    if possible - own <= max(0.1, ratio(np.sqrt(weights @ weights), weights.sum())):
        return []
    return [
        f"The largest prediction classes {own:.0%} of the samples correctly, where the scores "
        f"would allow {possible:.0%}. The predicted class then ties with likelier ones, and its "
        "probability is too high. Try more components, or y.balance if classes are rare."
    ]


def _fold(means: ClassMeans, model: Components, rows: np.ndarray, labels: _Labels) -> HeldOutFold:
    """Samples of a class that the model has not met say nothing about those that it has."""
    known = means.shares[labels.classes] > 0
    projected = project(rows[known], model)
    residuals = projected.residuals(model)
    return HeldOutFold(
        means, projected.scores, np.vecdot(residuals, residuals), *labels.part(known)
    )


def _copies(x: np.ndarray) -> np.ndarray:
    """A number for each row of x (n, p) that its copies share, as oversampling or bagging makes.

    Rows of few features, or of features with few values, are equal by chance, and are no copies.
    """
    n, p = x.shape
    key = np.nan_to_num(x) @ np.random.default_rng(0).standard_normal(p)
    order, numbers = np.argsort(key), np.zeros(n, int)
    numbers[order[1:]] = np.cumsum(np.diff(key[order]) > 1e-11 * np.ptp(key))
    n_values = max(len(np.unique(column)) for column in x.T[:: max(p // 16, 1)])
    if p < _FEWEST_FEATURES_OF_A_COPY or 2 * n_values <= numbers.max() or n_values <= 2:
        return np.arange(n)
    return pd.factorize(numbers)[0]

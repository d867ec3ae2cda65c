"""The last stage of a regression's fit: its prediction intervals, and the outliers in Y.

Both need the errors of all samples, so they follow the scoring pass. They are worked out from the
variables that it has left, and read no input.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from latent_stream.engine.executor import Executor
from latent_stream.engine.reduction import PassOptions, Reduction, single
from latent_stream.jobs.training import Trained
from latent_stream.linalg.intervals import Uncertainty, leverage, outlier_limits, spent_on_weights
from latent_stream.linalg.scaling import ratio
from latent_stream.matrix.data_matrix import WEIGHT, Block, DataMatrix
from latent_stream.methods.regression import training_rmse
from latent_stream.model.arrays import SampleArrays
from latent_stream.model.fitted import Model
from latent_stream.model.samples import BOUNDS, FLAG, Column
from latent_stream.model.scoring import FOR_Y_OUTLIERS, templates
from latent_stream.preprocessing.steps import steps_of
from latent_stream.solvers.cross_validation import ResponseValidation

_MOST_LEVERAGE = 0.999
"""A sample with a leverage of 1 has no residual, which must not be divided by 0."""


def with_intervals(executor: Executor, trained: Trained) -> Trained:
    """Add the model's `Uncertainty`, and the training samples' bounds and `y_outlier`."""
    model, matrix = trained.model, trained.problem.inputs.matrix
    if not model.predicts_amounts:
        return trained
    found = _uncertainty(trained)
    unmasked = (np.where(model.y.masked, np.nan, v) for v in (found.se, found.freedom))
    model = replace(model, uncertainty=Uncertainty(*unmasked))
    trained, arrays = replace(trained, model=model), trained.arrays
    if "observed" not in (arrays.arrays if arrays else trained.values):
        return trained

    prepared = trained.fit.prepared
    judge = _Judge(model, prepared.counts.weight / prepared.counts.n_samples)
    residuals = judge.studentised(trained.scattered)
    spread = training_rmse(model.components, prepared)[0]
    n_values, confidence = (
        int(prepared.n_observed[prepared.p :].sum()),
        model.config.limits.confidence,
    )
    limits = outlier_limits(residuals, spread, len(model.components), n_values, confidence)
    judge = replace(judge, limits=limits)
    if arrays:
        columns = dict.fromkeys(BOUNDS, Column(matrix.n_responses))
        blanks = templates(columns | {"y_outlier": FLAG}, model.stacker)
        new = SampleArrays.create(arrays.location, blanks, matrix.samples, arrays.grid.steps)
        arrays = replace(arrays, arrays=arrays.arrays | new.arrays)
        n_outliers = executor.run(single(_Verdicts(judge, arrays)))
        trained = replace(trained, arrays=arrays)
    else:
        verdicts = judge.verdicts(Block(matrix, {}), trained.values)
        n_outliers = int(verdicts["y_outlier"].sum())
        trained = replace(trained, values=trained.values | verdicts)
    return replace(trained, facts=trained.facts | {"n_y_outliers": n_outliers})


def _uncertainty(trained: Trained) -> Uncertainty:
    """From the best source that the fit has. docs/methods.md lists them."""
    model, prepared = trained.model, trained.fit.prepared
    count, n = len(model.components), prepared.n_observed[prepared.p :]
    if isinstance(trained.validation, ResponseValidation):
        return Uncertainty.held_out(trained.validation.errors.rmse[count], n, count)
    rmse = training_rmse(model.components, prepared)
    if model.config.limits.method == "classical":
        return Uncertainty.classical(rmse[count], n, count)
    squares = np.nan_to_num(rmse[count] * model.y.factor) ** 2
    if (held_out := trained.held_out_responses.mean_squares(squares)) is None:
        spent = spent_on_weights(model.components, prepared.x_total, prepared.x_rank)
        return Uncertainty.estimated(rmse, n, spent * model.method.has_own_weights)
    return Uncertainty.held_out(ratio(np.sqrt(held_out), model.y.factor), n, count)


@dataclass(frozen=True)
class _Judge:
    """Judges training samples by `values`: their variables `FOR_Y_OUTLIERS`, and their extras."""

    model: Model
    mean_weight: float
    limits: np.ndarray | float = np.inf

    def studentised(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """r/√(1 − h + g²/s²) (k, m), with g the error from gaps. It is NaN at weight 0."""
        assert self.model.uncertainty is not None
        weights = np.reshape(values.get(WEIGHT, self.mean_weight), (-1, 1)) / self.mean_weight
        own = np.where(weights > 0, weights, np.nan) * leverage(values["t2"], self.model.n_samples)
        variance = 1 - own.clip(max=_MOST_LEVERAGE)
        if "prediction_gap_se" in values:
            variance = variance + ratio(values["prediction_gap_se"], self.model.uncertainty.se) ** 2
        observed, predicted = (self._after_steps(values, n) for n in ("observed", "predictions"))
        return (observed - predicted) / np.sqrt(variance)

    def _after_steps(self, values: Mapping[str, np.ndarray], name: str) -> np.ndarray:
        y = values[name]
        for step in steps_of(self.model.steps, "y"):
            y = step.apply(y, values)
        return y

    def verdicts(self, block: Block, values: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        values, gap_se = {**block.extras, **values}, values.get("prediction_gap_se", 0.0)
        predicted = self._after_steps(values, "predictions")
        bounds = self.model.bounds(predicted, values["t2"], gap_se, block.extras)
        is_outlier = (np.abs(self.studentised(values)) > self.limits).any(1)
        return dict(zip(BOUNDS, bounds, strict=True)) | {"y_outlier": is_outlier}


def _stored(arrays: SampleArrays, block: Block) -> dict[str, np.ndarray]:
    """The variables `FOR_Y_OUTLIERS` of a block, with a row for each sample."""
    read = {
        name: arrays.read(block.region, name) for name in FOR_Y_OUTLIERS if name in arrays.arrays
    }
    return {
        name: values.ravel() if name == "t2" else values.reshape(len(block.rows), -1)
        for name, values in read.items()
    }


@dataclass(frozen=True)
class _Verdicts(Reduction[int]):
    """The pass that writes the bounds and `y_outlier`, and counts the outliers."""

    judge: _Judge = field(compare=False)
    arrays: SampleArrays = field(compare=False)
    label = "intervals"

    @property
    def options(self) -> PassOptions:
        return PassOptions(self.arrays.grid, counts_as_pass=False, resumable=False)

    def start(self, matrix: DataMatrix) -> int:
        return 0

    def add(self, summary: int, block: Block) -> int:
        verdicts = self.judge.verdicts(block, _stored(self.arrays, block))
        self.arrays.write(block.region, verdicts)
        return summary + int(verdicts["y_outlier"].sum())

    def merge(self, first: int, second: int) -> int:
        return first + second

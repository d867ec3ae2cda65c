"""What a way of measuring held-out error must say, and the way of the methods that predict Y."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from latent_stream.engine.reduction import Passes, Reduction
from latent_stream.linalg.prediction_errors import Errors, Jackknife, confusion_variables
from latent_stream.linalg.scaling import ratio
from latent_stream.methods.base import Variables
from latent_stream.solvers.fold_predictions import FoldModel, FoldPredictions
from latent_stream.solvers.held_out import FoldErrors
from latent_stream.solvers.problem import Fit, Problem


class CrossValidation(ABC):
    """The held-out errors of the folds' models, added up one fold at a time.

    A method names the subclass that suits it in `Method.validated_by`.
    """

    def __init__(self, problem: Problem, main: Fit) -> None:
        self.problem, self.prepared, self.count = problem, main.prepared, len(main.components)
        self.n_unconverged = 0
        """Folds that lack components because NIPALS did not settle on their gaps."""
        self.predictions: FoldPredictions | None = None
        """What gives `cv_predictions` in the scoring pass, if the result is to have them."""

    def prepare(self) -> Passes[None]:
        """Read whatever must be known before the first fold's errors."""
        yield from ()

    @abstractmethod
    def fold_errors(self, fit: Fit, fold: int) -> Reduction[Any]:
        """The pass that gives the errors of a fold, under the model that left it out."""

    @abstractmethod
    def add(self, fold: int, fit: Fit, errors: Any) -> None:
        """Take in one fold's model and its errors."""

    @abstractmethod
    def best_count(self, rule: str) -> int:
        """The number of components, at least 1, that a rule of `validation.choose` picks."""

    @abstractmethod
    def variables(self, count: int) -> Variables:
        """The variables of a result that keeps `count` components."""

    def notes(self) -> list[str]:
        """What a reader of the errors should know."""
        folds = self.problem.inputs.folds
        notes = list(folds.notes if folds else ())
        if self.n_unconverged:
            notes.append(
                f"NIPALS did not converge in {self.n_unconverged} fold(s), because of the gaps. "
                "Their errors are those of the components before that."
            )
        return notes


class ResponseValidation(CrossValidation):
    """The errors of the predicted Y, and the jackknife of the coefficients in raw units."""

    def __init__(self, problem: Problem, main: Fit) -> None:
        super().__init__(problem, main)
        shape, counts = problem.shape, problem.choices(self.count)
        classes = problem.config.model.classifies
        self.errors = Errors.zeros(self.count, shape.m, classes=classes, choices=counts)
        self.jackknife = {count: Jackknife() for count in counts if shape.has_coefficients}
        if problem.plan.keeps_fold_models:
            self.predictions = FoldPredictions({}, problem.config.model.drops_gaps)

    def fold_errors(self, fit: Fit, fold: int) -> FoldErrors:
        return FoldErrors.of(self.problem, fit, fold, self.count)

    def add(self, fold: int, fit: Fit, errors: Errors) -> None:
        if not errors.weight.any():  # the fold held no usable sample, so it is no replicate
            return
        self.errors += replace(errors, rows=[], scores=[])
        if self.predictions:
            self.predictions.models[fold] = FoldModel.of(fit, errors)
        self.n_unconverged += not fit.components.converged
        for count, jackknife in self.jackknife.items():
            jackknife.add(fit.raw_coefficients(count))

    def best_count(self, rule: str) -> int:
        n = self.prepared.counts.n_samples
        if self._is_forward:
            n = max(round(n * self.errors.weight.sum() / self.prepared.y_observed), 2)
        return self.errors.best_count(rule, self.prepared.y.factor, n)

    @property
    def _is_forward(self) -> bool:
        """Whether the first samples only train, so that the errors are those of the others."""
        settings = self.problem.config.validation
        return settings is not None and settings.scheme == "forward"

    def variables(self, count: int) -> Variables:
        errors, prepared = self.errors, self.prepared
        variance = ratio(prepared.y_squares, prepared.observed[prepared.p :]) * prepared.y.unit**2
        if self._is_forward:
            variance = ratio(errors.centred_sums[0], errors.weight)
        yield "rmsecv", errors.rmse
        yield "q2", np.where(variance > 0, 1 - ratio(errors.rmse**2, variance), 0)
        yield "cv_correlation", errors.correlation[count]
        if count in self.jackknife:
            yield "coefficients_se", self.jackknife[count].standard_errors
        if errors.confusion:
            yield from confusion_variables(errors.confusion[count].matrix).items()
        else:
            mean_weight = prepared.counts.weight / prepared.counts.n_samples
            yield from errors.figures(count, errors.weight / mean_weight).items()

    def notes(self) -> list[str]:
        notes = super().notes()
        predicted, observed = self.errors.weight.sum(), self.prepared.y_observed
        # The margin is for rounding in the sums of weights.
        if predicted < observed * (1 - 1e-9) and not self._is_forward:
            share = 1 - predicted / observed
            notes.append(
                f"Cross-validation leaves out {100 * share:.2g}% of the responses: their folds' "
                "models lack the climatology, the features or the response to predict them."
            )
        if self.problem.config.output.scores and not self.predictions:
            notes.append(
                "`cv_predictions` is left out, since the models of all folds do not fit in memory "
                "together. Use fewer folds, or raise compute.memory."
            )
        return notes

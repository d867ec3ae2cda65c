"""Cross-validating wide data from one Gram matrix.

Its factor is X rotated onto n columns. A rotation changes neither scores nor predictions, and it
commutes with all that a fold redoes down the samples: centring, weights and baselines. So the folds
are fitted to the factor, in memory, and only their vectors are projected back.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latent_stream.driving import drive
from latent_stream.engine.reduction import Passes, Reduction
from latent_stream.linalg.prediction_errors import Errors
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.data_matrix import Block
from latent_stream.matrix.field import Field
from latent_stream.preprocessing.steps import final_baselines, steps_of
from latent_stream.solvers.covariance import CovarianceSolver
from latent_stream.solvers.gram.accuracy import has_full_rank, resolves
from latent_stream.solvers.gram.dual_problem import DualProblem
from latent_stream.solvers.held_out import FoldErrors
from latent_stream.solvers.problem import Batch, Fit, Problem


@dataclass(frozen=True)
class DualFolds:
    form: DualProblem
    """The dual form of X, before its baselines are taken off."""
    small: Problem
    """The same problem with the factor in X's place, in memory."""
    main: Fit

    @classmethod
    def of(cls, problem: Problem, form: DualProblem, main: Fit) -> DualFolds | None:
        """For data without gaps. None where it has directions too faint for a Gram matrix."""
        inputs, matrix, counts = problem.inputs, problem.inputs.matrix, main.prepared.counts
        if not has_full_rank(form):
            return None
        values = np.full((matrix.n_samples, len(form.x.factor.rows)), np.nan)
        roots = np.sqrt(form.weights * counts.n_samples / counts.weight)
        values[form.rows] = form.x.matrix / roots[:, None]
        column = "_".join(matrix.samples) + "_"  # unlike any sample dimension's name
        values = values.reshape(*matrix.samples.values(), -1)
        x = Field.of("x", values, (*matrix.samples, column), matrix.samples)
        inputs = replace(
            inputs,
            matrix=replace(matrix, x=(x,), y=tuple(field.loaded() for field in matrix.y)),
            features=Columns({x.name: Coordinates(x.features, {})}),
            area=None,
            steps=(*final_baselines(inputs.steps), *steps_of(inputs.steps, "y")),
        )
        return cls(form, replace(problem, inputs=inputs), main)

    def batch(self, folds: range) -> Passes[Batch | None]:
        """The models and errors of some folds. None if the shared factor does not resolve one."""
        fits, errors = {}, {}
        for fold in folds:
            fit, errors[fold] = drive(self._validated(fold), self._summarise)
            if not resolves(self.form, fit.components, fit.prepared, self.small.method):
                return None
            fits[fold] = replace(fit, prepared=replace(fit.prepared, x=self.form.prepared.x))
        vectors = [fit.components.vectors() for fit in fits.values()]
        projected = yield from self.form.back_projected(np.hstack([x for x, _ in vectors]))
        parts = np.hsplit(projected, np.cumsum([x.shape[1] for x, _ in vectors[:-1]], dtype=int))
        for fold, x, (_, y) in zip(folds, parts, vectors, strict=True):
            model = fits[fold].components.with_vectors(x, y, has_gaps=False)
            if len(model.above_noise(self.main.prepared.noise)) < len(model):
                return None
            fits[fold] = replace(fits[fold], components=model)
        return Batch(self.main, fits, errors)

    def _validated(self, fold: int) -> Passes[tuple[Fit, Errors]]:
        fit = yield from CovarianceSolver().fit(self.small, fold)
        return fit, (yield FoldErrors.of(self.small, fit, fold, len(self.main.components)))

    def _summarise(self, reduction: Reduction[Any]) -> Any:
        """Run a pass over the small problem, which is a single block."""
        matrix = self.small.inputs.matrix
        return reduction.add(reduction.start(matrix), Block(matrix, {}))

"""A whole fit, and its cross-validation. The solver is asked once for the models of all folds."""

from __future__ import annotations

from latent_stream.engine.reduction import Passes, single, together
from latent_stream.solvers.cross_validation import CrossValidation, ResponseValidation
from latent_stream.solvers.held_out_cells import CellValidation
from latent_stream.solvers.problem import Batch, Fit, Problem
from latent_stream.solvers.registry import SOLVERS

VALIDATIONS: dict[str, type[CrossValidation]] = {
    "responses": ResponseValidation,
    "cells": CellValidation,
}
"""The class behind each value of `Method.validated_by`."""


def fit_model(problem: Problem) -> Passes[tuple[Fit, CrossValidation | None]]:
    """The model of all samples, and its cross-validation if the config asks for one."""
    solver, n_folds, size = SOLVERS[problem.plan.route], problem.shape.folds, problem.plan.batch
    if not n_folds:
        return (yield from solver.fit(problem)), None
    validation: CrossValidation | None = None

    def collect(batch: Batch) -> Passes[None]:
        """One pass gives the errors of those folds for which the solver has none."""
        nonlocal validation
        if validation is None:
            validation = VALIDATIONS[problem.method.validated_by](problem, batch.main)
            yield from validation.prepare()
        lacking = [fold for fold in batch.folds if fold not in batch.errors]
        requests = [single(validation.fold_errors(batch.folds[k], k)) for k in lacking]
        errors = batch.errors | dict(zip(lacking, (yield from together(requests)), strict=True))
        for fold in list(batch.folds):
            validation.add(fold, batch.folds.pop(fold), errors[fold])

    batches = [range(start, min(start + size, n_folds)) for start in range(0, n_folds, size)]
    main = yield from solver.resample(problem, batches, collect)
    return main, validation

"""Folds that scale the features each in its own way, and so need a Gram matrix each.

A batch of them shares every read: those for the steps and the statistics, those for the panels of
rows, which give all their matrices at once, and the one that leads back to the features.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from latent_stream.engine.reduction import ROWS, Passes, together
from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.prediction_errors import Errors
from latent_stream.linalg.row_factor import RowGram
from latent_stream.solvers.gram.last_pass import DualProducts, column_statistics
from latent_stream.solvers.gram.panel_needs import PanelShape
from latent_stream.solvers.gram.panels import SideRows, panel_grams
from latent_stream.solvers.gram.rotated import with_projected
from latent_stream.solvers.gram.rounding_check import checked_fit
from latent_stream.solvers.gram.way_back import (
    as_vectors,
    check_clear,
    coefficient_basis,
    factor_in_fit,
)
from latent_stream.solvers.problem import Batch, Fit, Problem, Unsuitable
from latent_stream.solvers.step_fitting import learn_steps
from latent_stream.terminal import get_logger

log = get_logger(__name__)


@dataclass(frozen=True)
class _Scales:
    """All that is kept of a fold's statistics."""

    factor: np.ndarray
    noise: float
    prepared: Prepared | None
    """Only if the fold's errors take a pass over the data's own features."""


@dataclass(frozen=True)
class _Solved:
    """All that is kept of a fold's rotated problem."""

    fit: Fit
    errors: Errors | None
    vectors: np.ndarray
    """Those that must be known over the features."""
    duals: np.ndarray


@dataclass(frozen=True)
class ScaledFolds:
    problem: Problem
    to_rotate: Problem
    """The same with Y in memory."""
    rows: SideRows
    """Those of X, with the scaling of all samples."""
    main: Fit

    def batch(self, folds: Sequence[int]) -> Passes[Batch]:
        """The models of these folds, each from the lowest precision that is accurate enough."""
        found = yield from together([self._scales(fold) for fold in folds])
        scales = dict(zip(folds, found, strict=True))
        solved: dict[int, _Solved] = {}
        size = len(folds)
        if PanelShape(self.problem.shape).tries_float32:
            solved = yield from self._solve(scales, np.float32)
            size = math.ceil(size / 2)  # float64 matrices take twice the room
        left = [fold for fold in folds if fold not in solved]
        for start in range(0, len(left), size):
            own = {fold: scales[fold] for fold in left[start : start + size]}
            solved |= yield from self._solve(own, np.float64)
        duals = [solved[fold].duals for fold in folds]
        products = np.zeros((0, self.problem.shape.p))
        if any(own.size for own in duals):
            products = yield DualProducts(self.rows, np.hstack(duals))
        shares = np.split(products, np.cumsum([own.shape[1] for own in duals[:-1]], dtype=int))
        models = {k: self._model(solved[k], scales[k], shares[i]) for i, k in enumerate(folds)}
        errors = {fold: own.errors for fold, own in solved.items() if own.errors is not None}
        return Batch(self.main, models, errors)

    def _scales(self, fold: int) -> Passes[_Scales]:
        subset = yield from learn_steps(self.problem, fold)
        prepared = yield from column_statistics(self.problem, subset)
        kept = None if self.problem.shape.validates_responses else prepared
        return _Scales(factor_in_fit(prepared, "x", prepared.x.factor), prepared.noise.max(), kept)

    def _solve(
        self, scales: dict[int, _Scales], dtype: type[np.float32 | np.float64]
    ) -> Passes[dict[int, _Solved]]:
        """Those of the folds for which Gram matrices in this precision are accurate enough."""
        plan, samples = self.problem.plan, self.problem.inputs.matrix.samples
        factors = [own.factor for own in scales.values()]
        rows = replace(self.rows, factor=np.max(factors, axis=0))
        panel_bytes = PanelShape(self.problem.shape).panel_bytes(plan.basis)
        grid = plan.layout.read_plans[ROWS].grid
        grams, _ = yield from panel_grams(rows, samples, grid, panel_bytes, dtype, factors=factors)
        solved = {}
        for fold, own in scales.items():
            if found := (yield from self._checked(fold, own, next(grams))):
                solved[fold] = found
                continue
            log.info("A fold's Gram matrix is not accurate enough in %s.", np.dtype(dtype))
            if dtype is np.float64:
                raise Unsuitable("The data is badly conditioned")
        return solved

    def _checked(self, fold: int, scales: _Scales, gram: RowGram) -> Passes[_Solved | None]:
        problem, count = self.problem, len(self.main.components)
        at_once = PanelShape(problem.shape).fits_at_once(problem.plan.basis)
        to_rotate = self.to_rotate.as_many_as(self.main)
        if not (found := (yield from checked_fit(to_rotate, {"x": gram}, at_once, fold))):
            return None
        fit, errors = found[0].validated(fold, count, found[1])
        factor, vectors = found[0].factors["x"], fit.components.vectors()[0]
        check_clear(fit.components, scales.noise, factor)
        if problem.shape.validates_responses:
            vectors = coefficient_basis(problem, fit.components, count)
        return _Solved(fit, errors, vectors, factor.duals(vectors))

    def _model(self, solved: _Solved, scales: _Scales, products: np.ndarray) -> Fit:
        """A fold's model in the form that `WayBack.fold` gives."""
        vectors = as_vectors(products, scales.factor)
        if scales.prepared:
            model = with_projected(solved.fit.components, {"x": vectors})
            return Fit("gram", scales.prepared, model)
        vectors *= scales.factor[:, None]
        return replace(solved.fit, coefficient_span=(solved.vectors, vectors))

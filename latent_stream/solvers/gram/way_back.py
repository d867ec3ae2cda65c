"""From models of the rotated data to models of the data's own features, in one read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latent_stream.engine.reduction import Passes, single, together
from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.components import Components
from latent_stream.linalg.limits import QMoments
from latent_stream.linalg.row_factor import RowFactor
from latent_stream.preprocessing.steps import Side
from latent_stream.solvers.gram.last_pass import DualProducts, KeptRows, column_statistics
from latent_stream.solvers.gram.panel_needs import PanelShape
from latent_stream.solvers.gram.panels import SideRows
from latent_stream.solvers.gram.rotated import Rotated, deferred_steps, with_projected
from latent_stream.solvers.problem import Fit, Problem, Subset, Unsuitable
from latent_stream.solvers.row_sample import DualRows
from latent_stream.solvers.stand_in import StandIn

_CLEAR_OF_ROUNDING = 1e4
"""A fold's components must be this many times the Gram matrix's rounding. A rule of thumb."""
_ROUNDING = "The last components are only rounding"
_ONLY_ROUNDING = 1e-16
"""A fold's components explain under this share of a feature's sum of squares only if the feature is
constant in the fold's training rows. A rule of thumb."""


@dataclass(frozen=True)
class WayBack:
    """A model of the rotated data, and all that it takes to project it onto the features."""

    problem: Problem
    subset: Subset
    """With the steps as they have learned from the data's own features."""
    prepared: Prepared | None
    """The statistics of those features, if scaling has needed them already."""
    sides: dict[Side, SideRows]
    rotated: Rotated
    fit: Fit
    """The model of all samples, on the rotated data."""

    def main(self) -> Passes[Fit]:
        """The model of all samples. The same read gives the statistics, and the alarming rows."""
        fit, shape = self.fit, PanelShape(self.problem.shape)
        assert isinstance(fit.rows, DualRows)
        matrix = self.rotated.problem.inputs.matrix
        stand_in = StandIn.of(matrix, fit.prepared, fit.components, fit.rows)
        requests: dict[str, Passes[Any]] = {
            side: single(DualProducts(self.sides[side], duals))
            for side, duals in self.rotated.duals(fit.components).items()
        }
        if not self.prepared:
            requests["statistics"] = column_statistics(self.problem, self.subset)
        alarming = stand_in.may_alarm(self.problem.config.limits.confidence)
        if 0 < len(alarming) <= shape.most_kept_rows(self.problem.plan.basis):
            requests["rows"] = single(KeptRows(alarming))
        found = dict(zip(requests, (yield from together(list(requests.values()))), strict=True))
        prepared = self.prepared or found["statistics"]
        projected = {side: self._vectors(found.pop(side), prepared, side) for side in self.sides}
        model = with_projected(fit.components, projected).above_noise(prepared.noise)
        stand_in = stand_in.beside(model, found.get("rows", []))
        return Fit(
            "gram",
            prepared,
            model,
            QMoments.of(stand_in.like(model).distances[1]),
            rows=fit.rows if self.problem.keeps_rows(self.subset) else None,
            stand_in=stand_in if shape.keeps_factors(self.problem.plan.basis) else None,
        )

    def fold_products(self, folds: Sequence[Fit]) -> Passes[list[np.ndarray]]:
        """For each fold, the products (c, p) with X that `fold` needs."""
        spans = [self._wanted(fit) for fit in folds]
        if not any(span.size for span in spans):
            return [np.zeros((0, self.problem.shape.p)) for _ in folds]
        duals = self.rotated.factors["x"].duals(np.hstack(spans))
        products = yield DualProducts(self.sides["x"], duals)
        return np.split(products, np.cumsum([span.shape[1] for span in spans[:-1]], dtype=int))

    def fold(self, fit: Fit, products: np.ndarray, main: Fit) -> Fit:
        """A fold's model, given its share of `fold_products`.

        If its errors are those of Y, they are known already. The model then stays rotated, and only
        its coefficients are projected back, for the jackknife.
        """
        model, prepared = fit.components, main.prepared
        check_clear(model, prepared.noise.max(), self.rotated.factors["x"])
        if len(main.components) < len(self.fit.components):
            raise Unsuitable(_ROUNDING)
        if not self.problem.shape.validates_responses:
            return self._whole(fit, products, prepared)
        projected = self._vectors(products, prepared, "x") * prepared.x.factor[:, None]
        return replace(fit, coefficient_span=(self._wanted(fit), projected))

    def _wanted(self, fit: Fit) -> np.ndarray:
        """The vectors of a fold that must be known over the features."""
        if self.problem.shape.validates_responses:
            return coefficient_basis(self.problem, fit.components, len(self.fit.components))
        learned = [step.parameters.T for step in deferred_steps(fit.prepared.steps, "x")]
        vectors = fit.components.vectors()[0]
        return np.nan_to_num(np.column_stack([vectors, fit.prepared.x.mean, *learned]))

    def _whole(self, fit: Fit, products: np.ndarray, prepared: Prepared) -> Fit:
        """A fold's model with its mean and its baselines, which are linear in the rows too."""
        rotated, count = deferred_steps(fit.prepared.steps, "x"), len(fit.components)
        ends = np.cumsum([count, 1, *(len(step.parameters) for step in rotated)])
        vectors, (mean,), *learned = np.split(products, ends[:-1])
        steps = {step.name: step for step in prepared.steps}
        for step, own in zip(rotated, learned, strict=True):
            own[np.isnan(step.parameters).any(1)] = np.nan  # a group that the fold lacks
            steps[step.name] = replace(step, learned=own)
        model = with_projected(fit.components, {"x": self._vectors(vectors, prepared, "x")})
        x = replace(prepared.x, mean=mean)
        varies = model.loadings**2 @ model.score_squares > _ONLY_ROUNDING * prepared.squares
        of_fold = replace(
            prepared, steps=tuple(steps.values()), x=x, factor=prepared.factor * varies
        )
        return Fit("gram", of_fold, model)

    def _vectors(self, products: np.ndarray, prepared: Prepared, side: Side) -> np.ndarray:
        return as_vectors(products, factor_in_fit(prepared, side, self.sides[side].factor))


def check_clear(model: Components, noise: float, factor: RowFactor) -> None:
    """Refuse a fold's rotated model unless all its components stand clear of the rounding.

    `noise` is the largest `Prepared.noise` of the data's own features.
    """
    noise += _CLEAR_OF_ROUNDING * factor.blur
    if len(model.above_noise(np.full(len(model.weights), noise))) < len(model):
        raise Unsuitable(_ROUNDING)


def coefficient_basis(problem: Problem, model: Components, count: int) -> np.ndarray:
    """A small orthonormal basis of a fold's coefficients, for each count that may be kept.

    `count` is that of the model of all samples.
    """
    counts = problem.choices(count) if problem.shape.has_coefficients else ()
    if len(counts) * problem.shape.m > len(model):
        return np.linalg.qr(model.projection)[0]
    return np.linalg.qr(np.hstack([model.weights[:, :0], *map(model.coefficients, counts)]))[0]


def factor_in_fit(prepared: Prepared, side: Side, factor: np.ndarray) -> np.ndarray:
    """A side's `factor`, with 0 for the masked and constant columns, which no model uses."""
    return factor * (np.split(prepared.factor, [prepared.p])[side == "y"] > 0)


def as_vectors(products: np.ndarray, factor: np.ndarray) -> np.ndarray:
    """`DualProducts` as vectors (p, c) in the space of the fit, given the `factor_in_fit`."""
    products[:, factor == 0] = 0
    products *= factor
    return products.T

"""Principal component analysis: the leading eigenvectors P of XᵀX, with the scores T = XP."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.components import Components
from latent_stream.linalg.decompositions import Goal, principal_components
from latent_stream.linalg.nipals import PrincipalNipals
from latent_stream.linalg.scaling import ratio
from latent_stream.methods.base import (
    Directions,
    Method,
    PartialRows,
    Search,
    ValidatedBy,
    Variables,
)

OVERSAMPLING = 10
"""Test vectors beyond the components wanted. A rule of thumb: each one widens the gap in the
spectrum that sets the rate of convergence, and adds to the arithmetic of a pass."""
KRYLOV_PASSES = 5
"""The passes to plan for: clear components take 3, and a slowly falling spectrum 6 to 8."""


@dataclass(frozen=True)
class Pca(Method):
    nipals = PrincipalNipals
    validated_by: ClassVar[ValidatedBy] = "cells"
    needs_score_series = has_north_error = True

    def fit_complete(self, x: np.ndarray, y: np.ndarray, goal: Goal) -> Components:
        return principal_components(x, y, goal)

    def search(self, count: int, m: int, *, found: int, expensive: bool) -> Search:
        return Search(count + OVERSAMPLING, KRYLOV_PASSES, count + OVERSAMPLING)

    def directions(self, rows: PartialRows, goal: Goal) -> Directions:
        """Refine the loadings, with the next few components as the spare directions."""
        leading = self.fit(rows.x, rows.y, Goal(rows.search.width))
        if len(rows.incomplete):
            model = self.fit_partial(rows, goal)
        else:
            model = rows.trim(leading.first(goal.enough(leading.x_explained) or len(leading)))
        return Directions.in_x(model, leading.weights[:, len(model) :])

    def result_vectors(self) -> tuple[int, int]:
        """A rotation adds its loadings and patterns, and a copy of each."""
        return 7 + 4 * (self.settings.rotation != "none"), 7

    def variables(self, model: Components, whole: Components, prepared: Prepared) -> Variables:
        n = prepared.counts.n_samples
        covariances = model.loadings.T * np.sqrt(model.score_squares / (n - 1))[:, None]
        yield from pattern_variables(covariances, prepared)


def pattern_variables(covariances: np.ndarray, prepared: Prepared, side: str = "") -> Variables:
    """`patterns` and `correlations`, from the covariances of X with the standardised scores.

    `covariances` (A, p) are those of prepared X, and are overwritten. A pattern is a covariance in
    physical units, and a correlation is one divided by the feature's standard deviation. With
    `side` = "y_" the same is done for Y.
    """
    scaling, columns = (
        (prepared.y, slice(prepared.p, None)) if side else (prepared.x, slice(prepared.p))
    )
    yield f"{side}patterns", covariances * (scaling.scale / scaling.area)
    covariances *= ratio(1, np.sqrt(prepared.variance[columns]))
    yield f"{side}correlations", covariances.clip(-1, 1, out=covariances)

"""Maximum covariance analysis: the singular value decomposition XᵀY = WΣCᵀ.

The scores t = Xw and u = Yc have the largest covariance that unit weights, orthogonal to the
earlier ones, can give. The squared covariance fraction of a pair is σ²/|XᵀY|².
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.components import NEGLIGIBLE, Components, orthonormalised
from latent_stream.linalg.decompositions import Goal, left_singular
from latent_stream.linalg.paired_components import CROSS_TOTAL, PairedComponents
from latent_stream.methods.base import Directions, PartialRows, Search, Variables
from latent_stream.methods.paired import Paired, paired
from latent_stream.methods.pca import KRYLOV_PASSES, OVERSAMPLING


@dataclass(frozen=True)
class Mca(Paired):
    feels_faint_directions = loads_on_y_scores = True
    shortfall = "the cross-covariance has no more"

    def goal(self, prepared: Prepared) -> Goal:
        return Goal(min(super().goal(prepared).count, prepared.y_rank))

    def fit_complete(self, x: np.ndarray, y: np.ndarray, goal: Goal) -> PairedComponents:
        cross, size = x.T @ y, np.linalg.norm(x) * np.linalg.norm(y)
        weights, singular = left_singular(cross, goal)
        real = singular > NEGLIGIBLE * size
        weights, singular = weights[:, real], singular[real]
        y_weights = orthonormalised(cross.T @ weights / singular)
        return replace(
            PairedComponents.of(x, y, weights, y_weights, orthogonal=True),
            # σ² is an eigenvalue of XXᵀYYᵀ, so errors in XXᵀ and YYᵀ are relative to |X|²|Y|².
            condition=float(size / singular.min(initial=np.inf)) ** 2,
            facts={CROSS_TOTAL: float(np.vdot(cross, cross))},
        )

    def search(self, count: int, m: int, *, found: int, expensive: bool) -> Search:
        width = 2 * count + OVERSAMPLING
        return Search(width, 2 * KRYLOV_PASSES, width, is_two_sided=True)

    def directions(self, rows: PartialRows, goal: Goal) -> Directions:
        """Refine both weights. Once the rows hold Xw and Yc, they give XᵀYc and YᵀXw exactly."""
        leading = paired(self.fit(rows.x, rows.y, Goal(rows.search.width // 2)))
        model = paired(rows.trim(leading.first(goal.count)))
        count = len(model)
        return Directions(
            model,
            model.weights,
            model.y_weights,
            np.sqrt(np.append(model.score_squares, model.y_score_squares)),
            np.tile(np.arange(count), 2),
            leading.weights[:, count:],
            leading.y_weights[:, count:],
        )

    def variables(self, model: Components, whole: Components, prepared: Prepared) -> Variables:
        yield from super().variables(model, whole, prepared)
        model = paired(model)
        yield "squared_covariance_fraction", model.cross_products**2 / model.facts[CROSS_TOTAL]

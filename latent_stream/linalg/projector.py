"""Scores and residuals of rows under a fitted model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from latent_stream.linalg.components import Components
from latent_stream.linalg.gaps import Observed
from latent_stream.linalg.scaling import ratio
from latent_stream.linalg.small_products import tall_product


@dataclass(frozen=True)
class Projected:
    """Rows of X, and their scores under a model."""

    prepared: np.ndarray
    """The centred and scaled rows X (n, p), with zeros in their gaps."""
    scores: np.ndarray
    """T (n, A)."""
    gaps: np.ndarray | None = None
    """(n, p): which cells were missing, or None if none was."""
    is_filled: bool = False
    """Whether the scores are those of rows with their gaps filled, and not NIPALS's."""

    def residuals(self, model: Components, rows: slice | np.ndarray = slice(None)) -> np.ndarray:
        """E = X − TPᵀ for the chosen rows, with zeros in their gaps."""
        residuals = tall_product(self.scores[rows], model.loadings.T)
        np.subtract(self.prepared[rows], residuals, out=residuals)
        if self.gaps is not None:
            np.copyto(residuals, 0, where=self.gaps[rows])
        return residuals

    def contributions(self, model: Components, mix: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Split Σₐ mixₐ·tₐ of each of the k chosen rows into a term for each feature (k, p).

        With `mix` (k, A) as the scores over their variances, the sum is Hotelling's T². A complete
        row has tₐ = Σⱼ xⱼzⱼₐ, with Z the model's projection, so its terms are xⱼ·Σₐ mixₐ·zⱼₐ.
        A filled row has the same terms, but none for its filled cells.
        """
        terms = np.dot(mix, model.projection.T)
        if self.gaps is not None and not self.is_filled:
            # The scores of a row with gaps are linear in its observed cells too. Going through
            # their regressions from the last component to the first gives each cell's coefficient.
            gappy = np.flatnonzero(self.gaps[rows].any(1))
            seen = ~self.gaps[rows[gappy]]
            coefficients = np.zeros(seen.shape)
            for a in reversed(range(len(model))):
                weight = seen * model.weights[:, a]
                slope = mix[gappy, a] - coefficients @ model.loadings[:, a]
                coefficients += ratio(slope, np.vecdot(weight, weight))[:, None] * weight
            terms[gappy] = coefficients
        terms *= self.prepared[rows]
        return terms


def project(
    prepared: np.ndarray,
    model: Components,
    *,
    complete: bool = False,
    fill: Callable[[np.ndarray], np.ndarray] | None = None,
    filled: np.ndarray | None = None,
) -> Projected:
    """Score prepared rows X (n, p), which have NaN in their gaps.

    Complete rows get T = XZ, with Z the model's projection. Rows with gaps are completed by `fill`,
    or without it scored one component at a time from their observed cells, as NIPALS does. `filled`
    (n, p) marks cells that were filled earlier. A filled cell counts in the scores, and not in Q.

    A caller that knows the rows to have no NaN passes `complete`. That spares the search for gaps,
    which is 5% of a scoring pass.
    """
    scores = tall_product(prepared, model.projection)
    gappy = np.zeros(0, int) if complete else np.flatnonzero(np.isnan(prepared.sum(1)))
    gaps = filled if filled is not None and filled.any() else None
    if gappy.size:
        gaps = np.isnan(prepared) if gaps is None else np.isnan(prepared) | gaps
        if fill is None:
            scores[gappy] = Observed(prepared[gappy]).scores(model.weights, model.loadings)
        else:
            scores[gappy] = fill(prepared[gappy]) @ model.projection
    if gaps is None:
        return Projected(prepared, scores)
    return Projected(np.where(gaps, 0, prepared), scores, gaps, bool(fill) or not gappy.size)

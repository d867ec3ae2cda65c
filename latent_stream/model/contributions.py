"""Signed contributions of every feature to T² and Q.

For a prepared row x with scores t = Zᵀx, residual e = x − Pt and score covariance S,

    T² = tᵀS⁻¹t = Σⱼ xⱼ·(ZS⁻¹t)ⱼ    and    Q = Σⱼ eⱼ².

The terms of T² are those of the first sum, and may be negative. Those of Q are eⱼ·|eⱼ|, so their
signs say whether a feature is above or below what the model expects of it.
"""

from __future__ import annotations

import numpy as np

from latent_stream.linalg.projector import Projected
from latent_stream.matrix.data_matrix import Block, Tile, scoring_rows
from latent_stream.model.fitted import Model
from latent_stream.model.samples import Scorer


def contributions(model: Model, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """The terms (n, p) of T² and of Q for a block's rows, with NaN for a row that is not scored.

    The terms of T² sum to it, and the absolute values of those of Q sum to Q. A masked feature
    has zeros. A missing one adds nothing to Q, and has the term of T² that its estimate gives.
    """
    t2, q = np.full((2, len(block.rows), block.matrix.n_features), np.nan)
    for raw in block.tiles(rows=scoring_rows(block.matrix.width)):
        tile, projected = Scorer(model).projected(raw)
        t2[tile.at], q[tile.at] = terms(model, tile, projected)
    return t2, q


def terms(model: Model, tile: Tile, projected: Projected) -> tuple[np.ndarray, np.ndarray]:
    """The `contributions` of the rows that `Scorer.projected` has given."""
    weighted, residuals = Scorer(model).deviations(projected)
    t2 = projected.contributions(model.components, weighted, np.arange(len(weighted)))
    if projected.gaps is not None and projected.is_filled:
        rows = np.flatnonzero(projected.gaps.any(1))
        estimates = model.x.prepare(tile.x[rows])
        if model.missing_features:
            estimates = model.missing_features.fill(estimates)
        t2[rows] = estimates * (weighted[rows] @ model.components.projection.T)
    residuals *= np.abs(residuals)
    return t2, residuals

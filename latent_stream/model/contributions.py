"""Signed contributions of every feature to T² and Q."""

from __future__ import annotations

import numpy as np

from latent_stream.matrix.data_matrix import Block
from latent_stream.model.fitted import Model
from latent_stream.preprocessing.steps import preprocess
from latent_stream.solvers.held_out import projected_rows


def contributions(model: Model, block: Block) -> tuple[np.ndarray, np.ndarray]:
    """The terms (n, p) of T² and of Q for a block's rows, with NaN for a row that is not scored.

    The terms of T² sum to it. Those of Q are the squared residuals with the residuals' signs, so
    their absolute values sum to Q.
    """
    t2, q = np.full((2, len(block.rows), block.matrix.n_features), np.nan)
    regression = model.missing_features
    for raw in block.tiles():
        tile, projected = projected_rows(
            preprocess(raw, model.steps),
            model.components,
            model.x,
            model.y,
            drop=model.config.model.drops_gaps,
            fill=regression.fill if regression else None,
        )
        weighted = model.components.whitened(projected.scores) * (model.n_samples - 1)
        residuals = projected.residuals(model.components)
        t2[tile.at] = projected.contributions(model.components, weighted, np.arange(len(weighted)))
        q[tile.at] = residuals * np.abs(residuals)
    return t2, q

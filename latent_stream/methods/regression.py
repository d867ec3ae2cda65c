"""The result variables of the methods that regress Y on their scores."""

from __future__ import annotations

import numpy as np

from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg import diagnostics
from latent_stream.linalg.components import Components
from latent_stream.linalg.scaling import ratio
from latent_stream.methods.base import Variables
from latent_stream.terminal import get_logger

log = get_logger(__name__)

MAX_COEFFICIENTS = 5_000_000
"""Variables over features × responses are left out of the result past this many values, 40 MB."""


def _y_explained(model: Components) -> np.ndarray:
    """(A + 1, m): the sums of squares of prepared Y that the first 0 to A components explain."""
    return np.vstack([np.zeros(len(model.y_shares)), model.y_shares.T**2]).cumsum(0)


def training_rmse(model: Components, prepared: Prepared) -> np.ndarray:
    """(A + 1, m): the error of the training samples with 0 to A components."""
    residual = (prepared.y_squares - _y_explained(model)).clip(0)
    return np.sqrt(ratio(residual, prepared.observed[prepared.p :])) * prepared.y.unit


def regression_variables(model: Components, whole: Components, prepared: Prepared) -> Variables:
    """The Y loadings, the errors on the training samples, and the coefficients.

    `rmse` and `r2` are given for every count from 0 to the number of components in `whole`.
    """
    x, y = prepared.x, prepared.y
    yield "y_loadings", model.y_loadings.T
    if model.y_path is not None:
        padding = (1, len(whole) - len(model))
        yield "y_loadings_by_count", np.pad(model.y_path.T, (padding, (0, 0), (0, 0)))
    yield "y_explained_variance_ratio", ratio(model.y_shares.T**2, prepared.y_squares)
    yield "rmse", training_rmse(whole, prepared)
    yield "r2", ratio(_y_explained(whole), prepared.y_squares).clip(max=1)
    # The intercept is the prediction for a sample whose features are all 0.
    scores_of_zero = -(np.nan_to_num(x.mean) * x.factor) @ model.projection
    yield "intercept", y.restore(model.y_loadings @ scores_of_zero)
    if len(x.mean) * len(y.mean) > MAX_COEFFICIENTS:
        log.info(
            "`coefficients` is left out: features × responses is over %s. "
            "Prediction does not need it.",
            f"{MAX_COEFFICIENTS:,}",
        )
        return
    yield "coefficients", model.raw_coefficients(len(model), x, y)
    yield "selectivity_ratio", diagnostics.selectivity_ratio(model, prepared.squares[: prepared.p])

"""The base of MCA and CCA, which pair patterns of X with patterns of Y and predict nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.components import Components
from latent_stream.linalg.paired_components import PairedComponents
from latent_stream.methods.base import Method, StoredVectors, Variables
from latent_stream.methods.pca import pattern_variables


def paired(model: Components) -> PairedComponents:
    """The same model, with the type that a paired method's components are known to have."""
    assert isinstance(model, PairedComponents)
    return model


@dataclass(frozen=True)
class Paired(Method):
    has_y_scores = needs_score_series = True

    def result_vectors(self) -> tuple[int, int]:
        return 12, 12

    def variables(self, model: Components, whole: Components, prepared: Prepared) -> Variables:
        model, freedom = paired(model), prepared.counts.n_samples - 1
        yield "y_loadings", model.y_loadings.T
        if self.has_own_weights:
            yield "y_weights", model.y_weights.T
        yield "y_score_variance", model.y_score_squares / freedom
        yield "score_covariance", model.cross_products / freedom
        yield "score_correlation", model.correlations
        yield "x_score_covariances", model.score_products / freedom
        yield from pattern_variables(model.x_shares.T / np.sqrt(freedom), prepared)
        yield from pattern_variables(model.y_shares.T / np.sqrt(freedom), prepared, "y_")

    def read(self, stored: StoredVectors, n_samples: int) -> PairedComponents:
        model, freedom = super().read(stored, n_samples), n_samples - 1
        unused = np.zeros((0, len(model)))
        shared: dict[str, Any] = vars(model) | {"y_shares": unused}
        return PairedComponents(
            **shared,
            y_weights=stored("y_weights") if self.has_own_weights else model.y_loadings,
            x_shares=unused,
            score_products=stored("x_score_covariances")[: len(model)] * freedom,
            y_score_squares=stored("y_score_variance") * freedom,
            cross_products=stored("score_covariance") * freedom,
        )

    def y_scores(self, model: Components, y: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """U = YC, with C the weights of Y. It is NaN for a sample with a gap in Y."""
        return y @ paired(model).y_weights

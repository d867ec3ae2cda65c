"""Principal component regression: Y regressed on the scores of a PCA, Q = YᵀT(TᵀT)⁻¹."""

from __future__ import annotations

from dataclasses import dataclass

from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.components import Components
from latent_stream.methods.base import Variables
from latent_stream.methods.pca import Pca
from latent_stream.methods.regression import regression_variables


@dataclass(frozen=True)
class Pcr(Pca):
    """`principal_components` regresses whatever Y it is given, so only the result differs."""

    predicts = True
    validated_by = "responses"
    needs_score_series = has_north_error = False

    def variables(self, model: Components, whole: Components, prepared: Prepared) -> Variables:
        return regression_variables(model, whole, prepared)

"""Rotated data in memory, which gives the training samples' scores, T² and Q without a pass."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np

from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg.components import Components
from latent_stream.linalg.held_out import distances
from latent_stream.linalg.limits import QMoments, t2_limit
from latent_stream.matrix.data_matrix import DataMatrix, Tile
from latent_stream.solvers.row_sample import DualRows


@dataclass(frozen=True)
class StandIn:
    """Every sample with its features rotated, and the same model on those columns."""

    matrix: DataMatrix
    prepared: Prepared
    components: Components
    rows: DualRows
    """The prepared rows that trained the model."""
    distances: np.ndarray
    """Their T² and Q (2, n)."""
    alarming: list[Tile] = field(default_factory=list)
    """The rows that `may_alarm`, as they were read. They show which features are the cause."""
    peaks: tuple[np.ndarray, np.ndarray] | None = None
    """The place and the value of each component's largest weight among the data's own features."""

    @classmethod
    def of(
        cls, matrix: DataMatrix, prepared: Prepared, components: Components, rows: DualRows
    ) -> StandIn:
        return cls(matrix, prepared, components, rows, distances(components, len(rows.x), rows.x))

    def beside(self, projected: Components, alarming: list[Tile]) -> StandIn:
        """A copy that notes the signs of the `projected` model, so that `like` can follow them."""
        places = np.abs(projected.weights).argmax(0)
        peaks = places, projected.weights[places, np.arange(len(places))]
        return replace(self, alarming=alarming, peaks=peaks)

    def like(self, model: Components) -> StandIn:
        """With the count and the signs that the projected model has been given since."""
        assert self.peaks is not None
        count, (places, values) = len(model), self.peaks
        signs = np.sign(model.weights[places[:count], np.arange(count)] * values[:count])
        own = self.components.first(count).flipped(signs)
        if count == len(self.components):
            return replace(self, components=own)
        return replace(self.of(self.matrix, self.prepared, own, self.rows), alarming=self.alarming)

    def may_alarm(self, confidence: float) -> np.ndarray:
        """The numbers of the rows that are above the lowest limits that the samples may get."""
        (t2, q), count = self.distances, len(self.components)
        least_t2 = t2_limit(count, len(t2), confidence, new_samples=False)
        least_q = min(QMoments.of(q).limit(confidence), np.quantile(q, confidence, method="lower"))
        return self.rows.numbers[(t2 > least_t2) | (q > least_q)]

"""The errors in Y of the refits that set the control limits, for a fit without `[validation]`."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from latent_stream.linalg.components import Components
from latent_stream.linalg.held_out import OnFold, Side
from latent_stream.linalg.scaling import ratio

_FEWEST_HELD_OUT = 200
"""Where only some folds are fitted, this many samples give a held-out error to within 5%."""


@dataclass
class HeldOutResponses:
    """Sums over the held-out samples, for each column of prepared Y."""

    squares: np.ndarray | float = 0.0
    weight: np.ndarray | float = 0.0
    n_wanted: int = 1
    """How many more samples must be held out before the sums are worth using."""

    def collector(self, y: Side, weights: np.ndarray) -> OnFold:
        """What `cross_validate` calls for each fold of these rows, whose `weights` average 1."""
        self.n_wanted = min(len(weights), _FEWEST_HELD_OUT)
        # The columns of so wide a Y are rotated, and only their total error has a meaning.
        is_wide = y.values.shape[1] >= len(weights)
        counted = weights[:, None] * (1 if is_wide else ~np.isnan(y.values))
        y = replace(y, values=np.nan_to_num(y.values)).narrowed()

        def add(model: Components, x: np.ndarray, held_out: np.ndarray, trains: np.ndarray) -> None:
            predicted = x[held_out] @ model.projection @ model.y_loadings.T
            residuals = y.prepared_by(weights * trains, weights)[held_out] - predicted
            squares = (counted[held_out] * residuals**2).sum(0)
            self.squares += squares.sum(keepdims=True) if is_wide else squares
            self.weight += counted[held_out].sum(0)
            self.n_wanted -= int(held_out.sum())

        return add

    def mean_squares(self, trained: np.ndarray) -> np.ndarray | None:
        """The held-out mean squared errors (m,), or None if too few samples were held out.

        Where only their total is known, it is shared out as the training errors `trained` are.
        """
        if self.n_wanted > 0:
            return None
        found = ratio(self.squares, self.weight)
        if len(found) != len(trained):
            found = found.sum() * ratio(trained, trained.sum())
        return np.maximum(found, trained)

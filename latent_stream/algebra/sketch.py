"""A few rows that stand in for a matrix too large to hold or to square.

For probes V, let U be an orthonormal basis of the scores AVᵀ. The rows B = UᵀA have A's
cross-products exactly along every probe. A model fitted to B is therefore A's model once its own
directions have been probed, and until then it says which directions to probe next. For PCA this
is block Krylov iteration; for PLS it is NIPALS, one matrix-vector pair per component.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latent_stream.algebra.products import MAX_AMPLIFICATION, Probed


@dataclass(frozen=True)
class Sketch:
    basis: np.ndarray
    """(k, d): probes whose scores are U."""
    rows: np.ndarray
    """B (k, d)."""

    @classmethod
    def empty(cls, width: int) -> Sketch:
        return cls(np.zeros((0, width)), np.zeros((0, width)))

    def __len__(self) -> int:
        return len(self.rows)

    def remainder(self, probes: np.ndarray) -> np.ndarray:
        """Probes whose scores are the part of the given ones' that U lacks."""
        for _ in range(2):  # twice is enough to be orthogonal in floating point
            known = (probes @ self.rows.T) @ self.basis
            probes = np.subtract(probes, known, out=known)
        return probes

    def extended(self, probes: np.ndarray, answer: Probed, floors: np.ndarray) -> Sketch:
        """With remainders whose scores have been computed. Scores under `floors` are noise."""
        lengths = np.sqrt(answer.squares.diagonal())
        real = np.flatnonzero(lengths > floors)
        if not real.size:
            return self
        unit = answer.squares[np.ix_(real, real)] / np.outer(lengths[real], lengths[real])
        values, vectors = np.linalg.eigh(unit)
        # Directions that are nearly dependent here come back, cleanly, in a later pass.
        clear = values * MAX_AMPLIFICATION > values[-1]
        mix = np.zeros((int(clear.sum()), len(probes)))
        mix[:, real] = (vectors[:, clear] / np.sqrt(values[clear])).T / lengths[real]
        return Sketch(_stacked(self.basis, mix, probes), _stacked(self.rows, mix, answer.images))

    def restricted(self, coordinates: np.ndarray) -> Sketch:
        """Only the part of U that the columns of `coordinates` (k, c) span."""
        mix = np.linalg.qr(coordinates)[0].T
        return Sketch(mix @ self.basis, mix @ self.rows)


def _stacked(old: np.ndarray, mix: np.ndarray, new: np.ndarray) -> np.ndarray:
    out = np.empty((len(old) + len(mix), old.shape[1]))
    out[: len(old)] = old
    np.matmul(mix, new, out=out[len(old) :])
    return out

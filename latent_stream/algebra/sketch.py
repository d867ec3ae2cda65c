"""A few rows that stand in for a matrix too large to hold or to square.

For probes V, let U be an orthonormal basis of the scores AVᵀ. The rows B = UᵀA have A's
cross-products exactly along every probe. A model fitted to B is therefore A's model once its own
directions have been probed, and until then it says which directions to probe next. For PCA this
is block Krylov iteration; for PLS it is NIPALS, one matrix-vector pair per component.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latent_stream.algebra.probing import Probed
from latent_stream.algebra.products import MAX_AMPLIFICATION
from latent_stream.algebra.thin import thin_product

_PANEL = 2**13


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
            known = thin_product(thin_product(probes, self.rows.T), self.basis)
            probes = np.subtract(probes, known, out=known)
        return probes

    def extended(self, probes: np.ndarray, answer: Probed, floors: np.ndarray) -> Sketch:
        """With remainders whose scores have been computed. Scores under `floors` are noise.

        The answer also shows how much of each score lies in U after all. That part is taken off,
        and a score that has little else is rounding: keeping it would count U twice.
        """
        lengths, overlap = np.sqrt(answer.squares.diagonal()), answer.images @ self.basis.T
        real = np.flatnonzero((lengths > floors) & (lengths > 10 * np.linalg.norm(overlap, axis=1)))
        if not real.size:
            return self
        squares = (answer.squares - overlap @ overlap.T)[np.ix_(real, real)]
        values, vectors = np.linalg.eigh(squares / np.outer(lengths[real], lengths[real]))
        vectors = vectors.T / lengths[real]
        noise = np.linalg.norm(vectors * floors[real], axis=1) ** 2
        inside = np.linalg.norm(vectors @ overlap[real], axis=1) ** 2
        # Directions that are nearly dependent here come back, cleanly, in a later pass.
        clear = values > np.maximum(np.maximum(noise, inside), values[-1] / MAX_AMPLIFICATION)
        mix = np.zeros((int(clear.sum()), len(probes)))
        mix[:, real] = vectors[clear] / np.sqrt(values[clear])[:, None]
        back = mix @ overlap
        return Sketch(
            _stacked(self.basis, back, mix, probes), _stacked(self.rows, back, mix, answer.images)
        )

    def restricted(self, coordinates: np.ndarray) -> Sketch:
        """Only the part of U that the columns of `coordinates` (k, c) span."""
        mix = np.linalg.qr(coordinates)[0].T
        return Sketch(mix @ self.basis, mix @ self.rows)


def _stacked(old: np.ndarray, back: np.ndarray, mix: np.ndarray, new: np.ndarray) -> np.ndarray:
    """`old`, and under it mix·new − back·old."""
    out = np.empty((len(old) + len(mix), old.shape[1]))
    out[: len(old)] = old
    added = np.matmul(mix, new, out=out[len(old) :])
    for start in range(0, old.shape[1], _PANEL):
        added[:, start : start + _PANEL] -= back @ old[:, start : start + _PANEL]
    return out

"""A few rows that stand in for a matrix A (n, d) that is too large to hold or to square.

Let U (n, k) be an orthonormal basis of the scores Av of all the test vectors v so far. The rows
B = UᵀA (k, d) then satisfy BᵀBv = AᵀAv for each of them. A model fitted to B is therefore the model
of A once its own directions have been among the test vectors. Until then, those directions are
the test vectors for the next pass.

For PCA this is block Krylov iteration (Musco and Musco, 2015, "Randomized block Krylov methods for
stronger and faster approximate singular value decomposition"). For PLS it is NIPALS, with one
product by A and one by Aᵀ for each component.

U has a row for each sample, so it is never stored. Vectors Z (k, d) with U = AZᵀ are kept instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import numpy as np

from latent_stream.linalg.scaling import column_squares, ratio
from latent_stream.linalg.scatter import MAX_AMPLIFICATION
from latent_stream.linalg.vector_products import VectorProducts

_MAX_OVERLAP = 0.1
"""The share of a remainder's scores that may lie in U. In exact arithmetic none does, so a larger
share shows that the scores are largely rounding. The value is a rule of thumb."""

_PANEL_COLUMNS = 2**13
"""Columns that are updated at once. At 200,000 columns that saves a third of the time."""


class KrylovBasis:
    """Z and B, with room for `capacity` rows each. Both change in place, to spare their copies."""

    def __init__(self, width: int, capacity: int) -> None:
        self._storage, self._count = np.empty((2, capacity, width)), 0
        self.sampled = np.zeros((0, 0))
        """(k, j): some rows of U, transposed, once `extend` is given their scores."""

    def __len__(self) -> int:
        return self._count

    @property
    def basis(self) -> np.ndarray:
        """Z (k, d): the combinations of test vectors whose scores are U."""
        return self._storage[0, : self._count]

    @property
    def rows(self) -> np.ndarray:
        """B = UᵀA (k, d)."""
        return self._storage[1, : self._count]

    def clear(self) -> None:
        self._count, self.sampled = 0, self.sampled[:0]

    def remainder(self, test_vectors: np.ndarray) -> np.ndarray:
        """V − VBᵀZ (b, d), whose scores are the part of the scores of V that is orthogonal to U.

        This is Gram-Schmidt on the scores, since UᵀAVᵀ = BVᵀ. A second round removes what rounding
        left in the first.
        """
        remainder = test_vectors.copy()
        for _ in range(2):
            overlap = remainder @ self.rows.T
            for own, basis in _panels(remainder, self.basis):
                own -= overlap @ basis
        return remainder

    def extend(
        self,
        test_vectors: np.ndarray,
        sums: VectorProducts,
        floors: np.ndarray,
        sampled: np.ndarray | None = None,
    ) -> np.ndarray:
        """Add remainders V (b, d) to the basis, given the sums of a pass over their scores T.

        With the overlap O = TᵀU, the scores outside U are T − UOᵀ. A matrix M makes those
        orthonormal, so Z gains the rows M(V − OZ), and B gains M(TᵀA − OB).

        `sampled` (b, j) are the scores of the rows that the basis follows, if it follows any.

        A score vector no longer than its entry in `floors` (b,) is rounding, and is left out.
        Returns the share (b,) of each score vector's length that is still outside U afterwards.
        """
        lengths, overlap = np.sqrt(sums.squares.diagonal()), sums.products @ self.basis.T
        is_new = _MAX_OVERLAP * lengths > np.linalg.norm(overlap, axis=1)
        used = np.flatnonzero((lengths > floors) & is_new)
        if not used.size:
            return np.ones(len(test_vectors))
        outside = sums.squares - overlap @ overlap.T
        of_used = _orthonormal_mix(
            outside[np.ix_(used, used)], lengths[used], floors[used], overlap[used]
        )
        mix = np.zeros((len(of_used), len(test_vectors)))
        mix[:, used] = of_used
        mixed_overlap, old = mix @ overlap, len(self)
        self._count += len(mix)
        for matrix, new in ((self.basis, test_vectors), (self.rows, sums.products)):
            for own, added in _panels(matrix, new):
                np.subtract(mix @ added, mixed_overlap @ own[:old], out=own[old:])
        if sampled is not None:
            self.sampled = np.vstack([self.sampled, mix @ sampled - mixed_overlap @ self.sampled])
        still_outside = outside.diagonal() - column_squares(mix @ outside)
        return ratio(np.sqrt(still_outside.clip(0)), lengths)

    def restrict(self, coordinates: np.ndarray) -> None:
        """Shrink U to the span of U·coordinates (k, c), which makes room for further passes."""
        mix = np.linalg.qr(coordinates)[0].T
        for (own,) in chain(_panels(self.basis), _panels(self.rows)):
            own[: len(mix)] = mix @ own
        if self.sampled.size:
            self.sampled = mix @ self.sampled
        self._count = len(mix)


def _panels(*matrices: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Views of a few columns of each matrix at a time, so that no product takes fresh memory."""
    for start in range(0, matrices[0].shape[1], _PANEL_COLUMNS):
        yield [matrix[:, start : start + _PANEL_COLUMNS] for matrix in matrices]


def _orthonormal_mix(
    gram: np.ndarray, lengths: np.ndarray, floors: np.ndarray, overlap: np.ndarray
) -> np.ndarray:
    """M (c, b) with M·gram·Mᵀ = I, for the Gram matrix (b, b) of the new scores outside U.

    Its rows are eigenvectors of the Gram matrix, scaled by the scores' `lengths`. An eigenvector is
    left out if its squared length, the eigenvalue, is below what the `floors` or the `overlap`
    with U add up to along it, or is too small beside the largest to be accurate. A direction that
    the model needs comes back in a later pass, as a remainder of its own.
    """
    values, vectors = np.linalg.eigh(gram / np.outer(lengths, lengths))
    vectors = vectors.T / lengths
    noise = np.linalg.norm(vectors * floors, axis=1) ** 2
    inside = np.linalg.norm(vectors @ overlap, axis=1) ** 2
    kept = values > np.maximum(np.maximum(noise, inside), values[-1] / MAX_AMPLIFICATION)
    return vectors[kept] / np.sqrt(values[kept])[:, None]

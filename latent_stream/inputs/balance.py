"""Sample weights under which all classes weigh alike, for `y.balance`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from latent_stream.inputs.folds import label_blocks
from latent_stream.inputs.weights import class_numbers
from latent_stream.io.arrays import Selection, Stored, selected_shape
from latent_stream.io.packing import Packing
from latent_stream.linalg.scaling import ratio
from latent_stream.matrix.data_matrix import WEIGHT, Block, DataMatrix
from latent_stream.matrix.field import Field, Indexer
from latent_stream.storage.state import digest

_ALIKE = 1e-6
"""Classes whose weights differ by less than this share count as alike. Sums in float32 pass."""


def class_totals(
    matrix: DataMatrix, counts: Callable[[Block], np.ndarray] | None = None
) -> np.ndarray:
    """The weight (m,) of each class, among the rows of a block for which `counts` is true."""
    totals = np.zeros(matrix.n_responses + 1)  # the first is for the samples without a class
    for block in label_blocks(matrix, []):
        weights = block.extras.get(WEIGHT, np.ones(len(block.rows)))
        weights = weights * counts(block) if counts else weights
        totals += np.bincount(class_numbers(matrix, block.rows) + 1, weights, len(totals))
    return totals[1:]


def balancing_factors(totals: np.ndarray) -> tuple[float, ...] | None:
    """What makes the classes' `totals` equal and keeps their sum. None if they are equal already.

    That is Σw/(m·wₖ) for class k, as in scikit-learn's `class_weight="balanced"`.
    """
    present = totals[totals > 0]
    if not present.size or np.ptp(present) <= _ALIKE * present.max():
        return None
    return tuple(np.where(totals > 0, ratio(present.mean(), totals), 1).tolist())


class _BalancedWeights(Stored):
    """The given weights times a factor for each class, as an array that takes no memory."""

    in_memory = True

    def __init__(self, matrix: DataMatrix, factors: tuple[float, ...]) -> None:
        self.matrix, self.factors = matrix, np.append(factors, 1)  # class −1 keeps its weight
        self.shape, self.dtype = tuple(matrix.samples.values()), np.dtype(float)
        self.edges = (None,) * len(self.shape)

    def read(self, selection: Selection) -> np.ndarray:
        sides = zip(self.matrix.samples, selection, strict=True)
        block = Block(self.matrix, {dim: side for dim, side in sides if isinstance(side, slice)})
        factors = self.factors[class_numbers(self.matrix, block.rows)]
        return (factors * block.extras.get(WEIGHT, 1)).reshape(selected_shape(selection))

    def fingerprint(self, axis: int = 0, stop: int | None = None) -> str | None:
        given = self.matrix.fingerprint()
        return given and digest(given, self.factors)


def balanced(matrix: DataMatrix) -> DataMatrix:
    """The matrix with weights that balance its classes. Given ones keep their ratios in a class."""
    given = {name: extra for name, extra in matrix.extras.items() if name == WEIGHT}
    labels = DataMatrix(matrix.samples, (), matrix.y, given)
    if (factors := balancing_factors(class_totals(labels))) is None:
        return matrix
    indexers: dict[str, Indexer] = {dim: range(size) for dim, size in matrix.samples.items()}
    array = _BalancedWeights(labels, factors)
    return matrix.with_extras(
        {WEIGHT: Field(WEIGHT, array, Packing(), indexers, matrix.samples, ())}
    )

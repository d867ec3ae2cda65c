"""X and Y in a few hundred columns each, on which a model can be refitted in milliseconds.

A side X (n, p) that is wider than that becomes XV, where V has orthonormal columns. The first of
them span (XᵀX)XᵀΩ for a random Ω, and so nearly the leading principal components: this is a
randomised range finder with one power iteration. The others add XᵀT and XᵀU for the model's scores
T and U, which span its weights and loadings. So the reduced rows have the model's own components.

Ω has a row for each sample. The reduced rows are therefore the same, but for a rotation, whether
they come from the features or from the gram solver's rotation of them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import linalg

from latent_stream.engine.reduction import Passes, together
from latent_stream.linalg.scaling import ratio
from latent_stream.significance.rows import Rows, Source, add_product, summed
from latent_stream.significance.sizes import Sizes

_RANDOM_ROWS = 4099
"""Ω repeats after this many samples. A prime falls in step with no cycle in the data."""
_NEW = 1e-5
"""A vector of the model adds a direction only if this share of it lies outside the others. Less
could be a solver's own error, and would make the subspace depend on the solver."""

Scores = Callable[[Rows], np.ndarray]
"""Gives the model's scores T of some rows, with U beside them if it has scores of Y."""


@dataclass(frozen=True)
class Subspace:
    bases: tuple[np.ndarray | None, ...]
    """V for each side, or None where the side is kept as it is."""
    n_leading: int
    """The first columns of a V, which were found without regard to the other side."""

    def reduced(self, rows: Rows) -> Rows:
        pairs = zip(rows.sides, self.bases, strict=True)
        return replace(rows, sides=tuple(x if v is None else x @ v for x, v in pairs))

    def leading(self, reduced: Rows) -> list[np.ndarray]:
        """Reduced X and Y without the model's own directions, which would bias a test."""
        pairs = zip(reduced.sides, self.bases, strict=True)
        return [x if v is None else x[:, : self.n_leading] for x, v in pairs]


def find_subspace(source: Source, scores: Scores, sizes: Sizes, n: int) -> Passes[Subspace]:
    """The subspace of n training rows, in two passes if any side must be reduced."""
    holds_all = n <= sizes.most_width
    n_leading = n if holds_all else sizes.leading

    def basis(side: int, width: int) -> Passes[np.ndarray | None]:
        if width <= sizes.most_width:
            return None
        random = np.random.default_rng(0).standard_normal((_RANDOM_ROWS, n_leading))
        zeros, add = partial(np.zeros, (n_leading, width)), partial(_add_start, side, random)
        found = _orthonormal((yield from summed(source, zeros, add)), n_leading)
        if holds_all and sizes.shape.n <= _RANDOM_ROWS:
            return found
        zeros = partial(np.zeros, (n_leading + len(sizes.columns) * sizes.count, width))
        add = partial(_add_power, side, found, scores)
        return _orthonormal((yield from summed(source, zeros, add)), n_leading)

    widths = [x.shape[1] for x in source.sides] if isinstance(source, Rows) else sizes.columns
    bases = yield from together([basis(side, width) for side, width in enumerate(widths)])
    return Subspace(tuple(bases), n_leading)


def _add_start(side: int, random: np.ndarray, total: np.ndarray, rows: Rows) -> None:
    """Add ΩᵀX."""
    add_product(total, random[rows.numbers % len(random)].T * rows.weights, rows.sides[side])


def _add_power(side: int, basis: np.ndarray, scores: Scores, total: np.ndarray, rows: Rows) -> None:
    """Add [XV T U]ᵀX."""
    x = rows.sides[side]
    add_product(total, np.hstack([x @ basis, scores(rows)]).T * rows.weights, x)


def _orthonormal(vectors: np.ndarray, n_leading: int) -> np.ndarray:
    """Orthonormal columns: `n_leading` that span as many first rows, and what the others add."""
    basis, upper = linalg.qr(vectors.T, overwrite_a=True, mode="economic", check_finite=False)
    if basis.shape[1] <= n_leading:
        return basis
    added = ratio(upper[n_leading:, n_leading:], np.linalg.norm(upper[:, n_leading:], axis=0))
    left, singular, _ = np.linalg.svd(added, full_matrices=False)
    width = n_leading + np.count_nonzero(singular > _NEW)
    basis[:, n_leading:width] = basis[:, n_leading:] @ left[:, singular > _NEW]
    return basis[:, :width]

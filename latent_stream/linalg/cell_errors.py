"""The errors with which PCA predicts hidden cells of a row from its other cells.

A row's own scores cannot validate a PCA, since its residual falls with every further component.
So the scores come from the cells o that stay visible, and predict the hidden cells h:

    t = (PₒᵀPₒ)⁻¹ Pₒᵀxₒ,   x̂ₕ = Pₕt.

The matrix of a model with fewer components is a leading block of PₒᵀPₒ = LLᵀ, so one Cholesky
factor serves every count. With z = L⁻¹Pₒᵀxₒ and U = PₕL⁻ᵀ, the first a components predict
x̂ₕ = Σₖ Uₖzₖ, summed over k ≤ a.

The scores are not shrunk. With a ridge of the noise's size, superfluous components do no harm, and
on few features with unequal noise the largest count wins.

In the shapes, n is the number of rows, p of features and A of components.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latent_stream.linalg.gaps import distinct_rows

_WORK_CELLS = 2**16
"""The size of the arrays that grow with the number of components: too small to plan memory for."""
_RIDGE = 1e-10
"""Added to the diagonal of PₒᵀPₒ, whose entries are at most 1. It is far above their rounding, and
gives the scores of least norm to a row with fewer visible cells than components."""


def hidden_squares(
    x: np.ndarray, visible: np.ndarray, hidden: np.ndarray, loadings: np.ndarray
) -> np.ndarray:
    """‖xₕ − x̂ₕ‖² (n, A + 1) of each row, for every count of components from 0.

    `x` (n, p) has no NaN. `visible` and `hidden` (n, p) mark cells, and `loadings` is P (p, A).
    With c = Uᵀxₕ and K = UᵀU, component k adds zₖ·(Kₖₖzₖ + 2·Σⱼ Kₖⱼzⱼ − 2cₖ), summed over j < k.
    """
    on_visible, targets = (x * visible) @ loadings, x * hidden
    on_hidden, steps = targets @ loadings, np.empty_like(on_visible)
    first, pattern = distinct_rows(np.hstack([visible, hidden]))
    batch = max(_WORK_CELLS // max(loadings.shape[1], 1) ** 2, 1)
    for start in range(0, len(first), batch):
        some = first[start : start + batch]
        inverse, lower = _factors(visible[some], hidden[some], loadings)
        rows = np.flatnonzero((pattern >= start) & (pattern < start + batch))
        for at in np.split(rows, range(batch, len(rows), batch)):
            own = pattern[at] - start
            z, c = (np.matvec(inverse[own], sums[at]) for sums in (on_visible, on_hidden))
            steps[at] = z * (np.matvec(lower[own], z) - 2 * c)
    return np.column_stack([np.vecdot(targets, targets), steps]).cumsum(1).clip(0)


def _factors(
    visible: np.ndarray, hidden: np.ndarray, loadings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each of k patterns, L⁻¹ and K's diagonal plus twice its lower triangle (k, A, A)."""
    normal = _products(visible, loadings) + _RIDGE * np.eye(loadings.shape[1])
    inverse = np.linalg.inv(np.linalg.cholesky(normal))
    squares = inverse @ _products(hidden, loadings) @ inverse.mT
    return inverse, np.tril(squares) + np.tril(squares, -1)


def _products(marked: np.ndarray, loadings: np.ndarray) -> np.ndarray:
    """PᵀP (k, A, A) over the features that each row of `marked` (k, p) marks."""
    k, (p, count) = len(marked), loadings.shape
    products, step = np.zeros((k, count, count)), max(_WORK_CELLS // max(k * count, 1), count, 1)
    for at in (slice(start, start + step) for start in range(0, p, step)):
        products += loadings[at].T @ (marked[:, at, None] * loadings[at])
    return products


@dataclass(frozen=True)
class CellErrors:
    """Sums over rows with the weights w, each with h hidden cells and the squared error e in them.

    Entry a of an array (A + 1,) belongs to the model with a components.
    """

    squares: np.ndarray
    """Σwe."""
    weight: float
    """Σwh."""
    second_moments: np.ndarray
    """Σ(we)², Σ(we)(wh) and Σ(wh)² (3, A + 1), for the standard error."""

    @classmethod
    def of(cls, squares: np.ndarray, cells: np.ndarray) -> CellErrors:
        """From we (n, A + 1) and wh (n,)."""
        ones = np.ones(squares.shape[1])
        moments = np.array([(squares**2).sum(0), cells @ squares, cells @ cells * ones])
        return cls(squares.sum(0), float(cells.sum()), moments)

    @classmethod
    def zeros(cls, count: int) -> CellErrors:
        return cls.of(np.zeros((0, count + 1)), np.zeros(0))

    def __add__(self, other: CellErrors) -> CellErrors:
        return CellErrors(**{k: own + getattr(other, k) for k, own in vars(self).items()})

    @property
    def mean_square(self) -> np.ndarray:
        """Σwe / Σwh."""
        return self.squares / self.weight

    def best_count(self, rule: str) -> int:
        """The number of components, at least 1, that `rule` picks.

        "min" picks the lowest mean square m. "one-sigma" picks the fewest components that come
        within one standard error of it. The cells of a row are not independent, so that error is
        taken over rows: √Σ(we − m·wh)² / Σwh.
        """
        best = int(self.mean_square.argmin())
        lowest = self.mean_square[best]
        variance = max(self.second_moments[:, best] @ [1, -2 * lowest, lowest**2], 0)
        margin = 0 if rule == "min" else np.sqrt(variance) / self.weight
        return max(int((self.mean_square <= lowest + margin).argmax()), 1)

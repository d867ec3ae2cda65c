"""Products of centred rows A (n, d) with a few test vectors V (b, d).

Where d is too large for AᵀA, a pass gathers V·AᵀA instead. Each tile of rows gives its scores
T = AVᵀ, and then adds TᵀA to the total.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from latent_stream.linalg.centring import CompleteRows
from latent_stream.linalg.small_products import tall_product, wide_product

_PANEL_COLUMNS = 2**13
"""Columns that are processed at once. A rule of thumb, for a panel that stays in the CPU's cache.
The products of a whole tile at once take 18% longer at 200,000 columns and 37% longer at a million,
and need a float64 copy of the tile, for which the memory plan has no room."""
KEPT_CELLS = 2**22
"""A tile of up to this many cells (32 MiB in float64) is centred once and kept for both products.
Centring it twice takes 10 to 15% longer. A larger tile leaves the cache anyway, so it is centred
twice, in the memory of one panel."""

Fill = Callable[[slice, np.ndarray, np.ndarray], object]
"""fill(columns, values, out) writes those columns of A into `out`, given their raw values."""


class PanelledTile:
    """A tile of A (height, d), which `fill` makes from the raw rows, one panel at a time."""

    def __init__(
        self,
        rows: CompleteRows,
        height: int,
        fill: Fill,
        *,
        panel_columns: int = _PANEL_COLUMNS,
        kept_cells: int = KEPT_CELLS,
    ) -> None:
        self._height, self._fill = height, fill
        self._is_kept = height * rows.width <= kept_cells
        buffer = np.empty(height * (rows.width if self._is_kept else panel_columns))
        self._panels = []
        for columns, values in rows.panels(panel_columns):
            start = height * columns.start if self._is_kept else 0
            panel = buffer[start : start + height * values.shape[1]].reshape(height, -1)
            self._panels.append((columns, values, panel))

    def scores(
        self,
        test_vectors: np.ndarray,
        fill: Fill | None = None,
        measure: Callable[[slice, np.ndarray], None] | None = None,
    ) -> np.ndarray:
        """Tᵀ = VAᵀ (b, height).

        A `fill` given here replaces the tile's own for this call. It must write the same values.
        `measure(columns, panel)` can gather statistics of each panel while that is in the cache.
        """
        scores = np.zeros((self._height, len(test_vectors)))
        for columns, values, panel in self._panels:
            (fill or self._fill)(columns, values, panel)
            if measure:
                measure(columns, panel)
            product = tall_product if len(panel) > panel.shape[1] else wide_product
            scores += product(panel, test_vectors[:, columns].T)
        return scores.T.copy()

    def add_products(self, total: VectorProducts, scores: np.ndarray) -> None:
        """Add TᵀA and TᵀT to `total`, given Tᵀ. The method `scores` must have run first."""
        total.squares += np.dot(scores, scores.T)
        for columns, values, panel in self._panels:
            if not self._is_kept:
                self._fill(columns, values, panel)
            total.products[:, columns] += wide_product(scores, panel)


@dataclass
class VectorProducts:
    """Sums over rows of A, for test vectors V and their scores T = AVᵀ."""

    products: np.ndarray
    """TᵀA = V·AᵀA (b, d)."""
    squares: np.ndarray
    """TᵀT (b, b)."""
    diagonal: np.ndarray
    """The diagonal of AᵀA (d,). Only the pass that finds the means fills it in."""

    @classmethod
    def zeros(cls, count: int, width: int) -> VectorProducts:
        return cls(np.zeros((count, width)), np.zeros((count, count)), np.zeros(width))

    def __getitem__(self, test_vectors: slice) -> VectorProducts:
        """The sums for some of the test vectors, as views."""
        return VectorProducts(
            self.products[test_vectors], self.squares[test_vectors, test_vectors], self.diagonal
        )

    def merge(self, other: VectorProducts) -> VectorProducts:
        """The sums over both sets of rows. To spare a copy, this overwrites `self.products`."""
        self.products += other.products
        return VectorProducts(
            self.products, self.squares + other.squares, self.diagonal + other.diagonal
        )

    def add_row(self, row: np.ndarray, test_vectors: np.ndarray) -> None:
        """Add one row of A (d,). The loop spares the (b, d) array of an outer product."""
        scores = test_vectors @ row
        for product, score in zip(self.products, scores, strict=True):
            product += score * row if score else 0
        self.squares += np.outer(scores, scores)
        self.diagonal += row**2

"""Means and centred cross-products of rows without gaps, gathered tile by tile.

Each tile is centred on its own mean, so no large sums are ever subtracted. Two groups of rows with
total weights w₁ and w₂, whose means differ by δ, then join as

    C = C₁ + C₂ + δδᵀ · w₁w₂/(w₁ + w₂).

This is the updating formula of Chan, Golub and LeVeque (1979), with weights in place of counts.
Its last term is the cross-product of one more row, δ·√(w₁w₂/(w₁ + w₂)). That correction row is
added like any other, so the same code serves a scatter matrix, a QR factor and vector products.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from latent_stream.linalg.centring import CompleteRows
from latent_stream.linalg.scaling import column_squares, ratio
from latent_stream.linalg.scatter import ScatterMatrix, TsqrFactor
from latent_stream.linalg.vector_products import PanelledTile, VectorProducts

Product = TypeVar("Product", ScatterMatrix, TsqrFactor, VectorProducts)


@dataclass
class Moments(Generic[Product]):
    """The first and second moments of the rows added so far."""

    product: Product
    """C = Σ wᵢ(xᵢ − mean)(xᵢ − mean)ᵀ, or what stands for it."""
    mean: np.ndarray
    """The weighted column means (d,)."""
    weight: float = 0.0
    """The sum of the rows' weights."""
    count: int = 0
    """The number of rows."""

    @property
    def deviation(self) -> np.ndarray:
        """The columns' standard deviations (d,), without a correction for degrees of freedom."""
        return np.sqrt(ratio(self.product.diagonal, self.weight))

    def add(self, rows: CompleteRows) -> None:
        """Add a tile to a scatter matrix or a QR factor, in float64."""
        assert not isinstance(self.product, VectorProducts)
        centred, mean = self._centred_tile(rows, np.float64)
        self.product.add(centred)
        self._update_mean(mean, rows.weight, len(rows))

    def add_single(self, rows: CompleteRows, *, audit: bool) -> None:
        """Add a tile of [X Y] to a scatter matrix in single precision (float32).

        With `audit`, the tile is multiplied in both precisions, to measure the error. An overflow
        leaves a product that is not finite, and the caller must then start again in float64.
        """
        assert isinstance(self.product, ScatterMatrix)
        with np.errstate(over="ignore", invalid="ignore"):
            centred, mean = self._centred_tile(rows, np.float64 if audit else np.float32)
            self.product.add_single(centred, rows.parts[-1].shape[1])
            self._update_mean(mean, rows.weight, len(rows))

    def add_vector_products(self, rows: CompleteRows, test_vectors: np.ndarray) -> None:
        """Add a tile's products with the test vectors (b, d), and its columns' sums of squares."""
        assert isinstance(self.product, VectorProducts)
        product, mean = self.product, np.empty_like(self.mean)

        def fill_and_measure(columns: slice, values: np.ndarray, out: np.ndarray) -> None:
            mean[columns] = self._centre_panel(rows, columns, values, out)
            product.diagonal[columns] += column_squares(out)

        def fill_again(columns: slice, values: np.ndarray, out: np.ndarray) -> None:
            self._centre_panel(rows, columns, values, out, mean[columns])

        tile = PanelledTile(rows, len(rows) + 1, fill_again)
        scores = tile.scores(test_vectors, fill_and_measure)
        if len(scores):
            tile.add_products(product, scores)
        self._update_mean(mean, rows.weight, len(rows))

    def merge(
        self, other: Moments[Product], test_vectors: np.ndarray | None = None
    ) -> Moments[Product]:
        """The moments of both groups. Vector products need `test_vectors`, and overwrite `self`."""
        merged = Moments(self.product.merge(other.product), self.mean, self.weight, self.count)
        correction = self._correction_scale(other.weight) * (other.mean - self.mean)
        if isinstance(merged.product, VectorProducts):
            assert test_vectors is not None
            merged.product.add_row(correction, test_vectors)
        else:
            merged.product.add(correction[None])
        merged._update_mean(other.mean, other.weight, other.count)
        return merged

    def _correction_scale(self, weight: float) -> float:
        """√(w₁w₂/(w₁ + w₂)), for joining a group whose total weight is `weight`."""
        return float(np.sqrt(self.weight * weight / (self.weight + weight))) if weight else 0.0

    def _centre_panel(
        self,
        rows: CompleteRows,
        columns: slice,
        values: np.ndarray,
        out: np.ndarray,
        mean: np.ndarray | None = None,
    ) -> np.ndarray:
        """Write a panel's centred, weighted rows and then the correction row into `out`.

        Returns the panel's mean, which is computed unless it is given.
        """
        mean = rows.centre(columns, values, out[:-1], mean)
        out[-1] = self._correction_scale(rows.weight) * (mean - self.mean[columns])
        if rows.blank is not None:
            out[-1, rows.blank[columns]] = 0
        return mean

    def _centred_tile(self, rows: CompleteRows, dtype: type) -> tuple[np.ndarray, np.ndarray]:
        """The centred, weighted rows with the correction row (n + 1, d), and their mean (d,)."""
        out: np.ndarray = np.empty((len(rows) + 1, len(self.mean)), dtype)
        means = [
            self._centre_panel(rows, columns, values, out[:, columns])
            for columns, values in rows.panels(out.shape[1])
        ]
        return out, np.concatenate(means)

    def _update_mean(self, mean: np.ndarray, weight: float, count: int) -> None:
        self.weight, self.count = self.weight + weight, self.count + count
        self.mean = self.mean + (mean - self.mean) * (weight / self.weight if weight else 0)

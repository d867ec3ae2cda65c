"""Means and centred cross-products of complete rows, tile by tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from latent_stream.algebra.products import Probed, Squares, Triangle, product_in_runs
from latent_stream.algebra.scaling import column_squares, subtract
from latent_stream.algebra.thin import thin_product

Product = TypeVar("Product", Squares, Triangle, Probed)
_PANEL_COLUMNS = 2**13 + 8
"""Rows a power of two apart would compete for the same places in the cache."""
KEPT_CELLS = 2**21


def centre(values: np.ndarray, shares: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write `values` less their column means into `out`, and return the means in float64.

    Taking off the first row beforehand makes a constant column exactly zero, and leaves only
    small numbers to be summed.
    """
    first = values[0].astype(np.promote_types(values.dtype, out.dtype))
    subtract(values, first, out)
    if out.dtype == np.float64:
        shift = np.matmul(shares, out)
    else:
        shift = product_in_runs(shares.astype(np.float32)[:, None], out)[0]
    out -= shift.astype(out.dtype, copy=False)
    return first + shift


@dataclass(frozen=True)
class Rows:
    """Complete rows, as matrices side by side. Columns marked `blank` are NaN and count as 0."""

    parts: Sequence[np.ndarray]
    weights: np.ndarray | None = None
    blank: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.parts[0])

    @property
    def weight(self) -> float:
        return len(self) if self.weights is None else float(self.weights.sum())

    def pieces(self, step: int) -> Iterator[tuple[slice, np.ndarray]]:
        start = 0
        for part in self.parts:
            for low in range(0, part.shape[1], step):
                piece = part[:, low : low + step]
                yield slice(start + low, start + low + piece.shape[1]), piece
            start += part.shape[1]


@dataclass
class Moments(Generic[Product]):
    """Chan's rule for joining two groups adds ddᵀ·wₐw_b/(wₐ+w_b), with d the difference of
    their means. That is the product of one more row, so every accumulator handles it alike."""

    product: Product
    mean: np.ndarray
    weight: float = 0.0
    count: int = 0
    knows_mean: bool = False
    """Whether `mean` is that of all the rows to come, which makes centring one subtraction."""

    def _link(self, weight: float) -> float:
        return float(np.sqrt(self.weight * weight / (self.weight + weight))) if weight else 0.0

    def _fill(
        self,
        rows: Rows,
        columns: slice,
        piece: np.ndarray,
        out: np.ndarray,
        mean: np.ndarray | None = None,
    ) -> np.ndarray:
        """Centred, weighted rows and the linking row into `out`. Returns the rows' `mean`."""
        if mean is None and self.knows_mean:
            mean = self.mean[columns].copy()
        if mean is None:
            weights = np.ones(len(rows)) if rows.weights is None else rows.weights
            mean = centre(piece, weights / rows.weight, out[:-1])
        else:
            subtract(piece, mean, out[:-1])
        if rows.weights is not None:
            out[:-1] *= np.sqrt(rows.weights).astype(out.dtype)[:, None]
        out[-1] = self._link(rows.weight) * (mean - self.mean[columns])
        if rows.blank is not None:
            np.copyto(out, 0, where=rows.blank[columns])
            mean[rows.blank[columns]] = 0
        return mean

    def _whole(self, rows: Rows, dtype: type) -> tuple[np.ndarray, np.ndarray]:
        out: np.ndarray = np.empty((len(rows) + 1, len(self.mean)), dtype)
        means = [self._fill(rows, at, piece, out[:, at]) for at, piece in rows.pieces(out.shape[1])]
        return out, np.concatenate(means)

    def _join(self, mean: np.ndarray, weight: float, count: int) -> None:
        self.weight, self.count = self.weight + weight, self.count + count
        self.mean = self.mean + (mean - self.mean) * (weight / self.weight if weight else 0)

    def add(self, rows: Rows) -> None:
        assert not isinstance(self.product, Probed)
        centred, mean = self._whole(rows, np.float64)
        self.product.add(centred)
        self._join(mean, rows.weight, len(rows))

    def add_single(self, rows: Rows, *, audit: bool) -> None:
        """With a float32 product. The last part of the rows is the responses."""
        assert isinstance(self.product, Squares)
        with np.errstate(over="ignore", invalid="ignore"):
            centred, mean = self._whole(rows, np.float64 if audit else np.float32)
            self.product.add_single(centred, rows.parts[-1].shape[1])
            self._join(mean, rows.weight, len(rows))

    def probe(self, rows: Rows, probes: np.ndarray, *, diagonal: bool) -> None:
        """The rows go through the cache in panels, once for T = AVᵀ and once for TᵀA.

        A tile that is too large to keep in float64 is converted both times.
        """
        assert isinstance(self.product, Probed)
        product, mean, height = self.product, np.empty_like(self.mean), len(rows) + 1
        is_kept = height * len(mean) <= KEPT_CELLS
        buffer = np.empty(height * (len(mean) if is_kept else _PANEL_COLUMNS))
        panels = [
            (
                at,
                piece,
                buffer[height * at.start * is_kept :][: height * piece.shape[1]].reshape(
                    height, -1
                ),
            )
            for at, piece in rows.pieces(_PANEL_COLUMNS)
        ]
        scores = np.zeros((height, len(probes)))
        for at, piece, panel in panels:
            mean[at] = self._fill(rows, at, piece, panel)
            scores += thin_product(panel, probes[:, at].T)
            if diagonal:
                product.diagonal[at] += column_squares(panel)
        scores = scores.T.copy()
        product.squares += np.dot(scores, scores.T)
        for at, piece, panel in panels:
            if not is_kept:
                self._fill(rows, at, piece, panel, mean[at])
            product.images[:, at] += thin_product(scores, panel)
        self._join(mean, rows.weight, len(rows))

    def merge(self, other: Moments[Product], probes: np.ndarray | None = None) -> Moments[Product]:
        merged = Moments(self.product.merge(other.product), self.mean, self.weight, self.count)
        link = self._link(other.weight) * (other.mean - self.mean)
        if isinstance(merged.product, Probed):
            assert probes is not None
            scores = probes @ link
            for image, score in zip(merged.product.images, scores, strict=True):
                image += score * link if score else 0
            merged.product.squares += np.outer(scores, scores)
            merged.product.diagonal += link**2
        else:
            merged.product.add(link[None])
        merged._join(other.mean, other.weight, other.count)
        return merged

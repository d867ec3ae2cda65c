"""Per-column statistics, and the centring and scaling that follow from them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

EPS = float(np.finfo(np.float64).eps)


def ratio(top: np.ndarray | float, bottom: np.ndarray | float) -> np.ndarray:
    """top / bottom, and 0 where bottom is 0."""
    out = np.zeros(np.broadcast_shapes(np.shape(top), np.shape(bottom)))
    return np.divide(top, bottom, out=out, where=np.not_equal(bottom, 0))


def subtract(values: np.ndarray, row: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write `values` (n, d) less `row` (d,) into `out`, and return that.

    Float32 values are widened to float64 first. NumPy's own subtraction of mixed types makes the
    vector products of a tile 9 to 15% slower.
    """
    if values.itemsize < out.itemsize:
        np.copyto(out, values)
        values = out
    return np.subtract(values, row, out=out)


def column_squares(values: np.ndarray) -> np.ndarray:
    """Each column's sum of squares, without a temporary copy of the matrix."""
    return np.einsum("ij,ij->j", values, values)


@dataclass(frozen=True)
class ColumnStats:
    """Statistics (d,) of each column's observed cells x, whose rows have the weights w."""

    count: np.ndarray
    weight: np.ndarray
    """Σw."""
    mean: np.ndarray
    """Σwx / Σw."""
    squares: np.ndarray
    """Σw(x − mean)²."""

    @classmethod
    def empty(cls, width: int) -> ColumnStats:
        return cls(np.zeros(width, np.int64), *np.zeros((3, width)))

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray) -> ColumnStats:
        """The statistics of `values` (n, d), with NaN in their gaps, and row `weights` (n,).

        Each column's first value is subtracted first, so a constant column has exactly no spread.
        """
        seen = ~np.isnan(values)
        first = np.nan_to_num(values[seen.argmax(0), np.arange(values.shape[1])]).astype(float)
        centred = np.where(seen, values - first, 0)
        weight = np.einsum("i,ij->j", weights, seen)
        shift = ratio(weights @ centred, weight)
        np.subtract(centred, shift, out=centred, where=seen)
        return cls(seen.sum(0), weight, first + shift, weights @ np.square(centred, out=centred))

    def merge(self, other: ColumnStats) -> ColumnStats:
        """The statistics of both groups of rows, after Chan, Golub and LeVeque (1979).

        S = S₁ + S₂ + δ²·w₁w₂/(w₁ + w₂), where δ is the difference of the means.
        """
        weight, step = self.weight + other.weight, other.mean - self.mean
        share = ratio(other.weight, weight)
        squares = self.squares + other.squares + step**2 * self.weight * share
        return ColumnStats(self.count + other.count, weight, self.mean + step * share, squares)

    def __getitem__(self, columns: slice | np.ndarray) -> ColumnStats:
        return ColumnStats(*(values[columns] for values in vars(self).values()))

    def beside(self, other: ColumnStats) -> ColumnStats:
        """These columns, followed by the other ones."""
        return ColumnStats(*map(np.append, vars(self).values(), vars(other).values()))

    def above(self, noise: np.ndarray | float) -> ColumnStats:
        """A copy in which a column with a standard deviation of at most `noise` is constant."""
        return replace(self, squares=np.where(self.variance <= noise**2, 0, self.squares))

    @property
    def variance(self) -> np.ndarray:
        """Σw(x − mean)²/Σw · n/(n − 1), which with equal weights is the sample variance."""
        return ratio(self.squares, self.weight) * ratio(self.count, self.count - 1)

    @property
    def varies(self) -> np.ndarray:
        """Whether each column's standard deviation is more than the rounding of its mean.

        Four units of float64 rounding are a rule of thumb for the error of a computed mean.
        """
        return self.variance > (4 * EPS * self.mean) ** 2


def scale_power(mode: str) -> float:
    """The power of its own standard deviation by which a `scale` setting divides each column."""
    return {"std": 1.0, "pareto": 0.5}.get(mode, 0.0)


@dataclass(frozen=True)
class Scaling:
    """The centring and scaling of each column: prepared = (value − mean) / scale · area."""

    mean: np.ndarray
    """NaN for a masked column, which is one without any value."""
    scale: np.ndarray
    area: np.ndarray
    """The factor that weights each column, such as √cos(latitude) for the cells of a grid."""

    @classmethod
    def of(
        cls,
        stats: ColumnStats,
        mode: str,
        area: np.ndarray | None = None,
        blocks: Sequence[slice] = (slice(None),),
    ) -> Scaling:
        """The scaling that `mode` asks for. A constant column keeps the scale 1.

        "std" divides each column by its standard deviation, and "pareto" by the root of that.
        "block" divides each of the `blocks` of columns by the root of its total variance. Any other
        mode only centres.
        """
        variance = np.where(stats.varies, stats.variance, 0)
        scale = np.sqrt(variance) ** scale_power(mode)
        for block in blocks if mode == "block" else ():
            scale[block] = np.sqrt(variance[block].sum())
        mean = np.where(stats.count > 0, stats.mean, np.nan)
        return cls(
            mean, np.where(scale > 0, scale, 1), np.ones_like(mean) if area is None else area
        )

    @cached_property
    def masked(self) -> np.ndarray:
        return np.isnan(self.mean)

    @cached_property
    def factor(self) -> np.ndarray:
        """area / scale, and 0 for a masked column."""
        return np.where(self.masked, 0, self.area / self.scale)

    @property
    def unit(self) -> np.ndarray:
        """scale / area: what one unit of the prepared values is in the column's own."""
        return self.scale / self.area

    @cached_property
    def _needs_factor(self) -> bool:
        """Whether any factor is not 1. Multiplying by ones would add 6% to a scoring pass."""
        return bool((self.factor[~self.masked] != 1).any())

    def prepare(self, values: np.ndarray) -> np.ndarray:
        """Prepared rows in a new float64 array, with 0 in masked columns and NaN in other gaps."""
        prepared = subtract(values, self.mean, np.empty(values.shape))
        if self.masked.any():
            np.copyto(prepared, 0, where=self.masked)
        if self._needs_factor:
            prepared *= self.factor
        return prepared

    def restore(self, prepared: np.ndarray) -> np.ndarray:
        """The inverse of `prepare`."""
        return prepared * self.unit + self.mean


def area_mean(values: np.ndarray, scaling: Scaling) -> np.ndarray:
    """The mean (n,) of each row's observed cells, by the areas of the columns that are not masked.

    An area is the square of its weight. The mean is NaN for a row without any value.
    """
    areas, gaps = scaling.area**2 * ~scaling.masked, np.isnan(values)
    total = ~gaps @ areas
    return np.where(total > 0, ratio(np.where(gaps, 0, values) @ areas, total), np.nan)

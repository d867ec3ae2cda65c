"""Each of m columns y regressed on each of A scores t alone, over the samples where y is known."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latent_stream.linalg.scaling import ColumnStats, column_squares, ratio

LAGS = (1, 3)
"""Y's autocorrelation is measured at these lags. With the first alone, a slow signal under white
noise passed a 5% test in a quarter of simulated cases. Later lags did no better than 3."""
_LEAST_FREEDOM = 1.0
"""Even a pure trend is left this many degrees of freedom."""
_FADING_GRID = np.tanh(np.linspace(-5, 5, 2001))
"""The values of φ between which the inflation is interpolated, to a few parts in 10⁵."""


@dataclass
class RegressionSums:
    """Sums over the observed cells of each column, whose rows have the weights w.

    Σwt and Σwt² differ between columns only through their gaps. Rows that lack just the columns
    `masked`, as a sea field lacks the land, are therefore summed once for all columns.
    """

    y: ColumnStats
    weight_squares: np.ndarray
    """(m,): Σw²."""
    products: np.ndarray
    """(A, m): Σwty."""
    of_scores: np.ndarray
    """(2A, m): Σwt and Σwt², without the rows in `shared`."""
    changes: np.ndarray
    """(2, lags, m): the number of pairs of samples at each lag, and their squared changes."""
    masked: np.ndarray | None = None
    shared: np.ndarray | float = 0.0
    """(2A,): Σwt and Σwt² of the rows that have every column but the `masked` ones."""

    @classmethod
    def zeros(cls, count: int, m: int) -> RegressionSums:
        sums = (np.zeros(shape) for shape in (m, (count, m), (2 * count, m), (2, len(LAGS), m)))
        return cls(ColumnStats.empty(m), *sums)

    def add(self, y: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> None:
        """Add rows y (k, m), with NaN in their gaps, and their scores (k, A) and weights (k,)."""
        gaps, weighted = np.isnan(y), scores.T * weights
        self.masked = gaps[0] if self.masked is None else self.masked
        powers, values = np.vstack([weighted, weighted * scores.T]), y.astype(np.float64)
        np.copyto(values, 0, where=gaps)
        self.products += weighted @ values
        if (gaps == self.masked).all():
            self.shared = self.shared + powers.sum(1)
            self.weight_squares += weights @ weights * ~self.masked
            stats = _complete_stats(values, weights, ~self.masked)
        else:
            observed = (~gaps).astype(np.float64)
            self.of_scores += powers @ observed
            self.weight_squares += weights**2 @ observed
            stats = ColumnStats.of(y, weights)
        self.y = self.y.merge(stats)

    def add_changes(self, lag: int, changes: np.ndarray) -> None:
        """Add changes (k, m) of y over one of the `LAGS`. They are overwritten."""
        squares, gaps = column_squares(changes), np.isnan(changes)
        n_pairs = len(gaps) * np.isfinite(squares)
        if np.count_nonzero(gaps) + n_pairs.sum() < gaps.size:  # a column has both values and gaps
            np.copyto(changes, 0, where=gaps)
            n_pairs, squares = len(gaps) - gaps.sum(0), column_squares(changes)
        self.changes[0, LAGS.index(lag)] += n_pairs
        self.changes[1, LAGS.index(lag)] += np.fmax(squares, 0)

    def merge(self, other: RegressionSums) -> RegressionSums:
        """Add the sums of other rows to these."""
        self.y = self.y.merge(other.y)
        self.weight_squares += other.weight_squares
        self.products += other.products
        self.of_scores += other.score_sums()
        self.changes += other.changes
        return self

    def score_sums(self) -> np.ndarray:
        """(2A, m): Σwt and Σwt² over all rows."""
        return self.of_scores + (0 if self.masked is None else np.outer(self.shared, ~self.masked))

    @property
    def n_observed(self) -> np.ndarray:
        """(m,): the samples of each column, as (Σw)²/Σw² counts them (Kish)."""
        return ratio(self.y.weight**2, self.weight_squares)

    @property
    def autocorrelations(self) -> np.ndarray:
        """(lags, m): those at the `LAGS`, as 1 − (mean squared change)/(2·variance)."""
        n_pairs, squares = self.changes
        return ratio(2 * n_pairs * self.y.variance - squares, 2 * n_pairs * self.y.variance).clip(
            -1
        )

    def regressions(self) -> tuple[np.ndarray, np.ndarray]:
        """The slopes and the correlations (A, m). They are 0 for a constant column, and NaN for one
        with fewer than three values."""
        sums, squares = np.split(self.score_sums(), 2)
        squares = (squares - ratio(sums**2, self.y.weight)).clip(0)
        products = (self.products - sums * self.y.mean) * np.where(
            self.y.count < 3, np.nan, self.y.varies
        )
        slopes, correlations = (
            ratio(1, size) * products for size in (squares, np.sqrt(squares * self.y.squares))
        )
        return slopes, correlations.clip(-1, 1)


def _complete_stats(values: np.ndarray, weights: np.ndarray, known: np.ndarray) -> ColumnStats:
    """`ColumnStats.of` for rows without gaps in the `known` columns. `values` is overwritten."""
    first, total = values[0].copy(), weights.sum()
    values -= first
    shift = weights @ values / total
    squares = (weights @ np.square(values, out=values) - total * shift**2).clip(0)
    return ColumnStats(len(values) * known, total * known, first + shift, squares)


def p_values(
    correlations: np.ndarray, n: np.ndarray, of_scores: np.ndarray, of_y: np.ndarray
) -> np.ndarray:
    """Two-sided p-values (A, m) of correlations r between autocorrelated series of n (m,) samples.

    The scores have the autocorrelations ρ (lags, A), and `of_y` (2, m) are Y's at the `LAGS`. Each
    column of Y is taken for red noise plus white noise, whose autocorrelation at lag l is r₁·φˡ⁻¹.
    The lag 3 gives φ, which is at least r₁. By Bartlett's formula the pair counts as
    n′ = n/(1 + 2·Σρₗ·r₁·φˡ⁻¹) samples, and r·√((n′ − 2)/(1 − r²)) follows Student's t.
    """
    from scipy.special import betainc

    first, later = of_y
    fading = ratio(later, first).clip(0, 1) ** (1 / (LAGS[1] - 1))
    fading = np.where(first > 0, np.maximum(fading, first), first)
    out = np.empty_like(correlations)
    for a, r in enumerate(correlations):
        on_grid = np.polynomial.polynomial.polyval(_FADING_GRID, np.append(of_scores[1:, a], 0))
        inflation = (1 + 2 * first * np.interp(fading, _FADING_GRID, on_grid)).clip(1)
        freedom = (n / inflation - 2).clip(_LEAST_FREEDOM)
        out[a] = betainc(freedom / 2, 0.5, (1 - r) * (1 + r))
    return out

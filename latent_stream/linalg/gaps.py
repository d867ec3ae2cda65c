"""The regressions of NIPALS on data with gaps, each over the observed cells alone.

For the residuals E = X − TPᵀ of the components so far, a direction w and a score vector t, they are

    rows:     tᵢ = Σⱼ eᵢⱼwⱼ / Σⱼ wⱼ²,  over the columns j that row i has;
    columns:  pⱼ = Σᵢ eᵢⱼtᵢ / Σᵢ tᵢ²,  over the rows i that column j has.

Nelson, Taylor and MacGregor (1996), "Missing data methods in PCA and PLS", discuss such scores.
E is never formed: each sum is taken over X, and the same sum over TPᵀ is subtracted. The data
therefore stays unchanged, and can be read again for each step.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latent_stream.linalg.scaling import ratio

_CELLS = 2**16
"""The fills that are formed at a time: few enough to take no memory worth planning for."""


def distinct_rows(gaps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first row with each distinct pattern of `gaps` (n, p), and each row's pattern (n,)."""
    # The padding serves a matrix without columns.
    return distinct_bits(np.packbits(np.pad(gaps, ((0, 0), (0, 1))), axis=1))


def distinct_bits(bits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`distinct_rows` of a mask that `np.packbits` has packed along each row."""
    keys = np.ascontiguousarray(bits).view(f"V{bits.shape[1]}")[:, 0]  # a string of bytes per row
    _, first, pattern = np.unique(keys, return_index=True, return_inverse=True)
    return first, pattern


class Observed:
    """A matrix X (n, p) with NaN in its gaps.

    `filled` is X with zeros in the gaps. Rows with the same gaps share their sums over TPᵀ, so
    `seen` (patterns, p) has a row of ones and zeros for each distinct pattern of gaps, and
    `pattern` (n,) says which one each row has. With ten patterns that makes a fit over three times
    faster, and where every row has its own it costs up to 10%.
    """

    def __init__(self, values: np.ndarray) -> None:
        gaps = np.isnan(values)
        self.filled = np.where(gaps, 0, values)
        first, self.pattern = distinct_rows(gaps)
        self.seen = (~gaps[first]).astype(np.float64)

    def _row_sums(self, terms: np.ndarray) -> np.ndarray:
        """For each row, the sums of `terms` (p, c) over its observed columns."""
        return (self.seen @ terms).take(self.pattern, axis=0)

    def _column_sums(self, terms: np.ndarray) -> np.ndarray:
        """For each column, the sums of `terms` (n, c) over its observed rows."""
        by_pattern = [np.bincount(self.pattern, column, len(self.seen)) for column in terms.T]
        return (np.array(by_pattern) @ self.seen).T

    def regress_rows(
        self, on: np.ndarray, scores: np.ndarray, loadings: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Regress each row of E on w = `on` (p,), given T (n, a) and P (p, a).

        Returns the coefficients t (n,) and their denominators Σⱼ wⱼ² (n,).
        """
        sums = self._row_sums(np.column_stack([loadings, on]) * on[:, None])
        cross = np.dot(self.filled, on) - np.vecdot(sums[:, :-1], scores)
        return ratio(cross, sums[:, -1]), sums[:, -1]

    def regress_columns(
        self, on: np.ndarray, scores: np.ndarray, loadings: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The sums for regressing each column of E on t = `on` (n,), given T (n, a) and P (p, a).

        Returns the numerators Σᵢ eᵢⱼtᵢ (p,), and tᵀ[T t] over each column's observed rows
        (p, a + 1), whose last column is the denominators. They are not divided here, so that the
        sums of several tiles can be added up first.
        """
        sums = self._column_sums(np.column_stack([scores, on]) * on[:, None])
        return np.dot(on, self.filled) - np.vecdot(sums[:, :-1], loadings), sums

    def scores(
        self, weights: np.ndarray, loadings: np.ndarray, known: np.ndarray | None = None
    ) -> np.ndarray:
        """T (n, A) for W and P (p, A), one component at a time, after the columns `known`."""
        scores = np.zeros((len(self.filled), 0)) if known is None else known
        for a in range(scores.shape[1], weights.shape[1]):
            latest = self.regress_rows(weights[:, a], scores, loadings[:, :a])[0]
            scores = np.column_stack([scores, latest])
        return scores

    def extremes(self, scores: np.ndarray, loadings: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """How large the fills TPᵀ are beside the data, given the `columns` (p,) that have gaps.

        Over the rows with gaps, it returns the largest |fill|, the largest observed |x| in those
        columns, and the largest length of a row. Solvers rotate complete rows and columns, which
        changes none of the three.
        """
        found, rows = np.zeros(3), np.flatnonzero(~self.seen.all(1)[self.pattern])
        loadings, step = loadings[columns], max(_CELLS // len(columns), 1)
        for at in (rows[start : start + step] for start in range(0, len(rows), step)):
            values, gaps = self.filled[at], self.seen[self.pattern[at]][:, columns] == 0
            fills = (scores[at] @ loadings.T)[gaps]
            parts = fills, values[:, columns], np.linalg.norm(values, axis=1)
            found = np.maximum(found, [np.abs(part).max(initial=0) for part in parts])
        return found


@dataclass(frozen=True)
class NipalsStep:
    """A request for one sweep over the rows, after a components have been found.

    The rows of X's residuals, or of Y's, are regressed on `direction` to give a score vector t.
    Every column of both residuals is then regressed on t.
    """

    weights: np.ndarray
    """W (p, a)."""
    loadings: np.ndarray
    """P (p, a)."""
    y_loadings: np.ndarray
    """Q (m, a)."""
    direction: np.ndarray
    """A weight vector (p,), or with `from_y` a vector of Y loadings (m,)."""
    from_y: bool = False
    measures_fills: bool = False
    """Whether the sweep also finds `Observed.extremes` for the finished components."""

    def with_component(self, weight: np.ndarray, loading: np.ndarray, q: np.ndarray) -> NipalsStep:
        """The step with one more finished component."""
        return NipalsStep(
            np.column_stack([self.weights, weight]),
            np.column_stack([self.loadings, loading]),
            np.column_stack([self.y_loadings, q]),
            weight,
        )


@dataclass(frozen=True)
class RegressionSums:
    """The result of a `NipalsStep` with the score vector t, for the residuals E of X and F of Y.

    Every sum is over observed cells, and the sums of different rows add up.
    """

    x_cross: np.ndarray
    """Eᵀt (p,)."""
    x_squares: np.ndarray
    """tᵀt over the rows that each feature has (p,)."""
    y_cross: np.ndarray
    """Fᵀt (m,)."""
    y_squares: np.ndarray
    """tᵀ[T t] over the rows that each response has (m, a + 1)."""
    squares: float
    """tᵀt."""
    explained: float
    """The sum of squares that the regression of the rows on the direction explains."""
    extremes: np.ndarray
    """`Observed.extremes` of X, or zeros if the step did not ask. These combine by maximum."""

    def __add__(self, other: RegressionSums) -> RegressionSums:
        sums = {name: mine + getattr(other, name) for name, mine in vars(self).items()}
        return RegressionSums(**sums | {"extremes": np.maximum(self.extremes, other.extremes)})


class RowsWithGaps:
    """Prepared X (n, p) and Y (n, m) in memory, with NaN in their gaps.

    The scores of finished components are kept, so the steps must all belong to one fit. Where
    these are only some of the rows, `gappy` (p,) marks the columns of X with a gap in any row.
    """

    def __init__(self, x: np.ndarray, y: np.ndarray, gappy: np.ndarray | None = None) -> None:
        self.x, self.y, self.scores = Observed(x), Observed(y), np.zeros((len(x), 0))
        self.gappy = ~self.x.seen.all(0) if gappy is None else gappy

    def regress(self, step: NipalsStep) -> RegressionSums:
        scores = self.scores = self.x.scores(step.weights, step.loadings, self.scores)
        side, loadings = (self.y, step.y_loadings) if step.from_y else (self.x, step.loadings)
        vector, denominators = side.regress_rows(step.direction, scores, loadings)
        x_cross, x_sums = self.x.regress_columns(vector, scores, step.loadings)
        y_cross, y_sums = self.y.regress_columns(vector, scores, step.y_loadings)
        extremes = np.zeros(3)
        if step.measures_fills:
            extremes = self.x.extremes(scores, step.loadings, self.gappy)
        squares, explained = vector @ vector, vector**2 @ denominators
        return RegressionSums(x_cross, x_sums[:, -1], y_cross, y_sums, squares, explained, extremes)

"""T² and Q of training samples under models that were fitted without them.

A model fits its own samples better than it will fit new ones, so their Q is too small, and their
T² can be off either way. Limits are therefore set from held-out values. Both ways of getting those
work in memory: `cross_validate` where all rows are held, and `CompressedRows.without` where only a
sample is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import scipy

from latent_stream.linalg.autocorrelation import last_correlated_lag
from latent_stream.linalg.components import Components
from latent_stream.linalg.missing_features import MissingFeatures
from latent_stream.linalg.projector import project
from latent_stream.linalg.scaling import column_squares, ratio
from latent_stream.linalg.scatter import ScatterMatrix

Refit = Callable[[np.ndarray, np.ndarray], Components]
"""Fits the model again to rows of X and of Y, which are centred and have no gaps."""
OnFold = Callable[[Components, np.ndarray, np.ndarray, np.ndarray], None]
"""Is given a fold's model, all rows as it prepares them, and which are held out and which train."""

# The constants below were chosen in trials on the data sets of benchmarks/false_alarms.py.
N_FOLDS = 20
"""The folds for independent samples. With 10, a fold's model is noticeably worse than the whole."""
_N_BLOCK_FOLDS = 10
"""The folds for autocorrelated samples, which need longer blocks."""
_BLOCK_LAGS = 20
"""A block is at least this many times the last correlated lag, if the record is long enough."""
_FILL_ROUNDS = 4
"""With gaps, a fold is fitted this many times, each time as the last fit filled them."""
ENOUGH_HELD_OUT = 1000
"""No further fold is fitted once this many independent samples have been held out."""


@dataclass(frozen=True)
class Side:
    """Prepared X or Y (n, p) in memory, and what a fold must learn again of it."""

    values: np.ndarray
    """NaN in the gaps. The columns may be any rotation of the features if `scale_power` is 0."""
    baselines: tuple[np.ndarray, ...] = ()
    """The regressors (n, k) of each climatology or trend that was subtracted."""
    scale_power: float = 0
    """The power of its standard deviation by which each column was divided."""
    base_periods: tuple[np.ndarray | bool, ...] = ()
    """For the first of the `baselines`, which rows (n,) each learns from. The rest use all."""

    def narrowed(self) -> Side:
        """The same rows rotated onto n columns, if they have far more that no fold rescales."""
        n, p = self.values.shape
        if p <= 2 * n or self.scale_power:
            return self
        return replace(self, values=np.asarray(np.linalg.qr(self.values.T, mode="r")).T)

    def prepared_by(self, weights: np.ndarray, whole: np.ndarray) -> np.ndarray:
        """All rows, with the baselines, means and scales learned from rows with these `weights`.

        `whole` are the weights of the model of all samples.
        """
        base_periods = iter(self.base_periods)
        values = self.values
        for terms in (*self.baselines, np.ones((len(values), 1))):
            sizes = np.abs(terms).max(0)
            terms = ratio(terms, sizes)
            weighted = terms.T * (weights * next(base_periods, True))
            solver = np.linalg.pinv(weighted @ terms, 1e-12, hermitian=True)
            baseline = terms @ (solver @ (weighted @ values))
            values = np.subtract(values, baseline, out=baseline)
        if self.scale_power:
            before, after = _variance(self.values, whole), _variance(values, weights)
            # A feature that is constant, but for rounding, in these rows keeps its scale.
            values *= np.where(after > 1e-16 * before, ratio(before, after), 1) ** (
                self.scale_power / 2
            )
        return values


def _variance(centred: np.ndarray, weights: np.ndarray) -> np.ndarray:
    n = np.count_nonzero(weights)
    return np.einsum("i,ij,ij->j", weights, centred, centred) * (n / (n - 1) / weights.sum())


def distances(
    model: Components, n: int, rows: np.ndarray, filled: np.ndarray | None = None
) -> np.ndarray:
    """T² and Q (2, k) of prepared `rows` (k, p) under a model of n samples, as `project` has it."""
    projected = project(rows, model, filled=filled)
    scores, residuals = projected.scores, projected.residuals(model)
    t2 = np.vecdot(scores, model.whitened(scores)) * (n - 1)
    return np.array([t2, np.vecdot(residuals, residuals)])


def cross_validate(
    x: Side,
    y: Side,
    weights: np.ndarray,
    order: SampleOrder,
    refit: Refit,
    most_fits: int,
    on_fold: OnFold | None = None,
    whole: Components | None = None,
) -> np.ndarray:
    """T² and Q (2, n) of each row as a new sample. `weights` (n,) average 1.

    `whole` is the model of all these rows, if that is known.

    At most `most_fits` folds are fitted. The rows of the other folds keep their training values,
    times the ratio of held-out to training values in the folds that were fitted.
    """
    n, gaps = len(weights), np.isnan(x.values)
    has_gaps = bool(gaps.any())
    x = replace(x, values=np.nan_to_num(x.values)) if has_gaps else x.narrowed()
    y = replace(y, values=np.nan_to_num(y.values)).narrowed()

    def fitted(trains: np.ndarray) -> tuple[Components, np.ndarray]:
        """The model of some rows, and all rows as it prepares them and fills their gaps."""
        own = weights * trains * (trains.sum() / weights[trains].sum())
        rows, roots = x.prepared_by(own, weights), np.sqrt(own[trains])[:, None]
        of_y = y.prepared_by(own, weights)[trains] * roots
        for _ in range(_FILL_ROUNDS if has_gaps else 1):
            training = rows[trains]
            model = refit(np.multiply(training, roots, out=training), of_y)
            del training
            if has_gaps and len(model):
                variance = column_squares(project(rows, model).residuals(model)) / n
                regression = MissingFeatures.of(model, int(trains.sum()), variance)
                rows = regression.fill(np.where(gaps, np.nan, rows))
        return model, rows

    filled = gaps if has_gaps else None
    is_known = whole is not None and len(whole.weights) == x.values.shape[1]
    model, rows = (whole, x.values) if whole and is_known else fitted(np.ones(n, bool))
    trained, held = distances(model, n, rows, filled), np.full((2, n), np.nan)
    lag, excess = order.correlated_lags(model, rows), []
    for held_out, trains in order.folds(lag, most_fits):
        del rows
        model, rows = fitted(trains)
        if len(model):
            values = distances(model, int(trains.sum()), rows, filled)
            held[:, held_out] = values[:, held_out]
            excess.append(values[1].mean() - trained[1].mean())
            if on_fold:
                on_fold(model, rows, held_out, trains)
    done = ~np.isnan(held[0])
    held[:, ~done] = trained[:, ~done] * inflation(held[:, done], trained[:, done])
    if excess:
        # A fold's model has fewer samples than the whole one. Its excess Q over all rows measures
        # what that costs, which is the correction of K-fold cross-validation by Burman (1989). It
        # fades out as the margins grow to the length of a block: so short a record shows too
        # little of its own tail, and the correction would leave the limit too low.
        share = max(1 - lag * _N_BLOCK_FOLDS / (order.groups.max() + 1), 0)
        held[1] *= np.clip(1 - share * ratio(np.mean(excess), held[1].mean()), 0.5, 1)
    return held


def inflation(held_out: np.ndarray, trained: np.ndarray) -> np.ndarray:
    """(2, 1): how many times larger T² and Q are for the same rows when they are held out."""
    totals = trained.sum(1, keepdims=True)
    return np.where(totals > 0, ratio(held_out.sum(1, keepdims=True), totals), 1)


@dataclass(frozen=True)
class SampleOrder:
    """What is known of how n samples depend on one another."""

    groups: np.ndarray
    """(n,): replicates share a number. The numbers count from 0, as the groups first appear."""
    is_time_series: bool
    classes: np.ndarray
    """The class of each group, counted from 0. It is 0 for all if there are no classes."""

    @classmethod
    def of(
        cls, groups: np.ndarray, *, is_time_series: bool, classes: np.ndarray | None = None
    ) -> SampleOrder:
        """With fewer than four groups there is nothing to hold out, and each row counts alone."""
        groups = np.unique(groups, return_inverse=True)[1]
        groups = groups if groups.max() >= 3 else np.arange(len(groups))
        first = np.unique(groups, return_index=True)[1]
        classes = np.zeros(len(first), int) if classes is None else classes[first]
        return cls(groups, is_time_series, classes)

    def correlated_lags(self, model: Components, rows: np.ndarray) -> int:
        """The largest lag at which the scores or the residuals of the groups are correlated.

        It is 0 unless one of the two passes 2/√n at lag 1. Samples without dates need 4.5/√n in the
        scores or 3/√n in the residuals: a table is often sorted, which says little of new samples.
        """
        rows = rows[np.unique(self.groups, return_index=True)[1]]
        # Neighbours that are alike only in their class are independent.
        for own in np.unique(self.classes) if self.classes.any() else ():
            rows[self.classes == own] -= rows[self.classes == own].mean(0)
        projected, n = project(rows, model), len(rows)
        scores, residuals = projected.scores, projected.residuals(model)
        standardised = scores / np.sqrt(model.score_squares)
        if np.linalg.norm(residuals) < 1e-10 * np.linalg.norm(rows):  # they are only rounding
            residuals = residuals[:, :0]

        def correlations(lag: int) -> np.ndarray:
            """Those of the scores and of the residuals.

            The fit picks slow noise for its weak components, so the scores count only as far as
            they are correlated both as they are and standardised.
            """
            of_residuals, *of_scores = (
                float(ratio(np.vdot(v[lag:], v[:-lag]), np.vdot(v, v)))
                for v in (residuals, scores, standardised)
            )
            return np.array([min(of_scores), of_residuals]) * n / (n - lag)

        if (correlations(1) * math.sqrt(n) < ((2, 2) if self.is_time_series else (4.5, 3))).all():
            return 0
        return last_correlated_lag(lambda lag: correlations(lag).max(), n // _N_BLOCK_FOLDS)

    def folds(self, lag: int, most: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For up to `most` folds, which samples are held out and which train.

        Independent groups are dealt out in turn. Correlated ones are dealt out in blocks, and the
        `lag` groups on each side of a block do not train, as in the hv-block cross-validation of
        Racine (2000). Each class is dealt out alone, so that every fold has its share of each.
        """
        n = int(self.groups.max()) + 1
        count = min(_N_BLOCK_FOLDS if lag else N_FOLDS, n)
        place, sizes = (
            np.argsort(np.argsort(self.classes, kind="stable")),
            np.bincount(self.classes),
        )
        if lag:
            rank, size = place - (sizes.cumsum() - sizes)[self.classes], sizes[self.classes]
            place = rank * count * np.maximum(size // (count * lag * _BLOCK_LAGS), 1) // size
        fold = place % count
        wanted = min(count, most, math.ceil(ENOUGH_HELD_OUT * (1 + lag) * count / n))
        for number in (np.arange(wanted) * 2 + 1) * count // (2 * wanted):
            near = np.convolve(fold == number, np.ones(2 * lag + 1))[lag : lag + n] > 0
            trains = ~near[self.groups]
            if trains.sum() >= 2 and near.any():
                yield fold[self.groups] == number, trains


@dataclass(frozen=True)
class CompressedRows:
    """A few rows R = UᵀA (r, d) that stand in for prepared [X Y] = A (n, d), with UᵀU = I."""

    rows: np.ndarray
    vectors: np.ndarray | None = None
    """Z (r, d) with U = AZᵀ, where R has A's cross-products only along some directions."""
    pivots: np.ndarray | None = None
    """Otherwise R is a factor of AᵀA, and these columns of it form an upper triangle."""

    def _coordinates(self, rows: np.ndarray) -> np.ndarray:
        """The rows of U (k, r) that belong to these `rows` of A."""
        if self.pivots is None:
            assert self.vectors is not None
            return rows @ self.vectors.T
        triangle, given = self.rows[:, self.pivots], rows[:, self.pivots]
        constant = np.flatnonzero(triangle.diagonal() == 0)
        triangle[constant, constant] = 1
        return scipy.linalg.solve_triangular(triangle, given.T, trans="T", check_finite=False).T

    def without(
        self, rows: np.ndarray, weights: np.ndarray, n: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The compressed rows and the mean (d,) of the data less `rows` (k, d) with `weights` (k,).

        All n weights average 1. Let F be the root-weighted rows, with one more for the shift of the
        mean, and V their rows of U. The rest of U has the cross-products I − VᵀV = LLᵀ, so the rest
        of the data compresses to L⁻¹(R − VᵀF).
        """
        remaining = max(n - weights.sum(), 1e-9 * n)
        mean = -(weights @ rows) / remaining
        removed = np.vstack([rows * np.sqrt(weights)[:, None], mean * np.sqrt(remaining)])
        own = self._coordinates(removed)
        factor = ScatterMatrix(np.eye(len(self.rows)) - own.T @ own).factor()
        left = (self.rows - own.T @ removed)[factor.pivots]
        triangle = factor.rows[:, factor.pivots]
        return scipy.linalg.solve_triangular(triangle, left, trans="T", overwrite_b=True), mean

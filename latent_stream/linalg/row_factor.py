"""A wide matrix X (n, p) rotated onto about n columns, from the products of its rows.

The Gram matrix XXᵀ of a raw field is dominated by its mean and its seasonal cycle, and the rounding
of those would swamp the anomalies. So a few sample rows give an orthonormal basis Q (k, p), and
each row is split in float64 into its coordinates in that basis and a residual:

    X = CQ + R, with C = XQᵀ and RQᵀ = 0.

Only RRᵀ is multiplied out. With its Cholesky factor T, the matrix L = [T C] has LLᵀ = XXᵀ, so it is
X rotated. These are the first k steps of a Gram–Schmidt factorisation, followed by Cholesky's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.lib.stride_tricks import sliding_window_view

from latent_stream.linalg.scaling import EPS, ratio
from latent_stream.linalg.small_products import wide_product

_INDEPENDENT = 1e-10
"""A sample row joins the basis if the others leave this share of its length. A rule of thumb."""
_MERE_ROUNDING = 64 * EPS
"""A residual under this share of its row's length, as a copy of a basis row has, counts as zero.
It differs from one read to the next, so its products contradict each other. A rule of thumb."""
_SUMMED_COLUMNS = 2**13
"""Products are summed over this many columns in their own precision, and then in float64."""
_AUDITED_ROWS = 48
"""The rows of a panel whose float32 products are repeated in float64: over 1,000 entries."""
_MARGIN = 3
"""How many times the measured rounding a disturbed matrix gets. A rule of thumb."""
_MOST_LOST = 1e6
"""The most by which weights on the columns may magnify the rounding. A rule of thumb."""


@dataclass(frozen=True)
class RowBasis:
    """An orthonormal basis of a few rows of X."""

    vectors: np.ndarray
    """Q (k, p)."""
    rows: np.ndarray
    """(k,): the numbers of those rows."""

    @classmethod
    def of(cls, numbers: np.ndarray, sample: np.ndarray) -> RowBasis:
        """From the rows `sample` with these `numbers`, less those that depend on the others."""
        vectors, upper, order = scipy.linalg.qr(sample.T, mode="economic", pivoting=True)
        rank = np.count_nonzero(np.abs(upper.diagonal()) > _INDEPENDENT * abs(upper[0, 0]))
        return cls(np.ascontiguousarray(vectors.T[:rank]), numbers[order[:rank]])

    def split(self, rows: np.ndarray, out: np.ndarray) -> np.ndarray:
        """The coordinates C of float64 `rows`. Their residuals R are written to `out`."""
        coordinates = wide_product(rows, self.vectors.T)
        for start in range(0, rows.shape[1], _SUMMED_COLUMNS):
            at = slice(start, start + _SUMMED_COLUMNS)
            np.subtract(rows[:, at], coordinates @ self.vectors[:, at], out=out[:, at])
        return coordinates


def row_products(
    first: np.ndarray, second: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """first·diag(weights)·secondᵀ, multiplied in the rows' own precision, as float64."""
    total = np.zeros((len(first), len(second)))
    for start in range(0, first.shape[1], _SUMMED_COLUMNS):
        at = slice(start, start + _SUMMED_COLUMNS)
        with np.errstate(over="ignore", invalid="ignore"):  # The caller looks for an overflow.
            own = second[:, at]
            own = own if weights is None else own * weights[at].astype(own.dtype)
            total += first[:, at] @ own.T
    return total


@dataclass(frozen=True)
class Audit:
    """The float64 products of a few rows, which show the rounding of their float32 products."""

    rows: np.ndarray
    exact: np.ndarray

    @classmethod
    def of(
        cls,
        residuals: np.ndarray,
        first_row: int,
        coordinates: np.ndarray,
        weights: np.ndarray | None = None,
    ) -> Audit:
        """Of some of a panel's `residuals`, which begin at `first_row` and have these coordinates.

        Rows that are empty or zero show no rounding, and float64 ones have nothing better to be
        held against. Both are left out.
        """
        rows = np.flatnonzero(np.abs(coordinates).sum(1) > 0)
        count = min(_AUDITED_ROWS, len(rows)) * (residuals.dtype == np.float32)
        at = rows[np.linspace(0, len(rows) - 1, count).astype(int)]
        exact = np.zeros((len(at), len(at)))
        for start in range(0, residuals.shape[1], _SUMMED_COLUMNS):
            columns = slice(start, start + _SUMMED_COLUMNS)
            part = residuals[at, columns].astype(np.float64)
            exact += row_products(part, part, None if weights is None else weights[columns])
        return cls(first_row + at, exact)

    def errors(self, products: np.ndarray, unit: float) -> tuple[np.ndarray, np.ndarray]:
        """The error of each audited entry (i, j) over |rᵢ||rⱼ|, off the diagonal and on it."""
        lengths = np.sqrt(self.exact.diagonal())
        errors = products[np.ix_(self.rows, self.rows)] * unit**2 - self.exact
        errors = ratio(errors, np.outer(lengths, lengths))
        return errors[np.tril_indices(len(lengths), -1)], errors.diagonal()


def rounding_of(products: np.ndarray, audits: Sequence[Audit], unit: float) -> tuple[float, float]:
    """The root mean square of the audits' `errors`, off the diagonal and on it.

    `products` is the lower triangle of RRᵀ, and the audits saw R times `unit`. The least errors,
    which stand for float64, are a rule of thumb.
    """
    parts = map(np.concatenate, zip(*(own.errors(products, unit) for own in audits), strict=True))
    off, on = (float(np.sqrt(own @ own / max(own.size, 1))) for own in parts)
    return max(off, 2 * EPS), max(on, 4 * EPS)


@dataclass(frozen=True)
class RowGram:
    """What the passes over X have found."""

    products: np.ndarray
    """RRᵀ (n, n). Only its lower triangle counts."""
    coordinates: np.ndarray
    """C (n, k), with NaN in the rows that are empty."""
    basis_rows: np.ndarray
    rounding: tuple[float, float]
    """As `rounding_of` gives it."""

    def reweighted(self, overlaps: np.ndarray, metric: np.ndarray) -> RowGram | None:
        """That of X√W, where `products` is RWRᵀ for diagonal weights W. It overwrites `products`.

        Under W, neither is Q orthonormal nor R orthogonal to it. Let SSᵀ be the `metric` QWQᵀ, and
        E the `overlaps` RWQᵀ (n, k) times S⁻ᵀ. In the orthonormal basis S⁻¹Q√W, the coordinates are
        CS + E, and the residuals have the products RWRᵀ − EEᵀ. Their rounding grows by as much as
        that difference shortens a residual. None is returned if too many digits are lost.
        """
        least, most = np.linalg.eigvalsh(metric)[[0, -1]]
        if not most < _MOST_LOST * least:
            return None
        root = np.linalg.cholesky(metric)
        along = np.linalg.solve(root, overlaps.T).T
        coordinates, before = self.coordinates @ root + along, self.products.diagonal().copy()
        products = scipy.linalg.blas.dsyrk(-1.0, along, 1.0, self.products.T, overwrite_c=True).T
        after = products.diagonal().clip(0)
        np.fill_diagonal(products, after)
        counts = before > _MERE_ROUNDING**2 * (after + np.nansum(coordinates**2, axis=1))
        counts[self.basis_rows] = False
        left = np.min(after[counts] / before[counts], initial=1)
        if left * _MOST_LOST < 1:
            return None
        off, on = (max(own, EPS * most / least) / left for own in self.rounding)
        return RowGram(products, coordinates, self.basis_rows, (off, on))

    def factor(self, draw: int | None = None) -> RowFactor:
        """L. With the number of a `draw`, RRᵀ and C get random errors, larger than their rounding.

        Where rounding has made RRᵀ indefinite, as it does if some rows depend on others, a ridge is
        added to its diagonal. Random errors of σ move eigenvalues by up to 2σ√n, so that is the
        first ridge to try. Only mere rounding is dropped, so the way back is exact.
        """
        n, is_empty = len(self.products), np.isnan(self.coordinates).any(1)
        squares, ridge = self.products.diagonal(), 0.0
        whole = squares + np.nansum(self.coordinates**2, axis=1)
        is_spanned = squares <= _MERE_ROUNDING**2 * whole  # as empty rows and rows of zeros are
        without = np.union1d(self.basis_rows, np.flatnonzero(is_spanned))
        while True:
            matrix = self.products.copy() if draw is None else self._disturbed(squares, draw)
            diagonal = matrix.diagonal() + squares * ridge
            matrix[without], matrix[:, without], diagonal[without] = 0, 0, 1
            np.fill_diagonal(matrix, diagonal)
            upper, failed = scipy.linalg.lapack.dpotrf(matrix.T, overwrite_a=True)
            if not failed:
                break
            del matrix, upper
            ridge = 2 * ridge or 2 * self.rounding[0] * np.sqrt(n) * (
                1 if draw is None else 1 + _MARGIN
            )
        values = np.hstack([upper.T, self.coordinates])
        if draw is not None:  # The split of a row is rounded in proportion to the whole row.
            errors = np.random.default_rng([draw, 1]).standard_normal(self.coordinates.shape)
            values[:, n:] += errors * EPS * np.sqrt(whole)[:, None]
        values[without, without], values[is_empty] = 0, np.nan
        blur = (ridge + self.rounding[1]) * np.delete(squares, without).sum() / n
        blur += squares[without].sum() / n
        return RowFactor(values, self.basis_rows, without, float(blur))

    def _disturbed(self, squares: np.ndarray, draw: int) -> np.ndarray:
        """RRᵀ plus symmetric errors, for rows with these squared lengths.

        A Hankel matrix with random signs on its rows and columns has the statistics of independent
        errors, and takes 3n random numbers and not n².
        """
        n, generator = len(squares), np.random.default_rng(draw)
        signed = generator.choice([-1, 1], n) * np.sqrt(squares * _MARGIN * self.rounding[0])
        errors = sliding_window_view(generator.standard_normal(2 * n - 1), n) * signed
        errors *= signed[:, None]
        np.fill_diagonal(errors, errors.diagonal() * self.rounding[1] / self.rounding[0])
        return np.add(errors, self.products, out=errors)


@dataclass(frozen=True)
class RowFactor:
    """X rotated."""

    values: np.ndarray
    """L = [T C] (n, n + k), with NaN in the rows that are empty."""
    basis_rows: np.ndarray
    without: np.ndarray
    """The rows without a residual: the empty ones, and those that the basis spans. T is 0 there."""
    blur: float
    """The typical error of a row's squared length."""

    def duals(self, vectors: np.ndarray) -> np.ndarray:
        """The solutions d (n, c) of Lᵀd = v. On X's own columns, such a vector v is Xᵀd."""
        n = len(self.values)
        lower, coordinates = self.values[:, :n].copy(), np.nan_to_num(self.values[:, n:])
        lower[self.without] = 0
        lower[self.without, self.without] = 1
        duals = scipy.linalg.solve_triangular(lower.T, vectors[:n], check_finite=False)
        duals[self.without] = 0
        rest = vectors[n:] - coordinates.T @ duals
        duals[self.basis_rows] = np.linalg.solve(coordinates[self.basis_rows].T, rest)
        return duals

    def vectors(self, duals: np.ndarray) -> np.ndarray:
        """Lᵀd, the inverse of `duals`."""
        present = ~np.isnan(self.values[:, -1])
        return self.values.T @ duals if present.all() else self.values[present].T @ duals[present]

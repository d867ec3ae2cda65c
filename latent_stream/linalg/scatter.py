"""The cross-products AᵀA of rows A (n, d) that arrive in tiles, and a factor of them.

There are three precisions, from the quickest to the most accurate: a scatter matrix of float32
products with an estimate of their error, a scatter matrix of float64 products, and a QR factor.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from latent_stream.linalg.centring import product_in_runs
from latent_stream.linalg.scaling import EPS, column_squares, ratio

MAX_AMPLIFICATION = 1e6
"""How much a model may magnify an error in AᵀA before it is fitted again from a QR factor.

Float64 cross-products are good to about 1e-15 of their diagonal, so this allows errors of 1e-9.
The margin below the promised 1e-6 is a rule of thumb, since the magnification is an estimate.
"""
SINGLE_TOLERANCE = 5e-7
"""float32 products serve only while their overestimated error moves the model less than this."""
_SINGLE_ERROR = 4e-7
"""The error of an entry (i, j) of a tile's float32 product C, relative to √(CᵢᵢCⱼⱼ). This is about
the largest found in tiles of 2,048 × 500 normal values; a typical entry has a tenth of it."""
_MAX_RESPONSES_IN_RUNS = 16
"""With 16 responses, the partial sums of `product_in_runs` take half the memory of the tile."""
_DEPENDENT = 1e-12
"""A combination of columns that leaves this share of a row's length is taken for rounding. Centring
was found to leave up to a tenth of it."""
_FACTOR_TILE_CELLS = 2**18
"""`factor_of` copies this many cells at a time (2 MiB), which stay in the CPU's cache. One copy of
all of 200,000 × 60 cells takes 70% longer, and doubles their memory."""


@dataclass(frozen=True)
class Factor:
    """A matrix F of full row rank r with FᵀF = AᵀA, so that A = QF for some orthonormal Q."""

    rows: np.ndarray
    """F (r, d)."""
    pivots: np.ndarray
    """(r,): the columns of F that form an upper triangle R, in this order."""

    @property
    def diagonal(self) -> np.ndarray:
        """The diagonal of R (r,)."""
        return self.rows[np.arange(len(self.pivots)), self.pivots]

    def dual(self, vectors: np.ndarray) -> np.ndarray:
        """The shortest solutions a (d, c) of Fa = v, for the columns v of `vectors` (r, c).

        They give Qv = Aa without Q. A longer solution would bring in the faint directions of A that
        the factor has cut off. With F = R·[I K] and b = R⁻¹v, the part of a on the columns of K is
        a₂ = (I + KᵀK)⁻¹Kᵀb, and the part on the pivots is b − Ka₂.
        """
        out = np.zeros((self.rows.shape[1], vectors.shape[1]))
        if len(self.pivots):
            free, coupling, shortest = self._dependent
            basic = self._solve(vectors)
            out[free] = shortest @ basic
            out[self.pivots] = basic - coupling @ out[free]
        return out

    def null_vectors(self) -> np.ndarray:
        """A basis (d, d − r) of the vectors a with Fa = 0."""
        free, coupling, _ = self._dependent
        null = np.zeros((self.rows.shape[1], len(free)))
        null[free], null[self.pivots] = np.eye(len(free)), -coupling
        return null

    def _solve(self, vectors: np.ndarray) -> np.ndarray:
        return scipy.linalg.solve_triangular(self.rows[:, self.pivots], vectors, check_finite=False)

    @cached_property
    def _dependent(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The columns that are not pivots, K (r, d − r), and (I + KᵀK)⁻¹Kᵀ from the SVD of K."""
        free = np.delete(np.arange(self.rows.shape[1]), self.pivots)
        coupling = self._solve(self.rows[:, free])
        left, singular, right = np.linalg.svd(coupling, full_matrices=False)
        return free, coupling, (right.T * (singular / (1 + singular**2))) @ left.T


def _single_product(rows: np.ndarray, responses: int) -> np.ndarray:
    """The float32 product of [X Y] with itself, where Y is the last `responses` columns.

    PLS magnifies errors in XᵀY most, so that part is summed in short runs if Y is narrow.
    """
    product = np.dot(rows.T, rows)
    if 0 < responses <= _MAX_RESPONSES_IN_RUNS:
        product[-responses:] = product_in_runs(rows[:, -responses:], rows)
        product[:, -responses:] = product[-responses:].T
    return product


@dataclass
class Rounding:
    """What is known of the error that float32 tiles left in a sum of products."""

    measured: np.ndarray
    """(d, d): the float32 product minus the float64 one, summed over the audited tiles."""
    diagonals: np.ndarray
    """(2, d): Σcₜ and Σcₜ²/nₜ over the float32 tiles, each with nₜ rows and the diagonal cₜ."""
    audited_rows: int = 0
    """The rows that were multiplied in both precisions."""
    single_rows: int = 0
    """The rows that were multiplied in float32 alone."""
    single_tiles: int = 0

    def __add__(self, other: Rounding) -> Rounding:
        return Rounding(*(mine + getattr(other, name) for name, mine in vars(self).items()))

    def estimate(self, rows: int | None = None) -> np.ndarray:
        """A plausible error (d, d) of the sum after `rows` float32 rows, by default those so far.

        It is an estimate on the high side, not a bound, and has two terms:

        - The audited error per row, times `rows`. This takes the errors of all tiles to add up,
          although random errors would partly cancel.
        - A term for tiles with outliers, which the audit may have missed. With c̄ = Σcₜ/Σnₜ, the
          tiles' diagonals stray from the usual by u = √Σ(cₜ − nₜc̄)². Entry (i, j) gets symmetric
          normal noise in proportion to `_SINGLE_ERROR`·√(uᵢuⱼ).
        """
        n = max(self.single_rows, 1)
        spread = (self.diagonals[1] - self.diagonals[0] ** 2 / n).clip(0)  # Σ(cₜ − nₜc̄)²/nₜ
        root_u = (spread * n / max(self.single_tiles, 1)) ** 0.25
        noise = np.random.default_rng(0).standard_normal(self.measured.shape)
        of_outliers = _SINGLE_ERROR * (noise + noise.T) * np.outer(root_u, root_u)
        rows = self.single_rows if rows is None else rows
        return of_outliers + self.measured * rows / max(self.audited_rows, 1)


@dataclass
class ScatterMatrix:
    """AᵀA (d, d), summed over the tiles in float64."""

    matrix: np.ndarray
    rounding: Rounding | None = None
    """None until a tile has been multiplied in float32."""

    @classmethod
    def zeros(cls, width: int) -> ScatterMatrix:
        return cls(np.zeros((width, width)))

    def add(self, rows: np.ndarray) -> None:
        self.matrix += np.dot(rows.T, rows)

    def add_single(self, rows: np.ndarray, responses: int) -> None:
        """Add a tile of [X Y] in single precision, which makes a whole pass about 1.5 times faster.

        A tile given in float64 is an audit. It is multiplied in both precisions, the float64
        product is added, and the difference is recorded.
        """
        width = rows.shape[1]
        known = self.rounding or Rounding(np.zeros_like(self.matrix), np.zeros((2, width)))
        self.rounding, product = known, _single_product(rows.astype("f4", copy=False), responses)
        if rows.dtype == np.float64:
            exact = np.dot(rows.T, rows)
            self.matrix += exact
            known.measured += np.subtract(product, exact, out=exact)
            known.audited_rows += len(rows)
        else:
            self.matrix += product
            diagonal = product.diagonal().astype(np.float64)
            known.diagonals += diagonal, diagonal**2 / len(rows)
            known.single_rows += len(rows)
            known.single_tiles += 1

    def merge(self, other: ScatterMatrix) -> ScatterMatrix:
        mine, theirs = self.rounding, other.rounding
        return ScatterMatrix(
            self.matrix + other.matrix, mine + theirs if mine and theirs else mine or theirs
        )

    def times(self, factor: float) -> ScatterMatrix:
        """The scatter matrix of A·factor. It drops `rounding`, so it is for float64 products."""
        return ScatterMatrix(self.matrix * factor**2)

    @property
    def diagonal(self) -> np.ndarray:
        return self.matrix.diagonal().copy()

    @property
    def has_single(self) -> bool:
        """Whether the sum holds any float32 product."""
        return self.rounding is not None and self.rounding.single_rows > 0

    def disturbed(self, rows: int | None = None) -> ScatterMatrix:
        """The matrix plus its estimated float32 error, to see how far that moves a model."""
        return ScatterMatrix(self.matrix + self.rounding.estimate(rows)) if self.rounding else self

    def factor(self) -> Factor:
        """The pivoted Cholesky factor, which LAPACK's `dpstrf` ends at the numerical rank.

        The matrix is first scaled to a unit diagonal, so that columns in small units stay as
        accurate as those in large units.
        """
        norms = np.sqrt(self.diagonal.clip(0))
        unit = self.matrix * ratio(1, norms)
        unit *= ratio(1, norms)[:, None]
        upper, pivots, rank, _ = scipy.linalg.lapack.dpstrf(unit.T, overwrite_a=True)
        rows = np.triu(upper[:rank]).take(np.argsort(pivots), axis=1)
        rows *= norms
        return Factor(rows, pivots[:rank] - 1)


@dataclass
class TsqrFactor:
    """R of A = QR, updated by a QR factorisation of the last R stacked on each new tile.

    This is the tall-skinny QR (TSQR) of Demmel, Grigori, Hoemmen and Langou (2012). It is slower
    than `ScatterMatrix`, but it does not square the condition number.
    """

    matrix: np.ndarray
    """R (at most d, d)."""
    has_single = False

    @classmethod
    def zeros(cls, width: int) -> TsqrFactor:
        return cls(np.zeros((0, width)))

    def add(self, rows: np.ndarray) -> None:
        self.matrix = np.asarray(np.linalg.qr(np.vstack([self.matrix, rows]), mode="r"))

    def merge(self, other: TsqrFactor) -> TsqrFactor:
        merged = TsqrFactor(self.matrix)
        merged.add(other.matrix)
        return merged

    def times(self, factor: float) -> TsqrFactor:
        """R of A·factor."""
        return TsqrFactor(self.matrix * factor)

    @property
    def diagonal(self) -> np.ndarray:
        """The diagonal of AᵀA = RᵀR."""
        return column_squares(self.matrix)

    def factor(self) -> Factor:
        """A pivoted QR factor of R with unit columns, without the rows that are mere rounding."""
        norms = np.sqrt(self.diagonal)
        if not norms.any():
            return Factor(self.matrix[:0], np.zeros(0, int))
        upper, pivots = scipy.linalg.qr(self.matrix * ratio(1, norms), mode="r", pivoting=True)
        rank = int((np.abs(upper.diagonal()) > 4 * EPS).sum())
        return Factor(upper[:rank].take(np.argsort(pivots), axis=1) * norms, pivots[:rank])


def merged(
    first: ScatterMatrix | TsqrFactor, second: ScatterMatrix | TsqrFactor
) -> ScatterMatrix | TsqrFactor:
    """Merge two scatter matrices, or two QR factors."""
    if isinstance(first, ScatterMatrix):
        assert isinstance(second, ScatterMatrix)
        return first.merge(second)
    assert isinstance(second, TsqrFactor)
    return first.merge(second)


def factor_of(rows: np.ndarray, used: np.ndarray) -> Factor:
    """A factor of those of the `rows` (n, d) that `used` (n,) marks.

    Cholesky is about five times faster than QR, so it is tried first. A squared pivot is what the
    earlier columns leave of a column's sum of squares, and is found by subtraction. If that cancels
    by more than `MAX_AMPLIFICATION`, QR takes over, unless the column is a combination of the
    others, as centring or a climatology makes a few.
    """
    width = rows.shape[1]
    step = max(_FACTOR_TILE_CELLS // max(width, 1), width)

    def add_to(product: ScatterMatrix | TsqrFactor) -> None:
        for start in range(0, len(rows), step):
            tile, keep = rows[start : start + step].T, used[start : start + step]
            product.add((tile.copy() if keep.all() else tile.compress(keep, 1)).T)

    scatter = ScatterMatrix.zeros(width)
    add_to(scatter)
    factor = scatter.factor()
    rank = np.count_nonzero(
        factor.diagonal**2 * MAX_AMPLIFICATION > scatter.diagonal[factor.pivots]
    )
    factor = Factor(factor.rows[:rank], factor.pivots[:rank])
    if rank == np.count_nonzero(scatter.diagonal) or _spans(factor, rows, used):
        return factor
    qr = TsqrFactor.zeros(width)
    add_to(qr)
    return qr.factor()


def _spans(factor: Factor, rows: np.ndarray, used: np.ndarray) -> bool:
    """Whether in each used row the factor's pivot columns give the others, to rounding."""
    null = factor.null_vectors()
    left = np.abs(rows @ null) / np.linalg.norm(null, axis=0)
    return bool((left.max(1) <= _DEPENDENT * np.sqrt(np.vecdot(rows, rows)))[used].all())

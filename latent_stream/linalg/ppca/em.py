"""Fitting the model by expectation maximisation, with one sweep over the rows for each iteration.

The E step regresses each row on W, and the M step each column on the scores, both over observed
cells alone. Each column of W has a prior whose variance is learned too, which shrinks the weak
components (Ilin and Raiko 2010). Held-out cells choose the noise, the shrinkage and the rank along
the way, and the last iterations get those cells back.

The constants were set on the data of benchmarks/fill_errors.py, under other masks.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, field, replace

import numpy as np

from latent_stream.linalg.gaps import distinct_bits
from latent_stream.linalg.ppca import normal_matrices
from latent_stream.linalg.ppca.held_out_cells import HeldOutCells
from latent_stream.linalg.ppca.model import Ppca
from latent_stream.linalg.scaling import ColumnStats, column_squares, ratio

_FIRST_NOISE, _FIRST_SHRINKAGE = 0.1, 0.3
_NOISE_SHARE = 0.3
"""The E step takes this share of the held-out error for noise. The training residuals would fall
to nothing, and let W follow them. The whole error would shrink weak components away."""
_LEAST_NOISE = 1e-12
"""Keeps the normal matrices invertible on data that has no noise."""
_SHRINKAGE_STEPS = (0.1, 1 / 3, 1, 3, 10)
_SETTLING = 4
"""The iterations before the weak components are clear enough to be judged."""
_LEAST_GAIN = 0.01
"""The iteration stops once two steps lower the held-out mean squared error by less than this."""
_GAIN_FOR_MORE = 0.05
"""If the last components still gain this much, the data has more that are worth their time."""
_LAST_ITERATIONS = 2
"""These have the held-out cells back."""
_FEW_VALUES = 10
"""A column's variance and noise lean on those of the others, where it has fewer values."""
_CALIBRATIONS = 6
"""Each can raise the shrinkage tenfold."""
USUAL_RANK = 32
"""The rank to try first. Memory and time grow with its square."""
FEWEST_SWEEPS = 6


@dataclass
class SweepSums:
    """What a sweep finds, of the standardised rows X with 0 in their gaps. Sums of rows add up."""

    products: np.ndarray
    """XW (n, k)."""
    cross: np.ndarray
    """Xᵀ[Z 1] (p, k + 1)."""
    squares: np.ndarray
    """Each column's sum of squares."""
    held_out: np.ndarray
    """The values of the held-out cells."""

    def __iadd__(self, other: SweepSums) -> SweepSums:
        for name, mine in vars(self).items():
            mine += getattr(other, name)
        return self


@dataclass(frozen=True)
class Sweep:
    """A request to go over the rows once. Row i gets the scores z = inverses[pattern[i]]·Wᵀx."""

    model: Ppca
    bits: np.ndarray
    """The mask of the cells to use."""
    inverses: np.ndarray
    pattern: np.ndarray
    cells: HeldOutCells

    def start(self) -> SweepSums:
        n, (p, k) = len(self.bits), self.model.loadings.shape
        return SweepSums(*map(np.zeros, ((n, k), (p, k + 1), p, self.cells.columns.shape)))

    def add(self, sums: SweepSums, x: np.ndarray, rows: np.ndarray) -> None:
        """Add the rows x, whose places in the mask are `rows`."""
        model, cells = self.model, self.cells
        used = np.unpackbits(self.bits[rows], axis=1, count=x.shape[1]).view(bool)
        values = model.standardised(x, used)
        sums.products[rows] = products = np.dot(values, model.loadings)
        scores = np.matvec(self.inverses[self.pattern[rows]], products)
        sums.cross += np.dot(values.T, np.column_stack([scores, np.ones(len(x))]))
        sums.squares += column_squares(values)
        _, here, there = np.intersect1d(rows, cells.rows, assume_unique=True, return_indices=True)
        columns = cells.columns[there]
        hidden = ratio(x[here[:, None], columns] - model.mean[columns], model.scale[columns])
        sums.held_out[there] = np.nan_to_num(hidden)


@dataclass
class Em:
    """The state of the iteration."""

    model: Ppca
    bits: np.ndarray
    """The mask of the cells that train the model at present."""
    cells: HeldOutCells
    counts: np.ndarray
    """Each column's number of values."""
    noise: float = _FIRST_NOISE
    errors: list[float] = field(default_factory=list)
    """The held-out mean squared error after each iteration."""
    best_rank: int = 1
    last_gain: float = 0.0
    """The share of the held-out error that the last quarter of the components takes away."""

    @classmethod
    def start(cls, bits: np.ndarray, stats: ColumnStats, most_rank: int) -> Em:
        """From the mask `bits` of the rows, their statistics, and random loadings."""
        rng, known = np.random.default_rng(0), stats.count > 0
        # As many components as rows or columns would fit any data, and leave no noise to measure.
        rank = max(min(most_rank, int(known.sum()) - 1, 2 * len(bits) // 3), 1)
        model = Ppca(
            np.where(known, stats.mean, np.nan),
            _scales(stats),
            np.ones(len(known)),
            rng.standard_normal((len(known), rank)),
            _FIRST_SHRINKAGE,
        )
        return cls(model, bits, HeldOutCells.of(bits, known, rng), stats.count, best_rank=rank)

    def run(self, most_sweeps: int) -> Generator[Sweep, SweepSums, Ppca]:
        """Yield the sweeps that the fit needs, and return the model."""
        observed, self.bits = self.bits, self.bits.copy()
        self.bits[self.cells.rows] = self.cells.remaining
        power_steps = 1 + (most_sweeps >= 2 * FEWEST_SWEEPS)
        for _ in range(power_steps):
            yield from self._power_step()
        for _ in range(most_sweeps - power_steps - _LAST_ITERATIONS):
            yield from self._iterate(chooses=self.cells.rows.size > 0)
            errors = self.errors
            if len(errors) > _SETTLING:
                # Some spare components stay, since the best rank still grows as they settle.
                self._keep(self.best_rank * 5 // 4 + 4)
                if errors[-1] > errors[-3] * (1 - _LEAST_GAIN) or errors[-1] < _LEAST_NOISE:
                    break
        self.bits = observed
        for _ in range(_LAST_ITERATIONS):
            yield from self._iterate(chooses=False)
        return self.model

    @property
    def wants_more_components(self) -> bool:
        return self.last_gain > _GAIN_FOR_MORE

    def calibrate(self, *, is_tuned: bool) -> Generator[Sweep, SweepSums, Ppca]:
        """Choose the shrinkage and the error factor for loadings that stay as they are.

        A model that `is_tuned` already keeps its shrinkage, and so its estimates. Its errors can
        only grow, since these rows may be the ones that it has learned from.
        """
        cells = self.cells
        if not cells.rows.size:
            return self.model
        self.bits[cells.rows], self.noise = cells.remaining, self.model.shrinkage
        sums = yield self._projection()
        normals = normal_matrices.of_rows(cells.remaining, self.model.loadings)
        if is_tuned:
            before = self.model
            self._scale_errors(normals, sums.products[cells.rows], sums.held_out)
            return max(before, self.model, key=lambda model: model.error_factor)
        for _ in range(_CALIBRATIONS):
            self._choose(normals, sums.products[cells.rows], sums.held_out)
        return self.model

    def _keep(self, rank: int) -> None:
        self.model = replace(self.model, loadings=self.model.loadings[:, :rank].copy())

    def _projection(self) -> Sweep:
        """The sweep in which every row's scores are z = Wᵀx, with no regression."""
        identity, pattern = np.eye(self.model.rank)[None], np.zeros(len(self.bits), int)
        return Sweep(self.model, self.bits, identity, pattern, self.cells)

    def _power_step(self) -> Generator[Sweep, SweepSums, None]:
        """Turn W towards the principal components of the data with zeros in its gaps."""
        k = self.model.rank
        sums = yield self._projection()
        # With the scores Z = QR, XᵀQ = XᵀZ·R⁺.
        cross = sums.cross[:, :k] @ np.linalg.pinv(np.linalg.qr(sums.products, "r"), rtol=1e-10)
        per_column = np.bitwise_count(self.bits).sum() / np.count_nonzero(self.counts)
        self.model = replace(self.model, loadings=_orthogonal(cross) / np.sqrt(per_column))

    def _iterate(self, *, chooses: bool) -> Generator[Sweep, SweepSums, None]:
        model, noise = self.model, self.noise
        first, pattern = distinct_bits(self.bits)
        inverses = normal_matrices.of_rows(self.bits[first], model.loadings)
        held_out = inverses[pattern[self.cells.rows]]
        inverses += noise * np.eye(model.rank)
        inverses = np.linalg.inv(inverses)
        sums = yield Sweep(model, self.bits, inverses, pattern, self.cells)
        if chooses:
            self._choose(held_out, sums.products[self.cells.rows], sums.held_out)
        self._maximise(sums, _score_moments(sums.products, inverses, pattern, noise), noise)

    def _choose(self, normals: np.ndarray, products: np.ndarray, values: np.ndarray) -> None:
        """Move the shrinkage, the rank and the noise to where the held-out cells fare best."""
        model, cells, identity = self.model, self.cells, np.eye(self.model.rank)
        ridges = sorted({max(model.shrinkage * s, self.noise / 2) for s in _SHRINKAGE_STEPS})
        errors = np.array(
            [
                cells.errors_by_rank(values, model.loadings, normals + ridge * identity, products)
                for ridge in ridges
            ]
        )
        best, least = errors.min(1).argmin(), float(errors.min())
        self.best_rank = int(np.argmax(errors[best] <= least * (1 + _LEAST_GAIN / 5))) + 1
        self.errors.append(least)
        self.last_gain = 1 - float(ratio(errors[best, -1], errors[best, 3 * model.rank // 4 - 1]))
        self.noise = max(_NOISE_SHARE * least, _LEAST_NOISE)
        self.model = replace(model, shrinkage=ridges[best], held_out_error=least**0.5)
        self._scale_errors(normals, products, values)

    def _scale_errors(self, normals: np.ndarray, products: np.ndarray, values: np.ndarray) -> None:
        """Set the error factor that puts 95% of the held-out cells within 1.96 standard errors."""
        model, cells = replace(self.model, error_factor=1), self.cells
        inverses = np.linalg.inv(normals + model.shrinkage * np.eye(model.rank))
        misses = values - np.matvec(model.loadings[cells.columns], np.matvec(inverses, products))
        sizes = ratio(np.abs(misses), model.standard_errors(inverses, cells.columns))
        factor = np.quantile(sizes, 0.95, weights=cells.weights, method="inverted_cdf") / 1.96
        self.model = replace(model, error_factor=float(factor))

    def _maximise(self, sums: SweepSums, moments: np.ndarray, noise: float) -> None:
        """Regress each column on the scores and a constant, given the rows' E[[z 1]ᵀ[z 1]]."""
        model, (p, k) = self.model, self.model.loadings.shape
        prior = np.append(column_squares(model.loadings) / np.count_nonzero(self.counts), 1)
        ridge, solved = noise / np.maximum(prior, _LEAST_NOISE), np.empty((p, k + 1))
        for columns, normals in normal_matrices.of_columns(self.bits, p, moments, k + 1):
            normals += np.diag(ridge)
            solved[columns] = np.linalg.solve(normals, sums.cross[columns, :, None])[..., 0]
        squares = (sums.squares - np.vecdot(solved, sums.cross + solved * ridge)).clip(0)
        usual = squares.sum() / self.counts.sum()
        # A column's residuals understate its errors by the k + 1 numbers fitted to its values.
        inflation = 1 + ratio(k + 1, self.counts)
        noises = inflation * (squares + _FEW_VALUES * usual) / (self.counts + _FEW_VALUES)

        # Giving the scores mean 0 and covariance I again speeds EM up (Liu, Rubin and Wu 1998).
        average = np.zeros((k + 1, k + 1))
        average[np.triu_indices(k + 1)] = moments.mean(0)
        centre = average[:k, k]
        variances, axes = np.linalg.eigh(average[:k, :k] - np.outer(centre, centre), "U")
        mean = model.mean + model.scale * (solved[:, k] + solved[:, :k] @ centre)
        loadings = _orthogonal(solved[:, :k] @ (axes * np.sqrt(variances.clip(0))))
        self.model = replace(model, mean=mean, noise=noises, loadings=loadings)


def _scales(stats: ColumnStats) -> np.ndarray:
    """Each column's standard deviation, so that no unit outweighs another; 0 if it is constant."""
    variance = stats.variance * stats.varies
    usual = np.median(variance[variance > 0]) if variance.any() else 0
    lacking = (_FEW_VALUES - stats.count).clip(0) / _FEW_VALUES
    return np.sqrt(variance + lacking * (usual - variance)) * (stats.count > 0)


def _score_moments(
    products: np.ndarray, inverses: np.ndarray, pattern: np.ndarray, noise: float
) -> np.ndarray:
    """The upper triangle of E[[z 1]ᵀ[z 1]] of each row. z has the covariance noise·inverse."""
    n, k = products.shape
    upper, step = np.triu_indices(k + 1), max(normal_matrices.SLAB_CELLS // k**2, 1)
    triangles = np.empty((n, len(upper[0])))
    for rows in (slice(start, start + step) for start in range(0, n, step)):
        own = inverses[pattern[rows]]
        scores = np.column_stack([np.matvec(own, products[rows]), np.ones(len(own))])
        moments = scores[:, :, None] * scores[:, None, :]
        moments[:, :k, :k] += noise * own
        triangles[rows] = moments[:, *upper]
    return triangles


def _orthogonal(loadings: np.ndarray) -> np.ndarray:
    """W rotated to orthogonal columns, from the longest down, which leaves WWᵀ as it is."""
    return loadings @ np.linalg.eigh(np.dot(loadings.T, loadings))[1][:, ::-1]

"""Bootstrap replicates of a model, fitted to the cross-products of the reduced rows.

A replicate counts each unit of samples as often as it drew it. Its cross-products are therefore a
weighted sum of the units', and one pass gives those of many replicates. Each replicate centres and
scales its samples anew. The preprocessing steps stay as the fit learned them.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy

from latent_stream.engine.blas import blas_limit
from latent_stream.engine.reduction import Passes
from latent_stream.linalg.components import Components
from latent_stream.linalg.decompositions import Goal
from latent_stream.linalg.scaling import column_squares, ratio, scale_power
from latent_stream.linalg.scatter import ScatterMatrix
from latent_stream.methods.base import Method
from latent_stream.significance.dependence import Units
from latent_stream.significance.rows import (
    PRODUCT_CELLS,
    Rows,
    Source,
    StoredRows,
    add_product,
    summed,
)
from latent_stream.significance.sizes import Sizes
from latent_stream.significance.subspace import Subspace

SPARE_COMPONENTS = 3
"""A replicate fits this many more components, since the match of the last may be among them."""
_LEAST_UNIT = 8
"""Units of this many rows are worth cross-products of their own, which the replicates then add up.
With fewer, each replicate multiplies its own rows. A rule of thumb."""


@dataclass(frozen=True)
class Draws:
    """Some replicates. The first is always the data itself."""

    units: Units
    counts: np.ndarray
    """(b, units): how often each replicate has drawn each unit."""

    def __len__(self) -> int:
        return len(self.counts)

    def weights(self, rows: Rows) -> np.ndarray:
        """(b, k): the weight of each row in each replicate."""
        return self.counts[:, self.units.of(rows.numbers)] * rows.weights

    def add_moments(self, total: np.ndarray, rows: Rows) -> None:
        """Add to `total` (b, d²) each replicate's ZᵀWZ, for Z = [1 X Y] (k, d) with weights W."""
        z, units = with_ones(rows) * np.sqrt(rows.weights)[:, None], self.units.of(rows.numbers)
        order = np.argsort(units, kind="stable")
        present, starts = np.unique(units[order], return_index=True)
        if len(z) < _LEAST_UNIT * len(present):
            for own, roots in zip(total, np.sqrt(self.counts), strict=True):
                drawn = np.flatnonzero(roots[units])
                part = z[drawn] * roots[units[drawn], None]
                own += (part.T @ part).ravel()
            return
        members, step = np.split(order, starts[1:]), max(PRODUCT_CELLS // total.shape[1], 1)
        for at in (slice(start, start + step) for start in range(0, len(present), step)):
            moments = np.array([(own.T @ own).ravel() for own in map(z.__getitem__, members[at])])
            add_product(total, self.counts[:, present[at]], moments)

    def add_column_sums(self, total: np.ndarray, rows: Rows) -> None:
        """Add to `total` (b, 2d) each replicate's weighted sums of Z and of Z², side by side."""
        present, units = np.unique(self.units.of(rows.numbers), return_inverse=True)
        by_unit = scipy.sparse.csr_array((rows.weights, (units, np.arange(len(units)))))
        z = with_ones(rows)
        for half in np.hsplit(total, 2):
            add_product(half, self.counts[:, present], by_unit @ z)
            np.square(z, out=z)


def with_ones(rows: Rows) -> np.ndarray:
    """Z = [1 X Y]."""
    return np.hstack([np.ones((len(rows.numbers), 1)), *rows.sides])


def rescalings(source: Source, draws: Draws, sizes: Sizes) -> Passes[list[np.ndarray | None]]:
    """For each side, the factors (b, p) that take its columns to each replicate's scale."""
    if not sizes.rescales:
        return [None] * len(sizes.columns)
    zeros = partial(np.zeros, (len(draws), 2 * (1 + sum(sizes.columns))))
    means, squares = np.hsplit((yield from summed(source, zeros, draws.add_column_sums)), 2)
    weight = means[:, :1].copy()
    variances = (squares[:, 1:] - means[:, 1:] ** 2 / weight) / weight
    inputs, factors = sizes.shape.inputs, []
    for mode, own in zip(sizes.scales, np.hsplit(variances, [sizes.shape.p]), strict=False):
        if mode == "block":  # a variable's total variance is taken before the area weights
            own = own if inputs.area is None else ratio(own, inputs.area**2)
            for span in inputs.features.spans.values():
                own[:, span] = own[:, span].sum(1, keepdims=True)
        # A column that is constant in a replicate, but for rounding, keeps its scale.
        change = np.where(own > 1e-12 * own[0], ratio(own[0], own), 1)
        power = 1 if mode == "block" else scale_power(mode)
        factors.append(change ** (power / 2) if power else None)
    return factors


@dataclass(frozen=True)
class Replicate:
    """A replicate's components, matched to the model's. One without a match is all zeros."""

    loadings: np.ndarray
    """(r, A), over the reduced columns of X."""
    score_squares: np.ndarray
    """tᵀt (A,)."""
    duals: np.ndarray
    """(d, A). With Z the reduced rows and W the replicate's weights, XᵀWZ·`duals` are its loadings
    on all features, before any rescaling. For most methods that is the usual p = XᵀWt/tᵀWt."""


@dataclass(frozen=True)
class Bootstrap:
    method: Method
    goal: Goal
    sizes: Sizes
    subspace: Subspace
    stored: StoredRows
    held: Rows
    """The reduced rows that are in memory."""

    @property
    def n_samples(self) -> int:
        return self.stored.prepared.counts.n_samples

    @property
    def holds_all(self) -> bool:
        return len(self.held.numbers) == self.n_samples

    @property
    def widths(self) -> list[int]:
        """The reduced columns of each side."""
        return [side.shape[1] for side in self.held.sides]

    def replicates(
        self, draws: Draws, factors: list[np.ndarray | None], batch: int
    ) -> Passes[list[Replicate]]:
        """The replicates of these draws, of which `batch` share a pass."""
        d, found, reference = 1 + sum(self.widths), [], None
        reduced = self.held if self.holds_all else replace(self.stored, then=self.subspace.reduced)
        for start in range(0, len(draws), batch):
            some = replace(draws, counts=draws.counts[start : start + batch])
            zeros = partial(np.zeros, (len(some), d * d))
            for i, moments in enumerate((yield from summed(reduced, zeros, some.add_moments))):
                scales = [None if own is None else own[start + i] for own in factors]
                with blas_limit(1):  # more threads only slow a fit this small
                    replicate = self._fitted(moments.reshape(d, d), scales)
                if reference is None:
                    reference = replicate.loadings[:, : self.sizes.count]
                found.append(_matched(replicate, reference, self.sizes.count))
            del moments
        return found

    def _fitted(self, moments: np.ndarray, scales: list[np.ndarray | None]) -> Replicate:
        """The model of the moments ZᵀWZ (d, d), with its components in their own order."""
        weight, mean = moments[0, 0], moments[0, 1:] / moments[0, 0]
        scatter = (moments[1:, 1:] / weight - np.outer(mean, mean)) * self.n_samples
        # Centring leaves only rounding of a column that is constant in this replicate.
        varies = scatter.diagonal() > 1e-12 * self.n_samples * mean**2
        rows = ScatterMatrix(scatter * np.outer(varies, varies)).factor().rows
        mixes = list(map(_mix, self.subspace.bases, scales, self.widths))
        x, y = np.hsplit(rows, [self.widths[0]])
        x, y = x @ mixes[0], y @ mixes[1] if y.size else y
        if not x.any() or (len(mixes) > 1 and not y.any()):
            return Replicate(np.zeros((x.shape[1], 0)), np.zeros(0), np.zeros((len(moments), 0)))
        model: Components = self.method.fit(x, y, self.goal)
        # The loadings are the regression of X on the scores s = Z·vectors, divided by that of t.
        vectors = np.zeros((len(mean), len(model)))
        if self.method.loads_on_y_scores:
            vectors[self.widths[0] :] = mixes[1] @ model.y_loadings
        else:
            vectors[: self.widths[0]] = mixes[0] @ model.projection
        products = np.vecdot((x @ model.projection).T, (rows @ vectors).T)
        duals = np.vstack([-mean @ vectors, vectors]) * (self.n_samples / weight / products)
        return Replicate(model.loadings, model.score_squares, duals)


def _mix(basis: np.ndarray | None, scale: np.ndarray | None, width: int) -> np.ndarray:
    """M (r, r), such that reduced rows XV·M have the inner products of the rescaled rows XVVᵀD.

    That is the root of VᵀD²V, with D the diagonal matrix of `scale`.
    """
    if basis is None or scale is None:
        return np.diag(np.ones(width) if scale is None else scale)
    values, vectors = np.linalg.eigh(sum(part.T @ part for part in _scaled_parts(basis, scale)))
    return vectors * np.sqrt(values.clip(0)) @ vectors.T


def _scaled_parts(basis: np.ndarray, scale: np.ndarray) -> Iterator[np.ndarray]:
    step = PRODUCT_CELLS // 8 // basis.shape[1] + 1
    for start in range(0, len(basis), step):
        yield basis[start : start + step] * scale[start : start + step, None]


def _matched(replicate: Replicate, reference: np.ndarray, count: int) -> Replicate:
    """The `count` components that are nearest to the `reference` loadings, with the same signs.

    The one-to-one match with the largest sum of |cosines| is a linear assignment problem.
    """
    from scipy.optimize import linear_sum_assignment

    own, theirs = (ratio(v, np.sqrt(column_squares(v))) for v in (replicate.loadings, reference))
    cosines = own.T @ theirs
    pairs = linear_sum_assignment(np.abs(cosines), maximize=True)
    choice = np.zeros((own.shape[1], count))
    choice[pairs] = np.where(cosines[pairs] < 0, -1, 1)
    squares = replicate.score_squares @ np.abs(choice)
    return Replicate(replicate.loadings @ choice, squares, replicate.duals @ choice)

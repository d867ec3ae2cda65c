"""Partial least squares by NIPALS. PLS-DA is the same method on one 0/1 column per class.

See Wold, Sjöström and Eriksson (2001), "PLS-regression: a basic tool of chemometrics".
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg import diagnostics
from latent_stream.linalg.components import NEGLIGIBLE, Components
from latent_stream.linalg.decompositions import Goal, left_singular
from latent_stream.linalg.dual_form import DualForm
from latent_stream.linalg.gaps import Observed
from latent_stream.linalg.nipals import PlsNipals
from latent_stream.linalg.scaling import EPS, column_squares, ratio
from latent_stream.methods.base import Directions, Method, PartialRows, Search, Variables
from latent_stream.methods.pca import KRYLOV_PASSES, OVERSAMPLING
from latent_stream.methods.regression import regression_variables

MAX_HELD_RESPONSES = 64
"""The most responses that the stream solver tests all at once. A rule of thumb: with more, that
costs more than iterating in Y as well as in X."""
_DEFLATED_BELOW = 1e-3
"""X is deflated once this share of its sum of squares is left. A rule of thumb."""
_MAX_DENSE_SIDE = 200
"""The largest side of EᵀF for which all eigenvectors are computed. A rule of thumb: beyond it,
iterating for the leading one alone is quicker."""


@dataclass(frozen=True)
class Pls(Method):
    predicts = has_y_scores = has_own_weights = feels_faint_directions = True
    nipals = PlsNipals
    shortfall = f"{Method.shortfall}, or Y has nothing left for them to fit"

    def fit_complete(self, x: np.ndarray, y: np.ndarray, goal: Goal) -> Components:
        return _nipals(x, y, goal.count)

    def search(self, count: int, m: int, *, found: int, expensive: bool) -> Search:
        """One of three strategies.

        With many responses, directions in X and in Y are refined together, as in MCA. Otherwise
        XᵀY is computed first, and each pass then gives one more component exactly. If that would
        take many expensive passes, spare test vectors make all the components converge together.
        """
        if m > MAX_HELD_RESPONSES:
            return Search(2 * count, 3 * KRYLOV_PASSES, 2 * count, is_two_sided=True)
        if count > KRYLOV_PASSES and expensive:
            width = max(m, count) + OVERSAMPLING
            return Search(width, KRYLOV_PASSES, width, held_responses=m, spare=OVERSAMPLING)
        return Search(max(m, count), count + 1, min(m, count), held_responses=m)

    def directions(self, rows: PartialRows, goal: Goal) -> Directions:
        model = self.fit_partial(rows, goal)
        found = Directions.in_x(model, _strongest_left(rows.x, model, rows.search.spare))
        if not rows.search.is_two_sided:
            return found
        sizes = np.sqrt(column_squares(model.y_loadings))
        return replace(
            found,
            y=ratio(model.y_loadings, sizes),
            lengths=np.append(found.lengths, found.lengths * sizes),
            needed_from=np.tile(found.needed_from, 2),
        )

    def flops(self, k: int, p: int, m: int, count: int) -> float:
        """The operations of one factorisation, and of EᵀF and two sweeps for each component."""
        return 2 * k * min(k, p + m) ** 2 + 4 * count * k * min(k, p) * min(k, m)

    def variables(self, model: Components, whole: Components, prepared: Prepared) -> Variables:
        yield from regression_variables(model, whole, prepared)
        yield "vip", diagnostics.vip(model, int((~prepared.x.masked).sum()))

    def y_scores(self, model: Components, y: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return y_scores(model.y_loadings, y, scores)


def y_scores(q: np.ndarray, y: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The Y scores U (n, A), from the Y loadings q (m, A), prepared y (n, m) and X's scores (n, A).

    Each is u = Fq/qᵀq, with F what the earlier components leave of y. A row with gaps is regressed
    on its observed responses alone.
    """
    products = q.T @ q
    u = ratio(y @ q - scores @ np.triu(products, 1), products.diagonal())
    gappy = np.flatnonzero(np.isnan(y.sum(1)))
    if gappy.size:
        observed = Observed(y[gappy])
        for a in range(q.shape[1]):
            u[gappy, a] = observed.regress_rows(q[:, a], scores[gappy, :a], q[:, :a])[0]
    return u


def _strongest_left(x: np.ndarray, model: Components, count: int) -> np.ndarray:
    """The `count` strongest directions of x that a model leaves.

    Once the stream solver has tested all of X's strong directions, every component converges at
    once instead of one in each pass.
    """
    if not count or len(x) <= len(model):
        return np.zeros((x.shape[1], 0))
    rest = np.linalg.qr(x @ model.projection, mode="complete")[0][:, len(model) :]
    left, singular = left_singular(rest.T @ DualForm.of(x).matrix, Goal(count))
    return ((rest @ left / singular).T @ x).T


def _nipals(x: np.ndarray, y: np.ndarray, count: int) -> Components:
    """NIPALS on x (k, p) and y (k, m). With E and F what the earlier components leave of them:

    w = the leading left singular vector of EᵀF, t = Ew, p = Eᵀt/tᵀt, q = Fᵀt/tᵀt,
    and then E ← E − tpᵀ and F ← F − tqᵀ.

    E is x with the earlier scores projected out. So t is xw with them projected out, and Eᵀ acts as
    xᵀ does on t and on F. That takes two sweeps over x for each component, where deflating takes
    seven. E replaces x only once it is much smaller, so that weak components keep their digits.
    """
    x_norm, y_norms = np.linalg.norm(x), np.sqrt(column_squares(y))
    count = min(count, *x.shape)
    w, p, q = (np.zeros((side.shape[1], count)) for side in (x, x, y))
    tt, unit_scores = np.zeros(count), np.zeros((len(x), count))
    f, cross, e_squares, x_squares = y, (y.T @ x).T, x_norm**2, x_norm**2
    for a in range(count):
        cross = _projected_out(cross, w[:, :a])
        # Errors of about ε|X| in E and ε|y| in a column f of F give ε(|X||f| + |E||y|) in Eᵀf. A
        # column under four times that, a rule of thumb, is only rounding and must not steer w.
        rounding = 4 * EPS * (x_norm * np.sqrt(column_squares(f)) + np.sqrt(e_squares) * y_norms)
        cross[:, column_squares(cross) <= rounding**2] = 0
        unexplained = column_squares(f) > (NEGLIGIBLE * y_norms) ** 2
        if not (cross.any(0) & unexplained).any():
            break
        w[:, a] = _leading_direction(cross)
        del cross  # with a wide y, it is as large as x
        t = _projected_out(x @ w[:, a], unit_scores[:, :a])
        if t @ t <= (NEGLIGIBLE * x_norm) ** 2:
            break
        tt[a], unit_scores[:, a] = t @ t, t / np.linalg.norm(t)
        q[:, a], f = t @ f / tt[a], _projected_out(f, unit_scores[:, : a + 1])
        products = (np.vstack([t, f.T]) @ x).T
        p[:, a], cross = products[:, 0] / tt[a], products[:, 1:]
        del products  # so that it is freed with `cross`, which is a view of it
        e_squares -= tt[a] * (p[:, a] @ p[:, a])
        if e_squares < _DEFLATED_BELOW * x_squares:
            x = _projected_out(x, unit_scores[:, : a + 1])
            cross[:], e_squares = (f.T @ x).T, np.vdot(x, x)
            x_squares = e_squares
    found = Components(w, p, q, q * np.sqrt(tt), tt, tt * column_squares(p))
    return found.first(int(np.count_nonzero(tt)))


def _projected_out(vectors: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """The vectors less their parts along an orthonormal basis. Twice is enough for rounding."""
    rest = vectors - basis @ (basis.T @ vectors)
    rest -= basis @ (basis.T @ rest)
    return rest


def _leading_direction(cross: np.ndarray) -> np.ndarray:
    """The leading left singular vector of EᵀF, which is what NIPALS's inner loop converges to.

    To spare a copy, this rescales `cross` in place.
    """
    cross /= max(cross.max(), -cross.min())
    if min(cross.shape) > _MAX_DENSE_SIDE:
        from scipy.sparse.linalg import LinearOperator, svds

        # Given a matrix, SciPy 1.15 puts it in a reference cycle, which outlives the call.
        operator = LinearOperator(cross.shape, cross.dot, cross.T.dot, dtype=cross.dtype)
        right = svds(operator, k=1, tol=0, random_state=0)[2][0]
    elif cross.shape[1] <= len(cross):
        right = np.linalg.eigh(cross.T @ cross)[1][:, -1]
    else:
        right = np.linalg.eigh(cross @ cross.T)[1][:, -1] @ cross
    direction = cross @ right
    return direction / np.linalg.norm(direction)

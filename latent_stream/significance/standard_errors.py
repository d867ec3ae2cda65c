"""The whole bootstrap, in as few batches of replicates as the memory allows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from latent_stream.engine.reduction import Passes
from latent_stream.linalg.components import Components
from latent_stream.significance.bootstrap import Bootstrap, Draws, rescalings
from latent_stream.significance.dependence import Units
from latent_stream.significance.loadings import BackProjection, Spread, precision


@dataclass(frozen=True)
class Machine:
    room: Callable[[int], int]
    """Measures the bytes that the budget has free beside the threads of a pass, each of which
    holds its block, its tiles and as many more bytes as are given."""
    n_threads: int
    """The threads of a pass."""
    blas_threads: int
    """The threads of a large product between passes."""


def standard_errors(
    bootstrap: Bootstrap, model: Components, units: Units, machine: Machine
) -> Passes[dict[str, np.ndarray]]:
    """The variables `explained_variance_se` and `loadings_se` of the model."""
    sizes, method, stored = bootstrap.sizes, bootstrap.method, bootstrap.stored
    n, count, wanted = bootstrap.n_samples, len(model), sizes.settings.bootstrap
    dtype = precision(stored.prepared.x_total, model.score_squares, n)
    by_columns = bootstrap.holds_all and n < (machine.n_threads + 1) * count * wanted
    spread = Spread(np.zeros((2, count, stored.prepared.p)))
    room = machine.room(sizes.working_bytes)

    # Half of the room is for what each replicate of a batch keeps, and half for the work on it.
    each = sizes.replicate_bytes(machine.n_threads)
    if by_columns:
        each += (8 + 2 * dtype.itemsize) * n * count * sizes.reduces_x
    else:
        each += sizes.loadings_bytes(machine.n_threads, dtype.itemsize) // 2
    moments = sizes.moments_bytes(0 if bootstrap.holds_all else machine.n_threads)
    size = max(room // 2 // each - 1, 1)

    for start in range(0, wanted, size):
        draws = Draws(units, units.counts(sizes.settings.seed, range(wanted)[start : start + size]))
        factors = yield from rescalings(stored, draws, sizes)
        replicates = yield from bootstrap.replicates(draws, factors, max(room // 2 // moments, 1))
        spread.begin(replicates)
        duals = np.hstack([own.duals for own in replicates])
        back = BackProjection(stored, draws, duals, factors[0], dtype)
        if not sizes.reduces_x:
            spread.add(np.array([own.loadings.T for own in replicates]), slice(None))
        elif by_columns:
            yield from back.by_columns(
                spread, bootstrap.held, machine.room(0), machine.blas_threads
            )
        elif bootstrap.holds_all:
            yield from back.by_rows(spread, bootstrap.held.same_samples)
        else:
            yield from back.by_rows(spread, bootstrap.subspace.reduced)
        del draws, factors, replicates, duals, back

    explained, loadings = spread.standard_errors(
        unit_length=not method.has_own_weights, is_regression=not method.loads_on_y_scores
    )
    # A bootstrap of k units has (k − 1)/k of the variance, as a variance with the divisor k has.
    factor = math.sqrt(len(units) / (len(units) - 1))
    return {"explained_variance_se": explained * factor / (n - 1), "loadings_se": loadings * factor}

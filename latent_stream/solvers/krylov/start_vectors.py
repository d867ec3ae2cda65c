"""The vectors that the stream solver multiplies by, other than the model's own directions."""

from __future__ import annotations

import math

import numpy as np

from latent_stream.config import Config
from latent_stream.engine.reduction import ROWS, Passes
from latent_stream.errors import InputError
from latent_stream.linalg.components import Components
from latent_stream.linalg.decompositions import Goal
from latent_stream.linalg.dual_form import leading_components
from latent_stream.linalg.vector_products import VectorProducts
from latent_stream.solvers.krylov.block_width import best_width, is_tried_first, widest_block
from latent_stream.solvers.problem import REST, Fallback, Problem, Subset
from latent_stream.solvers.row_moments import WarmStart
from latent_stream.solvers.shape import Shape

Q_VECTORS = 8
"""Random vectors that estimate the variance of Q, where no scoring pass measures it.
A rule of thumb: more give a steadier limit, and widen one pass."""
_BLUR = 0.1
"""The length of the random part of a guessed direction, which lets in components that the first
blocks lack. A rule of thumb."""
_SLOW_PASSES = 8
"""The most passes that a first look predicts: those of eigenvalues that fall as 1/i. The noise of a
few rows can make a spectrum look flatter than it is."""
_ROUNDING = 1e-14
"""Eigenvalues of TᵀT under this share of the largest are mostly rounding."""


def first_vectors(
    problem: Problem, subset: Subset, generator: np.random.Generator
) -> Passes[tuple[np.ndarray, bool]]:
    """The test vectors of the first pass, and whether any is purely random."""
    shape, search = problem.shape, problem.shape.search
    guessed = (yield from _guess(problem, subset, generator)) if shape.has_warm_start else None
    count = search.width * search.has_spare_vectors
    test_vectors = random_vectors(shape, count, generator) if guessed is None else guessed
    if search.held_responses:
        test_vectors = np.vstack([response_vectors(shape), test_vectors])
    return np.asfortranarray(test_vectors), count > 0 and guessed is None


def _guess(
    problem: Problem, subset: Subset, generator: np.random.Generator
) -> Passes[np.ndarray | None]:
    """A warm start: random vectors turned towards the leading directions of the first few blocks.

    That saves a pass, and the spectrum of those blocks says how many vectors to use. It returns
    None where the blocks are over a quarter of the data or have too few directions.
    """
    shape, layout, p = problem.shape, problem.plan.layout, problem.shape.p
    grid, is_held = layout.read_plans[ROWS].grid, bool(layout.hold)
    count = widest_block(shape, problem.plan.basis, is_held=is_held)
    stop = grid.advance(0, max(layout.n_threads, math.ceil(3 * count / grid.cells)))
    if 4 * stop > grid.extent:
        return None
    test_vectors = random_vectors(shape, count, generator)
    summary = (yield WarmStart(subset, test_vectors=test_vectors, stop=stop)).pop(REST)
    try:
        factor = summary.prepare(problem.with_model(missing="drop"), subset).factor[:p]
    except InputError:  # these blocks may be empty or constant
        return None
    leading = _leading_components(summary.moments.product, factor)
    if len(leading) < shape.search.width:
        return None
    count, passes = best_width(shape, leading.x_explained, is_held=is_held)
    passes = min(passes, _SLOW_PASSES) + shape.config.output.scores
    if is_tried_first(shape) and passes > problem.plan.patience:
        raise Fallback(problem.plan.others[0], "The spectrum falls slowly")
    test_vectors = test_vectors[:count] * (_BLUR / np.linalg.norm(test_vectors[0]))
    test_vectors[:, :p] += leading.weights[:, :count].T
    test_vectors[:, :p] *= np.where(factor > 0, factor, np.median(factor[factor > 0]))
    return test_vectors


def _leading_components(sums: VectorProducts, factor: np.ndarray) -> Components:
    """The PCA of UᵀX, where U is an orthonormal basis of the scores behind these sums."""
    squares, mix = np.linalg.eigh(sums.squares)
    mix /= np.sqrt(squares.clip(_ROUNDING * squares[-1]))
    rows = mix.T @ sums.products[:, : len(factor)]
    rows *= factor
    return leading_components(rows, Goal(len(rows)))


def response_vectors(shape: Shape) -> np.ndarray:
    """One unit vector for each column of Y, whose products are YᵀX and YᵀY."""
    return np.eye(shape.m, shape.p + shape.m, shape.p)


def random_vectors(shape: Shape, count: int, generator: np.random.Generator) -> np.ndarray:
    """Over X's columns, and in a two-sided search every other one over Y's."""
    test_vectors = generator.random((shape.p + shape.m, count)).T
    test_vectors -= 0.5
    on_y = np.zeros(count, bool)
    on_y[1::2] = shape.search.is_two_sided
    test_vectors[on_y, : shape.p] = test_vectors[~on_y, shape.p :] = 0
    return test_vectors


def needs_q_vectors(config: Config) -> bool:
    """Whether the classical Q limit is wanted without a scoring pass."""
    return config.limits.method == "classical" and not config.output.scores


def q_vectors(shape: Shape, generator: np.random.Generator) -> np.ndarray:
    """Vectors V of random signs, with E[VᵀV] = I on X's columns. For few columns V is I itself."""
    p, width = shape.p, shape.p + shape.m
    if p <= 2 * Q_VECTORS:
        return np.eye(p, width)
    signs = generator.integers(2, size=(Q_VECTORS, width), dtype=np.int8) * 2 - 1
    signs[:, p:] = 0
    return signs / math.sqrt(Q_VECTORS)

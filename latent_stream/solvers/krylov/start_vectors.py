"""The vectors that the stream solver multiplies by, other than the model's own directions."""

from __future__ import annotations

import math

import numpy as np

from latent_stream.config import Config
from latent_stream.engine.reduction import ROWS, Passes
from latent_stream.errors import InputError
from latent_stream.linalg.decompositions import Goal
from latent_stream.linalg.dual_form import leading_components
from latent_stream.solvers.problem import REST, Problem, Subset
from latent_stream.solvers.row_moments import WarmStart
from latent_stream.solvers.shape import Shape

Q_VECTORS = 8
"""Random vectors that estimate the variance of Q, where no scoring pass measures it.
A rule of thumb: more give a steadier limit, and widen one pass."""
_BLUR = 0.1
"""The length of the random part of a guessed direction, which lets in components that the first
blocks lack. A rule of thumb."""


def first_vectors(
    problem: Problem, subset: Subset, generator: np.random.Generator
) -> Passes[tuple[np.ndarray, bool]]:
    """The test vectors of the first pass, and whether any is purely random."""
    shape, search = problem.shape, problem.shape.search
    count = search.width if search.spare or not search.held_responses else 0
    test_vectors, is_guessed = random_vectors(shape, count, generator), False
    if count and shape.has_expensive_passes and not search.is_two_sided:
        is_guessed = yield from _guess(problem, subset, test_vectors)
    if search.held_responses:
        test_vectors = np.asfortranarray(np.vstack([response_vectors(shape), test_vectors]))
    return test_vectors, count > 0 and not is_guessed


def _guess(problem: Problem, subset: Subset, test_vectors: np.ndarray) -> Passes[bool]:
    """A warm start: turn random vectors towards the leading directions of the first few blocks.

    That saves a pass. Returns False, and leaves the vectors alone, where those blocks are over a
    quarter of the data or have too few directions.
    """
    layout, p = problem.plan.layout, problem.shape.p
    grid = layout.read_plans[ROWS].grid
    stop = grid.advance(0, max(layout.n_threads, math.ceil(3 * len(test_vectors) / grid.cells)))
    if 4 * stop > grid.extent:
        return False
    summary = (yield WarmStart(subset, test_vectors=test_vectors, stop=stop)).pop(REST)
    try:
        factor = summary.prepare(problem.with_model(missing="drop"), subset).factor[:p]
    except InputError:  # these blocks may be empty or constant
        return False
    products = summary.moments.product.products[:, :p]
    products *= factor
    directions = leading_components(products, Goal(len(test_vectors))).weights.T
    if len(directions) < len(test_vectors):
        return False
    test_vectors *= _BLUR / np.linalg.norm(test_vectors[0])
    test_vectors[:, :p] += directions
    test_vectors[:, :p] *= np.where(factor > 0, factor, np.median(factor[factor > 0]))
    return True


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

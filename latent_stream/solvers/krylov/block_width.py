"""How many test vectors to multiply at once. More make each pass dearer, and the passes fewer."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from latent_stream.coords import labels
from latent_stream.methods.base import Search
from latent_stream.preprocessing.steps import final_baselines
from latent_stream.solvers.base import FLOPS, SWEEP_RATE
from latent_stream.solvers.shape import Shape

BLOCKS_IN_BASIS = 4
"""A block is widened only as far as the basis holds this many. With fewer, the restarts of the
basis cost the pass that widening was to save."""
_MOST_VECTORS = 128
"""A rule of thumb. Where eigenvalues fall as 1/i, twice as many would save less than a pass."""
_DIGITS = 7
"""The digits that the passes must add to those of a warm start."""
FEWEST_PASSES = 3
"""The first pass, and the two that it takes to measure the rate at which the residuals fall."""
_FEW_CHUNKS = 16
"""With more chunks of rows than this, a first look on two threads reads under an eighth of them."""


def _overhead(shape: Shape, *, is_held: bool) -> float:
    """What it costs a pass to read and centre the data, counted in test vectors."""
    stored = [] if is_held else [f for f in shape.inputs.matrix.x if not f.array.in_memory]
    seconds = sum(f.nbytes / f.array.read_rate for f in stored)
    return (seconds / (shape.n * shape.p) + 3 / SWEEP_RATE) * FLOPS / 4


def widest_block(shape: Shape, basis: float = np.inf, *, is_held: bool = False) -> int:
    """The most test vectors that a pass may get from `best_width`.

    Vectors that cost more than the reading seldom pay. A first look must also find as many
    directions, in a small part of the rows.
    """
    if not shape.has_warm_start:
        return shape.search.width
    worth = _overhead(shape, is_held=is_held) + shape.count
    most = min(worth, basis / BLOCKS_IN_BASIS, _MOST_VECTORS, shape.rank / 24)
    return max(int(most), shape.search.width)


def best_width(shape: Shape, eigenvalues: np.ndarray, *, is_held: bool) -> tuple[int, float]:
    """The quickest number of test vectors, given X's leading `eigenvalues`, and the time it takes.

    That time is counted in passes of the fewest vectors. With b vectors, A components and
    ρ = λ_b/λ_A, block Krylov iteration shrinks the error by the factor
    (1 − √(1 − ρ))/(1 + √(1 − ρ)) in each pass, as a Chebyshev polynomial does.
    """
    widths = np.arange(shape.search.width, len(eigenvalues) + 1)
    root = np.sqrt(1 - (eigenvalues[widths - 1] / eigenvalues[shape.count - 1]).clip(1e-9, 0.999))
    passes = np.maximum(_DIGITS / np.log10((1 + root) / (1 - root)), FEWEST_PASSES)
    costs = _overhead(shape, is_held=is_held) + widths
    best = np.argmin(passes * costs)
    return int(widths[best]), float(passes[best] * costs[best] / costs[0])


def is_field(shape: Shape) -> bool:
    """Whether the data is wide and its samples are times, so that its spectrum likely falls slowly.

    A first look cannot tell. It reads consecutive samples, which are alike, and so it finds a steep
    spectrum.
    """
    has_times = any(map(labels.is_time, shape.inputs.samples.coords.values()))
    return shape.n < shape.p and (has_times or bool(final_baselines(shape.inputs.steps)))


def is_tried_first(shape: Shape) -> bool:
    """Whether the solver may count on its fewest passes, and give way if the first look says no.

    That needs a look that wastes little: it must come before any pass, and read only a few of the
    chunks. Tall data is left out, since its moments also serve the next run.
    """
    is_early = shape.has_warm_start and not shape.learning_steps and not is_field(shape)
    return is_early and shape.n < shape.p and len(shape.inputs.matrix.chunk_rows()) > _FEW_CHUNKS


def widened(search: Search, n_vectors: int) -> Search:
    """The search that goes on from a first pass with this many test vectors."""
    more = max(n_vectors - search.held_responses - search.width, 0)
    return replace(search, width=search.width + more, spare=search.spare and search.spare + more)

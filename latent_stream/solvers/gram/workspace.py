"""The memory that fitting rows in dual form takes, by either route of the gram solver.

The counts of n × n arrays were measured with tracemalloc, on falling and on flat spectra.
"""

from __future__ import annotations

from latent_stream.solvers.shape import Shape


def workspace_bytes(shape: Shape) -> int:
    """What a method takes beside the rows that it fits.

    A dense eigendecomposition takes two arrays. A wide Y adds XᵀY, and PLS deflates that and Y.
    Its count includes one more, since the resident memory was measured to exceed the arrays.
    """
    arrays = 2 if shape.m <= shape.n else 8 if shape.method.predicts else 3
    return 8 * arrays * shape.n * min(shape.n, shape.p)


def refitting_bytes(shape: Shape) -> int:
    """What the refits for held-out limits take beside the rows: two copies of those, and a fit."""
    rows = 8 * shape.n * (min(shape.n, shape.p) + min(shape.n, shape.m))
    return (2 * rows + workspace_bytes(shape)) * shape.config.holds_samples_out

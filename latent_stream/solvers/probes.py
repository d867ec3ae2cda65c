"""The vectors that the stream solver multiplies by, other than the model's own directions."""

from __future__ import annotations

import math

import numpy as np

from latent_stream.engine.costs import SPREAD_PROBES, Shape


def first_probes(shape: Shape, generator: np.random.Generator) -> np.ndarray:
    if not shape.probes_all_responses:
        return random_probes(shape, shape.probes, generator)
    count = shape.probes - shape.m if shape.spare_probes else 0
    return np.vstack([response_probes(shape), random_probes(shape, count, generator)])


def response_probes(shape: Shape) -> np.ndarray:
    return np.eye(shape.m, shape.p + shape.m, shape.p)


def random_probes(shape: Shape, count: int, generator: np.random.Generator) -> np.ndarray:
    """Over X's columns, and for PLS on many responses every other one over Y's."""
    probes = generator.random((count, shape.p + shape.m))
    probes -= 0.5
    on_y = np.zeros(count, bool)
    on_y[1::2] = shape.is_pls and not shape.probes_all_responses
    probes[on_y, : shape.p] = probes[~on_y, shape.p :] = 0
    return probes


def spread_probes(shape: Shape, generator: np.random.Generator) -> np.ndarray:
    """Probes V with VᵀV ≈ I on X's columns."""
    p, width = shape.p, shape.p + shape.m
    if p <= 2 * SPREAD_PROBES:
        return np.eye(p, width)
    signs = generator.integers(2, size=(SPREAD_PROBES, width), dtype=np.int8) * 2 - 1
    signs[:, p:] = 0
    return signs / math.sqrt(SPREAD_PROBES)

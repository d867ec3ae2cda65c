"""The weights and the classes of the samples."""

from __future__ import annotations

import numpy as np

from latent_stream.coords.segments import SEGMENT, segments
from latent_stream.errors import InputError
from latent_stream.io.arrays import Indicators
from latent_stream.matrix.chunk_grid import cut
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.matrix.data_matrix import DataMatrix
from latent_stream.matrix.field import Field, taken
from latent_stream.matrix.selection import Selected

_MAX_HELD_BYTES = 2**24
_MAX_LAZY_CHUNK_BYTES = 2**22
"""Sample weights past `_MAX_HELD_BYTES` stay in their store if its chunks are no larger than this.
A larger chunk would be decoded again for many blocks. Both sizes are rules of thumb."""


def sample_weights(x: Selected, name: str, samples: Coordinates) -> Field:
    """The variable `name` of X's source, after checking all its values."""
    x.source.require(name, "x.sample_weights")
    field = x.field(name, samples.sizes)
    if field.feature_dims:
        raise InputError(
            f"x.sample_weights must lie on the sample dimensions only, but '{name}' also has "
            f"{', '.join(field.feature_dims)}."
        )
    if field.nbytes <= _MAX_HELD_BYTES or field.array.chunk_bytes > _MAX_LAZY_CHUNK_BYTES:
        field = field.loaded()
    for region in cut(samples.sizes, [field], 4 * SEGMENT, 16 * SEGMENT).regions():
        weights = field.packing.decode(field.read_stored(region))
        if not (np.isfinite(weights) & (weights >= 0)).all():
            raise InputError(
                f"The sample weights '{name}' must be finite and not negative. "
                "Give 0 to a sample that should not count."
            )
    return field


def share_with_a_class(matrix: DataMatrix) -> float:
    """The share of the samples that have a class, or 1 if Y holds no classes."""
    if not (matrix.y and isinstance(array := matrix.y[0].array, Indicators)):
        return 1
    codes = array.codes
    for axis, own in zip(range(codes.ndim), matrix.y[0].indexers.values(), strict=False):
        if len(own) < codes.shape[axis]:  # only some months are chosen
            codes = codes.take(own, axis)
    parts = segments(codes.reshape(-1))
    return sum(int(np.count_nonzero(part >= 0)) for _, part in parts) / codes.size


def class_numbers(matrix: DataMatrix, rows: np.ndarray) -> np.ndarray:
    """The class of each of these rows, counted from 0, or −1. Y must hold classes."""
    (field,) = matrix.y
    assert isinstance(field.array, Indicators)
    index = dict(
        zip(matrix.samples, np.unravel_index(rows, tuple(matrix.samples.values())), strict=True)
    )
    stored = tuple(taken(own, index[dim]) for dim, own in field.indexers.items() if dim in index)
    return field.array.codes[stored].astype(np.intp)

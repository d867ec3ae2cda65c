"""Places on the globe as points on the unit sphere, where neither a pole nor a seam is special."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike


def unit_vectors(latitude: ArrayLike, longitude: ArrayLike) -> np.ndarray:
    """The points (..., 3) at these degrees north and east, which are broadcast together."""
    north, east = np.radians(np.broadcast_arrays(latitude, longitude), dtype=float)
    return np.stack([np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)], -1)


def cell_sizes(points: np.ndarray) -> list[np.ndarray]:
    """For a grid of points (..., k), each one's distance to its nearer neighbour along each axis.

    It is 0 where there is no neighbour at another place.
    """
    sizes = []
    for axis in range(points.ndim - 1):
        steps = np.linalg.norm(np.diff(points, axis=axis, prepend=np.nan, append=np.nan), axis=-1)
        steps[steps == 0] = np.nan
        sizes.append(np.nan_to_num(np.fmin(np.delete(steps, 0, axis), np.delete(steps, -1, axis))))
    return sizes

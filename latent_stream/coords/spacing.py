"""The geometry of a numeric axis: its precision, its gaps, its cells, and longitude as a circle."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_NEIGHBOURS = 5
_JUMP = 1.5
"""A step is a gap if it is `_JUMP` times as long as the `_NEIGHBOURS` steps on each side. One
absent label doubles a step, and the factor lies halfway to that."""


def smallest_step(labels: np.ndarray) -> float:
    """The least distance between two different labels. It is infinite if there are not two."""
    known = np.unique(labels[np.isfinite(labels)]).astype(np.float64)
    return float(np.diff(known).min(initial=np.inf))


def rounding(labels: np.ndarray) -> float:
    """How far floats may lie from the values that were meant, without reaching a neighbour.

    Labels that float32 holds exactly may have been rounded to it, whatever their type is now.
    """
    known = labels[np.isfinite(labels)]
    largest, step = float(np.abs(known).max(initial=0)), smallest_step(known)
    is_single = largest < 1e38 and np.array_equal(known, known.astype(np.float32))
    precision = np.finfo(np.float32).eps if is_single and (known % 1).any() else 1e-13
    return min(float(precision) * largest, step / 4)


def is_monotonic(labels: np.ndarray) -> bool:
    return bool((labels[1:] > labels[:-1]).all() or (labels[1:] < labels[:-1]).all())


def gaps(labels: np.ndarray, longest_step: float = np.inf) -> np.ndarray:
    """(n − 1,): which steps of a monotonic axis jump over labels that are absent.

    A lasting change of resolution is no gap. Each side is judged by its second longest step, so
    that one more gap nearby does not hide this one. A step above `longest_step` is always a gap.
    """
    steps = np.abs(np.diff(labels.astype(np.float64)))
    if not steps.size:
        return np.zeros(0, bool)
    padded = np.pad(steps, _NEIGHBOURS, constant_values=steps.min())
    usual = np.sort(sliding_window_view(padded, _NEIGHBOURS), axis=1)[:, -2]
    usual = np.maximum(usual[: len(steps)], usual[_NEIGHBOURS + 1 :])
    return (steps > _JUMP * usual) | (steps > 1.01 * longest_step)


def cell_edges(labels: np.ndarray, longest_step: float = np.inf) -> np.ndarray:
    """(n, 2): where each cell of a monotonic axis begins and ends.

    Neighbours meet midway. At an end or a gap, a cell reaches as far as on its other side.
    """
    labels = labels.astype(np.float64)
    steps = np.where(gaps(labels, longest_step), np.nan, np.diff(labels))
    sides = np.column_stack([np.r_[np.nan, steps], np.r_[steps, np.nan]])
    sides = np.where(np.isnan(sides), sides[:, ::-1], sides)
    lone = min(smallest_step(labels), longest_step) * (1 if labels[-1] >= labels[0] else -1)
    return labels[:, None] + np.nan_to_num(sides, nan=lone if np.isfinite(lone) else 1) * [
        -0.5,
        0.5,
    ]


def unbroken(longitudes: np.ndarray) -> np.ndarray:
    """Longitudes moved by whole turns, so that the circle is cut where it has its widest gap.

    So 280, 340, 0 and 40 become −80, −20, 0 and 40. They stay as they are if that is no narrower.
    """
    east = longitudes.astype(np.float64) % 360
    known = np.unique(east[np.isfinite(east)])
    if len(known) < 2:
        return longitudes
    widths = np.diff(known, append=known[0] + 360)
    if 360 - widths.max() > np.nanmax(longitudes) - np.nanmin(longitudes) - widths.max() / 4:
        return longitudes
    return np.where(east > known[widths.argmax()], east - 360, east)

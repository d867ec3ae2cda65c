"""Which of the selected samples train: not those that monitoring leaves out, nor too old ones."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import xarray as xr

from latent_stream.coords.durations import Duration
from latent_stream.coords.labels import among, is_time
from latent_stream.coords.segments import SEGMENT, loaded
from latent_stream.coords.selecting import matching
from latent_stream.coords.timeline import step_of
from latent_stream.errors import InputError
from latent_stream.matrix.coordinates import Coordinates

_STEPS_PER_WINDOW = 10
"""A window's start moves in steps of this part of its length. Between two steps the training
samples only grow, so a fit reads just the new ones."""


@dataclass(frozen=True)
class LeftOut:
    """Samples that must not train, by their labels on the first sample dimension.

    The labels of a dimension that has none are its positions.
    """

    labels: np.ndarray
    before: str | int | float | None = None
    """All samples before this label are left out too. It is written as in `select`."""
    after: np.ndarray | None = None
    """(1,): and so are all that follow this label."""

    def allows(self, labels: np.ndarray, dim: str) -> np.ndarray:
        """Which samples with these labels may train."""
        what = f"'{dim}' of x.store with the log"
        allowed = (
            ~among(labels, self.labels, what) if self.labels.size else np.ones(len(labels), bool)
        )
        if self.before is not None:
            try:
                allowed &= matching(labels, {"from": self.before}, f"normal.{dim}")
            except InputError:
                raise InputError(
                    f"x.store has no sample from {self.before} on, where the accepted normal "
                    "begins. Add those samples to it, or make it the live input."
                ) from None
        if self.after is not None and (at := np.flatnonzero(among(labels, self.after, what))).size:
            allowed[at[-1] + 1 :] = False
        return allowed


def training_positions(
    samples: Coordinates, window: int | str | None, left_out: LeftOut | None
) -> tuple[np.ndarray | None, int]:
    """The positions on the first dimension that train, or None for all, and how many samples
    `left_out` has taken from among them.

    A window counts the samples that train, so a long fault does not empty it.
    """
    if window is None and left_out is None:
        return None, 0
    dim, n = samples.dims[0], samples.shape[0]
    axis, allowed = samples.axis(dim), np.ones(n, bool)
    if left_out:
        allowed = left_out.allows(np.arange(n) if axis is None else loaded(axis), dim)
    positions = np.flatnonzero(allowed)
    if not positions.size:
        raise InputError(
            "Every sample of x.store is in an episode or has a data alarm, so none can train. "
            "If they are normal, say so with `latent-stream accept`."
        )
    if window is not None:
        length = _window_length(window, axis)
        step = max(length // _STEPS_PER_WINDOW, 1)
        positions = positions[max(len(positions) - length, 0) // step * step :]
    n_left_out = (n - int(positions[0]) - len(positions)) * (samples.size // n)
    return (positions if len(positions) < n else None), n_left_out


def _window_length(window: int | str, axis: xr.Variable | None) -> int:
    """The number of samples in a window. A duration is divided by their usual distance."""
    length = window
    if isinstance(length, str):
        duration = Duration.parse(length, "x.window")
        if axis is None or not is_time(axis):
            raise InputError(
                f"x.window = {window!r} is a duration, and the samples have no dates. Give a count."
            )
        step = step_of(axis[-SEGMENT:])
        usual = step.mean_seconds if isinstance(step, Duration) else 0
        if usual <= 0:
            raise InputError("x.window as a duration needs dates that rise. Give a count.")
        length = round(duration.mean_seconds / usual)
    if length < 2:
        raise InputError(f"x.window = {window!r} holds fewer than two samples. Make it longer.")
    return length

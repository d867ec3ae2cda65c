"""Which of the selected samples train: not those that monitoring leaves out, nor too old ones."""

from __future__ import annotations

from typing import Protocol

import xarray as xr

from latent_stream.coords.durations import Duration
from latent_stream.coords.labels import is_time
from latent_stream.coords.segments import SEGMENT
from latent_stream.coords.spans import Spans
from latent_stream.coords.timeline import step_of
from latent_stream.errors import InputError
from latent_stream.matrix.coordinates import Coordinates

_STEPS_PER_WINDOW = 10
"""A window's start moves in steps of this part of its length. Between two steps the training
samples only grow, so a fit reads just the new ones."""


class LeftOut(Protocol):
    """Samples that must not train. `monitoring/learning.py` finds them in a log."""

    @property
    def before(self) -> str | int | float | None:
        """The label before which all samples are left out, if any."""

    def allowed(self, samples: Coordinates) -> Spans:
        """The positions on the first dimension of these samples that may train."""


def training_positions(
    samples: Coordinates, window: int | str | None, left_out: LeftOut | None
) -> tuple[Spans | None, int]:
    """The positions on the first dimension that train, or None for all, and how many samples
    `left_out` has taken from among them.

    A window counts the samples that train, so a long fault does not empty it.
    """
    if window is None and left_out is None:
        return None, 0
    n = samples.shape[0]
    chosen = left_out.allowed(samples) if left_out else Spans.of([range(n)])
    if not chosen:
        raise InputError(
            "Every sample of x.store is in an episode or has a data alarm, so none can train. "
            "If they are normal, say so with `latent-stream accept --from`."
        )
    if window is not None:
        length = _window_length(window, samples.axis(samples.dims[0]))
        step = max(length // _STEPS_PER_WINDOW, 1)
        chosen = chosen.within(int(chosen.at(max(len(chosen) - length, 0) // step * step)), n)
    n_left_out = (n - int(chosen.starts[0]) - len(chosen)) * (samples.size // n)
    return (chosen if len(chosen) < n else None), n_left_out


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

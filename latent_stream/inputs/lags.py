"""The `lag` step: each sample with the earlier ones as further features.

It changes the shape of X, so it is taken when the inputs are put together, before the other steps.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from latent_stream.coords import labels
from latent_stream.coords.headroom import reserve
from latent_stream.coords.timeline import (
    BYTES_PER_LABEL,
    Timeline,
    TimeStep,
    check_rising,
    clock,
    clock_length,
    counts_time,
    step_of,
)
from latent_stream.errors import InputError
from latent_stream.inputs.kept_rows import InputEnd, KeptRows
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.data_matrix import DataMatrix
from latent_stream.matrix.lagged import LAG, lagged, with_lags
from latent_stream.matrix.preceded import preceded
from latent_stream.matrix.selection import NoOverlapError, Selected

LAG_STEP = "latent_stream_lag_step"
"""The attribute of a model's samples that says how long one lag is."""
_SETTING = "The lag step"


def record_step(x: Selected, samples: Coordinates) -> TimeStep | None:
    """The step of X as it is stored, before any selection. None where positions count."""
    if (name := _time_coordinate(samples)) is None:
        return None
    stored = x.stored_labels(name)
    if labels.is_time(stored):
        check_rising(stored, _SETTING)
    return step_of(stored) if counts_time(stored) else None


def _time_coordinate(samples: Coordinates) -> str | None:
    """The labels of the time dimension, or else the only dates along it."""
    dim = samples.time_dim
    dated = [n for n, c in samples.coords.items() if c.dims == (dim,) and labels.is_time(c)]
    if dim not in dated and len(dated) == 1:
        return dated[0]
    return dim if samples.axis(dim) is not None else None


def _measured_axis(samples: Coordinates, step: TimeStep) -> xr.Variable | None:
    """The samples' labels in time, if they are of the kind that the step measures."""
    if (name := _time_coordinate(samples)) is None:
        return None
    axis = samples.period(name)
    return axis if labels.is_time(axis) != isinstance(step, float) else None


def _may_use(kept: KeptRows, samples: Coordinates) -> bool:
    """Whether the rows fit in front of these samples. If not, the log refuses the samples."""
    is_alike = kept.values.shape[1] * samples.shape[0] == samples.size
    return is_alike and samples.time_dim == samples.dims[0]


def _within_reach(kept: KeptRows, first: xr.Variable, step: TimeStep, reach: int) -> KeptRows:
    """The kept rows that are at most `reach` steps before the label `first`."""
    time = clock(first, step)[0]
    rows = kept.before(time, reach)
    return rows[np.round((time - rows.times) / clock_length(step)) <= reach]


def input_end(
    record: DataMatrix,
    samples: Coordinates,
    lags: Sequence[int],
    step: TimeStep | None,
    kept: KeptRows | None,
) -> InputEnd | None:
    """The end of an input, or None if no labels could show that another input goes on from it."""
    is_along_lead = samples.time_dim == samples.dims[0] and max(lags) > 0
    if not (step and is_along_lead) or (axis := _measured_axis(samples, step)) is None:
        return None
    first, last = clock(axis[:1], step)[0], clock(axis[-max(lags) :], step)
    return InputEnd(record, first, last, max(lags), kept)


@dataclass(frozen=True)
class Past:
    """Where the earlier samples of a record lie, and which samples have all of them."""

    dim: str
    timeline: Timeline
    lags: Sequence[int]
    complete: np.ndarray
    """The positions along `dim` that have a sample at every lag."""
    earlier: KeptRows | None = None
    """Rows of an earlier input that the lags reach. The timeline begins with them."""

    @classmethod
    def of(
        cls,
        x: Selected,
        samples: Coordinates,
        lags: Sequence[int],
        step: TimeStep | None,
        kept: KeptRows | None = None,
    ) -> Past:
        """Without a `step`, or without labels to measure it on, the stored positions count."""
        dim, earlier = samples.time_dim, None
        reserve(samples.sizes[dim] * BYTES_PER_LABEL)
        if step and (axis := _measured_axis(samples, step)) is not None:
            check_rising(axis, _SETTING)
            if kept and _may_use(kept, samples):
                earlier = _within_reach(kept, axis[:1], step, max(lags))
            timeline = Timeline.of(axis, step, _SETTING, earlier.times if earlier else None)
        else:
            stored = np.asarray(x.indexers.get(dim, range(samples.sizes[dim])))
            check_rising(xr.Variable(dim, stored), _SETTING)
            timeline = Timeline(labels.as_range(stored))
        n_earlier = len(earlier or ())
        complete = np.arange(n_earlier, n_earlier + samples.sizes[dim])
        for lag in lags:
            complete = complete[timeline.moved(complete, -lag) >= 0]
        if not complete.size:
            raise NoOverlapError(
                f"No sample of {x.source.name} has its full past, which reaches back {max(lags)} "
                f"step(s){f' of {step}' if step else ''}. Give the earlier samples too, or use "
                "shorter lags."
            )
        return cls(dim, timeline, lags, complete - n_earlier, earlier)

    def matrix(self, record: DataMatrix) -> DataMatrix:
        """The samples that have a full past, with that past among their features."""
        x, complete = record.x, self.complete
        if earlier := self.earlier:
            parts = np.split(earlier.values, np.cumsum([field.width for field in x])[:-1], 2)
            x, complete = tuple(map(preceded, x, parts)), complete + len(earlier)
        x = tuple(lagged(field, self.dim, self.timeline, self.lags) for field in x)
        return replace(record, x=x).taking(self.dim, complete)

    def features(self, own: Columns, samples: Coordinates) -> Columns:
        """The labels of those features."""
        if any(LAG in (*axes.dims, *axes.coords) for axes in (samples, *own.by_variable.values())):
            raise InputError("The lag step adds the dimension 'lag', which X has. Rename X's.")
        return Columns({name: with_lags(axes, self.lags) for name, axes in own.by_variable.items()})

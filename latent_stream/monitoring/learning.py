"""What a log says about the samples that may train, and a refit on those alone."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.config import Config
from latent_stream.coords.labels import among
from latent_stream.coords.segments import loaded
from latent_stream.coords.selecting import matching
from latent_stream.coords.spans import Spans, in_spans
from latent_stream.errors import InputError
from latent_stream.inputs.training_samples import LeftOut
from latent_stream.jobs.running import input_locations
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.model.stacker import read_stacker
from latent_stream.monitoring.state import Period, State
from latent_stream.score_log.chunking import MIN_CHUNK_SAMPLES
from latent_stream.score_log.data_alarms import read_data_faults
from latent_stream.score_log.episodes import read_episodes

_COMPARED_LABELS = 2**12
"""How many of the last training labels are compared with the log's. Any that arrived after the
samples were judged must be among them. It is a rule of thumb."""


def trains_on_live_input(config: Config) -> bool:
    if config.apply is None:
        return False
    training, live = (
        {place.resolve() for place in input_locations(store)}
        for store in (config.x.store, config.apply.input)
    )
    return bool(training & live)


def log_labels(log: xr.Dataset) -> xr.Variable:
    """The labels of the leading dimension, or else the samples' positions in the latest input."""
    samples = read_stacker(log).samples
    dim, offset = samples.dims[0], log.attrs["latent_stream"]["covered"]["offset"]
    axis = samples.axis(dim)
    return xr.Variable(dim, np.arange(samples.sizes[dim]) - offset) if axis is None else axis


def left_out(config: Config, log: xr.Dataset, state: State) -> LeftOut | None:
    """The samples that must not train.

    Those are the samples in an episode or with a data alarm, unless a person has accepted them,
    those that a mistaken acceptance let pass, and those whose verdict is still to come.
    """
    header, samples = log.attrs["latent_stream"], read_stacker(log).samples
    dim, n, is_live = samples.dims[0], samples.shape[0], trains_on_live_input(config)
    axis = samples.axis(dim)
    if axis is None and not is_live:
        return None  # without labels, the samples of another store cannot be found in the log
    if axis is None and dim in config.x.select | config.x.exclude:
        raise InputError(
            f"'{dim}' has no labels, so the samples that x.select or x.exclude leaves cannot be "
            "found in the log. Give the samples labels, or use x.window."
        )
    accepted, faults = state.accepted, read_data_faults(log)
    ranges = [episode.positions for episode in read_episodes(log)]
    ranges += [own for period in state.rejected for own in _positions(log, period).ranges()]
    suspects, start = Spans.of([*ranges, range(n - header.get("n_undecided", 0), n)]), 0
    if accepted:
        normal = _positions(log, accepted)
        suspects = suspects.without(normal)
        faults = [fault for fault in faults if fault.number not in accepted.data_faults]
        start = int(normal.starts[0]) if normal else 0
    suspects = Spans.of([*suspects.ranges(), *(fault.positions for fault in faults)])
    if not (suspects or accepted or is_live):
        return None
    before = accepted.first if accepted else None
    return _Verdicts(axis, header["covered"], suspects, before, start, is_live)


@dataclass(frozen=True)
class _Verdicts:
    """A log's verdicts by position, which are carried over to the samples of the training store."""

    labels: xr.Variable | None
    covered: dict[str, Any]
    """Where the live input lies in the log (see score_log/coverage.py)."""
    suspects: Spans
    before: str | int | float | None
    start: int
    """The position of the label `before`."""
    is_live: bool

    def allowed(self, samples: Coordinates) -> Spans:
        dim, n = samples.dims[0], samples.shape[0]
        axis, offset = samples.axis(dim), self.covered["offset"]
        end = offset + self.covered.get("length", n)
        if axis is not None and self.labels is not None:
            if (offset := self._offset_of(axis, self.labels, end)) is None:
                return Spans.where(self._by_label(loaded(axis), self.labels, dim))
        elif not (axis is None and self.labels is None):
            raise InputError(f"Only one of x.store and the log has labels for '{dim}'.")
        return self.suspects.others(max(self.start, offset), min(end, offset + n)).moved(-offset)

    def _offset_of(self, axis: xr.Variable, logged: xr.Variable, end: int) -> int | None:
        """Where the training samples begin in the log, if it has them one after another.

        They are some of the live input's, in its order. If the first and the last are as far
        apart in the log as they are here, none between them is lacking.
        """
        if not (
            self.is_live and self.covered.get("in_a_row") and axis.dtype.kind == logged.dtype.kind
        ):
            return None
        latest = axis[-_COMPARED_LABELS:].values
        at = np.flatnonzero(among(latest, logged[end - 1 : end].values, "x.store with the log"))
        if not at.size:
            return None
        judged = latest[: at[-1] + 1]
        offset = end - len(judged) - (len(axis) - len(latest))
        is_same = (
            offset >= self.covered["offset"]
            and np.array_equal(judged, logged[end - len(judged) : end].values)
            and np.array_equal(axis[:1].values, logged[offset : offset + 1].values)
        )
        return offset if is_same else None

    def _by_label(self, labels: np.ndarray, logged: xr.Variable, dim: str) -> np.ndarray:
        """Which samples with these labels may train."""
        what, suspects = f"'{dim}' of x.store with the log", self.suspects
        if _can_search(logged, self.covered) and labels.dtype.kind == logged.dtype.kind != "f":
            suspects = suspects.within(*_search(logged, np.nanmin(labels), np.nanmax(labels)))
        allowed = np.ones(len(labels), bool)
        if suspects:
            allowed = ~among(labels, loaded(in_spans(logged, str(logged.dims[0]), suspects)), what)
        if self.before is not None:
            try:
                allowed &= matching(labels, {"from": self.before}, f"normal.{dim}")
            except InputError:
                raise InputError(
                    f"x.store has no sample from {self.before} on, where the accepted normal "
                    "begins. Add those samples to it, or make it the live input."
                ) from None
        if self.is_live and (at := np.flatnonzero(among(labels, logged[-1:].values, what))).size:
            allowed[at[-1] + 1 :] = False
        return allowed


def _positions(log: xr.Dataset, period: Period) -> Spans:
    labels = log_labels(log)
    if _can_search(labels, log.attrs["latent_stream"]["covered"]):
        first, last = np.array([period.first, period.last], labels.dtype)
        return Spans.of([range(*_search(labels, first, last))])
    return Spans.where(matching(labels, {"from": period.first, "to": period.last}, "normal.labels"))


def _can_search(labels: xr.Variable, covered: dict[str, Any]) -> bool:
    return bool(covered.get("ascending")) and labels.dtype.kind in "Miuf"


def _search(labels: xr.Variable, first: Any, last: Any) -> tuple[int, int]:
    """The start and stop of the ascending labels from `first` to `last`. Few of them are read."""

    def position(is_past: Callable[[np.ndarray], np.ndarray]) -> int:
        starts = range(0, len(labels), MIN_CHUNK_SAMPLES)
        after = bisect.bisect(starts, False, lo=1, key=lambda at: bool(is_past(labels[at].values)))
        start = starts[after - 1]
        return start + int((~is_past(labels[start : start + starts.step].values)).sum())

    return position(lambda part: part >= first), position(lambda part: part > last)

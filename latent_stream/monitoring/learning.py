"""What a log says about the samples that may train, and a refit on those alone."""

from __future__ import annotations

import numpy as np
import xarray as xr

from latent_stream.config import Config
from latent_stream.coords.segments import mapped
from latent_stream.coords.selecting import matching
from latent_stream.inputs.training_samples import LeftOut
from latent_stream.jobs.running import input_locations
from latent_stream.model.stacker import read_stacker
from latent_stream.monitoring.state import Accepted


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


def left_out(config: Config, log: xr.Dataset, accepted: Accepted | None) -> LeftOut | None:
    """The samples that must not train.

    Those are the samples in an episode or with a data alarm, unless a person has accepted them,
    and those whose verdict is still to come.
    """
    samples, is_live = read_stacker(log).samples, trains_on_live_input(config)
    if not is_live and samples.axis(samples.dims[0]) is None:
        return None  # without labels, the samples of another store cannot be found in the log
    labels = log_labels(log)
    is_suspect = np.zeros(len(labels), bool)
    is_suspect[len(labels) - log.attrs["latent_stream"].get("n_undecided", 0) :] = True
    for name in {"episode", "data_alarm"} & set(log.data_vars):
        flags = mapped(lambda part: part != 0, log[name].variable)
        is_suspect |= flags.reshape(len(labels), -1).any(1)
    suspects = labels[np.flatnonzero(is_suspect)].values
    if accepted and suspects.size:
        suspects = suspects[~_are_accepted(labels, accepted)[is_suspect]]
    if not (suspects.size or accepted or is_live):
        return None
    first = accepted.first if accepted else None
    return LeftOut(suspects, first, labels[-1:].values if is_live else None)


def _are_accepted(labels: xr.Variable, accepted: Accepted) -> np.ndarray:
    return matching(labels, {"from": accepted.first, "to": accepted.last}, "accepted.labels")

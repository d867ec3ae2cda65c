"""Which features of new samples are watched for data alarms, and with which limits."""

from __future__ import annotations

import numpy as np

from latent_stream.coords.labels import is_time
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.model.fitted import Model
from latent_stream.model.longest_runs import LongestRuns
from latent_stream.model.samples import GIVEN_WEIGHT
from latent_stream.solvers.run_search import MAX_WATCHED, Watch, latest_columns, watched_features


def is_dated(samples: Coordinates) -> bool:
    """Whether the first sample dimension has dates."""
    return any(c.dims == samples.dims[:1] and is_time(c) for c in samples.coords.values())


def watched_by(model: Model) -> np.ndarray:
    """The flat positions of the watched features among the input's. Masked ones are left out."""
    positions = watched_features(model.input_features.size)
    is_masked = model.x.masked[latest_columns(model.stacker.features, positions)]
    return positions if is_masked.all() else positions[~is_masked]


def run_limits(model: Model, *, is_dated: bool) -> np.ndarray:
    """The longest healthy runs (4, k) of the watched features. With dates they are no longer."""
    columns = latest_columns(model.stacker.features, watched_by(model))
    runs = model.longest_runs or LongestRuns.from_counts(
        np.zeros(len(model.x.mean), bool), has_empty_samples=True
    )
    is_constant = model.feature_noise[columns] == 0
    return runs.limits(columns, is_constant, model.n_samples, is_dated=is_dated)


def watch_of(model: Model) -> Watch:
    """The search of new samples. It keeps every run that may be too long, with or without dates."""
    columns = latest_columns(model.stacker.features, watched_by(model))
    is_partial = model.input_features.size > MAX_WATCHED
    return Watch(columns, run_limits(model, is_dated=True), is_partial, GIVEN_WEIGHT)

"""A person's decision that the plant, as it is now, is normal."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from latent_stream.config import Config
from latent_stream.coords.labels import is_time, show
from latent_stream.coords.selecting import matching
from latent_stream.errors import InputError
from latent_stream.io.tables.cache import keeping_imports
from latent_stream.jobs.fit import run_fit
from latent_stream.model.opening import open_model, open_result
from latent_stream.monitoring.learning import left_out, log_labels
from latent_stream.monitoring.reference import set_reference
from latent_stream.monitoring.run import RunOutcome, checked_model_location
from latent_stream.monitoring.state import Accepted, monitor_of
from latent_stream.score_log.data_alarms import read_data_faults
from latent_stream.score_log.episodes import read_episodes

_SAMPLES_PER_COMPONENT, _FEWEST_SAMPLES = 5, 20
"""Rules of thumb for the least that a new normal can be learned from."""


def accept(config: Config, start: str | None = None) -> RunOutcome:
    """Refit on the samples from `start` on, whatever their verdicts, and make that the reference.

    `start` defaults to the beginning of the episode, or else of the data alarm, that is going on.
    Without one, the training samples stay the same, and only the model's drift is accepted.
    """
    location = checked_model_location(config)
    if config.apply is None:
        raise InputError("The config has no [apply], so there is no log with anything to accept.")
    with monitor_of(location) as monitor, keeping_imports(monitor.imports):
        log = open_result(config.apply.output, "scores")
        labels, accepted = log_labels(log), monitor.state.accepted
        lines = ["This model is now the reference for drift."]
        if (first := _first_position(log, labels, start)) is not None:
            n_components = log.attrs["latent_stream"]["n_components"]
            _check_enough(log["q"][first:].size, n_components, show(labels[first].values))
            accepted = Accepted(first=_written(labels[first]), last=_written(labels[-1]))
            lines.insert(0, f"The new normal begins at {show(labels[first].values)}.")
        fitted = run_fit(config, left_out=left_out(config, log, accepted))
        monitor.state.accepted = accepted
        set_reference(monitor, open_model(location, whole=False)[0], fitted.header)
    return RunOutcome(fitted, None, lines, needs_attention=False)


def _first_position(log: xr.Dataset, labels: xr.Variable, start: str | None) -> int | None:
    if start is not None:
        given: Any = start
        if labels.dtype.kind in "iuf":
            try:
                given = float(start)
            except ValueError:
                raise InputError(f"--from {start} is no number, and the labels are.") from None
        return int(matching(labels, {"from": given}, f"--from.{labels.dims[0]}").argmax())
    for events in (read_episodes(log), read_data_faults(log)):
        if starts := [event.positions.start for event in events if event.is_open]:
            return max(starts)
    return None


def _check_enough(count: int, n_components: int, start: str) -> None:
    if count < (least := max(_SAMPLES_PER_COMPONENT * n_components, _FEWEST_SAMPLES)):
        raise InputError(
            f"The log has only {count} sample(s) from {start} on, and a model of the new normal "
            f"needs at least {least}. Accept it when more have been judged."
        )


def _written(label: xr.Variable) -> str | int | float:
    """A label as `select` takes it. A date has all its digits, or it would stand for a period."""
    value = np.asarray(label.values)[()]
    return value.item() if label.dtype.kind in "iuf" and not is_time(label) else str(value)

"""A person's decision that the plant, as it is now, is normal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import xarray as xr

from latent_stream.config import Config
from latent_stream.coords.labels import is_time, show
from latent_stream.coords.selecting import matching
from latent_stream.errors import InputError
from latent_stream.io.tables.cache import keeping_imports
from latent_stream.jobs.fit import run_fit
from latent_stream.jobs.running import Runner
from latent_stream.jobs.training import Trained
from latent_stream.model.opening import open_model, open_result
from latent_stream.monitoring.learning import left_out, log_labels
from latent_stream.monitoring.messages import of_data_fault
from latent_stream.monitoring.reference import set_reference
from latent_stream.monitoring.run import RunOutcome, checked_model_location
from latent_stream.monitoring.state import Accepted, Period, State, monitor_of
from latent_stream.score_log.data_alarms import DataFault, read_data_faults
from latent_stream.score_log.episodes import read_episodes

T = TypeVar("T")
_SAMPLES_PER_COMPONENT, _FEWEST_SAMPLES = 5, 20
"""Rules of thumb for the least that a new normal can be learned from."""


def accept(config: Config, start: str | None = None, *, undo: bool = False) -> RunOutcome:
    """Refit on the samples from `start` on, whatever their episodes, and make that the reference.

    `start` defaults to the beginning of the episode that is going on. Without one, the training
    samples stay the same, and only the model's drift is accepted. `undo` takes back the last new
    normal instead. The state changes only if the refit succeeds.
    """
    location = checked_model_location(config)
    if config.apply is None:
        raise InputError("The config has no [apply], so there is no log with anything to accept.")
    with monitor_of(location) as monitor, keeping_imports(monitor.imports):
        log, state = open_result(config.apply.output, "scores"), monitor.state
        lines, runner = [], Runner()
        if undo:
            lines.append(_undo(state, log))
        elif (first := _first_position(log, start)) is not None:
            runner = _RefusingFew(show(log_labels(log)[first].values))
            runner.check(log["q"][first:].size, log.attrs["latent_stream"]["n_components"])
            _begin_normal(state, log, first, with_data_faults=start is not None)
            lines.append(f"The new normal begins at {runner.start}.")
        fitted = run_fit(config, left_out=left_out(config, log, state), runner=runner)
        set_reference(monitor, open_model(location, whole=False)[0], fitted.header)
        lines.append("This model is now the reference for drift.")
        lines += [_advice(fault, state) for fault in read_data_faults(log) if fault.is_open]
    return RunOutcome(fitted, None, lines, needs_attention=False)


def _first_position(log: xr.Dataset, start: str | None) -> int | None:
    if start is None:
        return max((own.positions.start for own in read_episodes(log) if own.is_open), default=None)
    labels, given = log_labels(log), cast(Any, start)
    if labels.dtype.kind in "iuf":
        try:
            given = float(start)
        except ValueError:
            raise InputError(f"--from {start} is no number, and the labels are.") from None
    return int(matching(labels, {"from": given}, f"--from.{labels.dims[0]}").argmax())


def _begin_normal(state: State, log: xr.Dataset, first: int, *, with_data_faults: bool) -> None:
    """A data fault that trains raises the limit for its feature, so only one that fills the whole
    of the new normal can be accepted."""
    labels = log_labels(log)
    lasting = (f for f in read_data_faults(log) if f.is_open and f.positions.start <= first)
    state.accepted_earlier += [state.accepted] if state.accepted else []
    state.accepted = Accepted(
        first=_written(labels[first]),
        last=_written(labels[-1]),
        last_episode=log.attrs["latent_stream"].get("n_episodes", 0),
        data_faults=[fault.number for fault in lasting if with_data_faults],
    )


def _undo(state: State, log: xr.Dataset) -> str:
    """The samples since the acceptance were judged by a model that had learned the fault."""
    if (mistaken := state.accepted) is None:
        raise InputError("No new normal has been accepted, so there is nothing to undo.")
    state.rejected.append(Period(first=mistaken.last, last=_written(log_labels(log)[-1])))
    state.accepted = state.accepted_earlier.pop() if state.accepted_earlier else None
    return "The last new normal is undone. The samples since it was accepted do not train."


def _advice(fault: DataFault, state: State) -> str:
    if state.accepted and fault.number in state.accepted.data_faults:
        return (
            f"Accepted too: {of_data_fault(fault)} It raises no alarm while these samples train, "
            "so accept again from the first good sample once it is mended."
        )
    return (
        f"Not accepted: {of_data_fault(fault)} Take a feature that is out of service out with "
        f"x.exclude. If this is normal, pass --from {fault.start}."
    )


@dataclass
class _RefusingFew(Runner):
    """Stops a fit of too few samples before it is published. Only the fit knows how many of the
    log's samples train, since some may lack a lab value or have a data alarm."""

    start: str

    def stage(self, name: str, action: Callable[[], T]) -> T:
        if isinstance(result := action(), Trained):
            self.check(result.model.n_samples, len(result.model.components))
        return result

    def check(self, count: int, n_components: int) -> None:
        if count < (least := max(_SAMPLES_PER_COMPONENT * n_components, _FEWEST_SAMPLES)):
            raise InputError(
                f"Only {count} sample(s) from {self.start} on can train, and a model of the new "
                f"normal needs at least {least}. Accept it when there are more."
            )


def _written(label: xr.Variable) -> str | int | float:
    """A label as `select` takes it. A date has all its digits, or it would stand for a period."""
    value = np.asarray(label.values)[()]
    return value.item() if label.dtype.kind in "iuf" and not is_time(label) else str(value)

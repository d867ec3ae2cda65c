"""The scheduled job: judge the new samples with the model as it stands, report, and then refit."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import xarray as xr

from latent_stream.config import Apply, Config
from latent_stream.errors import InputError
from latent_stream.io.tables.cache import keeping_imports
from latent_stream.jobs.apply import run_apply
from latent_stream.jobs.fit import run_fit
from latent_stream.jobs.running import Outcome, Runner, input_locations
from latent_stream.model.opening import open_model, open_result
from latent_stream.monitoring import messages
from latent_stream.monitoring.arrivals import KEPT_ARRIVALS, longest_pause
from latent_stream.monitoring.learning import left_out, trains_on_live_input
from latent_stream.monitoring.notify import Recipients
from latent_stream.monitoring.reference import drift_from_reference, set_reference
from latent_stream.monitoring.reporting import Reporter
from latent_stream.monitoring.state import Monitor, Reported, monitor_of
from latent_stream.score_log.data_alarms import read_data_faults
from latent_stream.score_log.episodes import read_episodes
from latent_stream.storage.guard import check_place
from latent_stream.storage.location import Location
from latent_stream.storage.published import Published
from latent_stream.storage.result_files import file_format
from latent_stream.storage.work_folder import WorkFolder
from latent_stream.terminal import get_logger

logger = get_logger(__name__)

Launch = Callable[[str, Callable[[Runner], Outcome]], Outcome]
"""Runs the job "fit" or "apply" with a runner of its choice. A flow makes tasks of the stages."""


@dataclass(frozen=True)
class RunOutcome:
    model: Outcome
    log: Outcome | None
    """None for a config without `[apply]`."""
    lines: list[str]
    """The events, the faults that go on, and how far the model has moved."""
    needs_attention: bool


def run_monitoring(
    config: Config, *, full: bool = False, launch: Launch = lambda _, job: job(Runner())
) -> RunOutcome:
    """Do one scheduled run. `full` makes the refit ignore saved progress; the log always stays."""
    recipients = Recipients(config.notify) if config.notify else None
    with ExitStack() as stack:
        try:
            model = checked_model_location(config)
            monitor = stack.enter_context(monitor_of(model))
        except Exception as error:
            if recipients:  # there is no state in which the message could wait
                recipients.deliver([messages.of_failure("latent-stream", error)], lambda: None)
            raise
        stack.enter_context(keeping_imports(monitor.imports))
        reporter = Reporter(monitor, recipients, model.name)
        try:
            _begin(monitor, reporter)
            fitted, judged = _Run(config, model, monitor, reporter, launch, full).outcomes()
        except Exception as error:
            monitor.state.n_unfinished_runs = 0
            for line in monitor.state.unprinted:
                logger.warning("%s", line)
            reporter.post(messages.of_failure(model.name, error))
            with suppress(OSError):  # the first error says more
                reporter.send()
            raise
        reporter.send()
        monitor.state.n_unfinished_runs, monitor.state.unprinted = 0, []
        monitor.save()
    return RunOutcome(fitted, judged, reporter.lines, reporter.needs_attention)


def checked_model_location(config: Config) -> Location:
    """Where the model is, once the settings that monitoring needs have been checked."""
    if config.x.store is None or config.output.store is None:
        raise InputError(
            "The config must name its input and its model: set x.store and output.store."
        )
    model, live = Location.parse(config.output.store), config.apply
    inputs = input_locations(
        config.x.store, config.y.store if config.y else None, live.input if live else None
    )
    check_place(WorkFolder.beside(model), inputs)
    if live and file_format(Location.parse(live.output)):
        raise InputError(
            "apply.output is a file, which each run would replace. Monitoring needs a log: end the "
            "name in .zarr, and use `export` for a file."
        )
    if live:
        longest_pause([], live.stale_after)  # refuses a text that is no duration
    return model


def _begin(monitor: Monitor, reporter: Reporter) -> None:
    """One interrupted run is made good by this one. If it keeps happening, someone must know."""
    if (count := monitor.state.n_unfinished_runs) == 1:
        reporter.note("The last run was interrupted, and this one has taken up its work.")
    elif count:
        line = f"The last {count} runs were interrupted, as by a kill or a lack of memory."
        reporter.report("runs are interrupted", line)
    monitor.state.n_unfinished_runs += 1
    if count > 1:
        reporter.send()
    elif not monitor.is_new:  # a new state is saved once it has the log's counts
        monitor.save()


@dataclass(frozen=True)
class _Run:
    config: Config
    model: Location
    monitor: Monitor
    reporter: Reporter
    launch: Launch
    full: bool

    def outcomes(self) -> tuple[Outcome, Outcome | None]:
        """Those of the fit and of the log."""
        live, state = self.config.apply, self.monitor.state
        if live is None:
            return self._fit(None), None
        output = Location.parse(live.output)
        published = Published.find(output)
        self._note_events_so_far(published.header if published else {})
        first = None
        if not (self.model.is_file() or Published.find(self.model)):
            state.reference = None
            first = self._fit(open_result(output, "scores") if published else None)
        elif state.reference is None:
            self._compare_with_reference()
        judged = self.launch("apply", lambda runner: self._judge(live, runner))
        self._report_arrival(live, judged)
        log = open_result(output, "scores")
        self._report_events(log, judged)
        self.reporter.send()  # the refit may take long, or fail
        fitted = self._fit(log)
        self._compare_with_reference()
        return (first if first and not fitted.changed else fitted), judged

    def _note_events_so_far(self, header: dict[str, Any]) -> None:
        """Events from before the first run are not news, and a log may have been started afresh."""
        state = self.monitor.state
        counts = header.get("n_episodes", 0), header.get("n_data_faults", 0)
        if not self.monitor.is_new:
            counts = min(counts[0], state.n_episodes), min(counts[1], state.n_data_faults)
        state.n_episodes, state.n_data_faults = counts
        if not header:
            state.accepted, state.accepted_earlier, state.rejected = None, [], []
            state.open_episodes = {}
        self.monitor.save()

    def _judge(self, live: Apply, runner: Runner) -> Outcome:
        config, y, accepted = self.config, live.y, self.monitor.state.accepted
        if y is None and config.y and not config.has_second_field and trains_on_live_input(config):
            y = config.y.store or live.input
        return run_apply(
            self.model.url,
            live.input,
            live.output,
            y=y,
            compute=config.compute,
            baseline=live.baseline,
            only_new=True,
            last_accepted_episode=accepted.last_episode if accepted else 0,
            runner=runner,
        )

    def _fit(self, log: xr.Dataset | None) -> Outcome:
        config, state = self.config, self.monitor.state

        def fit(runner: Runner) -> Outcome:
            suspects = None if log is None else left_out(config, log, state)
            return run_fit(config, full=self.full, left_out=suspects, runner=runner)

        return self.launch("fit", fit)

    def _report_arrival(self, live: Apply, judged: Outcome) -> None:
        state, now = self.monitor.state, time.time()
        if (judged.changed and judged.header["n_new_samples"]) or not state.arrivals:
            state.arrivals, state.is_stale_reported = [*state.arrivals, now][-KEPT_ARRIVALS:], False
        elif now - state.arrivals[-1] > longest_pause(state.arrivals, live.stale_after):
            line = messages.of_stale_input(state.arrivals[-1], now)
            if state.is_stale_reported:
                self.reporter.remind(line)
            else:
                self.reporter.report("stale input", line)
            state.is_stale_reported = True

    def _report_events(self, log: xr.Dataset, judged: Outcome) -> None:
        """The log has recorded them, so those that an interrupted run found are reported too."""
        state, reporter = self.monitor.state, self.reporter
        after = min([state.n_episodes, *(number - 1 for number in state.open_episodes)])
        last_accepted = state.accepted.last_episode if state.accepted else 0
        episodes = [own for own in read_episodes(log, after) if own.number > last_accepted]
        first_new = judged.first_new if judged.changed else math.inf
        reporter.report_episodes(episodes, state.n_episodes, first_new)
        faults = read_data_faults(log)
        reporter.report_events(
            faults, state.n_data_faults, first_new, "data alarm", messages.of_data_fault
        )
        reporter.needs_attention |= judged.n_data_alarms > 0
        header = log.attrs["latent_stream"]
        state.n_episodes = header.get("n_episodes", 0)
        state.n_data_faults = header.get("n_data_faults", 0)

    def _compare_with_reference(self) -> None:
        model, result = open_model(self.model, whole=False)
        drift, reference = drift_from_reference(self.monitor, model), self.monitor.state.reference
        if drift is None or reference is None:
            if reference:
                self.reporter.note("The features have changed, so this model is the new reference.")
            set_reference(self.monitor, model, result.attrs["latent_stream"])
        elif reference.model_id != result.attrs["latent_stream"]["model_id"]:
            what, size, limit = messages.most_moved(drift, model.stacker.features)
            movement = messages.of_movement(what, size, limit, reference)
            now = Reported(cause=what, excess=size / limit)
            if size <= limit:
                self.reporter.note(f"Movement: {movement}")
            elif reference.drift and not reference.drift.is_overtaken_by(now):
                self.reporter.note(f"Still drifted: {movement}")
            else:
                reference.drift = now
                self.reporter.report("drift", f"Drift: {movement}")

"""The fit job: open, plan, fit, score and publish."""

from __future__ import annotations

import tempfile
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import scipy.linalg  # noqa: F401  (every fit uses it, so the plan must count its memory)
import xarray as xr

from latent_stream.config import Config
from latent_stream.config_file import public_values
from latent_stream.engine.checkpoint_store import CheckpointStore
from latent_stream.engine.disclosure import fewest_hidden_rows
from latent_stream.engine.executor import Executor
from latent_stream.engine.heap import keep_under
from latent_stream.engine.progress import show_bytes
from latent_stream.engine.resources import Resources, cluster_client
from latent_stream.errors import DamagedError, InputError
from latent_stream.inputs.labelled import Inputs
from latent_stream.inputs.places import feature_at
from latent_stream.inputs.training_samples import LeftOut
from latent_stream.io.opening import open_source
from latent_stream.io.source import Source
from latent_stream.io.tables.wanted import Wanted
from latent_stream.jobs.fit_result import as_given, labelled_result
from latent_stream.jobs.persistence import with_persistence
from latent_stream.jobs.regression_maps import with_regression_maps
from latent_stream.jobs.running import (
    Outcome,
    Runner,
    check_not_rewritten,
    input_fingerprint,
    input_locations,
    scratch_room,
)
from latent_stream.jobs.significance import check_block_length, with_significance
from latent_stream.jobs.training import Trained, train
from latent_stream.jobs.training_scores import score
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.model.export import check_room
from latent_stream.model.fitted import Model
from latent_stream.model.history import publish_model, trim_history
from latent_stream.model.opening import open_model
from latent_stream.model.stacker import Stacker
from latent_stream.planning.admission import inputs_within_budget
from latent_stream.planning.planner import make_plan
from latent_stream.planning.second_field import set_aside, with_second_field
from latent_stream.solvers.problem import Problem
from latent_stream.solvers.registry import SOLVERS
from latent_stream.solvers.shape import Shape
from latent_stream.storage.guard import check_output
from latent_stream.storage.location import Location
from latent_stream.storage.publish import Workspace, claim
from latent_stream.storage.published import Published
from latent_stream.storage.restarts import restarting
from latent_stream.storage.result_files import file_format
from latent_stream.storage.state import digest
from latent_stream.terminal import get_logger
from latent_stream.tuning import current_tuning

log = get_logger(__name__)


@dataclass(frozen=True)
class Sources:
    x: Source
    y: Source | None
    """None where Y is in X's store, or there is no Y."""

    @classmethod
    def of(cls, config: Config, x: Any = None, y: Any = None) -> Sources:
        """Open `x` and `y`, or else the stores that the config names."""
        x = config.x.store if x is None else x
        y = config.y and config.y.store if y is None else y
        same = y is None or y is x or (isinstance(x, str | list) and type(x) is type(y) and x == y)
        dims = config.x.sample_dims
        x_source = open_source(x, dims, Wanted.as_x(config, holds_y=same))
        names, labels = (config.y.variables, config.y.helper_variables) if config.y else (None, ())
        wanted = replace(Wanted.as_y(names, x_source, config.compute.memory), labels=tuple(labels))
        y_source = None if same else open_source(y, dims, wanted)
        if isinstance(x, str | list):
            keep_under(0)  # reading a table leaves freed memory, which the plan would count
        return cls(x_source, y_source)

    def fingerprint(self, config: Config) -> str | None:
        """A hash of all that the result depends on, or None if a store cannot show changes."""
        settings = public_values(config)
        for key in ("compute", "schedule", "apply", "notify"):
            settings.pop(key, None)
        for key in ("store", "keep"):
            settings["output"].pop(key, None)
        # A list of None means that the config names no variables, so any of them may be used.
        y = config.y
        y_names = y.variables and [*y.variables, *y.helper_variables] if y else []
        x_names = config.x.variables and config.x.variables + config.helper_variables
        others = [(open_source(other.store), None) for other in config.companions_elsewhere]
        if self.y is not None:
            return input_fingerprint(settings, [(self.x, x_names), (self.y, y_names), *others])
        names = None if x_names is None or y_names is None else x_names + y_names
        return input_fingerprint(settings, [(self.x, names), *others])


def _stores(config: Config) -> list[Location]:
    if config.x.store is None:
        raise InputError("There is no input: give a config file, or --set x.store=PATH.")
    others = (other.store for other in config.companions_elsewhere)
    return input_locations(config.x.store, config.y.store if config.y else None, *others)


def _plan(
    config: Config,
    sources: Sources,
    client: Any,
    scratch: Location,
    left_out: LeftOut | None = None,
    *,
    gathers: bool = False,
) -> tuple[Problem, Resources]:
    """Read the labels and plan the fit. `gathers` keeps the per-sample results in memory."""
    before = Resources.of(config.compute, client)
    second = None
    if config.has_second_field:
        config, second = set_aside(config, sources.x, sources.y, before, left_out)
    inputs = inputs_within_budget(config, sources.x, sources.y, before, left_out, gathers=gathers)
    inputs = replace(inputs, second_field=second)
    if config.model.positive:  # a place that is not among the features is refused by `plan` too
        feature_at(config.model.positive, inputs.features)
    if config.significance:
        check_block_length(config.significance, inputs.matrix.n_samples)
    # The memory in use is measured again, now that the labels are loaded.
    resources = Resources.of(config.compute, client)
    # Without an output store, a cluster has no folder that all of its workers can reach.
    room = scratch_room(scratch) if client is None or config.output.store else 0
    plan = current_tuning().revise_plan(make_plan(Shape(inputs, config, gathers), resources, room))
    return with_second_field(Problem(inputs, config, plan), resources, room), resources


def plan_fit(config: Config) -> dict[str, Any]:
    """What `run_fit` would do. It reads metadata and labels, and never X's values."""
    stores, output = _stores(config), Location.parse(config.output.store or ".")
    if config.output.store is not None:
        check_output(output, stores, "model")
    with cluster_client(config.compute) as client:
        problem, resources = _plan(config, Sources.of(config), client, output)
        _check_room(output, problem)
        fills_gaps = config.model.missing == "impute"
        facts = problem.plan.describe(problem.inputs.matrix, resources, fills_gaps=fills_gaps)
        return facts | {"n_responses": as_given(problem)[1].size}


def run_fit(
    config: Config,
    *,
    full: bool = False,
    left_out: LeftOut | None = None,
    runner: Runner | None = None,
) -> Outcome:
    """Bring the result store up to date with the input. `full` ignores saved progress."""
    stores = _stores(config)
    if config.output.store is None:
        raise InputError("There is nowhere to write the result: set output.store.")
    output = Location.parse(config.output.store)

    def attempt() -> Outcome:
        with claim(output, stores, "model") as workspace, cluster_client(config.compute) as client:
            return _run(config, workspace, client, full, left_out, runner or Runner())

    return restarting(attempt)


def _run(
    config: Config,
    workspace: Workspace,
    client: Any,
    full: bool,
    left_out: LeftOut | None,
    runner: Runner,
) -> Outcome:
    def opened() -> tuple[Sources, str | None]:
        sources = Sources.of(config)
        return sources, sources.fingerprint(config)

    output = workspace.output
    sources, fingerprint = runner.stage("open", opened)
    header, is_whole = _existing_header(output)
    planned = cache(
        lambda: runner.stage("plan", lambda: _plan(config, sources, client, output, left_out))
    )
    if fingerprint and left_out:
        fingerprint = _with_left_out(fingerprint, planned()[0].inputs, left_out)
    if (
        header
        and is_whole
        and not full
        and fingerprint
        and header.get("input_stamp") == fingerprint
    ):
        log.info("The input and the config are unchanged, so %s is up to date.", output)
        trim_history(workspace, config.output.keep)
        return Outcome(output, header, changed=False)
    if fingerprint is None:
        log.info("The store cannot show whether it has changed, so it is fitted afresh.")
    problem, resources = planned()
    plan, matrix = problem.plan, problem.inputs.matrix
    _check_room(output, problem)
    _announce(problem, replacing=header is not None)
    min_rows = fewest_hidden_rows(problem.shape.count, problem.shape.m)
    checkpoints = CheckpointStore(workspace, full, min_rows)
    executor = Executor(
        matrix, plan.layout, resources, workspace.scratch, checkpoints, runner.progress
    )
    previous = partial(_previous_model, output) if header else None
    fitted = runner.stage("fit", lambda: train(problem, executor, previous))
    trained = runner.stage("score", lambda: score(executor, fitted, workspace.checkpoints, header))
    if config.significance:
        trained = runner.stage("significance", partial(with_significance, executor, trained))
    trained = with_persistence(executor, with_regression_maps(executor, trained))
    header = runner.stage(
        "publish", lambda: _publish(problem, executor, trained, workspace, fingerprint)
    )
    return Outcome(output, header, n_alarms=header.get("n_alarms") or 0)


def _with_left_out(fingerprint: str, inputs: Inputs, left_out: LeftOut) -> str:
    """The fingerprint of a fit that some samples may be kept from. Those elsewhere do not count."""
    if not inputs.n_left_out and left_out.before is None:
        return fingerprint
    return digest(fingerprint, inputs.matrix.fingerprint())


def _check_room(output: Location, problem: Problem) -> None:
    inputs = problem.inputs
    config, responses = as_given(problem)
    samples = inputs.samples if config.output.scores else Coordinates({}, {})
    check_room(output, Stacker(samples, inputs.features, responses))


def _existing_header(output: Location) -> tuple[dict[str, Any] | None, bool]:
    """The header of the result that is there, if any, and whether that result is whole.

    A result without a manifest cannot be shown to be whole.
    """
    published = None
    if file_format(output):
        return _header_of_file(output)
    try:
        if published := Published.find(output):
            published.check_files()
    except DamagedError as error:
        log.warning("%s is damaged (%s), so it is written again.", output, error.fault)
        return published.header if published else None, False
    return (published.header, published.manifest is not None) if published else (None, False)


def _header_of_file(output: Location) -> tuple[dict[str, Any] | None, bool]:
    """A NetCDF file holds the whole model. Any other file is simply written again."""
    if file_format(output) == "netcdf" and output.exists():
        with suppress(InputError):
            return open_model(output)[1].attrs["latent_stream"], True
    return None, False


def _announce(problem: Problem, *, replacing: bool) -> None:
    plan, matrix = problem.plan, problem.inputs.matrix
    shape = f"{matrix.n_samples:,} samples × {matrix.n_features:,} features"
    memory = show_bytes(plan.peak_memory)
    log.info(
        "%s; %s solver, %d pass(es), about %s of memory.", shape, plan.solver, plan.passes, memory
    )
    refit = "With %s, a changed input or setting means a refit."
    if replacing and not SOLVERS[plan.route].adds_new_samples:
        log.info(refit, f"the {plan.solver} solver")
    elif replacing and problem.shape.learning_steps:
        log.info(refit, "preprocessing that learns from the data")
    elif replacing and problem.config.balances_classes:
        log.info(refit, "y.balance")


def _previous_model(output: Location, count: int) -> Model | None:
    """The first components of the model being replaced, even if its scores are damaged.

    Only their signs are needed, so what its preprocessing steps learned is dropped.
    """
    try:
        model = open_model(output, whole=False, first=count)[0]
    except InputError:
        log.warning("The model in %s cannot be read, so its signs are not followed.", output)
        return None
    return replace(model, steps=())


def _publish(
    problem: Problem,
    executor: Executor,
    trained: Trained,
    workspace: Workspace,
    fingerprint: str | None,
) -> dict[str, Any]:
    """Stage the result and the checkpoints that a later fit can build on, and publish them."""
    result = labelled_result(problem, executor, trained, fingerprint)
    check_not_rewritten(problem.inputs.matrix)
    if trained.arrays:
        trained.arrays.move_to(workspace.staging)
    # Balanced sums serve no later fit, and hide how few samples a rare class's sums are of.
    if executor.checkpoints and not problem.config.balances_classes:
        min_rows = fewest_hidden_rows(len(trained.model.components), problem.shape.m)
        n_observed = trained.fit.prepared.n_observed[: problem.shape.p]
        executor.checkpoints.stage_summaries(trained.model.n_samples, n_observed, min_rows)
    publish_model(result, workspace, problem.config.output.keep)
    return result.attrs["latent_stream"]


def fit_in_memory(config: Config, x: Any, y: Any = None) -> xr.Dataset:
    """Fit xarray objects, paths or Zarr stores as `run_fit` does, and return the result unsaved."""
    with cluster_client(config.compute) as client, tempfile.TemporaryDirectory() as folder:
        problem, resources = _plan(
            config, Sources.of(config, x, y), client, Location(folder), gathers=True
        )
        executor = Executor(problem.inputs.matrix, problem.plan.layout, resources, Location(folder))
        trained = score(executor, train(problem, executor), None)
        if config.significance:
            trained = with_significance(executor, trained)
        trained = with_persistence(executor, with_regression_maps(executor, trained))
        check_not_rewritten(problem.inputs.matrix)
        return labelled_result(problem, executor, trained)

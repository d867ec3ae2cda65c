"""The apply job: scores, predictions and alarms for new samples, added to a log."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from latent_stream.config import Compute
from latent_stream.engine.checkpoint_store import CheckpointStore
from latent_stream.engine.executor import Executor
from latent_stream.engine.heap import keep_under
from latent_stream.engine.reduction import ROWS, Reduction, single
from latent_stream.engine.resources import Resources, cluster_client
from latent_stream.inputs.labelled import Inputs
from latent_stream.io.opening import open_source
from latent_stream.io.source import Source
from latent_stream.jobs.running import (
    Outcome,
    Runner,
    check_file_output,
    check_not_rewritten,
    input_fingerprint,
    input_locations,
    scratch_room,
)
from latent_stream.matrix.data_matrix import DataMatrix
from latent_stream.matrix.selection import NoOverlapError
from latent_stream.model.arrays import SampleArrays, chunk_steps
from latent_stream.model.fitted import Model
from latent_stream.model.new_data import check_calendar, new_inputs
from latent_stream.model.opening import open_model
from latent_stream.model.own_baselines import wants_own, with_own_baselines
from latent_stream.model.samples import Scorer
from latent_stream.model.scoring import Scoring, row_bytes, templates
from latent_stream.model.table_columns import wanted_as_x, wanted_as_y
from latent_stream.model.writing import new_header, publish_dataset
from latent_stream.planning.label_budget import labels_within_budget
from latent_stream.planning.one_pass import OnePass
from latent_stream.score_log.chunking import update_bytes
from latent_stream.score_log.lab_values import LabValues, takes_nearest
from latent_stream.score_log.label_union import union_of_responses
from latent_stream.score_log.last_rows import read_last_rows
from latent_stream.score_log.pairing import Pairing, most_label_bytes
from latent_stream.score_log.running_error import running_error_header
from latent_stream.score_log.schema import Schema
from latent_stream.score_log.stored import PublishedLog
from latent_stream.score_log.update import Update
from latent_stream.storage.location import Location
from latent_stream.storage.publish import Workspace, claim
from latent_stream.storage.published import Published
from latent_stream.storage.restarts import restarting
from latent_stream.storage.state import digest
from latent_stream.terminal import get_logger

log = get_logger(__name__)


@dataclass(frozen=True)
class _Opened:
    """The stores of a run, with only their metadata read."""

    model: Model
    model_header: dict[str, Any]
    x: Source
    y: Source | None
    fingerprint: str | None
    """A hash of the model and the input's files, or None if the input cannot be listed."""
    old: PublishedLog | None
    has_own_baseline: bool
    only_new: bool
    last_accepted_episode: int = 0

    @property
    def model_id(self) -> str:
        """Scores from another baseline are not comparable, so that makes another model."""
        stored = self.model_header["model_id"]
        return digest(stored, self.model.steps) if self.has_own_baseline else stored

    @property
    def has_lab_values(self) -> bool:
        return self.y is not None and self.model.method.predicts

    @property
    def is_up_to_date(self) -> bool:
        if self.old is None or not self.old.files or self.fingerprint is None:
            return False
        return self.old.header["input_stamp"] == self.fingerprint


@dataclass(frozen=True)
class _Scored:
    inputs: Inputs
    update: Update
    bytes_read: int


def run_apply(
    model: str,
    source: str | list[str],
    output: str,
    *,
    y: str | list[str] | None = None,
    compute: Compute | None = None,
    full: bool = False,
    baseline: str = "training",
    only_new: bool = False,
    last_accepted_episode: int = 0,
    runner: Runner | None = None,
) -> Outcome:
    """Add the samples of `source` to the log `output`. `full` discards the log first.

    With `baseline="own"`, the climatology and the trend are learned from `source`. With
    `only_new`, a sample that the log has judged keeps its verdict, even under another model. The
    episodes up to `last_accepted_episode` end before the new samples.
    """
    compute, runner, own = compute or Compute(), runner or Runner(), wants_own(baseline)

    def attempt() -> Outcome:
        reads = input_locations(model, source, y)
        with (
            claim(Location.parse(output), reads, "scores") as workspace,
            cluster_client(compute) as client,
        ):
            kept = None if full else workspace.output
            opened = runner.stage(
                "open", lambda: _open(model, source, y, kept, compute.memory, own, only_new)
            )
            if opened.old and opened.is_up_to_date:
                log.info("The model and the input are unchanged, so %s is up to date.", kept)
                return Outcome(workspace.output, opened.old.header, changed=False)
            opened = replace(opened, last_accepted_episode=last_accepted_episode)
            if own:
                opened = runner.stage(
                    "baseline", partial(_with_own_baselines, opened, workspace, compute, client)
                )
            checkpoints = CheckpointStore(workspace, full)
            scored = runner.stage(
                "score", lambda: _score(opened, checkpoints, compute, client, runner)
            )
            return runner.stage("publish", lambda: _publish(opened, scored, workspace))

    return restarting(attempt)


def _open(
    model_path: str,
    x_path: str | list[str],
    y_path: str | list[str] | None,
    output: Location | None,
    memory: int | None,
    own: bool,
    only_new: bool,
) -> _Opened:
    model, result = open_model(Location.parse(model_path))
    header, dims = result.attrs["latent_stream"], model.stacker.samples.dims
    holds_y = y_path in (x_path, [x_path])
    x = open_source(x_path, dims, wanted_as_x(model, memory, holds_y=holds_y))
    y = x if holds_y else None
    if y_path is not None and y is None:
        y = open_source(y_path, dims, wanted_as_y(model, x, memory))
    keep_under(0)  # reading a table leaves freed memory, which the plan would count
    x_names = [*model.stacker.features.by_variable]
    x_names += [name for name in x.variables if name == model.config.x.sample_weights]
    sources = [(x, x_names), (y, [*model.stacker.responses.by_variable])]
    # Where a source names its variable differently from the model, all of the source counts.
    used = [(s, names if set(names) <= set(s.variables) else None) for s, names in sources if s]
    published = output and Published.find(output)
    old = PublishedLog.open(published) if published else None
    judge = "any model" if only_new else header["model_id"]
    fingerprint = input_fingerprint(judge + "own" * own, used)
    return _Opened(model, header, x, y, fingerprint, old, own, only_new)


def _with_own_baselines(
    opened: _Opened, workspace: Workspace, compute: Compute, client: Any
) -> _Opened:
    def run(reduction: Reduction[Any], matrix: DataMatrix, size: int) -> Any:
        resources = Resources.of(compute, client)
        # A thread's summary is there beside that of the earlier batches, and its own temporaries.
        job = OnePass(matrix, matrix.width, 0, per_thread=3 * size)
        layout = job.plan(resources, scratch_room(workspace.output))
        scratch = workspace.scratch / "baseline"
        return Executor(matrix, layout, resources, scratch).run(single(reduction))

    y = None if opened.model.method.predicts else opened.y
    return replace(opened, model=with_own_baselines(opened.model, opened.x, y, run))


def _score(
    opened: _Opened, checkpoints: CheckpointStore, compute: Compute, client: Any, runner: Runner
) -> _Scored:
    """Score the samples that need it. Pairing comes first, so that a refusal comes quickly."""
    model, model_id, workspace = opened.model, opened.model_id, checkpoints.workspace
    inputs = _inputs(opened)
    matrix, scorer = inputs.matrix, Scorer(model)
    if not opened.has_own_baseline:
        calendar = opened.model_header["calendar"]
        check_calendar(model, calendar, inputs.samples, with_y=bool(matrix.y))
    size = row_bytes(scorer, matrix)
    n_samples = matrix.n_samples + (opened.old.header["n_samples"] if opened.old else 0)
    job = OnePass(matrix, matrix.width, 3 * size, update_bytes(n_samples, size))
    pairing, lab_values = labels_within_budget(
        Resources.of(compute, client),
        lambda: _paired(opened, inputs),
        most_label_bytes(opened.old, inputs.samples),
        job,
    )
    if opened.old and opened.old.header["model_id"] != model_id and not opened.only_new:
        log.info("The model has changed, so the whole input is scored. Other samples stay.")
    resources = Resources.of(compute, client)  # measured again, now that the labels are held
    layout = job.plan(resources, 0 if pairing.begin else scratch_room(workspace.output))
    read = layout.read_plans[ROWS].grid
    steps = chunk_steps(read, size, layout.n_threads * resources.workers, workspace.output)
    identity = digest(steps, pairing.begin, model_id, matrix.fingerprint())
    columns = scorer.columns(matrix)
    schema = Schema.of_run(model, columns, pairing.samples, with_y=opened.has_lab_values)
    if opened.has_lab_values and takes_nearest(model, inputs.samples):
        offsets = {"observed_offset": schema.columns["observed"]}
        schema = replace(schema, columns=schema.columns | offsets)
    check_file_output(workspace.output, schema.stacker, opened.model_header)
    blanks = templates(columns, schema.stacker)
    arrays = SampleArrays.create(
        workspace.checkpoints / identity, blanks, matrix.samples, steps, pairing.begin
    )
    executor = Executor(matrix, layout, resources, workspace.scratch, checkpoints, runner.progress)
    with inputs.naming_cells():
        summary = executor.run(single(Scoring(scorer, identity, read, arrays)))
    update = Update(
        opened.old,
        model,
        model_id,
        schema,
        pairing,
        arrays,
        lab_values,
        inputs,
        summary,
        opened.last_accepted_episode,
    )
    return _Scored(inputs, update, executor.bytes_read)


def _inputs(opened: _Opened) -> Inputs:
    """Y is read beside X where it has scores of its own, and otherwise joins as lab values."""
    kept = read_last_rows(opened.old, opened.model)
    if not opened.model.method.predicts:
        try:
            return new_inputs(opened.model, opened.x, opened.y, kept)
        except NoOverlapError as error:
            inputs = new_inputs(opened.model, opened.x, None, kept)  # raises again if X is at fault
            log.warning("Y has no value for any of these samples yet. %s", error)
            return inputs
    return new_inputs(opened.model, opened.x, None, kept)


def _paired(opened: _Opened, inputs: Inputs) -> tuple[Pairing, LabValues | None]:
    pairing = Pairing.of(
        opened.old, inputs, opened.model, opened.model_id, opened.only_new, opened.x
    )
    if opened.y is None or not opened.has_lab_values:
        return pairing, None
    model = opened.model
    if opened.old and model.stacker.classifies:
        # A lab value may name a class that only an earlier model knew.
        classes = union_of_responses(opened.old.schema.stacker, model.stacker)
        model = replace(model, stacker=replace(model.stacker, responses=classes))
    return pairing, LabValues.open(model, opened.x, opened.y, inputs.samples, pairing, opened.old)


def _publish(opened: _Opened, scored: _Scored, workspace: Workspace) -> Outcome:
    model, update, matrix = opened.model, scored.update, scored.inputs.matrix
    staged = update.stage(workspace.staging)
    changes, before = staged.changes, opened.old.header if opened.old else {}
    absent_in_y = update.lab_values.n_absent_chunks if update.lab_values else 0
    header = new_header(
        "scores",
        method=model.method.name,
        config=opened.model_header["config"],
        n_samples=update.pairing.samples.size,
        n_new_samples=changes.n_new_samples,
        n_features=matrix.n_features,
        n_components=len(model.components),
        n_skipped_samples=before.get("n_skipped_samples", 0) + changes.skipped_gained,
        n_absent_chunks=scored.inputs.n_absent_chunks + absent_in_y,
        n_unpaired_y_samples=update.lab_values.n_unpaired if update.lab_values else 0,
        n_alarms=before.get("n_alarms", 0) + changes.alarms_gained,
        n_new_alarms=changes.n_new_alarms,
        bytes_read=scored.bytes_read,
        model_id=update.model_id,
        input_stamp=opened.fingerprint,
        covered=update.pairing.covered,
        layout=staged.stacker.describe(),
        **staged.header,
        **running_error_header(staged.result, staged.stacker.responses),
    )
    check_not_rewritten(matrix)
    publish_dataset(staged.result.assign_attrs(latent_stream=header), workspace, staged.keeping)
    return Outcome(
        workspace.output,
        header,
        n_alarms=changes.n_new_alarms,
        first_new=changes.first,
        n_data_alarms=header.get("n_new_data_alarms", 0),
    )

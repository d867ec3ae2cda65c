"""Planning for a Y that is read on its own, after the fit, to be regressed on the scores."""

from __future__ import annotations

from dataclasses import replace

from latent_stream.config import Config
from latent_stream.engine.executor import Layout
from latent_stream.engine.reduction import ROWS
from latent_stream.engine.resources import Resources
from latent_stream.inputs.labelled import Inputs, SecondField
from latent_stream.inputs.training_samples import LeftOut
from latent_stream.io.source import Source
from latent_stream.planning import result_memory
from latent_stream.planning.admission import inputs_within_budget
from latent_stream.planning.one_pass import OnePass
from latent_stream.solvers.problem import Problem
from latent_stream.solvers.registry import SOLVERS


def set_aside(
    config: Config, x: Source, y: Source | None, resources: Resources, left_out: LeftOut | None
) -> tuple[Config, SecondField]:
    """The config of a PCA without its `[y]`, and that Y, paired with the samples of X.

    The regression needs every sample's scores, so they are kept until it is done.
    """
    unvalidated = config.model_copy(update={"validation": None})
    both = inputs_within_budget(unvalidated, x, y, resources, left_out)
    own = {
        "x": config.x.model_copy(update={"variables": list(both.features.by_variable)}),
        "y": None,
        "output": config.output.model_copy(update={"scores": True}),
    }
    return config.model_copy(update=own), SecondField(config, both.only_y(both.steps))


def reading_y(
    problem: Problem, y: Inputs, count: int, resources: Resources, scratch_room: float
) -> Layout:
    """How to read Y beside the finished fit `problem`, to regress it on `count` series.

    Each thread has 3·count + 10 sums for each column, as many again while it adds to them, and
    three copies of three earlier rows. The maps take a dozen arrays of count × m on their way into
    the result.
    """
    shape = problem.shape
    m = y.matrix.n_features
    terms = sum(step.n_sums for step in y.steps)
    sums = 8 * m * max(6 * count + 29, 4 * terms)
    held = result_memory.result_bytes(shape) + result_memory.collected_bytes(shape) + 8 * m * terms
    held += _held_rows(problem)
    # Where each time has several rows, the earlier ones can be as many as three blocks.
    row_bytes = 16 * (shape.count + count) + 72 * m * (len(y.samples.dims) > 1)
    job = OnePass(y.matrix, m, row_bytes, afterwards=8 * 12 * count * m, per_thread=sums)
    if resources.client is None:
        resources = replace(resources, baseline=resources.baseline + held + sums // 2)
    layout = job.plan(resources, scratch_room)
    return replace(layout, spare=max(job.spare(resources, layout), 0))


def with_second_field(problem: Problem, resources: Resources, scratch_room: float) -> Problem:
    """The problem whose plan counts the reading of Y. A Y that does not fit is refused now."""
    if not (second := problem.inputs.second_field):
        return problem
    plan, count = (
        problem.plan,
        problem.shape.count * (1 + (problem.config.model.rotation != "none")),
    )
    layout = reading_y(problem, second.inputs, count, resources, scratch_room)
    n_reads = 1 + sum(bool(step.n_sums) for step in second.inputs.steps)
    plan = replace(
        plan,
        peak_memory=max(plan.peak_memory, resources.memory - layout.spare),
        bytes_to_read=plan.bytes_to_read + n_reads * layout.read_plans[ROWS].decoded,
    )
    return replace(problem, plan=plan)


def _held_rows(problem: Problem) -> int:
    """The bytes of the solver's rows and of the sampled ones, which outlast the fit."""
    shape, plan = problem.shape, problem.plan
    kept = SOLVERS[plan.route].needs(shape, plan.batch, plan.basis).kept
    return kept + result_memory.sample_bytes(shape, plan.sampler)[0]

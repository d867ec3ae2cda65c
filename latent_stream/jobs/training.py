"""The stage of a fit that runs the solver and makes a `Model` of its components."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from latent_stream.engine.budget import OverBudget
from latent_stream.engine.executor import Executor
from latent_stream.engine.heap import keep_under
from latent_stream.errors import AccuracyError, InputError
from latent_stream.inputs.balance import balancing_factors
from latent_stream.inputs.gaps import GapsFound
from latent_stream.inputs.places import check_varies, feature_at
from latent_stream.jobs.held_out_responses import HeldOutResponses
from latent_stream.linalg.components import signs_of
from latent_stream.model.arrays import SampleArrays
from latent_stream.model.continuity import follow_signs, is_comparable, signs_at, varimax_rotation
from latent_stream.model.fitted import Model
from latent_stream.model.score_series import ScoreSeries
from latent_stream.model.stacker import Stacker
from latent_stream.planning.filling import fill_notes, plan_with_fill
from latent_stream.solvers.cross_validation import CrossValidation
from latent_stream.solvers.plan import Plan
from latent_stream.solvers.problem import (
    Fallback,
    Fit,
    Problem,
    Subset,
    TooManyComponents,
    Unsuitable,
)
from latent_stream.solvers.resampling import fit_model
from latent_stream.solvers.separate_groups import refusing_separate_groups, sides_to_check
from latent_stream.terminal import get_logger

log = get_logger(__name__)


@dataclass(frozen=True)
class Trained:
    """What a fit has made so far. The scoring stage adds the Q limit and the per-sample results."""

    problem: Problem
    """With the plan and the steps that the fit ended up with."""
    model: Model
    fit: Fit
    """The solver's own result. It has more components than `model` if validation chose fewer."""
    validation: CrossValidation | None
    drift: np.ndarray | None = None
    """The angle of each component from that of the replaced model, in degrees."""
    facts: dict[str, Any] = field(default_factory=dict)
    """Entries for the header of the result."""
    series: ScoreSeries | None = None
    """The training scores in the order of time, if the method needs them and they are known."""
    statistics: dict[str, np.ndarray] = field(default_factory=dict)
    """Variables of the result that follow from the scores or from resampling."""
    values: dict[str, np.ndarray] = field(default_factory=dict)
    """The per-sample variables, if they were gathered in memory."""
    arrays: SampleArrays | None = None
    """The per-sample variables, if they were written block by block instead."""
    held_out_responses: HeldOutResponses = field(default_factory=HeldOutResponses)
    """The errors in Y, which the refits for the control limits add to."""
    scattered: dict[str, np.ndarray] = field(default_factory=dict)
    """The variables `FOR_Y_OUTLIERS` and the extras, of samples that are spread over the data."""


def train(
    problem: Problem, executor: Executor, load_previous: Callable[[int], Model | None] | None = None
) -> Trained:
    """Fit the components, choose how many to keep, and fix their signs.

    `load_previous(count)` gives the first components of the model that this one replaces. It is
    called only once the solver has given back its memory.
    """
    place = problem.config.model.positive
    positive = None if place is None else feature_at(place, problem.inputs.features)
    with problem.inputs.naming_cells():
        problem, fit, validation = _solve(problem, executor)
    facts: dict[str, Any] = {"notes": _notes(problem, fit, validation)}
    # The fit and the model share one set of vectors, since on wide data those fill the budget.
    signs = signs_of(fit.components.weights)
    if positive is not None:
        check_varies(positive, problem.inputs.features, fit.prepared)
        signs = signs_at(fit.components.loadings[positive], signs)
    fit = replace(fit, components=fit.components.flipped(signs))
    count = len(fit.components)
    if validation and (settings := problem.config.validation):
        recommended = validation.best_count(settings.choose or "one-sigma")
        facts |= {"recommended_n_components": recommended, "n_folds": problem.shape.folds}
        facts["buffer"] = problem.inputs.folds.buffer if problem.inputs.folds else 0
        count = recommended if settings.choose else count
    model = _model_of(problem, fit, count)

    keep_under(executor.resources.baseline + executor.layout.spare)
    previous, drift = load_previous(len(model.components)) if load_previous else None, None
    if previous is not None and is_comparable(previous, model):
        components, drift = follow_signs(previous.components, model.components)
        if positive is None:
            model = replace(model, components=components)
            if len(components) == len(fit.components):
                fit = replace(fit, components=components)
    else:
        previous = None
    if problem.config.model.rotation == "varimax":
        model = replace(model, rotation=varimax_rotation(model, previous, positive))
    return Trained(problem, model, fit, validation, drift, facts)


def _model_of(problem: Problem, fit: Fit, count: int) -> Model:
    """The model with the fit's first `count` components."""
    inputs, config, prepared = problem.inputs, problem.config, fit.prepared
    return Model(
        config=config,
        stacker=Stacker(inputs.samples, inputs.features, inputs.responses, config.model.classifies),
        steps=prepared.steps,
        x=prepared.x,
        y=prepared.y,
        components=fit.components.first(count),
        n_samples=prepared.counts.n_samples,
    )


def _solve(problem: Problem, executor: Executor) -> tuple[Problem, Fit, CrossValidation | None]:
    """Fit, and start again with another plan whenever the data proves to need one.

    The problem comes back as it was solved in the end.
    """
    first, gaps = problem.plan, None
    while True:
        try:
            fitting = fit_model(problem)
            if gaps is not None:
                sides = sides_to_check(problem, gaps.counts, gaps.n_observed, gaps.sides)
                fitting = refusing_separate_groups(problem, Subset(), sides, fitting)
            fit, validation = executor.run(fitting)
            if (usable := _usable_shares(problem, fit)) is not None:
                log.info("Some samples cannot train, so the classes are balanced again.")
                inputs = replace(problem.inputs, usable_shares=usable)
                problem = replace(problem, inputs=inputs, first_pass=None)
                del fit, validation
                continue
            return replace(problem, first_pass=None), _counting(fit, gaps), validation
        except GapsFound as found:
            log.info("The data has %s gap(s), which are filled first.", f"{found.counts.n_gaps:,}")
            problem, gaps = (
                plan_with_fill(problem, found, executor.passes),
                replace(found, first_pass=None),
            )
            first = problem.plan
            executor.follow(first.layout)
            continue
        except Fallback as request:
            log.info("%s", request)
            plan = request.plan
        except Unsuitable as cause:
            plan = first = _plan_without(problem.plan, cause)
        except TooManyComponents as counts:
            plan = _plan_for(first, counts)
            log.info("The variance fraction takes more components than planned. Starting again.")
        executor.follow(plan.layout)
        keep_under(executor.resources.baseline)
        problem = replace(problem, plan=plan, first_pass=None)


def _usable_shares(problem: Problem, fit: Fit) -> np.ndarray | None:
    """The classes' shares of the weight, if empty or dropped samples have upset their balance."""
    is_first_try = problem.config.balances_classes and problem.inputs.usable_shares is None
    return fit.prepared.y.mean if is_first_try and balancing_factors(fit.prepared.y.mean) else None


def _counting(fit: Fit, gaps: GapsFound | None) -> Fit:
    """The fit with the counts of the gaps that were filled before its solver saw the data."""
    if gaps is None:
        return fit
    counts = replace(fit.prepared.counts, n_gappy=gaps.counts.n_gappy, n_gaps=gaps.counts.n_gaps)
    return replace(fit, prepared=replace(fit.prepared, counts=counts, n_observed=gaps.n_observed))


def _plan_without(unsuitable: Plan, cause: Unsuitable) -> Plan:
    assert unsuitable.without_route is not None
    try:
        plan = unsuitable.without_route(unsuitable.route)
    except OverBudget as refusal:
        raise OverBudget(f"{cause}, which takes more memory. {refusal}") from None
    log.info("%s", Fallback(plan, str(cause)))
    return plan


def _plan_for(first: Plan, counts: TooManyComponents) -> Plan:
    """A plan for the most components that the variance fraction can take.

    If the budget does not hold those, it is a plan for the fewest that the fraction can take.
    """
    assert first.for_count is not None
    try:
        return first.for_count(counts.most)
    except OverBudget as refusal:
        with suppress(OverBudget):
            return first.for_count(counts.least)
        raise refusal from None


def _notes(problem: Problem, fit: Fit, validation: CrossValidation | None) -> list[str]:
    """What a reader of the result should know. Each note is also logged as a warning."""
    notes = _shortfall_notes(problem, fit) + problem.method.notes(fit.components, fit.prepared)
    notes += fill_notes(fit.prepared.steps)
    if validation:
        notes += validation.notes()
    for note in notes:
        log.warning("%s", note)
    return notes


def _shortfall_notes(problem: Problem, fit: Fit) -> list[str]:
    """Why the fit has fewer components than were asked for. A fit with none is an error."""
    found, wanted = len(fit.components), problem.config.model.n_components
    if not fit.components.converged:
        cause, remedy = "rounding in the stream solver", "Choose another model.solver."
        if fit.prepared.counts.n_gappy:
            cause = "the gaps: it did not settle, or filled them far outside the data's range"
            remedy = 'Set model.missing = "impute".'
        failure = f"NIPALS did not converge on component {found + 1}, because of {cause}."
        if not found:
            raise AccuracyError(f"{failure} {remedy}")
        return [f"{failure} The model has the first {found}. {remedy}"]
    if not found:
        raise InputError(
            "No feature covaries with the responses, which may be constant or all of one class. "
            "Check y and any sample weights."
        )
    if found < wanted:
        reason = problem.method.shortfall
        return [f"The model has {found} of the {wanted} components asked for: {reason}."]
    return []

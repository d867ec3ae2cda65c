"""The stage of a fit that scores the training samples and sets the control limits."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from latent_stream.engine.executor import Executor
from latent_stream.engine.reduction import ROWS, single
from latent_stream.jobs.held_out_classes import HeldOutClasses
from latent_stream.jobs.held_out_limits import HeldOut
from latent_stream.jobs.held_out_responses import HeldOutResponses
from latent_stream.jobs.sampling_errors import with_sampling_errors
from latent_stream.jobs.stand_in_scores import scored_in_memory
from latent_stream.jobs.training import Trained
from latent_stream.jobs.training_intervals import with_intervals
from latent_stream.jobs.training_runs import with_longest_runs
from latent_stream.jobs.updated_limits import (
    calibration_to_carry_over,
    carried_calibration,
    carried_over,
    carried_variogram,
    to_carry_over,
)
from latent_stream.linalg.episode_rule import WINDOW, EpisodeRule, Variogram, root
from latent_stream.linalg.limits import QMoments, predictive_quantile, without_outliers
from latent_stream.linalg.scaling import ratio
from latent_stream.matrix.data_matrix import WEIGHT, Block
from latent_stream.model.arrays import SampleArrays, chunk_steps
from latent_stream.model.fitted import Model
from latent_stream.model.samples import Scorer
from latent_stream.model.score_series import TimeOrder
from latent_stream.model.scoring import (
    Alarms,
    Scoring,
    class_verdicts,
    row_bytes,
    templates,
    verdicts,
)
from latent_stream.preprocessing.fill import fill_of
from latent_stream.solvers.problem import Problem
from latent_stream.solvers.row_sample import DualRows, NarrowedRows, RowSample
from latent_stream.storage.location import Location
from latent_stream.storage.state import digest
from latent_stream.terminal import get_logger
from latent_stream.tuning import current_tuning

log = get_logger(__name__)

_FEWEST_OVER_LIMIT = 10
"""The training samples' own limits are quantiles of their values if this many lie beyond those."""


def score(
    executor: Executor,
    trained: Trained,
    folder: Location | None,
    replaced: dict[str, Any] | None = None,
) -> Trained:
    """Add the per-sample variables and the limits. Large variables are written under `folder`.

    `replaced` is the header of the result that this one replaces.
    """
    trained = replace(
        trained, held_out_responses=HeldOutResponses()
    )  # a retry starts its sums anew
    return with_intervals(executor, _with_limits(executor, trained, folder, replaced))


def _with_limits(
    executor: Executor, trained: Trained, folder: Location | None, replaced: dict[str, Any] | None
) -> Trained:
    problem = trained.problem
    config, matrix = problem.config, problem.inputs.matrix
    rounding, floor = _q_limit_floors(problem, trained)
    model = replace(trained.model, residual_variance=_residual_variance(trained, rounding))
    trained = replace(trained, model=model)
    if not config.output.scores and (done := _without_a_pass(problem, executor, trained, replaced)):
        return with_sampling_errors(with_longest_runs(executor, done, None, replaced))

    only = None if config.output.scores else ("scores", "t2", "q", "n_missing")
    folds = trained.validation.predictions if trained.validation else None
    scorer = Scorer(model, training=True, q_threshold=floor, only=only, folds=folds)
    scorer = replace(scorer, has_gaps=trained.fit.prepared.counts.n_gappy > 0)
    scoring = _scoring_pass(problem, executor, scorer, folder)
    order = TimeOrder.of(problem.inputs.samples) if model.method.needs_score_series else None
    scoring = replace(scoring, sampler=problem.sampler_of_whole_rows, order=order)
    with problem.inputs.naming_cells():
        stand_in = trained.fit.stand_in
        scored = executor.run(scored_in_memory(scoring, stand_in)) if stand_in else None
        scored = scored or executor.run(single(scoring))
    trained = with_longest_runs(executor, trained, scored, replaced)
    trained = with_sampling_errors(trained, scored.series)
    trained = _with_classical_limits(
        problem, trained, QMoments(scored.q.mean[0], scored.q.variance[0])
    )
    own_limits = scorer.t2_limit, trained.model.q_limit
    if config.holds_samples_out:
        distances = np.hstack(scored.distances)
        held_out = _held_out(trained, scored.sample)
        with executor.solving():
            values = held_out.values(distances)
            trained = _calibrated(trained, held_out, values)
        trained = _with_held_out_limits(executor, trained, values, held_out.series())
    if config.limits.method == "held-out":
        confidence = config.limits.confidence
        if distances.shape[1] * (1 - confidence) >= _FEWEST_OVER_LIMIT:
            # The pass has named the features behind T² and Q only above these lower bounds.
            t2, q = (float(predictive_quantile(own, confidence)) for own in distances[:2])
            own_limits = max(t2, scorer.t2_limit), max(q, floor)
        trained = replace(trained, model=_knowing(trained.model, distances[0], own_limits[0]))

    # Only now are the limits known, and with them the alarms.
    gathered, n_alarms = {}, None
    if scoring.target:
        n_alarms = executor.run(single(Alarms(scoring.target, trained.model, *own_limits)))
    elif config.output.scores:
        gathered = scored.gathered(scorer, matrix)
        gathered |= verdicts(Block(matrix, {}), gathered["t2"], gathered["q"], *own_limits)
        gathered |= class_verdicts(trained.model, gathered.__getitem__)
        n_alarms = int(gathered["alarm"].sum())
    facts = trained.facts | {"n_alarms": n_alarms}
    trained = replace(trained, scattered=scored.scattered_values())
    return replace(trained, values=gathered, arrays=scoring.target, facts=facts)


def _held_out(trained: Trained, sample: RowSample) -> HeldOut:
    problem, model = trained.problem, trained.model
    classes = (
        HeldOutClasses(problem, model)
        if model.stacker.classifies and not model.calibration
        else None
    )
    needs_errors = model.predicts_amounts and not trained.validation
    responses = trained.held_out_responses if needs_errors else None
    return HeldOut(problem, trained.fit, model, sample, classes, responses)


def _calibrated(trained: Trained, held_out: HeldOut, values: np.ndarray) -> Trained:
    """With what a classifier has learned from the refits that gave T² and Q, the `values`."""
    if held_out.classes is None:
        return trained
    rounding = _q_limit_floors(trained.problem, trained)[0]
    calibration, notes = held_out.classes.calibration(held_out.scattered(), values[1], rounding)
    model = replace(trained.model, calibration=calibration)
    for note in notes:
        log.warning("%s", note)
    facts: dict[str, Any] = {"notes": trained.facts["notes"] + notes}
    if not model.config.output.scores:
        facts["calibration"] = calibration_to_carry_over(model)
    return replace(trained, model=model, facts=trained.facts | facts)


def _knowing(model: Model, t2: np.ndarray, own_limit: float) -> Model:
    """The model with `training_t2`, if its training samples would alarm when scored as new ones.

    In wide data, a component that has fitted noise has large scores in those samples alone.
    """
    between = np.sort(t2[(t2 > model.t2_limit(new_samples=True)) & (t2 <= own_limit)])
    if len(between) <= len(t2) * (1 - model.config.limits.confidence):
        return model
    return replace(model, training_t2=np.append(between, own_limit))


def _without_a_pass(
    problem: Problem, executor: Executor, trained: Trained, replaced: dict[str, Any] | None
) -> Trained | None:
    """The model with its limits, if the solver has learned enough to set them."""
    fit, model = trained.fit, trained.model
    if problem.config.limits.method == "classical":
        if not (fit.q_moments and len(fit.components) == len(model.components)):
            return None
        trained = _with_classical_limits(problem, trained, fit.q_moments)
        if not problem.config.holds_samples_out:
            return trained
    first_row, earlier = 0, np.zeros((2, 0))
    if fit.sample.n_read < problem.shape.n and not isinstance(fit.rows, DualRows | NarrowedRows):
        if not (carried := carried_over(problem, fit, model, replaced)):
            return None
        first_row, earlier = carried
        if model.stacker.classifies:  # the few new samples could not calibrate it
            if not (replaced and (calibration := carried_calibration(problem, model, replaced))):
                return None
            facts = trained.facts | {"calibration": replaced["calibration"]}
            trained = replace(
                trained, model=replace(trained.model, calibration=calibration), facts=facts
            )
    held_out = _held_out(trained, fit.sample)
    with executor.solving():
        values = np.hstack([earlier, held_out.values(held_out.trained_values(first_row))])
        if not values.size:
            return None
        trained = _calibrated(trained, held_out, values)
    series = held_out.series(first_row)
    return _with_held_out_limits(executor, trained, values, series, replaced if first_row else None)


def _scoring_pass(
    problem: Problem, executor: Executor, scorer: Scorer, folder: Location | None
) -> Scoring:
    """The pass that gathers the variables in memory, or writes them if they are large."""
    model, matrix, keeps_scores = scorer.model, problem.inputs.matrix, problem.config.output.scores
    blocks, size = executor.layout.read_plans[ROWS].grid, row_bytes(scorer, matrix)
    identity = digest(model.identity(), keeps_scores, problem.config.limits.method)
    identity = digest(identity, repr(problem.config.validation)) if scorer.folds else identity
    is_large = size * matrix.n_samples > current_tuning().gathered_bytes
    if not (keeps_scores and is_large) or folder is None:
        return Scoring(scorer, identity, blocks, gather=keeps_scores)
    n_threads = executor.layout.n_threads * executor.resources.workers
    steps = chunk_steps(blocks, size, n_threads, folder)
    # The arrays are named after all that decides their content, so a resumed run finds them again.
    identity = digest(identity, steps, matrix.fingerprint())
    blanks = templates(scorer.columns(matrix), model.stacker)
    arrays = SampleArrays.create(folder / identity, blanks, matrix.samples, steps)
    return Scoring(scorer, identity, blocks, arrays)


def _q_limit_floors(problem: Problem, trained: Trained) -> tuple[float, float]:
    """The lowest that any Q limit may be, and the lowest for one that the training samples set.

    The first is the Q that rounding alone gives, which must raise no alarm. The second is also at
    least the mean of Q, (|X|² − the explained sum of squares)/n: one gross outlier inflates the
    variance of Q, and could pull Box's limit under the mean. The factors 4, 1e-20 and 1 − 1e-6 are
    rules of thumb that allow for rounding and for the solvers' tolerance.

    The floor is known before the scoring pass and the limit is not. That pass therefore names the
    features behind every Q above the floor.
    """
    prepared, config = trained.fit.prepared, problem.config
    rounding = 4 * prepared.noise.sum() + 1e-20 * prepared.x_total
    residual = prepared.x_total * (1 - 1e-6) - trained.model.components.x_explained.sum()
    # A low quantile may rightly lie under the mean, and a weighted residual is not the mean of Q.
    stays_above_mean = (
        config.limits.confidence >= 0.9 and WEIGHT not in problem.inputs.matrix.extras
    )
    n = prepared.counts.n_samples
    return rounding / n, max(rounding, residual * stays_above_mean) / n


def _residual_variance(trained: Trained, rounding: float) -> np.ndarray:
    """The variance (p,) that the model leaves of each feature, with a share of the `rounding`."""
    prepared, model = trained.fit.prepared, trained.model
    varies = prepared.factor[: prepared.p] > 0
    squares = prepared.squares[: prepared.p] - model.components.explained_squares()
    if prepared.counts.n_gappy and model.config.model.skips_gaps and not fill_of(model.steps):
        # The first sum covers the observed cells and the second all, so only the total is known.
        left = prepared.x_total - model.components.x_explained.sum()
        squares = varies * left / (prepared.observed[: prepared.p] @ varies) * model.n_samples
    variance = squares.clip(0) / (model.n_samples - 1) + prepared.unfilled_variance
    return varies * (variance + rounding / varies.sum())


def _with_classical_limits(problem: Problem, trained: Trained, q: QMoments) -> Trained:
    limit = max(q.limit(problem.config.limits.confidence), _q_limit_floors(problem, trained)[1])
    return replace(trained, model=replace(trained.model, q_limit=limit, q_freedom=q.freedom))


def _with_held_out_limits(
    executor: Executor,
    trained: Trained,
    values: np.ndarray,
    series: tuple[np.ndarray, np.ndarray],
    updated: dict[str, Any] | None = None,
) -> Trained:
    """With the limits and the rule for episodes that follow from held-out T² and Q, the `values`.

    `series` is `HeldOut.series`. In an update, the header `updated` speaks for the rows before it.
    A classifier with classical limits keeps those, and only notes the values for its updates.
    """
    problem = trained.problem
    confidence, (t2, q) = problem.config.limits.confidence, map(without_outliers, values)
    rounding = _q_limit_floors(problem, trained)[0]
    model = replace(
        trained.model,
        held_out_t2_limit=float(predictive_quantile(t2, confidence)),
        q_limit=max(float(predictive_quantile(q, confidence)), rounding),
        q_freedom=QMoments.of(q).freedom if len(q) > 1 and q.mean() > rounding else 1.0,
    )
    variogram = carried_variogram(updated) + _variogram(problem, *series, (t2, q))
    facts = {}
    if executor.checkpoints:
        facts = to_carry_over(problem, trained.fit, model, (t2, q), variogram)
    if problem.config.limits.method == "classical":
        return replace(trained, facts=trained.facts | facts)
    excess = [ratio(t2, model.t2_limit(new_samples=True)), ratio(q, model.q_limit)]
    spacing = problem.inputs.samples.shape[0] / model.n_samples
    rule = EpisodeRule.learned(excess, variogram, model.n_samples, spacing)
    return replace(trained, model=replace(model, episode_rule=rule), facts=trained.facts | facts)


def _variogram(
    problem: Problem, rows: np.ndarray, values: np.ndarray, held_out: tuple[np.ndarray, ...]
) -> Variogram:
    """Along the first sample dimension, as a log runs. Outliers count as the highest `held_out`."""
    shape = problem.inputs.samples.shape
    position, series = np.divmod(rows, math.prod(shape[1:]))
    values = np.minimum(values, [[own.max()] for own in held_out])
    variances = np.array([root(own).var() for own in held_out])
    return Variogram.of(series * (shape[0] + WINDOW) + position, values, variances)

"""The stage of a fit that relates a second field Y to the scores, and tests what it finds.

In PCA, Y takes no part in the fit. The fit is planned and run as if there were no `[y]`, and Y is
read afterwards, on its own. MCA and CCA have their maps of Y already, and need only p-values.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from latent_stream.config import Config
from latent_stream.engine.budget import OverBudget
from latent_stream.engine.executor import Executor, Layout
from latent_stream.engine.heap import keep_under
from latent_stream.engine.reduction import ROWS, single
from latent_stream.inputs.labelled import Inputs
from latent_stream.jobs.running import check_not_rewritten, scratch_room
from latent_stream.jobs.training import Trained
from latent_stream.linalg.regression_maps import LAGS, RegressionSums, p_values
from latent_stream.linalg.scaling import ratio
from latent_stream.matrix.data_matrix import Block
from latent_stream.model.score_series import ScoreSeries, TimeOrder
from latent_stream.model.second_field import Regressing
from latent_stream.planning.second_field import reading_y
from latent_stream.preprocessing.steps import Step, final_baselines, leftover
from latent_stream.solvers.problem import Problem
from latent_stream.solvers.step_fitting import learn_steps

_ROWS_FOR_TERMS = 2048
"""The first rows, in which the terms of a climatology are counted. They span five years of days."""


def with_regression_maps(executor: Executor, trained: Trained) -> Trained:
    """The fit with those of `y_patterns`, `y_correlations` and `y_p_value` that it still lacks."""
    if trained.problem.inputs.second_field:
        return _of_pca(executor, trained)
    if trained.problem.config.model.takes("y_field") and trained.series:
        return _of_pairs(executor, trained, trained.series)
    return trained


def _of_pca(executor: Executor, trained: Trained) -> Trained:
    model, second = trained.model, trained.problem.inputs.second_field
    assert second is not None
    standardising = {"": np.diag(model.score_variance**-0.5)}
    if model.rotation is not None:
        standardising["rotated_"] = standardising[""] @ model.rotation
    matrix = np.hstack(list(standardising.values()))
    sums, steps = _read(executor, trained, second.inputs, matrix)
    sums.y = sums.y.above(leftover(steps))
    slopes, correlations = sums.regressions()
    series = trained.series and replace(trained.series, values=trained.series.values @ matrix)
    n = sums.n_observed - _shared_terms(trained, second.inputs, steps)
    p = p_values(correlations, n, _autocorrelations(series, len(slopes)), sums.autocorrelations)
    maps = {"y_patterns": slopes, "y_correlations": correlations, "y_p_value": p}
    found = {
        prefix + name: part
        for name, values in maps.items()
        for prefix, part in zip(standardising, np.split(values, len(standardising)), strict=True)
    }
    if not second.config.output.scores:
        trained = replace(trained, values={}, arrays=None, facts=trained.facts | {"n_alarms": None})
    return replace(trained, statistics=trained.statistics | found)


def _of_pairs(executor: Executor, trained: Trained, series: ScoreSeries) -> Trained:
    """Y is read once more, for its autocorrelation, only if that of some score makes it matter."""
    model, prepared = trained.model, trained.fit.prepared
    y = trained.problem.inputs.only_y(model.steps)
    rho, of_y = np.ones((1, len(model.components))), np.zeros((len(LAGS), len(model.y.mean)))
    if series.is_autocorrelated.any():
        of_y = _read(executor, trained, y, np.zeros((0, 0)))[0].autocorrelations
        rho = _autocorrelations(series, len(model.components))
    correlations = ratio(model.components.y_shares.T, np.sqrt(prepared.y_squares)).clip(-1, 1)
    correlations[:, model.y.masked] = np.nan
    n = prepared.n_observed[prepared.p :] * series.weighted_share
    n = n - _shared_terms(trained, y, y.steps)
    p = p_values(correlations, n, rho, of_y)
    return replace(trained, statistics=trained.statistics | {"y_p_value": p})


def _read(
    executor: Executor, trained: Trained, y: Inputs, standardising: np.ndarray
) -> tuple[RegressionSums, tuple[Step, ...]]:
    """Fit those of Y's steps that have yet to learn, and regress Y on the standardised scores."""
    problem, scratch = trained.problem, executor.scratch
    executor.follow(replace(executor.layout, hold={}))  # gives back any copy of X in memory
    keep_under(executor.resources.baseline)
    resources = executor.resources
    room = (
        scratch_room(scratch)
        if scratch and (problem.config.output.store or not resources.client)
        else 0
    )
    try:
        layout = reading_y(problem, y, standardising.shape[1], resources, room)
    except OverBudget:
        if problem.inputs.second_field:
            raise
        # The blocks in which a pair's X and Y were scored together have room for Y alone.
        layout = Layout({ROWS: replace(executor.layout.read_plans[ROWS], copy_grids=None)}, 1)
    own = Executor(y.matrix, layout, resources, scratch and scratch / "y", None, executor.listener)
    scores = trained.arrays or trained.values.get("scores")
    if scores is None or not standardising.size:
        scores = np.zeros((y.samples.size, 0))
    with y.naming_cells():
        subset = own.run(learn_steps(Problem(y, Config(), problem.plan)))
        n_threads, blocks = layout.n_threads * resources.workers, layout.read_plans[ROWS].grid
        order = TimeOrder.of(y.samples)
        sums = own.run(single(Regressing(subset, order, blocks, n_threads, scores, standardising)))
    check_not_rewritten(y.matrix)
    executor.bytes_read += own.bytes_read
    return sums, subset.steps


def _autocorrelations(series: ScoreSeries | None, count: int) -> np.ndarray:
    """ρ (lags, A) of the scores. In time even a weak one counts, since Y's may be strong."""
    if series is None:
        return np.ones((1, count))
    return series.autocorrelations(series.is_autocorrelated | series.is_time_series)


def _shared_terms(trained: Trained, y: Inputs, y_steps: tuple[Step, ...]) -> int:
    """The degrees of freedom that a climatology or trend has taken from both X and Y."""
    counts = []
    for matrix, steps in (
        (trained.problem.inputs.matrix, trained.model.steps),
        (y.matrix, y_steps),
    ):
        first = max(_ROWS_FOR_TERMS * matrix.samples[matrix.lead] // matrix.n_samples, 1)
        extras = Block(matrix, {matrix.lead: slice(0, first)}).extras
        baselines = final_baselines(steps, of_any_months=True)
        counts.append(sum(step.terms(extras).any(0).sum() - 1 for step in baselines))
    return int(min(counts))

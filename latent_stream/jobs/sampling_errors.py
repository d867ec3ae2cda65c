"""The effective number of samples behind each component, and North's error that follows from it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from latent_stream.jobs.training import Trained
from latent_stream.linalg.projector import project
from latent_stream.model.score_series import ScoreSeries, TimeOrder
from latent_stream.solvers.held_out import scorable
from latent_stream.solvers.problem import weights_of
from latent_stream.solvers.row_sample import DualRows, NarrowedRows


def with_sampling_errors(trained: Trained, kept: Sequence[np.ndarray] | None = None) -> Trained:
    """The fit with its scores as series and, for PCA, with `n_effective` and `north_error`.

    `kept` is `Scored.series`. Without a scoring pass, the rows that the solver holds are scored.
    """
    model, order = trained.model, TimeOrder.of(trained.problem.inputs.samples)
    if not model.method.needs_score_series:
        return trained
    table = _of_held_rows(trained) if kept is None else np.vstack(kept)
    series = ScoreSeries.of(order, table[:, 0].astype(int), table[:, 2:], table[:, 1])
    trained = replace(trained, series=series)
    if not model.method.has_north_error:
        return trained
    n, variance = model.n_samples, model.components.x_explained / (model.n_samples - 1)
    if series is not None:
        n_effective = series.n_effective(n)
    else:  # where all n samples are known and none has a neighbour, they count as independent
        n_effective = np.full(len(variance), float(n) if kept or len(table) == n else np.nan)
    # North et al. (1982): an eigenvalue λ of n independent samples has the error λ·√(2/n).
    errors = {"n_effective": n_effective, "north_error": variance * np.sqrt(2 / n_effective)}
    return replace(trained, statistics=trained.statistics | errors)


def _of_held_rows(trained: Trained) -> np.ndarray:
    """As `Scored.series`, from the rows that were kept for held-out limits.

    There are none for classical limits. The few new rows of an update do not speak for the record.
    """
    model, fit, shape = trained.model, trained.fit, trained.problem.shape
    goal = replace(model.method.goal(fit.prepared), count=len(model.components), explained=None)
    if isinstance(rows := fit.rows, NarrowedRows):
        x, y, _ = np.hsplit(rows.compressed.rows, [rows.p, rows.p + rows.m])
        narrowed = model.method.fit(x, y, goal)
        if len(narrowed) == len(model.components):
            scores = project(rows.rows[:, : rows.p], narrowed).scores
            return np.column_stack([rows.numbers, rows.weights, scores])
    if isinstance(rows, DualRows):
        roots = np.sqrt(rows.weights)[:, None]
        rotated = model.method.fit(rows.x * roots, rows.y * roots, goal)
        if len(rotated) == len(model.components):
            return np.column_stack([rows.numbers, rows.weights, project(rows.x, rotated).scores])
    if fit.sample.n_read < shape.n:
        return np.zeros((0, 2 + len(model.components)))
    tile = fit.sample.joined(shape.p, shape.m)
    tile = tile.part(scorable(tile, model.x, model.y, drop=model.config.model.drops_gaps))
    scores = project(model.x.prepare(tile.x), model.components).scores
    return np.column_stack([np.asarray(tile.at), weights_of(tile), scores])

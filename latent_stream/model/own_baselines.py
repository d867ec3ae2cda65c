"""A model whose climatology and trend are those of new data, as `--baseline own` asks.

A model run has another mean state than the observations, and often other dates. Its own anomalies
can still be projected on the observed patterns.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

from latent_stream.config import BaselineSource
from latent_stream.engine.reduction import Reduction
from latent_stream.errors import InputError
from latent_stream.io.source import Source
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.matrix.data_matrix import WEIGHT, DataMatrix
from latent_stream.model.fitted import Model
from latent_stream.model.new_data import inputs_in_all_months
from latent_stream.model.samples import GIVEN_WEIGHT
from latent_stream.preprocessing.building import build_steps, for_times, step_times
from latent_stream.preprocessing.climatology import Climatology
from latent_stream.preprocessing.steps import Baseline, Step
from latent_stream.solvers.problem import Subset
from latent_stream.solvers.step_fitting import StepSums
from latent_stream.terminal import get_logger

log = get_logger(__name__)

RunPass = Callable[[Reduction[Any], DataMatrix, int], Any]
"""Runs a pass over a matrix, given the bytes of each thread's summary, and returns the summary."""


def wants_own(baseline: str) -> bool:
    if baseline not in get_args(BaselineSource):
        raise InputError(f'baseline = {baseline!r} is unknown. Give "training" or "own".')
    return baseline == "own"


def with_own_baselines(model: Model, x: Source, y: Source | None, run: RunPass) -> Model:
    """The model with its climatologies and trends learned again, in one pass each.

    Those of Y are learned again only if `y` is given.
    """
    inputs, season = inputs_in_all_months(model, x, y)
    built = build_steps(model.config, model.stacker.features, model.stacker.responses)
    fresh = [s for s in built if isinstance(s, Baseline) and (y or s.side == "x")]
    if not any(isinstance(step, Baseline) for step in built):
        raise InputError(
            "The model has no climatology or detrend step to take from the new data. "
            "Leave out --baseline own, or fit with such a step."
        )
    own = [_for_new(step, inputs.samples) for step in fresh]
    if season and all(step.keeps_months_apart for step in own):
        inputs = inputs.in_months(*season, keeps_others=False)
    extras = inputs.matrix.extras | step_times(own, inputs.samples)
    if GIVEN_WEIGHT in extras:
        extras[WEIGHT] = extras[GIVEN_WEIGHT]
    unfitted = {step.name: step for step in for_times(own, extras)}
    steps: list[Step] = []
    for step in model.steps:
        if (new := unfitted.get(step.name)) is not None:
            # A fill knows only the training data's mean state, so the gaps are skipped.
            earlier = tuple(s for s in steps if s.side == new.side and not s.fills_gaps)
            matrix = replace(inputs.matrix, extras=extras)
            matrix = replace(matrix, y=()) if new.side == "x" else matrix
            with inputs.naming_cells():
                size = 16 * new.n_sums * matrix.width
                sums = run(StepSums(Subset(earlier), (new,), None), matrix, size)
            new = new.learn(*sums)
        steps.append(new or step)
    return replace(model, steps=tuple(steps))


def _for_new(step: Step, samples: Coordinates) -> Step:
    if isinstance(step, Climatology) and not step.spans_base_period(samples):
        log.info("The new data does not span the base period, so all of it gives the climatology.")
        step = replace(step, setting=step.setting.model_copy(update={"start": None, "end": None}))
    return step.for_samples(samples)

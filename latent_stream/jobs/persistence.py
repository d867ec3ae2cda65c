"""The skill of persistence, the forecast that Y's anomaly stays as it is, for a model to beat."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from latent_stream.engine.executor import Executor
from latent_stream.engine.reduction import PassOptions, Reduction, single
from latent_stream.errors import InputError
from latent_stream.jobs.training import Trained
from latent_stream.linalg.prediction_errors import Errors
from latent_stream.matrix.data_matrix import FOLD, WEIGHT, Block, DataMatrix, tile_rows
from latent_stream.matrix.field import Field
from latent_stream.preprocessing.steps import Step, steps_of

_HAS_EARLIER = "has an earlier value"
_LEAST_SHARE = 0.5
"""Persistence is compared with the model only if it can forecast this share of the samples."""


def with_persistence(executor: Executor, trained: Trained) -> Trained:
    """Add `persistence_rmse` and `persistence_correlation` to a cross-validated forecast.

    Y at a sample's own time is what an earlier sample predicts. So there is no persistence where
    those are not among the samples, as with one season of each year.
    """
    model, inputs = trained.model, trained.problem.inputs
    if not (model.lead and trained.validation) or model.stacker.classifies:
        return trained
    try:
        dim, earlier = inputs.samples.time_dim, model.lead.issued_before(inputs.samples)
    except InputError:  # several samples share a valid time
        return trained
    if np.mean(earlier >= 0) < _LEAST_SHARE:
        return trained
    known = Field.of(_HAS_EARLIER, (earlier >= 0).view(np.int8), (dim,), inputs.samples.sizes)
    earlier = np.where(earlier < 0, np.arange(len(earlier)), earlier)
    before = replace(inputs.matrix, x=()).taking(dim, earlier).with_extras({_HAS_EARLIER: known})
    request = _Persistence(before, steps_of(model.steps, "y"), np.nan_to_num(model.y.mean))
    errors = executor.run(single(request))
    found = {"persistence_rmse": errors.rmse[0], "persistence_correlation": errors.correlation[0]}
    return replace(trained, statistics=trained.statistics | found)


@dataclass(frozen=True)
class _Persistence(Reduction[Errors]):
    """The errors of persistence on the samples that were held out. It reads Y alone."""

    before: DataMatrix
    """For each sample, the Y of a lead earlier."""
    steps: tuple[Step, ...]
    mean: np.ndarray
    label = "persistence"

    @property
    def options(self) -> PassOptions:
        return PassOptions(counts_as_pass=False, resumable=False)

    def start(self, matrix: DataMatrix) -> Errors:
        return replace(Errors.zeros(0, matrix.n_responses, classes=False), origin=self.mean)

    def add(self, summary: Errors, block: Block) -> Errors:
        before, height = Block(self.before, block.region), tile_rows(4 * len(self.mean))
        counts = (block.extras[FOLD] >= 0) & (before.extras[_HAS_EARLIER] > 0)
        roots = np.sqrt(block.extras.get(WEIGHT, 1.0) * counts)[:, None]
        for at in (slice(start, start + height) for start in range(0, len(roots), height)):
            y, earlier = (self._anomalies(own, at) * roots[at] for own in (block, before))
            y[np.isnan(earlier)] = np.nan
            summary.add(y, [earlier], roots[at, 0])
        return summary

    def _anomalies(self, block: Block, at: slice) -> np.ndarray:
        values, extras = block.y(at), {name: own[at] for name, own in block.extras.items()}
        for step in self.steps:
            values = step.apply(values, extras)
        return values - self.mean

    def merge(self, first: Errors, second: Errors) -> Errors:
        return first + second

"""The pass that sums the features' contributions over some samples, and their means."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from latent_stream.coords.labels import show
from latent_stream.engine.executor import Executor
from latent_stream.engine.reduction import Reduction, single
from latent_stream.engine.resources import Resources
from latent_stream.inputs.labelled import Inputs
from latent_stream.matrix.coordinates import Columns
from latent_stream.matrix.data_matrix import Block, DataMatrix, scoring_rows
from latent_stream.model.contributions import terms
from latent_stream.model.fitted import Model
from latent_stream.model.samples import SAMPLE_LIMITS, Scorer
from latent_stream.planning.one_pass import OnePass

_PER_FEATURE = ("t2", "q", "absolute_q", "n_missing")
_PER_SAMPLE = ("t2", "q", *SAMPLE_LIMITS, "alarm")
_TABLE_BYTES = 1500
"""A rule of thumb for what one feature takes as a row of the table, as objects and as text."""


@dataclass(frozen=True)
class Sums:
    """Sums over the samples that could be scored."""

    features: pd.DataFrame
    """The columns `_PER_FEATURE`, with a row for each feature that is not masked, by its name."""
    samples: pd.Series
    """`_PER_SAMPLE`, the count `n`, and `n_judged`, which leaves out samples of weight 0."""

    def __add__(self, other: Sums) -> Sums:
        """The sums of both, whose models may differ in their features."""
        return Sums(self.features.add(other.features, fill_value=0), self.samples + other.samples)

    def means(self) -> dict[str, Any]:
        """The mean statistics and contributions, from the feature that adds most.

        The order follows the statistic that is furthest over its limit. A share of Q is that of
        the absolute terms, so a feature that swings both ways keeps its place.
        """
        total, n = self.samples, int(self.samples["n"])
        facts: dict[str, Any] = {"n_samples": n, "n_alarms": int(total["alarm"])}
        table, excess = pd.DataFrame({"n_missing": self.features["n_missing"].astype(int)}), {}
        for name, sizes in (("q", "absolute_q"), ("t2", "t2")):
            limit = total[f"sample_{name}_limit"] / total["n_judged"] if total["n_judged"] else None
            facts |= {name: total[name] / n, f"{name}_limit": limit}
            excess[name] = total[name] / (limit or np.inf)
            table[name] = self.features[name] / n
            table[f"{name}_share"] = self.features[sizes] / (total[name] or 1)
        facts["statistic"] = statistic = max(excess, key=excess.__getitem__)
        table = table.sort_values(f"{statistic}_share", key=np.abs, ascending=False, kind="stable")
        return facts | {"features": table.reset_index(names="feature").to_dict("records")}


@dataclass(frozen=True)
class _Summing(Reduction[list[np.ndarray]]):
    """Its summary is the numbers of `Sums`: those (4, p) of the features, and those of samples."""

    model: Model
    label = "contributions"

    def start(self, matrix: DataMatrix) -> list[np.ndarray]:
        return [np.zeros((len(_PER_FEATURE), matrix.n_features)), np.zeros(len(_PER_SAMPLE) + 2)]

    def add(self, summary: list[np.ndarray], block: Block) -> list[np.ndarray]:
        scorer = Scorer(self.model, only=_PER_SAMPLE)
        values = scorer.score(block)
        is_scored = np.isfinite(values["q"])
        counts = [is_scored.sum(), np.isfinite(values["sample_q_limit"][is_scored]).sum()]
        summary[1] += [*(np.nansum(values[name][is_scored]) for name in _PER_SAMPLE), *counts]
        for raw in block.tiles(is_scored, scoring_rows(block.matrix.width)):
            t2, q = terms(self.model, *scorer.projected(raw))
            summary[0] += [t2.sum(0), q.sum(0), np.abs(q).sum(0), np.isnan(raw.x).sum(0)]
        return summary

    def merge(self, first: list[np.ndarray], second: list[np.ndarray]) -> list[np.ndarray]:
        return [a + b for a, b in zip(first, second, strict=True)]


def summed_contributions(model: Model, inputs: Inputs, resources: Resources) -> Sums:
    """The sums over all samples of `inputs`, from one pass."""
    matrix, p = inputs.matrix, inputs.matrix.n_features
    per_thread = 3 * 8 * len(_PER_FEATURE) * p  # the sums, and two copies of a tile's
    job = OnePass(matrix, matrix.width, 2 * 8 * len(_PER_SAMPLE), _TABLE_BYTES * p, per_thread)
    with inputs.naming_cells():
        executor = Executor(matrix, job.plan(resources), resources)
        features, samples = executor.run(single(_Summing(model)))
    table = pd.DataFrame(features.T, _names(model.stacker.features), list(_PER_FEATURE))
    return Sums(table[~model.x.masked], pd.Series(samples, [*_PER_SAMPLE, "n", "n_judged"]))


def _names(features: Columns) -> list[str]:
    """`Columns.describe` of every feature, with each label spelt only once."""
    names = []
    for variable, axes in features.by_variable.items():
        places = []
        for dim, size in axes.sizes.items():
            labels = axes.labels(dim)
            places.append(
                [f"{dim}={show(one)}" for one in (range(size) if labels is None else labels)]
            )
        names += [
            f"{variable}[{', '.join(own)}]" if own else variable
            for own in itertools.product(*places)
        ]
    return names

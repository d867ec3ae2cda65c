"""The peaks of episodes, and the features behind them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from latent_stream.matrix.data_matrix import Block
from latent_stream.matrix.field import Region
from latent_stream.model.contributions import contributions
from latent_stream.model.samples import TOP_FEATURES
from latent_stream.score_log.episode_table import Table
from latent_stream.score_log.judged import Judged
from latent_stream.score_log.staged import StagedLog

STATISTICS = ("t2", "q")
CAUSES = ("features", "shares", "contributions")
"""The columns of the table that say which features are behind a peak."""
_N_FEATURES = 10
_MOST_READS, _MOST_BYTES = 100, 2**28
"""A run reads the features of its highest peaks again until it reaches either of these. They are
rules of thumb, which keep a run with very many episodes from reading its input twice."""
_SAME_STATISTIC = 1e-6
"""Contributions that sum this closely to a logged T² or Q are those of the model that logged it."""


@dataclass(frozen=True)
class Peaks:
    """For each of k stretches of a series, its highest sample so far."""

    excess: np.ndarray
    position: np.ndarray
    which: np.ndarray
    """The index in `STATISTICS` of the statistic that is furthest over its limit."""
    value: np.ndarray
    """That statistic."""
    features: np.ndarray
    shares: np.ndarray
    """(k, `TOP_FEATURES`): what the log has as its cause."""

    @classmethod
    def none(cls, k: int) -> Peaks:
        top = k, TOP_FEATURES
        position, which = np.zeros((2, k), int)
        return cls(np.zeros(k), position, which, np.zeros(k), np.full(top, -1), np.zeros(top))

    def add(self, log: StagedLog, region: Region, excess: np.ndarray, owners: np.ndarray) -> None:
        """Take a region's `excess` (2, n, m). `owners` (n, m) has each sample's stretch, or −1."""
        worst, flat = np.fmax(*excess).ravel(), owners.ravel()
        cells = np.flatnonzero(flat >= 0)
        cells = cells[worst[cells] > np.maximum(self.excess[flat[cells]], 1)]
        cells = cells[np.argsort(-worst[cells], kind="stable")]
        rows, highest = np.unique(flat[cells], return_index=True)
        cells, start = cells[highest], next(iter(region.values())).start
        self.excess[rows], self.position[rows] = worst[cells], start + cells // owners.shape[1]
        self.which[rows] = excess[1].ravel()[cells] == worst[cells]
        for which in np.unique(self.which[rows]):
            name, own = STATISTICS[which], self.which[rows] == which
            self.value[rows[own]] = log.read(region, name)[cells[own]]
            for part, out in (("features", self.features), ("shares", self.shares)):
                top = log.read(region, f"{name}_top_{part}")[cells[own]]
                out[rows[own], : top.shape[1]] = top

    def causes(self, judged: Judged, series: np.ndarray, known: Mapping[float, Any]) -> Table:
        """The `CAUSES`. `known` has those that earlier runs worked out, by the peak's excess.

        The log itself names three features without their signs. For more, the peak's sample is
        read from the input again.
        """
        shape = len(series), _N_FEATURES
        names, (shares, terms) = np.full(shape, "", object), np.full((2, *shape), np.nan)
        logged, inverse = np.unique(self.features, return_inverse=True)
        describe = judged.staged.schema.stacker.features.describe
        described = np.array([describe(j) if j >= 0 else "" for j in logged.tolist()], object)
        names[:, :TOP_FEATURES] = described[inverse].reshape(self.features.shape)
        shares[:, :TOP_FEATURES] = np.where(self.features >= 0, self.shares, np.nan)

        n_reads = n_bytes = 0
        for row in np.argsort(-self.excess, kind="stable")[: np.count_nonzero(self.excess)]:
            if earlier := known.get(float(self.excess[row])):
                names[row], shares[row], terms[row] = earlier
                continue
            if n_reads >= _MOST_READS or n_bytes >= _MOST_BYTES:
                continue
            if not (block := _sample(judged, int(self.position[row]), int(series[row]))):
                continue
            own = contributions(judged.model, block)[self.which[row]][0]
            n_reads, n_bytes = n_reads + 1, n_bytes + block.bytes_read
            adds = np.abs(own) if STATISTICS[self.which[row]] == "q" else own
            if np.isclose(adds.sum(), self.value[row], _SAME_STATISTIC, 0):
                top = np.argsort(-np.abs(own), kind="stable")[:_N_FEATURES]
                top, describe = top[own[top] != 0], judged.model.stacker.features.describe
                names[row, : len(top)] = [describe(j) for j in top.tolist()]
                shares[row, : len(top)], terms[row, : len(top)] = adds[top] / adds.sum(), own[top]
        return dict(zip(CAUSES, (names, shares, terms), strict=True))


def _sample(judged: Judged, position: int, series: int) -> Block | None:
    """A sample of the log as the input has it, if it does."""
    matrix = judged.inputs.matrix
    if (given := int(judged.pairing.placement.sources(slice(position, position + 1))[1][0])) < 0:
        return None
    others = np.unravel_index(series, (1, *judged.inputs.samples.shape[1:]))[1:]
    places = zip(matrix.samples, (given, *map(int, others)), strict=True)
    return Block(matrix, {dim: slice(place, place + 1) for dim, place in places})

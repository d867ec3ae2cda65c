"""Scoring the training samples from a solver's stand-in for the data, with no further read."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from latent_stream.engine.in_threads import in_threads
from latent_stream.engine.reduction import Passes
from latent_stream.matrix.chunk_grid import ChunkGrid
from latent_stream.matrix.data_matrix import Block
from latent_stream.model.samples import CAUSES
from latent_stream.model.scoring import Scored, Scoring
from latent_stream.solvers.stand_in import StandIn


def scored_in_memory(scoring: Scoring, stand_in: StandIn) -> Passes[Scored | None]:
    """The summary that the pass would give, or None if it takes the data's own rows.

    The features behind a high T² or Q are named only for the samples that may raise an alarm.
    """
    scorer, model = scoring.scorer, scoring.scorer.model
    alarming = list(stand_in.alarming)
    stand_in.alarming.clear()  # The plan has no room for these rows beside what follows.
    if scoring.target or scoring.sampler:
        return None
    stand_in = stand_in.like(model.components)
    kept = np.concatenate([np.zeros(0, int), *(tile.at for tile in alarming)])
    if (
        scoring.gather
        and not np.isin(stand_in.may_alarm(model.config.limits.confidence), kept).all()
    ):
        return None
    prepared, matrix = stand_in.prepared, stand_in.matrix
    rotated = replace(
        model,
        steps=prepared.steps,
        x=prepared.x,
        y=prepared.y,
        components=stand_in.components,
        residual_variance=None,
    )
    whole = ChunkGrid.regular(matrix.samples, matrix.samples)
    scoring = replace(
        scoring,
        scorer=replace(scorer, model=rotated, q_threshold=np.inf),
        read=whole,
        watches=False,
    )
    scored = scoring.add(scoring.start(matrix), Block(matrix, whole.regions()[0]))
    for values in scored.values:
        # A rotated row is whole or empty. An empty one lacks all of the data's own features.
        values["n_missing"][values["n_missing"] > 0] = np.count_nonzero(~model.x.masked)
        for name, blank in scorer.blanks(matrix, 1).items():
            if name in CAUSES:
                values[name][:] = blank
        calls = [partial(scorer.causes, tile) for tile in alarming]
        for tile, causes in zip(alarming, (yield from in_threads("causes", calls, 2)), strict=True):
            for name, own in causes.items():
                values[name][tile.at] = own
    return scored

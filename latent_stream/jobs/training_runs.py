"""The part of a fit that finds the longest repeats and gaps of the training samples.

An update that reads only the appended samples goes on from the entry `runs` of the replaced
header. That holds lengths and no values: those of the longest runs that had ended, and of the runs
that lasted to the last sample. An update that reads that sample again continues them exactly.
One that begins after it takes repeats on both sides for one run, which can only raise a limit.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from latent_stream.engine.executor import Executor
from latent_stream.engine.reduction import single
from latent_stream.jobs.training import Trained
from latent_stream.linalg.runs import DEAD, EMPTY, FROZEN, RUN, STUCK, RunSearch, Stretch, keys
from latent_stream.matrix.data_matrix import DataMatrix
from latent_stream.matrix.lagged import input_columns
from latent_stream.model.longest_runs import LongestRuns
from latent_stream.model.scoring import Scored
from latent_stream.solvers.registry import SOLVERS
from latent_stream.solvers.run_search import input_positions, watched_features


def with_longest_runs(
    executor: Executor, trained: Trained, scored: Scored | None, replaced: dict[str, Any] | None
) -> Trained:
    """`scored` is None if there was no scoring pass. `replaced` is the old result's header."""
    problem, matrix = trained.problem, trained.problem.inputs.matrix
    if (watch := problem.watch) is None:
        return trained
    search = (scored and scored.runs) or trained.fit.runs
    if search is None:
        return replace(trained, model=replace(trained.model, longest_runs=_from_counts(trained)))
    search, entry = search.merged(watch.start(matrix)), (replaced or {}).get("runs")
    start = search.stretches[-1].start if search.stretches else matrix.n_samples
    if start and not (len(search.stretches) <= 1 and _describes(entry, matrix, start)):
        search, start = executor.run(single(watch)), 0
    longest, open_runs = _lengths(search, matrix.n_samples, entry if start else None)

    facts = trained.facts
    if SOLVERS[problem.plan.route].adds_new_samples:
        facts = facts | {"runs": _to_carry_over(matrix, longest, open_runs)}
    np.maximum.at(longest, (open_runs["kind"], open_runs["column"]), open_runs["length"])
    model = replace(trained.model, longest_runs=_over_all_columns(trained, longest))
    return replace(trained, model=model, facts=facts)


def _describes(entry: dict[str, Any] | None, matrix: DataMatrix, start: int) -> bool:
    """Whether the header's entry speaks for the rows before `start`."""
    return bool(
        entry
        and start <= entry["n_rows"]
        and entry["settled"] <= matrix.n_samples
        and entry["stamp"] == (entry["settled"] and matrix.fingerprint(entry["settled"]))
    )


def _to_carry_over(matrix: DataMatrix, longest: np.ndarray, runs: np.ndarray) -> dict[str, Any]:
    length = matrix.complete_length()
    return {
        "settled": length,
        "stamp": length and matrix.fingerprint(length),
        "n_rows": matrix.n_samples,
        "longest": [np.trim_zeros(row, "b").tolist() for row in longest],
        "open": runs.tolist(),
    }


def _lengths(
    search: RunSearch, n_rows: int, entry: dict[str, Any] | None
) -> tuple[np.ndarray, np.ndarray]:
    """The longest runs (4, k) that have ended, and the runs that last to the last sample."""
    stretch = Stretch(n_rows, n_rows)
    if search.stretches:
        search, stretch = search.following(None)
    assert search.longest is not None
    longest, runs = search.longest.copy(), stretch.runs.copy()
    is_open = stretch.is_at_end(runs)
    if entry is not None:
        for row, earlier in zip(longest, entry["longest"], strict=True):
            np.maximum(row[: len(earlier)], earlier, out=row[: len(earlier)], casting="unsafe")
        old = np.array([tuple(run) for run in entry["open"]], RUN)
        first = stretch.ends[old["kind"], 0]
        n_unseen = first - old["stop"]
        old["length"] += np.where(first < 0, 0, n_unseen.clip(None, 0))
        old, first, n_unseen = (own[old["length"] > 0] for own in (old, first, n_unseen))
        heads = np.flatnonzero(stretch.is_at_start(runs))
        _, left, right = np.intersect1d(keys(old), keys(runs)[heads], True, True)
        runs["start"][heads[right]] = old["start"][left]
        runs["length"][heads[right]] += old["length"][left] + (n_unseen[left] == 1)
        runs = np.concatenate([runs, np.delete(old, left)])
        is_open = np.concatenate([is_open, np.delete(first, left) < 0])
    ended = runs[~is_open]
    np.maximum.at(longest, (ended["kind"], ended["column"]), ended["length"])
    return longest, runs[is_open]


def _over_all_columns(trained: Trained, longest: np.ndarray) -> LongestRuns:
    """Each lag of a feature gets its lengths, and a feature that is not watched gets NaN."""
    features = trained.model.stacker.features
    size = input_columns(features).size
    lengths = np.full((2, size), np.nan, np.float32)
    lengths[:, watched_features(size)] = longest[STUCK] + 1, longest[DEAD]
    repeat, gap = lengths if size == features.size else lengths[:, input_positions(features)]
    return LongestRuns(repeat, gap, longest[FROZEN, 0] + 1.0, float(longest[EMPTY, 0]))


def _from_counts(trained: Trained) -> LongestRuns:
    """Where no pass has seen whole rows, the counts of gaps still show where there were none."""
    prepared, counts = trained.fit.prepared, trained.fit.prepared.counts
    is_known = not (counts.n_gappy and trained.model.config.model.drops_gaps)
    is_complete = is_known & (prepared.n_observed[: prepared.p] == counts.n_samples)
    return LongestRuns.from_counts(is_complete, has_empty_samples=counts.n_empty > 0)

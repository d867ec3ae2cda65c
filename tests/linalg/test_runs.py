"""The search for runs against a loop over the samples, in any order of stretches."""

from itertools import groupby, pairwise

import numpy as np
import pytest

from latent_stream.linalg.runs import DEAD, EMPTY, FROZEN, STUCK, RunSearch, merged_searches


def record(rng, rate):
    """Noise with stretches of every kind, which begin at `rate` in each cell."""
    x = rng.normal(size=(400, 11))
    for row, column in np.argwhere(rng.random(x.shape) < rate):
        columns = slice(None) if rng.random() < 0.15 else column
        x[row : row + rng.geometric(0.15), columns] = rng.choice([np.nan, 1]) * x[row, columns]
    return x


def by_a_loop(x):
    marks, before = {}, None
    for row, sample in enumerate(x):
        gaps = np.isnan(sample)
        marks.setdefault((EMPTY, 0), []).append((row, gaps.all()))
        if gaps.all():
            continue
        is_frozen = before is not None and np.array_equal(sample, before, equal_nan=True)
        marks.setdefault((FROZEN, 0), []).append((row, is_frozen))
        for column in () if is_frozen else range(len(sample)):
            repeats = before is not None and sample[column] == before[column]
            marks.setdefault((DEAD, column), []).append((row, gaps[column]))
            marks.setdefault((STUCK, column), []).append((row, repeats))
        before = sample
    return {
        (*key, run[0][0], run[-1][0] + 1, len(run))
        for key, own in marks.items()
        for run in (list(group) for hit, group in groupby(own, lambda mark: mark[1]) if hit)
    }


def searched(x, rng, start):
    cuts = np.unique([0, len(x), *rng.integers(len(x), size=rng.choice([0, 3, 60]))])
    searches = [start(), start(), start()]
    for low, high in rng.permutation(list(pairwise(cuts))):
        own = x[low:high]
        searches[rng.integers(3)].add(low, high, np.arange(low, high), own, np.isnan(own).all(1))
    return merged_searches(searches).following(None)


@pytest.mark.parametrize("rate", [0.001, 0.01, 0.2])
def test_runs_are_those_of_a_loop(rate):
    rng = np.random.default_rng(0)
    for _ in range(8):
        x = record(rng, rate)
        runs, limits = by_a_loop(x), rng.integers(6, size=(4, 11))
        search, stretch = searched(x, rng, lambda limits=limits: RunSearch(limits))
        found = np.concatenate([*search.long, stretch.runs]).tolist()
        assert len(set(found)) == len(found)
        assert {run for run in runs if run[4] > limits[run[:2]]} <= set(found) <= runs

        search, stretch = searched(x, rng, lambda: RunSearch(longest=np.zeros((4, 11), int)))
        expected = np.zeros((4, 11), int)
        for lengths, own in ((expected, runs), (search.longest, stretch.runs.tolist())):
            for kind, column, _, _, length in own:
                lengths[kind, column] = max(lengths[kind, column], length)
        np.testing.assert_array_equal(search.longest, expected)

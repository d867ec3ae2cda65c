"""Going on from a solver's first pass once the few gaps that it met can be filled.

That pass has summarised the complete rows or columns, and kept the others in memory. Those are
filled and added, so the data is not read again.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from latent_stream.inputs.gaps import GapsFound
from latent_stream.matrix.data_matrix import WEIGHT, Tile
from latent_stream.preprocessing.fill import Fill
from latent_stream.preprocessing.steps import Step, preprocess
from latent_stream.solvers.problem import REST, Problem, Subset
from latent_stream.solvers.row_moments import Groups, RowMoments
from latent_stream.solvers.row_summary import IncompleteRows


@contextmanager
def offering(first_pass: Any) -> Iterator[None]:
    """Let any `GapsFound` that is raised inside the block carry this."""
    try:
        yield
    except GapsFound as found:
        found.first_pass = first_pass
        raise


def added_fills(earlier: Subset, later: Subset) -> tuple[Step, ...] | None:
    """The fills of `later`, if it has exactly the steps of `earlier` besides."""
    others = replace(later, steps=tuple(s for s in later.steps if not isinstance(s, Fill)))
    fills = tuple(step for step in later.steps if isinstance(step, Fill))
    return fills if others.has_steps_of(earlier) else None


@dataclass(frozen=True)
class RowPass:
    """The first pass of the covariance or the stream solver."""

    request: RowMoments
    groups: Groups
    began_at_random: bool = False
    """Whether any of the stream solver's test vectors was purely random."""

    def if_whole(self) -> RowPass | None:
        """This pass, if it covers all samples and has kept every row with gaps."""
        holds_gaps = all(group.holds_all_gaps for group in self.groups.values())
        return self if holds_gaps and self.request.subset.held_out is None else None


def filled_pass(problem: Problem, subset: Subset) -> RowPass | None:
    """The pass over the subset's filled rows, if the problem's first pass gives it."""
    earlier, fold = problem.first_pass, subset.held_out
    if not isinstance(earlier, RowPass) or not (fold is None or fold in earlier.request.folds):
        return None
    if (fills := added_fills(earlier.request.subset, subset)) is None:
        return None
    _, summary = next(earlier.request.leaving_out(earlier.groups, [REST if fold is None else fold]))
    vectors = copy.deepcopy(earlier.request.test_vectors)  # the solver scales them in place
    request = replace(earlier.request, subset=subset, folds=range(0), test_vectors=vectors)
    old, p = summary.incomplete, problem.shape.p
    counts = {name: getattr(old, name) for name in ("n_empty", "n_without_y", "n_zero_weight")}
    summary = copy.deepcopy(replace(summary, incomplete=IncompleteRows(**counts)))
    exact = request if request.precision == "qr" else replace(request, precision="double")
    for rows in old.kept:
        tile = Tile(rows[:, :p], rows[:, p:-1], slice(0, len(rows)), {WEIGHT: rows[:, -1]}, None)
        exact.add_tile(summary, preprocess(tile, fills), np.arange(len(rows)))
    return replace(earlier, request=request, groups={REST: summary})

"""Refusing groups of samples that share no observed feature.

Nothing relates the features of one such group to those of another. Each component would describe
one group and give the others scores of 0, and any filled value would be made up.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from latent_stream.coords.labels import show
from latent_stream.engine.reduction import Passes, Reduction, together
from latent_stream.errors import InputError
from latent_stream.inputs.gaps import Counts
from latent_stream.linalg import linked_columns
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.data_matrix import Block, DataMatrix
from latent_stream.preprocessing.steps import Side
from latent_stream.solvers.problem import Problem, Subset

_MAX_LISTED = 8
"""The most labels that a message lists."""
_MAX_LENGTH = 2**18
"""A longer sample dimension is not examined for the message, so that this takes little memory."""

T = TypeVar("T")
Positions = dict[str, np.ndarray]
"""By dimension, (2, length): the positions at which one group has values, and those of the rest."""


class _Separate(Exception):
    """Ends the computation that ran beside the check. The arguments are the side and its groups."""


def sides_to_check(
    problem: Problem, counts: Counts, n_observed: np.ndarray, sides: Sequence[Side]
) -> list[Side]:
    """Those of the `sides` whose counts of values, `n_observed` (p + m,), allow such groups.

    There are none if a sample is complete. Nor are there if the best and the worst observed column
    have more values than there are samples, since every column then shares a sample with the best.
    """
    if counts.n_gappy < counts.n_samples:
        return []
    n_values = dict(zip("xy", np.split(n_observed, [problem.shape.p]), strict=True))
    most = {side: n.max() + n[n > 0].min() for side, n in n_values.items() if side in sides}
    return [side for side in sides if most[side] <= counts.n_samples]


def refusing_separate_groups(
    problem: Problem, subset: Subset, sides: Sequence[Side], computation: Passes[T]
) -> Passes[T]:
    """The computation, with the check riding on its first pass over rows if it makes one.

    A refusal takes one more pass, to say what splits the samples.
    """

    def check(side: Side) -> Passes[Any]:
        groups = yield ColumnGroups(subset, side)
        if np.ptp(groups[groups >= 0]):
            raise _Separate(side, groups)

    try:
        return (yield from together([*map(check, sides), computation]))[-1]
    except _Separate as found:
        side, groups = found.args
    sizes = np.bincount(groups[groups >= 0])
    largest = groups == sizes.argmax()
    marks = np.array([largest, ~largest & (groups >= 0)])
    of_samples = yield SamplePositions(subset, side, largest)
    columns = problem.inputs.features if side == "x" else problem.inputs.responses
    one, other = (columns.describe(int(mark.argmax())) for mark in marks)
    advice = _by_variables(side, columns, marks) or _by_dimension(
        side, columns, marks, problem.inputs.samples, of_samples
    )
    raise InputError(
        f"The samples fall into {np.count_nonzero(sizes):,} groups that share no observed feature, "
        f"so nothing relates {one} to {other}. {advice}"
    )


@dataclass(frozen=True)
class ColumnGroups(Reduction[np.ndarray]):
    """The groups of X's or Y's columns that the samples link, as `linked_columns` keeps them."""

    subset: Subset
    side: Side
    label = "overlap of gaps"

    def start(self, matrix: DataMatrix) -> np.ndarray:
        return np.full(matrix.n_features if self.side == "x" else matrix.n_responses, -1)

    def add(self, summary: np.ndarray, block: Block) -> np.ndarray:
        for tile in self.subset.tiles(block):
            summary = linked_columns.with_rows(summary, ~np.isnan(getattr(tile, self.side)))
        return summary

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return linked_columns.merged(first, second)


@dataclass(frozen=True)
class SamplePositions(Reduction[Positions]):
    """Where the samples lie that have the columns which `group` (p,) marks, and the others."""

    subset: Subset
    side: Side
    group: np.ndarray
    label = "groups of samples"

    def start(self, matrix: DataMatrix) -> Positions:
        return {
            dim: np.zeros((2, n), bool) for dim, n in matrix.samples.items() if n <= _MAX_LENGTH
        }

    def add(self, summary: Positions, block: Block) -> Positions:
        sizes = block.matrix.samples
        for tile in self.subset.tiles(block):
            observed = ~np.isnan(getattr(tile, self.side))
            observed, rows = observed[observed.any(1)], block.rows[tile.at][observed.any(1)]
            is_other = 1 - (observed & self.group).any(1)
            for dim, at in zip(sizes, np.unravel_index(rows, (*sizes.values(),)), strict=True):
                if dim in summary:
                    summary[dim][is_other, at] = True
        return summary

    def merge(self, first: Positions, second: Positions) -> Positions:
        return {dim: own | second[dim] for dim, own in first.items()}


def _by_variables(side: Side, columns: Columns, marks: np.ndarray) -> str | None:
    """The advice where whole variables make up the group. `marks` (2, p) has its columns and the
    other groups'."""
    kept, others = ([name for name, at in columns.spans.items() if m[at].any()] for m in marks)
    if set(kept) & set(others):
        return None
    return (
        f"The variables split them: no sample has both '{kept[0]}' and '{others[0]}'. "
        f"Fit each group alone, as with {side}.variables = {_listed(kept)}."
    )


def _by_dimension(
    side: Side, columns: Columns, marks: np.ndarray, samples: Coordinates, of_samples: Positions
) -> str:
    """The advice on the dimension that splits the group from the others with the fewest labels."""
    of_columns = dict(_column_positions(columns, marks))
    splitting = {dim: at for dim, at in (of_columns | of_samples).items() if not at.all(0).any()}
    if not splitting:
        return f"No one dimension splits them. Fit each group alone, marking it with {side}.mask."
    dim, grid = (
        min(splitting, key=lambda d: splitting[d].sum()),
        next(iter(columns.by_variable.values())),
    )
    section, axes = (side, grid) if dim in of_columns else ("x", samples)
    setting = f"{section}.{_selection(dim, axes, splitting[dim])}"
    advice = f"The dimension '{dim}' splits them. Fit each group alone, as with {setting}."
    if side == "x" and dim in of_columns and len(grid.dims) > 1:
        dims = _listed([*samples.dims, dim])
        advice += f" If its labels are versions of the same features, set x.sample_dims = {dims}."
    return advice


def _column_positions(columns: Columns, marks: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """The `Positions` along each dimension that all the variables have."""
    variables = list(columns.by_variable.values())
    for dim, length in variables[0].sizes.items():
        if all(axes.sizes.get(dim) == length for axes in variables):
            positions = np.zeros((2, length), bool)
            for axes, at in zip(variables, columns.spans.values(), strict=True):
                grid = marks[:, at].reshape(2, *axes.shape)
                positions |= grid.any(tuple(i + 1 for i, d in enumerate(axes.dims) if d != dim))
            yield dim, positions


def _selection(dim: str, axes: Coordinates, positions: np.ndarray) -> str:
    """The setting that keeps the group's positions: a list or a range, to select or to exclude."""
    labels = axes.labels(dim)
    if labels is None:
        original = axes.positions(dim)
        labels = np.arange(axes.sizes[dim]) if original is None else original.values
    options = sorted(zip(("select", "exclude"), positions, strict=True), key=lambda o: o[1].sum())
    key, at = options[0][0], np.flatnonzero(options[0][1])
    if len(at) > _MAX_LISTED and labels.dtype.kind in "iufM":
        ends, rest = np.sort(labels[at])[[0, -1]], labels[options[1][1]]
        if not ((rest >= ends[0]) & (rest <= ends[1])).any():
            return f"{key}.{dim} = {{ from = {_quoted(ends[0])}, to = {_quoted(ends[1])} }}"
    return f"{key}.{dim} = {_listed(list(labels[at[: _MAX_LISTED + 1]]))}"


def _listed(labels: list[str]) -> str:
    shown = [*map(_quoted, labels[:_MAX_LISTED]), *["..."] * (len(labels) > _MAX_LISTED)]
    return f"[{', '.join(shown)}]"


def _quoted(label: object) -> str:
    """A label as a config file has it."""
    return show(label) if np.asarray(label).dtype.kind in "iuf" else f'"{show(label)}"'

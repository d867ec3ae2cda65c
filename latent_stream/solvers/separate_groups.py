"""Refusing groups of samples that share no observed feature.

Nothing relates the features of one such group to those of another. Each component would describe
one group and give the others scores of 0, and any filled value would be made up.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from latent_stream.coords.labels import show
from latent_stream.engine.reduction import Passes, Reduction
from latent_stream.errors import InputError
from latent_stream.inputs.assembly import Inputs
from latent_stream.inputs.prepared import Prepared
from latent_stream.linalg import linked_columns
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.matrix.data_matrix import Block, DataMatrix
from latent_stream.solvers.problem import Problem, Subset

_MAX_LISTED = 8
"""The most labels that a message lists."""
_MAX_LENGTH = 2**18
"""A longer sample dimension is not examined for the message, so that this takes little memory."""

Sides = dict[str, np.ndarray]
"""By dimension, (2, length): the positions at which one group has values, and those of the rest."""


def may_be_separate(prepared: Prepared) -> bool:
    """Whether the counts of values leave room for such groups, so that it takes a pass to tell.

    There are none if a sample is complete. Nor are there if the best and the worst observed feature
    have more values than there are samples, since every feature then shares a sample with the best.
    """
    counts, n_values = prepared.counts, prepared.n_observed[: prepared.p]
    overlap = n_values.max() + n_values[n_values > 0].min() > counts.n_samples
    return counts.n_gappy >= counts.n_samples and not overlap


def refuse_separate_groups(problem: Problem, subset: Subset) -> Passes[None]:
    """Check the training samples in one pass. A refusal takes another, to say what splits them."""
    groups = yield FeatureGroups(subset)
    sizes = np.bincount(groups[groups >= 0])
    if (count := np.count_nonzero(sizes)) < 2:
        return
    largest = groups == sizes.argmax()
    sides = np.array([largest, ~largest & (groups >= 0)])
    inputs, of_samples = problem.inputs, (yield SamplePositions(subset, largest))
    one, other = (inputs.features.describe(int(side.argmax())) for side in sides)
    raise InputError(
        f"The samples fall into {count:,} groups that share no observed feature, so nothing "
        f"relates {one} to {other}. {_advice(inputs, sides, of_samples)}"
    )


@dataclass(frozen=True)
class FeatureGroups(Reduction[np.ndarray]):
    """The groups of X's features that the samples link, as `linked_columns` keeps them."""

    subset: Subset
    label = "overlap of gaps"

    def start(self, matrix: DataMatrix) -> np.ndarray:
        return np.full(matrix.n_features, -1)

    def add(self, summary: np.ndarray, block: Block) -> np.ndarray:
        for tile in self.subset.tiles(block):
            summary = linked_columns.with_rows(summary, ~np.isnan(tile.x))
        return summary

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return linked_columns.merged(first, second)


@dataclass(frozen=True)
class SamplePositions(Reduction[Sides]):
    """Where the samples lie that have the features which `group` (p,) marks, and the others."""

    subset: Subset
    group: np.ndarray
    label = "groups of samples"

    def start(self, matrix: DataMatrix) -> Sides:
        return {
            dim: np.zeros((2, n), bool) for dim, n in matrix.samples.items() if n <= _MAX_LENGTH
        }

    def add(self, summary: Sides, block: Block) -> Sides:
        sizes = block.matrix.samples
        for tile in self.subset.tiles(block):
            observed = ~np.isnan(tile.x)
            observed, rows = observed[observed.any(1)], block.rows[tile.at][observed.any(1)]
            side = 1 - (observed & self.group).any(1)
            for dim, at in zip(sizes, np.unravel_index(rows, (*sizes.values(),)), strict=True):
                if dim in summary:
                    summary[dim][side, at] = True
        return summary

    def merge(self, first: Sides, second: Sides) -> Sides:
        return {dim: own | second[dim] for dim, own in first.items()}


def _advice(inputs: Inputs, sides: np.ndarray, of_samples: Sides) -> str:
    """What splits the groups, and the setting that keeps the one with the most features.

    `sides` (2, p) marks that group's features and the others'. Of the dimensions that split the
    groups, the one that takes the fewest labels to say is named.
    """
    spans = inputs.features.spans
    kept, others = ([name for name, at in spans.items() if side[at].any()] for side in sides)
    if not set(kept) & set(others):
        return (
            f"The variables split them: no sample has both '{kept[0]}' and '{others[0]}'. "
            f"Fit each group alone, as with x.variables = {_listed(kept)}."
        )
    candidates = [(dim, inputs.samples, at) for dim, at in of_samples.items()]
    splitting = [c for c in (*_of_features(inputs, sides), *candidates) if not c[2].all(0).any()]
    if not splitting:
        return "No one dimension splits them. Fit each group alone, by marking it with x.mask."
    dim, axes, positions = min(splitting, key=lambda candidate: candidate[2].sum())
    advice = f"The dimension '{dim}' splits them. Fit each group alone, as with "
    advice += f"{_selection(dim, axes, positions)}."
    if axes is not inputs.samples and all(len(f.dims) > 1 for f in _all_features(inputs)):
        dims = _listed([*inputs.samples.dims, dim])
        advice += f" If its labels are versions of the same features, set x.sample_dims = {dims}."
    return advice


def _all_features(inputs: Inputs) -> list[Coordinates]:
    return list(inputs.features.by_variable.values())


def _of_features(
    inputs: Inputs, sides: np.ndarray
) -> Iterator[tuple[str, Coordinates, np.ndarray]]:
    """Each dimension that all of X's variables have, with both sides' positions (2, length)."""
    variables, spans = _all_features(inputs), inputs.features.spans.values()
    for dim, length in variables[0].sizes.items():
        if all(axes.sizes.get(dim) == length for axes in variables):
            positions = np.zeros((2, length), bool)
            for axes, at in zip(variables, spans, strict=True):
                grid = sides[:, at].reshape(2, *axes.shape)
                positions |= grid.any(tuple(i + 1 for i, d in enumerate(axes.dims) if d != dim))
            yield dim, variables[0], positions


def _selection(dim: str, axes: Coordinates, positions: np.ndarray) -> str:
    """The setting that keeps the first side's positions: a list or a range, in or out."""
    labels = axes.labels(dim)
    if labels is None:
        original = axes.positions(dim)
        labels = np.arange(axes.sizes[dim]) if original is None else original.values
    options = sorted(zip(("select", "exclude"), positions, strict=True), key=lambda o: o[1].sum())
    key, at = options[0][0], np.flatnonzero(options[0][1])
    if len(at) > _MAX_LISTED and labels.dtype.kind in "iufM":
        ends, rest = np.sort(labels[at])[[0, -1]], labels[options[1][1]]
        if not ((rest >= ends[0]) & (rest <= ends[1])).any():
            return f"x.{key}.{dim} = {{ from = {_quoted(ends[0])}, to = {_quoted(ends[1])} }}"
    return f"x.{key}.{dim} = {_listed(list(labels[at[: _MAX_LISTED + 1]]))}"


def _listed(labels: list[str]) -> str:
    shown = [*map(_quoted, labels[:_MAX_LISTED]), *["..."] * (len(labels) > _MAX_LISTED)]
    return f"[{', '.join(shown)}]"


def _quoted(label: object) -> str:
    """A label as a config file has it."""
    return show(label) if np.asarray(label).dtype.kind in "iuf" else f'"{show(label)}"'

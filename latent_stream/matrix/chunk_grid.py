"""Cutting dimensions into blocks along the edges of the stored chunks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from latent_stream.io.arrays import regular_edges
from latent_stream.matrix.field import Field, Region


@dataclass(frozen=True)
class ChunkGrid:
    """A grid of blocks. A pass measures its progress as a position on the first dimension."""

    bounds: dict[str, np.ndarray]
    """For each dimension, the positions at which a block begins, and the end."""

    @classmethod
    def regular(cls, sizes: Mapping[str, int], steps: Mapping[str, int]) -> ChunkGrid:
        """Blocks whose sides are `steps` long, but for the last along each dimension."""
        return cls({dim: regular_edges(size, steps[dim]) for dim, size in sizes.items()})

    @property
    def lead(self) -> np.ndarray:
        """The bounds along the first dimension. A grid of no dimensions is one block."""
        return next(iter(self.bounds.values()), np.array([0, 1]))

    @property
    def extent(self) -> int:
        """The length of the first dimension."""
        return int(self.lead[-1])

    @property
    def steps(self) -> dict[str, int]:
        """The longest side of a block, per dimension."""
        return {dim: int(np.diff(cuts).max()) for dim, cuts in self.bounds.items()}

    @property
    def cells(self) -> int:
        """The number of positions in the largest block."""
        return math.prod(self.steps.values())

    @property
    def count(self) -> int:
        """The number of blocks."""
        return math.prod(len(cuts) - 1 for cuts in self.bounds.values())

    def advance(self, start: int, blocks: int) -> int:
        """The bound on the first dimension that lies about `blocks` blocks after `start`."""
        per_step = self.count // (len(self.lead) - 1)
        steps = math.ceil(blocks / per_step)
        place = int(np.searchsorted(self.lead, start, side="right")) - 1 + steps
        return int(self.lead[min(place, len(self.lead) - 1)])

    def floor(self, position: int, *, above: int) -> int:
        """The last bound on the first dimension up to `position`, or else that, if there is none
        after `above`."""
        bound = int(self.lead[np.searchsorted(self.lead, position, side="right") - 1])
        return bound if bound > above else position

    def coarsened(self, step: int, *cuts: int) -> ChunkGrid:
        """Blocks that are whole but for the first dimension. On that one they join this grid's
        while they stay within `step`, and also end at the `cuts`."""
        lead, *others = self.bounds
        edges, bounds = np.union1d(self.lead, cuts), [0]
        for start, stop in itertools.pairwise(edges[1:].tolist()):
            if stop - bounds[-1] > step or start in cuts:
                bounds.append(start)
        whole = {dim: self.bounds[dim][[0, -1]] for dim in others}
        return ChunkGrid({lead: np.array([*bounds, self.extent]), **whole})

    def within(self, region: Region) -> ChunkGrid:
        """The blocks, and parts of blocks, that lie in a region."""
        return ChunkGrid(
            {d: np.unique(c.clip(region[d].start, region[d].stop)) for d, c in self.bounds.items()}
        )

    def regions(self, start: int = 0, stop: int | None = None) -> list[Region]:
        """The blocks between two positions on the first dimension, in C order."""
        cuts = list(self.bounds.values())
        if cuts:
            cuts[0] = np.unique(np.clip(cuts[0], start, self.extent if stop is None else stop))
        sides = [[slice(*pair) for pair in itertools.pairwise(c.tolist())] for c in cuts]
        return [dict(zip(self.bounds, region, strict=True)) for region in itertools.product(*sides)]


def cut(sizes: Mapping[str, int], fields: Sequence[Field], target: int, limit: int) -> ChunkGrid:
    """A grid over these dimensions whose blocks hold whole chunks and about `target` positions.

    A chunk with more than `limit` positions is split, along the first dimensions first. Smaller
    ones are joined along the last dimensions first, which keeps a block's rows consecutive.
    """
    edges = {dim: _coarsest(dim, fields) for dim in sizes}
    steps = {dim: 1 if e is None else int(np.diff(e).max()) for dim, e in edges.items()}
    for dim in sizes:
        others = math.prod(steps.values()) // steps[dim]
        steps[dim] = max(1, min(steps[dim], limit // others))
    for dim in reversed(list(sizes)):
        others = math.prod(steps.values()) // steps[dim]
        steps[dim] = min(sizes[dim], max(steps[dim], min(target, limit) // others))
    return ChunkGrid({dim: _group(edges[dim], size, steps[dim]) for dim, size in sizes.items()})


def _coarsest(dim: str, fields: Sequence[Field]) -> np.ndarray | None:
    """The chunk edges to follow along a dimension: those of the field with the longest chunks.

    Fields under an eighth of the largest do not count, since decoding them twice costs little.
    """
    heavy = max((f.nbytes for f in fields), default=0) / 8
    found = [edges for f in fields if f.nbytes >= heavy and (edges := f.edges(dim)) is not None]
    return min(found, key=len, default=None)


def _group(edges: np.ndarray | None, size: int, step: int) -> np.ndarray:
    """Bounds at most `step` apart, on chunk edges or else evenly spaced in a longer chunk."""
    if edges is None:
        return regular_edges(size, step)
    cuts = [0]
    while (start := cuts[-1]) < size:
        place = int(np.searchsorted(edges, start + step, side="right")) - 1
        if edges[place] > start:
            cuts.append(int(edges[place]))
        else:
            rest = int(edges[place + 1]) - start
            cuts.append(start + math.ceil(rest / math.ceil(rest / step)))
    return np.array(cuts)

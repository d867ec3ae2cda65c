"""Which columns are linked by rows that have values in both, directly or through other columns.

These are the connected components of the graph that joins each row to its observed columns. They
are kept as `groups` (p,): for each column the first column of its group, or −1 if it has no value.
"""

from __future__ import annotations

import numpy as np

_EDGES = 2**17
"""The cells that go into the graph at a time: few enough to take no memory worth planning for."""


def with_rows(groups: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """The groups once the rows whose values `observed` (n, p) marks are taken in."""
    # Under clouds, nearly all rows overlap the fullest one. Those count as a single row, which
    # mostly changes nothing, and spares the graph their cells.
    fullest = observed[np.count_nonzero(observed, axis=1).argmax()]
    overlaps = (observed & fullest).any(1)
    rows = np.vstack([observed[overlaps].any(0), observed[~overlaps & observed.any(1)]])
    step = max(_EDGES // len(groups), 1)
    for part in (rows[start : start + step] for start in range(0, len(rows), step)):
        row, column = np.nonzero(part)
        groups = _joined(groups, part.argmax(1)[row], column)
    return groups


def merged(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The groups that two sets of rows make together."""
    columns = np.flatnonzero(second >= 0)
    return _joined(first, second[columns], columns)


def _joined(groups: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The groups with each column in `left` linked to that in `right`, which has them all."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    is_new = (groups[left] != groups[right]) | (groups[right] < 0)
    if not is_new.any():
        return groups
    p, has_value = len(groups), groups >= 0
    own = np.where(has_value, groups, np.arange(p, dtype=groups.dtype))
    edges = own[left[is_new]], own[right[is_new]]
    graph = coo_array((np.ones(len(edges[0]), bool), edges), (p, p))
    labels = connected_components(graph, directed=False)[1][own]
    first_columns = np.unique(labels, return_index=True)
    firsts = np.zeros_like(groups)
    firsts[first_columns[0]] = first_columns[1]
    has_value[right] = True
    return np.where(has_value, firsts[labels], -1)

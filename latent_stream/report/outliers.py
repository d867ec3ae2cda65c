"""The outlying samples of a result, and their names in plots and in a config."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from latent_stream.coords.labels import show
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.report import style, thinning

MAX_LISTED, MAX_NAMED = 20, 8
"""How many outliers a table lists, and how many a plot names. More names would hide the points."""
_NAME_INCHES = 0.5, 0.14
"""The width and height of a short name."""


@dataclass(frozen=True)
class YOutliers:
    """The samples that `y_outlier` marks."""

    count: int
    rows: np.ndarray
    """The flat positions of the worst, from the one furthest outside its interval."""
    responses: np.ndarray
    """For each of those, the flat position of the response that is furthest off."""

    @classmethod
    def of(cls, result: xr.Dataset) -> YOutliers:
        count, rows, responses, sizes = 0, np.zeros(0, int), np.zeros(0, int), np.zeros(0)
        if "y_outlier" not in result.data_vars:
            return cls(count, rows, responses)
        names = ("y_outlier", "observed", "predictions", "prediction_upper")
        variables = [result.variables[name] for name in names]
        for start, (marked, *values) in thinning.batches(variables, variables[0].ndim):
            at = np.flatnonzero(marked)
            y, predicted, upper = (own[at] for own in values)
            with np.errstate(divide="ignore", invalid="ignore"):
                off = np.nan_to_num(np.abs(y - predicted) / (upper - predicted))
            rows, responses = np.append(rows, start + at), np.append(responses, off.argmax(1))
            sizes, count = np.append(sizes, off.max(1)), count + len(at)
            worst = np.argsort(-sizes, kind="stable")[:MAX_LISTED]
            rows, responses, sizes = rows[worst], responses[worst], sizes[worst]
        return cls(count, rows, responses)


def labels_of(samples: Coordinates, rows: np.ndarray) -> dict[str, list[Any]]:
    """By dimension, the labels of some samples, or else their positions in the input."""
    found = {}
    for dim, index in zip(samples.dims, np.unravel_index(rows, samples.shape), strict=True):
        axis = samples.axis(dim) if samples.axis(dim) is not None else samples.positions(dim)
        found[dim] = list(index if axis is None or not len(rows) else axis[index].values)
    return found


def names_of(samples: Coordinates, rows: np.ndarray) -> list[str]:
    labels = zip(*labels_of(samples, rows).values(), strict=True)
    return [", ".join(map(show, own)) for own in labels]


def exclusion(samples: Coordinates, rows: np.ndarray) -> str:
    """The config line that leaves these samples out. There is none for several dimensions."""
    if len(samples.dims) > 1 or not len(rows):
        return ""
    ((dim, labels),) = labels_of(samples, np.sort(rows)).items()
    key = dim if re.fullmatch(r"[\w-]+", dim, re.ASCII) else json.dumps(dim, ensure_ascii=False)
    items = (
        show(label)
        if np.asarray(label).dtype.kind in "iuf"
        else json.dumps(show(label), ensure_ascii=False)
        for label in labels
    )
    return f"exclude.{key} = [{', '.join(dict.fromkeys(items))}]"


def mark(ax: Axes, x: np.ndarray, y: np.ndarray, names: Sequence[str]) -> None:
    """Ring some points, and name the first of them. A name that would cover another is left out.

    The axes must have their final scales and limits.
    """
    ax.autoscale_view()
    ax.scatter(x, y, 60, "none", edgecolors=style.ALARM, zorder=3)
    places = (ax.transScale + ax.transLimits).transform(np.column_stack([x, y]))
    taken, room = np.zeros((0, 2)), np.divide(_NAME_INCHES, ax.bbox.size) * ax.figure.dpi
    for point, place, name in zip(zip(x, y, strict=True), places, names, strict=True):
        is_covered = (np.abs(taken - place) < room).all(1).any()
        if len(taken) == MAX_NAMED or is_covered or np.isnan(place).any():
            continue
        taken, is_left = np.vstack([taken, place]), place[0] > 0.6
        ax.annotate(
            style.plain(name, 24),
            point,
            (-6 if is_left else 6, 0),
            textcoords="offset points",
            ha="right" if is_left else "left",
            va="center",
            size=8,
            color=style.ALARM,
            bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.7, "pad": 0.5},
        ).set_in_layout(False)

"""Scores of any container, turned back into data."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.engine.mapping import BlockFunction
from latent_stream.errors import InputError
from latent_stream.estimators import containers
from latent_stream.estimators.answers import Answers
from latent_stream.estimators.applying import row_dim
from latent_stream.estimators.containers import Rows
from latent_stream.estimators.running import map_samples
from latent_stream.inputs.labelled import Inputs
from latent_stream.io.opening import open_source
from latent_stream.matrix.coordinates import Columns
from latent_stream.matrix.data_matrix import Block, DataMatrix
from latent_stream.matrix.selection import Selected
from latent_stream.model.fitted import Model
from latent_stream.model.new_data import check_calendar, times_for

COMPONENT = "component"


def scores_name(model: Model) -> str:
    return "scores" if model.rotation is None else "rotated_scores"


@dataclass(frozen=True)
class _Rebuilder:
    """Turns a block of scores into a block of data."""

    model: Model
    kept: np.ndarray
    """The positions of the score columns that are used."""
    mixing: np.ndarray
    """(len(kept), n_components): turns those columns into the model's unrotated scores."""

    def __call__(self, block: Block) -> dict[str, np.ndarray]:
        out = np.empty((len(block.rows), self.model.stacker.features.size))
        for tile in block.tiles():
            out[tile.at] = self.model.rebuild(tile.x[:, self.kept] @ self.mixing, tile.extras)
        return {"rebuilt": out}


def rebuild(model: Model, calendar: str | None, scores: Any, count: int, names: Any) -> Any:
    """X as the first `count` components give it. A component that `scores` lacks counts as zero.

    `names` are the column names that `transform` gives a data frame.
    """
    if isinstance(scores, xr.DataArray) and COMPONENT in set(scores.coords) - set(scores.dims):
        scores = scores.expand_dims(COMPONENT, -1)
    labelled = containers.is_labelled(scores)
    data = containers.openable(scores) if labelled else _from_rows(model, scores, names)
    selected = Selected.of(open_source(data), {})
    stored = scores_name(model) in selected.source.data_variables
    name = selected.choose([scores_name(model)] if stored else None, "X", ())[0]
    numbers = _component_numbers(selected, name, len(model.components))
    samples = selected.coordinates(name, [dim for dim in selected.sizes(name) if dim != COMPONENT])
    check_calendar(model, calendar, samples)
    matrix = DataMatrix(
        samples.sizes, (selected.field(name, samples.sizes),), extras=times_for(model, samples)
    )
    columns = Columns({name: selected.coordinates(name, [COMPONENT])})
    kept = np.flatnonzero(numbers <= count)
    mixing = (
        np.eye(len(model.components)) if name == "scores" else np.linalg.inv(model.score_rotation)
    )
    function = BlockFunction(
        _Rebuilder(model, kept, mixing[numbers[kept] - 1]),
        {"rebuilt": np.empty((1, model.stacker.features.size))},
        selected.source.published,
    )
    inputs = Inputs(matrix, samples, columns, Columns({}))
    values = map_samples(function, inputs, model, lazy=containers.is_store(scores))
    return Answers(scores, samples).shaped(values["rebuilt"], model.rebuilt_features)


def _from_rows(model: Model, scores: Any, names: Any) -> xr.Dataset:
    """An array or a data frame of scores as labelled data."""
    values, dim = containers.numbers(scores, "X"), row_dim(model)
    if values.ndim != 2:
        raise InputError(f"The scores have the shape {values.shape}. Give (samples, components).")
    coords = dict(Rows.of(scores, dim, len(values)).coords)
    if isinstance(scores, pd.DataFrame) and scores.columns.isin(names).all():
        coords[COMPONENT] = xr.Variable(COMPONENT, pd.Index(names).get_indexer(scores.columns) + 1)
    return containers.dataset({scores_name(model): xr.Variable((dim, COMPONENT), values)}, coords)


def _component_numbers(selected: Selected, name: str, count: int) -> np.ndarray:
    """The component, counted from 1, that each column of the scores belongs to."""
    sizes = selected.sizes(name)
    if COMPONENT not in sizes or len(sizes) < 2:
        raise InputError(
            f"Scores need a '{COMPONENT}' dimension and a sample dimension, and '{name}' has: "
            f"{', '.join(sizes) or 'none'}. Give what transform returns."
        )
    numbers = selected.labels(COMPONENT)
    numbers = np.arange(sizes[COMPONENT]) + 1 if numbers is None else numbers
    if len(set(numbers) & set(range(1, count + 1))) < len(numbers):
        raise InputError(
            f"The scores have the components {numbers[0]} to {numbers[-1]}, and the model has "
            f"1 to {count}. Give each of those at most once."
        )
    return numbers.astype(int)

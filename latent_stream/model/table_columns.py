"""The columns that a model needs of new data that comes as a table."""

from __future__ import annotations

from dataclasses import replace

from latent_stream.io.source import Source
from latent_stream.io.tables.wanted import Wanted
from latent_stream.matrix.coordinates import Columns
from latent_stream.model.fitted import Model


def wanted_as_x(model: Model, memory: int | None = None, *, holds_y: bool = False) -> Wanted:
    """`holds_y` says that the responses are in the same table."""
    wanted, y = _columns(model.input_features), wanted_as_y(model, None).columns
    weights = tuple(filter(None, [model.config.x.sample_weights]))
    return replace(wanted, columns=wanted.columns + y * holds_y, labels=weights, memory=memory)


def wanted_as_y(model: Model, x: Source | None, memory: int | None = None) -> Wanted:
    responses = model.stacker.responses
    classes = Wanted(tuple(responses.by_variable), None)
    wanted = _columns(responses) if model.classes is None else classes
    return replace(wanted, is_y=True, x=x, memory=memory)


def _columns(columns: Columns) -> Wanted:
    """A variable with no dimension of its own is a column. One with a dimension is the others."""
    wanted = Wanted(
        tuple(name for name, axes in columns.by_variable.items() if not axes.dims), None
    )
    for name, axes in columns.by_variable.items():
        if axes.dims:
            labels = axes.labels(axes.dims[0])
            features = () if labels is None else labels
            return replace(wanted, matrix=(name, axes.dims[0]), features=features)
    return wanted

"""The variables of a log, wide enough for every model that scored one of its samples."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from latent_stream.matrix.coordinates import Coordinates
from latent_stream.model.catalogue import VARIABLES
from latent_stream.model.fitted import Model
from latent_stream.model.samples import BOUNDS, FLAG, Column
from latent_stream.model.stacker import Stacker
from latent_stream.score_log.label_union import positions_in, union, union_of_responses

VERDICT_COLUMNS = {
    "model_id": Column(None, object, ""),
    "first_alarm": Column(None, np.bool_, False),
    "sample_t2_limit": Column(None),
    "sample_q_limit": Column(None),
}
"""What a log holds for each sample beside the scorer's variables."""
EVENT_COLUMNS = {"data_alarm": FLAG, "episode": Column(None, np.int32, 0)}
"""The variables that depend on a sample's neighbours, and so are worked out after the merge."""
LAB_VARIABLES = ("observed", "observed_offset", "y_scores", "y_outlier")
"""The variables that need Y, which may arrive after the sample."""
_GIVEN = ("observed", "observed_offset")
"""Those of them that no model has computed."""


@dataclass(frozen=True)
class Schema:
    """The labels of samples, features and responses, and the per-sample variables by name."""

    stacker: Stacker
    columns: dict[str, Column]

    @classmethod
    def of_run(
        cls, model: Model, scored: dict[str, Column], samples: Coordinates, *, with_y: bool
    ) -> Schema:
        """The schema of a log that only this model writes. `scored` are its scorer's variables."""
        columns = scored | VERDICT_COLUMNS | EVENT_COLUMNS
        if with_y:
            columns["observed"] = columns["predictions"]
        if with_y and model.method.has_y_scores:
            columns["y_scores"] = columns["scores"]
        return cls(replace(model.stacker, samples=samples, is_log=True), _with_y_outlier(columns))

    def joined(self, new: Schema, *, keep_features: bool, keep_responses: bool) -> Schema:
        """A schema with room for the samples of both, in which this one's labels come first.

        Without `keep_features`, no sample needs this schema's features or components any more.
        Without `keep_responses`, none needs its responses either.
        """
        stacker, columns = new.stacker, {}
        if keep_responses:
            stacker = replace(stacker, responses=union_of_responses(self.stacker, stacker))
            columns = {name: c for name, c in self.columns.items() if name in _GIVEN}
        if keep_features:
            features = union(self.stacker.features, stacker.features, "features")
            stacker, columns = replace(stacker, features=features), dict(self.columns)
        for name, column in new.columns.items():
            columns[name] = _widened(columns.get(name, column), column.width)
        for name, column in columns.items():
            if _is_per_response(name):
                columns[name] = replace(column, width=stacker.responses.size)
            elif "component" in VARIABLES[name].dims:
                columns[name] = replace(column, width=columns["scores"].width)
        return Schema(stacker, _with_y_outlier(columns))

    def has_error_shapes_of(self, other: Schema) -> bool:
        """Whether both have the same components and responses, along which the errors lie."""
        return (
            self.columns["scores"].width == other.columns["scores"].width
            and positions_in(self.stacker.responses, other.stacker.responses) is None
        )


@dataclass(frozen=True)
class Conversion:
    """Moves per-sample values from the labels that they were stored with to those of a schema."""

    source: Stacker
    target: Schema

    @cached_property
    def features(self) -> np.ndarray | None:
        """The target's position for each of the source's features, or None if they are the same."""
        return positions_in(self.source.features, self.target.stacker.features)

    @cached_property
    def responses(self) -> np.ndarray | None:
        """The same for the responses."""
        return positions_in(self.source.responses, self.target.stacker.responses)

    def reorders(self, name: str) -> bool:
        """Whether the variable needs more than padding to fit the target."""
        if _names_features(name):
            return self.features is not None
        return _is_per_response(name) and self.responses is not None

    def __call__(self, name: str, values: np.ndarray) -> np.ndarray:
        """Convert a variable's values, which have a row for each sample."""
        column = self.target.columns[name]
        if _is_per_response(name) and self.responses is not None:
            converted, has_place = column.blanks(len(values)), self.responses >= 0
            if name in ("observed", "probabilities") and self.source.classifies:
                converted[~np.isnan(values).all(1)] = 0  # both sum to 1 over the classes
            converted[:, self.responses[has_place]] = values[:, has_place]
            return converted
        if _names_features(name) and self.features is not None:
            values = np.append(self.features, -1)[values]  # −1, for no feature, stays −1
        if column.width is None or values.shape[1] == column.width:
            return values
        padded = column.blanks(len(values))
        padded[:, : values.shape[1]] = values[:, : column.width]
        return padded


def _with_y_outlier(columns: dict[str, Column]) -> dict[str, Column]:
    """A log that has both lab values and intervals also says which lab values are outliers."""
    return columns | {"y_outlier": FLAG} if {"observed", *BOUNDS} <= columns.keys() else columns


def _widened(column: Column, width: int | None) -> Column:
    if column.width is None or width is None:
        return column
    return replace(column, width=max(column.width, width))


def _is_per_response(name: str) -> bool:
    return "R" in VARIABLES[name].dims


def _names_features(name: str) -> bool:
    """Whether the variable's values are flat positions of features."""
    return name.endswith("_top_features")

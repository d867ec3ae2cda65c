"""The result that a report is about, and which of its components and variables are shown."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.coords.labels import show
from latent_stream.errors import InputError
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.model.alarms import worst_rows
from latent_stream.model.opening import open_result
from latent_stream.model.stacker import Stacker, feature_suffix, read_stacker
from latent_stream.report.events import LogEvents
from latent_stream.report.outliers import MAX_LISTED, YOutliers
from latent_stream.report.style import plain, with_units
from latent_stream.report.thinning import batches, evenly_spaced, in_batches
from latent_stream.score_log.label_union import positions_in

Result = xr.Dataset | str | os.PathLike[str]
MAX_COMPONENTS = MAX_RESPONSES = MAX_VARIABLES = 6
"""How many of each get a panel. A rule of thumb that keeps the page short."""
_KINDS = ("model", "scores")


@dataclass(frozen=True)
class Response:
    """One column of Y."""

    index: tuple[int, ...]
    """The position of the response along each response dimension."""
    name: str
    attrs: dict[str, Any]

    @property
    def title(self) -> str:
        return with_units(self.name, self.attrs)

    def of(self, variable: xr.Variable) -> xr.Variable:
        """Select this response from a variable that has the response dimensions last."""
        return variable[(..., *self.index)] if self.index else variable


@dataclass(frozen=True)
class FeatureGroup:
    """Features that share a plot: one X variable, or all X variables that are plain series."""

    suffix: str
    """What the result adds to the names of its variables over these features."""
    label: str
    """The group's name in a title. Empty if the model has no other group."""
    coordinates: Coordinates
    members: tuple[str, ...] = ()
    """The names of the plain series. Empty for an X variable with feature dimensions."""


@dataclass(frozen=True)
class Subject:
    """A model or a log of `apply`. `name in subject` and `subject[name]` reach its variables."""

    result: xr.Dataset
    test: Subject | None = None
    """A log of the model with lab values, which is shown beside it."""
    colour_by: str | None = None
    """The label of the samples that colours their scores."""

    @classmethod
    def of(
        cls, result: Result, test: Result | None = None, colour_by: str | None = None
    ) -> Subject:
        if not isinstance(result, xr.Dataset):
            result = open_result(result, *_KINDS)
        elif result.attrs.get("latent_stream", {}).get("kind") not in _KINDS:
            raise InputError(
                "This Dataset is not the result of a fit or of apply. "
                "Pass a model's `result_`, or the path of a result store."
            )
        subject = cls(result, None if test is None else cls.of(test), colour_by)
        subject._check_test()
        return subject

    def _check_test(self) -> None:
        if (test := self.test) is None:
            return
        is_pair = self.is_model and not test.is_model and "rmse" in test
        if not is_pair or test.header["model_id"] != self.header["model_id"]:
            raise InputError(
                "A test set is what `apply --y` has written with the model of this report. "
                "Apply that model to samples that have lab values, and give that output."
            )
        if positions_in(test.stacker.responses, self.stacker.responses) is not None:
            raise InputError("The test set's log also has other models' responses. Use a new one.")

    def __contains__(self, name: str) -> bool:
        return name in self.result.data_vars

    def __getitem__(self, name: str) -> xr.Variable:
        return self.result.variables[name]

    @property
    def header(self) -> dict[str, Any]:
        return self.result.attrs["latent_stream"]

    @property
    def is_model(self) -> bool:
        return self.header["kind"] == "model"

    @cached_property
    def stacker(self) -> Stacker:
        return read_stacker(self.result)

    @property
    def samples(self) -> Coordinates:
        return self.stacker.samples

    @property
    def n_components(self) -> int:
        """The number of components. In a log, it is that of the largest model."""
        return self.result.sizes["component"]

    @cached_property
    def common_limits(self) -> dict[str, float] | None:
        """The limits of "t2" and "q" that judged all samples, or None if theirs differ."""
        found = {}
        for name in ("t2", "q"):
            low = high = float(self[f"{name}_limit"].values)
            if f"sample_{name}_limit" in self:
                low = high = np.nan
                for _, (own,) in batches([self[f"sample_{name}_limit"]], len(self.samples.dims)):
                    low = np.fmin.reduce(own, None, initial=low)
                    high = np.fmax.reduce(own, None, initial=high)
            if low != high:
                return None
            found[name] = float(low)
        return found

    @cached_property
    def events(self) -> LogEvents:
        return LogEvents() if self.is_model else LogEvents.of(self.result)

    @cached_property
    def y_outliers(self) -> YOutliers:
        return YOutliers.of(self.result)

    @cached_property
    def worst_alarms(self) -> np.ndarray:
        """The flat positions of the samples that are furthest over a limit."""
        return worst_rows(self.result, MAX_LISTED) if "alarm" in self else np.zeros(0, int)

    def over_limit(self, name: str) -> xr.Variable:
        """T² or Q as a multiple of each sample's limit, computed as it is read.

        It is NaN for a sample of weight 0, which has no limit.
        """
        if f"sample_{name}_limit" not in self:
            return in_batches(self[name]) / float(self[f"{name}_limit"].values)
        return in_batches(self[name]) / in_batches(self[f"sample_{name}_limit"])

    def judged(self, name: str) -> xr.Variable:
        """A variable over the samples, with NaN for those of weight 0."""
        if not self.header["config"]["x"].get("sample_weights") or "sample_q_limit" not in self:
            return self[name]
        is_judged = self.over_limit("q").notnull()
        return self[name].chunk(dict(is_judged.chunksizes)).where(is_judged)

    def component_titles(self, prefix: str = "") -> list[str]:
        """A title for each component that is shown. `prefix` is "rotated_" for rotated ones."""
        name = "Rotated component" if prefix else "Component"
        titles = [f"{name} {a + 1}" for a in range(self.n_components)[:MAX_COMPONENTS]]
        if f"{prefix}explained_variance_ratio" not in self:
            return titles
        shares = self[f"{prefix}explained_variance_ratio"].values
        return [f"{title} ({share:.1%})" for title, share in zip(titles, shares, strict=False)]

    @cached_property
    def groups(self) -> list[FeatureGroup]:
        features = self.stacker.features
        series = tuple(
            name for name, coordinates in features.by_variable.items() if not coordinates.dims
        )
        groups = [
            FeatureGroup(
                feature_suffix(features, name),
                name if len(features.by_variable) > 1 else "",
                coordinates,
            )
            for name, coordinates in features.by_variable.items()
            if coordinates.dims
        ]
        if series:
            labels = {"variable": xr.Variable("variable", np.array(series, object))}
            coordinates = Coordinates({"variable": len(series)}, labels)
            groups.insert(
                0, FeatureGroup("", "single series" if groups else "", coordinates, series)
            )
        return groups

    def over_features(self, name: str) -> Iterator[tuple[FeatureGroup, xr.Variable]]:
        """The variable `name` for each group of features. Nothing if the result lacks it."""
        for group in self.groups[:MAX_VARIABLES]:
            names = [name + feature_suffix(self.stacker.features, m) for m in group.members]
            if names and names[0] in self:
                parts = [self[own] for own in names]
                # The series become a new dimension, which comes after `component` if there is one.
                axis = int(parts[0].dims[:1] == ("component",))
                stacked = np.stack([part.values for part in parts], axis)
                yield group, xr.Variable([f"dim_{i}" for i in range(stacked.ndim)], stacked)
            elif not names and name + group.suffix in self:
                yield group, self[name + group.suffix]

    @cached_property
    def response_coordinates(self) -> Coordinates:
        by_variable = list(self.stacker.responses.by_variable.values())
        return by_variable[0] if len(by_variable) == 1 else self.stacker.stored_responses

    @cached_property
    def classes(self) -> list[str]:
        labels = self.response_coordinates.coords["class"].values if self.stacker.classifies else ()
        return [plain(show(label), 22) for label in labels]

    @cached_property
    def responses(self) -> list[Response]:
        """The responses that get a panel each: all, or an evenly spaced few of the unmasked."""
        columns, shape = self.stacker.responses, self.response_coordinates.shape
        if "y_mean" not in self and "predictions" not in self:
            return []
        if "y_mean" in self:
            usable = np.isfinite(self["y_mean"].values)
        else:
            runs = batches([self["predictions"]], len(self.samples.dims))
            known = (np.isfinite(values).any(0) for _, (values,) in runs)
            usable = next((mask for mask in known if mask.any()), np.ones(columns.size, bool))
        positions = np.flatnonzero(usable)
        shown = []
        for i in positions[evenly_spaced(len(positions), MAX_RESPONSES)].tolist():
            variable = next(name for name, span in columns.spans.items() if i < span.stop)
            attrs = {} if self.stacker.classifies else columns.by_variable[variable].attrs
            index = tuple(map(int, np.unravel_index(i, shape)))
            shown.append(Response(index, columns.describe(i), attrs))
        return shown

    @property
    def response_note(self) -> str:
        total, shown = self.stacker.responses.size, len(self.responses)
        return f" {shown} of the {total:,} responses are shown." if shown < total else ""

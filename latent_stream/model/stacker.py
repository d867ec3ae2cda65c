"""Putting labels on flat arrays, and finding the flat arrays again in a stored result."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.config import METHODS
from latent_stream.config_file import plain_values
from latent_stream.coords.georeference import grid_mapping_among
from latent_stream.coords.labels import with_plain_text
from latent_stream.linalg.prediction_errors import FIGURES
from latent_stream.matrix.coordinates import ENDS, Columns, Coordinates, bounds_name
from latent_stream.matrix.responses import CLASS
from latent_stream.model.catalogue import LOG_ONLY, RESERVED, STEP_FORMS, VARIABLES

_IN_X_UNITS = ("x_mean", "patterns", "rotated_patterns")
_IN_Y_UNITS = (
    "y_patterns",
    "rotated_y_patterns",
    "y_mean",
    "intercept",
    "predictions",
    "cv_predictions",
    "observed",
    "rmse",
    "rmsecv",
    "bias",
    "sep",
    "prediction_se",
    "prediction_gap_se",
    "prediction_lower",
    "prediction_upper",
    "persistence_rmse",
)


def _renaming(
    all_axes: Iterable[Coordinates], taken: Collection[str], suffix: str
) -> dict[str, str]:
    """The name to store each dimension and coordinate under: its own, with `suffix` if `taken`.

    A name such as `step2_detrend` counts as `step_detrend`, whatever the step's number.
    """
    names = dict.fromkeys(name for axes in all_axes for name in (*axes.dims, *axes.coords))
    renamed: dict[str, str] = {}
    for name in names:
        new = name
        while re.sub(r"^(y_)?step\d+_", "step_", new) in taken or (new != name and new in names):
            new += suffix
        renamed[name] = new
    return renamed


def _renamed(axes: Coordinates, names: dict[str, str]) -> Coordinates:
    coords = {}
    for name, coord in axes.coords.items():
        coords[names[name]] = copy = coord.copy(deep=False)
        copy.dims = tuple(names[str(dim)] for dim in coord.dims)
    sizes = {names[dim]: n for dim, n in axes.sizes.items()}
    bounds = {names[d]: xr.Variable((names[d], ENDS), ends.data) for d, ends in axes.bounds.items()}
    return Coordinates(sizes, coords, axes.attrs, bounds)


def _units(name: str, axes: dict[str, Coordinates]) -> dict[str, Any]:
    """The `units` attribute of a variable that is in the units of X or of Y."""
    in_x, in_y = name in _IN_X_UNITS, name in _IN_Y_UNITS
    if name in STEP_FORMS and STEP_FORMS[name].has_units:
        in_x, in_y = ("F" in VARIABLES[name].dims, "R" in VARIABLES[name].dims)
    units = axes["F" if in_x else "R"].attrs.get("units") if in_x or in_y else None
    # xarray would turn values with units of time into dates or durations.
    is_time = " since " in str(units) or str(units) in ("days", "hours", "minutes", "seconds")
    return {} if units is None or is_time else {"units": str(units)}


def _unstacked(
    name: str, values: np.ndarray, axes: dict[str, Coordinates], step: str
) -> xr.Variable:
    """The catalogue's variable `name`, with each flat axis split into the dimensions in `axes`.

    `step`, such as "step1", goes into the name of a preprocessing step's own dimension.
    """
    entry = VARIABLES[name]
    sizes: dict[str, int] = {}
    for dim, size in zip(entry.dims, values.shape, strict=True):
        sizes |= axes[dim].sizes if dim in axes else {dim.replace("step", step): size}
    attrs = {"long_name": entry.meaning} | _units(name, axes)
    for dim in entry.dims:
        if dim in axes and (mapping := grid_mapping_among(axes[dim].coords)):
            attrs["grid_mapping"] = mapping
    return xr.Variable(tuple(sizes), values.reshape(tuple(sizes.values())), attrs)


@dataclass(frozen=True)
class Stacker:
    """The user's dimensions and coordinates, and the names under which a result stores them.

    The solvers see samples, features and responses as flat axes, S, F and R in the catalogue. This
    class splits those again. A user's name that the result needs for something else, such as
    "component", is stored with the suffix "_x" or "_y".
    """

    samples: Coordinates
    features: Columns
    responses: Columns
    classifies: bool = False
    is_log: bool = False
    """Whether the result is a score log, which reserves a few more names."""

    @cached_property
    def _reserved(self) -> frozenset[str]:
        suffixes = [feature_suffix(self.features, name) for name in self.features.by_variable]
        reserved = RESERVED | {name + suffix for name in RESERVED for suffix in suffixes}
        # Words such as "slope" may well name a coordinate, and only a regression needs them.
        reserved -= set() if self.responses.size and not self.classifies else set(FIGURES)
        return reserved | LOG_ONLY if self.is_log else reserved

    @cached_property
    def _x_names(self) -> dict[str, str]:
        reserved = self._reserved if self.classifies else self._reserved - {CLASS, "predicted"}
        return _renaming([self.samples, *self.features.by_variable.values()], reserved, "_x")

    @cached_property
    def _y_names(self) -> dict[str, str]:
        free = {CLASS} if len(self.responses.by_variable) > 1 else {CLASS, "response"}
        taken = {*self._reserved - free, *self._x_names, *self._x_names.values()}
        return _renaming(
            self.responses.by_variable.values(), taken - {CLASS} if self.classifies else taken, "_y"
        )

    @cached_property
    def stored_samples(self) -> Coordinates:
        return _renamed(self.samples, self._x_names)

    @cached_property
    def stored_features(self) -> dict[str, Coordinates]:
        return {name: _renamed(f, self._x_names) for name, f in self.features.by_variable.items()}

    @cached_property
    def stored_responses(self) -> Coordinates:
        """Y's dimensions in the result. Several variables are stacked along `response`."""
        all_axes, size = list(self.responses.by_variable.values()), self.responses.size
        if len(all_axes) <= 1:
            return _renamed(all_axes[0], self._y_names) if all_axes else Coordinates({}, {})
        labels = np.array([self.responses.describe(i) for i in range(size)], object)
        return Coordinates({"response": size}, {"response": xr.Variable("response", labels)})

    def variable(
        self, name: str, values: Any, stored_as: str | None = None
    ) -> dict[str, xr.Variable]:
        """The catalogue's variable `name` with its labels, under the name `stored_as` if given.

        `values` has one axis for each dimension in the catalogue. A variable over the features
        comes back as one for each variable of X, since their grids may differ.
        """
        dims, values, stored = VARIABLES[name].dims, np.asarray(values), stored_as or name
        axes = {"S": self.stored_samples, "R": self.stored_responses}
        step = (stored_as or "").rpartition("_")[0]
        if "F" not in dims:
            return {stored: _unstacked(name, values, axes, step)}
        before = (slice(None),) * dims.index("F")
        return {
            stored + feature_suffix(self.features, variable): _unstacked(
                name, values[(*before, span)], axes | {"F": self.stored_features[variable]}, step
            )
            for variable, span in self.features.spans.items()
        }

    def describe(self) -> dict[str, Any]:
        """What `read_stacker` needs, as JSON values."""

        def described(axes: Coordinates, names: dict[str, str]) -> dict[str, Any]:
            return {
                "sizes": axes.sizes,
                "coords": list(axes.coords),
                "stored_as": {name: names[name] for name in (*axes.dims, *axes.coords)},
                "attrs": plain_values(axes.attrs),
            }

        return {
            "samples": described(self.samples, self._x_names),
            "features": {
                n: described(f, self._x_names) for n, f in self.features.by_variable.items()
            },
            "responses": {
                n: described(f, self._y_names) for n, f in self.responses.by_variable.items()
            },
        }

    def coords(self, *, samples: bool, features: bool = True) -> dict[str, xr.Variable]:
        """The result's coordinates: those of the responses, and of the other axes asked for."""
        all_axes = [self.stored_responses, *(self.stored_features.values() if features else ())]
        if len(self.responses.by_variable) > 1:
            all_axes += [_renamed(f, self._y_names) for f in self.responses.by_variable.values()]
        all_axes += [self.stored_samples] if samples else []
        return {name: coord for axes in all_axes for name, coord in axes.with_bounds.items()}


def feature_suffix(features: Columns, variable: str) -> str:
    """The ending of names such as `loadings_sst`. There is none if X has only one variable."""
    return f"_{variable}" if len(features.by_variable) > 1 else ""


def read_stacker(result: xr.Dataset) -> Stacker:
    """The labels of a stored result, under the user's own names. Absent coordinates are skipped."""
    header = result.attrs["latent_stream"]

    def read_axes(described: dict[str, Any]) -> Coordinates:
        names = described["stored_as"]
        coords = {
            names[n]: with_plain_text(result.variables[names[n]].to_base_variable())
            for n in described["coords"]
            if names[n] in result.variables
        }
        for coord in coords.values():
            coord.encoding = {}
        sizes = {names[d]: n for d, n in described["sizes"].items()}
        found = {dim: result.variables.get(bounds_name(dim)) for dim in sizes}
        bounds = {d: v for d, v in found.items() if v is not None and v.dims == (d, ENDS)}
        stored = Coordinates(sizes, coords, described["attrs"], bounds)
        return _renamed(stored, {stored: name for name, stored in names.items()})

    layout = header["layout"]
    return Stacker(
        read_axes(layout["samples"]),
        Columns({name: read_axes(f) for name, f in layout["features"].items()}),
        Columns({name: read_axes(f) for name, f in layout["responses"].items()}),
        "classes" in METHODS[header["method"]],
        header["kind"] == "scores",
    )


def flat_values(
    result: xr.Dataset, features: Columns, name: str, stored_as: str | None = None
) -> np.ndarray:
    """The inverse of `Stacker.variable`, for variables whose last dimensions are F or R."""
    dims = VARIABLES[name].dims
    suffixes = [feature_suffix(features, v) for v in features.by_variable] if "F" in dims else [""]
    parts = [result.variables[(stored_as or name) + suffix].values for suffix in suffixes]
    return np.concatenate([part.reshape(*part.shape[: len(dims) - 1], -1) for part in parts], -1)

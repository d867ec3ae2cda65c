"""Values per sample, handed back in the kind of container that the samples came in."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.coords.georeference import grid_mapping_among
from latent_stream.coords.periods import period_name
from latent_stream.estimators import containers
from latent_stream.estimators.containers import PANDAS, XARRAY
from latent_stream.matrix.coordinates import Columns, Coordinates

# The parts of scikit-learn that hand a prediction on as it is, to their own caller or to a metric.
_PASSING_ON = {"pipeline", "model_selection", "feature_selection", "frozen", "metrics", "utils"}


def _is_for_a_meta_estimator(*, is_probability: bool) -> bool:
    """Whether the prediction being made is one that scikit-learn goes on to compute with.

    Its meta-estimators take for granted that they get NumPy. They reshape the answer and iterate
    over its transpose, which for a data frame yields labels, so no pandas object can serve them.
    Yet a user who predicts from a data frame is promised pandas, and both make the same call with
    the same arguments. scikit-learn does not tell an estimator which of them is calling:
    `set_output` governs only `transform`, and tags and metadata routing do not describe the caller.
    So the call stack is read, from here outwards, up to the first frame of the user's own code.

    Its scorers pass predictions on, but index probabilities as arrays.
    """
    frame = inspect.currentframe()
    while frame is not None:
        package, _, module = frame.f_globals.get("__name__", "").partition(".")
        is_indexed = is_probability and module == "utils._response"
        if package == "sklearn" and (is_indexed or module.partition(".")[0] not in _PASSING_ON):
            return True
        if package not in ("sklearn", "latent_stream"):
            return False
        frame = frame.f_back
    return False


def _as_array(values: Any, columns: Columns) -> Any:
    """Flat columns reshaped to their variable's grid. Those of several variables stay flat."""
    coordinates, *others = columns.by_variable.values()
    return values if others else values.reshape(len(values), *coordinates.shape)


@dataclass(frozen=True)
class Answers:
    """Puts values per sample into the kind of container that the user gave."""

    given: Any
    """The X of the call, as it was given."""
    samples: Coordinates
    are_its_own: bool = True
    """False where the samples are some of X's or means of them, or have valid times too."""

    @property
    def index(self) -> pd.Index:
        """The rows' labels, where X is a pandas object."""
        if self.are_its_own:
            return self.given.index
        index = pd.Index(self.samples.labels(self.samples.dims[0]), name=self.given.index.name)
        zone = getattr(self.given.index, "tz", None)
        return index if zone is None else index.tz_localize("UTC").tz_convert(zone)

    def coords(self, taken: Collection[str]) -> xr.Dataset:
        """The samples' coordinates. As in a result, a name among `taken` gets the suffix `_x`."""
        if isinstance(self.given, XARRAY) and self.are_its_own:
            coords, dims = self.given.coords, set(self.samples.dims)
            others = [name for name, c in coords.variables.items() if not set(c.dims) <= dims]
            own = coords.to_dataset().drop_vars(others)
            periods = set(self.samples.coords) & set(map(period_name, self.samples.coords))
            own = own.assign_coords({name: self.samples.coords[name] for name in periods})
        else:
            own = xr.Dataset(coords=self.samples.coords).load()
        clashes = {name: f"{name}_x" for name in (*own.coords, *own.dims) if name in taken}
        return own.rename(clashes) if clashes else own

    def predicted(self, values: Any, columns: Columns) -> Any:
        """As `shaped`, but NumPy for a meta-estimator of scikit-learn."""
        if _is_for_a_meta_estimator(is_probability="probabilities" in columns.by_variable):
            return _as_array(np.asarray(values).reshape(self.samples.size, -1), columns)
        return self.shaped(values, columns)

    def shaped(self, values: Any, columns: Columns, names: Any = None) -> Any:
        """`values`, of shape (*sample dimensions, flat columns), in the container of X.

        `names` are a data frame's column names, which by default come from `columns`.
        """
        (name, coordinates), *others = columns.by_variable.items()
        if containers.is_labelled(self.given):
            return self._labelled(values, columns)
        if not isinstance(self.given, PANDAS):
            if (kept := self.samples.positions(self.samples.dims[0])) is not None:
                # An array has no labels to tell its rows by, so those without a past stay as NaN.
                lacking = self.samples.input_length(self.samples.dims[0]) - len(kept)
                values = np.concatenate([np.full((lacking, *values.shape[1:]), np.nan), values])
            return _as_array(values, columns)
        if not (coordinates.dims or others):
            return pd.Series(values[:, 0], self.index, name=name)
        names = containers.column_names(columns) if names is None else names
        return pd.DataFrame(values, self.index, names, copy=False)

    def _labelled(self, values: Any, columns: Columns) -> xr.DataArray | xr.Dataset:
        claimed = {
            *columns.by_variable,
            *(dim for coordinates in columns.by_variable.values() for dim in coordinates.dims),
        }
        base = self.coords(claimed)
        dims = [f"{dim}_x" if dim in claimed else dim for dim in self.samples.dims]
        variables = containers.split(values, columns, dims)
        own: dict[str, xr.Variable] = {}
        for name, coordinates in columns.by_variable.items():
            variables[name].attrs = dict(coordinates.attrs)
            if mapping := grid_mapping_among(self.samples.coords):
                variables[name].attrs["grid_mapping"] = mapping
            own |= {key: coord.copy() for key, coord in coordinates.coords.items()}
        out = base.assign_coords({k: v for k, v in own.items() if k not in base.coords})
        out = out.assign(variables)
        return out if len(variables) > 1 else out[next(iter(variables))]

"""From what `fit` is given to the result Dataset."""

from __future__ import annotations

from typing import Any

import pandas as pd
import xarray as xr

from latent_stream.config import Config
from latent_stream.errors import InputError
from latent_stream.estimators import containers, pairing
from latent_stream.estimators.containers import XARRAY, Rows
from latent_stream.estimators.job import indexed
from latent_stream.inputs.assembly import sample_coordinates
from latent_stream.io.opening import open_source
from latent_stream.io.tables.wanted import Wanted
from latent_stream.jobs.fit import fit_in_memory
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.matrix.selection import Selected
from latent_stream.storage.location import Location

_WEIGHT = "sample_weight"


def fit_result(config: Config, x: Any, y: Any, weights: Any) -> xr.Dataset:
    """Turn the arguments of `fit` into labelled data, and run the fit job on them in memory."""
    containers.refuse_persisted(x, y, weights)
    samples = None
    if containers.is_labelled(x):
        x = containers.openable(x)
    else:
        config, x, y, samples = _from_rows(config, x, y)
    if config.y is None:
        y = None
    elif y is None and isinstance(x, xr.DataArray) and config.y.variables is None:
        raise _no_y(config)
    if weights is not None or not (y is None or containers.is_labelled(y)):
        samples = samples or _samples(config, x)
    if y is not None:
        y = _responses(config, y, samples) if samples else containers.openable(y)
    if weights is not None and samples is not None:
        config, x = _weighted(config, x, pairing.sample_weights(weights, samples), samples)
    for section, given in (("x", x), ("y", y)):
        if isinstance(given, str):
            config = _changed(config, section, store=Location.parse(given).url)
        elif isinstance(given, list | tuple):
            config = _changed(config, section, store=[Location.parse(one).url for one in given])
    return indexed(fit_in_memory(config, x, y).load())


def _changed(config: Config, section: str, **values: Any) -> Config:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=values)})


def _no_y(config: Config) -> InputError:
    return InputError(
        f"{config.model.method.upper()} requires y to be passed, but the target y is None. "
        "Give y, or name it within X with y_variables."
    )


def _responses(config: Config, y: Any, samples: Coordinates) -> Any:
    """y as labelled data. An array as long as X takes X's labels, so that `select` acts on both."""
    data = pairing.beside(y, samples, "y", classes=config.model.classifies)
    if containers.is_labelled(y):
        return data
    narrowed = samples.dims if config.x.resample else config.x.select
    chosen = [d for d in narrowed if d in samples.dims and d in samples.coords]
    bare = [d for d in chosen if d not in data.coords and data.sizes[d] == samples.sizes[d]]
    return data.assign_coords({d: samples.coords[d] for d in bare}) if bare else data


def _samples(config: Config, x: Any) -> Coordinates:
    """The samples of labelled data, before any `select`."""
    source = open_source(x, config.x.sample_dims, Wanted.as_x(config, holds_y=False))
    by_size = sorted(source.data_variables, key=lambda name: -source.variables[name].size)
    selected = Selected.of(source, {})
    names = selected.choose(config.x.variables or by_size[:1] or None, "variables", ())
    return sample_coordinates(selected, names, config.x.sample_dims)


def _weighted(config: Config, x: Any, weights: Any, samples: Coordinates) -> tuple[Config, Any]:
    """X with the weights as a coordinate, and the config that names it."""
    if config.x.sample_weights is not None or not isinstance(x, XARRAY):
        raise InputError(
            "sample_weight goes with arrays, and sample_weights names a variable of a store or "
            "Dataset. Give only the one that suits X."
        )
    x = x.assign_coords({_WEIGHT: (samples.dims, weights)})
    return _changed(config, "x", sample_weights=_WEIGHT), x


def _from_rows(config: Config, x: Any, y: Any) -> tuple[Config, xr.Dataset, Any, Coordinates]:
    """An array or a data frame as a Dataset, with the config, y and samples that go with it."""
    dim, *more = config.x.sample_dims or [_axis_name(x, "index", "sample")]
    if more:
        raise InputError("Several sample_dims need X as xarray data or a store.")
    coords: dict[str, xr.Variable] = {}
    feature = _axis_name(x, "columns", "feature")
    feature += "_x" * (feature == dim)
    if isinstance(x, pd.DataFrame):
        config, x, y, coords = _by_role(config, x, y, dim)
        coords[feature] = xr.Variable(feature, containers.index_labels(x.columns))
    if config.y is not None and y is None:
        raise _no_y(config)
    values = containers.numbers(x, "X", min_samples=2)
    own = [feature] if values.ndim == 2 else [f"feature_{i}" for i in range(1, values.ndim)]
    samples = Rows.of(x, dim, len(values))
    data = containers.dataset({"x": xr.Variable((dim, *own), values)}, samples.coords | coords)
    config = _changed(config, "x", sample_dims=[dim], variables=None)
    if config.y is not None and not containers.is_labelled(y):
        if isinstance(y, pd.DataFrame) and config.y.variables:
            y = _response_columns(y, config.y.variables)
        config = _changed(config, "y", variables=None)
    return config, data, y, samples


def _axis_name(x: Any, axis: str, default: str) -> str:
    """The name of a data frame's index or columns, if it can serve as that of a dimension."""
    name = getattr(x, axis).name if isinstance(x, pd.DataFrame) else None
    return name if isinstance(name, str) and name not in ("x", "y", "response") else default


def _by_role(
    config: Config, table: pd.DataFrame, y: Any, dim: str
) -> tuple[Config, pd.DataFrame, Any, dict[str, xr.Variable]]:
    """Split a data frame by the roles that the config gives its columns.

    Returns the config, the features, the responses, and the weights and groups as coordinates.
    """
    helpers = set(config.helper_variables) - {str(config.x.area_weights)}
    roles = [name for name in table.columns if name in helpers]
    coords = {n: xr.Variable(dim, containers.index_labels(pd.Index(table[n]))) for n in roles}
    if y is None and config.y is not None and config.y.variables:
        y, roles = _response_columns(table, config.y.variables), roles + config.y.variables
        config = _changed(config, "y", variables=None)
    if config.x.variables:
        return config, containers.take_columns(table, config.x.variables, "variables"), y, coords
    return config, table.drop(columns=roles) if roles else table, y, coords


def _response_columns(table: pd.DataFrame, names: list[str]) -> pd.DataFrame | pd.Series:
    return containers.take_columns(table, names, "y_variables").squeeze("columns")

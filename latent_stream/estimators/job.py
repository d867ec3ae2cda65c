"""The `fit` command as a function, and results held in memory. Needs no scikit-learn."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import xarray as xr

from latent_stream.config import Config
from latent_stream.config_file import ConfigSource, load_config, plain_values
from latent_stream.errors import InputError
from latent_stream.jobs.export import export
from latent_stream.jobs.fit import fit_in_memory, plan_fit, run_fit
from latent_stream.model.catalogue import VARIABLES
from latent_stream.model.opening import open_result
from latent_stream.storage.location import Location
from latent_stream.storage.result_files import holds_result

_LOADED_BYTES = 2**26
"""Per-sample variables up to this size are loaded with a result. It is a rule of thumb: loaded
values outlive their store, and larger ones would take memory that the user did not ask for."""


def fit(
    config: ConfigSource = None,
    overrides: Mapping[str, Any] | Sequence[str] = (),
    *,
    full: bool = False,
) -> xr.Dataset:
    """Run a job as ``latent-stream fit`` does, and return its result.

    Parameters
    ----------
    config : path or mapping, optional
        A TOML file, or its sections as a mapping.
    overrides : mapping or sequence of str
        ``{"model.n_components": 5}``, or ``["model.n_components=5"]`` as with ``--set``.
    full : bool
        Ignore saved progress.

    Returns
    -------
    xarray.Dataset
        The result. Per-sample variables of more than 64 MiB in all stay in `output.store`
        until they are used, and raise an error if that store has been replaced by then.
        Without `output.store`, nothing is written.

    Examples
    --------
    >>> import numpy as np, xarray as xr, latent_stream
    >>> values = np.random.default_rng(0).normal(size=(20, 4))
    >>> xr.Dataset({"v": (("time", "site"), values)}).to_netcdf("data.nc")
    >>> job = {"x": {"store": "data.nc"}, "output": {"store": "model.zarr"}}
    >>> latent_stream.fit(job, {"model.n_components": 2}).loadings.dims
    ('component', 'site')
    """
    settings = _with_overrides(config, overrides)
    if settings.output.store is None and settings.x.store is not None:
        return indexed(fit_in_memory(settings, None).load())
    if settings.output.store and not holds_result(output := Location.parse(settings.output.store)):
        plan_fit(settings)  # refuses an unsuitable output before the data is read
        result = indexed(fit_in_memory(settings, None).load())
        export(result, output.url, memory=settings.compute.memory)
        return result
    location = run_fit(settings, full=full).output
    result = open_result(location, "model")
    large = per_sample(result)
    large = large if sum(result[name].nbytes for name in large) > _LOADED_BYTES else []
    return read_into_memory(result, leaving=large)


def _with_overrides(source: ConfigSource, overrides: Mapping[str, Any] | Sequence[str]) -> Config:
    if not isinstance(overrides, Mapping):
        return load_config(source, [overrides] if isinstance(overrides, str) else overrides)
    return load_config(source, [f"{key}={_as_toml(value)}" for key, value in overrides.items()])


def _as_toml(value: Any) -> str:
    """A Python value as it would be written after `--set key=`."""
    value = plain_values(value)
    if isinstance(value, dict):
        pairs = (f"{_as_toml(k)} = {_as_toml(v)}" for k, v in value.items() if v is not None)
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_toml, value))}]"
    if value is None:
        raise InputError("An override cannot be None. Leave the key out of the config instead.")
    return json.dumps(value, ensure_ascii=False)


def per_sample(result: xr.Dataset) -> list[str]:
    """The names of a result's variables that lie on the sample dimensions."""
    return [n for n, entry in VARIABLES.items() if "S" in entry.dims and n in result.data_vars]


def read_into_memory(result: xr.Dataset, leaving: Sequence[str] = ()) -> xr.Dataset:
    """Load a stored result, except for the variables named in `leaving`."""
    for name, variable in result.variables.items():
        if name not in leaving:
            variable.load()
    return indexed(result)


def indexed(result: xr.Dataset) -> xr.Dataset:
    """The result with an index on every dimension coordinate, so that `sel` works."""
    bare = [dim for dim in result.dims if dim in result.coords and dim not in result.xindexes]
    return result.assign_coords({dim: result.variables[dim] for dim in bare}) if bare else result

"""Responses and weights of any container, paired with the samples of X."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.utils import column_or_1d

from latent_stream.config.data import Match
from latent_stream.errors import InputError
from latent_stream.estimators import containers
from latent_stream.estimators.containers import PANDAS, Rows
from latent_stream.io.opening import open_source
from latent_stream.io.tables.wanted import Wanted
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.matrix.selection import Selected


def beside(data: Any, samples: Coordinates, name: str, *, classes: bool = False) -> Any:
    """`data` as labelled data on the sample dimensions of X, ready to be paired by label.

    An array's first axes are taken to be the sample dimensions. `name` is what errors call the
    data, and `classes` says that it holds class labels and not numbers.
    """
    dims = samples.dims
    if data is None:
        raise InputError(f"{name} is None. Give it as an array, as labelled data or as a store.")
    if isinstance(data, xr.DataArray) and isinstance(samples, Rows) and dims[0] not in data.dims:
        return data.rename({data.dims[0]: dims[0]})
    if containers.is_labelled(data):
        return containers.openable(data)
    if classes:
        values = containers.class_labels(data)
        values = column_or_1d(values, warn=True) if values.shape[len(dims) :] == (1,) else values
    else:
        values = containers.numbers(data, name, matrix=False)
    is_pandas = isinstance(data, PANDAS)
    if values.ndim < len(dims) or (is_pandas and len(dims) > 1):
        raise InputError(
            f"{name} must lie on the sample dimensions ({', '.join(dims)}). Give a DataArray, "
            f"or an array whose shape begins with {samples.shape}."
        )
    extra = values.ndim - len(dims)
    own = ["response"] if extra == 1 else [f"response_{i + 1}" for i in range(extra)]
    coords = {}
    if is_pandas:
        coords[dims[0]] = xr.Variable(dims[0], containers.index_labels(data.index))
        _check_numbering(samples.labels(dims[0]), coords[dims[0]].values, name)
        if own:
            coords[own[0]] = xr.Variable(own[0], containers.index_labels(data.columns))
        elif isinstance(given := getattr(data, "name", None), str) and given not in dims:
            name = given
    return containers.dataset({name: xr.Variable((*dims, *own), values)}, coords)


def _check_numbering(wanted: np.ndarray | None, offered: np.ndarray, name: str) -> None:
    """Refuse to pair pandas' default row numbers with real labels, which they match by accident."""
    if wanted is None or wanted.shape != offered.shape:
        return
    rows = np.arange(len(wanted))
    numbered = any(v.dtype.kind in "iu" and np.array_equal(v, rows) for v in (wanted, offered))
    if numbered and not pd.Index(wanted).isin(offered).all():
        raise InputError(
            f"X and {name} are paired by label, but one is only numbered from 0 and the other "
            f"has different labels. Give them one index, or to go by position pass "
            f"{name}.to_numpy()."
        )


def per_sample(
    data: Any,
    samples: Coordinates,
    what: str,
    *,
    names: list[str] | None = None,
    select: Mapping[str, Any] | None = None,
    match: Match = "exact",
    line_up: Callable[[Selected, str, Match], Selected] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """A labelled variable's value for each flat sample, and which samples have one.

    `line_up`, given the selection, the variable's name and `match`, replaces the pairing by label.
    """
    source = open_source(data, samples.dims, Wanted.as_y(names, None))
    own = {dim for variable in source.variables.values() for dim in variable.dims} - {*samples.dims}
    selected = Selected.of(source, {d: choice for d, choice in (select or {}).items() if d in own})
    present = names and names[0] in selected.source.variables
    name = selected.choose(names if present else None, what, ())[0]
    if not set(selected.sizes(name)) <= set(samples.dims):
        raise InputError(
            f"{what} must have one value per sample: its shape is "
            f"{tuple(selected.sizes(name).values())}, and the samples' is {samples.shape}."
        )
    if line_up:
        selected = line_up(selected, name, match)
    else:
        selected = selected.paired(name, samples, f"X and {what}", match)
    known = np.ones(samples.size, bool)
    for dim, indexer in selected.indexers.items():
        if isinstance(indexer, np.ndarray) and dim in samples.dims:
            known &= samples.flatten(xr.Variable(dim, indexer >= 0))
    return samples.flatten(selected.values(name)), known


def sample_weights(weights: Any, samples: Coordinates) -> np.ndarray:
    """One weight for each sample, in the shape of the samples."""
    name = "sample_weight"
    if np.isscalar(weights) and not isinstance(weights, str):
        weights = np.full(samples.shape, weights)
    values, known = per_sample(beside(weights, samples, name), samples, name)
    if not known.all():
        raise InputError(
            f"{name} has no value for {samples.describe(int(known.argmin()))}. "
            "Give 0 to a sample that should not count."
        )
    if not (np.isfinite(values) & (values >= 0)).all() or not values.any():
        raise InputError(f"{name} must be finite, not negative, and not zero for all samples.")
    return values.reshape(samples.shape)

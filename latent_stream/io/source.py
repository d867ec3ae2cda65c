"""An opened input of any format: a lazy Dataset, and the stored numbers of its variables."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.coords.axes import time_dims
from latent_stream.coords.labels import is_time, with_plain_text
from latent_stream.coords.periods import period_dates
from latent_stream.coords.segments import SEGMENT, lazily
from latent_stream.errors import InputError
from latent_stream.io.arrays import LazyArray, MemoryArray, Stored, is_in_memory
from latent_stream.io.decoding import decode, decode_bounds
from latent_stream.io.packing import ATTRIBUTES, Packing
from latent_stream.storage.published import Published
from latent_stream.storage.state import digest

PIXELS = ("y", "x")
"""The dimensions of an image that count its samples."""


class Source:
    """Named variables: their undecoded metadata, their stored numbers and their decoded values.

    For a store or files, `dataset` is undecoded and `arrays` holds the stored array behind each
    of its variables. A user's own Dataset comes without `arrays`.
    """

    published: Published | None = None
    """Set where the store is one that this package wrote."""

    def __init__(
        self, name: str, dataset: xr.Dataset, arrays: Mapping[str, Stored] | None = None
    ) -> None:
        self.name, self.dataset, self._arrays = name, dataset, arrays
        self.variables = {str(key): variable for key, variable in dataset.variables.items()}
        self.coordinates = coordinates_of(dataset)
        self.stored = cache(self._stored)
        self.decoded = cache(lambda name: with_plain_text(self._decoded(name)))
        self.periods = cache(self._periods)

    @property
    def data_variables(self) -> list[str]:
        """The variables that are neither coordinates nor bounds, grid mappings or cell measures."""
        roles = ("bounds", "climatology", "grid_mapping", "cell_measures")
        helpers = {
            word
            for variable in self.variables.values()
            for role in roles
            for word in str((variable.encoding | variable.attrs).get(role, "")).split()
        }
        return [
            name
            for name, variable in self.variables.items()
            if variable.ndim and name not in {*self.coordinates, *helpers}
            if not name.endswith(("_bnds", "_bounds"))
        ]

    def require(self, name: str, key: str) -> xr.Variable:
        if name not in self.variables:
            raise InputError(
                f"{self.name} has no variable '{name}' ({key}). "
                f"It has: {', '.join(self.variables) or 'none'}."
            )
        return self.variables[name]

    def fingerprint(self, used: Collection[str] | None) -> str | None:
        """A fingerprint of all but the data variables that are not `used` (None: all), if any."""
        unused = set() if used is None else set(self.data_variables) - set(used)
        names = [name for name in self.variables if name not in unused]
        fingerprints = [self.stored(name, False)[0].fingerprint() for name in sorted(names)]
        return None if None in fingerprints else digest(sorted(names), fingerprints)

    def _stored(self, name: str, absent_is_missing: bool) -> tuple[Stored, Packing]:
        """A variable's numbers as they are stored, and the rules that unpack them."""
        variable = self.variables[name]
        packing = Packing.of_variable(variable)
        if self._arrays is not None:
            return self._arrays[name].marking_absent(packing, absent_is_missing), packing
        array = MemoryArray(variable.values) if is_in_memory(variable) else LazyArray(variable)
        return array, packing

    def _decoded(self, name: str) -> xr.Variable:
        """A variable as labels or classes need it: with dates as dates, and still lazy."""
        variable = self.variables[name]
        if self._arrays is None:
            variable = _with_numpy_type(variable.to_base_variable())
            if variable.dtype.kind not in "iuf":
                return variable
        if variable.dtype.kind in "TU" and variable.size > SEGMENT:  # xarray would load it all
            return lazily(partial(_decode_text, variable.attrs), variable, object)
        if self._is_single_letters(variable):
            return variable
        is_place = name in self.coordinates and variable.dtype.kind == "f"
        return decode(variable, is_axis=is_place or variable.dims == (name,))

    def bounds(self, name: str) -> str | None:
        """The name of the variable with the two ends of each cell of a 1-D coordinate, if any."""
        coord = self.variables[name]
        key = str((coord.encoding | coord.attrs).get("bounds"))
        ends = self.variables.get(key)
        fits = ends is not None and coord.ndim == 1 and ends.size == 2 * coord.size
        return key if fits and coord.dims[0] in self.variables[key].dims else None

    def _periods(self, name: str) -> xr.Variable | None:
        """Dates within the bounds of a time coordinate, or None if its own dates are."""
        key = self.bounds(name)
        if key is None or not is_time(stamps := self.decoded(name)):
            return None
        ends = decode_bounds(self.decoded(key), self.variables[name])
        fits = is_time(ends) and ends.dtype.kind == stamps.dtype.kind
        return period_dates(stamps, ends.transpose(*stamps.dims, ...)) if fits else None

    def _is_single_letters(self, variable: xr.Variable) -> bool:
        """Characters spell words along their last dimension, unless numbers lie along it too."""
        last = set(variable.dims[-1:])
        return variable.dtype == "S1" and any(
            other.dtype != "S1" and last & set(other.dims) for other in self.variables.values()
        )


def unindexed_dataset(variables: Mapping[str, xr.Variable], attrs: Mapping[Any, Any]) -> xr.Dataset:
    """A Dataset that stays lazy. Building an index would load the labels of its dimension."""
    labels = {name: variable for name, variable in variables.items() if name in variable.dims}
    others = {name: variable for name, variable in variables.items() if name not in labels}
    return xr.Dataset(others, xr.Coordinates(labels, indexes={}), attrs)


def coordinates_of(dataset: xr.Dataset) -> list[str]:
    """The coordinates' names, with those that only an undecoded `coordinates` attribute gives."""
    listed = [dataset.attrs, *(v.attrs for v in dataset.variables.values())]
    named = {word for attrs in listed for word in str(attrs.get("coordinates", "")).split()}
    return [str(k) for k in dataset.variables if k in dataset.coords or k in named]


def default_sample_dims(dataset: xr.Dataset, dims: Sequence[str], owner: str) -> tuple[str, ...]:
    """Of these dimensions, `time` or `sample`, or else the one that CF takes for time."""
    variables = {str(key): variable for key, variable in dataset.variables.items()}
    found = [dim for dim in ("time", "sample") if dim in dims]
    found = found or time_dims(dims, variables, coordinates_of(dataset))
    if not found and set(dims) - {"band", "wavelength"} == set(PIXELS):
        return PIXELS
    if len(found) != 1:
        raise InputError(
            f"Cannot tell which dimensions of {owner} ({', '.join(dims)}) count the samples. "
            "Set x.sample_dims."
        )
    return tuple(found)


def _with_numpy_type(variable: xr.Variable) -> xr.Variable:
    """Of pandas's own types, zoned times become UTC, and intervals and periods become text."""
    if isinstance(variable.dtype, np.dtype):
        return variable
    index = pd.Index(variable.data)
    if isinstance(index, pd.DatetimeIndex):
        values = index.tz_convert(None).to_numpy()
    elif isinstance(index, pd.IntervalIndex | pd.PeriodIndex):
        values = index.astype(str).to_numpy(object)
    else:
        values = np.asarray(index)
    return xr.Variable(variable.dims, values, variable.attrs)


def _decode_text(attrs: dict[Any, Any], text: np.ndarray) -> np.ndarray:
    decoded = decode(xr.Variable("text", text.reshape(-1), attrs)).values
    return decoded.astype(object, copy=False).reshape(text.shape)


def plain_attrs(attrs: dict[Any, Any]) -> dict[Any, Any]:
    """The attributes that still hold for unpacked values in another store."""
    return {k: v for k, v in attrs.items() if k not in (*ATTRIBUTES, "coordinates", "dtype")}

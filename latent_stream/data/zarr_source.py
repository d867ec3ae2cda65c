"""A Zarr group or bare array, opened without reading its data."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import xarray as xr
import zarr

from latent_stream.data.arrays import Stored
from latent_stream.data.packing import Packing
from latent_stream.data.source import UNDECODED, Source
from latent_stream.data.zarr_array import ZarrArray
from latent_stream.errors import InputChangedError, InputError
from latent_stream.storage.location import Location


class ZarrSource(Source):
    def __init__(self, store: Any, location: Location | None) -> None:
        name = str(location or "the store")
        unlisted = location is not None and location.url.startswith(("http://", "https://"))
        self.location = None if unlisted else location
        try:
            with warnings.catch_warnings(action="ignore"):
                # Consolidated metadata goes stale when a store grows.
                node = _open(store, consolidated=unlisted)
                self.arrays = _arrays(node)
                dataset = _dataset(node, self.arrays, unlisted)
        except (FileNotFoundError, zarr.errors.NodeNotFoundError) as error:
            raise InputError(f"There is no Zarr store at {name}. Check the path.") from error
        except (ValueError, KeyError, TypeError) as error:
            if "conflicting sizes" in str(error):
                raise InputChangedError(
                    f"The arrays of {name} disagree in length, as they do during an append: {error}"
                ) from error
            raise InputError(f"The metadata of {name} cannot be read: {error}") from error
        self.bare = isinstance(node, zarr.Array)
        super().__init__(name, dataset)
        for key, variable in self.variables.items():
            # Zero is plain Zarr's default fill, not a mark of missing data.
            is_v2 = self.arrays[key].metadata.zarr_format == 2
            packed = "scale_factor" in variable.attrs or "add_offset" in variable.attrs
            if is_v2 and not packed and variable.attrs.get("_FillValue", 1) in (0, "", b""):
                del variable.attrs["_FillValue"]

    def _stored(self, name: str, absent_is_missing: bool) -> tuple[Stored, Packing]:
        array = self.arrays[name]
        packing = Packing.of(self.variables[name].attrs, array.dtype)
        missing = absent_is_missing or packing.is_packed or array.fill_value is None
        missing |= array.dtype.kind == "f" and bool(np.isnan(array.fill_value or 0))
        location = self.location and (self.location if self.bare else self.location / name)
        return ZarrArray(array, location, absent_is_missing=missing), packing


def _open(store: Any, *, consolidated: bool) -> zarr.Array | zarr.Group:
    try:
        return zarr.open_group(store, mode="r", use_consolidated=consolidated)
    except (zarr.errors.ContainsArrayError, zarr.errors.GroupNotFoundError):
        return zarr.open_array(store, mode="r")


def _arrays(node: zarr.Array | zarr.Group) -> dict[str, zarr.Array]:
    return dict(sorted(node.arrays())) if hasattr(node, "arrays") else {"x": node}


def _dimension_names(array: zarr.Array) -> Any:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return names if names and None not in names else None


def _dataset(node: zarr.Array | zarr.Group, arrays: dict[str, zarr.Array], unlisted: bool) -> Any:
    """xarray's view of a group. Arrays that name no dimensions get `sample`, `feature`, ..."""
    if hasattr(node, "arrays") and all(_dimension_names(a) or not a.ndim for a in arrays.values()):
        return xr.open_dataset(node.store, engine="zarr", consolidated=unlisted, **UNDECODED)
    import dask.array

    variables = {}
    for name, array in arrays.items():
        stem = "feature" if len(arrays) == 1 else f"{name}_feature"
        numbered = [stem if array.ndim == 2 else f"{stem}_{i}" for i in range(1, array.ndim)]
        dims = _dimension_names(array) or ["sample", *numbered][: array.ndim]
        attrs = {k: v for k, v in array.attrs.items() if k != "_ARRAY_DIMENSIONS"}
        if array.metadata.zarr_format == 2 and array.fill_value is not None:
            attrs["_FillValue"] = array.fill_value
        variables[name] = xr.Variable(dims, dask.array.from_zarr(array), attrs)
    return xr.Dataset(variables)

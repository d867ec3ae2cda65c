"""A Zarr group or bare array as a lazy Dataset, built with xarray's back-end API.

`xarray.open_zarr` is not used, because it refuses stores that a fit accepts: a bare array, arrays
that name no dimensions, and in version 3 a float `_FillValue` written as a number. In version 2 it
also takes every `fill_value` for a mark of missing data, which loses the zeros of plain Zarr.
"""

from __future__ import annotations

import base64
import math
import struct
import warnings
from typing import Any

import numpy as np
import zarr

from latent_stream.coords.axes import kind_of
from latent_stream.errors import InputChangedError, InputError
from latent_stream.io.arrays import lazy_variable
from latent_stream.io.source import Source, unindexed_dataset
from latent_stream.io.zarr_array import ZarrArray
from latent_stream.io.zarr_metadata import open_arrays
from latent_stream.storage.location import Location

_SPECTRA = ("radiation_wavelength", "wavenumber")
_NEARLY = 0.9
"""Arrays whose lengths are in this ratio or closer count the same samples, and one of them is being
appended to. It is a rule of thumb."""


class NoStoreError(InputError):
    """There is no Zarr metadata at a place."""


def open_zarr(
    store: Any, name: str, location: Location | None = None, version: str | None = None
) -> Source:
    """`location` is where the store's files lie. A store without one may still have a `version`."""
    is_web = location is not None and location.url.startswith(("http://", "https://"))
    try:
        with warnings.catch_warnings(action="ignore"):
            root, members = open_arrays(store, name, is_web=is_web)
        arrays, variables, dims = {}, {}, _dimensions(members)
        for key, member in members.items():
            folder = None  # where the array's files can be listed
            if location is not None and not is_web:
                folder = location if isinstance(root, zarr.Array) else location / key
            arrays[key] = ZarrArray(member, folder, version)
            variables[key] = lazy_variable(dims[key], arrays[key], _attributes(member))
        dataset = unindexed_dataset(variables, dict(root.attrs))
    except InputError:
        raise
    except (FileNotFoundError, zarr.errors.NodeNotFoundError) as error:
        is_file = name.endswith((".nc", ".nc4", ".grib", ".grib2", ".tif", ".tiff"))
        hint = " NetCDF, GRIB and image files must be local." if is_file else ""
        raise NoStoreError(f"There is no Zarr store at {name}. Check the path.{hint}") from error
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        if "conflicting" in str(error):
            raise InputChangedError(
                f"The arrays of {name} disagree in length, as they do during an append: {error}"
            ) from error
        raise InputError(f"The metadata of {name} cannot be read: {error}") from error
    return Source(name, dataset, arrays)


def _dimensions(members: dict[str, zarr.Array]) -> dict[str, list[str]]:
    """Each array's own names, or else `sample` and then `feature`, or `feature_1` and so on.

    The largest array without names sets the number of samples. A vector that is as long as one of
    its other axes, such as `wavelength` beside the spectra, labels that axis.
    """
    dims = {key: _own_dimensions(array) for key, array in members.items()}
    shapes = {key: members[key].shape for key in members if not dims[key] and members[key].ndim}
    if not shapes:
        return dims
    n_samples, *sides = max(shapes.values(), key=lambda shape: (len(shape) > 1, math.prod(shape)))
    axes: dict[int, str] = {}
    for key in sorted(shapes, key=lambda key: kind_of(key, None) not in _SPECTRA):
        length, *others = shapes[key]
        is_axis = length != n_samples or kind_of(key, None) in _SPECTRA
        if not others and is_axis and sides.count(length) == 1:
            dims[key] = [axes.setdefault(length, key)]
    for key, (length, *others) in shapes.items():
        stem = "feature" if len(members) == 1 else f"{key}_feature"
        plain = [stem] if len(others) == 1 else [f"{stem}_{i + 1}" for i in range(len(others))]
        is_sample = min(length, n_samples) >= _NEARLY * max(length, n_samples)
        first = "sample" if is_sample else f"sample_{length}"
        features = map(axes.get, others, plain) if others == sides else plain
        dims[key] = dims[key] or [first, *features]
    return dims


def _own_dimensions(array: zarr.Array) -> list[str]:
    names: Any = getattr(array.metadata, "dimension_names", None)
    names = names or array.attrs.get("_ARRAY_DIMENSIONS")
    return list(names) if names and None not in names else []


def _attributes(array: zarr.Array) -> dict[str, Any]:
    """The array's attributes, with its fill value among the marks of missing data if it is one."""
    attrs: dict[str, Any] = {k: v for k, v in array.attrs.items() if k != "_ARRAY_DIMENSIONS"}
    if array.dtype.kind not in "iuf":
        return attrs
    mark, fill = attrs.get("_FillValue"), array.fill_value
    if isinstance(mark, str) and mark.endswith("="):  # as xarray writes a float in version 3
        attrs["_FillValue"] = struct.unpack("<d", base64.standard_b64decode(mark))[0]
    # A fill value of 0 or 1 is a real number: Zarr's default, `zeros` and `ones` use those. Packed
    # version 2 data is the exception, since xarray keeps its mark there, and that is often 0.
    packed = array.metadata.zarr_format == 2 and attrs.keys() & {"scale_factor", "add_offset"}
    if fill is not None and not np.isnan(fill) and (packed or fill not in (0, 1)):
        attrs["missing_value"] = [*np.ravel(attrs.get("missing_value", [])).tolist(), fill.item()]
    return attrs

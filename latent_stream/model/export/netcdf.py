"""A whole result as a NetCDF-4 file that follows the CF conventions, and the way back.

xarray's `to_netcdf` would load labels and dates whole, so the variables are written with the
netCDF4 library, in the forms that xarray decodes.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import netCDF4
import numpy as np
import xarray as xr

from latent_stream.config_file import plain_values
from latent_stream.coords.georeference import is_grid_mapping
from latent_stream.coords.labels import is_time
from latent_stream.errors import InputError
from latent_stream.model.export.blocks import TIME_UNITS, as_numpy_times, blocks, text, time_unit
from latent_stream.model.export.grids import with_map_axes, with_monotonic_longitudes
from latent_stream.storage.location import Location
from latent_stream.storage.result_files import signature

_REFERENCES = (
    "ancillary_variables", "bounds", "cell_measures", "climatology", "formula_terms", "grid_mapping"
)  # fmt: skip
"""The attributes that name other variables, which a result need not hold."""
_OUTDATED = ("_FillValue", "actual_range", "coordinates", "missing_value")
_NAME = re.compile(r"[\w\x80-\U0010ffff][^/\x00-\x1f\x7f]*(?<! )")
_NOT_A_TIME = np.iinfo(np.int64).min


class _Encoding(NamedTuple):
    """How a variable is stored: the type, what turns a block into it, and what says so."""

    dtype: Any
    encode: Callable[[np.ndarray], np.ndarray]
    attrs: dict[str, Any]
    fill: Any = False
    """The `_FillValue`. False is for none, and spares writing the file twice."""


def write(result: xr.Dataset, path: str) -> None:
    header, result = result.attrs["latent_stream"], with_map_axes(with_monotonic_longitudes(result))
    _check_names(result)
    # The library is not thread-safe, and this is the lock that xarray's own calls to it take.
    file = xr.backends.NetCDF4DataStore.open(path, "w")
    try:
        root, lock = file.ds, file.lock
        with lock:
            root.set_fill_off()
            root.setncattr("source", signature(header["kind"]))
            root.setncatts(_file_attrs(result))
            for dim, size in result.sizes.items():
                root.createDimension(dim, size)
        for name in (*result.coords, *result.data_vars):
            variable = result.variables[name]
            encoding = _encoding(result, name)
            with lock:
                stored = _create(root, result, name, encoding)
            for region, values in blocks(variable):
                values = encoding.encode(values)
                with lock:
                    stored[(*region.values(), ...)] = values
    except RuntimeError as error:  # the library's way to report a full disk
        if not str(error).startswith("NetCDF:"):
            raise
        raise OSError(f"Cannot write {os.path.basename(path)}: {error}") from error
    finally:
        file.close()


def _check_names(result: xr.Dataset) -> None:
    for name in map(str, (*result.dims, *result.variables)):
        if not _NAME.fullmatch(name):
            raise InputError(
                f"NetCDF cannot hold the name '{name}': a name starts with a letter, a digit or _, "
                "and has no /. Rename it in the input, or write Zarr or a table."
            )


def _file_attrs(result: xr.Dataset) -> dict[str, Any]:
    header = result.attrs["latent_stream"]
    attrs = {
        "title": f"{header.get('method', '').upper()} {header['kind']}".strip(),
        "history": f"{header.get('created', '')} latent-stream".strip(),
        **result.attrs,
        "Conventions": "CF-1.10",
    }
    attrs.pop("source", None)
    used = {name for v in result.data_vars.values() for name in _auxiliary(result, v.variable)}
    if others := [
        n for n in map(str, result.coords) if n not in {*used, *result.dims} and " " not in n
    ]:
        attrs["coordinates"] = " ".join(others)  # xarray's way to mark those that no variable uses
    return _storable(attrs)


def _auxiliary(result: xr.Dataset, variable: xr.Variable) -> list[str]:
    """The auxiliary coordinates of a variable."""
    return [
        str(name)
        for name, coord in result.coords.variables.items()
        if name not in result.dims and set(coord.dims) <= set(variable.dims)
        if not is_grid_mapping(coord) and " " not in str(name)  # spaces part the names in the list
    ]


def _create(root: Any, result: xr.Dataset, name: Hashable, encoding: _Encoding) -> Any:
    variable = result.variables[name]
    stored = root.createVariable(name, encoding.dtype, variable.dims, fill_value=encoding.fill)
    stored.set_auto_maskandscale(False)
    attrs = _attrs(result, name) | encoding.attrs
    if _bounded_by(result, name) is not None and is_time(variable):
        attrs = {}  # CF: the units and the calendar are those of the coordinate
    stored.setncatts(_storable(attrs))
    return stored


def _attrs(result: xr.Dataset, name: Hashable) -> dict[str, Any]:
    """A variable's own attributes without references to what is absent, and those CF asks for."""
    variable = result.variables[name]
    attrs = {key: value for key, value in variable.attrs.items() if key not in _OUTDATED}
    for key in set(_REFERENCES) & set(attrs):
        names = [word for word in str(attrs[key]).split() if not word.endswith(":")]
        if not set(names) <= set(result.variables):
            del attrs[key]
    if is_time(variable) and variable.dims == (name,):
        attrs.setdefault("standard_name", "time")
    if _bounded_by(result, name) is None:  # CF: bounds share the attributes of their coordinate
        attrs.setdefault("long_name", str(name).replace("_", " "))
    if name in result.data_vars and (auxiliary := _auxiliary(result, variable)):
        attrs["coordinates"] = " ".join(auxiliary)
    return attrs


def _bounded_by(result: xr.Dataset, name: Hashable) -> xr.Variable | None:
    """The coordinate whose bounds this variable is, if any."""
    coords = result.coords.variables.values()
    return next((coord for coord in coords if coord.attrs.get("bounds") == name), None)


def _storable(attrs: dict[Any, Any]) -> dict[str, Any]:
    """Text and numbers as they are, and anything else as JSON."""

    def stored(value: Any) -> Any:
        if isinstance(value, str):
            return value.encode(errors="replace")  # as characters, which older programs read too
        parts = value if isinstance(value, list | tuple) and value else [value]
        kinds = {"O" if isinstance(v, list) else np.asarray(v).dtype.kind for v in parts}
        return value if kinds <= set("iuf") else json.dumps(plain_values(value))

    return {str(key): stored(value) for key, value in attrs.items()}


def _encoding(result: xr.Dataset, name: Hashable) -> _Encoding:
    variable = result.variables[name]
    kind, coord = variable.dtype.kind, _bounded_by(result, name)
    may_lack = variable.dims != (name,) and coord is None  # CF: axes and bounds have no fill value
    if kind == "m" or is_time(variable):
        # A time and its bounds must have the same units.
        partner = result.variables.get(str(variable.attrs.get("bounds")), coord)
        units = [
            time_unit(v) for v in (variable, partner) if v is not None and v.dtype.kind == kind
        ]
        return _time_encoding(variable, max(units, key=list(TIME_UNITS).index), may_lack)
    if kind == "b":
        flags = {"flag_values": np.array([0, 1], "i1"), "flag_meanings": "false true"}
        return _Encoding("i1", lambda values: values.astype("i1"), flags | {"dtype": "bool"})
    if kind in "OSTU":
        return _Encoding(str, text, {})
    dtype = np.promote_types(variable.dtype, "f4" if kind == "f" else variable.dtype).str[1:]
    return _Encoding(dtype, np.asarray, {}, np.nan if kind == "f" and may_lack else False)


def _time_encoding(variable: xr.Variable, unit: str, may_lack: bool) -> _Encoding:
    """Whole numbers of the coarsest unit that loses nothing, which other programs read best."""
    attrs = {"units": TIME_UNITS[unit], "dtype": str(variable.dtype)}
    if variable.dtype.kind != "m":
        first = variable[(0,) * variable.ndim].values.item()
        calendar = getattr(first, "calendar", "proleptic_gregorian")
        attrs = {"units": f"{TIME_UNITS[unit]} since 1970-01-01 00:00:00", "calendar": calendar}

    def encode(values: np.ndarray) -> np.ndarray:
        values = as_numpy_times(values)
        return values.astype(f"{values.dtype.kind}8[{unit}]").view(np.int64)

    # `ncdump -t` complains of this fill value, so it is declared only where it occurs.
    lacks = may_lack and any(np.isnat(as_numpy_times(part)).any() for _, part in blocks(variable))
    return _Encoding("i8", encode, attrs, _NOT_A_TIME if lacks else False)


def read(location: Location) -> xr.Dataset:
    """The result that `write` wrote, with its variables still on disk.

    A remote file is read from a temporary copy, which lasts as long as anything uses it.
    """
    folder = None if location.is_local else tempfile.mkdtemp()
    path = location.url if folder is None else os.path.join(folder, "result.nc")
    opener: Any = netCDF4.Dataset
    manager = xr.backends.CachingFileManager(opener, path, mode="r")
    if folder is not None:
        weakref.finalize(manager, shutil.rmtree, folder, ignore_errors=True)
        location.fs.get_file(location.path, path)
    try:
        store = xr.backends.NetCDF4DataStore(manager)
        result = xr.open_dataset(store, engine="store", cache=False, create_default_indexes=False)
        header = json.loads(result.attrs["latent_stream"])
    except (OSError, KeyError, TypeError, ValueError) as error:
        cause = f" ({error})" if isinstance(error, OSError) else ""
        raise InputError(
            f"{location} is not a latent-stream result in Zarr or NetCDF{cause}. Check the path."
        ) from None
    result.attrs = {"latent_stream": header}
    return result

"""Opening a NetCDF file with xarray, after the checks that the NetCDF library does not make."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import netCDF4
import numpy as np
import xarray as xr

from latent_stream.errors import InputError
from latent_stream.input_limits import check_array
from latent_stream.io.packing import DEFAULT_FILLS, default_fills
from latent_stream.io.source import unindexed_dataset

_UNDECODED: dict[str, Any] = {"engine": "store"} | dict.fromkeys(
    ("mask_and_scale", "decode_times", "decode_coords", "cache", "create_default_indexes"), False
)
"""Only arrays of characters are decoded on opening, since that changes their dimensions. Without
an engine, xarray would import every back end that is installed."""
_SMALL_FILE_BYTES = 2**23  # far longer than any header, and cheap to copy


def open_netcdf(path: str) -> tuple[xr.Dataset, Callable[[], None]]:
    """The root group. The names of the other groups are in `encoding["groups"]`."""
    _refuse_truncated(path)
    try:
        manager = xr.backends.CachingFileManager(_open_uncached, path, mode="r")
        with ExitStack() as on_error:
            store = on_error.enter_context(closing(xr.backends.NetCDF4DataStore(manager)))
            groups = list(store.ds.groups)
            _check_sizes(store.ds, path)
            dataset = _as_dataset(store, path)
            on_error.pop_all()
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} is neither a Zarr store nor a readable NetCDF file ({error}). "
            "Fetch it again, or if it is a table, turn it into Zarr with `latent-stream import`."
        ) from error
    dataset.encoding["groups"] = groups
    for variable in dataset.variables.values():
        variable.encoding[DEFAULT_FILLS] = default_fills(variable.dtype)

    def close() -> None:
        with store.lock:  # the NetCDF library is not thread-safe, and xarray's reads take this lock
            store.close()

    return dataset, close


def _as_dataset(store: xr.backends.NetCDF4DataStore, path: str) -> xr.Dataset:
    """The file's variables. Strings are read from a map of the file, which HDF5 takes for another.

    HDF5 shares a variable among all who have its file open, and ties its strings to whoever read
    them last. Once that reader has closed the file, the next to open it crashes the process.
    """
    names = list(store.ds.variables)
    text = [name for name in names if store.ds.variables[name].dtype is str]
    dataset = xr.open_dataset(store, drop_variables=text, **_UNDECODED)
    if not text:
        return dataset
    with closing(xr.backends.NetCDF4DataStore.open(np.memmap(path, mode="r").data)) as mapped:
        others = set(names) - set(text)
        strings = xr.open_dataset(mapped, drop_variables=others, **_UNDECODED).load()
    variables = {**dataset.variables, **strings.variables}
    return unindexed_dataset({name: variables[name] for name in names}, dataset.attrs)


def _open_uncached(path: str, mode: Any) -> Any:
    """A read takes each chunk once, so a chunk cache would only cost time and memory."""
    file = netCDF4.Dataset(path, mode)
    for variable in file.variables.values():
        if variable.ndim > 1 and isinstance(variable.chunking(), list):
            variable.set_var_chunk_cache(size=0)
    return file


def _check_sizes(file: netCDF4.Dataset, path: str) -> None:
    """Refuse variables past the limits. This comes before xarray, which loads text on opening."""
    for name, variable in file.variables.items():
        chunks = variable.chunking()
        check_array(
            f"'{name}' in {path}",
            variable.shape,
            chunks if isinstance(chunks, list) else None,
            itemsize=np.dtype(variable.dtype).itemsize or 1,
        )


def _refuse_truncated(path: str) -> None:
    """The NetCDF library reads zeros past the end of a classic file, but not of a map of it."""
    with open(path, "rb") as file:
        if file.read(3) != b"CDF":
            return
    content = np.memmap(path, mode="r")
    if _last_values(content.data) is not None:
        return
    # The library reads a header in pages, which can reach past the end of a small file. So pad
    # the file in two ways, and see whether a value changes with the padding.
    paddings = (b"\0", b"\1") if len(content) <= _SMALL_FILE_BYTES else ()
    readings = {_last_values(content.tobytes() + b * (len(content) + 2**16)) for b in paddings}
    if len(readings) != 1 or None in readings:
        raise InputError(f"{path} is shorter than its header says. Fetch it again.")


def _last_values(content: bytes | memoryview) -> bytes | None:
    """The last value of each variable, or None if the header or a value lies past the end."""
    try:
        with closing(xr.backends.NetCDF4DataStore.open(content)) as store:
            variables = [variable for variable in store.get_variables().values() if variable.size]
            return b"".join(v[(-1,) * v.ndim].values.tobytes() for v in variables)
    except (OSError, RuntimeError, ValueError, IndexError):
        return None

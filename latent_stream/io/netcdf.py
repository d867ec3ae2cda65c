"""Opening a NetCDF file with xarray, after the checks that the NetCDF library does not make."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import Any

import netCDF4
import numpy as np
import xarray as xr
from scipy.io import netcdf_file

from latent_stream.errors import InputError
from latent_stream.input_limits import check_array
from latent_stream.io.packing import DEFAULT_FILLS, default_fills

_UNDECODED: dict[str, Any] = dict.fromkeys(
    ("mask_and_scale", "decode_times", "decode_coords", "cache", "create_default_indexes"), False
)
"""Only arrays of characters are decoded on opening, since that changes their dimensions."""
_SMALL_FILE_BYTES = 2**23  # far longer than any header, and cheap to copy


def open_netcdf(path: str) -> tuple[xr.Dataset, Callable[[], None]]:
    """The root group. The names of the other groups are in `encoding["groups"]`."""
    _refuse_truncated(path)
    try:
        manager = xr.backends.CachingFileManager(_open_uncached, path, mode="r")
        with closing(xr.backends.NetCDF4DataStore(manager)) as store:
            groups = list(store.ds.groups)
            _check_sizes(store.ds, path)
            # Without an engine, xarray would import every back end that is installed.
            dataset = xr.open_dataset(store, engine="store", **_UNDECODED)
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
        signature = file.read(4)
    try:
        if signature in (b"CDF\x01", b"CDF\x02"):
            netcdf_file(path, mmap=True).close()
        elif signature == b"CDF\x05":  # the 64-bit data format, which SciPy does not read
            _check_last_values(path)
    except (ValueError, IndexError, OverflowError, TypeError, RuntimeError):
        raise InputError(f"{path} is shorter than its header says. Fetch it again.") from None


def _check_last_values(path: str) -> None:
    """Raise RuntimeError unless the last value of each variable lies inside the file."""
    content = np.memmap(path, mode="r")
    if len(content) > _SMALL_FILE_BYTES:
        _last_values(content.data)
        return
    # The library reads a header in pages, which can reach past the end of a small file. So pad
    # the file in two ways, and see whether a value changes with the padding.
    padded = (content.tobytes() + byte * (len(content) + 2**16) for byte in (b"\0", b"\1"))
    try:
        readings = {_last_values(copy) for copy in padded}
    except OSError as error:
        raise RuntimeError("The header runs past the end of the file.") from error
    if len(readings) > 1:
        raise RuntimeError("A value lies past the end of the file.")


def _last_values(content: bytes | memoryview) -> bytes:
    with closing(xr.backends.NetCDF4DataStore.open(content)) as store:
        variables = [variable for variable in store.get_variables().values() if variable.size]
        return b"".join(v[(-1,) * v.ndim].values.tobytes() for v in variables)

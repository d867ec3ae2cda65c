"""Finding the arrays of a Zarr store, with their metadata current and within the limits."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import zarr
from zarr.abc.store import RangeByteRequest, Store
from zarr.storage import StorePath, WrapperStore

from latent_stream.errors import InputError
from latent_stream.input_limits import METADATA_BYTES, check_array, parse_metadata
from latent_stream.storage.location import for_each

_METADATA_FILES = ("zarr.json", ".zarray", ".zattrs", ".zgroup", ".zmetadata")


def open_arrays(
    store: Any, name: str, *, is_web: bool
) -> tuple[zarr.Array | zarr.Group, dict[str, zarr.Array]]:
    """The store's root, and its arrays by name. A bare array is called `x`.

    Consolidated metadata goes stale when a store grows. It is used only for the names of the
    arrays on a web server, which cannot be listed.
    """
    checked = _CheckedStore(store, name, is_web) if isinstance(store, Store) else store
    try:
        group = zarr.open_group(checked, mode="r", use_consolidated=None if is_web else False)
    except (zarr.errors.ContainsArrayError, zarr.errors.GroupNotFoundError):
        root: zarr.Array | zarr.Group = zarr.open_array(checked, mode="r")
        arrays: dict[str, Any] = {"x": root}
    else:
        if is_web and group.metadata.consolidated_metadata is None:
            raise InputError(
                f"{name} has no consolidated metadata, which a group on a web server needs. "
                "Add it with zarr.consolidate_metadata, or give the URL of one array."
            )
        root, arrays = group, dict(sorted(group.arrays()))
        if not arrays and (groups := sorted(group.group_keys())):
            raise InputError(f"{name} holds only groups. Add one to the path: {', '.join(groups)}.")
        if is_web:
            for_each(lambda key: _refresh(arrays, key), list(arrays))
    for key, array in arrays.items():
        sizes = array.shape, array.chunks, array.shards, array.dtype.itemsize
        check_array(f"'{key}' in {name}", *sizes)
        if checked is not store:  # chunks are read from the store itself
            arrays[key] = zarr.Array(zarr.AsyncArray(array.metadata, StorePath(store, array.path)))
    return root, arrays


def _refresh(arrays: dict[str, zarr.Array], key: str) -> None:
    """Read an array's own metadata, if the server has it."""
    array = arrays[key]
    with suppress(FileNotFoundError):
        version = array.metadata.zarr_format
        arrays[key] = zarr.open_array(array.store, path=array.path, mode="r", zarr_format=version)


class _CheckedStore(WrapperStore[Store]):
    """Checks each metadata file against the limits, before Zarr parses it."""

    def __init__(self, store: Store, name: str, is_web: bool) -> None:
        super().__init__(store)
        self.name = name
        # Not every web server answers a request for a range, and Icechunk fails on one that
        # reaches past the end. So only Zarr's own stores are asked for one.
        takes_ranges = not is_web and type(store).__module__.startswith("zarr.")
        self.start = RangeByteRequest(0, METADATA_BYTES.maximum + 1) if takes_ranges else None

    @property
    def read_only(self) -> bool:
        return True

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key.rpartition("/")[2] not in _METADATA_FILES:
            return await super().get(key, prototype, byte_range)
        content = await super().get(key, prototype, self.start)
        if content is not None:
            parse_metadata(content.to_bytes(), f"{self.name}/{key}")
        return content

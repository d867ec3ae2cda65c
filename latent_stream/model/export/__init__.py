"""A result as one file that people can pass on. Each format is a module with a function `write`.

Every writer reads the result a block at a time, and imports its library only when it is needed.
A module may also have `check`, for `check_room`, and `least_block_bytes`, for `needed_bytes`.
"""

from __future__ import annotations

from functools import partial
from importlib import import_module
from types import ModuleType

import xarray as xr

from latent_stream.engine.heap import keep_under
from latent_stream.errors import InputError
from latent_stream.model.export.blocks import block_bytes
from latent_stream.model.stacker import Stacker
from latent_stream.storage.location import Location
from latent_stream.storage.publish import Workspace
from latent_stream.storage.result_files import file_format

_COPIES = 8
"""A block is in memory as its chunks, as read, transposed and encoded, and so is the one before."""
_KEPT_BYTES = 48 * 2**20
"""What the libraries and their threads keep. Up to 30 MiB was measured, in writing tall tables."""


def writer_for(output: Location) -> ModuleType | None:
    """The module that writes this output, or None if the output is a Zarr store."""
    name = file_format(output)
    return import_module(f"{__name__}.{name}") if name else None


def check_room(output: Location, stacker: Stacker) -> None:
    """Before a job's passes: refuse a format that cannot hold a result with these labels."""
    if check := getattr(writer_for(output), "check", None):
        check(stacker)


def needed_bytes(result: xr.Dataset, output: Location, table: str | None) -> int:
    """The most memory that writing the file takes, once the libraries are imported."""
    block = block_bytes(list(result.variables.values()))
    if least := getattr(writer_for(output), "least_block_bytes", None):
        block = max(block, least(result, table))
    return _COPIES * block + _KEPT_BYTES


def publish_file(result: xr.Dataset, workspace: Workspace, table: str | None = None) -> None:
    """Write the result in the format of the output's suffix. `table` chooses one of its tables."""
    writer = writer_for(workspace.output)
    assert writer is not None
    if table is not None and file_format(workspace.output) in ("netcdf", "geotiff"):
        raise InputError(f"{workspace.output} holds no tables. Leave out the table, '{table}'.")
    keep_under(0)  # the libraries cannot use all that the passes have freed
    options = {} if table is None else {"table": table}
    workspace.publish_file(partial(writer.write, result, **options))

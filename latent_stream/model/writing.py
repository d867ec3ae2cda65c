"""Writing a result store: its header, variables and coordinates."""

from __future__ import annotations

import datetime
import uuid
import warnings
from collections.abc import Mapping
from typing import Any

import xarray as xr

from latent_stream.config_file import plain_values
from latent_stream.coords.labels import is_long_text, text_in_chunks, with_plain_text
from latent_stream.model.checksums import model_checksums
from latent_stream.model.export import publish_file
from latent_stream.model.opening import open_zarr
from latent_stream.storage.header import FORMAT_VERSION, write_group
from latent_stream.storage.location import Location
from latent_stream.storage.manifest import PROGRESS_GROUP, RECORDS_GROUP, FileRecord, write_manifest
from latent_stream.storage.publish import Workspace
from latent_stream.storage.result_files import file_format
from latent_stream.version import VERSION

COORD_CHUNK_CELLS = 2**20
MAX_LOADED_COORD_CELLS = 4 * COORD_CHUNK_CELLS
"""A longer numeric coordinate is written in chunks of `COORD_CHUNK_CELLS`. Both are rules of
thumb: loading a coordinate whole is quicker, and takes 32 MiB at this length."""


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def new_header(kind: str, **facts: Any) -> dict[str, Any]:
    return {
        "kind": kind,
        "format_version": FORMAT_VERSION,
        "version": VERSION,
        "run_id": uuid.uuid4().hex,
        "created": now(),
        **plain_values(facts),
    }


def publish_dataset(
    dataset: xr.Dataset, workspace: Workspace, keeping: Mapping[str, FileRecord] | None = None
) -> None:
    """Add a Dataset to the arrays already in `staging`, and publish them all.

    `keeping` names files of the output that stay as they are. An output whose suffix names a file
    format gets the staged store in that format.
    """
    stage_dataset(dataset, workspace, keeping)
    if file_format(workspace.output):
        publish_file(open_zarr(workspace.staging.zarr_store()), workspace)
    else:
        workspace.publish(keeping or ())


def stage_dataset(
    dataset: xr.Dataset, workspace: Workspace, keeping: Mapping[str, FileRecord] | None = None
) -> None:
    """The part of `publish_dataset` that makes `staging` a whole store."""
    write_group(workspace.staging / RECORDS_GROUP)
    if (progress := workspace.staging / PROGRESS_GROUP).exists():
        write_group(progress)
    header = dataset.attrs["latent_stream"]
    if header["kind"] == "model":
        header = header | {"checksums": model_checksums(dataset)}
    _write_zarr(dataset, header, workspace.staging)
    if not file_format(workspace.output):
        # A reconstruction is as large as the data, and reading it back would double the job.
        with_checksums = header["kind"] != "reconstruction"
        write_manifest(workspace.staging, header, keeping or {}, with_checksums=with_checksums)


def _write_zarr(dataset: xr.Dataset, header: dict[str, Any], folder: Location) -> None:
    """Write the Dataset with this header. Long coordinates go one chunk at a time."""
    import zarr

    store = folder.zarr_store(read_only=False)
    variables = {name: _storable(dataset.variables[name]).compute() for name in dataset.data_vars}
    labels = {name: _storable_coord(dataset.variables[name]) for name in dataset.coords}
    coords = xr.Coordinates(labels, indexes={})
    with warnings.catch_warnings(action="ignore"):  # consolidated metadata is not in the v3 spec
        # Zarr reads the root's attributes again for each array, so the long header comes last.
        writing = xr.Dataset(variables, coords, dataset.attrs | {"latent_stream": {}})
        delayed = writing.to_zarr(
            store, mode="a", zarr_format=3, consolidated=False, compute=not writing.chunks
        )  # type: ignore[call-overload]
        if writing.chunks:
            delayed.compute(scheduler="synchronous")
        zarr.open_group(store, mode="r+", zarr_format=3).attrs["latent_stream"] = header
        zarr.consolidate_metadata(store)


def storable_attrs(variable: xr.Variable) -> dict[str, Any]:
    """A variable's attributes as JSON values that xarray can open again."""
    attrs = plain_values(variable.attrs)
    if variable.dtype.kind in "iuf" and " since " in str(attrs.get("units")):
        # The input's numbers could not be decoded as dates. Such units would stop xarray from
        # opening the result.
        attrs["time_units"] = attrs.pop("units")
    return attrs


def _storable(variable: xr.Variable) -> xr.Variable:
    """The variable without the input's encoding, and with text as strings of any length."""
    variable = with_plain_text(variable.to_base_variable())
    variable.encoding, variable.attrs = {}, storable_attrs(variable)
    if variable.dtype.kind == "U":
        variable = variable.copy(data=variable.values.astype(object))
    if variable.dtype.kind in "fiub":
        variable.encoding = {"write_empty_chunks": True}
    return variable


def _storable_coord(coord: xr.Variable) -> xr.Variable:
    """The coordinate in memory, or in Dask chunks if it is too long to load at once."""
    if is_long_text(coord):
        coord = text_in_chunks(coord.to_base_variable())
        coord.attrs = plain_values(coord.attrs)
        return coord
    coord = _storable(coord)
    if coord.size <= MAX_LOADED_COORD_CELLS or coord.dtype == object:
        return coord.compute()
    step = max(COORD_CHUNK_CELLS * coord.shape[0] // coord.size, 1)
    return coord.chunk({dim: step if i == 0 else -1 for i, dim in enumerate(coord.dims)})

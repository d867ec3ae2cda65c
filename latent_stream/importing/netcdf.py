"""Copying NetCDF files into Zarr, as a fit would read them and with their packing kept."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import zarr

from latent_stream.errors import InputError
from latent_stream.input_limits import CHUNK_BYTES
from latent_stream.io.archive import combine
from latent_stream.io.arrays import Stored
from latent_stream.io.files import file_source
from latent_stream.io.joining import as_strings
from latent_stream.io.packing import RANGE_IS_PACKED, Packing
from latent_stream.io.periods import refuse_holes
from latent_stream.io.source import PIXELS, Source, default_sample_dims
from latent_stream.io.tables.options import Options, Summary, listed
from latent_stream.io.tables.writing import Appender, samples_per_chunk, write_array
from latent_stream.storage.location import Location
from latent_stream.terminal import get_logger

logger = get_logger(__name__)

_FILLS = ("_FillValue", "missing_value")
_MOST_CHUNKS_PER_READ = 16
"""Keeps a read to 256 MiB at the default chunk size, however long a file's own chunks are."""


def import_netcdf(
    locations: list[Location], group: zarr.Group, options: Options, chunk_bytes: int
) -> Summary:
    files = [_local_file(location) for location in locations]
    source = combine(files[0].name, files, [options.sample_dim] if options.sample_dim else None)
    dim = _sample_dim(source, options.sample_dim)
    # A fit can pass over a variable that some files lack, but a copy would lose it.
    for name, variable in source.variables.items():
        whole = {str(own): range(size) for own, size in variable.sizes.items()}
        refuse_holes(source, name, whole)
    n_samples = source.dataset.sizes[dim]
    if not n_samples:
        raise InputError(f"{source.name} holds no samples. Fetch it again.")

    widths = {
        name: variable.size // n_samples
        for name, variable in source.variables.items()
        if dim in variable.dims
    }
    sample_bytes = {name: n * source.variables[name].dtype.itemsize for name, n in widths.items()}
    for name, size in sample_bytes.items():  # a chunk holds at least one sample
        CHUNK_BYTES.check(size, f"One sample of '{name}' in {source.name}")
    chunk_length = samples_per_chunk(max(sample_bytes.values(), default=1), chunk_bytes)
    group.attrs.update(_as_json(source.dataset.attrs))
    for name in source.variables:
        _copy(source, name, group, dim, chunk_length)

    data = [
        name
        for name in source.data_variables
        if name in widths and source.variables[name].dtype.kind in "fiu"
    ]
    features = [name for name in data if source.variables[name].ndim > 1] or data
    is_image = not options.sample_dim and dim == PIXELS[0] and PIXELS[1] in source.dataset.dims
    per_row = source.dataset.sizes[PIXELS[1]] if is_image else 1
    n_features = sum(widths[name] for name in features) // per_row
    counts = {"n_samples": n_samples * per_row, "n_features": n_features}
    return Summary(dim, counts, tuple(features), notes=_notes(source, files), is_image=is_image)


def _local_file(location: Location) -> Source:
    if not location.is_local:
        raise InputError(f"{location}: NetCDF is read from local files only. Download it first.")
    return file_source(location.path)


def _sample_dim(source: Source, given: str | None) -> str:
    """The dimension that the store is chunked along. For an image, that is its rows."""
    dims = [str(dim) for dim in source.dataset.dims]
    if found := [dim for dim in ([given] if given else ["time", "sample"]) if dim in dims]:
        return found[0]
    if not given:
        with suppress(InputError):
            return default_sample_dims(source.dataset, dims, source.name)[0]
    raise InputError(
        f"{source.name} has no dimension {repr(given) if given else 'called time or sample'}. "
        f"Name one of {listed(dims)} with --sample-dim."
    )


def _notes(source: Source, files: list[Source]) -> list[str]:
    notes = []
    if converted := [name for name in source.variables if _is_converted(source, files, name)]:
        notes.append(
            f"The files store {listed(converted)} in different ways, so one was chosen for all."
        )
    if groups := files[0].dataset.encoding.get("groups"):
        notes.append(f"Only the root group was imported, not {listed(groups)}.")
    return notes


def _is_converted(source: Source, files: list[Source], name: str) -> bool:
    """Whether the joined numbers have another type or unit than they have in some file."""
    joined = source.variables[name]
    return joined.dtype.kind in "fiu" and any(
        own.dtype.newbyteorder("=") != joined.dtype
        or str(own.attrs.get("units")) != str(joined.attrs.get("units"))
        or Packing.of_variable(own) != Packing.of_variable(joined)
        for own in (file.variables[name] for file in files if name in file.variables)
    )


def _as_json(attrs: dict[Any, Any]) -> dict[str, Any]:
    return {str(key): np.asarray(value).tolist() for key, value in attrs.items()}


def _copy(source: Source, name: str, group: zarr.Group, dim: str, chunk_length: int) -> None:
    """Integers stay packed, floats mark their gaps with NaN, and text becomes strings."""
    logger.info("Copying %s", name)
    variable, (array, packing) = source.variables[name], source.stored(name, False)
    dims, attrs = tuple(map(str, variable.dims)), _as_json(variable.attrs)
    if array.dtype.kind not in "iu":
        attrs = {key: value for key, value in attrs.items() if key not in _FILLS}
    if packing.valid and packing.is_packed:
        attrs[RANGE_IS_PACKED] = "true"
    # No attribute names NetCDF's default fill. Integers get one only if they hold that fill,
    # because xarray reads any variable with a fill value as floats.
    default_fills = set(packing.sentinels) - set(Packing.of(attrs, array.dtype).sentinels)
    found: set[int] = set()

    def converted(values: np.ndarray) -> np.ndarray:
        if values.dtype.kind in "OSU":
            return as_strings(values)
        if values.dtype.kind == "f":
            return Packing(sentinels=packing.sentinels, valid=packing.valid).decode(values)
        for fill in default_fills:
            found.update(np.unique(values[values == fill]).tolist())
        return values

    if dim in dims:
        axis = dims.index(dim)
        appender = Appender(group, name, dims, chunk_length, attrs, axis)
        for run in _runs(array, axis, chunk_length):
            selection = tuple(run if d == dim else slice(0, n) for d, n in variable.sizes.items())
            appender.append(converted(array.read(selection)))
        appender.flush()
    else:
        write_array(group, name, dims, converted(array.read_all()), attrs)
    if found and dims:  # a scalar, such as a grid mapping, is often there only for its attributes
        marks = [*np.ravel(attrs.get("missing_value", [])).tolist(), *sorted(found)]
        group[name].attrs["missing_value"] = marks[0] if len(marks) == 1 else marks


def _runs(array: Stored, axis: int, length: int) -> Iterator[slice]:
    """Runs of about `length` samples, in whole stored chunks unless those are too long to hold."""
    edges, start = array.edges[axis], 0
    while start < array.shape[axis]:
        stop = min(start + length, array.shape[axis])
        if edges is not None:
            end_of_chunk = int(edges[np.searchsorted(edges, stop)])
            last_edge = int(edges[np.searchsorted(edges, stop, "right") - 1])
            longest = start + _MOST_CHUNKS_PER_READ * length
            stop = last_edge if last_edge > start else min(end_of_chunk, longest)
        yield slice(start, stop)
        start = stop

"""Import files into a store, from Python."""

from __future__ import annotations

import os
import tempfile
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

import zarr

from latent_stream.errors import InputError
from latent_stream.io.formats import FORMATS, SIGNATURE_BYTES, expand_glob, format_of
from latent_stream.io.tables.options import Options, Summary, checked_options, flag
from latent_stream.io.tables.output.storing import store_tables
from latent_stream.io.tables.reading import open_tables
from latent_stream.storage.faults import opening, writing
from latent_stream.storage.header import FORMAT_VERSION
from latent_stream.storage.location import Location
from latent_stream.storage.publish import claim
from latent_stream.version import VERSION

Path = str | os.PathLike[str]

CHUNK_BYTES = 16 * 2**20
"""The size of block in which a fit reads a local store, so that a block is one chunk."""
BLOCK_BYTES = 8 * 2**20
"""A round figure: small beside the memory that the libraries take, and thousands of rows long."""

_SIGNATURES = {start for known in FORMATS for start in known.signatures}


def import_files(
    files: Path | Sequence[Path],
    output: Path,
    *,
    chunk_bytes: int = CHUNK_BYTES,
    block_bytes: int = BLOCK_BYTES,
    **options: Any,
) -> Summary:
    """Stream tables, workbooks or NetCDF files into a Zarr store that is chunked for fitting.

    Parameters
    ----------
    files : path or sequence of paths
        Tables, or NetCDF files, to be joined along the samples. Local paths may be globs.
    output : path or URL
        The store. An earlier import there is replaced once the new one is complete.
    chunk_bytes : int
        The size of the store's chunks before compression. A chunk holds whole samples.
    block_bytes : int
        About how much of a table is parsed at a time. Wide tables take larger blocks.
    **options
        The options of ``latent-stream import``, such as ``index``, ``y``, ``label``,
        ``decimal`` and ``date_order``. Those that can be repeated take a string or a sequence.

    Returns
    -------
    Summary
        The names and counts of what was written, and notes on the choices that were made.

    Raises
    ------
    InputError
        If a file is unreadable or ambiguous. Nothing is written.

    Examples
    --------
    >>> summary = import_files("spectra.csv", "spectra.zarr", index="id", y="octane")
    >>> summary.variables, summary.responses
    (('x',), ('octane',))
    """
    if min(chunk_bytes, block_bytes) < 1:
        raise InputError(
            f"chunk_bytes and block_bytes must be 1 or more, not {chunk_bytes} and {block_bytes}."
        )
    settings, inputs = checked_options(options), _find(files)
    is_netcdf = _check_formats(inputs, settings)
    with claim(Location.parse(output), inputs, "import") as workspace:
        store = workspace.staging.zarr_store(read_only=False)
        group = zarr.create_group(store, zarr_format=3)
        if is_netcdf:
            from latent_stream.importing.netcdf import import_netcdf  # tables need no xarray

            summary = import_netcdf(inputs, group, settings, chunk_bytes)
        else:
            with _temporary_folder(workspace.scratch) as scratch:
                tables, settings = open_tables(inputs, settings, block_bytes, scratch, None)
                summary = store_tables(tables, group, scratch, settings, chunk_bytes)
        group.attrs["latent_stream"] = {
            "kind": "import",
            "format_version": FORMAT_VERSION,
            "run_id": uuid.uuid4().hex,
            "version": VERSION,
            "n_files": len(inputs),
            **summary.counts,
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata")
            zarr.consolidate_metadata(store)
        workspace.publish()
    return summary


@contextmanager
def _temporary_folder(scratch: Location) -> Iterator[str]:
    """A folder beside a local output, or else among the system's temporary files."""
    # Beside a local output, a full disk is reported under the output's name.
    naming = nullcontext() if scratch.is_local else writing(f"a file in {tempfile.gettempdir()}")
    if scratch.is_local:
        os.makedirs(scratch.path, exist_ok=True)
    with naming, tempfile.TemporaryDirectory(dir=scratch.path if scratch.is_local else None) as own:
        yield own


def _find(files: Path | Sequence[Path]) -> list[Location]:
    found: dict[Location, None] = {}
    for given in [files] if isinstance(files, str | os.PathLike) else files:
        place = Location.parse(given)
        matches = expand_glob(place.url) if place.is_local else []
        for file in [Location(path) for path in matches] or [place]:
            with opening(file):
                if not (os.path.isfile(file.url) if file.is_local else file.is_file()):
                    raise InputError(f"{file} is not a file. Check the path.")
            if file in found:
                raise InputError(f"{file} is given twice, so its samples would repeat. Drop one.")
            found[file] = None
    if not found:
        raise InputError("There are no files to import. Give at least one.")
    return list(found)


def _holds_arrays(file: Location) -> bool:
    try:
        if file.is_local:
            return format_of(file.url) is not None
        return file.fs.cat_file(file.path, 0, SIGNATURE_BYTES) in _SIGNATURES
    except OSError as error:
        raise InputError(f"{file} cannot be read ({error.strerror}). Check its access.") from None


def _check_formats(files: list[Location], options: Options) -> bool:
    """Whether the files are NetCDF. An option that would have no effect on them is refused."""
    is_netcdf, *others = set(map(_holds_arrays, files))
    if others:
        raise InputError("NetCDF files and tables cannot share a store. Import them apart.")
    for name, value in asdict(options).items():
        if value not in (None, ()) and value is not False and (name == "sample_dim") != is_netcdf:
            kind = "NetCDF files" if is_netcdf else "tables"
            raise InputError(f"{flag(name)} does not apply to {kind}. Leave it out.")
    return is_netcdf

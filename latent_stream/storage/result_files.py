"""Outputs that are one file and not a Zarr store: which they are, and putting them in place."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import PurePosixPath

from latent_stream.errors import InputError
from latent_stream.storage.location import Location
from latent_stream.storage.locks import Verify
from latent_stream.storage.work_folder import WorkFolder
from latent_stream.version import VERSION

FORMATS = {
    ".nc": "netcdf",
    ".nc4": "netcdf",
    ".csv": "csv",
    ".parquet": "parquet",
    ".xlsx": "workbook",
    ".tif": "geotiff",
    ".tiff": "geotiff",
}
_OTHER_SUFFIXES = (
    ".cdf", ".grb", ".grib", ".grib2", ".gz", ".h5", ".hdf5", ".mat", ".ods", ".tsv", ".txt", ".xls"
)  # fmt: skip
"""Formats that a user may well ask for, and that no result is written in."""
_SIGNATURE = re.compile(rb"latent-stream [\w.+]+ wrote this result of kind (\w+)")
_SIGNED_BYTES = 2**21
"""Each format keeps the signature in its metadata, well within this distance of an end."""
_PART_BYTES, _MOST_PARTS = 2**23, 9000
"""An upload holds a part in memory. S3 takes up to 10,000 parts of at least 5 MiB."""


def file_format(place: Location) -> str | None:
    """The format that the suffix asks for, or None for a Zarr store."""
    return FORMATS.get(PurePosixPath(place.name).suffix.lower())


def holds_result(place: Location) -> bool:
    """Whether an output holds the whole result, and so can be opened as one again."""
    return file_format(place) in (None, "netcdf")


def signature(kind: str) -> str:
    """The text by which a later run knows that it may replace a file."""
    return f"latent-stream {VERSION} wrote this result of kind {kind}"


def check_store_name(output: Location) -> None:
    """Refuse to make a Zarr folder under a name that promises a file."""
    suffix = PurePosixPath(output.name).suffix.lower()
    if suffix in FORMATS:
        raise InputError(
            f"This output is a Zarr store, not a {suffix} file. End its name in .zarr."
        )
    if suffix in _OTHER_SUFFIXES:
        raise InputError(
            f"No result is written as {suffix}. End the name of {output} in one of "
            f"{', '.join(FORMATS)} or .zarr."
        )


def check_file(output: Location, kind: str) -> None:
    """Refuse to replace a folder, somebody's file, or a NetCDF result of another kind.

    A CSV file has no place for a signature, so any is replaced.
    """
    if not output.exists():
        return
    if not output.is_file():
        raise InputError(
            f"The output {output} is a folder, and its suffix asks for a file. Choose another "
            "output. If it is a Zarr result that you want to go on with, rename it to end in .zarr."
        )
    fs, path = output.fs, output.path
    if file_format(output) == "csv" or not (size := fs.size(path)):
        return
    starts = (0, max(size - _SIGNED_BYTES, 0))
    ends = (fs.cat_file(path, start=at, end=min(at + _SIGNED_BYTES, size)) for at in starts)
    found = next((match[1].decode() for end in ends if (match := _SIGNATURE.search(end))), None)
    if found is None or (found != kind and file_format(output) == "netcdf"):
        cause = f"holds {found} output" if found else "is a file that latent-stream did not write"
        raise InputError(f"The output {output} {cause}. Choose another, or delete it yourself.")


def put_file(
    work: WorkFolder, run: str, kind: str, verify: Verify, write: Callable[[str], None]
) -> None:
    """Replace the output, in one step, with the file that `write` makes at a local path.

    The path lies in a folder that `write` may use for temporary files.
    """
    output = work.output
    staged = work.scratch / run / "file" / output.name
    if output.is_local:
        os.makedirs(os.path.dirname(staged.url), exist_ok=True)
        write(staged.url)
        with open(staged.url, "rb+") as file:
            os.fsync(file.fileno())
    else:
        with tempfile.TemporaryDirectory() as folder:
            write(path := os.path.join(folder, "result" + PurePosixPath(output.name).suffix))
            _upload(path, staged)
    verify()
    check_file(output, kind)
    if not output.is_local:
        output.fs.cp_file(staged.path, output.path)
        return
    if output.exists():
        shutil.copymode(output.url, staged.url)  # a private result stays private
    os.replace(staged.url, output.url)


def _upload(path: str, target: Location) -> None:
    """`fs.put_file` would hold up to ten parts of 50 MiB on S3."""
    part = max(_PART_BYTES, os.path.getsize(path) // _MOST_PARTS)
    target.write_bytes(b"")  # makes its folder, where the store has folders
    with open(path, "rb") as source, target.fs.open(target.path, "wb", block_size=part) as sink:
        shutil.copyfileobj(source, sink, _PART_BYTES)

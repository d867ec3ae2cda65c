"""Telling the formats of tables from each other, and from files that are no tables."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any

from latent_stream.errors import InputError
from latent_stream.io.formats import expand_glob, format_of, is_references
from latent_stream.io.tables.folder import TABLE_NAME, tables_among
from latent_stream.storage.location import Location

_START_BYTES = 512
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_WORKBOOK_STARTS = (b"PK", b"\xd0\xcf\x11\xe0")  # a zip archive, and an older Office file
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_SHEET = re.compile(r"(.*\.(?:xls[xmb]?|ods))#(.+)", re.IGNORECASE | re.DOTALL)
_IN_PLACE = "Give it as a store, from a local disk."
_EXPORT = "Export the data from its own program as CSV, Parquet or NetCDF."
_OTHER_FORMATS = {
    rb"MATLAB \d\.\d MAT-file": ("a MATLAB file", "Save the data with writematrix or ncwrite."),
    rb"II[*+]\0|MM\0[*+]": ("a TIFF image", _IN_PLACE),
    rb"ENVI\s*\n": ("an ENVI header", _IN_PLACE),
    rb"GRIB..[\0-\xff][\1\2]": ("a GRIB file", _IN_PLACE),
    rb"\x93NUMPY": ("a NumPy array", "Load it, and give it to an estimator."),
    rb"ARROW1|FEA1": ("an Arrow file", _EXPORT),
    rb"RD[XA][23]\n|X\n\0\0\0": ("an R data file", _EXPORT),
    rb"SQLite format 3": ("an SQLite database", _EXPORT),
    rb"\n\n\xfe\xfe": ("a Bruker OPUS spectrum", _EXPORT),
    rb"\s*##TITLE=.*##JCAMP": ("a JCAMP-DX spectrum", _EXPORT),
    rb"%PDF-": ("a PDF document", _EXPORT),
    rb"\x89PNG|\xff\xd8\xff": ("a picture", _EXPORT),
    rb"(?i:\s*<(!doctype html|html|\?xml))": ("an HTML or XML page", _EXPORT),
}
"""By how the file starts: what it is, and what to do."""


def split_sheet(store: str) -> tuple[str, str | None]:
    """The file and the sheet of `book.xlsx#Sheet`. Any other store has no sheet."""
    match = _SHEET.fullmatch(store)
    return (match[1], match[2]) if match else (store, None)


@dataclass(frozen=True)
class Tables:
    files: list[Location]
    sheet: str | None
    series: str | None = None
    """The folder, glob or list that names the files, unless a single one was named."""


def find_tables(given: Any) -> Tables | None:
    """The tables that a store names, or None if it is something else."""
    store, sheet = split_sheet(os.fspath(given))
    place = Location.parse(store)
    if not place.is_local:
        return Tables([place], sheet) if has_table_name(place) else None
    if not (paths := tables_among(place.url)):
        paths = expand_glob(place.url)
        if not (paths and os.path.isfile(paths[0]) and is_table(Location(paths[0]))):
            return None
    return Tables(list(map(Location, paths)), sheet, None if paths == [place.url] else place.url)


def has_table_name(file: Location) -> bool:
    return bool(TABLE_NAME.fullmatch(file.name))


def is_table(file: Location) -> bool:
    """Whether a file that is in no array format is for the table reader to read, or to name."""
    if file.name.lower().endswith((".nc", ".nc4", ".json")) or is_references(file.url):
        return False
    start = _start(file)
    if file.is_local and format_of(file.url):
        return False
    is_text = b"\0" not in start and not start.lstrip().startswith(b"{")
    return has_table_name(file) or is_text or start.startswith(b"PAR1") or bool(_other(start))


def table_format(file: Location) -> str:
    """One of "parquet", "workbook" and "text". A file of a known other format is refused.

    Some programs give text the suffix .xls, so a workbook must also start like one.
    """
    start = _start(file)
    if other := _other(start):
        raise InputError(f"{file} is {other[0]}, not a table. {other[1]}")
    if file.name.lower().endswith(_WORKBOOK_SUFFIXES) and start.startswith(_WORKBOOK_STARTS):
        return "workbook"
    return "parquet" if start.startswith(b"PAR1") else "text"


def is_plain_text(file: Location) -> bool:
    return not file.name.lower().endswith(_COMPRESSED) and table_format(file) == "text"


def _other(start: bytes) -> tuple[str, str] | None:
    return next((v for k, v in _OTHER_FORMATS.items() if re.match(k, start, re.DOTALL)), None)


def _start(file: Location) -> bytes:
    try:
        return file.fs.cat_file(file.path, 0, _START_BYTES)
    except PermissionError as error:
        raise InputError(f"{file} cannot be read ({error.strerror}). Check its access.") from None

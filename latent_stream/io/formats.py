"""The file formats that are read in place. A new format is one opener and its entry in `FORMATS`.

An opener takes a local path and gives two things. The first is a lazy Dataset of the numbers as
they are stored: not unpacked, with times not decoded, and with its coordinates named in the
`coordinates` attributes. The second is a function that closes the file after each read;
`Dataset.close` would do so only once. It is None if threads may read the file at the same time.
An opener's module is imported only when it is needed.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from latent_stream.errors import InputError

if TYPE_CHECKING:
    import xarray as xr

    from latent_stream.storage.location import Location

SIGNATURE_BYTES = 4


@dataclass(frozen=True)
class Format:
    opener: str
    """A module of this package and a function in it."""
    signatures: tuple[bytes, ...] = ()
    """The bytes that a file starts with."""
    suffixes: tuple[str, ...] = ()
    """The endings of files that may start with something else."""


NETCDF = Format("netcdf:open_netcdf", (b"\x89HDF", b"CDF\x01", b"CDF\x02", b"CDF\x05"))
ENVI = Format("raster:open_envi")
"""An ENVI image is bare numbers. It is known by the header beside it."""
FORMATS = (
    NETCDF,
    Format("grib:open_grib", (b"GRIB",), (".grib", ".grib1", ".grib2", ".grb", ".grb2")),
    Format("raster:open_geotiff", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")),
)
_JSON = re.compile(r"(?<!/zarr)\.json(\.(gz|zst|zstd))?(\?|$)", re.IGNORECASE)
_ENVI_SUFFIXES = ("", ".img", ".dat", ".raw", ".bin", ".bsq", ".bil", ".bip", ".envi")
_SIDECARS = (".hdr", ".aux.xml", ".ovr", ".msk", ".tfw", ".prj", ".sta", ".idx")
"""The endings of the files that GDAL, ENVI and cfgrib keep beside the data."""


def format_of(path: str) -> Format | None:
    """The format of a local file, or None if it has none of these, as a table does."""
    with open(path, "rb") as file:
        signature = file.read(SIGNATURE_BYTES)
    for known in FORMATS:
        if signature in known.signatures or path.lower().endswith(known.suffixes):
            return known
    is_raw = os.path.splitext(path)[1].lower() in _ENVI_SUFFIXES
    return ENVI if is_raw and envi_headers(path) else None


def open_file(path: str) -> tuple[xr.Dataset, Callable[[], None] | None]:
    """A file of no known format is tried as NetCDF, since HDF5 allows a block of user data."""
    return resolve_name(f"{__package__}.{(format_of(path) or NETCDF).opener}")(path)


def is_references(url: str) -> bool:
    """Whether a path or a URL names kerchunk references in JSON."""
    return url.startswith("reference:") or bool(_JSON.search(url))


def holds_parquet_references(folder: Location) -> bool:
    """Their folder looks like a Zarr store, but has no metadata beside the consolidated file."""
    is_named = folder.name.endswith((".parq", ".parquet"))
    names = folder.names() if folder.is_local or is_named else set()
    return ".zmetadata" in names and not names & {".zgroup", ".zarray"}


def envi_headers(path: str) -> list[str]:
    """The headers beside a file, under the names for which GDAL looks."""
    names = (stem + end for stem in (path, os.path.splitext(path)[0]) for end in (".hdr", ".HDR"))
    return list(filter(os.path.isfile, names))


def expand_glob(pattern: str) -> list[str]:
    """The data that a path or a glob names, in natural order: part2 comes before part10.

    An ENVI header stands for its image. Other files that lie beside the data are passed over.
    """
    matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    paths = {_envi_image(path) if path.lower().endswith(".hdr") else path for path in matches}
    data = [path for path in paths if not path.lower().endswith(_SIDECARS)]
    return natural_order(data or paths)


def natural_order(paths: Iterable[str]) -> list[str]:
    def key(path: str) -> list[int | str]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]

    return sorted(sorted(paths), key=key)


def _envi_image(header: str) -> str:
    stem = os.path.splitext(header)[0]
    for suffix in (*_ENVI_SUFFIXES, *map(str.upper, _ENVI_SUFFIXES)):
        if os.path.isfile(stem + suffix):
            return stem + suffix
    raise InputError(
        f"{header} is an ENVI header, and its image is not beside it. Give the image the same "
        f"name, with no ending or with one of {', '.join(_ENVI_SUFFIXES[1:])}."
    )

"""The tables in a folder, or among the matches of a glob, without the stray files beside them."""

from __future__ import annotations

import glob
import os
import re

from latent_stream.io.formats import natural_order
from latent_stream.io.tables.options import listed
from latent_stream.terminal import get_logger

log = get_logger(__name__)

OPTION_FILE = "import.toml"
TABLE_NAME = re.compile(
    r".*\.(csv|tsv|tab|txt|parquet|pq|xls[xmb]?|ods)(\.(gz|bz2|xz|zst|zip))?", re.IGNORECASE
)
_NO_DATA = re.compile(
    r"[.~].*|read_?me.*|thumbs\.db|desktop\.ini|_success"
    r"|.*(~|\.(tmp|temp|part|partial|filepart|crdownload|lock|lck|bak|swp|md|log|tmp\.csv))",
    re.IGNORECASE,
)
"""Hidden files, the locks of office programs, notes, backups and files that are being copied."""
_OF_A_STORE = {"zarr.json", ".zgroup", ".zarray", ".zmetadata", "snapshots"}


def tables_among(place: str) -> list[str]:
    """The paths in natural order, or none if `place` is no folder or glob of tables.

    They are chosen by name, so no file is opened.
    """
    if is_folder := os.path.isdir(place):
        if any(os.path.exists(os.path.join(place, name)) for name in _OF_A_STORE):
            return []
        paths = [entry.path for entry in os.scandir(place) if not entry.is_dir()]
    else:
        paths = [] if os.path.exists(place) else glob.glob(place, recursive=True)
    tables, others = list[str](), list[str]()
    for path in paths:
        if not _NO_DATA.fullmatch(name := os.path.basename(path)) and name != OPTION_FILE:
            (tables if TABLE_NAME.fullmatch(name) else others).append(path)
    if not tables or (not is_folder and len(others) > len(tables)):
        return []
    if others := sorted(os.path.basename(path) for path in others if not os.path.isdir(path)):
        log.warning("Left out of %s, as they are not named like tables: %s.", place, listed(others))
    return natural_order(tables)

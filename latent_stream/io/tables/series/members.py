"""Which of a folder's tables make up its record, and which of their rows are finished."""

from __future__ import annotations

import os
import re
from collections import Counter
from dataclasses import dataclass

from latent_stream.errors import InputError
from latent_stream.io.tables.series.index import Index
from latent_stream.io.tables.series.parsing import Parsed, Part
from latent_stream.terminal import get_logger

log = get_logger(__name__)


@dataclass(frozen=True)
class Member:
    path: str
    parsed: Parsed
    parts: list[Part]
    modified: float


def find_members(index: Index, paths: list[str], wanted: set[str]) -> list[Member]:
    """The files that have samples, or none if the tables are no record over time.

    `wanted` are the keys of the columns that the job names.
    """
    # Three files show most folders of spectra for what they are, and spare a look at the others.
    index.update(some := [paths[0], paths[len(paths) // 2], paths[-1]])
    if all(path in index.files and not index.files[path].is_timed for path in some):
        return []
    index.update(paths)
    index.forget(index.files.keys() - index.modified.keys())
    files = {path: index.files[path] for path in paths if path in index.files}
    own = _with_the_main_columns(index, files, wanted)
    odd = {path: p for path, p in files.items() if path not in own and not p.is_empty}
    shapes = set(map(_shape, own)) if odd else set()
    faulty = {path: p for path, p in odd.items() if not own or _shape(path) in shapes}
    problems = {path: parsed.problem for path, parsed in faulty.items() if parsed.problem}
    index.forget(set(problems))  # the cause may lie outside the file, as a small budget does
    if own and problems:
        raise InputError(next(iter(problems.values())))
    # One odd file, such as that of a day on which the clock stood, does not undo the record.
    if faulty or 2 * sum(parsed.is_record for parsed in own.values()) <= len(own):
        return []
    for path, parsed in odd.items():
        lack = "columns of the other files" if parsed.is_timed else "column of times"
        log.warning("%s is left out. %s", path, parsed.problem or f"It has no {lack}.")
    _check_one_clock(own)
    return _finished(own, index.modified)


def _with_the_main_columns(
    index: Index, files: dict[str, Parsed], wanted: set[str]
) -> dict[str, Parsed]:
    """The files that share a column with the header that the job names, or else the commonest."""
    counts = Counter(p.header for p in files.values() if p.parts or p.unended)
    keys = {header: index.headers[header].keys() for header in counts}
    if not counts:
        return {}
    main = max(counts, key=lambda h: (bool(wanted & keys[h]), counts[h], len(keys[h])))
    related = {header for header in counts if keys[header] & keys[main]}
    return {path: p for path, p in files.items() if p.header in related and not p.is_empty}


def _shape(path: str) -> str:
    """What the names of an exporter's files have in common. Such a file is never a stray."""
    return re.sub(r"\d+", "0", os.path.basename(path))


def _check_one_clock(files: dict[str, Parsed]) -> None:
    by_kind = {parsed.is_utc: path for path, parsed in files.items()}
    if len(by_kind) > 1:
        raise InputError(
            f"The times in {by_kind[True]} have a UTC offset, and those in {by_kind[False]} have "
            "none. Export them alike, or name the zone, such as --timezone Europe/Berlin."
        )


def _finished(files: dict[str, Parsed], modified: dict[str, float]) -> list[Member]:
    """A last line with no line end may be cut short, even within its last number.

    In the newest file it waits, unless the other files show that their exporter ends them so.
    """
    unended = {path for path, parsed in files.items() if parsed.n_lines is not None}
    waiting = set()
    if unended and not len(unended) == len(files) > 1:
        latest = {path: (p.parts + p.unended)[-1].last for path, p in files.items()}
        waiting = {max(files, key=latest.__getitem__), max(files, key=lambda path: modified[path])}
    members = []
    for path, parsed in files.items():
        last = [] if path in waiting else parsed.unended
        if parsed.n_lines is not None and not last:
            what = "is left out" if parsed.parts else "the file is left out"
            line = parsed.n_lines + 1
            log.warning("%s, line %d has no line end, and %s as unfinished.", path, line, what)
        if parts := parsed.parts + last:
            members.append(Member(path, parsed, parts, modified[path]))
    return members

"""Tables as one record, with the variables that its earliest file gives a job."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd

from latent_stream.errors import InputError
from latent_stream.io.tables.cache import Cache, kept_imports
from latent_stream.io.tables.copying import Arrays, Request, copy_tables
from latent_stream.io.tables.folder import OPTION_FILE
from latent_stream.io.tables.names import name_keys
from latent_stream.io.tables.options import listed
from latent_stream.io.tables.series.arrays import RecordArray
from latent_stream.io.tables.series.index import Index
from latent_stream.io.tables.series.members import Member, find_members
from latent_stream.io.tables.series.parsing import Parser
from latent_stream.io.tables.series.record import Record
from latent_stream.io.tables.temporary import TemporaryCopy
from latent_stream.storage.location import Location
from latent_stream.terminal import get_logger

log = get_logger(__name__)

_COMPARED_PAIRS = 200  # of rows that share a label. Overlaps show among the first few


def open_series(given: str, paths: list[str], request: Request, *, always: bool) -> Arrays | None:
    """The arrays of local files, or None unless they are one record over time.

    `given` is what the user called the files, which stays the same when they come and go.
    `always` merges them even if they disagree on most of the times that they share.
    """
    wanted, dim, keeper = request.wanted, request.dim, None
    if (cache := kept_imports()) is None:
        keeper = TemporaryCopy()
        cache = Cache(Location(keeper.store))
    column = None if dim in ("time", "sample") else dim
    parser = Parser(cache, request.options, column, wanted.by_time or dim == "time", wanted.memory)
    named = name_keys([*wanted.columns, *(f for f in wanted.features if isinstance(f, str))])
    index = Index(given, parser)
    try:
        members = find_members(index, paths, named)
        record = Record(members, index, parser, keeper) if members else None
    finally:
        index.save()
    if record is None:
        return None
    if not (always or record.is_one_record):
        raise InputError(
            f"The tables of {given} have different rows for the same times, as those of two units "
            f"would. Name one unit's files with a glob, or write in {OPTION_FILE} beside them "
            'overlaps = "merge" to take the rows written last, or overlaps = "keep" to take all.'
        )
    first = _giving_the_roles(members, index, named)
    parsed = first.parsed
    last_line = parsed.n_lines if parsed.parts else None
    options = replace(
        request.options, index=parsed.index, date_order=parsed.date_order, last_line=last_line
    )
    own = replace(request, options=options)
    sample = copy_tables([Location(first.path)], own, first_block_only=True)
    _check_columns(record, first, index, sample)
    return _extended(sample, record)


def refuse_overlaps(given: str, joined: Arrays) -> None:
    """Tables that have no dates are joined in their order, which would double what they share."""
    dim = joined.facts.dim
    if dim not in joined.arrays or "x" not in joined.arrays:
        return
    labels, x = (joined.arrays[name] for name in (dim, "x"))
    values = labels.read((slice(0, labels.shape[0]),))
    earlier = pd.Series(np.arange(len(values))).groupby(values).shift().dropna()
    for later, row in earlier[:_COMPARED_PAIRS].astype(int).items():
        one, other = x.read((np.array([row, later]), slice(0, x.shape[1])))
        if np.array_equal(one, other, equal_nan=True) and not np.isnan(one).all():
            raise InputError(
                f"The tables of {given} repeat the row {str(values[row])!r}, and are not labelled "
                f"by dates, which would merge them. In {OPTION_FILE} beside them, name the column "
                'of dates with index = "NAME" and any spelling such as date_format = "unix", or '
                'write overlaps = "keep" to take all the rows.'
            )


def _giving_the_roles(members: list[Member], index: Index, named: set[str]) -> Member:
    """The earliest file with the job's columns, unless a tag holds text there and seldom later."""
    n_named = {header: len(named & names.keys()) for header, names in index.headers.items()}
    in_order = sorted(members, key=lambda m: (-n_named[m.parsed.header], m.parts[0].start))
    alike = [member for member in in_order if member.parsed.header == in_order[0].parsed.header]
    counts = Counter(member.parsed.labels for member in alike)
    return max(alike, key=lambda member: counts[member.parsed.labels])


def _extended(sample: Arrays, record: Record) -> Arrays:
    """One file's arrays with the samples of them all. Further columns of dates are left out."""
    arrays = dict(sample.arrays)
    for name, keys in {**sample.facts.columns, sample.facts.dim: []}.items():
        if keys and "calendar" in arrays[name].attrs:
            del arrays[name]
        else:
            arrays[name] = RecordArray(record, keys, arrays[name])
    return replace(sample, arrays=arrays)


def _check_columns(record: Record, first: Member, index: Index, sample: Arrays) -> None:
    """Refuse cells that would have to be guessed, and tell of columns that come and go."""
    columns, known = sample.facts.columns, index.headers[first.parsed.header]
    used = {key for name in sample.facts.measured for key in columns[name]}
    for member in record.members:
        if refused := used.intersection(member.parsed.refusals):
            raise InputError(member.parsed.refusals[min(refused)])
    headers = {m.parsed.header: m.path for m in record.members if m.path in index.newly_parsed}
    for header, path in headers.items():
        names = index.headers[header]
        if lost := [name for key, name in known.items() if key in used and key not in names]:
            log.warning("%s lacks %s, which is read as gaps.", path, listed(lost))
        if gained := [name for key, name in names.items() if key not in known]:
            log.warning(
                "%s adds %s, which is not used, as %s lacks it.", path, listed(gained), first.path
            )

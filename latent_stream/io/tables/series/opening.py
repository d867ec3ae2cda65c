"""Tables as one record, with the variables that its earliest file gives a job."""

from __future__ import annotations

from dataclasses import replace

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
    n_named = {header: len(named & names.keys()) for header, names in index.headers.items()}
    first = min(members, key=lambda m: (-n_named[m.parsed.header], m.parts[0].start))
    parsed = first.parsed
    last_line = parsed.n_lines if parsed.parts else None
    options = replace(
        request.options, index=parsed.index, date_order=parsed.date_order, last_line=last_line
    )
    own = replace(request, options=options)
    sample = copy_tables([Location(first.path)], own, first_block_only=True)
    _check_columns(record, first, index, sample)
    return _extended(sample, record)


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

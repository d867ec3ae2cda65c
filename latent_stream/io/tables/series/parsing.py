"""One file of a series, parsed into parts. Every column is kept, so that they serve any job."""

from __future__ import annotations

import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import Block, TableFile
from latent_stream.io.tables.budget import BLOCK_BYTES, room_to_read
from latent_stream.io.tables.cache import Cache, name_for
from latent_stream.io.tables.columns.header import Header, read_header, refuse_duplicates
from latent_stream.io.tables.columns.job_roles import for_columns, index_for
from latent_stream.io.tables.columns.roles import ColumnProfile, Roles
from latent_stream.io.tables.formats import is_plain_text
from latent_stream.io.tables.numbers import Kind
from latent_stream.io.tables.options import Options
from latent_stream.io.tables.output.labels import cells_of, without_gaps
from latent_stream.io.tables.reading import open_tables
from latent_stream.io.tables.series.clocks import (
    HOUR,
    begun_in_second_pass,
    hour_start,
    may_come_twice,
)
from latent_stream.io.tables.series.rows import Rows, coded, text_key
from latent_stream.io.tables.times import NOT_A_TIME, TimeParser, looks_like_date
from latent_stream.storage.location import Location
from latent_stream.storage.state import digest, dump


@dataclass(frozen=True)
class Part:
    """A block of a file's rows, which the cache holds under `name`."""

    name: str
    start: int
    """The first time. In an hour that may come twice, it is the start of that hour."""
    last: int
    n_rows: int


@dataclass
class Parsed:
    """What is remembered of one version of a file."""

    version: str | None
    parts: list[Part] = field(default_factory=list)
    """In the order in which their rows were recorded."""
    unended: list[Part] = field(default_factory=list)
    """The row of a last line that has all its cells but no line end."""
    n_lines: int | None = None
    """The number of lines before a last one with no line end, if the file has such a line."""
    index: tuple[str, ...] = ()
    header: str = ""
    """A hash of the names of the other columns."""
    labels: str = ""
    """A hash of which of them are labels, as far as this file shows."""
    is_utc: bool = False
    date_order: str | None = None
    refusals: dict[str, str] = field(default_factory=dict)
    """By a column's key, why it cannot be read as numbers."""
    is_timed: bool = True
    """False for a table whose rows are not labelled by times."""
    is_record: bool = True
    """False where times mostly repeat, or a large file has them in no order."""
    problem: str | None = None
    """Why the file cannot be read."""

    @property
    def is_empty(self) -> bool:
        return self.is_timed and not (self.parts or self.unended or self.problem)


Headers = dict[str, dict[str, str]]
"""For each `Parsed.header`, the columns' names by their keys."""


@dataclass(frozen=True)
class Parser:
    cache: Cache
    options: Options
    dim: str | None
    by_time: bool
    memory: int | None
    """The job's budget in bytes, if it has one."""

    def parse(
        self, path: str, version: str | None, date_order: str | None, headers: Headers
    ) -> Parsed:
        """`date_order` is the one that other files have shown. `headers` gains this file's."""
        file = Location(path)
        parsed, options = Parsed(version), replace(self.options, date_order=date_order)
        n_lines, is_ended = _count_lines(file, options.encoding)
        is_ended |= bool(options.footer_lines)  # a line that is cut short is among those left out
        parsed.n_lines = None if is_ended else n_lines
        # The last line is fixed beforehand, since the file may grow while it is read.
        if n_lines != 0:
            parsed.parts, options = self._read(
                file, parsed, replace(options, last_line=n_lines), headers
            )
        if n_lines and not is_ended and parsed.is_timed:
            # The last line of a long table is no row of its own, so all of that file depends on it.
            first_line = options.first_line if options.long else n_lines + 1
            last = replace(options, first_line=first_line, last_line=n_lines + 1)
            with suppress(InputError):  # it is only half written
                whole = replace(parsed, refusals={})
                parts, _ = self._read(file, whole, last, headers)
                if whole.is_timed and not whole.refusals:
                    parsed = replace(whole, refusals=parsed.refusals, unended=parts)
                    parsed.parts = [] if options.long else parsed.parts
        return parsed

    def _read(
        self, file: Location, parsed: Parsed, options: Options, headers: Headers
    ) -> tuple[list[Part], Options]:
        """Store the rows and fill in `parsed`. The options returned hold what the rows settled."""
        room = room_to_read(file, os.path.getsize(file.url), self.memory)
        with tempfile.TemporaryDirectory() as scratch:
            (table,), own = open_tables([file], options, BLOCK_BYTES, scratch, room)
            first, table = table.peek()
            if first is None:
                return [], options
            header = read_header(table)
            index = header.among(parsed.index or own.index) or index_for(
                table, header, first, self.dim, by_time=self.by_time, is_one_of_many=True
            )
            if not (index and _holds_times(first, index, options)):
                parsed.is_timed = False
                return [], options
            refuse_duplicates(table, header, own)
            parsed.index = tuple(header.names[n] for n in index)
            own, unused = for_columns(own, header.names), index + header.among(own.drop)
            names = {key: header.names[n] for n, key in enumerate(header.keys) if n not in unused}
            parsed.header = digest(names)
            headers[parsed.header] = names
            parts = self._store(table, header, index, parsed, replace(own, index=parsed.index))
        return parts, replace(options, decimal=table.origin.decimal, date_order=parsed.date_order)

    def _store(
        self, table: TableFile, header: Header, index: list[int], parsed: Parsed, options: Options
    ) -> list[Part]:
        name = " ".join(parsed.index)
        clock = TimeParser((cells_of(block, index, name) for block in _lazily(table)), options)
        profile, parts, direction = ColumnProfile(header, options, set()), list[Part](), 0
        for block in table.blocks():
            times = clock.read(cells := without_gaps(cells_of(block, index, name)))
            cells.refuse(times == NOT_A_TIME, "leaves a sample with no time. Fill it in.")
            if options.timezone and not parts:
                times = begun_in_second_pass(times, options.timezone)
            direction = direction or (-1 if np.sign(np.diff(times)).sum() < 0 else 1)
            rows = _rows(block, times, profile).taking(slice(None, None, direction))
            parsed.is_record &= 2 * len(np.unique(times)) >= len(times)
            parts.append(self._part(rows, is_utc=clock.is_utc))
        parts = parts[::direction]
        parsed.is_record &= all(b.start + HOUR >= a.last for a, b in itertools.pairwise(parts))
        parsed.is_utc, parsed.date_order = clock.is_utc, options.date_order or clock.found_order
        parsed.refusals = _refusals(profile)
        parsed.labels = digest(sorted(header.keys[n] for n in profile.roles().labels))
        return parts

    def _part(self, rows: Rows, *, is_utc: bool) -> Part:
        name, start = name_for("rows", rows), int(rows.times.min())
        self.cache.put(name, dump(rows))
        if not is_utc and may_come_twice(start):
            start = hour_start(start)
        return Part(name, start, int(rows.times.max()), len(rows.times))


def _holds_times(first: Block, index: list[int], options: Options) -> bool:
    if options.date_format:
        return options.date_format != "none"
    return bool(looks_like_date(first.text(index)[:1]).all())


def _lazily(table: TableFile) -> Iterator[Block]:
    """A further pass, which begins only if it is needed."""
    yield from table.blocks()


def _count_lines(file: Location, encoding: str | None) -> tuple[int | None, bool]:
    """How many lines have a line end, and whether that is all. A blank file has none.

    The count is None for a file that is no plain text in that encoding.
    """
    if not os.path.getsize(file.url):
        return 0, True
    if not is_plain_text(file):
        return None, True
    count, rest, is_blank = 0, "", True
    try:
        with open(file.url, encoding=encoding or "utf-8-sig", errors="replace") as stream:
            while text := stream.read(BLOCK_BYTES):
                count, is_blank = count + text.count("\n"), is_blank and text.isspace()
                rest = text.rpartition("\n")[2]
    except (UnicodeError, OSError):  # the reader names the cause
        return None, True
    return (0, True) if is_blank else (count, not rest.strip(" \t\0\x1a"))


def _rows(block: Block, times: np.ndarray, profile: ColumnProfile) -> Rows:
    """Every column as numbers, and as text too where that is what it mostly holds."""
    values, keys, counts = profile.add(block), profile.header.keys, profile.counts
    columns = [n for n in range(len(keys)) if n not in profile.index]
    is_text = counts[Kind.STATUS :].sum(0) > counts[Kind.NUMBER]
    text = sorted({*profile.roles().labels, *np.flatnonzero(is_text).tolist()})
    words: dict[float, str] = {}
    codes = [coded(block.columns[n], words) for n in text]
    all_keys = [keys[n] for n in columns] + [text_key(keys[n]) for n in text]
    return Rows(times, all_keys, np.vstack([values[columns], *codes]).T, words)


def _refusals(profile: ColumnProfile) -> dict[str, str]:
    """Why columns cannot be features. That matters only to a job that uses them."""

    def refusal(columns: list[int]) -> str | None:
        try:
            profile.check(Roles(columns, [], [], profile.index, [], {}))
        except InputError as error:
            return str(error)
        return None

    def halving(columns: list[int]) -> dict[str, str]:
        if not columns or (reason := refusal(columns)) is None:
            return {}
        if len(columns) == 1:
            return {profile.header.keys[columns[0]]: reason}
        return halving(columns[::2]) | halving(columns[1::2])

    return halving([n for n in range(len(profile.header.keys)) if n not in profile.index])

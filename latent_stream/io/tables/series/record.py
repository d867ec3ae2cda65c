"""The samples of all the files in the order of their times, in chunks that are merged when read.

A chunk begins wherever a part of a file does. A file that continues the record therefore changes
the last chunk alone.
"""

from __future__ import annotations

import bisect
import hashlib
import zlib
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from latent_stream.errors import InputChangedError
from latent_stream.io.tables.series.index import Chunk, Index
from latent_stream.io.tables.series.members import Member
from latent_stream.io.tables.series.merging import Correction, Merger
from latent_stream.io.tables.series.parsing import Parser
from latent_stream.io.tables.series.rows import Rows, stacked
from latent_stream.storage.state import digest, restore
from latent_stream.terminal import get_logger

log = get_logger(__name__)

_END = np.iinfo(np.int64).max
_MOST_WARNINGS = 5  # a first run over years of files need not list every correction


class Record:
    """`keeper` is whatever must outlast the parser's cache."""

    def __init__(self, members: list[Member], index: Index, parser: Parser, keeper: object) -> None:
        self._parser, self._keeper = parser, keeper
        # A member's position is its rank: of two files, the one that was written last prevails.
        self.members = sorted(members, key=lambda m: (m.modified, m.parts[-1].last))
        self._cuts = [*sorted({part.start for m in members for part in m.parts}), _END]
        self._sources = self._find_sources()
        self.chunks = self._describe_chunks(index)
        self.edges = np.cumsum([0, *(chunk.length for chunk in self.chunks)])

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("rows", "_part")}

    @property
    def is_one_record(self) -> bool:
        """False if the files give many times quite different rows, as those of two units would.

        Two units lose half of their rows in a merge, and corrections few. A third lies between.
        """
        n_rows = sum(part.n_rows for member in self.members for part in member.parts)
        return 3 * sum(chunk.n_other_rows for chunk in self.chunks) < n_rows

    @cached_property
    def rows(self) -> Callable[[int], Rows]:
        """A chunk's samples. The last is kept, since each variable asks for it in turn."""
        return lru_cache(1)(lambda number: self._merged(number).rows)

    def times(self, number: int) -> np.ndarray:
        return np.frombuffer(zlib.decompress(self.chunks[number].times), np.int64).cumsum()

    def fingerprint(self, stop: int | None) -> str:
        """A hash of the chunks that hold the samples before `stop`."""
        count = None if stop is None else int(np.searchsorted(self.edges, stop))
        return _hash("".join(chunk.fingerprint for chunk in self.chunks[:count]))

    def _find_sources(self) -> list[dict[int, list[str]]]:
        """For each chunk, the names of the parts that reach into it, by the rank of their file."""
        sources: list[dict[int, list[str]]] = [{} for _ in self._cuts[1:]]
        spans = [(m.parts[0].start, m.parts[-1].last) for m in self.members]
        for rank in sorted(range(len(spans)), key=spans.__getitem__):
            for part in self.members[rank].parts:
                first = bisect.bisect_left(self._cuts, part.start)
                for number in range(first, bisect.bisect_right(self._cuts, part.last, first)):
                    sources[number].setdefault(rank, []).append(part.name)
        return sources

    def _describe_chunks(self, index: Index) -> list[Chunk]:
        """Only the chunks that the index does not know yet are merged."""
        chunks, corrections = {}, list[Correction]()
        for number, sources in enumerate(self._sources):
            by_rank = [sources[rank] for rank in sorted(sources)]
            key = _hash(f"{self._cuts[number : number + 2]}{list(sources.values())}{by_rank}")
            if (chunk := index.chunks.get(key)) is None:
                merger = self._merged(number)
                chunk, corrections = _described(merger), corrections + merger.corrections
            chunks[key] = chunk
        index.is_changed |= chunks.keys() != index.chunks.keys()
        index.chunks = chunks
        self._tell_of(corrections, index)
        return list(chunks.values())

    def _merged(self, number: int) -> Merger:
        start, stop = self._cuts[number : number + 2]
        merger = Merger(is_utc=self.members[0].parsed.is_utc)
        for rank, names in self._sources[number].items():
            parts = (self._part(rank, name) for name in names)
            pieces = [rows.taking((start <= rows.times) & (rows.times < stop)) for rows in parts]
            merger.add(stacked(pieces), rank)
        return merger

    @cached_property
    def _part(self) -> Callable[[int, str], Rows]:
        """Two are kept, since a file that overlaps the next lies in two chunks."""
        return lru_cache(2)(self._load)

    def _load(self, rank: int, name: str) -> Rows:
        """A part that the cache has lost is parsed again."""
        member, cache = self.members[rank], self._parser.cache
        if (content := cache.get(name)) is None:
            self._parser.parse(member.path, None, member.parsed.date_order, {})
            if (content := cache.get(name)) is None:
                raise InputChangedError(f"{member.path} changed while it was being read.")
        return restore(content)

    def _tell_of(self, corrections: list[Correction], index: Index) -> None:
        """Warn of those that a newly parsed file has brought."""
        lines = []
        for found in corrections:
            kept, dropped = (self.members[rank] for rank, _ in (found.kept, found.dropped))
            if {kept.path, dropped.path} & index.newly_parsed:
                name = index.headers[kept.parsed.header].get(found.key, found.key)
                time = np.datetime_as_string(np.datetime64(found.time, "ns"), "auto")
                lines.append(
                    f"{kept.path} was written last, so it replaces {found.count} value(s) of "
                    f"{dropped.path}: {name!r} at {time} is {found.kept[1]:.15g}, not "
                    f"{found.dropped[1]:.15g}."
                )
        for line in lines[-_MOST_WARNINGS:]:
            log.warning("%s", line)
        if len(lines) > _MOST_WARNINGS:
            log.warning("Values differ in %d earlier overlaps too.", len(lines) - _MOST_WARNINGS)


def _described(merger: Merger) -> Chunk:
    rows = merger.rows
    # Neither the order of the columns nor an empty one changes what is read.
    filled = sorted(np.array(rows.keys, object)[~np.isnan(rows.values).all(0)])
    return Chunk(
        len(rows.times),
        digest(rows.times, filled, rows.numbers(filled)),
        zlib.compress(np.diff(rows.times, prepend=0).tobytes()),
        sum(found.n_other_rows for found in merger.corrections),
    )


def _hash(text: str) -> str:
    """Quicker than `digest`, for what is hashed once for each file."""
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()

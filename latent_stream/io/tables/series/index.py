"""What is remembered of a series between runs: its parsed files, and its merged chunks."""

from __future__ import annotations

import os
import time
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import ConfigDict, TypeAdapter, ValidationError

from latent_stream.errors import InputError
from latent_stream.io.tables.cache import name_for
from latent_stream.io.tables.series.parsing import Headers, Parsed, Parser
from latent_stream.storage.listing import local_info

_SAVE_SECONDS = 30  # the most parsing that a kill can undo


@dataclass(frozen=True)
class Chunk:
    """What a job must know of some merged samples before it reads them."""

    length: int
    fingerprint: str
    """A hash of their times and values."""
    times: bytes
    """Their differences, compressed. A day of evenly spaced times takes some dozen bytes."""
    n_other_rows: int
    """The rows that were dropped although most of their numbers were not those that were kept."""


@dataclass
class _Contents:
    __pydantic_config__ = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    files: dict[str, Parsed] = field(default_factory=dict)
    headers: Headers = field(default_factory=dict)
    chunks: dict[str, Chunk] = field(default_factory=dict)


_JSON = TypeAdapter(_Contents)


class Index:
    """`files` go by their paths, and `chunks` by a hash of what they are merged from."""

    def __init__(self, given: str, parser: Parser) -> None:
        self._parser, self._cache = parser, parser.cache
        self._name = name_for("index", given, parser.options, parser.dim, parser.by_time)
        contents = _Contents()
        if content := self._cache.get(self._name):
            with suppress(ValidationError):
                contents = _JSON.validate_json(zlib.decompress(content))
        self.files, self.headers, self.chunks = contents.files, contents.headers, contents.chunks
        self.modified: dict[str, float] = {}
        """When each file that exists was last written."""
        self.newly_parsed: set[str] = set()
        self.is_changed, self._saved_at = False, time.monotonic()
        self._date_orders = Counter(p.date_order for p in self.files.values() if not p.problem)

    def update(self, paths: list[str]) -> None:
        """Parse those of the files that are new or changed. Any other costs one `stat`."""
        for path in paths:
            try:
                info = local_info(os.stat(path))
            except FileNotFoundError:  # it has just been archived
                continue
            self.modified[path] = info.modified
            if path not in self.files or self.files[path].version != info.fingerprint:
                self._parse(path, info.fingerprint)
        # Dates such as 03/04/2025 can be read once any file has shown whether the day comes first.
        for path in paths:
            parsed = self.files.get(path)
            if parsed and parsed.problem and self._date_order() not in (None, parsed.date_order):
                self._parse(path, parsed.version)

    def forget(self, paths: set[str]) -> None:
        for path in paths:
            del self.files[path]
            self.is_changed = True

    def save(self) -> None:
        """Write the index if it has changed. The parts that it names are in the cache by then."""
        self._cache.used.update(p.name for f in self.files.values() for p in f.parts + f.unended)
        if self.is_changed:
            in_use = {parsed.header for parsed in self.files.values()}
            headers = {key: names for key, names in self.headers.items() if key in in_use}
            content = _JSON.dump_json(_Contents(self.files, headers, self.chunks))
            self._cache.put(self._name, zlib.compress(content, 1))
        self.is_changed, self._saved_at = False, time.monotonic()

    def _date_order(self) -> str | None:
        shown = (order for order, _ in self._date_orders.most_common() if order)
        return self._parser.options.date_order or next(shown, None)

    def _parse(self, path: str, version: str | None) -> None:
        order = self._date_order()
        try:
            parsed = self._parser.parse(path, version, order, self.headers)
            self._date_orders[parsed.date_order] += 1
        except InputError as error:
            parsed = Parsed(version, date_order=order, problem=str(error))
        self.files[path], self.is_changed = parsed, True
        self.newly_parsed.add(path)
        if time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()

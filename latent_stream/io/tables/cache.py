"""Tables that stay imported between runs, so that a run parses only the new files."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from latent_stream.storage.faults import writing
from latent_stream.storage.location import Location
from latent_stream.storage.state import digest
from latent_stream.version import VERSION

_CHECKSUM_BYTES = 4
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError)
"""What `zipfile` raises for an archive that is absent, cut short or altered."""


@dataclass(frozen=True)
class Cache:
    """A folder of files with checksums. One that is absent or damaged is simply made again."""

    folder: Location
    used: set[str] = field(default_factory=set)
    """The names that are still needed."""

    def get(self, name: str) -> bytes | None:
        self.used.add(name)
        try:
            stored = (self.folder / name).read_bytes()
        except FileNotFoundError:
            return None
        content = stored[_CHECKSUM_BYTES:]
        return content if stored[:_CHECKSUM_BYTES] == _checksum(name, content) else None

    def put(self, name: str, content: bytes) -> None:
        self.used.add(name)
        with writing(self.folder):
            (self.folder / name).write_bytes(_checksum(name, content) + content)

    def get_tree(self, name: str, target: str) -> bool:
        """Unpack what `put_tree` stored into a local folder, and say whether that succeeded."""
        self.used.add(name)
        file = self.folder / name
        try:
            with file.fs.open(file.path, "rb") as stream, zipfile.ZipFile(stream) as archive:
                archive.extractall(target)
                return archive.comment == digest(name, archive.namelist()).encode()
        except _DAMAGE:
            return False

    def put_tree(self, name: str, source: str) -> None:
        self.used.add(name)
        file, keys = self.folder / name, [key for key, _ in Location(source).files()]
        with writing(self.folder):
            if file.is_local:
                os.makedirs(self.folder.url, exist_ok=True)
            with file.fs.open(file.path, "wb") as stream, zipfile.ZipFile(stream, "w") as archive:
                for key in keys:
                    archive.write(os.path.join(source, key), key)
                archive.comment = digest(name, keys).encode()


def _checksum(name: str, content: bytes) -> bytes:
    return zlib.crc32(content, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES)


def name_for(kind: str, *causes: object) -> str:
    """The name of a file in the cache. It changes with all that the content depends on."""
    return f"{kind}-{digest(VERSION, *causes)}"


_CURRENT: ContextVar[Cache | None] = ContextVar("kept_imports", default=None)


def kept_imports() -> Cache | None:
    """The cache of the enclosing `keeping_imports`, if there is one."""
    return _CURRENT.get()


@contextmanager
def keeping_imports(folder: Location) -> Iterator[None]:
    """Within the block, keep what is read from tables in `folder`, and use what is there.

    A block that ends without an error deletes whatever it had no use for.
    """
    cache = Cache(folder)
    token = _CURRENT.set(cache)
    try:
        yield
    finally:
        _CURRENT.reset(token)
    with writing(folder):
        folder.remove_keys(folder.names() - cache.used)

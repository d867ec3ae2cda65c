"""A path or URL, and the ways to reach what is there."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem
    from zarr.abc.store import Store


@dataclass(frozen=True)
class Location:
    """An absolute local path or an fsspec URL. Printing it never shows a credential."""

    url: str

    @classmethod
    def parse(cls, given: str | os.PathLike[str]) -> Location:
        text = os.fspath(given).removeprefix("file://")
        if "://" in text:
            return cls(text.rstrip("/"))
        return cls(os.path.abspath(os.path.expanduser(text)))

    def __str__(self) -> str:
        if self.is_local:
            return self.url
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def __truediv__(self, name: str) -> Location:
        return Location(f"{self.url}/{name}")

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def fs(self) -> AbstractFileSystem:
        import fsspec

        return fsspec.core.url_to_fs(self.url, use_listings_cache=False)[0]

    @property
    def path(self) -> str:
        """The path as `fs` spells it."""
        return self.fs._strip_protocol(self.url)

    def exists(self) -> bool:
        return self.fs.exists(self.path)

    def read_bytes(self) -> bytes:
        return self.fs.cat_file(self.path)

    def write_bytes(self, content: bytes | memoryview) -> None:
        """Write one file so that a reader sees all of it or none."""
        if not self.is_local:
            self.fs.pipe_file(self.path, bytes(content))
            return
        os.makedirs(os.path.dirname(self.url), exist_ok=True)
        with open(partial := f"{self.url}.partial", "wb") as file:
            file.write(content)
        os.replace(partial, self.url)

    def remove(self) -> None:
        """Delete the file or tree, if there is one."""
        if self.exists():
            self.fs.rm(self.path, recursive=True)

    def zarr_store(self, *, read_only: bool = True) -> Store:
        from zarr.storage import FsspecStore, LocalStore

        if self.is_local:
            return LocalStore(self.url, read_only=read_only)
        return FsspecStore.from_url(self.url, read_only=read_only)

    def listing(self) -> Iterator[tuple[str, str | None]]:
        """Each file at or below here, as (relative key, stamp). A lone file has the key "".

        The stamp changes whenever the content may have; it is None where the store cannot tell.
        """
        for name, info in self.fs.find(self.path, detail=True).items():
            key = name.removeprefix(self.path).lstrip("/")
            if self.is_local:
                s = os.stat(name)
                yield key, f"{s.st_size}:{s.st_mtime_ns}:{s.st_ctime_ns}:{s.st_ino}"
            else:
                yield key, info.get("ETag")

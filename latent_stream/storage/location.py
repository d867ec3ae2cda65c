"""A local path or a URL, with the same file operations for both."""

from __future__ import annotations

import os
import re
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import parse_qsl

from latent_stream.errors import InputError, missing_extra
from latent_stream.storage.listing import FileInfo, local_info, remote_info, walk
from latent_stream.storage.redaction import redact

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem
    from zarr.abc.store import Store

T = TypeVar("T")
PARTIAL_SUFFIX = ".partial"
"""The ending of a local file that is still being written."""
_UNCACHED_BYTES = 2**23
"""Large files reuse the same few pages of the page cache. On a virtual machine, where fresh pages
are slow to get, that wrote 2 GB in 1.1 to 1.6 s instead of 6 to 7 s. Smaller files, such as chunks
of scores, stay in the cache, since they are read again for their checksums."""
_CONCURRENT_CALLS = 16
"""A rule of thumb: more calls at once hide more latency, but each takes a thread."""
# Splits a URL at the end of its path. The tail is a query, or the `::` and URL of the archive that
# holds the path, as in `zip://data.zarr::s3://bucket/all.zip`.
_URL = re.compile(r"(?P<head>.*?://.*?)/*(?P<tail>(?:\?[^/]*=|::).*)?", re.DOTALL)
_CACHED = re.compile(r"(^|::)(simple|file|block)cache::")


def for_each(action: Callable[[str], T], keys: Iterable[str]) -> list[T]:
    """Call `action` on each key, in threads. No call is running when this returns or raises."""
    pool = ThreadPoolExecutor(_CONCURRENT_CALLS)
    try:
        return list(pool.map(action, keys))
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True, repr=False)
class Location:
    """An absolute local path or an fsspec URL. Printing it never shows a credential."""

    url: str

    @classmethod
    def parse(cls, given: str | os.PathLike[str]) -> Location:
        text = os.fspath(given).removeprefix("file://").removeprefix("local://")
        if "://" in text:
            return cls("".join(_split(text)))
        return cls(os.path.abspath(os.path.expanduser(text)))

    def __str__(self) -> str:
        return redact(self.url)

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __truediv__(self, name: str) -> Location:
        head, tail = _split(self.url)
        return Location(f"{head}/{name}{tail}")

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def is_s3(self) -> bool:
        return re.search(r"(^|::)s3a?://", self.url) is not None

    @property
    def can_list(self) -> bool:
        """Whether the files below here can be listed. A web server need not allow that."""
        return not self.url.startswith(("http://", "https://"))

    @property
    def name(self) -> str:
        return _split(self.url)[0].rpartition("/")[2]

    def sibling(self, name: str) -> Location:
        head, tail = _split(self.url)
        return Location(f"{head.rpartition('/')[0]}/{name}{tail}")

    def resolve(self) -> Location:
        """The same place with no symbolic link on the way."""
        return Location(os.path.realpath(self.url)) if self.is_local else self

    @property
    def fs(self) -> AbstractFileSystem:
        return self._open()[0]

    @property
    def path(self) -> str:
        """The path as `fs` spells it."""
        return self.url if self.is_local else self._open()[1]

    def _open(self) -> tuple[AbstractFileSystem, str]:
        import fsspec

        if re.search(r"s3a?://[^/]*:(?!aws)\S*@", self.url):
            raise InputError(
                f"The URL of {self} holds credentials. Take them out, and set "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the environment."
            )
        try:
            return fsspec.core.url_to_fs(self.url, use_listings_cache=False)
        except (ImportError, ValueError) as error:
            if self.is_s3 and isinstance(error, ImportError):
                raise missing_extra(f"Reaching {self}", "s3") from None
            raise InputError(
                f"Cannot reach {self}: {redact(str(error))}. "
                "Check the URL, and that the fsspec package for its protocol is installed."
            ) from None

    def exists(self) -> bool:
        return os.path.exists(self.url) if self.is_local else self.fs.exists(self.path)

    def is_file(self) -> bool:
        try:
            if self.is_local:
                return not stat.S_ISDIR(os.stat(self.url).st_mode)
            return self.fs.info(self.path)["type"] == "file"
        except (FileNotFoundError, NotADirectoryError):
            return False

    def names(self) -> set[str]:
        """The files and folders directly inside, if this is a folder."""
        try:
            if self.is_local:
                return set(os.listdir(self.url))
            fs, path = self._open()
            return {_relative(name, path).rstrip("/") for name in fs.ls(path, detail=False)} - {""}
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def read_bytes(self, limit: int | None = None) -> bytes:
        """The file's content. A local file is read no further than `limit` bytes."""
        if not self.is_local:
            return self.fs.cat_file(self.path)
        with open(self.url, "rb") as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size) if limit else -1)

    def write_bytes(self, content: bytes | memoryview, *, early: bool = False) -> None:
        """Write one file so that a reader sees all of it or none.

        With `early`, the system starts writing it to the disk at once, which shortens the flush
        before a result is published. A large file is waited for, and then leaves the page cache.
        """
        if not self.is_local:
            fs, path = self._open()
            _make_parent(fs, path)
            fs.pipe_file(path, bytes(content))
            return
        os.makedirs(os.path.dirname(self.url), exist_ok=True)
        partial = Path(f"{self.url}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
        try:
            with partial.open("wb") as file:
                file.write(content)
                if early and hasattr(os, "posix_fadvise"):
                    if len(content) >= _UNCACHED_BYTES:
                        os.fdatasync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            os.replace(partial, self.url)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise

    def copy_keys(self, keys: Iterable[str], target: Location) -> None:
        """Copy these files to `target`, by hard links or by copies made on the server."""
        if self.is_local:
            for key in keys:
                _link_or_copy(f"{self.url}/{key}", f"{target.url}/{key}")
            return
        (fs, source), destination = self._open(), target.path

        def copy(key: str) -> None:
            _make_parent(fs, f"{destination}/{key}")
            fs.cp_file(f"{source}/{key}", f"{destination}/{key}")

        for_each(copy, keys)

    def remove_keys(self, keys: Iterable[str]) -> None:
        """Delete these files, where they exist. The key "" is this file itself."""
        # `fs.rm` would need fewer calls, but it treats names as patterns and hides failures on S3.
        fs, path = self._open()

        def remove(key: str) -> None:
            with suppress(FileNotFoundError):
                fs.rm_file(f"{path}/{key}" if key else path)

        for_each(remove, keys)

    def remove(self) -> None:
        """Delete the file or tree, if there is one. Symbolic links are not followed."""
        if not self.is_local:
            self.remove_keys([key for key, _ in self.listing()])
            fs, path = self._open()
            if _has_folders(fs) and fs.isdir(path):
                for folder in sorted({path, *fs.find(path, withdirs=True)}, reverse=True):
                    with suppress(FileNotFoundError):
                        fs.rmdir(folder)
        elif os.path.isdir(self.url) and not os.path.islink(self.url):
            shutil.rmtree(self.url)
        elif os.path.lexists(self.url):
            os.unlink(self.url)

    def zarr_store(self, *, read_only: bool = True) -> Store:
        from zarr.storage import FsspecStore, LocalStore

        if self.is_local:
            return LocalStore(self.url, read_only=read_only)
        self._open()  # raises a clear error if the protocol's package is missing
        # Listings are not cached, because a store may grow while it is open.
        options: dict[str, object] = {"use_listings_cache": False}
        if _CACHED.search(self.url):
            return self._cached_store(read_only)
        url, tail = _split(self.url)
        if url.startswith(("http://", "https://")) and tail.startswith("?"):
            # Zarr would put each key after the query, in place of the path.
            options["params"] = parse_qsl(tail[1:], keep_blank_values=True)
        else:
            url = self.url
        return FsspecStore.from_url(url, storage_options=options, read_only=read_only)

    def _cached_store(self, read_only: bool) -> Store:
        """fsspec's caches only work synchronously. A new one holds nothing from an earlier run."""
        from fsspec.core import url_to_fs
        from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
        from zarr.storage import FsspecStore

        fs, path = url_to_fs(self.url, use_listings_cache=False, skip_instance_cache=True)
        return FsspecStore(AsyncFileSystemWrapper(fs, asynchronous=True), read_only, path)

    def files(self) -> Iterator[tuple[str, FileInfo]]:
        """Each file at or below here by its relative key, in any order. A lone file's key is ""."""
        if not self.is_local:
            fs, path = self._open()
            for name, info in fs.find(path, detail=True).items():
                if info["type"] != "directory" and not name.endswith("/"):
                    yield _relative(name, path), remote_info(info)
        elif os.path.isfile(self.url):
            yield "", local_info(os.stat(self.url))
        else:
            yield from walk(self.url)

    def listing(self) -> Iterator[tuple[str, str | None]]:
        """The key and the fingerprint of each of `files`."""
        return ((key, info.fingerprint) for key, info in self.files())


def _split(url: str) -> tuple[str, str]:
    """The text up to the end of the path, and what follows it."""
    match = _URL.fullmatch(url)
    return (match["head"], match["tail"] or "") if match else (url, "")


def _relative(name: str, folder: str) -> str:
    return name.lstrip("/").removeprefix(folder.lstrip("/")).lstrip("/")


def _has_folders(fs: AbstractFileSystem) -> bool:
    """Whether folders are real. In fsspec's asynchronous (object) stores they are prefixes."""
    return not fs.async_impl


def _make_parent(fs: AbstractFileSystem, path: str) -> None:
    if _has_folders(fs):
        fs.makedirs(path.rpartition("/")[0], exist_ok=True)


def _link_or_copy(source: str, target: str) -> None:
    if os.path.islink(source):
        source = os.path.realpath(source)
    with suppress(OSError):  # a log keeps thousands of files, and for most this one call will do
        return os.link(source, target)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # the file system may lack hard links; any other cause fails the copy too
        shutil.copyfile(source, target)

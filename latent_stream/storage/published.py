"""Check that a store still holds exactly the result that was there when it was opened."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

from latent_stream.errors import DamagedError, InputChangedError, InputError
from latent_stream.storage.faults import opening
from latent_stream.storage.header import FORMAT_VERSION, ROOT, read_header, read_json
from latent_stream.storage.location import FileInfo, Location
from latent_stream.storage.manifest import MANIFEST, RECORDS_GROUP, Manifest, is_metadata
from latent_stream.storage.work_folder import WorkFolder

_REMEDIES = {
    "model": "Restore it from a copy, or run its fit again.",
    "scores": "Restore it from a copy, or move it aside so that apply starts a new log.",
}


@dataclass(frozen=True)
class Published:
    """The header and the manifest of a result, as they were when it was opened."""

    location: Location
    header: dict[str, Any]
    manifest: Manifest | None
    """None for a result from before there were manifests, or a copy that xarray wrote."""

    @classmethod
    def find(cls, location: Location) -> Published | None:
        """The result at `location`, or None if there is none. A damaged one is refused."""
        with opening(location):
            header, manifest = read_header(location), Manifest.read(location)
        if header is None:
            if manifest is not None and not read_json(location / ROOT):
                raise _damaged(location, manifest.header, f"{ROOT} is missing or altered")
            return None
        found = cls(location, header, manifest)
        if manifest is None and (location / RECORDS_GROUP / ROOT).exists():
            found.refuse(f"{MANIFEST} is missing or altered")
        if manifest is not None and manifest.header["run_id"] != header.get("run_id"):
            found.refuse(f"{MANIFEST} is that of another run")
        return found

    @classmethod
    def at(cls, location: Location, *kinds: str) -> Published:
        """Like `find`, but it is an error if there is no result, or one that is not of `kinds`."""
        try:
            if (found := cls.find(location)) is None:
                raise InputError(f"There is no latent-stream result at {location}. Check the path.")
        except InputError:
            with opening(location):
                _check_no_swap(location)
            raise
        return found.of_kind(*kinds)

    def of_kind(self, *kinds: str) -> Published:
        """This result, unless it is too new to read, or `kinds` are given and it is of another."""
        location, version, kind = self.location, self.header["format_version"], self.header["kind"]
        if version > FORMAT_VERSION:
            raise InputError(
                f"{location} has format version {version}, and this release reads up "
                f"to {FORMAT_VERSION}. Upgrade latent-stream."
            )
        if kinds and kind not in kinds:
            raise InputError(
                f"{location} holds {kind} output, and this needs {' or '.join(kinds)}."
            )
        return self

    def check_not_replaced(self) -> None:
        if (read_header(self.location) or {}).get("run_id") != self.header.get("run_id"):
            raise InputChangedError(
                f"{self.location} was replaced after it was opened, so it must be opened again."
            )

    def refuse(self, fault: str) -> NoReturn:
        """Raise the error for a file that differs: the result was replaced, or else damaged."""
        if not self.location.is_file():
            self.check_not_replaced()
        raise _damaged(self.location, self.header, fault)

    def check_files(self, *, only_presence: bool = False) -> None:
        """Compare the store's listing with the manifest, and check any file newer than that."""
        if self.manifest is None or not self.location.can_list:
            return
        found = dict(self.location.files())
        for key in (MANIFEST, *self.manifest.files):
            if key not in found:
                self.refuse(f"{key} is missing")
            if not (only_presence or key == MANIFEST or self._is_intact(key, found)):
                self.refuse(f"{key} is altered")

    def _is_intact(self, key: str, found: dict[str, FileInfo]) -> bool:
        assert self.manifest is not None
        record, file = self.manifest.files[key], self.location / key
        same_size = found[key].size == record.size
        if same_size and found[key].modified <= found[MANIFEST].modified:
            return True
        if is_metadata(key):
            return bool(read_json(file))
        try:
            return same_size and (record.checksum is None or record.matches(file.read_bytes()))
        except FileNotFoundError:
            return False

    def check_content(self, key: str, content: bytes | None) -> None:
        """Raise an error unless what was just read as `key` is what the run published."""
        if key == ROOT and content and f'"run_id": "{self.header["run_id"]}"'.encode() in content:
            return  # this root metadata itself shows that the result was not replaced
        record = self.manifest.files.get(key) if self.manifest and not is_metadata(key) else None
        if record is not None and (content is None or not record.matches(content)):
            self.refuse(f"{key} is {'missing' if content is None else 'altered'}")
        if record is None or record.checksum is None:
            self.check_not_replaced()

    def read_bytes(self, key: str) -> bytes:
        try:
            content = (self.location / key).read_bytes()
        except FileNotFoundError:
            self.refuse(f"{key} is missing")
        self.check_content(key, content)
        return content


def _check_no_swap(location: Location) -> None:
    """Raise InputChangedError if the result is absent only because it is being replaced."""
    work = WorkFolder.beside(location)
    if location.can_list and (
        work.previous.names() if location.is_local else work.journal.exists()
    ):
        raise InputChangedError(
            f"{location} is being replaced. Try again, or if the run that writes it was stopped, "
            "repeat that run."
        ) from None


def _damaged(location: Location, header: dict[str, Any], fault: str) -> DamagedError:
    remedy = _REMEDIES.get(header["kind"], "Write it again.")
    error = DamagedError(f"The result {location} is damaged: {fault}. {remedy}")
    error.fault = fault
    return error

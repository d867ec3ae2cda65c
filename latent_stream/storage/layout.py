"""The hidden folder beside an output, in which a run builds its result."""

from __future__ import annotations

from dataclasses import dataclass

from latent_stream.storage.location import Location

_LITTER = {".DS_Store", ".directory", "Thumbs.db", "desktop.ini"}


def without_litter(names: set[str]) -> set[str]:
    """Leave out what file managers and NFS drop into folders unasked."""
    return {name for name in names - _LITTER if not name.startswith(("._", ".nfs"))}


@dataclass(frozen=True)
class WorkFolder:
    """`staging`, `scratch` and `previous` hold a folder per run, so that a run that was taken
    for dead, or its workers, cannot write into its successor's result."""

    output: Location
    root: Location
    lock: Location
    journal: Location
    staging: Location
    scratch: Location
    previous: Location
    checkpoints: Location

    @classmethod
    def beside(cls, output: Location) -> WorkFolder:
        output = output.resolve()
        root = output.sibling(f".{output.name}.latent-stream")
        return cls(output, root, *(root / name for name in _PARTS))

    def foreign_names(self) -> set[str]:
        return without_litter(self.root.names()) - set(_PARTS)


_PARTS = ("lock", "journal", "staging", "scratch", "previous", "checkpoints")

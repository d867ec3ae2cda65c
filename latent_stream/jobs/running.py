"""How a job's stages are run, and what a finished job reports."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from latent_stream.errors import InputChangedError
from latent_stream.io.formats import expand_glob
from latent_stream.io.source import Source
from latent_stream.io.tables.formats import split_sheet
from latent_stream.matrix.data_matrix import DataMatrix
from latent_stream.model.export import check_room
from latent_stream.model.stacker import Stacker
from latent_stream.storage.guard import check_place
from latent_stream.storage.location import Location
from latent_stream.storage.result_files import file_format
from latent_stream.storage.state import digest
from latent_stream.storage.work_folder import WorkFolder
from latent_stream.version import VERSION

T = TypeVar("T")


class Runner:
    """Calls the stages one after another. A flow overrides this to make each a task."""

    def stage(self, name: str, action: Callable[[], T]) -> T:
        """Run one stage. A subclass may call `action` again after a transient error."""
        return action()

    def progress(self, name: str, fraction: float) -> None:
        """Report on a pass. The thread that runs the stage calls this every few seconds."""


@dataclass(frozen=True)
class Outcome:
    output: Location
    header: dict[str, Any]
    changed: bool = True
    """False where the output was up to date already."""
    n_alarms: int = 0
    """The alarms among the samples that are new, or whose values have changed."""
    first_new: int = 0
    """The position of the first such sample on the output's leading sample dimension."""
    n_data_alarms: int = 0
    """The samples that got a data alarm in this run."""


def check_not_rewritten(matrix: DataMatrix) -> None:
    if matrix.was_rewritten():
        raise InputChangedError("Samples of the input were rewritten while they were being read.")


def input_locations(*stores: str | Sequence[str] | None) -> list[Location]:
    """The places that a job reads, with lists and globs expanded."""
    entries = [[store] if isinstance(store, str | os.PathLike) else store or [] for store in stores]
    locations = [Location.parse(split_sheet(str(entry))[0]) for own in entries for entry in own]
    matches = [path for place in locations if place.is_local for path in expand_glob(place.url)]
    return list(dict.fromkeys([*locations, *map(Location, matches)]))


def training_locations(header: dict[str, Any]) -> list[Location]:
    """The local data that a model was fitted to. A file made from the model must not replace it."""
    config = header.get("config", {})
    places = input_locations(*(config.get(side, {}).get("store") for side in "xy"))
    return [place for place in places if place.is_local and place.is_file()]


def check_file_output(output: Location, stacker: Stacker, model_header: dict[str, Any]) -> None:
    """Before the passes: refuse a file that cannot hold the result, or that trained the model."""
    if file_format(output):
        check_place(WorkFolder.beside(output), training_locations(model_header))
        check_room(output, stacker)


def input_fingerprint(
    settings: Any, sources: Iterable[tuple[Source, Iterable[str] | None]]
) -> str | None:
    """A hash that changes with the settings, the package's version and the variables used.

    Each source comes with the names of those variables, or None for all of them. The hash is None
    if a store cannot show whether it has changed.
    """
    fingerprints = [
        source.fingerprint(None if used is None else set(used)) for source, used in sources
    ]
    return None if None in fingerprints else digest(VERSION, settings, fingerprints)


def scratch_room(place: Location) -> float:
    """The bytes that a scratch copy beside `place` may take.

    On a disk this is 80% of the free space, a rule of thumb that leaves room for the result.
    """
    if not place.is_local:
        return math.inf
    folder = place.url
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    return 0.8 * shutil.disk_usage(folder).free

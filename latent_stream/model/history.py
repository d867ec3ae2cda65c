"""Publishing a model so that those before it are kept, and finding them again."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import xarray as xr
from pydantic import ValidationError

from latent_stream.engine.disclosure import RowCounts
from latent_stream.errors import DamagedError, InputError
from latent_stream.model.changes import changed_settings
from latent_stream.model.closeness import is_too_close
from latent_stream.model.fitted import Model
from latent_stream.model.kept import (
    RUN_ID,
    Entry,
    copy_model,
    folder_beside,
    model_part,
    read_entries,
    write_entries,
)
from latent_stream.model.opening import open_model, open_result
from latent_stream.model.writing import now, publish_dataset, stage_dataset
from latent_stream.storage.faults import opening
from latent_stream.storage.header import HISTORY_GROUP, ROOT, read_json
from latent_stream.storage.location import Location
from latent_stream.storage.manifest import PROGRESS_GROUP
from latent_stream.storage.publish import Workspace, claim
from latent_stream.storage.published import Published
from latent_stream.storage.result_files import file_format
from latent_stream.terminal import get_logger

log = get_logger(__name__)

SHORT_ID = 8
"""The characters of an id that a table or a message shows."""


@dataclass(frozen=True)
class History:
    """The models of a store."""

    store: Location
    current: Entry | None
    """None if the header of the current model is lost."""
    earlier: list[Entry]
    """The latest first."""

    @classmethod
    def of(cls, store: Location) -> History:
        with opening(store):
            if file_format(store.resolve()) and store.is_file():
                return cls(store, Entry(**open_result(store, "model").attrs["latent_stream"]), [])
            try:
                header = Published.at(store, "model").header
            except DamagedError:
                if earlier := read_entries(store):
                    return cls(store, None, earlier)
                raise
            return cls(store, Entry(**header), read_entries(store))

    @property
    def entries(self) -> list[Entry]:
        return [self.current, *self.earlier] if self.current else self.earlier

    def open(self, entry: Entry) -> tuple[Model, xr.Dataset]:
        if entry is self.current:
            return open_model(self.store)
        with opening(self.store):
            return open_model(entry.published(self.store).location)

    def find(self, given: str) -> Entry:
        """The model whose run_id or model_id begins with `given`. Of equal models, the latest."""
        start = given.strip().lower()
        by_model = [entry for entry in self.entries if start and entry.model_id.startswith(start)]
        by_run = [entry for entry in self.entries if start and entry.run_id.startswith(start)]
        if len(by_run) + len({entry.model_id for entry in by_model}) == 1:
            return (by_run or by_model)[0]
        problem = "several models whose id begins with" if by_run or by_model else "no model"
        choices = ", ".join(
            f"{entry.run_id[:SHORT_ID]} (model_id {entry.model_id[:SHORT_ID]}, {entry.created})"
            for entry in self.entries
        )
        raise InputError(f"{self.store} keeps {problem} '{given}'. Its runs are {choices}.")


def open_model_by_id(store: Location, model_id: str) -> tuple[Model, xr.Dataset] | None:
    """The store's current or earlier model with this id, or None if it is not kept."""
    history = History.of(store)
    entry = next((entry for entry in history.entries if entry.model_id == model_id), None)
    return history.open(entry) if entry else None


def publish_model(result: xr.Dataset, workspace: Workspace, keep: int) -> None:
    """Publish a model, with up to `keep` of those that came before it in the same store."""
    if file_format(workspace.output):
        publish_dataset(result, workspace)
        return
    stage_dataset(result, workspace)
    earlier, replaced = read_entries(workspace.output), _replaced(workspace.output)
    if replaced and _is_same_model(replaced.header, result.attrs["latent_stream"]):
        replaced = None
    _publish_staged(result, workspace, replaced, earlier, keep)


def save_model(result: xr.Dataset, path: str | os.PathLike[str], keep: int) -> None:
    """Publish a model's result that is already a Dataset, as an estimator's is."""
    header = result.attrs["latent_stream"]
    header = {key: value for key, value in header.items() if key not in ("contents", "restored")}
    header["run_id"] = uuid.uuid4().hex  # A new id tells readers that the store was replaced.
    with claim(Location.parse(path), [], "model") as workspace:
        publish_model(result.assign_attrs(latent_stream=header), workspace, keep)


def publish_earlier(history: History, entry: Entry, workspace: Workspace) -> dict[str, Any]:
    """Make an earlier model the current one again, and return its header. None is dropped."""
    _, result = history.open(entry)
    source = entry.published(history.store)
    for key in source.manifest.files if source.manifest else ():
        source.read_bytes(key)  # compares the file with its checksum
    copy_model(source, workspace.staging, restored=now())
    others = [other for other in history.earlier if other != entry]
    _publish_staged(result, workspace, _replaced(workspace.output), others, len(history.entries))
    if entry.is_beside:
        _tidy(folder_beside(workspace.output), read_entries(workspace.output))
    return Published.at(workspace.output).header


def trim_history(workspace: Workspace, keep: int) -> None:
    """Drop all but `keep` earlier models from an output that is otherwise up to date.

    The list is replaced first and in one step, so an interruption leaves only unlisted files.
    """
    store = workspace.output
    if file_format(store) or len(entries := read_entries(store)) <= keep:
        return
    write_entries(store, entries[:keep])
    _tidy(store / HISTORY_GROUP, entries[:keep])
    if any(entry.is_beside for entry in entries):
        _tidy(folder_beside(store), entries[:keep])
    if not keep:
        (store / HISTORY_GROUP).remove()
    log.info("Dropped %d earlier model(s), since output.keep is %d.", len(entries) - keep, keep)


def _replaced(store: Location) -> Published | None:
    """The current model, unless there is none or more than its scores are damaged."""
    try:
        if published := Published.find(store):
            Entry(**published.header)
            return model_part(published)
    except (DamagedError, ValidationError, KeyError):
        log.warning("The model in %s is damaged, so it does not join the history.", store)
    return None


def _is_same_model(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether two headers are of equal numbers and settings. The input may have been moved."""
    return old["model_id"] == new["model_id"] and all(
        key.endswith(".store") for key in changed_settings(old, new)
    )


def _publish_staged(
    result: xr.Dataset,
    workspace: Workspace,
    replaced: Published | None,
    earlier: Sequence[Entry],
    keep: int,
) -> None:
    """Add the history to the staged `result`, and publish both in one step.

    An earlier model that stays in the store is not written again. One that must leave it is copied
    beside it first, where no list names it until the new store is in place.
    """
    store, staged = workspace.output, workspace.staging
    newest = Entry(**replaced.header) if replaced else None
    wanted = [*filter(None, [newest]), *earlier][:keep]
    summaries = _summary_counts(staged) if wanted else []
    entries, keeping = [], []
    for entry in wanted:
        source = store if entry is newest else entry.place(store)
        if entry.is_beside:
            entries.append(entry)
            continue
        placed = entry.model_copy(
            update={"is_beside": is_too_close(entry, source, result, summaries)}
        )
        target = _cleared(placed.place(store), store) if placed.is_beside else placed.place(staged)
        if replaced and entry is newest:
            copy_model(replaced, target)
        elif placed.is_beside:
            source.copy_keys([key for key, _ in source.listing()], target)
        else:
            keeping += [f"{HISTORY_GROUP}/{entry.run_id}/{key}" for key, _ in source.listing()]
        entries.append(placed)
    if entries:
        write_entries(staged, entries)
    workspace.publish(keeping)
    if any(entry.is_beside for entry in (*earlier, *entries)):
        _tidy(folder_beside(store), [entry for entry in entries if entry.is_beside])


def _summary_counts(store: Location) -> list[RowCounts]:
    """The rows behind each summary that the store holds for a later fit."""
    folder = store / PROGRESS_GROUP
    names = [name for name in folder.names() - {ROOT} if name.endswith(".json")]
    return [RowCounts(**read_json(folder / name)) for name in names]


def _cleared(place: Location, store: Location) -> Location:
    """An empty place beside the store, which is as private as the store is."""
    if place.is_local and not (folder := folder_beside(store)).exists():
        os.mkdir(folder.url)
        shutil.copymode(store.url, folder.url)
    place.remove()
    return place


def _tidy(folder: Location, listed: Sequence[Entry]) -> None:
    """Delete the models in a folder that are not listed, and the folder if it is then empty.

    The result is in place by now, so what cannot be deleted is left for a later run.
    """
    with suppress(OSError):
        names = folder.names()
        unlisted = set(filter(RUN_ID.fullmatch, names)) - {entry.run_id for entry in listed}
        for name in unlisted:
            (folder / name).remove()
        if names == unlisted and folder.is_local:
            os.rmdir(folder.url)

"""How earlier models are stored: each as a whole result store, without its per-sample variables.

They lie in the group `_history` of the current model, whose attributes list them, or else in the
folder `MODEL.history` beside it. Each has its own manifest and is no part of the current model's,
so damage to one model leaves the others usable.
"""

from __future__ import annotations

import copy
import json
import re
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from latent_stream.errors import DamagedError, InputError
from latent_stream.storage.header import HISTORY_GROUP, ROOT, read_header, read_json, write_group
from latent_stream.storage.location import Location
from latent_stream.storage.manifest import RECORDS_GROUP, write_manifest
from latent_stream.storage.published import Published
from latent_stream.terminal import get_logger

log = get_logger(__name__)

RUN_ID = re.compile(r"^[0-9a-f]{32}$")
"""A run's id names a folder, so nothing else is taken for one."""
_FOR_THE_NEXT_FIT = ("held_out", "calibration", "runs")
"""The entries of a header that go with the saved summaries, which an earlier model has lost."""


class Entry(BaseModel):
    """What the list of earlier models says of one. All but `is_beside` are keys of its header."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    run_id: str = Field(pattern=RUN_ID.pattern)
    model_id: str
    created: str
    method: str
    n_samples: int
    n_features: int
    n_responses: int
    n_components: int
    is_beside: bool = False
    """Whether it lies in `MODEL.history`, and not in the store."""

    def place(self, store: Location) -> Location:
        return (folder_beside(store) if self.is_beside else store / HISTORY_GROUP) / self.run_id

    def published(self, store: Location) -> Published:
        """The earlier model's own store. It is an error if that is damaged or gone."""
        found = Published.find(place := self.place(store))
        if found is None or found.header.get("run_id") != self.run_id:
            error = DamagedError(f"The earlier model {place} is missing. Put it back from a copy.")
            error.fault = f"{place} is missing"
            raise error
        return found.of_kind("model")


def folder_beside(store: Location) -> Location:
    """Where the earlier models lie that would give rows of X away if the store held them."""
    store = store.resolve()
    return store.sibling(f"{store.name}.history")


def read_entries(store: Location) -> list[Entry]:
    """The store's earlier models, the latest first. A damaged list is made again from them."""
    root = read_json(store / HISTORY_GROUP / ROOT)
    try:
        return TypeAdapter(list[Entry]).validate_python(root["attributes"]["models"])
    except (KeyError, TypeError, ValidationError):
        if not (store.can_list and (store / HISTORY_GROUP).names()):
            return []
    log.warning("The list of earlier models in %s is damaged, so they are ordered by date.", store)
    entries, seen = [], {(read_header(store) or {}).get("run_id")}
    for folder, is_beside in ((store / HISTORY_GROUP, False), (folder_beside(store), True)):
        for name in filter(RUN_ID.fullmatch, sorted(folder.names() - seen)):
            seen.add(name)
            try:
                entries.append(Entry(**read_header(folder / name) or {}, is_beside=is_beside))
            except (ValidationError, InputError):
                log.warning("%s is damaged too, so it is left out.", folder / name)
    return sorted(entries, key=lambda entry: entry.created, reverse=True)


def write_entries(store: Location, entries: list[Entry]) -> None:
    write_group(store / HISTORY_GROUP, {"models": [entry.model_dump() for entry in entries]})


def header_without_samples(header: dict[str, Any]) -> dict[str, Any]:
    """The header for a model whose per-sample variables are dropped."""
    header = copy.deepcopy(header)
    header["config"]["output"]["scores"], header["input_stamp"] = False, None
    return header


def model_part(published: Published) -> Published:
    """The result with only the files that are not per sample, once those have been checked."""
    if published.manifest is None:
        return published
    arrays = _model_arrays(published, read_json(published.location / ROOT))
    files = {k: v for k, v in published.manifest.files.items() if k.partition("/")[0] in arrays}
    part = replace(published, manifest=replace(published.manifest, files=files))
    part.check_files()
    return part


def copy_model(source: Published, target: Location, **facts: Any) -> None:
    """Make `target` a result store of the model alone, with `facts` added to its header.

    The arrays are linked, or copied on the server. They are read only if they have no checksums.
    """
    root = read_json(source.location / ROOT)
    arrays = _model_arrays(source, root)
    known = source.manifest.files if source.manifest else {}
    records = {key: record for key, record in known.items() if key.partition("/")[0] in arrays}
    header = header_without_samples(source.header) | facts
    header = {key: value for key, value in header.items() if key not in _FOR_THE_NEXT_FIT}
    header["contents"] = sorted({*arrays, RECORDS_GROUP, ROOT})

    write_group(target / RECORDS_GROUP)
    if not records:
        keys = (key for key, _ in source.location.listing())
        source.location.copy_keys([key for key in keys if key.partition("/")[0] in arrays], target)
    write_manifest(target, header, records, with_checksums=True)  # reads the files that are there
    source.location.copy_keys(records, target)
    root["attributes"]["latent_stream"] = header
    root["consolidated_metadata"] = {"kind": "inline", "must_understand": False, "metadata": arrays}
    (target / ROOT).write_bytes(json.dumps(root).encode())


def _model_arrays(published: Published, root: dict[str, Any]) -> dict[str, Any]:
    """The Zarr metadata of each array that lies on no sample dimension, by its name."""
    store, samples = published.location, published.header["layout"]["samples"]
    members = (root.get("consolidated_metadata") or {}).get("metadata") or {
        name: read_json(store / name / ROOT) for name in sorted(store.names())
    }
    sample_dims = {samples["stored_as"][dim] for dim in samples["sizes"]}
    return {
        name: metadata
        for name, metadata in members.items()
        if metadata.get("node_type") == "array"
        and "/" not in name
        and sample_dims.isdisjoint(metadata.get("dimension_names") or ())
    }

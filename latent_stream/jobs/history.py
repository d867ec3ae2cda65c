"""The history job: list the models that a store keeps, and bring one of them back."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from typing import Any

import xarray as xr

from latent_stream.errors import DamagedError, InputChangedError
from latent_stream.jobs.running import Outcome
from latent_stream.model.changes import changes
from latent_stream.model.fitted import Model
from latent_stream.model.history import SHORT_ID, History, publish_earlier
from latent_stream.model.kept import Entry
from latent_stream.storage.location import Location
from latent_stream.storage.publish import claim
from latent_stream.storage.restarts import restarting
from latent_stream.terminal import printable

_FIGURES = {
    "n_samples": "samples",
    "n_left_out_samples": "samples left out",
    "n_features": "features",
    "n_masked_features": "masked features",
    "n_components": "components",
    "t2_limit": "T² limit",
    "q_limit": "Q limit",
}
_SHOWN_CHARACTERS, _SHOWN_ANGLES = 120, 8
"""Of one setting, and of one model. More would fill a terminal's line, and `--json` has all."""


def listing(model: str | os.PathLike[str], *, as_json: bool = False) -> str:
    """The current model and the earlier ones, the latest first, each with what it changed."""
    store = Location.parse(model)
    history, models = restarting(lambda: _described(store))
    if as_json:
        return json.dumps(models, indent=2)
    lines = _table(models)
    if history.current is None:
        lines += ["", "The current model is damaged. Fit it again, or restore one of these."]
    elif store.is_file():
        lines += ["", "A file holds one model. Only a Zarr store keeps earlier ones."]
    return "\n".join(map(printable, lines))


def restore(model: str | os.PathLike[str], run_id: str) -> Outcome:
    """Make the model whose run_id or model_id begins with `run_id` the current one."""
    store = Location.parse(model)
    with suppress(InputChangedError):  # `claim` finishes a replacement that was interrupted
        History.of(store)  # refuses what is no model, where `claim` would speak of an output
    with claim(store, [], "model") as workspace:
        history = History.of(workspace.output)
        entry = history.find(run_id)
        if entry is history.current:
            header = history.open(entry)[1].attrs["latent_stream"]
            return Outcome(workspace.output, header, changed=False)
        header = publish_earlier(history, entry, workspace)
    note = f"Restored run {entry.run_id[:SHORT_ID]} of {entry.created}, model_id {entry.model_id}"
    return Outcome(workspace.output, header | {"notes": [*header.get("notes", []), note]})


def _described(store: Location) -> tuple[History, list[dict[str, Any]]]:
    """The facts of each model. Only two are in memory at a time."""
    history, models = History.of(store), []
    before: tuple[Model, xr.Dataset] | None = None
    for entry in reversed(history.entries):
        facts = _facts(history, entry)
        try:
            opened = history.open(entry)
            facts["restored"] = opened[1].attrs["latent_stream"].get("restored")
            facts["changes"] = changes(before, opened) if before else None
        except DamagedError as error:
            opened, facts["damage"] = None, error.fault
        models.append(facts)
        before = opened
    if History.of(store) != history:
        raise InputChangedError(f"{store} was replaced while it was being read.")
    return history, models[::-1]


def _facts(history: History, entry: Entry) -> dict[str, Any]:
    is_current = entry is history.current
    return entry.model_dump(exclude={"is_beside"}) | {
        "current": is_current,
        "store": str(history.store if is_current else entry.place(history.store)),
        "restored": None,
        "damage": None,
        "changes": None,
    }


def _table(models: list[dict[str, Any]]) -> list[str]:
    row = "{:10}{:10}{:21}{:7}{:>12}{:>10}{:>12}  {}".format
    titles = "run_id", "model_id", "fitted (UTC)", "method", "samples", "features", "components"
    lines = [row(*titles, "")]
    for facts in models:
        ids = (facts[key][:SHORT_ID] for key in ("run_id", "model_id"))
        counts = (f"{facts[key]:,}" for key in ("n_samples", "n_features", "n_components"))
        status = "current" if facts["current"] else ""
        lines.append(row(*ids, _date(facts["created"]), facts["method"], *counts, status))
        lines += [f"    {line}" for line in _details(facts)]
    return [line.rstrip() for line in lines]


def _date(stamp: str) -> str:
    return stamp.removesuffix("+00:00").replace("T", " ")


def _details(facts: dict[str, Any]) -> list[str]:
    """The lines under a model's row."""
    if facts["damage"] is not None:
        return [f"damaged: {facts['damage']}"]
    lines = [f"restored on {_date(facts['restored'])}"] if facts["restored"] else []
    if not (changed := facts["changes"]):
        return lines
    lines += [
        f"{key}: {_setting(change['from'])} → {_setting(change['to'])}"
        for key, change in changed["settings"].items()
    ]
    figures = (
        (title, _figure(changed[key]["from"]), _figure(changed[key]["to"]))
        for key, title in _FIGURES.items()
        if key in changed
    )
    lines.append(", ".join(f"{title} {old} → {new}" for title, old, new in figures if old != new))
    return [line for line in (*lines, _movement(changed)) if line]


def _movement(changed: dict[str, Any]) -> str:
    if not changed["same_features"]:
        return "the features differ, so the mean and the components are not compared"
    text = "the mean is the same"
    if round(changed["mean_shift"], 4):
        text = f"the mean moved by {changed['mean_shift']:.2g} σ"
        text += f", most in {changed['most_moved_feature']}"
    if angles := changed.get("component_drift"):
        shown = [f"{angle:.1f}°" for angle in angles[:_SHOWN_ANGLES]]
        text += f"; the components turned by {', '.join(shown)}"
        text += ", ..." * (len(angles) > _SHOWN_ANGLES)
    return text


def _setting(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    half = _SHOWN_CHARACTERS // 2
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]}...{text[-half:]}"


def _figure(value: float | None) -> str:
    return "none" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"

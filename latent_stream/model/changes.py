"""What differs between two models."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.config_file import public_values, stored_config
from latent_stream.model.continuity import follow_signs, have_same_features, is_comparable
from latent_stream.model.fitted import Model
from latent_stream.model.stacker import feature_suffix, flat_values, read_stacker

_OTHER_SECTIONS = ("compute", "schedule", "apply", "notify", "output")
"""The sections of a config that have no say in the model."""
_COUNTS = ("n_samples", "n_left_out_samples", "n_features", "n_masked_features", "n_components")


def changed_settings(old: dict[str, Any], new: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings that differ between two headers, by keys such as "model.n_components"."""
    return _differences(*(dict(_flattened(_settings(header))) for header in (old, new)))


def _settings(header: dict[str, Any]) -> dict[str, Any]:
    """With the defaults filled in, so that a key which a later release added is no change.

    The URLs in them have no credentials.
    """
    config = header["config"]
    # The first release had only the classical limits, and no setting for them.
    config = config | {"limits": {"method": "classical"} | config["limits"]}
    values = public_values(stored_config(config))
    return {key: value for key, value in values.items() if key not in _OTHER_SECTIONS}


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Values are compared as JSON, in which NaN equals NaN."""
    return {
        key: {"from": old.get(key), "to": new.get(key)}
        for key in old | new
        if json.dumps(old.get(key)) != json.dumps(new.get(key))
    }


def mean_shift(old_mean: np.ndarray, result: xr.Dataset) -> np.ndarray:
    """The move (p,) from another mean to the result's, once scaled, as a share of X's spread.

    The spread is √tr(Σ), so the move's length is 1 if every feature moved by a standard deviation.
    """
    features = read_stacker(result).features
    shift = flat_values(result, features, "x_mean") - old_mean
    shift /= flat_values(result, features, "x_scale")
    if f"area_weight{feature_suffix(features, next(iter(features.by_variable)))}" in result:
        shift *= flat_values(result, features, "area_weight")
    total = result["explained_variance"].values[0] / result["explained_variance_ratio"].values[0]
    return np.nan_to_num(shift / np.sqrt(total))


def changes(old: tuple[Model, xr.Dataset], new: tuple[Model, xr.Dataset]) -> dict[str, Any]:
    """What changed from one model to the next, as JSON values. docs/history.md has the keys."""
    (before, old_result), (after, new_result) = old, new
    found: dict[str, Any] = {
        "settings": changed_settings(*(r.attrs["latent_stream"] for r in (old_result, new_result))),
        **_differences(_figures(old_result), _figures(new_result)),
        "same_features": have_same_features(before, after),
    }
    if found["same_features"]:
        shift = np.abs(mean_shift(before.x.mean, new_result))
        found["mean_shift"] = float(np.linalg.norm(shift))
        if shift.any():
            found["most_moved_feature"] = after.stacker.features.describe(int(shift.argmax()))
    if is_comparable(before, after):
        angles = follow_signs(before.components, after.components)[1]
        found["component_drift"] = angles[: len(before.components)].tolist()
    return found


def _figures(result: xr.Dataset) -> dict[str, Any]:
    header = result.attrs["latent_stream"]
    limits = {name: float(result[name]) for name in ("t2_limit", "q_limit")}
    return {key: header.get(key, 0) for key in _COUNTS} | {
        name: limit if np.isfinite(limit) else None for name, limit in limits.items()
    }

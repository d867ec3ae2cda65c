"""The estimators' keyword arguments as a config, and back."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from latent_stream.config import METHODS, Config, Method
from latent_stream.config_file import check_config

_SECTIONS = {
    "x": "sample_dims variables select exclude mask resample scale area_weights sample_weights "
    "preprocess absent_chunks window",
    "y": "y_variables y_select y_exclude y_mask y_resample y_scale y_area_weights y_preprocess "
    "y_lead match balance",
    "model": "n_components n_pcs solver missing rotation positive",
    "validation": "folds scheme buffer seed groups stratify choose",
    "significance": "bootstrap permutations block_length",
    "limits": "confidence limits_method consecutive",
    "compute": "memory threads scheduler",
    "output": "scores keep",
}
"""The estimators' arguments, by the section of the config that holds them."""
_KEYS = {
    word: (section, word.removeprefix(f"{section}_"))
    for section, words in _SECTIONS.items()
    for word in words.split()
}
_SHARED = ("seed", "groups")
"""The arguments of validation that significance has too."""


def config_of(method: Method, arguments: Mapping[str, Any]) -> Config:
    """The config for an estimator's arguments. One that is None takes the config's default."""
    sections: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}
    for word, (section, key) in _KEYS.items():
        if (value := arguments.get(word)) is not None:
            is_number = isinstance(value, np.generic) and not isinstance(value, np.timedelta64)
            sections[section][key] = value.item() if is_number else value
    sections["model"]["method"] = method
    # In scikit-learn n_components=None means all of them, so it is passed on to be refused.
    sections["model"].setdefault("n_components", None)
    for side in (sections["x"], sections["y"]):
        if (steps := side.get("preprocess")) is not None:
            steps = steps if isinstance(steps, list | tuple) else [steps]
            side["preprocess"] = [{"step": s} if isinstance(s, str) else s for s in steps]
    significance = sections.pop("significance")
    if significance.get("bootstrap") or significance.get("permutations"):
        shared = {key: value for key, value in sections["validation"].items() if key in _SHARED}
        sections["significance"] = significance | shared
    validation = sections["validation"]
    follows_time = validation.get("buffer") or validation.get("scheme") == "forward"
    if not ({"folds", "choose"} & set(validation) or follows_time):
        del sections["validation"]
    if not ("y" in METHODS[method] or arguments.get("regress_y") or "variables" in sections["y"]):
        del sections["y"]
    else:
        sections["y"]["absent_chunks"] = sections["x"].get("absent_chunks", "auto")
    return check_config(sections)


def arguments_of(config: Config, words: Collection[str]) -> dict[str, Any]:
    """The arguments that would fit the same model. Those about the machine are left out."""
    values = config.model_dump(exclude_none=True, exclude={"compute"})
    if config.significance:
        shared = {"seed": config.significance.seed} | values.get("validation", {})
        values["validation"] = shared | {"groups": config.groups}
    found = {w: values.get(_KEYS[w][0], {}).get(_KEYS[w][1]) for w in words if w in _KEYS}
    found["regress_y"] = config.has_second_field or None
    return {word: value for word, value in found.items() if value not in (None, [], {})}

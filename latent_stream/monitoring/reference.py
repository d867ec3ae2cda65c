"""The reference model of a monitor: storing it, and comparing the current model with it."""

from __future__ import annotations

from typing import Any
from zipfile import BadZipFile

from latent_stream.errors import InputError
from latent_stream.model.fitted import Model
from latent_stream.monitoring.drift import Distribution, Drift
from latent_stream.monitoring.state import Monitor, Reference
from latent_stream.storage.state import digest, dump, restore


def set_reference(monitor: Monitor, model: Model, header: dict[str, Any]) -> None:
    monitor.reference_file.write_bytes(dump(vars(Distribution.of(model))))
    monitor.state.reference = Reference(
        model_id=header["model_id"], created=header["created"], settings=_settings(model)
    )
    monitor.save()


def drift_from_reference(monitor: Monitor, model: Model) -> Drift | None:
    """None if there is no reference that this model can be compared with."""
    reference = monitor.state.reference
    if not (
        reference and reference.settings == _settings(model) and monitor.reference_file.exists()
    ):
        return None
    try:
        stored = Distribution(**restore(monitor.reference_file.read_bytes()))
    except (EOFError, ValueError, BadZipFile):
        raise InputError(
            f"{monitor.reference_file} is damaged. Restore it from a copy, or delete it: drift is "
            "then measured from the current model."
        ) from None
    return Drift.between(stored, Distribution.of(model))


def _settings(model: Model) -> str:
    """Models can be compared if they have the same features, mask and kinds of step."""
    features = [
        (
            name,
            axes.sizes,
            [labels is None or labels.tolist() for labels in map(axes.labels, axes.dims)],
        )
        for name, axes in model.stacker.features.by_variable.items()
    ]
    return digest(features, model.x.masked, [step.step for step in model.config.x.preprocess])

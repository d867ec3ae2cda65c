"""The signs of a model's components: fixed at a place, or in line with the model that it replaces.

The sign of a component is arbitrary. If it flipped at a refit, every chart of its scores would too.
"""

from __future__ import annotations

import numpy as np

from latent_stream.linalg.components import Components
from latent_stream.linalg.diagnostics import varimax
from latent_stream.model.fitted import Model


def is_comparable(previous: Model, model: Model) -> bool:
    """Whether the two models have the same kind of weights, over the same features."""
    is_same_kind = previous.method.has_own_weights == model.method.has_own_weights
    return is_same_kind and have_same_features(previous, model)


def have_same_features(previous: Model, model: Model) -> bool:
    old, new = previous.stacker.features.by_variable, model.stacker.features.by_variable
    return list(old) == list(new) and all(old[name].has_axes_of(new[name]) for name in new)


def follow_signs(old: Components, new: Components) -> tuple[Components, np.ndarray]:
    """The new components with the old ones' signs, and the angles between them in degrees.

    The angle between unit weights is 2·arcsin(|w_new − w_old|/2), which stays accurate for small
    angles where the arccosine of their product does not. It is NaN for a component that is new.
    """
    shared = min(len(old), len(new))
    signs, drift = np.ones(len(new)), np.full(len(new), np.nan)
    signs[:shared] = _agreeing_signs(old.weights, new.weights)
    chords = np.linalg.norm(
        new.weights[:, :shared] * signs[:shared] - old.weights[:, :shared], axis=0
    )
    drift[:shared] = np.degrees(2 * np.arcsin((chords / 2).clip(max=1)))
    return new.flipped(signs), drift


def signs_at(loadings: np.ndarray, otherwise: np.ndarray | float = 1.0) -> np.ndarray:
    """The signs (A,) that make one feature's `loadings` positive. A loading of 0 fixes no sign."""
    return np.where(loadings == 0, otherwise, np.sign(loadings))


def varimax_rotation(model: Model, previous: Model | None, positive: int | None) -> np.ndarray:
    """The model's varimax rotation (A, A), signed so that the rotated loadings of the feature
    `positive` are positive, or else so that they agree with those of `previous`."""
    rotation = varimax(model.scaled_loadings)
    if positive is not None:
        return rotation * signs_at(model.scaled_loadings[positive] @ rotation)
    if previous is not None and previous.rotation is not None:
        signs = _agreeing_signs(
            previous.scaled_loadings @ previous.rotation, model.scaled_loadings @ rotation
        )
        rotation[:, : len(signs)] *= signs
    return rotation


def _agreeing_signs(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """For each column that both arrays have, −1 if the new one points away from the old, else 1."""
    shared = min(old.shape[1], new.shape[1])
    return np.where(np.vecdot(old.T[:shared], new.T[:shared]) < 0, -1.0, 1.0)

"""Held-out limits for an update that reads only the appended samples.

A model holds no rows of X, so without a scoring pass the old samples cannot be held out again. The
header keeps quantiles of their held-out T² and Q instead, and those stand in for them.

The quantiles hold for one choice of components and scaling. After another, the saved moments give
the limits only if the data has proved to be close to normal. Other data is read again.
A classifier's calibration is kept in the same way, and so is the correlation in time from which the
rule for episodes is learned.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from latent_stream.config_file import plain_values, public_values
from latent_stream.linalg.classes import ClassCalibration
from latent_stream.linalg.episode_rule import Variogram
from latent_stream.linalg.limits import predictive_quantile, residual_inflation, t2_limit
from latent_stream.model.fitted import Model
from latent_stream.solvers.problem import Fit, Problem
from latent_stream.solvers.registry import SOLVERS
from latent_stream.storage.state import digest

_RARITIES = np.concatenate([2.0 ** np.arange(-8, -1), np.arange(1, 29) / 2])
"""The quantiles that are kept, as −log₂ of the share of values above each. They end at 2⁻¹⁴, which
is one row of the largest sample."""
_ROWS_PER_FEATURE = 5
"""With fewer samples than this for each feature, the formulas for normal data are too low."""
_CHECKED_LEVELS = np.array([0.5, 0.9, 0.95, 0.99])


def _settings(problem: Problem, model: Model) -> list[str]:
    """Hashes of the settings that decide the rows, and of those that decide the model."""
    values = public_values(problem.config)
    scales = [values.get(side, {}).pop("scale", None) for side in ("x", "y")]
    rows = digest(values["x"], values.get("y"), model.config.model.missing)
    return [rows, digest(scales, values["model"], len(model.components))]


def _if_normal(fit: Fit, model: Model, levels: np.ndarray) -> np.ndarray | None:
    """The quantiles (2, k) of T² and Q that new samples have if the data is normal."""
    n, count = model.n_samples, len(model.components)
    if not fit.q_moments or count != len(fit.components) or n < _ROWS_PER_FEATURE * fit.prepared.p:
        return None
    t2 = [t2_limit(count, n, level, new_samples=True) for level in levels]
    q = np.array([fit.q_moments.limit(level) for level in levels])
    return np.array([t2, q * residual_inflation(count, n)])


def _is_normal(fit: Fit, model: Model, held_out: Sequence[np.ndarray]) -> bool:
    """Whether the held-out T² and Q pass those quantiles as often as they should.

    That is within a quarter of the nominal share, or within what chance allows.
    """
    if (quantiles := _if_normal(fit, model, _CHECKED_LEVELS)) is None:
        return False
    nominal = 1 - _CHECKED_LEVELS
    for values, own in zip(held_out, quantiles, strict=True):
        allowed = np.maximum(nominal / 4, 3 * np.sqrt(nominal * _CHECKED_LEVELS / len(values)))
        if (np.abs((values[:, None] > own).mean(0) - nominal) > allowed).any():
            return False
    return True


def to_carry_over(
    problem: Problem, fit: Fit, model: Model, held_out: Sequence[np.ndarray], variogram: Variogram
) -> dict[str, Any]:
    """The header's entry for the held-out T² and Q, if a later update could use it."""
    matrix = problem.inputs.matrix
    if not SOLVERS[problem.plan.route].adds_new_samples:
        return {}
    length, levels = matrix.complete_length(), 1 - 2**-_RARITIES
    entry = {
        "settings": _settings(problem, model),
        "settled": length,
        "stamp": length and matrix.fingerprint(length),
        "n_rows": matrix.n_samples,
        "n_samples": model.n_samples,
        "quantiles": [
            [float(f"{v:.5g}") for v in predictive_quantile(own, levels)] for own in held_out
        ],
        "is_normal": _is_normal(fit, model, held_out),
        "variogram": [variogram.shares.round(6).tolist(), variogram.pairs.tolist()],
    }
    return {"held_out": entry}


def carried_variogram(replaced: dict[str, Any] | None) -> Variogram:
    """That of the rows for which `carried_over` has given values."""
    stored = (replaced or {}).get("held_out", {}).get("variogram")
    return Variogram(*map(np.array, stored)) if stored else Variogram.unknown()


def calibration_to_carry_over(model: Model) -> dict[str, Any]:
    """The header's entry for a classifier's calibration, which has just been measured."""
    assert model.calibration is not None
    return {
        "n_samples": model.n_samples,
        "confidence": model.config.limits.confidence,
        "constants": plain_values(vars(model.calibration)),
    }


def carried_calibration(
    problem: Problem, model: Model, replaced: dict[str, Any]
) -> ClassCalibration | None:
    """The replaced classifier's calibration, until the settings change or the samples double."""
    entry = replaced.get("calibration")
    is_same = replaced["held_out"]["settings"][1] == _settings(problem, model)[1]
    if not (entry and is_same and model.n_samples < 2 * entry["n_samples"]):
        return None
    is_same = entry["confidence"] == model.config.limits.confidence
    return ClassCalibration.of(entry["constants"].__getitem__) if is_same else None


def carried_over(
    problem: Problem, fit: Fit, model: Model, replaced: dict[str, Any] | None
) -> tuple[int, np.ndarray] | None:
    """The first new row, and T² and Q (2, k) that stand in for the sampled rows before it.

    It is None unless the header `replaced` can speak for all the rows that the fit has not read.
    """
    entry, matrix = (replaced or {}).get("held_out"), problem.inputs.matrix
    rows, settings = _settings(problem, model)
    if not (
        entry
        and (sampler := problem.sampler_in_fit)
        and entry["settings"][0] == rows
        and matrix.n_samples - fit.sample.n_read <= entry["n_rows"] <= matrix.n_samples
        and entry["settled"] <= matrix.samples[matrix.lead]
        and entry["stamp"] == (entry["settled"] and matrix.fingerprint(entry["settled"]))
    ):
        return None
    quantiles = entry["quantiles"]
    if entry["settings"][1] != settings:
        quantiles = _if_normal(fit, model, 1 - 2**-_RARITIES) if entry["is_normal"] else None
    if quantiles is None:
        return None
    count = round(entry["n_samples"] * sampler.share)
    rarities = -np.log2(np.arange(1, count + 1) / (count + 1))
    return entry["n_rows"], np.array([np.interp(rarities, _RARITIES, own) for own in quantiles])

"""A fitted model and its diagnostics as labelled variables."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from latent_stream.linalg.prediction_errors import Errors
from latent_stream.linalg.scaling import ratio
from latent_stream.methods.base import Variables
from latent_stream.model.catalogue import VARIABLES
from latent_stream.model.fitted import Model
from latent_stream.preprocessing.steps import steps_of
from latent_stream.solvers.problem import Fit

if TYPE_CHECKING:  # `apply` would otherwise spend time on importing every solver
    from latent_stream.solvers.cross_validation import CrossValidation

_MAX_INDEXED_LABELS = 2**16
"""Longer coordinates get no pandas index, which would load them and take memory of its own.
The length is a rule of thumb."""

_FIRST_LABELS = {
    "component": 1,
    "rotated_component": 1,
    "other_component": 1,
    "rank": 1,
    "episode_rank": 1,
    "n_components": 0,
}
"""The dimensions that the package numbers itself, and the number that each starts from."""


def model_variables(
    model: Model, fit: Fit, validation: CrossValidation | None, drift: np.ndarray | None
) -> dict[str, xr.Variable]:
    """Every variable that is not per sample. `fit` may have more components than `model` keeps."""
    of_method = model.method.variables(model.components, fit.components, fit.prepared)
    groups = [_of_every_model(model, fit), _of_rotation(model, fit), of_method]
    if validation:
        groups.append(validation.variables(len(model.components)))
    if drift is not None:
        groups.append(iter([("component_drift", drift)]))
    variables = _of_steps(model)
    for name, values in (item for group in groups for item in group):
        variables |= labelled(model, name, values)
    return variables


def labelled(model: Model, name: str, values: Any) -> dict[str, xr.Variable]:
    """Flat values as the catalogue's variable `name`, with NaN at masked features and responses."""
    dims = VARIABLES[name].dims
    for dim, masked in (("F", model.x.masked), ("R", model.y.masked)):
        if dim in dims and masked.any():
            values = np.where(masked.reshape([-1 if d == dim else 1 for d in dims]), np.nan, values)
    variables = model.stacker.variable(name, values)
    if "F" in dims and not all(step.keeps_units for step in steps_of(model.steps, "x")):
        for variable in variables.values():
            variable.attrs.pop("units", None)
    return variables


def assemble(
    model: Model,
    variables: dict[str, xr.Variable],
    coords: dict[str, xr.Variable],
    dims: dict[str, int] | None = None,
) -> xr.Dataset:
    """A Dataset of the variables, with labels for the package's own dimensions too.

    `dims` are the sizes of the per-sample arrays that are stored beside the Dataset.
    """
    sizes = {str(d): n for v in variables.values() for d, n in v.sizes.items()} | (dims or {})
    own = {
        dim: xr.Variable(dim, np.arange(sizes[dim]) + first)
        for dim, first in _FIRST_LABELS.items()
        if dim in sizes
    }
    if "confusion" in variables:
        own["predicted"] = xr.Variable("predicted", model.classes)
    long = {name: coord for name, coord in coords.items() if coord.size > _MAX_INDEXED_LABELS}
    indexed = xr.Coordinates({name: c for name, c in (own | coords).items() if name not in long})
    result = xr.Dataset(variables, indexed)
    return result.assign_coords(xr.Coordinates(long, indexes={})) if long else result


def _of_steps(model: Model) -> dict[str, xr.Variable]:
    variables: dict[str, xr.Variable] = {}
    for step in model.steps:
        if step.stored_form:
            variables |= model.stacker.variable(step.catalogue_name, step.parameters, step.variable)
        variables |= step.coords()
    return variables


def _of_every_model(model: Model, fit: Fit) -> Variables:
    components = model.components
    yield "loadings", components.loadings.T
    if model.method.has_own_weights:
        yield "weights", components.weights.T
        yield "projection", components.projection.T
    yield "explained_variance", components.x_explained / (model.n_samples - 1)
    yield "explained_variance_ratio", components.x_explained / fit.prepared.x_total
    yield "score_variance", model.score_variance
    yield "x_mean", model.x.mean
    yield "x_scale", model.x.scale
    if model.config.x.area_weights != "none":
        yield "area_weight", model.x.area
    if model.stacker.responses.size:
        yield "y_mean", model.y.mean
        yield "y_scale", model.y.scale
    if model.config.y and model.config.y.area_weights != "none":
        yield "y_area_weight", model.y.area
    yield "t2_limit", model.t2_limit(new_samples=False)
    yield "q_limit", model.q_limit
    if model.training_t2 is not None:
        yield "training_t2", model.training_t2
    yield "residual_variance", model.residual_variance
    yield "q_degrees_of_freedom", model.q_freedom
    if model.uncertainty:
        yield "prediction_se", model.uncertainty.se
        yield "prediction_degrees_of_freedom", model.uncertainty.freedom
    if model.longest_runs:
        yield from model.longest_runs.variables()
    if model.episode_rule:
        yield from ((f"episode_{name}", own) for name, own in vars(model.episode_rule).items())
    if model.calibration is not None:
        yield from ((f"class_{name}", values) for name, values in vars(model.calibration).items())


def _of_rotation(model: Model, fit: Fit) -> Variables:
    if model.rotation is None:
        return
    rotated = model.rotation.T @ model.scaled_loadings.T
    total_variance = fit.prepared.x_total / (model.n_samples - 1)
    yield "rotation_matrix", model.rotation
    yield "rotated_loadings", rotated / np.sqrt(model.rotated_variance)[:, None]
    yield "rotated_patterns", rotated * (model.x.scale / model.x.area)
    yield "rotated_explained_variance", model.rotated_variance
    yield "rotated_explained_variance_ratio", model.rotated_variance / total_variance


def held_out_variables(model: Model, errors: Errors, n: np.ndarray) -> dict[str, xr.Variable]:
    """The errors on `n` (m,) test samples. R² = 1 − Σe²/Σ(y − ȳ)², with ȳ their own mean."""
    # The errors e₀ of the model with no components are y less a constant, so they give Σ(y − ȳ)².
    total = errors.squares[0] - ratio(errors.sums[0] ** 2, errors.weight)
    variables = labelled(model, "rmse", errors.rmse)
    variables |= labelled(
        model, "r2", np.where(total > 0, 1 - ratio(errors.squares, total), np.nan)
    )
    for name, values in errors.figures(len(model.components), n).items():
        variables |= labelled(model, name, values)
    return variables

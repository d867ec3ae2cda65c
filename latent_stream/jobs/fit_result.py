"""The result of a fit as a labelled Dataset, with the header that describes the run."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.config import Config
from latent_stream.config_file import public_values
from latent_stream.engine.executor import Executor
from latent_stream.jobs.training import Trained
from latent_stream.matrix.coordinates import Columns
from latent_stream.model.dataset import assemble, labelled, model_variables
from latent_stream.model.new_data import calendar_of
from latent_stream.model.writing import new_header
from latent_stream.solvers.problem import Problem


def labelled_result(
    problem: Problem, executor: Executor, trained: Trained, fingerprint: str | None = None
) -> xr.Dataset:
    """The result, without the per-sample variables that `trained.arrays` holds on disk."""
    model, (config, responses) = trained.model, as_given(problem)
    stacker = replace(model.stacker, responses=responses)
    variables = model_variables(model, trained.fit, trained.validation, trained.drift)
    for name, values in trained.statistics.items():
        variables |= labelled(replace(model, stacker=stacker), name, values)
    for name, values in trained.values.items():
        variables |= model.stacker.variable(name, values)
    header = _header(problem, executor, trained, fingerprint) | {"layout": stacker.describe()}
    coords = stacker.coords(samples=config.output.scores)
    result = assemble(model, variables, coords, trained.arrays.dims if trained.arrays else None)
    result.attrs = {"latent_stream": header}
    return result


def as_given(problem: Problem) -> tuple[Config, Columns]:
    """The job's config and Y's columns, with any second field that the fit has set aside."""
    if second := problem.inputs.second_field:
        return second.config, second.inputs.features
    return problem.config, problem.inputs.responses


def _resolved_config(problem: Problem) -> dict[str, Any]:
    """The config, with the variables and sample dimensions that its defaults came to mean."""
    (given, responses), inputs = as_given(problem), problem.inputs
    config = public_values(given)
    config["x"] |= {
        "variables": list(inputs.features.by_variable),
        "sample_dims": list(inputs.samples.dims),
    }
    if "y" in config:
        config["y"]["variables"] = list(responses.by_variable)
    return config


def _header(
    problem: Problem, executor: Executor, trained: Trained, fingerprint: str | None
) -> dict[str, Any]:
    """The keys are part of the stored format, and docs/results.md describes them."""
    model, inputs, counts = trained.model, problem.inputs, trained.fit.prepared.counts
    masked, varying = model.x.masked, trained.fit.prepared.factor[: inputs.matrix.n_features] > 0
    return new_header(
        "model",
        method=model.method.name,
        config=_resolved_config(problem),
        solver=trained.fit.solver,
        passes=executor.passes,
        bytes_read=executor.bytes_read,
        n_samples=counts.n_samples,
        n_features=inputs.matrix.n_features,
        n_responses=as_given(problem)[1].size,
        n_components=len(model.components),
        converged=trained.fit.components.converged,
        n_masked_features=int(masked.sum()),
        n_constant_features=int((~masked & ~varying).sum()),
        n_empty_samples=counts.n_empty,
        n_samples_without_y=counts.n_without_y,
        n_unpaired_y_samples=(
            inputs.second_field.inputs if inputs.second_field else inputs
        ).n_unpaired,
        n_zero_weight_samples=counts.n_zero_weight,
        n_left_out_samples=inputs.n_left_out,
        n_dropped_samples=counts.n_gappy * problem.config.model.drops_gaps,
        n_missing_cells=counts.n_gaps,
        n_absent_chunks=inputs.n_absent_chunks,
        **trained.facts,
        calendar=calendar_of(inputs.samples),
        stored_as_float32=[
            f.name for f in inputs.matrix.x if f.packing.decoded_dtype(f.dtype) == np.float32
        ],
        model_id=model.identity(),
        input_stamp=fingerprint,
    )

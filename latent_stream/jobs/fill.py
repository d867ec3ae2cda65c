"""The fill job: new or training data with its gaps filled, and the standard error of each fill."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from latent_stream.config import Compute
from latent_stream.engine.executor import Executor
from latent_stream.engine.reduction import ROWS, single
from latent_stream.engine.resources import Resources, cluster_client
from latent_stream.errors import InputError
from latent_stream.inputs.labelled import Inputs
from latent_stream.io.opening import open_source
from latent_stream.jobs.data_output import KIND, Writing, blank_samples, publish_data
from latent_stream.jobs.running import (
    Outcome,
    check_file_output,
    check_not_rewritten,
    input_locations,
    scratch_room,
)
from latent_stream.linalg.ppca.model import Ppca
from latent_stream.linalg.scaling import ratio
from latent_stream.matrix.chunk_grid import ChunkGrid
from latent_stream.matrix.coordinates import Columns
from latent_stream.matrix.data_matrix import Block, Tile
from latent_stream.model.arrays import SampleArrays
from latent_stream.model.fitted import Model
from latent_stream.model.new_data import check_calendar, new_inputs
from latent_stream.model.opening import open_model
from latent_stream.model.table_columns import wanted_as_x
from latent_stream.planning.fill_needs import filling_bytes
from latent_stream.planning.one_pass import OnePass
from latent_stream.preprocessing.fill import fill_of
from latent_stream.preprocessing.steps import Step, invert, preprocess, steps_of
from latent_stream.solvers.filling.learning import calibrated
from latent_stream.storage.location import Location
from latent_stream.storage.publish import claim
from latent_stream.storage.restarts import restarting


def run_fill(
    model: str, source: str | list[str], output: str, *, compute: Compute | None = None
) -> Outcome:
    """Write the model's features of `source` with their gaps filled, and `NAME_error` for each."""
    return restarting(lambda: _run(model, source, Location.parse(output), compute or Compute()))


def _run(model_path: str, path: str | list[str], output: Location, compute: Compute) -> Outcome:
    model, result = open_model(Location.parse(model_path))
    trained = result.attrs["latent_stream"]
    steps, ppca = _filling(model)
    wanted = wanted_as_x(model, compute.memory, holds_y=False)
    inputs = new_inputs(model, open_source(path, model.stacker.samples.dims, wanted))
    check_calendar(model, trained["calendar"], inputs.samples)
    # The model's mask says which cells it can fill. It takes no observed value away.
    matrix = replace(inputs.matrix, x=tuple(replace(f, masks=()) for f in inputs.matrix.x))
    blanks = _blanks(inputs)
    # A block's values are in memory three times at most: as filled, padded and encoded.
    row_bytes = 3 * sum(blank.nbytes for blank in blanks.values())
    job = OnePass(matrix, matrix.width, row_bytes, *filling_bytes(*ppca.loadings.shape))
    reads = input_locations(model_path, path)
    with claim(output, reads, KIND) as workspace, cluster_client(compute) as client:
        check_file_output(output, replace(model.stacker, samples=inputs.samples), trained)
        resources = Resources.of(compute, client)
        layout = job.plan(resources, scratch_room(output))
        executor, read = Executor(matrix, layout, resources, workspace.scratch), layout.read_plans
        arrays = SampleArrays.create(
            workspace.staging, blanks, matrix.samples, read[ROWS].grid.steps
        )
        with inputs.naming_cells():
            # A fill that has met no gaps, or only a few, is not tuned to gaps like the input's.
            is_tuned = (own := fill_of(model.steps)) is not None and own.comes_first
            ppca = executor.run(calibrated(ppca, steps, matrix.n_samples, is_tuned=is_tuned))
            filling = Filling(arrays, read[ROWS].grid, inputs.features, steps, ppca)
            n_filled = executor.run(single(filling))
        check_not_rewritten(matrix)
        facts = {"model_id": trained["model_id"], "n_filled_cells": n_filled, "notes": []}
        return Outcome(output, publish_data(model, inputs.samples, workspace, **facts))


def _filling(model: Model) -> tuple[tuple[Step, ...], Ppca]:
    """The steps that come before the gaps are filled, and the model that fills them.

    A model of complete data has no fill of its own, and its components stand in.
    """
    if model.config.x.lags:
        raise InputError("A model with a lag step cannot fill an input. Fit one without the step.")
    steps = steps_of(model.steps, "x")
    if fill := fill_of(steps):
        return steps[: [step.name for step in steps].index(fill.name)], fill.model
    if step := model.irreversible_step:
        raise InputError(
            f"The model was fitted without filling gaps, and its {step} step has no inverse, so it "
            'cannot give values in the units of the input. Fit it with missing = "impute" on data '
            "that has gaps, or without that step."
        )
    noise = model.feature_noise
    scale = np.nan_to_num(ratio(model.x.scale, model.x.area))
    # EM's constants are for standardised data, so the mean variance is made 1.
    unit = np.sqrt((model.score_variance.sum() + noise.sum()) / np.count_nonzero(~model.x.masked))
    noise = noise / unit**2
    shrinkage = max(noise.mean(), 1e-12)
    return steps, Ppca(model.x.mean, scale * unit, noise, model.scaled_loadings / unit, shrinkage)


def _blanks(inputs: Inputs) -> dict[str, xr.Variable]:
    """One blank sample of each variable, in a type that holds its values exactly, and its error."""
    fields = zip(inputs.features.by_variable, inputs.matrix.x, strict=True)
    singles = [
        name
        for name, f in fields
        if f.packing.is_single or f.packing.decoded_dtype(f.dtype) == np.float32
    ]
    blanks = blank_samples(inputs.samples, inputs.features, singles)
    all_axes = [inputs.samples, *inputs.features.by_variable.values()]
    taken = {*blanks, *(name for axes in all_axes for name in (*axes.dims, *axes.coords))}
    for name, blank in list(blanks.items()):
        if (error := f"{name}_error") in taken:
            raise InputError(f"The errors of '{name}' need the name '{error}'. Rename that one.")
        blanks[error] = blank.astype(np.float32)
        blanks[error].attrs = {"long_name": f"standard error of filled {name}; 0 where observed"}
        blanks[error].attrs |= {
            k: v for k, v in blank.attrs.items() if k in ("units", "grid_mapping")
        }
        blank.attrs["ancillary_variables"] = error
    return blanks


@dataclass(frozen=True)
class Filling(Writing):
    """Fills each block, and counts the cells that it has filled."""

    read: ChunkGrid
    features: Columns
    steps: tuple[Step, ...]
    ppca: Ppca
    label = "filling"

    def add(self, summary: int, block: Block) -> int:
        out = self.empty_chunk(block)
        fields = list(zip(self.features.spans.items(), block.matrix.x, strict=True))
        for part in block.others(self.read.within(block.region).regions()):
            places = np.searchsorted(block.rows, part.rows)
            for tile in part.tiles():
                values, errors = self._filled(tile)
                gaps = np.isnan(tile.x)
                summary += int(np.count_nonzero(gaps & ~np.isnan(values)))
                for (name, span), field in fields:
                    observed = field.packing.as_others_read(values[:, span])
                    out[name][places[tile.at]] = np.where(gaps[:, span], values[:, span], observed)
                    out[f"{name}_error"][places[tile.at]] = errors[:, span]
        self.target.write(block.region, out)
        return summary

    def _filled(self, tile: Tile) -> tuple[np.ndarray, np.ndarray]:
        """The values and their errors. Both are NaN in the gaps that cannot be filled."""
        values, errors = tile.x.astype(np.float64), np.zeros(tile.x.shape, np.float32)
        gaps = np.isnan(values)
        rows = (gaps & ~np.isnan(self.ppca.mean)).any(1)
        if rows.any():
            gappy = preprocess(tile.part(rows), self.steps)
            scores, standard_errors = self.ppca.scores_and_errors(gappy.x)
            estimates = self.ppca.estimates(scores, slice(None))
            if not all(step.keeps_units for step in self.steps):
                # After a logarithm, the error is half the range that ± one standard error spans.
                low, high = (estimates + sign * standard_errors for sign in (-1, 1))
                low, high = (invert(end, self.steps, gappy.extras) for end in (low, high))
                standard_errors = np.abs(high - low) / 2
            values[gaps & rows[:, None]] = invert(estimates, self.steps, gappy.extras)[gaps[rows]]
            errors[rows] = standard_errors * gaps[rows]
        errors[np.isnan(values)] = np.nan
        return values, errors

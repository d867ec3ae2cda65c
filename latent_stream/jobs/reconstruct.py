"""The reconstruct job: the data rebuilt from the stored scores."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr

from latent_stream.config import Compute
from latent_stream.engine.executor import Executor
from latent_stream.engine.reduction import ROWS, PassOptions, Reduction, single
from latent_stream.engine.resources import Resources, cluster_client
from latent_stream.errors import InputError
from latent_stream.io.arrays import LazyArray
from latent_stream.io.packing import Packing
from latent_stream.jobs.running import Outcome, check_file_output
from latent_stream.matrix.chunk_grid import cut
from latent_stream.matrix.data_matrix import Block, DataMatrix, tile_rows
from latent_stream.matrix.field import Field, Indexer
from latent_stream.model.arrays import SampleArrays
from latent_stream.model.fitted import Model
from latent_stream.model.opening import open_model
from latent_stream.model.writing import new_header, publish_dataset
from latent_stream.planning.one_pass import OnePass
from latent_stream.preprocessing.building import step_times
from latent_stream.storage.location import Location
from latent_stream.storage.publish import Workspace, claim
from latent_stream.storage.restarts import restarting
from latent_stream.terminal import get_logger

log = get_logger(__name__)

_CHUNK_BYTES = 2**24
"""The most bytes in a chunk of the output. A rule of thumb: smaller chunks mean more files, and
larger ones more memory for each reader."""


def run_reconstruct(
    model: str, output: str, *, n_components: int | None = None, compute: Compute | None = None
) -> Outcome:
    """Write X as the first `n_components` give it, gaps filled, in physical units."""
    places = Location.parse(model), Location.parse(output)
    return restarting(lambda: _run(*places, n_components, compute or Compute()))


def _run(source: Location, output: Location, count: int | None, compute: Compute) -> Outcome:
    model, result = open_model(source)
    if "scores" not in result.data_vars:
        raise InputError(f"{source} has no scores to rebuild from. Fit with output.scores = true.")
    model = model if count is None else model.first(count)
    trained_header = result.attrs["latent_stream"]
    matrix, stacker = _scores_matrix(model, result), model.stacker
    notes = []
    if step := model.irreversible_step:
        notes.append(f"The {step} step has no inverse, so the values are as they were after it.")
        log.warning("%s", notes[0])
    blanks = _blanks(model, trained_header["stored_as_float32"])
    with claim(output, [source], "reconstruction") as workspace, cluster_client(compute) as client:
        check_file_output(workspace.output, stacker, trained_header)
        _write_values(model, matrix, blanks, workspace, Resources.of(compute, client))
        all_axes = [stacker.samples, *stacker.features.by_variable.values()]
        coords = xr.Coordinates(
            {name: coord for axes in all_axes for name, coord in axes.with_bounds.items()},
            indexes={},
        )
        header = new_header(
            "reconstruction",
            method=model.method.name,
            n_components=len(model.components),
            n_samples=matrix.n_samples,
            n_features=stacker.features.size,
            sample_dims=stacker.samples.dims,
            model_id=trained_header["model_id"],
            notes=notes,
        )
        publish_dataset(xr.Dataset(coords=coords, attrs={"latent_stream": header}), workspace)
    return Outcome(output, header)


def _write_values(
    model: Model,
    scores: DataMatrix,
    blanks: dict[str, xr.Variable],
    workspace: Workspace,
    resources: Resources,
) -> None:
    """Rebuild the data in one pass over the scores, and write it to the staging folder."""
    sample_bytes = sum(blank.nbytes for blank in blanks.values())
    # A block's values are in memory three times at most: as rebuilt, padded and encoded.
    layout = OnePass(scores, model.stacker.features.size, 3 * sample_bytes).plan(resources)
    rows = max(min(_CHUNK_BYTES // sample_bytes, layout.read_plans[ROWS].grid.cells), 1)
    steps = cut(scores.samples, [], rows, rows).steps
    arrays = SampleArrays.create(workspace.staging, blanks, scores.samples, steps)
    Executor(scores, layout, resources, workspace.scratch).run(single(Rebuilding(model, arrays)))


def _blanks(model: Model, single_precision: list[str]) -> dict[str, xr.Variable]:
    """One sample of NaN for each variable."""
    samples, blanks = model.stacker.samples.dims, {}
    for name, axes in model.rebuilt_features.by_variable.items():
        shape = (1,) * len(samples) + axes.shape
        values = np.full(shape, np.nan, "f4" if name in single_precision else "f8")
        blanks[name] = xr.Variable((*samples, *axes.dims), values, axes.attrs)
    return blanks


def _scores_matrix(model: Model, result: xr.Dataset) -> DataMatrix:
    """The stored scores as a data matrix, whose features are the model's components."""
    samples = model.stacker.samples
    array = LazyArray(result["scores"].variable)
    sizes = samples.sizes | {"_component": len(model.components)}
    indexers: dict[str, Indexer] = {dim: range(n) for dim, n in sizes.items()}
    field = Field("scores", array, Packing(), indexers, samples.sizes, ("_component",))
    return DataMatrix(samples.sizes, (field,), extras=step_times(model.steps, samples))


@dataclass(frozen=True)
class Rebuilding(Reduction[None]):
    """The pass that turns each block of scores into a chunk of the output. It sums nothing."""

    model: Model
    target: SampleArrays
    label = "rebuilding"

    @property
    def options(self) -> PassOptions:
        is_written = partial(self.target.has_chunks, self.target.arrays, 0)
        return PassOptions(self.target.grid, resumable=False, is_written=is_written)

    def start(self, matrix: DataMatrix) -> None:
        return None

    def add(self, summary: None, block: Block) -> None:
        features = self.model.stacker.features
        out = {
            name: np.empty((len(block.rows), axes.size), self.target.arrays[name].dtype)
            for name, axes in features.by_variable.items()
        }
        for tile in block.tiles(rows=tile_rows(features.size)):
            values = self.model.rebuild(tile.x, tile.extras)
            for name, span in features.spans.items():
                out[name][tile.at] = values[:, span]
        self.target.write(block.region, out)

    def merge(self, first: None, second: None) -> None:
        return None

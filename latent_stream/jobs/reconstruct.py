"""The reconstruct job: the data rebuilt from the stored scores."""

from __future__ import annotations

from dataclasses import dataclass, replace

import xarray as xr

from latent_stream.config import Compute
from latent_stream.engine.executor import Executor
from latent_stream.engine.reduction import ROWS, single
from latent_stream.engine.resources import Resources, cluster_client
from latent_stream.errors import InputError
from latent_stream.io.arrays import LazyArray
from latent_stream.io.packing import Packing
from latent_stream.jobs.data_output import KIND, Writing, blank_samples, publish_data
from latent_stream.jobs.running import Outcome, check_file_output
from latent_stream.matrix.chunk_grid import cut
from latent_stream.matrix.data_matrix import Block, DataMatrix, tile_rows
from latent_stream.matrix.field import Field, Indexer
from latent_stream.model.arrays import SampleArrays
from latent_stream.model.fitted import Model
from latent_stream.model.opening import open_model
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
    blanks = blank_samples(
        stacker.samples, model.rebuilt_features, trained_header["stored_as_float32"]
    )
    with claim(output, [source], KIND) as workspace, cluster_client(compute) as client:
        check_file_output(workspace.output, stacker, trained_header)
        _write_values(model, matrix, blanks, workspace, Resources.of(compute, client))
        header = publish_data(
            model, stacker.samples, workspace, model_id=trained_header["model_id"], notes=notes
        )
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
    if resources.client is None and (field := scores.x[0]).nbytes < layout.spare // 2:
        # A stored chunk of scores serves many chunks of the output, and is then read only once.
        sizes = {dim: len(indexer) for dim, indexer in field.indexers.items()}
        hold = {0: cut(sizes, [field], 1, _CHUNK_BYTES // field.dtype.itemsize)}
        layout = replace(layout, hold=hold, spare=layout.spare - field.nbytes)
    arrays = SampleArrays.create(workspace.staging, blanks, scores.samples, steps)
    Executor(scores, layout, resources, workspace.scratch).run(single(Rebuilding(arrays, model)))


def _scores_matrix(model: Model, result: xr.Dataset) -> DataMatrix:
    """The stored scores as a data matrix, whose features are the model's components."""
    samples = model.stacker.samples
    array = LazyArray(result["scores"].variable)
    sizes = samples.sizes | {"_component": len(model.components)}
    indexers: dict[str, Indexer] = {dim: range(n) for dim, n in sizes.items()}
    field = Field("scores", array, Packing(), indexers, samples.sizes, ("_component",))
    return DataMatrix(samples.sizes, (field,), extras=step_times(model.steps, samples))


@dataclass(frozen=True)
class Rebuilding(Writing):
    """Rebuilds each block of scores. It counts nothing."""

    model: Model
    label = "rebuilding"

    def add(self, summary: int, block: Block) -> int:
        features, out = self.model.stacker.features, self.empty_chunk(block)
        for tile in block.tiles(rows=tile_rows(features.size)):
            values = self.model.rebuild(tile.x, tile.extras)
            for name, span in features.spans.items():
                out[name][tile.at] = values[:, span]
        self.target.write(block.region, out)
        return summary

"""Writing an output that has the shape of the data, as `reconstruct` and `fill` do."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.engine.reduction import PassOptions, Reduction
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.data_matrix import Block, DataMatrix
from latent_stream.model.arrays import SampleArrays
from latent_stream.model.fitted import Model
from latent_stream.model.writing import new_header, publish_dataset
from latent_stream.storage.publish import Workspace

KIND = "reconstruction"
"""The kind of result that both outputs are."""


def blank_samples(
    samples: Coordinates, features: Columns, single_precision: Iterable[str]
) -> dict[str, xr.Variable]:
    """One sample of NaN for each variable."""
    blanks = {}
    for name, axes in features.by_variable.items():
        shape = (1,) * len(samples.dims) + axes.shape
        values = np.full(shape, np.nan, "f4" if name in single_precision else "f8")
        blanks[name] = xr.Variable((*samples.dims, *axes.dims), values, axes.attrs)
    return blanks


@dataclass(frozen=True)
class Writing(Reduction[int]):
    """A pass that turns each block into a chunk of the output. Its summary is a count."""

    target: SampleArrays

    @property
    def options(self) -> PassOptions:
        is_written = partial(self.target.has_chunks, self.target.arrays, 0)
        return PassOptions(self.target.grid, resumable=False, is_written=is_written)

    def start(self, matrix: DataMatrix) -> int:
        return 0

    def merge(self, first: int, second: int) -> int:
        return first + second

    def empty_chunk(self, block: Block) -> dict[str, np.ndarray]:
        """Room for the block's values of each variable, with a row for each sample."""
        n_dims = len(block.matrix.samples)
        return {
            name: np.empty((len(block.rows), math.prod(array.shape[n_dims:])), array.dtype)
            for name, array in self.target.arrays.items()
        }


def publish_data(
    model: Model, samples: Coordinates, workspace: Workspace, **facts: Any
) -> dict[str, Any]:
    """Add the labels to the staged values, publish them, and return the header with its `facts`."""
    all_axes = [samples, *model.stacker.features.by_variable.values()]
    coords = {name: coord for axes in all_axes for name, coord in axes.with_bounds.items()}
    header = new_header(
        KIND,
        method=model.method.name,
        n_components=len(model.components),
        n_samples=samples.size,
        n_features=model.stacker.features.size,
        sample_dims=samples.dims,
        **facts,
    )
    labels = xr.Coordinates(coords, indexes={})
    publish_dataset(xr.Dataset(coords=labels, attrs={"latent_stream": header}), workspace)
    return header

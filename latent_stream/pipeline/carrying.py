"""What an output of `apply` keeps from the one before it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
import zarr

from latent_stream.data import labels
from latent_stream.data.frame import Frame
from latent_stream.data.inputs import Inputs
from latent_stream.errors import InputError
from latent_stream.results.arrays import SampleArrays
from latent_stream.results.naming import read_naming
from latent_stream.results.store import open_result
from latent_stream.storage.location import Location


@dataclass(frozen=True)
class Carried:
    """The new output is the old samples that the input no longer has, then the input's.

    Positions count along the leading sample dimension.
    """

    samples: Frame
    """Of the new output."""
    sources: np.ndarray | range = range(0)
    """For the new output's first positions, the old ones that they are copied from."""
    offset: int = 0
    """Where the input's samples begin."""
    n_known: int = 0
    """How many of the input's first positions the old output had judged."""

    @property
    def begin(self) -> int:
        """The first position of the input that must be scored."""
        return len(self.sources) - self.offset

    def copy(self, output: Location, target: SampleArrays) -> None:
        """Whole chunks that stay where they are get linked; other values are copied."""
        for name, array in target.arrays.items() if len(self.sources) else ():
            step, linked = array.chunks[0], 0
            if not (output / name).exists():
                continue
            old = zarr.open_array(output.zarr_store(), path=name, mode="r")
            if (
                isinstance(self.sources, range)
                and not self.sources.start
                and old.chunks == array.chunks
            ):
                linked = len(self.sources) // step
                keys = [key for key, _ in (output / name).listing() if key.startswith("c/")]
                (output / name).copy_keys(
                    [k for k in keys if int(k.split("/")[1]) < linked], target.location / name
                )
            for start in range(linked * step, len(self.sources), step):
                rows = self.sources[start : start + step]
                which = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
                array[start : start + len(rows)] = old.oindex[which]


def carried_over(
    output: Location, header: dict[str, Any] | None, model_id: str, inputs: Inputs
) -> Carried:
    """Nothing is carried where the model has changed."""
    samples, table = inputs.samples, inputs.table
    if header is None or header.get("model_id") != model_id:
        return Carried(samples)
    old, lead = read_naming(open_result(output)).samples, table.lead
    if old.dims != samples.dims or not all(
        _same_axis(old, samples, dim) for dim in samples.dims[1:]
    ):
        raise InputError(
            f"{output} holds this model's scores for other sample dimensions or labels "
            f"({old.sizes}). Choose another output, or pass --full to replace it."
        )
    covered = header["covered"]
    settled, offset = covered["settled"], covered["offset"]
    holds = (
        0 < settled <= samples.sizes[lead]
        and covered["stamp"]
        and covered["stamp"] == table.stamp(settled)
    )
    old_labels, new_labels = old.labels(lead), samples.labels(lead)
    n_known = old.sizes[lead] - offset
    if old_labels is None or new_labels is None:
        is_same = holds or not settled
        return Carried(
            samples, range(offset, offset + settled * bool(holds)), 0, n_known * bool(is_same)
        )
    lacking = np.flatnonzero(~labels.among(old_labels, new_labels, f"'{lead}' with {output}"))
    n_known = labels.common_start(old_labels[offset:], new_labels)
    reused = settled if holds and n_known >= settled else 0
    sources = labels.as_range(np.concatenate([lacking, np.arange(offset, offset + reused)]))
    if not reused and settled and n_known >= settled:
        n_known = 0  # old samples were rewritten
    elif not n_known:
        known = labels.among(new_labels, old_labels, f"'{lead}' with {output}")
        n_known = int(np.argmin(np.append(known, False)))
    return Carried(
        _joined(old, lacking, samples) if lacking.size else samples, sources, len(lacking), n_known
    )


def _same_axis(old: Frame, new: Frame, dim: str) -> bool:
    return old.sizes[dim] == new.sizes[dim] and np.array_equal(old.labels(dim), new.labels(dim))  # type: ignore[arg-type]


def _joined(old: Frame, positions: np.ndarray, new: Frame) -> Frame:
    """Coordinates along the leading dimension survive where both sides have them."""
    lead, coords = new.dims[0], {}
    for name, coord in new.coords.items():
        if lead not in coord.dims:
            coords[name] = coord
        elif name in old.coords and old.coords[name].dims == coord.dims:
            parts = [old.coords[name].compute().isel({lead: positions}), coord.compute()]
            if coord.dtype.kind in "UST":
                parts = [part.astype(object) for part in parts]
            coords[name] = xr.Variable.concat(parts, lead)
    return replace(new, sizes={**new.sizes, lead: len(positions) + new.sizes[lead]}, coords=coords)

"""Values per sample, handed back in the kind of container that the samples came in."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import pandas as pd
import xarray as xr

from latent_stream.data.frame import Columns, Frame
from latent_stream.estimators import containers
from latent_stream.estimators.containers import PANDAS, XARRAY


@dataclass(frozen=True)
class Answers:
    given: Any
    samples: Frame

    def coords(self, taken: Collection[str]) -> xr.Dataset:
        """The samples' coordinates. As in a result, a name that is taken gets the suffix `_x`."""
        if isinstance(self.given, XARRAY):
            coords, dims = self.given.coords, set(self.samples.dims)
            others = [name for name, c in coords.variables.items() if not set(c.dims) <= dims]
            own = coords.to_dataset().drop_vars(others)
        else:
            own = xr.Dataset(coords=self.samples.coords).load()
        clashes = {name: f"{name}_x" for name in (*own.coords, *own.dims) if name in taken}
        return own.rename(clashes) if clashes else own

    def shaped(self, values: Any, columns: Columns, names: Any = None) -> Any:
        """`values` has the sample dimensions, then the flat columns. `names` head a data frame."""
        (name, frame), *others = columns.frames.items()
        if containers.is_labelled(self.given):
            return self._labelled(values, columns)
        if not isinstance(self.given, PANDAS):
            return values if others else values.reshape(len(values), *frame.shape)
        if not (frame.dims or others):
            return pd.Series(values[:, 0], self.given.index, name=name)
        names = containers.column_names(columns) if names is None else names
        return pd.DataFrame(values, self.given.index, names, copy=False)

    def _labelled(self, values: Any, columns: Columns) -> xr.DataArray | xr.Dataset:
        claimed = {
            *columns.frames,
            *(dim for frame in columns.frames.values() for dim in frame.dims),
        }
        base = self.coords(claimed)
        dims = [f"{dim}_x" if dim in claimed else dim for dim in self.samples.dims]
        variables = containers.split(values, columns, dims)
        own: dict[str, xr.Variable] = {}
        for name, frame in columns.frames.items():
            variables[name].attrs = dict(frame.attrs)
            own |= {key: coord.copy() for key, coord in frame.coords.items()}
        out = base.assign_coords({k: v for k, v in own.items() if k not in base.coords})
        out = out.assign(variables)
        return out if len(variables) > 1 else out[next(iter(variables))]

"""Local NetCDF files, one or several, opened without reading their data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import netCDF4
import numpy as np
import xarray as xr
from xarray.backends.netCDF4_ import NETCDF4_PYTHON_LOCK

from latent_stream.data.arrays import Concatenated, Selection, Stored, regular_edges
from latent_stream.data.packing import Packing
from latent_stream.data.source import UNDECODED, Source, decode, default_sample_dims
from latent_stream.errors import InputError
from latent_stream.storage.location import Location


class NetcdfArray(Stored):
    """Each read opens the file anew, so that no chunk cache outlives it."""

    def __init__(self, path: str, name: str, variable: xr.Variable, stamp: str) -> None:
        self.path, self.name, self._stamp = path, name, stamp
        self.shape, self.dtype = variable.shape, variable.dtype.newbyteorder("=")
        chunks = variable.encoding.get("chunksizes")
        self.edges = (
            tuple(map(regular_edges, self.shape, chunks)) if chunks else (None,) * variable.ndim
        )

    def read(self, selection: Selection) -> np.ndarray:
        try:
            with NETCDF4_PYTHON_LOCK, netCDF4.Dataset(self.path) as file:
                variable = file[self.name]
                variable.set_auto_maskandscale(False)
                if self.edges and self.edges[0] is not None:
                    variable.set_var_chunk_cache(size=0)
                return np.asarray(variable[selection or ...], self.dtype)
        except RuntimeError as error:
            raise InputError(
                f"'{self.name}' in {self.path} is damaged ({error}). Restore the file."
            ) from error

    def stamp(self, axis: int = 0, stop: int | None = None) -> str:
        return f"{self._stamp}:{self.name}"

    def settled(self, axis: int) -> int:
        return 0

    def was_rewritten(self, axis: int) -> bool:
        return file_stamp(self.path) != self._stamp


def file_stamp(path: str) -> str:
    return str(list(Location(path).listing()))


class NetcdfSource(Source):
    """One file, or several joined along the first sample dimension in the order of its labels."""

    def __init__(self, name: str, paths: list[str], sample_dims: Sequence[str] | None) -> None:
        paths.sort(key=lambda p: [int(s) if s.isdigit() else s for s in re.split(r"(\d+)", p)])
        self.stamps = {path: file_stamp(path) for path in paths}
        self.files = {path: _open_netcdf(path) for path in paths}
        first = self.files[paths[0]]
        self.dim = None
        if len(paths) > 1:
            dims = [str(dim) for dim in first.dims]
            self.dim = (sample_dims or default_sample_dims(dims, name))[0]
            self._check_alike(paths[0])
            if self.dim in first.variables and first[self.dim].dtype.kind in "iuf":
                starts = {p: decode(f.variables[self.dim]).values for p, f in self.files.items()}
                self.files = {p: self.files[p] for p in sorted(paths, key=lambda p: starts[p][0])}
        super().__init__(name, first)

    def _check_alike(self, first_path: str) -> None:
        first = self.files[first_path]
        for path, file in self.files.items():
            if not file.sizes.get(self.dim):
                raise InputError(f"{path} has no samples along '{self.dim}' to join it by.")
            for name, variable in first.variables.items():
                if self.dim in variable.dims:
                    same = name in file.variables and self._form(
                        file.variables[name]
                    ) == self._form(variable)
                else:
                    same = name not in first.coords or variable.equals(file.variables.get(name))
                if not same:
                    raise InputError(
                        f"'{name}' differs between {first_path} and {path} in its grid or units. "
                        "Files that are joined must agree."
                    )
            file.close()

    def _form(self, variable: xr.Variable) -> tuple[Any, ...]:
        """What must agree from file to file. Time units may differ: each file is decoded alone."""
        units = str(variable.attrs.get("units"))
        sizes = [(dim, dim == self.dim or size) for dim, size in variable.sizes.items()]
        return sizes, "since" in units or units

    def _holders(self, name: str) -> list[str]:
        return list(self.files)[: None if self.dim in self.variables[name].dims else 1]

    def _stored(self, name: str, absent_is_missing: bool) -> tuple[Stored, Packing]:
        variables = {path: self.files[path].variables[name] for path in self._holders(name)}
        parts = [NetcdfArray(p, name, v, self.stamps[p]) for p, v in variables.items()]
        packings = [Packing.of(_with_default_fill(v), v.dtype) for v in variables.values()]
        if len(parts) == 1:
            return parts[0], packings[0]
        joined = Concatenated(parts, packings, self.variables[name].dims.index(self.dim))
        return joined, joined.packing

    def _decoded(self, name: str) -> xr.Variable:
        parts = []
        for path in self._holders(name):
            with self.files[path] as file:
                parts.append(decode(file.variables[name]).load())
        joined = xr.Variable.concat(parts, self.dim) if len(parts) > 1 else parts[0]
        if name == self.dim and joined.dtype.kind in "MO" and not joined.to_index().is_unique:
            raise InputError(f"The files of {self.name} overlap in '{name}'. Narrow the glob.")
        return joined


def _with_default_fill(variable: xr.Variable) -> dict[Any, Any]:
    """NetCDF fills unwritten cells with a default even where no attribute says so."""
    if variable.dtype.kind in "iuf" and variable.dtype.itemsize >= 4:
        return {"_FillValue": netCDF4.default_fillvals[variable.dtype.str[1:]], **variable.attrs}
    return variable.attrs


def _open_netcdf(path: str) -> xr.Dataset:
    try:
        with xr.open_dataset(path, engine="netcdf4", **UNDECODED) as dataset:
            return dataset
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} is neither a Zarr store nor a readable NetCDF file ({error}). "
            "Turn a table into Zarr with `latent-stream import`."
        ) from error

"""NumPy, Dask and pandas objects as the labelled arrays that the jobs read."""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Sequence
from typing import Any

import dask
import fsspec
import numpy as np
import pandas as pd
import xarray as xr
import zarr
from sklearn.utils import check_array
from zarr.abc.store import Store

from latent_stream.coords import labels
from latent_stream.errors import InputError
from latent_stream.matrix.coordinates import Columns, Coordinates

XARRAY = (xr.DataArray, xr.Dataset)
PANDAS = (pd.DataFrame, pd.Series)
STORES = (str, os.PathLike, Store, fsspec.FSMap, zarr.Array, zarr.Group)


def is_labelled(data: Any) -> bool:
    """Whether the data names its own dimensions."""
    return isinstance(data, XARRAY) or is_store(data)


def is_store(data: Any) -> bool:
    """Whether the data is a store, or a list of files, globs and stores.

    A list of strings may also be class labels, so the first must be a URL or have a suffix and a
    match on the disk.
    """
    if not isinstance(data, list | tuple) or not data:
        return isinstance(data, STORES)
    first = data[0]
    if not isinstance(first, str):
        return isinstance(first, os.PathLike)
    has_suffix = bool(os.path.splitext(first)[1])
    return "://" in first or (has_suffix and bool(glob.glob(os.path.expanduser(first))))


def openable(data: Any) -> Any:
    """Labelled data in a form that `open_source` takes."""
    if isinstance(data, zarr.Group) and data.path:
        raise InputError(
            f"The group '{data.path}' is not the root of its store. Give its path, or open it "
            "with xarray.open_zarr."
        )
    if isinstance(data, zarr.Array | zarr.Group):
        return data.store_path if data.path else data.store
    return os.fspath(data) if isinstance(data, os.PathLike) else data


def refuse_persisted(*given: Any) -> None:
    """Refuse Dask data that was persisted on a cluster.

    A pass computes each block inside its own task, from where the cluster's futures cannot be
    reached.
    """
    distributed = sys.modules.get("distributed")
    if distributed and any(dask.is_dask_collection(d) and distributed.futures_of(d) for d in given):
        raise InputError(
            "Data that was persisted on a cluster cannot be read block by block. Give it as it "
            "was before persist(), or write it to a Zarr store."
        )


def numbers(data: Any, name: str, *, matrix: bool = True, min_samples: int = 1) -> Any:
    """`data` as a NumPy or Dask array with NaN in its gaps, copied only where it must be."""
    if dask.is_dask_collection(data):
        return _dask_numbers(data, name, matrix)
    if np.ma.isMaskedArray(data):
        data = _filled(data)
    if isinstance(data, PANDAS):
        data = _pandas_numbers(data, name)
    try:
        return check_array(
            np.asarray(data) if isinstance(data, np.matrix) else data,
            ensure_all_finite=False,
            ensure_2d=matrix,
            allow_nd=True,
            ensure_min_samples=min_samples,
            input_name=name,
        )
    except ValueError as error:
        raise InputError(str(error)) from None


def _filled(values: np.ndarray) -> np.ndarray:
    if not np.ma.is_masked(values):
        return np.asarray(values)
    return np.ma.filled(values.astype(np.promote_types(values.dtype, np.float32)), np.nan)


def _dask_numbers(data: Any, name: str, matrix: bool) -> Any:
    from dask.array.utils import meta_from_array

    if not hasattr(data, "chunks") or np.isnan(data.shape).any():
        raise InputError(
            f"The chunk sizes of {name} are unknown. Call compute_chunk_sizes() on a Dask array, "
            "or to_dask_array(lengths=True) on a Dask data frame."
        )
    if matrix and data.ndim < 2:
        raise InputError(f"{name} has no feature axis. Reshape it to (samples, features).")
    if np.ma.isMaskedArray(meta_from_array(data)):
        dtype = np.promote_types(data.dtype, np.float32)
        return data.astype(dtype).map_blocks(_filled, meta=np.empty((0,) * data.ndim, dtype))
    return data


def _pandas_numbers(data: pd.DataFrame | pd.Series, name: str) -> np.ndarray:
    dtypes = set(data.dtypes) if data.ndim == 2 else {data.dtype}
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes):
        return data.to_numpy()
    table = pd.DataFrame(data).infer_objects()
    for column, dtype in table.dtypes.items():
        if dtype.kind not in "biuf":
            raise InputError(
                f"The column '{column}' of {name} holds {dtype} values, not real numbers. "
                "Convert it, drop it or make it the index."
            )
    return table.to_numpy(np.float64, na_value=np.nan).reshape(data.shape)


def class_labels(data: Any) -> np.ndarray:
    """One label per sample, with NaN or None for the unlabelled."""
    if np.ma.is_masked(data) and data.dtype.kind in "biuf":
        return _filled(data)
    if np.ma.is_masked(data):
        return np.where(data.mask, np.array(None), data.data.astype(object))
    if isinstance(data, PANDAS) and np.any(data.isna()):
        return data.astype(object).to_numpy(na_value=None)
    return np.asarray(data)


def index_labels(index: pd.Index) -> np.ndarray:
    """An index as labels of one type that a store can hold. Times with a zone become UTC."""
    if isinstance(index, pd.PeriodIndex):
        index = index.to_timestamp()
    if isinstance(index, pd.DatetimeIndex) and index.tz is not None:
        index = index.tz_convert(None)
    values = np.asarray(index)
    if (
        values.dtype != object
        or isinstance(index, xr.CFTimeIndex)
        or index.inferred_type == "string"
    ):
        return values
    if index.inferred_type == "date":
        return np.asarray(pd.to_datetime(index))
    values = np.asarray(pd.Index(values, tupleize_cols=False).infer_objects())
    return values if values.dtype != object else np.array([str(v) for v in values], object)


def index_coords(index: pd.Index, dim: str) -> dict[str, xr.Variable]:
    """The index as the labels of `dim`, and each named level as a coordinate."""
    levels = {
        name: index.get_level_values(i)
        for i, name in enumerate(index.names)
        if isinstance(name, str) and name != dim
    }
    return {name: xr.Variable(dim, index_labels(i)) for name, i in ({dim: index} | levels).items()}


def feature_labels(columns: Columns) -> np.ndarray | None:
    """The labels of the columns, where they all lie along one dimension."""
    coordinates, *others = columns.by_variable.values()
    return (
        coordinates.labels(coordinates.dims[0])
        if len(coordinates.dims) == 1 and not others
        else None
    )


def column_names(columns: Columns) -> np.ndarray:
    """The column names of a data frame that holds these features or responses."""
    found = feature_labels(columns)
    if found is not None:
        return found
    return np.array([columns.describe(i) for i in range(columns.size)], object)


def take_columns(table: pd.DataFrame, names: Sequence[Any] | np.ndarray, why: str) -> pd.DataFrame:
    """The columns of these names, in that order. `why` says in an error what asked for them."""
    wanted, offered = index_labels(pd.Index(names)), index_labels(table.columns)
    if wanted.dtype.kind in "iuf" and offered.dtype == object:  # such as wavelengths in a CSV
        offered = np.asarray(pd.to_numeric(offered, errors="coerce"))
    elif wanted.dtype == object and not labels.is_time(wanted):
        offered = offered.astype(str)
    found = np.asarray(labels.pair(wanted, offered, f"the columns with {why}"))
    if (found < 0).any():
        raise InputError(
            f"The data frame lacks {int((found < 0).sum())} column(s) of {why}, such as "
            f"'{labels.show(wanted[found.argmin()])}'. Add them, or to go by position pass "
            "its to_numpy()."
        )
    return table if np.array_equal(found, range(len(offered))) else table.iloc[:, found]


def split(values: Any, columns: Columns, dims: Sequence[str]) -> dict[str, xr.Variable]:
    """An array whose last axis runs over the flat columns, as their variables."""
    rows = values.shape[: len(dims)]
    return {
        name: xr.Variable(
            (*dims, *coordinates.dims),
            values[..., columns.spans[name]].reshape(*rows, *coordinates.shape),
        )
        for name, coordinates in columns.by_variable.items()
    }


def dataset(variables: dict[str, xr.Variable], coords: dict[str, xr.Variable]) -> xr.Dataset:
    """A Dataset of the variables, leaving out any coordinate whose name is already in use.

    It has no xarray indexes, which take time to build and which pairing by label does not use.
    """
    taken = {*variables, *(dim for variable in variables.values() for dim in variable.dims)}
    coords = {k: v for k, v in coords.items() if k not in taken or v.dims == (k,)}
    return xr.Dataset(variables, xr.Coordinates(coords, indexes={}) if coords else None)


class Rows(Coordinates):
    """The samples of an array or a data frame, whose dimension has no name of its own."""

    @classmethod
    def of(cls, data: Any, dim: str, size: int) -> Rows:
        return cls({dim: size}, index_coords(data.index, dim) if isinstance(data, PANDAS) else {})

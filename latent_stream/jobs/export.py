"""The export job: a result as one file, in the format that its suffix names."""

from __future__ import annotations

import os
from typing import Any

import xarray as xr

from latent_stream.config import Compute
from latent_stream.config_file import check_config
from latent_stream.engine.budget import refuse, room_for
from latent_stream.engine.resources import Resources
from latent_stream.errors import InputError
from latent_stream.jobs.running import training_locations
from latent_stream.model.checksums import model_checksums
from latent_stream.model.export import needed_bytes, publish_file, writer_for
from latent_stream.model.opening import open_result
from latent_stream.storage.location import Location
from latent_stream.storage.publish import claim
from latent_stream.storage.restarts import restarting
from latent_stream.storage.result_files import FORMATS


def export(
    result: Any,
    path: str | os.PathLike[str],
    *,
    table: str | None = None,
    memory: int | str | None = None,
) -> None:
    """Write a result as NetCDF, CSV, Parquet, a workbook or GeoTIFF, by the suffix of `path`.

    Parameters
    ----------
    result : fitted estimator, xarray.Dataset, path or URL
        A model, or an output of ``apply`` or ``reconstruct``.
    path : path or URL
        It ends in .nc, .csv, .parquet, .xlsx or .tif. An earlier export there is replaced whole.
    table : str, optional
        The one table to write, such as "features". By default CSV and Parquet hold the samples,
        and a workbook holds every table.
    memory : int or str, optional
        The memory budget, as ``compute.memory``.

    Examples
    --------
    >>> import numpy as np, latent_stream
    >>> x = np.random.default_rng(0).normal(size=(20, 4))
    >>> latent_stream.export(latent_stream.PCA(2).fit(x), "pca.nc")
    >>> latent_stream.load("pca.nc").transform(x).shape
    (20, 2)
    """
    output, compute = Location.parse(path), check_config({"compute": {"memory": memory}}).compute
    if writer_for(output.resolve()) is None:
        raise InputError(f"The suffix of {output} names no format. Use {', '.join(FORMATS)}.")
    restarting(lambda: _run(result, output, table, compute))


def _run(given: Any, output: Location, table: str | None, compute: Compute) -> None:
    inputs = [Location.parse(given)] if isinstance(given, str | os.PathLike) else []
    result = open_result(given) if inputs else _with_checksums(getattr(given, "result_", given))
    header = {k: v for k, v in result.attrs["latent_stream"].items() if k != "contents"}
    needed, resources = needed_bytes(result, output.resolve(), table), Resources.of(compute)
    if needed > room_for(resources, 0):
        refuse(resources, lambda more: needed <= room_for(more, 0), "write another format")
    with claim(output, [*inputs, *training_locations(header)], header["kind"]) as workspace:
        publish_file(result.assign_attrs(latent_stream=header), workspace, table)


def _with_checksums(result: Any) -> xr.Dataset:
    """A result in memory, with the header that it would have in a store."""
    header = result.attrs.get("latent_stream") if isinstance(result, xr.Dataset) else None
    if not isinstance(header, dict):
        raise InputError(
            f"This {type(result).__name__} is not a result. Give a fitted estimator, the Dataset "
            "that `fit` returned, or the path of a result."
        )
    checksums = {"checksums": model_checksums(result)} if header["kind"] == "model" else {}
    return result.assign_attrs(latent_stream=header | checksums)

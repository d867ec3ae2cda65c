"""Opening a GRIB file with cfgrib's back end for xarray."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.errors import InputError, missing_extra
from latent_stream.terminal import get_logger

log = get_logger(__name__)

_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("mask_and_scale", "decode_times", "decode_timedelta", "cache"), False),
    "errors": "raise",  # cfgrib would otherwise skip damaged messages, and whole variables
}


def open_grib(path: str) -> tuple[xr.Dataset, Callable[[], None]]:
    """All the file's variables, under cfgrib's names. cfgrib keeps no file open."""
    try:
        import cfgrib
        import eccodes
    except ImportError:
        raise missing_extra(f"{path} is a GRIB file. Reading it", "grib") from None
    try:
        # cfgrib would keep its index of the messages beside the file.
        with tempfile.TemporaryDirectory() as folder:
            indexed = {"indexpath": folder + "/{short_hash}.idx"}
            cubes = _hypercubes(path, indexed)
            cubes = [own for cube in cubes for own in _as_series(path, cube, indexed)]
        with open(path, "rb") as file:
            n_messages = eccodes.codes_count_in_file(file)
    except (eccodes.CodesInternalError, cfgrib.DatasetBuildError, EOFError, KeyError) as error:
        raise InputError(
            f"{path} is not a readable GRIB file ({error}). Fetch it again."
        ) from error
    dataset = _side_by_side([_described(cube) for cube in cubes])
    n_fields = sum(
        v.size // math.prod(v.encoding["preferred_chunks"].values()) for v in dataset.values()
    )
    if n_messages > n_fields:
        log.warning(
            "%d message(s) of %s repeat the variable, level and time of another, and are not read.",
            n_messages - n_fields,
            path,
        )
    return dataset, lambda: None


def _open(path: str, **options: Any) -> xr.Dataset:
    from cfgrib.xarray_plugin import CfGribBackend

    return xr.open_dataset(path, engine=CfGribBackend, **_OPTIONS, **options)


def _hypercubes(path: str, indexed: dict[str, str]) -> list[xr.Dataset]:
    """The file as one Dataset, or as several where its variables differ in levels or times."""
    import cfgrib

    try:
        return [_open(path, indexpath="")]
    except cfgrib.DatasetBuildError:
        options = dict(_OPTIONS)
        return cfgrib.open_datasets(path, indexed | {"errors": options.pop("errors")}, **options)


def _as_series(path: str, cube: xr.Dataset, indexed: dict[str, str]) -> list[xr.Dataset]:
    """Forecasts whose steps follow on from each other, as ERA5's rain does, along one `time`."""
    if not {"time", "step"} <= set(cube.dims):
        return [cube]
    steps = np.unique(np.diff(np.sort(cube["valid_time"].values, axis=None)))
    if len(steps) > 1 or not steps[0]:
        return [cube]
    series = []
    for variable in cube.data_vars.values():
        keys = {
            key: variable.attrs[f"GRIB_{key}"] for key in ("paramId", "typeOfLevel", "stepType")
        }
        own = _open(path, filter_by_keys=keys, time_dims=["valid_time"], **indexed)
        series.append(own.rename(valid_time="time"))
    return series


def _described(cube: xr.Dataset) -> xr.Dataset:
    """The Dataset with one time coordinate if it holds analyses, and with a message as a chunk."""
    if "step" in cube.coords and not cube["step"].values.any():
        cube = cube.drop_vars(["step", "valid_time"], errors="ignore")
    if "step" not in cube.coords and "time" in cube.coords:
        cube["time"].attrs.update(standard_name="time", long_name="time")
    for variable in cube.data_vars.values():
        grid = variable.dims[-1:] if variable.dims[-1] == "values" else variable.dims[-2:]
        chunks = {dim: n if dim in grid else 1 for dim, n in variable.sizes.items()}
        variable.encoding = {"preferred_chunks": chunks}
    return cube


def _side_by_side(cubes: list[xr.Dataset]) -> xr.Dataset:
    """One Dataset. Where two cubes mean different things by one name, the later one's is longer.

    A coordinate gains the name of the cube's first variable, and a variable its type of level.
    """
    merged = xr.Dataset(attrs=cubes[0].attrs)
    for cube in sorted(cubes, key=lambda cube: -len(cube.data_vars)):
        names = {n: f"{n}_{v.attrs['GRIB_typeOfLevel']}" for n, v in cube.items() if n in merged}
        cube = cube.rename(names)
        first = min(map(str, cube.data_vars))
        ours, theirs = cube.variables, merged.variables
        differing = [n for n in cube.coords if n in theirs and not ours[n].equals(theirs[n])]
        differing += [d for d, n in cube.sizes.items() if merged.sizes.get(d, n) != n]
        cube = cube.rename({name: f"{name}_{first}" for name in differing})
        for variable in cube.data_vars.values():
            variable.attrs["coordinates"] = " ".join(map(str, cube.coords))
            sides = variable.encoding["preferred_chunks"].values()
            variable.encoding["preferred_chunks"] = dict(zip(variable.dims, sides, strict=True))
        merged = merged.merge(cube, compat="override", join="exact", combine_attrs="override")
    return merged

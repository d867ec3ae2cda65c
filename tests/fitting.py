"""Short ways for tests to make stores and run fits."""

import warnings

import numpy as np
import xarray as xr

from latent_stream.config_file import check_config, load_config
from latent_stream.jobs.fit import fit_in_memory, run_fit


def labelled(values, name="x", dims=("sample", "feature")):
    if isinstance(values, xr.DataArray | xr.Dataset):
        return values
    return xr.DataArray(values, dims=dims[: np.ndim(values)], name=name)


def fit(
    data, responses=None, *, x=None, y=None, validation=None, compute=None, limits=None, **model
):
    """The result Dataset for arrays, xarray objects or stores. Keywords are the [model] keys."""
    sections = {"x": x or {}, "model": model, "compute": compute or {}, "validation": validation}
    sections["limits"] = limits or {}
    sections["significance"] = model.pop("significance", None)
    if responses is not None or y:
        sections["y"] = y or {}
    if isinstance(data, np.ndarray):
        data = labelled(data)
    if isinstance(responses, np.ndarray):
        responses = labelled(responses, "y", ("sample", "response"))
    return fit_in_memory(check_config(sections), data, responses)


def fit_store(source, output, **sections):
    """Run the fit job from one store to another, and load the result with plain xarray."""
    sections["x"] = {"store": str(source), **sections.get("x", {})}
    sections["output"] = {"store": str(output), **sections.get("output", {})}
    run_fit(load_config(sections))
    return load(output)


def load(path):
    with warnings.catch_warnings(action="error"):
        return xr.open_zarr(str(path), chunks=None).load()


def save(data, path, chunks=None, **options):
    """Write xarray data as Zarr, in `chunks` given by dimension."""
    data = labelled(data)
    data = (data if isinstance(data, xr.Dataset) else data.to_dataset()).drop_encoding()
    with warnings.catch_warnings(action="ignore"):
        (data.chunk(chunks) if chunks else data).to_zarr(str(path), **options)
    return str(path)


def header(result):
    return result.attrs["latent_stream"]


def planted(n, p, rank=4, noise=0.1, seed=0):
    """Rows with `rank` components of falling size, noise, and means away from zero."""
    rng = np.random.default_rng(seed)
    signal = (
        rng.standard_normal((n, rank)) * 3 * 0.7 ** np.arange(rank) @ rng.standard_normal((rank, p))
    )
    return signal + noise * rng.standard_normal((n, p)) + rng.uniform(5, 10, p)

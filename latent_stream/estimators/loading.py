"""A stored model as a fitted estimator."""

from __future__ import annotations

import os
from typing import Any

import xarray as xr

from latent_stream.config_file import stored_config
from latent_stream.estimators.job import per_sample, read_into_memory
from latent_stream.estimators.paired import CCA, MCA
from latent_stream.estimators.pca import PCA
from latent_stream.estimators.settings import arguments_of
from latent_stream.estimators.supervised import PCR, PLS, PLSDA
from latent_stream.model.fitted import Model
from latent_stream.model.kept import header_without_samples
from latent_stream.model.opening import open_model
from latent_stream.storage.location import Location
from latent_stream.storage.restarts import restarting

_ESTIMATORS = {cls._method: cls for cls in (PCA, PCR, PLS, PLSDA, MCA, CCA)}


def load(path: str | os.PathLike[str], *, scores: bool = True) -> Any:
    """Read a model that `save` or ``latent-stream fit`` wrote.

    It is read whole, so it stays the same if the store is replaced later.

    Parameters
    ----------
    path : path or URL
        The result store.
    scores : bool, default True
        False skips the variables that grow with the number of training samples.

    Returns
    -------
    PCA, PCR, PLS, PLSDA, MCA or CCA
        Fitted, and with the arguments that it was fitted with.

    Examples
    --------
    >>> import numpy as np, latent_stream
    >>> x = np.random.default_rng(0).normal(size=(20, 4))
    >>> latent_stream.PCA(2).fit(x).save("pca.zarr")
    >>> latent_stream.load("pca.zarr").transform(x).shape
    (20, 2)
    """

    def read() -> tuple[Model, xr.Dataset]:
        model, result = open_model(Location.parse(path))
        return model, read_into_memory(result if scores else _without_samples(result, model))

    model, result = restarting(read)
    estimator = _ESTIMATORS[model.config.model.method]()
    given = stored_config(result.attrs["latent_stream"]["config"])  # with any second field
    arguments = arguments_of(model.config.model_copy(update={"y": given.y}), estimator.get_params())
    return estimator.set_params(**arguments)._holding(result)


def _without_samples(result: xr.Dataset, model: Model) -> xr.Dataset:
    """The result as a fit with ``scores=False`` would have given it."""
    header = header_without_samples(result.attrs["latent_stream"])
    names = [*per_sample(result), *model.stacker.stored_samples.with_bounds]
    return result.drop_vars(names).assign_attrs(latent_stream=header)

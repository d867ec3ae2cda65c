"""The PCA estimator."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from latent_stream.estimators.base import LatentModel
from latent_stream.estimators.parameters import documented


@documented
class PCA(LatentModel):
    """Principal component analysis, or EOF analysis, of data that need not fit in memory.

    Parameters
    ----------
    n_components : int or float, default 10
        A count, or the fraction of the variance to explain. None past the rank is returned.
    {x}
    rotation : {"none", "varimax"}
        With varimax, `transform`, `components_` and the variances are the rotated ones.
    regress_y : bool, default False
        Regress a second field y on the scores, for `y_patterns`, `y_correlations` and `y_p_value`
        in `result_`. It does not change the components. `y_variables` implies it.
    {y}
    {y_field}
    {validation}
    {resampling}
    {rest}

    Attributes
    ----------
    result_ : xarray.Dataset
        Loadings, scores and diagnostics, with the labels of X.

    Examples
    --------
    >>> import numpy as np, xarray as xr
    >>> from latent_stream import PCA
    >>> values = np.random.default_rng(0).normal(size=(40, 3, 5))
    >>> field = xr.DataArray(values, {"lat": [0, 30, 60]}, ("time", "lat", "lon"))
    >>> model = PCA(2, area_weights="coslat").fit(field)
    >>> model.result_.loadings.dims
    ('component', 'lat', 'lon')
    >>> model.inverse_transform(model.transform(field)).shape
    (40, 3, 5)
    """

    _method = "pca"

    def __init__(
        self,
        n_components: int | float = 10,
        *,
        sample_dims: str | Sequence[str] | None = None,
        variables: str | Sequence[str] | None = None,
        select: Mapping[str, Any] | None = None,
        exclude: Mapping[str, Any] | None = None,
        mask: str | Mapping[str, Any] | None = None,
        resample: str | None = None,
        scale: str = "none",
        area_weights: str | Mapping[str, str] = "none",
        sample_weights: str | None = None,
        preprocess: Sequence[str | Mapping[str, Any]] | None = None,
        absent_chunks: str = "auto",
        window: int | str | None = None,
        rotation: str = "none",
        regress_y: bool = False,
        y_variables: str | Sequence[str] | None = None,
        y_select: Mapping[str, Any] | None = None,
        y_exclude: Mapping[str, Any] | None = None,
        y_mask: str | Mapping[str, Any] | None = None,
        y_scale: str = "none",
        y_area_weights: str | Mapping[str, str] = "none",
        y_preprocess: Sequence[str | Mapping[str, Any]] | None = None,
        y_resample: str | None = None,
        y_lead: int | str = 0,
        match: str | Mapping[str, str] = "exact",
        folds: int | str | Mapping[str, str] | None = None,
        scheme: str = "consecutive",
        buffer: int | str = 0,
        seed: int = 0,
        groups: str = "auto",
        stratify: bool = True,
        choose: str | None = None,
        bootstrap: int = 0,
        block_length: int | str = "auto",
        solver: str = "auto",
        missing: str = "impute",
        positive: Mapping[str, Any] | None = None,
        confidence: float = 0.95,
        limits_method: str = "held-out",
        consecutive: int | None = None,
        memory: int | str | None = None,
        threads: int | None = None,
        scheduler: str | None = None,
        scores: bool = True,
        keep: int = 7,
    ) -> None:
        self.n_components = n_components
        self.sample_dims = sample_dims
        self.variables = variables
        self.select = select
        self.exclude = exclude
        self.mask = mask
        self.resample = resample
        self.scale = scale
        self.area_weights = area_weights
        self.sample_weights = sample_weights
        self.preprocess = preprocess
        self.absent_chunks = absent_chunks
        self.window = window
        self.rotation = rotation
        self.regress_y = regress_y
        self.y_variables = y_variables
        self.y_select = y_select
        self.y_exclude = y_exclude
        self.y_mask = y_mask
        self.y_scale = y_scale
        self.y_area_weights = y_area_weights
        self.y_preprocess = y_preprocess
        self.y_resample = y_resample
        self.y_lead = y_lead
        self.match = match
        self.folds = folds
        self.scheme = scheme
        self.buffer = buffer
        self.seed = seed
        self.groups = groups
        self.stratify = stratify
        self.choose = choose
        self.bootstrap = bootstrap
        self.block_length = block_length
        self.solver = solver
        self.missing = missing
        self.positive = positive
        self.confidence = confidence
        self.limits_method = limits_method
        self.consecutive = consecutive
        self.memory = memory
        self.threads = threads
        self.scheduler = scheduler
        self.scores = scores
        self.keep = keep

    @property
    def singular_values_(self) -> np.ndarray:
        """(n_components,): the lengths of the training score vectors."""
        return np.sqrt(self.explained_variance_ * (self.n_samples_ - 1))

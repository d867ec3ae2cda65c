"""The MCA and CCA estimators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from latent_stream.estimators.base import LatentModel
from latent_stream.estimators.parameters import documented

_Steps = Sequence[str | Mapping[str, Any]] | None


class PairedModel(LatentModel):
    """A model whose components pair a pattern of X with a pattern of y."""

    def __init__(
        self,
        n_components: int = 10,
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
        preprocess: _Steps = None,
        absent_chunks: str = "auto",
        window: int | str | None = None,
        y_variables: str | Sequence[str] | None = None,
        y_select: Mapping[str, Any] | None = None,
        y_exclude: Mapping[str, Any] | None = None,
        y_mask: str | Mapping[str, Any] | None = None,
        y_resample: str | None = None,
        y_scale: str = "none",
        y_area_weights: str | Mapping[str, str] = "none",
        y_preprocess: _Steps = None,
        y_lead: int | str = 0,
        match: str | Mapping[str, str] = "exact",
        seed: int = 0,
        groups: str = "auto",
        bootstrap: int = 0,
        permutations: int = 0,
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
        self.y_variables = y_variables
        self.y_select = y_select
        self.y_exclude = y_exclude
        self.y_mask = y_mask
        self.y_resample = y_resample
        self.y_scale = y_scale
        self.y_area_weights = y_area_weights
        self.y_preprocess = y_preprocess
        self.y_lead = y_lead
        self.match = match
        self.seed = seed
        self.groups = groups
        self.bootstrap = bootstrap
        self.permutations = permutations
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

    def transform_pair(self, X: Any, y: Any, *, baseline: str = "training") -> tuple[Any, Any]:
        """The scores of new samples in X, and their scores in y.

        Parameters
        ----------
        X, y
            As for `fit`, and paired by label. A sample with a gap in y has no y scores.
        baseline : {"training", "own"}
            "own" takes the climatologies and trends from X and y.

        Returns
        -------
        tuple
            Each as `transform` gives it.
        """
        new = self._new(X, baseline=baseline)
        return self._scores(new, "scores"), self._scores(new.with_y(y), "y_scores")

    @property
    def y_components_(self) -> np.ndarray:
        """(n_components, n_responses): the loadings of y, with NaN at its masked cells."""
        return self._flat("y_loadings")

    @property
    def score_correlation_(self) -> np.ndarray:
        """(n_components,): the correlation of the paired scores of the training samples."""
        return self._flat("score_correlation")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required, tags.input_tags.allow_nan = (
            True,
            self.missing in ("impute", "drop"),
        )
        return tags


@documented
class MCA(PairedModel):
    """Maximum covariance analysis of two fields that need not fit in memory.

    Parameters
    ----------
    n_components : int, default 10
        The number of pairs.
    {x}
    {y}
    {resampling}
    {permutations}
    {rest}

    Attributes
    ----------
    result_ : xarray.Dataset
        Paired loadings, patterns and scores, with the labels of X and y.

    Examples
    --------
    >>> import numpy as np
    >>> from latent_stream import MCA
    >>> x = np.random.default_rng(0).normal(size=(30, 4))
    >>> MCA(1).fit(x, 2 * x[:, :1]).squared_covariance_fraction_.round(6)
    array([1.])
    """

    _method = "mca"

    @property
    def squared_covariance_fraction_(self) -> np.ndarray:
        """(n_components,): each pair's share of the sum of all squared covariances."""
        return self._flat("squared_covariance_fraction")


@documented
class CCA(PairedModel):
    """Canonical correlation analysis of the leading principal components of two fields.

    Parameters
    ----------
    n_components : int, default 10
        The number of pairs.
    n_pcs : int, float or pair of those, optional
        The principal components kept of each field first: a count or a fraction of the variance.
        Default: 20, or one for every five samples if that is fewer.
    {x}
    {y}
    {resampling}
    {permutations}
    {rest}

    Attributes
    ----------
    result_ : xarray.Dataset
        Paired weights, patterns and scores, with the labels of X and y.

    Examples
    --------
    >>> import numpy as np
    >>> from latent_stream import CCA
    >>> x = np.random.default_rng(0).normal(size=(30, 4))
    >>> CCA(1, n_pcs=4).fit(x, x @ [[1], [2], [3], [4]]).score_correlation_.round(6)
    array([1.])
    """

    _method = "cca"

    def __init__(
        self,
        n_components: int = 10,
        *,
        n_pcs: int | float | Sequence[int | float] | None = None,
        sample_dims: str | Sequence[str] | None = None,
        variables: str | Sequence[str] | None = None,
        select: Mapping[str, Any] | None = None,
        exclude: Mapping[str, Any] | None = None,
        mask: str | Mapping[str, Any] | None = None,
        resample: str | None = None,
        scale: str = "none",
        area_weights: str | Mapping[str, str] = "none",
        sample_weights: str | None = None,
        preprocess: _Steps = None,
        absent_chunks: str = "auto",
        window: int | str | None = None,
        y_variables: str | Sequence[str] | None = None,
        y_select: Mapping[str, Any] | None = None,
        y_exclude: Mapping[str, Any] | None = None,
        y_mask: str | Mapping[str, Any] | None = None,
        y_resample: str | None = None,
        y_scale: str = "none",
        y_area_weights: str | Mapping[str, str] = "none",
        y_preprocess: _Steps = None,
        y_lead: int | str = 0,
        match: str | Mapping[str, str] = "exact",
        seed: int = 0,
        groups: str = "auto",
        bootstrap: int = 0,
        permutations: int = 0,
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
        super().__init__(
            n_components,
            sample_dims=sample_dims,
            variables=variables,
            select=select,
            exclude=exclude,
            mask=mask,
            resample=resample,
            scale=scale,
            area_weights=area_weights,
            sample_weights=sample_weights,
            preprocess=preprocess,
            absent_chunks=absent_chunks,
            window=window,
            y_variables=y_variables,
            y_select=y_select,
            y_exclude=y_exclude,
            y_mask=y_mask,
            y_resample=y_resample,
            y_scale=y_scale,
            y_area_weights=y_area_weights,
            y_preprocess=y_preprocess,
            y_lead=y_lead,
            match=match,
            seed=seed,
            groups=groups,
            bootstrap=bootstrap,
            permutations=permutations,
            block_length=block_length,
            solver=solver,
            missing=missing,
            positive=positive,
            confidence=confidence,
            limits_method=limits_method,
            consecutive=consecutive,
            memory=memory,
            threads=threads,
            scheduler=scheduler,
            scores=scores,
            keep=keep,
        )
        self.n_pcs = n_pcs

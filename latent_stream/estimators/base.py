"""What all the estimators share."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import estimator_html_repr
from sklearn.utils.validation import check_is_fitted

from latent_stream.config import Method
from latent_stream.config_file import check_config
from latent_stream.errors import InputError
from latent_stream.estimators import containers, display
from latent_stream.estimators.applying import Contributions, NewSamples
from latent_stream.estimators.rebuilding import COMPONENT, rebuild, scores_name
from latent_stream.estimators.settings import config_of
from latent_stream.estimators.training import fit_result
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.model.fitted import Model, read_model
from latent_stream.model.history import save_model
from latent_stream.model.stacker import flat_values


class LatentModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A model of latent components. The array attributes are flat views of `result_`."""

    _method: ClassVar[Method]
    """The class's `model.method`. Its entry in `config.METHODS` says what the method takes."""
    result_: xr.Dataset
    keep: int

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the model, reading X block by block.

        Parameters
        ----------
        X : DataArray, Dataset, store, DataFrame, or array of shape (n_samples, ...)
            A store is a Zarr path, URL or object, or a path, glob or list of files. An array is
            NumPy's or Dask's. NaN and masked cells are gaps.
        y : as X, or Series, optional
            The responses or classes, paired with X by label where both have labels.
            Default: `y_variables` of X. PCA ignores it, unless `regress_y` is set.
        sample_weight : DataArray, Series, or array of shape (n_samples,), optional
            Only their ratios matter. For a store, name a variable with `sample_weights`.

        Returns
        -------
        self
        """
        config = config_of(self._method, vars(self))
        return self._holding(fit_result(config, X, y, sample_weight))

    def _holding(self, result: xr.Dataset) -> Self:
        """Make this estimator the fitted model that `result` describes."""
        self._fitted, self.result_ = read_model(result), result
        return self

    def transform(
        self, X: Any, n_components: int | None = None, *, baseline: str = "training"
    ) -> Any:
        """The scores of new samples; with ``rotation="varimax"``, the rotated scores.

        Parameters
        ----------
        X : DataArray, Dataset, store, DataFrame or array
            Features are found by label, or in an array by position.
        n_components : int, optional
            Keep only the first so many.
        baseline : {"training", "own"}
            "own" takes the climatology and trend from X, which is read for each of them.

        Returns
        -------
        DataArray, DataFrame or array of shape (n_samples, n_components)
            As X is, and lazy for a store or Dask. A sample that cannot be scored is NaN.
        """
        count = self._count(n_components)
        return self._scores(self._new(X, baseline=baseline), scores_name(self._model), count)

    def _scores(self, new: NewSamples, name: str, count: int | None = None) -> Any:
        count = count or self.n_components_
        coordinates = Coordinates(
            {COMPONENT: count}, {COMPONENT: xr.Variable(COMPONENT, np.arange(count) + 1)}
        )
        scores, names = new.values(name)[name][..., :count], self.get_feature_names_out()[:count]
        return new.answers.shaped(scores, Columns({name: coordinates}), names)

    def inverse_transform(self, X: Any, n_components: int | None = None) -> Any:
        """The data that some scores stand for, in physical units.

        Climatology and trend are added back. The steps `snv`, `msc` and `savgol` have no
        inverse, so the values are as they were after them.

        Parameters
        ----------
        X : DataArray, store, DataFrame or array of shape (n_samples, n_components)
            Scores. Components that they lack count as zero.
        n_components : int, optional
            Use only the first so many.

        Returns
        -------
        DataArray, Dataset, DataFrame or array
            On the model's features, with NaN at the masked ones. Lazy where X is.
        """
        count, names = self._count(n_components), self.get_feature_names_out()
        return rebuild(self._model, self._calendar, X, count, names)

    def monitor(self, X: Any, *, baseline: str = "training") -> xr.Dataset | pd.DataFrame:
        """Hotelling's T², the residual Q and the alarms of new samples, as `apply` gives them.

        Parameters
        ----------
        X : DataArray, Dataset, store, DataFrame or array
        baseline : {"training", "own"}
            "own" takes the climatology and trend from X, which is read for each of them.

        Returns
        -------
        Dataset, or DataFrame for a DataFrame
            `t2`, `q` and `alarm`; `t2_limit` and `q_limit` for a complete sample; and each sample's
            `n_missing`, `sample_t2_limit` and `sample_q_limit`. A Dataset also has the features
            that add most to each alarm, and is lazy where X is. PLS-DA also gives
            `unlike_any_class`.
        """
        return self._new(X, baseline=baseline).distances()

    def contributions(self, X: Any, *, baseline: str = "training") -> Contributions:
        """The signed contribution of every feature to each sample's T² and Q.

        Parameters
        ----------
        X : DataArray, Dataset, store, DataFrame or array
        baseline : {"training", "own"}
            "own" takes the climatology and trend from X, which is read for each of them.

        Returns
        -------
        t2, q : DataArray, Dataset, DataFrame or array of shape (n_samples, *feature shape)
            A named pair, in the container of X, and lazy for a store or Dask. A sample's `t2` sum
            to its T². Its `q` are the squared residuals with the residuals' signs, so their
            absolute values sum to its Q. A masked feature is NaN, and so is a sample that cannot
            be scored.

        Examples
        --------
        >>> import numpy as np, pandas as pd
        >>> from latent_stream import PCA
        >>> rng = np.random.default_rng(0)
        >>> values = rng.normal(size=(200, 1)) + rng.normal(0, 0.1, (200, 4))
        >>> tags = pd.DataFrame(values, columns=["feed", "steam", "level", "flow"])
        >>> model = PCA(1).fit(tags)
        >>> model.contributions(tags.assign(steam=tags.steam - 2)).q.mean().round().to_dict()
        {'feed': 0.0, 'steam': -2.0, 'level': 0.0, 'flow': 0.0}
        """
        return self._new(X, baseline=baseline).contributions()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `result_` as Zarr, or NetCDF for a path in .nc. The commands and `load` read both.

        Parameters
        ----------
        path : path or URL
            An earlier model there joins its history. Anything else there is an error.
        """
        check_is_fitted(self)
        keep = check_config({"output": {"keep": self.keep}}).output.keep
        save_model(self.result_, path, keep)

    @property
    def _model(self) -> Model:
        check_is_fitted(self)
        return self._fitted

    @property
    def _calendar(self) -> str | None:
        return self.result_.attrs["latent_stream"]["calendar"]

    def _count(self, n_components: int | None) -> int:
        """A method's `n_components` argument, checked against the model."""
        if n_components is None:
            return self.n_components_
        if not isinstance(n_components, int | np.integer):
            raise InputError(
                f"n_components = {n_components!r} is not a count. Give a whole number."
            )
        return len(self._model.first(operator.index(n_components)).components)

    def _new(
        self, X: Any, n_components: int | None = None, baseline: str = "training"
    ) -> NewSamples:
        model = self._model
        if n_components is not None:
            model = model.first(self._count(n_components))
        return NewSamples.of(model, self._calendar, X, baseline)

    def _flat(self, name: str) -> np.ndarray:
        """A variable of the result, flat over the features, and rotated if the model is."""
        model = self._model
        name = name if model.rotation is None else f"rotated_{name}"
        return flat_values(self.result_, model.stacker.features, name)

    @property
    def n_components_(self) -> int:
        """The number of components kept."""
        return len(self._model.components)

    _n_features_out = n_components_

    @property
    def n_samples_(self) -> int:
        """The number of samples that were used."""
        return self._model.n_samples

    @property
    def n_features_in_(self) -> int:
        """The number of features, after `select` and with the masked ones."""
        return self._model.input_features.size

    @property
    def feature_names_in_(self) -> np.ndarray:
        """(n_features,): present only where the features are named by text."""
        features = self._model.input_features
        series = not any(coordinates.dims for coordinates in features.by_variable.values())
        names = (
            np.array(list(features.by_variable)) if series else containers.feature_labels(features)
        )
        if names is None or not all(isinstance(name, str) for name in names):
            raise AttributeError("The features have no names, so there is no feature_names_in_.")
        return names.astype(object)

    @property
    def components_(self) -> np.ndarray:
        """(n_components, n_features): the loadings, with NaN at masked features."""
        return self._flat("loadings")

    @property
    def explained_variance_(self) -> np.ndarray:
        """(n_components,): the variance of X that each component explains."""
        return self._flat("explained_variance")

    @property
    def explained_variance_ratio_(self) -> np.ndarray:
        """(n_components,): the same, as a fraction of the variance of X."""
        return self._flat("explained_variance_ratio")

    @property
    def mean_(self) -> np.ndarray:
        """(n_features,): the mean of X, after any preprocessing."""
        return self._model.x.mean.copy()

    @property
    def scale_(self) -> np.ndarray:
        """(n_features,): what centred X is divided by."""
        return self._model.x.scale.copy()

    def __sklearn_is_fitted__(self) -> bool:
        return "_fitted" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = getattr(self, "missing", None) != "error"
        return tags

    @property
    def _repr_html_(self) -> Callable[[], str]:
        """IPython's hook. As in scikit-learn, it is absent with ``set_config(display="text")``."""
        if get_config()["display"] != "diagram":
            raise AttributeError('There is no _repr_html_ unless display is "diagram".')
        if self.__sklearn_is_fitted__():
            return lambda: display.as_html(repr(self), self.result_)
        return lambda: estimator_html_repr(self)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        fitted = self.__sklearn_is_fitted__()
        text = display.as_text(repr(self), self.result_) if fitted else repr(self)
        page = {"text/html": self._repr_html_()} if hasattr(self, "_repr_html_") else {}
        return {"text/plain": text, **page}

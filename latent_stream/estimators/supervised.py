"""The PCR, PLS and PLS-DA estimators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin

from latent_stream.errors import InputError
from latent_stream.estimators.base import LatentModel
from latent_stream.estimators.parameters import documented
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.model.samples import BOUNDS


class SupervisedModel(LatentModel):
    """A model with responses. Its arrays are zero at masked features."""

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
        y_variables: str | Sequence[str] | None = None,
        y_select: Mapping[str, Any] | None = None,
        y_exclude: Mapping[str, Any] | None = None,
        y_mask: str | Mapping[str, Any] | None = None,
        y_resample: str | None = None,
        y_scale: str = "none",
        y_area_weights: str | Mapping[str, str] = "none",
        y_preprocess: Sequence[str | Mapping[str, Any]] | None = None,
        y_lead: int | str = 0,
        match: str | Mapping[str, str] = "exact",
        balance: bool = False,
        folds: int | str | Mapping[str, str] | None = None,
        scheme: str = "consecutive",
        buffer: int | str = 0,
        seed: int = 0,
        groups: str = "auto",
        stratify: bool = True,
        choose: str | None = None,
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
        self.balance = balance
        self.folds = folds
        self.scheme = scheme
        self.buffer = buffer
        self.seed = seed
        self.groups = groups
        self.stratify = stratify
        self.choose = choose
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

    @property
    def coef_(self) -> np.ndarray:
        """(n_responses, n_features), in raw units: ``X @ coef_.T + intercept_`` predicts."""
        model = self._model
        return model.components.raw_coefficients(self.n_components_, model.x, model.y).T

    @property
    def intercept_(self) -> np.ndarray:
        """(n_responses,): the prediction for an X of zeros."""
        return self._flat("intercept")

    @property
    def x_weights_(self) -> np.ndarray:
        """(n_features, n_components): W, of unit length."""
        return self._model.components.weights.copy()

    @property
    def x_loadings_(self) -> np.ndarray:
        """(n_features, n_components): P."""
        return self._model.components.loadings.copy()

    @property
    def x_rotations_(self) -> np.ndarray:
        """(n_features, n_components): Z, which turns centred and scaled X into scores."""
        return self._model.components.projection.copy()

    @property
    def y_loadings_(self) -> np.ndarray:
        """(n_responses, n_components): Q."""
        return self._model.components.y_loadings.copy()


class Regression(MultiOutputMixin, RegressorMixin, SupervisedModel):
    def predict(
        self, X: Any, n_components: int | None = None, *, baseline: str = "training"
    ) -> Any:
        """The responses of new samples.

        Parameters
        ----------
        X : DataArray, Dataset, store, DataFrame or array
            Features are found by label, or in an array by position.
        n_components : int, optional
            Predict as the model with this many components would.
        baseline : {"training", "own"}
            "own" takes the climatology and trend from X, which is read for each of them.

        Returns
        -------
        DataArray, Dataset, Series, DataFrame or array
            In X's kind of container and y's shape, and lazy for a store or Dask.
        """
        new = self._new(X, n_components, baseline)
        values = new.values("predictions")["predictions"]
        return new.answers.predicted(values, self._model.stacker.responses)

    def predict_interval(self, X: Any) -> tuple[Any, Any]:
        """The bounds between which a new sample's response lies with the probability `confidence`.

        Parameters
        ----------
        X : DataArray, Dataset, store, DataFrame or array

        Returns
        -------
        lower, upper
            Each as `predict` gives its answer.
        """
        new, responses = self._new(X), self._model.stacker.responses
        values = new.values(*BOUNDS)
        lower, upper = (new.answers.shaped(values[name], responses) for name in BOUNDS)
        return lower, upper

    def evaluate(self, X: Any, y: Any, sample_weight: Any = None) -> xr.Dataset:
        """The errors on a test set, in one pass over it.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`: paired by label, with gaps in y left out.

        Returns
        -------
        Dataset
            `rmse` and `r2` for each number of components, and `bias`, `sep`, `slope` and `rpd`.
        """
        return self._new(X).errors(y, sample_weight)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of the predictions, averaged over the responses that vary.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`: paired by label, with gaps in y left out.

        Returns
        -------
        float
        """
        return float(self.evaluate(X, y, sample_weight)["r2"][-1].mean())


@documented
class PCR(Regression):
    """Principal component regression, on data that need not fit in memory.

    Parameters
    ----------
    n_components : int or float, default 10
        A count, or the fraction of the variance of X to explain.
    {x}
    {y}
    {validation}
    {resampling}
    {permutations}
    {rest}

    Attributes
    ----------
    result_ : xarray.Dataset
        Coefficients, scores, errors and diagnostics, with the labels of X and y.

    Examples
    --------
    >>> import numpy as np
    >>> from latent_stream import PCR
    >>> x = np.random.default_rng(0).normal(size=(30, 3))
    >>> model = PCR(3).fit(x, x @ [1, 2, 3] + 4)
    >>> model.coef_.round(6), model.intercept_.round(6)
    (array([[1., 2., 3.]]), array([4.]))
    """

    _method = "pcr"


@documented
class PLS(Regression):
    """NIPALS partial least squares regression, on data that need not fit in memory.

    Parameters
    ----------
    n_components : int, default 10
        A count. None past the rank is returned.
    {x}
    {y}
    {validation}
    {resampling}
    {permutations}
    {rest}

    Attributes
    ----------
    result_ : xarray.Dataset
        Coefficients, scores, errors and diagnostics, with the labels of X and y.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from latent_stream import PLS
    >>> x, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> model = PLS(6, scale="std", folds=10, choose="one-sigma").fit(x, y)
    >>> model.n_components_, round(model.score(x, y), 2)
    (2, 0.51)
    >>> model.predict(x).name
    'target'
    """

    _method = "pls"


@documented
class PLSDA(ClassifierMixin, SupervisedModel):
    """PLS discriminant analysis: PLS on one 0/1 response per class.

    Parameters
    ----------
    n_components : int, default 10
        A count. None past the rank is returned.
    {x}
    {y}
    {validation}
    {resampling}
    {permutations}
    {rest}

    Attributes
    ----------
    result_ : xarray.Dataset
        Coefficients, scores, errors and diagnostics, with the labels of X and the classes.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> from latent_stream import PLSDA
    >>> x, y = load_wine(return_X_y=True)
    >>> model = PLSDA(5, scale="std").fit(x, y)
    >>> model.classes_, model.predict(x[[0, 100, 170]])
    (array([0, 1, 2]), array([0, 1, 2]))
    """

    _method = "plsda"

    @property
    def classes_(self) -> np.ndarray:
        """(n_classes,): the labels, sorted."""
        return np.array(self._model.classes)

    def predict(self, X: Any, n_components: int | None = None) -> Any:
        """The class with the largest predicted response.

        Parameters
        ----------
        X : DataArray, Dataset, store, DataFrame or array
        n_components : int, optional
            Predict as the model with this many components would.

        Returns
        -------
        DataArray, Series or array of shape (n_samples,)
            A sample that cannot be scored gets empty text, or a number below every class.
        """
        new = self._new(X, n_components)
        values = new.values("predicted_class")["predicted_class"]
        if self.classes_.dtype == bool and isinstance(values, np.ndarray) and values.min() >= 0:
            values = values.astype(bool)
        return new.answers.predicted(
            values[..., None], Columns({"predicted_class": Coordinates({}, {})})
        )

    def predict_proba(self, X: Any) -> Any:
        """The probability of each class, calibrated on samples that were held out of the fit.

        Parameters
        ----------
        X : DataArray, Dataset, store, DataFrame or array

        Returns
        -------
        DataArray, DataFrame or array of shape (n_samples, n_classes)
            In the order of `classes_`. Each row sums to 1 and is largest at the class that
            `predict` gives. A sample that cannot be scored gets NaN.
        """
        new = self._new(X)
        if self._model.calibration is None:
            raise InputError(
                "This model was stored by an earlier version, which did not calibrate class "
                "probabilities. Fit it again, or use `predict` or `decision_function`."
            )
        values = new.values("probabilities")["probabilities"]
        (coordinates,) = self._model.stacker.responses.by_variable.values()
        return new.answers.predicted(values, Columns({"probabilities": coordinates}))

    def decision_function(self, X: Any, n_components: int | None = None) -> Any:
        """The predicted 0/1 responses. They are not probabilities: see `predict_proba`.

        Parameters
        ----------
        X : DataArray, Dataset, store, DataFrame or array
        n_components : int, optional
            Predict as the model with this many components would.

        Returns
        -------
        DataArray, DataFrame or array of shape (n_samples, n_classes)
            For two classes, one value per sample: the second response less the first.
        """
        new = self._new(X, n_components)
        values = new.values("predictions")["predictions"]
        (coordinates,) = self._model.stacker.responses.by_variable.values()
        if coordinates.size == 2:
            values, coordinates = values[..., 1:] - values[..., :1], Coordinates({}, {})
        return new.answers.predicted(values, Columns({"decision": coordinates}))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of the samples that are classed correctly.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`: paired by label, with unlabelled samples left out.

        Returns
        -------
        float
        """
        return self._new(X).accuracy(y, sample_weight)

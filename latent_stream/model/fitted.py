"""A fitted model: all that scoring new samples and rebuilding data need."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property, partial

import numpy as np
import xarray as xr

from latent_stream.config import Config
from latent_stream.config_file import plain_values, stored_config
from latent_stream.errors import InputError
from latent_stream.linalg.classes import ClassCalibration, ClassMeans
from latent_stream.linalg.components import Components
from latent_stream.linalg.episode_rule import EpisodeRule
from latent_stream.linalg.intervals import Uncertainty, leverage, spent_on_weights
from latent_stream.linalg.limits import t2_limit
from latent_stream.linalg.missing_features import MissingFeatures
from latent_stream.linalg.scaling import Scaling, ratio, scale_power
from latent_stream.linalg.small_products import tall_product
from latent_stream.matrix.coordinates import Columns
from latent_stream.matrix.lagged import input_columns
from latent_stream.matrix.lead import Lead
from latent_stream.matrix.responses import CLASS
from latent_stream.methods.base import Method
from latent_stream.methods.registry import method_of
from latent_stream.model.longest_runs import LongestRuns
from latent_stream.model.stacker import Stacker, flat_values, read_stacker
from latent_stream.preprocessing.building import build_steps
from latent_stream.preprocessing.fill import Fill, with_fill
from latent_stream.preprocessing.steps import (
    PREFIXES,
    Extras,
    Step,
    final_baselines,
    invert,
    last_without_inverse,
)
from latent_stream.storage.state import digest

_READING = {"select", "absent_chunks", "match", "preprocess"}
"""The settings that also govern how new data is read."""
_LATER_READING = ("resample", "exclude")
"""More of those. They enter a model's hash only where they are set, so older models keep theirs."""
_FEW_Q_FREEDOM, _MOST_Q_FREEDOM = 3, 1e6
"""The first release did not store the degrees of freedom of Q. Few give a long tail, and so a
cautious rule for episodes. The second keeps a Q that never varies from giving infinitely many."""


@dataclass(frozen=True)
class Model:
    """A components of p features and m responses, with the preparation that comes before them."""

    config: Config
    stacker: Stacker
    steps: tuple[Step, ...]
    """The preprocessing steps of X and of Y, with what they have learned."""
    x: Scaling
    y: Scaling
    components: Components
    n_samples: int
    """The number of samples that the model was trained on."""
    q_limit: float = np.nan
    """NaN until the training samples have been scored."""
    rotation: np.ndarray | None = None
    """The orthogonal varimax rotation R (A, A) of `scaled_loadings`, if one was asked for."""
    held_out_t2_limit: float | None = None
    """None for classical limits, where a formula gives that of T²."""
    residual_variance: np.ndarray | None = None
    """(p,), and 0 for a masked or constant feature. A model of the first release has none. It
    scores gaps as NIPALS does, and judges every sample by the same limits."""
    q_freedom: float = np.nan
    """The degrees of freedom of Q, from which a sample with gaps gets its own limit."""
    training_t2: np.ndarray | None = None
    """The training values of T² that only the limit of new samples would call high, rising, and
    then the training samples' own limit. None unless there are many such values."""
    calibration: ClassCalibration | None = None
    """For PLS-DA, once the training samples have been scored. The first release stored none."""
    uncertainty: Uncertainty | None = None
    """The error of a prediction, if the model `predicts_amounts` and its fit is complete."""
    longest_runs: LongestRuns | None = None
    """The longest repeats and gaps in training. None unless a fit has looked for them."""
    episode_rule: EpisodeRule | None = None
    """None for classical limits, which hold no samples out, and in the first release."""

    def __getstate__(self) -> dict[str, object]:
        """Pickle without the sample labels, which grow with the data and which no task needs."""
        samples = replace(self.stacker.samples, coords={}, bounds={})
        return vars(self) | {"stacker": replace(self.stacker, samples=samples)}

    @property
    def method(self) -> Method:
        return method_of(self.config)

    @property
    def input_features(self) -> Columns:
        """The features as an input has them, before any lags."""
        return input_columns(self.stacker.features)

    @property
    def lead(self) -> Lead | None:
        """How much later than a sample the Y is that it predicts."""
        has_lead = self.config.y and self.config.y.lead
        return Lead.stored_in(self.stacker.samples) if has_lead else None

    @property
    def classes(self) -> np.ndarray | None:
        """The labels of the classes in PLS-DA, and None for any other method."""
        if not self.stacker.classifies:
            return None
        return next(iter(self.stacker.responses.by_variable.values())).labels(CLASS)

    @cached_property
    def class_means(self) -> ClassMeans:
        return ClassMeans.of_model(self.components, self.n_samples, self.y.mean, self.y.scale)

    def judge_classes(
        self, scores: np.ndarray, predictions: np.ndarray, q: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The samples' class probabilities (n, m), and which are unlike any class (n,)."""
        assert self.calibration is not None
        return self.calibration.judge(self.class_means, scores, predictions, q)

    @property
    def predicts_amounts(self) -> bool:
        """Whether the model predicts Y, and Y is not classes."""
        return self.method.predicts and not self.stacker.classifies

    @property
    def score_variance(self) -> np.ndarray:
        return self.components.score_squares / (self.n_samples - 1)

    @property
    def scaled_loadings(self) -> np.ndarray:
        """The loadings (p, A), each times the standard deviation of its score."""
        return self.components.loadings * np.sqrt(self.score_variance)

    def t2_limit(self, *, new_samples: bool) -> float:
        """The limit for a complete sample. Only the classical one depends on `new_samples`."""
        if self.held_out_t2_limit is not None:
            return self.held_out_t2_limit
        confidence = self.config.limits.confidence
        return t2_limit(len(self.components), self.n_samples, confidence, new_samples=new_samples)

    @property
    def episode_rule_or_default(self) -> EpisodeRule:
        """Without a learned rule, that for normal data whose correlation in time is not known."""
        if self.episode_rule:
            return self.episode_rule
        q_freedom = self.q_freedom if self.q_freedom > 0 else _FEW_Q_FREEDOM
        freedoms = np.array([len(self.components), q_freedom]).clip(1, _MOST_Q_FREEDOM)
        return EpisodeRule.assumed(freedoms, self.config.limits.confidence, self.n_samples)

    @cached_property
    def missing_features(self) -> MissingFeatures | None:
        """What scores a new sample that has gaps, and gives it limits."""
        if self.residual_variance is None:
            return None
        return MissingFeatures.of(self.components, self.n_samples, self.residual_variance)

    @cached_property
    def constant_features(self) -> tuple[np.ndarray, np.ndarray]:
        """The features with no standard deviation to scale by, and how far rounding may move each.

        That is two roundings to float32, since new data may be stored in another type.
        """
        if self.residual_variance is None or not scale_power(self.config.x.scale):
            return np.zeros(0, int), np.zeros(0)
        at = np.flatnonzero((self.residual_variance == 0) & ~self.x.masked)
        baselines = final_baselines(self.steps, of_any_months=True)
        level = np.abs(self.x.mean[at]) + sum(step.level(at) for step in baselines)
        return at, 2 * float(np.finfo(np.float32).eps) * level * self.x.factor[at]

    @cached_property
    def rotated_variance(self) -> np.ndarray:
        """The variance (A,) that each rotated component explains: Σₐ λₐ·Rₐₖ² for component k."""
        assert self.rotation is not None
        return self.score_variance @ self.rotation**2

    @cached_property
    def score_rotation(self) -> np.ndarray:
        """The matrix (A, A) that turns scores into rotated scores.

        It standardises the scores, rotates them, and gives them the variances `rotated_variance`.
        """
        if self.rotation is None:
            return np.eye(len(self.components))
        return self.rotation * np.sqrt(self.rotated_variance / self.score_variance[:, None])

    def identity(self) -> str:
        """A hash of all that decides the model's output. A result stores it as `model_id`."""
        judging = (self.method.name, self.config.model.missing, self.config.limits.confidence)
        numbers = (self.steps, self.x, self.y, self.components, self.n_samples, self.rotation)
        labels = [
            (name, axes.sizes, {key: coord.values for key, coord in axes.coords.items()})
            for columns in (self.stacker.features, self.stacker.responses)
            for name, axes in columns.by_variable.items()
        ]
        keys = _READING | {key for key in _LATER_READING if self._has_setting(key)}
        reading = self.config.model_dump(include={"x": keys, "y": keys})
        reading |= {"lead": repr(self.lead)} if self.lead else {}
        limits: object = self.q_limit
        if self.residual_variance is not None:  # a model of the first release keeps its hash
            limits = (limits, self.held_out_t2_limit, self.residual_variance, self.q_freedom)
            limits = (limits, self.uncertainty) if self.uncertainty else limits
        if self.calibration is not None:
            limits = (limits, self.calibration)
        if episodes := self.config.limits.consecutive or self.episode_rule:
            limits = (limits, episodes)
        return digest(judging, numbers, limits, labels, plain_values(reading))

    def _has_setting(self, key: str) -> bool:
        return any(getattr(side, key) for side in (self.config.x, self.config.y) if side)

    def first(self, count: int) -> Model:
        """The model with fewer components. Its Q limit and its calibration are not known."""
        if not 1 <= count <= len(self.components):
            raise InputError(
                f"n_components = {count} is outside 1 to {len(self.components)}, "
                "the components that the model has."
            )
        if count == len(self.components):
            return self
        components = self.components.first(count)
        return replace(self, components=components, q_limit=np.nan, rotation=None, calibration=None)

    def predict(self, scores: np.ndarray) -> np.ndarray:
        """Ŷ = TQᵀ (n, m) from the scores T (n, A), in the units that Y has after its steps."""
        return self.y.restore(np.dot(scores, self.components.y_loadings.T))

    def bounds(
        self, predicted: np.ndarray, t2: np.ndarray, gap_se: np.ndarray | float, extras: Extras
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the interval around what `predict` gave (n, m), with Y's steps undone."""
        assert self.uncertainty is not None
        own = leverage(t2, self.n_samples)
        widths = self.uncertainty.half_widths(own, gap_se, self.config.limits.confidence)
        ends = [
            invert(end, self.steps, extras, "y") for end in (predicted - widths, predicted + widths)
        ]
        return np.minimum(*ends), np.maximum(*ends)  # log(1/y) turns the order round

    def gap_se(self, gaps: np.ndarray | None) -> np.ndarray | float:
        """The standard error (n, m) that the `gaps` (n, p) of rows add to their predictions."""
        if gaps is None:
            return 0.0
        regression = self.missing_features or MissingFeatures.of(
            self.components, self.n_samples, self.feature_noise
        )
        rows, errors = gaps.any(1), np.zeros((len(gaps), len(self.y.mean)))
        errors[rows] = regression.prediction_errors(gaps[rows], self.components)
        return ratio(errors, self.y.factor)

    @property
    def feature_noise(self) -> np.ndarray:
        """`residual_variance`. A model of the first release has only its Q limit to tell it by."""
        if self.residual_variance is not None:
            return self.residual_variance
        return np.full(len(self.x.mean), self.q_limit / len(self.x.mean))

    @property
    def irreversible_step(self) -> str | None:
        """The last step that has no inverse. Rebuilt values are as they were after it."""
        step = last_without_inverse(self.steps)
        return step.kind if step else None

    @property
    def rebuilt_features(self) -> Columns:
        """The labels of rebuilt values. After an irreversible step they have no units."""
        lost = ("units",) if self.irreversible_step else ()
        return Columns(
            {
                name: replace(axes, attrs={k: v for k, v in axes.attrs.items() if k not in lost})
                for name, axes in self.stacker.features.by_variable.items()
            }
        )

    @cached_property
    def _rebuilder(self) -> np.ndarray:
        """Pᵀ in X's units above the mean (A + 1, p), so that X̂ is one product with [T 1]."""
        return np.vstack([self.components.loadings.T * (self.x.scale / self.x.area), self.x.mean])

    def rebuild(self, scores: np.ndarray, extras: Extras) -> np.ndarray:
        """The rows X̂ = TPᵀ in physical units. `extras` holds the times that the steps need."""
        values = tall_product(np.column_stack([scores, np.ones(len(scores))]), self._rebuilder)
        return invert(values, self.steps, extras)


def read_model(result: xr.Dataset) -> Model:
    """The model that a result Dataset holds. This is the inverse of `model_variables`."""
    header, stacker = result.attrs["latent_stream"], read_stacker(result)
    # The first release had only the classical limits, and no setting for them.
    limits = {"method": "classical"} | header["config"]["limits"]
    config, n = stored_config(header["config"] | {"limits": limits}), header["n_samples"]
    if config.has_second_field:  # it is part of the result, and not of the model
        config = config.model_copy(update={"y": None})
        stacker = replace(stacker, responses=Columns({}))

    def flat(name: str) -> np.ndarray | None:
        first = next(iter(stacker.features.by_variable))
        is_stored = {name, f"{name}_{first}"} & set(result.data_vars)
        return flat_values(result, stacker.features, name) if is_stored else None

    def vectors(name: str) -> np.ndarray | None:
        """A variable with the components last, and 0 for the NaN of masked cells."""
        values = flat(name)
        return None if values is None else np.ascontiguousarray(np.nan_to_num(values).T)

    def scaling(side: str, area_name: str) -> Scaling:
        if (mean := flat(f"{side}_mean")) is None:
            return Scaling(*np.zeros((3, 0)))
        factors = (flat(name) for name in (f"{side}_scale", area_name))
        ones = np.ones_like(mean)
        return Scaling(mean, *(ones if f is None else np.nan_to_num(f, nan=1) for f in factors))

    model = Model(
        config,
        stacker,
        _read_steps(result, stacker, build_steps(config, stacker.features, stacker.responses)),
        scaling("x", "area_weight"),
        scaling("y", "y_area_weight"),
        method_of(config).read(vectors, n),
        n,
        float(result["q_limit"]),
        result["rotation_matrix"].values if "rotation_matrix" in result else None,
        float(result["t2_limit"]) if config.limits.method == "held-out" else None,
        vectors("residual_variance"),
        float(result.data_vars.get("q_degrees_of_freedom", np.nan)),
        result["training_t2"].values if "training_t2" in result else None,
        calibration=_read_calibration(result),
        longest_runs=LongestRuns.read(flat, header),
        episode_rule=_read_episode_rule(result),
    )
    if not model.predicts_amounts:
        return model
    return replace(model, uncertainty=_read_uncertainty(result, model))


def _read_uncertainty(result: xr.Dataset, model: Model) -> Uncertainty:
    """A model of the first release has not stored it, and gets it from the errors that it has."""
    read, components = partial(flat_values, result, model.stacker.features), model.components
    if "prediction_se" in result.data_vars:
        return Uncertainty(read("prediction_se"), read("prediction_degrees_of_freedom"))
    count, n = len(components), np.full(len(model.y.mean), model.n_samples)
    if "rmsecv" in result.data_vars:
        return Uncertainty.held_out(read("rmsecv")[count], n, count)
    x_total = components.x_explained[0] / float(result["explained_variance_ratio"][0])
    rank = min(model.n_samples - 1, int(np.count_nonzero(~model.x.masked)))
    spent = spent_on_weights(components, x_total, rank) * model.method.has_own_weights
    return Uncertainty.estimated(read("rmse"), n, spent)


def _read_calibration(result: xr.Dataset) -> ClassCalibration | None:
    if "class_slope" not in result.data_vars:
        return None
    return ClassCalibration.of(lambda name: result.variables[f"class_{name}"].values)


def _read_episode_rule(result: xr.Dataset) -> EpisodeRule | None:
    if "episode_level" not in result.data_vars:
        return None
    return EpisodeRule(*(result.variables[f"episode_{f.name}"].values for f in fields(EpisodeRule)))


def _read_steps(result: xr.Dataset, stacker: Stacker, steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """The config's steps and any fills, with what the result has stored of them."""
    for side in PREFIXES:
        if (term := result.coords.get(f"{Fill.of_side(side).name}_term")) is not None:
            steps = with_fill(
                steps, Fill.of_side(side, comes_first=bool(term.attrs["comes_first"]))
            )
    fitted = []
    for step in steps:
        if step.stored_form:
            learned = flat_values(result, stacker.features, step.catalogue_name, step.variable)
            step = replace(step, learned=learned)
        fitted.append(step.restored(result))
    return tuple(fitted)

"""Every variable that a result can hold. The reference in the docs is checked against this.

F stands for the feature dimensions, S for the sample dimensions and R for the response dimensions.
"""

from __future__ import annotations

from typing import NamedTuple

from latent_stream.preprocessing.building import STEPS
from latent_stream.preprocessing.steps import PREFIXES, Side


class Entry(NamedTuple):
    dims: tuple[str, ...]
    meaning: str


# The meanings below are stored as each variable's `long_name`, and shown in docs/results.md.
def _entries(*rows: tuple[str, str, str]) -> dict[str, Entry]:
    return {name: Entry(tuple(dims.split()), meaning) for name, dims, meaning in rows}


STEP_FORMS = {
    prefix + kind: step.stored_form
    for prefix in PREFIXES.values()
    for kind, step in STEPS.items()
    if step.stored_form
}
"""What the steps of X and of Y have learned. A result puts each step's number into the name, as in
`step2_detrend` and `y_step1_climatology`."""


def _of_steps(side: Side, columns: str) -> list[tuple[str, str, str]]:
    return [
        (PREFIXES[side] + kind, f"step_{form.dim} {columns}", form.meaning)
        for kind, step in STEPS.items()
        if (form := step.stored_form)
    ]


EPISODE_DIM = "episode_number"
_RANKED = f"{EPISODE_DIM} episode_rank"
EPISODE_VARIABLES = _entries(
    ("episode_start", EPISODE_DIM, "label of the episode's first sample, or else its position"),
    ("episode_end", EPISODE_DIM, "the same of its last sample so far"),
    ("episode_is_open", EPISODE_DIM, "whether later samples may continue it"),
    ("episode_place", EPISODE_DIM, "its labels on the later sample dimensions, if there are any"),
    ("episode_peak", EPISODE_DIM, "label of its sample that is furthest over a limit"),
    ("episode_statistic", EPISODE_DIM, "t2 or q: the one that is furthest over its limit there"),
    ("episode_excess", EPISODE_DIM, "that statistic divided by its limit"),
    ("episode_features", _RANKED, "names of the features with the largest contributions to it"),
    ("episode_shares", _RANKED, "their shares of that statistic"),
    ("episode_contributions", _RANKED, "their signed contributions; NaN if they were not read"),
    ("episode_first_position", EPISODE_DIM, "position of its first sample on the first dimension"),
    ("episode_last_position", EPISODE_DIM, "the same of its last sample"),
    ("episode_series", EPISODE_DIM, "its flat position on the later sample dimensions"),
)
"""The table of a log's episodes."""

VARIABLES = _entries(
    ("loadings", "component F", "X loadings P, in the scaled and weighted space"),
    ("weights", "component F", "weights W of PLS and CCA, of unit length"),
    ("projection", "component F", "Z, with scores = (prepared X) Z"),
    ("explained_variance", "component", "variance of X that each component explains"),
    ("explained_variance_ratio", "component", "fraction of the variance of X explained"),
    ("score_variance", "component", "variance of the training scores"),
    ("component_drift", "component", "angle in degrees from the result that this one replaced"),
    ("explained_variance_se", "component", "bootstrap standard error of the explained variance"),
    ("loadings_se", "component F", "bootstrap standard error of the loadings"),
    ("p_value", "component", "permutation p-value of the link that earlier components leave"),
    ("x_mean", "F", "mean of X, after any preprocessing"),
    ("x_scale", "F", "what centred X is divided by"),
    ("area_weight", "F", "what scaled X is multiplied by"),
    *_of_steps("x", "F"),
    ("n_effective", "component", "independent samples that the autocorrelated scores are worth"),
    ("north_error", "component", "North's sampling error of the eigenvalue, from `n_effective`"),
    ("patterns", "component F", "change in physical units per standard deviation of the score"),
    ("correlations", "component F", "correlation of each feature with the score"),
    ("rotated_loadings", "component F", "varimax-rotated loadings, of unit length"),
    ("rotated_patterns", "component F", "varimax-rotated patterns, in physical units"),
    ("rotated_explained_variance", "component", "variance explained after rotation"),
    ("rotated_explained_variance_ratio", "component", "fraction explained after rotation"),
    ("rotation_matrix", "component rotated_component", "turns standardised scores to rotated"),
    ("y_mean", "R", "mean of Y"),
    ("y_scale", "R", "what centred Y is divided by"),
    ("y_area_weight", "R", "what scaled Y is multiplied by"),
    *_of_steps("y", "R"),
    ("y_loadings", "component R", "Y loadings Q"),
    ("y_weights", "component R", "weights C of unit length, with Y scores = (prepared Y) C"),
    ("y_patterns", "component R", "change in Y per standard deviation of the X score"),
    ("y_correlations", "component R", "correlation of each response with the X score"),
    (
        "y_p_value",
        "component R",
        "p-value of `y_correlations`, allowing for autocorrelation",
    ),
    ("rotated_y_patterns", "component R", "`y_patterns` of the rotated scores"),
    ("rotated_y_correlations", "component R", "`y_correlations` of the rotated scores"),
    ("rotated_y_p_value", "component R", "`y_p_value` of the rotated scores"),
    ("y_score_variance", "component", "variance of the training scores of Y"),
    ("score_covariance", "component", "covariance of the paired scores of X and Y"),
    ("score_correlation", "component", "their correlation; in CCA the canonical correlation"),
    ("squared_covariance_fraction", "component", "share of the squared covariance, in MCA"),
    ("n_x_pcs", "", "principal components of X that CCA kept"),
    ("n_y_pcs", "", "principal components of Y that CCA kept"),
    ("x_score_covariances", "component other_component", "covariances among the scores of X"),
    ("y_loadings_by_count", "n_components component R", "Q of each smaller PCR model, with gaps"),
    ("y_explained_variance_ratio", "component R", "fraction of the variance of Y explained"),
    ("coefficients", "F R", "regression coefficients, in raw units"),
    ("intercept", "R", "prediction = X · coefficients + intercept"),
    ("coefficients_se", "F R", "jackknife standard error of the coefficients"),
    ("vip", "F", "variable importance in projection"),
    ("selectivity_ratio", "F R", "explained over residual variance after target projection"),
    ("rmse", "n_components R", "root mean squared error; of the test set in `apply --y`"),
    ("r2", "n_components R", "coefficient of determination; of the test set in `apply --y`"),
    ("rmsecv", "n_components R", "cross-validated root mean squared error"),
    ("q2", "n_components R", "cross-validated coefficient of determination"),
    ("persistence_rmse", "R", "error of forecasting that Y's anomaly stays as it is"),
    ("persistence_correlation", "R", "correlation of Y's anomaly with that a lead earlier"),
    ("cv_correlation", "R", "correlation of the held-out predictions with Y, after Y's steps"),
    ("bias", "R", "mean of prediction less Y: cross-validated, or of the test set in `apply --y`"),
    ("sep", "R", "standard deviation of those errors: the standard error of prediction"),
    ("slope", "R", "of the line of those predictions against Y"),
    ("rpd", "R", "standard deviation of Y over `sep`"),
    ("recent_rmse", "R", "root mean squared error over the latest lab values of a log"),
    ("recent_bias", "R", "mean of prediction less Y over those lab values"),
    ("n_recent_lab_values", "R", "how many lab values those are"),
    ("prediction_se", "R", "standard error of predicting a new sample, before its leverage"),
    ("prediction_degrees_of_freedom", "R", "of Student's t in the prediction intervals"),
    ("confusion", "class predicted", "held-out samples by true and predicted class"),
    ("sensitivity", "R", "share of the class's held-out samples that are given that class"),
    ("specificity", "R", "share of the other classes' held-out samples that are not given it"),
    ("class_excess_variance", "", "added within the classes, as a share of that between them"),
    ("class_slope", "", "log probability = offset − slope × squared distance from the class / 2"),
    ("class_offsets", "R", "those offsets"),
    ("class_doubt", "", "probability that is spread over all classes"),
    ("class_distance_limit", "R", "largest squared distance of a sample that is like the class"),
    ("class_t2_limit", "R", "its largest T² in the directions in which the classes do not differ"),
    ("class_q_limit", "R", "its largest Q"),
    ("t2_limit", "", "control limit of T² for a complete sample; in a log, the latest model's"),
    ("q_limit", "", "control limit of Q for a complete sample; in a log, the latest model's"),
    ("residual_variance", "F", "variance of prepared X that the model leaves; 0 if constant"),
    ("q_degrees_of_freedom", "", "of the multiple of χ² that has the mean and variance of Q"),
    ("training_t2", "training_rank", "training T² over `t2_limit`, then their own limit; if many"),
    ("episode_level", "t2_or_q", "multiple of its limit that T² or Q must average in an episode"),
    ("episode_usual", "t2_or_q", "median of held-out T² and Q, as a multiple of the limit"),
    ("episode_recovery", "t2_or_q", "samples at that median that end an episode"),
    ("longest_repeat", "F", "most training samples in a row in which the feature kept one value"),
    ("longest_gap", "F", "most training samples in a row that lacked the feature"),
    ("longest_freeze", "", "most training samples in a row that were the same in every feature"),
    ("longest_outage", "", "most training samples in a row that were empty"),
    ("scores", "S component", "scores T, not normalised"),
    ("rotated_scores", "S component", "scores of the varimax-rotated components"),
    ("y_scores", "S component", "scores U of Y, in PLS, MCA and CCA"),
    ("predictions", "S R", "predicted Y"),
    ("cv_predictions", "S R", "Y as predicted by the model that left out the sample's fold"),
    ("prediction_lower", "S R", "lower end of the prediction interval, for up to 100 responses"),
    ("prediction_upper", "S R", "upper end of the prediction interval, for up to 100 responses"),
    ("prediction_gap_se", "S R", "standard error that a training sample's missing features add"),
    ("y_outlier", "S", "whether a value of Y is too far from its prediction to be chance"),
    ("observed_mean", "S", "area mean of Y, in a forecast of over 100 responses"),
    ("observed", "S R", "Y as given; in a model, for up to 100 responses"),
    (
        "observed_offset",
        "S R",
        "seconds from a sample to the stamp of its lab value, where y.match takes the nearest",
    ),
    (
        "predicted_class",
        "S",
        "class with the largest prediction; empty or below every class if skipped",
    ),
    ("probabilities", "S R", "probability of each class, calibrated on held-out samples"),
    ("unlike_any_class", "S", "whether the sample is outside the limits of every class"),
    ("fold", "S", "cross-validation fold, from 1; 0 if in none"),
    ("t2", "S", "Hotelling's T²"),
    ("q", "S", "residual sum of squares Q"),
    ("alarm", "S", "whether T² or Q is over its limit"),
    ("sample_t2_limit", "S", "the limit of T² that judged the sample; NaN at weight 0"),
    ("sample_q_limit", "S", "the limit of Q that judged the sample; NaN at weight 0"),
    ("n_missing", "S", "features that the sample lacks, besides the masked ones; -1 if unknown"),
    (
        "t2_top_features",
        "S rank",
        "flat positions of the features that add most to a high T², else -1",
    ),
    ("t2_top_shares", "S rank", "their shares of T²"),
    (
        "q_top_features",
        "S rank",
        "flat positions of the features that add most to a high Q, else -1",
    ),
    ("q_top_shares", "S rank", "their shares of Q"),
    ("model_id", "S", "the model behind the sample's values, in a log"),
    ("first_alarm", "S", "the verdict that the sample first got, in a log"),
    ("data_alarm", "S", "whether the sample is empty or frozen, or a feature has died or stuck"),
    ("episode", "S", "the number of the episode that the sample is in, or 0"),
)
VARIABLES |= EPISODE_VARIABLES

LOG_ONLY = frozenset({*EPISODE_VARIABLES, "model_id", "first_alarm", "data_alarm", "episode"})
"""The variables that only a score log has, as `apply` writes it."""

RESERVED = frozenset(
    {*VARIABLES.keys() - LOG_ONLY, "response", "_progress", "_records", "_history"}
    | {f"step_{kind}" for kind in STEPS if kind in STEP_FORMS}
    | {dim for entry in VARIABLES.values() for dim in entry.dims} - {"F", "R", "S"}
)
"""An input dimension or coordinate with one of these names is stored with a suffix."""

"""The descriptions of the keyword arguments that the estimators share."""

from __future__ import annotations

import inspect
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)

_PARTS = {
    "{x}": """\
sample_dims : str or list of str, optional
    The dimensions that count samples. Default: "time" or "sample", or an array's first axis.
variables : str or list of str, optional
    The variables of a Dataset or store, or the columns of a DataFrame, that make up X.
select : dict, optional
    Per dimension or coordinate a label, a slice with both ends included, or a list of those.
    Dates also take ``{"months": [12, 1, 2]}``.
exclude : dict, optional
    What to leave out, in the forms that `select` takes.
mask : str or dict, optional
    A variable over features or samples that is true where they are kept, or
    ``{"store": path, "variable": name}``.
resample : str, optional
    Take means over the complete periods of a pandas frequency, such as "MS" or "QS-DEC".
scale : {"none", "std", "pareto", "block"}
    X is always centred. "pareto" divides each feature by the root of its standard deviation.
    "block" gives each variable the same total variance.
area_weights : str or dict, default "none"
    "coslat", "cell_measures", a cell-area variable, or ``{"store": path, "variable": name}``.
sample_weights : str, optional
    The name of a variable, coordinate or column of weights.
preprocess : list of str or dict, optional
    Steps before centring, such as ``["snv", {"step": "savgol", "deriv": 1}]``.
    The others are "msc", "baseline", "log", "climatology", "detrend" and "lag".
absent_chunks : {"auto", "missing"}
    Whether an absent chunk of a store is read as its fill value, or as a gap.
window : int or str, optional
    Train on the latest samples only: a count, or a duration such as "90d".""",
    "{y}": """\
y_variables : str or list of str, optional
    The variables or columns that make up y. Without y, they are taken from X.
y_select : dict, optional
    As `select`, for y.
y_exclude : dict, optional
    As `exclude`, for y.
y_mask : str or dict, optional
    As `mask`, for y.
y_resample : str, optional
    As `resample`, for y. Default: the same as X.
y_scale : {"none", "std", "pareto"}
    y is always centred.
match : {"exact", "hour", "day", "month", "year", "stamp"} or dict
    How closely the time labels of X and y must agree. ``{"nearest": "10min"}`` gives each y to the
    nearest sample within that distance.
y_area_weights : str or dict, default "none"
    As `area_weights`, for y.
y_preprocess : list of str or dict, optional
    As `preprocess`, for y. Predictions come back with these steps undone.
y_lead : int or str, default 0
    How much later than its sample each y is: a count of y's steps, or a duration such as "2h".""",
    "{validation}": """\
folds : int, "loo" or dict, optional
    Cross-validate: a count, leave-one-out, or groups such as ``{"by": "time.year"}``.
scheme : {"consecutive", "interleaved", "random", "forward"}
    How a count of folds divides the samples. "forward" trains on the earlier samples only.
buffer : int or str, default 0
    The samples on each side of a fold that do not train its model: a count, a duration such as
    "6 months", or "auto" to go by the autocorrelation.
balance : bool, default False
    Let all classes weigh alike, in the model and in each fold, where y holds classes.
stratify : bool, default True
    Give each fold its share of every class, where y holds classes.
choose : {"one-sigma", "min"}, optional
    Keep the number of components that cross-validation picks, with 10 folds by default.""",
    "{resampling}": """\
seed : int, default 0
    For random folds, the cells that PCA hides, the bootstrap and the permutations.
groups : str, default "auto"
    Replicates, which are resampled together. "auto" finds samples that share a label, a sample id
    or a record of y. Or the name of a variable or column that marks them, or "none".
bootstrap : int, default 0
    Replicates for `explained_variance_se` and `loadings_se` in `result_`, such as 200.
block_length : int or "auto"
    Consecutive samples, or groups, drawn together. "auto" follows their autocorrelation.""",
    "{permutations}": """\
permutations : int, default 0
    For each component's `p_value` in `result_`, such as 199. PCR has no such test.""",
    "{rest}": """\
solver : {"auto", "covariance", "gram", "stream"}
    "auto" takes the cheapest that fits in `memory`. All give the same model.
missing : {"impute", "nipals", "drop", "error"}
    For scattered gaps: fill the cells, skip them, leave out the samples, or refuse.
positive : dict, optional
    The labels of a feature at which every loading is positive, such as ``{"lat": 38, "lon": -28}``.
confidence : float, default 0.95
    Of the T² and Q limits.
limits_method : {"held-out", "classical"}
    Set the limits from samples that a refit has not seen, or by the textbook formulas.
consecutive : int, optional
    The alarms in a row that make an episode in a log of `apply`. Default: a learned rule.
memory : int or str, optional
    The peak resident memory of the whole process while fitting, such as "2GiB".
threads : int, optional
    For fitting. Default: the usable cores.
scheduler : str, optional
    The address of a dask.distributed scheduler. Default: the active client, if any.
scores : bool, default True
    False leaves the per-sample variables out of `result_`.
keep : int, default 7
    How many earlier models a store keeps when `save` replaces its model.""",
}


def documented(cls: _Class) -> _Class:
    """Fill the shared parts into a class's docstring."""
    cls.__doc__ = inspect.cleandoc(cls.__doc__ or "")
    for mark, text in _PARTS.items():
        cls.__doc__ = cls.__doc__.replace(mark, text)
    return cls

"""The settings of a job: their names, defaults and checks.

The tables of docs/config.md are made from the docstrings and descriptions in this file.
"""

from __future__ import annotations

import os
import re
from datetime import timedelta
from numbers import Integral
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
"""A list of names, or one name alone."""
Place = Annotated[str, Field(min_length=1)]
"""A path or a URL."""


def _check_places(given: Any) -> Any:
    places = given if isinstance(given, list) else [given]
    if not all(isinstance(place, str) for place in places):
        raise ValueError("give a path, glob or URL as text, or a list of those")
    if not places or not all(places):
        raise ValueError("it is empty")
    return given


Places = Annotated[str | list[str], BeforeValidator(_check_places)]
"""An input: a path, glob or URL, or a list of those."""
_DATE = re.compile(r"\d{4}(-(0[1-9]|1[0-2])(-(0[1-9]|[12]\d|3[01])([T ][\d:.]+)?)?)?")
Method = Literal["pca", "pcr", "pls", "plsda", "mca", "cca"]
Solver = Literal["covariance", "gram", "stream"]
BaselineSource = Literal["training", "own"]

METHODS: dict[Method, set[str]] = {
    "pca": {"validation", "fraction", "gaps", "rotation", "y_maps"},
    "pcr": {"y", "validation", "gaps", "fraction"},
    "pls": {"y", "validation", "gaps", "permutations"},
    "plsda": {"y", "validation", "gaps", "classes", "permutations"},
    "mca": {"y", "y_field", "permutations"},
    "cca": {"y", "y_field", "n_pcs", "permutations"},
}
"""What each method takes, as `Model.takes` looks it up.

- "y" and "validation" are those sections, and "rotation" and "n_pcs" those settings.
- "fraction": `n_components` may be a fraction of the variance.
- "gaps": scattered missing cells can be skipped.
- "permutations": the components come from Y's link to X, which a permutation can test.
- "classes": Y holds class labels.
- "y_field": Y is not predicted, so it takes any of X's steps, and its gaps are filled as X's are.
- "y_maps": Y is optional. It takes any of X's steps, and is only regressed on the finished scores.
"""


def _methods_with(feature: str) -> str:
    """The methods that take an entry of `METHODS`, as words for an error message."""
    *others, last = (name for name, features in METHODS.items() if feature in features)
    return f"{', '.join(others)} or {last}" if others else last


def _count_or_duration(given: Any) -> int | str:
    """A number of steps in time, or a duration as text."""
    if isinstance(given, timedelta):
        return f"{given.total_seconds():f}s"
    if isinstance(given, str) or getattr(getattr(given, "dtype", None), "kind", "") == "m":
        return str(given)
    if isinstance(given, Integral) and not isinstance(given, bool) and 0 <= int(given) < 2**31:
        return int(given)
    raise ValueError('give a whole number from 0, or a duration such as "3 months" or "2h"')


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Climatology(Section):
    """Subtract each feature's mean for the month, day of the year or hour, or a smooth cycle."""

    model_config = ConfigDict(serialize_by_alias=True)

    step: Literal["climatology"]
    by: Literal["month", "dayofyear", "hour"] | None = Field(
        None, description="The grouping. Default: `month`, but a smooth cycle for shorter steps."
    )
    harmonics: int | None = Field(
        None, ge=0, le=24, description="Fit a smooth annual cycle with this many harmonics."
    )
    start: str | None = Field(
        None, alias="from", description='The first date of the base period, such as `"1991"`.'
    )
    end: str | None = Field(None, alias="to", description="Its last date. Default: all samples.")
    time: str | None = Field(None, description="The time coordinate. Default: the only one.")
    bounds: bool = Field(True, description="`false` groups by the stamps, whatever their bounds.")

    @field_validator("by", mode="before")
    @classmethod
    def _spelling(cls, by: Any) -> Any:
        return by.replace("_", "").replace(" ", "") if isinstance(by, str) else by

    @field_validator("start", "end", mode="before")
    @classmethod
    def _date_as_text(cls, date: Any) -> Any:
        if date is None:
            return None
        text = f"{date:04}" if type(date) is int else str(date)
        if not _DATE.fullmatch(text):
            raise ValueError('give a year, month or day, such as "1991" or "1991-03-01"')
        return text

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.by == "month" and self.harmonics is not None:
            raise ValueError('harmonics give a smooth cycle: remove them, or by = "month"')
        if self.start and self.end and self.start[: len(self.end)] > self.end:
            raise ValueError("the base period's `from` is later than its `to`")
        return self


class Detrend(Section):
    """Subtract each feature's least-squares line in time."""

    step: Literal["detrend"]
    time: str | None = Field(None, description="A time or numeric sample coordinate.")


class Scatter(Section):
    """Standard normal variate (`snv`) or multiplicative scatter correction (`msc`)."""

    step: Literal["snv", "msc"]
    dim: str | None = Field(
        None, description="The spectral dimension. Default: all features of each variable."
    )


class Savgol(Section):
    """SciPy's Savitzky-Golay filter, with polynomial edges and derivatives per index step."""

    step: Literal["savgol"]
    window: int = Field(
        11,
        validation_alias=AliasChoices("window", "window_length"),
        description="Points in the window; odd.",
    )
    polyorder: int = Field(2, ge=0, description="Degree of the polynomial.")
    deriv: int = Field(0, ge=0, description="Order of the derivative.")
    dim: str | None = Field(None, description="The spectral dimension. Default: the only one.")
    split: bool = Field(True, description="`false` filters across gaps in the axis.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.window % 2 == 0 or not self.deriv <= self.polyorder < self.window:
            raise ValueError("savgol needs an odd window, and deriv <= polyorder < window")
        return self


class Baseline(Section):
    """Subtract each spectrum's least-squares polynomial in the wavelength."""

    step: Literal["baseline"]
    degree: int = Field(2, ge=0, le=10, description="Of the polynomial, from 0 to 10.")
    dim: str | None = Field(None, description="The spectral dimension. Default: the only one.")


class Log(Section):
    """Take the logarithm of each value."""

    step: Literal["log"]
    base: Literal[10, 2, "e"] = Field(10, description="The base.")
    reciprocal: bool = Field(
        False, description="`true` gives log(1/x): absorbance from reflectance or transmittance."
    )
    offset: float = Field(
        0.0, allow_inf_nan=False, description="Added first, such as 1 for counts that may be 0."
    )


class Lag(Section):
    """Add the earlier samples as features, along the new dimension `lag`."""

    step: Literal["lag"]
    lags: list[Annotated[int, Field(ge=0, lt=2**31)]] = Field(
        min_length=1, description="How many steps back each copy lies. 0 is the sample itself."
    )

    @field_validator("lags")
    @classmethod
    def _distinct(cls, lags: list[int]) -> list[int]:
        if len(set(lags)) < len(lags):
            raise ValueError("list each lag once")
        return lags


Step = Annotated[
    Climatology | Detrend | Scatter | Savgol | Baseline | Log | Lag, Field(discriminator="step")
]


def _as_lists(entries: Any) -> Any:
    """Labels that come as an array, an index or a range, as the lists that a result can store."""
    if not isinstance(entries, dict):
        return entries
    several = {k: v for k, v in entries.items() if getattr(v, "ndim", 0) or type(v) in (range, set)}
    return entries | {
        key: list(v.values if hasattr(v, "values") else v) for key, v in several.items()
    }


Choices = Annotated[dict[str, Any], BeforeValidator(_as_lists)]


class Companion(Section):
    """A variable that describes the data's cells, in the data's store or in another."""

    store: Place | None = None
    variable: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _usable(cls, given: Any) -> Any:
        given = {"variable": given} if isinstance(given, str) else given
        is_table = isinstance(given, dict) and set(given) <= set(cls.model_fields)
        if is_table and isinstance(given.get("store"), os.PathLike):
            given = given | {"store": os.fspath(given["store"])}
        if isinstance(given, cls) or (is_table and (given.get("store") or given.get("variable"))):
            return given
        raise ValueError(f"give a variable's name, or a table of {', '.join(cls.model_fields)}")


class Mask(Companion):
    keep: Any = None
    """The values to keep, as an entry of `select` gives them. Default: all but 0 and gaps."""


Areas = Annotated[
    str | Companion,
    BeforeValidator(lambda v: v if isinstance(v, str) else Companion.model_validate(v)),
]


class Variables(Section):
    store: Places | None = Field(
        None, description="A path, glob or URL, or a list of those: see [inputs](inputs.md)."
    )
    variables: Names | None = Field(
        None, min_length=1, description="One name or a list. Default: the only one."
    )
    select: Choices = Field(
        {},
        description="Per dimension or coordinate: a label, `{ from, to }`, or a list of those. "
        "For dates also `{ months = [12, 1, 2] }`.",
    )
    exclude: Choices = Field({}, description="What to leave out, written as in `select`.")
    mask: Mask | None = Field(
        None,
        description="A variable over features or samples, where true keeps, or "
        "`{ store, variable, keep }`.",
    )
    resample: str | None = Field(
        None,
        description="Take [means](seasons.md#means-over-periods) over a pandas frequency, such as "
        "`MS` or `QS-DEC`. Default for y: that of x.",
    )
    absent_chunks: Literal["auto", "missing"] = Field(
        "auto",
        description="`missing` reads absent Zarr chunks as missing data, whatever the fill value, "
        "and lets a list of files lack a period.",
    )

    @property
    def companions(self) -> list[Companion]:
        """The mask and the cell areas, where the settings name them."""
        areas = getattr(self, "area_weights", None)
        areas = Companion(variable=areas) if areas and isinstance(areas, str) else areas
        return [companion for companion in (self.mask, areas) if companion]

    @property
    def helper_variables(self) -> list[str]:
        """The names that choose or weigh cells, which may be variables in this section's store."""
        own = (companion.variable for companion in self.companions if companion.store is None)
        return [*filter(None, own), *self.select, *self.exclude]


class X(Variables):
    """The predictors, or the data that PCA decomposes."""

    sample_dims: Names | None = Field(
        None, min_length=1, description="Default: `time` or `sample`. A store grows on the first."
    )
    scale: Literal["none", "std", "pareto", "block"] = Field(
        "none",
        description="`std` divides each feature by its standard deviation, and `pareto` by the "
        "root of that. `block` gives each variable a total variance of 1.",
    )
    area_weights: Areas = Field(
        "none",
        description="`none`, `coslat`, `cell_measures`, a cell-area variable, or "
        "`{ store, variable }`.",
    )
    sample_weights: str | None = Field(None, description="A variable over the sample dimensions.")
    preprocess: list[Step] = Field([], description="Steps, applied in order before centring.")

    @property
    def lags(self) -> list[int]:
        """Those of the lag step, or none."""
        return [lag for step in self.preprocess if isinstance(step, Lag) for lag in step.lags]

    @field_validator("preprocess")
    @classmethod
    def _one_lag(cls, steps: list[Step]) -> list[Step]:
        if sum(isinstance(step, Lag) for step in steps) > 1:
            raise ValueError("give all the lags in one lag step")
        return steps


class Y(Variables):
    """The responses, the classes or the second field."""

    store: Places | None = Field(None, description="Default: `x.store`.")
    scale: Literal["none", "std", "pareto"] = Field("none", description="Scaling of the responses.")
    area_weights: Areas = Field("none", description="As for x.")
    preprocess: list[Step] = Field(
        [],
        description="As for x. `pls` and `pcr` take `log` first, `climatology` and `detrend`, and "
        "undo them in their predictions.",
    )
    lead: int | str = Field(
        0,
        description="How much later than its sample each value of Y is: a count of Y's steps, or a "
        'duration such as "3 months" or "2h".',
    )
    match: Literal["exact", "day", "month", "year", "stamp"] = Field(
        "exact", description="How time labels pair with those of x."
    )
    balance: bool = Field(False, description="For `plsda`: all classes weigh alike, however rare.")

    @field_validator("lead", mode="before")
    @classmethod
    def _later(cls, lead: Any) -> Any:
        return _count_or_duration(lead)


class Model(Section):
    """What to fit."""

    method: Method = Field("pca", description="The model.")
    n_components: int | float = Field(
        10, description="A count; for `pca` and `pcr` also a variance fraction such as 0.95."
    )
    n_pcs: int | float | tuple[int | float, int | float] | None = Field(
        None,
        description="For `cca`: the principal components kept of each field first, as a count, a "
        "variance fraction or a pair. Default: 20, or one for every five samples if that is fewer.",
    )
    solver: Literal["auto", Solver] = Field(
        "auto", description="`auto` takes the cheapest that fits the memory budget."
    )
    missing: Literal["impute", "nipals", "drop", "error"] = Field(
        "impute",
        description="Scattered gaps: fill the cells, skip them, drop their samples, or refuse. "
        "`mca` and `cca` cannot skip.",
    )
    rotation: Literal["none", "varimax"] = Field("none", description="For `pca`.")
    positive: dict[str, Any] | None = Field(
        None,
        min_length=1,
        description="A feature at which every loading is positive, such as "
        "`{ lat = 38, lon = -28 }`. See [signs](methods.md#signs).",
    )

    @field_validator("n_components", mode="before")
    @classmethod
    def _count_or_fraction(cls, n: Any) -> Any:
        n = n.item() if hasattr(n, "item") else n  # A NumPy scalar becomes a Python number.
        if (type(n) is int and n >= 1) or (type(n) is float and 0 < n < 1):
            return n
        raise ValueError("give a whole number from 1, or a fraction between 0 and 1")

    @field_validator("n_pcs", mode="before")
    @classmethod
    def _one_or_pair(cls, n: Any) -> Any:
        if not isinstance(n, list | tuple):
            return n if n is None else cls._count_or_fraction(n)
        if len(n) != 2:
            raise ValueError("give one value for both fields, or a pair for x and y")
        return tuple(map(cls._count_or_fraction, n))

    def takes(self, feature: str) -> bool:
        """Whether the method's entry in `METHODS` has this."""
        return feature in METHODS[self.method]

    @property
    def classifies(self) -> bool:
        return self.takes("classes")

    @property
    def skips_gaps(self) -> bool:
        """Whether samples with gaps that are not filled train on their other cells."""
        return self.missing in ("impute", "nipals") and self.takes("gaps")

    @property
    def drops_gaps(self) -> bool:
        """Whether samples with scattered gaps are left out."""
        return self.missing == "drop"

    @model_validator(mode="after")
    def _suits_method(self) -> Self:
        if self.n_components < 1 and not self.takes("fraction"):
            raise ValueError(f"{self.method} takes n_components as a count, not a fraction")
        for key, unset in (("rotation", "none"), ("n_pcs", None)):
            if getattr(self, key) != unset and not self.takes(key):
                raise ValueError(f"{key} is for {_methods_with(key)}; remove it for {self.method}")
        return self


class Groups(Section):
    by: str


class Validation(Section):
    """Cross-validation, for `pca`, `pcr`, `pls` and `plsda`."""

    folds: int | Literal["loo"] | Groups = Field(
        10, description='A count, `"loo"`, or `{ by = "specimen" }` or `{ by = "time.year" }`.'
    )
    scheme: Literal["consecutive", "interleaved", "random", "forward"] = Field(
        "consecutive",
        description="How a count of folds divides the samples. `forward` trains each fold's model "
        "on the earlier samples only.",
    )
    buffer: int | str = Field(
        0,
        description="The samples on each side of a fold that do not train its model: a count, a "
        'duration such as "6 months", or `auto` to go by the autocorrelation.',
    )
    seed: int = Field(0, ge=0, description="For `random`, and for the cells that `pca` hides.")
    groups: str = Field(
        "auto",
        description="Replicates, which stay in one fold: `auto` finds samples that share a label, "
        "a sample id or a record of Y. Or a variable that marks them, or `none`.",
    )
    stratify: bool = Field(True, description="For `plsda`: the scheme divides each class alone.")
    choose: Literal["one-sigma", "min"] | None = Field(
        None, description="Keep the count that this rule picks. Unset, it is only recommended."
    )

    @field_validator("folds", mode="before")
    @classmethod
    def _usable(cls, folds: Any) -> Any:
        counted = type(folds) is int and folds >= 2
        if counted or folds == "loo" or isinstance(folds, Groups):
            return folds
        if isinstance(folds, dict) and set(folds) == {"by"} and isinstance(folds["by"], str):
            return folds
        raise ValueError('give a count from 2, "loo", or { by = "name" }')

    @field_validator("buffer", mode="before")
    @classmethod
    def _width(cls, buffer: Any) -> Any:
        return _count_or_duration(buffer)

    @property
    def follows_time(self) -> bool:
        """Whether it matters which samples come before and after a fold."""
        return self.scheme == "forward" or self.buffer != 0

    @model_validator(mode="after")
    def _suits_scheme(self) -> Self:
        if self.scheme == "forward" and self.folds == "loo":
            raise ValueError('the forward scheme takes a count of folds, or { by = "time.year" }')
        if self.scheme == "random" and self.buffer != 0:
            raise ValueError("a buffer around random folds leaves little to train on; remove one")
        return self


class Significance(Section):
    """Standard errors and p-values, by resampling."""

    bootstrap: int = Field(
        0, ge=0, le=100_000, description="Replicates for the standard errors, such as 200."
    )
    permutations: int = Field(
        0,
        ge=0,
        le=100_000,
        description="For the p-values of `pls`, `plsda`, `mca` and `cca`, such as 199.",
    )
    block_length: int | Literal["auto"] = Field(
        "auto",
        description="Consecutive samples, or groups, that are drawn together. `auto` follows "
        "their autocorrelation, and 1 takes them as independent.",
    )
    groups: str = Field("auto", description="As `validation.groups`. Either sets both.")
    seed: int = Field(0, ge=0, description="For the draws and the permutations.")

    @field_validator("block_length", mode="before")
    @classmethod
    def _length(cls, length: Any) -> Any:
        if length == "auto" or (type(length) is int and length >= 1):
            return length
        raise ValueError('give a whole number from 1, or "auto"')

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if self.bootstrap == 1:
            raise ValueError("one replicate gives no standard error: raise bootstrap, say to 200")
        if not (self.bootstrap or self.permutations):
            raise ValueError("set bootstrap or permutations, or remove the section")
        return self


class Limits(Section):
    """Control limits."""

    method: Literal["held-out", "classical"] = Field(
        "held-out",
        description="`held-out` sets the limits from samples that a refit of the model has not "
        "seen. `classical` is the textbook formulas, as other packages print them.",
    )
    confidence: float = Field(
        0.95, gt=0, lt=1, description="Of the T² and Q limits, and of the prediction intervals."
    )


class Compute(Section):
    """Resources."""

    memory: ByteSize | None = Field(
        None,
        gt=0,
        description="Peak resident memory of the process, or of each worker, such as `2GiB`. "
        "Default: half of what is available.",
    )
    threads: int | None = Field(None, ge=1, description="Default: the usable cores.")
    scheduler: str | None = Field(None, description="Address of a dask.distributed scheduler.")


class Output(Section):
    """The result."""

    store: Place | None = Field(
        None, description="Path or URL of the result: a Zarr store, or a file such as `model.nc`."
    )
    scores: bool = Field(True, description="`false` skips the per-sample variables and their pass.")


class Schedule(Section):
    """For `serve`."""

    cron: str = Field(description="A cron expression.")
    timezone: str = Field("UTC", description="An IANA time zone.")


class Apply(Section):
    """A growing store that the scheduled flow scores after each fit."""

    input: Places = Field(description="The store or files to score, as in `x.store`.")
    output: Place = Field(description="Where its scores and alarms go.")
    baseline: BaselineSource = Field(
        "training", description="`own` takes the climatology and trend from that input."
    )


def _check_steps_of_y(y: Y, model: Model) -> None:
    """A method that predicts Y must be able to undo Y's steps."""
    for name in ("preprocess", "area_weights"):
        if model.classifies and getattr(y, name) != Y.model_fields[name].default:
            raise ValueError(f"{model.method} predicts classes and takes no y.{name}: remove it")
    for place, step in enumerate(y.preprocess):
        if isinstance(step, Lag):
            raise ValueError("the lag step is for x: use y.lead to move Y in time")
        is_undone = isinstance(step, Climatology | Detrend) or (isinstance(step, Log) and not place)
        if not (is_undone or model.takes("y_field") or model.takes("y_maps")):
            raise ValueError(
                f"{model.method} cannot undo {step.step} at place {place + 1} of y.preprocess: it "
                "takes log as the first step, climatology and detrend"
            )


class Config(Section):
    """One job."""

    x: X = Field(default_factory=X)
    y: Y | None = None
    model: Model = Field(default_factory=Model)
    validation: Validation | None = None
    significance: Significance | None = None
    limits: Limits = Field(default_factory=Limits)
    compute: Compute = Field(default_factory=Compute)
    output: Output = Field(default_factory=Output)
    schedule: Schedule | None = None
    apply: Apply | None = None

    @property
    def groups(self) -> str:
        """What marks the replicates, for validation and for significance alike."""
        named = (own.groups for own in (self.validation, self.significance) if own)
        return next((name for name in named if name != "auto"), "auto")

    @property
    def helper_variables(self) -> list[str]:
        """The names given for weights or fold groups, which may be variables in X's store."""
        folds = self.validation.folds if self.validation else None
        by = [folds.by] if isinstance(folds, Groups) else []
        if self.groups not in ("auto", "none"):
            by.append(self.groups)
        by += [name.partition(".")[0] for name in by]
        return [*self.x.helper_variables, *filter(None, [self.x.sample_weights]), *by]

    @property
    def balances_classes(self) -> bool:
        return self.y is not None and self.y.balance

    @property
    def holds_samples_out(self) -> bool:
        """Whether a fit refits itself in memory: for held-out limits, or to calibrate classes."""
        return self.limits.method == "held-out" or self.model.classifies

    @property
    def has_second_field(self) -> bool:
        """Whether there is a Y that takes no part in the fit."""
        return self.y is not None and self.model.takes("y_maps")

    @property
    def companions_elsewhere(self) -> list[Companion]:
        """The masks and cell areas that have a store of their own."""
        return [c for side in (self.x, self.y) if side for c in side.companions if c.store]

    @model_validator(mode="after")
    def _sections_suit_method(self) -> Self:
        method = self.model.method
        if self.model.classifies and (self.x.resample or (self.y and self.y.resample)):
            raise ValueError(f"classes have no mean, so {method} takes no resample: remove it")
        if self.model.takes("y") and self.y is None:
            raise ValueError(f"{method} needs responses: name them in y.variables")
        if self.balances_classes and not self.model.classifies:
            raise ValueError(f"y.balance is for {_methods_with('classes')}; remove it for {method}")
        if self.validation and not self.model.takes("validation"):
            raise ValueError(
                f"{method} takes no [validation]: remove it, or set model.method to "
                f"{_methods_with('validation')}"
            )
        if self.y:
            _check_steps_of_y(self.y, self.model)
        return self

    @model_validator(mode="after")
    def _significance_suits_model(self) -> Self:
        if self.significance is None:
            return self
        if self.significance.permutations and not self.model.takes("permutations"):
            raise ValueError(
                f"significance.permutations is for {_methods_with('permutations')}; "
                f"remove it for {self.model.method}"
            )
        if self.model.missing == "nipals":
            raise ValueError('[significance] needs complete samples: set model.missing = "impute"')
        if self.significance.groups not in ("auto", self.groups):
            raise ValueError("significance.groups and validation.groups differ: set only one")
        return self

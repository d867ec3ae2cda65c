"""The sections on how a job runs, and the checks that span several sections."""

from __future__ import annotations

from typing import Any, Literal, Self

from pydantic import (
    ByteSize,
    Field,
    model_validator,
)

from latent_stream.config.base import Place, Places, Section
from latent_stream.config.data import Companion, X, Y
from latent_stream.config.model import (
    Groups,
    Model,
    Significance,
    Validation,
    methods_with,
)
from latent_stream.config.steps import (
    Climatology,
    Detrend,
    Lag,
    Log,
)

BaselineSource = Literal["training", "own"]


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
    consecutive: int | None = Field(
        None,
        ge=1,
        description="Alarms in a row that make an [episode](alarms.md#episodes). Default: a rule "
        "on length and size, learned from held-out samples.",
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
    keep: int = Field(
        7, ge=0, description="How many earlier models the store keeps: see [history](history.md)."
    )


class Schedule(Section):
    """For `serve`."""

    cron: str = Field(description="A cron expression.")
    timezone: str = Field("UTC", description="An IANA time zone.")


class Apply(Section):
    """The live input, whose new samples `run` judges before it refits."""

    input: Places = Field(description="The store or files to score, as in `x.store`.")
    output: Place = Field(description="Where its scores and alarms go.")
    y: Places | None = Field(
        None,
        description="Lab values for the log. Default: those of `[y]`, if `x.store` is this input.",
    )
    baseline: BaselineSource = Field(
        "training", description="`own` takes the climatology and trend from that input."
    )
    stale_after: str | None = Field(
        None,
        description='How long nothing may arrive, such as "36h". Default: learned from the '
        "arrivals so far.",
    )


class Notify(Section):
    """Whom `run` tells."""

    env: str = Field(
        description="The name of the environment variable that holds the Apprise URLs."
    )

    @model_validator(mode="before")
    @classmethod
    def _names_a_variable(cls, given: Any) -> Any:
        """Refuse a URL without quoting it, since it may hold a password."""
        name = given.get("env", "_") if isinstance(given, dict) else "_"
        if not (isinstance(name, str) and name.isidentifier()):
            raise ValueError("env must name an environment variable; the URLs go in that variable")
        return given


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
    notify: Notify | None = None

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
            raise ValueError(f"y.balance is for {methods_with('classes')}; remove it for {method}")
        if self.validation and not self.model.takes("validation"):
            raise ValueError(
                f"{method} takes no [validation]: remove it, or set model.method to "
                f"{methods_with('validation')}"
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
                f"significance.permutations is for {methods_with('permutations')}; "
                f"remove it for {self.model.method}"
            )
        if self.model.missing == "nipals":
            raise ValueError('[significance] needs complete samples: set model.missing = "impute"')
        if self.significance.groups not in ("auto", self.groups):
            raise ValueError("significance.groups and validation.groups differ: set only one")
        return self

"""The sections `[x]` and `[y]`: what is read, and how it is prepared."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    BeforeValidator,
    Field,
    field_validator,
    model_validator,
)

from latent_stream.config.base import Names, Place, Places, Section, count_or_duration
from latent_stream.config.steps import (
    Lag,
    Step,
)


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


class Nearest(Section):
    """Each value of Y belongs to the one sample that is nearest in time."""

    nearest: str
    """The tolerance: how far apart the two may be."""


Rule = Literal["exact", "hour", "day", "month", "year", "stamp"]
Match = str | Nearest
"""A value of `y.match`, or a rule that follows from one."""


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
    window: int | str | None = Field(
        None,
        description="Train on the [latest samples](monitoring.md#a-rolling-window) only: a count, "
        'or a duration such as "90d".',
    )

    @property
    def lags(self) -> list[int]:
        """Those of the lag step, or none."""
        return [lag for step in self.preprocess if isinstance(step, Lag) for lag in step.lags]

    @field_validator("window", mode="before")
    @classmethod
    def _count_or_duration(cls, window: Any) -> Any:
        return None if window is None else count_or_duration(window)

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
    match: Rule | Nearest = Field(
        "exact",
        description="How time labels [pair](soft-sensors.md#pairing) with those of x: by a table "
        'such as `{ nearest = "10min" }`, or by a word.',
    )
    balance: bool = Field(False, description="For `plsda`: all classes weigh alike, however rare.")

    @field_validator("lead", mode="before")
    @classmethod
    def _later(cls, lead: Any) -> Any:
        return count_or_duration(lead)

    @field_validator("match", mode="before")
    @classmethod
    def _rule_or_tolerance(cls, match: Any) -> Any:
        if isinstance(match, Nearest) or (isinstance(match, str) and match in get_args(Rule)):
            return match
        if isinstance(match, dict) and set(match) == {"nearest"}:
            with suppress(ValueError):
                if isinstance(tolerance := count_or_duration(match["nearest"]), str):
                    return Nearest(nearest=tolerance)
        raise ValueError(
            f'give one of {", ".join(get_args(Rule))}, or a tolerance as {{ nearest = "10min" }}'
        )

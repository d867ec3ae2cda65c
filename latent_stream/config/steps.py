"""The settings of each preprocessing step."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    ConfigDict,
    Field,
    field_validator,
    model_validator,
)

from latent_stream.config.base import Section

_DATE = re.compile(r"\d{4}(-(0[1-9]|1[0-2])(-(0[1-9]|[12]\d|3[01])([T ][\d:.]+)?)?)?")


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

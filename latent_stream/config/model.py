"""The sections that say what is fitted, and how it is validated and tested."""

from __future__ import annotations

from typing import Any, Literal, Self

from pydantic import (
    Field,
    field_validator,
    model_validator,
)

from latent_stream.config.base import Section, count_or_duration

Method = Literal["pca", "pcr", "pls", "plsda", "mca", "cca"]
Solver = Literal["covariance", "gram", "stream"]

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


def methods_with(feature: str) -> str:
    """The methods that take an entry of `METHODS`, as words for an error message."""
    *others, last = (name for name, features in METHODS.items() if feature in features)
    return f"{', '.join(others)} or {last}" if others else last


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
                raise ValueError(f"{key} is for {methods_with(key)}; remove it for {self.method}")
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
        return count_or_duration(buffer)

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

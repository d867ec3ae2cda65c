"""What a preprocessing step is, and what is done with a sequence of them.

A step goes through these stages:

1. `from_config` builds it from its config entry and the labels of its columns.
2. `for_samples` settles the defaults that depend on the samples. `times` gives what the step must
   know of each sample, such as the month. The data matrix carries that beside the rows, among its
   extras, and `for_times` adapts the step to the training times.
3. If it learns from the data, one pass adds up the sums that `design` describes, for `learn`.
4. `apply` transforms a few rows at a time, so that no step copies the data.
5. A result stores `learned` as `stored_form` describes it, with `coords`. `restored` reads it.

A job has one sequence of steps. Each step belongs to X or to Y, and sees only those columns.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import xarray as xr

from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.data_matrix import Tile, finite_columns, mask_of
from latent_stream.matrix.field import Field

Extras = Mapping[str, np.ndarray]
"""One value for each row, by name: its weight, its fold, and what the steps' `times` gave."""
Side = Literal["x", "y"]
PREFIXES: dict[Side, str] = {"x": "", "y": "y_"}
"""What stands in front of the names of each side's steps and stored variables."""
ColumnIndex = slice | np.ndarray
"""Which of a step's columns an array holds."""


class Design(NamedTuple):
    """The weighted sums of rows that a step learns from, as a sparse design matrix.

    Both arrays are (terms, rows). For each j, row i times `factors[j, i]` is added to the sum
    with the number `slots[j, i]`.
    """

    slots: np.ndarray
    factors: np.ndarray


class StoredForm(NamedTuple):
    """How a result describes the parameters that a step has learned."""

    dim: str
    """The dimension that counts the parameters of a column, without the step's name in front."""
    meaning: str
    has_units: bool = False
    """Whether all the parameters are in the units of the data."""


@dataclass(frozen=True, kw_only=True)
class Step(ABC):
    """One preprocessing step. The defaults suit a step that learns nothing and needs no times."""

    name: str
    """Such as "step1" or "y_step1". It names the step's times and its stored variables."""
    side: Side = "x"
    learned: np.ndarray | None = None
    """(k, p): the k parameters of each column, once a step that learns has been fitted."""
    of_all_months: bool = field(default=False, compare=False)
    """Whether the step learns from more months than the model does."""
    needs_y: bool = field(default=True, compare=False)
    """Whether a sample must have a response for the step to learn from it."""

    kind: ClassVar[str]
    """The value of `step` in the config entry."""
    stored_form: ClassVar[StoredForm | None] = None
    needs_whole_rows: ClassVar[bool] = True
    """Whether the result in one column depends on other columns."""
    has_inverse: ClassVar[bool] = False
    keeps_units: ClassVar[bool] = True
    precedes_fill: ClassVar[bool] = False
    """Whether gaps are filled after the step, because it might refuse a filled value."""
    fills_gaps: ClassVar[bool] = False
    """Whether the step gives values to gaps, and leaves all other cells as they are."""

    @classmethod
    @abstractmethod
    def from_config(cls, setting: Any, name: str, columns: Columns) -> Self:
        """The unfitted step. It reads no sample labels, so `n_sums` is an upper bound."""

    def for_samples(self, samples: Coordinates) -> Step:
        """The step that suits the spacing of the training samples."""
        return self

    def times(self, samples: Coordinates) -> Field | None:
        """What the step must know of each sample, if anything."""
        return None

    def for_times(self, times: Field) -> Self:
        """The step adapted to the `times` of the training samples."""
        return self

    @property
    def n_sums(self) -> int:
        """How many sums of each column the step learns from; 0 if it learns nothing."""
        return 0

    def design(self, extras: Extras, n_rows: int) -> Design:
        """How these rows enter the sums. By default there is one sum, of all rows."""
        return Design(np.zeros((1, n_rows), np.intp), np.ones((1, n_rows)))

    def learn(self, weights: np.ndarray, sums: np.ndarray) -> Self:
        """The fitted step. By default its parameters are the weighted means.

        With D the design matrix, W the sample weights and O the indicator of the observed cells,
        `weights` is DWO and `sums` is DWX with 0 in the gaps. Both are (n_sums, p).
        """
        with np.errstate(invalid="ignore"):
            return replace(self, learned=sums / weights)

    @property
    def parameters(self) -> np.ndarray:
        """`learned`, of a step that is known to be fitted."""
        assert self.learned is not None, "the step is not fitted"
        return self.learned

    @abstractmethod
    def apply(
        self, x: np.ndarray, extras: Extras, columns: ColumnIndex = slice(None)
    ) -> np.ndarray:
        """The transformed rows, as a new float64 array. `x` is never written to.

        `x` holds whole rows if the step needs them, and otherwise these `columns`.
        """

    def invert(self, x: np.ndarray, extras: Extras) -> np.ndarray:
        """Undo `apply`, if the step `has_inverse`. This may overwrite `x`."""
        raise NotImplementedError(f"{self.kind} has no inverse")

    @property
    def catalogue_name(self) -> str:
        """The entry that describes `learned` in the catalogue of result variables."""
        return PREFIXES[self.side] + self.kind

    @property
    def variable(self) -> str:
        """The name under which a result stores `learned`."""
        return f"{self.name}_{self.kind}"

    def coords(self) -> dict[str, xr.Variable]:
        """What a result must store besides `learned` and the config entry."""
        return {}

    def restored(self, result: xr.Dataset) -> Self:
        """The step with what `coords` put into a result."""
        return self

    @property
    def counts_days(self) -> bool:
        """Whether new samples must be in the calendar of the training samples."""
        return False

    @property
    def keeps_months_apart(self) -> bool:
        """Whether what the step does in one month depends on the samples of no other month."""
        return not self.n_sums

    def check_times(self, times: Field) -> None:
        """Refuse new samples with `times` that the fitted step cannot transform."""
        return

    def check_folds(self, blocks: Iterable[Extras], n_folds: int) -> None:
        """Refuse folds whose samples the step cannot transform after learning from the others.

        `blocks` gives the extras of all samples, a block at a time.
        """
        return


@dataclass(frozen=True, kw_only=True)
class Baseline(Step):
    """A step that subtracts a function of time from each column: X − T·`learned`, with T `terms`.

    Such a step is linear in the samples, so a solver may apply it to a summary of the data.
    """

    needs_whole_rows = False
    has_inverse = True

    @property
    @abstractmethod
    def n_terms(self) -> int:
        """The number of parameters that the step learns for each column."""

    @abstractmethod
    def baseline(self, extras: Extras, columns: ColumnIndex = slice(None)) -> np.ndarray:
        """(rows, columns): what is subtracted, as a new array."""

    def apply(
        self, x: np.ndarray, extras: Extras, columns: ColumnIndex = slice(None)
    ) -> np.ndarray:
        baseline = self.baseline(extras, columns)
        return np.subtract(x, baseline, out=baseline)

    def invert(self, x: np.ndarray, extras: Extras) -> np.ndarray:
        return np.add(x, self.baseline(extras), out=x)

    def learns_from(self, extras: Extras) -> np.ndarray | bool:
        """Which of these rows the step learns from, if they train."""
        return True

    def terms(self, extras: Extras) -> np.ndarray:
        """(rows, k): the regressors, whose product with the parameters is the baseline."""
        return replace(self, learned=np.eye(self.n_terms)).baseline(extras)

    def level(self, columns: ColumnIndex = slice(None)) -> np.ndarray:
        """The magnitude of each column's baseline; 0 for a masked column."""
        return np.fmax.reduce(np.abs(self.parameters[:, columns]), axis=0, initial=0)


def steps_of(steps: Sequence[Step], side: Side) -> tuple[Step, ...]:
    """The steps that belong to X, or those that belong to Y."""
    return tuple(step for step in steps if step.side == side)


def learning_runs(steps: Sequence[Step], width: int) -> list[tuple[Step, ...]]:
    """Those of one side's steps that have yet to learn, in the groups that can share a pass.

    Consecutive baselines can. That pass carries their terms beside the side's `width` columns, so
    it takes no more terms than that.
    """
    runs: list[tuple[Step, ...]] = []
    n_terms = math.inf  # of the baselines in the last run, if the next step may join them
    for step in steps:
        if not step.n_sums or step.learned is not None:
            n_terms = math.inf
            continue
        joins = isinstance(step, Baseline) and n_terms <= width
        runs.append((*runs.pop(), step) if joins else (step,))
        own = step.n_terms if isinstance(step, Baseline) else math.inf
        n_terms = n_terms + own if joins else own
    return runs


def preprocess(tile: Tile, steps: Sequence[Step]) -> Tile:
    """The tile after these fitted steps. Y's steps are skipped if the tile has no Y."""
    if not steps:
        return tile
    values, filled = {"x": tile.x, "y": tile.y}, None
    for step in steps:
        if (before := values[step.side]).shape[1]:
            values[step.side] = after = step.apply(before, tile.extras)
            if step.fills_gaps and step.side == "x" and after is not before:
                filled = np.isnan(before) & ~np.isnan(after)
    x, y = values.values()
    if x is tile.x and y is tile.y:
        return tile
    return replace(tile, x=x, y=y, mask=_mask_after(tile, x, y, steps), filled=filled)


def _mask_after(
    tile: Tile, x: np.ndarray, y: np.ndarray, steps: Sequence[Step]
) -> np.ndarray | None:
    """`Tile.mask` for the preprocessed x and y."""
    if any(step.fills_gaps for step in steps):
        of_x, of_y = mask_of(x), mask_of(y)
        return None if of_x is None or of_y is None else np.concatenate([of_x, of_y])
    # Where no gap was filled, the mask still holds unless a step has made new gaps.
    if tile.mask is not None:
        for before, after, mask in zip((tile.x, tile.y), (x, y), tile.split_mask(), strict=True):
            if after is not before and not np.array_equal(mask, ~finite_columns(after)):
                return None
    return tile.mask


def last_without_inverse(steps: Sequence[Step]) -> Step | None:
    """The last of X's steps that has no inverse."""
    return next((step for step in reversed(steps_of(steps, "x")) if not step.has_inverse), None)


def invert(x: np.ndarray, steps: Sequence[Step], extras: Extras, side: Side = "x") -> np.ndarray:
    """Undo one side's steps, back to the last that has no inverse. This may overwrite `x`."""
    for step in reversed(steps_of(steps, side)):
        if not step.has_inverse:
            break
        x = step.invert(x, extras)
    return x


def final_baselines(
    steps: Sequence[Step], side: Side = "x", *, of_any_months: bool = False
) -> list[Baseline]:
    """The unbroken run of baselines with which one side's steps end, but for a fill.

    Those that learn from all months are not linear in the model's own rows, and so count only with
    `of_any_months`.
    """
    baselines: list[Baseline] = []
    for step in steps_of(steps, side):
        if not step.fills_gaps:
            counts = of_any_months or not step.of_all_months
            baselines = [*baselines, step] if isinstance(step, Baseline) and counts else []
    return baselines


def before_baselines(steps: Sequence[Step], side: Side = "x") -> tuple[Step, ...]:
    """All the steps but one side's `final_baselines`."""
    final = {step.name for step in final_baselines(steps, side)}
    return tuple(step for step in steps if step.name not in final)


def leftover(
    steps: Sequence[Step], columns: ColumnIndex = slice(None), side: Side = "x"
) -> np.ndarray | float:
    """For each of one side's columns, how much rounding error the final baselines may leave.

    A column that equals its baseline, such as the sea's temperature under ice, is left with
    nothing else, and standardising must not blow that up into a signal. The factor 1e-12 is a
    rule of thumb: some thousands of float64 roundings, and far below what float32 data resolves.
    """
    return 1e-12 * sum(s.level(columns) for s in final_baselines(steps, side, of_any_months=True))

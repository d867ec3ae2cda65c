"""Filling scattered gaps from a low-rank model of the rows, so that solvers see complete data.

No config entry names this step. A fit with `missing = "impute"` adds it once it has found gaps.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import Any, Self

import numpy as np
import xarray as xr

from latent_stream.linalg.ppca.model import Ppca
from latent_stream.matrix.coordinates import Columns
from latent_stream.matrix.data_matrix import ROW, finite_columns
from latent_stream.preprocessing.steps import (
    PREFIXES,
    ColumnIndex,
    Extras,
    Side,
    Step,
    StoredForm,
    steps_of,
)

_COLUMN_TERMS = ("mean", "scale", "noise")
_CHOSEN = ("shrinkage", "error_factor", "held_out_error")


@dataclass(frozen=True)
class FillPlan:
    """What a fill learns from, and how much it may spend."""

    rows: np.ndarray
    """The numbers of the rows to learn from, rising."""
    columns: np.ndarray
    """Which columns to fill."""
    rare: np.ndarray
    """The columns that have so few values that those rows may hold none."""
    reads_everything: bool
    """Whether those rows lie all over the data, so that reading them is a pass."""
    most_rank: int
    holds_rows: bool
    """Whether the rows stay in memory. Otherwise each sweep reads them again."""
    most_sweeps: int
    scored_rows: np.ndarray | None = None
    """The rows whose scores are computed once and kept, if any."""


@dataclass(frozen=True, kw_only=True)
class Fill(Step):
    """`learned` is (3 + k, p): each column's mean, scale and noise, and then its k loadings."""

    comes_first: bool = True
    """Whether it fills the data as it is stored, or its logarithm, so that the other steps learn
    from complete rows.

    Otherwise it fills their result. A few gaps hardly move a climatology, which can then stay as
    the solver's first pass has used it.
    """
    chosen: dict[str, float] = field(default_factory=dict)
    """The model's `_CHOSEN` fields."""
    plan: FillPlan | None = field(default=None, compare=False)
    scores: np.ndarray | None = field(default=None, compare=False)
    """(n, k): those of the training data's `scored_rows`, and NaN for its other rows.

    They spare later passes the regressions, and let a pass over columns fill them.
    """

    kind = "fill"
    stored_form = StoredForm("term", "mean, scale, noise and loadings of the model that fills gaps")
    needs_whole_rows = False
    has_inverse = True
    fills_gaps = True

    @classmethod
    def from_config(cls, setting: Any, name: str, columns: Columns) -> Self:
        return cls(name=name)

    @classmethod
    def of_side(cls, side: Side, plan: FillPlan | None = None, *, comes_first: bool = True) -> Self:
        """The unfitted step. It has the number 0, so the user's steps keep theirs."""
        return cls(name=f"{PREFIXES[side]}step0", side=side, plan=plan, comes_first=comes_first)

    @property
    def n_sums(self) -> int:
        return len(_COLUMN_TERMS) + self.plan.most_rank if self.plan else len(self.parameters)

    def with_model(self, model: Ppca) -> Self:
        learned = np.vstack([model.mean, model.scale, model.noise, model.loadings.T])
        chosen = {name: float(getattr(model, name)) for name in _CHOSEN}
        return replace(self, learned=learned, chosen=chosen)

    @cached_property
    def model(self) -> Ppca:
        mean, scale, noise = self.parameters[: len(_COLUMN_TERMS)]
        loadings = np.ascontiguousarray(self.parameters[len(_COLUMN_TERMS) :].T)
        return Ppca(mean, scale, noise, loadings, **self.chosen)

    def apply(
        self, x: np.ndarray, extras: Extras, columns: ColumnIndex = slice(None)
    ) -> np.ndarray:
        """Rows with no value stay empty. Rows without gaps come back as they are, not copied."""
        model = self.model
        known = ~np.isnan(model.mean[columns])
        if finite_columns(x)[known].all():
            return x
        gaps = np.isnan(x) & known
        rows = np.flatnonzero(gaps.any(1))
        scores = np.full((len(rows), model.rank), np.nan)
        if self.scores is not None and ROW in extras:
            scores = self.scores[extras[ROW][rows]]
        if isinstance(columns, slice):
            new = np.isnan(scores[:, 0])
            scores[new] = model.scores(x[rows[new]])
        filled = x.astype(np.float64)
        filled[rows] = np.where(gaps[rows], model.estimates(scores, columns), filled[rows])
        return filled

    def invert(self, x: np.ndarray, extras: Extras) -> np.ndarray:
        return x

    def coords(self) -> dict[str, xr.Variable]:
        dim, rank = f"{self.name}_term", self.model.rank
        terms = np.array([*_COLUMN_TERMS, *(f"loading {a + 1}" for a in range(rank))], object)
        return {
            dim: xr.Variable(
                dim, terms, {"rank": rank, "comes_first": int(self.comes_first), **self.chosen}
            )
        }

    def restored(self, result: xr.Dataset) -> Self:
        attrs = result[f"{self.name}_term"].attrs
        return replace(self, chosen={name: float(attrs[name]) for name in _CHOSEN})


def with_fill(steps: Sequence[Step], fill: Fill) -> tuple[Step, ...]:
    """The steps with the fill after them all, or else as early as they allow."""
    if not fill.comes_first:
        return (*steps, fill)
    leading = takewhile(lambda step: step.precedes_fill, steps_of(steps, fill.side))
    before = {step.name: step for step in leading}
    return (*before.values(), fill, *(step for step in steps if step.name not in before))


def fill_of(steps: Sequence[Step], side: Side = "x") -> Fill | None:
    return next((step for step in steps_of(steps, side) if isinstance(step, Fill)), None)

"""The matrix that a job reads, with the labels of its rows and columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from latent_stream.config import Config
from latent_stream.coords.spans import Positions
from latent_stream.errors import InputError
from latent_stream.inputs.folds import Folds
from latent_stream.inputs.groups import SampleGroups
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.data_matrix import (
    IN_ALL_MONTHS,
    AllMonths,
    DataMatrix,
    GapFound,
    InfinityFound,
)
from latent_stream.preprocessing.logarithm import NoLogarithm
from latent_stream.preprocessing.steps import Step, steps_of


def _no_groups() -> None:
    """The default of `Inputs.groups`. A lambda could not be pickled."""


@dataclass(frozen=True)
class SecondField:
    """The `[y]` of a PCA, which takes no part in the fit and is regressed on its scores."""

    config: Config
    """The job's settings as they were given. Those of the fit have no `[y]`."""
    inputs: Inputs
    """Y alone, in the place of X."""


@dataclass(frozen=True)
class Inputs:
    """A data matrix with the labels of its rows and columns, and what the settings add to it."""

    matrix: DataMatrix
    samples: Coordinates
    features: Columns
    responses: Columns
    area: np.ndarray | None = None
    """(p,): the area weights, which multiply the features after scaling."""
    y_area: np.ndarray | None = None
    """(m,): the same for Y."""
    steps: tuple[Step, ...] = ()
    """X's preprocessing steps and then Y's, not yet fitted."""
    folds: Folds | None = None
    n_absent_chunks: int = 0
    n_unpaired: int = 0
    """Samples of Y that have no partner in X."""
    groups: Callable[[], SampleGroups | None] = _no_groups
    """Gives the replicates that must be held out together. The first call reads the labels."""
    usable_shares: np.ndarray | None = None
    """(m,): for `y.balance`, in proportion to how much of each class's weight X lets train.
    None unless a fit has found empty or dropped samples that upset the balance."""
    all_months: Coordinates | None = None
    """The samples of `matrix.all_months`."""
    second_field: SecondField | None = None
    n_left_out: int = 0
    """Samples that monitoring keeps from training."""

    def taking(self, dim: str, chosen: Positions) -> Inputs:
        """The samples at these positions."""
        matrix, samples = self.matrix.taking(dim, chosen), self.samples.taking(dim, chosen)
        return replace(self, matrix=matrix, samples=samples)

    def in_months(self, dim: str, chosen: np.ndarray, *, keeps_others: bool) -> Inputs:
        """The samples at these positions. With `keeps_others`, the steps still learn from all."""
        own = self.taking(dim, chosen)
        if not keeps_others or own.matrix.n_samples == self.matrix.n_samples:
            return own
        matrix = replace(own.matrix, all_months=AllMonths(self.matrix, dim, chosen))
        steps = tuple(replace(step, of_all_months=True) for step in self.steps)
        return replace(own, matrix=matrix, steps=steps, all_months=self.samples)

    def _where(self, found: Exception) -> Inputs:
        """The inputs whose rows the exception counts."""
        if self.all_months and IN_ALL_MONTHS in getattr(found, "__notes__", ()):
            return replace(self, samples=self.all_months)
        return self

    def only_y(self, steps: Sequence[Step]) -> Inputs:
        """Y in the place of X, with its own among the `steps`. Its gaps are left unfilled."""
        own = (replace(s, side="x") for s in steps_of(steps, "y") if not s.fills_gaps)
        return replace(
            self,
            matrix=self.matrix.only_y(),
            features=self.responses,
            responses=Columns({}),
            area=None,
            y_area=None,
            steps=tuple(own),
        )

    def describe(self, row: int, column: int) -> str:
        """A cell of [X Y] in the user's labels."""
        p = self.features.size
        name = self.features.describe(column) if column < p else self.responses.describe(column - p)
        return f"{name} at {self.samples.describe(row)}"

    @contextmanager
    def naming_cells(self) -> Iterator[None]:
        """Turn a refused cell's row and column into an error that gives its labels."""
        try:
            yield
        except InfinityFound as found:
            raise InputError(
                f"{self._where(found).describe(*found.args)} is infinite. "
                "Correct it, or make it NaN."
            ) from None
        except NoLogarithm as found:
            side, row, column, value, offset = found.args
            column += self.features.size if side == "y" else 0
            cell = self._where(found).describe(row, column)
            raise InputError(
                f"{cell} reaches the log step as {value:g}, and must be above {0 - offset:g}. "
                "Correct it, make it NaN or exclude it, or give the step a larger `offset`."
            ) from None
        except GapFound as found:
            raise InputError(
                f'{self.describe(*found.args)} is missing, and the model has missing = "error". '
                'Fill the gap, or fit with "impute" or "drop".'
            ) from None

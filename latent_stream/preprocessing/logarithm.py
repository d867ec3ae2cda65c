"""The logarithm of each cell."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from latent_stream import config
from latent_stream.matrix.coordinates import Columns
from latent_stream.matrix.data_matrix import ROW
from latent_stream.preprocessing.steps import ColumnIndex, Extras, Step


class NoLogarithm(Exception):
    """A value that is not positive. The arguments are its side, its row, its column on that side,
    the value itself and the step's offset, for `Inputs` to name the cell."""


@dataclass(frozen=True, kw_only=True)
class Logarithm(Step):
    """Each value x becomes `factor` · ln(x + `offset`)."""

    factor: float
    """1/ln(base), and its negative for the logarithm of the reciprocal."""
    offset: float

    kind = "log"
    needs_whole_rows = False
    has_inverse = True
    keeps_units = False
    precedes_fill = True

    @classmethod
    def from_config(cls, setting: config.Log, name: str, columns: Columns) -> Self:
        factor = 1.0 if setting.base == "e" else 1 / math.log(setting.base)
        factor = -factor if setting.reciprocal else factor
        return cls(name=name, factor=factor, offset=setting.offset)

    def apply(
        self, x: np.ndarray, extras: Extras, columns: ColumnIndex = slice(None)
    ) -> np.ndarray:
        out = x.astype(np.float64)
        if self.offset:
            out += self.offset
        if np.fmin.reduce(out, axis=None, initial=1) <= 0:
            row, at = np.argwhere(out <= 0)[0]
            column = (columns.start or 0) + at if isinstance(columns, slice) else columns[at]
            value = float(x[row, at])
            raise NoLogarithm(self.side, int(extras[ROW][row]), int(column), value, self.offset)
        np.log(out, out=out)
        out *= self.factor
        return out

    def invert(self, x: np.ndarray, extras: Extras) -> np.ndarray:
        x /= self.factor
        np.exp(x, out=x)
        x -= self.offset
        return x

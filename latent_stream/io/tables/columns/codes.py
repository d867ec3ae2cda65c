"""Numbers such as −99.99, which stand for a gap in many files and are a reading in a few."""

from __future__ import annotations

import numpy as np

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import Block
from latent_stream.io.tables.numbers import given_numbers

_NINES = [float(f"{'9' * a}.{'9' * b}") for a in range(1, 8) for b in range(8 - a)]
"""Of up to seven digits, since float32 would round longer ones to a power of ten."""
_CODES = np.array(
    [-n for n in _NINES if n > 9]
    + [n for n in _NINES if n > 99]
    + [-200, -888, -8888, -7777, -999.25, -32767, -32768, 1 - 2**31, -(2**31)]
    + [sign * n for sign in (1, -1) for n in (9.99e8, 9.999e20, 9.99e33, 9.96921e36, 3.4028235e38)]
    + [sign * 10.0**n for sign in (1, -1) for n in (20, 30, 31, 35, 36, 38)]
)
"""Runs of nines, the codes of some loggers and of well logs, and the fills of GRIB and NetCDF."""


class Codes:
    """Finds the usual codes for gaps where they lie far outside the rest of their column."""

    def __init__(self, width: int, keep: tuple[str, ...]) -> None:
        self._keep = keep
        self._low, self._high = np.full(width, np.nan), np.full(width, np.nan)
        self._first: dict[tuple[int, float], str] = {}

    def add(self, block: Block, columns: list[int], values: np.ndarray) -> None:
        """Take in the `values` of some columns of a block, as (column, row)."""
        low, high = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
        for n in np.flatnonzero(_is_code(low) | _is_code(high)):
            kept = np.isin(values[n], given_numbers(self._keep, block.origin.decimal))
            found = _is_code(values[n])
            rows = np.flatnonzero(found & ~kept)
            for row in rows[np.unique(values[n, rows], return_index=True)[1]]:
                place = block.origin.at(block.lines[row])
                self._first.setdefault((columns[n], float(values[n, row])), place)
            others = np.where(found, np.nan, values[n])
            low[n], high[n] = np.fmin.reduce(others), np.fmax.reduce(others)
        self._low[columns] = np.fmin(self._low[columns], low)
        self._high[columns] = np.fmax(self._high[columns], high)

    def check(self, columns: list[int], names: list[str]) -> None:
        """Refuse the first code that stands apart in one of these columns."""
        wanted = set(columns)
        for (column, code), place in self._first.items():
            low, high = self._low[column], self._high[column]
            if column in wanted and _stands_apart(code, low, high):
                text = str(np.float32(code)) if np.float32(code).item() == code else repr(code)
                text = f"{code:.0f}" if code % 1 == 0 and abs(code) < 1e10 else text
                given = (
                    f"={text}" if "e" in text else f" {text}"
                )  # argparse takes -1e+30 for a flag
                others = "" if np.isnan(low) else f", where the rest is {low:g} to {high:g}"
                raise InputError(
                    f"{place}: {text} in column {names[column]!r} looks like a code for a gap"
                    f"{others}. Pass --missing{given} if it is one, or --keep{given} if it is a "
                    "reading."
                )


def _is_code(values: np.ndarray) -> np.ndarray:
    """Codes are compared as float32, in which many files once held them."""
    with np.errstate(over="ignore"):
        return np.isin(values.astype("f4"), _CODES.astype("f4"))


def _stands_apart(code: float, low: float, high: float) -> bool:
    """Whether a code is unlike the other values of its column, which run from `low` to `high`.

    These are rules of thumb. A negative code stands apart from values that are never negative, and
    by half of their range otherwise. A positive one may be a setting or a purity of 99.9, so it
    must be more than twice the largest of them.
    """
    if np.isnan(low):
        return code < -99 or code > 1e8
    if code < 0:
        return low >= 0 or (low - code > (high - low) / 2 and code < 1.5 * low)
    return code > 2 * max(high, -low)

"""How long features repeated a value or were missing in training, and the limits that follow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

SHORTEST_FAULT = 9
"""A feature must be dead or stuck for this many samples. With a tenth of the cells missing at
random, 200 features give a month of minutes one such gap in a hundred."""
_LONGEST_QUIET_OUTAGE = 16
"""In a time series, more empty samples in a row than this alarm whatever training had. One outage
of a week in the training record must not hide every empty night after it."""
_HEALTHY_SAMPLES = 100 * 43_200
"""Chance should give a data alarm at most once in this many samples: 100 months of minutes."""


@dataclass(frozen=True)
class LongestRuns:
    """The longest runs of training samples, from which the data alarms get their limits.

    They are described in the catalogue. NaN stands for a length that is not known.
    """

    repeat: np.ndarray
    gap: np.ndarray
    freeze: float
    outage: float

    @classmethod
    def read(cls, flat: Callable[[str], np.ndarray | None], header: dict[str, Any]) -> LongestRuns:
        """From a result's flat variables by name. The first release stored only counts of gaps."""
        values: list[Any] = [flat(f"longest_{own.name}") for own in fields(cls)]
        if all(own is not None for own in values):
            return cls(values[0], values[1], values[2].item(), values[3].item())
        has_gaps = bool(header["n_missing_cells"] or header["n_dropped_samples"])
        is_complete = np.full_like(np.asarray(flat("x_mean")), not has_gaps, bool)
        return cls.from_counts(is_complete, has_empty_samples=header["n_empty_samples"] > 0)

    @classmethod
    def from_counts(cls, is_complete: np.ndarray, *, has_empty_samples: bool) -> LongestRuns:
        """What is known without a search: a feature with a value in every sample had no gap."""
        repeat = np.full(len(is_complete), np.nan, np.float32)
        gap = np.where(is_complete, np.float32(0), repeat)
        return cls(repeat, gap, np.nan, np.nan if has_empty_samples else 0.0)

    def variables(self) -> Iterator[tuple[str, Any]]:
        """The catalogue's variables, with flat values."""
        return ((f"longest_{name}", values) for name, values in vars(self).items())

    def limits(
        self, columns: np.ndarray, is_constant: np.ndarray, n_samples: int, *, is_dated: bool
    ) -> np.ndarray:
        """The longest healthy runs (4, k) of some columns, for each kind of `linalg.runs`."""
        repeats, gaps = (own[columns].astype(float) for own in (self.repeat, self.gap))
        dead, stuck = (
            np.maximum(_with_margin(own, n_samples, len(columns)), SHORTEST_FAULT - 1)
            for own in (gaps, repeats - 1)
        )
        stuck[is_constant] = np.inf
        whole = np.array([self.outage, self.freeze - 1])
        limits = _with_margin(whole, n_samples, 1)
        # One frozen sample is no chance if k features never repeated in n: its odds are below n⁻ᵏ.
        is_noisy = np.count_nonzero(repeats == 1) * np.log(n_samples) > np.log(_HEALTHY_SAMPLES)
        limits[(whole == 0) & [True, is_noisy]] = 0
        limits[np.isnan(whole)] = SHORTEST_FAULT - 1
        if is_dated:
            limits[0] = 0 if np.isnan(self.outage) else min(limits[0], _LONGEST_QUIET_OUTAGE)
        return np.vstack([np.repeat(limits[:, None], len(columns), 1), dead, stuck])


def _with_margin(longest: np.ndarray, n_samples: int, n_features: int) -> np.ndarray:
    """The length that healthy runs pass about once in `_HEALTHY_SAMPLES` samples of all features.

    The lengths of runs have a tail that is about geometric. With L one more than the longest in n
    samples, a run reaches L in at most about one of their m = n/L stretches of that length, and so
    reaches k·L in one of mᵏ. For N healthy samples of p features, mᵏ = p·N/L gives k.
    A run that took up half of the record, or is not known, gives no limit.
    """
    length = longest + 1
    stretches = np.fmax(n_samples / length, 2)
    factor = np.maximum(np.log(n_features * _HEALTHY_SAMPLES / length) / np.log(stretches), 2)
    return np.where(stretches > 2, np.ceil(factor * length), np.inf)

"""Rows of X that are kept from one input, for the lags of the next input's first samples."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from latent_stream.matrix.data_matrix import DataMatrix

MOST_BYTES = 2**24
"""The kept rows take no more than this, which is small beside any memory budget."""
_N_INPUTS = 32
"""The ends of this many inputs are kept, so that a late file of the last month finds its past."""


@dataclass(frozen=True)
class KeptRows:
    """Rows in the order of time, which need not be consecutive."""

    times: np.ndarray
    """(k,): as `coords.timeline.clock` gives them."""
    values: np.ndarray
    """(k, other samples, p): physical values, before any step but `resample`."""

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, at: slice | np.ndarray) -> KeptRows:
        return KeptRows(self.times[at], self.values[at])

    def before(self, time: float, count: int) -> KeptRows:
        """The last `count` rows that are earlier than `time`."""
        stop = int(self.times.searchsorted(time))
        return self[max(stop - count, 0) : stop]


@dataclass(frozen=True)
class InputEnd:
    """What it takes to keep the last rows of an input. They are not read until then."""

    record: DataMatrix
    """The input before its lags are taken."""
    first_time: float
    last_times: np.ndarray
    """Those of the last `reach` rows, or of all if the input is shorter."""
    reach: int
    """The longest lag."""
    kept: KeptRows | None
    """The rows of earlier inputs."""

    @property
    def n_rows_that_fit(self) -> int:
        record = self.record
        return MOST_BYTES // (8 * record.n_features * math.prod([*record.samples.values()][1:]))

    def to_keep(self) -> KeptRows:
        """The input's last rows with the kept ones outside its span, as far as there is room.

        The rows before the input's start stay too if they can, since it may be given again.
        """
        own = self._read()
        if (kept := self.kept) is None:
            return own
        parts = kept[kept.times < self.first_time], own, kept[kept.times > own.times[-1]]
        rows = KeptRows(
            np.concatenate([part.times for part in parts]),
            np.concatenate([part.values for part in parts]),
        )
        positions, start = np.arange(len(rows)), len(parts[0])
        is_near = (positions >= start - self.reach) & (positions < start + len(own))
        is_last = positions >= len(rows) - self.reach
        by_use = np.lexsort([positions, is_near, is_last])
        return rows[np.sort(by_use[-min(_N_INPUTS * self.reach, self.n_rows_that_fit) :])]

    def _read(self) -> KeptRows:
        record, count = self.record, len(self.last_times)
        length = record.samples[record.lead]
        region = {record.lead: slice(length - count, length)}
        values = np.hstack([field.packing.decode(field.read(region)) for field in record.x])
        return KeptRows(self.last_times, values.reshape(count, -1, record.n_features))

"""What a log keeps so that the next run can go on with its runs of gaps and repeats."""

from __future__ import annotations

import io
from dataclasses import astuple, dataclass, field, replace

import numpy as np

from latent_stream.linalg.runs import DEAD, RUN
from latent_stream.matrix.coordinates import Columns
from latent_stream.matrix.lagged import input_columns
from latent_stream.score_log.label_union import positions_in
from latent_stream.score_log.placement import Placement
from latent_stream.score_log.stored import PublishedLog
from latent_stream.storage.location import Location
from latent_stream.storage.manifest import RECORDS_GROUP

_KEY = f"{RECORDS_GROUP}/runs.npz"
_STORED = np.dtype(
    [*RUN.descr, ("limit", "f8"), ("is_alarm", "?"), ("is_open", "?"), ("fault", "i8")]
)


@dataclass(slots=True)
class Run:
    """A run of `linalg.runs`, at positions of the log and among its features without lags."""

    kind: int
    column: int
    start: int
    stop: int
    length: int
    limit: float
    """The longest that it may be without an alarm."""
    is_alarm: bool = False
    is_open: bool = False
    """Whether the next sample may continue it."""
    fault: int = 0
    """The number of its `DataFault`, once it has one."""


@dataclass(frozen=True)
class RunRecord:
    runs: list[Run] = field(default_factory=list)
    """Those that are in alarm or open."""
    last_at: int = -1
    """The position of the last sample that is not empty."""
    last: dict[int, float] = field(default_factory=dict)
    """Its value of each watched feature."""

    @classmethod
    def of(cls, log: PublishedLog | None, placement: Placement, features: Columns) -> RunRecord:
        """The old log's record, with the positions and the `features` of the new log."""
        if log is None or _KEY not in log.files:
            return cls()
        with np.load(io.BytesIO(log.published.read_bytes(_KEY)), allow_pickle=False) as arrays:
            runs, last_at, columns, values = (arrays[f"arr_{i}"] for i in range(4))
        runs["start"] = moved(placement, runs["start"])
        runs["stop"] = moved(placement, runs["stop"] - 1) + 1
        places = positions_in(input_columns(log.schema.stacker.features), features)
        if places is not None:
            of_features = runs["kind"] >= DEAD
            runs["column"][of_features] = places[runs["column"][of_features]]
            runs, columns = runs[runs["column"] >= 0], places[columns]
        last = dict(zip(columns.tolist(), values.tolist(), strict=True))
        return cls([Run(*run) for run in runs.tolist()], int(moved(placement, last_at)[0]), last)

    def ending_with(self, at: int, columns: np.ndarray, values: np.ndarray) -> RunRecord:
        last = dict(zip(columns.tolist(), values.tolist(), strict=True))
        return replace(self, last_at=at, last=last)

    def store(self, staging: Location) -> None:
        if self.runs or self.last:
            runs = np.array([astuple(run) for run in self.runs], _STORED)
            last = np.array(list(self.last), int), np.array(list(self.last.values()), float)
            np.savez(content := io.BytesIO(), runs, np.array([self.last_at]), *last)
            (staging / _KEY).write_bytes(content.getvalue())


def moved(placement: Placement, positions: np.ndarray) -> np.ndarray:
    """The positions in the new log of some samples of the old."""
    if isinstance(placement.logged, range):
        return positions
    places = placement.start + inverse(placement.logged)
    positions, is_moved = positions.copy(), positions >= placement.start
    positions[is_moved] = places[positions[is_moved] - placement.start]
    return positions


def inverse(positions: np.ndarray) -> np.ndarray:
    """Where each of the positions is, from the lowest to the highest. −1 stands for none."""
    at = np.flatnonzero(positions >= 0)
    return at[np.argsort(positions[at])]

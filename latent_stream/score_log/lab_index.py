"""Which stretches of a log have been given which lab values already.

A lab's file is given whole every night, and only its end is new. The log is therefore cut into
blocks, and remembers for each a hash of the rows of Y that are near enough in time to belong to it.
A block whose samples and hash are unchanged is neither paired nor read.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from latent_stream.config.data import Nearest
from latent_stream.coords.durations import Duration, microseconds_of
from latent_stream.coords.matching import tolerance_of
from latent_stream.coords.periods import period_name
from latent_stream.coords.segments import mapped
from latent_stream.inputs.seasons import period_length
from latent_stream.matrix.responses import small_table
from latent_stream.matrix.selection import Selected
from latent_stream.model.fitted import Model
from latent_stream.score_log.chunking import MIN_CHUNK_SAMPLES
from latent_stream.score_log.pairing import Pairing
from latent_stream.score_log.placement import Placement
from latent_stream.score_log.records import read_record, write_record
from latent_stream.score_log.stored import PublishedLog
from latent_stream.storage.location import Location
from latent_stream.storage.state import digest

_RECORD = "lab_index.npz"
_BLOCK = MIN_CHUNK_SAMPLES
"""The leading positions in a block. Most logs have chunks of this length."""
_HOUR, _DAY = 3600 * 10**6, 86_400 * 10**6
PERIODS = {"hour": _HOUR, "day": _DAY, "month": 31 * _DAY, "year": 366 * _DAY}
"""The longest period of each `y.match`, in microseconds."""
_ROUNDING = 10**6
"""Dates up to a second apart may count as equal."""


@dataclass(frozen=True)
class LabIndex:
    """The arrays have an entry for each block."""

    starts: np.ndarray
    """The time of its first sample, in microseconds."""
    hashes: np.ndarray
    """That of the rows that it was last paired with."""
    n_paired: np.ndarray
    """How many of those rows belong to its samples."""

    @classmethod
    def still_valid(cls, old: PublishedLog | None, placement: Placement) -> LabIndex:
        """The old log's entries for the blocks whose samples, and the next one, stay the same."""
        if (arrays := read_record(old, _RECORD)) is None:
            return cls(np.zeros(0, np.int64), np.zeros(0, "S32"), np.zeros(0, np.int64))
        count = max(n_in_place(placement) - 1, 0) // _BLOCK
        return cls(**{name: values[:count] for name, values in arrays.items()})

    @classmethod
    def of(
        cls, model: Model, y: Selected, names: list[str], pairing: Pairing, old: PublishedLog | None
    ) -> tuple[LabIndex, list[slice]] | None:
        """The index once Y has joined the log, and the spans that must be paired for that.

        `count_paired` is still to be called for those. The answer is None unless the log is in the
        order of its dates, and Y is a small table with dates.
        """
        dim = pairing.samples.dims[0]
        if not _are_dated(y, names, pairing) or (table := small_table(y, names, dim)) is None:
            return None
        times = mapped(microseconds_of, y.values(dim))
        order = np.argsort(times, kind="stable")
        times, table = times[order], [values[order] for values in table]
        known, size = cls.still_valid(old, pairing.placement), pairing.placement.size
        later = [*range(len(known.starts) * _BLOCK, size, _BLOCK), size - 1]
        edges = np.append(known.starts, [_time_at(pairing, position) for position in later])
        index = cls(
            edges[:-1], *(_padded(v, len(edges) - 1) for v in (known.hashes, known.n_paired))
        )
        shift, reach = _shift_and_reach(model)
        lows = times.searchsorted(edges[:-1] + shift - reach)
        highs = times.searchsorted(edges[1:] + shift + reach, "right")
        settings, spans = _settings(model), []
        for block, rows in enumerate(map(slice, lows, highs)):
            own = digest(settings, times[rows], [values[rows] for values in table]).encode()
            if own != index.hashes[block]:
                index.hashes[block], index.n_paired[block] = own, 0
                spans += [(block * _BLOCK, min((block + 1) * _BLOCK, size))] * bool(
                    times[rows].size
                )
        return index, _joined(spans)

    def count_paired(self, positions: np.ndarray) -> None:
        """Add a row of Y for each of these positions of the log."""
        np.add.at(self.n_paired, positions // _BLOCK, 1)

    def store(self, staging: Location) -> None:
        if self.starts.size:
            write_record(staging, _RECORD, vars(self))


def _are_dated(y: Selected, names: list[str], pairing: Pairing) -> bool:
    """Whether the stamps of both sides are NumPy's dates, and say by themselves what pairs."""
    dim, labels = pairing.samples.dims[0], pairing.labels
    return (
        labels is not None
        and labels.encoding.kind == "dates"
        and pairing.placement.is_ascending
        and period_name(dim) not in (*pairing.coordinates, *y.source.coordinates)
        and all(dim in y.sizes(name) for name in names)
        and y.source.periods(dim) is None
        and y.values(dim).dtype.kind == "M"
    )


def n_in_place(placement: Placement) -> int:
    """How many of the new log's first positions have the sample that they had in the old."""
    logged = placement.logged
    if isinstance(logged, range):
        return placement.start + len(logged)
    is_in_place = logged == placement.start + np.arange(len(logged))
    return placement.start + int(np.append(is_in_place, False).argmin())


def _time_at(pairing: Pairing, position: int) -> int:
    assert pairing.labels is not None
    sources = pairing.placement.sources(slice(position, position + 1))
    return int(pairing.labels.encoded(*sources)[0]) // 1000


def _shift_and_reach(model: Model) -> tuple[int, int]:
    """A sample's lab value is stamped within `reach` microseconds of its own time plus `shift`."""
    assert model.config.y is not None
    match, lead = model.config.y.match, model.lead
    reach = _ROUNDING + (
        tolerance_of(match) if isinstance(match, Nearest) else PERIODS.get(match, 0)
    )
    for side in "xy":
        if period := period_length(model.config, side):
            reach += round(2e6 * period.mean_seconds)
    if lead is None or not isinstance(lead.length, Duration):
        return 0, reach
    months = 2 * PERIODS["month"] if lead.length.months else 0
    return round(1e6 * lead.length.mean_seconds), reach + lead.tolerance + months


def _settings(model: Model) -> str:
    """A hash of all that decides, beside the data, where a row of Y goes in the log."""
    assert model.config.y is not None
    responses = [
        (name, {key: coord.values for key, coord in axes.coords.items()})
        for name, axes in model.stacker.responses.by_variable.items()
    ]
    return digest(repr(model.config.y.match), repr(model.lead), responses)


def _padded(values: np.ndarray, length: int) -> np.ndarray:
    return np.append(values, np.zeros(length - len(values), values.dtype))


def _joined(spans: list[tuple[int, int]]) -> list[slice]:
    """Rising spans, with those that touch made one."""
    joined: list[slice] = []
    for start, stop in spans:
        touches = joined and joined[-1].stop == start
        joined.append(slice(joined.pop().start if touches else start, stop))
    return joined

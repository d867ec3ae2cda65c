"""Where the samples of an input go along a log's leading dimension.

A sample takes the place of the logged one with its label. Other samples are added: dates in
order, numbers in order if both sides are, and anything else at the end. Labels are read a segment
at a time, and only those that a back-fill or a reordering moves are held in memory.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from latent_stream.coords import labels
from latent_stream.coords.headroom import reserve
from latent_stream.coords.segments import SEGMENT, decoding_bytes
from latent_stream.errors import InputError
from latent_stream.score_log.coordinates import Coordinate, Encoded

Positions = np.ndarray | range
PAIRING_BYTES = 160
"""The bytes for each label that is paired in memory, beside the label itself. That allows for
twenty arrays of positions."""
_FIRST_STEP_BACK = 2**14
"""How far a search first looks back from the end of the log: the length of a usual chunk."""


@dataclass(frozen=True)
class Placement:
    """From `start` on, each position of the new log has a logged sample, a given one, or both."""

    start: int
    """The logged samples before this stay where they are, and the input has none of them."""
    logged: Positions
    """The position in the old log of each sample from `start` on."""
    given: Positions
    """The same in the input. In both, −1 stands for no sample, and so does running out."""
    is_ascending: bool = False
    """Whether the new log's labels are in order, so that the next run can search them."""

    @classmethod
    def in_a_row(
        cls, start: int, n_logged: int, n_given: int, ascending: bool = False
    ) -> Placement:
        """The input in its own order from `start` on, over any logged samples that are there."""
        return cls(start, range(start, n_logged), range(n_given), ascending)

    @property
    def size(self) -> int:
        return self.start + max(len(self.logged), len(self.given))

    @property
    def is_in_a_row(self) -> bool:
        """Whether the input's samples follow one another from `start` on, in their own order."""
        return isinstance(self.given, range)

    @property
    def is_input_alone(self) -> bool:
        """Whether the new log is just the input, in its own order."""
        return self.is_in_a_row and len(self.given) == self.size

    def has_logged_copies(self, n_given: int) -> bool:
        """Whether each of the input's first `n_given` positions takes the place of a logged one."""
        if isinstance(self.given, range):
            return n_given <= len(self.logged)
        among_first = (self.given >= 0) & (self.given < n_given)
        return bool((np.asarray(self.logged)[among_first] >= 0).all())

    def sources(self, span: slice) -> tuple[np.ndarray, np.ndarray]:
        """The positions in the old log and in the input that fill a span of the new log."""
        logged, given = np.full((2, span.stop - span.start), -1)
        head = min(max(self.start - span.start, 0), len(logged))
        logged[:head] = np.arange(span.start, span.start + head)
        rest = slice(span.start + head - self.start, span.stop - self.start)
        for out, positions in ((logged, self.logged), (given, self.given)):
            part = positions[rest] if head < len(out) else range(0)
            out[head : head + len(part)] = (
                np.arange(part.start, part.stop) if isinstance(part, range) else part
            )
        return logged, given


def place_by_label(
    coordinate: Coordinate, was_ascending: bool | None, known: range, what: str
) -> Placement:
    """Place an input by the labels of the leading dimension.

    `was_ascending` is the old log's `Placement.is_ascending`, where that is known. The log has the
    input's first labels at the positions `known`. `what` names the two sides in errors.
    """
    logged, given = coordinate.logged, coordinate.given
    log_ascends = logged.is_ascending() if was_ascending is None else was_ascending
    input_ascends = given.is_ascending(len(known) if log_ascends else 0)
    both_ascend = log_ascends and input_ascends
    keeps_order = both_ascend or given.encoding.kind in ("dates", "cftime")
    if not len(logged) or (keeps_order and not log_ascends):
        start = 0
    elif known and both_ascend:
        start = known.start
    elif keeps_order:
        lowest = given[:1][0] if input_ascends else min(part.min() for _, part in given.segments())
        start = _first_not_below(logged, lowest)
    else:
        start = _first_shared(logged, given, what)
    n_known = len(known) if start == known.start else 0
    if (both_ascend or not keeps_order) and _lies_over(given, logged, start, n_known):
        return Placement.in_a_row(start, len(logged), len(given), keeps_order)
    return _place_in_memory(coordinate, start, what, sort=keeps_order)


def _lies_over(given: Encoded, logged: Encoded, start: int, n_known: int) -> bool:
    """Whether the input can simply be laid over the log from `start` on.

    A missing label does not show which sample it belongs to, so it cannot be the only evidence.
    """
    overlap = min(len(given), len(logged) - start)
    if overlap and given.encoding.is_missing(given[overlap - 1 : overlap]).any():
        return False
    return given.repeats(logged, start, n_known)


def _place_in_memory(coordinate: Coordinate, start: int, what: str, *, sort: bool) -> Placement:
    """Pair the whole input with the log from `start` on, and add the samples that find no pair."""
    logged, given, encoding = coordinate.logged, coordinate.given, coordinate.encoding
    reserve(pairing_bytes(len(given) + len(logged) - start, encoding.dtype))
    old, new = logged[start:], given[:]
    partners = _partners(new, old, what)
    is_missing = encoding.is_missing(new)
    holds_whole_log = start == 0 and np.count_nonzero(partners >= 0) == len(old)
    if not holds_whole_log and (partners[is_missing] >= 0).any():
        _check_all_new(partners, is_missing, what)
        partners[is_missing] = -1
    added = np.flatnonzero(partners < 0)
    logged_at = np.r_[start + np.arange(len(old)), np.full(len(added), -1)]
    given_at = np.r_[np.full(len(old), -1), added]
    given_at[partners[partners >= 0]] = np.flatnonzero(partners >= 0)
    if sort:
        order = np.argsort(np.r_[old, new[added]], kind="stable")
        logged_at, given_at = logged_at[order], given_at[order]
    return Placement(start, logged_at, given_at, is_ascending=sort)


def _check_all_new(partners: np.ndarray, is_missing: np.ndarray, what: str) -> None:
    """A sample whose label is missing is known to be new only if all the input's others are."""
    if is_missing.all() or (partners[~is_missing] >= 0).any():
        raise InputError(
            f"Cannot pair {what}: the input has no label at position {is_missing.argmax()}, and "
            "the log has such a sample too. Give the sample a label, or choose another output."
        )


def pairing_bytes(n_labels: int, dtype: Any) -> int:
    return n_labels * (PAIRING_BYTES + decoding_bytes(np.dtype(dtype)))


def _first_not_below(logged: Encoded, lowest: Any) -> int:
    """The first position of an ascending log whose label is at least `lowest`, or else the end.

    The search goes back from the end in doubling steps, since new samples are mostly the latest.
    """
    if lowest.dtype.kind == "f":  # a label that differs only by float32's rounding is the same
        lowest = lowest - np.abs(lowest) * np.finfo("f4").eps
    high, step = len(logged), _FIRST_STEP_BACK
    while (low := max(high - step, 0)) > 0 and logged[low : low + 1][0] >= lowest:
        high, step = low, 2 * step
    starts = range(low, high, SEGMENT)
    after = bisect.bisect_left(starts, lowest, lo=1, key=lambda at: logged[at : at + 1][0])
    low = starts[after - 1]
    return low + int(logged[low : min(low + SEGMENT, high)].searchsorted(lowest))


def _first_shared(logged: Encoded, given: Encoded, what: str) -> int:
    """The first logged position whose label the input has too, or else the end."""
    if np.array_equal(logged[:1], given[:1]):
        return 0
    reserve(pairing_bytes(len(given), given.encoding.dtype))
    distinct = pd.unique(given[:])
    for low, part in logged.segments():
        if (shared := _positions_among(part, distinct, what) >= 0).any():
            return low + int(shared.argmax())
    return len(logged)


def _positions_among(wanted: np.ndarray, distinct: np.ndarray, what: str) -> np.ndarray:
    """`labels.pair` as an array, in which NaN pairs with NaN."""
    positions = np.array(labels.pair(wanted, distinct, what))
    if (is_nan := pd.isna(distinct)).any():
        positions[pd.isna(wanted)] = is_nan.argmax()
    return positions


def _partners(new: np.ndarray, old: np.ndarray, what: str) -> np.ndarray:
    """For each new label, its position among the old, or −1.

    The copies of a repeated label pair in turn, as in the hour when clocks go back. An input that
    reaches the end of the log and has fewer copies is a rolling window that has dropped the first
    ones, so its copies pair with the last.
    """
    if not len(old):
        return np.full(len(new), -1)
    new_codes, new_labels = pd.factorize(new, use_na_sentinel=False)
    old_codes, old_labels = pd.factorize(old, use_na_sentinel=False)
    codes = _positions_among(new_labels, old_labels, what)[new_codes]  # numbered like the old
    old_counts = np.bincount(old_codes)
    new_counts = np.bincount(codes[codes >= 0], minlength=len(old_counts))
    turn = pd.Series(new_codes).groupby(new_codes).cumcount().to_numpy()
    if new_counts[old_codes[-1]] >= old_counts[old_codes[-1]]:
        turn = turn + np.maximum(old_counts - new_counts, 0)[codes]
    paired = (codes >= 0) & (turn < old_counts[codes])
    by_label, first_copy = np.argsort(old_codes, kind="stable"), np.cumsum(old_counts) - old_counts
    partners = np.full(len(new), -1)
    partners[paired] = by_label[first_copy[codes[paired]] + turn[paired]]
    return partners

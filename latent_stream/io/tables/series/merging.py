"""The rows that several files have for one stretch of time, with each sample once.

A sample is known by its time and its turn. The turn counts the samples of one time from 0, so it is
1 in the second pass of the hour when clocks go back.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd

from latent_stream.io.tables.series.clocks import HOUR, may_come_twice
from latent_stream.io.tables.series.rows import Rows, is_text_key, text_key


@dataclass(frozen=True)
class Correction:
    """Numbers on which two files disagree, and the first of them. Files go by their ranks."""

    count: int
    n_other_rows: int
    """The rows that disagree in most of their numbers."""
    time: int
    key: str
    kept: tuple[int, float]
    dropped: tuple[int, float]


class Merger:
    """Takes the files in the order in which they begin, and holds their samples by time and turn.

    Each cell comes from the file of the highest rank that has a value for it.
    """

    def __init__(self, *, is_utc: bool) -> None:
        self._is_utc = is_utc
        self.rows = Rows(np.empty(0, np.int64), [], np.empty((0, 0)), {})
        self.corrections: list[Correction] = []
        self._turns = np.empty(0, np.int64)
        self._ranks = np.empty((0, 0), np.int32)

    def add(self, new: Rows, rank: int) -> None:
        """`new` are one file's rows, in the order in which they were recorded."""
        if not len(new.times):
            return
        new, turns = self._with_turns(new)
        at = self._make_room(new, turns)
        values, ranks = self.rows.values[at], self._ranks[at]
        offered = new.numbers(self.rows.keys)
        self._note_corrections(new.times, (ranks, values), (np.full_like(ranks, rank), offered))
        wins = ~np.isnan(offered) & (rank > ranks)
        self.rows.values[at] = np.where(wins, offered, values)
        self._ranks[at] = np.where(wins, rank, ranks)

    def _may_come_twice(self, time: int) -> bool:
        return not self._is_utc and may_come_twice(time)

    def _with_turns(self, new: Rows) -> tuple[Rows, np.ndarray]:
        """The rows without those that the file itself repeats, and the turn of each."""
        turns = np.zeros(len(new.times), np.int64)
        if (goes_back := np.diff(new.times) <= 0).any():
            hours = np.unique(new.times[1:][goes_back] // HOUR).tolist()
            twice = [hour for hour in hours if self._may_come_twice(hour * HOUR)]
            is_copy = pd.DataFrame(new.values).assign(time=new.times).duplicated().to_numpy()
            new = new.taking(~is_copy | np.isin(new.times // HOUR, twice))
            turns = pd.Series(new.times).groupby(new.times).cumcount().to_numpy(copy=True)
            for hour in twice:
                within = np.flatnonzero(new.times // HOUR == hour)
                steps_back = np.r_[0, np.cumsum(np.diff(new.times[within]) <= 0)]
                if steps_back[-1] == 1:  # an export that is sorted by its local times has many
                    turns[within] = steps_back
        if self._may_come_twice(new.times[0]):
            within = new.times // HOUR == new.times[0] // HOUR
            if not turns[within].any() and self._is_second_pass(new, within):
                turns[within] = 1
        return new, turns

    def _is_second_pass(self, new: Rows, within: np.ndarray) -> bool:
        """Whether a file begins after the clocks went back, which only its values can show.

        An overlap mostly repeats the earlier file's values, and another hour mostly does not.
        """
        first, second = (self._agreement(new, within, turn) for turn in (0, 1))
        if first is None:
            return second is not None
        return first < 0.5 or (second is not None and second > first)

    def _agreement(self, new: Rows, within: np.ndarray, turn: int) -> float | None:
        """The share of equal cells beside the samples of one turn, or None if they share no cell.

        Constant columns, such as set points, are equal in both hours, and so do not count.
        """
        held = self.rows.taking(self._turns == turn)
        _, own, other = np.intersect1d(new.times[within], held.times, return_indices=True)
        varies = np.fmin.reduce(new.values) < np.fmax.reduce(new.values)
        offered, values = new.values[within][own], held.taking(other).numbers(new.keys)
        is_shared = ~np.isnan(offered) & ~np.isnan(values) & (varies | ~varies.any())
        return float((offered == values)[is_shared].mean()) if is_shared.any() else None

    def _make_room(self, new: Rows, new_turns: np.ndarray) -> np.ndarray:
        """Add empty rows and columns for what is new, and return where each row of `new` lies."""
        old = self.rows
        times, turns = np.r_[old.times, new.times], np.r_[self._turns, new_turns]
        order = np.lexsort((turns, times))
        is_first = np.r_[True, (np.diff(times[order]) != 0) | (np.diff(turns[order]) != 0)]
        positions = np.empty(len(times), np.int64)
        positions[order] = np.cumsum(is_first) - 1
        keys, samples = list(dict.fromkeys(old.keys + new.keys)), order[is_first]
        values = np.full((len(samples), len(keys)), np.nan)
        ranks = np.full(values.shape, -1, np.int32)
        held = positions[: len(old.times)], slice(len(old.keys))
        values[held], ranks[held] = old.values, self._ranks
        self.rows = Rows(times[samples], keys, values, old.words | new.words)
        self._turns, self._ranks = turns[samples], ranks
        return positions[len(old.times) :]

    def _note_corrections(self, times: np.ndarray, *sides: tuple[np.ndarray, np.ndarray]) -> None:
        """Each side is the ranks and the values of some cells."""
        (_, one), (_, other) = sides
        # A label such as a row's number is held as text too, and may differ between files.
        keys = dict.fromkeys(self.rows.keys)
        is_number = np.array([not (is_text_key(key) or text_key(key) in keys) for key in keys])
        is_shared = ~np.isnan(one) & ~np.isnan(other) & is_number
        if (differs := is_shared & (one != other)).any():
            row, column = cell = np.unravel_index(differs.argmax(), differs.shape)
            dropped, kept = sorted((int(ranks[cell]), float(own[cell])) for ranks, own in sides)
            n_other_rows = int((2 * differs.sum(1) > is_shared.sum(1)).sum())
            time, key = int(times[row]), self.rows.keys[column]
            self.corrections.append(
                Correction(int(differs.sum()), n_other_rows, time, key, kept, dropped)
            )

"""Filling the new log from the old one and from the samples that were just scored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import numpy as np

from latent_stream.matrix.field import Region
from latent_stream.score_log.placement import Placement
from latent_stream.score_log.schema import EVENT_COLUMNS, LAB_VARIABLES
from latent_stream.score_log.staged import StagedLog, leading_span
from latent_stream.score_log.stored import StoredSamples

_ROUNDING = 1e-9
"""T² and Q that agree this closely are the same: other blocks give BLAS another order of sums."""


@dataclass
class Changes:
    """What a run does to the log."""

    first: int
    """The first leading position that has a new sample."""
    n_new_samples: int = 0
    """The samples that the log lacked, or that had other values there."""
    n_new_alarms: int = 0
    """The alarms that no earlier run has raised."""
    alarms_gained: int = 0
    """The change in the number of the log's samples that are in alarm, which may be negative."""
    skipped_gained: int = 0
    """The change in the number of its samples that could not be scored."""
    rescored_with_lab_values: list[Region] = field(default_factory=list)
    """The regions in which a sample that has lab values got other scores."""


@dataclass(frozen=True)
class Merge:
    """The two sources of the new log's samples, and where each sample goes."""

    placement: Placement
    begin: int
    """The first position of the input that was scored."""
    logged: StoredSamples
    scored: StoredSamples
    only_new: bool = False
    """Whether a sample that has been judged keeps its values, unless it has gained some."""
    corrected: Sequence[range] = ()
    """The leading positions that lose a data alarm. Their true values have not been judged yet."""

    def _sources(self, region: Region) -> tuple[np.ndarray, np.ndarray]:
        """Each leading position's place in the old log and among the new scores, or −1."""
        logged_at, given_at = self.placement.sources(leading_span(region))
        return logged_at, np.where(given_at >= self.begin, given_at - self.begin, -1)

    def replaces_all(self, regions: list[Region]) -> bool:
        """Whether every logged sample that has values gets new ones."""
        if self.only_new:
            return False
        for region in regions:
            logged_at, scored_at = self._sources(region)
            if ((logged_at >= 0) & (scored_at < 0)).any():
                return False
            before = self.logged.read("q", logged_at, region)
            after = self.scored.read("q", scored_at, region)
            if (np.isnan(after) & ~np.isnan(before)).any():
                return False
        return True

    def into(self, log: StagedLog) -> Changes:
        changes = Changes(self.placement.size)
        for region in log.target.grid.regions():
            logged_at, scored_at = self._sources(region)
            if (scored_at < 0).all():
                log.take(region, self.logged, logged_at, log.schema.columns)
                continue
            overlay = _Overlay(self, region, logged_at, scored_at)
            overlay.write(log)
            overlay.count(changes)
        return changes


class _Overlay:
    """One region of the log, in which samples that were just scored replace or join logged ones."""

    def __init__(
        self, merge: Merge, region: Region, logged_at: np.ndarray, scored_at: np.ndarray
    ) -> None:
        self.merge, self.region, self.scored_at = merge, region, scored_at
        # `before(name)` and `after(name)` give a variable as logged and as scored.
        self.before = cache(partial(merge.logged.read, at=logged_at, region=region))
        self.after = cache(partial(merge.scored.read, at=scored_at, region=region))
        # The masks below have an entry for each sample. A judged sample is one that has a Q.
        self.was_judged, self.is_judged = ~np.isnan(self.before("q")), ~np.isnan(self.after("q"))
        self.per_position = len(self.was_judged) // len(logged_at)
        self.is_logged = np.repeat(logged_at >= 0, self.per_position)
        # A sample that could not be scored this time keeps the values that it has.
        self.replaced = np.repeat(scored_at >= 0, self.per_position)
        self.replaced &= ~self.was_judged | (self.is_judged & self._may_be_judged_again())

    def _may_be_judged_again(self) -> np.ndarray | bool:
        """Where verdicts stay, values that came late must still be judged before they train."""
        if not (self.merge.only_new and (self.was_judged & self.is_judged).any()):
            return True
        span = leading_span(self.region)
        is_corrected = np.zeros(span.stop - span.start, bool)
        for own in self.merge.corrected:
            is_corrected[max(own.start - span.start, 0) : max(own.stop - span.start, 0)] = True
        has_gained = self.after("n_missing") < self.before("n_missing")
        return has_gained | np.repeat(is_corrected, self.per_position)

    def write(self, log: StagedLog) -> None:
        for name in log.schema.columns:
            chosen = self.replaced & ~self.was_judged if name == "first_alarm" else self.replaced
            if name in LAB_VARIABLES:
                self._write_lab_variable(log, name)
            elif name in EVENT_COLUMNS:
                log.write(self.region, {name: self.before(name)})
            elif chosen.all():
                log.take(self.region, self.merge.scored, self.scored_at, [name])
            else:
                before = self.before(name)
                chosen = chosen if before.ndim == 1 else chosen[:, None]
                log.write(self.region, {name: np.where(chosen, self.after(name), before)})

    def _write_lab_variable(self, log: StagedLog, name: str) -> None:
        """Y may not be given this time, so a gap erases nothing but another model's Y scores."""
        logged, scored = self.merge.logged, self.merge.scored
        if not (scored.has(name) or (self.is_logged.any() and logged.has(name))):
            return
        if name == "y_outlier":  # it is worked out again wherever a sample or its Y has changed
            log.write(self.region, {name: self.before(name)})
            return
        values, new = self.before(name), self.after(name)
        if name == "y_scores":
            values = np.where((self.replaced & self._by_another_model())[:, None], np.nan, values)
        given = self.replaced[:, None] & ~np.isnan(new)
        log.write(self.region, {name: np.where(given, new, values)})

    def count(self, changes: Changes) -> None:
        """Add this region to `changes`.

        Another model's verdict on a sample is a new alarm only if the sample never had one.
        """
        before, after, replaced = self.before, self.after, self.replaced
        is_new, raised = replaced, replaced & after("alarm")
        if self.is_logged.any():
            other_model = self._by_another_model()
            is_new = replaced & (~self.is_logged | self._differs())
            raised &= is_new & ~(other_model & (before("alarm") | before("first_alarm")))
            rescored = is_new | (replaced & other_model)
            has_lab_values = self.merge.logged.has("observed")
            if has_lab_values and np.isfinite(before("observed")[rescored]).any():
                changes.rescored_with_lab_values.append(self.region)
        if is_new.any():
            start = leading_span(self.region).start
            changes.first = min(changes.first, start + int(is_new.argmax()) // self.per_position)
        changes.n_new_samples += int(is_new.sum())
        changes.n_new_alarms += int(raised.sum())
        changes.alarms_gained += int((replaced & after("alarm")).sum())
        changes.alarms_gained -= int((replaced & before("alarm")).sum())
        changes.skipped_gained += int((replaced & ~self.is_judged).sum())
        changes.skipped_gained -= int((replaced & self.is_logged & ~self.was_judged).sum())

    def _differs(self) -> np.ndarray:
        """Which samples have another verdict, or a T² or Q that differs by more than rounding."""
        noise = {"t2": _ROUNDING, "q": _ROUNDING * self.merge.scored.constants["sample_q_limit"]}
        same = [
            np.isclose(self.after(name), self.before(name), _ROUNDING, atol, equal_nan=True)
            for name, atol in noise.items()
        ]
        return ~np.all(same, axis=0) | (self.after("alarm") != self.before("alarm"))

    def _by_another_model(self) -> np.ndarray:
        """Which logged samples another model scored.

        The ids are slow to read, so after a change of model every sample counts as such.
        """
        model_id = self.merge.scored.constants["model_id"]
        if self.merge.logged.constants.get("model_id") != model_id:
            return self.is_logged
        return self.is_logged & (self.before("model_id") != model_id)

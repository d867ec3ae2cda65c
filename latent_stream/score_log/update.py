"""Building the next version of a log in a staging folder."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import xarray as xr

from latent_stream.inputs.labelled import Inputs
from latent_stream.matrix.chunk_grid import ChunkGrid
from latent_stream.model.arrays import SampleArrays
from latent_stream.model.dataset import assemble
from latent_stream.model.fitted import Model
from latent_stream.model.scoring import Scored, templates
from latent_stream.model.stacker import Stacker
from latent_stream.score_log.accuracy import with_lab_values
from latent_stream.score_log.chunking import log_chunks
from latent_stream.score_log.data_alarms import mark_data_alarms
from latent_stream.score_log.episodes import mark_episodes
from latent_stream.score_log.judged import Judged
from latent_stream.score_log.lab_values import LabValues
from latent_stream.score_log.last_rows import store_last_rows
from latent_stream.score_log.merging import Changes, Merge
from latent_stream.score_log.pairing import Pairing
from latent_stream.score_log.schema import Conversion, Schema
from latent_stream.score_log.staged import StagedLog, has_same_chunks, is_in_place, leading_span
from latent_stream.score_log.stored import PublishedLog, StoredSamples, verdict_constants
from latent_stream.storage.location import Location
from latent_stream.storage.manifest import FileRecord


@dataclass(frozen=True)
class StagedUpdate:
    """What is left to publish once the per-sample arrays are in the staging folder."""

    result: xr.Dataset
    """The variables and coordinates that do not lie along the leading dimension."""
    keeping: dict[str, FileRecord]
    """The files of the old log that belong to the new one too."""
    stacker: Stacker
    changes: Changes
    header: dict[str, Any]
    """The header's entries on episodes and data alarms."""


@dataclass(frozen=True)
class Update:
    """The old log, if there is one, and all that a run adds to it."""

    old: PublishedLog | None
    model: Model
    model_id: str
    run_schema: Schema
    """The schema of a log that this run alone would write."""
    pairing: Pairing
    scored: SampleArrays
    lab_values: LabValues | None
    inputs: Inputs
    summary: Scored
    last_accepted_episode: int

    def stage(self, staging: Location, corrected: Sequence[range] = ()) -> StagedUpdate:
        """Which samples were `corrected` shows only after a merge, which is then done again."""
        staging.remove()  # an attempt that failed may have left chunks
        schema = self._schema()
        target = SampleArrays.create(
            staging, _templates(schema), self.pairing.samples.sizes, self._chunks(schema)
        )
        staged, merge = StagedLog(target, schema), replace(self._merge(schema), corrected=corrected)
        changes = merge.into(staged)

        judged = self._judged(staged, changes)
        faults = mark_data_alarms(judged)
        if self.pairing.only_new and faults.cleared and not corrected:
            return self.stage(staging, faults.cleared)
        variables, records = with_lab_values(judged, merge, self.model_id, self.lab_values)
        store_last_rows(judged)
        episodes = mark_episodes(judged)
        variables, header = variables | episodes.variables, faults.header | episodes.header

        self.scored.location.copy_keys(staged.keys_from(merge.scored), staging)
        kept = staged.keys_from(merge.logged)
        for name in self.pairing.coordinates:
            kept += self._stage_coordinate(name, staged)
        keeping = {key: self.old.files[key] for key in kept} if self.old else {}
        result = self._dataset(staged, variables)
        return StagedUpdate(result, keeping | records, schema.stacker, changes, header)

    def _judged(self, staged: StagedLog, changes: Changes) -> Judged:
        return Judged(
            self.old,
            staged,
            changes,
            self.model,
            self.inputs,
            self.pairing,
            self.summary,
            self.last_accepted_episode,
        )

    def _schema(self) -> Schema:
        """The new log's schema. What only the old log has stays while a sample needs it."""
        if self.old is None:
            return self.run_schema
        old, new = self.old.schema, self.run_schema
        has_lab_values = "observed" in old.columns
        if has_lab_values and self.model.method.has_y_scores:
            new = replace(new, columns=new.columns | {"y_scores": new.columns["scores"]})
        old_scores_stay = self.old.header["model_id"] == self.model_id
        if not old_scores_stay:
            grid = ChunkGrid.regular(self.pairing.samples.sizes, self._chunks(new))
            old_scores_stay = not self._merge(new).replaces_all(grid.regions())
        return old.joined(
            new, keep_features=old_scores_stay, keep_responses=old_scores_stay or has_lab_values
        )

    def _chunks(self, schema: Schema) -> dict[str, int]:
        """The chunks of the old log, or else of the new scores, so that their files can be kept."""
        like = self.old.arrays if self.old and self.old.files else self.scored.arrays
        row_bytes = sum(column.blanks(1).nbytes for column in schema.columns.values())
        chunks = log_chunks(like["q"].chunks, row_bytes, is_monitored=self.pairing.only_new)
        return dict(zip(self.pairing.samples.dims, chunks, strict=True))

    def _merge(self, schema: Schema) -> Merge:
        model = self.model
        scored = StoredSamples(
            self.scored.arrays,
            verdict_constants(self.model_id, model.t2_limit(new_samples=True), model.q_limit),
            Conversion(model.stacker, schema),
            {key for key, _ in self.scored.location.files()},
        )
        logged = self.old.samples(schema) if self.old else StoredSamples.empty(schema)
        return Merge(
            self.pairing.placement, self.pairing.begin, logged, scored, self.pairing.only_new
        )

    def _stage_coordinate(self, name: str, staged: StagedLog) -> list[str]:
        """Write a coordinate of the leading dimension, and return the old files to keep for it."""
        coordinate, stacker = self.pairing.coordinates[name], staged.schema.stacker
        stored = stacker.stored_samples
        stored_name = dict(zip(stacker.samples.coords, stored.coords, strict=True))[name]
        template = stored.coords[stored_name]
        sizes = {dim: size for dim, size in stored.sizes.items() if dim in template.dims}
        steps = sizes | {stored.dims[0]: staged.target.arrays["q"].chunks[0]}
        target = SampleArrays.create(staged.target.location, {stored_name: template}, sizes, steps)
        usable: dict[str, FileRecord] = {}
        if self.old and (logged := self.old.arrays.get(stored_name)) is not None:
            has_same_units = coordinate.encoding.attrs.items() <= dict(logged.attrs).items()
            if has_same_units and has_same_chunks(logged, target.arrays[stored_name]):
                usable = self.old.files
        kept = []
        for region in target.grid.regions():
            span, key = leading_span(region), target.key(region, stored_name)
            logged_at, given_at = self.pairing.placement.sources(span)
            is_unchanged = is_in_place(logged_at, span) and given_at.max() < self.pairing.begin
            if is_unchanged and key in usable:
                kept.append(key)
            else:
                target.write(region, {stored_name: coordinate.encoded(logged_at, given_at)})
        return kept

    def _dataset(self, staged: StagedLog, errors: dict[str, xr.Variable]) -> xr.Dataset:
        model, stacker = self.model, staged.schema.stacker
        variables = errors | stacker.variable("t2_limit", model.t2_limit(new_samples=True))
        variables |= stacker.variable("q_limit", model.q_limit)
        lead = stacker.stored_samples.dims[0]
        coords = {name: c for name, c in stacker.coords(samples=True).items() if lead not in c.dims}
        return assemble(replace(model, stacker=stacker), variables, coords, staged.target.dims)


def _templates(schema: Schema) -> dict[str, xr.Variable]:
    """One blank sample of each variable. Each names its coordinates, as xarray would have it do."""
    samples, found = schema.stacker.stored_samples, templates(schema.columns, schema.stacker)
    if auxiliary := [name for name in samples.coords if name not in samples.dims]:
        for template in found.values():
            template.attrs["coordinates"] = " ".join(auxiliary)
    return found

"""The explain job: every feature's contribution to T² and Q, for some samples or an episode."""

from __future__ import annotations

import json
import operator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.config import Compute
from latent_stream.coords.labels import among, show
from latent_stream.coords.segments import mapped
from latent_stream.engine.resources import Resources, cluster_client
from latent_stream.errors import InputError
from latent_stream.inputs.labelled import Inputs
from latent_stream.io.opening import open_source
from latent_stream.io.source import Source
from latent_stream.jobs.mean_contributions import Sums, summed_contributions
from latent_stream.jobs.named_samples import Chosen, labels_of, named_samples
from latent_stream.matrix.coordinates import Coordinates
from latent_stream.model.fitted import Model
from latent_stream.model.history import open_model_by_id
from latent_stream.model.new_data import check_calendar, new_inputs
from latent_stream.model.opening import open_model, open_result
from latent_stream.model.stacker import read_stacker
from latent_stream.model.table_columns import wanted_as_x
from latent_stream.score_log.episodes import read_episodes
from latent_stream.score_log.label_union import positions_in
from latent_stream.storage.location import Location
from latent_stream.storage.restarts import restarting
from latent_stream.terminal import printable

_TITLES = {"q": "Q", "t2": "T²"}
_SAME_STATISTIC = 1e-4
"""A recomputed T² or Q this close to the logged one is the same. That allows for an input that
has since been stored as float32."""


def explanation(
    model: str,
    source: str | list[str],
    at: str | slice | None = None,
    *,
    episode: int | None = None,
    log: str | None = None,
    as_json: bool = False,
    compute: Compute | None = None,
) -> str:
    """The mean contributions over the samples `at` a label or in a slice, or over an `episode`.

    With a `log`, each sample is explained by the kept model that judged it there.
    """
    if episode is not None and log is None:
        raise InputError("An episode is one of a log. Name the output of `apply` with --log.")
    if (at is None) == (episode is None):
        raise InputError("Give either --at, perhaps with --to, or --episode.")
    compute = compute or Compute()

    def attempt() -> dict[str, Any]:
        with cluster_client(compute) as client:
            job = _Job(Location.parse(model), source, compute, client)
            if log is not None:
                return job.as_logged(open_result(log, "scores"), at, episode)
            assert at is not None
            return job.with_current_model(at)

    facts = restarting(attempt)
    return json.dumps(facts, indent=2) if as_json else _as_text(facts)


@dataclass
class _Job:
    model: Location
    input: str | list[str]
    compute: Compute
    client: Any
    notes: list[str] = field(default_factory=list)
    _opened: tuple[Model, Source] | None = None
    """The input, and the model whose columns were read of it."""

    def with_current_model(self, at: str | slice) -> dict[str, Any]:
        model, result = open_model(self.model, whole=False)
        header = result.attrs["latent_stream"]
        inputs = self._inputs(model, header)
        which = ", less the samples that lack a past for the lags," if model.config.x.lags else ""
        chosen = named_samples(inputs.samples, at, f"The input{which}")
        sums = {header["model_id"]: self._sums(model, inputs, chosen)}
        return self._facts(inputs.samples, chosen, sums, None)

    def as_logged(
        self, log: xr.Dataset, at: str | slice | None, episode: int | None
    ) -> dict[str, Any]:
        samples = read_stacker(log).samples
        chosen = _episode(log, episode) if at is None else named_samples(samples, at, "The log")
        lead = samples.dims[0]
        positions = chosen.get(lead, np.arange(samples.shape[0]))
        sums, gone = {}, {}
        for model_id, own in _by_model(log, positions).items():
            if (kept := open_model_by_id(self.model, model_id)) is None:
                gone[model_id] = len(own)
            elif found := self._logged_sums(*kept, log, chosen | {lead: own}):
                sums[model_id] = found
        if gone and not sums:
            start, end = _ends(samples, chosen)
            raise InputError(
                f"The model that judged these samples ({next(iter(gone))}) is not kept in "
                f"{self.model}: it is gone, since only the last output.keep models stay, or it "
                "never was there. For the current model's view, leave out --log and give "
                f"--at '{start}' --to '{end}'."
            )
        if gone:
            self.notes.append(
                f"{sum(gone.values()):,} sample(s) are left out, because the {len(gone)} model(s) "
                "that judged them are gone. Only the last output.keep models stay."
            )
        return self._facts(samples, chosen, sums, episode)

    def _logged_sums(
        self, model: Model, result: xr.Dataset, log: xr.Dataset, chosen: Chosen
    ) -> Sums | None:
        """The sums over those of these logged samples that the input still has."""
        inputs = self._inputs(model, result.attrs["latent_stream"])
        samples = read_stacker(log).samples
        if inputs.samples.dims != samples.dims:
            raise InputError(
                f"The log's samples lie along {', '.join(samples.dims)}, and the input's along "
                f"{', '.join(inputs.samples.dims)}. Give the input that was applied."
            )
        lead = samples.dims[0]
        found = _in_input(inputs.samples, log, chosen[lead])
        if lacking := len(chosen[lead]) - len(found):
            self.notes.append(
                f"The input lacks {lacking:,} of the logged sample(s), or their past."
            )
        if not found.size:
            return None
        sums = self._sums(model, inputs, chosen | {lead: found})
        logged = {name: np.nansum(_values(log, name, chosen)) for name in _TITLES}
        if not lacking and any(
            abs(sums.samples[name] - total) > _SAME_STATISTIC * sum(logged.values())
            for name, total in logged.items()
        ):
            self.notes.append(
                "T² and Q differ from the logged ones: the input has changed since it was judged."
            )
        return sums

    def _inputs(self, model: Model, header: dict[str, Any]) -> Inputs:
        if not self._opened or (
            positions_in(self._opened[0].input_features, model.input_features) is not None
        ):
            wanted = wanted_as_x(model, self.compute.memory)
            self._opened = model, open_source(self.input, model.stacker.samples.dims, wanted)
        inputs = new_inputs(model, self._opened[1])
        check_calendar(model, header["calendar"], inputs.samples)
        return inputs

    def _sums(self, model: Model, inputs: Inputs, chosen: Chosen) -> Sums:
        for dim, positions in chosen.items():
            inputs = inputs.taking(dim, positions)
        sums = summed_contributions(model, inputs, Resources.of(self.compute, self.client))
        if skipped := inputs.samples.size - int(sums.samples["n"]):
            self.notes.append(f"{skipped:,} sample(s) cannot be scored, because of their gaps.")
        return sums

    def _facts(
        self, samples: Coordinates, chosen: Chosen, sums: dict[str, Sums], episode: int | None
    ) -> dict[str, Any]:
        notes = list(dict.fromkeys(self.notes))
        if not any(own.samples["n"] for own in sums.values()):
            why = " ".join(notes) or "The log has no verdict on these samples."
            raise InputError(f"There is nothing to explain. {why}")
        start, end = _ends(samples, chosen)
        about = {"episode": episode, "start": start, "end": end, "model_ids": list(sums)}
        return about | {"notes": notes} | reduce(operator.add, sums.values()).means()


def _episode(log: xr.Dataset, number: int | None) -> Chosen:
    """An episode's samples, which lie at one place on any later sample dimensions."""
    episodes = {episode.number: episode for episode in read_episodes(log)}
    if number not in episodes:
        known = f"Its last is number {max(episodes)}" if episodes else "It has none at all"
        raise InputError(f"The log has no episode {number}. {known}.")
    episode, samples = episodes[number], read_stacker(log).samples
    _, *place = np.unravel_index([episode.series], samples.shape)
    return dict(zip(samples.dims, (np.array(episode.positions), *place), strict=True))


def _values(log: xr.Dataset, name: str, chosen: Chosen) -> np.ndarray:
    """A per-sample variable of the log at the chosen samples."""
    dims = read_stacker(log).samples.dims
    return log[name].variable[tuple(chosen.get(dim, slice(None)) for dim in dims)].values


def _by_model(log: xr.Dataset, positions: np.ndarray) -> dict[str, np.ndarray]:
    """Positions on the leading dimension, by the id of the model that judged them."""
    if "model_id" not in log.data_vars:
        return {log.attrs["latent_stream"]["model_id"]: positions}
    ids = log["model_id"].variable[positions].values.astype(object).reshape(len(positions), -1)
    codes, distinct = pd.factorize(ids.max(1))  # a sample that was never judged has ""
    return {name: positions[codes == code] for code, name in enumerate(distinct) if name}


def _in_input(given: Coordinates, log: xr.Dataset, positions: np.ndarray) -> np.ndarray:
    """Where the input has the log's samples at these positions on the leading dimension."""
    logged, offered = (side.axis(given.dims[0]) for side in (read_stacker(log).samples, given))
    if logged is None or offered is None:
        found = positions - log.attrs["latent_stream"]["covered"]["offset"]
        return found[(found >= 0) & (found < given.shape[0])]
    wanted = logged[positions].values

    def copies(labels: xr.Variable) -> np.ndarray:
        what = "the input with the log"
        return np.flatnonzero(mapped(lambda part: among(part, wanted, what), labels))

    found = copies(offered)
    if len(found) > len(positions) and len(in_log := copies(logged)) == len(found):
        return found[np.isin(in_log, positions)]  # the copies of a repeated label pair in turn
    return found


def _ends(samples: Coordinates, chosen: Chosen) -> list[str]:
    """The labels of the first and the last sample, as --at and --to take them."""

    def label(dim: str, end: int) -> str:
        text = show(labels_of(samples, dim)[chosen[dim][end] if dim in chosen else end].values)
        return text if len(samples.dims) == 1 else f"{dim}={text}"

    return [", ".join(label(dim, end) for dim in samples.dims) for end in (0, -1)]


def _as_text(facts: dict[str, Any]) -> str:
    n, order = facts["n_samples"], sorted(_TITLES, key=lambda name: name != facts["statistic"])
    title = f"Sample {facts['start']}"
    if facts["start"] != facts["end"] or n > 1:
        title = f"Mean of {n:,} sample(s) from {facts['start']} to {facts['end']}"
        title += f", {facts['n_alarms']:,} with an alarm"
    lines = [title if facts["episode"] is None else f"Episode {facts['episode']}. {title}"]
    lines.append(f"Model {', '.join(facts['model_ids'])}")
    for name in order:
        value, limit = facts[name], facts[f"{name}_limit"]
        against = f", which is {value / limit:.3g} times its limit of {limit:.5g}" if limit else ""
        lines.append(f"{_TITLES[name]} is {value:.5g}{against}")
    lines += [*facts["notes"], ""]
    lines.append("".join(f"{_TITLES[name]:>12}{'share':>8}" for name in order) + "  feature")
    for row in facts["features"]:
        numbers = "".join(f"{row[name]:+12.4g}{row[f'{name}_share']:z8.1%}" for name in order)
        missing = " (missing)" if row["n_missing"] == n else f" (missing in {row['n_missing']:,})"
        lines.append(f"{numbers}  {row['feature']}{missing * bool(row['n_missing'])}")
    return "\n".join(map(printable, lines))

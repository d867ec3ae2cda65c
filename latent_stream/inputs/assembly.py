"""From sources and settings to the matrix that a fit reads, with all its labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from latent_stream.config import Config
from latent_stream.coords.spans import Positions
from latent_stream.coords.timeline import written_step
from latent_stream.errors import InputError
from latent_stream.inputs.areas import area_weights
from latent_stream.inputs.balance import balanced
from latent_stream.inputs.buffers import trains
from latent_stream.inputs.folds import assign_folds, check_folds, label_blocks
from latent_stream.inputs.groups import SampleGroups, find_groups
from latent_stream.inputs.labelled import Inputs
from latent_stream.inputs.lags import LAG_STEP, Past, record_step
from latent_stream.inputs.seasons import (
    Season,
    averaged_x,
    averaged_y,
    in_all_months,
    period_length,
    y_match,
)
from latent_stream.inputs.training_samples import LeftOut, training_positions
from latent_stream.inputs.weights import sample_weights
from latent_stream.io.periods import refuse_breaks
from latent_stream.io.source import Source, default_sample_dims
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.data_matrix import (
    WEIGHT,
    DataMatrix,
)
from latent_stream.matrix.field import Field, Indexer, taken
from latent_stream.matrix.lead import Lead
from latent_stream.matrix.narrowing import narrow
from latent_stream.matrix.renaming import origin
from latent_stream.matrix.responses import (
    Responses,
    class_responses,
    line_up,
    numeric_responses,
    with_sample_dims,
)
from latent_stream.matrix.selection import Selected, candidates
from latent_stream.preprocessing.building import build_steps, for_times, step_times
from latent_stream.preprocessing.climatology import Climatology
from latent_stream.preprocessing.steps import Step, steps_of
from latent_stream.terminal import get_logger

log = get_logger(__name__)

SMALL_FIELD_BYTES = 2**26
"""A variable of Y up to this size may be held in memory. It is a rule of thumb: a small part of
the usual budgets, and enough for nearly any table of responses."""
_LEAST_Y_AREA = 1e-8
"""A prediction is divided by its area weight, so that is at least this share of the largest. It is
about what rounding leaves of √cos 90°, and counts for nothing in the fit."""


def training_inputs(
    config: Config,
    x_source: Source,
    y_source: Source | None = None,
    left_out: LeftOut | None = None,
) -> Inputs:
    """Check the settings against the metadata, and pair Y with X. X's data is not read."""
    y_source = y_source or x_source
    names = x_variables(config, x_source, y_source)
    x = _selected_x(config, x_source, names)
    inputs, y_records = _inputs_of_x(config, x, names), None
    if config.x.lags:
        x, inputs = _with_past(config, x, inputs)
    if config.y is not None:
        y_names = y_variables(config, x_source, y_source, names)
        y = narrow(y_source, y_names, in_all_months(config.y), "y")
        y = averaged_y(
            with_sample_dims(y, y_names, inputs.samples), y_names, inputs.samples.dims, config
        )
        if config.y.lead:
            lead = Lead.of(config.y.lead, y, inputs.samples, period_length(config, "y"))
            inputs = replace(inputs, samples=lead.labelled(inputs.samples))
        responses = _read_responses(y, x, y_names, inputs.samples, config)
        y_area = area_weights(y, config.y.area_weights, responses.columns, "y")
        if y_area is not None and not config.model.takes("y_field"):
            y_area = y_area.clip(_LEAST_Y_AREA * y_area.max())
        inputs = replace(with_responses(inputs, responses), y_area=y_area)
        y_records = responses.records
    chosen, n_left_out = training_positions(inputs.samples, config.x.window, left_out)
    stored = _StoredPositions(x, y_records, inputs.samples.dims[0], chosen)
    if chosen is not None:
        inputs = replace(inputs.taking(stored.dim, chosen), n_left_out=n_left_out)
    steps = build_steps(config, inputs.features, inputs.responses)
    steps = tuple(step.for_samples(inputs.samples) for step in steps)
    times = step_times(steps, inputs.samples)
    inputs = replace(inputs, matrix=inputs.matrix.with_extras(times), steps=steps)
    if season := Season.of(config.x):
        dim, months = season.positions(stored.x, names[0], inputs.samples)
        needs_others = not all(step.keeps_months_apart for step in steps)
        inputs = inputs.in_months(dim, months, keeps_others=needs_others)
        stored = _StoredPositions(stored.x, stored.y_records, dim, months)
    if config.balances_classes:
        inputs = replace(inputs, matrix=balanced(inputs.matrix))
    inputs = replace(inputs, steps=_for_training(inputs.steps, inputs.matrix.over_all_months()))
    key = "validation.groups" if config.validation else "significance.groups"
    groups = partial(stored.groups, config.groups, inputs.matrix, inputs.samples, key)
    inputs = replace(inputs, groups=cache(groups))
    if config.significance:  # groups that cannot be found must stop the job before it has fitted
        inputs.groups()
    if config.validation is not None:
        folds = assign_folds(
            config.validation, inputs.matrix, stored.x, inputs.samples, inputs.groups, inputs.steps
        )
        inputs = replace(inputs, matrix=inputs.matrix.with_extras(folds.extras), folds=folds)
        if config.validation.scheme == "forward":
            _check_first_fold(inputs.steps, inputs.matrix.over_all_months())
        else:
            check_folds(folds, inputs.steps, inputs.matrix.over_all_months())
    return inputs


@dataclass(frozen=True)
class _StoredPositions:
    """Where the `chosen` samples lie in the stores of X and Y.

    That takes a position for every sample, so it is worked out only for a fit that needs it.
    """

    whole_x: Selected
    whole_y_records: dict[str, Indexer] | None
    dim: str
    chosen: Positions | None

    @cached_property
    def x(self) -> Selected:
        return self.whole_x if self.chosen is None else self.whole_x.taking(self.dim, self.chosen)

    @property
    def y_records(self) -> dict[str, Indexer] | None:
        records, dim = self.whole_y_records, self.dim
        if self.chosen is None or not (records and dim in records):
            return records
        return records | {dim: taken(records[dim], self.chosen)}

    def groups(
        self, setting: str, matrix: DataMatrix, samples: Coordinates, key: str
    ) -> SampleGroups | None:
        return find_groups(setting, matrix, self.x, samples, self.y_records, key)


def _check_first_fold(steps: Sequence[Step], matrix: DataMatrix) -> None:
    """Let each climatology refuse a first forward fold whose past is too short to learn from."""
    for step in steps:
        if isinstance(step, Climatology):
            extras = (block.extras for block in label_blocks(matrix, []))
            step.check_first_fold((own, trains(own, 0)) for own in extras)


def _for_training(steps: Sequence[Step], matrix: DataMatrix) -> tuple[Step, ...]:
    """The steps adapted to the rows that they learn from.

    A base period means all of X's samples in it. If Y lacks some of those, X's steps learn from the
    months without a response too.
    """
    steps = for_times(steps, matrix.extras)
    based = [s for s in steps_of(steps, "x") if isinstance(s, Climatology) and s.has_base_period]
    if not (based and matrix.y and _lacks_y(matrix, based[0])):
        return steps
    return tuple(replace(step, of_all_months=True, needs_y=step.side == "y") for step in steps)


def _lacks_y(matrix: DataMatrix, step: Climatology) -> bool:
    """Whether the base period has a sample with no response. Of a large Y, only labels are read."""
    if sum(f.nbytes for f in matrix.y) > SMALL_FIELD_BYTES:
        positions = (p for f in matrix.y for p in f.indexers.values())
        return any(isinstance(p, np.ndarray) and p.min() < 0 for p in positions)
    blocks = label_blocks(matrix, matrix.y)
    return any((step.learns_from(block.extras) & ~block.has_y).any() for block in blocks)


def x_variables(config: Config, x_source: Source, y_source: Source) -> list[str]:
    """The names of X's variables: those in the config, or else the only one with no other use."""
    taken = config.helper_variables
    if config.y and y_source is x_source:
        taken = [*taken, *config.y.helper_variables]
        taken = _also_taken(config, x_source, taken, config.y.variables or [])
    return Selected(x_source, {}).choose(config.x.variables, "x.variables", taken)


def y_variables(
    config: Config, x_source: Source, y_source: Source, x_names: Sequence[str]
) -> list[str]:
    """The names of Y's variables, chosen as X's are."""
    assert config.y is not None
    taken = config.y.helper_variables
    if y_source is x_source:
        taken = _also_taken(config, x_source, [*taken, *config.helper_variables], x_names)
    return Selected(y_source, {}).choose(config.y.variables, "y.variables", taken)


def _also_taken(
    config: Config, source: Source, taken: Sequence[str], other_side: Sequence[str]
) -> list[str]:
    """`taken` with the other side's variables. A store's only variable may forecast itself."""
    is_alone = config.y and config.y.lead and not candidates(source, [*taken, *other_side])
    return [*taken] if is_alone else [*taken, *other_side]


def _selected_x(config: Config, source: Source, names: Sequence[str]) -> Selected:
    """X in all months, averaged if the settings say so. What they average is checked first."""
    x = narrow(source, names, in_all_months(config.x), "x")
    if config.x.resample is None:
        return x
    samples = sample_coordinates(x, names, config.x.sample_dims)
    if not x.absent_is_missing:
        refuse_breaks(source, x.positions(names[0]))
    if config.x.sample_weights is not None:
        sample_weights(x, config.x.sample_weights, samples)
    return averaged_x(x, names, samples.dims, config)


def _inputs_of_x(config: Config, x: Selected, names: Sequence[str]) -> Inputs:
    """X with its weights, but without Y, steps and folds."""
    samples = sample_coordinates(x, names, config.x.sample_dims)
    fields = tuple(x.field(name, samples.sizes) for name in names)
    if not x.absent_is_missing:
        refuse_breaks(x.source, fields[0].indexers)
    features = Columns({f.name: x.features(f.name, f.feature_dims, scalars=True) for f in fields})
    extras = {}
    if config.x.sample_weights is not None:
        extras[WEIGHT] = sample_weights(x, config.x.sample_weights, samples)
    return Inputs(
        DataMatrix(samples.sizes, fields, extras=extras),
        samples,
        features,
        Columns({}),
        area_weights(x, config.x.area_weights, features, "x"),
        n_absent_chunks=count_absent(fields),
    )


def _with_past(config: Config, x: Selected, record: Inputs) -> tuple[Selected, Inputs]:
    """X and its inputs after the lag step."""
    step = period_length(config, "x") or record_step(x, record.samples)
    past = Past.of(x, record.samples, config.x.lags, step)
    x, name = x.taking(past.dim, past.complete), record.matrix.x[0].name
    samples = x.coordinates(name, record.samples.dims)
    if step:
        samples = replace(samples, attrs=samples.attrs | {LAG_STEP: written_step(step)})
    area, spans = record.area, record.features.spans.values()
    if area is not None:
        area = np.concatenate([np.tile(area[span], len(past.lags)) for span in spans])
    matrix, features = past.matrix(record.matrix), past.features(record.features, samples)
    return x, replace(record, matrix=matrix, samples=samples, features=features, area=area)


def sample_coordinates(
    x: Selected, names: Sequence[str], dims: Sequence[str] | None
) -> Coordinates:
    """The sample dimensions with their labels. Every variable in `names` must have them all."""
    dims = dims or default_sample_dims(x.source.dataset, list(x.sizes(names[0])), f"'{names[0]}'")
    if len(set(dims)) < len(dims):
        raise InputError("x.sample_dims names a dimension twice. List each once.")
    for name in names:
        if lacking := [dim for dim in dims if dim not in x.sizes(name)]:
            raise InputError(
                f"'{name}' has no dimension '{lacking[0]}' to count samples along; it has: "
                f"{', '.join(x.sizes(name)) or 'none'}. Check x.sample_dims and x.select."
            )
    return x.coordinates(names[0], dims)


def _read_responses(
    y: Selected, x: Selected, names: Sequence[str], samples: Coordinates, config: Config
) -> Responses:
    """Y lined up with X's samples, and how many of Y's own samples that leaves unused."""
    assert config.y is not None
    lead = Lead.stored_in(samples) if config.y.lead else None
    lined = (lead.line_up if lead else line_up)(y, x, names, samples, y_match(config))
    if config.model.classifies:
        masks = [mask for name in x.masks for mask in x.cells(name)]
        responses = class_responses(lined, names, samples, masks=masks)
    else:
        responses = numeric_responses(lined, names, samples)
    if origin(y.source) is x.source:
        return responses
    offered = {d: n for d, n in y.sizes(names[0]).items() if d in samples.dims}
    indexers = [lined.indexers.get(dim, range(n)) for dim, n in offered.items()]
    used = [len(p) if isinstance(p, range) else len(np.setdiff1d(p, -1)) for p in indexers]
    return replace(responses, n_unpaired=math.prod(offered.values()) - math.prod(used))


def with_responses(inputs: Inputs, responses: Responses) -> Inputs:
    """The inputs with this Y."""
    fields = tuple(_held_if_quicker(f, inputs.matrix.x[0]) for f in responses.fields)
    return replace(
        inputs,
        matrix=replace(inputs.matrix, y=fields),
        responses=responses.columns,
        n_absent_chunks=inputs.n_absent_chunks + count_absent(responses.fields),
        n_unpaired=responses.n_unpaired,
    )


def _held_if_quicker(field: Field, x: Field) -> Field:
    """A variable of Y, loaded if it is small and its chunks do not suit X's.

    They do not if reading it in X's blocks decodes some chunk twice, or if it has no complete
    chunk, in which case an append to it would seem to change every sample.
    """
    if field.array.in_memory or field.nbytes > SMALL_FIELD_BYTES:
        return field
    bounds = {dim: edges for dim in x.samples if (edges := x.edges(dim)) is not None}
    aligned = bounds and field.decoded_bytes(bounds) <= field.decoded_bytes({})
    return field if aligned and field.complete_length(next(iter(x.samples))) else field.loaded()


def count_absent(fields: Sequence[Field]) -> int:
    """The number of chunks that have no file, with a warning for each field that lacks any."""
    for field in fields:
        if count := field.array.n_absent:
            meaning = "missing data"
            if not getattr(field.array, "absent_is_missing", True):
                meaning = (
                    "the array's fill value, because Zarr does not write chunks that hold nothing "
                    'else. If they were lost, set absent_chunks = "missing"'
                )
            log.warning(
                "%d chunk(s) of '%s' are absent and read as %s.", count, field.name, meaning
            )
    return sum(field.array.n_absent for field in fields)

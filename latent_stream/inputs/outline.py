"""Upper bounds on a job's shape and on its labels' memory, from metadata alone.

The plan needs the labels, so it cannot be made if they alone exceed the memory budget. The refusal
then uses these bounds to tell the user how much memory would do.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from latent_stream import config as settings
from latent_stream.config import Config
from latent_stream.coords.headroom import NoRoom, limited_to
from latent_stream.coords.labels import POSITION_BYTES, SNAPPING_BYTES
from latent_stream.coords.segments import SEGMENT, decoding_bytes, distinct
from latent_stream.coords.timeline import BYTES_PER_LABEL, Timeline
from latent_stream.inputs.assembly import (
    SMALL_FIELD_BYTES,
    training_inputs,
    x_variables,
    y_variables,
)
from latent_stream.inputs.folds import Folds
from latent_stream.inputs.labelled import Inputs
from latent_stream.inputs.seasons import in_all_months
from latent_stream.io.source import Source
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.data_matrix import FOLD
from latent_stream.matrix.field import Field
from latent_stream.matrix.lagged import lagged, with_lags
from latent_stream.matrix.responses import MAX_CLASSES
from latent_stream.matrix.selection import Selected
from latent_stream.preprocessing.building import build_steps


def outline(config: Config, x_source: Source, y_source: Source, room: float) -> Inputs:
    """Inputs that can be planned for but not read.

    They have all the samples, and Y, the folds and the steps at their largest. Classes are counted
    if that keeps the process under `room` bytes.
    """
    select = _short_selections(in_all_months(config.x).select, x_source)
    names = x_variables(config, x_source, y_source)
    bare: dict[str, Any] = {
        "select": select,
        "variables": names,
        "preprocess": [],
        "sample_weights": None,
    }
    bare |= {"exclude": {}, "mask": None, "area_weights": "none", "resample": None}
    only_x = {"x": config.x.model_copy(update=bare), "y": None, "validation": None}
    inputs = training_inputs(config.model_copy(update=only_x), x_source)
    if lags := config.x.lags:
        dim, times = inputs.samples.time_dim, range(inputs.samples.size)
        x = tuple(lagged(field, dim, Timeline(times), lags) for field in inputs.matrix.x)
        features = {n: with_lags(own, lags) for n, own in inputs.features.by_variable.items()}
        inputs = replace(inputs, matrix=replace(inputs.matrix, x=x), features=Columns(features))
    matrix, samples, responses = inputs.matrix, inputs.samples, Columns({})

    def zeros(name: str, **more: int) -> Field:
        sizes = samples.sizes | more
        values = np.broadcast_to(0.0, tuple(sizes.values()))
        return Field.of(name, values, tuple(sizes), samples.sizes)

    if config.y is not None:
        y = Selected.of(y_source, _short_selections(in_all_months(config.y).select, y_source))
        y_names = y_variables(config, x_source, y_source, names)
        responses = Columns({name: _unlabelled(y, name, samples) for name in y_names})
        width = responses.size
        if config.model.classifies:
            width = MAX_CLASSES
            with suppress(NoRoom), limited_to(room):
                width = min(max(len(distinct(y.values(y_names[0]), width)), 2), width)
        matrix = replace(matrix, y=(zeros("y", **{"_".join(samples.dims) + "_": width}),))
    return replace(
        inputs,
        matrix=matrix,
        steps=build_steps(config, inputs.features, responses),
        folds=Folds(zeros(FOLD), 2) if config.validation else None,
    )


def _unlabelled(y: Selected, name: str, samples: Coordinates) -> Coordinates:
    """The sizes of a variable's own dimensions."""
    return Coordinates({d: n for d, n in y.sizes(name).items() if d not in samples.dims}, {})


def _short_selections(select: Mapping[str, Any], source: Source) -> dict[str, Any]:
    """The entries of `select` whose labels are few enough to read without a budget."""
    short = {dim for dim, size in _sizes(source).items() if size <= SEGMENT}
    return {dim: choice for dim, choice in select.items() if dim in short}


def _sizes(source: Source) -> dict[str, int]:
    """The size of every dimension in the source."""
    return {
        str(dim): size
        for name, variable in source.variables.items()
        for dim, size in zip(variable.dims, source.stored(name, False)[0].shape, strict=True)
    }


def label_bytes(config: Config, x: Source, y: Source, inputs: Inputs) -> int:
    """The most bytes that `training_inputs` holds at any time. `inputs` is the `outline`."""
    sides = [side for side in (config.x, config.y) if side is not None]
    selected = {key for side in sides for key in (*side.select, *side.exclude)}
    # A mask, or a key that is no dimension, may narrow the samples too.
    is_indirect = any(side.mask for side in sides) or selected - {*_sizes(x), *_sizes(y)}
    ordered = selected | (set(inputs.samples.dims) if y is not x or is_indirect else set())
    # Bytes per sample: weights and the steps' times are float64, and folds and classes are small
    # integers in up to three copies.
    per_sample = 8 * (config.x.sample_weights is not None) + 9 * len(inputs.steps)
    if config.validation or config.significance:
        # Groups take an int32 for each sample, and only labels or a Y of its own can make them.
        has_labels = inputs.samples.coords or y is not x or len(inputs.samples.dims) > 1
        folds = config.validation and config.validation.folds
        is_named = isinstance(folds, settings.Groups) or config.groups != "auto"
        per_sample += 14 if has_labels or is_named else 5
        per_sample += (
            2 * BYTES_PER_LABEL * bool(config.validation and config.validation.follows_time)
        )
    per_sample += 3 * POSITION_BYTES * any(side.resample for side in sides)
    per_sample += 3 * BYTES_PER_LABEL * bool(config.x.lags or (config.y and config.y.lead))
    per_sample += 7 * config.model.classifies
    # A mask or a 2-D coordinate over several sample dimensions is compared as one long axis.
    per_sample += (16 + SNAPPING_BYTES) * bool(is_indirect and len(inputs.samples.dims) > 1)
    # `Field.loaded` holds up to three copies of a small Y, of 8 bytes a value.
    small_y = min(3 * SMALL_FIELD_BYTES, 24 * inputs.samples.size * inputs.matrix.n_responses)
    y_names = (config.y.variables or y.data_variables) if config.y else []
    y_chunks = 3 * sum(y.stored(name, False)[0].chunk_bytes for name in y_names)
    sources = [x] if y is x else [x, y]
    return (
        inputs.samples.size * per_sample
        + small_y
        + y_chunks
        + max(ordering_bytes(source, ordered) for source in sources)
        + 2 * sum(_chunk_bytes(source, inputs.samples.dims) for source in sources)
    )


def ordering_bytes(source: Source, dims: Collection[str]) -> int:
    """The most that it takes to select along these dimensions, or to pair their labels."""
    total = 0
    for dim, size in _sizes(source).items():
        if dim in dims:
            is_float = dim in source.variables and source.variables[dim].dtype.kind == "f"
            total += size * (POSITION_BYTES + 16 + SNAPPING_BYTES * is_float)
    return total


def _chunk_bytes(source: Source, dims: Collection[str]) -> int:
    """The most that it takes to decode one chunk of a variable over these dimensions."""
    most = 0
    for name, variable in source.variables.items():
        if set(variable.dims) <= set(dims):
            array = source.stored(name, False)[0]
            values = max(array.chunk_bytes // array.dtype.itemsize, SEGMENT)
            most = max(most, values * decoding_bytes(array.dtype))
    return most

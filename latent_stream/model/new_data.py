"""New samples, lined up with a model's features by label."""

from __future__ import annotations

import itertools
import re
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from latent_stream.config import Variables
from latent_stream.coords import labels
from latent_stream.coords.axes import TIME, kind_of
from latent_stream.coords.timeline import read_step
from latent_stream.errors import InputError
from latent_stream.inputs.assembly import count_absent, sample_coordinates, with_responses
from latent_stream.inputs.kept_rows import InputEnd, KeptRows
from latent_stream.inputs.labelled import Inputs
from latent_stream.inputs.lags import LAG_STEP, Past, input_end
from latent_stream.inputs.seasons import Season, averaged_x, averaged_y, in_all_months, y_match
from latent_stream.io.editing import expanded, with_label
from latent_stream.io.raster import IMAGE
from latent_stream.io.source import Source
from latent_stream.matrix.alignment import check_same_grid
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.data_matrix import DataMatrix
from latent_stream.matrix.field import Field
from latent_stream.matrix.narrowing import coordinates_meant
from latent_stream.matrix.renaming import renamed_like, with_counts_of
from latent_stream.matrix.responses import (
    Responses,
    class_responses,
    line_up,
    numeric_responses,
    with_sample_dims,
)
from latent_stream.matrix.selection import Selected, candidates, mask_name
from latent_stream.model.fitted import Model
from latent_stream.model.samples import GIVEN_WEIGHT
from latent_stream.preprocessing.building import step_times
from latent_stream.preprocessing.climatology import Climatology
from latent_stream.preprocessing.detrend import Detrend
from latent_stream.preprocessing.steps import Step, steps_of

_DEGREES = r"(?:deg(?:rees?)?|°)[ _]?"
_TEMPERATURE = re.compile(rf"(?:{_DEGREES})?(kelvins?|celsius)|{_DEGREES}([KC])", re.IGNORECASE)


@dataclass(frozen=True)
class LaggedInputs(Inputs):
    """New data for a model with lags."""

    end: InputEnd | None = None


def new_inputs(
    model: Model, x_source: Source, y_source: Source | None = None, kept: KeptRows | None = None
) -> Inputs:
    """New data with its columns in the model's order, and its samples in the model's months.

    The first samples take their lags from `kept`, where that has the rows before them.
    """
    inputs, season = inputs_in_all_months(model, x_source, y_source, kept)
    if season:
        inputs = inputs.in_months(*season, keeps_others=False)
    times = times_for(model, inputs.samples, with_y=y_source is not None or model.method.predicts)
    return replace(inputs, matrix=inputs.matrix.with_extras(times))


def inputs_in_all_months(
    model: Model, x_source: Source, y_source: Source | None, kept: KeptRows | None = None
) -> tuple[Inputs, tuple[str, np.ndarray] | None]:
    """New data without the steps' times, and the `Season.positions` of the model's months.

    Every dimension that is not one of the model's feature dimensions counts samples.
    """
    trained, features = model.stacker, model.input_features
    if trained.samples.dims == ("band",) and _is_single_band(x_source):
        x_source = expanded(with_label(x_source, "band", 1), "band", ["band", IMAGE])
    x, names = _matched(x_source, features, model.config.x, trained.samples)
    first = next(iter(features.by_variable.values()))
    dims = [dim for dim in x.sizes(names[0]) if dim not in first.dims]
    if not dims:
        raise InputError(f"'{names[0]}' has no dimension left to count samples along. Add one.")
    # The model's own sample dimensions come first, in its order.
    dims.sort(key=lambda dim: (*trained.samples.dims, dim).index(dim))
    _check_bounds(model, x.source, samples := sample_coordinates(x, names, dims))
    if model.config.x.resample:
        x = averaged_x(x, names, dims, model.config)
        samples = sample_coordinates(x, names, dims)
    fields = _fields(x, names, features, samples)
    if lags := model.config.x.lags:
        step = read_step(trained.samples.attrs.get(LAG_STEP))
        past, record = Past.of(x, samples, lags, step, kept), DataMatrix(samples.sizes, fields)
        fields, end = past.matrix(record).x, input_end(record, samples, lags, step, kept)
        x = x.taking(past.dim, past.complete)
        samples = sample_coordinates(x, names, dims)
    if lead := model.lead:
        samples = lead.labelled(samples)
    matrix = DataMatrix(samples.sizes, fields, extras=_given_weights(model, x, samples))
    inputs = Inputs(
        matrix, samples, trained.features, Columns({}), n_absent_chunks=count_absent(fields)
    )
    if lags:
        inputs = LaggedInputs(**vars(inputs), end=end)
    if y_source is not None:
        inputs = with_responses(inputs, new_responses(model, y_source, samples, x))
    season = Season.of(model.config.x)
    return inputs, season.positions(x, names[0], samples) if season else None


def _is_single_band(source: Source) -> bool:
    return (
        IMAGE in source.variables
        and "band" not in source.variables
        and source.variables[IMAGE].ndim == 2
    )


def _given_weights(model: Model, x: Selected, samples: Coordinates) -> dict[str, Field]:
    """The model's sample weights, if the new data has them too. The first release read none."""
    name = model.config.x.sample_weights
    if name is None or name not in x.source.variables or model.residual_variance is None:
        return {}
    is_over_samples = set(x.sizes(name)) <= set(samples.dims)
    return {GIVEN_WEIGHT: x.field(name, samples.sizes)} if is_over_samples else {}


def times_for(model: Model, samples: Coordinates, *, with_y: bool = False) -> dict[str, Field]:
    """What the model's steps for X, and perhaps for Y, need to know of each sample."""
    steps = model.steps if with_y else steps_of(model.steps, "x")
    times = step_times(steps, samples)
    for step in steps:
        if step.name in times:
            _with_span(step, model.stacker.samples).check_times(times[step.name])
    return times


def _with_span(step: Step, trained: Coordinates) -> Step:
    """A trend of the first release knows its period only from the stored sample labels."""
    if isinstance(step, Detrend) and step.span is None:
        with suppress(InputError):
            return step.for_times(step.times(trained))
    return step


def check_calendar(
    model: Model, trained_on: str | None, samples: Coordinates, *, with_y: bool = False
) -> None:
    """Refuse new samples in another calendar if a step that they go through counts days."""
    with_y = with_y or model.method.predicts
    steps = [step for step in model.steps if step.counts_days and (with_y or step.side == "x")]
    if not {"360_day", None} & {trained_on, calendar_of(samples)}:
        # Leap days aside, the days of the year are the same in all the other calendars.
        steps = [step for step in steps if not isinstance(step, Climatology)]
    if steps and calendar_of(samples) != trained_on:
        raise InputError(
            f"The model's preprocessing counts days in the {trained_on} calendar, and the new data "
            f"has {calendar_of(samples)}. Convert it, or use --baseline own."
        )


def calendar_of(samples: Coordinates) -> str | None:
    """The calendar of the first time coordinate, or None if there is none."""
    for coord in samples.coords.values():
        if labels.is_time(coord):
            return labels.calendar(coord[(slice(1),) * coord.ndim].values)
    return None


def _matched(
    source: Source, columns: Columns, settings: Variables, trained: Coordinates
) -> tuple[Selected, list[str]]:
    """The source lined up with a model's columns, and its name for each of their variables.

    `trained` are the model's samples, whose selection does not hold for new ones.
    """
    names = list(columns.by_variable)
    if len(names) == 1 and names[0] not in source.variables:
        # With one variable on each side, its name does not matter.
        offered = candidates(source, settings.helper_variables)
        if columns.by_variable[names[0]].dims:  # a table's ids or remarks are not its spectra
            offered = [n for n in offered if source.variables[n].dtype.kind in "biuf"]
        names = offered if len(offered) == 1 else names
    for name, axes in zip(names, columns.by_variable.values(), strict=True):
        span = f", from {axes.describe(0)} to {axes.describe(axes.size - 1)}" if axes.dims else ""
        source.require(name, f"one of the model's{span}")
    select = {k: c for k, c in in_all_months(settings).select.items() if not _is_about(k, trained)}
    grids = list(columns.by_variable.values())
    dropped = {k: v for axes in grids for k, v in axes.coords.items() if k in select and not v.ndim}
    levels = Coordinates(dict.fromkeys(dropped, 1), {k: v.set_dims(k) for k, v in dropped.items()})
    source = with_counts_of(trained, renamed_like(source, names, *grids, levels))
    repeated = _selection_to_repeat(Selected(source, {}), names, columns, select)
    lined_up = selected = Selected.of(source, repeated, settings.absent_chunks)
    for name, axes in zip(names, grids, strict=True):
        if lacking := [dim for dim in axes.dims if dim not in selected.sizes(name)]:
            raise InputError(
                f"The model needs the dimension '{lacking[0]}', and '{name}' has: "
                f"{', '.join(selected.sizes(name))}. Rename it."
            )
        paired = selected.paired(name, axes, f"'{name}' with the model")
        indexers = {dim: indexer for dim, indexer in paired.indexers.items() if dim in axes.dims}
        lined_up = replace(lined_up, indexers=lined_up.indexers | indexers)
        check_same_grid(lined_up, name, axes, "the model", also=dropped)
        _check_units(source, name, axes)
    return lined_up, names


def _is_about(key: str, samples: Coordinates) -> bool:
    """Whether a key of `select` chose among these samples."""
    return key in (*samples.dims, *samples.coords) or (
        key == "time" and any(kind_of(dim, samples.axis(dim)) == TIME for dim in samples.dims)
    )


def _selection_to_repeat(
    data: Selected, names: list[str], columns: Columns, select: dict[str, object]
) -> dict[str, object]:
    """The part of the training selection that must be made in the new data too.

    Pairing by label finds most selected features again. It cannot do so along a dimension that the
    selection dropped, or along one that has no labels and is not yet cut to the model's length.
    """
    repeated = {}
    grids = {dim: axes for axes in columns.by_variable.values() for dim in axes.dims}
    for name, (key, choice) in itertools.product(names, select.items()):
        for dim in set(coordinates_meant(data, name, key)) & set(data.sizes(name)):
            axes = grids.get(dim)
            if axes is None or (
                dim not in data.source.variables
                and data.sizes(name)[dim] != axes.sizes[dim]
                and axes.positions(dim) is None
                and axes.axis(dim) is None
            ):
                repeated[dim] = choice
    return repeated


def _check_bounds(model: Model, source: Source, samples: Coordinates) -> None:
    """Refuse times that have lost the bounds by which the model's climatology must go."""
    trained = model.stacker.samples
    is_by_bounds = any(trained.period(name) is not coord for name, coord in trained.coords.items())
    if is_by_bounds and any(isinstance(s, Climatology) and s.setting.bounds for s in model.steps):
        for name, coord in samples.coords.items():
            is_lost = "bounds" in coord.attrs and labels.is_time(coord) and not source.bounds(name)
            if is_lost and samples.period(name) is coord:
                raise InputError(
                    f"The model's climatology goes by time bounds, and '{name}' names bounds "
                    f"('{coord.attrs['bounds']}') that the new data lacks. Give the whole Dataset, "
                    "or if each stamp lies within its period, remove the attribute `bounds`."
                )


def _check_units(source: Source, name: str, axes: Coordinates) -> None:
    trained, offered = axes.attrs.get("units"), source.variables[name].attrs.get("units")
    if trained is not None and offered is not None and _unit(trained) != _unit(offered):
        raise InputError(
            f"The model was fitted in units of '{trained}', and '{name}' is in '{offered}'. "
            "Convert it, or if these are the same, give it the model's `units` attribute."
        )


def _unit(units: object) -> str:
    """One spelling for each temperature scale, and for powers: "m s**-1" is "m s-1"."""
    text = " ".join(str(units).replace("**", "").replace("^", "").split())
    match = _TEMPERATURE.fullmatch(text)
    return f"°{(match[1] or match[2])[0].upper()}" if match else "°K" if text == "K" else text


def _fields(
    data: Selected, names: list[str], columns: Columns, samples: Coordinates
) -> tuple[Field, ...]:
    fields = []
    for name, (own, axes) in zip(names, columns.by_variable.items(), strict=True):
        if extra := set(data.sizes(name)) - {*axes.dims, *samples.dims}:
            raise InputError(
                f"'{name}' has the dimension '{extra.pop()}', which the model does not know."
            )
        masks = [coord for key, coord in axes.coords.items() if key == mask_name(own)]
        fields.append(data.field(name, samples.sizes, axes.dims).masked(*masks))
    return tuple(fields)


def selected_responses(
    model: Model, source: Source, samples: Coordinates
) -> tuple[Selected, list[str]]:
    """The source's variables for the model's responses, not yet lined up with the samples."""
    settings = model.config.y
    if settings is None:
        raise InputError(
            f"A {model.method.name} model predicts nothing, so it has no test-set errors. "
            "Leave out --y."
        )
    y, names = _matched(source, _y_variables(model), settings, model.stacker.samples)
    return with_sample_dims(y, names, samples), names


def new_responses(model: Model, source: Source, samples: Coordinates, x: Selected) -> Responses:
    """Y for these samples: by position if it shares a store with `x`, and otherwise by label."""
    y, names = selected_responses(model, source, samples)
    y = averaged_y(y, names, samples.dims, model.config)
    return paired_responses(model, y, names, samples, x)


def paired_responses(
    model: Model, y: Selected, names: list[str], samples: Coordinates, x: Selected
) -> Responses:
    """The same for a Y that has been selected and averaged."""
    y = (model.lead.line_up if model.lead else line_up)(y, x, names, samples, y_match(model.config))
    if model.classes is not None:
        return class_responses(y, names, samples, model.classes)
    fields = _fields(y, names, _y_variables(model), samples)
    return replace(numeric_responses(y, names, samples), fields=fields)


def _y_variables(model: Model) -> Columns:
    """Y's variables as an input holds them: classes are one label per sample, not 0/1 columns."""
    responses = model.stacker.responses
    if model.classes is None:
        return responses
    return Columns(dict.fromkeys(responses.by_variable, Coordinates({}, {})))

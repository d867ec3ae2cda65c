"""New samples of any container, put through a fitted model."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.config.data import Match
from latent_stream.engine.mapping import BlockFunction
from latent_stream.engine.reduction import Reduction
from latent_stream.errors import InputError
from latent_stream.estimators import containers, pairing
from latent_stream.estimators.answers import Answers
from latent_stream.estimators.containers import PANDAS, Rows
from latent_stream.estimators.running import map_samples, run_pass
from latent_stream.inputs.labelled import Inputs
from latent_stream.inputs.seasons import Season
from latent_stream.io.opening import open_source
from latent_stream.io.source import Source
from latent_stream.linalg.prediction_errors import Errors
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.data_matrix import WEIGHT, Block, DataMatrix
from latent_stream.matrix.field import Field
from latent_stream.matrix.selection import Selected
from latent_stream.model.contributions import contributions
from latent_stream.model.dataset import assemble, held_out_variables
from latent_stream.model.fitted import Model
from latent_stream.model.new_data import calendar_of, check_calendar, new_inputs
from latent_stream.model.own_baselines import wants_own, with_own_baselines
from latent_stream.model.samples import SAMPLE_LIMITS, Scorer
from latent_stream.model.scoring import templates
from latent_stream.model.table_columns import wanted_as_x, wanted_as_y

_DISTANCES = ("t2", "q", "alarm", *SAMPLE_LIMITS, "n_missing", "unlike_any_class")
_CAUSES = ("t2_top_features", "t2_top_shares", "q_top_features", "q_top_shares")


class Contributions(NamedTuple):
    """The features' terms of T² and of Q, each in the container of X."""

    t2: Any
    q: Any


def _unmasked_contributions(model: Model, block: Block) -> dict[str, np.ndarray]:
    terms = dict(zip(Contributions._fields, contributions(model, block), strict=True))
    for values in terms.values():
        values[:, model.x.masked] = np.nan
    return terms


@dataclass(frozen=True)
class _TestErrors(Reduction[Errors]):
    """Sums the model's prediction errors over samples whose responses are known."""

    model: Model
    label = "test errors"

    def start(self, matrix: DataMatrix) -> Errors:
        return Errors.zeros(len(self.model.components), matrix.n_responses, classes=False)

    def add(self, summary: Errors, block: Block) -> Errors:
        Scorer(self.model, only=()).score(block, summary)
        return summary

    def merge(self, first: Errors, second: Errors) -> Errors:
        return first + second


@dataclass(frozen=True)
class NewSamples:
    """The X of one call of an estimator's method, opened and matched to the model's features."""

    model: Model
    source: Source
    inputs: Inputs
    answers: Answers
    calendar: str | None
    """That of the samples that the model's steps have learned from."""
    has_own_baseline: bool = False

    @classmethod
    def of(
        cls, model: Model, calendar: str | None, x: Any, baseline: str = "training"
    ) -> NewSamples:
        labelled = containers.is_labelled(x)
        data = containers.openable(x) if labelled else _from_rows(model, x)
        source = open_source(data, model.stacker.samples.dims, wanted_as_x(model))
        if own := wants_own(baseline):
            model = _with_own_baselines(model, source)
        inputs = new_inputs(model, source)
        calendar = calendar_of(inputs.samples) if own else calendar
        check_calendar(model, calendar, inputs.samples)
        samples = inputs.samples if labelled else Rows(inputs.samples.sizes, inputs.samples.coords)
        of_x = model.config.x
        are_its_own = not (of_x.resample or Season.of(of_x) or of_x.lags or model.lead)
        return cls(model, source, inputs, Answers(x, samples, are_its_own), calendar, own)

    def values(self, *names: str) -> dict[str, Any]:
        """The per-sample variables of these names. They are lazy if X is a store or Dask."""
        scorer = Scorer(self.model, only=names)
        return self._mapped(scorer.score, scorer.blanks(self.inputs.matrix, 1))

    def _mapped(self, compute: Any, rows: dict[str, np.ndarray]) -> dict[str, Any]:
        """What `compute` gives for each block. `rows` holds one row of each of its results."""
        function = BlockFunction(compute, rows, self.source.published)
        lazy = containers.is_store(self.answers.given)
        return map_samples(function, self.inputs, self.model, lazy=lazy)

    def contributions(self) -> Contributions:
        features = self.model.stacker.features
        rows = dict.fromkeys(Contributions._fields, np.zeros((1, features.size)))
        terms = self._mapped(partial(_unmasked_contributions, self.model), rows)
        # The terms have neither the units nor the long names of X's variables.
        bare = Columns({k: replace(axes, attrs={}) for k, axes in features.by_variable.items()})
        return Contributions(*(self.answers.shaped(values, bare) for values in terms.values()))

    def distances(self) -> xr.Dataset | pd.DataFrame:
        """T², Q, their limits and the alarms. A Dataset also names the features behind them."""
        model, given = self.model, self.answers.given
        limits = {"t2_limit": model.t2_limit(new_samples=True), "q_limit": model.q_limit}
        if isinstance(given, PANDAS):
            return pd.DataFrame(self.values(*_DISTANCES) | limits, self.answers.index)
        values = self.values(*_DISTANCES, *_CAUSES)
        stacker = replace(model.stacker, samples=self.inputs.samples)
        blanks = templates(Scorer(model, only=tuple(values)).columns(self.inputs.matrix), stacker)
        variables = {k: xr.Variable(v.dims, values[k], v.attrs) for k, v in blanks.items()}
        for name, limit in limits.items():
            variables |= stacker.variable(name, limit)
        renamed = {*variables, "rank"} | {*stacker.samples.dims} - {*stacker.stored_samples.dims}
        ranks = np.arange(values[_CAUSES[0]].shape[-1]) + 1
        return self.answers.coords(renamed).assign(variables).assign_coords(rank=ranks)

    def with_y(self, y: Any) -> NewSamples:
        """The same samples, each paired with its responses."""
        model, samples = self.model, self.answers.samples
        containers.refuse_persisted(self.answers.given, y)
        check_calendar(model, self.calendar, self.inputs.samples, with_y=True)
        if containers.is_labelled(y):
            y = pairing.beside(y, samples, "y")
        else:
            y = _as_responses(y, model.stacker.responses, samples)
        source = open_source(y, samples.dims, wanted_as_y(model, self.source))
        if self.has_own_baseline:
            model = _with_own_baselines(model, self.source, source)
        return replace(self, model=model, inputs=new_inputs(model, self.source, source))

    def errors(self, y: Any, weights: Any) -> xr.Dataset:
        """The errors of the predictions of y, in one pass and bounded memory."""
        containers.refuse_persisted(weights)
        model, samples, inputs = self.model, self.answers.samples, self.with_y(y).inputs
        matrix = inputs.matrix
        if weights is not None:
            values = pairing.sample_weights(weights, samples)
            field = Field.of(WEIGHT, values, samples.dims, samples.sizes)
            matrix = replace(matrix, extras=matrix.extras | {WEIGHT: field})
        with inputs.naming_cells():
            total = run_pass(_TestErrors(model), matrix, model)
        n = total.weight if weights is None else total.weight / np.mean(values[values > 0])
        coords = model.stacker.coords(samples=False, features=False)
        return assemble(model, held_out_variables(model, total, n), coords)

    def accuracy(self, y: Any, weights: Any) -> float:
        """The share that is classed correctly, of the labelled samples that can be scored.

        A sample of a class that the model does not know counts as wrong.
        """
        samples, settings = self.answers.samples, self.model.config.y
        assert settings is not None
        actual, known = pairing.per_sample(
            pairing.beside(y, samples, "y", classes=True),
            samples,
            "y",
            names=settings.variables,
            select=settings.select,
            match=settings.match,
            line_up=self._at_valid_times if self.model.lead else None,
        )
        actual = actual.astype(str) if actual.dtype.kind == "S" else actual
        predicted = np.asarray(self.values("predicted_class")["predicted_class"]).reshape(-1)
        known &= pd.notna(actual) & (actual != "") & pd.Index(predicted).isin(self.model.classes)
        counts = known * (
            1.0 if weights is None else pairing.sample_weights(weights, samples).ravel()
        )
        return float(counts @ (predicted == actual) / counts.sum()) if counts.any() else np.nan

    def _at_valid_times(self, y: Selected, name: str, match: Match) -> Selected:
        """A variable of Y, lined up with the samples a lead later."""
        samples, lead = self.inputs.samples, self.model.lead
        assert lead is not None
        kept: dict[str, Any] = {
            dim: at.values for dim in samples.dims if (at := samples.positions(dim)) is not None
        }
        return lead.line_up(y, Selected(self.source, kept), [name], samples, match)


def _with_own_baselines(model: Model, x: Source, y: Source | None = None) -> Model:
    return with_own_baselines(model, x, y, lambda sums, matrix, _: run_pass(sums, matrix, model))


def row_dim(model: Model) -> str:
    """The name of the dimension that the rows of an array or a data frame are given."""
    return model.stacker.samples.dims[0]


def _by_name(data: Any, columns: Columns) -> Any:
    """A data frame's columns in the model's order, where the model has names for them."""
    coordinates, *others = columns.by_variable.values()
    named = others or (
        coordinates.dims and all(coordinates.labels(d) is not None for d in coordinates.dims)
    )
    if isinstance(data, pd.DataFrame) and named:
        return containers.take_columns(data, containers.column_names(columns), "the model")
    return data


def _from_rows(model: Model, x: Any) -> xr.Dataset:
    """An array or a data frame as the model's variables.

    An array holds the features by position, either in the shape of their grid or flat.
    """
    features, dim = model.input_features, row_dim(model)
    values = containers.numbers(_by_name(x, features), "X")
    (name, coordinates), *others = features.by_variable.items()
    shape, coords = values.shape[1:], Rows.of(x, dim, len(values)).coords
    # A dimension without labels was selected by position, so X may still have its full length.
    unselected = any(
        coordinates.labels(d) is None
        for d in coordinates.dims
        if d in model.config.x.select or coordinates.positions(d) is not None
    )
    if not others and (
        shape == coordinates.shape or (unselected and len(shape) == len(coordinates.dims))
    ):
        return containers.dataset({name: xr.Variable((dim, *coordinates.dims), values)}, coords)
    if shape != (features.size,):
        shapes = shape, coordinates.shape if coordinates.dims and not others else (features.size,)
        given, wanted = (" × ".join(map(str, sides)) for sides in shapes)
        raise InputError(
            f"X has {given} features, but {model.method.name.upper()} is expecting {wanted} "
            "features as input. An array must hold the model's features in the model's order."
        )
    return containers.dataset(containers.split(values, features, [dim]), coords)


def _as_responses(y: Any, responses: Columns, samples: Coordinates) -> xr.Dataset:
    """An array or a pandas object as the model's response variables."""
    data = pairing.beside(_by_name(y, responses), samples, "y")
    (values,) = (variable.data for variable in data.data_vars.values())
    rows, shape = values.shape[: len(samples.dims)], values.shape[len(samples.dims) :]
    if math.prod(shape) != responses.size:
        raise InputError(f"y has {math.prod(shape)} response(s), and the model {responses.size}.")
    variables = containers.split(values.reshape(*rows, responses.size), responses, samples.dims)
    return containers.dataset(variables, {d: data.variables[d] for d in samples.dims if d in data})

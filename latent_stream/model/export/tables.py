"""A result as tables: a row for each sample, feature or component, and a column for each figure."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.coords.labels import show
from latent_stream.coords.lazy import on_demand
from latent_stream.errors import InputError
from latent_stream.matrix.coordinates import INPUT_LENGTH
from latent_stream.model.catalogue import EPISODE_DIM, VARIABLES
from latent_stream.model.export.blocks import Region, regions
from latent_stream.model.stacker import Stacker, read_stacker
from latent_stream.terminal import get_logger

log = get_logger(__name__)

_ORDER = (
    "predicted_class",
    "unlike_any_class",
    "probabilities",
    "predictions",
    "prediction_lower",
    "prediction_upper",
    "observed",
    "y_outlier",
    "alarm",
    "episode",
    "data_alarm",
    "t2",
    "q",
    *VARIABLES,
)
"""Columns come in this order, so that a reader meets the answers first."""


@dataclass(frozen=True)
class Table:
    """Variables that have all the dimensions of the rows. Their other dimensions make columns."""

    result: xr.Dataset
    sizes: dict[Hashable, int]
    """The dimensions of the rows, which are flattened in C order."""
    names: list[Hashable]

    @property
    def n_rows(self) -> int:
        return math.prod(self.sizes.values())

    @cached_property
    def variables(self) -> dict[Hashable, xr.Variable]:
        """The labels of the rows, and then the figures. Positions stand in for absent labels."""
        coords = self.result.coords.variables
        labels = {n: c for n, c in coords.items() if c.dims and set(c.dims) <= set(self.sizes)}
        axes = {
            dim: labels.pop(_axis_name(self.result, dim), _positions(dim, n))
            for dim, n in self.sizes.items()
        }
        return axes | labels | {name: self.result.variables[name] for name in self.names}

    def width(self, variable: xr.Variable) -> int:
        return math.prod(n for dim, n in variable.sizes.items() if dim not in self.sizes)

    @property
    def n_columns(self) -> int:
        return sum(map(self.width, self.variables.values()))

    @cached_property
    def headings(self) -> list[str]:
        """Such as `scores_2`. A table of one variable of data has that variable's own labels.

        The errors of that variable's fills then have headings such as `pH_error`.
        """
        first = str(self.names[0])
        is_data = "layout" not in self.result.attrs["latent_stream"]
        is_data &= set(self.names) <= {first, f"{first}_error"}
        found = []
        for name, variable in self.variables.items():
            dims = [dim for dim in variable.dims if dim not in self.sizes]
            if is_data and dims and dims[0] in self.result.coords:
                ending = str(name).removeprefix(first)
                found += [heading + ending for heading in headings(self.result, [], dims)]
            else:
                found += headings(self.result, [str(name)], dims)
        seen: Counter[str] = Counter()
        for place, heading in enumerate(found):
            seen[heading] += 1
            found[place] += f"_{seen[heading]}" * (seen[heading] > 1)
        return found

    def blocks(self, at_least: int = 0) -> Iterator[dict[Hashable, np.ndarray]]:
        """For consecutive rows, each variable as (rows, its columns). Top features are named."""
        named = {"t2_top_features", "q_top_features"} & set(self.names)
        describe = cache(partial(_feature_name, read_stacker(self.result))) if named else str
        for region in regions(self.sizes, list(self.variables.values()), at_least):
            block = {name: _matrix(v, region) for name, v in self.variables.items()}
            for name in named:
                positions, inverse = np.unique(block[name], return_inverse=True)
                block[name] = np.array(list(map(describe, positions.tolist())), object)[inverse]
            yield block


def _axis_name(result: xr.Dataset, dim: Hashable) -> Hashable:
    """What labels a dimension. One that was narrowed without labels keeps its input's positions."""
    coords = result.coords.variables.items()
    return next((n for n, c in coords if c.dims == (dim,) and INPUT_LENGTH in c.attrs), dim)


def _positions(dim: Hashable, size: int) -> xr.Variable:
    """0, 1, 2, … as a variable that takes no memory."""
    return on_demand(
        [dim], (size,), np.dtype(int), lambda key: np.arange(*key[0].indices(size)), {}
    )


def headings(result: xr.Dataset, prefix: list[str], dims: Sequence[Hashable]) -> list[str]:
    """A name for each combination of the labels of `dims`."""
    labels = [[_short(label) for label in result[_axis_name(result, dim)].values] for dim in dims]
    return ["_".join([*prefix, *own]) for own in itertools.product(*labels)]


def _short(label: object) -> str:
    return show(label).removesuffix(".0") if isinstance(label, np.floating) else show(label)


def _feature_name(stacker: Stacker, position: int) -> str:
    return stacker.features.describe(position) if position >= 0 else ""


def _matrix(variable: xr.Variable, region: Region) -> np.ndarray:
    """A region of the rows as (rows, columns), repeated along the dimensions that it lacks."""
    part = variable.isel(region, missing_dims="ignore").to_base_variable().load()
    rows = {dim: side.stop - side.start for dim, side in region.items()}
    sizes = rows | {dim: n for dim, n in part.sizes.items() if dim not in rows}
    return part.set_dims(sizes).values.reshape(math.prod(rows.values()), -1)


def tables_of(result: xr.Dataset, wanted: str | None = None) -> dict[str, Table]:
    """The tables by name, the main one first, or only the one `wanted`.

    Scalars are in none, and neither are the constants of the rule for episodes.
    """
    names = (n for n, v in result.data_vars.items() if v.dims not in ((), ("t2_or_q",)))
    left = sorted(names, key=place_of)
    tables = {}
    for name, dims in _row_dims(result):
        own = [n for n in left if dims and set(dims) <= set(result.variables[n].dims)]
        if own := [n for n in own if n != "confusion"]:
            tables[name] = Table(result, {dim: result.sizes[dim] for dim in dims}, own)
            left = [n for n in left if n not in own]
    for other in left:  # such as `confusion`, which is a table by itself
        lead = result.variables[other].dims[0]
        tables[str(other)] = Table(result, {lead: result.sizes[lead]}, [other])
    if wanted is not None and wanted not in tables:
        raise InputError(f"The result has no table '{wanted}'. It has: {', '.join(tables)}.")
    return tables if wanted is None else {wanted: tables[wanted]}


def main_table(result: xr.Dataset, wanted: str | None) -> Table:
    """The table for a format that holds only one."""
    tables = tables_of(result, wanted)
    if not tables:
        raise InputError("The result has no variable with a dimension, so it makes no table.")
    first, *others = tables
    if others and "layout" not in result.attrs["latent_stream"]:
        raise InputError(
            f"The variables lie on different grids, and make the tables {', '.join(tables)}. "
            "Write .nc, or write Zarr and give `export` one of them with --table."
        )
    if others:
        log.info("The file holds the %s. `export --table` gives: %s.", first, ", ".join(others))
    return tables[first]


def place_of(name: Hashable) -> tuple[int, str]:
    """Where a variable's columns come. `loadings_sst` goes where `loadings` does."""
    known = [entry for entry in _ORDER if f"{name}_".startswith(f"{entry}_")]
    return _ORDER.index(max(known, key=len)) if known else len(_ORDER), str(name)


def _row_dims(result: xr.Dataset) -> list[tuple[str, tuple[Hashable, ...]]]:
    """The name and the dimensions of the rows of each table that a result may have, in order.

    A variable goes into the first table whose dimensions it has.
    """
    header = result.attrs["latent_stream"]
    if "layout" not in header:
        return _rows_of_data(result, tuple(header.get("sample_dims", ())))
    stacker = read_stacker(result)
    grids = {f.dims: name for name, f in reversed(stacker.stored_features.items()) if f.dims}
    return [
        ("samples", stacker.stored_samples.dims),
        ("episodes", (EPISODE_DIM,)),
        *_named("features", grids),
        ("errors", ("n_components",)),
        ("responses", stacker.stored_responses.dims),
        ("components", ("component",)),
    ]


def _rows_of_data(
    result: xr.Dataset, samples: tuple[Hashable, ...]
) -> list[tuple[str, tuple[Hashable, ...]]]:
    """Spectra and sensors get a row for each sample, and fields a row for each cell."""
    variables = result.data_vars.variables
    samples = samples or next((v.dims[:1] for v in variables.values() if v.ndim), ())
    if all(set(samples) <= set(v.dims) and v.ndim <= len(samples) + 1 for v in variables.values()):
        return [("samples", samples)]
    return _named("values", {v.dims: str(name) for name, v in list(variables.items())[::-1]})


def _named(word: str, grids: Mapping[Any, str]) -> list[tuple[str, tuple[Hashable, ...]]]:
    """A table for each grid, named after a variable on it if there are several.

    Grids of more dimensions come first, so that they keep their variables.
    """
    ordered = sorted(grids, key=lambda dims: (-len(dims), grids[dims]))
    return [(word if len(grids) == 1 else f"{word}_{grids[dims]}", dims) for dims in ordered]

"""The table of a log's episodes: as it is stored, and as objects."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import xarray as xr

from latent_stream.coords.labels import show
from latent_stream.model.catalogue import EPISODE_DIM, EPISODE_VARIABLES
from latent_stream.model.samples import TOP_FEATURES

Table = dict[str, np.ndarray]
"""A row for each episode: its `number`, and the catalogue's variables without `episode_`."""
_LEADING_SHARE = 0.1
"""A rule of thumb. After the first, a feature with less of the statistic is not named."""


@dataclass(frozen=True)
class Episode:
    number: int
    """From 1, in the order in which the episodes were found. It never changes."""
    positions: range
    """Those of its samples on the log's leading dimension."""
    start: str
    end: str
    peak: str
    """The labels of its first and last sample, and of the one that is furthest over a limit."""
    statistic: str
    """"t2" or "q": the one that is furthest over its limit at the peak."""
    excess: float
    """That statistic at the peak, divided by its limit."""
    is_open: bool
    """Whether later samples may continue it."""
    leading: tuple[str, ...]
    """The names of up to three features that add most to it."""
    contributions: dict[str, float]
    """The largest signed contributions to `statistic` at the peak by feature name, largest first.
    It is empty if the run that found the peak did not read that sample's features."""
    series: int = 0
    place: str = ""
    """Its flat position on the later sample dimensions, and their labels there."""


def read_episodes(log: xr.Dataset, after: int = 0) -> list[Episode]:
    """The log's episodes whose numbers are above `after`, and any others that are still open."""
    if not (columns := _columns(log)):
        return []
    rows = np.flatnonzero((columns["number"].values > after) | columns["is_open"].values)
    if not rows.size:
        return []
    table = {name: _values(own[rows[0] :]) for name, own in columns.items()}
    return [_episode({name: own[row] for name, own in table.items()}) for row in rows - rows[0]]


def _episode(row: dict[str, np.ndarray]) -> Episode:
    names, shares, terms = row["features"].tolist(), row["shares"], row["contributions"].tolist()
    adding = np.flatnonzero(shares > 0)[:TOP_FEATURES]
    return Episode(
        int(row["number"]),
        range(int(row["first_position"]), int(row["last_position"]) + 1),
        show(row["start"]),
        show(row["end"]),
        show(row["peak"]),
        str(row["statistic"]),
        float(row["excess"]),
        bool(row["is_open"]),
        tuple(names[i] for i in adding if i == adding[0] or shares[i] >= _LEADING_SHARE),
        {name: term for name, term in zip(names, terms, strict=True) if not np.isnan(term)},
        int(row.get("series", 0)),
        str(row.get("place", "")),
    )


def read_table(log: xr.Dataset) -> Table:
    """The table, which has no columns if the log has no episodes."""
    return {name: _values(column) for name, column in _columns(log).items()}


def _columns(log: xr.Dataset) -> dict[str, xr.Variable]:
    names = [name for name in (EPISODE_DIM, *EPISODE_VARIABLES) if name in log.variables]
    if EPISODE_DIM not in names or "n_episodes" not in log.attrs["latent_stream"]:
        return {}
    return {name.removeprefix("episode_"): log.variables[name] for name in names}


def _values(column: xr.Variable) -> np.ndarray:
    values = column.values
    return values.astype(object) if values.dtype.kind in "TU" else values


def rows_of(table: Table, rows: np.ndarray) -> Table:
    return {name: column[rows] for name, column in table.items()}


def joined(*tables: Table) -> Table:
    """The rows of all the tables, in the order of their numbers."""
    if not (parts := [table for table in tables if table and len(table["number"])]):
        return {}
    table = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return rows_of(table, np.argsort(table["number"]))


def table_variables(table: Table) -> dict[str, xr.Variable]:
    variables = {
        name: xr.Variable(entry.dims, table[column], {"long_name": entry.meaning})
        for name, entry in EPISODE_VARIABLES.items()
        if (column := name.removeprefix("episode_")) in table
    }
    return variables | {EPISODE_DIM: xr.Variable(EPISODE_DIM, table["number"])} if table else {}

"""The options that a user would give to `import`, to get from a table what a job needs."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import Block, TableFile
from latent_stream.io.tables.columns.header import Header, read_header
from latent_stream.io.tables.columns.index import counts_rows, find_index
from latent_stream.io.tables.columns.roles import IDENTIFY, Roles, first_roles
from latent_stream.io.tables.names import name_key
from latent_stream.io.tables.numbers import as_text, is_number
from latent_stream.io.tables.options import Options, listed
from latent_stream.io.tables.times import Cells, TimeParser, looks_like_date
from latent_stream.io.tables.wanted import Wanted


def options_for(
    wanted: Wanted, tables: list[TableFile], first: Block, options: Options, dim: str | None
) -> Options:
    """`options` with a role for each column. `dim` is the name of the job's sample dimension.

    What the job does not use is dropped, so that it cannot be the cause of a refusal.
    """
    header = read_header(tables[0])
    options = for_columns(options, [*header.names, *(n for t in tables[1:] for n in t.names)])
    names, roles = header.names, first_roles(header, first, options)
    spelt = tuple(str(f) for f in wanted.features if isinstance(f, str) and header.among((f,)))
    taken = set(header.among(wanted.columns + spelt + options.drop))
    index = header.find(options.index, "--index") or index_for(
        tables[0],
        header,
        first,
        dim,
        by_time=wanted.by_time,
        is_one_of_many=len(tables) > 1,
        taken=taken,
    )
    y = _variables(wanted, header, roles, index, tables[0].origin.file)
    if len(wanted.features):
        on_axis = np.flatnonzero(~np.isnan(header.positions)).tolist()
        features = header.among(spelt) if spelt else on_axis
    else:
        features = roles.features if wanted.matrix else []
    labels = [] if wanted.is_y else [n for n in roles.labels if _is_plain(first, n, roles, wanted)]
    kept = {*index, *header.among(y), *features, *labels, *header.among(wanted.labels)}
    if wanted.matrix and not (wanted.is_y or len(wanted.features)):  # any column may be a feature
        kept |= {n for n in range(len(names)) if n not in roles.labels}
        kept -= _errors(names, roles.features) - {*header.among(y), *header.among(wanted.labels)}
    kept |= {*header.among(options.label)}
    chosen = [names[n] for n in header.among(options.feature) if n in kept - {*header.among(y)}]
    return replace(
        options,
        index=tuple(names[n] for n in index),
        y=y,
        feature=spelt or tuple(chosen),
        spellings=spelt,
        drop=(*options.drop, *(name for n, name in enumerate(names) if n not in kept)),
    )


def for_columns(options: Options, names: list[str]) -> Options:
    """The options without the roles of absent columns, as the files of a folder may differ."""
    keys = set(map(name_key, names))

    def own(named: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name for name in named if name_key(name) in keys)

    return replace(
        options, label=own(options.label), feature=own(options.feature), drop=own(options.drop)
    )


def _errors(names: list[str], features: list[int]) -> set[int]:
    """The columns such as `pH_error`, if each of the other features has one, as after `fill`."""
    expected = {f"{names[n]}_error" for n in features}
    errors = {n for n in features if names[n] in expected}
    return errors if 2 * len(errors) == len(features) else set()


def index_for(
    table: TableFile,
    header: Header,
    first: Block,
    dim: str | None,
    *,
    by_time: bool,
    is_one_of_many: bool,
    taken: Collection[int] = (),
) -> list[int]:
    """The column that `x.sample_dims` names, else the file's own index, else the likeliest."""
    free = [n for n in range(len(header.names)) if n not in taken]
    named = header.among((dim,)) if dim and dim not in ("time", "sample") else []
    own = header.among(table.ids) if len(table.ids) == 1 else []
    if given := [n for n in named or own if n in free]:
        return given
    if is_one_of_many and counts_rows(first, 0):  # each file may number its own rows
        free = [n for n in free if n]
    return find_index(header, first, free, by_time=by_time or dim == "time")


def _variables(
    wanted: Wanted, header: Header, roles: Roles, index: list[int], file: str
) -> tuple[str, ...]:
    """The columns that are variables. A lone response need not have the job's name for it."""
    lacking = [name for name in wanted.columns if not header.among((name,))]
    if wanted.is_y and not len(wanted.features) and len(lacking) == len(wanted.columns) <= 1:
        text = [n for n in roles.labels if roles.reasons.get(n) != IDENTIFY]
        numbers, text = ([n for n in own if n not in index] for own in (roles.features, text))
        if len(found := numbers or text) == 1:
            return (header.names[found[0]],)
    if lacking:
        raise InputError(f"{file} has no column {lacking[0]!r}. It has {listed(header.names, 20)}.")
    return wanted.columns


def _is_plain(first: Block, column: int, roles: Roles, wanted: Wanted) -> bool:
    """Whether a label can be read with no option, as far as the first rows show.

    Before there is a model, text among numbers is kept, to be refused: it may be a feature.
    """
    text = as_text(first.columns[column])
    is_spare = len(wanted.features) > 0 and roles.reasons.get(column) != IDENTIFY
    if is_spare and is_number(text, first.origin.decimal).any():
        return False
    if looks_like_date(text).any():
        cells = Cells(text, first.origin.decimal, str)
        try:
            TimeParser([cells], Options()).read(cells)
        except InputError:
            return False
    return True

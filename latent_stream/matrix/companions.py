"""Variables that describe the data's cells, such as masks and areas, from its store or another."""

from __future__ import annotations

from dataclasses import replace

import xarray as xr

from latent_stream.config import Companion
from latent_stream.io.opening import open_source
from latent_stream.io.tables.wanted import Wanted
from latent_stream.matrix.alignment import check_same_grid
from latent_stream.matrix.renaming import renamed_like
from latent_stream.matrix.selection import Selected


def companion(
    data: Selected, name: str, setting: Companion, key: str, usual: str | None = None
) -> xr.Variable | None:
    """The variable that the setting `key` names, over the selected cells of the variable `name`.

    It is None if it lies on other dimensions. In another store, a variable that the setting does
    not name is the `usual` one, or else the only one.
    """
    sizes, own, variable = data.sizes(name), data, setting.variable
    if setting.store is not None:
        source = open_source(
            setting.store, None, Wanted.as_y([variable] if variable else None, None)
        )
        variable = variable or (usual if usual in source.variables else None)
        (variable,) = Selected(source, {}).choose(variable and [variable], f"{key}.variable", ())
        whole = replace(data, indexers={})
        axes = whole.coordinates(name, list(whole.sizes(name)))
        own = Selected(renamed_like(source, [variable], axes), {})
    assert variable is not None
    own.source.require(variable, key)
    # A mask often has a time or a depth of length 1, which says nothing about the data's.
    lone = [d for d, n in own.sizes(variable).items() if n == 1 and sizes.get(d) != 1]
    own = replace(own, indexers=own.indexers | {d: own.positions(variable)[d][0] for d in lone})
    dims = list(own.sizes(variable))
    if own.source is not data.source:
        if not set(dims) <= set(data.positions(name)):
            return None
        # A dimension that `select` has dropped must be narrowed to its one label here too.
        kept = replace(data, indexers={**data.positions(name)}, cut=frozenset(dims))
        axes = kept.coordinates(name, dims)
        own = own.paired(variable, axes, f"{key} with '{name}'")
        check_same_grid(own, variable, axes, f"'{name}'")
        return own.values(variable).squeeze([dim for dim in dims if dim not in sizes])
    return own.values(variable) if set(dims) <= set(sizes) else None

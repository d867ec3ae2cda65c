"""Tables given in place of a store. They are imported into a temporary one as they are opened."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from latent_stream.coords.axes import time_dims
from latent_stream.errors import InputError
from latent_stream.io.arrays import lazy_variable
from latent_stream.io.source import Source, default_sample_dims, unindexed_dataset
from latent_stream.io.tables.blocks import name_of_all
from latent_stream.io.tables.copying import Request, TableArray, copy_tables
from latent_stream.io.tables.formats import Tables
from latent_stream.io.tables.names import name_key
from latent_stream.io.tables.option_file import option_file, read_option_file
from latent_stream.io.tables.series.opening import open_series, refuse_overlaps
from latent_stream.io.tables.wanted import Wanted
from latent_stream.storage.faults import writing


def open_table_source(tables: Tables, dims: Sequence[str] | None, wanted: Wanted) -> Source:
    """The files, merged by their times or else joined in their order.

    `dims` are the sample dimensions, where they are known.
    """
    files, name = tables.files, name_of_all(tables.files)
    dim, wanted = _paired_with_x(dims, wanted)
    given = read_option_file(path := option_file(tables))
    request, found = Request(wanted, dim, replace(given.options, sheet=tables.sheet)), None
    with _naming_import(path), writing(f"a copy of {name} in {tempfile.gettempdir()}"):
        if tables.series and given.overlaps != "keep" and all(file.is_local for file in files):
            paths = [file.url for file in files]
            found = open_series(tables.series, paths, request, always=given.overlaps == "merge")
        if found is None:
            found = copy_tables(files, request)
            if tables.series and len(files) > 1 and given.overlaps != "keep":
                refuse_overlaps(tables.series, found)
    pa.default_memory_pool().release_unused()
    arrays, facts = found.arrays, found.facts
    names = {facts.dim: dim or facts.dim}
    names |= zip(("x", "feature"), wanted.matrix or (), strict=False)
    # A name such as "fat g/kg" is stored under another, and the job knows it by its own.
    stored = {name_key(str(array.attrs.get("long_name"))): key for key, array in arrays.items()}
    names |= {stored[name_key(own)]: own for own in wanted.columns if name_key(own) in stored}
    # The settings may call the samples' labels by the name of their column.
    index = set(map(name_key, facts.index if len(facts.index) == 1 else ()))
    aliases = [label for label in wanted.labels if name_key(label) in index]
    return _source(name, arrays, facts.dim, names, aliases[:1])


def _source(
    name: str, stored: dict[str, TableArray], dim: str, names: dict[str, str], aliases: list[str]
) -> Source:
    """The arrays under the job's `names`. `aliases` are further names for the labels of `dim`."""
    keys = {key: key for key in sorted(stored) if key not in names} | dict.fromkeys(aliases, dim)
    keys |= {new: key for key, new in names.items() if key in stored}
    arrays, variables = {new: stored[key] for new, key in keys.items()}, {}
    for new, key in keys.items():
        dims = {"x": (dim, "feature"), "feature": ("feature",)}.get(key, (dim,))
        variables[new] = lazy_variable(
            [names.get(d, d) for d in dims], stored[key], stored[key].attrs
        )
    return Source(name, unindexed_dataset(variables, {"coordinates": " ".join(aliases)}), arrays)


@contextmanager
def _naming_import(option_path: str | None) -> Iterator[None]:
    """Add to a refusal that suggests an option where that option goes."""
    try:
        yield
    except InputError as error:
        if "--sheet" in str(error):
            raise InputError(
                f"{error} In a store, the sheet follows a #: book.xlsx#Sheet."
            ) from None
        if " --" not in str(error):
            raise
        in_file = f' Or write them in {option_path}, in the form date_order = "dmy".'
        if "--last-line" in str(error) or "is not a date" in str(error):
            in_file += " There, footer_lines = N leaves out the last lines, such as totals."
        raise InputError(
            f"{error} Options go to `latent-stream import FILE -o STORE`, whose store then takes "
            f"the table's place.{in_file if option_path else ''}"
        ) from None


def _paired_with_x(dims: Sequence[str] | None, wanted: Wanted) -> tuple[str | None, Wanted]:
    """The name that the samples must go by, if any. Y takes X's, and pairs by time if X has it."""
    if (x := wanted.x) is None:
        return (dims[0] if dims else None), wanted
    own = list(map(str, x.dataset.dims))
    dims = [dim for dim in dims or () if dim in own] or default_sample_dims(x.dataset, own, x.name)
    timed = time_dims(dims, x.variables, ())
    return (timed or dims)[0], replace(wanted, by_time=bool(timed))

"""Parquet files as blocks of rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latent_stream.errors import InputError
from latent_stream.importing.blocks import Block, Origin, TableFile, name_key, tidy_name
from latent_stream.importing.options import Options
from latent_stream.storage.location import Location

BLOCK_CELLS = 2_000_000


def open_parquet(file: Location, options: Options) -> TableFile:
    origin = Origin(str(file), "row", options.decimal or ".")
    with _opened(file) as reader:
        schema = reader.schema_arrow
    dropped = {name_key(name) for name in options.drop}
    for field in schema:
        if pa.types.is_nested(field.type) and name_key(field.name) not in dropped:
            raise InputError(
                f"{file}: column {field.name!r} holds {field.type}, not one value a row. "
                "Give each feature a column of its own, or leave this one out with --drop."
            )

    def blocks() -> Iterator[Block]:
        first = 1
        with _opened(file) as reader:
            for batch in reader.iter_batches(max(64, BLOCK_CELLS // max(1, len(schema)))):
                lines = np.arange(first, first := first + len(batch))
                yield Block([_simple(column) for column in batch.columns], lines, origin)

    float32 = {tidy_name(field.name) for field in schema if field.type == pa.float32()}
    return TableFile(origin, [tidy_name(n) for n in schema.names], blocks, frozenset(float32))


@contextmanager
def _opened(file: Location) -> Iterator[pq.ParquetFile]:
    try:
        with file.fs.open(file.path, "rb") as stream:
            yield pq.ParquetFile(stream, buffer_size=2**16, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{file} cannot be read as Parquet ({error}). Export it again.") from None


def _simple(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return column
    if pa.types.is_nested(kind):
        return pa.nulls(len(column), pa.string())
    if pa.types.is_timestamp(kind) and kind.tz:
        column = column.cast(pa.timestamp(kind.unit, "UTC"))
    return column.cast(pa.string())

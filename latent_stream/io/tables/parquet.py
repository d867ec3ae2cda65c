"""Parquet files as blocks of rows."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latent_stream.errors import InputError
from latent_stream.input_limits import COLUMNS
from latent_stream.io.tables.blocks import Block, Origin, TableFile, name_key, tidy_name
from latent_stream.io.tables.options import Options
from latent_stream.storage.faults import is_disk_full, is_transient
from latent_stream.storage.location import Location

_CELL_BYTES = 4  # of a float32, to turn the size of a block into a number of cells
_FEWEST_ROWS = 64  # in a block, since each column of a block has a fixed cost
SLAB_COLUMNS = 64
"""Arrow holds a page of up to 1 MiB for each column that it reads, so this many take 64 MiB."""
_SMALL_GROUP_BLOCKS = 4  # a row group of so few blocks is small enough to be read at full width


def open_parquet(
    file: Location, options: Options, block_bytes: int, scratch: str | None
) -> TableFile:
    """`scratch` is a local folder for temporary files, or None for the system's own."""
    origin = Origin(str(file), "row", options.decimal or ".")
    with _opened(file) as reader:
        schema = reader.schema_arrow
    if not schema.names:
        raise InputError(f"{file} has no columns. Export it again.")
    dropped = {name_key(name) for name in options.drop}
    for field in schema:
        if pa.types.is_nested(field.type) and name_key(field.name) not in dropped:
            raise InputError(
                f"{file}: column {field.name!r} holds {field.type}, not one value a row. "
                "Give each feature a column of its own, or leave this one out with --drop."
            )

    plain = [_is_plain(field.type) for field in schema]

    def blocks() -> Iterator[Block]:
        first = 1
        with _opened(file) as reader:
            for columns in _runs(reader, block_bytes, scratch):
                lines = np.arange(first, first + len(columns[0]))
                first += len(lines)
                pairs = zip(columns, plain, strict=True)
                yield Block([c if is_plain else _simple(c) for c, is_plain in pairs], lines, origin)

    float32 = {tidy_name(field.name) for field in schema if field.type == pa.float32()}
    return TableFile(origin, [tidy_name(n) for n in schema.names], blocks, frozenset(float32))


@contextmanager
def _opened(file: Location) -> Iterator[pq.ParquetFile]:
    try:
        with file.fs.open(file.path, "rb") as stream:
            yield pq.ParquetFile(
                stream,
                buffer_size=2**16,
                pre_buffer=False,
                thrift_container_size_limit=COLUMNS.maximum + 1,  # the schema also lists its root
            )
    except (pa.ArrowException, OSError) as error:
        if is_disk_full(error) or is_transient(error):  # no fault of the file
            raise
        if "Exceeded size limit" in str(error):
            raise COLUMNS.error(file) from None
        raise InputError(f"{file} cannot be read as Parquet ({error}). Export it again.") from None


def _runs(
    reader: pq.ParquetFile, block_bytes: int, scratch: str | None
) -> Iterator[list[pa.Array]]:
    """Consecutive runs of rows, each as a list of columns."""
    names = reader.schema_arrow.names
    length = max(_FEWEST_ROWS, block_bytes // (_CELL_BYTES * len(names)))
    groups = range(reader.num_row_groups)
    longest = max((reader.metadata.row_group(n).num_rows for n in groups), default=0)
    is_wide = len(set(names)) == len(names) > SLAB_COLUMNS
    if is_wide and longest > _SMALL_GROUP_BLOCKS * length:
        for group in groups:
            with tempfile.TemporaryFile(dir=scratch) as stream:
                yield from _by_slabs(reader, group, length, stream)
    else:
        yield from (batch.columns for batch in reader.iter_batches(length))


def _by_slabs(
    reader: pq.ParquetFile, group: int, length: int, stream: IO[bytes]
) -> Iterator[list[pa.Array]]:
    """A wide row group, copied to `stream` a few columns at a time and read back by rows."""
    names = reader.schema_arrow.names
    pieces: dict[int, list[tuple[int, int, pa.Schema]]] = {}
    for start in range(0, len(names), SLAB_COLUMNS):
        slab, schema = names[start : start + SLAB_COLUMNS], None
        for run, batch in enumerate(reader.iter_batches(length, [group], slab)):
            if not all(map(_is_plain, batch.schema.types)):
                batch = pa.record_batch([_simple(c) for c in batch.columns], batch.schema.names)
            schema = schema or batch.schema
            place = stream.tell(), stream.write(batch.serialize()), schema
            pieces.setdefault(run, []).append(place)
    for places in pieces.values():
        columns = []
        for offset, size, schema in places:
            stream.seek(offset)
            columns += pa.ipc.read_record_batch(pa.py_buffer(stream.read(size)), schema).columns
        yield columns


def _is_plain(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def _simple(column: pa.Array) -> pa.Array:
    """The column as numbers, booleans or text. A nested column, which is dropped, is empty."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if _is_plain(kind):
        return column
    if pa.types.is_nested(kind):
        return pa.nulls(len(column), pa.string())
    if pa.types.is_timestamp(kind) and kind.tz:
        column = column.cast(pa.timestamp(kind.unit, "UTC"))
    return column.cast(pa.string())

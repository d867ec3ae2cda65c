"""Parquet files as blocks of rows."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from latent_stream.errors import InputError
from latent_stream.input_limits import COLUMNS
from latent_stream.io.tables.blocks import FEWEST_ROWS, Block, Origin, TableFile, check_room
from latent_stream.io.tables.names import name_key, name_keys, tidy_name
from latent_stream.io.tables.options import Options, listed
from latent_stream.storage.faults import is_disk_full, is_transient
from latent_stream.storage.location import Location

_CELL_BYTES = 4  # of a float32, to turn the size of a block into a number of cells
_COLUMN_BYTES = 24_000  # the peak for each column of a wide table given as a store, as measured
SLAB_COLUMNS = 64
"""Arrow holds a page of up to 1 MiB for each column that it reads, so this many take 64 MiB.

Smaller blocks than `import`'s go with fewer, down to a quarter.
"""
_SMALL_GROUP_BLOCKS = 4  # a row group of so few blocks is small enough to be read at full width

_Simplify = Callable[[str, pa.Array], pa.Array]


def open_parquet(
    file: Location, options: Options, block_bytes: int, scratch: str, memory: int | None
) -> TableFile:
    """`scratch` is a local folder for temporary files."""
    origin = Origin(str(file), "row", options.decimal or ".")
    with _opened(file) as reader:
        check_room(file, reader.metadata.num_columns, _COLUMN_BYTES, memory)
        schema = reader.schema_arrow
        dropped = name_keys(options.drop)
        binary = [f.name for f in schema if _is_binary(f.type) and name_key(f.name) not in dropped]
        unreadable = [name for name in binary if not _holds_text(reader, name)]
        ids, counter = _pandas_index(schema, reader.metadata.num_rows)
    if not schema.names:
        raise InputError(f"{file} has no columns. Export it again.")
    for field in schema:
        if pa.types.is_nested(field.type) and name_key(field.name) not in dropped:
            raise InputError(
                f"{file}: column {field.name!r} holds {field.type}, not one value a row. "
                "Give each feature a column of its own, or leave this one out with --drop."
            )

    skipped = {name for name in schema.names if name_key(name) in dropped or name in unreadable}
    plain = [_is_plain(field.type) for field in schema]

    def simple(name: str, column: pa.Array) -> pa.Array:
        return pa.nulls(len(column), pa.string()) if name in skipped else _simple(column)

    def blocks() -> Iterator[Block]:
        first, names = 1, schema.names
        with _opened(file) as reader:
            for columns in _runs(reader, block_bytes, scratch, simple):
                lines = np.arange(first, first + len(columns[0]))
                first += len(lines)
                triples = zip(names, columns, plain, strict=True)
                columns = [c if is_plain else simple(name, c) for name, c, is_plain in triples]
                columns += [pa.array(counter.start + counter.step * (lines - 1))] if counter else []
                yield Block(columns, lines, origin)

    return TableFile(
        origin,
        [tidy_name(name) for name in schema.names + ids * bool(counter)],
        blocks,
        frozenset(tidy_name(field.name) for field in schema if field.type == pa.float32()),
        ids=tuple(map(tidy_name, ids)),
        unreadable=tuple(map(tidy_name, unreadable)),
        notes=(f"{file}: left out, as binary data: {listed(unreadable)}.",) * bool(unreadable),
    )


def _pandas_index(schema: pa.Schema, n_rows: int) -> tuple[list[str], range | None]:
    """The names of a data frame's index, and its numbers if pandas stored only their range.

    Integers with no name are the data frame's row numbers, which say nothing about the samples.
    """
    match (schema.pandas_metadata or {}).get("index_columns", []):
        case [{"name": str(name), "start": start, "stop": stop, "step": step}]:
            numbers = range(start, stop, step)
            is_valid = len(numbers) == n_rows and name not in schema.names
            return ([name], numbers) if is_valid else ([], None)
        case levels:
            fields = [field for field in schema if field.name in levels]
            return [
                field.name
                for field in fields
                if not (field.name.startswith("__index_level_") and pa.types.is_integer(field.type))
            ], None


def _is_binary(kind: pa.DataType) -> bool:
    return "binary" in str(kind) and not pa.types.is_nested(kind)


def _holds_text(reader: pq.ParquetFile, name: str) -> bool:
    """Whether a binary column starts with UTF-8, as the text that some programs write does."""
    try:
        for batch in itertools.islice(reader.iter_batches(FEWEST_ROWS, columns=[name]), 1):
            _simple(batch.column(0))
    except pa.ArrowInvalid:
        return False
    return True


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
    reader: pq.ParquetFile, block_bytes: int, scratch: str, simple: _Simplify
) -> Iterator[list[pa.Array]]:
    """Consecutive runs of rows, each as a list of columns."""
    names = reader.schema_arrow.names
    length = max(FEWEST_ROWS, block_bytes // (_CELL_BYTES * len(names)))
    groups = range(reader.num_row_groups)
    longest = max((reader.metadata.row_group(n).num_rows for n in groups), default=0)
    width = min(max(block_bytes >> 17, SLAB_COLUMNS // 4), SLAB_COLUMNS)
    is_wide = len(set(names)) == len(names) > width
    if is_wide and longest > _SMALL_GROUP_BLOCKS * length:
        for group in groups:
            with tempfile.TemporaryFile(dir=scratch) as stream:
                yield from _by_slabs(reader, group, (length, width), stream, simple)
    else:
        yield from (batch.columns for batch in reader.iter_batches(length))


def _by_slabs(
    reader: pq.ParquetFile, group: int, size: tuple[int, int], stream: IO[bytes], simple: _Simplify
) -> Iterator[list[pa.Array]]:
    """A wide row group, copied to `stream` a few columns at a time and read back by rows."""
    names, (length, width) = reader.schema_arrow.names, size
    pieces: dict[int, list[tuple[int, int, pa.Schema]]] = {}
    for start in range(0, len(names), width):
        slab, schema = names[start : start + width], None
        for run, batch in enumerate(reader.iter_batches(length, [group], slab)):
            if not all(map(_is_plain, batch.schema.types)):
                own = batch.schema.names
                batch = pa.record_batch(list(map(simple, own, batch.columns)), own)
            schema = schema or batch.schema
            place = stream.tell(), stream.write(batch.serialize()), schema
            pieces.setdefault(run, []).append(place)
    for places in pieces.values():
        columns = []
        for offset, count, schema in places:
            stream.seek(offset)
            columns += pa.ipc.read_record_batch(pa.py_buffer(stream.read(count)), schema).columns
        yield columns


def _is_plain(kind: pa.DataType) -> bool:
    return pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def _simple(column: pa.Array) -> pa.Array:
    """The column as numbers, booleans or text."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    kind = column.type
    if _is_plain(kind):
        return column
    if pa.types.is_timestamp(kind) and kind.tz:
        column = column.cast(pa.timestamp(kind.unit, "UTC"))
    return column.cast(pa.string())

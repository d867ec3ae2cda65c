"""One table of a result as Parquet."""

from __future__ import annotations

import math

import pyarrow as pa
import xarray as xr
from pyarrow import parquet

from latent_stream.model.export.arrow import POOL, batches
from latent_stream.model.export.tables import main_table, tables_of
from latent_stream.storage.result_files import signature

_METADATA_BYTES = 1000
"""About what the writer keeps, until the end, for each column of each row group."""


def write(result: xr.Dataset, path: str, table: str | None = None) -> None:
    chosen = main_table(result, table)
    groups = batches(chosen, least_block_bytes(result, table))
    batch = next(groups)
    # Floats seldom repeat, so a dictionary of them would only cost time.
    repeating = [field.name for field in batch.schema if not pa.types.is_floating(field.type)]
    options = {"use_dictionary": repeating, "write_statistics": repeating, "store_schema": False}
    with parquet.ParquetWriter(path, batch.schema, memory_pool=POOL, **options) as writer:
        while batch is not None:
            writer.write_batch(batch)
            del batch
            batch = next(groups, None)
        writer.add_key_value_metadata({"source": signature(result.attrs["latent_stream"]["kind"])})


def least_block_bytes(result: xr.Dataset, table: str | None) -> int:
    """The size g of a row group that takes the least memory in all.

    A table of N bytes and c columns keeps c·N/g records of metadata, beside about 4 copies of a
    group. Their sum is least at g = √(c·N·record/4).
    """
    first = list(tables_of(result, table).values())[:1]
    return sum(int(t.n_columns * math.sqrt(8 * t.n_rows * _METADATA_BYTES / 4)) for t in first)

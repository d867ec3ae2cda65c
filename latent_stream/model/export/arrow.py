"""A table as batches of Apache Arrow, whose library writes CSV and Parquet."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from latent_stream.model.export.blocks import text, time_unit
from latent_stream.model.export.tables import Table

POOL = pa.system_memory_pool()
"""Arrow's own allocator would keep about 100 MiB that NumPy cannot use again."""


def batches(table: Table, at_least: int = 0) -> Iterator[pa.RecordBatch]:
    """Blocks of rows, with null for what is missing. `at_least` is the least size of a block."""
    units = {n: time_unit(v) for n, v in table.variables.items() if v.dtype.kind in "mM"}
    for block in table.blocks(at_least):
        columns = [
            _array(column, units.get(name, ""))
            for name, values in block.items()
            for column in np.ascontiguousarray(values.T)
        ]
        yield pa.record_batch(columns, names=table.headings)


def _array(values: np.ndarray, unit: str) -> pa.Array:
    """Dates get no more digits than they need. Those of other calendars become text."""
    kind = values.dtype.kind
    if kind in "OSTU":
        return pa.array(text(values), pa.string(), memory_pool=POOL)
    if kind in "mM":
        is_known = unit in ("ms", "us", "ns") or (unit, kind) == ("D", "M")
        values = values.astype(f"{kind}8[{unit if is_known else 's'}]")
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    return pa.array(values, from_pandas=True, memory_pool=POOL)

"""One table of a result as CSV in UTF-8."""

from __future__ import annotations

import pyarrow as pa
import pyarrow.compute as pc
import xarray as xr
from pyarrow import csv

from latent_stream.model.export.arrow import POOL, batches
from latent_stream.model.export.tables import main_table

_CELLS = 2**19
"""The values that are turned into text at a time."""
_FORMULA = r"^(\s*[=+\-@]|[\t\r])"
"""The starts of a cell that spreadsheets take for a formula, even inside quotes."""
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def write(result: xr.Dataset, path: str, table: str | None = None) -> None:
    chosen = main_table(result, table)
    headings = _as_text(pa.array(chosen.headings)).to_pylist()
    with open(path, "wb") as file:
        for number, batch in enumerate(batches(chosen)):
            columns = [_as_text(c) if c.type == pa.string() else c for c in batch.columns]
            options = csv.WriteOptions(
                include_header=not number, batch_size=max(_CELLS // len(columns), 16)
            )
            csv.write_csv(pa.record_batch(columns, names=headings), file, options, POOL)


def _as_text(cells: pa.Array) -> pa.Array:
    """Put an apostrophe before each cell that a spreadsheet would compute. Empty ones are null."""
    cells = pc.if_else(pc.equal(cells, ""), None, cells)
    is_formula = pc.match_substring_regex(cells, _FORMULA)
    if not pc.any(is_formula).as_py():
        return cells
    is_formula = pc.and_not(is_formula, pc.match_substring_regex(cells, _NUMBER))
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", cells, ""), cells)

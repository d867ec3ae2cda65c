"""A result as an Excel workbook: a sheet for each table, and one that says what they hold."""

from __future__ import annotations

import datetime
import json
import math
import os
import re
import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from latent_stream.coords.labels import show
from latent_stream.errors import InputError
from latent_stream.model.export.blocks import text, time_unit
from latent_stream.model.export.tables import Table, tables_of
from latent_stream.model.stacker import Stacker
from latent_stream.model.summary import headline
from latent_stream.storage.result_files import signature

MAX_ROWS, MAX_COLUMNS, MAX_TEXT = 2**20, 2**14, 2**15 - 1
"""Excel's limits for a sheet, and for the characters of a cell."""
_EXACT_INTEGERS = 10**15
"""Excel keeps 15 digits of a number."""
_FIRST_DATE = datetime.datetime(1900, 3, 1)
"""Excel has no dates before 1900, and takes that for a leap year."""
_CELLS = 2**16
"""The values that are turned into Python objects at a time."""
_DATE_FORMATS = {"D": "yyyy-mm-dd", "h": "yyyy-mm-dd hh:mm", "m": "yyyy-mm-dd hh:mm"}


def check(stacker: Stacker) -> None:
    _check_size("samples", stacker.samples.size, 0)
    for axes in () if stacker.is_log else stacker.features.by_variable.values():
        _check_size("features", axes.size, 0)


def _check_size(name: str, n_rows: int, n_columns: int) -> None:
    if n_rows >= MAX_ROWS or n_columns > MAX_COLUMNS:
        size = f"{n_rows:,} rows" if n_rows >= MAX_ROWS else f"{n_columns:,} columns"
        raise InputError(
            f"The table '{name}' has {size}, and a sheet of a workbook holds {MAX_ROWS - 1:,} rows "
            f"of {MAX_COLUMNS:,} columns. Write .csv, .parquet or .nc, which have no such limit."
        )


def write(result: xr.Dataset, path: str, table: str | None = None) -> None:
    tables = tables_of(result, table)
    for name, own in tables.items():
        _check_size(name, own.n_rows, own.n_columns)
    # With `constant_memory` each finished row goes to a temporary file.
    options = {"constant_memory": True, "tmpdir": os.path.dirname(path), "use_zip64": True}
    try:
        with xlsxwriter.Workbook(path, options) as book:
            for name, own in tables.items():
                _write_table(book, name, own)
            _write_about(book, result, tables)
    except FileCreateError as error:
        raise error.args[0] from None  # the OSError, which may be that of a full disk
    # A spreadsheet program drops this comment on saving, so an edited workbook is not replaced.
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = signature(result.attrs["latent_stream"]["kind"]).encode()


def _add_sheet(book: Any, name: str, headings: Sequence[str], widths: Sequence[float]) -> Any:
    name = re.sub(r"[\[\]:*?/\\'\x00-\x1f]", "_", name)[:28]  # Excel's rules for a sheet's name
    if name.lower() in {sheet.name.lower() for sheet in book.worksheets()}:
        name += f"_{len(book.worksheets())}"
    sheet, bold = book.add_worksheet(name), book.add_format({"bold": True})
    sheet.freeze_panes(1, 1)
    for column, (heading, width) in enumerate(zip(headings, widths, strict=True)):
        sheet.set_column(column, column, width)
        _write_text(sheet, 0, column, heading, bold)
    return sheet


def _write_table(book: Any, name: str, table: Table) -> None:
    styles = []
    for variable in table.variables.values():
        style = None
        if variable.dtype.kind == "M":
            form = _DATE_FORMATS.get(time_unit(variable), "yyyy-mm-dd hh:mm:ss")
            style = book.add_format({"num_format": form})
        styles += [style] * table.width(variable)
    least = [20 if style else 12 for style in styles]
    widths = [min(max(len(h) + 2, n), 40) for h, n in zip(table.headings, least, strict=True)]
    sheet, row = _add_sheet(book, name, table.headings, widths), 0
    step = max(_CELLS // table.n_columns, 1)
    for block in table.blocks():
        for start in range(0, len(next(iter(block.values()))), step):
            parts = [_objects(values[start : start + step]) for values in block.values()]
            for cells in np.hstack(parts).tolist():
                _write_row(sheet, row := row + 1, cells, styles)


def _objects(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind in "OSTU":
        return text(values)
    if values.dtype.kind in "mM":
        values = values.astype(f"{values.dtype.kind}8[us]")
    return values.astype(object)


def _write_row(sheet: Any, row: int, cells: Sequence[Any], styles: Sequence[Any]) -> None:
    """Each cell is written as its own type, so text never becomes a formula, number or link."""
    for column, cell in enumerate(cells):
        kind = type(cell)
        if (kind is float and math.isfinite(cell)) or (kind is int and abs(cell) < _EXACT_INTEGERS):
            sheet.write_number(row, column, cell)
        elif kind is bool:
            sheet.write_boolean(row, column, cell)
        elif kind is datetime.datetime and cell >= _FIRST_DATE:
            sheet.write_datetime(row, column, cell, styles[column])
        elif cell is not None and cell == cell and cell != "":  # NaN is not equal to itself
            _write_text(sheet, row, column, str(cell))


def _write_text(sheet: Any, row: int, column: int, cell: str, style: Any = None) -> None:
    if len(cell) > MAX_TEXT:
        raise InputError(
            f"A label has {len(cell):,} characters, and a cell of a workbook holds {MAX_TEXT:,}. "
            "Write .csv, .parquet or .nc."
        )
    if cell.startswith("<r>") and cell.endswith("</r>"):  # XlsxWriter would take this for its XML
        sheet.write_rich_string(row, column, cell[0], cell[1], cell[2:])
    else:
        sheet.write_string(row, column, cell, style)


def _write_about(book: Any, result: xr.Dataset, tables: dict[str, Table]) -> None:
    """The summary, the scalars, the meaning and units of each variable, and the settings."""
    header = result.attrs["latent_stream"]
    sheet = _add_sheet(book, "about", ["name", "value", "units", "meaning"], [32, 24, 12, 80])
    rows: list[list[Any]] = [["summary", line] for line in headline(header)]
    rows += [[key, header[key]] for key in ("created", "version", "model_id") if key in header]
    places = {name: f"in '{key}'" for key, table in tables.items() for name in table.variables}
    for name, variable in result.variables.items():
        if not variable.ndim or name in places:
            is_number = not variable.ndim and variable.dtype.kind in "biuf"
            value = places.get(name) or (
                variable.values.item() if is_number else show(variable.values)
            )
            rows.append([str(name), value, *map(variable.attrs.get, ("units", "long_name"))])
    for section, settings in header.get("config", {}).items():
        for key, value in settings.items():
            value = value if isinstance(value, str | int | float) else json.dumps(value)[:MAX_TEXT]
            rows.append([f"{section}.{key}", value])
    for row, cells in enumerate(rows, 1):
        _write_row(sheet, row, cells, [None] * len(cells))

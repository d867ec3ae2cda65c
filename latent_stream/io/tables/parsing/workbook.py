"""One sheet of an Excel or OpenDocument workbook as blocks of rows."""

from __future__ import annotations

import itertools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import pyarrow as pa

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import Block, Origin, TableFile
from latent_stream.io.tables.options import Options
from latent_stream.io.tables.parsing import sheet_process
from latent_stream.io.tables.parsing.decimal_mark import find_decimal
from latent_stream.io.tables.parsing.head import HEAD_ROWS, Layout, read_rows
from latent_stream.io.tables.parsing.layout import find_layout
from latent_stream.io.tables.parsing.rows import filled, is_comment, only_samples
from latent_stream.storage.location import Location

_CELL_BYTES = 40  # of a float in a Python list, to turn the size of a block into a number of cells
_HEAD_CELLS = 2**14  # the header is sought in no more cells than this, or in `_FEWEST_HEAD_ROWS`
_FEWEST_HEAD_ROWS = 20
_LEAST_MEMORY = 2**25  # in which Python starts and reads a small sheet, as measured

_Numbered = list[tuple[int, list[Any]]]
"""Rows of cells, each with its number in the sheet."""


def open_workbook(
    file: Location, options: Options, block_bytes: int, scratch: str, memory: int | None
) -> TableFile:
    """`scratch` is a local folder, and `memory` the bytes that loading the sheet may take."""
    memory = psutil.virtual_memory().available if memory is None else memory
    path = _copy_rows(file, options.sheet, block_bytes // _CELL_BYTES, scratch, memory)
    with open(path, "rb") as stream:
        sheet, width = pickle.load(stream)
    origin = Origin(f"{file}, sheet {sheet!r}", "row", ".")
    count = min(HEAD_ROWS, max(_HEAD_CELLS // max(width, 1), _FEWEST_HEAD_ROWS))
    rows = itertools.chain.from_iterable(_batches(path, 1, options.last_line))
    head = list(itertools.islice(rows, count + (options.header_line or 0)))
    spans = [(n, n, filled(_text(cell, ".") for cell in row), width) for n, row in head]
    layout = find_layout(origin.file, read_rows([span for span in spans if span[2]]), options)
    names = layout.names + [""] * (width - len(layout.names))
    # Only numbers that were typed as text have a decimal mark.
    typed = [(n, [c if isinstance(c, str) else "" for c in row]) for n, row in head]
    typed = [(n, row) for n, row in typed if n >= layout.first_line]
    texts = [_block(typed, origin)] if typed else []
    origin = replace(origin, decimal=find_decimal(texts, names, ",", options))

    def blocks() -> Iterator[Block]:
        found = _blocks(path, layout, origin)
        return only_samples(found, names, to_the_end=layout.last_line is None)

    return TableFile(origin, names, blocks, missing=layout.missing, notes=layout.notes)


def _copy_rows(file: Location, sheet: str | None, batch: int, scratch: str, memory: int) -> str:
    """Run `sheet_process`, and return the path of what it wrote."""
    handle, path = tempfile.mkstemp(dir=scratch)
    arguments = [str(max(memory, _LEAST_MEMORY)), str(batch), *([] if sheet is None else [sheet])]
    with (
        os.fdopen(handle, "wb") as rows,
        tempfile.TemporaryFile(dir=scratch) as copy,
        file.fs.open(file.path, "rb") as original,
    ):
        shutil.copyfileobj(original, copy)
        copy.seek(0)
        command = [sys.executable, "-P", sheet_process.__file__, *arguments]
        done = subprocess.run(command, stdin=copy, stdout=rows, stderr=subprocess.PIPE)
    said = done.stderr.decode(errors="replace").strip()
    if done.returncode == sheet_process.REFUSED:
        raise InputError(f"{file} {said}")
    if done.returncode and ("memory" in said.lower() or done.returncode < 0):
        raise InputError(
            f"{file} does not fit in the {max(memory, 0) >> 20} MiB of memory that are left, and a "
            "sheet is loaded whole, up to its last filled cell. Clear any stray cells, save the "
            "sheet as CSV, or in a job raise compute.memory."
        )
    if done.returncode:
        raise InputError(f"{file} cannot be read as a workbook ({said.splitlines()[-1]}).")
    return path


def _batches(path: str, first: int, last: int | None) -> Iterator[_Numbered]:
    """The rows from `first` to `last`."""
    with open(path, "rb") as stream:
        pickle.load(stream)
        start = 1
        while stream.peek(1):
            rows = pickle.load(stream)
            yield [(n, row) for n, row in enumerate(rows, start) if first <= n <= (last or n)]
            start += len(rows)


def _blocks(path: str, layout: Layout, origin: Origin) -> Iterator[Block]:
    for rows in _batches(path, layout.first_line, layout.last_line):
        if rows := [(n, row) for n, row in rows if not _is_comment(row)]:
            yield _block(rows, origin)


def _is_comment(row: list[Any]) -> bool:
    """A sheet's rows all have its width, so a comment is known by its first cell."""
    return isinstance(row[0], str) and is_comment(row[:1], 1)


def _block(rows: _Numbered, origin: Origin) -> Block:
    lines, cells = zip(*rows, strict=True)
    columns = [_column(column, origin.decimal) for column in zip(*cells, strict=True)]
    return Block(columns, np.array(lines), origin)


def _column(cells: Sequence[Any], decimal: str) -> pa.Array:
    """Numbers if the cells hold nothing else, and otherwise text as a CSV file would have it."""
    try:
        return pa.array(cells, pa.float64())
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return pa.array([_text(cell, decimal) for cell in cells], pa.string())


def _text(cell: Any, decimal: str) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0").replace(".", decimal)
    return "" if cell is None else str(cell)

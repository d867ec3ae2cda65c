"""Splitting the lines of a text file into cells."""

from __future__ import annotations

import csv
import io
import itertools
import re

import numpy as np
import pyarrow as pa
import pyarrow.csv

from latent_stream.errors import InputError
from latent_stream.input_limits import CELL, COLUMNS
from latent_stream.io.tables.numbers import as_text, matches
from latent_stream.io.tables.options import listed
from latent_stream.io.tables.parsing.lines import LineReader, check_columns, encoded, within_one_row
from latent_stream.io.tables.parsing.rows import SENTENCE, is_comment
from latent_stream.terminal import get_logger

logger = get_logger(__name__)

# Arrow's reader takes 4 kB for each column, and Python's 60 bytes for each cell (both measured).
_WIDE_COLUMNS, _FEW_ROWS = 50_000, 64

Split = tuple[list[pa.Array], np.ndarray]
"""Some rows as columns of text, and the line on which each row ends."""


def split_regular(data: bytes, delimiter: str, width: int, line: int) -> Split | None:
    """Split with Arrow, which is fast. None unless each line is one row, all of one width."""
    mark = delimiter.encode()
    if mark == b" " or (b'"' in data and (data.count(b'"') % 2 or mark + b' "' in data)):
        return None
    n_lines = np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))
    if width > _WIDE_COLUMNS and n_lines < _FEW_ROWS:
        return None
    first = data[: data.find(b"\n") + 1]
    # Trailing delimiters make spare columns, which must be empty in every row.
    spare = max(0, first.count(mark) + 1 - width) if first.endswith(mark + b"\n") else 0
    if width + spare > COLUMNS.maximum:
        return None
    names = [str(n) for n in range(width + spare)]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                column_names=names, block_size=len(data) + 1, use_threads=False
            ),
            pyarrow.csv.ParseOptions(delimiter=delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != n_lines + (not data.endswith(b"\n")):
        return None
    columns = table.combine_chunks().to_batches()[0].columns
    if not all(matches(as_text(column), "").all() for column in columns[width:]):
        return None
    if (
        re.search(rb"[#%/!]", columns[0].buffers()[2] or b"")
        and matches(columns[0], rf" *{SENTENCE}.*").any()
    ):
        return None
    return columns[:width], np.arange(line, line + len(table))


def split_irregular(
    text: str, rest: LineReader, delimiter: str, width: int, line: int, ragged: str | None
) -> Split:
    """Split with Python's csv module, reading on into `rest` if the text ends inside quotes."""
    own, file = io.StringIO(text).readlines(), rest.file
    check_columns(own, delimiter, file, line)
    further = (encoded(more, file, line + len(own)).decode() for more in rest)
    last_row = f"{file}, the row that runs through line {line + len(own) - 1}"
    reader = csv.reader(
        itertools.chain(own, within_one_row(further, delimiter, last_row)),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
    )
    records, lines = [], []
    while (n := reader.line_num) < len(own):
        if re.match(rf" *{SENTENCE}", own[n]):  # blanked before its quotes can be misread
            own[n] = "\n"
        try:
            cells = next(reader)
        except csv.Error as error:
            if "field limit" in str(error):
                raise CELL.error(f"{file}, line {line + n}") from None
            raise InputError(
                f"{file}, line {line + n}: a quoted cell is not closed properly ({error}). "
                "Correct the quotes on that line."
            ) from None
        row = [] if is_comment(cells, width) else _fitted(cells, width, file, line + n, ragged)
        if row or reader.line_num >= len(own):  # the last row says where the block ends
            records.append(row or [""] * width)
            lines.append(line + reader.line_num - 1)
    return [pa.array(column, pa.string()) for column in zip(*records, strict=True)], np.array(lines)


def _fitted(cells: list[str], width: int, file: object, line: int, ragged: str | None) -> list[str]:
    """The row at the header's width. A row to be skipped comes back with no cells."""
    is_short, is_long = len(cells) < width, bool("".join(cells[width:]).strip())
    if not (is_short or is_long):
        return cells[:width]
    if not "".join(cells).strip():
        return []
    if is_short and ragged == "pad":
        return cells + [""] * (width - len(cells))
    if ragged == "skip":
        logger.warning("%s, line %d has %d cells and is skipped", file, line, len(cells))
        return []
    pad = "--ragged pad to take the rest as gaps, " if is_short else ""
    raise InputError(
        f"{file}, line {line} has {len(cells)} cells where the header has {width}: "
        f"{listed(cells)}. Correct it, or pass {pad}--ragged skip to leave such rows out. "
        "If the table was mistaken, give --delimiter, --header-line or --last-line."
    )

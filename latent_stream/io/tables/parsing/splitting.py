"""Splitting the lines of a text file into cells, and finding the delimiter that does so."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.csv

from latent_stream.errors import InputError
from latent_stream.input_limits import CELL, COLUMNS
from latent_stream.io.tables.numbers import as_text, matches
from latent_stream.io.tables.options import Options, listed
from latent_stream.io.tables.parsing.head import Row, read_rows, usual_width
from latent_stream.io.tables.parsing.lines import LineReader, check_columns, encoded, within_one_row
from latent_stream.io.tables.parsing.rows import COMMENT_MARK, SENTENCE, filled, is_comment
from latent_stream.terminal import get_logger

logger = get_logger(__name__)

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
# Arrow's reader takes 4 kB for each column, and Python's 60 bytes for each cell (both measured).
_WIDE_COLUMNS, _FEW_ROWS = 50_000, 64
_FEW_NUMBERS = re.compile(r"[-+\d.,;eE\s]{1,36}")  # too short for a year and twelve months
_ENOUGH_NUMBER_LINES = 50

Split = tuple[list[pa.Array], np.ndarray]
"""Some rows as columns of text, and the line on which each row ends."""


def split_head(file: str, head: list[str], options: Options) -> tuple[str, list[Row]]:
    """The delimiter, and the rows of `head`, which holds the first lines of the file."""
    declared = re.match(r'"?sep=(.)', head[0], re.IGNORECASE) if head else None
    if declared:
        head = ["\n", *head[1:]]
    head = _without_spare_numbers(head, options)
    # A lone quote in a comment would otherwise swallow the lines below it.
    head = [line.replace('"', "") if re.match(SENTENCE, line) else line for line in head]
    given = options.delimiter or (declared[1] if declared else None)
    split = cache(partial(_rows, file))  # the search for a delimiter often splits the same lines
    delimiter = _DELIMITER_NAMES.get(given or "", given) or _find_delimiter(
        file, head, options, split
    )
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\n\r':
        raise InputError(f"--delimiter takes one character, 'tab' or 'space', not {given!r}.")
    check_columns(head, delimiter, file, 1)
    return delimiter, split(tuple(head), delimiter)


def _without_spare_numbers(head: list[str], options: Options) -> list[str]:
    """The head, less most of a run of short lines of numbers at its end, which all say the same.

    A file for each spectrum means thousands of such heads.
    """
    others = [n for n, line in enumerate(head, 1) if not _FEW_NUMBERS.fullmatch(line)]
    start = max(*others[-1:], options.header_line or 0, options.first_line or 0)
    return head[: start + _ENOUGH_NUMBER_LINES]


def _rows(file: str, head: tuple[str, ...], delimiter: str) -> list[Row]:
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    spans, start = [], 1
    try:
        for record in reader:
            COLUMNS.check(len(record), f"{file}, line {start}")
            if cells := filled(record):
                if delimiter == " " and len(cells) > 1 and COMMENT_MARK.fullmatch(cells[0]):
                    cells[:2] = [" ".join(cells[:2])]  # the mark of a comment is no cell
                spans.append(
                    (start, reader.line_num, cells, len(record) if delimiter != " " else len(cells))
                )
            start = reader.line_num + 1
    except csv.Error:  # a reader that is not strict refuses nothing else
        raise CELL.error(f"{file}, line {start}") from None
    return read_rows(spans)


def _find_delimiter(
    file: str, head: list[str], options: Options, split: Callable[[tuple[str, ...], str], list[Row]]
) -> str:
    """Of the delimiters that split most lines, the one that gives the most numeric cells."""
    lines = [line for line in head[(options.header_line or 1) - 1 :] if line.strip()]
    lines = [line for line in lines if not COMMENT_MARK.match(line.lstrip())] or lines
    is_refused = False
    for candidates in ("\t;|,", " "):
        scores = {}
        for delimiter in (d for d in candidates if any(d in line for line in lines)):
            check_columns(head, delimiter, file, 1)
            try:
                rows = split(tuple(lines), delimiter)
            except InputError:  # a wide table is one overlong cell to the wrong delimiter
                is_refused = True
                continue
            if usual_width(rows) > 1 or all(delimiter in line for line in lines):
                scores[delimiter] = sum(len(row.numbers) for row in rows)
        if scores:
            return max(scores, key=scores.__getitem__)
    # None splits the lines. The commonest one lets the error name the line that is at fault.
    return max(",\t;|", key="".join(lines).count) if is_refused else ","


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

"""Finding the delimiter of a text file, and splitting its head with it."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable
from functools import cache, partial

from latent_stream.errors import InputError
from latent_stream.input_limits import CELL, COLUMNS
from latent_stream.io.tables.options import Options
from latent_stream.io.tables.parsing.head import Row, read_rows, usual_width
from latent_stream.io.tables.parsing.lines import check_columns
from latent_stream.io.tables.parsing.rows import COMMENT_MARK, SENTENCE, filled

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}
_FEW_NUMBERS = re.compile(r"[-+\d.,;eE\s]{1,36}")  # too short for a year and twelve months
_ENOUGH_NUMBER_LINES = 50  # the most rows that may describe the columns, and ten of data

_Splitter = Callable[[tuple[str, ...], str], list[Row]]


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
    if given:
        delimiter = _DELIMITER_NAMES.get(given, given)
    else:
        delimiter = _find_delimiter(file, head, options, split)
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


def _find_delimiter(file: str, head: list[str], options: Options, split: _Splitter) -> str:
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

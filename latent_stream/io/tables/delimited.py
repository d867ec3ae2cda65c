"""CSV and TSV files as blocks of text cells, each row with its line number."""

from __future__ import annotations

import csv
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from latent_stream.errors import InputError
from latent_stream.input_limits import CELL, COLUMNS
from latent_stream.io.tables.blocks import Block, Origin, TableFile, name_key
from latent_stream.io.tables.layout import Layout, find_layout
from latent_stream.io.tables.lines import LineReader, check_columns, within_one_row
from latent_stream.io.tables.numbers import as_text, is_number, matches
from latent_stream.io.tables.options import Options, listed
from latent_stream.storage.faults import is_transient
from latent_stream.storage.location import Location
from latent_stream.terminal import get_logger

logger = get_logger(__name__)

_COLUMNS_PER_BLOCK = 5600
"""Each column of a block has a fixed cost, so past this width blocks grow with the columns. At the
default block size, that gives each column about 1,500 characters: a hundred cells or more."""
_MOST_BLOCK_CHARACTERS = 2**27  # well inside the 2 GB that one Arrow array can hold
# Arrow's reader takes 4 kB for each column, and Python's 60 bytes for each cell (both measured).
_WIDE_COLUMNS, _FEW_ROWS = 50_000, 64
# The header is sought in this much text, which is far more than any title block takes.
_HEAD_LINES, _HEAD_CHARACTERS = 500, 2**20
_TOTAL = r"((grand |sub)?totals?|sum|summe|gesamt|mean|average|avg|mittelwert):?"

_Rows = tuple[pa.RecordBatch, np.ndarray]


def open_delimited(file: Location, options: Options, block_size: int) -> TableFile:
    """Find the header and the decimal mark. `block_size` counts characters."""
    with _opened(file, options) as stream:
        head = list(itertools.islice(stream, options.header_line or 1))
        head += itertools.islice(io.StringIO(stream.read(_HEAD_CHARACTERS)), _HEAD_LINES)
        _encoded("".join(head), file, 1)
        layout = find_layout(str(file), head[: options.last_line], options)
    # The first rows nearly always show the decimal mark, so it is sought in small blocks.
    decimal = options.decimal or _find_decimal(file, layout, options, max(block_size // 16, 1))
    origin = Origin(str(file), "line", decimal)

    def blocks() -> Iterator[Block]:
        block = None
        for batch, lines in _read(file, layout, options, block_size):
            yield (block := Block(batch.columns, lines, origin))
        if block and options.last_line is None:
            _refuse_totals(block)

    return TableFile(origin, layout.names, blocks, notes=layout.notes)


@contextmanager
def _opened(file: Location, options: Options) -> Iterator[LineReader]:
    encoding = options.encoding or "utf-8-sig"
    try:
        with file.fs.open(
            file.path, "rt", compression="infer", encoding=encoding, errors="surrogateescape"
        ) as stream:
            yield LineReader(stream, file)
    except UnicodeError:
        raise InputError(f"{file} is not {encoding} text. Correct --encoding.") from None
    except (OSError, EOFError, zlib.error) as error:
        if is_transient(error):
            raise
        raise InputError(f"{file} cannot be read as a table ({error}). Export it again.") from None


def _encoded(text: str, file: Location, first_line: int) -> bytes:
    """UTF-8 for Arrow. Bytes that did not decode come to light here, where their line is known."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        line = first_line + text.count("\n", 0, error.start)
        raise InputError(
            f"{file}, line {line}: byte 0x{ord(text[error.start]) & 0xFF:02x} is not text in "
            "this encoding (UTF-8 by default). Name the file's own, such as --encoding cp1252 "
            "for Windows or --encoding utf-16 for Excel's 'Unicode text'."
        ) from None


def _read(file: Location, layout: Layout, options: Options, size: int) -> Iterator[_Rows]:
    """The rows of data, in blocks of about `size` characters."""
    size = max(size, size * len(layout.names) // _COLUMNS_PER_BLOCK)
    size = min(size, _MOST_BLOCK_CHARACTERS)
    last = options.last_line or np.inf
    with _opened(file, options) as stream:
        line = 1 + sum(1 for _ in itertools.islice(stream, layout.first_line - 1))
        while line <= last and (text := stream.read(size)):
            if options.last_line:
                text = "".join(itertools.islice(io.StringIO(text), options.last_line - line + 1))
            rows = _split_regular(_encoded(text, file, line), layout, line)
            batch, lines = rows or _split_irregular(
                text, stream, file, layout, line, options.ragged
            )
            line = int(lines[-1]) + 1
            keep = ~_blank_or_header(batch, layout.names)
            if keep.any():
                yield (batch, lines) if keep.all() else (batch.filter(keep), lines[keep])


def _split_regular(data: bytes, layout: Layout, line: int) -> _Rows | None:
    """Split with Arrow, which is fast. None unless each line is one row, all of one width."""
    delimiter, width = layout.delimiter.encode(), len(layout.names)
    if delimiter == b" " or (b'"' in data and (data.count(b'"') % 2 or delimiter + b' "' in data)):
        return None
    if width > _WIDE_COLUMNS and data.count(b"\n") < _FEW_ROWS:
        return None
    first = data[: data.find(b"\n") + 1]
    # Trailing delimiters make spare columns, which must be empty in every row.
    spare = max(0, first.count(delimiter) + 1 - width) if first.endswith(delimiter + b"\n") else 0
    if width + spare > COLUMNS.maximum:
        return None
    names = [str(n) for n in range(width + spare)]
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                column_names=names, block_size=len(data) + 1, use_threads=False
            ),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                check_utf8=False,
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != data.count(b"\n") + (not data.endswith(b"\n")):
        return None
    batch = table.combine_chunks().to_batches()[0]
    if not all(matches(as_text(batch.column(n)), "").all() for n in range(width, width + spare)):
        return None
    return batch.select(range(width)) if spare else batch, np.arange(line, line + len(batch))


def _split_irregular(
    text: str, rest: LineReader, file: Location, layout: Layout, line: int, ragged: str | None
) -> _Rows:
    """Split with Python's csv module, reading on into `rest` if the text ends inside quotes."""
    own = io.StringIO(text).readlines()
    check_columns(own, layout.delimiter, file, line)
    further = (_encoded(more, file, line + len(own)).decode() for more in rest)
    last_row = f"{file}, the row that runs through line {line + len(own) - 1}"
    reader = csv.reader(
        itertools.chain(own, within_one_row(further, layout.delimiter, last_row)),
        delimiter=layout.delimiter,
        skipinitialspace=True,
        strict=True,
    )
    width, records, lines = len(layout.names), [], []
    while reader.line_num < len(own):
        start = line + reader.line_num
        try:
            cells = next(reader)
        except csv.Error as error:
            if "field limit" in str(error):
                raise CELL.error(f"{file}, line {start}") from None
            raise InputError(
                f"{file}, line {start}: a quoted cell is not closed properly ({error}). "
                "Correct the quotes on that line."
            ) from None
        row = _fitted(cells, width, file, start, ragged)
        if row or reader.line_num >= len(own):  # the last row says where the block ends
            records.append(row or [""] * width)
            lines.append(line + reader.line_num - 1)
    columns = [pa.array(column, pa.string()) for column in zip(*records, strict=True)]
    return pa.record_batch(columns, names=[str(n) for n in range(width)]), np.array(lines)


def _fitted(
    cells: list[str], width: int, file: Location, line: int, ragged: str | None
) -> list[str]:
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


def _blank_or_header(batch: pa.RecordBatch, names: list[str]) -> np.ndarray:
    """Rows with nothing in them, and the header again where exports were joined end to end."""
    found = np.zeros(len(batch), bool)
    for expected in ([""] * len(names), names):
        rows = np.arange(len(batch))
        for position, name in enumerate(expected):
            cells = batch.column(position)
            cells = as_text(cells.take(rows) if position else cells)
            same = pc.equal(pc.utf8_lower(cells), name.lower())
            rows = rows[same.to_numpy(zero_copy_only=False)]
            if not len(rows):
                break
        found[rows] = True
    return found


def _refuse_totals(block: Block) -> None:
    """Refuse a last row that is the only one with a word such as "Total" in some column."""
    for column in range(len(block.columns)):
        cell = block.cell(-1, column)
        if re.fullmatch(_TOTAL, cell, re.IGNORECASE) and (
            matches(as_text(block.columns[column]), _TOTAL).sum() == 1
        ):
            line = block.lines[-1]
            raise InputError(
                f"{block.origin.at(line)} looks like a row of totals ({cell!r}). Pass "
                f"--last-line {line - 1} to leave it out, or --last-line {line} if it is a sample."
            )


def _find_decimal(file: Location, layout: Layout, options: Options, block_size: int) -> str:
    """The decimal mark, from the first block with a number that can be read in only one way."""
    not_numbers = {name_key(name) for name in options.index + options.label + options.drop}
    wanted = [n for n, name in enumerate(layout.names) if name_key(name) not in not_numbers]
    doubt = None
    for batch, lines in _read(file, layout, options, block_size) if wanted else ():
        cells = pa.concat_arrays([batch.column(n) for n in wanted])
        marks = cells.buffers()[2].to_pybytes()
        if b"." not in marks and b"," not in marks:
            continue
        point, comma = is_number(cells, "."), is_number(cells, ",")
        if (point != comma).any():
            return "." if point.sum() >= comma.sum() else ","
        doubtful = point & matches(cells, ".*,.*" if layout.delimiter != ";" else ".*[.,].*")
        if layout.delimiter not in ",;":  # 950 beside 1.234 in one column hints at thousands
            whole = (point & ~matches(cells, r".*\..*")).reshape(len(wanted), -1)
            doubtful |= point & (~whole & whole.any(axis=1, keepdims=True)).ravel()
        if doubt is None and doubtful.any():
            cell = int(doubtful.argmax())
            doubt = f"{file}, line {lines[cell % len(lines)]}: {cells[cell].as_py()!r}"
    if doubt:
        raise InputError(
            f"{doubt} may have a decimal mark or a thousands separator, and no other number "
            "settles it. Name the decimal mark with --decimal . or --decimal ,"
        )
    return "," if layout.delimiter == ";" else "."

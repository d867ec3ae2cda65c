"""CSV and TSV files as blocks of text cells, each row with its line number."""

from __future__ import annotations

import io
import itertools
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import Block, Origin, TableFile, check_room
from latent_stream.io.tables.options import Options
from latent_stream.io.tables.parsing.decimal_mark import find_decimal
from latent_stream.io.tables.parsing.delimiter import split_head
from latent_stream.io.tables.parsing.head import HEAD_ROWS, Layout
from latent_stream.io.tables.parsing.layout import find_layout
from latent_stream.io.tables.parsing.lines import LineReader, encoded
from latent_stream.io.tables.parsing.rows import only_samples
from latent_stream.io.tables.parsing.splitting import split_irregular, split_regular
from latent_stream.storage.faults import is_transient
from latent_stream.storage.location import Location

_COLUMNS_PER_BLOCK = 5600
"""Each column of a block has a fixed cost, so past this width blocks grow with the columns. At the
default block size, that gives each column about 1,500 characters: a hundred cells or more."""
_COLUMN_BYTES = 12_000  # the peak for each column of a wide table given as a store, as measured
_MOST_BLOCK_CHARACTERS = 2**27  # well inside the 2 GB that one Arrow array can hold
_HEAD_CHARACTERS, _MORE_HEAD_LINES = 2**17, 6
"""The header is sought in this much text, and in a few lines more, since lines can be long."""


def open_delimited(
    file: Location, options: Options, block_size: int, memory: int | None
) -> TableFile:
    """Find the header and the decimal mark. `block_size` counts characters."""
    if options.footer_lines:
        with _opened(file, options) as stream:
            last = max((n for n, line in enumerate(stream, 1) if line.strip()), default=0)
        options = replace(options, last_line=max(last - options.footer_lines, 1))
    with _opened(file, options) as stream:
        head = _read_head(stream, options)
        check_room(file, max(map(_rough_width, head[-2:]), default=0), _COLUMN_BYTES, memory)
        encoded("".join(head), file, 1)
        delimiter, rows = split_head(str(file), head[: options.last_line], options)
    layout = find_layout(str(file), rows, options)

    def samples(origin: Origin, size: int, *, to_the_end: bool) -> Iterator[Block]:
        blocks = _read(file, origin, delimiter, layout, options, size)
        return only_samples(blocks, layout.names, to_the_end=to_the_end)

    # The first rows nearly always show the decimal mark, so it is sought in small blocks.
    origin = Origin(str(file), "line", ".")
    small = samples(origin, max(block_size // 16, 1), to_the_end=False)
    origin = replace(origin, decimal=find_decimal(small, layout.names, delimiter, options))
    return TableFile(
        origin,
        layout.names,
        lambda: samples(origin, block_size, to_the_end=layout.last_line is None),
        missing=layout.missing,
        notes=layout.notes,
    )


def _read_head(stream: LineReader, options: Options) -> list[str]:
    head = list(itertools.islice(stream, options.header_line or 1))
    head += itertools.islice(io.StringIO(stream.read(_HEAD_CHARACTERS)), HEAD_ROWS)
    if sum(map(len, head)) >= _HEAD_CHARACTERS and len(head) < HEAD_ROWS:
        head += itertools.islice(stream, _MORE_HEAD_LINES if len(head[-1]) < 2**20 else 1)
    return head


def _rough_width(line: str) -> int:
    """About how many cells a line has, before its delimiter is known."""
    return max(map(line.count, ",;\t|")) or len(line.split(None, 10**6))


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


def _read(
    file: Location, origin: Origin, delimiter: str, layout: Layout, options: Options, size: int
) -> Iterator[Block]:
    """The rows below the header, in blocks of about `size` characters."""
    width, last = len(layout.names), layout.last_line
    size = min(max(size, size * width // _COLUMNS_PER_BLOCK), _MOST_BLOCK_CHARACTERS)
    with _opened(file, options) as stream:
        line = 1 + sum(1 for _ in itertools.islice(stream, layout.first_line - 1))
        while line <= (last or np.inf) and (text := stream.read(size)):
            if last:
                text = "".join(itertools.islice(io.StringIO(text), last - line + 1))
            rows = split_regular(encoded(text, file, line), delimiter, width, line)
            columns, lines = rows or split_irregular(
                text, stream, delimiter, width, line, layout.ragged
            )
            line = int(lines[-1]) + 1
            yield Block(columns, lines, origin)

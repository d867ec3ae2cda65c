"""Long tables, which have a row for each reading: its sample, what was measured, and the value."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import Block, TableFile
from latent_stream.io.tables.columns.header import Header, aligned_blocks, read_header
from latent_stream.io.tables.columns.index import find_index
from latent_stream.io.tables.names import name_key
from latent_stream.io.tables.numbers import Kind, as_text, read_numbers, with_decimal_point
from latent_stream.io.tables.options import Options, listed
from latent_stream.io.tables.shapes import pivot
from latent_stream.io.tables.times import Cells, TimeParser, looks_like_date

QUALITY = re.compile(r"(data[ _]?|opc[ _]?)?(quality|qual|status|flag)([ _]?code)?")


def widened(files: list[TableFile], options: Options, block_bytes: int, scratch: str) -> TableFile:
    """One table with a row for each sample and a column for each name. Times are put in order.

    Columns that `--index`, `--y` or `--label` name are kept, and must agree within a sample.
    """
    first, peeked = files[0].peek()
    if first is None:
        raise peeked.no_rows()
    header = read_header(peeked)
    name, value = header.find(options.long, "--long")
    described = header.among(options.y + options.label)
    unused = [n for n in range(len(header.names)) if n not in (name, value, *described)]
    unused = [n for n in unused if n not in header.among(options.drop)]
    index = header.find(options.index, "--index") or find_index(header, first, unused, repeats=True)
    if not index or name == value or {name, value} & {*index, *described}:
        raise InputError(
            f"{peeked.origin.file}: --long needs three different columns, for the name, the value "
            f"and the sample. Name the sample's with --index, from {listed(header.names)}."
        )
    kept, unused = list(dict.fromkeys(index + described)), [n for n in unused if n not in index]
    quality = [n for n in unused if QUALITY.fullmatch(name_key(header.names[n]))]
    samples, tags = pivot.Numbering(), pivot.Numbering()

    def cells() -> Iterator[pivot.Cells]:
        for block in aligned_blocks([peeked, *files[1:]], options):
            decimal = block.origin.decimal
            rows = samples.of(_filled_text(block, index, header))
            for position, n in enumerate(kept):
                text = with_decimal_point(block.columns[n], decimal if n in described else ".")
                yield rows, np.full(len(rows), position), text
            values = with_decimal_point(block.columns[value], decimal)
            for flags in (as_text(block.columns[n]) for n in quality):
                is_bad = read_numbers(flags, decimal)[1] == Kind.STATUS
                values = pc.if_else(is_bad, flags, values)
            names = with_decimal_point(_filled_text(block, [name], header), decimal)
            yield rows, len(kept) + tags.of(names), values

    gathered, names = pivot.Pivot(cells(), scratch), [header.names[n] for n in kept]
    labels, file = list(samples), peeked.origin.file
    table = gathered.table(
        file, labels, _order(file, labels, options), names + list(tags), block_bytes
    )
    notes = (f"Left out of the long table: {listed([header.names[n] for n in unused])}.",)
    return replace(table, ids=tuple(names[: len(index)]), notes=peeked.notes + notes * bool(unused))


def _filled_text(block: Block, columns: list[int], header: Header) -> pa.Array:
    """The text of some columns, joined by spaces. A row in which they are all empty is refused."""
    text = block.text(columns)
    block.refuse_empty(text, f"has nothing in {header.names[columns[0]]!r}. Fill it in.")
    return text


def _order(file: str, labels: list[str], options: Options) -> np.ndarray:
    """The samples in the order of their times, or else as they first appear."""
    text = pa.array(labels, pa.string())
    if options.date_format == "none" or not (options.date_format or looks_like_date(text).all()):
        return np.arange(len(labels))
    cells = Cells(text, ".", lambda row: f"{file}: {labels[row]!r}")
    parser = TimeParser([cells], replace(options, timezone="UTC"))
    return np.argsort(parser.read(cells), kind="stable")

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
from latent_stream.io.tables.columns.roles import first_roles
from latent_stream.io.tables.names import AXIS_NAME, is_id_name, name_key
from latent_stream.io.tables.numbers import Kind, as_text, matches, read_numbers, with_decimal_point
from latent_stream.io.tables.options import Options, listed
from latent_stream.io.tables.shapes import pivot
from latent_stream.io.tables.times import TIME_OF_DAY, Cells, TimeParser, looks_like_date

_NAME = re.compile(
    r"(tag|variable|param(eter)?|sensor|signal|analyte|point|channel|metric|item)[ _]?(name|id)?"
    r"|name"
)
_VALUE = re.compile(r"_?(v?value|val|result|reading|(mess)?wert)")
_QUALITY = re.compile(r"(data[ _]?|opc[ _]?)?(quality|qual|status|flag)([ _]?code)?")
_REPLICATE = re.compile(r"(rep|replicate|repeat|duplicate)[ _.]?(no\.?|#)?|(sample|specimen).*")
_SAMPLE_ROWS = 20_000  # in which names must repeat: several times the tags of a large export
_MOST_COLUMNS = 20  # a long table has few columns, and wider ones are not searched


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
    quality = [n for n in unused if _QUALITY.fullmatch(name_key(header.names[n]))]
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


def refuse_long_table(file: TableFile, first: Block, options: Options) -> None:
    """Refuse a column of values beside a column that names what each of them measures.

    The headers may say so. Or else there is one column of measurements, and each sample has several
    rows with different names. An option that gives the names a role settles it.
    """
    if not 3 <= len(file.names) <= _MOST_COLUMNS:
        return
    header, first = read_header(file), first.filter(np.arange(len(first.lines)) < _SAMPLE_ROWS)
    roles, keys = first_roles(header, first), list(map(name_key, header.names))
    free = [n for n in range(len(keys)) if n not in header.among(options.named_columns)]
    numeric = [n for n in roles.features if not _QUALITY.fullmatch(keys[n])]
    axes = [n for n in numeric if AXIS_NAME.fullmatch(keys[n])]
    measured = [n for n in numeric if n in free and n not in axes and not _NAME.fullmatch(keys[n])]
    values = [n for n in free if _VALUE.fullmatch(keys[n])]
    named = [n for n in free if _NAME.fullmatch(keys[n])]
    others = [n for n in free if not (is_id_name(keys[n]) or _REPLICATE.fullmatch(keys[n]))]
    for name in named + [n for n in others if n in axes or n in roles.labels]:
        names = as_text(first.columns[name])
        if len(names.unique()) == len(names) or _holds_times(names):
            continue
        rest = [n for n in range(len(keys)) if n != name]
        index = header.among(options.index) or find_index(header, first, rest, repeats=True)
        is_declared = name in named and bool(values or (measured and keys[name].startswith("tag")))
        is_crossed = len(measured) == 1 and _crossed(first, index, names)
        if index and (is_declared or is_crossed):
            pair = [header.names[n] for n in (name, (values or measured)[0])]
            raise InputError(
                f"{file.origin.file} looks like a long table, in which {pair[0]!r} says what "
                f"{pair[1]!r} measures. For a column for each name, pass --long {pair[0]!r} "
                f"{pair[1]!r}. If each row is a sample, pass --label {pair[0]!r}."
            )


def _holds_times(cells: pa.Array) -> bool:
    return bool(looks_like_date(cells).any() or matches(cells, TIME_OF_DAY).any())


def _crossed(block: Block, index: list[int], names: pa.Array) -> bool:
    """Whether samples have several rows, on average two or more, and never one name twice."""
    if not index or matches(names, "").any():
        return False
    samples = block.text(index)
    pairs = pc.binary_join_element_wise(samples, names, "\n")
    return 2 * len(samples.unique()) <= len(names) == len(pairs.unique())

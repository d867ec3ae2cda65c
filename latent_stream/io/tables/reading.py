"""Files of any table format and shape, as tables that have a row for each sample.

The reader has four stages, and a folder for each: `parsing` gives a file's blocks of rows, `shapes`
turns them into a row for each sample, `columns` gives each column its role, and `output` writes the
arrays. This file runs the first two, and `output.storing` the others.
"""

from __future__ import annotations

from dataclasses import replace

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import TableFile
from latent_stream.io.tables.columns.header import renamed
from latent_stream.io.tables.formats import table_format
from latent_stream.io.tables.names import name_key, name_keys
from latent_stream.io.tables.options import Options
from latent_stream.io.tables.parsing.delimited import open_delimited
from latent_stream.io.tables.parsing.parquet import open_parquet
from latent_stream.io.tables.parsing.workbook import open_workbook
from latent_stream.io.tables.shapes.long import widened
from latent_stream.io.tables.shapes.monthly import find_calendar
from latent_stream.io.tables.shapes.suspected import refuse_columns_as_samples, refuse_long_table
from latent_stream.io.tables.shapes.transposed import transposed
from latent_stream.storage.location import Location


def open_tables(
    files: list[Location], options: Options, block_bytes: int, scratch: str, memory: int | None
) -> tuple[list[TableFile], Options]:
    """The tables, and the options that are left for their columns.

    `scratch` is a local folder that must outlast the tables. `memory` is what is left of a job's
    budget, in bytes, if there is one.
    """
    tables = [_open(file, options, block_bytes, scratch, memory) for file in files]
    # Options that the files themselves imply.
    drop = options.drop + tuple(name for table in tables for name in table.unreadable)
    missing = options.missing + tuple(code for table in tables for code in table.missing)
    options = replace(options, drop=drop, missing=missing)
    if options.transpose:
        table = transposed(tables, [file.name for file in files], options, block_bytes, scratch)
        table = renamed(table, options.rename)
        return [table], replace(options, drop=_still_there(drop, tables, table))
    tables = [renamed(table, options.rename) for table in tables]
    if options.long:
        table = widened(tables, options, block_bytes, scratch)
        return [table], replace(options, drop=_still_there(drop, tables, table))
    first, tables[0] = tables[0].peek()
    if first is None:
        return tables, options
    if reshape := find_calendar(tables[0], first, options):
        dated = list(map(reshape, tables))
        return dated, replace(options, index=(), drop=_still_there(drop, tables, dated[0]))
    refuse_columns_as_samples(tables, first, options)
    refuse_long_table(tables[0], first, options)
    return tables, options


def _open(
    file: Location, options: Options, block_bytes: int, scratch: str, memory: int | None
) -> TableFile:
    kind = table_format(file)
    if kind == "workbook":
        return open_workbook(file, options, block_bytes, scratch, memory)
    if options.sheet is not None:
        raise InputError(f"{file} is not a workbook, so it has no sheets. Leave out --sheet.")
    if kind == "parquet":
        return open_parquet(file, options, block_bytes, scratch, memory)
    return open_delimited(file, options, block_bytes, memory)


def _still_there(
    names: tuple[str, ...], before: list[TableFile], after: TableFile
) -> tuple[str, ...]:
    """The names of an option, less those of columns that a change of shape has used up."""
    gone = {name_key(n) for table in before for n in table.names} - name_keys(after.names)
    return tuple(name for name in names if name_key(name) not in gone)

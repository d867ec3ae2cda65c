"""Tables that have a column for each sample, such as spectra beside a column of wavelengths."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import Block, TableFile, name_key
from latent_stream.io.tables.header import AXIS_NAME, UNIT, unnamed, with_positions
from latent_stream.io.tables.numbers import as_text, read_numbers, with_decimal_point
from latent_stream.io.tables.options import Options, listed
from latent_stream.io.tables.pivot import Cells, Numbering, Pivot
from latent_stream.io.tables.roles import ID_NAME, TIME_NAME

_FEWEST_POSITIONS = 10  # a shorter column may rise or fall by chance
_LOWEST_WAVELENGTH = 100  # in nm or cm⁻¹. Row numbers start lower than this
_INDEX = "sample"


def transposed(
    files: list[TableFile], paths: list[str], options: Options, block_bytes: int, scratch: str
) -> TableFile:
    """One table with a row for each column of the files. Their first column names the features.

    A sample is labelled by its column's name. Where files repeat a name, or a file has only one
    sample, the file's name is used.
    """
    dropped = set(map(name_key, options.drop))
    columns, labels = Numbering({_INDEX: 0}), list[str]()
    uses = Counter(key for file in files for key in set(map(name_key, file.names)))

    def cells() -> Iterator[Cells]:
        expected = None
        for file, path in zip(files, paths, strict=True):
            first, file = file.peek()
            if first is None:
                raise InputError(f"{file.origin.file} has a header but no rows. Export it again.")
            axis = _first_filled(first)
            own = [
                n
                for n in _sample_columns(file, first, axis)
                if name_key(file.names[n]) not in dropped
            ]
            numbers, stem = len(labels) + np.arange(len(own)), _stem(path)
            for name in (file.names[n] for n in own):
                is_shared = uses[name_key(name)] > 1
                labels.append(stem if len(own) == 1 else f"{stem} {name}" if is_shared else name)
            yield numbers, 0 * numbers, pa.array(labels[numbers[0] :], pa.string())
            found = set()
            for block in file.blocks():
                _check_repeated_axes(file, block, axis)
                positions = columns.of(_feature_names(block, axis, file.names[axis]))
                found |= set(positions.tolist())
                text = [block.columns[n] for n in own]
                if not all(pa.types.is_string(column.type) for column in text):
                    text = [with_decimal_point(column, block.origin.decimal) for column in text]
                    block = replace(block, origin=replace(block.origin, decimal="."))
                values = with_decimal_point(pa.concat_arrays(text), block.origin.decimal)
                yield np.repeat(numbers, len(positions)), np.tile(positions, len(own)), values
            if odd := sorted(found ^ (expected := expected or found)):
                names = list(columns)
                raise InputError(
                    f"{file.origin.file} and {files[0].origin.file} differ in their first column, "
                    f"at {listed([names[n] for n in odd])}. Bring them onto one axis."
                )

    pivot = Pivot(cells(), scratch)
    name = files[0].origin.file + (" and the other files" if len(files) > 1 else "")
    table = pivot.table(name, labels, np.arange(len(labels)), list(columns), block_bytes)
    return replace(table, ids=(_INDEX,), notes=files[0].notes)


def _stem(path: str) -> str:
    return PurePath(re.sub(r"\.(gz|bz2|xz|zst|zip)$", "", path, flags=re.IGNORECASE)).stem


def _is_filled(cells: pa.Array) -> bool:
    return bool(pc.any(pc.not_equal(as_text(cells), "")).as_py())


def _first_filled(block: Block) -> int:
    """The first column that holds anything, since a table may stand away from a sheet's edge."""
    return next((n for n, cells in enumerate(block.columns) if _is_filled(cells)), 0)


def _repeated_axes(file: TableFile, axis: int) -> list[int]:
    """Some instruments write the wavelengths again before each spectrum."""
    name = file.names[axis]
    return [n for n, own in enumerate(file.names) if name and n > axis and own == name]


def _sample_columns(file: TableFile, first: Block, axis: int) -> list[int]:
    others = sorted(set(range(axis + 1, len(file.names))) - set(_repeated_axes(file, axis)))
    found = [n for n in others if file.names[n] or _is_filled(first.columns[n])]
    if not found:
        raise InputError(f"{file.origin.file} has only one column. Check --delimiter.")
    return found


def _check_repeated_axes(file: TableFile, block: Block, axis: int) -> None:
    for n in _repeated_axes(file, axis):
        if not block.columns[n].equals(block.columns[axis]):
            raise InputError(
                f"{file.origin.file}: column {n + 1} repeats {file.names[axis]!r} with other "
                "values. Bring the spectra onto one axis."
            )


def _feature_names(block: Block, axis: int, name: str) -> pa.Array:
    """The cells of the first column. Numbers get one spelling, and the column's unit."""
    text = as_text(block.columns[axis])
    if (row := pc.index(text, "").as_py()) >= 0:
        place = block.origin.at(block.lines[row])
        raise InputError(f"{place} has no name or position in its first column. Fill it in.")
    values = read_numbers(block.columns[axis], block.origin.decimal)[0]
    unit = re.search(rf"(?<![a-z])({UNIT})[)\]]?$", name, re.IGNORECASE)
    numbers = pa.array(values).cast(pa.string())
    numbers = pc.binary_join_element_wise(numbers, unit[1], " ") if unit else numbers
    return pc.if_else(np.isnan(values), text, numbers)


def refuse_columns_as_samples(files: list[TableFile], first: Block, options: Options) -> None:
    """Refuse a first column that is an axis of wavelengths, unless an option gives it a role."""
    axis = _first_filled(first)
    name = files[0].names[axis]
    key = name_key(name or unnamed(axis))
    if key in map(name_key, options.named_columns) or len(first.columns) < 2:
        return
    cells = as_text(first.columns[axis][:1000])
    read = with_positions(cells.to_pylist(), first.origin.decimal)
    positions = read.positions[~np.isnan(read.positions)]
    steps = np.diff(positions)
    if len(positions) < max(3, 0.8 * len(cells)) or not ((steps > 0).all() or (steps < 0).all()):
        return
    is_long = len(positions) >= _FEWEST_POSITIONS
    is_even = np.ptp(steps) < 0.5 * abs(steps).min() and not (steps == 1).all()
    is_bare = name_key(name) in ("", "x", "column_1") and positions.min() >= _LOWEST_WAVELENGTH
    is_shared = (
        len(files) > 1
        and len(first.columns) <= 3
        and not (TIME_NAME.fullmatch(key) or ID_NAME.fullmatch(key) or positions[0] in (0, 1))
        and any(cells.equals(as_text(b.columns[axis][:1000])) for b in _first(files[1], axis))
    )
    if AXIS_NAME.fullmatch(key) or (
        is_long and (any(read.units) or (is_bare and is_even) or is_shared)
    ):
        raise InputError(
            f"{first.origin.file}: the column {name or key!r} runs from {positions[0]:g} to "
            f"{positions[-1]:g}, like the axis of a spectrum. If each other column is a sample, "
            f"pass --transpose. If each row is one, pass --index {name or key!r}."
        )


def _first(file: TableFile, column: int) -> list[Block]:
    """The first block of a file, if it has one with that column."""
    block = next(file.blocks(), None)
    return [block] if block and column < len(block.columns) else []

"""Tables that have a column for each sample, such as spectra beside a column of wavelengths."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import Block, TableFile, name_of_all
from latent_stream.io.tables.columns.header import with_positions
from latent_stream.io.tables.names import AXIS_NAME, UNIT, is_id_name, name_key, name_keys, unnamed
from latent_stream.io.tables.numbers import (
    Kind,
    as_text,
    matches,
    read_numbers,
    runs_one_way,
    with_decimal_point,
)
from latent_stream.io.tables.options import Options, listed
from latent_stream.io.tables.shapes.pivot import Cells, Numbering, Pivot

_FEWEST_POSITIONS = 10  # a shorter column may rise or fall by chance
_LOWEST_WAVELENGTH = 100  # in nm or cm⁻¹. Row numbers start lower than this
_OTHER_AXIS = re.compile(r"(ppm|(photon |binding )?energy|freq(uency)?|mass|angle)\b.*")
"""Names that are those of an axis only where the values are evenly spaced."""
_INDEX = "sample"


def transposed(
    files: list[TableFile], paths: list[str], options: Options, block_bytes: int, scratch: str
) -> TableFile:
    """One table with a row for each column of the files. Their first column names the features.

    A sample is labelled by its column's name. Where files repeat a name, or a file has only one
    sample, the file's name is used.
    """
    columns, labels, left_out = Numbering({_INDEX: 0}), list[str](), list[str]()
    uses = Counter(key for file in files for key in name_keys(file.names))

    def cells() -> Iterator[Cells]:
        expected: set[int] = set()
        for unread, path in zip(files, paths, strict=True):
            first, file = unread.peek()
            if first is None:
                raise file.no_rows()
            axis = _axis(file, first)
            own, remarks = _sample_columns(file, first, axis, options)
            left_out.extend(file.names[n] for n in remarks if file.names[n])
            numbers, stem = len(labels) + np.arange(len(own)), _stem(path)
            is_paired = bool(_repeated_axes(file, axis))  # such columns all have one name
            for name in (file.names[n] for n in own):
                is_shared = uses[name_key(name)] > 1
                name = f"{name} {len(labels) + 1}" if is_paired else name
                labels.append(stem if len(own) == 1 else f"{stem} {name}" if is_shared else name)
            yield numbers, 0 * numbers, pa.array(labels[numbers[0] :], pa.string())
            found: set[int] = set()
            for block in file.blocks():
                positions = columns.of(_feature_names(file, block, axis))
                found.update(positions.tolist())
                yield (
                    np.repeat(numbers, len(positions)),
                    np.tile(positions, len(own)),
                    _text(block, own),
                )
            expected = expected or found
            if odd := sorted(found ^ expected):
                names = list(columns)
                raise InputError(
                    f"{file.origin.file} and {files[0].origin.file} differ in their first column, "
                    f"at {listed([names[n] for n in odd])}. Bring them onto one axis."
                )

    pivot = Pivot(cells(), scratch)
    name = name_of_all([file.origin.file for file in files])
    table = pivot.table(name, labels, np.arange(len(labels)), list(columns), block_bytes)
    notes = [f"Left out, as they hold no numbers: {listed(left_out)}."] if left_out else []
    return replace(table, ids=(_INDEX,), notes=(*files[0].notes, *notes))


def _text(block: Block, columns: list[int]) -> pa.Array:
    """The cells of some columns, one column after the other, with decimal points."""
    cells = [block.columns[n] for n in columns]
    if len({column.type for column in cells}) == 1:
        cells = [pa.concat_arrays(cells)]
    return pa.concat_arrays([with_decimal_point(part, block.origin.decimal) for part in cells])


def _stem(path: str) -> str:
    return PurePath(re.sub(r"\.(gz|bz2|xz|zst|zip)$", "", path, flags=re.IGNORECASE)).stem


def _axis(file: TableFile, first: Block) -> int:
    """The column that is named like an axis, or else the first that holds anything."""
    named = [n for n, name in enumerate(file.names) if AXIS_NAME.fullmatch(name_key(name))]
    if named and (len({file.names[n] for n in named}) == 1 or named[0] == 0):
        return named[0]
    used = (n for n, cells in enumerate(first.columns) if not matches(as_text(cells), "").all())
    return next(used, 0)


def _repeated_axes(file: TableFile, axis: int) -> list[int]:
    """Some instruments write the wavelengths again before each spectrum."""
    name = file.names[axis]
    return [n for n, own in enumerate(file.names) if name and n > axis and own == name]


def _sample_columns(
    file: TableFile, first: Block, axis: int, options: Options
) -> tuple[list[int], list[int]]:
    """The columns of samples, and those with no numbers that hold remarks or have no name."""
    dropped, axes = name_keys(options.drop), {axis, *_repeated_axes(file, axis)}
    own = [n for n, name in enumerate(file.names) if name_key(name) not in dropped]
    samples, others = list[int](), list[int]()
    if own := [n for n in own if n not in axes]:
        kinds = read_numbers(_text(first, own), ".")[1].reshape(len(own), -1)
        has_numbers, has_text = ((kinds == kind).any(axis=1) for kind in (Kind.NUMBER, Kind.TEXT))
        for n, numbers, text in zip(own, has_numbers, has_text, strict=True):
            (samples if numbers or (file.names[n] and not text) else others).append(n)
    if not samples:
        raise InputError(f"{file.origin.file} has no column of numbers. Check --delimiter.")
    return samples, others


def _feature_names(file: TableFile, block: Block, axis: int) -> pa.Array:
    """The cells of the axis. Numbers get one spelling, and the column's unit."""
    name = file.names[axis]
    for n in _repeated_axes(file, axis):
        if not block.columns[n].equals(block.columns[axis]):
            raise InputError(
                f"{file.origin.file}: column {n + 1} repeats {name!r} with other values. "
                "Bring the spectra onto one axis."
            )
    text = as_text(block.columns[axis])
    block.refuse_empty(
        text,
        "has no name or position in its first column. Fill it in, or leave the row out with "
        "--first-line or --last-line.",
    )
    values = read_numbers(block.columns[axis], block.origin.decimal)[0]
    unit = re.search(rf"(?<![a-z])({UNIT})[)\]]?$", name, re.IGNORECASE)
    numbers = pa.array(values).cast(pa.string())
    numbers = pc.binary_join_element_wise(numbers, unit[1], " ") if unit else numbers
    return pc.if_else(np.isnan(values), text, numbers)


def refuse_columns_as_samples(files: list[TableFile], first: Block, options: Options) -> None:
    """Refuse a first column that is the axis of a spectrum, unless an option gives it a role.

    Its numbers run one way. Its name or its units say what it is, or else its even steps at the
    size of wavelengths do, or that the next file has the same.
    """
    axis = _axis(files[0], first)
    name = files[0].names[axis]
    key = name_key(name or unnamed(axis))
    if key in name_keys(options.named_columns) or len(first.columns) < 2:
        return
    cells = as_text(first.columns[axis][:1000])
    read = with_positions(cells.to_pylist(), first.origin.decimal)
    positions = read.positions[~np.isnan(read.positions)]
    steps = np.diff(positions)
    if len(positions) < max(3, 0.8 * len(cells)) or not runs_one_way(positions):
        return
    is_long = len(positions) >= _FEWEST_POSITIONS and not is_id_name(name_key(name))
    is_even = np.ptp(steps) < 0.5 * abs(steps).min() and not (steps == 1).all()
    is_spectral = _OTHER_AXIS.fullmatch(key) or (
        positions.min() >= _LOWEST_WAVELENGTH and (_is_bare(name) or _are_numbered(files[0], axis))
    )
    is_shared = (
        len(first.columns) <= 3
        and positions[0] not in (0, 1)
        and _has_axis(files[1:2], axis, cells)
    )
    if AXIS_NAME.fullmatch(key) or (
        is_long and (any(read.units) or (is_even and is_spectral) or is_shared)
    ):
        raise InputError(
            f"{first.origin.file}: the column {name or key!r} runs from {positions[0]:g} to "
            f"{positions[-1]:g}, like the axis of a spectrum. If each other column is a sample, "
            f"pass --transpose. If each row is one, pass --index {name or key!r}."
        )


def _is_bare(name: str) -> bool:
    return name_key(name) in ("", "x", "column_1")


def _are_numbered(file: TableFile, axis: int) -> bool:
    """Whether the other columns are named as samples are: one word, each with a number."""
    stems = [re.fullmatch(r"(\D+)\d.*", name) for name in file.names[axis + 1 :]]
    return len(stems) > 1 and all(stems) and len({stem[1] for stem in stems if stem}) == 1


def _has_axis(files: list[TableFile], column: int, cells: pa.Array) -> bool:
    """Whether one of the files starts with the same cells in that column."""
    firsts = (block for file in files for block in itertools.islice(file.blocks(), 1))
    columns = (own for block in firsts for own in block.columns[column : column + 1])
    return any(cells.equals(as_text(own[: len(cells)])) for own in columns)

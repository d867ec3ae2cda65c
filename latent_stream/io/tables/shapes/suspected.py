"""Refusing a table that seems to need --transpose or --long. Neither shape is ever assumed."""

from __future__ import annotations

import itertools
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import Block, TableFile
from latent_stream.io.tables.columns.header import read_header, with_positions
from latent_stream.io.tables.columns.index import find_index
from latent_stream.io.tables.columns.roles import first_roles
from latent_stream.io.tables.names import AXIS_NAME, is_id_name, name_key, name_keys, unnamed
from latent_stream.io.tables.numbers import as_text, matches, runs_one_way
from latent_stream.io.tables.options import Options
from latent_stream.io.tables.shapes.long import QUALITY
from latent_stream.io.tables.shapes.transposed import axis_column
from latent_stream.io.tables.times import TIME_OF_DAY, looks_like_date

_FEWEST_POSITIONS = 10  # a shorter column may rise or fall by chance
_LOWEST_WAVELENGTH = 100  # in nm or cm⁻¹. Row numbers start lower than this
_OTHER_AXIS = re.compile(r"(ppm|(photon |binding )?energy|freq(uency)?|mass|angle)\b.*")
"""Names that are those of an axis only where the values are evenly spaced."""
_NAME = re.compile(
    r"(tag|variable|param(eter)?|sensor|signal|analyte|point|channel|metric|item)[ _]?(name|id)?"
    r"|name"
)
_VALUE = re.compile(r"_?(v?value|val|result|reading|(mess)?wert)")
_REPLICATE = re.compile(r"(rep|replicate|repeat|duplicate)[ _.]?(no\.?|#)?|(sample|specimen).*")
_SAMPLE_ROWS = 20_000  # in which names must repeat: several times the tags of a large export
_MOST_COLUMNS = 20  # a long table has few columns, and wider ones are not searched


def refuse_columns_as_samples(files: list[TableFile], first: Block, options: Options) -> None:
    """Refuse a first column that is the axis of a spectrum, unless an option gives it a role."""
    axis = axis_column(files[0], first)
    name = files[0].names[axis]
    key = name_key(name or unnamed(axis))
    if key in name_keys(options.named_columns) or len(first.columns) < 2:
        return
    cells = as_text(first.columns[axis][:1000])
    read = with_positions(cells.to_pylist(), first.origin.decimal)
    positions = read.positions[~np.isnan(read.positions)]
    if len(positions) < max(3, 0.8 * len(cells)) or not runs_one_way(positions):
        return
    is_long = len(positions) >= _FEWEST_POSITIONS and not is_id_name(name_key(name))
    may_be_one_scan = len(first.columns) <= 3 and positions[0] not in (0, 1)
    is_likely = is_long and (
        any(read.units)
        or _is_spaced_like_an_axis(files[0], axis, positions)
        or (may_be_one_scan and _is_shared(files, axis, cells))
    )
    if AXIS_NAME.fullmatch(key) or is_likely:
        raise InputError(
            f"{first.origin.file}: the column {name or key!r} runs from {positions[0]:g} to "
            f"{positions[-1]:g}, like the axis of a spectrum. If each other column is a sample, "
            f"pass --transpose. If each row is one, pass --index {name or key!r}."
        )


def _is_spaced_like_an_axis(file: TableFile, axis: int, positions: np.ndarray) -> bool:
    """Whether the steps are even, and the name or the size of the numbers suits a spectrum."""
    steps, key = np.diff(positions), name_key(file.names[axis])
    is_even = np.ptp(steps) < 0.5 * abs(steps).min() and not (steps == 1).all()
    may_be_wavelengths = positions.min() >= _LOWEST_WAVELENGTH and (
        key in ("", "x", "column_1") or _are_numbered(file, axis)
    )
    return bool(is_even and (_OTHER_AXIS.fullmatch(key) or may_be_wavelengths))


def _are_numbered(file: TableFile, axis: int) -> bool:
    """Whether the other columns are named as samples are: one word, each with a number."""
    stems = [re.fullmatch(r"(\D+)\d.*", name) for name in file.names[axis + 1 :]]
    return len(stems) > 1 and all(stems) and len({stem[1] for stem in stems if stem}) == 1


def _is_shared(files: list[TableFile], column: int, cells: pa.Array) -> bool:
    """Whether the second file starts with the same cells in that column."""
    firsts = (block for file in files[1:2] for block in itertools.islice(file.blocks(), 1))
    columns = (own for block in firsts for own in block.columns[column : column + 1])
    return any(cells.equals(as_text(own[: len(cells)])) for own in columns)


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
    numeric = [n for n in roles.features if not QUALITY.fullmatch(keys[n])]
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

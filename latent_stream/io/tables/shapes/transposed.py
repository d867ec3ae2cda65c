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
from latent_stream.io.tables.names import AXIS_NAME, UNIT, name_key, name_keys
from latent_stream.io.tables.numbers import Kind, as_text, matches, read_numbers, with_decimal_point
from latent_stream.io.tables.options import Options, listed
from latent_stream.io.tables.shapes.pivot import Cells, Numbering, Pivot

_INDEX = "sample"


def transposed(
    files: list[TableFile], paths: list[str], options: Options, block_bytes: int, scratch: str
) -> TableFile:
    """One table with a row for each column of the files. Their first column names the features.

    A sample is labelled by its column's name. Where files repeat a name, or a file has only one
    sample, the file's name is used.
    """
    turner = _Turner(files, options)
    pivot = Pivot(itertools.chain.from_iterable(map(turner.cells, files, paths)), scratch)
    name, labels = name_of_all([file.origin.file for file in files]), turner.labels
    table = pivot.table(name, labels, np.arange(len(labels)), list(turner.columns), block_bytes)
    note = f"Left out, as they hold no numbers: {listed(turner.left_out)}."
    return replace(table, ids=(_INDEX,), notes=files[0].notes + (note,) * bool(turner.left_out))


class _Turner:
    """Gives the cells of one file after another, and gathers the labels and the new columns."""

    def __init__(self, files: list[TableFile], options: Options) -> None:
        self.columns = Numbering({_INDEX: 0})
        self.labels: list[str] = []
        self.left_out: list[str] = []
        self._options, self._first_file = options, files[0].origin.file
        self._uses = Counter(key for file in files for key in name_keys(file.names))
        self._first_axis: np.ndarray | None = None

    def cells(self, file: TableFile, path: str) -> Iterator[Cells]:
        first, file = file.peek()
        if first is None:
            raise file.no_rows()
        axis = axis_column(file, first)
        own, remarks = _sample_columns(file, first, axis, self._options)
        self.left_out += [file.names[n] for n in remarks if file.names[n]]
        samples = len(self.labels) + np.arange(len(own))
        self._add_labels(file, _stem(path), axis, own)
        yield samples, np.zeros_like(samples), pa.array(self.labels[samples[0] :], pa.string())
        found = []
        for block in file.blocks():
            columns = self.columns.of(_feature_names(file, block, axis))
            found.append(columns)
            yield np.repeat(samples, len(columns)), np.tile(columns, len(own)), _text(block, own)
        self._check_axis(file, np.concatenate(found))

    def _add_labels(self, file: TableFile, stem: str, axis: int, own: list[int]) -> None:
        is_paired = bool(_repeated_axes(file, axis))  # such columns all have one name
        for name in (file.names[n] for n in own):
            label = f"{name} {len(self.labels) + 1}" if is_paired else name
            if self._uses[name_key(name)] > 1:
                label = f"{stem} {label}"
            self.labels.append(stem if len(own) == 1 else label)

    def _check_axis(self, file: TableFile, columns: np.ndarray) -> None:
        """Refuse a file that does not fill the same columns as the first."""
        if self._first_axis is None:
            self._first_axis = columns
        if not np.array_equal(columns, self._first_axis):
            names = list(self.columns)
            if odd := [names[n] for n in np.setxor1d(columns, self._first_axis)]:
                raise InputError(
                    f"{file.origin.file} and {self._first_file} differ in their first column, "
                    f"at {listed(odd)}. Bring them onto one axis."
                )


def _text(block: Block, columns: list[int]) -> pa.Array:
    """The cells of some columns, one column after the other, with decimal points."""
    cells = [block.columns[n] for n in columns]
    if len({column.type for column in cells}) == 1:
        cells = [pa.concat_arrays(cells)]
    return pa.concat_arrays([with_decimal_point(part, block.origin.decimal) for part in cells])


def _stem(path: str) -> str:
    return PurePath(re.sub(r"\.(gz|bz2|xz|zst|zip)$", "", path, flags=re.IGNORECASE)).stem


def axis_column(file: TableFile, first: Block) -> int:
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

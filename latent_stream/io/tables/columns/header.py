"""Column names: matching them across files and to options, and reading them as wavelengths."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import Block, TableFile
from latent_stream.io.tables.names import AXIS_WORD, UNIT, name_key, name_keys, tidy_name, unnamed
from latent_stream.io.tables.numbers import read_numbers, runs_one_way
from latent_stream.io.tables.options import Options, listed
from latent_stream.terminal import get_logger

logger = get_logger(__name__)

_POSITION = re.compile(
    r"([^\W\d_]+[ _.]?)?([-+]?\d(?:[\d.,' ]*\d)?(?:e[-+]?\d+)?)[ _.]?[(\[]?" rf"({UNIT})?[)\]]?",
    re.IGNORECASE,
)
_SPECTRAL_PREFIX = re.compile(
    rf"(?:{AXIS_WORD}|[awx]|abs|nir|mir|refl?|band|spc)[ _.]?", re.IGNORECASE
)
_FEWEST_PREFIXED, _FEWEST_WITH_ANY_PREFIX = 10, 50
"""Rules of thumb. Tags such as TI101 to TI130 are not an axis, and seldom run evenly for longer."""


@dataclass(frozen=True)
class Header:
    """One file's column names. A name such as "900 nm" has a position on an axis, and a unit."""

    names: list[str]
    positions: np.ndarray
    units: list[str]

    @cached_property
    def keys(self) -> list[str]:
        """What columns are matched by, so that "900 nm" and "900.0 nm" are one column."""
        return [
            name_key(name) if np.isnan(position) else f"{position!r} {unit.lower()}"
            for name, position, unit in zip(self.names, self.positions, self.units, strict=True)
        ]

    @cached_property
    def _columns(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for column, name in enumerate(self.names):
            found.setdefault(name_key(name), []).append(column)
        return found

    def among(self, wanted: tuple[str, ...]) -> list[int]:
        """The columns of those names that the header has."""
        return [column for name in wanted for column in self._columns.get(name_key(name), ())]

    def find(self, wanted: tuple[str, ...], option: str) -> list[int]:
        """The column of each name that the user gave."""
        for name in wanted:
            if not self.among((name,)):
                near = self.among(
                    tuple(difflib.get_close_matches(name_key(name), self._columns, 1))
                )
                hint = f"Did you mean {self.names[near[0]]!r}? " if near else ""
                raise InputError(
                    f"{option} {name!r} is not a column. {hint}The columns are "
                    f"{listed(self.names)}. If that is not the header, give --header-line."
                )
        return self.among(wanted)


def renamed(file: TableFile, rules: tuple[str, ...]) -> TableFile:
    """The table with the names that `--rename` gives."""
    names = list(file.names)
    for rule in rules:
        number, _, name = rule.partition("=")
        if not (number.isdecimal() and 1 <= int(number) <= len(names) and name.strip()):
            raise InputError(
                f"--rename takes N=NAME, where N is from 1 to {len(names)}, not {rule!r}."
            )
        names[int(number) - 1] = tidy_name(name)
    return replace(file, names=names)


def read_header(file: TableFile) -> Header:
    header = with_positions(file.names, file.origin.decimal)
    return replace(header, names=[name or unnamed(n) for n, name in enumerate(file.names)])


def with_positions(names: list[str], decimal: str) -> Header:
    """Read names as positions, with whichever decimal mark reads the most of them.

    A spreadsheet treats headers as text, so their mark may differ from that of the data.
    """
    found = [_POSITION.fullmatch(name) for name in names]
    prefixes, numbers, units = ([(m and m[part]) or "" for m in found] for part in (1, 2, 3))
    text = pa.array(numbers, pa.string())
    readings = [read_numbers(text, mark)[0] for mark in dict.fromkeys((decimal, *".,"))]
    positions = min(readings, key=lambda reading: np.isnan(reading).sum()).copy()
    # Names such as X990, which R makes of numbers, are positions if they form one axis.
    prefix = Counter(filter(None, prefixes)).most_common(1)
    on_axis = np.array([own == prefix[0][0] for own in prefixes] if prefix else False)
    if not (prefix and _is_axis(prefix[0][0], positions[on_axis])):
        on_axis = np.array(False)
    positions[np.array(list(map(bool, prefixes))) & ~on_axis] = np.nan
    return Header(
        names, positions, ["" if np.isnan(p) else u for p, u in zip(positions, units, strict=True)]
    )


def _is_axis(prefix: str, numbers: np.ndarray) -> bool:
    """Whether the numbers after a prefix are positions. X1, X2 and so on only count the columns."""
    steps = np.diff(numbers)
    if len(numbers) < _FEWEST_PREFIXED or (numbers.min() in (0, 1) and abs(steps).min() == 1):
        return False
    is_even = len(numbers) >= _FEWEST_WITH_ANY_PREFIX and np.ptp(steps) < abs(steps).min()
    return bool(runs_one_way(numbers) and (is_even or _SPECTRAL_PREFIX.fullmatch(prefix)))


def refuse_duplicates(file: TableFile, header: Header, options: Options) -> None:
    """Refuse two columns of one name, unless that name is left out."""
    seen, dropped = dict[str, int](), set(header.among(options.drop))
    for column, key in enumerate(header.keys):
        if column not in dropped and seen.setdefault(key, column) != column:
            first, second = (
                file.numbers[n] if file.numbers else n + 1 for n in (seen[key], column)
            )
            raise InputError(
                f"{file.origin.file}: columns {first} and {second} have the same name, "
                f"{header.names[column]!r}. Name one apart with --rename {second}=NAME, or leave "
                f"both out with --drop {header.names[column]!r}."
            )


def aligned_blocks(files: list[TableFile], options: Options) -> Iterator[Block]:
    """The blocks of all the files, with their columns in the order of the first file's."""
    headers = list(map(read_header, files))
    for file, header in zip(files, headers, strict=True):
        refuse_duplicates(file, header, options)
    for file, order in zip(files, _align(files, headers, options), strict=True):
        logger.info("Reading %s", file.origin.file)
        for block in file.blocks():
            yield replace(block, columns=[block.columns[column] for column in order])


def _align(files: list[TableFile], headers: list[Header], options: Options) -> list[list[int]]:
    """For each file, where its columns are in the order of the first file's."""
    keys = headers[0].keys
    dropped = name_keys(options.drop)
    orders = []
    for file, header in zip(files, headers, strict=True):
        own = {key: column for column, key in enumerate(header.keys)}
        for one, other, verb in ((headers[0], own, "lacks"), (header, set(keys), "adds")):
            odd = [
                name
                for name, key in zip(one.names, one.keys, strict=True)
                if key not in other and name_key(name) not in dropped
            ]
            if odd:
                raise InputError(
                    f"Beside {files[0].origin.file}, {file.origin.file} {verb} {listed(odd)}. "
                    "Leave such columns out with --drop, or import the files apart."
                )
        orders.append([own.get(key, 0) for key in keys])  # a dropped column is never read
    return orders

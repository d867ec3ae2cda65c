"""Column names: matching them across files and to options, and reading them as wavelengths."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import TableFile, name_key, tidy_name
from latent_stream.io.tables.numbers import read_numbers
from latent_stream.io.tables.options import Options, listed

_POSITION = re.compile(
    r"([-+]?\d(?:[\d.,' ]*\d)?(?:e[-+]?\d+)?)[ _]?[(\[]?"
    r"(nm|[µμum]m|cm\^?-1|cm⁻¹|1/cm|ppm|[km]?hz|k?ev|m/z)?[)\]]?",
    re.IGNORECASE,
)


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

    def find(self, wanted: tuple[str, ...], option: str) -> list[int]:
        """The column of each name that the user gave."""
        if not wanted:
            return []
        columns = {name_key(name): column for column, name in enumerate(self.names)}
        for name in wanted:
            if name_key(name) not in columns:
                near = difflib.get_close_matches(name_key(name), columns, 1)
                hint = f"Did you mean {self.names[columns[near[0]]]!r}? " if near else ""
                raise InputError(
                    f"{option} {name!r} is not a column. {hint}The columns are "
                    f"{listed(self.names)}. If that is not the header, give --header-line."
                )
        return [columns[name_key(name)] for name in wanted]


def read_header(file: TableFile, options: Options) -> Header:
    """The file's column names after `--rename`. Two columns of one name are refused."""
    names = list(file.names)
    for rule in options.rename:
        number, _, name = rule.partition("=")
        if not (number.isdecimal() and 1 <= int(number) <= len(names) and name.strip()):
            raise InputError(
                f"--rename takes N=NAME, where N is from 1 to {len(names)}, not {rule!r}."
            )
        names[int(number) - 1] = tidy_name(name)
    header = _with_positions(names, file.origin.decimal)
    header = replace(header, names=[name or unnamed(n) for n, name in enumerate(names)])
    seen: dict[str, int] = {}
    for column, key in enumerate(header.keys):
        if seen.setdefault(key, column) != column:
            raise InputError(
                f"{file.origin.file}: columns {seen[key] + 1} and {column + 1} have the same "
                f"name, {names[column]!r}. Name one apart with --rename {column + 1}=NAME "
                "(and add --drop NAME to leave it out)."
            )
    return header


def unnamed(column: int) -> str:
    return f"unnamed_{column + 1}"


def _with_positions(names: list[str], decimal: str) -> Header:
    """Read names as positions, with whichever decimal mark reads the most of them.

    A spreadsheet treats headers as text, so their mark may differ from that of the data.
    """
    found = [_POSITION.fullmatch(name) for name in names]
    numbers = pa.array([match[1] if match else "" for match in found], pa.string())
    readings = [read_numbers(numbers, mark)[0] for mark in (decimal, *".,")]
    positions = min(readings, key=lambda reading: np.isnan(reading).sum())
    return Header(names, positions, [(match[2] or "") if match else "" for match in found])


def align(files: list[TableFile], headers: list[Header], options: Options) -> list[list[int]]:
    """For each file, where its columns are in the order of the first file's."""
    keys = headers[0].keys
    dropped = {name_key(name) for name in options.drop}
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

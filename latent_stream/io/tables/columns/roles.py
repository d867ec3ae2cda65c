"""Which columns are features, responses and labels, judged by what their cells hold."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from latent_stream.errors import InputError
from latent_stream.io.tables.blocks import SAMPLE_CELLS, Block
from latent_stream.io.tables.columns.codes import Codes
from latent_stream.io.tables.columns.header import Header
from latent_stream.io.tables.names import (
    DATE_NAME,
    ID_NAME,
    PANDAS_INDEX,
    TIME_NAME,
    date_and_time_columns,
    name_key,
    name_keys,
    unnamed,
)
from latent_stream.io.tables.numbers import Kind, as_text, counts_up, matches, read_numbers
from latent_stream.io.tables.options import Options, listed
from latent_stream.io.tables.times import HOUR_DOT_MINUTE, looks_like_date, may_count_days

_FEWEST_ROW_NUMBERS = 10  # a shorter run of 1, 2, 3 may well be measurements
IDENTIFY = "identify the rows"


@dataclass(frozen=True)
class Roles:
    """Column numbers by role. `classes` are the `y` columns that hold text."""

    features: list[int]
    responses: list[int]
    classes: list[int]
    index: list[int]
    labels: list[int]
    reasons: dict[int, str] = field(compare=False)  # why a column that no option names is a label


class ColumnProfile:
    """Parses blocks as numbers, and counts the kinds of cell in each column so far.

    `all_names` has the keys of the columns of every file. `ids` are known not to be features.
    """

    def __init__(
        self, header: Header, options: Options, all_names: set[str], ids: tuple[str, ...] = ()
    ) -> None:
        self.header, self._missing = header, options.missing
        self._known_ids = set(header.among(ids))
        self._codes = Codes(len(header.names), options.keep)
        self.index = header.find(options.index, "--index")
        self.y = header.find(options.y, "--y")
        self.named_labels = header.find(options.label, "--label")
        self._named_features = set(header.find(options.feature, "--feature"))
        # --drop may name a column that only a later file has.
        own = name_keys(header.names)
        drop = tuple(n for n in options.drop if name_key(n) in own or name_key(n) not in all_names)
        dropped = header.find(drop, "--drop")
        given = [
            *self.index,
            *self.y,
            *(set(self.named_labels) - set(self.y)),
            *self._named_features,
        ]
        for column, count in Counter(given + list(set(dropped))).items():
            if count > 1:
                raise InputError(f"Column {header.names[column]!r} is given two roles. Keep one.")
        self._is_parsed = np.ones(len(header.names), bool)
        self._is_parsed[self.index + self.named_labels + dropped] = False
        self.counts = np.zeros((len(Kind), len(header.names)), np.int64)
        # For each kind of text in each column, the place and the content of its first cell.
        self.examples: dict[tuple[Kind, int], tuple[str, str]] = {}
        self._has_text = np.zeros(len(header.names), bool)
        self._is_dated = np.zeros(len(header.names), bool)
        self._free = sorted(
            set(np.flatnonzero(np.isnan(header.positions)).tolist()) - {*given, *dropped}
        )
        self._ids: set[int] | None = None

    def add(self, block: Block) -> np.ndarray:
        """The block's values, as (column, row)."""
        values = np.empty((len(block.columns), len(block.lines)))
        if self._ids is None:
            self._is_dated[[n for n in self._free if _starts_with_dates(block, n)]] = True
        # Judging each date as text would take longer than all else, so they are only counted.
        self.counts[Kind.NUMERAL, self._is_dated] += len(block.lines)
        values[~self._is_parsed | self._is_dated] = np.nan
        groups: dict[tuple[pa.DataType, bool], list[int]] = {}
        # Columns that have held only numbers are parsed together, in one fast cast.
        for column in np.flatnonzero(self._is_parsed & ~self._is_dated).tolist():
            key = block.columns[column].type, self._has_text[column]
            groups.setdefault(key, []).append(column)
        for group in groups.values():
            cells = pa.concat_arrays([block.columns[column] for column in group])
            numbers, kinds = read_numbers(cells, block.origin.decimal, self._missing)
            values[group] = numbers = numbers.reshape(len(group), -1)
            self._codes.add(block, group, numbers)
            self._count(block, group, kinds.reshape(len(group), -1))
        if self._ids is None:
            names = self.header.names
            self._ids = {n for n, name in enumerate(names) if _is_id(n, name, values[n])}
            self._ids |= self._known_ids | set(_dotted_clocks(names, block))
        return values

    def _count(self, block: Block, group: list[int], kinds: np.ndarray) -> None:
        self._has_text[group] = has_text = kinds.max(axis=1) > Kind.NUMBER
        for kind in Kind if has_text.any() else (Kind.EMPTY, Kind.NUMBER):
            found = (kinds == kind.value).sum(axis=1)
            if kind > Kind.NUMBER:
                for n in np.flatnonzero((found > 0) & (self.counts[kind, group] == 0)):
                    row = int((kinds[n] == kind).argmax())
                    place = block.origin.at(block.lines[row])
                    self.examples[kind, group[n]] = place, block.cell(row, group[n])
            self.counts[kind, group] += found

    def _numbers_and_words(self) -> tuple[np.ndarray, np.ndarray]:
        """Per column, how many cells are meant as numbers and how many as text."""
        counts = self.counts
        return counts[Kind.NUMBER] + counts[Kind.DOUBTFUL], counts[Kind.TEXT] + counts[Kind.NUMERAL]

    def _example(self, column: int, *kinds: Kind) -> tuple[str, str] | None:
        return next((self.examples[k, column] for k in kinds if (k, column) in self.examples), None)

    def roles(self) -> Roles:
        """The roles that the rows so far suggest. `check` says whether they can be relied on."""
        names, counts = self.header.names, self.counts
        numbers, words = self._numbers_and_words()
        is_text = words > numbers
        is_text[self.y] |= (numbers[self.y] == 0) & (counts[Kind.STATUS, self.y] > 0)
        is_text[self.named_labels], is_text[list(self._named_features)] = True, False
        unassigned = [
            n
            for n in np.flatnonzero(self._is_parsed).tolist()
            if n not in self.y and (names[n] != unnamed(n) or counts[Kind.NUMBER :, n].any())
        ]
        ids = [n for n in unassigned if n in (self._ids or ()) and n not in self._named_features]
        numeric = [n for n in unassigned if not is_text[n] and n not in ids]
        off_axis = [n for n in numeric if np.isnan(self.header.positions[n])]
        is_spectrum = len(numeric) - len(off_axis) > max(2, len(off_axis))
        extras = [n for n in off_axis if n not in self._named_features] if is_spectrum else []
        reasons = (
            {n: "hold text or times" for n in unassigned if is_text[n]}
            | dict.fromkeys(extras, "are not part of the spectrum")
            | dict.fromkeys(ids, IDENTIFY)
        )
        features = sorted(set(numeric) - set(extras))
        return Roles(
            features=features,
            responses=[n for n in self.y if not is_text[n]],
            classes=[n for n in self.y if is_text[n]],
            index=self.index,
            labels=sorted({*unassigned, *self.named_labels} - {*features, *self.y}),
            reasons=reasons,
        )

    def check(self, roles: Roles) -> None:
        """Refuse a column whose role or values would have to be guessed."""
        names = self.header.names
        for column in roles.features + roles.responses:
            if example := self._example(column, Kind.DOUBTFUL, Kind.NUMERAL):
                place, cell = example
                raise InputError(
                    f"{place}: {cell!r} in column {names[column]!r} is not a plain number, or "
                    "not with this file's decimal mark. Correct it, name the mark with --decimal, "
                    f"count it as a gap with --missing {cell!r} (* is a wildcard), "
                    "or keep the column as text with --label."
                )
            if names[column] == unnamed(column):
                raise InputError(
                    f"Column {column + 1} has numbers but no name. Name it with "
                    f"--rename {column + 1}=NAME, or leave it out with --drop {names[column]}."
                )
        numbers, words = self._numbers_and_words()
        for column in sorted(set(roles.labels + roles.classes) - (self._ids or set())):
            example = self._example(column, Kind.TEXT, Kind.NUMERAL)
            if example and 0 < numbers[column] < words[column]:
                place, cell = example
                raise InputError(
                    f"Column {names[column]!r} has {numbers[column]} numbers and {words[column]} "
                    f"cells of text, such as {cell!r} ({place}). Keep it as text with "
                    f"--label {names[column]!r}, or count the text as gaps with "
                    f"--missing {cell!r}."
                )
        self._codes.check(roles.features + roles.responses, names)
        if not (roles.features or self.y):
            raise InputError(
                f"No column is left to be a feature among {listed(names)}. Features hold plain "
                "numbers: check --delimiter and --decimal, or name one with --feature. For a table "
                "of classes alone, name them with --y."
            )


def first_roles(header: Header, first: Block, options: Options | None = None) -> Roles:
    """The roles that one block suggests. Of the options, only labels, features and gaps count."""
    given = options or Options()
    own = Options(label=given.label, feature=given.feature, missing=given.missing)
    profile = ColumnProfile(header, own, set())
    profile.add(first)
    return profile.roles()


def _starts_with_dates(block: Block, column: int) -> bool:
    cells = block.columns[column]
    if not pa.types.is_string(cells.type) or not re.search(r"\d\W\w+\W\d", block.cell(0, column)):
        return False
    return bool(looks_like_date(as_text(cells[:SAMPLE_CELLS])).all())


def _dotted_clocks(names: list[str], block: Block) -> list[int]:
    """The columns of times such as 18.30, which stand beside a column of dates."""
    timed = date_and_time_columns(names, range(len(names)))
    return [n for n in timed if matches(as_text(block.columns[n]), HOUR_DOT_MINUTE).all()]


def _is_id(column: int, name: str, values: np.ndarray) -> bool:
    """Whether a column evidently numbers, names or dates the rows."""
    key = name_key(name)
    if name == unnamed(0) or PANDAS_INDEX.fullmatch(key):
        return True
    if DATE_NAME.fullmatch(key) and may_count_days(values):
        return True
    if TIME_NAME.fullmatch(key):
        return bool((np.diff(values) >= 0).all() or (np.diff(values) <= 0).all())
    if ID_NAME.fullmatch(key):
        return bool((np.nan_to_num(values) % 1 == 0).all())
    is_enough = len(values) >= _FEWEST_ROW_NUMBERS or key in ("n", "no", "number")
    return column == 0 and is_enough and counts_up(values)

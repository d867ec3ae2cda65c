"""Cells as numbers: decimal marks, thousands separators, and the text that stands for a gap."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from contextlib import suppress
from enum import IntEnum
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


class Kind(IntEnum):
    """What a cell holds. Code compares kinds by order: those past NUMBER are all text."""

    EMPTY = 0
    NUMBER = 1
    STATUS = 2  # text that is known to stand for a failed reading
    TEXT = 3
    NUMERAL = 4  # text that starts with a digit: "12 kg", "3B", "06:00"
    DOUBTFUL = 5  # a number that cannot be taken as it is: "<0.5", "(2)", "4%", the other mark


# Patterns are for a decimal point. Cells with a decimal comma have their marks swapped first.
_PLAIN = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{0,2}(?:[,' ’\x{a0}\x{2009}\x{202f}]\d{3})+(?:\.\d*)?"
_NUMBER = rf"{_PLAIN}|{_GROUPED}|[+-]?inf(?:inity)?"
_BEFORE = r"[<>≤≥=~≈(+'$€£\s＋－–-]*"
_NUMERAL = rf"{_BEFORE}[.,]?\pN.*"
_DOUBTFUL = rf"{_BEFORE}(?:{_NUMBER})[)%$€£\s-]*"
NOT_AVAILABLE = r"|#?n/?a|n\.a\.|<na>|[+-]?nan|null"
_EMPTY = rf"{NOT_AVAILABLE}|none|-+|[–—.?]"
# What spreadsheets, instruments and process historians write in place of a failed reading.
_STATUS = (
    r"#\D*|#.*[!?]|\*+|\?+|\[-?\d+\].*|-?1\.#.*|n\.?d\.?|bad\b.*|err(?:or)?\b.*|.*\bfail(?:ed|ure)?"
    r"|.*\btime ?out|no (?:data|sample|result|value)|(?:intf )?shut(?:down)?|off ?line|scan off"
    r"|not connect(?:ed)?|pt created|configure|(?:over|under) ?range|out of serv(?:ice)?"
    r"|invalid|missing|uncertain|questionable"
)
_SPECIAL = rf"[^a-z].*|inf.*|{_EMPTY}|{_STATUS}"
_SWAP_MARKS = bytes.maketrans(b".,", b",.")
_FEW_CELLS, _FEW_BYTES = 32, 2**12  # round figures, which hold the words above a spectrum


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """Which cells are `pattern` from end to end, in any letter case."""
    if len(cells) <= _FEW_CELLS and cells.nbytes <= _FEW_BYTES:
        return _few_matches(tuple(cells.to_pylist()), pattern).copy()
    return _matches(cells, pattern)


@lru_cache(maxsize=256)
def _few_matches(cells: tuple[str | None, ...], pattern: str) -> np.ndarray:
    """Arrow compiles a pattern in each call, and thousands of files may have the same header."""
    return _matches(pa.array(cells, pa.string()), pattern)


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    regex = f"(?is)^(?:{pattern})$"
    found = pc.match_substring_regex(cells, regex) if pattern else pc.equal(cells, "")
    return found.fill_null(False).to_numpy(zero_copy_only=False)


def as_text(cells: pa.Array) -> pa.Array:
    """Strings with no nulls and no padding. Whole floats are written in full, as ids must be."""
    if pa.types.is_float64(cells.type):
        with suppress(pa.ArrowInvalid):
            cells = cells.cast(pa.int64())
    return pc.utf8_trim(cells.cast(pa.string()).fill_null(""), " \t\n\0\xa0\u3000\ufeff")


def is_number(cells: pa.Array, decimal: str) -> np.ndarray:
    return matches(_with_point(_with_hyphen(as_text(cells)), decimal), _NUMBER)


def read_numbers(
    cells: pa.Array, decimal: str, missing: Sequence[str] = ()
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's float64 value (NaN where it has none) and its `Kind`.

    `missing` holds the user's own gap markers: numbers, or text with shell wildcards.
    """
    is_text = pa.types.is_string(cells.type)
    try:
        pointed = _with_point(cells, decimal) if is_text else cells
        # A few cells are tried first, because a cast that fails in every cell is slow.
        _floats(pointed[:64])
        values = _floats(pointed)
        kinds = (~np.isnan(values)).view(np.int8)
    except pa.ArrowInvalid:
        values, kinds = _read_mixed(as_text(cells), decimal, missing)
    if missing:
        marked = np.isin(values, given_numbers(tuple(missing), decimal))
        values, kinds = np.where(marked, np.nan, values), np.where(marked, Kind.STATUS, kinds)
    return values, kinds


@lru_cache
def given_numbers(given: tuple[str, ...], decimal: str) -> np.ndarray:
    """The numbers among an option's values, which may have a point or the file's decimal mark.

    Each comes also as float32 rounds it, since a Parquet column may hold it so.
    """
    text = pa.array(given, pa.string())
    numbers = np.concatenate([read_numbers(text, mark)[0] for mark in {decimal, "."}])
    with np.errstate(over="ignore"):
        return np.concatenate([numbers, numbers.astype("f4")])


def with_decimal_point(cells: pa.Array, decimal: str) -> pa.Array:
    """Text in which the numbers have a decimal point, and other cells are as they were."""
    text = as_text(cells)
    if decimal == "." or not pa.types.is_string(cells.type):
        return text
    return pc.if_else(is_number(text, decimal), _with_point(text, decimal), text)


def runs_one_way(numbers: np.ndarray) -> bool:
    """Whether there are several numbers, which only rise or only fall, as those of an axis do."""
    steps = np.diff(numbers)
    return len(steps) > 0 and bool((steps > 0).all() or (steps < 0).all())


def counts_up(numbers: np.ndarray) -> bool:
    """Whether the numbers go up in ones from 0 or 1, as those of rows do."""
    return bool(numbers[0] in (0, 1) and (numbers[1:] - numbers[:-1] == 1).all())


def _read_mixed(
    cells: pa.Array, decimal: str, missing: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Cells of which some are not plain numbers. Each distinct such cell is judged once."""
    pointed = _with_point(cells, decimal)
    plain = matches(pointed, _PLAIN)
    values, kinds = np.empty(len(cells)), np.full(len(cells), Kind.NUMBER, np.int8)
    values[plain] = _floats(pointed.filter(plain))
    rest = cells.filter(~plain).dictionary_encode()
    word_values, word_kinds = _read_words(rest.dictionary, decimal, missing)
    which = rest.indices.to_numpy()
    values[~plain], kinds[~plain] = word_values[which], word_kinds[which]
    return values, kinds


def _read_words(
    words: pa.Array, decimal: str, missing: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Values and kinds for text that Arrow cannot cast, such as 1,200.5, NA or Bad."""
    values, kinds = np.full(len(words), np.nan), np.full(len(words), Kind.TEXT, np.int8)
    # Ids and names, of which a column may have millions, are spared all patterns but this one.
    is_special = matches(words, _SPECIAL) | bool(missing)
    if is_special.any():
        found = _read_special(words.filter(is_special), decimal, missing)
        values[is_special], kinds[is_special] = found
    return values, kinds


def _read_special(
    words: pa.Array, decimal: str, missing: Sequence[str]
) -> tuple[np.ndarray, np.ndarray]:
    pointed = _with_point(_with_hyphen(words), decimal)
    number = matches(pointed, _NUMBER)
    values = np.full(len(words), np.nan)
    values[number] = _floats(pc.replace_substring_regex(pointed.filter(number), r"[^\w.+-]", ""))
    status = matches(words, _STATUS)
    for marker in missing:
        status |= [fnmatch.fnmatchcase(word.lower(), marker.lower()) for word in words.to_pylist()]
    doubtful = matches(words, _DOUBTFUL) | matches(_with_point(words, ","), _DOUBTFUL)
    kinds = np.select(
        [number, matches(words, _EMPTY), status, doubtful, matches(words, _NUMERAL)],
        [Kind.NUMBER, Kind.EMPTY, Kind.STATUS, Kind.DOUBTFUL, Kind.NUMERAL],
        Kind.TEXT,
    )
    return values, kinds


def _floats(cells: pa.Array) -> np.ndarray:
    return cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _with_hyphen(cells: pa.Array) -> pa.Array:
    return pc.replace_substring(cells, "−", "-")


def _with_point(cells: pa.Array, decimal: str) -> pa.Array:
    """The cells with a decimal point: for a decimal comma, commas and points are swapped."""
    validity, offsets, data = cells.buffers()
    if decimal == "." or data is None:
        return cells
    swapped = pa.py_buffer(data.to_pybytes().translate(_SWAP_MARKS))
    buffers = [validity, offsets, swapped]
    return pa.Array.from_buffers(pa.string(), len(cells), buffers, offset=cells.offset)

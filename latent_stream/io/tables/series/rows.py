"""Rows with their times, as a part of a file or a chunk of the record holds them."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from latent_stream.io.tables.numbers import as_text

_TEXT = "\0"  # which no column's name holds
_CODE_BYTES = 6  # a float64 holds such an integer exactly


@dataclass(frozen=True)
class Rows:
    """Text is held as a hash of each word, so that it is compared and merged as numbers are."""

    times: np.ndarray
    """(n,): nanoseconds since 1970."""
    keys: list[str]
    """For each column, its key in the header, or the `text_key` of that."""
    values: np.ndarray
    """(n, k): NaN is a gap."""
    words: dict[float, str]

    def taking(self, chosen: np.ndarray | slice) -> Rows:
        return replace(self, times=self.times[chosen], values=self.values[chosen])

    def numbers(self, keys: Sequence[str]) -> np.ndarray:
        """(n, len(keys)): these columns, with gaps for those that the rows lack."""
        if keys == self.keys:
            return self.values
        own = {key: column for column, key in enumerate(self.keys)}
        columns = np.array([own.get(key, -1) for key in keys], int)
        values = np.full((len(self.times), len(keys)), np.nan)
        values[:, columns >= 0] = self.values[:, columns[columns >= 0]]
        return values

    def text(self, key: str) -> np.ndarray:
        """(n,): a column as strings. A file in which it holds only numbers has no codes for it."""
        numbers, codes = self.numbers([key, text_key(key)]).T
        text = np.array([self.words.get(code, "") for code in codes.tolist()], object)
        is_number = np.isnan(codes) & ~np.isnan(numbers)
        text[is_number] = [f"{number:.15g}" for number in numbers[is_number]]
        return text


def text_key(key: str) -> str:
    return _TEXT + key


def is_text_key(key: str) -> bool:
    return key.startswith(_TEXT)


def coded(cells: pa.Array, words: dict[float, str]) -> np.ndarray:
    """The code of each cell's text, or NaN for an empty one. New words are added to `words`."""
    encoded = as_text(cells).dictionary_encode()
    own = encoded.dictionary.to_pylist()
    codes = [_code(word) if word else np.nan for word in own]
    words.update((code, word) for code, word in zip(codes, own, strict=True) if word)
    return np.array(codes)[encoded.indices.to_numpy()]


def _code(word: str) -> float:
    return float(int.from_bytes(hashlib.blake2b(word.encode(), digest_size=_CODE_BYTES).digest()))


def stacked(pieces: Sequence[Rows]) -> Rows:
    """The rows end to end, with all their columns."""
    if len(pieces) == 1:
        return pieces[0]
    keys = list(dict.fromkeys(key for piece in pieces for key in piece.keys))
    return Rows(
        np.concatenate([piece.times for piece in pieces]),
        keys,
        np.concatenate([piece.numbers(keys) for piece in pieces]),
        {code: word for piece in pieces for code, word in piece.words.items()},
    )

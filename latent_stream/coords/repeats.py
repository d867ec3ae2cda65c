"""Finding the labels that occur more than once, without holding all of them."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from latent_stream.coords.segments import Values, segments

_PER_FILE = 2**18
"""The number of labels that are compared with each other at once. That takes about 16 MiB."""


def repeats(labels: Values, missing: Any = "") -> Iterator[np.ndarray]:
    """Pairs of flat positions (2, k) that hold equal labels, enough to connect all that do.

    NaN and `missing` equal nothing. Labels are compared by a 64-bit hash, so among 10⁸ of them the
    chance of one false pair is 3e-4. Equal labels of different segments meet in a temporary file
    that their hash chooses.
    """
    if _is_rising(labels):
        return
    n_files, start = 1 + labels.size // _PER_FILE, 0
    with tempfile.TemporaryDirectory() as folder:
        for _, part in segments(labels):
            part = part.reshape(-1)
            given = np.flatnonzero(pd.notna(part) & ~pd.Index(part).isin([missing]))
            pairs, firsts = _split(np.column_stack([_hashes(part[given]), start + given]))
            yield pairs
            start += len(part)
            files = firsts[:, 0] % n_files
            for number, rows in pd.Series(files).groupby(files).indices.items():
                with Path(folder, str(number)).open("ab") as file:
                    firsts[rows].tofile(file)
        for path in Path(folder).iterdir():
            yield _split(np.fromfile(path, np.int64).reshape(-1, 2))[0]


def _is_rising(labels: Values) -> bool:
    """Whether each label is a number or a date above the one before it, as on most axes."""
    if labels.dtype.kind not in "iufmM":
        return False
    last = np.zeros(0, labels.dtype)
    for _, part in segments(labels):
        part = np.concatenate([last, part.reshape(-1)])
        if not (part[1:] > part[:-1]).all():
            return False
        last = part[-1:]
    return True


def _hashes(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind in "OSTU":
        labels = np.array([str(one).encode(errors="surrogatepass") for one in labels], object)
    return pd.util.hash_array(labels, categorize=False).view(np.int64)


def _split(records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For rows of (hash, position): the pairs with one hash, and the first row of each hash."""
    codes = pd.factorize(records[:, 0])[0]  # numbered in the order of their first appearance
    is_first = np.diff(np.maximum.accumulate(codes), prepend=-1) > 0
    firsts = records[is_first]
    return np.array([records[~is_first, 1], firsts[codes[~is_first], 1]]), firsts

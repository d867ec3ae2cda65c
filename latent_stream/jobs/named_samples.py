"""The samples that a person names on the command line, by labels that are given as text."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
import xarray as xr

from latent_stream.coords.labels import is_time, show
from latent_stream.coords.selecting import matching
from latent_stream.errors import InputError
from latent_stream.io.tables.options import Options
from latent_stream.io.tables.times import Cells, TimeParser, looks_like_date
from latent_stream.matrix.coordinates import Coordinates

Chosen = dict[str, np.ndarray]
"""Positions by sample dimension. A dimension that is not named is taken whole."""

_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ][\d:.]+)?")
_PRECISIONS = ((r"\d[:.]\d\d[:.]\d\d[.,]\d", "ns"), (r"\d:\d\d:\d\d", "s"), (r"\d:\d\d", "m"))
"""How a time of day is spelt, and the unit to which it is then exact."""


def named_samples(samples: Coordinates, at: str | slice, where: str) -> Chosen:
    """The samples with a label, or in a slice of labels with both ends included.

    A label is one of the first dimension, or reads "y=3, x=5". `where` names the data in errors.
    """
    ends = (at.start, at.stop) if isinstance(at, slice) else (at, at)
    first, last = (_by_dimension(str(end), samples.dims) for end in ends)
    if first.keys() != last.keys():
        raise InputError("--at and --to name different dimensions. Give the same ones in both.")
    return {dim: _between(labels_of(samples, dim), first[dim], last[dim], where) for dim in first}


def labels_of(samples: Coordinates, dim: str) -> xr.Variable:
    """A dimension's labels, or else its positions in the input, counted from 0."""
    for labels in (samples.axis(dim), samples.positions(dim)):
        if labels is not None:
            return labels
    return xr.Variable(dim, np.arange(samples.sizes[dim]))


def _by_dimension(text: str, dims: tuple[str, ...]) -> dict[str, str]:
    names = "|".join(map(re.escape, dims))
    before, *parts = re.split(rf"(?:^|,\s*)({names})=", text)
    return (
        {dims[0]: text} if before or not parts else dict(zip(parts[::2], parts[1::2], strict=True))
    )


def _between(labels: xr.Variable, first: str, last: str, where: str) -> np.ndarray:
    dim, ends = labels.dims[0], {"from": _as_label(first, labels), "to": _as_label(last, labels)}
    try:
        return np.flatnonzero(matching(labels, ends, f"at.{dim}"))
    except InputError:
        asked = f"at {first!r}" if first == last else f"from {first!r} to {last!r}"
        raise InputError(
            f"{where} has no sample {asked}. Its '{dim}' runs from {show(labels[0].values)} to "
            f"{show(labels[-1].values)}."
        ) from None


def _as_label(text: str, labels: xr.Variable) -> str | float:
    """The text as `select` takes a label of this type."""
    if is_time(labels):
        return _as_iso_date(text.strip())
    if labels.dtype.kind not in "iuf":
        return text
    try:
        return int(text) if text.strip().lstrip("+-").isdecimal() else float(text)
    except ValueError:
        raise InputError(
            f"{text!r} is not a number, and the samples along '{labels.dims[0]}' are numbered "
            f"from {show(labels[0].values)} to {show(labels[-1].values)}."
        ) from None


def _as_iso_date(text: str) -> str:
    """A date in any spelling that a table may have, as exact as it was written, and in UTC if it
    has an offset. Partial dates, such as "2025-03", stay as they are."""
    if _ISO_DATE.fullmatch(text) or not text.isprintable():
        return text
    cells = Cells(pa.array([text]), ".", lambda _: text)
    if not looks_like_date(cells.text)[0]:
        return text
    try:
        (time,) = TimeParser([cells], Options()).read(cells).view("M8[ns]")
    except InputError:
        raise InputError(
            f"{text!r} is no date, or may have either the day or the month first. "
            "Write it as in 2025-03-24T14:30."
        ) from None
    usual = "D" if time == time.astype("M8[D]") else "s"
    unit = next((unit for pattern, unit in _PRECISIONS if re.search(pattern, text)), usual)
    return str(time.astype(f"M8[{unit}]"))

"""Files joined along the samples into one lazy Dataset. Both `fit` and `import` read this.

A variable keeps its stored numbers where all the files store it alike. Otherwise each file's part
is converted as it is read: numbers to float64, and times to common units.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.coords.labels import with_plain_text
from latent_stream.coords.segments import SEGMENT
from latent_stream.coords.times import NOT_A_TIME, calendar_name, has_time_units
from latent_stream.errors import InputError
from latent_stream.io.arrays import Concatenated, Selection, Stored, lazy_variable
from latent_stream.io.decoding import decode
from latent_stream.io.files import Conversion, File, FileArray
from latent_stream.io.packing import ATTRIBUTES, DEFAULT_FILLS, Packing
from latent_stream.io.source import Source, coordinates_of, unindexed_dataset

_TIME_UNITS = {"us": "microseconds since 1970-01-01", "ns": "nanoseconds since 1970-01-01"}

Joined = tuple[xr.Variable, Stored]


def join_files(name: str, files: Sequence[File], dim: str | None) -> Source:
    """The variables and global attributes are those of the first file. One file needs no `dim`."""
    first = files[0].dataset
    if len(files) > 1:
        files = _in_order(files, str(dim))
    variables, arrays = {}, {}
    for key in map(str, first.variables):
        if len(files) > 1 and dim in first.variables[key].dims:
            variables[key], arrays[key] = _concatenate(files, key, str(dim))
        else:
            is_coordinate = key in coordinates_of(first)
            variables[key], arrays[key] = _shared(files, key, is_coordinate=is_coordinate)
    return Source(name, unindexed_dataset(variables, first.attrs), arrays)


def check_alike(files: Sequence[File], name: str, dim: str | None) -> None:
    """Refuse a variable unless each file has it with one shape, and one unit or calendar."""
    for file in files[1:]:
        own, expected = (f.dataset.variables.get(name) for f in (file, files[0]))
        if own is None or expected is None:
            raise _difference(name, files[0], file, "it is in only one of them")
        for describe in (partial(_describe_shape, dim=dim), _describe_units):
            if describe(own) != describe(expected):
                problem = f"it has {describe(expected)}, and then {describe(own)}"
                raise _difference(name, files[0], file, problem)


def _describe_shape(variable: xr.Variable, dim: str | None) -> str:
    sides = sorted(str(d) if d == dim else f"{d}: {n}" for d, n in variable.sizes.items())
    return f"the shape ({', '.join(sides)})"


def _describe_units(variable: xr.Variable) -> str:
    if _is_text(variable):
        return "text"
    if has_time_units(variable.attrs):
        calendar = calendar_name(variable.attrs).replace("proleptic_gregorian", "standard")
        return f"the {calendar} calendar"
    return f"units {variable.attrs.get('units')!r}"


def _difference(name: str, one: File, other: File, problem: str) -> InputError:
    return InputError(
        f"'{name}' differs between {one.path} and {other.path}: {problem}. "
        "Bring the files to one grid, calendar and unit, or use them apart."
    )


def _is_text(variable: xr.Variable) -> bool:
    return variable.dtype.kind in "OSU"


def _in_order(files: Sequence[File], dim: str) -> Sequence[File]:
    """The files that hold samples, by their lowest label, or as given if that is no number."""
    for file in files:
        if dim not in file.dataset.sizes:
            raise InputError(f"{file.path} has no dimension '{dim}' to be joined along.")
    filled = [file for file in files if file.dataset.sizes[dim]]
    if not filled:
        raise InputError(f"{files[0].path} holds no samples along '{dim}'. Fetch it again.")
    labels = filled[0].dataset.variables.get(dim)
    if labels is None or _is_text(labels):
        return filled
    check_alike(filled, dim, dim)
    template, parts = _in_one_coding(filled, dim)
    packing, spans = Packing.of_variable(template), []
    for position, part in enumerate(parts):
        known = _extremes(part, packing)
        if not known.size:
            return filled
        ends = np.array([known.min(), known.max()])
        spans.append((*sorted(packing.decode(ends) if packing.is_packed else ends), position))
    spans.sort(key=lambda span: span[0])
    for (_, end, earlier), (start, _, later) in pairwise(spans):
        if has_time_units(labels.attrs) and start <= end:
            raise InputError(
                f"{filled[earlier].path} and {filled[later].path} overlap in time, so samples "
                "would repeat. Leave one out, or cut the overlap from it."
            )
    return [filled[position] for *_, position in spans]


def _extremes(labels: FileArray, packing: Packing) -> np.ndarray:
    """The lowest and highest known label of each segment. A long axis is never held whole."""
    found = []
    for start in range(0, labels.shape[0], step := 4 * SEGMENT):
        rest = (slice(0, n) for n in labels.shape[1:])
        values = labels.read((slice(start, min(start + step, labels.shape[0])), *rest))
        if (known := values[_is_known(values, packing)]).size:
            found += [known.min(), known.max()]
    return np.array(found, labels.dtype)


def _is_known(stored: np.ndarray, packing: Packing) -> np.ndarray:
    return ~np.isnan(packing.decode(stored)) & (stored != NOT_A_TIME)


def _concatenate(files: Sequence[File], name: str, dim: str) -> Joined:
    check_alike(files, name, dim)
    template, parts = _in_one_coding(files, name)
    return _joined(template, Concatenated(parts, template.dims.index(dim)))


def _shared(files: Sequence[File], name: str, *, is_coordinate: bool) -> Joined:
    """A variable without samples, such as the grid, which the files must agree on.

    A coordinate is checked now. Another variable is checked when it is read, so that one which
    the job does not use, such as a date of processing, may differ.
    """
    holders = [file for file in files if name in file.dataset.variables]
    if not holders:
        raise InputError(f"'{name}' is only in a file that holds no samples. Leave that file out.")
    template = holders[0].dataset.variables[name]
    if is_coordinate:
        _check_equal(files, name)
        return _joined(template, FileArray(holders[0], name, template.dims))
    return _joined(template, _CheckedOnRead(holders, name))


def _joined(template: xr.Variable, array: Stored) -> Joined:
    variable = lazy_variable(template.dims, array, template.attrs)
    variable.encoding = {DEFAULT_FILLS: template.encoding.get(DEFAULT_FILLS, [])}
    return variable, array


class _CheckedOnRead(FileArray):
    """The first file's copy of a variable. Its first read compares the copies of all the files."""

    def __init__(self, files: Sequence[File], name: str) -> None:
        super().__init__(files[0], name, files[0].dataset.variables[name].dims)
        self.unchecked = files

    def read(self, selection: Selection) -> np.ndarray:
        _check_equal(self.unchecked, self.name)
        self.unchecked = []
        return super().read(selection)


def _check_equal(files: Sequence[File], name: str) -> None:
    if len(files) < 2:
        return
    check_alike(files, name, None)
    _, parts = _in_one_coding(files, name)
    expected = parts[0].read_all()
    for file, part in zip(files[1:], parts[1:], strict=True):
        if not _is_same(part.read_all(), expected):
            raise _difference(name, files[0], file, "it has other values")


def _is_same(one: np.ndarray, other: np.ndarray) -> bool:
    """Equal, allowing for one of the two having been rounded to float32."""
    if one.dtype.kind != "f":
        return np.array_equal(one, other)
    pairs = ((one, other), (one.astype("f4"), other), (one, other.astype("f4")))
    return any(np.array_equal(a, b, equal_nan=True) for a, b in pairs)


def _in_one_coding(files: Sequence[File], name: str) -> tuple[xr.Variable, list[FileArray]]:
    """Each file's part of a variable, and a variable whose attributes hold for all the parts."""
    variables = [file.dataset.variables[name] for file in files]
    template = variables[0].to_base_variable()
    packings = [Packing.of_variable(variable) for variable in variables]
    dtypes = [variable.dtype.newbyteorder("=") for variable in variables]
    codings = {
        (dtype, packing, str(variable.attrs.get("units")), calendar_name(variable.attrs))
        for dtype, packing, variable in zip(dtypes, packings, variables, strict=True)
    }
    stale = (*ATTRIBUTES, "actual_range")
    unpacked = {key: value for key, value in template.attrs.items() if key not in stale}
    conversions: Sequence[Conversion | None]
    if len(codings) == 1:
        conversions = [None] * len(files)
    elif _is_text(template):
        conversions = [Conversion(as_strings, np.dtype(object))] * len(files)
    elif has_time_units(template.attrs):
        unit, conversions = _time_conversions(files, name)
        template.attrs, template.encoding = unpacked | {"units": _TIME_UNITS[unit]}, {}
    elif all(v.dtype.kind in "iu" and Packing.of(v.attrs, v.dtype) == Packing() for v in variables):
        # Plain integers stay integers, since float64 would round long sample numbers.
        conversions = [Conversion(np.asarray, np.result_type(*dtypes))] * len(files)
        template.encoding = {DEFAULT_FILLS: [mark for p in packings for mark in p.sentinels]}
    else:
        conversions = [Conversion(packing.decode, np.dtype("f8")) for packing in packings]
        template.attrs, template.encoding = unpacked, {}
    pairs = zip(files, conversions, strict=True)
    return template, [FileArray(file, name, template.dims, how) for file, how in pairs]


def as_strings(text: np.ndarray) -> np.ndarray:
    strings = with_plain_text(xr.Variable("text", text.ravel())).values
    return strings.astype(object).reshape(text.shape)


def _time_conversions(files: Sequence[File], name: str) -> tuple[str, list[Conversion]]:
    """Microseconds reach any year in any calendar. Nanoseconds are used where labels need them."""
    variables = [file.dataset.variables[name] for file in files]
    codings = [(variable.attrs, Packing.of_variable(variable)) for variable in variables]
    unit = "us"
    if variables[0].ndim == 1:
        stored = (file.read(name, (slice(None),)) for file in files)
        dates = [_dates(*coding, own)[1] for coding, own in zip(codings, stored, strict=True)]
        are_numpy_dates = all(own.dtype.kind == "M" for own in dates)
        if are_numpy_dates and any((own != own.astype("M8[us]")).any() for own in dates):
            unit = "ns"
    counters = (partial(_count_time, *coding, unit) for coding in codings)
    return unit, [Conversion(counter, np.dtype("i8")) for counter in counters]


def _dates(
    attrs: dict[Any, Any], packing: Packing, stored: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which stored times are not missing, and those times as xarray decodes them."""
    known = _is_known(stored, packing)
    if not known.any():
        return known, np.empty(0, "M8[ns]")
    counts = packing.decode(stored[known]) if packing.is_packed else stored[known]
    coding = {key: attrs[key] for key in ("units", "calendar") if key in attrs}
    with warnings.catch_warnings(action="ignore"):  # about dates past NumPy's range
        dates = decode(xr.Variable("time", counts, coding)).values
    if dates.dtype.kind not in "MO":
        raise InputError(
            f"Times in {attrs['units']!r} cannot be joined to times that are stored in another "
            "way. Give the files the same time units."
        )
    return known, dates


def _count_time(
    attrs: dict[Any, Any], packing: Packing, unit: str, stored: np.ndarray
) -> np.ndarray:
    """Stored times as whole counts of `unit` since 1970, in their own calendar."""
    known, dates = _dates(attrs, packing, stored)
    counts = np.full(stored.shape, NOT_A_TIME)
    if dates.dtype.kind == "M":
        counts[known] = pd.DatetimeIndex(dates).round(unit).as_unit(unit).to_numpy().view("i8")
    else:
        counts[known] = cftime.date2num(dates, _TIME_UNITS[unit], dates[0].calendar)
    return counts

"""The pieces of one variable in several files: whether they agree, and one coding for them all.

A variable keeps its stored numbers where all the files store it alike. Otherwise each file's piece
is converted as it is read: numbers to float64, and times to common units.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import cftime
import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.coords.labels import with_plain_text
from latent_stream.coords.times import NOT_A_TIME, calendar_name, has_time_units
from latent_stream.errors import InputError
from latent_stream.io.arrays import Selection, Stored
from latent_stream.io.decoding import decode
from latent_stream.io.mosaic import Conversion, Rearranged
from latent_stream.io.packing import ATTRIBUTES, DEFAULT_FILLS, Packing
from latent_stream.io.source import Source
from latent_stream.storage.state import digest

_TIME_UNITS = {"us": "microseconds since 1970-01-01", "ns": "nanoseconds since 1970-01-01"}
_IDENTITIES: WeakKeyDictionary[Stored, str] = WeakKeyDictionary()


def check_alike(files: Sequence[Source], name: str, joined: Collection[str]) -> None:
    """Refuse a variable unless it has one unit or calendar, and one shape but for `joined`."""
    for describe in (partial(_describe_shape, joined=joined), _describe_units):
        expected = describe(files[0].variables[name])
        for file in files[1:]:
            if (own := describe(file.variables[name])) != expected:
                raise difference(name, files[0], file, f"it has {expected}, and then {own}")


def _describe_shape(variable: xr.Variable, joined: Collection[str]) -> str:
    sides = sorted(str(d) if d in joined else f"{d}: {n}" for d, n in variable.sizes.items())
    return f"the shape ({', '.join(sides)})"


def _describe_units(variable: xr.Variable) -> str:
    if is_text(variable):
        return "text"
    if has_time_units(variable.attrs):
        calendar = calendar_name(variable.attrs).replace("proleptic_gregorian", "standard")
        return f"the {calendar} calendar"
    if "crs_wkt" in variable.attrs:
        return f"the reference {variable.attrs['crs_wkt']}"
    return f"units {variable.attrs.get('units')!r}"


def difference(
    name: str, one: Source, other: Source, problem: str = "it has other values"
) -> InputError:
    return InputError(
        f"'{name}' differs between {one.name} and {other.name}: {problem}. "
        "Bring the files to one grid, calendar and unit, or use them apart."
    )


def is_text(variable: xr.Variable) -> bool:
    return variable.dtype.kind in "OSU"


def identity(file: Source, name: str) -> str:
    """A hash of a variable's values, which is the same for a copy in another type or precision."""
    variable, (array, packing) = file.variables[name], file.stored(name, False)
    if array not in _IDENTITIES:
        values = array.read_all()
        if variable.dims != tuple(sorted(map(str, variable.dims))):
            values = values.transpose(np.argsort(list(map(str, variable.dims))))
        if is_text(variable):
            _IDENTITIES[array] = digest(as_strings(values))
        elif has_time_units(variable.attrs):
            _IDENTITIES[array] = digest(_count_time(variable.attrs, packing, "us", values))
        else:
            _IDENTITIES[array] = digest(_rounded(packing.decode(values)))
    return _IDENTITIES[array]


def _rounded(values: np.ndarray) -> np.ndarray:
    """The values as float32, unless that would merge labels or whole numbers.

    What is rounding error beside the largest value, such as a latitude of 1e-15, becomes 0.
    """
    values = np.where(np.isnan(values), np.inf, values).astype("f8")
    largest = np.abs(values).max(initial=0, where=np.isfinite(values))
    values = np.where(np.abs(values) <= 1e-12 * largest, 0.0, values)
    merges = values.ndim == 1 and len(np.unique(values.astype("f4"))) < len(np.unique(values))
    return values if merges or largest > 2**24 else values.astype("f4")


def check_equal(files: Sequence[Source], name: str) -> None:
    check_alike(files, name, ())
    for file in files[1:]:
        if identity(file, name) != identity(files[0], name):
            raise difference(name, files[0], file)


class CheckedOnRead(Rearranged):
    """The first file's copy of a variable. Its first read compares the copies of all the files."""

    def __init__(self, files: Sequence[Source], name: str) -> None:
        array = files[0].stored(name, False)[0]
        super().__init__(array, range(len(array.shape)))
        self.name, self.unchecked = name, files

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the array alone. Whoever planned its work has read what the job uses."""
        return vars(self) | {"unchecked": []}

    def read(self, selection: Selection) -> np.ndarray:
        if self.unchecked:
            check_equal(self.unchecked, self.name)
            self.unchecked = []
        return super().read(selection)

    def marking_absent(self, packing: Packing, always: bool) -> Stored:
        return self


def inherit_time_units(file: Source) -> None:
    """CF lets the bounds of a time coordinate leave out its units and calendar."""
    for time in file.variables.values():
        bounds = file.variables.get(str(time.attrs.get("bounds")))
        if bounds is not None and has_time_units(time.attrs):
            inherited = {k: v for k, v in time.attrs.items() if k in ("units", "calendar")}
            bounds.attrs = inherited | bounds.attrs


def in_one_coding(files: Sequence[Source], name: str) -> tuple[xr.Variable, list[Stored]]:
    """Each file's piece of a variable, and a variable whose attributes hold for all the pieces."""
    variables = [file.variables[name] for file in files]
    template = variables[0].to_base_variable()
    arrays, packings = zip(*(file.stored(name, False) for file in files), strict=True)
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
    elif is_text(template):
        conversions = [Conversion(as_strings, np.dtype(object))] * len(files)
    elif has_time_units(template.attrs):
        unit, conversions = _time_conversions(files, name)
        template.attrs, template.encoding = unpacked | {"units": _TIME_UNITS[unit]}, {}
    elif all(v.dtype.kind in "iu" and Packing.of(v.attrs, v.dtype) == Packing() for v in variables):
        # Plain integers stay integers, since float64 would round long sample numbers.
        conversions = [None] * len(files)
        template.encoding = {
            DEFAULT_FILLS: sorted({mark for p in packings for mark in p.sentinels})
        }
    else:
        conversions = [Conversion(packing.decode, np.dtype("f8")) for packing in packings]
        template.attrs, template.encoding = unpacked, {}
    return template, [
        array
        if how is None and variable.dims == template.dims
        else Rearranged(array, variable.get_axis_num(template.dims), how)
        for array, variable, how in zip(arrays, variables, conversions, strict=True)
    ]


def is_known(stored: np.ndarray, packing: Packing) -> np.ndarray:
    return ~np.isnan(packing.decode(stored)) & (stored != NOT_A_TIME)


def as_strings(text: np.ndarray) -> np.ndarray:
    strings = with_plain_text(xr.Variable("text", text.ravel())).values
    return strings.astype(object).reshape(text.shape)


def _time_conversions(files: Sequence[Source], name: str) -> tuple[str, list[Conversion]]:
    """Microseconds reach any year in any calendar. Nanoseconds are used where labels need them."""
    codings = [(file.variables[name].attrs, file.stored(name, False)[1]) for file in files]
    unit = "us"
    if files[0].variables[name].ndim == 1:
        stored = (file.stored(name, False)[0].read_all() for file in files)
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
    known = is_known(stored, packing)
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

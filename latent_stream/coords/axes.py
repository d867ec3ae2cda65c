"""Telling what a coordinate measures, by its CF attributes (CF chapter 4) or its usual names."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

import xarray as xr

from latent_stream.coords.labels import is_time
from latent_stream.coords.times import has_time_units

LATITUDE, LONGITUDE, TIME = "latitude", "longitude", "time"
SAMPLE_ID = re.compile(
    r"id|(sample|specimen|subject|patient)[ _.-]?(id|no\.?|nr\.?|num|number|#|name|code|column)?",
    re.IGNORECASE,
)
"""The names of sample ids. `import` stores a column "sample" as "sample_column"."""

_NAMES = {
    LATITUDE: "lat lats latitude nav_lat",
    LONGITUDE: "lon lons longitude nav_lon",
    TIME: "time valid_time time_counter",
    "air_pressure": "level levels lev plev pressure pressure_level isobaricinhpa",
    "depth": "depth deptht depthu depthv",
    "radiation_wavelength": "wavelength wavelengths wl lambda",
    "wavenumber": "wavenumber wavenumbers wn",
    "realization": "member member_id number ensemble realization",
    "sample": "sample samples",
}
"""The usual names of each kind of axis, which goes by its CF standard name where it has one."""
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_DEGREES = re.compile(r"(?:deg(?:rees?)?|°)[ _]?(n|north|e|east)?")
_SPELLINGS = {
    "hpa": "mb mbar millibar hectopascal",
    "pa": "pascal",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "nm": "nanometer nanometre",
    "um": "µm μm micron micrometer micrometre",
    "cm-1": "1/cm /cm cm⁻¹",
    "": "1 none unknown unitless dimensionless",
}
_UNITS = {word: unit for unit, words in _SPELLINGS.items() for word in words.split()}


def axis_units(coord: xr.Variable) -> str:
    """One spelling for the usual units of an axis. It is empty if there are none."""
    text = str(coord.attrs.get("units", "")).strip().lower().replace("**", "").replace("^", "")
    return "degrees" if _DEGREES.fullmatch(text) else _UNITS.get(text.removesuffix("s"), text)


def kind_of(name: str, coord: xr.Variable | None) -> str:
    """What a coordinate, or a dimension without one, measures. Equal kinds may be one axis.

    The attributes come before the name, so that a rotated pole's `lat` is no latitude.
    """
    by_name = _KINDS.get(name.lower(), name.lower())
    if coord is None:
        return by_name
    attrs = coord.attrs
    if has_time_units(attrs) or attrs.get("axis") == "T" or is_time(coord):
        return TIME
    if "standard_name" in attrs:
        standard = str(attrs["standard_name"]).lower()
        return _KINDS.get(standard, standard)
    degrees = _DEGREES.fullmatch(str(attrs.get("units", "")).strip().lower())
    if degrees and degrees[1]:
        return LATITUDE if degrees[1][0] == "n" else LONGITUDE
    return by_name


def is_geographic(name: str, coord: xr.Variable, kind: str) -> bool:
    """Whether a coordinate is a `LATITUDE`, or a `LONGITUDE`, in degrees."""
    in_degrees = axis_units(coord) not in ("m", "km") and "rad" not in axis_units(coord)
    return coord.dtype.kind in "iuf" and in_degrees and kind_of(name, coord) == kind


def axis_in(variables: Mapping[str, xr.Variable], dim: str) -> xr.Variable | None:
    """The variable that labels a dimension, if there is one."""
    coord = variables.get(dim)
    return coord if coord is not None and coord.dims == (dim,) else None


def time_dims(
    dims: Iterable[str], variables: Mapping[str, xr.Variable], coordinates: Iterable[str]
) -> list[str]:
    """The dimensions that are labelled by time, or else those that a time coordinate lies along."""
    dims = list(dims)
    labelled = [dim for dim in dims if kind_of(dim, axis_in(variables, dim)) == TIME]
    along = {variables[name].dims for name in coordinates if kind_of("", variables[name]) == TIME}
    return labelled or [dim for dim in dims if (dim,) in along]

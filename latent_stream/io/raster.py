"""Opening a GeoTIFF or ENVI image with rioxarray."""

from __future__ import annotations

import os
import warnings
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from latent_stream.coords.lazy import on_demand
from latent_stream.errors import InputError, missing_extra
from latent_stream.input_limits import check_array

IMAGE = "band_data"
"""The name of an image's variable, as rioxarray's back end for xarray gives it."""
_DESCRIPTIONS = ("units", "long_name")
"""The attributes that are kept. Of the file's other tags, many hold for the first band alone."""
_WAVELENGTH_UNITS = {"nanometers": "nm", "micrometers": "um", "wavenumber": "cm-1"}


def open_geotiff(path: str) -> tuple[xr.Dataset, None]:
    return _open(path, "GTiff"), None


def open_envi(path: str) -> tuple[xr.Dataset, None]:
    return _open(path, "ENVI"), None


def _open(path: str, driver: str) -> xr.Dataset:
    try:
        import rasterio
        import rioxarray
    except ImportError:
        kind = "an ENVI" if driver == "ENVI" else "a TIFF"
        raise missing_extra(f"{path} is {kind} image. Reading it", "raster") from None
    # A plain image has no place on the Earth. Threads read it, so the filter cannot be a local one.
    warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning)
    try:
        with warnings.catch_warnings(action="ignore"), rasterio.open(path, driver=driver) as file:
            _check_file(file, path)
            with rioxarray.open_rasterio(path, driver=driver) as image:  # type: ignore[union-attr]
                return _labelled(image, file)
    except rasterio.errors.RasterioError as error:
        raise InputError(f"{path} is not a readable image ({error}). Fetch it again.") from error


def _check_file(file: Any, path: str) -> None:
    """Refuse what GDAL would read in part: it takes one page, and zeros past the end of ENVI."""
    shape, itemsize = (file.count, *file.shape), np.dtype(file.dtypes[0].split("_")[0]).itemsize
    check_array(path, shape, (1, *file.block_shapes[0]), itemsize=itemsize)
    if file.subdatasets:
        raise InputError(
            f"{path} holds {len(file.subdatasets)} images as pages. Save them as the bands of one "
            "image, or as a file each."
        )
    header = file.tags(ns="ENVI")
    length = int(header.get("header_offset", 0)) + itemsize * file.count * file.height * file.width
    if header and header.get("file_compression", "0") == "0" and os.path.getsize(path) < length:
        raise InputError(f"{path} is shorter than its header says. Fetch it again.")


def _labelled(described: Any, file: Any) -> xr.Dataset:
    """rioxarray's image, along its wavelengths if it has any. A single band is no dimension."""
    from rasterio.enums import ColorInterp, Interleaving

    tags, band = described.attrs, described.dims[0]
    image = xr.DataArray(_values(described, file), described.coords)
    if "wavelength" in image.coords and not image["wavelength"].to_index().has_duplicates:
        units = str(tags.get("wavelength_units", "unknown"))
        if units.lower() != "unknown":
            image["wavelength"].attrs["units"] = _WAVELENGTH_UNITS.get(units.lower(), units)
        image, band = image.swap_dims({band: "wavelength"}).drop_vars(str(band)), "wavelength"
    elif len(set(file.descriptions)) > 1:
        image = image.assign_coords(band_name=(band, [name or "" for name in file.descriptions]))
    bands = np.flatnonzero([role != ColorInterp.alpha for role in file.colorinterp])
    if numbers := _band_numbers(file):
        image = image[: len(numbers)].assign_coords({band: numbers})
        image, bands = image.drop_vars("band_name", errors="ignore"), np.arange(len(numbers))
    image = image.isel({band: bands.squeeze()}, drop=True)
    if file.crs or file.gcps[0] or not file.transform.is_identity:
        image.attrs["grid_mapping"] = "spatial_ref"
    else:
        image = image.drop_vars(["spatial_ref", "x", "y"], errors="ignore")
    image.attrs["coordinates"] = " ".join(map(str, image.coords))
    chunks = dict(zip(("y", "x"), file.block_shapes[0], strict=True))
    together = 1 if file.interleaving == Interleaving.band else file.count
    image.encoding = {"preferred_chunks": {band: together} | chunks}
    return image.to_dataset(name=IMAGE)


def _band_numbers(file: Any) -> list[int]:
    """For an image that `fill` or `reconstruct` wrote, the number that each band had in the input.

    Some bands may have been left out, and the errors of the fills come after the last.
    """
    names = [name or "" for name in file.descriptions]
    numbers = [n.removeprefix(f"{IMAGE}_") for n in names if not n.startswith(f"{IMAGE}_error")]
    is_ours = file.tags().get("TIFFTAG_SOFTWARE", "").startswith("latent-stream")
    return list(map(int, numbers)) if is_ours and all(map(str.isdecimal, numbers)) else []


def _values(image: xr.DataArray, file: Any) -> xr.Variable:
    """The stored numbers, or the physical values where CF's attributes could not describe them.

    That is so for an image with a mask, or with bands in different scales.
    """
    from rasterio.enums import MaskFlags

    packings = set(zip(file.scales, file.offsets, strict=True))
    decodes = len(packings) > 1 or MaskFlags.per_dataset in file.mask_flag_enums[0]
    kept = (
        _DESCRIPTIONS if decodes else (*_DESCRIPTIONS, "_FillValue", "scale_factor", "add_offset")
    )
    attrs = {key: value for key, value in image.attrs.items() if key in kept and not np.ndim(value)}
    read = partial(_read, file.name, file.driver, decodes)
    return on_demand(
        image.dims, image.shape, np.dtype("f8") if decodes else image.dtype, read, attrs
    )


def _read(path: str, driver: str, decodes: bool, key: tuple[Any, ...]) -> np.ndarray:
    """Each read opens the file for itself, which lets threads decode at once.

    rioxarray's own array would share one handle, and keep its blocks in GDAL's cache.
    """
    import rasterio
    from rasterio.windows import Window

    with rasterio.open(path, driver=driver) as file:
        wanted = [
            np.arange(n)[part] for n, part in zip((file.count, *file.shape), key, strict=True)
        ]
        bands, *sides = map(np.atleast_1d, wanted)
        shape = [len(positions) for positions in wanted if positions.ndim]
        if 0 in shape:
            return np.empty(shape, "f8" if decodes else file.dtypes[0])
        window = Window.from_slices(*((side[0], side[-1] + 1) for side in sides))
        values = file.read((bands + 1).tolist(), window=window, masked=decodes)
        if decodes:
            scales, offsets = np.array([file.scales, file.offsets])[:, bands, None, None]
            values = (values * scales + offsets).filled(np.nan)
    for axis, side in enumerate(sides, 1):
        if (np.diff(side) != 1).any():
            values = values.take(side - side[0], axis)
    return values.reshape(shape)

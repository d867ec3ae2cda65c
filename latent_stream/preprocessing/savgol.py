"""Savitzky-Golay smoothing and derivatives of spectra."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.polynomial import legendre

from latent_stream import config
from latent_stream.coords.spacing import gaps, is_monotonic
from latent_stream.errors import InputError
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.preprocessing.spectra import (
    Spectral,
    Spectrum,
    find_spectra,
    spectral_axis,
    spectral_variables,
)


@dataclass(frozen=True, kw_only=True)
class Savgol(Spectral):
    """Gives the values of `scipy.signal.savgol_filter` with `mode="interp"`.

    Each unbroken stretch of the axis is filtered alone. A missing value spreads to every point
    whose window holds it.
    """

    window: int
    polyorder: int
    deriv: int
    stretches: tuple[tuple[int, ...], ...]
    """For each of the `spectra`, the positions at which a stretch begins, and the end."""

    kind = "savgol"

    @classmethod
    def from_config(cls, setting: config.Savgol, name: str, columns: Columns) -> Self:
        variables = spectral_variables(setting.dim, columns)
        stretches = tuple(_stretches(setting, *variable) for variable in variables.items())
        return cls(
            name=name,
            spectra=find_spectra(cls.kind, setting.dim, columns),
            window=setting.window,
            polyorder=setting.polyorder,
            deriv=setting.deriv,
            stretches=stretches,
        )

    def correct(self, values: np.ndarray, spectrum: Spectrum) -> None:
        for start, stop in pairwise(self.stretches[self.spectra.index(spectrum)]):
            self._filter(values[..., start:stop])

    def _filter(self, values: np.ndarray) -> None:
        from scipy.ndimage import correlate1d

        matrix, half = _filter_matrix(self.window, self.polyorder, self.deriv), self.window // 2
        # The points near each end come from the polynomial through the first or last window.
        head = values[..., : self.window] @ matrix[:, :half]
        tail = values[..., -self.window :] @ matrix[:, half + 1 :]
        correlate1d(values, matrix[:, half], axis=-1, output=values)
        values[..., :half], values[..., values.shape[-1] - half :] = head, tail


@cache
def _filter_matrix(window: int, polyorder: int, deriv: int) -> np.ndarray:
    """(window, window): column j takes a window's values to the derivative, at point j, of their
    least-squares polynomial.

    It is computed here because `scipy.signal` takes half a second to import. Legendre
    polynomials on [−1, 1] keep the least-squares problem well conditioned.
    """
    points, spacing = np.linspace(-1, 1, window), 2 / max(window - 1, 1)
    coefficients = np.linalg.pinv(legendre.legvander(points, polyorder))
    return legendre.legval(points, legendre.legder(coefficients, deriv, spacing))


def _stretches(setting: config.Savgol, variable: str, coordinates: Coordinates) -> tuple[int, ...]:
    """Where the stretches of the spectral axis begin, and its end. Each must hold the window."""
    dim, axis = spectral_axis(Savgol.kind, setting.dim, variable, coordinates)
    if not (axis.dtype.kind in "iuf" and is_monotonic(axis)):
        raise InputError(
            f"savgol needs an ordered spectral axis, but the labels of '{dim}' are not numbers "
            "that only rise or only fall. Sort the data along it, or remove the step."
        )
    if setting.window > coordinates.sizes[dim]:
        raise InputError(
            f"The savgol window of {setting.window} is longer than '{dim}' "
            f"({coordinates.sizes[dim]}). Shorten it."
        )
    if not setting.split:
        return 0, coordinates.sizes[dim]
    cuts = np.r_[0, np.flatnonzero(gaps(axis)) + 1, len(axis)]
    for start, stop in pairwise(cuts):
        if stop - start < setting.window:
            raise InputError(
                f"The savgol window of {setting.window} is longer than the stretch of '{dim}' "
                f"from {axis[start]:g} to {axis[stop - 1]:g} ({stop - start}), which a gap sets "
                "apart. Shorten the window, exclude that stretch, or give the step split = false."
            )
    return tuple(cuts.tolist())

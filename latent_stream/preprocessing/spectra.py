"""What the steps that correct spectra have in common."""

from __future__ import annotations

import math
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from latent_stream.errors import InputError
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.lagged import without_lags
from latent_stream.preprocessing.steps import ColumnIndex, Extras, Step


@dataclass(frozen=True)
class Spectrum:
    """Where one variable's spectra lie in a row."""

    start: int
    """The variable's first column."""
    shape: tuple[int, int, int]
    """The size of its dimensions before the spectral one, of that one, and of those after it."""

    def view(self, x: np.ndarray) -> np.ndarray:
        """The spectra as (rows, before, after, spectral axis), sharing memory with `x`."""
        span = slice(self.start, self.start + math.prod(self.shape))
        return x[:, span].reshape(len(x), *self.shape, copy=False).swapaxes(2, 3)


@dataclass(frozen=True, kw_only=True)
class Spectral(Step):
    """A step that changes each spectrum by itself."""

    spectra: tuple[Spectrum, ...]

    def apply(
        self, x: np.ndarray, extras: Extras, columns: ColumnIndex = slice(None)
    ) -> np.ndarray:
        out = np.array(x, np.float64, order="C")
        with np.errstate(invalid="ignore", divide="ignore"):
            for spectrum in self.spectra:
                self.correct(spectrum.view(out), spectrum)
        return out

    @abstractmethod
    def correct(self, values: np.ndarray, spectrum: Spectrum) -> None:
        """Change the spectra, which lie along the last axis of `values`, in place."""


def spectral_variables(dim: str | None, columns: Columns) -> dict[str, Coordinates]:
    """The variables that have the dimension `dim` or, without one, any feature dimension."""
    return {
        name: coordinates
        for name, coordinates in columns.by_variable.items()
        if without_lags(coordinates).dims and dim in (None, *coordinates.dims)
    }


def find_spectra(
    kind: str, dim: str | None, columns: Columns, min_points: int = 1
) -> tuple[Spectrum, ...]:
    """The spectra along `dim`. Without one, all the features of a variable are one spectrum."""
    spectra = tuple(
        Spectrum(columns.spans[name].start, _shape_around(dim, coordinates))
        for name, coordinates in spectral_variables(dim, columns).items()
    )
    if not spectra:
        raise InputError(
            f"{kind} needs a spectral dimension, and none of {', '.join(columns.by_variable)} has "
            f"{f'one named {dim!r}' if dim else 'a feature dimension'}."
        )
    if (length := min(spectrum.shape[1] for spectrum in spectra)) < min_points:
        raise InputError(
            f"{kind} needs at least {min_points} points in a spectrum, and there are {length}. "
            "Name a longer dimension with the step's `dim`, or remove the step."
        )
    return spectra


def spectral_axis(
    kind: str, dim: str | None, variable: str, coordinates: Coordinates
) -> tuple[str, np.ndarray]:
    """A variable's spectral dimension, and its labels or else its positions in the input."""
    coordinates = coordinates if dim else without_lags(coordinates)
    if not dim and len(coordinates.dims) > 1:
        raise InputError(
            f"{kind} needs one ordered spectral axis, and '{variable}' has the feature dimensions "
            f"{', '.join(coordinates.dims)}. Name one with the step's `dim`."
        )
    dim = dim or coordinates.dims[0]
    for axis in (coordinates.axis(dim), coordinates.positions(dim)):
        if axis is not None:
            return dim, axis.values
    return dim, np.arange(coordinates.sizes[dim])


def _shape_around(dim: str | None, coordinates: Coordinates) -> tuple[int, int, int]:
    if dim is None:
        size = without_lags(coordinates).size  # each lag has a spectrum of its own
        return coordinates.size // size, size, 1
    axis, shape = coordinates.dims.index(dim), coordinates.shape
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def find_gaps(values: np.ndarray) -> np.ndarray | None:
    """Where the values are NaN, or None if they are complete."""
    gaps = np.isnan(values)
    return gaps if gaps.any() else None


def centre(values: np.ndarray, gaps: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | int]:
    """Subtract each spectrum's mean in place, leaving 0 in the gaps. Gives means and counts."""
    count: np.ndarray | int = values.shape[-1]
    if gaps is not None:
        count = count - gaps.sum(-1)
        np.copyto(values, 0, where=gaps)
    mean = values.sum(-1) / count
    values -= mean[..., None]
    if gaps is not None:
        np.copyto(values, 0, where=gaps)
    return mean, count


def divide(values: np.ndarray, by: np.ndarray, mean: np.ndarray, gaps: np.ndarray | None) -> None:
    """Divide centred spectra in place, and put their gaps back.

    A flat spectrum has no shape to normalise, so it becomes missing. It counts as flat if
    centring has left under 1e-14 of its `mean`, which is about 50 float64 roundings.
    """
    squares = np.vecdot(values, values)
    flat = (squares <= values.shape[-1] * (1e-14 * mean) ** 2) | (by == 0)
    values *= np.where(flat, np.nan, 1 / by)[..., None]
    if gaps is not None:
        np.copyto(values, np.nan, where=gaps)

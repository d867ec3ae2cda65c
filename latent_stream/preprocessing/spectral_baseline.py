"""Subtracting a polynomial baseline from each spectrum."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from latent_stream import config
from latent_stream.errors import InputError
from latent_stream.linalg.small_products import tall_product
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.preprocessing import spectra


@dataclass(frozen=True, kw_only=True)
class SpectralBaseline(spectra.Spectral):
    """Each spectrum loses the least-squares polynomial through its observed points.

    The polynomial is one in the labels of the spectral axis, so it spans uneven steps and bands
    that were cut out. A spectrum that it would fit exactly has nothing left, and becomes missing.
    """

    degree: int
    axes: tuple[np.ndarray, ...]
    """For each of the `spectra`, the labels of its points, mapped onto [−1, 1]."""

    kind = "baseline"

    @classmethod
    def from_config(cls, setting: config.Baseline, name: str, columns: Columns) -> Self:
        found = spectra.find_spectra(cls.kind, setting.dim, columns, setting.degree + 2)
        variables = spectra.spectral_variables(setting.dim, columns)
        axes = tuple(_axis(setting.dim, *variable) for variable in variables.items())
        return cls(name=name, spectra=found, degree=setting.degree, axes=axes)

    def correct(self, values: np.ndarray, spectrum: spectra.Spectrum) -> None:
        axis = self.axes[self.spectra.index(spectrum)]
        if (gaps := spectra.find_gaps(values)) is None:
            self._correct_alike(values, axis, np.ones(len(axis), bool))
            return
        np.copyto(values, 0, where=gaps)
        # Most spectra lack only the masked points, and share their polynomials.
        unmasked = ~np.asarray(gaps.all((0, 1, 2)))
        has_own_gaps = (gaps & unmasked).any(-1)
        others = values[has_own_gaps]
        self._correct_alike(values, axis, unmasked)
        for polynomial in _orthonormal_polynomials(axis, ~gaps[has_own_gaps], self.degree):
            others -= np.vecdot(others, polynomial)[:, None] * polynomial
        values[has_own_gaps] = others
        values[np.count_nonzero(~gaps, axis=-1) <= self.degree + 1] = np.nan
        np.copyto(values, np.nan, where=gaps)

    def _correct_alike(self, values: np.ndarray, axis: np.ndarray, seen: np.ndarray) -> None:
        """Subtract xBᵀB from spectra x with the points `seen`. B has the polynomials as rows."""
        basis = np.array(list(_orthonormal_polynomials(axis, seen, self.degree)))
        coefficients = tall_product(values.reshape(-1, len(axis)), basis.T)
        values -= tall_product(coefficients, basis).reshape(values.shape)


def _orthonormal_polynomials(
    axis: np.ndarray, seen: np.ndarray, degree: int
) -> Iterator[np.ndarray]:
    """The polynomials q₀ … q_degree in `axis` t (p,) that are orthonormal on the points `seen`.

    Each has the shape of `seen` (..., p), and is 0 at the other points. They follow from the
    three-term recurrence: qₖ₊₁ is t·qₖ, less its projections on qₖ and qₖ₋₁. Unlike normal
    equations, that stays accurate when the observed points cover only a corner of the axis.
    """
    recent: list[np.ndarray] = []
    for _ in range(degree + 1):
        polynomial = axis * recent[0] if recent else seen.astype(float)
        for earlier in recent:
            polynomial -= np.vecdot(polynomial, earlier)[..., None] * earlier
        polynomial *= 1 / np.sqrt(np.vecdot(polynomial, polynomial))[..., None]
        recent = [polynomial, *recent[:1]]
        yield polynomial


def _axis(dim: str | None, variable: str, coordinates: Coordinates) -> np.ndarray:
    """Where a variable's points lie along its spectral axis, from −1 to 1."""
    dim, axis = spectra.spectral_axis(SpectralBaseline.kind, dim, variable, coordinates)
    if axis.dtype.kind not in "iuf" or len(np.unique(axis[np.isfinite(axis)])) < len(axis):
        raise InputError(
            f"baseline fits a polynomial in the labels of '{dim}', and those are not distinct "
            "numbers. Label that dimension with its wavelengths, or remove the step."
        )
    axis = axis.astype(float)
    return 2 * (axis - axis.min()) / np.ptp(axis) - 1

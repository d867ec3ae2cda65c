"""The standard normal variate (SNV) of spectra."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from latent_stream import config
from latent_stream.matrix.coordinates import Columns
from latent_stream.preprocessing import spectra


@dataclass(frozen=True, kw_only=True)
class Snv(spectra.Spectral):
    """Each spectrum x becomes (x − x̄) / s, with the mean and standard deviation of its n
    observed points. The variance has the divisor n − 1."""

    kind = "snv"
    keeps_units = False

    @classmethod
    def from_config(cls, setting: config.Scatter, name: str, columns: Columns) -> Self:
        return cls(name=name, spectra=spectra.find_spectra(cls.kind, setting.dim, columns, 2))

    def correct(self, values: np.ndarray, spectrum: spectra.Spectrum) -> None:
        gaps = spectra.find_gaps(values)
        mean, count = spectra.centre(values, gaps)
        spectra.divide(values, np.sqrt(np.vecdot(values, values) / (count - 1)), mean, gaps)

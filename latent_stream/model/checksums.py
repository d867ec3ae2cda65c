"""Checksums of the variables that scoring depends on, which the header of a model records."""

from __future__ import annotations

import zlib

import numpy as np
import xarray as xr

_MODEL_PARTS = (
    "loadings", "weights", "x_mean", "x_scale", "area_weight", "y_loadings", "y_mean", "y_scale",
    "score_variance", "explained_variance", "rotation_matrix", "q_limit", "step", "t2_limit",
    "residual_variance", "q_degrees_of_freedom",
    "prediction_se", "prediction_degrees_of_freedom",
)  # fmt: skip
"""Prefixes, since a stored name may end in that of an input variable or the number of a step."""


def model_checksums(result: xr.Dataset) -> dict[str, int]:
    """The CRC-32 of each variable that scoring depends on.

    Zarr reads a lost file as fill values, which could otherwise pass for a model.
    """
    sums = {}
    for name, variable in result.data_vars.items():
        if str(name).startswith(_MODEL_PARTS):
            crc = 0
            for part in np.atleast_2d(variable.values):
                crc = zlib.crc32(np.nan_to_num(part).astype("<f8").tobytes(), crc)
            sums[str(name)] = crc
    return sums

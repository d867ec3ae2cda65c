"""The worst alarms of a stored result, in the user's labels."""

from __future__ import annotations

from typing import Any

import numpy as np
import xarray as xr

from latent_stream.model.stacker import read_stacker

_STATISTICS = ("t2", "q")
_SCAN_SAMPLES = 2**20
"""The samples read at a time. A rule of thumb: more take more memory, and fewer more reads."""


def worst_alarms(result: xr.Dataset, limit: int = 20, start: int = 0) -> list[dict[str, Any]]:
    """Up to `limit` alarms, from the one furthest over a control limit.

    The search begins at position `start` of the leading sample dimension. Each alarm gives the
    sample's labels, its T² and Q, which of the two is the cause, and the features behind that.
    """
    if "alarm" not in result.data_vars:
        return []
    return describe_alarms(result, worst_rows(result, limit, start))


def describe_alarms(result: xr.Dataset, rows: np.ndarray) -> list[dict[str, Any]]:
    """The entries of `worst_alarms` for the samples at these flat positions."""
    if not len(rows):
        return []
    stacker, limits = read_stacker(result), {name: _limit_of(result, name) for name in _STATISTICS}
    dims, indices = result["alarm"].dims, np.unravel_index(rows, result["alarm"].shape)
    places = {dim: xr.Variable("row", index) for dim, index in zip(dims, indices, strict=True)}
    names = [name + part for name in _STATISTICS for part in ("", "_top_features", "_top_shares")]
    values = {name: result[name].variable.isel(places).values for name in names}
    excess = {name: values[name] / limits[name].isel(places).values for name in _STATISTICS}
    alarms = []
    for i, row in enumerate(rows.tolist()):
        cause = max(_STATISTICS, key=lambda name: excess[name][i])
        top = zip(values[f"{cause}_top_features"][i], values[f"{cause}_top_shares"][i], strict=True)
        features = [
            f"{stacker.features.describe(int(j))} ({share:.0%})" for j, share in top if j >= 0
        ]
        alarms.append(
            {
                "sample": stacker.samples.describe(row),
                **{name: float(values[name][i]) for name in _STATISTICS},
                "cause": cause,
                "features": "; ".join(features),
            }
        )
    return alarms


def _limit_of(result: xr.Dataset, name: str) -> xr.Variable:
    """The limit of "t2" or "q" for each sample. A model of the first release has one for all."""
    if f"sample_{name}_limit" in result.data_vars:
        return result[f"sample_{name}_limit"].variable
    return result[f"{name}_limit"].variable.compute().set_dims(dict(result[name].sizes))


def worst_rows(result: xr.Dataset, count: int, start: int = 0) -> np.ndarray:
    """The flat positions of up to `count` alarms, ordered by max(T²/its limit, Q/its limit)."""
    shape, limits = result["alarm"].shape, {name: _limit_of(result, name) for name in _STATISTICS}
    per_position = int(np.prod(shape[1:]))
    step = max(_SCAN_SAMPLES // per_position, 1)
    rows, excess = np.zeros(0, int), np.zeros(0)
    for low in range(start, shape[0], step):
        span = slice(low, low + step)
        t2, q = (result[n].variable[span].values / limits[n][span].values for n in _STATISTICS)
        over = np.fmax(t2, q).ravel()
        found = np.flatnonzero(over > 1)
        rows, excess = np.append(rows, found + low * per_position), np.append(excess, over[found])
        worst = np.argsort(-excess, kind="stable")[:count]
        rows, excess = rows[worst], excess[worst]
    return rows

"""Whether a store may hold an earlier model beside its own without giving away rows of X.

A model of n rows holds their sum, as n times its mean. Two models can therefore be subtracted like
the saved summaries in engine/disclosure.py, and they must differ by as many rows.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np
import xarray as xr
import zarr

from latent_stream.config import METHODS
from latent_stream.engine.disclosure import RowCounts, fewest_hidden_rows
from latent_stream.model.changes import mean_shift
from latent_stream.model.kept import Entry
from latent_stream.model.stacker import feature_suffix, read_stacker
from latent_stream.storage.faults import is_transient
from latent_stream.storage.location import Location

_ROUNDING = 1e-6
"""A rule of thumb: a difference of two sums that is worth fewer rows than this is rounding."""
_MARGIN = 4
"""An estimate of k rows is k·χ²₁ at worst. With this margin on a threshold of 8, an exchange of one
row for another (k = 2) is missed once in 16,000 times."""


def is_too_close(
    earlier: Entry, place: Location, result: xr.Dataset, summaries: Sequence[RowCounts]
) -> bool:
    """Whether the model at `place` differs by only a few rows from `result` or its `summaries`."""
    new = Entry(**result.attrs["latent_stream"])
    min_rows = max(fewest_hidden_rows(own.n_components, own.n_responses) for own in (earlier, new))
    sums = [new.n_samples]
    for counts in summaries:  # consecutive folds add up to the first rows of the data
        sums += itertools.accumulate(counts.by_fold[k] for k in sorted(counts.by_fold, key=int))
    if any(0 < abs(earlier.n_samples - n_rows) < min_rows for n_rows in sums):
        return True
    if earlier.n_samples == new.n_samples:
        return _ROUNDING < _exchanged_rows(place, result, new.n_samples) < _MARGIN * min_rows
    if earlier.n_responses == new.n_responses and _classifies(earlier) and _classifies(new):
        shares = _read(place, ["y_mean"])
        return shares is not None and not _class_sizes(shares, earlier).hide_rows_beside(
            _class_sizes(result["y_mean"].values, new), min_rows
        )
    return False


def _exchanged_rows(place: Location, result: xr.Dataset, n: int) -> float:
    """About how many rows only one of two models of n rows has, or infinity for other features.

    The sum of k centred rows has the expected squared length k·tr(Σ), so k ≈ n²‖Δμ‖²/tr(Σ).
    """
    features = read_stacker(result).features
    mean = _read(place, [f"x_mean{feature_suffix(features, v)}" for v in features.by_variable])
    if mean is None or mean.size != features.size:
        return np.inf
    return float(n * np.linalg.norm(mean_shift(mean, result))) ** 2


def _classifies(entry: Entry) -> bool:
    return any(name == entry.method and "classes" in keys for name, keys in METHODS.items())


def _class_sizes(shares: np.ndarray, entry: Entry) -> RowCounts:
    sizes = np.rint(np.nan_to_num(shares) * entry.n_samples).astype(int)
    return RowCounts({}, {str(position): size for position, size in enumerate(sizes.tolist())})


def _read(place: Location, names: Sequence[str]) -> np.ndarray | None:
    """These arrays of a model as one vector, or None if it lacks one or that is damaged."""
    try:
        store = place.zarr_store()
        arrays = (zarr.open_array(store, path=name, mode="r", zarr_format=3) for name in names)
        return np.concatenate([np.ravel(array[...]) for array in arrays])
    except (FileNotFoundError, KeyError, TypeError, ValueError, RuntimeError) as error:
        if is_transient(error):
            raise
        return None

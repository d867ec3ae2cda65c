"""Which cross-validation fold each sample belongs to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from latent_stream.config import Groups, Validation
from latent_stream.data import labels
from latent_stream.data.frame import Frame
from latent_stream.data.selection import Selected
from latent_stream.data.steps import Climatology, Step
from latent_stream.data.table import Table
from latent_stream.errors import InputError

MAX_FOLDS = 100_000


@dataclass(frozen=True)
class Folds:
    codes: np.ndarray
    """Per sample, from 0; −1 where the sample does not train."""
    count: int


def assign_folds(
    settings: Validation, usable: np.ndarray, selected: Selected, samples: Frame
) -> Folds:
    """Divide the samples that `usable` marks."""
    n = int(usable.sum())
    if isinstance(settings.folds, Groups):
        by = settings.folds.by
        own = pd.factorize(_group_labels(by, selected, samples)[usable], sort=True)[0]
        count = int(own.max(initial=0)) + 1
        if count < 2 or own.min() < 0:
            raise InputError(
                f"Folds by '{by}' need a value for every sample and at least two different ones. "
                "Group by something else."
            )
    else:
        count = n if settings.folds == "loo" else settings.folds
        if count > n:
            raise InputError(
                f"validation.folds = {count} is more than the {n} samples that have a response. "
                'Use fewer folds, or "loo".'
            )
        own = _deal(n, count, settings)
    if count > MAX_FOLDS:
        raise InputError(f"{count:,} folds are past the limit of {MAX_FOLDS:,}. Use about 10.")
    if n - np.bincount(own).max() < 2:
        raise InputError(
            "A fold leaves fewer than two samples to train on. Use more folds or data."
        )
    codes = np.full(samples.size, -1, np.min_scalar_type(-count))
    codes[usable] = own
    return Folds(codes, count)


def check_climatologies(folds: Folds, steps: Sequence[Step], table: Table) -> None:
    """A held-out sample needs its month, day or hour in another fold. A few, such as the last
    day of a lone leap year, may go without; the result then says how many."""
    usable = folds.codes >= 0
    for step in steps:
        if isinstance(step, Climatology):
            groups = table.extras[step.extra].read({})[usable, 0]
            own = pd.Series(folds.codes[usable]).groupby(groups).agg(["min", "max", "size"])
            lone = int(own["size"][own["min"] == own["max"]].sum())
            if lone > 0.01 * len(groups):
                raise InputError(
                    f"{lone:,} samples could not be validated, since no other fold holds their "
                    'climatology group. Fold by year, or set validation.scheme = "interleaved" '
                    "with a count of folds that does not divide the cycle."
                )


def _deal(n: int, count: int, settings: Validation) -> np.ndarray:
    numbers = np.arange(count, dtype=np.min_scalar_type(-count))
    if settings.scheme == "interleaved":
        return np.tile(numbers, -(-n // count))[:n]
    own = np.repeat(numbers, n // count + (numbers < n % count))
    if settings.scheme == "random":
        np.random.default_rng(settings.seed).shuffle(own)
    return own


def _group_labels(by: str, selected: Selected, samples: Frame) -> np.ndarray:
    name, _, part = (by, "", "") if by in selected.source.variables else by.partition(".")
    if name in samples.dims and name not in selected.source.variables:
        return samples.flatten(xr.Variable(name, np.arange(samples.sizes[name])))
    selected.source.require(name, "validation.folds.by")
    variable = selected.values(name)
    if not set(variable.dims) <= set(samples.dims):
        raise InputError(f"Folds by '{name}' need a variable over the sample dimensions only.")
    if part:
        try:
            variable = variable.copy(data=labels.time_field(variable.values, part))
        except (AttributeError, TypeError):
            raise InputError(
                f"Cannot take '{part}' of '{name}' for the folds. "
                "It needs dates, and a part such as year, month or season."
            ) from None
    return samples.flatten(variable)

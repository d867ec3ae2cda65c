"""A source whose variables are means over periods of time. Nothing is read but labels."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from latent_stream.coords.headroom import reserve
from latent_stream.coords.labels import POSITION_BYTES, is_time
from latent_stream.coords.resampling import Frequency, Periods, find_periods
from latent_stream.coords.segments import loaded
from latent_stream.errors import InputError
from latent_stream.io.arrays import Stored, lazy_variable
from latent_stream.io.decoding import decode_bounds
from latent_stream.io.packing import Packing
from latent_stream.io.source import Source, plain_attrs, unindexed_dataset
from latent_stream.matrix.coordinates import ENDS, bounds_name
from latent_stream.matrix.period_means import PeriodMeans
from latent_stream.matrix.selection import NoOverlapError, Selected
from latent_stream.terminal import get_logger

log = get_logger(__name__)


class Resampled(Source):
    """Another source with periods along `dim`, where its variables are `means` and `labels`."""

    def __init__(
        self,
        source: Source,
        dim: str,
        periods: Periods,
        means: dict[str, Stored],
        labels: dict[str, xr.Variable],
    ) -> None:
        self.inner, self.dim, self.middles, self.means = source, dim, periods.middles, means
        own = dict(labels)
        for name, array in means.items():
            like = source.variables[name]
            listed = (like.encoding | like.attrs).get("coordinates")
            attrs = plain_attrs(like.attrs) | ({"coordinates": listed} if listed else {})
            own[name] = lazy_variable(like.dims, array, attrs)
        attrs = plain_attrs(source.decoded(dim).attrs) | {"bounds": bounds_name(dim)}
        own[dim] = xr.Variable(dim, periods.labels, attrs)
        own[bounds_name(dim)] = xr.Variable((dim, ENDS), periods.bounds)
        others = {n: v for n, v in source.variables.items() if dim not in v.dims}
        super().__init__(source.name, unindexed_dataset(others | own, source.dataset.attrs))
        self.coordinates = [name for name in source.coordinates if name in self.variables]
        self.published = source.published

    def _stored(self, name: str, absent_is_missing: bool) -> tuple[Stored, Packing]:
        if name in self.means:
            return self.means[name], Packing()
        if self.dim in self.variables[name].dims:
            return super()._stored(name, absent_is_missing)
        return self.inner.stored(name, absent_is_missing)

    def _decoded(self, name: str) -> xr.Variable:
        is_own = self.dim in self.variables[name].dims
        return self.variables[name] if is_own else self.inner.decoded(name)

    def _periods(self, name: str) -> xr.Variable | None:
        if name != self.dim or self.middles is None:
            return super()._periods(name)
        return xr.Variable(name, self.middles, {"long_name": "a date within the period"})


def dated_dims(data: Selected, name: str, among: Collection[str]) -> list[str]:
    """Those of a variable's dimensions, `among` these, that are labelled with dates."""
    axes = {dim: data.axis(dim) for dim in data.sizes(name) if dim in among}
    return [dim for dim, axis in axes.items() if axis is not None and is_time(axis)]


def resampled(
    data: Selected,
    names: Sequence[str],
    dim: str,
    frequency: Frequency,
    *,
    months: Collection[int] = (),
    weights: str | None = None,
    helpers: Collection[str] = (),
) -> Selected:
    """The selection with the variables `names` averaged over its complete periods along `dim`.

    `weights` names the sample weights, which weigh the means and are averaged themselves. Other
    coordinates along `dim`, and the variables `helpers`, stay if no period has two values of them.
    """
    source, size = data.source, data.stored_size(dim)
    reserve(2 * size * POSITION_BYTES)
    dates, lengths = loaded(data.period(dim)), _lengths(data, dim)
    if dates.dtype.kind == "M" and np.isnat(dates).any():
        raise InputError(f"resample needs a time for every sample; '{dim}' has gaps.")
    periods = find_periods(dates, frequency, months, None if lengths is None else int(lengths[0]))
    if not periods.steps.size:
        raise NoOverlapError(
            f'{source.name} holds no complete period of resample = "{frequency.name}": each lacks '
            "some of its times. Give more data, or choose a shorter period."
        )
    if periods.n_incomplete:
        log.info("%d incomplete period(s) of '%s' are left out.", periods.n_incomplete, names[0])
    steps = np.asarray(data.indexers.get(dim, range(size)))[periods.steps]
    lengths = np.ones(len(steps)) if lengths is None else lengths[periods.steps]

    def mean(name: str, shares: np.ndarray) -> Stored:
        field = data.field(name, {})
        if any(dim in mask.dims for mask in data.cells(name)):
            raise InputError(f"resample cannot follow a mask over '{dim}' and another dimension.")
        return _means(
            field.array,
            field.packing,
            list(field.indexers).index(dim),
            steps,
            periods,
            lengths,
            shares,
        )

    means, shares = {}, np.ones(len(steps))
    if weights in source.variables and dim in source.variables[weights].dims:
        if source.variables[weights].ndim > 1:
            raise InputError(f"With resample, the weights '{weights}' must lie along '{dim}' only.")
        means[weights] = mean(weights, shares)
        shares = loaded(data.values(weights))[periods.steps].astype(np.float64)
    means |= {name: mean(name, shares) for name in names if dim in data.sizes(name)}
    labels = _constant_labels(data, dim, periods, {*source.coordinates, *helpers} - {dim, *means})
    indexers = {key: indexer for key, indexer in data.indexers.items() if key != dim}
    means_source = Resampled(source, dim, periods, means, labels)
    return replace(data, source=means_source, indexers=indexers, cut=data.cut - {dim})


def _means(
    array: Stored,
    packing: Packing,
    axis: int,
    steps: np.ndarray,
    periods: Periods,
    lengths: np.ndarray,
    shares: np.ndarray,
) -> Stored:
    """A period of several months is the mean of its months, each of which needs a value.

    Otherwise a season with a month of gaps would be biased by the seasonal cycle.
    """
    units, weights = periods.units, lengths * shares
    means = PeriodMeans(
        array, packing, axis, steps=steps, periods=units, weights=weights, skips_gaps=True
    )
    if periods.middles is None:
        return means
    return PeriodMeans(
        means,
        Packing(),
        axis,
        steps=np.arange(units[-1] + 1),
        periods=periods.periods[means.starts[:-1]],
        weights=np.bincount(units, weights),
        skips_gaps=False,
    )


def _lengths(data: Selected, dim: str) -> np.ndarray | None:
    """The microseconds that each selected time stands for, if it has usable bounds."""
    source = data.source
    if (key := source.bounds(dim)) is None:
        return None
    ends = data.taken(decode_bounds(source.decoded(key), source.variables[dim]))
    if not is_time(ends):
        return None
    start, end = loaded(ends.transpose(dim, ...)).T
    lengths = np.abs((end - start).astype("m8[us]") / np.timedelta64(1, "us"))
    return lengths if (lengths > 0).all() else None


def _constant_labels(
    data: Selected, dim: str, periods: Periods, names: Collection[str]
) -> dict[str, xr.Variable]:
    """Those of these variables along `dim` that have one value in each period, with that value."""
    firsts, found = np.flatnonzero(np.diff(periods.periods, prepend=-1)), {}
    for name, like in data.source.variables.items():
        if name in names and like.dims == (dim,):
            variable = data.values(name)
            values = loaded(variable)[periods.steps]
            if not is_time(values) and (values == values[firsts][periods.periods]).all():
                found[name] = xr.Variable(dim, values[firsts], variable.attrs)
    return found

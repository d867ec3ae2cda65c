"""True responses, which join the samples of a log whenever they arrive."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xarray as xr

from latent_stream.config.data import Nearest
from latent_stream.coords.axes import axis_in
from latent_stream.coords.durations import microseconds_of
from latent_stream.coords.headroom import reserve
from latent_stream.coords.labels import are_same, is_time, pair
from latent_stream.coords.periods import period_name
from latent_stream.coords.segments import lazily, mapped
from latent_stream.errors import InputError
from latent_stream.inputs.assembly import SMALL_FIELD_BYTES, count_absent
from latent_stream.inputs.seasons import Season, averaged_y
from latent_stream.io.source import Source
from latent_stream.matrix.chunk_grid import ChunkGrid
from latent_stream.matrix.coordinates import Columns, Coordinates
from latent_stream.matrix.data_matrix import flat_positions
from latent_stream.matrix.field import Field, Indexer, Region, taken
from latent_stream.matrix.responses import rows_with_values
from latent_stream.matrix.selection import NoOverlapError, Selected
from latent_stream.model.fitted import Model
from latent_stream.model.new_data import paired_responses, selected_responses
from latent_stream.score_log.coordinates import Coordinate, Encoded, Encoding
from latent_stream.score_log.lab_index import LabIndex
from latent_stream.score_log.pairing import Pairing
from latent_stream.score_log.placement import Placement, pairing_bytes
from latent_stream.score_log.staged import leading_span
from latent_stream.score_log.stored import PublishedLog
from latent_stream.terminal import get_logger

log = get_logger(__name__)


@dataclass(frozen=True)
class _Stretch:
    """Y lined up with the samples in one span of the log's leading dimension."""

    span: slice
    at: Placement | int
    """Where the fields' samples lie in the log: the input's placement, or the first position."""
    samples: Coordinates
    fields: tuple[Field, ...]
    """There are none if no row of Y belongs to any of the samples."""
    records: Indexer | None
    """For each of the samples' leading positions, that of its value in Y's store, or −1."""

    def overlap(self, span: slice) -> tuple[np.ndarray, np.ndarray]:
        """The places within a span of the log that this covers, and their own positions."""
        low, high = max(span.start, self.span.start), min(span.stop, self.span.stop)
        places = np.arange(low, high)
        if isinstance(self.at, int):
            return places - span.start, places - self.at
        own = self.at.sources(slice(low, max(low, high)))[1]
        return places[own >= 0] - span.start, own[own >= 0]

    def read(self, region: Region, at: np.ndarray, responses: Columns) -> np.ndarray:
        """(positions, other samples, responses) `at` these leading positions of a region."""
        low, high = int(at.min()), int(at.max()) + 1
        own = {**region, self.samples.dims[0]: slice(low, high)}
        values = np.hstack([f.packing.decode(f.read(own)) for f in self.fields])
        for row, column in np.argwhere(np.isinf(values))[:1]:
            sample = self.samples.describe(flat_positions(self.samples.sizes, own)[row])
            raise InputError(
                f"{responses.describe(column)} at {sample} is infinite. Correct it, or make it NaN."
            )
        return values.reshape(high - low, -1, responses.size)[at - low]


@dataclass(frozen=True)
class _Stamps:
    """The times of Y in microseconds, where each of its values goes to the nearest sample."""

    stored: np.ndarray
    of_values: np.ndarray
    """Those of the selected rows that are not empty."""
    withdrawn: np.ndarray
    """Those of the empty rows, which take back the values that had these stamps."""


@dataclass(frozen=True)
class LabValues:
    """Y, lined up so that it can be read for any region of the new log where it may be news."""

    stretches: tuple[_Stretch, ...]
    responses: Columns
    n_absent_chunks: int
    nearest: _Stamps | None = None
    withdrawals: np.ndarray | None = None
    """The stored positions of the empty rows that take back the value of their hour or day."""
    index: LabIndex | None = None
    """What the next run can skip, once these values have joined the log."""
    n_unpaired: int = 0
    """The rows of a table of dated lab values that belong to no sample of the log."""

    @classmethod
    def open(
        cls,
        model: Model,
        x: Source,
        y: Source,
        given: Coordinates,
        pairing: Pairing,
        old: PublishedLog | None,
    ) -> LabValues | None:
        """Y for the log's samples by label, or else for the input's samples (`given`) by position.

        The answer is None where Y is empty.
        """
        selected, names = selected_responses(model, y, given)
        if any(selected.sizes(name).get(dim) == 0 for name in names for dim in given.dims):
            log.info("%s has no lab values yet.", y.name)
            return None
        is_apart = y is not x or model.lead is not None
        by_label = is_apart and _pairs_by_label(model, selected, x, pairing)
        selected = averaged_y(selected, names, given.dims, model.config)
        lab = _Lab(model, selected, names, _scored_part(model, x, given), given, pairing)
        if by_label and (found := LabIndex.of(model, selected, names, pairing, old)):
            return lab.where_changed(*found)
        return lab.everywhere(by_label and (lab.is_nearest or not pairing.placement.is_input_alone))

    def regions(self, grid: ChunkGrid) -> list[Region]:
        """The log's chunks that may get lab values."""
        starts, stops = grid.lead[:-1], grid.lead[1:]
        is_touched = np.zeros(len(starts), bool)
        for stretch in self.stretches:
            is_touched |= (starts < stretch.span.stop) & (stops > stretch.span.start)
        chunks = zip(starts[is_touched], stops[is_touched], strict=True)
        return [region for start, stop in chunks for region in grid.regions(start, stop)]

    def _overlaps(self, region: Region) -> Iterator[tuple[_Stretch, np.ndarray, np.ndarray]]:
        for stretch in self.stretches:
            places, at = stretch.overlap(leading_span(region))
            if places.size:
                yield stretch, places, at

    def read(self, region: Region) -> np.ndarray:
        """(samples, responses) for a region of the log, with NaN where Y has no value."""
        values = np.full((*_shape(region), self.responses.size), np.nan)
        for stretch, places, at in self._overlaps(region):
            if stretch.fields:
                values[places] = stretch.read(region, at, self.responses)
        return values.reshape(-1, self.responses.size)

    def _times(self, region: Region) -> np.ndarray:
        """(2, samples): the time of each in a region, and that of its lab value, in microseconds.

        They are NaN where the sample was not paired, or has no value.
        """
        times = np.full((2, *_shape(region)), np.nan)
        if self.nearest is not None:
            for stretch, places, at in self._overlaps(region):
                assert stretch.records is not None
                dates = stretch.samples.coords[stretch.samples.dims[0]][at].values
                records = taken(stretch.records, at)
                stamps = np.where(records < 0, np.nan, self.nearest.stored[records])
                times[:, places] = np.array([microseconds_of(dates), stamps])[:, :, None]
        return times.reshape(2, -1)

    def offsets(self, region: Region) -> np.ndarray:
        """The seconds from each sample to the stamp of its nearest lab value, or else NaN."""
        own, of_y = self._times(region)
        return (of_y - own) / 1e6

    def are_withdrawn(self, region: Region) -> np.ndarray:
        """Which samples of a region lie in an hour or a day for which Y has an empty row."""
        found = np.zeros(_shape(region), bool)
        if self.withdrawals is not None:
            for stretch, places, at in self._overlaps(region):
                assert stretch.records is not None
                found[places] = np.isin(taken(stretch.records, at), self.withdrawals)[:, None]
        return found.ravel()

    def have_left(self, region: Region, logged_offsets: np.ndarray) -> np.ndarray:
        """Which logged values (samples, responses) have a row in Y that is no longer theirs.

        The row has been emptied, or a nearer sample or a nearer lab value has arrived since.
        """
        if self.nearest is None:
            return np.zeros(logged_offsets.shape, bool)
        own, of_y = self._times(region)[:, :, None]
        stamps = own + np.round(1e6 * logged_offsets)
        moved = ~np.isnan(stamps) & (stamps != of_y)
        moved[moved] = np.isin(stamps[moved], self.nearest.of_values)
        return moved | np.isin(stamps, self.nearest.withdrawn)


def _shape(region: Region) -> tuple[int, int]:
    """The leading positions of a region, and the samples at each."""
    length, *others = (side.stop - side.start for side in region.values())
    return length, math.prod(others)


@dataclass(frozen=True)
class _Lab:
    """Y as it is selected and averaged, with what it is to be paired with."""

    model: Model
    y: Selected
    names: list[str]
    x: Selected
    given: Coordinates
    pairing: Pairing

    @property
    def dim(self) -> str:
        return self.given.dims[0]

    @property
    def is_nearest(self) -> bool:
        return takes_nearest(self.model, self.given) and all(
            self.dim in self.y.sizes(name) for name in self.names
        )

    def everywhere(self, by_label: bool) -> LabValues:
        """Y for all of the log's samples, or else for all of the input's."""
        placement = self.pairing.placement
        try:
            if by_label:
                stretch = self._by_label(slice(0, placement.size))
            else:
                span = slice(placement.start, placement.size)
                stretch = self._stretch(span, placement, self.given)
        except NoOverlapError as error:
            log.warning("No lab value belongs to a sample of the log yet. %s", error)
            unpaired = self._unpaired(slice(0, placement.size)) if by_label else []
            return self._values(unpaired, by_label=by_label)
        return self._values([stretch], by_label=by_label)

    def where_changed(self, index: LabIndex, spans: list[slice]) -> LabValues:
        """Y for these spans of the log. The index says that the others have their values."""
        stretches, reason = [], ""
        has_value = np.zeros(self.y.stored_size(self.dim) + 1, bool)  # the last is for −1
        has_value[self._rows_with_values] = True
        for span in spans:
            try:
                stretches.append(stretch := self._by_label(span))
            except NoOverlapError as error:
                stretches += self._unpaired(span)
                reason = f" {error}"
                continue
            records, at = np.asarray(stretch.records), stretch.overlap(span)[1]
            is_first_with_value = has_value[records] & (np.diff(records, prepend=-1) != 0)
            index.count_paired(span.start + np.flatnonzero(is_first_with_value[at]))
        if not index.n_paired.any() and has_value.any():
            log.warning("No lab value belongs to a sample of the log yet.%s", reason)
        n_unpaired = max(int(has_value.sum() - index.n_paired.sum()), 0)
        return replace(self._values(stretches, by_label=True), index=index, n_unpaired=n_unpaired)

    @cached_property
    def _rows(self) -> np.ndarray:
        """The stored positions of Y's selected rows."""
        return np.asarray(self.y.positions(self.names[0])[self.dim])

    @cached_property
    def _rows_with_values(self) -> np.ndarray:
        has_value = rows_with_values(self.y, self.names, self.dim)
        return self._rows if has_value is None else self._rows[has_value]

    def _withdrawals(self) -> np.ndarray:
        """The stored positions of the empty rows, if Y is a list of a lab's measurements.

        Any other Y is a grid, on which an empty row is only a gap.
        """
        settings = self.model.config.y
        assert settings is not None
        is_list = (self.is_nearest or settings.match in ("hour", "day")) and not settings.resample
        if is_list and all(self.dim in self.y.sizes(name) for name in self.names):
            return np.setdiff1d(self._rows, self._rows_with_values)
        return np.zeros(0, int)

    def _values(self, stretches: list[_Stretch], *, by_label: bool) -> LabValues:
        absent = max((count_absent(stretch.fields) for stretch in stretches), default=0)
        held = tuple(map(_held_if_small, stretches))
        values = LabValues(held, self.model.stacker.responses, absent)
        if not (stretches and by_label):
            return values
        empty = self._withdrawals()
        if not self.is_nearest:
            return replace(values, withdrawals=empty if empty.size else None)
        stored = mapped(microseconds_of, self.y.stored_labels(self.dim))
        stamps = _Stamps(stored, stored[self._rows_with_values], stored[empty])
        return replace(values, nearest=stamps)

    def _by_label(self, span: slice) -> _Stretch:
        return self._stretch(span, *self._around(span))

    def _unpaired(self, span: slice) -> list[_Stretch]:
        """What stands for a span that gets no value. Its nearest ones may have been withdrawn."""
        if not self.is_nearest:
            return []
        start, samples = self._around(span)
        return [_Stretch(span, start, samples, (), np.full(samples.shape[0], -1))]

    def _around(self, span: slice) -> tuple[int, Coordinates]:
        """The first position and the labels of a span of the log, with one more on either side.

        Those neighbours take the values that are theirs.
        """
        placement, coords = self.pairing.placement, dict(self.given.coords)
        wider = slice(max(span.start - 1, 0), min(span.stop + 1, placement.size))
        for name in self.pairing.coordinates.keys() & {self.dim, period_name(self.dim)}:
            coords[name] = _labels_of_log(self.pairing.coordinates[name], placement, wider)
        sizes = self.given.sizes | {self.dim: wider.stop - wider.start}
        return wider.start, Coordinates(sizes, coords)

    def _stretch(self, span: slice, at: Placement | int, samples: Coordinates) -> _Stretch:
        responses = paired_responses(self.model, self.y, self.names, samples, self.x)
        return _Stretch(span, at, samples, responses.fields, responses.records.get(self.dim))


def takes_nearest(model: Model, samples: Coordinates) -> bool:
    """Whether each lab value goes to the nearest sample along the log's leading dimension."""
    axis, settings = samples.axis(samples.dims[0]), model.config.y
    is_dated = axis is not None and is_time(axis)
    return is_dated and settings is not None and isinstance(settings.match, Nearest)


def _held_if_small(stretch: _Stretch) -> _Stretch:
    fields = tuple(f.loaded() if f.nbytes <= SMALL_FIELD_BYTES else f for f in stretch.fields)
    return replace(stretch, fields=fields)


def _scored_part(model: Model, x: Source, given: Coordinates) -> Selected:
    """The input's samples that are scored, for a Y that follows them by position."""
    data, season = Selected(x, {}), Season.of(model.config.x)
    if model.config.x.lags and not model.config.x.resample:
        dim = given.time_dim
        if (positions := given.positions(dim)) is not None:
            return data.taking(dim, positions.values)
        return data.taking(dim, np.asarray(pair(given.coords[dim], data.values(dim), "x and y")))
    if season is None or model.config.x.resample:
        return data
    name = next(n for n in x.data_variables if set(given.dims) <= set(data.sizes(n)))
    return season.chosen(data, name, given.dims)


def _pairs_by_label(model: Model, y: Selected, x: Source, pairing: Pairing) -> bool:
    """Whether Y may have values for samples of the log that are not in the input.

    If its labels are just the input's, it pairs with the input, which allows for repeated labels.
    """
    dim, labels = pairing.samples.dims[0], pairing.labels
    if labels is None or axis_in(y.source.variables, dim) is None:
        return False
    if model.lead:
        return model.lead.length is not None
    if model.config.y and model.config.y.match not in ("exact", "stamp"):
        return True
    offered, given = y.values(dim), labels.given
    is_whole_log = pairing.placement.is_input_alone and axis_in(x.variables, dim) is not None
    if is_whole_log and are_same(offered, x.decoded(dim)):  # lags or months may leave out some
        return False
    if len(offered) != len(given) or Encoding.common([offered]) != given.encoding:
        return True
    return not Encoded(offered, given.encoding).repeats(given, 0)


def _labels_of_log(labels: Coordinate, placement: Placement, span: slice) -> xr.Variable:
    """A span of the new log's labels. Text takes too much memory, so it is read on demand."""
    if labels.encoding.kind != "text":
        reserve(pairing_bytes(span.stop - span.start, labels.encoding.dtype) // 2)
        return labels.decoded(*placement.sources(span))

    def read(at: np.ndarray) -> np.ndarray:
        if not at.size:
            return np.empty(at.shape, object)
        part = slice(int(at.min()), int(at.max()) + 1)
        logged_at, given_at = (side[at.ravel() - part.start] for side in placement.sources(part))
        return labels.encoded(logged_at, given_at).reshape(at.shape)

    reserve(8 * (span.stop - span.start))
    return lazily(read, xr.Variable(labels.template.dims, np.arange(span.start, span.stop)), object)
